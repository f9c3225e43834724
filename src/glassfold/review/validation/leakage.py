"""Detects two kinds of leakage: a column that gives the target away, and repeated rows."""

from itertools import pairwise

import numpy as np
import pandas as pd

from glassfold.review.seen import is_beyond_repeating
from glassfold.review.validation.association import Association
from glassfold.review.validation.evidence import Finding, is_beyond_chance, percent
from glassfold.tasks.features import FeatureValues

_NEARLY_CERTAIN, _STRONG, _FAR_AHEAD, _MOST_LEAKS = 0.98, 0.84, 3, 3
_LEAST_REPEATED, _MANY_REPEATED, _ROWS_TRIED = 0.005, 0.05, 5000


def find_leaks(ranked: list[Association]) -> list[Association]:
    """Return the columns that may leak the target.

    Such a column alone predicts it almost perfectly, or far better than any other does.

    A model's only column is never a leak, since it is meant to predict the target.
    """
    count = sum(column.strength >= _NEARLY_CERTAIN for column in ranked) if ranked[1:] else 0
    for place, (column, following) in enumerate(pairwise(ranked[: _MOST_LEAKS + 1])):
        left, left_by_others = 1 - column.strength, 1 - max(following.strength, 0)
        if column.strength >= _STRONG and _FAR_AHEAD * left < left_by_others:
            count = max(count, place + 1)
    return [column for column in ranked[:count] if is_beyond_chance(column.p, len(ranked))]


def leakage_finding(leak: Association, target: str) -> Finding:
    return Finding(
        "leakage",
        [leak.column],
        f"Column {leak.column!r} may leak the target: alone it predicts {target!r}, with "
        f"{leak.in_words}. If it is not known before the outcome, the scores flatter the model. "
        "Then train again without it: glassfold train takes --ignore for that.",
        "high",
    )


def chance_of_repeats(features: list[FeatureValues]) -> float:
    """Estimate the share of rows that would equal another row by chance, with no copying.

    Each column in turn is given another row's value, and the altered rows that match a real row are
    counted. Such near matches are common if rows repeat by chance, but copying does not create
    them.
    """
    hashes = [
        pd.util.hash_array(column.values) * np.uint64(2 * i + 1)
        for i, column in enumerate(features)
    ]
    whole, random = sum(hashes[1:], hashes[0]), np.random.default_rng(0)
    rows, donors = random.integers(len(whole), size=(2, _ROWS_TRIED))
    known, most = np.unique(whole), 0.0
    for column in hashes:
        moved = (whole[rows] - column[rows] + column[donors])[column[rows] != column[donors]]
        is_known = known[known.searchsorted(moved) % len(known)] == moved
        most = max(most, is_known.sum() / max(len(moved), _ROWS_TRIED / 10))
    return float(most)


def overlap_findings(
    seen: int, rows: int, chance: float | None, which: str, sequel: str
) -> list[Finding]:
    """Return a finding if more rows repeat training rows than chance explains.

    `seen` counts the repeats among all `rows`. `chance` is the share expected by chance, or None if
    the data is not a table.
    """
    if seen < _LEAST_REPEATED * rows or not is_beyond_repeating(seen, rows, chance or 0):
        return []
    beyond = ", which is more than chance would give" * (chance is not None)
    message = (
        f"{seen:,} of the {rows:,} {which} ({percent(seen / rows)}) repeat a row that was seen in "
        f"training{beyond}. {sequel}"
    )
    return [Finding("overlap", [], message, "high" if seen >= _MANY_REPEATED * rows else "medium")]
