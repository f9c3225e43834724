"""Measures the change in how often each decision is made: since training, or between two models."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from glassfold.data.schema.targets import Classes
from glassfold.ndarrays import Ints
from glassfold.review.validation.evidence import (
    Finding,
    Severity,
    binomial_p_value,
    fisher_p_value,
    grade,
    is_beyond_chance,
    percent,
    worst_first,
)
from glassfold.review.validation.profile import Profile

_LEAST_CHANGE = 0.05  # of the rate itself


class RateChange(NamedTuple):
    label: int
    before: float | None  # None if the model's file does not tell
    after: float
    severity: Severity | None = None

    def to_dict(self, target: Classes) -> dict[str, Any]:
        return {
            "decision": target.values()[self.label],
            "training_rate": self.before,
            "rate": self.after,
            "change": None if self.before is None else self.after - self.before,
            "severity": self.severity,
        }


def _grade(target: Classes, before: float, after: float, p: float) -> Severity | None:
    """Grade a change as a share of the rate, or of the other decisions' rate if that is less."""
    size = abs(after - before) / max(min(before, 1 - before), 1e-12)
    comparisons = 1 if target.outputs == 2 else target.outputs
    return grade(size) if size >= _LEAST_CHANGE and is_beyond_chance(p, comparisons) else None


def changes_since_training(target: Classes, profile: Profile, picks: Ints) -> list[RateChange]:
    """Return the change in each decision's rate, by Fisher's test."""
    known, changes = profile.decision_rates(target), []
    for label, count in enumerate(np.bincount(picks, None, target.outputs).tolist()):
        rate = count / len(picks)
        if (was := known.get(label)) is None:
            changes.append(RateChange(label, None, rate))
            continue
        nearest = float(np.clip(rate, was.share - was.slack, was.share + was.slack))
        lower, higher = sorted([(nearest, was.rows), (rate, len(picks))])
        severity = _grade(target, nearest, rate, 2 * fisher_p_value(higher, lower))
        changes.append(RateChange(label, was.share, rate, severity))
    return changes


def changes_between(target: Classes, first: Ints, second: Ints) -> list[RateChange]:
    """Return the change in each decision's rate on the same rows, by McNemar's exact test."""

    def change(label: int) -> RateChange:
        was, now = first == label, second == label
        p = binomial_p_value(int(np.sum(now & ~was)), int(np.sum(now != was)), 0.5)
        before, after = float(was.mean()), float(now.mean())
        return RateChange(label, before, after, _grade(target, before, after, p))

    return [*map(change, range(target.outputs))]


def rate_findings(
    target: Classes, changes: Sequence[RateChange], before: str, after: str
) -> list[Finding]:
    """Return one finding, on the gravest change. Of two classes, it names the adverse one."""
    if target.outputs == 2:
        adverse = target.positive_class if target.favourable is None else 1 - target.favourable
        changes = [one for one in changes if one.label == adverse]
    findings = [
        Finding(
            "decisions",
            [],
            f"The rate of the decision {target.labels[one.label]!r} goes from "
            f"{percent(one.before)} ({before}) to {percent(one.after)} ({after}).",
            one.severity,
        )
        for one in sorted(changes, key=lambda one: -abs(one.after - (one.before or 0)))
        if one.severity and one.before is not None
    ]
    return worst_first(findings)[:1]
