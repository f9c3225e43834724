"""`explain --counterfactual`: the nearest row with another outcome, and how near any can be."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, final

import numpy as np

from glassfold.drawing.markup import figure
from glassfold.errors import GlassfoldError, aligned, format_ids
from glassfold.review.guarantees.guarantee import cells_of
from glassfold.review.guarantees.judged import Judged, range_in_words, range_of
from glassfold.review.guarantees.sufficient import around_the_row
from glassfold.review.proofs import as_json, cell, spelt_range
from glassfold.tasks.spaces.conditions import ColumnCondition, narrowed
from glassfold.tasks.spaces.space import Space
from glassfold.verification import specifications
from glassfold.verification.clock import Clock
from glassfold.verification.domain import Variable
from glassfold.verification.guarantees.bounds.frontier import Reader
from glassfold.verification.guarantees.bounds.knapsack import Metric
from glassfold.verification.guarantees.nearest import nearest
from glassfold.verification.specifications import Specification

SECONDS = 10.0


@final
@dataclass(frozen=True, eq=False, repr=False)
class Counterfactual:
    """What `Model.explain` gives with `counterfactual`. No row of the region that has the outcome
    is nearer than `least_distance`, which is infinite if it is proved that there is none."""

    counterfactual: Any  # a row, or None
    prediction: Any  # for that row
    distance: float | None
    least_distance: float
    changes: list[dict[str, Any]]  # each has its feature, and what that "was" and "becomes"
    row: int
    original_prediction: Any
    goal: str
    region: list[str]
    _ids: dict[str, Any] = field(default_factory=dict)

    @property
    def impossible(self) -> bool:
        return self.least_distance == math.inf

    def to_dict(self) -> dict[str, Any]:
        """What `glassfold explain --counterfactual --json` prints."""
        found = {key: value for key, value in vars(self).items() if not key.startswith("_")}
        found |= {"impossible": self.impossible} | ({"ids": self._ids} if self._ids else {})
        return as_json(found)

    def __repr__(self) -> str:
        row = f"Row {self.row}{format_ids(self._ids)}"
        said = f"{row}: the model says {cell(self.original_prediction)}."
        lines = [said, f"Sought: {self.goal}, among {self.region[0]}.", ""]
        if self.impossible:
            return "\n".join([*lines, "It is proved that there is no such row."])
        least = spelt_range(self.least_distance, 2 * self.least_distance, outward=True)[0]
        if self.distance is None:
            return "\n".join([*lines, f"None was found. Any is at a distance of at least {least}."])
        if not self.changes:
            return "\n".join([*lines, "The row is such a one already."])
        table = [[own["feature"], cell(own["was"]), cell(own["becomes"])] for own in self.changes]
        lines += [aligned([["", "was", "becomes"], *table]), ""]
        lines.append(
            f"The model then says {cell(self.prediction)}. The distance is "
            f"{figure(self.distance, 4)}, and it is proved that no such row is nearer than {least}."
        )
        return "\n".join(lines)


class Constraints(NamedTuple):
    fixed: Sequence[str]
    only_up: Sequence[str]
    only_down: Sequence[str]


def _constrained(space: Space, constraints: Constraints) -> tuple[Space, list[str]]:
    (row,), words = space.rows, []
    ways = ("stays as it is", 0, 0), ("only goes up", 0, np.inf), ("only goes down", -np.inf, 0)
    for columns, (said, down, up) in zip(constraints, ways, strict=True):
        for column in (own for own in map(space.column, columns) if own not in space.unread):
            own = space.fields[space.columns[column][0]]
            if down != up and own.labels and not own.is_flag:
                raise GlassfoldError(f"{column!r} is a category, so it has no up and down.")

            def kept(i: int, own: Any, down: float = down, up: float = up) -> Variable:
                """A missing value has no place in the order, so it stays."""
                if not own.has_order_at(row[i]):
                    return Variable.among([row[i]])
                return own.present.between(row[i] + down, row[i] + up)

            space = space.changed(space.columns[column], kept)
            words.append(f"{column} {said}")
    return space, words


def _goal(model: Judged, space: Space, to: Any) -> tuple[Reader, Specification, str]:
    """The specification is what a counterfactual breaks."""
    (encoder,), classes = space.encoders, model.classes
    if classes is None and to is None:
        raise GlassfoldError("Say what the prediction is to become, with --to LOW:HIGH.")
    is_range = np.ndim(to) > 0 or ":" in str(to)
    if classes is not None and (not is_range or str(to) in classes.labels):
        reader = model.reader(encoder, decides=True)
        if to is not None:
            label = classes.named(to)
            goal = f"the decision {classes.labels[label]!r}"
            return reader, specifications.never(label, classes.outputs), goal
        label = int(reader.run(space.rows).argmax())
        return reader, specifications.always(label, classes.outputs), "another decision"
    (low, high), positive = range_of(to), model.label(None)
    if (ends := model.scored(low, high)) == (-np.inf, np.inf):
        raise GlassfoldError("Every prediction is in that range. Give an end that rules some out.")
    goal = f"{model.measure(positive)} {range_in_words(low, high)}"
    return model.reader(encoder), specifications.outside(model.scores(positive), *ends), goal


def counterfactual(
    model: Judged,
    space: Space,
    to: Any,
    constraints: Constraints,
    conditions: list[ColumnCondition],
    clock: Clock,
    seed: int,
) -> Counterfactual:
    (row,), number = space.rows, int(space.numbers[0])
    metric = Metric(row, np.array([own.scale if own.is_shown else np.inf for own in space.fields]))
    reader, specification, goal = _goal(model, space, to)
    is_hidden = [not own.is_shown for own in space.fields] & ~space.domain.is_tied
    space = space.changed(np.flatnonzero(is_hidden).tolist(), lambda i, _: Variable.among([row[i]]))
    space, words = _constrained(around_the_row(space), constraints)
    space, words = narrowed(space, conditions), words + [each.text for each in conditions]
    heading = "the rows of the model's domain" + f" where {', '.join(words)}" * bool(words)
    clock.restart()
    point, least = nearest(space.domain, reader, specification, metric, clock, seed)
    least /= space.most_copies  # the metric counts a cell once for each field that it fills
    points, ids = np.array([row, row if point is None else point]), space.ids(number)
    (before, after), _ = model.said(space.encoders[0], points)
    old, new = map(space.written, points)
    both = zip(cells_of(old).items(), cells_of(new).values(), strict=True)
    changes = [{"feature": name, "was": a, "becomes": b} for (name, a), b in both if a != b]
    found: tuple[Any, Any, Any] = None, None, None
    if point is not None:
        found = ids | new if ids else new, after, float(metric(point[None])[0])
    region = [heading, *space.described()]
    return Counterfactual(*found, least, changes, number, before, goal, region, ids)
