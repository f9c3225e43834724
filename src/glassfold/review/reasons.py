"""A model's explanation in the user's terms: of one row, or as a ranking over a file."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, final

import pandas as pd
from markupsafe import Markup

from glassfold.attribution.checks import Checks
from glassfold.drawing.figures import plot_style, save_figure, svg_of
from glassfold.drawing.markup import figure
from glassfold.drawing.notebook import captioned
from glassfold.errors import GlassfoldError, aligned, counted, format_ids, shortened
from glassfold.files import PathLike
from glassfold.review.inner_scores import InnerScores, lens_table

MOST_LINES = 20


@final
@dataclass(frozen=True, eq=False, repr=False)
class Reasons:
    """The result of `Model.explain`: an attribution score for each feature.

    When many rows are explained, each score is the mean of the rows' absolute scores, the outputs
    are means, and `residual` is the largest of any row.
    """

    method: str
    row: int | None
    rows: int
    explained: str
    output: float
    baseline: str | None
    baseline_output: float | None
    absorbed: float | None
    residual: float | None
    scores: list[dict[str, Any]]
    checks: Checks | None = None
    how: str | None = None  # what was computed, for a model that has trees
    _details: dict[str, Any] = field(default_factory=dict)
    _draw: Callable[[], Markup] = field(default=Markup, compare=False)  # its templates are slow
    _inner: InnerScores | None = None
    _lens: list[dict[str, Any]] | None = None

    @property
    def parts(self) -> list[dict[str, Any]] | None:
        """With `inside`, the `part` and `score` of each, and `confirmed` if it was patched."""
        return self._inner and self._inner.parts

    @property
    def lens(self) -> list[dict[str, Any]] | None:
        """With `lens`, for each layer its `part`, its `output` and the `likeliest` next tokens."""
        return self._lens

    def plot(self, path: PathLike) -> None:
        """Draw the scores inside a transformer, layers against positions, as .svg or .png."""
        if self._inner is None:
            raise GlassfoldError(
                "Only the scores inside a transformer have a plot. Add --inside layers, heads or "
                "neurons."
            )
        with plot_style(font_size=9):
            save_figure(self._inner.figure(self._heading()[0]), path)

    def to_dict(self) -> dict[str, Any]:
        """Return what `glassfold explain --json` prints."""
        public = {key: value for key, value in vars(self).items() if not key.startswith("_")}
        public |= self._inner.to_dict() if self._inner else {}
        public |= {"lens": self._lens} if self._lens else {}
        return {**public, **self._details, "checks": self.checks and self.checks.to_dict()}

    def to_frame(self) -> pd.DataFrame:
        frame = pd.DataFrame(self.scores)
        return frame.assign(is_claim=frame["is_claim"].notna()) if "is_claim" in frame else frame

    def _heading(self) -> list[str]:
        if self.row is None:
            lines = [f"What moves {self.explained}, over {counted(self.rows, 'row')}."]
        else:
            name = f"Row {self.row}{format_ids(self._details.get('ids', {}))}"
            lines = [f"{name}: {self.explained} is {figure(self.output, 4)}."]
            if rule := self._details.get("decided_by"):
                lines.append(f"The claim {rule!r} decides this row.")
        if self.baseline is not None and self.baseline_output is not None:
            at = "" if self.row is None else f" There it is {figure(self.baseline_output, 4)}."
            lines.append(f"Baseline: {self.baseline}.{at}")
        method, how = f"Method: {self.method}, which", [self.how] if self.how else []
        if self.residual is None:
            return [*lines, f"{method} promises no sum.", *how]
        whole = "the difference from the baseline"
        if self.absorbed is not None:
            amount = "" if self.row is None else f" ({figure(self.absorbed)})"
            whole = f"the output, less what biases and stabilisers absorb{amount}"
        return [*lines, f"{method} shares out {whole}. Residual: {self.residual:.2g}.", *how]

    def __repr__(self) -> str:
        rule = self._details.get("decided_by")
        ranked = sorted(self.scores, key=lambda entry: -abs(entry["score"]))
        ranked.sort(key=lambda entry: not (entry.get("is_claim") and entry["feature"] == rule))
        columns = ("feature", "value", "column", "score", "standard_error")
        keys = [key for key in columns if any(key in e for e in ranked)]
        titles = {"score": "mean |score|"} if self.row is None else {"standard_error": "±"}
        rows = [[titles.get(key, key) for key in keys]]
        rows += [[self._cell(entry, key) for key in keys] for entry in ranked[:MOST_LINES]]
        table = aligned(rows, left=keys.index("score")) if ranked else "There are no features."
        if rest := ranked[MOST_LINES:]:
            total = self._cell({"score": sum(entry["score"] for entry in rest)}, "score")
            table += f"\n… and {len(rest):,} more" + f", together {total}" * (self.row is not None)
        parts = ["\n".join(self._heading()), table, *self._more()]
        return "\n\n".join(parts + [repr(self.checks)] * bool(self.checks))

    def _cell(self, entry: dict[str, Any], key: str) -> str:
        value = entry.get(key, "")
        if key == "feature" and entry.get("is_claim"):
            value = f"Claim: {value}"
        if isinstance(value, str):
            return shortened(value, 48)
        largest = max((abs(entry["score"]) for entry in self.scores), default=0)
        sign = "+" if key == "score" and self.row is not None else ""
        if not 1e-4 < largest < 1e12:
            return f"{value:{sign}.3g}"
        return f"{value:{sign},.{max(0, 3 - math.floor(math.log10(largest)))}f}"

    def _more(self) -> Iterator[str]:
        if phrases := sorted(self._details.get("phrases", []), key=lambda p: -abs(p["score"])):
            rows = [[self._cell(p, key) for key in ("phrase", "score")] for p in phrases[:10]]
            yield aligned([["phrase", "score"], *rows])
        if tokens := self._details.get("tokens"):
            rows = [["output token", "its three strongest source tokens"]]
            for token in tokens:
                strongest = sorted(token["scores"], key=lambda entry: -abs(entry["score"]))[:3]
                shown = (f"{e['feature']} {self._cell(e, 'score')}" for e in strongest)
                rows.append([token["token"], ",  ".join(shown)])
            yield aligned(rows, left=2)
        if self._inner:
            yield from self._inner.tables(self.rows)
        if self._lens:
            yield lens_table(self._lens)

    def _repr_html_(self) -> str:
        body = self._draw()
        if self._inner:
            with plot_style(font_size=9):
                body += Markup(svg_of(self._inner.figure("")))
        if self._lens:
            body += Markup("<pre>{}</pre>").format(lens_table(self._lens))
        return captioned(self._heading() + (self.checks.verdicts if self.checks else []), body)
