"""Translates the network in a model file into a graph. The file's reference page has its nodes."""

import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from glassfold_check.kernel.curves import CURVES
from glassfold_check.kernel.graph import Graph, Node
from glassfold_check.kernel.intervals import EXACT, Bools, Floats, Ints, Rounding
from glassfold_check.kernel.nodes import ENTRYWISE, MATRIX, Activation, Affine, Max, Product
from glassfold_check.reading import Allowance, ModelFile, Unsupported, require, require_known
from glassfold_check.tables.columns import Entry
from glassfold_check.tables.combinations import greatest

_STEP = 128  # how many numbers it counts as to visit a layer
_WIRING = "named", "frozen", "chain", "parallel", "graph"
_FIELDS = {
    *("is", "dom", "cod", "name", "names", "inputs", "is_preprocessing", "body", "links", "lanes"),
    *("boxes", "steps", "result", "shape", "order", "axis", "positions", "fill", "rate", "whole"),
    *("double", "units", "weight", "bias", "mutable", "frozen", "table", "function", "log"),
    *("channels", "sliding", "groups", "kernel", "trees", "values", "sums_in_single"),
    *("scale", "shift", "mean", "variance", "momentum", "epsilon"),
}


@dataclass(frozen=True, eq=False)
class Encoded(Node):
    """A function of one variable: a number of the network's input, or the vector of a token."""

    variable: int
    function: Callable[[Floats], Floats] = field(compare=False)  # gives points × entries
    at_ends: Floats  # of the variable's spans, which says what the function is
    origin: float | None  # as in `Entry`; None for a token's vector, which is not rounded
    is_divided: bool

    def __len__(self) -> int:
        return self.at_ends.shape[1]


@dataclass(frozen=True, eq=False)
class Forest(Node):
    """A sum of decision trees, with the arrays that the model file has for it."""

    splits: tuple[np.ndarray, ...]  # in the order of `SPLITS`
    values: Floats
    bias: Floats
    dtype: Any  # in which its features are computed
    sums_in_single: bool

    def __len__(self) -> int:
        return len(self.bias)

    def reads(self, xs: list[Bools]) -> Bools:
        features = self.splits[0]
        read = xs[0][:, np.unique(features[features >= 0])]
        return np.repeat(read.any(1, keepdims=True), len(self), 1)


SPLITS = "features", "sizes", "outputs", "cut_counts", "cuts", "missing_left", "largest"


def _contents(x: Any) -> Hashable:
    if isinstance(x, np.ndarray):
        return x.dtype, x.shape, hashlib.sha256(x.tobytes()).digest()
    return tuple(map(_contents, x)) if isinstance(x, tuple) else x


class Net(Graph):
    """The graph of some networks on one input. The same operation on the same operands gives the
    same numbers, so it gets one node."""

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self.history, self._made = list[Ints](), dict[Hashable, Ints]()

    def add(self, node: Node) -> Ints:
        key = type(node), *(_contents(getattr(node, f.name)) for f in fields(node) if f.compare)
        if key not in self._made:
            self._made[key] = super().add(node)
        self.history.append(self._made[key])
        return self._made[key]


def _atoms(value: Any) -> list[Any]:
    is_tuple = isinstance(value, list | tuple) and not isinstance(value, Entry)
    return [atom for part in value for atom in _atoms(part)] if is_tuple else [value]


def _picked(wires: list[Any], pattern: Any) -> Any:
    return (
        tuple(_picked(wires, p) for p in pattern) if isinstance(pattern, list) else wires[pattern]
    )


def precision_of(model: ModelFile) -> Any:
    """A network computes in float64 if a layer says so, or has such weights and is not frozen."""

    waiting: list[tuple[Any, bool]] = [(model.term, False)]
    for value, is_frozen in waiting:
        if isinstance(value, dict):
            is_weights = value["is"] == "weights" and not is_frozen
            if value.get("double") or (
                is_weights and model.tensors[value["tensor"]].dtype == float
            ):
                return np.float64
            is_frozen |= value["is"] == "frozen"
            value = value.values()
        waiting += [(part, is_frozen) for part in value if isinstance(part, (dict, list))]
    return np.float32


def input_of(term: Any) -> Any:
    """Return the type that a network says it takes."""
    if term["is"] == "parallel":
        return [*map(input_of, term["lanes"])]
    return input_of(term["body"]) if term["is"] in ("named", "frozen") else term["dom"]


class Translation:
    """Adds a model's network to a graph. A value is an array of ids, a token's `Entry`, or a tuple
    of values. If it `is_exact`, the network is taken to compute with real numbers."""

    def __init__(self, net: Net, model: ModelFile, is_exact: bool) -> None:
        self.net, self.model, self.dtype = net, model, precision_of(model)
        # A layer may be used many times, so a small file could stand for a huge network.
        self._work = Allowance(2**20 + 32 * len(model.content), "the network is too large")
        self._tables = Allowance(2**24, "the columns have too many values")
        self.rounding = EXACT if is_exact else Rounding.of(self.dtype)

    def outputs(self, numbers: list[Entry], tokens: list[Entry]) -> Ints:
        most = len(self.net) + 2**12 + len(self.model.content)
        ids = [self._encoded(entry, lambda x: x[:, None], 1, entry.origin) for entry in numbers]
        outputs = self._walk(self.model.term, (*([np.concatenate(ids)] if ids else []), *tokens))
        require(len(self.net) <= most, "the network is too large")
        return outputs

    def _encoded(
        self, entry: Entry, then: Callable[[Floats], Floats], size: int, origin: float | None
    ) -> Ints:
        def function(x: Floats) -> Floats:
            return then(entry.function(x))

        self._tables.spend(size * len(ends := self.net.domain.variables[entry.variable].ends))
        at_ends = function(ends)
        given = entry.variable, function, at_ends, origin, entry.is_divided
        return self.net.add(Encoded((), self.rounding, *given))

    def _array(self, given: Any, default: float = 0.0) -> Floats:
        return np.array(default if given is None else self._tensor(given), float)

    def _tensor(self, given: Any) -> np.ndarray:
        self._work.spend((tensor := self.model.tensors[given["tensor"]]).size)
        return tensor

    def affine(
        self, x: Ints, weight: Floats, bias: Any, roundings: int = MATRIX, factor: float = 1
    ) -> Ints:
        """Multiply the last axis of `x` by one matrix, or by one for each row. `factor` is as in
        `Rounding.scaled`."""
        require(x.shape[-1] == weight.shape[-1], "a layer has the wrong shape")
        if not abs(weight).max() < self.rounding.most:
            raise Unsupported("a weight is too large, or is no number")
        self._work.spend(x.size // x.shape[-1] * weight.shape[-2])
        shape, weight = (*x.shape[:-1], weight.shape[-2]), weight.reshape(-1, *weight.shape[-2:])
        bias = np.broadcast_to(bias, shape).ravel()
        node = Affine((x.ravel(),), self.rounding.scaled(factor), weight, bias, roundings)
        return self.net.add(node).reshape(shape)

    def rescale(self, x: Ints, scale: Any, shift: Any) -> Ints:
        scale, shift = (np.broadcast_to(each, x.shape) for each in (scale, shift))
        return self.affine(x[..., None], scale[..., None, None], shift[..., None], ENTRYWISE)[
            ..., 0
        ]

    def _sum(self, x: Ints, is_mean: bool = False) -> Ints:
        divisor = x.shape[-1] if is_mean else 1
        weight = np.ones((1, x.shape[-1])) / divisor
        return self.affine(x, weight, 0.0, MATRIX if is_mean else ENTRYWISE, divisor)[..., 0]

    def _walk(self, node: Any, x: Any) -> Any:
        require_known(node, _FIELDS)
        sizes = [1 if isinstance(part, Entry) else np.size(part) for part in _atoms(x)]
        self._work.spend(_STEP + (len(sizes) if node["is"] in _WIRING else sum(sizes)))
        match node["is"]:
            case "named" | "frozen":
                return self._walk(node["body"], x)
            case "chain":
                for link in node["links"]:
                    x = self._walk(link, x)
                return x
            case "parallel":
                return tuple(self._walk(*each) for each in zip(node["lanes"], x, strict=True))
            case "graph":
                wires = _atoms(x)
                for box, pattern in node["steps"]:
                    wires += _atoms(self._walk(node["boxes"][box], _picked(wires, pattern)))
                return _picked(wires, node["result"])
            case "dropout" | "impute":  # no input of a table is NaN
                return x
            case "reshape":
                return x.reshape(node["shape"])
            case "broadcast":
                return np.broadcast_to(x, node["shape"])
            case "transpose":
                return x.transpose(node["order"])
            case "concat":
                return np.concatenate(x, node["axis"])
            case "take":
                positions = self._tensor(node["positions"])
                require(positions.ndim == 1, "a layer takes malformed positions")
                self._work.spend(len(positions) * x.size / x.shape[node["axis"]])
                return np.take(x, positions, node["axis"])
            case "zeros" if isinstance(node["cod"], dict) and node["cod"]["is"] == "Array":
                return np.broadcast_to(self.net.zero, node["cod"]["shape"])
        return self._compute(node, x)

    def _compute(self, node: Any, x: Any) -> Ints:
        net, array, rounding = self.net, self._array, self.rounding
        match node["is"]:
            case "embedding":
                table = rounding.held(array(node["table"]))
                return self._encoded(x, lambda at: table[at.astype(int)], table[0].size, None)
            case "one_hot":
                self._work.spend(count := node["dom"]["count"])
                units = np.arange(count)
                return self._encoded(x, lambda at: 1.0 * (at[:, None] == units), len(units), None)
            case "rescale" | "scale_shift":
                return self.rescale(x, array(node["scale"], 1), array(node["shift"]))
            case "add":
                return self._sum(np.stack(x, -1))
            case "sum":
                return self._sum(np.moveaxis(x, node["axis"], -1), node["mean"])
            case "dense":
                return self._dense(node, x)
            case "conv" if x.shape[:-1] == (1,) and node["sliding"]["padding"] == [[0, 0]]:
                blocks = x.reshape(node["groups"], -1)  # at one place, a matrix for each group
                kernel = array(node["kernel"]).reshape(len(blocks), -1, blocks.shape[1])
                bias = array(node["bias"]).reshape(len(blocks), -1) if node["bias"] else 0.0
                return self.affine(blocks, kernel, bias).reshape(1, -1)
            case "batch_norm":
                variance, epsilon = array(node["variance"]), node["epsilon"]
                is_clear = min(variance.min(), epsilon) >= 0 and variance.min() + epsilon > 1e-30
                require(is_clear, "a batch norm's variance is too small")
                gain = array(node["scale"]) / np.sqrt(variance + epsilon)
                gain, mean = np.broadcast_to(gain, x.shape), self._constant(array(node["mean"]), x)
                weight, shift = np.stack([gain, -gain], -1)[..., None, :], array(node["shift"])
                return self.affine(np.stack([x, mean], -1), weight, shift[..., None], 10)[..., 0]
            case "pointwise" if node["function"] in CURVES:
                made = Activation((x.ravel(),), rounding, CURVES[node["function"]])
                return net.add(made).reshape(x.shape)
            case "product":
                p, q = np.broadcast_arrays(*x)
                self._work.spend(p.size)
                return net.add(Product((p.ravel(), q.ravel()), rounding)).reshape(p.shape)
            case "max":
                return self._greatest(x, node["axis"], Max((), rounding, CURVES["relu"]))
            case "softmax" if node["log"]:
                total = self._greatest(x, node["axis"], Max((), EXACT, CURVES["softplus"]))
                # The constant makes the allowance for rounding at least that on a term of 1.
                terms = x, np.expand_dims(total, node["axis"]), self._constant(1.0, x)
                roundings = 4 * x.shape[node["axis"]] + 64
                stacked = np.stack(np.broadcast_arrays(*terms), -1)
                return self.affine(stacked, np.array([[1.0, -1, 1]]), -1.0, roundings)[..., 0]
            case "forest" if x.ndim == 1:
                splits = tuple(self._tensor(node["trees"][key]) for key in SPLITS)
                given = rounding.held(array(node["values"])), array(node["bias"]), self.dtype
                return net.add(Forest((x,), rounding, splits, *given, node["sums_in_single"]))
        raise Unsupported(f"the network has a layer {node.get('function', node['is'])!r}")

    def _constant(self, values: Any, like: Ints) -> Ints:
        return self.rescale(np.full(like.shape, self.net.zero), 1.0, values)

    def _dense(self, node: Any, x: Ints) -> Ints:
        weight, bias = self._array(node["weight"]), self._array(node["bias"])
        if node.get("mutable") and node.get("frozen"):
            is_own, kind = self._array(node["mutable"]) != 0, node["weight"]["tensor"]
            frozen = self._array(node["frozen"]).astype(self.model.tensors[kind].dtype)
            weight = np.where(is_own[:, :-1], weight, frozen[:, :-1])
            bias = np.where(is_own[:, -1], bias, frozen[:, -1]) if node["bias"] else bias
        return self.affine(x, weight, bias)

    def _greatest(self, x: Ints, axis: int, like: Max) -> Ints:
        x = np.moveaxis(x, axis, 0)
        self._work.spend(2 * _STEP * len(x))
        return greatest(self.net, [*x.reshape(len(x), -1)], like).reshape(x.shape[1:])
