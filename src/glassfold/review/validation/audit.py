"""Runs the statistical checks on a model's scored rows, and collects their findings."""

from dataclasses import dataclass, field, replace
from typing import final

from glassfold.ndarrays import Floats
from glassfold.review.validation import reliability
from glassfold.review.validation.association import Association, rank_associations
from glassfold.review.validation.drift import drift_findings, shifts
from glassfold.review.validation.evidence import Finding
from glassfold.review.validation.groups import (
    GroupComparison,
    compare_groups,
    group_findings,
    measures_of,
)
from glassfold.review.validation.histograms import Shift
from glassfold.review.validation.labels import Suspects, find_suspects, label_findings
from glassfold.review.validation.leakage import find_leaks, leakage_finding
from glassfold.review.validation.profile import Profile
from glassfold.review.validation.reliability import Calibration, Coverage, Threshold
from glassfold.review.validation.weak_slices import Swap, WeakSlice, find_weak_slices
from glassfold.tasks.capabilities import Tabular
from glassfold.tasks.features import FeatureValues
from glassfold.tasks.outputs import Outcomes
from glassfold.tasks.protocol import Task


@final
@dataclass(frozen=True)
class DataChecks:
    """The checks of the data alone: columns that leak the target, and drift since training."""

    leaks: list[Association]
    strongest: list[Association]  # the columns that alone predict the target best
    shifts: list[Shift]  # the greatest first

    @staticmethod
    def of(
        task: Task,
        profile: Profile | None,
        features: list[FeatureValues],
        target: FeatureValues | None,
    ) -> "DataChecks":
        """Check the data for target leakage, and for drift from the training data's histograms.

        A time series is not checked for drift, since its later steps are expected to differ.
        """
        moved = [] if profile is None or task.steps_ahead else shifts(profile, features, False)
        if profile and profile.target and target:
            moved.append(profile.target.shift(target))
        moved.sort(key=lambda result: -result.psi)
        if target is None or not isinstance(task, Tabular):
            return DataChecks([], [], moved)
        ranked = rank_associations(features, target)
        leaking = {
            result.column: result
            for result in find_leaks(ranked) + (profile.leaks if profile else [])
        }
        return DataChecks([*leaking.values()], ranked, moved)

    def findings(self, target: str, source: str) -> list[Finding]:
        leaks = [leakage_finding(leak, target) for leak in self.leaks]
        return leaks + drift_findings(self.shifts, source, len(self.shifts))


@final
@dataclass(frozen=True)
class Audit:
    """The results of a report's checks on the model's predictions.

    They cover weak slices, protected groups, likely wrong labels and calibration.
    """

    slices: list[WeakSlice] | None  # None for a series
    groups: list[GroupComparison]
    suspects: Suspects | None
    calibration: Calibration | None = None
    thresholds: list[Threshold] = field(default_factory=list)
    coverage: Coverage | None = None

    @staticmethod
    def of(
        task: Task,
        outcomes: Outcomes,
        features: list[FeatureValues],
        protected: list[FeatureValues],
        weights: Floats | None,
        swap: Swap | None,
    ) -> "Audit":
        is_series, band, classes = bool(task.steps_ahead), outcomes.band, outcomes.classes
        named = {feature.name: feature for feature in protected + features}
        audit = Audit(
            None if is_series else find_weak_slices([*named.values()], outcomes, weights, swap),
            compare_groups(protected, features, measures_of(task.target, outcomes), weights),
            None if is_series else find_suspects(outcomes),
        )
        if band is not None and outcomes.numbers is not None:
            return replace(audit, coverage=Coverage.of(outcomes.numbers[1], *band, is_series))
        if classes is None:
            return audit
        _, chances, truths, picks = classes
        return replace(
            audit,
            calibration=reliability.measure_calibration(task.target, chances, truths, weights),
            thresholds=reliability.tabulate_thresholds(
                task.target, chances, truths, picks, weights
            ),
        )

    def findings(self, target: str) -> list[Finding]:
        findings = [finding for result in self.groups for finding in group_findings(result)]
        findings += reliability.calibration_findings(self.calibration) if self.calibration else []
        findings += reliability.coverage_findings(self.coverage) if self.coverage else []
        findings += [weak.finding for weak in self.slices or []]
        return findings + (label_findings(self.suspects, target) if self.suspects else [])
