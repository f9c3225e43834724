"""Computes, for the direct lowering, the ONNX operators whose inputs are all constants."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from glassfold.flat_graph.builder import GraphBuilder
from glassfold.formats.onnx.messages import dtype_of, to_array
from glassfold.formats.onnx.moves import Ids, Operand, Wholes, need
from glassfold.limits import ARRAY_ENTRIES
from glassfold.ndarrays import Floats, Ints


def fold(kind: str, operands: list[Any], attributes: dict[str, Any]) -> np.ndarray:
    need(math.prod(np.broadcast_shapes(*(x.shape for x in operands))) <= ARRAY_ENTRIES)
    need(len({x.dtype for x in operands}) == 1)
    with np.errstate(all="ignore"):
        return np.asarray(RULES[kind](*operands, **attributes))


def exactly(x: np.ndarray, dtype: np.dtype[Any]) -> Floats:
    """Return a finite constant, of whole numbers or of this float type, in that type."""
    need(x.dtype == dtype or (x.dtype.kind in "bi" and np.all((x >= -(2**24)) & (x <= 2**24))))
    need(np.isfinite(x).all())
    return x.astype(dtype, copy=False)


def as_ids(builder: GraphBuilder, x: Operand) -> Ints:
    if isinstance(x, Ids):
        return x.array
    if not x.size:
        return np.zeros(x.shape, int)
    return builder.constant(exactly(x, builder.rounding.network))


def _cast(x: np.ndarray, *, to: int) -> np.ndarray:
    dtype = dtype_of(to)
    need(x.dtype.kind in "bif" and dtype.kind in "bif")
    need(dtype.kind != "i" or np.all(abs(x.astype(float)) <= np.iinfo(dtype).max))
    return x.astype(dtype)


def _filled(shape: Wholes, *, value: Any = None) -> np.ndarray:
    fill = np.float32(0) if value is None else to_array(value).reshape(())
    return np.broadcast_to(fill, shape.tolist())


def _range(start: Any, limit: Any, delta: Any) -> np.ndarray:
    need(start.dtype.kind == "i" and abs(int(limit) - int(start)) <= ARRAY_ENTRIES)
    return np.arange(int(start), int(limit), int(delta), dtype=start.dtype)


def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    need(y.all())
    return x / y if x.dtype.kind == "f" else np.sign(x) * np.sign(y) * (abs(x) // abs(y))


def _binary(function: np.ufunc) -> Callable[..., np.ndarray]:
    return lambda x, y, /: function(x, y)  # a ufunc would take a third input for its output


RULES: dict[str, Callable[..., np.ndarray]] = {
    "Cast": _cast,
    "ConstantOfShape": _filled,
    "Range": _range,
    "Div": _divide,
    "Neg": lambda x: -x,
    "Not": lambda x: x == 0,  # a flag that varies comes as a whole number
    "Add": _binary(np.add),
    "Sub": _binary(np.subtract),
    "Mul": _binary(np.multiply),
    "Min": _binary(np.minimum),
    "Max": _binary(np.maximum),
    "And": _binary(np.logical_and),
    "Or": _binary(np.logical_or),
    "Equal": _binary(np.equal),
    "Less": _binary(np.less),
    "LessOrEqual": _binary(np.less_equal),
    "Greater": _binary(np.greater),
    "GreaterOrEqual": _binary(np.greater_equal),
}
