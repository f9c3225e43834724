"""Schedules, which say which examples go into which batch and how far each is padded."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import final

import numpy as np
from numpy.typing import NDArray

from glassfold.ndarrays import Ints

# Sequences are sorted by length within pools of this many batches: enough that a batch wastes
# little on padding, and few enough that the batches differ from epoch to epoch.
POOL = 128
_MOST_CAPACITIES, _WORTH_COMPILING = 6, 150_000  # in padded places, over the whole run


@final
@dataclass(frozen=True)
class Schedule:
    """The assignment of examples to batches for one epoch. Each is in exactly one batch."""

    batches: NDArray[np.int32]  # steps × batch size; −1 fills a batch that is short
    reaches: Ints  # for each step, the length that its sequences are padded to
    has_gaps: bool

    def divisible_by(self, devices: int) -> "Schedule":
        """Pad the batches with empty rows, so that they divide evenly among the devices."""
        if not (missing := -self.batches.shape[1] % devices):
            return self
        wider = np.pad(self.batches, [(0, 0), (0, missing)], constant_values=-1)
        return Schedule(wider, self.reaches, True)

    def runs(self) -> Iterator[tuple[int, int, int]]:
        """Yield `(start, stop, length)` for each run of batches that are padded to one length."""
        edges = [0, *(np.flatnonzero(np.diff(self.reaches)) + 1).tolist(), len(self.reaches)]
        for start, stop in itertools.pairwise(edges):
            yield start, stop, int(self.reaches[start])


def in_order(sizes: np.ndarray, batch_size: int, edges: Ints) -> Schedule:
    return _cut_into_batches(np.arange(len(sizes)), sizes, batch_size, edges)


def by_length(sizes: np.ndarray, batch_size: int, edges: Ints) -> Schedule:
    return _cut_into_batches(np.argsort(sizes, kind="stable"), sizes, batch_size, edges)


def shuffled(
    sizes: np.ndarray, batch_size: int, edges: Ints, random: np.random.Generator
) -> Schedule:
    """Return a random schedule in which each batch has examples of similar length."""
    order = random.permutation(len(sizes))
    if not sizes.any():
        return _cut_into_batches(order, sizes, batch_size, edges)
    pools = np.arange(len(sizes)) // (POOL * batch_size)
    plan = _cut_into_batches(order[np.lexsort((sizes[order], pools))], sizes, batch_size, edges)
    mixed = random.permutation(len(plan.batches))
    return Schedule(plan.batches[mixed], plan.reaches[mixed], plan.has_gaps)


def _cut_into_batches(
    order: np.ndarray, sizes: np.ndarray, batch_size: int, edges: Ints
) -> Schedule:
    filled = np.pad(order, (0, -len(order) % batch_size), constant_values=-1)
    batches = filled.reshape(-1, batch_size).astype(np.int32)
    longest = np.where(batches >= 0, sizes[batches], 0).max(axis=1)
    return Schedule(batches, edges[np.searchsorted(edges, longest)], len(filled) > len(order))


def choose_capacities(sizes: np.ndarray, passes: int, count: int | None = None) -> np.ndarray:
    """Choose the few lengths that batches are padded to.

    Each length costs a compilation, so one is added only if it saves enough padding. If `count` is
    given, up to that many are chosen whatever they save.
    """
    lengths, counts = np.unique(np.maximum(sizes, 1), return_counts=True)
    shorter, edges = np.cumsum(counts), np.array([len(lengths) - 1])
    while len(edges) < min(count or _MOST_CAPACITIES, len(lengths)):
        above = np.searchsorted(edges, np.arange(len(lengths)))
        helped = shorter - np.append(0, shorter[edges])[above]
        saved = helped * (lengths[edges[above]].astype(np.int64) - lengths)
        if count is None and passes * saved.max() < _WORTH_COMPILING:
            break
        edges = np.sort(np.append(edges, saved.argmax()))
    return lengths[edges]
