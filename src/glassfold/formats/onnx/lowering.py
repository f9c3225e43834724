"""Converts a feed-forward ONNX graph straight to the verifier's flat graph, without JAX.

A wrong conversion here would give a false proof, so any doubtful graph is left to the full
importer. Each operator's rule takes the attributes that it knows as keywords, so an unknown one
makes it fail.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from glassfold.errors import MALFORMED, GlassfoldError
from glassfold.flat_graph.builder import GraphBuilder
from glassfold.flat_graph.exact_ends import is_short
from glassfold.flat_graph.graph import FlatGraph
from glassfold.formats.onnx import choosing, constants, moves, stepwise
from glassfold.formats.onnx.importing.protobuf import OnnxNode, needed_nodes
from glassfold.formats.onnx.messages import is_known_opset, protos, to_array
from glassfold.formats.onnx.moves import Ids, Operand, Wholes, need
from glassfold.formats.onnx.routes import Routes
from glassfold.formats.onnx.runtime import inputs_of
from glassfold.limits import ARRAY_ENTRIES
from glassfold.ndarrays import Floats, Ints


class LoweredModel(NamedTuple):
    graph: FlatGraph
    input_shapes: list[tuple[int, ...]]
    output_shapes: list[tuple[int, ...]]


class Target(NamedTuple):
    builder: GraphBuilder
    dtype: np.dtype[Any]
    opset: int


def lower_model(model: protos.ModelProto) -> LoweredModel | None:
    """Convert a plain feed-forward ONNX model directly to the verifier's flat graph.

    Return None if the model needs the full importer. A dynamic batch axis gets size 1.
    """
    try:
        return _lower(model)
    except (GlassfoldError, *MALFORMED):
        return None


def is_undefined(model: protos.ModelProto) -> bool:
    """Tell whether an ONNX model uses an attribute or input that its opset does not define."""
    from glassfold.formats.onnx.importing.opsets import find_violations  # it loads all of onnx

    return any(find_violations(model.graph, _opset(model)))


def _opset(model: protos.ModelProto) -> int:
    (opset,) = {o.version for o in model.opset_import if o.domain in ("", "ai.onnx")}
    return opset


def _lower(model: protos.ModelProto) -> LoweredModel:
    opset, inputs = _opset(model), inputs_of(model)
    (dtype,), count = {given.dtype for given in inputs}, sum(given.size for given in inputs)
    need(opset >= 7 and is_known_opset(opset) and dtype in (np.float32, np.float64))
    need(count <= ARRAY_ENTRIES)
    at = Target(GraphBuilder(count, dtype), dtype, opset)
    values: dict[str, Any] = {t.name: to_array(t) for t in model.graph.initializer}
    ends = np.cumsum([given.size for given in inputs])
    for given, ids in zip(inputs, np.split(at.builder.inputs, ends[:-1]), strict=True):
        values[given.name] = Ids(ids.reshape(given.shape))
    routes = Routes(at.builder, values)
    for node in _fuse_biases(model.graph):
        need(values.keys().isdisjoint(node.outputs))
        if routes.takes(node):
            continue
        operands = [routes.value(name) if name else None for name in node.inputs]
        for name, result in zip(node.outputs, _results(at, node, operands), strict=True):
            need(isinstance(result, Ids) <= _array(result).size <= ARRAY_ENTRIES)
            values[name] = result
    outputs = [_ids(routes.value(output.name)) for output in model.graph.output]
    graph = at.builder.graph(np.concatenate([ids.ravel() for ids in outputs]))
    return LoweredModel(graph, [given.shape for given in inputs], [ids.shape for ids in outputs])


def _fuse_biases(graph: protos.GraphProto) -> list[OnnxNode]:
    """Return the graph's nodes, with each MatMul and the Add of its bias merged into one.

    The bias becomes the MatMul's third input. They merge only if nothing else reads the product.
    """
    nodes, reads = needed_nodes(graph)
    stored = {t.name for t in graph.initializer}
    stored.update(node.outputs[0] for node in nodes if node.kind == "Constant")
    fused: dict[str, OnnxNode] = {}  # by their first outputs
    for node in nodes:
        need(node.outputs[0] not in fused and (node.kind != "MatMul" or len(node.inputs) == 2))
        if node.kind == "Add" and not node.attributes:
            for name, bias in (node.inputs, node.inputs[::-1]):
                product = fused.get(name)
                is_bare = product and (product.kind, len(product.inputs)) == ("MatMul", 2)
                if product and is_bare and reads[name] == 1 and bias in stored:
                    node = fused.pop(name)._replace(
                        inputs=[*product.inputs, bias], outputs=node.outputs
                    )
        if node.kind == "Dropout" and not any(reads[name] for name in node.outputs[1:]):
            node = node._replace(outputs=node.outputs[:1])
        fused[node.outputs[0]] = node
    return list(fused.values())


def _results(at: Target, node: OnnxNode, operands: list[Any]) -> list[Operand]:
    if node.kind == "Constant":
        return [moves.constant(**node.attributes)]
    if node.kind == "Shape":
        return [moves.shape_of(*map(_array, operands), **node.attributes)]
    varying = [x for x in operands if isinstance(x, Ids)]
    if not varying and node.kind in constants.RULES:
        return [constants.fold(node.kind, operands, node.attributes)]
    # With fixed indices, these only move entries.
    is_move = node.kind in moves.MOVES and node.attributes.get("reduction", "none") == "none"
    if node.kind in choosing.RULES and (not is_move or isinstance(operands[1], Ids)):
        return [_composed(at, node, operands)]
    is_choice = node.kind == "Where" and isinstance(operands[0], Ids)
    if node.kind == "Split" or (node.kind in moves.MOVES and not is_choice):
        return _moved(at, node, operands)
    if node.kind in stepwise.RULES:
        return [stepwise.lower(at.builder, node, operands)]
    if is_whole := any(x.is_whole for x in varying):
        need(node.kind in choosing.EXACT_ON_WHOLES)
        if not node.kind.startswith("Reduce"):  # whose constant is its axes
            operands = [_as_floats(at, x) for x in operands]
    return [Ids(RULES[node.kind](at, *operands, **node.attributes), is_whole)]


def _as_floats(at: Target, x: Operand) -> Operand:
    return Ids(x.array) if isinstance(x, Ids) else constants.exactly(x, at.dtype)


def _composed(at: Target, node: OnnxNode, operands: list[Any]) -> Ids:
    """Lower an operator by its composition in `choosing`."""

    def apply(kind: str, *xs: Operand, **attributes: Any) -> Operand:
        (y,) = _results(at, node._replace(kind=kind, attributes=attributes), list(xs))
        return _as_floats(at, y)

    def move(x: Operand, function: Callable[[np.ndarray], np.ndarray]) -> Operand:
        moved = np.asarray(function(_array(x)))
        return Ids(moved) if isinstance(x, Ids) else moved

    need(all(map(stepwise.is_whole, operands[1:2])))
    algebra, data = choosing.Algebra(apply, move, at.dtype), operands[0]
    y = choosing.RULES[node.kind](
        algebra, *(_as_floats(at, x) for x in operands), **node.attributes
    )
    return Ids(_ids(y), node.kind.startswith("Arg") or stepwise.is_whole(data))


def _moved(at: Target, node: OnnxNode, operands: list[Any]) -> list[Operand]:
    """Return the outputs of an operator that only rearranges entries."""
    places, given = moves.moved_inputs(node.kind, len(operands)), list(operands)
    varying = [operands[i] for i in places if isinstance(operands[i], Ids)]
    for i in places if varying else ():
        given[i] = constants.as_ids(at.builder, operands[i])
    need(not any(isinstance(x, Ids) for x in given))
    if node.kind == "Split":
        parts = moves.split(len(node.outputs), *given, **node.attributes)
    else:
        parts = [np.asarray(moves.MOVES[node.kind](*given, **node.attributes))]
    return [Ids(part, varying[0].is_whole) if varying else part for part in parts]


def _array(x: Operand) -> np.ndarray:
    return x.array if isinstance(x, Ids) else x


def _ids(x: Any) -> Ints:
    need(isinstance(x, Ids))
    return x.array


def _numbers(at: Target, x: Any) -> Floats:
    need(isinstance(x, np.ndarray) and x.dtype == at.dtype and np.isfinite(x).all())
    return x


def _as_ids(at: Target, x: Any) -> Ints:
    return at.builder.constant(_numbers(at, x))


def _broadcast(x: Operand, y: Operand) -> list[Any]:
    shape = np.broadcast_shapes(_array(x).shape, _array(y).shape)
    need(math.prod(shape) <= ARRAY_ENTRIES)
    return [Ids(np.broadcast_to(v.array, shape)) if isinstance(v, Ids) else v for v in (x, y)]


def _add(at: Target, x: Operand, y: Operand) -> Ints:
    x, y = _broadcast(x, y) if isinstance(x, Ids) else _broadcast(y, x)
    if isinstance(y, Ids):
        return at.builder.add([_ids(x), y.array])
    return at.builder.scale(_ids(x), 1.0, _numbers(at, y))


def _sub(at: Target, x: Operand, y: Operand) -> Ints:
    if not isinstance(y, Ids):
        return _add(at, x, np.asarray(-y))
    if isinstance(x, Ids):
        return _add(at, x, Ids(at.builder.scale(y.array, -1.0, 0.0)))
    return at.builder.scale(_ids(_broadcast(x, y)[1]), -1.0, _numbers(at, x))


def _mul(at: Target, x: Operand, y: Operand) -> Ints:
    x, y = _broadcast(x, y) if isinstance(x, Ids) else _broadcast(y, x)
    if isinstance(y, Ids):
        return at.builder.multiply(_ids(x), y.array)
    return at.builder.times(_ids(x), _numbers(at, y))


def _div(at: Target, x: Operand, y: Operand) -> Ints:
    if isinstance(y, Ids):
        return _mul(at, x, Ids(at.builder.activate(y.array, "reciprocal")))
    # `scaled` allows for two roundings. With no shift, they are the division's and the inverse's.
    need(np.all((abs(_numbers(at, y)) > 1e-30) & (abs(y) < 1e30)))
    # An inverse that only rounds to a short number is moved off it, so as not to be taken as exact.
    inverse = 1 / y.astype(float)
    is_rounded = is_short(inverse) & (abs(np.frexp(y)[0]) != 0.5)
    inverse = np.where(is_rounded, np.nextafter(inverse, 0), inverse)
    return at.builder.scale(_ids(_broadcast(x, y)[0]), inverse, 0.0)


def _matmul(at: Target, x: Operand, y: Operand, bias: Any = None, must_fit: bool = False) -> Ints:
    if isinstance(x, Ids) and isinstance(y, Ids):
        need(not must_fit or bias is None)
        product = _product_of_variables(at, x.array, y.array)
        return product if bias is None else _add(at, Ids(product), bias)
    is_left = isinstance(y, Ids)  # the weight
    ids, weight = (_ids(y), _numbers(at, x)) if is_left else (_ids(x), _numbers(at, y).T)

    def orient(array: Any) -> Any:
        return np.swapaxes(array, -1, -2) if is_left and ids.ndim > 1 else array

    rows, (outer, inner) = orient(ids), weight.shape
    need(rows.shape[-1] == inner and rows.size // inner * outer <= ARRAY_ENTRIES)
    if bias is None:
        return orient(at.builder.dense(rows, weight, None))
    shape = orient(np.broadcast_to(0, (*rows.shape[:-1], outer))).shape
    whole = np.broadcast_shapes(shape, _numbers(at, bias).shape)
    if math.prod(whole) == math.prod(shape):
        each = orient(np.broadcast_to(bias, whole).reshape(shape)).reshape(-1, outer)
        if (each == each[0]).all():
            return orient(at.builder.dense(rows, weight, each[0])).reshape(whole)
    need(not must_fit)
    return _add(at, Ids(_matmul(at, x, y)), bias)


def _product_of_variables(at: Target, x: Ints, y: Ints) -> Ints:
    need(min(x.ndim, y.ndim) > 1 and x.shape[-1] == y.shape[-2])
    left, right = _broadcast(Ids(x[..., None]), Ids(y[..., None, :, :]))
    return at.builder.sum(at.builder.multiply(left.array, right.array), -2)


def _pow(at: Target, x: Operand, exponents: Any) -> Ints:
    """Raise to a whole power, by repeated squaring."""
    need(isinstance(exponents, np.ndarray))
    (exponent,), base = np.unique(exponents), _ids(_broadcast(x, exponents)[0])
    need(exponent in range(1, 17))
    power = base
    for bit in f"{int(exponent):b}"[1:]:
        power = at.builder.activate(power, "square")
        power = at.builder.multiply(base, power) if bit == "1" else power
    return power


def _reduce(how: str, at: Target, x: Operand, axes: Wholes = None, keepdims: int = 1) -> Ints:
    ids = _ids(x)
    need(not isinstance(axes, Ids))
    axes = list(axes) if axes is not None and len(axes) else list(range(ids.ndim))
    parts = np.moveaxis(ids, axes, range(len(axes)))
    parts = parts.reshape(-1, *parts.shape[len(axes) :])
    total = (
        at.builder.greatest(parts, 0) if how == "max" else at.builder.sum(parts, 0, how == "mean")
    )
    return np.expand_dims(total, axes) if keepdims else total


def _gemm(
    at: Target, x: Any, y: Any, c: Any = None, *, alpha: float = 1, beta: float = 1, **flags: int
) -> Ints:
    need(alpha == beta == 1 and flags.keys() <= {"transA", "transB"})
    need(_array(x).ndim == _array(y).ndim == 2)
    x, y = (
        (Ids(v.array.T) if isinstance(v, Ids) else v.T) if flags.get(flag) else v
        for v, flag in [(x, "transA"), (y, "transB")]
    )
    return _matmul(at, x, y, c, must_fit=True)  # it may add `c` at any point of its sum


def _window(
    x: Ints,
    kernel_shape: Wholes,
    strides: Wholes = None,
    pads: Wholes = None,
    dilations: Wholes = (),
    auto_pad: str = "NOTSET",
) -> tuple[tuple[int, ...], tuple[tuple[int, int], ...]]:
    """Return the strides, and the padding before and after each spatial axis."""
    rank = x.ndim - 2
    need(auto_pad == "NOTSET" or (auto_pad == "VALID" and not any(pads or ())))
    strides, pads = tuple(strides or [1] * rank), pads or [0] * 2 * rank
    need(len(kernel_shape) == len(strides) == rank > 0 and len(pads) == 2 * rank)
    need(set(dilations) <= {1} and min(strides) > 0 and min(pads) >= 0)
    padding = tuple(zip(pads[:rank], pads[rank:], strict=True))
    for size, width, ends in zip(x.shape[2:], kernel_shape, padding, strict=True):
        need(max(ends) < width <= size + sum(ends))
    return strides, padding


def _conv(
    at: Target, x: Operand, w: Any, bias: Any = None, *, group: int = 1, **window: Any
) -> Ints:
    ids, kernel = _ids(x), _numbers(at, w)
    need(tuple(window.pop("kernel_shape", kernel.shape[2:])) == kernel.shape[2:])
    need(ids.shape[1] == group * kernel.shape[1] and len(kernel) % group == 0)
    need(bias is None or _numbers(at, bias).shape == kernel.shape[:1])
    strides, padding = _window(ids, kernel.shape[2:], **window)
    last = np.moveaxis(ids, 1, -1), np.moveaxis(kernel, 1, -1)
    return np.moveaxis(at.builder.convolve(*last, bias, strides, padding, group), -1, 1)


def _pool(is_max: bool, at: Target, x: Operand, *, ceil_mode: int = 0, **window: Any) -> Ints:
    window.pop("storage_order" if is_max else "count_include_pad", None)
    strides, padding = _window(ids := _ids(x), **window)
    need(not ceil_mode and (is_max or not np.any(padding)))
    need(ids.size * math.prod(window["kernel_shape"]) <= ARRAY_ENTRIES * math.prod(strides))
    # A window that reaches the padding holds the edge too, so copies of that change no maximum.
    padded = np.pad(ids, [(0, 0), (0, 0), *padding], "edge")
    each = sliding_window_view(padded, window["kernel_shape"], tuple(range(2, ids.ndim)))
    each = each[:, :, *(slice(None, None, stride) for stride in strides)]
    each = each.reshape(*each.shape[: ids.ndim], -1)
    return at.builder.greatest(each, -1) if is_max else at.builder.sum(each, -1, mean=True)


def _pad(
    at: Target, x: Operand, pads: Wholes, value: Any = None, *, mode: str = "constant"
) -> Ints:
    ids, ends = _ids(x), np.reshape(pads, (2, -1)).T
    need(mode == "constant" and len(ends) == ids.ndim and ends.min() >= 0)
    need(math.prod((ends.sum(1) + ids.shape).tolist()) <= ARRAY_ENTRIES)
    fill = _as_ids(at, np.asarray(0 if value is None else value, at.dtype))
    return np.pad(ids, ends, constant_values=fill.item())


def _batch_norm(
    at: Target, x: Operand, *parameters: Any, epsilon: float = float(np.float32(1e-5)), **rest: Any
) -> Ints:
    need(rest.pop("spatial", 1) and not rest.pop("training_mode", 0))
    need(rest.keys() <= {"momentum"})
    ids = np.moveaxis(_ids(x), 1, -1)
    need(all(_numbers(at, each).shape == ids.shape[-1:] for each in parameters))
    scale, shift, mean, variance = parameters
    need(epsilon >= 0)
    return np.moveaxis(at.builder.normalise(ids, mean, variance, scale, shift, epsilon), -1, 1)


def _softmax(is_log: bool, at: Target, x: Operand, *, axis: int | None = None) -> Ints:
    ids = _ids(x)
    if at.opset >= 13:
        return at.builder.softmax(ids, -1 if axis is None else axis, is_log)
    rows = moves.flatten(ids, axis=1 if axis is None else axis)
    return at.builder.softmax(rows, -1, is_log).reshape(ids.shape)


def _activation(name: str, **usual: object) -> Callable[..., Ints]:
    def rule(at: Target, x: Operand, **attributes: object) -> Ints:
        need(attributes.items() <= usual.items())
        need(name != "leaky_relu" or at.dtype == np.float32)  # ONNX's slope is a float32
        return at.builder.activate(_ids(x), name)

    return rule


_PLAIN = "Relu Sigmoid Tanh Softplus Erf Abs Sqrt Reciprocal Exp Log Sin Cos Sign Floor Ceil Round"
RULES: dict[str, Callable[..., Ints]] = {
    **{kind: _activation(kind.lower()) for kind in _PLAIN.split()},
    "LeakyRelu": _activation("leaky_relu", alpha=float(np.float32(0.01))),
    "Elu": _activation("elu", alpha=1.0),
    "Gelu": _activation("gelu", approximate="none"),
    "Neg": lambda at, x: at.builder.scale(_ids(x), -1.0, 0.0),
    "Add": _add,
    "Sub": _sub,
    "Mul": _mul,
    "Div": _div,
    "MatMul": lambda at, x, y, bias=None, /: _matmul(at, x, y, bias),
    "Gemm": _gemm,
    "Pow": _pow,
    "ReduceSum": partial(_reduce, "sum"),
    "ReduceMean": partial(_reduce, "mean"),
    "ReduceMax": partial(_reduce, "max"),
    "Conv": _conv,
    "MaxPool": partial(_pool, True),
    "AveragePool": partial(_pool, False),
    "GlobalAveragePool": lambda at, x: _pool(False, at, x, kernel_shape=_ids(x).shape[2:]),
    "Pad": _pad,
    "BatchNormalization": _batch_norm,
    "Softmax": partial(_softmax, False),
    "LogSoftmax": partial(_softmax, True),
}
