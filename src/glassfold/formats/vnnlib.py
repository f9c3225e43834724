"""VNN-LIB, the verification competition's properties. A file describes the unsafe case."""

import itertools
import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias, final

import numpy as np

from glassfold.errors import GlassfoldError, counted
from glassfold.limits import PROPERTY_CASES, PROPERTY_DEPTH, PROPERTY_TERMS
from glassfold.ndarrays import Floats

_TOKEN = re.compile(r"[()]|[^\s()]+")
_VARIABLE = re.compile(r"([XY])_(0|[1-9]\d{0,8})", re.ASCII)
_NUMBER = re.compile(r"[-+]?(\d{1,400}\.?\d{0,400}|\.\d{1,400})([eE][-+]?\d{1,3})?", re.ASCII)

Expression: TypeAlias = "str | list[Expression]"
Sum: TypeAlias = dict[str, Fraction]  # a coefficient for each variable, and for "" the constant


class _Atom(NamedTuple):
    """`sum ≤ 0`, or `sum < 0`."""

    sum: Sum
    is_strict: bool


Case: TypeAlias = list[_Atom]


@final
@dataclass(frozen=True, eq=False)
class Unsafe:
    """A box of inputs, and the cases in which an output there is unsafe.

    A case holds if `coefficients · y + constant ≤ 0` for all its conditions. The box's true ends
    lie between `outer` and `inner`, each a lower and an upper array.
    """

    outer: tuple[Floats, Floats]
    inner: tuple[Floats, Floats]
    coefficients: Floats  # cases × conditions × outputs
    constants: Floats  # −∞ fills a case that has fewer conditions
    cases: list[Case]

    def holds_at(self, y: Any) -> bool:
        """In exact arithmetic."""

        def is_met(atom: _Atom) -> bool:
            terms = (c * Fraction(float(y[int(name[2:])])) for name, c in atom.sum.items() if name)
            total = sum(terms, atom.sum.get("", Fraction()))
            return total < 0 or (total == 0 and not atom.is_strict)

        return any(all(map(is_met, case)) for case in self.cases)


def parse(text: str, source: str, inputs: int, outputs: int) -> list[Unsafe]:
    try:
        return _Reader({"X": inputs, "Y": outputs}).read(text)
    except GlassfoldError as error:
        raise GlassfoldError(f"Cannot read {source} as VNN-LIB: {error}") from None


def _expressions(text: str) -> list[Expression]:
    stack: list[list[Expression]] = [[]]
    for token in _TOKEN.findall(re.sub(r";.*", "", text)):
        if token == "(":
            stack.append([])
            if len(stack) > PROPERTY_DEPTH:
                raise GlassfoldError(f"brackets are nested more than {PROPERTY_DEPTH} deep.")
        elif token != ")":
            stack[-1].append(token)
        elif len(stack) > 1:
            stack[-2].append(stack.pop())
        else:
            raise GlassfoldError("a bracket is closed that was never opened.")
    if len(stack) > 1:
        raise GlassfoldError("a bracket is never closed.")
    return stack[0]


def _spelt(expression: Expression) -> str:
    text = (
        expression if isinstance(expression, str) else f"({' '.join(map(_spelt, expression[:4]))})"
    )
    return text if len(text) <= 60 else text[:59] + "…"


@final
class _Reader:
    def __init__(self, sizes: dict[str, int]) -> None:
        self.sizes, self.declared = sizes, set[str]()

    def read(self, text: str) -> list[Unsafe]:
        asserted: list[Expression] = ["and"]
        for command in _expressions(text):
            match command:
                case ["declare-const", str(name), "Real"] if _VARIABLE.fullmatch(name):
                    self.declared.add(name)
                case ["assert", formula]:
                    asserted.append(formula)
                case ["check-sat" | "get-model" | "exit" | "set-logic" | "set-info", *_]:
                    pass
                case _:
                    raise GlassfoldError(
                        f"{_spelt(command)} is no declaration of X_n or Y_n, and no assertion."
                    )
        for letter, noun in [("X", "input"), ("Y", "output")]:
            found = sorted(int(name[2:]) for name in self.declared if name[0] == letter)
            if found != list(range(self.sizes[letter])):
                raise GlassfoldError(
                    f"it declares {counted(len(found), noun)}, but the network has "
                    f"{letter}_0 to {letter}_{self.sizes[letter] - 1}."
                )
        by_box: dict[Any, list[Case]] = {}
        for case in self.cases(asserted):
            if (box := self.box(case)) is not None:
                by_box.setdefault(box, []).append([a for a in case if not _on_inputs(a.sum)])
        if not by_box:
            raise GlassfoldError("no input satisfies it.")
        rows = sum(len(cases) * max(map(len, cases)) for cases in by_box.values())
        _check_size(0, rows * self.sizes["Y"])
        return [self.unsafe(*pair) for pair in by_box.items()]

    def cases(self, formula: Expression) -> list[Case]:
        """The disjunctive normal form."""
        terms = 0
        match formula:
            case ["or", _, *_]:
                found: list[Case] = []
                for part in formula[1:]:
                    found += (more := self.cases(part))
                    _check_size(len(found), terms := terms + sum(map(len, more)))
                return found
            case ["and", *parts]:
                each, count = [], 1
                for part in parts:
                    each.append(more := self.cases(part))
                    terms = terms * len(more) + count * sum(map(len, more))
                    _check_size(count := count * len(more), terms)
                return [[*itertools.chain(*picked)] for picked in itertools.product(*each)]
            case ["<=" | "<" | ">=" | ">" as relation, left, right]:
                less, greater = (left, right) if relation[0] == "<" else (right, left)
                return [[_Atom(self.sum(["-", less, greater]), len(relation) == 1)]]
            case ["=", left, right]:
                return self.cases(["and", ["<=", left, right], [">=", left, right]])
        raise GlassfoldError(f"{_spelt(formula)} is no comparison, `and` or `or`.")

    def sum(self, term: Expression) -> Sum:
        match term:
            case str() if term in self.declared:
                return {term: Fraction(1)}
            case str() if _NUMBER.fullmatch(term):
                return {"": Fraction(term)}
            case ["-", only]:
                return _combined([(-1, self.sum(only))])
            case ["+" | "-" as sign, first, *rest]:
                others = ((1 if sign == "+" else -1, self.sum(part)) for part in rest)
                return _combined([(1, self.sum(first)), *others])
            case ["*", left, right]:
                factor, other = sorted(
                    map(self.sum, (left, right)), key=lambda s: bool(s.keys() - {""})
                )
                if factor.keys() <= {""}:
                    return _combined([(factor.get("", 0), other)])
        raise GlassfoldError(f"{_spelt(term)} is no number, declared variable or linear term.")

    def box(self, case: Case) -> Any:
        """Each input's lower and upper end, with whether it is left out; or None if it is empty."""
        lower: dict[int, Any] = {}
        upper: dict[int, Any] = {}
        for terms, is_strict in (atom for atom in case if _on_inputs(atom.sum)):
            name, *others = terms.keys() - {""}
            if others:
                raise GlassfoldError(
                    "a comparison of an input must be with a number: only boxes are read."
                )
            i, end = int(name[2:]), -terms.get("", 0) / terms[name]
            if terms[name] > 0:
                upper[i] = min(upper.get(i, (end, 1)), (end, -is_strict))
            else:
                lower[i] = max(lower.get(i, (end, 0)), (end, +is_strict))
        entries = range(self.sizes["X"])
        if loose := [i for i in entries if i not in lower or i not in upper]:
            raise GlassfoldError(f"X_{loose[0]} needs both a lower and an upper bound.")
        if any(lower[i] > upper[i] for i in entries):
            return None
        return tuple(lower[i] for i in entries), tuple(upper[i] for i in entries)

    def unsafe(self, box: Any, cases: list[Case]) -> Unsafe:
        if not all(cases):
            raise GlassfoldError("it asserts nothing of the outputs.")
        shape = len(cases), max(map(len, cases))
        coefficients, constants = np.zeros((*shape, self.sizes["Y"])), np.full(shape, -np.inf)
        for i, case in enumerate(cases):
            for j, atom in enumerate(case):
                terms = _whole(atom.sum)
                constants[i, j] = _toward(terms.pop("", Fraction()), -1)
                coefficients[i, j, [int(name[2:]) for name in terms]] = [
                    *map(float, terms.values())
                ]
        outer, inner = (
            tuple(
                np.array([_toward(end, side * way, is_open and way < 0) for end, is_open in ends])
                for ends, side in zip(box, (-1, 1), strict=True)
            )
            for way in (1, -1)
        )
        return Unsafe(outer, inner, coefficients, constants, cases)  # type: ignore[arg-type]


def _check_size(cases: int, terms: int) -> None:
    if cases > PROPERTY_CASES or terms > PROPERTY_TERMS:
        raise GlassfoldError(
            f"it spreads past glassfold's limit of {PROPERTY_CASES:,} cases or "
            f"{PROPERTY_TERMS:,} terms."
        )


def _on_inputs(terms: Sum) -> bool:
    return any(name.startswith("X") for name in terms)


def _combined(parts: list[tuple[Any, Sum]]) -> Sum:
    total: Sum = {}
    for factor, terms in parts:
        for name, coefficient in terms.items():
            total[name] = total.get(name, 0) + factor * coefficient
    if any(
        max(c.numerator.bit_length(), c.denominator.bit_length()) > 8000 for c in total.values()
    ):
        raise GlassfoldError("a number has too many digits.")
    return {name: coefficient for name, coefficient in total.items() if coefficient}


def _whole(terms: Sum) -> Sum:
    """The same condition with coefficients that floats hold exactly."""
    for factor in (1, math.lcm(*(c.denominator for name, c in terms.items() if name))):
        scaled = {name: c * factor for name, c in terms.items()}
        if all(abs(c) < 2**1000 and Fraction(float(c)) == c for name, c in scaled.items() if name):
            return scaled
    raise GlassfoldError("a coefficient of an output has more than 15 digits.")


def _toward(number: Fraction, direction: int, is_left_out: bool = False) -> float:
    if abs(number) >= 2**1000:
        raise GlassfoldError("a number is too large.")
    near = float(number)
    error = direction * (Fraction(near) - number)
    must_move = error < 0 or (error == 0 and is_left_out)
    return math.nextafter(near, direction * math.inf) if must_move else near
