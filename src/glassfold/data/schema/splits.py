"""Splits rows into training, validation and test sets, or into cross-validation folds."""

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
    """Split `count` rows at random, and return the training, validation and test row indices.

    `groups` holds each row's class. The split is stratified by class, and each class keeps a
    training row. With `blocks`, rows that share a block number stay together, and the blocks with
    the highest numbers become the test rows.
    """
    if count < FEWEST_ROWS:
        raise GlassfoldError(
            f"{counted(count, 'labelled row')} cannot be split into training, validation and test "
            f"rows: at least {FEWEST_ROWS} are needed."
        )
    order, spare = _stratified_order(np.zeros(count) if groups is None else groups, seed)
    tested = round(TEST_SHARE * count) if test else 0
    share = VALIDATION_SHARE * (count - tested)
    held = np.clip(share, min(_ENOUGH_TO_CHOOSE, 2 * share), _PLENTY_TO_CHOOSE)
    validated = max(1, round(float(held))) if validation else 0
    if blocks is not None:
        part = _assign_blocks(blocks, [count - tested - validated, validated, tested])
        return np.flatnonzero(part == 0), np.flatnonzero(part == 1), np.flatnonzero(part == 2)
    if tested + validated > spare:
        raise GlassfoldError(
            "The classes have too few rows each to set any aside for testing. Give more rows, or "
            "merge rare classes."
        )
    parts = order[tested + validated :], order[tested : tested + validated], order[:tested]
    return np.sort(parts[0]), np.sort(parts[1]), np.sort(parts[2])


def assign_folds(
    count: int, groups: np.ndarray | None, seed: int, fold_count: int, blocks: Rows | None
) -> Rows:
    """Assign each row to a cross-validation fold, numbered from 0 and stratified by `groups`.

    Rows of one block stay together. Too few rows or blocks give fewer than `fold_count` folds.
    """
    if blocks is not None:
        fold_count = int(np.clip(len(np.unique(blocks)), 2, fold_count))
        return _assign_blocks(blocks, [count / fold_count] * fold_count)
    shuffled = np.random.default_rng([seed, 1]).permutation(count)
    order = shuffled if groups is None else shuffled[np.argsort(groups[shuffled], kind="stable")]
    return np.argsort(order) % fold_count


def _assign_blocks(blocks: Rows, sizes: Sequence[float]) -> Rows:
    """Divide the rows into parts of about these `sizes`, and return each row's part number.

    Rows with the same block number stay together, and the blocks are taken in order.
    """
    _, block, counts = np.unique(blocks, return_inverse=True, return_counts=True)
    wanted, ends = np.flatnonzero(sizes), np.cumsum(counts)
    if len(counts) < len(wanted):
        raise GlassfoldError(
            f"The column to split by has {counted(len(counts), 'value')} in the rows that must be "
            f"split into {len(wanted)} sets, such as training and test. Rows with the same value "
            "stay together, so choose a column with more distinct values."
        )
    part, first = np.zeros(len(counts), np.intp), 0
    for i, (each, end) in enumerate(zip(wanted, np.cumsum(sizes)[wanted], strict=True)):
        room = len(counts) - (len(wanted) - 1 - i)
        part[first:], first = each, first + 1 + int(np.abs(ends[first:room] - end).argmin())
    return part[block]


def _stratified_order(groups: np.ndarray, seed: int) -> tuple[Rows, int]:
    """Shuffle the row indices so that each class (in `groups`) is spread evenly through them.

    One row of each class is put last, to be kept for training. The number of rows before those last
    ones is returned too.
    """
    shuffled = np.random.default_rng(seed).permutation(len(groups))
    by_group = pd.Series(np.asarray(groups)[shuffled]).pipe(lambda s: s.groupby(s))
    rank, sizes = by_group.cumcount().to_numpy(), by_group.transform("size").to_numpy()
    is_kept = rank == sizes - 1
    place = np.where(is_kept, 1.0, (rank + 0.5) / sizes)
    return shuffled[np.argsort(place, kind="stable")], int((~is_kept).sum())
