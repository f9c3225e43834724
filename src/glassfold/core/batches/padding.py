"""Pad packed examples to a few shapes, so that few programs are compiled, and unpad results."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from glassfold.core.batches.packing import Ragged, Store, size
from glassfold.core.pytrees import is_traced, leaves_of, map_leaves
from glassfold.core.types import atoms, map_atoms
from glassfold.core.values import Numeric, Padded, TreeValue, Value, select
from glassfold.deferred import jnp
from glassfold.ndarrays import Ints

SHORTEST_BUCKET, _LONG = 8, 256
_FEW_PLACES = 2**16  # in a padded batch: too few for their memory to matter
_WORTH_COMPILING = 2**16  # places of padding, which take about as long to run as a shape to compile


def power_of_two(least: int) -> int:
    return 1 << max(0, int(least) - 1).bit_length()


def bucket(length: int) -> int:
    """Round a sequence's length up for padding: to a power of two, or by finer steps if long."""
    whole = max(SHORTEST_BUCKET, power_of_two(length))
    step = whole if whole <= _LONG else whole // 8
    return max(1, -(-int(length) // step)) * step


def spans(store: Store) -> np.ndarray:
    """Return the length of each packed example's longest sequence or tree.

    Inputs that have the same length in every example need no padding, so they count as 0.
    """
    varying = [part.lengths for part in atoms(store) if isinstance(part, Ragged) and not part.even]
    return np.max([np.zeros(size(store), np.int32), *varying], axis=0)


def separate_long_examples(lengths: np.ndarray, width: int) -> list[tuple[NDArray[np.int32], int]]:
    """Separate the very long examples from the rest, and give each group its batch size.

    A very long example is run alone, since a full batch padded to its length would take several
    times the memory of all the data.
    """
    is_giant = lengths > max(_FEW_PLACES, 4 * lengths.sum(dtype=np.int64)) / width
    rows = np.arange(len(lengths), dtype=np.int32)
    groups = [(rows[~is_giant], width), (rows[is_giant], 1)]
    return [(rows, width) for rows, width in groups if len(rows)]


def round_capacities(store: Store) -> Store:
    """Round up the lengths that packed examples will be padded to, so that fewer shapes occur."""

    def loosen(part: Store) -> Store:
        if not isinstance(part, Ragged):
            return part
        return replace(
            part, values=round_capacities(part.values), longest=bucket(part.longest), even=False
        )

    return map_atoms(loosen, store)


def take(store: Store, rows: Numeric, reach: int | None = None) -> Value:
    """Gather the packed examples at `rows` into a batch, padded to a length of at most `reach`.

    None of their sequences may be longer than `reach`.
    """
    xp: Any = jnp if is_traced((store, rows)) else np

    def pick(array: Numeric, where: Numeric) -> Numeric:
        if not len(array):
            return xp.zeros((*where.shape, *array.shape[1:]), array.dtype)
        return xp.take(array, where, axis=0, mode="clip")

    def gather(part: Store, where: Numeric, reach: int | None) -> Value:
        if isinstance(part, tuple):
            return tuple(gather(inner, where, reach) for inner in part)
        if not isinstance(part, Ragged):
            return pick(part, where)
        capacity = max(1, part.longest if part.even or not reach else min(reach, part.longest))
        time = xp.arange(capacity, dtype=np.int32).reshape((1,) * where.ndim + (-1,))
        places = pick(part.starts, where)[..., None] + time
        lengths = None if part.even else pick(part.lengths, where)
        real = None if lengths is None else time < lengths[..., None]
        values = select(real, gather(part.values, places, None))
        if part.children is None:
            return Padded(values, lengths)
        return TreeValue(values, select(real, pick(part.children, places)), lengths)

    return gather(store, rows, reach)


@final
@dataclass(frozen=True)
class BatchLimits:
    """Limits on a batch's size (examples × padded length), which bound the memory that it needs."""

    places: int | None = None  # its examples times their length
    pairs: int | None = None  # its examples times the square of that
    step: int = 4  # the least by which two padded lengths differ, if places are limited

    def reach(self, length: int) -> int:
        """Return the length that a sequence of this length is padded to.

        A large network gets a finer choice of lengths, since for it padding costs more time than
        compiling for further lengths does.
        """
        if self.places is None:
            return bucket(length)
        step = max(self.step, power_of_two(length) // 16)
        return min(bucket(length), max(1, -(-int(length) // step)) * step)

    def rows(self, reach: int, most: int) -> int:
        """Return how many examples of the padded length `reach` fit in a batch, up to `most`."""
        limits = (self.places and self.places // reach), (self.pairs and self.pairs // reach**2)
        return max(1, min(limit for limit in (most, *limits) if limit is not None))


NO_LIMITS = BatchLimits()


def batches(
    store: Store, count: int, most: int, limit: BatchLimits, loosen: bool = True
) -> Iterator[tuple[Ints, Ints, Callable[[Store, Ints], Value]]]:
    """Yield batches of examples sorted by length, padded so that few distinct shapes occur.

    Each item has the examples' indices, those indices repeated to fill the batch, and a function
    that gathers and pads rows of this store, or of another with the same lengths.
    """
    lengths = np.resize(spans(round_capacities(store)), count)
    is_sequence = any(isinstance(part, Ragged) for part in atoms(store))

    def pick(store: Store, rows: Ints, reach: int) -> Value:
        return take(round_capacities(store) if loosen else store, rows, reach)

    for group, widest in separate_long_examples(lengths * loosen, min(most, power_of_two(count))):
        order, parts, reaches = group[np.argsort(lengths[group], kind="stable")], [], []
        while len(order):
            width = widest
            while True:  # halved until the longest example that it would hold fits
                reach = limit.reach(lengths[order[:width]].max())
                if width <= limit.rows(reach if is_sequence else 1, widest):
                    break
                width //= 2
            parts.append((order[:width], width))
            reaches.append(reach)
            order = order[width:]
        if limit.places is None and limit.pairs is None:
            reaches = _fewer_lengths(reaches, widest)
        for (rows, width), reach in zip(parts, reaches, strict=True):
            yield rows, np.resize(rows, width), partial(pick, reach=reach)


def _fewer_lengths(reaches: list[int], width: int) -> list[int]:
    """Pad batches to the next longer length in use, where that costs less than compiling theirs."""
    for shorter, longer in itertools.pairwise(sorted(set(reaches))):
        if reaches.count(shorter) * width * (longer - shorter) < _WORTH_COMPILING:
            reaches = [longer if reach == shorter else reach for reach in reaches]
    return reaches


def chunks(
    store: Store, count: int, most: int, limit: BatchLimits = NO_LIMITS
) -> Iterator[tuple[np.ndarray, np.ndarray, Value]]:
    """Yield padded batches of the examples, in order of length.

    Each item has the examples' indices, those indices repeated to fill the batch, and the batch.
    """
    for rows, filled, pick in batches(store, count, most, limit):
        yield rows, filled, pick(store, filled)


def resize_array(array: Numeric, shape: tuple[int, ...]) -> Numeric:
    """Cut an array to this shape, or pad it with zeros, on every axis."""
    array = array[tuple(map(slice, shape))]
    xp: Any = np if isinstance(array, np.ndarray) else jnp
    return xp.pad(array, [(0, size - has) for size, has in zip(shape, array.shape, strict=True)])


def example(batch: Value, row: int) -> Value:
    """Return one example of a padded batch, with its padding removed if its lengths are known."""
    if isinstance(batch, tuple):
        return tuple(example(part, row) for part in batch)
    if not isinstance(batch, Padded | TreeValue):
        return batch[row]
    one = map_leaves(lambda leaf: leaf[row], batch)
    if is_traced(one.lengths):
        return one
    length = len(leaves_of(one.values)[0]) if one.lengths is None else int(one.lengths)
    one = map_leaves(lambda leaf: leaf[:length], replace(one, lengths=None))
    values = stacked(_drop_even_padding(one.values))
    if any(isinstance(part, Padded | TreeValue) for part in atoms(values)):
        values = [example(one.values, step) for step in range(length)]
    return TreeValue(values, one.children) if isinstance(one, TreeValue) else values


def _drop_even_padding(batch: Value) -> Value:
    """Drop the padding and the lengths of sequences that are all equally long."""

    def even(part: Value) -> Value:
        if not isinstance(part, Padded) or part.lengths is None or is_traced(part.lengths):
            return part
        lengths = np.unique(part.lengths)
        if len(lengths) != 1:
            return part
        return Padded(map_leaves(lambda leaf: leaf[:, : lengths[0]], part.values))

    return map_atoms(even, batch)


def stacked(batch: Value) -> Value:
    """Unwrap a batch's sequences into plain stacked arrays, where they have no padding."""

    def plain(part: Value) -> Value:
        if not isinstance(part, Padded | TreeValue):
            return part
        inner = stacked(part.values)
        is_plain = isinstance(part, Padded) and part.lengths is None
        return inner if is_plain else replace(part, values=inner)

    return map_atoms(plain, batch)


def padded_as(x: Value, scores: Value) -> Value:
    """Pad attribution scores or gradients with zeros, to match an input `x` that came padded."""
    if isinstance(x, tuple) and isinstance(scores, tuple):
        return tuple(map(padded_as, x, scores))
    if not isinstance(x, Padded | TreeValue) or isinstance(scores, list):
        return scores
    values = scores.values if isinstance(scores, Padded | TreeValue) else scores
    if isinstance(x.values, list) or any(isinstance(p, Padded | list) for p in atoms(values)):
        return scores
    return replace(
        x, values=map_leaves(lambda a, s: resize_array(s, np.shape(a)), x.values, values)
    )
