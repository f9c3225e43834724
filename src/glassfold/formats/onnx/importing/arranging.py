"""From a wire to the entries of it that a pattern lists, with as few indices as will do."""

import math

import numpy as np

from glassfold.core.primitives.matrices import Transpose
from glassfold.core.primitives.routing import Broadcast, Take
from glassfold.core.types import Array, Seq, Token
from glassfold.core.values import Fixed
from glassfold.core.wiring import Wire
from glassfold.formats.onnx.importing.views import Refusal, item_of, reshaped, stepwise
from glassfold.ndarrays import Ints

_FEW = 64  # so many indices cost less than the layers that would replace them


def arranged(wire: Wire, pattern: Ints) -> Wire:
    """Of a sequence, each item is arranged."""
    if isinstance(wire.type, Token):
        if pattern.size > 1:
            raise Refusal("it repeats a token")
        return wire
    if isinstance(wire.type, Seq):
        if item_of(wire.type) == Array(*pattern.shape) and _counts_up(pattern):
            return wire
        return stepwise(lambda item: arranged(item, pattern), [wire], [True])
    size = math.prod(wire.shape)
    if pattern.size != size or not _counts_up(pattern):
        axes = _strides(pattern.ravel()) if pattern.size > _FEW else None
        wire = _taken(wire, pattern) if axes is None else _strided(wire, pattern, axes)
    return reshaped(wire, *pattern.shape)


def _counts_up(pattern: Ints) -> bool:
    return bool(np.array_equal(pattern.ravel(), np.arange(pattern.size)))


def _taken(wire: Wire, pattern: Ints) -> Wire:
    flat = reshaped(wire, math.prod(wire.shape))
    return Take(flat.type, Fixed(pattern.ravel()), 0)(flat)


def _strides(pattern: Ints) -> list[tuple[int, int]] | None:
    """The size and the stride of each axis, if the pattern is a strided view."""
    if len(pattern) == 1:
        return []
    gaps = np.diff(pattern)
    run = 1 + int(np.argmax(np.append(gaps != gaps[0], True)))
    if len(pattern) % run or np.any(np.diff(pattern.reshape(-1, run)) != gaps[0]):
        return None
    outer = _strides(pattern[::run])
    return None if outer is None else [*outer, (run, int(gaps[0]))]


def _strided(wire: Wire, pattern: Ints, axes: list[tuple[int, int]]) -> Wire:
    """A selection in the order of storage, a transpose of that, and a broadcast."""
    sizes = [size for size, _ in axes]
    distinct = pattern.reshape(sizes)[tuple(slice(None) if step else slice(1) for _, step in axes)]
    stored = np.argsort([-abs(step) for _, step in axes], kind="stable")
    in_storage = distinct.transpose(stored)
    if in_storage.size != math.prod(wire.shape) or not _counts_up(in_storage):
        wire = _taken(wire, in_storage)
    if not np.array_equal(in_storage.ravel(), distinct.ravel()):
        wire = reshaped(wire, *in_storage.shape)
        wire = Transpose(wire.type, tuple(np.argsort(stored).tolist()))(wire)
    if distinct.size == pattern.size:
        return wire
    wire = reshaped(wire, *distinct.shape)
    return Broadcast(wire.type, tuple(sizes))(wire)
