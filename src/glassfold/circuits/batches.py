"""Puts pairs of prompts into batches, with little padding and few shapes to compile."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, final

import numpy as np

from glassfold.attribution.next_tokens import TokenTarget
from glassfold.ndarrays import Ints

_BATCH_TOKENS, _CHUNK_TOKENS = 384, 80
_LEAST_FILLED = 2 / 3  # of a batch's width, by each of its rows


class Pair(NamedTuple):
    """A prompt and its baseline, each as runs × tokens. What is measured is the sum over the runs.

    There are two runs where the answers that are compared differ before their last tokens.
    """

    x: Ints
    baseline: Ints
    target: TokenTarget


class Batch(NamedTuple):
    x: Ints
    baseline: Ints
    target: TokenTarget
    owners: Ints  # the pair that each run belongs to


def chunk_size(width: int) -> int:
    """Return how many runs to split by head at once. More would be slow, in fresh memory."""
    return max(1, _CHUNK_TOKENS // width)


@final
class Batcher:
    """Makes batches whose shapes suit the `main` pairs, and serve the `others` too."""

    def __init__(self, main: Sequence[Pair], others: Sequence[Pair]) -> None:
        self._widths: dict[int, int] = {}  # by a pair's length
        width = math.inf
        for length in sorted({pair.x.shape[1] for pair in (*main, *others)}, reverse=True):
            width = width if length >= _LEAST_FILLED * width else length
            self._widths[length] = int(width)
        self._sizes = {}  # by width
        for width in self._widths.values():
            runs = len(self._runs(main, width) or self._runs(others, width))
            step = chunk_size(width)
            sizes = range(step, max(step, _BATCH_TOKENS // width) + 1, step)
            # Each batch costs about one more chunk, since it must read all the weights.
            costs = [math.ceil(runs / size) * (size + step) for size in sizes]
            self._sizes[width] = sizes[int(np.argmin(costs))]

    def leading(self, pairs: Sequence[Pair], share: float, most: int) -> int:
        """Return how many first pairs fill this share of the batches, but from 1 to `most`."""
        filled = np.cumsum([len(p.x) / self._sizes[self._widths[p.x.shape[1]]] for p in pairs])
        return max(1, int((filled < np.clip(round(share * filled[-1]), 1, most) + 1e-6).sum()))

    def batches(self, pairs: Sequence[Pair]) -> Iterator[Batch]:
        for width, size in self._sizes.items():
            runs = self._runs(pairs, width)
            for first in range(0, len(runs), size):
                yield _batch(pairs, runs[first : first + size], size, width)

    def _runs(self, pairs: Sequence[Pair], width: int) -> list[tuple[int, int]]:
        fitting = (i for i, pair in enumerate(pairs) if self._widths[pair.x.shape[1]] == width)
        return [(owner, run) for owner in fitting for run in range(len(pairs[owner].x))]


def _batch(pairs: Sequence[Pair], runs: list[tuple[int, int]], size: int, width: int) -> Batch:
    """Pad with zeros. A run that only fills the batch then has no weight, and adds nothing."""
    terms = max(pairs[owner].target.tokens.shape[1] for owner, _ in runs)
    x, baseline = np.zeros((2, size, width), np.int32)
    positions, tokens = np.zeros((2, size, terms), np.int32)
    weights, owners = np.zeros((size, terms)), np.zeros(size, int)
    for row, (owner, run) in enumerate(runs):
        pair, owners[row] = pairs[owner], owner
        given = pair.x, pair.baseline, *pair.target[:3]
        for whole, part in zip((x, baseline, positions, tokens, weights), given, strict=True):
            whole[row, : part.shape[1]] = part[run]
    return Batch(x, baseline, TokenTarget(positions, tokens, weights), owners)
