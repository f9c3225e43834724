"""Checks whether new rows are still like the training rows, for `glassfold drift`."""

from dataclasses import dataclass, field, replace
from typing import Any, final

import numpy as np
import pandas as pd

from glassfold.core.term import Network
from glassfold.data.kinds import Data
from glassfold.data.notes import note, silence
from glassfold.data.schema.targets import Classes
from glassfold.data.streaming import map_in_threads
from glassfold.drawing.markup import figure
from glassfold.errors import aligned, counted, in_prose, listed
from glassfold.ndarrays import Floats
from glassfold.review.bootstrap import bootstrap_scores
from glassfold.review.evaluation import Evaluation, answers_of, spelt, title_of
from glassfold.review.parts import ModelParts
from glassfold.review.scores import FEWEST_ROWS
from glassfold.review.seen import Overlap
from glassfold.review.validation.census import Census, ColumnCounts
from glassfold.review.validation.decision_rates import changes_since_training, rate_findings
from glassfold.review.validation.evidence import (
    LARGE_CHANGE,
    MODERATE_CHANGE,
    Finding,
    as_dicts,
    describe_findings,
    percent,
)
from glassfold.review.validation.histograms import Histogram, Shift
from glassfold.review.validation.profile import Profile, affordable_rows, prediction_feature
from glassfold.review.validation.score_changes import decline_findings
from glassfold.tasks.capabilities import Tabular
from glassfold.tasks.column_features import as_frame
from glassfold.tasks.features import FeatureValues
from glassfold.tasks.outputs import decisions
from glassfold.tasks.protocol import Examples, Task

_MOST_PREDICTED, _MOST_TRACED, _MOST_NEW, _MOST_LINES = 50_000, 12, 20, 20
_MANY_OUTSIDE = 0.1


@final
@dataclass(frozen=True, repr=False)
class Drift:
    """The result of `Model.drift`.

    Each entry of `columns` has the name (`column`), the population stability index (`psi`), whether
    that column has `drifted`, and the `severity` of that.
    """

    rows: int
    columns: list[dict[str, Any]]  # the most shifted first
    predictions: dict[str, Any] | None = None
    outside_domain: float | None = None  # the share of the rows
    decisions: list[dict[str, Any]] = field(default_factory=list)  # the rate of each class
    scores: dict[str, Any] | None = None  # if the rows have labels
    findings: list[dict[str, Any]] = field(default_factory=list)  # the worst first
    failed: bool = False  # whether a finding is as severe as `fail_on`
    predicted_rows: int = 0  # on which `predictions` and `decisions` rest: all, or a random sample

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
        kinds = {finding["kind"] for finding in self.findings}
        sentences += ["The rate of a decision has changed."] * ("decisions" in kinds)
        sentences += ["The model scores worse than in testing."] * ("performance" in kinds)
        if not names and any(entry["psi"] >= LARGE_CHANGE for entry in self.columns):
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
        return vars(self) | {"drifted": self.drifted, "verdict": self.verdict}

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
            self._describe_sample(),
            self._describe_predictions(),
            self._describe_decisions(),
            self._describe_scores(),
            self._describe_outside_domain(),
            describe_findings(self.findings),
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

    def _describe_sample(self) -> str:
        return (
            f"The columns were counted in every row. The model was run on {self.predicted_rows:,} "
            "rows, drawn at random."
        ) * (0 < self.predicted_rows < self.rows)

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

    def _describe_decisions(self) -> str:
        rows = [["decision", "in training", "now", "change"]]
        for entry in sorted(self.decisions, key=lambda entry: -abs(entry["change"] or 0)):
            was, change = "not known", ""
            if entry["change"] is not None:
                was = f"{entry['training_rate']:.1%}"
                change = f"{figure(round(100 * entry['change'], 1), signed=True)} points"
            rows.append([str(entry["decision"]), was, f"{entry['rate']:.1%}", change])
        return aligned(rows[: _MOST_LINES + 1]) if self.decisions else ""

    def _describe_scores(self) -> str:
        if (scores := self.scores) is None:
            return ""
        tested, rows = scores["test_metrics"], scores["rows"]
        of = f" of {scores['out_of']:,}, at random" * (scores["out_of"] > rows)
        table = [[f"{counted(rows, 'row')} scored{of}", "in testing", "now"]] + [
            [title_of(name), spelt(name, tested[name]) if name in tested else "", spelt(name, now)]
            for name, now in scores["metrics"].items()
        ]
        return aligned(table)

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
        return f"drifted ({entry['severity']}): {entry['change']}"
    return "may be chance" * (entry["psi"] >= MODERATE_CHANGE)


def shifts(profile: Profile, features: list[FeatureValues], is_series: bool) -> list[Shift]:
    known = {one.name: one for one in profile.inputs}
    return [known[one.name].shift(one, is_series) for one in features if one.name in known]


def drift_findings(shifts: list[Shift], source: str, comparisons: int) -> list[Finding]:
    """Return a finding for each column that has drifted, but only one for all the slight shifts."""
    shifts = sorted(shifts, key=lambda shift: -shift.psi)
    findings = [
        Finding(
            "drift",
            [shift.column],
            f"{shift.column!r} is spread differently in {source} than in training: {shift.change} "
            f"(PSI {shift.psi:.3f}).",
            severity,
        )
        for shift in shifts
        if (severity := shift.severity(comparisons))
    ]
    if len(slight := [shift for shift in shifts if shift.severity(comparisons) == "low"]) < 2:
        return findings
    names = [shift.column for shift in slight]
    message = (
        f"{len(names):,} columns are spread a little differently in {source} than in training: "
        f"{listed(names, most=6)} (PSI {slight[0].psi:.3f} at most)."
    )
    return [*findings[: -len(slight)], Finding("drift", names, message, "low")]


def measure_drift(model: ModelParts, profile: Profile, tested: Evaluation, data: Data) -> Drift:
    """Compare `data` with the `profile` of the training rows, and with the scores when `tested`."""
    task, net = model.task, model.net
    profile = profile if model.origin.rows.get("validation") else profile.of_fitted_rows()
    census = Census(task, profile, data, affordable_rows(net, _MOST_PREDICTED))
    each = [(column.shift(), column) for column in census.columns]
    moved = [shift for shift, _ in each] + ([census.target.shift()] if census.target else [])
    comparisons = len(moved) + (profile.predictions is not None)
    columns = [
        {"column": shift.column, **_shift_entry(shift, comparisons), **_domain_entry(column)}
        for shift, column in sorted(each, key=lambda pair: -pair[0].psi)
    ]
    outside = None if census.outside is None else census.outside / census.rows
    result, findings = Drift(census.rows, columns, outside_domain=outside), list[Finding]()
    sample = census.predicted()
    answers: Any = None
    if profile.predictions is not None or isinstance(task.target, Classes):
        answers = answers_of(task, net, sample)
        result = replace(result, predicted_rows=len(sample.keys))
    if census.has_labels:
        scores, findings = _score(model, tested, census, data, (sample, answers))
        result = replace(result, scores=scores)
    if isinstance(task.target, Classes):
        changes = changes_since_training(task.target, profile, decisions(task.target, answers))
        findings += rate_findings(task.target, changes, "in training", "now")
        result = replace(result, decisions=[one.to_dict(task.target) for one in changes])
    if profile.predictions is not None:
        predicted = prediction_feature(task, answers)
        shift = profile.predictions.shift(predicted)
        entry = {"measure": predicted.name, **_shift_entry(shift, comparisons)}
        if profile.mean_prediction is not None:
            traced = [one for one in profile.inputs if one.name in result.drifted[:_MOST_TRACED]]
            causes = {}
            if traced and isinstance(task, Tabular):
                causes = _attribute_shift(task, net, census.traced(), traced)
            entry |= _mean_entry(profile.mean_prediction, float(predicted.values.mean()), causes)
        if severity := entry["severity"]:
            message = f"For {predicted.name}, {shift.change} (PSI {shift.psi:.3f})."
            findings.append(Finding("drift", [], message, severity))
        result = replace(result, predictions=entry)
    findings += drift_findings(moved, "these rows", comparisons)
    return replace(result, findings=as_dicts(findings))


def _score(
    model: ModelParts, tested: Evaluation, census: Census, data: Data, known: tuple[Examples, Any]
) -> tuple[dict[str, Any], list[Finding]]:
    """Score the rows that the model has not seen, or all of them if too few are left."""
    task, rows = model.task, len(census.checksums)
    overlap = Overlap.of(model.origin, task, census.checksums, census.keys, data)
    count = overlap.seen
    if scores_all := count and rows - count < FEWEST_ROWS:
        note(f"The scores count {counted(count, 'row')} seen in training, which may flatter them.")
    elif count:
        note(f"The scores leave out {counted(count, 'row')} seen in training.")
    if overlap.estimate:
        note(f"About {counted(overlap.estimate, 'row')} seem to have been seen in training.")
    examples = census.scored(None if scores_all else overlap)
    answers = _answers_reusing(task, model.net, examples, *known)
    metrics = task.score(answers, examples.ys, weights=examples.weights)
    draws = bootstrap_scores(task, {"": answers}, examples, main_only=True, known={"": metrics})
    scores = {"rows": len(examples.keys), "seen": count, "metrics": metrics}
    scores["out_of"] = rows if scores_all else rows - count
    scores["test_metrics"] = (tested.unseen or tested).metrics
    return scores, decline_findings(tested, metrics, draws["", next(iter(metrics))], examples.ys)


def _answers_reusing(
    task: Task, net: Network, examples: Examples, known: Examples, its_answers: Any
) -> Any:
    """Return the examples' answers, without running a table's model again on the `known` rows."""
    if its_answers is None or not isinstance(task, Tabular):
        return answers_of(task, net, examples)
    places = pd.Index(known.keys).get_indexer(pd.Index(examples.keys))
    answers = its_answers[places]
    if len(others := np.flatnonzero(places < 0)):
        answers[others] = answers_of(task, net, examples.at(others))
    return answers


def _mean_entry(before: float, mean: float, causes: dict[str, float]) -> dict[str, Any]:
    return {
        "training_mean": before,
        "mean": mean,
        "causes": [{"column": name, "shift": by} for name, by in causes.items()],
        "unexplained": mean - before - sum(causes.values()),
    }


def _shift_entry(shift: Shift, comparisons: int) -> dict[str, Any]:
    grade = shift.severity(comparisons)
    return {"psi": shift.psi, "drifted": bool(grade), "severity": grade, "change": shift.change}


def _domain_entry(column: ColumnCounts) -> dict[str, Any]:
    entry: dict[str, Any] = {"outside_domain": column.share_outside} if column.has_domain else {}
    if column.new is not None:
        new = column.new.most_common(_MOST_NEW)
        entry["new_categories"] = {column.spellings[key]: count for key, count in new}
    return entry


def _attribute_shift(
    task: Tabular, net: Network, features: list[FeatureValues], moved: list[Histogram]
) -> dict[str, float]:
    """Split the mean prediction's shift among columns by Shapley values (Budhathoki et al., 2021).

    Each row has the drifted columns put back as they were in training, one at a time and in a
    random order.
    """
    places, count = {one.name: i for i, one in enumerate(features)}, len(features[0].values)
    restored = {one.name: one.restored(features[places[one.name]]) for one in moved}
    with silence():
        frames = (as_frame([kept.get(t.name, t) for t in features]) for kept in ({}, restored))
        now, then = (task.unlabelled_examples(frame).xs for frame in frames)
    turns = np.full((count, len(features)), len(moved))
    at = [places[name] for name in restored]
    turns[:, at] = np.random.default_rng(0).random((count, len(at))).argsort(axis=1)

    def predicted(turn: int) -> Floats:
        mixed = Examples(task.mix_columns(now, then, turns < turn), None, np.arange(count) + 1)
        return prediction_feature(task, task.answers(net, mixed)).values

    steps = -np.diff([*map_in_threads(predicted, range(len(at) + 1))], axis=0)
    shares = steps[turns[:, at], np.arange(count)[:, None]].mean(axis=0).tolist()
    return dict(sorted(zip(restored, shares, strict=True), key=lambda pair: -abs(pair[1])))
