"""From formulas to their disjunctive normal form, in exact numbers."""

import itertools
import re
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple, TypeAlias, final

from glassfold.errors import GlassfoldError
from glassfold.formats.vnnlib.expressions import Expression, spelt
from glassfold.limits import PROPERTY_CASES, PROPERTY_TERMS

_NUMBER = re.compile(r"[-+]?(\d{1,400}(\.\d{0,400})?|\.\d{1,400})([eE][-+]?\d{1,3})?", re.ASCII)

ONE = -1  # the variable whose coefficient is the constant
Sum: TypeAlias = dict[int, Fraction]
Exact: TypeAlias = Decimal | Fraction


class Bound(NamedTuple):
    """On one entry of the inputs."""

    entry: int
    is_upper: bool
    end: Exact
    is_strict: bool


class Condition(NamedTuple):
    """On the entries of the outputs: `Σ coefficient · y + constant ≤ 0`, or `< 0`."""

    terms: tuple[tuple[int, Fraction], ...]
    constant: Fraction
    is_strict: bool


Case: TypeAlias = list[Bound | Condition]


@final
class Assertions:
    def __init__(self, variables: dict[str, int], inputs: int) -> None:
        """The variables are numbered from the inputs on to the outputs."""
        self.variables, self.inputs = variables, inputs

    def normal_form(self, formulas: list[Expression]) -> tuple[Case, list[Case]]:
        """What all cases share, which is mostly the whole box; and the rest of each."""
        shared: Case = []
        choices: list[list[Case]] = []
        for formula in _conjuncts(formulas):
            if len(cases := self.cases(formula)) == 1:
                shared += cases[0]
            else:
                choices.append(cases)
        return shared, _product(choices)

    def cases(self, formula: Expression) -> list[Case]:
        match formula:
            case ["<=" | "<" | ">=" | ">" as relation, left, right]:
                return [[self.comparison(relation, left, right)]]
            case ["=" | "==", left, right]:
                return [[self.comparison(relation, left, right) for relation in ("<=", ">=")]]
            case ["!=", left, right]:
                return [[self.comparison(relation, left, right)] for relation in "<>"]
            case ["and", *parts]:
                return _product([self.cases(part) for part in parts])
            case ["or", _, *_]:
                found: list[Case] = []
                terms = 0
                for part in formula[1:]:
                    found += (more := self.cases(part))
                    check_size(len(found), terms := terms + sum(map(len, more)))
                return found
        raise GlassfoldError(f"{spelt(formula)} is no comparison, `and` or `or`.")

    def comparison(self, relation: str, left: Expression, right: Expression) -> Bound | Condition:
        is_less, is_strict = relation[0] == "<", len(relation) == 1
        if isinstance(left, str) and isinstance(right, str):
            # Nearly all of a file is such bounds, and a Decimal is far quicker than a Fraction.
            entry = self.variables.get(left, self.inputs)
            if entry < self.inputs and _NUMBER.fullmatch(right):
                return Bound(entry, is_less, Decimal(right), is_strict)
        terms = self.sum(["-", left, right] if is_less else ["-", right, left])
        constant = terms.pop(ONE, Fraction())
        if all(variable >= self.inputs for variable in terms):
            on_outputs = sorted((variable - self.inputs, c) for variable, c in terms.items())
            return Condition(tuple(on_outputs), constant, is_strict)
        if len(terms) > 1:
            raise GlassfoldError(
                f"{spelt([relation, left, right])} must compare an input with a number: only "
                "boxes are read."
            )
        entry, coefficient = terms.popitem()
        return Bound(entry, coefficient > 0, -constant / coefficient, is_strict)

    def sum(self, term: Expression) -> Sum:
        match term:
            case str() if term in self.variables:
                return {self.variables[term]: Fraction(1)}
            case str() if _NUMBER.fullmatch(term):
                return {ONE: Fraction(term)}
            case ["-", only]:
                return _combined([(-1, self.sum(only))])
            case ["+" | "-" as sign, first, *rest]:
                others = ((1 if sign == "+" else -1, self.sum(part)) for part in rest)
                return _combined([(1, self.sum(first)), *others])
            case ["*", _, *_]:
                *factors, product = sorted(map(self.sum, term[1:]), key=_varies)
                if not any(map(_varies, factors)):
                    for factor in factors:
                        product = _combined([(factor.get(ONE, 0), product)])
                    return product
        raise GlassfoldError(f"{spelt(term)} is no number, declared variable or linear term.")


def _conjuncts(formulas: list[Expression]) -> Iterator[Expression]:
    for formula in formulas:
        if isinstance(formula, list) and formula and formula[0] == "and":
            yield from _conjuncts(formula[1:])
        else:
            yield formula


def _product(choices: list[list[Case]]) -> list[Case]:
    count, terms = 1, 0
    for cases in choices:
        terms = terms * len(cases) + count * sum(map(len, cases))
        check_size(count := count * len(cases), terms)
    return [[*itertools.chain(*picked)] for picked in itertools.product(*choices)]


def check_size(cases: int, terms: int) -> None:
    if cases > PROPERTY_CASES or terms > PROPERTY_TERMS:
        raise GlassfoldError(
            f"it spreads past glassfold's limit of {PROPERTY_CASES:,} cases or "
            f"{PROPERTY_TERMS:,} terms."
        )


def _varies(terms: Sum) -> bool:
    return bool(terms.keys() - {ONE})


def _combined(parts: list[tuple[Fraction | int, Sum]]) -> Sum:
    total: Sum = {}
    for factor, terms in parts:
        for variable, coefficient in terms.items():
            total[variable] = total.get(variable, 0) + factor * coefficient
    if any(
        max(c.numerator.bit_length(), c.denominator.bit_length()) > 8000 for c in total.values()
    ):
        raise GlassfoldError("a number has too many digits.")
    return {variable: coefficient for variable, coefficient in total.items() if coefficient}
