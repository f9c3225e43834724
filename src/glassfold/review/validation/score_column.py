"""Reads another model's scores from a column of the data, and says what they allow to compare."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, final

import numpy as np
import scipy

from glassfold.data.readers.cells import Cells
from glassfold.data.schema.columns import read_numbers
from glassfold.data.schema.targets import UNSEEN, Classes, Quantity, Target
from glassfold.errors import GlassfoldError, choose, listed
from glassfold.ndarrays import Floats
from glassfold.review.validation.evidence import is_beyond_chance
from glassfold.tasks.metrics import metrics
from glassfold.tasks.outputs import Outcomes, outcomes
from glassfold.tasks.protocol import Examples

RANK_CORRELATION = "rank_correlation"
_OF_ORDER = "auc", "gini", "ks", "average_precision", RANK_CORRELATION
_OF_DECISIONS = "accuracy", "precision", "recall", "cost"
_OF_A_NUMBER = {"quantity": "predicted values", "ranking": "an order only"}
_OF_CLASSES = {"class": "predicted classes"}
_OF_TWO_CLASSES = _OF_CLASSES | {
    "probability": "probabilities",
    "percent": "percentages",
    "log-odds": "log-odds",
    "ranking": "an order only",
}
_CERTAIN = {"probability": 1, "percent": 100}


@final
@dataclass(frozen=True)
class ColumnScorer:
    """Scores answers as a task does, by only those metrics that a column of scores allows."""

    steps_ahead: ClassVar[int | None] = None
    target: Any
    allowed: tuple[str, ...] | None = None  # None allows all
    # For scores that are only an order: all of them, and the model's outputs, each sorted.
    scale: tuple[Floats, Floats] | None = None

    def score(
        self, answers: Floats, ys: Any, main_only: bool = False, weights: Floats | None = None
    ) -> dict[str, float]:
        scores = metrics(self.target, answers, ys, main_only, weights)
        if isinstance(self.target, Quantity) and np.ptp(ys) and np.ptp(answers):
            spread = np.cov(scipy.stats.rankdata([answers[:, 0], ys], axis=1), aweights=weights)
            scores[RANK_CORRELATION] = float(spread[0, 1] / np.sqrt(spread[0, 0] * spread[1, 1]))
        return {name: score for name, score in scores.items() if name in (self.allowed or scores)}

    def outcomes(self, answers: Floats, examples: Examples) -> Outcomes:
        if self.scale is not None:  # rows with one score all take the output at their middle rank
            scores, outputs = self.scale
            ends = (scores.searchsorted(_order(answers), side) for side in ("left", "right"))
            answers = outputs[(sum(ends) - 1) // 2]
        return outcomes(self.target, answers, examples.ys)


class ColumnReading(NamedTuple):
    scorer: ColumnScorer
    answers: Floats  # as a network's outputs
    assumed: list[str]


def read_scores(
    cells: Cells, stated: str | None, target: Target, ys: np.ndarray, ours: Floats
) -> ColumnReading:
    """Read a column that has no blanks. `stated` is the user's `KIND` or `KIND:CLASS`, if any, and
    `ours` has the model's outputs on the same rows."""
    is_number = isinstance(target, Quantity)
    kinds = _OF_A_NUMBER if is_number else _OF_TWO_CLASSES if target.outputs == 2 else _OF_CLASSES
    kind, _, label = (stated or _guess_kind(cells, target, ys)).partition(":")
    read_as = f"{cells.name!r} was read as {choose('kind of scores', kind, kinds)}"
    if label and (is_number or kind == "class"):
        raise GlassfoldError(f"These scores favour no one class, so give --scores {kind} alone.")
    if isinstance(target, Classes) and kind == "class":
        picks = cells.each(target.label_lookup(), np.int32)
        _refuse_if(cells, picks == UNSEEN, f"is none of the classes {listed(target.labels)}")
        scorer = ColumnScorer(replace(target, threshold=None), _OF_DECISIONS)
        said = f"{read_as}, so only decisions are compared."
        return ColumnReading(scorer, np.eye(target.outputs)[picks], [said])
    _refuse_if(cells, ~cells.are_numbers(), "is not a number")
    numbers = read_numbers(cells)
    if isinstance(target, Quantity):
        answers, said = numbers[:, None] - target.origin, f"{read_as}: higher means more."
        if kind == "quantity":
            return ColumnReading(ColumnScorer(target), answers, [f"{read_as} of {target.name}."])
        matched = "To find the answers that moved, each score took the model's value at its rank."
        return _as_order(target, answers, ours, [said, matched])
    favoured = target.named(label) if label else _favoured_class(cells, numbers, target, ys, kind)
    said = f"{read_as}: higher means that {target.labels[favoured]!r} is likelier"
    said += "." if label else ", as the labels show."
    if kind in _CERTAIN:
        _refuse_if(cells, (numbers < 0) | (numbers > _CERTAIN[kind]), f"is not a {kind}")
        numbers = np.clip(scipy.special.logit(numbers / _CERTAIN[kind]), -800, 800)
    answers = numbers[:, None] * np.eye(2)[[favoured]]
    if kind == "ranking":
        matched = "Its cut-off was set to give each class as many rows as the model, ties apart."
        more = "To compare calibration too, give --scores percent or log-odds if it holds those."
        return _as_order(target, answers, ours, [said, matched, *[more] * (not stated)])
    rule = target.decision() if target.threshold else "the likelier class"
    more = "If its numbers are only an order, give --scores ranking."
    assumed = [said, f"It was taken to decide as the model does: {rule}.", *[more] * (not stated)]
    return ColumnReading(ColumnScorer(target), answers, assumed)


def _guess_kind(cells: Cells, target: Target, ys: np.ndarray) -> str:
    """Return the kind of scores that the cells show. Points, log-odds and percentages with no sign
    look alike, so they give only an order."""
    if isinstance(target, Quantity):
        if np.mean((cells.numbers() - target.origin - ys) ** 2) > np.var(ys):
            raise GlassfoldError(
                f"As predictions of {target.name}, the numbers in {cells.name!r} are worse than a "
                "constant, so they may be in other units. Give --scores quantity if they are "
                "predictions, or --scores ranking to compare only their order."
            )
        return "quantity"
    are_labels = cells.each(target.label_lookup(), np.int32) != UNSEEN
    if target.outputs > 2 or are_labels.all() or not cells.are_numbers().any():
        return "class"
    numbers, has_sign = cells.numbers(), cells.each(lambda text: "%" in text, bool)
    if has_sign.any():
        _refuse_if(cells, ~has_sign, "lacks the % sign that others have")
        return "percent"
    is_inside = (numbers > 0) & (numbers < 1)
    return "probability" if is_inside.any() and np.all(abs(numbers - 0.5) <= 0.5) else "ranking"


def _favoured_class(cells: Cells, numbers: Floats, target: Classes, ys: Any, kind: str) -> int:
    """Return the class whose rows score higher, if Mann and Whitney's test leaves no doubt."""
    first, second = numbers[ys == 0], numbers[ys == 1]
    if len(first) and len(second) and np.ptp(numbers):
        test = scipy.stats.mannwhitneyu(second, first)
        if is_beyond_chance(test.pvalue):
            return int(test.statistic > len(first) * len(second) / 2)
    raise GlassfoldError(
        f"These rows do not show which class a higher {cells.name!r} stands for. Name it, with "
        + " or ".join(f"--scores {kind}:{label}" for label in target.labels)
        + "."
    )


def _as_order(target: Target, answers: Floats, ours: Floats, assumed: list[str]) -> ColumnReading:
    scale = np.sort(_order(answers)), ours[np.argsort(_order(ours))]
    return ColumnReading(ColumnScorer(target, _OF_ORDER, scale), answers, assumed)


def _order(outputs: Floats) -> Floats:
    """Return each row's predicted number, or the log-odds of its second class."""
    return (outputs if outputs.shape[1] == 1 else np.diff(outputs))[:, 0]


def _refuse_if(cells: Cells, is_wrong: np.ndarray, fault: str) -> None:
    if is_wrong.any():
        raise GlassfoldError(
            f"Column {cells.name!r} of {cells.source} has a score that {fault}: "
            f"{cells.example(is_wrong)}. Correct it, or leave it blank if the row has no score."
        )
