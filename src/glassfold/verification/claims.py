"""What can be claimed of a network's output: its specification.

Every claim comes down to clauses that must all hold. A clause holds if any of its margins does,
and a margin is `coefficients · y + constant`, which must reach what is needed of it.
"""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, final

import numpy as np
from numpy.typing import ArrayLike

from glassfold.errors import GlassfoldError, counted
from glassfold.flat_graph.boxes import DOUBLE
from glassfold.ndarrays import Bools, Floats, Ints

MOST_ENTRIES = 2048
SLACK = 0.01  # a range is tight enough once each end is within this share of what was found


class Margins(NamedTuple):
    coefficients: Floats  # rows × clauses × margins × entries of the output
    constants: Floats  # rows × clauses × margins; −∞ where a clause has fewer margins


class Goals(NamedTuple):
    margins: Callable[[Ints], Margins]  # of some rows
    needed: Floats | float = 0.0  # rows × clauses
    is_strict: bool = False  # whether a margin must pass what is needed
    is_broken: Callable[[int, Floats], bool] | None = None  # by an output, if that needs care
    # If the clauses' least values are wanted too: from those found, the bounds that are enough.
    aims: Callable[[Floats], Floats] | None = None

    def breaks(self, row: int, y: Floats) -> bool:
        if not np.isfinite(y).all():
            return False
        if self.is_broken is not None:
            return self.is_broken(row, y)
        coefficients, constants = self.margins(np.array([row]))
        values = (coefficients[0] @ y + constants[0]).max(-1)
        return bool(np.any(values < (self.needed[row] if np.ndim(self.needed) else self.needed)))  # type: ignore[index]


class Claim(abc.ABC):
    """Plain data, which says nothing of any network or region."""

    @abc.abstractmethod
    def _goals(self, live: Bools, at_centres: Callable[[], Floats]) -> Goals:
        """`live` is rows × entries of the output, and false at padding. `at_centres` runs the
        network at the centre of each row's box."""


def numbers_in(what: str, given: ArrayLike) -> Floats:
    try:
        numbers = np.asarray(given, DOUBLE)
    except (TypeError, ValueError):
        numbers = np.array(np.nan)
    if np.isnan(numbers).any():
        raise GlassfoldError(f"{what} must be numbers, not {given!r}.")
    return numbers


def between(lower: Floats, upper: Floats, live: Bools) -> Goals:
    """Each entry from its lower to its upper number. The clauses of all lower ends come first."""
    if lower.shape[1] > MOST_ENTRIES:
        raise GlassfoldError(f"A range can be claimed of at most {MOST_ENTRIES:,} numbers at once.")
    units = np.eye(lower.shape[1])
    signed = np.concatenate([units, -units])[:, None]

    def margins(rows: Ints) -> Margins:
        shape = len(rows), *signed.shape
        return Margins(np.broadcast_to(signed, shape), np.zeros(shape[:-1]))

    def aims(found: Floats) -> Floats:
        slack = SLACK if len(found) == 1 else 12 * SLACK
        low, negated = np.split(found, 2, axis=1)
        width = np.maximum(-negated - low, 1e-3 * np.abs(low))
        return found - slack * np.hstack([width, width])

    needed = np.where(np.hstack([live, live]), np.hstack([lower, -upper]), -np.inf)
    return Goals(margins, needed, aims=aims)


def around_values(centres: Floats, amount: float | Floats, live: Bools) -> Goals:
    """Within the amount of each centre, with the ends rounded inward."""

    def end(sign: int) -> Floats:
        with np.errstate(invalid="ignore"):
            near = centres + sign * amount
            return np.where(sign * (near - centres) > amount, np.nextafter(near, centres), near)

    return between(end(-1), end(1), live)


@final
@dataclass(frozen=True, eq=False)
class InRange(Claim):
    low: Floats
    high: Floats

    def _goals(self, live: Bools, at_centres: Callable[[], Floats]) -> Goals:
        ends, count = (self.low, self.high), live.shape[1]
        if any(end.size not in (1, count) for end in ends):
            raise GlassfoldError(f"Give one number for each end of the range, or {count}.")
        lower, upper = (np.broadcast_to(end.reshape(1, -1), live.shape) for end in ends)
        if np.any(lower > upper):
            raise GlassfoldError("The range is empty: its low end is above its high end.")
        return between(lower, upper, live)


@final
@dataclass(frozen=True, eq=False)
class NearCentre(Claim):
    """The output moves by at most `amount` from what it is at the region's centre, and by a
    `share` of its size there. Its size is measured from `zero`."""

    amount: float
    share: float = 0.0
    zero: float = 0.0

    def allowed(self, centres: Floats) -> Floats:
        return self.amount + self.share * np.abs(np.asarray(centres, float) - self.zero)

    def _goals(self, live: Bools, at_centres: Callable[[], Floats]) -> Goals:
        centres = at_centres()
        return around_values(centres, self.allowed(centres), live)


@final
@dataclass(frozen=True, eq=False)
class KeepsClass(Claim):
    labels: Floats | None

    def _goals(self, live: Bools, at_centres: Callable[[], Floats]) -> Goals:
        rows, count = live.shape
        if count < 2 or not live.all():
            raise GlassfoldError("A class needs an output of at least 2 numbers, of a fixed size.")
        given = at_centres().argmax(1) if self.labels is None else self.labels.ravel()
        if given.size not in (1, rows) or np.any((given % 1 != 0) | (given < 0) | (given >= count)):
            raise GlassfoldError(f"Give one label, or {rows}: whole numbers from 0 to {count - 1}.")
        labels, units = np.broadcast_to(given.astype(int), rows), np.eye(count)

        def margins(rows: Ints) -> Margins:
            rivals = (labels[rows, None] + np.arange(1, count)[None]) % count
            leads = units[labels[rows]][:, None] - units[rivals]
            return Margins(leads[:, :, None], np.zeros((len(rows), count - 1, 1)))

        return Goals(margins, 0.0, True, lambda row, y: bool(y.argmax() != labels[row]))


@final
@dataclass(frozen=True, eq=False)
class Clauses(Claim):
    """The same clauses for every row. They are strict if `is_unsafe(y)` says what breaks them."""

    coefficients: Floats  # clauses × margins × outputs
    constants: Floats
    is_unsafe: Callable[[Floats], bool] | None = None

    def _goals(self, live: Bools, at_centres: Callable[[], Floats]) -> Goals:
        (*shape, count) = self.coefficients.shape
        longest = int(live.sum(1).max())
        is_unsafe = self.is_unsafe
        if count != longest or np.any(live != live[:1]):
            raise GlassfoldError(
                f"The constraints are on {counted(count, 'number')}, but the output has {longest}."
            )
        padded = np.zeros((*shape, live.shape[1]))
        padded[..., live[0]] = self.coefficients
        return Goals(
            lambda rows: Margins(
                *(np.broadcast_to(a, (len(rows), *a.shape)) for a in (padded, self.constants))
            ),
            is_strict=is_unsafe is not None,
            is_broken=is_unsafe and (lambda _, y: is_unsafe(y[live[0]])),
        )


def in_range(low: ArrayLike = -np.inf, high: ArrayLike = np.inf) -> Claim:
    """`low ≤ y ≤ high`. Each is a number, or has one for every entry of the output.

    The output may have at most 2,048 numbers.

    Args:
        low: The least that the output may be. By default it has no lower limit.
        high: The most that the output may be. By default it has no upper limit.

    Returns:
        A claim for `gf.verify`, whose result then has a `proved_range` and a `found_range`.

    Example:
        >>> net, square = gf.layer([[1.0, 1, 0]], "relu"), gf.box([0, 0], [1, 1])  # from 0 to 2
        >>> [gf.verify(net, square, gf.in_range(high=high)).verdict for high in (2.1, 1.9)]
        ['proved', 'refuted']
    """
    return InRange(numbers_in("The low end", low), numbers_in("The high end", high))


def keeps_class(label: ArrayLike | None = None) -> Claim:
    """The largest output is at `label`: one class, or one for each example. By default it is the
    class that the network gives at the centre of each box.

    Args:
        label: The position of the output that must stay the largest, counted from 0; or a list with
            one for each example of `gf.around`.

    Returns:
        A claim for `gf.verify`, about a network with at least 2 outputs.

    Example:
        >>> net = gf.layer([[1.0, 0, 0], [0, 1, 0]])  # the class is the larger input
        >>> region = gf.around([[1.0, 0.0], [0.5, 0.4]], radius=0.1)
        >>> gf.verify(net, region, gf.keeps_class()).verdicts
        ['proved', 'refuted']
    """
    return KeepsClass(None if label is None else numbers_in("A label", label))


def satisfies(matrix: ArrayLike, limits: ArrayLike) -> Claim:
    """`matrix · y ≤ limits`, row by row, where `y` is all the entries of the output.

    Args:
        matrix: A row of coefficients for each inequality, with a column for each entry of the
            output. A vector is one row.
        limits: The most that each row's sum may be: a number for all, or one for each row.

    Returns:
        A claim for `gf.verify`, which holds where every row does.

    Example:
        >>> net, square = gf.layer([[1.0, 0, 0], [0, 1, 0]]), gf.box([0, 0], [1, 1])
        >>> gf.verify(net, square, gf.satisfies([[1, -1]], 1.5)).verdict  # y₀ − y₁ ≤ 1.5
        'proved'
    """
    rows, limits = np.atleast_2d(numbers_in("The matrix", matrix)), numbers_in("The limits", limits)
    if rows.ndim != 2 or limits.size not in (1, len(rows)) or not np.isfinite(rows).all():
        raise GlassfoldError("Give a finite matrix, and a limit for each of its rows.")
    return Clauses(-rows[:, None], np.broadcast_to(limits.reshape(-1, 1), (len(rows), 1)))
