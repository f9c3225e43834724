"""Reorders the entries of a traced value, using layers that store as few indices as possible."""

import math

import numpy as np

from glassfold.core.primitives.matrices import Transpose
from glassfold.core.primitives.routing import Broadcast, Take
from glassfold.core.types import Array, Seq, Token
from glassfold.core.values import Fixed
from glassfold.core.wiring import Wire
from glassfold.formats.onnx.importing.views import (
    UnsupportedGraph,
    item_of,
    map_steps,
    reshape_wire,
)
from glassfold.ndarrays import Ints

_FEW = 64  # so many indices cost less than the layers that would replace them


def gather_entries(wire: Wire, pattern: Ints) -> Wire:
    """Index a traced value (a wire) by the flat indices in `pattern`, like NumPy's `take`.

    In a sequence, each item is indexed.
    """
    if isinstance(wire.type, Token):
        if pattern.size > 1:
            raise UnsupportedGraph("it repeats a token")
        return wire
    if isinstance(wire.type, Seq):
        if item_of(wire.type) == Array(*pattern.shape) and is_in_order(pattern):
            return wire
        return map_steps(lambda item: gather_entries(item, pattern), [wire], [True])
    size = math.prod(wire.shape)
    if pattern.size != size or not is_in_order(pattern):
        axes = _strides(pattern.ravel()) if pattern.size > _FEW else None
        wire = _take(wire, pattern) if axes is None else _gather_strided(wire, pattern, axes)
    return reshape_wire(wire, *pattern.shape)


def is_in_order(pattern: Ints) -> bool:
    return bool(np.array_equal(pattern.ravel(), np.arange(pattern.size)))


def _take(wire: Wire, pattern: Ints) -> Wire:
    flat = reshape_wire(wire, math.prod(wire.shape))
    return Take(flat.type, Fixed(pattern.ravel()), 0)(flat)


def _strides(pattern: Ints) -> list[tuple[int, int]] | None:
    """Express the flat indices `pattern` as a strided array, with a size and stride for each axis.

    Return None if the indices are not evenly strided.
    """
    if len(pattern) == 1:
        return []
    gaps = np.diff(pattern)
    run = 1 + int(np.argmax(np.append(gaps != gaps[0], True)))
    if len(pattern) % run or np.any(np.diff(pattern.reshape(-1, run)) != gaps[0]):
        return None
    outer = _strides(pattern[::run])
    return None if outer is None else [*outer, (run, int(gaps[0]))]


def _gather_strided(wire: Wire, pattern: Ints, axes: list[tuple[int, int]]) -> Wire:
    """Index a traced value by evenly strided indices, as a slice, a transpose and a broadcast."""
    sizes = [size for size, _ in axes]
    distinct = pattern.reshape(sizes)[tuple(slice(None) if step else slice(1) for _, step in axes)]
    stored = np.argsort([-abs(step) for _, step in axes], kind="stable")
    in_storage = distinct.transpose(stored)
    if in_storage.size != math.prod(wire.shape) or not is_in_order(in_storage):
        wire = _take(wire, in_storage)
    if not np.array_equal(in_storage.ravel(), distinct.ravel()):
        wire = reshape_wire(wire, *in_storage.shape)
        wire = Transpose(wire.type, tuple(np.argsort(stored).tolist()))(wire)
    if distinct.size == pattern.size:
        return wire
    wire = reshape_wire(wire, *distinct.shape)
    return Broadcast(wire.type, tuple(sizes))(wire)
