"""Writes a property out in words."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from glassfold_check.onnx_proofs.vnnlib import Conjunction, Inequality, Property

_MOST_LINES = 24


def shortened(items: Sequence[Any], write: Callable[[Any], str]) -> list[str]:
    rest = [f"… and {len(items) - _MOST_LINES:,} more"] * (len(items) > _MOST_LINES)
    return [*map(write, items[:_MOST_LINES]), *rest]


def _in_words(inequality: Inequality, names: list[str]) -> str:
    terms, constant, is_strict = inequality
    sign = -1 if terms and terms[0][1] < 0 else 1
    factors = ((names[i], sign * c) for i, c in terms)
    words = (f"{'-+'[c > 0]} {f'{_exact(abs(c))} ' * (abs(c) != 1)}{name}" for name, c in factors)
    relation = "<>"[sign < 0] + "=" * (not is_strict)
    return f"{' '.join(words).removeprefix('+ ') or 0} {relation} {_exact(-sign * constant)}"


def _exact(x: Fraction) -> str:
    """Write a number as a decimal, with "~" if that is not exact."""
    return "~" * (Fraction(text := repr(float(x))) != x) + text.removesuffix(".0")


def described(prop: Property, inputs: int) -> str:
    """Write a property out, with its conditions on the outputs first."""

    def listed(case: Conjunction) -> list[str]:
        in_order = sorted(case, key=lambda each: all(i < inputs for i, _ in each.terms))
        return shortened(in_order, lambda each: _in_words(each, prop.names))

    groups = [["all of these:", *listed(prop.shared)]] * bool(prop.shared)
    if prop.cases != [[]]:
        groups.append(["one of these:", *shortened(prop.cases, lambda c: ", ".join(listed(c)))])
    return "\nand ".join(map("\n  ".join, groups))
