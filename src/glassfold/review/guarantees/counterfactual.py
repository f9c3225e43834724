"""`explain --counterfactual`: finds the smallest change to a row that gives another prediction, and
proves a lower bound on the size of any such change."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, final

import numpy as np

from glassfold.drawing.markup import figure
from glassfold.errors import GlassfoldError, aligned, format_ids
from glassfold.review.guarantees.guarantee import cells_of
from glassfold.review.guarantees.proof_model import ProofModel, parse_range, range_in_words
from glassfold.review.guarantees.sufficient import include_row
from glassfold.review.proofs import as_json, cell, format_range
from glassfold.tasks.spaces.conditions import ColumnCondition, narrowed
from glassfold.tasks.spaces.space import Space
from glassfold.verification import specifications
from glassfold.verification.clock import Clock
from glassfold.verification.domain import Variable
from glassfold.verification.guarantees.bounds.encoded import EncodedNet
from glassfold.verification.guarantees.bounds.knapsack import Metric
from glassfold.verification.guarantees.nearest import find_nearest
from glassfold.verification.specifications import Specification

SECONDS = 10.0


@final
@dataclass(frozen=True, eq=False, repr=False)
class Counterfactual:
    """The result of `Model.explain` with `counterfactual`: the nearest row found that gets the
    wanted prediction. It is proved that no such row is nearer than `least_distance`, which is
    infinite if there is none."""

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
        """Return what `glassfold explain --counterfactual --json` prints."""
        public = {key: value for key, value in vars(self).items() if not key.startswith("_")}
        public |= {"impossible": self.impossible} | ({"ids": self._ids} if self._ids else {})
        return as_json(public)

    def __repr__(self) -> str:
        row = f"Row {self.row}{format_ids(self._ids)}"
        heading = f"{row}: the model says {cell(self.original_prediction)}."
        lines = [heading, f"Goal: {self.goal}, among {self.region[0]}.", ""]
        if self.impossible:
            return "\n".join([*lines, "No change reaches the goal (proved)."])
        least = format_range(self.least_distance, 2 * self.least_distance, outward=True)[0]
        if self.distance is None:
            return "\n".join([*lines, f"None was found. Any is at least {least} away (proved)."])
        if not self.changes:
            return "\n".join([*lines, "The row already meets the goal."])
        table = [[c["feature"], cell(c["was"]), cell(c["becomes"])] for c in self.changes]
        lines += [aligned([["", "was", "becomes"], *table]), ""]
        lines.append(
            f"The model then says {cell(self.prediction)}. The distance is "
            f"{figure(self.distance, 4)}. No change smaller than {least} works (proved)."
        )
        return "\n".join(lines)


class Constraints(NamedTuple):
    fixed: Sequence[str]
    only_up: Sequence[str]
    only_down: Sequence[str]


def _constrain(space: Space, constraints: Constraints) -> tuple[Space, list[str]]:
    (row,), words = space.rows, []
    ways = ("stays as it is", 0, 0), ("only goes up", 0, np.inf), ("only goes down", -np.inf, 0)
    for columns, (phrase, down, up) in zip(constraints, ways, strict=True):
        for column in (name for name in map(space.column, columns) if name not in space.unread):
            entry = space.fields[space.columns[column][0]]
            if down != up and entry.labels and not entry.is_flag:
                raise GlassfoldError(
                    f"{column!r} is a category, so it has no up and down. Take it out of "
                    "--only-up and --only-down; --fixed keeps it as it is."
                )

            def kept(i: int, entry: Any, down: float = down, up: float = up) -> Variable:
                """Limit a field to one direction. A missing value has no order, so it stays."""
                if not entry.has_order_at(row[i]):
                    return Variable.among([row[i]])
                return entry.present.between(row[i] + down, row[i] + up)

            space = space.changed(space.columns[column], kept)
            words.append(f"{column} {phrase}")
    return space, words


def _goal(model: ProofModel, space: Space, to: Any) -> tuple[EncodedNet, Specification, str]:
    """Translate the wanted prediction, `to`, for the verifier. Return the network, a specification
    that exactly the wanted outputs violate, and the wanted prediction in words."""
    (encoder,), classes = space.encoders, model.classes
    if classes is None and to is None:
        raise GlassfoldError(
            "This model predicts a number, so a counterfactual needs the range that the "
            "prediction should reach. Give it with --to LOW:HIGH."
        )
    is_range = np.ndim(to) > 0 or ":" in str(to)
    if classes is not None and (not is_range or str(to) in classes.labels):
        network = model.encoded_net(encoder, decides=True)
        if to is not None:
            label = classes.named(to)
            goal = f"the decision {classes.labels[label]!r}"
            return network, specifications.never(label, classes.outputs), goal
        label = int(network.run(space.rows).argmax())
        return network, specifications.always(label, classes.outputs), "another decision"
    (low, high), positive = parse_range(to), model.label(None)
    if (ends := model.to_scores(low, high)) == (-np.inf, np.inf):
        raise GlassfoldError(
            "Every prediction is in the range given with --to, so no change is needed. Give a "
            "narrower range."
        )
    goal = f"{model.measure(positive)} {range_in_words(low, high)}"
    return model.encoded_net(encoder), specifications.outside(model.scores(positive), *ends), goal


def counterfactual(
    model: ProofModel,
    space: Space,
    to: Any,
    constraints: Constraints,
    conditions: list[ColumnCondition],
    clock: Clock,
    seed: int,
) -> Counterfactual:
    (row,), number = space.rows, int(space.numbers[0])
    metric = Metric(row, np.array([f.scale if f.is_shown else np.inf for f in space.fields]))
    network, specification, goal = _goal(model, space, to)
    is_hidden = [not f.is_shown for f in space.fields] & ~space.domain.is_tied
    space = space.changed(np.flatnonzero(is_hidden).tolist(), lambda i, _: Variable.among([row[i]]))
    space, words = _constrain(include_row(space), constraints)
    space, words = narrowed(space, conditions), words + [each.text for each in conditions]
    heading = "the rows of the model's domain" + f" where {', '.join(words)}" * bool(words)
    clock.restart()
    point, least = find_nearest(space.domain, network, specification, metric, clock, seed)
    least /= space.most_copies  # the metric counts a cell once for each field that it fills
    points, ids = np.array([row, row if point is None else point]), space.ids(number)
    (before, after), _ = model.predict(space.encoders[0], points)
    old, new = map(space.written, points)
    both = zip(cells_of(old).items(), cells_of(new).values(), strict=True)
    changes = [{"feature": name, "was": a, "becomes": b} for (name, a), b in both if a != b]
    outcome: tuple[Any, Any, Any] = None, None, None
    if point is not None:
        outcome = ids | new if ids else new, after, float(metric(point[None])[0])
    region = [heading, *space.described()]
    return Counterfactual(*outcome, least, changes, number, before, goal, region, ids)
