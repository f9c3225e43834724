"""Reads a VNN-LIB property, of version 1 or 2, in exact fractions. It describes what is unsafe."""

import itertools
import json
import re
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from glassfold_check.onnx_proofs.network import Network, Tensor
from glassfold_check.reading import Allowance, Rejected, require

Terms: TypeAlias = tuple[tuple[int, Fraction], ...]  # variables in order, with their coefficients
_NUMBER = re.compile(r"[-+]?(\d{1,400}(\.\d{0,400})?|\.\d{1,400})([eE][-+]?\d{1,3})?", re.ASCII)
_NAME = re.compile(r"[A-Za-z]\w{0,99}", re.ASCII)
# A comment, a string, a quoted symbol, a word with any indices, or one other character.
_TOKEN = re.compile(
    r"""
    ;[^\r\n]* | "[^"]*" | \|[^|]*\| | [^\s()";|\[]+ (?:\s*\[[\d\s,]*\])? | \S
""",
    re.VERBOSE,
)
_IGNORED, _LAST = ("vnnlib-version", "set-logic", "set-info"), ("check-sat", "get-model", "exit")
_MOST_BYTES, _MOST_TOKENS, _MOST_TERMS, _MOST_BITS, _DEEPEST = 2**25, 2**22, 2**23, 16_000, 200
_ONE = -1  # the variable whose coefficient is the constant


class Inequality(NamedTuple):
    """`Σ coefficient · variable + constant ≤ 0`, or `< 0`. Its largest coefficient is ±1."""

    terms: Terms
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
    room: Allowance  # for terms, in proportion to the length of its text


def _expressions(text: str) -> list[Any]:
    stack: list[list[Any]] = [[]]
    for count, match in enumerate(_TOKEN.finditer(text)):
        word = match[0]
        require(count < _MOST_TOKENS, "the property is too long")
        require(word not in ('"', "|"), "the property's quotes do not match")
        if word == "(":
            stack.append([])
        elif word[0] != ";":
            done = (
                stack.pop() if word == ")" else "".join(word.split()) if word[-1] == "]" else word
            )
            require(0 < len(stack) < _DEEPEST, "the property's brackets do not match")
            stack[-1].append(done)
    require(len(stack) == 1, "the property's brackets do not match")
    return stack[0]


class _Formulas:
    def __init__(self, names: list[str], inputs: int, float_type: Any, room: Allowance) -> None:
        """If the variables have a `float_type`, then so have the constants."""
        self.places = {name: i for i, name in enumerate(names)}
        self.inputs, self.float_type, self.room = inputs, float_type, room
        require(len(self.places) == len(names), "two variables of the property have one name")

    def _combine(self, parts: Iterable[tuple[Any, dict[int, Fraction]]]) -> dict[int, Fraction]:
        total: dict[int, Fraction] = {}
        for factor, terms in parts:
            for i, coefficient in terms.items():
                total[i] = total.get(i, 0) + factor * coefficient
                bits = total[i].numerator.bit_length() + total[i].denominator.bit_length()
                require(bits <= _MOST_BITS, "a number in the property has too many digits")
                self.room.spend(1 + bits // 256)
        return total

    def sum(self, term: Any) -> dict[int, Fraction]:
        match term:
            case str() if term in self.places:
                return {self.places[term]: Fraction(1)}
            case str() if _NUMBER.fullmatch(term):
                return {_ONE: Fraction(float(self.float_type(term)) if self.float_type else term)}
            case ["-", only]:
                return self._combine([(-1, self.sum(only))])
            case ["+" | "-" as sign, first, *rest] if not self.float_type:
                others = ((1 if sign == "+" else -1, self.sum(part)) for part in rest)
                return self._combine([(1, self.sum(first)), *others])
            case ["*", first, *rest] if not self.float_type:
                product = self.sum(first)
                for part in map(self.sum, rest):
                    factor, product = (part, product) if set(part) == {_ONE} else (product, part)
                    require(set(factor) == {_ONE}, "the property multiplies two variables")
                    product = self._combine([(factor[_ONE], product)])
                return product
        raise Rejected("a term of the property is not linear, or is arithmetic in floats")

    def comparison(self, relation: str, left: Any, right: Any) -> Inequality:
        sides = (left, right) if relation[0] == "<" else (right, left)
        terms = self._combine(zip((1, -1), map(self.sum, sides), strict=True))
        constant = terms.pop(_ONE, Fraction())
        found = Inequality.of(terms, constant, len(relation) == 1)
        if found.terms and found.terms[0][0] < self.inputs:
            require(len(found.terms) == 1, "the property compares an input with another variable")
            if found.is_strict and self.float_type:  # then the bound is the next float
                after = np.nextafter(self.float_type(found.constant), self.float_type(np.inf))
                return Inequality(found.terms, Fraction(float(after)), False)
        return found

    def product(self, choices: list[list[Conjunction]]) -> list[Conjunction]:
        """Take one case of each choice, in every way."""
        count = 1
        for each in choices:
            count = min(count * len(each), _MOST_TERMS)
        lengths = (sum(map(len, each)) / len(each) for each in choices)
        self.room.spend(count * (1 + len(choices) + sum(lengths)))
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
                union = [case for part in formula[1:] for case in self.cases(part)]
                self.room.spend(len(union))
                return union
        raise Rejected("an assertion of the property is not a comparison, an `and` or an `or`")


def _declared(parts: list[Any], side: str, tensors: list[Tensor]) -> tuple[list[str], set[str]]:
    """Return the names and the types of a version 2 property's inputs, or of its outputs. They must
    be the network's, in order, apart from leading axes of size 1."""
    names, types = list[str](), set[str]()
    given = [part[1:] for part in parts if part[0] == f"declare-{side}"]
    require(len(given) == len(tensors), f"the property and the network have different {side}s")
    for (name, declared, *own_name), tensor in zip(given, tensors, strict=True):
        kind, _, sizes = declared.rstrip("]").partition("[")
        shape = [int(size) for size in sizes.split(",") if size]
        ours, theirs = ([*itertools.dropwhile(lambda n: n == 1, x)] for x in (shape, tensor.shape))
        is_same = ours == theirs and own_name in ([], ['""'], [f'"{tensor.name}"'])
        require(is_same, f"the property's {side}s are not the network's, in their order")
        require(_NAME.fullmatch(name), "a variable of the property has an unusual name")
        names += (f"{name}[{','.join(map(str, at))}]" if at else name for at in np.ndindex(*shape))
        types.add(kind.lower())
    return names, types


def read_property(content: bytes, net: Network) -> Property:
    require(len(content) <= _MOST_BYTES, "the property is too long")
    names = [f"X_{i}" for i in range(net.inputs)] + [f"Y_{i}" for i in range(net.outputs)]
    formulas, types, has_network, has_ended = [], {"real"}, False, False
    for command in _expressions(content.decode(json.detect_encoding(content), "replace")):
        match command:
            case ["assert", ["and", *parts]] | ["assert", *parts]:
                require(not has_ended, "the property has an assertion after its end")
                formulas += parts
            case ["declare-network", _, *parts] if not has_network:
                xs = _declared(parts, "input", net.input_tensors)
                ys = _declared(parts, "output", net.output_tensors)
                names, types, has_network = xs[0] + ys[0], xs[1] | ys[1], True
            case ["declare-const", str(), "Real"]:
                pass
            case [word, *_] if word in _IGNORED + _LAST:
                has_ended |= word in _LAST
            case _:
                raise Rejected("the property has several networks, or is malformed")
    require(types in ({"real"}, {net.dtype.name}), "the property's variables are not of one type")
    room = Allowance(min(2**16 + 16 * len(content), _MOST_TERMS), "the property has too many cases")
    reader = _Formulas(names, net.inputs, None if "real" in types else net.dtype.type, room)
    each = [*map(reader.cases, formulas)]
    shared = [inequality for cases in each if len(cases) == 1 for inequality in cases[0]]
    return Property(names, shared, reader.product([x for x in each if len(x) > 1]), room)
