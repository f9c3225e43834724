"""Converts VNN-LIB's assertions to disjunctive normal form, in exact numbers."""

import itertools
import re
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple, TypeAlias, final

import numpy as np

from glassfold.errors import GlassfoldError
from glassfold.formats.vnnlib.declarations import Variables
from glassfold.formats.vnnlib.expressions import Expression, excerpt
from glassfold.formats.vnnlib.floating import Inequality, constant_in, frozen, words
from glassfold.limits import PROPERTY_CASES, PROPERTY_TERMS

_NUMBER = re.compile(r"[-+]?(\d{1,400}(\.\d{0,400})?|\.\d{1,400})([eE][-+]?\d{1,3})?", re.ASCII)

ONE = -1  # the variable whose coefficient is the constant
Sum: TypeAlias = dict[int, Fraction]
Exact: TypeAlias = Decimal | Fraction


class Limit(NamedTuple):
    """A lower or an upper bound on one entry of the inputs."""

    entry: int
    is_upper: bool
    end: Exact
    is_strict: bool


class Condition(NamedTuple):
    """A linear constraint on the outputs: `Σ coefficient · y + constant ≤ 0`, or `< 0`. Inputs that
    it reads are counted on from the last output."""

    terms: tuple[tuple[int, Fraction], ...]
    constant: Fraction
    is_strict: bool
    # Where its arithmetic is in floats: the comparison, and how far that may be from the exact
    # sum, as coefficients of each |y| and of ONE.
    rounded: Inequality | None = None
    error: tuple[tuple[int, Fraction], ...] = ()


Case: TypeAlias = list[Limit | Condition]


class SizeLimit(NamedTuple):
    """How far a property may grow past the number of expressions that are `written` in it."""

    written: int

    def check(self, cases: int, terms: int) -> None:
        if cases - self.written > PROPERTY_CASES or terms - self.written > PROPERTY_TERMS:
            raise GlassfoldError(
                f"the property expands past glassfold's limit of {PROPERTY_CASES:,} more cases or "
                f"{PROPERTY_TERMS:,} more terms when its `or`s are multiplied out. Split it into "
                "smaller properties."
            )


@final
class Assertions:
    def __init__(self, variables: Variables, limit: SizeLimit) -> None:
        """Number the variables: first the inputs, and then the outputs."""
        self.variables, self.inputs = variables.numbered(), variables.counts[0]
        self.compares_inputs = False  # with other variables
        self.types, self.limit = variables.float_types(), limit
        self._read: dict[int, list[Case]] = {}  # by the `id` of a formula, which may be repeated

    def normal_form(self, formulas: list[Expression]) -> tuple[Case, list[Case]]:
        """Convert the assertions to disjunctive normal form: cases, of which one must hold.

        Return the constraints that all cases share (mostly input bounds), and each case's other
        constraints.
        """
        shared: Case = []
        choices: list[list[Case]] = []
        for formula in _conjuncts(formulas):
            if len(cases := self.cases(formula)) == 1:
                shared += cases[0]
            else:
                choices.append(cases)
        return shared, self._product(choices)

    def cases(self, formula: Expression) -> list[Case]:
        if (cases := self._read.get(id(formula))) is None:
            cases = self._read[id(formula)] = self._cases(formula)
        return cases

    def _cases(self, formula: Expression) -> list[Case]:
        match formula:
            case ["<=" | "<" | ">=" | ">" as relation, left, right]:
                return [[self.comparison(relation, left, right)]]
            case ["=" | "==", left, right]:
                return [[self.comparison(relation, left, right) for relation in ("<=", ">=")]]
            case ["!=", left, right]:
                return [[self.comparison(relation, left, right)] for relation in "<>"]
            case ["and", *parts]:
                return self._product([*map(self.cases, parts)])
            case ["or", _, *_]:
                union: list[Case] = []
                terms = 0
                for part in formula[1:]:
                    union += (more := self.cases(part))
                    self.limit.check(len(union), terms := terms + sum(map(len, more)))
                return union
        raise GlassfoldError(
            f"{excerpt(formula)} is not a comparison, an `and` or an `or`. Each assertion must be "
            "one of those."
        )

    def _product(self, choices: list[list[Case]]) -> list[Case]:
        count, terms = 1, sum(len(cases[0]) for cases in choices if len(cases) == 1)
        for cases in [cases for cases in choices if len(cases) > 1]:
            terms = terms * len(cases) + count * sum(map(len, cases))
            self.limit.check(count := count * len(cases), terms)
        return [[*itertools.chain(*picked)] for picked in itertools.product(*choices)]

    def comparison(self, relation: str, left: Expression, right: Expression) -> Limit | Condition:
        is_less, is_strict = relation[0] == "<", len(relation) == 1
        if isinstance(left, str) and isinstance(right, str):
            # Nearly all of a file is such bounds, and a Decimal is far quicker than a Fraction.
            entry = self.variables.get(left, self.inputs)
            if entry < self.inputs and _NUMBER.fullmatch(right):
                dtype = self.types[entry]
                end = Decimal(right if dtype is None else constant_in(right, dtype))
                return self.bound(entry, is_less, end, is_strict)
        sides = [left, right] if is_less else [right, left]
        terms, rounded = self.sum(["-", *sides]), None
        places = [(word, self.variables[word]) for word in words(sides) if word in self.variables]
        error: Sum = {}
        if dtype := next(filter(None, (self.types[place] for _, place in places)), None):
            sums, errors = zip(*(self.rounded_sum(side, dtype) for side in sides), strict=True)
            terms = _combine([(1, sums[0]), (-1, sums[1])])
            if error := _combine([(1, errors[0]), (1, errors[1])]):
                rounded = Inequality(relation, frozen(left), frozen(right), dtype, tuple(places))
        constant = terms.pop(ONE, Fraction())
        read = [place for _, place in places] if rounded else list(terms)
        on_inputs = any(variable < self.inputs for variable in read)
        if not on_inputs or len(set(read)) > 1:
            self.compares_inputs |= on_inputs
            rounded = rounded and rounded.counted_from(self.inputs, len(self.variables))
            return Condition(
                self.on_outputs(terms), constant, is_strict, rounded, self.on_outputs(error)
            )
        if len(read) > 1 or not terms:
            raise GlassfoldError(
                f"{excerpt([relation, left, right])} does not bound its input in a way that "
                "glassfold can read. Write the input once, and compare it with a number."
            )
        entry, coefficient = terms.popitem()
        if rounded:
            return Limit(entry, coefficient > 0, rounded.last_float(coefficient > 0), False)
        return self.bound(entry, coefficient > 0, -constant / coefficient, is_strict)

    def bound(self, entry: int, is_upper: bool, end: Exact, is_strict: bool) -> Limit:
        """Return a bound on one input.

        If the input is declared as a float, a strict bound becomes an inclusive one at the next
        float.
        """
        if is_strict and (dtype := self.types[entry]):
            inward = dtype(np.finfo(dtype).min if is_upper else np.finfo(dtype).max)
            inner = Decimal(float(np.nextafter(dtype(float(end)), inward)))
            return Limit(entry, is_upper, inner, False)
        return Limit(entry, is_upper, end, is_strict)

    def on_outputs(self, terms: Sum) -> tuple[tuple[int, Fraction], ...]:
        """Return a linear sum's (variable index, coefficient) pairs, with the first output as 0."""
        places = (i if i == ONE else (i - self.inputs) % len(self.variables) for i in terms)
        return tuple(sorted(zip(places, terms.values(), strict=True)))

    def rounded_sum(self, term: Expression, dtype: type[np.floating]) -> tuple[Sum, Sum]:
        """Return a term as a linear sum, and a bound on its rounding error when run in `dtype`."""
        if self.variables.keys().isdisjoint(words(term)):
            return {ONE: Fraction(constant_in(term, dtype))}, {}
        if isinstance(term, str):
            return self.sum(term), {}
        sign, (total, error), *rest = term[0], *(self.rounded_sum(t, dtype) for t in term[1:])
        if sign == "-" and not rest:
            return _combine([(-1, total)]), error
        unit = Fraction(float(np.finfo(dtype).eps))
        underflow = {ONE: Fraction(float(np.finfo(dtype).smallest_subnormal))}
        for part, part_error in rest:
            if sign != "*":
                total = _combine([(1, total), (1 if sign == "+" else -1, part)])
                error = _combine([(1, error), (1, part_error)])
            else:
                if _varies(part) or part_error:
                    total, error, part, part_error = part, part_error, total, error
                if _varies(part) or part_error:
                    raise GlassfoldError(
                        f"{excerpt(term)} is not a linear term. A variable may only be multiplied "
                        "by a constant."
                    )
                factor = part.get(ONE, Fraction())
                total, error = _combine([(factor, total)]), _combine([(abs(factor), error)])
                if abs(factor) == 1:  # which rounds nothing
                    continue
            sizes = {variable: abs(coefficient) for variable, coefficient in total.items()}
            error = _combine([(1 + unit, error), (unit, sizes), (1, underflow)])
            error = {
                i: Fraction(float(min(c * (1 + unit), Fraction(1e300)))) for i, c in error.items()
            }
        return total, error

    def sum(self, term: Expression) -> Sum:
        match term:
            case str() if term in self.variables:
                return {self.variables[term]: Fraction(1)}
            case str() if _NUMBER.fullmatch(term):
                return {ONE: Fraction(term)}
            case ["-", only]:
                return _combine([(-1, self.sum(only))])
            case ["+" | "-" as sign, first, *rest]:
                others = ((1 if sign == "+" else -1, self.sum(part)) for part in rest)
                return _combine([(1, self.sum(first)), *others])
            case ["*", _, *_]:
                *factors, product = sorted(map(self.sum, term[1:]), key=_varies)
                if not any(map(_varies, factors)):
                    for factor in factors:
                        product = _combine([(factor.get(ONE, 0), product)])
                    return product
        raise GlassfoldError(f"{excerpt(term)} is not a number, declared variable or linear term.")


def _conjuncts(formulas: list[Expression]) -> Iterator[Expression]:
    for formula in formulas:
        if isinstance(formula, list) and formula and formula[0] == "and":
            yield from _conjuncts(formula[1:])
        else:
            yield formula


def _varies(terms: Sum) -> bool:
    return bool(terms.keys() - {ONE})


def _combine(parts: list[tuple[Fraction | int, Sum]]) -> Sum:
    total: Sum = {}
    for factor, terms in parts:
        for variable, coefficient in terms.items():
            total[variable] = total.get(variable, 0) + factor * coefficient
    if any(
        max(c.numerator.bit_length(), c.denominator.bit_length()) > 8000 for c in total.values()
    ):
        raise GlassfoldError("a number in the property has too many digits.")
    return {variable: coefficient for variable, coefficient in total.items() if coefficient}
