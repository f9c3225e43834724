"""The claims that `gf.verify` takes about a single output: a range, a class, or inequalities."""

import abc
from dataclasses import dataclass
from typing import final

import numpy as np
from numpy.typing import ArrayLike

from glassfold.core.losses import number_arrays
from glassfold.core.predicates import Predicate
from glassfold.core.values import Value
from glassfold.errors import GlassfoldError, counted
from glassfold.flat_graph.boxes import DOUBLE
from glassfold.ndarrays import Bools, Floats
from glassfold.verification import specifications
from glassfold.verification.specifications import SLACK, Specification

MOST_ENTRIES = 2048


class Claim(Predicate, abc.ABC):
    """A claim about a network's output. It is plain data, tied to no network or region."""

    _needs_centres: bool = False  # whether it speaks of the output at the centre of each box

    def __call__(self, y: Value) -> bool:
        if self._needs_centres:
            return super().__call__(y)
        ys = np.hstack([np.ravel(part) for part in number_arrays(y)]).astype(DOUBLE)[None]
        claimed = self._specification(np.ones(ys.shape, bool), ys)
        return bool(np.isfinite(ys).all() and not claimed.violates(ys)[0])

    @abc.abstractmethod
    def _specification(self, live: Bools, centres: Floats) -> Specification:
        """Return the claim as the linear inequalities that the verifier checks. `live` is a mask,
        input boxes × output entries, that is false at padding. `centres` has the network's output
        at the centre of each box, if the claim needs it."""


def numbers_in(what: str, given: ArrayLike) -> Floats:
    try:
        numbers = np.asarray(given, DOUBLE)
    except (TypeError, ValueError):
        numbers = np.array(np.nan)
    if np.isnan(numbers).any():
        raise GlassfoldError(f"{what} must be numbers, not {given!r}.")
    return numbers


def between(lower: Floats, upper: Floats, live: Bools) -> Specification:
    """Claim that each output entry is from `lower` to `upper`, except padding (`live` is false)."""
    if lower.shape[1] > MOST_ENTRIES:
        raise GlassfoldError(
            f"A claim about the range of the output can cover at most {MOST_ENTRIES:,} numbers, "
            f"but the output has {lower.shape[1]:,}. Verify a network with fewer outputs."
        )
    ends = np.where(live, lower, -np.inf), np.where(live, upper, np.inf)
    slack = SLACK if len(live) == 1 else 12 * SLACK
    return specifications.between(np.eye(lower.shape[1]), *ends, slack)


def around_values(centres: Floats, amount: float | Floats, live: Bools) -> Specification:
    """Claim that each output is within `amount` of its value in `centres`. The ends of that range
    are rounded inward, so that rounding never weakens the claim."""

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

    def _specification(self, live: Bools, centres: Floats) -> Specification:
        ends, count = (self.low, self.high), live.shape[1]
        if any(end.size not in (1, count) for end in ends):
            raise GlassfoldError(
                "In gf.in_range, `low` and `high` must each have one number, or one for each "
                f"entry of the output ({count} here), but they have {self.low.size} and "
                f"{self.high.size}."
            )
        lower, upper = (np.broadcast_to(end.reshape(1, -1), live.shape) for end in ends)
        if np.any(lower > upper):
            raise GlassfoldError(
                "The range is empty: its low end is above its high end. `low` must be at most "
                "`high` for every output."
            )
        return between(lower, upper, live)


@final
@dataclass(frozen=True, eq=False)
class NearCentre(Claim):
    """The claim that each output stays near `c`, its value at the centre of the input box.

    It may differ from `c` by an absolute tolerance plus a relative one:
    `amount + share·|c − zero|`. `zero` is the output that stands for a prediction of 0, since a
    network may output its prediction minus a constant.
    """

    amount: float
    share: float = 0.0
    zero: float = 0.0
    _needs_centres = True

    def allowed(self, centres: Floats) -> Floats:
        return self.amount + self.share * np.abs(np.asarray(centres, float) - self.zero)

    def _specification(self, live: Bools, centres: Floats) -> Specification:
        return around_values(centres, self.allowed(centres), live)


@final
@dataclass(frozen=True, eq=False)
class KeepsClass(Claim):
    labels: Floats | None

    @property
    def _needs_centres(self) -> bool:  # type: ignore[override]
        return self.labels is None

    def _specification(self, live: Bools, centres: Floats) -> Specification:
        rows, count = live.shape
        if count < 2 or not live.all():
            raise GlassfoldError(
                "gf.keeps_class needs an output of at least 2 numbers, a score for each class, "
                "but this network's output is shorter or varies in length. For a single number, "
                "use gf.in_range."
            )
        given = centres.argmax(1) if self.labels is None else self.labels.ravel()
        if given.size not in (1, rows) or np.any((given % 1 != 0) | (given < 0) | (given >= count)):
            raise GlassfoldError(
                f"gf.keeps_class must get one label, or one for each example ({rows} here), and "
                f"labels must be whole numbers from 0 to {count - 1}. It got "
                f"{np.array2string(given, threshold=8)}."
            )
        return specifications.always(np.broadcast_to(given.astype(int), rows), count)


@final
@dataclass(frozen=True, eq=False)
class Inequalities(Claim):
    """The claim that the network's flattened output `y` satisfies `matrix · y ≤ limits`."""

    matrix: Floats
    limits: Floats

    def _specification(self, live: Bools, centres: Floats) -> Specification:
        (clauses, count), longest = self.matrix.shape, int(live.sum(1).max())
        if count != longest or np.any(live != live[:1]):
            raise GlassfoldError(
                f"The constraints are on {counted(count, 'number')}, but the output has {longest}. "
                "The matrix of gf.satisfies must have a column for each output entry, and every "
                "example's output must have the same length."
            )
        coefficients = np.zeros((clauses, 1, live.shape[1]))
        coefficients[..., live[0]] = -self.matrix[:, None]
        return Specification(coefficients, self.limits[:, None], np.zeros(clauses))


def in_range(low: ArrayLike = -np.inf, high: ArrayLike = np.inf) -> Claim:
    """Claim that the network's output `y` satisfies `low ≤ y ≤ high`. Each end is one number, or
    one for each entry of the output.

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
    return InRange(numbers_in("`low`", low), numbers_in("`high`", high))


def keeps_class(label: ArrayLike | None = None) -> Claim:
    """Claim that the network predicts the class `label`, which means that this output is the
    largest. By default the label is the class that it predicts at the centre of each box.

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
    """Claim that `matrix · y ≤ limits`, row by row, where `y` is all the entries of the output.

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
        raise GlassfoldError(
            "In gf.satisfies, `matrix` must be a 2-D array of finite numbers, and `limits` must "
            f"be one number or one for each row. Their shapes are {rows.shape} and {limits.shape}."
        )
    return Inequalities(rows, np.broadcast_to(limits.ravel(), len(rows)))
