"""`glassfold drift`: whether new rows are still like the training rows, with no labels."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, final

import numpy as np
import pandas as pd

from glassfold.core.term import Network
from glassfold.data.kinds import Data
from glassfold.data.notes import silence
from glassfold.drawing.markup import figure
from glassfold.errors import aligned, counted, in_prose, listed
from glassfold.review.validation.evidence import Finding, percent
from glassfold.review.validation.histograms import LARGE_PSI, LEAST_PSI, Histogram, Shift
from glassfold.review.validation.profile import Profile, affordable, prediction_trait, some
from glassfold.tasks.capabilities import Tabular
from glassfold.tasks.column_traits import as_frame
from glassfold.tasks.protocol import Examples, Task
from glassfold.tasks.traits import Trait

_MOST_PREDICTED, _MOST_RESTORED, _MOST_TRACED, _MOST_NEW, _MOST_LINES = 20_000, 4000, 12, 20, 20
_MANY_OUTSIDE = 0.1


@final
@dataclass(frozen=True, repr=False)
class Drift:
    """What `Model.drift` gives. Each of the `columns` has its `column`, `psi` and `drifted`."""

    rows: int
    columns: list[dict[str, Any]]  # the most shifted first
    predictions: dict[str, Any] | None = None
    outside_domain: float | None = None  # the share of the rows

    @property
    def drifted(self) -> list[str]:
        return [own["column"] for own in self.columns if own["drifted"]]

    @property
    def verdict(self) -> str:
        """In plain words, what has drifted."""
        names, predictions = self.drifted, self.predictions
        said = [f"{listed(names, most=6)} {'has' if len(names) == 1 else 'have'} drifted."]
        said = said if names else ["No input is shown to have drifted."]
        if predictions is not None:
            said.append(
                f"The predictions {'have' if predictions['drifted'] else 'are not shown to have'} "
                "drifted."
            )
        if not names and any(own["psi"] >= LARGE_PSI for own in self.columns):
            said.append("Some inputs differ much, but the rows are too few to rule out chance.")
        if self.outside_domain and self.outside_domain >= _MANY_OUTSIDE:
            said.append(f"The model's guarantees miss {percent(self.outside_domain)} of the rows.")
        return " ".join(said)

    def to_dict(self) -> dict[str, Any]:
        """What `glassfold drift --json` prints."""
        keys = "rows", "columns", "drifted", "predictions", "outside_domain", "verdict"
        return {key: getattr(self, key) for key in keys}

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.columns)

    def __repr__(self) -> str:
        shown = self.columns[: max(_MOST_LINES, len(self.drifted))]
        rows = [[f"{counted(self.rows, 'row')} against training", "PSI", ""]]
        rows += [[own["column"], f"{own['psi']:5.3f}", _remark(own)] for own in shown]
        rest = f"\n… and {len(self.columns) - len(shown):,} more" * (len(shown) < len(self.columns))
        parts = [aligned(rows, left=3) + rest, self._new(), self._of_predictions(), self._outside()]
        return "\n\n".join([*filter(None, parts), self.verdict])

    def _new(self) -> str:
        return "\n".join(
            f"New in {own['column']!r}: {listed([*own['new_categories']][:5])}"
            + " and others" * (len(own["new_categories"]) > 5)
            + f", in {percent(own['outside_domain'])} of the rows."
            for own in self.columns
            if own.get("new_categories")
        )

    def _of_predictions(self) -> str:
        if (own := self.predictions) is None:
            return ""
        lines = [
            f"The PSI of {own['measure']} is {own['psi']:.3f}, {_remark(own) or 'which is small'}."
        ]
        if "mean" in own:
            was, now = (figure(own[key], 4) for key in ("training_mean", "mean"))
            lines.append(f"Its mean went from {was} to {now}" + ".:"[bool(own["causes"])])
        if own.get("causes"):
            shares = [(cause["column"], cause["shift"]) for cause in own["causes"]]
            shares.append(("all else, and chance", own["unexplained"]))
            lines.append(aligned([[f"  {name}", figure(by, signed=True)] for name, by in shares]))
        return "\n".join(lines)

    def _outside(self) -> str:
        if not self.outside_domain:
            return "Every row is inside the model's domain." * (self.outside_domain is not None)
        shares = {own["column"]: own.get("outside_domain", 0) for own in self.columns}
        ranked = sorted(filter(shares.get, shares), key=lambda name: -shares[name])[:4]
        each = (f"{name!r} ({percent(shares[name])})" for name in ranked)
        return (
            f"{percent(self.outside_domain)} of the rows are outside the model's domain, where its "
            f"guarantees do not reach, most often by {in_prose(each)}."
        )


def _remark(own: dict[str, Any]) -> str:
    if own["drifted"]:
        return f"drifted: {own['change']}"
    return "may be chance" * (own["psi"] >= LEAST_PSI)


def shifts(profile: Profile, traits: list[Trait], is_series: bool) -> list[Shift]:
    known = {own.name: own for own in profile.inputs}
    return [known[own.name].shift(own, is_series) for own in traits if own.name in known]


def drift_findings(found: list[Shift], source: str) -> list[Finding]:
    drifted = sorted(
        (own for own in found if own.has_drifted(len(found))), key=lambda own: -own.psi
    )
    return [
        Finding(
            "drift",
            [own.column],
            f"{own.column!r} is spread differently in {source} than in training: {own.change} "
            f"(PSI {own.psi:.2f}).",
            "medium" if own.psi >= LARGE_PSI else "low",
        )
        for own in drifted
    ]


def drift(task: Task, net: Network, profile: Profile, data: Data) -> Drift:
    examples = task.unlabelled_examples(data := task.read(data))
    traits, count = task.traits(examples, data), len(examples.keys)
    each = shifts(profile, traits, bool(task.steps_ahead))
    comparisons, by_name = (
        len(each) + (profile.predictions is not None),
        {t.name: t for t in traits},
    )
    columns = [
        {"column": own.column, **_told(own, comparisons), **_beyond(by_name[own.column])}
        for own in sorted(each, key=lambda own: -own.psi)
    ]
    masks = [own.is_outside for own in traits if own.is_outside is not None]
    found = Drift(count, columns, None, float(np.any(masks, axis=0).mean()) if masks else None)
    if profile.predictions is None:
        return found
    rows = some(count, affordable(net, _MOST_PREDICTED))
    predicted = prediction_trait(task, task.answers(net, examples.at(rows)))
    told = {"measure": predicted.name, **_told(profile.predictions.shift(predicted), comparisons)}
    if profile.mean_prediction is not None:
        mean, rows = float(predicted.values.mean()), rows[some(len(rows), _MOST_RESTORED)]
        moved = [own for own in profile.inputs if own.name in found.drifted[:_MOST_TRACED]]
        causes = (
            _causes(task, net, [t.at(rows) for t in traits], moved)
            if isinstance(task, Tabular)
            else {}
        )
        told |= {"training_mean": profile.mean_prediction, "mean": mean}
        told["causes"] = [{"column": name, "shift": by} for name, by in causes.items()]
        told["unexplained"] = mean - profile.mean_prediction - sum(causes.values())
    return replace(found, predictions=told)


def _told(shift: Shift, comparisons: int) -> dict[str, Any]:
    return {"psi": shift.psi, "drifted": shift.has_drifted(comparisons), "change": shift.change}


def _beyond(trait: Trait) -> dict[str, Any]:
    if trait.is_outside is None:
        return {}
    found: dict[str, Any] = {"outside_domain": float(trait.is_outside.mean())}
    if trait.kind == "category":
        is_new = trait.is_outside & (trait.values >= (trait.known_labels or 0))
        new = Counter(trait.values[is_new].tolist()).most_common(_MOST_NEW)
        found["new_categories"] = {trait.spelt(value): count for value, count in new}
    return found


def _causes(
    task: Tabular, net: Network, traits: list[Trait], moved: list[Histogram]
) -> dict[str, float]:
    """Shapley values of the mean prediction's shift (Budhathoki et al., 2021). Each row has the
    drifted columns put back as they were in training, one at a time and in an order of its own."""
    if not moved:
        return {}
    places, count = {own.name: i for i, own in enumerate(traits)}, len(traits[0].values)
    restored = {own.name: own.restored(traits[places[own.name]]) for own in moved}
    with silence():
        frames = (as_frame([kept.get(t.name, t) for t in traits]) for kept in ({}, restored))
        now, then = (task.unlabelled_examples(frame).xs for frame in frames)
    turns = np.full((count, len(traits)), len(moved))
    at = [places[name] for name in restored]
    turns[:, at] = np.random.default_rng(0).random((count, len(at))).argsort(axis=1)
    mixes = (
        Examples(task.mix_columns(now, then, turns < n), None, turns) for n in range(len(at) + 1)
    )
    steps = -np.diff(
        [prediction_trait(task, task.answers(net, own)).values for own in mixes], axis=0
    )
    shares = steps[turns[:, at], np.arange(count)[:, None]].mean(axis=0).tolist()
    return dict(sorted(zip(restored, shares, strict=True), key=lambda pair: -abs(pair[1])))
