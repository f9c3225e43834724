"""The result of comparing two models, and its wording."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, final

import pandas as pd

from glassfold.drawing.markup import figure
from glassfold.errors import aligned, counted
from glassfold.review.evaluation import RATES, describe_estimate, spelt, title_of
from glassfold.review.validation.evidence import describe_findings, percent

_MOST_MOVES, _MOST_SHOWN = 20, 5


@final
@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `Model.compare`. A difference is the second model's score less the first's."""

    models: list[str]
    rows: int
    metrics: list[dict[str, float]]  # one for each model
    differences: dict[str, dict[str, Any]]  # by metric, its `difference` and that one's `interval`
    changed: float  # the share of the rows
    # Each row that changed, with what it "was", what it "becomes", and its "truth".
    changes: list[dict[str, Any]]
    slices: list[dict[str, Any]]  # where answers change most
    within: float | None = None  # by how much a quantity may move and count as the same
    seen: int = 0  # how many of the rows either model saw in training
    unseen: "Comparison | None" = None  # without those, if enough are left
    _imported: tuple[str, ...] = ()
    seen_estimate: int = 0  # about how many more were seen, which cannot be told from the rest
    assumed: tuple[str, ...] = ()  # about a column of scores
    findings: list[dict[str, Any]] = field(default_factory=list)  # the worst first
    failed: bool = False  # whether a finding is as severe as `fail_on`

    @property
    def metric(self) -> str:
        return next(iter(self.differences))

    @property
    def difference(self) -> float:
        return self.differences[self.metric]["difference"]

    @property
    def interval(self) -> list[float] | None:
        """The 95% bootstrap interval of the main metric's difference, or None with too few rows."""
        return self.differences[self.metric]["interval"]

    @property
    def verdict(self) -> str:
        """A sentence that says which model is better on the main metric."""
        if self.seen_estimate:
            plain = replace(self, seen_estimate=0).verdict
            return f"{plain} {describe_estimate(self.seen_estimate, self.rows - self.seen)}"
        if self._imported:
            who = " and ".join(self._imported) + (" were" if self._imported[1:] else " was")
            plain = replace(self, _imported=()).verdict
            return f"{plain} But {who} trained elsewhere, and may have seen any of these rows."
        if self.unseen:
            return (
                f"Without the {counted(self.seen, 'row')} seen in training: {self.unseen.verdict}"
            )
        sign = 1 if self.metric in RATES else -1
        lead, on = sign * self.difference, title_of(self.metric)
        flattered = " Rows seen in training may flatter them." * bool(self.seen)
        if not lead:
            return f"They are tied on {on}.{flattered}"
        better, worse = self.models[:: -1 if lead > 0 else 1]
        is_luck = self.interval is None or self.interval[0] <= 0 <= self.interval[1]
        luck = "which may be luck" if is_luck else "which is more than luck would explain"
        return f"{better} leads {worse} by {figure(abs(lead), 2)} on {on}, {luck}.{flattered}"

    def to_dict(self) -> dict[str, Any]:
        """Return what `glassfold compare --json` prints."""
        main = {key: getattr(self, key) for key in ("metric", "difference", "interval", "verdict")}
        public = {key: value for key, value in vars(self).items() if not key.startswith("_")}
        public["assumed"] = [*self.assumed]
        return public | main | {"unseen": self.unseen and self.unseen.to_dict()}

    def to_frame(self) -> pd.DataFrame:
        """Return the rows whose answers changed."""
        frame = pd.DataFrame(self.changes, columns=["row", "was", "becomes", "truth"])
        ids = pd.DataFrame([change.get("ids", {}) for change in self.changes])
        ids = ids.rename(columns=lambda name: name + " (id)" * (name in frame))
        return pd.concat([frame[["row"]], ids, frame.iloc[:, 1:]], axis=1)

    def _table(self) -> str:
        rows = [[f"{counted(self.rows, 'row')} scored", *self.models, "difference", "95% interval"]]
        for metric, gap in self.differences.items():
            difference, *ends = (
                figure(round(x, 14), 3, True) for x in (gap["difference"], *(gap["interval"] or ()))
            )
            scores = (spelt(metric, each[metric]) for each in self.metrics)
            rows.append([title_of(metric), *scores, difference, " to ".join(ends)])
        return aligned(rows)

    def _describe_changes(self) -> str:
        moved = "changed" if self.within is None else f"moved by more than {figure(self.within)}"
        if not self.changes:
            return f"No answer {moved}."
        lines = [
            f"The answer {moved} for {counted(len(self.changes), 'row')} ({percent(self.changed)})."
        ]
        moves = Counter((entry["was"], entry["becomes"]) for entry in self.changes)
        if self.within is None and len(moves) <= max(_MOST_MOVES, len(self.changes) / 3):
            right = Counter(
                (c["was"], c["becomes"]) for c in self.changes if c["becomes"] == c["truth"]
            )
            table = [
                [f"  {move[0]} → {move[1]}", f"{count:,}", f"{right[move]:,}"]
                for move, count in moves.most_common(_MOST_SHOWN)
            ]
            lines.append(aligned([["", "rows", "now right"], *table]))
        lines += [
            f"It did for {percent(entry['changed'])} of the {counted(entry['rows'], 'row')} where "
            f"{entry['where']}."
            for entry in self.slices[:_MOST_SHOWN]
        ]
        return "\n".join(lines)

    def __repr__(self) -> str:
        parts = [*["\n".join(self.assumed)] * bool(self.assumed), self._table()]
        if self.seen:
            rest = "Without them:" if self.unseen else "Too few others are left to score."
            parts.append(f"One model or both were made with {self.seen:,} of these rows. {rest}")
        return "\n\n".join(
            [
                *parts,
                *([self.unseen._table()] if self.unseen else []),
                self._describe_changes(),
                *filter(None, [describe_findings(self.findings)]),
                self.verdict,
            ]
        )
