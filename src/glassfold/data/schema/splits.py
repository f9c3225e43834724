"""Training rows fit, validation rows choose, and test rows are only scored."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from glassfold.errors import GlassfoldError, counted

TEST_SHARE, VALIDATION_SHARE = 0.2, 0.1
FEWEST_ROWS = 8
# A small validation set chooses by luck, so it gets up to twice its share to reach this size.
_ENOUGH_TO_CHOOSE, _PLENTY_TO_CHOOSE = 500, 5000

Rows = NDArray[np.intp]


def split(
    count: int,
    groups: np.ndarray | None,
    seed: int,
    blocks: Rows | None = None,
    /,
    *,
    test: bool,
    validation: bool,
) -> tuple[Rows, Rows, Rows]:
    """Training, validation and test positions, at random. Each group keeps a training row.

    With `blocks`, rows that have one number there stay together, and the highest are tested.
    """
    if count < FEWEST_ROWS:
        raise GlassfoldError(
            f"{counted(count, 'labelled row')} cannot be split into training, validation and test "
            f"rows: at least {FEWEST_ROWS} are needed."
        )
    order, spare = _evenly_mixed(np.zeros(count) if groups is None else groups, seed)
    tested = round(TEST_SHARE * count) if test else 0
    share = VALIDATION_SHARE * (count - tested)
    held = np.clip(share, min(_ENOUGH_TO_CHOOSE, 2 * share), _PLENTY_TO_CHOOSE)
    validated = max(1, round(float(held))) if validation else 0
    if blocks is not None:
        part = _cut(blocks, [count - tested - validated, validated, tested])
        return np.flatnonzero(part == 0), np.flatnonzero(part == 1), np.flatnonzero(part == 2)
    if tested + validated > spare:
        raise GlassfoldError("Too few rows share a class to set any aside for testing.")
    parts = order[tested + validated :], order[tested : tested + validated], order[:tested]
    return np.sort(parts[0]), np.sort(parts[1]), np.sort(parts[2])


def folds(count: int, groups: np.ndarray | None, seed: int, many: int, blocks: Rows | None) -> Rows:
    """The fold of each row, from 0. There are fewer than `many` if the rows or blocks are."""
    if blocks is not None:
        many = int(np.clip(len(np.unique(blocks)), 2, many))
        return _cut(blocks, [count / many] * many)
    shuffled = np.random.default_rng([seed, 1]).permutation(count)
    order = shuffled if groups is None else shuffled[np.argsort(groups[shuffled], kind="stable")]
    return np.argsort(order) % many


def _cut(blocks: Rows, sizes: Sequence[float]) -> Rows:
    """The part of each row. Parts take whole blocks in order, as near to their sizes as can be."""
    _, block, counts = np.unique(blocks, return_inverse=True, return_counts=True)
    wanted, ends = np.flatnonzero(sizes), np.cumsum(counts)
    if len(counts) < len(wanted):
        raise GlassfoldError(
            f"The column to split by has {counted(len(counts), 'value')} in the rows that are to "
            f"be cut into {len(wanted)} parts. Each part needs a value of its own."
        )
    part, first = np.zeros(len(counts), np.intp), 0
    for i, (each, end) in enumerate(zip(wanted, np.cumsum(sizes)[wanted], strict=True)):
        room = len(counts) - (len(wanted) - 1 - i)
        part[first:], first = each, first + 1 + int(np.abs(ends[first:room] - end).argmin())
    return part[block]


def _evenly_mixed(groups: np.ndarray, seed: int) -> tuple[Rows, int]:
    """An order whose every stretch has the groups in proportion, but that ends in one of each."""
    shuffled = np.random.default_rng(seed).permutation(len(groups))
    by_group = pd.Series(np.asarray(groups)[shuffled]).pipe(lambda s: s.groupby(s))
    rank, sizes = by_group.cumcount().to_numpy(), by_group.transform("size").to_numpy()
    is_kept = rank == sizes - 1
    place = np.where(is_kept, 1.0, (rank + 0.5) / sizes)
    return shuffled[np.argsort(place, kind="stable")], int((~is_kept).sum())
