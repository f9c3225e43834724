"""The statistical checks of a model's scored rows, run together, and what they find."""

from dataclasses import dataclass, field, replace
from typing import final

from glassfold.ndarrays import Floats
from glassfold.review.validation import reliability
from glassfold.review.validation.association import Association, associations
from glassfold.review.validation.drift import drift_findings, shifts
from glassfold.review.validation.evidence import Finding
from glassfold.review.validation.groups import Groups, group_findings, groups, measures_of
from glassfold.review.validation.histograms import Shift
from glassfold.review.validation.labels import Suspects, label_findings, suspects
from glassfold.review.validation.leakage import leakage, leaks
from glassfold.review.validation.profile import Profile
from glassfold.review.validation.reliability import Calibration, Coverage, Threshold
from glassfold.review.validation.slices import Slice, slices, weak_slice
from glassfold.tasks.capabilities import Tabular
from glassfold.tasks.outputs import Outcomes
from glassfold.tasks.protocol import Task
from glassfold.tasks.traits import Trait


@final
@dataclass(frozen=True)
class DataChecks:
    leaks: list[Association]
    strongest: list[Association]  # the columns that alone say most of the target
    shifts: list[Shift]  # the greatest first

    @staticmethod
    def of(
        task: Task, profile: Profile | None, traits: list[Trait], target: Trait | None
    ) -> "DataChecks":
        """Later steps of a series are expected to differ from earlier ones."""
        moved = [] if profile is None or task.steps_ahead else shifts(profile, traits, False)
        if profile and profile.target and target:
            moved.append(profile.target.shift(target))
        moved.sort(key=lambda own: -own.psi)
        if target is None or not isinstance(task, Tabular):
            return DataChecks([], [], moved)
        ranked = associations(traits, target)
        found = {own.column: own for own in leaks(ranked) + (profile.leaks if profile else [])}
        return DataChecks([*found.values()], ranked, moved)

    def findings(self, target: str, source: str) -> list[Finding]:
        return [leakage(own, target) for own in self.leaks] + drift_findings(self.shifts, source)


@final
@dataclass(frozen=True)
class Audit:
    slices: list[Slice] | None  # None where they are not sought
    counts_mistakes: bool  # in the slices, and does not measure them
    groups: list[Groups]
    suspects: Suspects | None
    calibration: Calibration | None = None
    thresholds: list[Threshold] = field(default_factory=list)
    coverage: Coverage | None = None

    @staticmethod
    def of(
        task: Task,
        outcomes: Outcomes,
        traits: list[Trait],
        protected: list[Trait],
        weights: Floats | None,
    ) -> "Audit":
        is_series, band, classes = bool(task.steps_ahead), outcomes.band, outcomes.classes
        named = {own.name: own for own in protected + traits}
        losses = outcomes.is_mistake if classes else outcomes.badness
        found = Audit(
            None if is_series else slices([*named.values()], losses),
            classes is not None,
            groups(protected, traits, measures_of(task.target, outcomes), weights),
            None if is_series else suspects(outcomes),
        )
        if band is not None and outcomes.numbers is not None:
            return replace(found, coverage=Coverage.of(outcomes.numbers[1], *band, is_series))
        if classes is None:
            return found
        _, chances, truths, picks = classes
        return replace(
            found,
            calibration=reliability.calibration(task.target, chances, truths, weights),
            thresholds=reliability.thresholds(task.target, chances, truths, picks, weights),
        )

    def findings(self, target: str) -> list[Finding]:
        found = [finding for own in self.groups for finding in group_findings(own)]
        found += reliability.calibration_findings(self.calibration) if self.calibration else []
        found += reliability.coverage_findings(self.coverage) if self.coverage else []
        found += [weak_slice(own, self.counts_mistakes) for own in self.slices or []]
        return found + (label_findings(self.suspects, target) if self.suspects else [])
