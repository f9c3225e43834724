"""Reads an ONNX file as affine layers and ReLUs.

A tensor that depends on the input is an array of ids, one for each number that a layer gives. So
an operator that only moves numbers is NumPy's own. Each rule takes the attributes that it knows as
keywords, so any other makes it fail. A maximum is `a + relu(b − a)`, whose inner values the real
network does not compute: they are taken to be exact, and the allowance for rounding is to spare.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from glassfold_check.onnx_proofs import layers as kinds
from glassfold_check.onnx_proofs.layers import Array, Layer, Network
from glassfold_check.reading import Rejected, require

MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_ID = np.dtype([("id", np.int64)])  # a type that no constant has
_MOST_ENTRIES = 2**24
# By ONNX's numbers: a tensor's type and the field that holds it, and the field of an attribute.
_TYPES = {1: ("<f4", "float_data"), 11: ("<f8", "double_data"), 7: ("<i8", "int64_data")}
_TYPES |= {6: ("<i4", "int32_data"), 9: ("?", "int32_data")}
_FIELDS = {1: "f", 2: "i", 3: "s", 4: "t", 7: "ints"}
_LEAK, _EPSILON = float(np.float32(0.01)), float(np.float32(1e-5))  # ONNX's defaults


def _varies(x: Array) -> bool:
    return x.dtype == _ID


def _constant(tensor: Any) -> Array:
    require(not tensor.external_data, "some of the network's weights are in another file")
    require(tensor.data_type in _TYPES, "the network has a constant of an unusual type")
    (dtype, field), raw = _TYPES[tensor.data_type], tensor.raw_data
    numbers = np.frombuffer(raw, dtype) if raw else np.array(getattr(tensor, field), dtype)
    return numbers.reshape(tensor.dims)


class _Reader:
    """Has a method for each operator that computes, under the operator's name."""

    def __init__(self, inputs: int, dtype: np.dtype[Any]) -> None:
        self.layers, self.starts, self.dtype = list[Layer](), [0], dtype
        self.relus: dict[int, Array] = {}  # by their sources
        self.inputs = self._add(Layer((), inputs), inputs)

    def _add(self, layer: Layer, shape: Any) -> Array:
        self.layers.append(layer)
        self.starts.append(self.starts[-1] + layer.size)
        require(layer.size > 0 and self.starts[-1] <= _MOST_ENTRIES, "the network is too large")
        return np.arange(*self.starts[-2:], dtype=np.int64).view(_ID).reshape(shape)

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

    def _owners(self, x: Array) -> Array:
        return np.searchsorted(self.starts, self._ids(x)["id"].ravel(), "right") - 1

    def _source(self, x: Array) -> int:
        """Return the layer that gives exactly the numbers of `x`, and make one if there is none."""
        ids = (x := self._ids(x))["id"].ravel()
        owners, which = np.unique(self._owners(x), return_inverse=True)
        sizes = np.array([self.layers[i].size for i in owners])
        places = ids - np.take(self.starts, owners)[which] + (np.cumsum(sizes) - sizes)[which]
        if len(owners) == 1 and np.array_equal(places, np.arange(sizes[0])):
            return int(owners[0])
        self._add(kinds.Take(tuple(owners.tolist()), len(ids), places), -1)
        return len(self.layers) - 1

    def _scale(self, x: Array, weight: Any, shift: Any = 0.0, mean: Any = 0.0) -> Array:
        x, *numbers = np.broadcast_arrays(self._ids(x), weight, shift, mean)
        weight, shift, mean = (each.ravel() for each in numbers)
        made = kinds.Scale((self._source(x),), x.size, weight, shift - mean * weight, mean, shift)
        return self._add(made, x.shape)

    def _dense(self, x: Array, weight: Array) -> Array:
        shape = *x.shape[:-1], weight.shape[1]
        require(x.shape[-1] == len(weight) and weight.ndim == 2, "its shapes do not fit")
        size = math.prod(shape)
        return self._add(kinds.Dense((self._source(x),), size, weight, np.zeros(size)), shape)

    def _with_bias(self, x: Array, bias: Array) -> Array:
        """Add a constant. If `x` is a product of matrices, the constant may join any part of its
        sums, so the two become one layer."""
        i = int(self._owners(x)[0])
        layer, places = self.layers[i], x["id"].ravel() - self.starts[i]
        is_product = isinstance(layer, kinds.Dense | kinds.Convolution) and not layer.bias.any()
        is_all = np.array_equal(np.sort(places), np.arange(layer.size))
        if not (is_product and is_all and np.broadcast_shapes(x.shape, bias.shape) == x.shape):
            return self._scale(x, 1.0, bias)
        in_order = np.broadcast_to(bias, x.shape).ravel()[np.argsort(places)]
        return self._add(replace(layer, bias=in_order), -1)[places].reshape(x.shape)  # type: ignore[call-arg]

    def Relu(self, x: Array) -> Array:
        owners = self._owners(x := self._ids(x))
        if not (isinstance(self.layers[owners[0]], kinds.Affine) and np.ptp(owners) == 0):
            owners = self._owners(x := self._scale(x, 1.0))
        if (i := int(owners[0])) not in self.relus:
            self.relus[i] = self._add(kinds.Relu((i,), self.layers[i].size), -1)
        return self.relus[i][x["id"] - self.starts[i]]

    def Add(self, x: Array, y: Array) -> Array:
        if not _varies(y):
            return self._with_bias(self._ids(x), self._numbers(y))
        if not _varies(x):
            return self.Add(y, x)
        x, y = np.broadcast_arrays(x, y)
        sources = self._source(x), self._source(y)
        return self._add(kinds.Add(sources, x.size, np.ones(1), np.zeros(x.size)), x.shape)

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
            product = self._dense(self._ids(x), factor * self._numbers(y).reshape(len(y), -1))
            require(y.ndim <= 2, "its weight is not one matrix")
            return product if y.ndim == 2 else product[..., 0]
        if y.ndim == 1:
            return self.MatMul(y, x.T, factor)
        require(x.ndim == 2, "its weight is not one matrix")
        return self.MatMul(y.swapaxes(-1, -2), x.T, factor).swapaxes(-1, -2)

    def Gemm(self, x: Array, y: Array, c: Any = None, *, alpha: float = 1, **more: Any) -> Array:
        x, y = (v.T if more.pop(flag, 0) else v for v, flag in [(x, "transA"), (y, "transB")])
        beta, product = more.pop("beta", 1), self.MatMul(x, y, alpha)
        require(not more and x.ndim == y.ndim == 2 and 2**-8 < abs(alpha) < 2**8, "it is unusual")
        if c is None:
            return product
        return self._with_bias(product, beta * np.broadcast_to(self._numbers(c), product.shape))

    def Conv(self, x: Array, w: Array, b: Any = None, *, group: int = 1, **window: Any) -> Array:
        gaps = window.pop("dilations", [1] * (w.ndim - 2))
        require(tuple(window.pop("kernel_shape", w.shape[2:])) == w.shape[2:], "it is malformed")
        spans = [(n - 1) * gap + 1 for n, gap in zip(w.shape[2:], gaps, strict=True)]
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
        bias = np.broadcast_to(0.0 if b is None else self._numbers(b), shape).ravel()
        sources, where = (self._source(np.moveaxis(x, 1, -1)),), (shape, x.shape[2:])
        made = kinds.Convolution(sources, len(bias), kernel, bias, *where, strides, pads)
        return np.moveaxis(self._add(made, shape), -1, 1)

    def BatchNormalization(self, x: Array, *constants: Array, **more: Any) -> Array:
        scale, shift, mean, variance = map(self._numbers, constants)
        spread = variance + (epsilon := more.pop("epsilon", _EPSILON))
        more.pop("momentum", None)
        require(more.items() <= {("spatial", 1), ("training_mode", 0)}, "it is not for inference")
        require(min(epsilon, variance.min()) >= 0 and spread.min() > 1e-30, "it divides by 0")
        y = self._scale(np.moveaxis(x, 1, -1), scale / np.sqrt(spread), shift, mean)
        return np.moveaxis(y, -1, 1)

    def _total(self, x: Array, is_mean: bool) -> Array:
        """Return the sum or the mean along the last axis."""
        return self._dense(x, np.full((x.shape[-1], 1), 1 / x.shape[-1] if is_mean else 1))[..., 0]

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
        for choose, end in (self.Max, min), (self.Min, max):
            if end is not None and np.isfinite(end):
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
        return np.concatenate([*map(self._ids, xs)] if any(map(_varies, xs)) else xs, axis)

    def Pad(self, x: Array, pads: Any, value: Any = None, *, mode: bytes = b"constant") -> Array:
        require(mode == b"constant", "it is not constant")
        places = np.arange(x.size).reshape(x.shape)
        places = np.pad(places, np.reshape(pads, (2, x.ndim)).T, constant_values=-1)
        filling = np.asarray(0 if value is None else value, self.dtype).ravel()
        return self.Concat(x.ravel(), filling, axis=0)[places]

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
    return np.ascontiguousarray(each.reshape(*each.shape[: x.ndim], -1)).view(_ID)


def _slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    axes = range(len(starts)) if axes is None else axes
    steps = [1] * len(starts) if steps is None else steps
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        require(step > 0, "it goes backward")
        x = x.take(np.arange(x.shape[axis])[int(start) : int(end) : int(step)], axis)
    return x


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
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(axes)),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(np.ravel(axes))),
    "Expand": lambda x, to: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(to))),
    "Slice": _slice,
    "Gather": lambda x, indices, axis=0: x.take(indices, axis),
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
    require(len(opsets) == 1 and opsets[0] >= 7, "the network's opset is older than 7")
    values = {tensor.name: _constant(tensor) for tensor in model.graph.initializer}
    inputs = [given for given in model.graph.input if given.name not in values]
    types = {given.type.tensor_type.elem_type for given in inputs}
    require(types in ({1}, {11}), "the network's inputs are not all float32, or all float64")
    shapes, dtype = [*map(_shape_of, inputs)], _TYPES[types.pop()][0]
    ends = np.cumsum([*map(math.prod, shapes)])
    reader = _Reader(int(ends[-1]), np.dtype(dtype))
    for given, shape, ids in zip(inputs, shapes, np.split(reader.inputs, ends[:-1]), strict=True):
        values[given.name] = ids.reshape(shape)
    for node in model.graph.node:
        # Any further output, such as a mask, stays undefined.
        for name, result in zip(node.output, _results(reader, node, values), strict=False):
            require(name not in values, f"the network defines {name} twice")
            values[name] = result
    outputs = [values[output.name] for output in model.graph.output]
    last = reader._source(reader.Concat(*(output.ravel() for output in outputs), axis=0))
    needed = {0, last}
    for i in range(last, 0, -1):
        needed.update(reader.layers[i].sources if i in needed else ())
    place = {old: new for new, old in enumerate(sorted(needed))}
    kept = (reader.layers[i] for i in place)
    layers = [replace(layer, sources=tuple(place[i] for i in layer.sources)) for layer in kept]
    return Network(layers, reader.dtype, shapes, [output.shape for output in outputs])
