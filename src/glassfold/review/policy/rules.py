"""Claims as three kinds of rule on a table model's score.

The score is the quantity or the log-odds of a class. With two classes, that is always the second.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, final

import numpy as np
from scipy.special import logit

from glassfold.errors import GlassfoldError
from glassfold.review.guarantees.proof_model import ProofModel, parse_range
from glassfold.review.policy.claims import NamedClaim
from glassfold.tasks.outputs import threshold_log_odds
from glassfold.tasks.spaces.conditions import ColumnCondition, conditions_of
from glassfold.tasks.spaces.space import Space

# In log-odds: how far past the threshold a rule puts a score, so that none rounds back.
CLEAR = 1e-3
TINY = 1e-6  # in log-odds: more than the rounding of a threshold


@dataclass(frozen=True, eq=False)
class Rule:
    claim: str
    conditions: Sequence[ColumnCondition]


@final
@dataclass(frozen=True, eq=False)
class Limit(Rule):
    """`sign` times the score of the class `label` is at least `level`: a floor if the sign is 1,
    and otherwise a cap. The network uses `built_level`, which allows for rounding."""

    label: int
    sign: int
    level: float
    built_level: float
    is_decision: bool = False


@final
@dataclass(frozen=True, eq=False)
class Relation(Rule):
    """What may happen between two rows that differ only in `columns`.

    With a `direction`, that times the score of the class `label` never falls as the column rises.
    Otherwise the prediction moves by at most `amount`, or if that is None, keeps its class.
    """

    columns: tuple[str, ...]
    direction: int = 0
    label: int = 0
    amount: float | None = 0.0


@final
@dataclass(frozen=True, eq=False)
class Agreement(Rule):
    """The prediction is at most `amount` from that of the `other` model."""

    other: ProofModel
    amount: float


def rules_of(model: ProofModel, space: Space, claim: NamedClaim) -> Iterator[Rule]:
    options, classes = claim.options, model.classes
    with claim.entry.blamed("where"):
        common = claim.name, conditions_of(space, options.where)

    def label_and_sign(given: object) -> tuple[int, int]:
        label = model.label(given) or 0
        return (1, 2 * label - 1) if model.has_odds else (label, 1)

    def inputs(names: Any) -> list[str]:
        return [name for name in map(space.column, names or ()) if name not in space.unread]

    for direction, names in (1, options.increasing), (-1, options.decreasing):
        for column in inputs(names):
            label, sign = label_and_sign(options.output)
            yield Relation(*common, (column,), direction * sign, label)
    if columns := tuple(inputs(options.ignores)):
        yield Relation(*common, columns, amount=options.within if classes else options.within or 0)
    if options.agrees_with is not None:
        with claim.entry.blamed("agrees_with"):
            if not options.within:
                raise GlassfoldError(
                    "To be made to agree with another model, a model needs room to differ from "
                    "it. Give `within`, with an amount above 0."
                )
        yield Agreement(*common, options.agrees_with, options.within)
    if options.range is not None:
        label, sign = label_and_sign(options.output)
        for side, level, built in _range_levels(model, *parse_range(options.range)):
            yield Limit(*common, label, side * sign, level, built)
    if options.always is not None and classes is not None:
        label, sign = label_and_sign(options.always)
        threshold = threshold_log_odds(classes)
        level = sign * threshold if model.has_odds else float(logit(1 / classes.outputs))
        built = sign * threshold + CLEAR
        yield Limit(*common, label, sign, level + TINY * model.has_odds, built, True)


def _range_levels(model: ProofModel, low: float, high: float) -> Iterator[tuple[int, float, float]]:
    """Yield each end of a range that limits anything: its sign, level and built level."""
    for sign, end, as_printed in zip((1, -1), (low, high), model.to_scores(low, high), strict=True):
        if np.isinf(as_printed):
            continue
        level = float(logit(end)) if model.classes else end - model.to_units(0.0)
        if model.target.outputs > 2:
            as_printed = float(logit(as_printed)) + sign * CLEAR
        # A softmax rounds too, which would decide whether a limit of 0.5 is kept.
        room = 1e-13 * (abs(as_printed) + model.has_odds)
        yield sign, sign * level, sign * as_printed + room
