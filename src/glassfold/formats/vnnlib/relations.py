"""Rewrites a VNN-LIB property that compares inputs with each other, as one over boxes.

Such a comparison becomes a condition on the outputs, to which the inputs are appended. Two kinds
are also built into the inputs, since bounds would otherwise lose them. An input that must equal
another is read from that one. An input of a later network that must stay near one of the first, or
on one side of it, is that one plus a *shift*, which takes its place among the inputs.
"""

from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import numpy as np

from glassfold.formats.vnnlib.assertions import ONE, Case, Condition, Limit
from glassfold.formats.vnnlib.declarations import Variables
from glassfold.ndarrays import Bools, Floats, Ints

Ends: TypeAlias = dict[tuple[int, bool], Fraction]  # by the entry, and whether it is the upper one
_ROUNDING = Fraction(1, 2**23)  # of a real input, by a network


class Links(NamedTuple):
    """How each input of a property is made from the entries of its boxes."""

    origins: Ints  # the entry that it equals, which is its own unless it is tied to another
    bases: Ints  # for an entry that is a shift, the entry that it is added to; else −1
    limits: Floats  # the lower and upper bounds of each shifted input, where they are stated

    @property
    def is_shift(self) -> Bools:
        return self.bases >= 0


def relate(shared: Case, cases: list[Case], variables: Variables) -> tuple[Case, list[Case], Links]:
    """Return the constraints that all cases share, each case's others, and the links."""
    inputs, outputs = variables.counts
    relations = [c for c in shared if isinstance(c, Condition) and _is_on_inputs(c, outputs)]
    origins, ties = _ties(relations, inputs, outputs)
    is_real = [dtype is None for dtype in variables.float_types()]

    def as_rounded(condition: Condition) -> Condition:
        """Allow for the rounding of real inputs, which never reverses an order."""
        if _is_order(condition, outputs) and not condition.is_strict:
            return condition
        read = [(i, c) for i, c in condition.terms if i >= outputs and is_real[i - outputs]]
        errors = ((i, abs(c) * _ROUNDING) for i, c in read)
        return condition._replace(error=(*condition.error, *errors))

    def rewritten(atom: Limit | Condition) -> Limit | Condition:
        return (
            atom._replace(entry=origins[atom.entry])
            if isinstance(atom, Limit)
            else as_rounded(atom)
        )

    shared, *cases = ([rewritten(a) for a in case if a not in ties] for case in (shared, *cases))
    others = [condition for condition in relations if condition not in ties]
    ends = _tightest(atom for atom in shared if isinstance(atom, Limit))
    shared += _implied_limits([_Relation.of(c, origins, outputs) for c in others], ends)
    forms = [_Relation.of(as_rounded(condition), origins, outputs) for condition in others]
    first = variables.networks[0].variables.counts[0] if variables.networks else inputs
    shifts = _shifts(forms, ends, _sizes([shared, *cases]), first)
    bases, limits = np.full(inputs, -1), np.array([[-np.inf], [np.inf]]).repeat(inputs, 1)

    def as_condition(atom: Limit | Condition) -> Limit | Condition:
        if not isinstance(atom, Limit) or atom.entry not in shifts:
            return atom
        sign, place = Fraction(1 if atom.is_upper else -1), outputs + atom.entry
        return as_rounded(Condition(((place, sign),), -sign * Fraction(atom.end), atom.is_strict))

    shared, *cases = ([*map(as_condition, case)] for case in (shared, *cases))
    for entry, (base, *range_) in shifts.items():
        bases[entry] = base
        for is_upper, end in enumerate(range_):
            shared.append(Limit(entry, bool(is_upper), end, False))
            if (stated := ends.get((entry, bool(is_upper)))) is not None:
                limits[is_upper, entry] = np.nextafter(float(stated), limits[is_upper, entry])
    tied = (entry for entry, origin in enumerate(origins) if entry != origin)
    shared += [
        Limit(entry, is_upper, Fraction(), False) for entry in tied for is_upper in (False, True)
    ]
    return shared, cases, Links(np.array(origins), bases, limits)


def _is_on_inputs(condition: Condition, outputs: int) -> bool:
    return bool(condition.terms) and all(i >= outputs for i, _ in condition.terms)


def _is_order(condition: Condition, outputs: int) -> bool:
    """Tell whether a condition only says that one input is at most another, or below it."""
    is_pair = len(condition.terms) == 2 and not sum(c for _, c in condition.terms)
    is_bare = not condition.constant and condition.rounded is None
    return is_pair and is_bare and _is_on_inputs(condition, outputs)


def _ties(
    relations: list[Condition], inputs: int, outputs: int
) -> tuple[list[int], set[Condition]]:
    """Return the first input that each must equal, and the conditions that say so."""
    orders = {
        tuple(i - outputs for i, _ in sorted(c.terms, key=lambda term: term[1])): c
        for c in relations
        if _is_order(c, outputs) and not c.is_strict
    }
    origins, ties = list(range(inputs)), set[Condition]()

    def origin(entry: int) -> int:
        while origins[entry] != entry:
            entry = origins[entry]
        return entry

    for pair, condition in orders.items():
        if pair[::-1] in orders:
            first, second = sorted(map(origin, pair))
            origins[second] = first
            ties.add(condition)
    return [*map(origin, range(inputs))], ties


class _Relation(NamedTuple):
    """`Σ terms · x ≤ Σ errors · |x|`, in the inputs that others are tied to, with 1 for `ONE`."""

    terms: dict[int, Fraction]
    errors: dict[int, Fraction]

    @staticmethod
    def of(condition: Condition, origins: list[int], outputs: int) -> "_Relation":
        def by_origin(pairs: Iterable[tuple[int, Fraction]]) -> dict[int, Fraction]:
            sums: dict[int, Fraction] = {}
            for i, c in pairs:
                entry = ONE if i == ONE else origins[i - outputs]
                sums[entry] = sums.get(entry, 0) + c
            return {entry: c for entry, c in sums.items() if c}

        errors = () if _is_order(condition, outputs) else condition.error
        return _Relation(
            by_origin([*condition.terms, (ONE, condition.constant)]), by_origin(errors)
        )

    def bound(self, entry: int, ends: Ends, sizes: dict[int, Fraction]) -> Limit | None:
        """Return what this says of one input, given the `ends` and `sizes` of the others."""
        own, error = self.terms[entry], self.errors.get(entry, 0)
        try:
            rest = sum(c * ends[i, c < 0] for i, c in self.terms.items() if i not in (entry, ONE))
            room = sum(c * sizes[i] for i, c in self.errors.items() if i not in (entry, ONE))
        except KeyError:
            return None
        end = -(rest + self.terms.get(ONE, 0)) / own
        end += 2 * (error * abs(end) + room + self.errors.get(ONE, 0)) / own
        return Limit(entry, own > 0, end, False) if 4 * error < abs(own) else None


def _tightest(limits: Iterable[Limit]) -> Ends:
    ends: Ends = {}
    for entry, is_upper, end, _ in limits:
        known = ends.get((entry, is_upper), end := Fraction(end))
        ends[entry, is_upper] = min(known, end) if is_upper else max(known, end)
    return ends


def _sizes(cases: list[Case]) -> dict[int, Fraction]:
    """Bound the size of each input that has a lower and an upper bound in each case."""
    sizes: dict[int, Fraction] = {}
    for atom in (atom for case in cases for atom in case if isinstance(atom, Limit)):
        sizes[atom.entry] = max(sizes.get(atom.entry, Fraction()), abs(Fraction(atom.end)))
    return sizes


def _implied_limits(relations: list[_Relation], ends: Ends) -> list[Limit]:
    """Return the missing bounds on inputs that follow from the others, and add them to `ends`."""
    found: list[Limit] = []
    for _ in range(3):  # for a short chain of comparisons
        sizes = {
            i: max(-ends[i, False], end)
            for (i, up), end in ends.items()
            if up and (i, False) in ends
        }
        for relation in relations:
            for entry, c in relation.terms.items():
                is_missing = entry != ONE and (entry, c > 0) not in ends
                if is_missing and (limit := relation.bound(entry, ends, sizes)):
                    ends[entry, limit.is_upper] = Fraction(limit.end)
                    found.append(limit)
    return found


def _shifts(
    relations: list[_Relation], ends: Ends, sizes: dict[int, Fraction], first: int
) -> dict[int, tuple[int, Fraction, Fraction]]:
    """Return, for each input that becomes a shift, its base and the shift's range. The first
    network has `first` inputs."""
    bases, limits = dict[int, int](), list[Limit]()
    for terms, errors in relations:
        if len(pair := sorted(terms.keys() - {ONE})) != 2:
            continue
        base, entry = pair
        is_fixed = (entry, True) in ends and ends[entry, True] == ends.get((entry, False))
        if not base < first <= entry or terms[base] + terms[entry] or is_fixed:
            continue
        if bases.setdefault(entry, base) == base:
            errors = errors | {base: errors.get(base, Fraction()) + errors.get(entry, 0)}
            shifted = _Relation({i: c for i, c in terms.items() if i != base}, errors)
            limits += filter(None, [shifted.bound(entry, {}, sizes)])
    for entry, base in bases.items():
        for up in (False, True):
            if (entry, up) in ends and (base, not up) in ends:
                room = _ROUNDING * (sizes[entry] + sizes[base]) * (1 if up else -1)
                limits.append(Limit(entry, up, ends[entry, up] - ends[base, not up] + room, False))
    ranges = _tightest(limits)
    return {
        entry: (base, ranges[entry, False], ranges[entry, True])
        for entry, base in bases.items()
        if (entry, False) in ranges and (entry, True) in ranges
    }
