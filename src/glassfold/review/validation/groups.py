"""Compares a model's results across the groups of a protected column, and finds its proxies."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import scipy

from glassfold.data.schema.targets import Classes, Target
from glassfold.drawing.markup import figure
from glassfold.errors import in_prose
from glassfold.ndarrays import Bools, Floats
from glassfold.review.validation.association import Association, rank_associations
from glassfold.review.validation.evidence import (
    Estimate,
    Finding,
    Severity,
    fisher_p_value,
    is_beyond_chance,
    percent,
)
from glassfold.tasks.features import MISSING, FeatureValues
from glassfold.tasks.outputs import Outcomes

_BANDS, _MOST_GROUPS, _FEWEST_ROWS, _MOST_PROXIES = 5, 20, 5, 5
_LEAST_GAP, _FOUR_FIFTHS, _LEAST_SPREADS = 0.05, 0.8, 0.1
_LEAST_OF_A_REFERENCE = 0.02  # of the rows, for a group that others' rates are divided by
_APPROVALS = "ratio of approval rates"
_SOME_PROXY, _STRONG_PROXY, _NEAR_COPY = 0.1, 0.5, 0.8


class Measure(NamedTuple):
    title: str
    values: np.ndarray  # for each row: booleans for a rate
    among: Bools | None = None
    is_of_model: bool = True  # false if it describes the data alone
    ratios: tuple[str, ...] = ()  # titles for the groups' ratios of it, and of its complement

    def spelt(self, value: float) -> str:
        return percent(value) if self.values.dtype == bool else figure(value, 4)


class ProtectedGroup(NamedTuple):
    name: str
    rows: int
    estimates: list[Estimate | None]  # one for each measure


class Gap(NamedTuple):
    measure: int
    high: ProtectedGroup
    low: ProtectedGroup


class GroupComparison(NamedTuple):
    column: str
    measures: list[Measure]
    groups: list[ProtectedGroup]
    gaps: list[Gap]
    proxies: list[Association]
    is_read: bool

    @property
    def ratios(self) -> dict[str, list[float]]:
        """Each group's rate of a decision over the highest group's: the adverse impact ratio."""
        rows, ratios = np.array([group.rows for group in self.groups]), {}
        is_large = rows >= max(_FEWEST_ROWS, _LEAST_OF_A_REFERENCE * rows.sum())
        for at, measure in enumerate(self.measures):
            each = (group.estimates[at] for group in self.groups)
            shares = np.array([one.value if one else np.nan for one in each])
            for title, rates in zip(measure.ratios, (shares, 1 - shares), strict=False):
                if highest := rates[is_large].max(initial=0):
                    ratios[title] = (rates / highest).tolist()
        return ratios


def measures_of(target: Target, outcomes: Outcomes) -> list[Measure]:
    if outcomes.numbers is not None:
        guesses, truths = outcomes.numbers
        return [
            Measure("mean truth", truths, is_of_model=False),
            Measure("mean prediction", guesses),
            Measure("mean excess over the truth", guesses - truths),
            Measure("mean error", np.abs(guesses - truths)),
        ]
    wrong = Measure("error rate", outcomes.is_mistake)
    if not isinstance(target, Classes) or outcomes.classes is None:
        return [wrong]
    (actual, picks), positive = outcomes.classes[2:], target.positive_class
    if (shown := positive if target.favourable is None else target.favourable) is None:
        return [wrong]
    label, measures = target.labels[shown], list[Measure]()
    measures.append(Measure(f"share that are {label!r}", actual == shown, is_of_model=False))
    if target.favourable is not None:
        measures.append(Measure("approval rate", picks == shown, ratios=(_APPROVALS,)))
    else:  # either decision may be the one that people want
        labels = [label, *[target.labels[1 - shown]] * (target.outputs == 2)]
        titles = tuple(f"ratio for {one!r}" for one in labels)
        measures.append(Measure(f"share predicted {label!r}", picks == shown, ratios=titles))
    if positive is not None:
        measures.append(Measure("true positive rate", picks == positive, actual == positive))
        measures.append(Measure("false positive rate", picks == positive, actual != positive))
    return [*measures, wrong]


def compare_groups(
    protected: list[FeatureValues],
    inputs: list[FeatureValues],
    measures: list[Measure],
    weights: Floats | None,
) -> list[GroupComparison]:
    results = []
    for feature in protected:
        each = [
            _measure_group(name, rows, measures, weights)
            for name, rows in _split_into_groups(feature)
        ]
        comparisons = len(protected) * len(measures) * math.comb(len(each), 2)
        widest = (_widest_gap(each, i, measures, comparisons) for i in range(len(measures)))
        proxies = find_proxies(feature, inputs, len(protected))
        gaps, is_read = [gap for gap in widest if gap], any(x.name == feature.name for x in inputs)
        results.append(GroupComparison(feature.name, measures, each, gaps, proxies, is_read))
    return results


def find_proxies(
    protected: FeatureValues, inputs: list[FeatureValues], protected_count: int
) -> list[Association]:
    """Return the inputs that predict a protected column beyond chance, strongest first."""
    others = [feature for feature in inputs if feature.name != protected.name]
    return [
        proxy
        for proxy in rank_associations(others, _binary_as_category(protected))[:_MOST_PROXIES]
        if proxy.strength >= _SOME_PROXY
        and is_beyond_chance(proxy.p, len(others) * protected_count)
    ]


def _binary_as_category(feature: FeatureValues) -> FeatureValues:
    """Return a numeric feature with just two values as categorical, and any other unchanged."""
    values, codes = np.unique(feature.values, return_inverse=True)
    return FeatureValues(feature.name, codes * 1.0, "category") if len(values) == 2 else feature


def _split_into_groups(feature: FeatureValues) -> list[tuple[str, Bools]]:
    """Split the rows into groups by a protected column, and return each group's name and mask.

    A numeric column is cut into ranges, and small groups are merged.
    """
    is_coded = len(np.unique(feature.values)) <= 2 * _BANDS
    cuts = feature.cuts(2 * _BANDS if is_coded else _BANDS)
    bins, ends = feature.binned(cuts), [-np.inf, *cuts, np.inf]

    def name(index: int) -> str:
        if feature.kind == "category":
            return feature.labels[index]
        words = MISSING if index > len(cuts) else feature.between(ends[index], ends[index + 1])
        return words.removeprefix(f"{feature.name} is ")

    counts = np.bincount(bins)
    large = np.argsort(-counts, kind="stable")[: min(_MOST_GROUPS, np.sum(counts >= _FEWEST_ROWS))]
    members = [(name(index), bins == index) for index in sorted(large)]
    rest = ~np.isin(bins, large)
    return members + [("(all others)", rest)] * bool(rest.any())


def _measure_group(
    name: str, rows: Bools, measures: list[Measure], weights: Floats | None
) -> ProtectedGroup:
    def estimate(measure: Measure) -> Estimate | None:
        chosen = rows if measure.among is None else rows & measure.among
        return Estimate.of(measure.values[chosen], None if weights is None else weights[chosen])

    return ProtectedGroup(name, int(rows.sum()), [*map(estimate, measures)])


def _widest_gap(
    each: list[ProtectedGroup], at: int, measures: list[Measure], comparisons: int
) -> Gap | None:
    """Return the widest gap between two protected groups in `measures[at]`, or None.

    Only gaps that are statistically significant and large enough to matter count.
    """
    is_rate, spread = measures[at].values.dtype == bool, float(np.std(measures[0].values))
    known = [(group, estimate) for group in each if (estimate := group.estimates[at]) is not None]
    gaps = []
    for (upper, high), (lower, low) in itertools.permutations(known, 2):
        gap = high.value - low.value
        if is_rate:
            matters = gap >= _LEAST_GAP or (
                gap >= _LEAST_GAP / 5 and low.value < _FOUR_FIFTHS * high.value
            )
        else:
            matters = gap > 0 and gap >= _LEAST_SPREADS * spread
        if matters and is_beyond_chance(
            (_fisher if is_rate else _welch)(high, low), 2 * comparisons
        ):
            gaps.append((high.low - low.high, Gap(at, upper, lower)))
    return max(gaps, key=lambda pair: pair[0])[1] if gaps else None


def _fisher(high: Estimate, low: Estimate) -> float:
    return fisher_p_value((high.value, high.rows), (low.value, low.rows))


def _welch(high: Estimate, low: Estimate) -> float:
    if (fewest := min(high.rows, low.rows)) < _FEWEST_ROWS:
        return 1.0
    error = math.hypot(high.error, low.error) or 1e-300
    return scipy.special.stdtr(fewest - 1, (low.value - high.value) / error)


def group_findings(result: GroupComparison) -> list[Finding]:
    def describe(gap: Gap) -> str:
        measure = result.measures[gap.measure]
        high, low = (group.estimates[gap.measure] for group in (gap.high, gap.low))
        assert high and low
        words = (
            f"{measure.title} is {measure.spelt(high.value)} for {gap.high.name!r} and "
            f"{measure.spelt(low.value)} for {gap.low.name!r}"
        )
        if _APPROVALS not in measure.ratios:
            return words
        under = ", which is under four fifths" * ((ratio := low.value / high.value) < _FOUR_FIFTHS)
        return f"{words} (a ratio of {ratio:.2f}{under})"

    findings, gaps = [], [gap for gap in result.gaps if result.measures[gap.measure].is_of_model]
    if gaps:
        differences = "; the ".join(map(describe, gaps))
        message = f"The model's results differ by {result.column!r}: the {differences}."
        in_data = "".join(
            f" In the data itself, the {describe(gap)}."
            for gap in result.gaps[: len(result.gaps) - len(gaps)]
        )
        findings.append(Finding("disparity", [result.column], message + in_data, "medium"))
    if strong := [proxy for proxy in result.proxies if proxy.strength >= _STRONG_PROXY]:
        names = [proxy.column for proxy in strong]
        reads = "Leaving it out would not hide it" if result.is_read else "The model never reads it"
        message = (
            f"{in_prose(map(repr, names))} can stand in for {result.column!r}. {reads}, "
            f"{'since' if result.is_read else 'but'} {names[0]!r} alone predicts it with "
            f"{strong[0].in_words}."
        )
        findings.append(
            Finding("proxy", [result.column, *names], message, _severity(strong[0].strength))
        )
    return findings


def stored_proxy_findings(
    proxies: dict[str, list[tuple[str, float]]], findings: list[Finding]
) -> list[Finding]:
    """Return findings for the proxies (inputs that predict a protected column) found in training.

    A protected column that already has such a finding in `findings` is skipped.
    """
    shown, proxy_findings = (
        {finding.columns[0] for finding in findings if finding.kind == "proxy"},
        [],
    )
    for column, pairs in proxies.items():
        names = [name for name, strength in pairs if strength >= _STRONG_PROXY]
        if names and column not in shown:
            message = (
                f"{in_prose(map(repr, names))} can stand in for {column!r}. The model never reads "
                f"it, but in the training rows {names[0]!r} alone predicted it."
            )
            proxy_findings.append(
                Finding("proxy", [column, *names], message, _severity(pairs[0][1]))
            )
    return proxy_findings


def _severity(strength: float) -> Severity:
    return "high" if strength >= _NEAR_COPY else "medium"
