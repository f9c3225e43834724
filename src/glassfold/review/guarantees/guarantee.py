"""The result of proving a claim about all of a model's inputs, or about each row."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, final

import pandas as pd

from glassfold.drawing.markup import figure
from glassfold.errors import aligned, format_ids
from glassfold.review.certificates.drafts import Draft
from glassfold.review.certificates.status import Status, in_words
from glassfold.review.proofs import (
    MOST_LINES,
    as_json,
    cell,
    format_range,
    share_in_words,
    table_of_counts,
)
from glassfold.verification.result import PROVED, REFUTED, UNKNOWN, overall

_FEW_COLUMNS = 6
_TEXTS = {
    PROVED: "Proved.",
    REFUTED: "Refuted.",
    UNKNOWN: "Unknown: neither a proof nor a counterexample was found. More time may settle it, "
    "and so may a smaller region.",
}


def cells_of(row: Any) -> dict[str, Any]:
    """Return an input's values by column name. A forecast's input is a window of time steps, and
    each of its values is named "COLUMN on DATE"."""
    if isinstance(row, dict):
        return row
    steps = (iter(step.items()) for step in row)
    return {f"{name} on {date}": x for (_, date), *readings in steps for name, x in readings}


def _format_distinct(values: list[Any]) -> list[str]:
    """Format numbers with enough digits to tell them apart."""
    if not isinstance(values[0], float):
        return [*map(cell, values)]
    formatted = ([f"{value:.{digits}g}" for value in values] for digits in range(6, 18))
    return next(each for each in formatted if len(set(each)) == len(set(values)))


@final
@dataclass(frozen=True, eq=False, repr=False)
class Guarantee:
    """The result of `Model.verify`: a claim's verdict, with its bounds or its counterexample. With
    several claims it shows the first that is refuted, or else the first that is unknown, or else
    the first; `guarantees` lists them all."""

    verdict: str
    claim: str
    region: list[str]
    rounding: str
    proved_share: float = 1.0
    rows: list[dict[str, Any]] = field(default_factory=list)  # each one's number and verdict
    counterexample: Any = None
    counterexample_pair: list[Any] | None = None
    breach: float | None = None  # by how much the counterexample violates the claim
    proved_range: list[float] | None = None  # of a value
    found_range: list[float] | None = None
    proved_difference: float | None = None  # the greatest, between two runs
    found_difference: float | None = None
    name: str | None = None  # in a claims file
    _details: dict[str, Any] = field(default_factory=dict)
    _measure: str = ""  # what the ranges, the differences and the violation measure
    _answers: list[tuple[str, list[Any]]] = field(default_factory=list)  # for the counterexample
    _named: int = 0  # how many of the region's columns the claim names
    _all: tuple["Guarantee", ...] = ()
    _drafts: tuple[Draft, ...] = ()  # of its certificate
    certificate: Status | None = field(default=None, kw_only=True)

    @property
    def guarantees(self) -> list["Guarantee"]:
        return list(self._all or [self])

    @property
    def counts(self) -> dict[str, int]:
        counts = Counter([row["verdict"] for row in self.rows] or [self.verdict])
        return {word: counts[word] for word in (PROVED, REFUTED, UNKNOWN)}

    @property
    def _rows_to_save(self) -> Any:
        """The counterexample, as rows to write to a file.

        A counterexample may be a pair of inputs. Two table rows are both written. Of two stretches
        of a time series only the second is written, since their dates would repeat.
        """
        is_row = isinstance(self.counterexample, dict)
        return (
            self.counterexample_pair if is_row and self.counterexample_pair else self.counterexample
        )

    def to_frame(self) -> pd.DataFrame:
        """Return a table of verdicts, with a line for each row of the data. With no data, or with
        several claims, it has a line for each claim."""
        claims = [{"claim": each.claim, "verdict": each.verdict} for each in self.guarantees]
        return pd.DataFrame(self.rows if self.rows and not self._all else claims)

    def to_dict(self) -> dict[str, Any]:
        """Return what `glassfold verify --json` prints. An infinite end of a range is null."""
        keys = [
            "verdict",
            "claim",
            "region",
            "rounding",
            "counts",
            "proved_share",
            "counterexample",
        ]
        keys = ["name"] * (self.name is not None) + keys + ["counterexample_pair", "breach"]
        keys += ["proved_range", "found_range"] * (self.proved_range is not None)
        keys += ["proved_difference", "found_difference"] * (self.proved_difference is not None)
        keys.append("certificate")
        public = {key: getattr(self, key) for key in keys} | self._details | {"rows": self.rows}
        return as_json(
            public | ({"guarantees": [*map(Guarantee.to_dict, self._all)]} if self._all else {})
        )

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, [self._in_words(), in_words(self.certificate)]))

    def _in_words(self) -> str:
        if self._all:
            return "\n\n\n".join(map(repr, self._all))
        lines = [f"Name: {self.name}"] * (self.name is not None)
        lines += [f"Claim: {self.claim}.", f"Region: {self.region[0]}."]
        lines += [f"  {line}" for line in self._columns]
        parts = ["\n".join(lines), "\n".join(filter(None, [self._outcome(), self._extent]))]
        if self.counterexample is not None:
            parts.append(f"{self._refutation}\n{aligned(self._table)}")
        return "\n\n".join([*parts, self.rounding] if self.verdict != REFUTED else parts)

    @property
    def _columns(self) -> list[str]:
        """The printed lines that say what values each column may take. If there are many columns,
        only those that the claim names are listed."""
        columns = self.region[1:]
        if len(columns) <= max(self._named, _FEW_COLUMNS):
            return columns
        which = "any other" if self._named else "each"
        usual = f"{which} column has any value within the range of the data that made the model"
        return [*columns[: self._named], usual]

    def _outcome(self) -> str:
        total = len(self.rows)
        return table_of_counts(self.counts, total) if total > 1 else _TEXTS[self.verdict]

    @property
    def _extent(self) -> str:
        """The printed sentences that give the proved bounds, and the most extreme values that the
        search for counterexamples found.

        If the verdict is unknown, they also say what share of the inputs is proved.
        """
        lines = []
        if self.verdict == UNKNOWN:
            lines.append(share_in_words(self.proved_share))
        measure = self._measure[:1].upper() + self._measure[1:]
        if self.proved_range is not None and self.found_range is not None:
            (low, high), (least, most_found) = self.proved_range, self.found_range
            proved, found = format_range(low, high, True), format_range(least, most_found, False)
            bounded = f"No bound is proved on {self._measure}."
            if all(map(math.isfinite, self.proved_range)):
                bounded = "{} is proved to lie from {} to {}.".format(measure, *proved)
            elif math.isfinite(end := low if math.isfinite(low) else high):
                side, word = (0, "least") if end == low else (1, "most")
                bounded = (
                    f"{measure} is proved to be at {word} {format_range(end, end, True)[side]}."
                )
            lines.append(bounded + " Search found from {} to {}.".format(*found))
        if self.proved_difference is not None and self.found_difference is not None:
            most = format_range(0, self.proved_difference, True)[1]
            bounded = f"{measure} is proved to move by at most {most}."
            bounded = bounded if math.isfinite(self.proved_difference) else "No bound is proved."
            lines.append(
                f"{bounded} The most that search found is {figure(self.found_difference, 4)}."
            )
        return "\n".join(lines)

    @property
    def _refutation(self) -> str:
        details = self._details
        where = (
            f" at row {details['counterexample_row']}" if "counterexample_row" in details else ""
        )
        where += format_ids(details.get("counterexample_ids", {}))
        size = f", which breaks the claim by {figure(self.breach)}" if self.breach else ""
        return f"A counterexample{where}{size}:"

    @property
    def _table(self) -> list[list[str]]:
        """The counterexample as a table to print: a line for each column, then the predictions.

        If it is a pair of inputs, the columns in which they differ come first.
        """
        rows = [*map(cells_of, self.counterexample_pair or [self.counterexample])]
        names = sorted(rows[0], key=lambda name: rows[0][name] == rows[-1][name])
        table = [[name, *(cell(row[name]) for row in rows)] for name in names]
        table = [[*line[:2], ""] if line[1:2] == line[2:] else line for line in table]
        if len(table) > 2 * MOST_LINES:
            table[2 * MOST_LINES :] = [
                [f"… and {len(table) - 2 * MOST_LINES:,} more", *[""] * len(rows)]
            ]
        return table + [[f"→ {name}", *_format_distinct(values)] for name, values in self._answers]


def combine_guarantees(results: list[Guarantee]) -> Guarantee:
    each = tuple(one for g in results for one in g.guarantees)
    verdict = overall([g.verdict for g in each])
    first = next(g for g in each if g.verdict == verdict)
    return replace(first, _all=each) if len(each) > 1 or first.name else first
