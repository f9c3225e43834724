"""NumPy versions of the ONNX operators that only rearrange entries, such as Transpose."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from glassfold.formats.onnx.messages import protos, to_array
from glassfold.limits import ARRAY_ENTRIES
from glassfold.ndarrays import Ints

Wholes: TypeAlias = Any  # an attribute in one opset, and an input in another


class Ids(NamedTuple):
    """An ONNX tensor that depends on the input. `array` has each entry's id in the flat graph."""

    array: Ints
    is_whole: bool = False  # whether the file takes them as integers or as flags

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape


Operand: TypeAlias = Ids | np.ndarray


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


def moved_inputs(kind: str, count: int) -> range:
    """Return which inputs of an operator have the entries that it moves. The others say where."""
    return range(count)[JOINED.get(kind, slice(1))]


def _dropout(x: np.ndarray, ratio: Any = None, training: Any = False, seed: int = 0) -> np.ndarray:
    need(not training)
    return x


def _expand(x: np.ndarray, shape: Wholes) -> np.ndarray:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape)))


def _resize(
    x: np.ndarray,
    roi: Any,
    scales: Any,
    *,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    mode: str = "nearest",
    cubic_coeff_a: float = 0,
) -> np.ndarray:
    """Enlarge by repeating each entry, which is all that PyTorch's usual upsampling does."""
    need((mode, coordinate_transformation_mode, nearest_mode) == ("nearest", "asymmetric", "floor"))
    need(set(scales.tolist()) <= {1, 2, 4, 8} and x.size * math.prod(scales) <= ARRAY_ENTRIES)
    for axis, scale in zip(range(x.ndim), scales, strict=True):
        x = x.repeat(int(scale), axis)
    return x


def scatter(x: np.ndarray, indices: Wholes, updates: Any, *, reduction: str = "none") -> np.ndarray:
    """ScatterND, by fixed indices."""
    depth = indices.shape[-1]
    need(reduction == "none" and updates.shape == indices.shape[:-1] + x.shape[depth:])
    places = np.arange(math.prod(x.shape[:depth])).reshape(x.shape[:depth])
    places = np.ravel(places[tuple(np.moveaxis(indices, -1, 0))])
    if len(np.unique(places)) < len(places):
        raise ValueError("two updates have one place, and ONNX does not say which wins")
    rows = x.reshape(-1, *x.shape[depth:]).copy()
    rows[places] = updates.reshape(len(places), *x.shape[depth:])
    return rows.reshape(x.shape)


# For the operators that join the entries of several tensors: which of their inputs those are.
JOINED = {"Concat": slice(None), "ScatterND": slice(None, None, 2), "Where": slice(1, None)}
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
    "Expand": _expand,
    "Resize": _resize,
    "Concat": lambda *xs, axis: np.concatenate(xs, axis),
    "ScatterND": scatter,
    "Where": lambda condition, x, y: np.asarray(np.where(condition, x, y)),
}
