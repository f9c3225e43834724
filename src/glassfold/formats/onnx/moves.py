"""NumPy versions of the ONNX operators that only rearrange entries, such as Transpose."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from glassfold.formats.onnx.messages import protos, to_array

Wholes: TypeAlias = Any  # an attribute in one opset, and an input in another


def need(condition: object) -> None:
    if not condition:
        raise ValueError("This is for the importer.")


def constant(**attributes: Any) -> np.ndarray:
    ((kind, value),) = attributes.items()
    if isinstance(value, protos.TensorProto):
        return to_array(value)
    return np.array(value, {"value_int": np.int64, "value_float": np.float32}[kind.rstrip("s")])


def shape_of(x: np.ndarray, *, start: int = 0, end: int | None = None) -> np.ndarray:
    return np.array(x.shape[start:end], np.int64)


def split(
    count: int, x: np.ndarray, split: Wholes = None, *, axis: int = 0, num_outputs: int = 0
) -> list[np.ndarray]:
    if split is None:
        need(num_outputs in (0, count))
        return np.split(x, count, axis)
    need(sum(split) == x.shape[axis] and min(split) > 0)
    return np.split(x, np.cumsum(split)[:-1], axis)


def flatten(x: np.ndarray, *, axis: int = 1) -> np.ndarray:
    need(abs(axis) <= x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), -1)


def _reshape(x: np.ndarray, shape: Wholes, *, allowzero: int = 0) -> np.ndarray:
    return x.reshape([n if n or allowzero else x.shape[i] for i, n in enumerate(shape)])


def _squeeze(x: np.ndarray, axes: Wholes = None) -> np.ndarray:
    need(axes is None or len(axes))
    return x.squeeze(None if axes is None else tuple(axes))


def _slice(
    x: np.ndarray, starts: Wholes, ends: Wholes, axes: Wholes = None, steps: Wholes = None
) -> np.ndarray:
    axes = range(len(starts)) if axes is None else axes
    steps = [1] * len(starts) if steps is None else steps
    cuts = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        need(step > 0 and cuts[axis] == slice(None))  # backward, ONNX clamps unlike Python
        cuts[axis] = slice(int(start), int(end), int(step))
    return x[tuple(cuts)]


def _dropout(x: np.ndarray, ratio: Any = None, training: Any = False, seed: int = 0) -> np.ndarray:
    need(not training)
    return x


MOVES: dict[str, Callable[..., np.ndarray]] = {
    "Identity": lambda x: x,
    "Dropout": _dropout,
    "Flatten": flatten,
    "Reshape": _reshape,
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Squeeze": _squeeze,
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(np.ravel(axes))),
    "Slice": _slice,
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
}
