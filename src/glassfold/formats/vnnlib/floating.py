"""Comparisons of variables that VNN-LIB 2.0 declares as floats.

The standard reads their constants in the declared type, and does their arithmetic in it.
"""

import functools
import operator
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from glassfold.errors import GlassfoldError
from glassfold.formats.vnnlib.expressions import Expression

_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_RELATIONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}

Frozen = str | tuple["Frozen", ...]  # an expression that can be a key


def frozen(term: Expression) -> Frozen:
    return term if isinstance(term, str) else tuple(map(frozen, term))


def words(term: Expression) -> list[str]:
    return [term] if isinstance(term, str) else [word for part in term for word in words(part)]


def value_of(term: Any, dtype: type[np.floating], values: Mapping[str, float]) -> Any:
    """Evaluate an arithmetic expression in the float type `dtype`, from left to right."""
    if isinstance(term, str):
        return dtype(values[term] if term in values else float(term))
    sign, *parts = term
    first, *rest = (value_of(part, dtype, values) for part in parts)
    return -first if sign == "-" and not rest else functools.reduce(_ARITHMETIC[sign], rest, first)


def constant_in(term: Expression, dtype: type[np.floating]) -> float:
    """Evaluate an expression that has no variables in `dtype`, and refuse it if it overflows."""
    with np.errstate(all="ignore"):
        value = value_of(term, dtype, {})
    if not np.isfinite(value):
        raise GlassfoldError(f"a number in the property is too large for {dtype.__name__}.")
    return float(value)


class Inequality(NamedTuple):
    """A comparison of float variables, kept as written so that it rounds as the file says."""

    relation: str
    left: Frozen
    right: Frozen
    dtype: type[np.floating]
    entries: tuple[tuple[str, int], ...]  # of its variables, by name

    def holds_at(self, entries: Any) -> bool:
        values = {name: entries[entry] for name, entry in self.entries}
        with np.errstate(all="ignore"):
            sides = (value_of(side, self.dtype, values) for side in (self.left, self.right))
            return bool(_RELATIONS[self.relation](*sides))

    def counted_from(self, first: int, count: int) -> "Inequality":
        """Number the variables again, starting at `first` and wrapping around after `count`."""
        return self._replace(entries=tuple((name, (i - first) % count) for name, i in self.entries))

    def last_float(self, is_upper: bool) -> Fraction:
        """Return the greatest float that satisfies this inequality, which has a single variable.

        If `is_upper` is false, return the least such float.
        """
        bits = f"u{np.dtype(self.dtype).itemsize}"  # as whole numbers, these count floats from 0
        ((_, entry),) = self.entries

        def float_at(place: int) -> float:
            size = float(np.array(abs(place), bits).view(self.dtype))
            return size if (place > 0) == is_upper else -size

        past = int(np.array(np.inf, self.dtype).view(bits))
        last = 1 - past
        if not self.holds_at({entry: float_at(last)}):
            raise GlassfoldError(
                "no input satisfies the property, since no float meets one of its bounds."
            )
        while past - last > 1:
            middle = (last + past) // 2
            holds = self.holds_at({entry: float_at(middle)})
            last, past = (middle, past) if holds else (last, middle)
        return Fraction(float_at(last))
