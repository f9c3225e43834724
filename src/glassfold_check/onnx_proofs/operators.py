"""Reads an ONNX file as a graph of affine layers and ReLUs.

A tensor that depends on the input is an array of ids, one for each number that a layer gives. So
an operator that only moves numbers is NumPy's own. Each rule takes the attributes that it knows as
keywords, so any other makes it fail. A maximum is `a + relu(b − a)`, whose inner values the real
network does not compute: they are taken to be exact, and the allowance for rounding is to spare.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from glassfold_check.kernel.curves import CURVES
from glassfold_check.kernel.domains import Domain, Variable
from glassfold_check.kernel.graph import MOST_VALUES, Graph, Input, Node
from glassfold_check.kernel.intervals import Ints, Rounding
from glassfold_check.kernel.nodes import ENTRYWISE, Activation, Affine
from glassfold_check.onnx_proofs import network as kinds
from glassfold_check.onnx_proofs.network import Network, Tensor
from glassfold_check.reading import Allowance, Rejected, require

Array: TypeAlias = np.ndarray[Any, Any]  # of constants, or of ids
MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
OPSETS = range(7, 30)  # a later one might give an operator another meaning
_ID = np.dtype([("id", np.int64)])  # a type that no constant has
# How often a term rounds before it is added: its weight, its product, a division and a factor. In a
# batch norm, the weight comes of a sum, a root and a quotient.
_IN_A_MATRIX, _IN_A_NORM = 4, 7
# By ONNX's numbers: a tensor's type and the field that holds it, and the field of an attribute.
_TYPES = {1: ("<f4", "float_data"), 11: ("<f8", "double_data"), 7: ("<i8", "int64_data")}
_TYPES |= {6: ("<i4", "int32_data"), 9: ("?", "int32_data")}
_FIELDS = {1: "f", 2: "i", 3: "s", 4: "t", 7: "ints"}
_LEAK, _EPSILON = float(np.float32(0.01)), float(np.float32(1e-5))  # ONNX's defaults


def _varies(x: Array) -> bool:
    return x.dtype == _ID


def _require_small(*shape: int) -> None:
    require(0 < math.prod(map(int, shape)) <= 4 * MOST_VALUES, "it is empty or too large")


def _constant(tensor: Any) -> Array:
    require(not tensor.external_data, "some of the network's weights are in another file")
    require(tensor.data_type in _TYPES, "the network has a constant of an unusual type")
    (dtype, field), raw = _TYPES[tensor.data_type], tensor.raw_data
    numbers = np.frombuffer(raw, dtype) if raw else np.array(getattr(tensor, field), dtype)
    return numbers.reshape(tensor.dims)


class _Reader:
    """Has a method for each operator that computes, under the operator's name."""

    def __init__(self, inputs: int, dtype: np.dtype[Any]) -> None:
        self.dtype, self.rounding = dtype, Rounding.of(dtype)
        self.nodes, self.starts = list[Node](), [0]
        self.relus: dict[int, Array] = {}  # by the layers that they read
        self.inputs = self._add(Input((), self.rounding, inputs), -1)[:-1]

    def _add(self, node: Node, shape: Any) -> Array:
        self.nodes.append(node)
        self.starts.append(self.starts[-1] + len(node))
        _require_small(self.starts[-1])
        return np.arange(*self.starts[-2:], dtype=np.int64).view(_ID).reshape(shape)

    def graph(self, outputs: Ints) -> tuple[Graph, Ints]:
        """Return a graph of the nodes that some outputs need, and the outputs' ids in it."""
        needed = {0, *self._owners(outputs).tolist()}
        for i in range(len(self.nodes) - 1, 0, -1):
            needed.update(self._owners(self.nodes[i].operands[0]).tolist() if i in needed else ())
        real = Variable(np.array([-np.inf]), np.array([np.inf]), is_real=True)
        graph = Graph(Domain([real] * len(self.inputs)), self.rounding)
        ids = np.arange(self.starts[-1])
        for i in sorted(needed)[1:]:
            node = self.nodes[i]
            ids[slice(*self.starts[i : i + 2])] = graph.add(node.on(ids[node.operands[0]]))
        return graph, ids[outputs]

    def _numbers(self, x: Array) -> Array:
        require(
            x.dtype == self.dtype and np.isfinite(x).all(), "it needs a constant, finite weight"
        )
        return x.astype(float)

    def _ids(self, x: Array) -> Array:
        """Return the ids of a tensor. A constant becomes a layer: 0 times an input, plus itself."""
        if _varies(x):
            return x
        return self._scale(self.inputs[0:1].reshape(()), 0.0, self._numbers(x))

    def _operand(self, x: Array) -> tuple[Ints]:
        _require_small(x.size)
        return (self._ids(x)["id"].ravel(),)

    def _owners(self, ids: Ints) -> Ints:
        """Return the nodes that give some ids, once each."""
        return np.unique(np.searchsorted(self.starts, ids, "right") - 1)

    def _scale(
        self, x: Array, weight: Any, shift: Any = 0.0, mean: Any = None, factor: float = 1.0
    ) -> Array:
        roundings, mean = (ENTRYWISE, 0.0) if mean is None else (_IN_A_NORM, mean)
        x, *numbers = np.broadcast_arrays(self._ids(x), weight, shift, mean)
        operand, rounding = self._operand(x), self.rounding.scaled(factor)
        weight, shift, mean = (each.ravel() for each in numbers)
        is_held = np.all(abs(np.array([weight, shift, mean, mean * weight])) < rounding.most)
        require(is_held, "it may overflow")
        given = operand, rounding, weight.reshape(-1, 1, 1), shift - mean * weight, roundings
        return self._add(kinds.Scale(*given, mean=mean, shift=shift), x.shape)

    def _dense(self, x: Array, weight: Array, factor: float = 1.0) -> Array:
        """`factor` is as in `Rounding.scaled`."""
        shape = *x.shape[:-1], weight.shape[1]
        require(x.shape[-1] == len(weight) and weight.ndim == 2, "its shapes do not fit")
        _require_small(*shape)
        given = self.rounding.scaled(factor), weight.T[None], np.zeros(math.prod(shape))
        return self._add(kinds.Dense(self._operand(x), *given, _IN_A_MATRIX), shape)

    def _with_bias(self, x: Array, bias: Array) -> Array:
        """Add a constant. If `x` is a product of matrices, the constant may join any part of its
        sums, so the two become one layer."""
        (ids,) = self._operand(x)
        node, places = self.nodes[i := self._owners(ids)[0]], ids - self.starts[i]
        is_all = np.array_equal(np.sort(places), np.arange(len(node)))
        is_all &= np.broadcast_shapes(x.shape, bias.shape) == x.shape
        if not (is_all and isinstance(node, kinds.Dense | kinds.Convolution)) or node.bias.any():
            return self._scale(x, 1.0, bias)
        in_order = np.broadcast_to(bias, x.shape).ravel()[np.argsort(places)]
        return self._add(replace(node, bias=in_order), -1)[places].reshape(x.shape)

    def Relu(self, x: Array) -> Array:
        i, *others = self._owners(*self._operand(x := self._ids(x))).tolist()
        if others or not isinstance(self.nodes[i], Affine):
            x, i = self._scale(x, 1.0), len(self.nodes) - 1
        if i not in self.relus:
            whole = np.arange(*self.starts[i : i + 2])
            self.relus[i] = self._add(Activation((whole,), self.rounding, CURVES["relu"]), -1)
        return self.relus[i][x["id"] - self.starts[i]]

    def Add(self, x: Array, y: Array) -> Array:
        if not _varies(y):
            return self._with_bias(self._ids(x), self._numbers(y))
        if not _varies(x):
            return self.Add(y, x)
        x, y = np.broadcast_arrays(x, y)
        pairs = np.column_stack([*self._operand(x), *self._operand(y)]).ravel()
        given = self.rounding, np.ones((1, 1, 2)), np.zeros(x.size), ENTRYWISE
        return self._add(kinds.Add((pairs,), *given), x.shape)

    def Neg(self, x: Array) -> Array:
        return self._scale(x, -1.0) if _varies(x) else np.asarray(-x)

    def Sub(self, x: Array, y: Array) -> Array:
        return self.Add(x, self.Neg(y))

    def Mul(self, x: Array, y: Array) -> Array:
        x, y = (y, x) if _varies(y) else (x, y)
        return self._scale(x, self._numbers(y))

    def Div(self, x: Array, y: Array) -> Array:
        require(np.all(abs(np.log2(abs(self._numbers(y)))) < 100), "its divisor is extreme")
        return self._scale(x, 1 / self._numbers(y))

    def MatMul(self, x: Array, y: Array, /, factor: float = 1.0) -> Array:
        if not _varies(y):
            weight = factor * self._numbers(y).reshape(len(y), -1)
            product = self._dense(x, weight, max(abs(factor), 1 / abs(factor)))
            require(y.ndim <= 2, "its weight is not one matrix")
            return product if y.ndim == 2 else product[..., 0]
        if y.ndim == 1:
            return self.MatMul(y, x.T, factor)
        require(x.ndim == 2, "its weight is not one matrix")
        return self.MatMul(y.swapaxes(-1, -2), x.T, factor).swapaxes(-1, -2)

    def Gemm(self, x: Array, y: Array, c: Any = None, *, alpha: float = 1, **more: Any) -> Array:
        x, y = (v.T if more.pop(flag, 0) else v for v, flag in [(x, "transA"), (y, "transB")])
        beta, product = more.pop("beta", 1), self.MatMul(x, y, alpha)
        is_modest = all(2**-8 < abs(factor) < 2**8 for factor in (alpha, beta or 1))
        require(not more and x.ndim == y.ndim == 2 and is_modest, "it is unusual")
        if c is None:
            return product
        return self._with_bias(product, beta * np.broadcast_to(self._numbers(c), product.shape))

    def Conv(self, x: Array, w: Array, b: Any = None, *, group: int = 1, **window: Any) -> Array:
        gaps = window.pop("dilations", [1] * (w.ndim - 2))
        require(tuple(window.pop("kernel_shape", w.shape[2:])) == w.shape[2:], "it is malformed")
        spans = [(n - 1) * gap + 1 for n, gap in zip(w.shape[2:], gaps, strict=True)]
        _require_small(*spans, x.shape[1], len(w))
        # Groups and dilation are a larger kernel that is mostly zeros.
        kernel, taps = np.zeros((*spans, x.shape[1], len(w))), [np.s_[::gap] for gap in gaps]
        ranges = (np.split(np.arange(n), group) for n in kernel.shape[-2:])
        for ins, outs in zip(*ranges, strict=True):
            block = np.moveaxis(self._numbers(w)[outs], (1, 0), (-2, -1))
            require(block.shape[-2] == len(ins), "its shapes do not fit")
            kernel[*taps, ins[:, None], outs] = block
        strides, pads = _window(x, spans, **window)
        axes = zip(x.shape[2:], pads, spans, strides, strict=True)
        shape = len(x), *((n + sum(pad) - span) // step + 1 for n, pad, span, step in axes), len(w)
        _require_small(*shape)
        bias = np.broadcast_to(0.0 if b is None else self._numbers(b), shape).ravel()
        given = self._operand(np.moveaxis(x, 1, -1)), self.rounding, kernel, bias, _IN_A_MATRIX
        made = kinds.Convolution(
            *given, shape=shape, places=x.shape[2:], strides=strides, pads=pads
        )
        return np.moveaxis(self._add(made, shape), -1, 1)

    def BatchNormalization(self, x: Array, *constants: Array, **more: Any) -> Array:
        scale, shift, mean, variance = map(self._numbers, constants)
        spread = variance + (epsilon := more.pop("epsilon", _EPSILON))
        more.pop("momentum", None)
        require(more.items() <= {("spatial", 1), ("training_mode", 0)}, "it is not for inference")
        require(min(epsilon, variance.min()) >= 0 and spread.min() > 1e-30, "it divides by 0")
        factor = math.sqrt(max(spread.max(), 1 / spread.min()))
        y = self._scale(np.moveaxis(x, 1, -1), scale / np.sqrt(spread), shift, mean, factor)
        return np.moveaxis(y, -1, 1)

    def _total(self, x: Array, is_mean: bool) -> Array:
        """Return the sum or the mean along the last axis."""
        divisor = x.shape[-1] if is_mean else 1
        return self._dense(x, np.full((x.shape[-1], 1), 1 / divisor), divisor)[..., 0]

    def _reduce(self, is_mean: bool, x: Array, axes: Any = None, *, keepdims: int = 1) -> Array:
        axes = tuple(range(x.ndim) if axes is None or not len(axes) else axes)
        moved = np.moveaxis(x, axes, range(-len(axes), 0))
        y = self._total(moved.reshape(*moved.shape[: -len(axes)], -1), is_mean)
        return np.expand_dims(y, axes) if keepdims else y

    ReduceSum = functools.partialmethod(_reduce, False)
    ReduceMean = functools.partialmethod(_reduce, True)

    def GlobalAveragePool(self, x: Array) -> Array:
        return self._reduce(True, x, range(2, x.ndim))

    def AveragePool(self, x: Array, *, count_include_pad: int = 0, **window: Any) -> Array:
        require(not any(window.get("pads", ())), "it is padded")
        return self._total(_windows(x, **window), True)

    def MaxPool(self, x: Array, *, storage_order: int = 0, **window: Any) -> Array:
        rivals = _windows(x, **window)
        while half := rivals.shape[-1] // 2:
            winners = self.Max(rivals[..., :half], rivals[..., half : 2 * half])
            rivals = np.concatenate([winners, rivals[..., 2 * half :]], -1)
        return rivals[..., 0]

    def Max(self, x: Array, *others: Array) -> Array:
        for y in others:
            x, y = (y, x) if _varies(x) else (x, y)
            x = self.Add(x, self.Relu(self.Sub(y, x)))
        return x

    def Min(self, *xs: Array) -> Array:
        return self.Neg(self.Max(*map(self.Neg, xs)))

    def Clip(self, x: Array, min: Any = None, max: Any = None) -> Array:
        for choose, end, is_open in (self.Max, min, np.isneginf), (self.Min, max, np.isposinf):
            if end is not None and not is_open(end):
                x = choose(x, np.asarray(end, self.dtype))
        return x

    def _leaky(self, x: Array, slope: Any) -> Array:
        return self.Add(self._scale(x, slope), self._scale(self.Relu(x), 1 - slope))

    def LeakyRelu(self, x: Array, *, alpha: float = _LEAK) -> Array:
        return self._leaky(x, alpha)

    def PRelu(self, x: Array, slope: Array) -> Array:
        return self._leaky(x, self._numbers(slope))

    def Abs(self, x: Array) -> Array:
        return self._leaky(x, -1.0)

    def Concat(self, *xs: Array, axis: int) -> Array:
        _require_small(sum(x.size for x in xs) + 1)
        return np.concatenate([*map(self._ids, xs)] if any(map(_varies, xs)) else xs, axis)

    def Pad(self, x: Array, pads: Any, value: Any = None, *, mode: bytes = b"constant") -> Array:
        filling = np.asarray(0.0 if value is None else value)
        require(mode == b"constant" and not _varies(filling), "it is not constant")
        _require_small(*np.reshape(pads, (2, x.ndim)).sum(0) + x.shape)
        places = np.arange(x.size).reshape(x.shape)
        places = np.pad(places, np.reshape(pads, (2, x.ndim)).T, constant_values=-1)
        return self.Concat(x.ravel(), filling.astype(self.dtype).reshape(1), axis=0)[places]

    def Cast(self, x: Array, *, to: int) -> Array:
        require(_TYPES[to][0] == (self.dtype if _varies(x) else x.dtype), "it changes the type")
        return x


def _window(
    x: Array, spans: Any, strides: Any = None, pads: Any = None, auto_pad: bytes = b"NOTSET"
) -> tuple[tuple[int, ...], tuple[tuple[int, int], ...]]:
    """Return a window's strides, and the padding before and after each axis of a picture."""
    rank = x.ndim - 2
    strides, pads = tuple(strides or [1] * rank), pads or [0] * 2 * rank
    require(auto_pad == b"NOTSET" or (auto_pad == b"VALID" and not any(pads)), "it has auto_pad")
    require(len(spans) == len(strides) == rank and min(strides) > 0 <= min(pads), "it is malformed")
    _require_small(*x.shape[:2], *np.reshape(pads, (2, rank)).sum(0) + x.shape[2:])
    return strides, tuple(zip(pads[:rank], pads[rank:], strict=True))


def _windows(x: Array, kernel_shape: Any, ceil_mode: int = 0, **window: Any) -> Array:
    """Return the entries of each window along a new last axis. A window that reaches the padding
    holds the edge too, so to pad with copies of the edge changes no maximum."""
    require(not ceil_mode and set(window.pop("dilations", [1])) == {1}, "its window is unusual")
    strides, pads = _window(x, kernel_shape, **window)
    require(np.all(np.max(pads, 1) < kernel_shape), "a window holds only padding")
    padded = np.pad(x["id"], [(0, 0), (0, 0), *pads], "edge")
    each = sliding_window_view(padded, kernel_shape, tuple(range(2, x.ndim)))
    each = each[:, :, *(np.s_[::stride] for stride in strides)]
    _require_small(each.size)
    return np.ascontiguousarray(each.reshape(*each.shape[: x.ndim], -1)).view(_ID)


def _slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    axes = range(len(starts)) if axes is None else axes
    steps = [1] * len(starts) if steps is None else steps
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        require(step > 0, "it goes backward")
        x = x.take(np.arange(x.shape[axis])[int(start) : int(end) : int(step)], axis)
    return x


def _gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    _require_small(x.size // x.shape[axis], indices.size)
    return x.take(indices, axis)


def _squeeze(x: Array, axes: Any = None) -> Array:
    require(axes is None or len(axes), "it has an empty list of axes")
    return x.squeeze(None if axes is None else tuple(axes))


def _split(count: int, x: Array, split: Any = None, *, axis: int = 0, num_outputs: int = 0) -> Any:
    return np.split(x, count if split is None else np.cumsum(split)[:-1], axis)


def _dropout(x: Array, ratio: Any = None, training: Any = False, *, seed: int = 0) -> Array:
    require(not training, "it is not for inference")
    return x


_MOVES: dict[str, Callable[..., Any]] = {
    "Constant": lambda value=None, value_ints=None: (
        np.array(value_ints, np.int64) if value is None else _constant(value)
    ),
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Identity": lambda x: x,
    "Dropout": _dropout,
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Reshape": lambda x, to, allowzero=0: x.reshape([n or x.shape[i] for i, n in enumerate(to)]),
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Squeeze": _squeeze,
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(np.ravel(axes))),
    "Expand": lambda x, to: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(to))),
    "Slice": _slice,
    "Gather": _gather,
}


def _results(reader: _Reader, node: Any, values: dict[str, Array]) -> list[Array]:
    kind, operands = node.op_type, [values[name] if name else None for name in node.input]
    rule = _MOVES.get(kind) or (kind[:1].isupper() and getattr(reader, kind, None))
    rule = functools.partial(_split, len(node.output)) if kind == "Split" else rule
    if not rule or node.domain not in ("", "ai.onnx"):
        raise Rejected(f"the network has the operator {kind}, which the checker does not cover")
    try:
        # With more outputs, a batch norm is the one for training.
        require(len(node.output) == 1 or kind in ("Split", "Dropout"), "it has several outputs")
        attributes = {each.name: getattr(each, _FIELDS[each.type]) for each in node.attribute}
        attributes |= {each.name: [*each.ints] for each in node.attribute if each.type == 7}
        require(len(attributes) == len(node.attribute), "it has an attribute twice")
        with np.errstate(all="ignore"):
            result = rule(*operands, **attributes)
    except (Rejected, *MALFORMED) as error:
        why = error if isinstance(error, Rejected) else "it has an unusual attribute or shape"
        raise Rejected(f"the checker does not cover the network's {kind}, since {why}") from None
    return result if kind == "Split" else [np.asarray(result)]


def _shape_of(given: Any) -> tuple[int, ...]:
    """Return an input's shape. A free first axis holds one example."""
    sizes = [axis.dim_value for axis in given.type.tensor_type.shape.dim]
    require(min(sizes[1:], default=1) > 0, f"the network's input {given.name} has no fixed shape")
    return tuple(max(size, 1) for size in sizes)


def read_network(model: Any) -> Network:
    """Read an `onnx.ModelProto`."""
    opsets = [each.version for each in model.opset_import if each.domain in ("", "ai.onnx")]
    is_known = len(opsets) == 1 and opsets[0] in OPSETS
    require(is_known, f"the network's opset is not one from {OPSETS[0]} to {OPSETS[-1]}")
    is_plain = not model.functions and not model.graph.sparse_initializer
    require(is_plain, "the network has functions of its own, or sparse weights")
    values, room = dict[str, Array](), Allowance(32 * MOST_VALUES, "the network is too large")

    def define(name: str, value: Array) -> None:
        require(name not in values, f"the network defines {name!r:.40} twice")
        room.spend(value.size)
        values[name] = value

    for tensor in model.graph.initializer:
        define(tensor.name, _constant(tensor))
    given = [each for each in model.graph.input if each.name not in values]
    types = {each.type.tensor_type.elem_type for each in given}
    require(types in ({1}, {11}), "the network's inputs are not all float32, or all float64")
    inputs = [Tensor(each.name, _shape_of(each)) for each in given]
    ends = [*itertools.accumulate(math.prod(each.shape) for each in inputs)]
    require(ends[-1] < MOST_VALUES, "the network is too large")
    reader = _Reader(ends[-1], np.dtype(_TYPES[types.pop()][0]))
    for (name, shape), ids in zip(inputs, np.split(reader.inputs, ends[:-1]), strict=True):
        define(name, ids.reshape(shape))
    for node in model.graph.node:
        # Any further output, such as a mask, stays undefined.
        for name, result in zip(node.output, _results(reader, node, values), strict=False):
            define(name, result)
    outputs = [Tensor(each.name, values[each.name].shape) for each in model.graph.output]
    (ids,) = reader._operand(reader.Concat(*(values[name].ravel() for name, _ in outputs), axis=0))
    return Network(*reader.graph(ids), reader.dtype, inputs, outputs)
