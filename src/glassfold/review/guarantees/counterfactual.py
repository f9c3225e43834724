"""The result of `explain --counterfactual`, and how it is printed."""

import math
from dataclasses import dataclass, field
from typing import Any, final

from glassfold.drawing.markup import figure
from glassfold.errors import aligned, format_ids
from glassfold.review.certificates.drafts import Draft
from glassfold.review.certificates.status import Status, in_words
from glassfold.review.proofs import as_json, cell, format_range


@final
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Counterfactual:
    """The result of `Model.explain` with `counterfactual`: the nearest row found that gets the
    wanted prediction, by the `margin` and in the round `steps`. It is proved that no such row is
    nearer than `least_distance`, which is infinite if no row at all gets that prediction."""

    counterfactual: Any  # a row, or None
    prediction: Any  # for that row
    distance: float | None
    least_distance: float
    changes: list[dict[str, Any]]  # each has its feature, and what that "was" and "becomes"
    row: int
    original_prediction: Any
    goal: str
    region: list[str]
    probability: dict[str, Any] | None  # a "class", and what its probability "was" and "becomes"
    margin: float  # in log-odds, or in the units of a quantity
    steps: dict[str, float]  # a number that changes becomes a multiple of its column's
    spreads: dict[str, float]  # a number's change is divided by its column's
    trends: dict[str, str]  # "up" or "down", for the columns that clearly help one way overall
    against_trend: list[str]  # the columns that change the other way
    alternatives: list["Counterfactual"] = field(default_factory=list)
    certificate: Status | None = None
    _count: int = 1  # how many were asked for
    _is_practical: bool = True  # false if no row was found with the margin and the steps
    _ruled_out: bool = False  # whether it is proved that there is none with those
    _ids: dict[str, Any] = field(default_factory=dict)
    _drafts: tuple[Draft, ...] = ()  # of its certificate, with those of its alternatives

    @property
    def impossible(self) -> bool:
        return self.least_distance == math.inf

    def to_dict(self) -> dict[str, Any]:
        """Return what `glassfold explain --counterfactual --json` prints."""
        public = {key: value for key, value in vars(self).items() if not key.startswith("_")}
        public |= {"alternatives": [each.to_dict() for each in self.alternatives]}
        public |= {"impossible": self.impossible} | ({"ids": self._ids} if self._ids else {})
        return as_json(public)

    def __repr__(self) -> str:
        row = f"Row {self.row}{format_ids(self._ids)}"
        heading = f"{row}: the model says {cell(self.original_prediction)}."
        parts = [f"{heading}\nGoal: {self.goal}, among {self.region[0]}.", self._outcome()]
        for other in self.alternatives:
            parts += [f"Or, among {other.region[0]}:", other._outcome()]
        if self.changes and len(self.alternatives) + 1 < self._count:
            parts.append("No other way was found.")
        return "\n\n".join(filter(None, [*parts, in_words(self.certificate)]))

    @property
    def _works(self) -> str:
        """What the proof says that no smaller change does."""
        unit = " in log-odds" * (self.probability is not None)
        terms = ["in round steps"] * bool(self.steps)
        terms += [f"with a margin of {self.margin:,.12g}{unit}"] * bool(self.margin)
        return f"works {' and '.join(terms)}".strip()

    def _outcome(self) -> str:
        if self.impossible:
            return "No change reaches the goal (proved)."
        least = format_range(self.least_distance, 2 * self.least_distance, outward=True)[0]
        if self.distance is None and self._ruled_out:
            return (
                "No change to plain, round values reaches the goal with a margin (proved). No "
                "other was found."
            )
        if self.distance is None:
            return f"None was found. No change smaller than {least} {self._works} (proved)."
        if not self.changes:
            return "The row already meets the goal."
        table = [[c["feature"], cell(c["was"]), _in_full(c["becomes"])] for c in self.changes]
        lines = [aligned([["", "was", "becomes"], *table]), ""]
        lines.append(f"The model then says {cell(self.prediction)}.")
        if p := self.probability:
            was, becomes = figure(p["was"]), figure(p["becomes"])
            lines[-1] += f" The probability of {str(p['class'])!r} goes from {was} to {becomes}."
        lines.append(
            f"The distance is {figure(self.distance, 4)}. No change smaller than {least} "
            f"{self._works} (proved)."
        )
        lines += [
            f"Take care: in most rows it helps if {name} goes {self.trends[name]}."
            for name in self.against_trend
        ]
        if not self._is_practical:
            lines.append("Take care: no change was found with a margin and plain, round values.")
        return "\n".join(lines)


def _in_full(value: Any) -> str:
    """Format a cell with every digit that it needs to be read back as the same value."""
    text = cell(value)
    return repr(value) if isinstance(value, float) and float(text) != value else text
