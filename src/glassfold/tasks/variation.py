"""Describes how far inputs may change in a robustness check, in the user's columns and units."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, final

import numpy as np

from glassfold.core.precision import DOUBLE
from glassfold.core.pytrees import map_leaves
from glassfold.core.types import Type
from glassfold.core.values import Value
from glassfold.data.readers.cells import name_key
from glassfold.drawing.markup import figure
from glassfold.drawing.pictures import Picture
from glassfold.errors import GlassfoldError, unknown
from glassfold.ndarrays import Bools

if TYPE_CHECKING:
    from glassfold.verification.inputs import Neighbourhood

ANY = "any"
USUAL_SHARE = 0.01  # of an input's usual range: a report's default variation


@final
@dataclass(frozen=True)
class Variation:
    """How far the inputs may change in a robustness check, in the user's own units.

    `vary` gives some columns an amount, a percentage or "any". `radius` is the amount for all other
    numeric inputs.
    """

    vary: tuple[tuple[str, float | str], ...] = ()
    radius: float | None = None
    limits: tuple[tuple[str, float, float], ...] = ()  # that some columns do not move out past

    @staticmethod
    def of(vary: Any, radius: float | None) -> Variation | None:
        """Parse the options `vary` and `radius`, or return None if neither is given.

        `vary` is a mapping from columns to amounts, or texts such as "age=2".
        """
        if not isinstance(vary, Mapping):
            texts = [vary] if isinstance(vary, str) else list(vary or ())
            if bad := [text for text in texts if not str(text).rpartition("=")[0]]:
                raise GlassfoldError(
                    f"Write what varies as COLUMN=AMOUNT or COLUMN=any, not {bad[0]!r}."
                )
            vary = [tuple(text.rsplit("=", 1)) for text in texts]

        def read(name: object, by: object) -> float | str:
            is_any = str(by).strip().lower() == ANY
            return ANY if is_any else amount_or_share(f"The amount for {name!r}", by)

        given = vary.items() if isinstance(vary, Mapping) else vary
        pairs = tuple((str(name).strip(), read(name, by)) for name, by in given)
        radius = None if radius is None else amount("The radius", radius)
        return Variation(pairs, radius) if pairs or radius is not None else None

    @property
    def has_shares(self) -> bool:
        return any(str(by).endswith("%") for _, by in self.vary)

    def by_column(self, names: Sequence[str]) -> dict[str, float | str]:
        """Return how far each column may move, keyed by the column's name as `names` spells it."""
        amounts: dict[str, float | str] = {}
        for given, by in self.vary:
            alike = [name for name in names if name_key(name) == name_key(given)]
            if given not in names and len(alike) != 1:
                raise unknown("input of this model named", given, names)
            if (name := given if given in names else alike[0]) in amounts:
                raise GlassfoldError(f"{name!r} is varied twice. Give it to --vary only once.")
            amounts[name] = by
        return amounts

    def only_radius(self, what: str) -> float:
        if self.vary or self.radius is None:
            raise GlassfoldError(
                f"{what} has no columns to vary. Give a radius instead, with --radius AMOUNT."
            )
        return self.radius


def amount(what: str, given: Any) -> float:
    if str(given).endswith("%"):
        raise GlassfoldError(
            f"{what} must be a plain number, not a percentage, but it is {given!r}."
        )
    try:
        number = float(given)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise GlassfoldError(f"{what} must be a finite number of at least 0, not {given!r}.")
    return number


def amount_or_share(what: str, given: Any) -> float | str:
    """Parse how far a value may move: an amount as a float, or a percentage as a text.

    >>> amount_or_share("It", " 2.50 %"), amount_or_share("It", "3")
    ('2.5%', 3.0)
    """
    if not (text := str(given).strip()).endswith("%"):
        return amount(what, given)
    return f"{amount(what, text[:-1]):.15g}%"


def amount_and_share(by: float | str) -> tuple[float, float]:
    return (0.0, float(by[:-1]) / 100) if isinstance(by, str) else (by, 0.0)


def usual_amount(values: np.ndarray) -> float:
    """Return the default amount by which a robustness check moves a column with these values.

    It is about 1% of their range, and at least 1 if they differ by whole numbers.
    """
    share = float(f"{USUAL_SHARE * np.ptp(values):.0e}")
    return max(share, 1.0) if share and np.all(np.diff(values) % 1 == 0) else share


def described(amounts: Mapping[str, float | str]) -> list[str]:
    return [
        f"{name} takes any value that training saw"
        if by == ANY
        else f"{name} moves by up to {by if isinstance(by, str) else figure(float(by), 6)}"
        for name, by in amounts.items()
    ]


def in_units(number: float, origin: float) -> float:
    """Return the shortest decimal for a network's float32 input, plus the offset `origin`."""
    return float(str(number)) + origin


@final
@dataclass(frozen=True)
class Perturbation:
    """The changes that the user allows (a `Variation`), as a region around a network's input."""

    near: Neighbourhood
    description: list[str]
    # Given an input, the example that it is near, and that example's picture, this returns what the
    # user would write: a dict of a row's changed cells, a list of them for a window, or an array.
    readable: Callable[[Value, Value, Picture], object] = lambda x, *_: np.asarray(x)
    frozen: Callable[[Value], Bools] | None = None  # by row and entry: what cannot vary after all
    is_whole: Bools | bool = False  # by entry: what moves in whole steps only
    further: Callable[[Value], Value] | None = None  # a batch's extra radius, from percentages
    # Given a row as the user would write it, this names its columns that are outside the domain.
    outside: Callable[[Any], list[str]] = lambda row: []
    # Given a row's picture and its radius, this raises if `predict` could repair the varied row.
    check: Callable[[Picture, Value], None] | None = None

    def around(self, dom: Type, xs: Value) -> Neighbourhood:
        """Return the region of allowed changes around each input of the batch `xs`, in float64.

        `dom` is the network's input type.
        """
        near = self.near.spread(dom, DOUBLE)
        if self.further is None:
            return near
        return near._replace(radius=map_leaves(np.add, near.radius, self.further(xs)))


def around_numbers(radius: float) -> Perturbation:
    return _around(f"each input moves by up to {radius:g}", radius)


def around_pixels(variation: Variation) -> Perturbation:
    radius = variation.only_radius("A picture")
    if radius > 1:
        raise GlassfoldError(
            f"The radius {radius:g} is too large, since pixels run from 0 to 1. For {radius:g} of "
            f"255, give the radius {radius / 255:.3g}."
        )
    return _around(f"each pixel, from 0 to 1, moves by up to {radius:g}", radius, 0, 1)


def _around(description: str, radius: float, *limits: float) -> Perturbation:
    from glassfold.verification.inputs import Neighbourhood  # `predict` loads no verifier

    return Perturbation(Neighbourhood(radius, *limits), [description])
