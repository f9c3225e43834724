"""Checks whether unlabelled rows are still like the training rows, for `glassfold drift`."""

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
from glassfold.review.validation.profile import (
    Profile,
    affordable_rows,
    prediction_feature,
    sample_positions,
)
from glassfold.tasks.capabilities import Tabular
from glassfold.tasks.column_features import as_frame
from glassfold.tasks.features import FeatureValues
from glassfold.tasks.protocol import Examples, Task

_MOST_PREDICTED, _MOST_RESTORED, _MOST_TRACED, _MOST_NEW, _MOST_LINES = 20_000, 4000, 12, 20, 20
_MANY_OUTSIDE = 0.1


@final
@dataclass(frozen=True, repr=False)
class Drift:
    """The result of `Model.drift`.

    Each entry of `columns` has the name (`column`), the population stability index (`psi`), and
    whether that column has `drifted`.
    """

    rows: int
    columns: list[dict[str, Any]]  # the most shifted first
    predictions: dict[str, Any] | None = None
    outside_domain: float | None = None  # the share of the rows

    @property
    def drifted(self) -> list[str]:
        return [entry["column"] for entry in self.columns if entry["drifted"]]

    @property
    def verdict(self) -> str:
        """Sentences that say what has drifted."""
        names, predictions = self.drifted, self.predictions
        sentences = [f"{listed(names, most=6)} {'has' if len(names) == 1 else 'have'} drifted."]
        sentences = sentences if names else ["No input is shown to have drifted."]
        if predictions is not None:
            sentences.append(
                f"The predictions {'have' if predictions['drifted'] else 'are not shown to have'} "
                "drifted."
            )
        if not names and any(entry["psi"] >= LARGE_PSI for entry in self.columns):
            sentences.append(
                "Some inputs differ much, but the rows are too few to rule out chance."
            )
        if self.outside_domain and self.outside_domain >= _MANY_OUTSIDE:
            sentences.append(
                f"The model's guarantees miss {percent(self.outside_domain)} of the rows."
            )
        return " ".join(sentences)

    def to_dict(self) -> dict[str, Any]:
        """Return what `glassfold drift --json` prints."""
        keys = "rows", "columns", "drifted", "predictions", "outside_domain", "verdict"
        return {key: getattr(self, key) for key in keys}

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.columns)

    def __repr__(self) -> str:
        shown = self.columns[: max(_MOST_LINES, len(self.drifted))]
        rows = [[f"{counted(self.rows, 'row')} against training", "PSI", ""]]
        rows += [[entry["column"], f"{entry['psi']:5.3f}", _remark(entry)] for entry in shown]
        rest = f"\n… and {len(self.columns) - len(shown):,} more" * (len(shown) < len(self.columns))
        parts = [
            aligned(rows, left=3) + rest,
            self._describe_new_categories(),
            self._describe_predictions(),
            self._describe_outside_domain(),
        ]
        return "\n\n".join([*filter(None, parts), self.verdict])

    def _describe_new_categories(self) -> str:
        return "\n".join(
            f"New in {entry['column']!r}: {listed([*entry['new_categories']][:5])}"
            + " and others" * (len(entry["new_categories"]) > 5)
            + f", in {percent(entry['outside_domain'])} of the rows."
            for entry in self.columns
            if entry.get("new_categories")
        )

    def _describe_predictions(self) -> str:
        if (entry := self.predictions) is None:
            return ""
        remark = _remark(entry) or "which is small"
        lines = [f"The PSI of {entry['measure']} is {entry['psi']:.3f}, {remark}."]
        if "mean" in entry:
            was, now = (figure(entry[key], 4) for key in ("training_mean", "mean"))
            lines.append(f"Its mean went from {was} to {now}" + ".:"[bool(entry["causes"])])
        if entry.get("causes"):
            shares = [(cause["column"], cause["shift"]) for cause in entry["causes"]]
            shares.append(("all else, and chance", entry["unexplained"]))
            lines.append(aligned([[f"  {name}", figure(by, signed=True)] for name, by in shares]))
        return "\n".join(lines)

    def _describe_outside_domain(self) -> str:
        if not self.outside_domain:
            return "Every row is inside the model's domain." * (self.outside_domain is not None)
        shares = {entry["column"]: entry.get("outside_domain", 0) for entry in self.columns}
        ranked = sorted(filter(shares.get, shares), key=lambda name: -shares[name])[:4]
        each = (f"{name!r} ({percent(shares[name])})" for name in ranked)
        return (
            f"{percent(self.outside_domain)} of the rows are outside the model's domain, where its "
            f"guarantees do not reach, most often by {in_prose(each)}."
        )


def _remark(entry: dict[str, Any]) -> str:
    if entry["drifted"]:
        return f"drifted: {entry['change']}"
    return "may be chance" * (entry["psi"] >= LEAST_PSI)


def shifts(profile: Profile, features: list[FeatureValues], is_series: bool) -> list[Shift]:
    known = {one.name: one for one in profile.inputs}
    return [known[one.name].shift(one, is_series) for one in features if one.name in known]


def drift_findings(shifts: list[Shift], source: str) -> list[Finding]:
    drifted = sorted(
        (shift for shift in shifts if shift.has_drifted(len(shifts))), key=lambda shift: -shift.psi
    )
    return [
        Finding(
            "drift",
            [shift.column],
            f"{shift.column!r} is spread differently in {source} than in training: {shift.change} "
            f"(PSI {shift.psi:.2f}).",
            "medium" if shift.psi >= LARGE_PSI else "low",
        )
        for shift in drifted
    ]


def measure_drift(task: Task, net: Network, profile: Profile, data: Data) -> Drift:
    examples = task.unlabelled_examples(data := task.read(data))
    features, count = task.features(examples, data), len(examples.keys)
    each = shifts(profile, features, bool(task.steps_ahead))
    comparisons, by_name = (
        len(each) + (profile.predictions is not None),
        {t.name: t for t in features},
    )
    columns = [
        {
            "column": one.column,
            **_shift_entry(one, comparisons),
            **_domain_entry(by_name[one.column]),
        }
        for one in sorted(each, key=lambda one: -one.psi)
    ]
    masks = [one.is_outside for one in features if one.is_outside is not None]
    result = Drift(count, columns, None, float(np.any(masks, axis=0).mean()) if masks else None)
    if profile.predictions is None:
        return result
    rows = sample_positions(count, affordable_rows(net, _MOST_PREDICTED))
    predicted = prediction_feature(task, task.answers(net, examples.at(rows)))
    entry = {
        "measure": predicted.name,
        **_shift_entry(profile.predictions.shift(predicted), comparisons),
    }
    if profile.mean_prediction is not None:
        mean, rows = (
            float(predicted.values.mean()),
            rows[sample_positions(len(rows), _MOST_RESTORED)],
        )
        moved = [one for one in profile.inputs if one.name in result.drifted[:_MOST_TRACED]]
        causes = (
            _attribute_shift(task, net, [t.at(rows) for t in features], moved)
            if isinstance(task, Tabular)
            else {}
        )
        entry |= {"training_mean": profile.mean_prediction, "mean": mean}
        entry["causes"] = [{"column": name, "shift": by} for name, by in causes.items()]
        entry["unexplained"] = mean - profile.mean_prediction - sum(causes.values())
    return replace(result, predictions=entry)


def _shift_entry(shift: Shift, comparisons: int) -> dict[str, Any]:
    return {"psi": shift.psi, "drifted": shift.has_drifted(comparisons), "change": shift.change}


def _domain_entry(feature: FeatureValues) -> dict[str, Any]:
    if feature.is_outside is None:
        return {}
    entry: dict[str, Any] = {"outside_domain": float(feature.is_outside.mean())}
    if feature.kind == "category":
        is_new = feature.is_outside & (feature.values >= (feature.known_labels or 0))
        new = Counter(feature.values[is_new].tolist()).most_common(_MOST_NEW)
        entry["new_categories"] = {feature.spelt(value): count for value, count in new}
    return entry


def _attribute_shift(
    task: Tabular, net: Network, features: list[FeatureValues], moved: list[Histogram]
) -> dict[str, float]:
    """Split the mean prediction's shift among columns by Shapley values (Budhathoki et al., 2021).

    Each row has the drifted columns put back as they were in training, one at a time and in a
    random order.
    """
    if not moved:
        return {}
    places, count = {one.name: i for i, one in enumerate(features)}, len(features[0].values)
    restored = {one.name: one.restored(features[places[one.name]]) for one in moved}
    with silence():
        frames = (as_frame([kept.get(t.name, t) for t in features]) for kept in ({}, restored))
        now, then = (task.unlabelled_examples(frame).xs for frame in frames)
    turns = np.full((count, len(features)), len(moved))
    at = [places[name] for name in restored]
    turns[:, at] = np.random.default_rng(0).random((count, len(at))).argsort(axis=1)
    mixes = (
        Examples(task.mix_columns(now, then, turns < n), None, turns) for n in range(len(at) + 1)
    )
    steps = -np.diff(
        [prediction_feature(task, task.answers(net, one)).values for one in mixes], axis=0
    )
    shares = steps[turns[:, at], np.arange(count)[:, None]].mean(axis=0).tolist()
    return dict(sorted(zip(restored, shares, strict=True), key=lambda pair: -abs(pair[1])))
