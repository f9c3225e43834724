"""The result of proving a claim near a model's rows, in the user's terms.

The competition's command must start at once, so pandas and drawing are imported only on use.
"""

import json
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, final

import numpy as np

from glassfold.errors import aligned, counted, format_ids, listed
from glassfold.formats.vnnlib.declarations import Witness
from glassfold.review.certificates.status import Status, in_words
from glassfold.verification.result import PROVED, REFUTED, UNKNOWN

if TYPE_CHECKING:
    import pandas as pd

MOST_LINES = 20
_TEXTS = {
    PROVED: "Proved.",
    REFUTED: "Refuted.",
    UNKNOWN: "Unknown: neither a proof nor a counterexample was found. More time or a smaller "
    "region may settle it, and so may training for proof.",
}


@final
@dataclass(frozen=True, eq=False, repr=False)
class Proofs:
    """The result of `Model.verify` for rows of data or a VNN-LIB property.

    With many rows, `counterexample` is that of the first refuted row, and each output range covers
    all the rows.
    """

    verdict: str | None
    claim: str | None
    region: list[str]
    rows: list[dict[str, Any]]  # each has its row, verdict and prediction, and perhaps its ranges
    counterexample: Any = None
    _details: dict[str, Any] = field(default_factory=dict)
    _original: Any = None  # the row that the counterexample is near, written in the same way
    _spread: float = math.inf  # the standard deviation of a numeric target in training
    proved_share: float | None = field(default=None, kw_only=True)  # of the region, from 0 to 1
    certificate: Status | None = field(default=None, kw_only=True)
    _drafts: tuple[Any, ...] = field(default=(), kw_only=True)  # of a table's certificate
    _witness: Witness | None = field(default=None, kw_only=True)  # for a VNN-LIB property
    _is_late: bool = field(default=False, kw_only=True)  # whether the time ran out

    @property
    def counts(self) -> dict[str, int]:
        counts = Counter(row["verdict"] for row in self.rows)
        return {word: counts[word] for word in (PROVED, REFUTED, UNKNOWN)}

    @property
    def proved_range(self) -> list[float] | None:
        return self._span("proved_range")

    @property
    def found_range(self) -> list[float] | None:
        return self._span("found_range")

    def _span(self, key: str) -> list[float] | None:
        if key not in self.rows[0]:
            return None
        ends = np.array([row[key] for row in self.rows])
        return [ends[:, 0].min(0).tolist(), ends[:, 1].max(0).tolist()]

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.rows)

    def to_dict(self) -> dict[str, Any]:
        """Return what `glassfold verify --json` prints. An infinite end of a range is null."""
        keys = ["verdict", "claim", "region", "counts", "counterexample", "proved_share"]
        keys += ["proved_range", "found_range"] * (self.proved_range is not None)
        keys.append("certificate")
        public = {**{key: getattr(self, key) for key in keys}, **self._details, "rows": self.rows}
        return as_json(public)

    @property
    def _is_picture(self) -> bool:
        return is_picture(self._original)

    @property
    def _widths(self) -> tuple[float, float]:
        """The median width, over the rows, of the proved output range and of the range found.

        The range found spans the outputs that the search actually reached.
        """
        ends = (
            np.array([row[key] for row in self.rows]) for key in ("proved_range", "found_range")
        )
        proved, found = (float(np.median(both[:, 1] - both[:, 0])) for both in ends)
        return proved, found

    @property
    def _caveat(self) -> str:
        if self.proved_range is None or self._widths[0] < 2 * self._spread:
            return ""
        if not math.isfinite(self._spread):
            return "No bound was proved, so the proved range is of no use."
        return (
            "The proved range is too wide to be of use: it is at least twice the target's standard "
            f"deviation in training, {_figure(self._spread)}."
        )

    def _entry_names(self) -> list[str]:
        """Return a name, such as X_0, for each number in a counterexample that is an array."""
        count = self.counterexample.size
        if self._witness is None:
            return [f"X_{i}" for i in range(count)]
        return self._witness.variables.names()[:count]

    def _changes(self) -> list[list[str]]:
        """List each input that the counterexample changes, with its value before and after."""

        def entries(x: Any) -> dict[str, Any]:
            if isinstance(x, np.ndarray):
                return {f"x[{', '.join(map(str, at))}]": value for at, value in np.ndenumerate(x)}
            if isinstance(x, dict):
                return x
            return {
                f"{name} on {next(iter(row.values()))}": v for row in x for name, v in row.items()
            }

        old, new = entries(self._original), entries(self.counterexample)
        return [[name, cell(old[name]), cell(new[name])] for name in new if old[name] != new[name]]

    def __repr__(self) -> str:
        region = "; ".join(self.region[:MOST_LINES]) + "; …" * (len(self.region) > MOST_LINES)
        lines = [f"Claim: {self.claim}."] * bool(self.claim) + [f"Region: {region}."]
        parts = ["\n".join(lines), self._one() if len(self.rows) == 1 else self._many()]
        parts.append(self._caveat)
        if self.verdict == UNKNOWN and self.proved_share is not None:
            parts.append(share_in_words(self.proved_share))
        if self.counterexample is not None:
            parts.append(self._refutation())
        return "\n\n".join(filter(None, [*parts, in_words(self.certificate)]))

    def _one(self) -> str:
        (row,), lines = self.rows, []
        if "row" in row:
            name = f"Row {row['row']}{format_ids(row.get('ids', {}))}"
            lines.append(f"{name}: the model says {cell(row['prediction'])}.")
        if self.proved_range is not None:
            table = [["", "low", "high", "width"]]
            for key, name in [("proved_range", "proved range"), ("found_range", "found by search")]:
                each = np.reshape(row[key], (2, -1)).T
                for i, (low, high) in enumerate(each[:MOST_LINES]):
                    ends = format_range(low, high, outward=key == "proved_range")
                    table.append(
                        [name + f", output {i}" * (len(each) > 1), *ends, _figure(high - low)]
                    )
            lines.append(aligned(table))
        if self.verdict:
            word = self._details.get("result", UNKNOWN)
            lines.append(_TEXTS[self.verdict] + f" In VNN-LIB's terms: {word}." * (word != UNKNOWN))
        return "\n".join(lines)

    def _many(self) -> str:
        counts, total = self.counts if self.verdict else {}, len(self.rows)
        if "correct_and_proved" in self._details:
            counts["correct and proved"] = self._details["correct_and_proved"]
        lines = [table_of_counts(counts, total)] * bool(counts)
        if self.proved_range is not None:
            proved, found = map(_figure, self._widths)
            lines.append(
                f"Over {counted(total, 'row')}, the median range is {proved} wide as proved, and "
                f"{found} as found by search."
            )
        return "\n\n".join(lines)

    def _refutation(self) -> str:
        details = self._details
        near = (
            f" near row {details['counterexample_row']}" if "counterexample_row" in details else ""
        )
        near += format_ids(details.get("counterexample_ids", {}))
        prediction = cell(details["counterexample_prediction"])
        heading = f"A counterexample{near}, on which the model says {prediction}:"
        if self._is_picture:
            from glassfold.drawing.pictures import as_text

            pictures = (as_text(x) for x in (self._original, self.counterexample))
            return "\n".join([heading, *map("   ".join, zip(*pictures, strict=True))])
        if self._original is None:
            pairs = zip(self._entry_names(), self.counterexample.ravel(), strict=True)
            rows = [[name, cell(x)] for name, x in pairs]
        else:
            rows = [["", "was", "becomes"], *self._changes()]
        rest = f"\n… and {len(rows) - MOST_LINES:,} more" * (len(rows) > MOST_LINES)
        if outside := details.get("counterexample_outside_domain"):
            rest += (
                f"\nIt is outside the model's domain in {listed(outside)}, so it may never occur."
            )
        return f"{heading}\n{aligned(rows[:MOST_LINES])}{rest}"


def as_json(values: dict[str, Any]) -> dict[str, Any]:
    """Convert to plain JSON values. An infinite number becomes null."""
    text = json.dumps(values, default=lambda value: value.tolist())
    return json.loads(text, parse_constant=lambda _: None)


def share_in_words(proved: float) -> str:
    share = min(math.floor(proved * 1000), 999) / 1000  # never rounded up
    return f"The claim is proved on {share:.1%} of the region."


def table_of_counts(counts: dict[str, int], total: int) -> str:
    table = [[word, f"{count:,}", f"{count / total:.1%}"] for word, count in counts.items()]
    return aligned([[f"Of {counted(total, 'row')}", "rows", "share"], *table])


def is_picture(x: object) -> bool:
    shape = [*x.shape] if isinstance(x, np.ndarray) else []
    return len(shape) == 3 and shape[2] in (1, 3) and min(shape[:2]) > 1


def _figure(value: float) -> str:
    from glassfold.drawing.markup import figure

    return figure(value)


def cell(value: float | str) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(cell, value[:MOST_LINES]))}{', …' * (len(value) > MOST_LINES)}]"
    if isinstance(value, float):
        return f"{value:.15g}" if len(f"{value:.15g}") < 12 else f"{value:.9g}"
    return "(missing)" if value in (None, "") else str(value)


def format_range(low: float, high: float, outward: bool) -> list[str]:
    """Format a range's two ends, with enough digits to show its width.

    With `outward` they are rounded away from each other, so that a proved range stays true.
    """
    if not (math.isfinite(low) and math.isfinite(high)):
        return ["no bound"] * 2
    digits = int(np.clip(3 - math.floor(math.log10(high - low or 1)), 0, 12))
    rounders: Any = (math.floor, math.ceil) if outward else (round, round)
    pairs = zip(rounders, (low, high), strict=True)
    return [f"{to(end * 10**digits) / 10**digits:,.{digits}f}" for to, end in pairs]
