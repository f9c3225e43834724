"""Finds likely wrong labels: those that a model which never saw the row finds very improbable."""

from typing import NamedTuple

import numpy as np
import scipy

from glassfold.data.schema.targets import UNSEEN
from glassfold.errors import counted
from glassfold.ndarrays import Ints
from glassfold.review.validation.evidence import Finding, is_beyond_chance
from glassfold.tasks.outputs import Outcomes

UNLIKELY, FAR = 0.02, 4.0  # a label's chance; an error, in half-widths of its interval
_LEAST_SHARE = 0.005


class Suspects(NamedTuple):
    positions: Ints  # the most suspect first
    expected: float | None  # how many there would be if the chances were right
    rows: int


def find_suspects(outcomes: Outcomes) -> Suspects | None:
    if outcomes.classes is not None:
        _, chances, truths, _ = outcomes.classes
        is_doubted = (chances < UNLIKELY) & (chances.max(axis=1, keepdims=True) > 0.5)
        rows, known = np.arange(len(truths)), truths != UNSEEN
        doubted = np.flatnonzero(is_doubted[rows, truths] & known)
        order = np.argsort(chances[rows, truths][doubted], kind="stable")
        return Suspects(
            doubted[order], float(np.sum(chances * is_doubted, where=known[:, None])), len(rows)
        )
    if (band := outcomes.band) is None:
        return None
    sizes = outcomes.badness / np.maximum((band.upper - band.lower) / 2, 1e-300)
    return Suspects(np.argsort(-sizes, kind="stable")[: np.sum(sizes > FAR)], None, len(sizes))


def label_findings(suspects: Suspects, target: str) -> list[Finding]:
    count = len(suspects.positions)
    if suspects.expected is None or count < max(
        2 * suspects.expected, _LEAST_SHARE * suspects.rows
    ):
        return []
    if not is_beyond_chance(scipy.special.pdtrc(count - 1, max(suspects.expected, 1))):
        return []
    message = (
        f"{count:,} of {counted(suspects.rows, 'row')} have a label to which the model gives under "
        f"{UNLIKELY:.0%}, where its own chances allow for about {max(suspects.expected, 1):,.0f}. "
        "Either those labels are wrong, or it is too sure of itself."
    )
    return [Finding("labels", [target], message, "low")]
