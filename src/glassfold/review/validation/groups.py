"""How a model treats the groups of a protected column, and which inputs stand in for that."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import scipy

from glassfold.data.schema.targets import Classes, Target
from glassfold.drawing.markup import figure
from glassfold.errors import in_prose
from glassfold.ndarrays import Bools, Floats
from glassfold.review.validation.association import Association, associations
from glassfold.review.validation.evidence import (
    Estimate,
    Finding,
    Severity,
    is_beyond_chance,
    percent,
)
from glassfold.tasks.outputs import Outcomes
from glassfold.tasks.traits import MISSING, Trait

_BANDS, _MOST_GROUPS, _FEWEST_ROWS, _MOST_PROXIES = 5, 20, 5, 5
_LEAST_GAP, _FOUR_FIFTHS, _LEAST_SPREADS = 0.05, 0.8, 0.1
_SOME_PROXY, _STRONG_PROXY, _NEAR_COPY = 0.1, 0.5, 0.8


class Measure(NamedTuple):
    title: str
    values: np.ndarray  # for each row: booleans for a rate
    among: Bools | None = None
    is_of_model: bool = True  # and not of the data alone

    def spelt(self, value: float) -> str:
        return percent(value) if self.values.dtype == bool else figure(value, 4)


class Group(NamedTuple):
    name: str
    rows: int
    estimates: list[Estimate | None]  # one for each measure


class Gap(NamedTuple):
    measure: int
    high: Group
    low: Group


class Groups(NamedTuple):
    column: str
    measures: list[Measure]
    groups: list[Group]
    gaps: list[Gap]
    proxies: list[Association]
    is_read: bool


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
    if not isinstance(target, Classes) or (positive := target.positive_class) is None:
        return [wrong]
    assert outcomes.classes is not None
    is_so, is_said = (classes == positive for classes in outcomes.classes[2:])
    label = target.labels[positive]
    return [
        Measure(f"share that are {label!r}", is_so, is_of_model=False),
        Measure(f"share predicted {label!r}", is_said),
        Measure("true positive rate", is_said, is_so),
        Measure("false positive rate", is_said, ~is_so),
        wrong,
    ]


def groups(
    protected: list[Trait], inputs: list[Trait], measures: list[Measure], weights: Floats | None
) -> list[Groups]:
    found = []
    for trait in protected:
        each = [_group(name, rows, measures, weights) for name, rows in _members(trait)]
        comparisons = len(protected) * len(measures) * math.comb(len(each), 2)
        widest = (_widest(each, i, measures, comparisons) for i in range(len(measures)))
        proxies = find_proxies(trait, inputs, len(protected))
        gaps, is_read = [gap for gap in widest if gap], any(x.name == trait.name for x in inputs)
        found.append(Groups(trait.name, measures, each, gaps, proxies, is_read))
    return found


def find_proxies(protected: Trait, inputs: list[Trait], protected_count: int) -> list[Association]:
    """Return the inputs that predict a protected column beyond chance, strongest first."""
    others = [trait for trait in inputs if trait.name != protected.name]
    return [
        proxy
        for proxy in associations(others, _as_flags(protected))[:_MOST_PROXIES]
        if proxy.strength >= _SOME_PROXY
        and is_beyond_chance(proxy.p, len(others) * protected_count)
    ]


def _as_flags(trait: Trait) -> Trait:
    """A number with two values is two classes."""
    values, codes = np.unique(trait.values, return_inverse=True)
    return Trait(trait.name, codes * 1.0, "category") if len(values) == 2 else trait


def _members(trait: Trait) -> list[tuple[str, Bools]]:
    """A number with many values is cut into bands. The smallest groups are taken as one."""
    is_coded = len(np.unique(trait.values)) <= 2 * _BANDS
    cuts = trait.cuts(2 * _BANDS if is_coded else _BANDS)
    bins, ends = trait.binned(cuts), [-np.inf, *cuts, np.inf]

    def name(own: int) -> str:
        if trait.kind == "category":
            return trait.labels[own]
        words = MISSING if own > len(cuts) else trait.between(ends[own], ends[own + 1])
        return words.removeprefix(f"{trait.name} is ")

    counts = np.bincount(bins)
    large = np.argsort(-counts, kind="stable")[: min(_MOST_GROUPS, np.sum(counts >= _FEWEST_ROWS))]
    found = [(name(own), bins == own) for own in sorted(large)]
    rest = ~np.isin(bins, large)
    return found + [("(all others)", rest)] * bool(rest.any())


def _group(name: str, rows: Bools, measures: list[Measure], weights: Floats | None) -> Group:
    def estimate(measure: Measure) -> Estimate | None:
        own = rows if measure.among is None else rows & measure.among
        return Estimate.of(measure.values[own], None if weights is None else weights[own])

    return Group(name, int(rows.sum()), [*map(estimate, measures)])


def _widest(each: list[Group], at: int, measures: list[Measure], comparisons: int) -> Gap | None:
    """Of the gaps in one measure that are both beyond chance and large enough to matter."""
    is_rate, spread = measures[at].values.dtype == bool, float(np.std(measures[0].values))
    known = [(group, own) for group in each if (own := group.estimates[at]) is not None]
    found = []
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
            found.append((high.low - low.high, Gap(at, upper, lower)))
    return max(found, key=lambda pair: pair[0])[1] if found else None


def _fisher(high: Estimate, low: Estimate) -> float:
    (ones, rows), (more, others) = (
        (round(own.value * own.rows), round(own.rows)) for own in (high, low)
    )
    return scipy.stats.hypergeom.sf(ones - 1, rows + others, ones + more, rows)


def _welch(high: Estimate, low: Estimate) -> float:
    if (fewest := min(high.rows, low.rows)) < _FEWEST_ROWS:
        return 1.0
    error = math.hypot(high.error, low.error) or 1e-300
    return scipy.special.stdtr(fewest - 1, (low.value - high.value) / error)


def group_findings(own: Groups) -> list[Finding]:
    def told(gap: Gap) -> str:
        measure = own.measures[gap.measure]
        high, low = (
            f"{measure.spelt(group.estimates[gap.measure].value)} for {group.name!r}"  # type: ignore[union-attr]
            for group in (gap.high, gap.low)
        )
        return f"{measure.title} is {high} and {low}"

    found, gaps = [], [gap for gap in own.gaps if own.measures[gap.measure].is_of_model]
    if gaps:
        said = (
            f"The model's results differ by {own.column!r}: the {'; the '.join(map(told, gaps))}."
        )
        in_data = "".join(
            f" In the data itself, the {told(gap)}."
            for gap in own.gaps[: len(own.gaps) - len(gaps)]
        )
        found.append(Finding("disparity", [own.column], said + in_data, "medium"))
    if strong := [proxy for proxy in own.proxies if proxy.strength >= _STRONG_PROXY]:
        names = [proxy.column for proxy in strong]
        reads = "Leaving it out would not hide it" if own.is_read else "The model never reads it"
        said = (
            f"{in_prose(map(repr, names))} can stand in for {own.column!r}. {reads}, "
            f"{'since' if own.is_read else 'but'} {names[0]!r} alone predicts it with "
            f"{strong[0].in_words}."
        )
        found.append(Finding("proxy", [own.column, *names], said, _severity(strong[0].strength)))
    return found


def stored_proxy_findings(
    proxies: dict[str, list[tuple[str, float]]], findings: list[Finding]
) -> list[Finding]:
    """Return findings for the proxies that training found, where the report's rows showed none."""
    shown, found = {finding.columns[0] for finding in findings if finding.kind == "proxy"}, []
    for column, pairs in proxies.items():
        names = [name for name, strength in pairs if strength >= _STRONG_PROXY]
        if names and column not in shown:
            said = (
                f"{in_prose(map(repr, names))} can stand in for {column!r}. The model never reads "
                f"it, but in the training rows {names[0]!r} alone predicted it."
            )
            found.append(Finding("proxy", [column, *names], said, _severity(pairs[0][1])))
    return found


def _severity(strength: float) -> Severity:
    return "high" if strength >= _NEAR_COPY else "medium"
