"""Converts a VNN-LIB property's exact constraints to floats, rounded so that proofs stay sound."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import TypeAlias, final

import numpy as np

from glassfold.errors import GlassfoldError
from glassfold.formats.vnnlib.assertions import ONE, Case, Condition, Exact, Limit, check_size
from glassfold.formats.vnnlib.declarations import Variables
from glassfold.ndarrays import Floats

_LARGEST = 2.0**1000

Conditions: TypeAlias = tuple[Condition, ...]
Ends: TypeAlias = dict[tuple[int, bool], Limit]  # by the entry, and whether it is the upper one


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


def group_by_box(shared: Case, cases: list[Case], variables: Variables) -> list[Unsafe]:
    """Group a property's unsafe cases by their bounds on the inputs.

    The `shared` constraints apply to every case.
    """
    inputs, outputs = (sum(t.size for t in side) for side in (variables.inputs, variables.outputs))
    common, always = _tighter(shared, {}), _conditions(shared)
    is_empty = _is_empty(common, {})
    boxes: dict[frozenset[Limit], list[Conditions]] = {}
    for case in cases:
        extra = _tighter(case, common)
        if len(common) + sum(key not in common for key in extra) < 2 * inputs:
            ends = common | extra
            loose = next(
                i for i in range(inputs) if (i, False) not in ends or (i, True) not in ends
            )
            raise GlassfoldError(
                f"the input {variables.names()[loose]} needs both a lower and an upper bound, but "
                "the property does not give both."
            )
        if not (is_empty or _is_empty(extra, common)):
            boxes.setdefault(frozenset(extra.values()), []).append(always + _conditions(case))
    if not boxes:
        raise GlassfoldError(
            "no input satisfies the property, since its bounds on the inputs contradict each other."
        )
    distinct = dict.fromkeys(map(tuple, boxes.values()))
    check_size(0, sum(len(each) * max(map(len, each)) for each in distinct) * outputs)
    check_size(0, (len(boxes) - 1) * inputs)
    matrices = {each: _matrices(each, outputs) for each in distinct}
    base, unsafe = _round_into(common.values(), np.zeros((3, 2, inputs))), []
    for bounds, conditions in boxes.items():
        (outer, inner, nearest), each = _round_into(bounds, base.copy()), tuple(conditions)
        unsafe.append(Unsafe(outer, inner, nearest, *matrices[each], each))
    return unsafe


def _conditions(case: Case) -> Conditions:
    return tuple(atom for atom in case if isinstance(atom, Condition))


def _tighter(case: Case, known: Ends) -> Ends:
    """Return the input bounds in `case` that are new, or tighter than those in `known`."""
    ends: Ends = {}
    for new in case:
        if isinstance(new, Limit):
            key = new.entry, new.is_upper
            old = ends.get(key) or known.get(key)
            if old is None or (
                new.is_strict > old.is_strict
                if new.end == old.end
                else new.is_upper == (new.end < old.end)
            ):
                ends[key] = new
    return ends


def _is_empty(ends: Ends, others: Ends) -> bool:
    for entry, is_upper, end, is_strict in ends.values():
        facing = ends.get((entry, not is_upper)) or others.get((entry, not is_upper))
        if facing and (
            is_strict or facing.is_strict if end == facing.end else is_upper == (end < facing.end)
        ):
            return True
    return False


def _round_into(bounds: Iterable[Limit], into: Floats) -> Floats:
    """Store in `into` each exact input bound, rounded outward, inward and to nearest."""
    rows = [(b.entry, b.is_upper, b.is_strict, *_nearest(b.end)) for b in bounds]
    entry, is_upper, is_strict, near, excess = np.reshape(rows, (-1, 5)).T
    outward = 2 * is_upper - 1
    outer = np.where(excess * outward < 0, np.nextafter(near, outward * np.inf), near)
    # A witness at the nearest float would be written as the very number that is left out.
    must_move = (excess * outward > 0) | (is_strict > 0)
    inner = np.where(must_move, np.nextafter(near, -outward * np.inf), near)
    into[:, is_upper.astype(int), entry.astype(int)] = outer, inner, near
    return into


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
