"""Reads a VNN-LIB property, of version 1 or 2, in exact fractions. It describes what is unsafe."""

import itertools
import json
import math
import re
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from glassfold_check.reading import Rejected, require

_NUMBER = re.compile(r"[-+]?(\d{1,400}(\.\d{0,400})?|\.\d{1,400})([eE][-+]?\d{1,3})?", re.ASCII)
_IGNORED = ("vnnlib-version", "check-sat", "get-model", "exit", "set-logic", "set-info")
_MOST_TERMS, _MOST_BITS = 2**22, 8000
_ONE = -1  # the variable whose coefficient is the constant


class Inequality(NamedTuple):
    """`Σ coefficient · variable + constant ≤ 0`, or `< 0`. Its largest coefficient is ±1."""

    terms: tuple[tuple[int, Fraction], ...]
    constant: Fraction
    is_strict: bool

    @staticmethod
    def of(terms: dict[int, Fraction], constant: Fraction, is_strict: bool) -> "Inequality":
        if (size := max(map(abs, terms.values()), default=0) or 1) != 1:
            terms, constant = {i: c / size for i, c in terms.items()}, constant / size
        return Inequality(tuple(sorted(t for t in terms.items() if t[1])), constant, is_strict)


Conjunction = list[Inequality]  # they all hold


class Property(NamedTuple):
    """What is unsafe is `shared` together with any one of the `cases`."""

    names: list[str]  # of the inputs, and then of the outputs
    shared: Conjunction
    cases: list[Conjunction]


def _expressions(text: str) -> list[Any]:
    text = re.sub(r'"[^"\r\n]*"|;[^\r\n]*', " ", text)
    text = re.sub(r" ?([\[,]) ?| (\])", r"\1\2", " ".join(text.split())) if "[" in text else text
    stack: list[list[Any]] = [[]]
    for word in text.replace("(", " ( ").replace(")", " ) ").split():
        if word == "(":
            stack.append([])
        else:
            done = stack.pop() if word == ")" else word
            require(0 < len(stack) < 200, "the property's brackets do not match")
            stack[-1].append(done)
    require(len(stack) == 1, "the property's brackets do not match")
    return stack[0]


def _combine(parts: Iterable[tuple[Any, dict[int, Fraction]]]) -> dict[int, Fraction]:
    total: dict[int, Fraction] = {}
    for factor, terms in parts:
        for i, coefficient in terms.items():
            total[i] = total.get(i, 0) + factor * coefficient
            bits = total[i].numerator.bit_length() + total[i].denominator.bit_length()
            require(bits <= 2 * _MOST_BITS, "a number in the property has too many digits")
    return total


class _Formulas:
    def __init__(self, names: list[str], inputs: int, float_type: Any) -> None:
        """If the variables have a `float_type`, then so have the constants."""
        self.places = {name: i for i, name in enumerate(names)}
        self.inputs, self.float_type, self.made = inputs, float_type, 0
        require(len(self.places) == len(names), "two variables of the property have one name")

    def sum(self, term: Any) -> dict[int, Fraction]:
        match term:
            case str() if term in self.places:
                return {self.places[term]: Fraction(1)}
            case str() if _NUMBER.fullmatch(term):
                return {_ONE: Fraction(float(self.float_type(term)) if self.float_type else term)}
            case ["-", only]:
                return _combine([(-1, self.sum(only))])
            case ["+" | "-" as sign, first, *rest] if not self.float_type:
                others = ((1 if sign == "+" else -1, self.sum(part)) for part in rest)
                return _combine([(1, self.sum(first)), *others])
            case ["*", first, *rest] if not self.float_type:
                product = self.sum(first)
                for part in map(self.sum, rest):
                    factor, product = (part, product) if set(part) == {_ONE} else (product, part)
                    require(set(factor) == {_ONE}, "the property multiplies two variables")
                    product = _combine([(factor[_ONE], product)])
                return product
        raise Rejected("a term of the property is not linear, or is arithmetic in floats")

    def comparison(self, relation: str, left: Any, right: Any) -> Inequality:
        sides = (left, right) if relation[0] == "<" else (right, left)
        terms = _combine(zip((1, -1), map(self.sum, sides), strict=True))
        constant = terms.pop(_ONE, Fraction())
        found = Inequality.of(terms, constant, len(relation) == 1)
        if found.terms and found.terms[0][0] < self.inputs:
            require(len(found.terms) == 1, "the property compares an input with another variable")
            if found.is_strict and self.float_type:  # then the bound is the next float
                after = np.nextafter(self.float_type(found.constant), self.float_type(np.inf))
                return Inequality(found.terms, Fraction(float(after)), False)
        return found

    def product(self, choices: list[list[Conjunction]]) -> list[Conjunction]:
        """Take one case of each choice, in every way. All products count toward one limit."""
        if (count := math.prod(map(len, choices))) > 1:
            self.made += count * (1 + sum(max(map(len, each)) for each in choices))
        require(self.made <= 2 * _MOST_TERMS, "the property has too many cases")
        return [[*itertools.chain(*picked)] for picked in itertools.product(*choices)]

    def cases(self, formula: Any) -> list[Conjunction]:
        match formula:
            case ["<=" | "<" | ">=" | ">" as relation, left, right]:
                return [[self.comparison(relation, left, right)]]
            case ["=" | "==", left, right]:
                return [[self.comparison(relation, left, right) for relation in ("<=", ">=")]]
            case ["!=", left, right]:
                return [[self.comparison(relation, left, right)] for relation in "<>"]
            case ["and", *parts]:
                return self.product([*map(self.cases, parts)])
            case ["or", _, *_]:
                union, size = list[Conjunction](), 0
                for more in map(self.cases, formula[1:]):
                    size += sum(1 + len(case) for case in more)
                    require(size <= _MOST_TERMS, "the property has too many cases")
                    union += more
                return union
        raise Rejected("an assertion of the property is not a comparison, an `and` or an `or`")


def _declared(parts: list[Any], side: str, count: int) -> tuple[list[str], set[str]]:
    """Return the names and the types of a version 2 property's inputs, or of its outputs."""
    names, types = list[str](), set[str]()
    for _, name, declared in (part for part in parts if part[0] == f"declare-{side}"):
        kind, _, sizes = declared.rstrip("]").partition("[")
        shape = [int(size) for size in sizes.split(",") if size]
        require(0 < math.prod(shape) <= count - len(names), f"the property has too many {side}s")
        names += (f"{name}[{','.join(map(str, at))}]" if at else name for at in np.ndindex(*shape))
        types.add(kind.lower())
    require(len(names) == count, f"the property has too few {side}s")
    return names, types


def read_property(content: bytes, inputs: int, outputs: int, precision: str) -> Property:
    names = [f"X_{i}" for i in range(inputs)] + [f"Y_{i}" for i in range(outputs)]
    formulas, types, has_network = [], {"real"}, False
    for command in _expressions(content.decode(json.detect_encoding(content), "replace")):
        match command:
            case ["assert", ["and", *parts]] | ["assert", *parts]:
                formulas += parts
            case ["declare-network", _, *parts] if not has_network:
                xs, ys = _declared(parts, "input", inputs), _declared(parts, "output", outputs)
                names, types, has_network = xs[0] + ys[0], xs[1] | ys[1], True
            case ["declare-const", str(), "Real"]:
                pass
            case _:
                require(
                    command[0] in _IGNORED, "the property has several networks, or is malformed"
                )
    require(types in ({"real"}, {precision}), "the property's variables are not of one type")
    reader = _Formulas(names, inputs, None if "real" in types else np.dtype(precision).type)
    each = [*map(reader.cases, formulas)]
    shared = [inequality for cases in each if len(cases) == 1 for inequality in cases[0]]
    return Property(names, shared, reader.product([cases for cases in each if len(cases) > 1]))
