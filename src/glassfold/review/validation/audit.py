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
from glassfold.review.validation.slices import Slice, find_slices, slice_finding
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
        return [leakage_finding(leak, target) for leak in self.leaks] + drift_findings(
            self.shifts, source
        )


@final
@dataclass(frozen=True)
class Audit:
    """The results of a report's checks on the model's predictions.

    They cover subgroups with high error, protected groups, likely wrong labels and calibration.
    """

    slices: list[Slice] | None  # None for a series
    counts_mistakes: bool  # whether a slice's loss is its error rate, and not its mean error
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
    ) -> "Audit":
        is_series, band, classes = bool(task.steps_ahead), outcomes.band, outcomes.classes
        named = {feature.name: feature for feature in protected + features}
        losses = outcomes.is_mistake if classes else outcomes.badness
        audit = Audit(
            None if is_series else find_slices([*named.values()], losses),
            classes is not None,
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
        findings += [slice_finding(result, self.counts_mistakes) for result in self.slices or []]
        return findings + (label_findings(self.suspects, target) if self.suspects else [])
