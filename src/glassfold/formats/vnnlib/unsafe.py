"""Converts a VNN-LIB property's exact constraints to floats, rounded so that proofs stay sound."""

import math
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import TypeAlias, final

import numpy as np

from glassfold.errors import GlassfoldError
from glassfold.formats.vnnlib.assertions import ONE, Case, Condition, Exact, Limit, SizeLimit
from glassfold.formats.vnnlib.declarations import Variables
from glassfold.ndarrays import Floats, Ints

_LARGEST = 2.0**1000
_UNBOUNDED = np.iinfo(int).min

Conditions: TypeAlias = tuple[Condition, ...]


@final
@dataclass(frozen=True, eq=False)
class Unsafe:
    """A box of inputs from a VNN-LIB property, and the cases in which an output is unsafe there.

    A case holds if `coefficients · y + constant ≤ 0` for all its conditions. `outer` and `inner`
    are the box's lower and upper bounds, rounded outward and inward to floats.
    """

    outer: Floats
    inner: Floats
    nearest: Floats  # the float that each end is read as
    coefficients: Floats  # cases × conditions × outputs
    constants: Floats  # −∞ fills a case that has fewer conditions
    cases: tuple[Conditions, ...]

    @property
    def witnesses(self) -> Floats:
        """The lower and upper bounds of the inputs that may serve as a counterexample.

        An input that is fixed at a value which no float holds, such as 0.1, gets the nearest float.
        """
        return np.where(self.inner[0] <= self.inner[1], self.inner, self.nearest.mean(0))

    @property
    def is_rounded(self) -> bool:
        """Whether any constraint on the outputs uses floating-point arithmetic, which rounds."""
        return any(condition.error for case in self.cases for condition in case)

    def allowances(self, sizes: Floats) -> Floats:
        """Return a bound on each condition's rounding error, given that |output i| ≤ `sizes[i]`."""
        errors = np.zeros_like(self.constants)
        for i, case in enumerate(self.cases):
            for j, condition in enumerate(case):
                error = sum(float(c) * (1 if k == ONE else sizes[k]) for k, c in condition.error)
                errors[i, j] = error * _exact_factor([c for _, c in condition.terms])
        return np.nan_to_num(errors, nan=_LARGEST, posinf=_LARGEST)

    def holds_at(self, y: Floats) -> bool:
        """Tell whether an output is unsafe, in exact arithmetic or in its declared type."""

        def is_met(condition: Condition) -> bool:
            if condition.rounded is not None:
                return condition.rounded.holds_at(y)
            terms = (c * Fraction(float(y[i])) for i, c in condition.terms)
            total = sum(terms, condition.constant)
            return total < 0 or (total == 0 and not condition.is_strict)

        return bool(np.isfinite(y).all()) and any(all(map(is_met, case)) for case in self.cases)


def group_by_box(
    shared: Case, cases: list[Case], variables: Variables, limit: SizeLimit
) -> list[Unsafe]:
    """Group a property's unsafe cases by their bounds on the inputs.

    The `shared` constraints apply to every case.
    """
    inputs, outputs = variables.counts
    ends, always = _Ends([shared, *cases]), _conditions(shared)
    common = ends.tighter(np.full((2, inputs), _UNBOUNDED), ends.numbers(shared))
    by_bounds: dict[bytes, list[Conditions]] = {}
    for case in cases:
        by_bounds.setdefault(ends.numbers(case).tobytes(), []).append(always + _conditions(case))
    limit.check(0, (len(by_bounds) - 1) * inputs)
    ranks = np.array([ends.tighter(common, np.frombuffer(key, int)) for key in by_bounds])
    if len(loose := np.argwhere((ranks == _UNBOUNDED).any(1))):
        raise GlassfoldError(
            f"the input {variables.names()[loose[0, 1]]} needs both a lower and an upper bound, "
            "but the property does not give both."
        )
    ranks[:, 1] *= -1
    boxes: dict[bytes, list[Conditions]] = {}
    for box, conditions in zip(ranks, by_bounds.values(), strict=True):
        if np.all(box[0] <= box[1]):
            boxes.setdefault(box.tobytes(), []).extend(conditions)
    if not boxes:
        raise GlassfoldError(
            "no input satisfies the property, since its bounds on the inputs contradict each other."
        )
    distinct = dict.fromkeys(map(tuple, boxes.values()))
    limit.check(0, sum(len(each) * max(map(len, each)) for each in distinct) * outputs)
    matrices = {each: _matrices(each, outputs) for each in distinct}
    rounded = ends.rounded(np.frombuffer(b"".join(boxes), int).reshape(-1, 2, inputs))
    return [
        Unsafe(outer, inner, nearest, *matrices[each], each)
        for outer, inner, nearest, each in zip(*rounded, map(tuple, boxes.values()), strict=True)
    ]


def _conditions(case: Case) -> Conditions:
    return tuple(atom for atom in case if isinstance(atom, Condition))


@final
class _Ends:
    """All of a property's bounds on the inputs, ranked along the number line.

    Whole numbers then stand for the exact ones, so that NumPy can compare them in bulk. A strict
    bound ranks just inside its number.
    """

    def __init__(self, cases: list[Case]) -> None:
        limits = {id(atom): atom for case in cases for atom in case if isinstance(atom, Limit)}
        places = [(b.end, b.is_strict * (1 - 2 * b.is_upper)) for b in limits.values()]
        self._places = sorted(set(places))
        ranks = {place: rank for rank, place in enumerate(self._places)}
        self._numbers = {key: number for number, key in enumerate(limits)}
        self._sides = np.array([b.is_upper for b in limits.values()], int)
        self._entries = np.array([b.entry for b in limits.values()], int)
        self._ranks = np.array([ranks[place] for place in places], int) * (1 - 2 * self._sides)

    def numbers(self, case: Case) -> Ints:
        return np.array([self._numbers[id(atom)] for atom in case if isinstance(atom, Limit)], int)

    def tighter(self, box: Ints, numbers: Ints) -> Ints:
        """Cut a box by the bounds with these numbers. A box has the ranks of its lower ends, and
        the negated ranks of its upper ends."""
        box = box.copy()
        np.maximum.at(box, (self._sides[numbers], self._entries[numbers]), self._ranks[numbers])
        return box

    def rounded(self, ranks: Ints) -> list[Floats]:
        """Round the ends of boxes × 2 × inputs outward, inward and to the nearest floats."""
        table = np.zeros((len(self._places), 3))
        for rank in np.flatnonzero(np.bincount(ranks.ravel())).tolist():
            end, side = self._places[rank]
            table[rank] = *_nearest(end), side
        (near, excess, shift), outward = table.T, np.array([[-1], [1]])
        outer = np.where(excess * outward < 0, np.nextafter(near, outward * np.inf), near)
        # A witness at the nearest float would be written as the very number that is left out.
        must_move = (excess * outward > 0) | (shift != 0)
        inner = np.where(must_move, np.nextafter(near, -outward * np.inf), near)
        sides = np.array([[0], [1]])
        return [outer[sides, ranks], inner[sides, ranks], near[ranks]]


def _nearest(number: Exact) -> tuple[float, int]:
    """Return the float nearest to an exact number, and the sign of the rounding error."""
    try:
        near = float(number)
    except OverflowError:
        near = math.inf
    if abs(near) >= _LARGEST:
        raise GlassfoldError("a number in the property is too large for floating point.")
    exact = Decimal.from_float(near)
    return near, (exact > number) - (exact < number)


def _matrices(cases: tuple[Conditions, ...], outputs: int) -> tuple[Floats, Floats]:
    if not all(cases):
        raise GlassfoldError(
            "the property asserts nothing of the outputs, in at least one of its cases. It must "
            "say which outputs are unsafe."
        )
    shape = len(cases), max(map(len, cases))
    coefficients, constants = np.zeros((*shape, outputs)), np.full(shape, -np.inf)
    for i, case in enumerate(cases):
        for j, (terms, constant, *_) in enumerate(case):
            factor = _exact_factor([c for _, c in terms])
            near, excess = _nearest(constant * factor)
            constants[i, j] = math.nextafter(near, -math.inf) if excess > 0 else near
            for output, coefficient in terms:
                coefficients[i, j, output] = coefficient * factor
    return coefficients, constants


def _exact_factor(coefficients: list[Fraction]) -> int:
    """Find a multiplier that makes every coefficient exactly representable as a float."""
    for factor in (1, math.lcm(*(c.denominator for c in coefficients))):
        scaled = [c * factor for c in coefficients]
        if all(abs(c) < _LARGEST and Fraction(float(c)) == c for c in scaled):
            return factor
    raise GlassfoldError("a coefficient of an output has more than 15 digits. Round it to fewer.")
