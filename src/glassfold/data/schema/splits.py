"""Training rows fit, validation rows choose, and test rows are only scored."""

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
    count: int, groups: np.ndarray | None, seed: int, *, test: bool, validation: bool
) -> tuple[Rows, Rows, Rows]:
    """Training, validation and test positions, at random. Each group keeps a training row."""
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
    if tested + validated > spare:
        raise GlassfoldError("Too few rows share a class to set any aside for testing.")
    parts = order[tested + validated :], order[tested : tested + validated], order[:tested]
    return np.sort(parts[0]), np.sort(parts[1]), np.sort(parts[2])


def _evenly_mixed(groups: np.ndarray, seed: int) -> tuple[Rows, int]:
    """An order whose every stretch has the groups in proportion, but that ends in one of each."""
    shuffled = np.random.default_rng(seed).permutation(len(groups))
    by_group = pd.Series(np.asarray(groups)[shuffled]).pipe(lambda s: s.groupby(s))
    rank, sizes = by_group.cumcount().to_numpy(), by_group.transform("size").to_numpy()
    is_kept = rank == sizes - 1
    place = np.where(is_kept, 1.0, (rank + 0.5) / sizes)
    return shuffled[np.argsort(place, kind="stable")], int((~is_kept).sum())
