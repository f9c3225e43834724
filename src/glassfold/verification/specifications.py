"""What is claimed of a network's outputs, as plain data.

A specification is a list of clauses that must all hold. Each clause has some *margins*, which are
linear functions `coefficients · y + constant` of the output, and holds if any of them reaches the
clause's `needed` value. In a claim about two runs, `y` has three blocks: the first run's output,
the second's, and the second's minus the first's.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, final

import numpy as np

from glassfold.ndarrays import Bools, Floats, Ints

SLACK = 0.01  # a range is tight enough once each end is within this share of what was found
TILTS = np.array([0.8, 1.25, 0.6, 1.67, 0.4, 2.5, 0.2, 5.0])


class Margins(NamedTuple):
    """The linear functions of the output, `coefficients · y + constants`, that each of some
    subproblems must bound to prove its clause (condition) of a claim."""

    coefficients: Floats  # goals × margins × outputs
    constants: Floats  # goals × margins


@dataclass(frozen=True, eq=False)
class Specification:
    """A claim about an output, as conditions (*clauses*) that must all hold. A clause's value is
    the greatest of its margins (linear functions of the output), and must reach the threshold
    `needed`."""

    coefficients: Floats  # clauses × margins × outputs
    constants: Floats  # clauses × margins; −∞ where a clause has fewer margins
    needed: Floats  # by clause, or rows × clauses
    is_strict: bool = False  # whether a value must pass what is needed, and not only reach it
    slack: float | None = None  # how tight a range is wanted, if one is wanted beside the verdict

    def aims(self, found: Floats) -> Floats | None:
        """Return the lower bounds that must be proved for the reported output range to count as
        tight: within a tolerance, `slack`, of the least values that search has `found`. Return None
        if no range is wanted."""
        if self.slack is None:
            return None
        return self._aims(np.where(np.isfinite(found), found, -np.inf), self.slack)

    def _aims(self, found: Floats, slack: float) -> Floats:
        # The clauses are the lower ends of some ranges, and then the upper ends, negated.
        low, negated = np.split(found, 2, axis=1)
        width = np.maximum(-negated - low, 1e-3 * np.abs(low))
        return found - slack * np.hstack([width, width])

    def by_rows(self, rows: Ints) -> list[tuple["Specification", Ints]]:
        """Group these rows by their claim. Return each claim, which is the same for any row, with
        the positions in `rows` of those that have it."""
        groups = dict[bytes, list[int]]()
        for i, row in enumerate(rows.tolist()):
            claim = self._of_row(row)
            key = claim.needed, claim.coefficients, claim.constants, getattr(claim, "offset", 0)
            groups.setdefault(b"".join(np.asarray(part).tobytes() for part in key), []).append(i)
        return [(self._of_row(rows[at[0]]), np.array(at)) for at in groups.values()]

    def _of_row(self, row: int) -> "Specification":
        return replace(self, needed=np.atleast_2d(self.needed)[row if self.needed.ndim == 2 else 0])

    def margins_of(self, rows: Ints, clauses: Ints) -> Margins:
        return Margins(self.coefficients[clauses], self.constants[clauses])

    def clause_values(self, ys: Floats, rows: Ints) -> Floats:
        """Return the value of every clause (condition) of the claim, as input boxes × clauses. `ys`
        has one output of the network for each box in `rows`."""
        return (np.vecdot(self.coefficients, ys[:, None, None]) + self.constants).max(-1)

    def coefficients_of(self, clauses: Ints, margins: Ints) -> Floats:
        """Return the coefficients of the linear functions of the output that have the indices
        `margins` within the claim's conditions numbered `clauses`. The two index arrays broadcast
        together."""
        return self.coefficients[clauses, margins]

    def gradient(self, weights: Floats, clauses: Ints) -> Floats:
        """Return, for each of `clauses`, the gradient with respect to the network's output of a
        weighted sum of the clause's margins (linear functions of the output)."""
        return np.einsum("mr,rmo->ro", weights, self.coefficients[clauses])

    def is_enough_alone(self, margin: int) -> bool:
        """Tell whether proving this one margin (a linear function of the output) proves the clause
        (condition) of the claim that it belongs to."""
        return True

    def best_with(self, margin: int, bounds: Floats, seen: Floats) -> Floats:
        """Return the highest lower bound that a clause (condition) of the claim could get from
        tightening the bound on one `margin` (one of its linear functions), so that useless work can
        be skipped. `bounds` has the margins' current bounds, which can never exceed their values
        `seen` at a real input."""
        return self.combined(np.where(np.arange(len(bounds))[:, None] == margin, seen, bounds))

    def margins(self, ys: Floats, clauses: Ints) -> Floats:
        """Evaluate, at each output `ys[i]`, the margins (linear functions) of the claim's condition
        number `clauses[i]`. The result is margins × rows."""
        return (np.vecdot(self.coefficients[clauses], ys[:, None]) + self.constants[clauses]).T

    def combined(self, margins: Floats) -> Floats:
        """Return the value of a clause (condition) of the claim from the values of its margins
        (linear functions of the output), by default their maximum. The rule is monotone, so it also
        turns lower bounds into a lower bound."""
        return np.fmax.reduce(margins)

    def of_each_clause(self, ys: Floats) -> Floats:
        """Return the value of every clause (condition) of the claim at each output, as clauses ×
        rows."""
        each = zip(self.coefficients, self.constants, strict=True)
        return np.array([self.combined(a @ ys.T + constants[:, None]) for a, constants in each])

    def weights(self, margins: Floats) -> Floats:
        """Return the derivative of the value of a clause (condition) of the claim with respect to
        each of its margins (linear functions of the output)."""
        return 1.0 * (np.arange(len(margins))[:, None] == margins.argmax(0))

    def violates(self, ys: Floats, row: int = 0) -> Bools:
        """Tell which outputs violate the row's claim. One that is not finite refutes nothing."""
        return self._violates(ys, row) & np.isfinite(ys).all(1)

    def _violates(self, ys: Floats, row: int) -> Bools:
        needed = self.needed[row] if self.needed.ndim == 2 else self.needed
        is_short = np.less_equal if self.is_strict else np.less
        return np.any(is_short(self.of_each_clause(ys), needed[:, None]), axis=0)


@dataclass(frozen=True, eq=False)
class Distance(Specification):
    """A claim that limits the greatest of several differences between outputs. Each difference has
    a clause (a condition to prove), whose value is the constant `offset` minus that difference."""

    offset: Floats | float = 0.0

    def _of_row(self, row: int) -> Specification:
        offset = self.offset[row] if isinstance(self.offset, np.ndarray) else self.offset
        return replace(self, needed=super()._of_row(row).needed, offset=offset)

    def _aims(self, found: Floats, slack: float) -> Floats:
        return np.full(found.shape, (1 + slack) * (found - self.offset).min()) + self.offset


@final
@dataclass(frozen=True, eq=False, kw_only=True)
class _ClassIs(Specification):
    """The claim that the largest output is at each row's label. The stored `coefficients` are those
    for the first row's label; other rows' are computed when needed."""

    labels: Ints

    def _of_row(self, row: int) -> Specification:
        return always(self.labels[row], len(self.needed) + 1)

    def margins_of(self, rows: Ints, clauses: Ints) -> Margins:
        leads = _leads(self.labels[rows], clauses, len(self.needed) + 1)
        return Margins(leads[:, None], self.constants[clauses])

    def clause_values(self, ys: Floats, rows: Ints) -> Floats:
        order = (self.labels[rows, None] + np.arange(ys.shape[1])[None]) % ys.shape[1]
        label_first = np.take_along_axis(ys, order, 1)
        return label_first[:, :1] - label_first[:, 1:]

    def _violates(self, ys: Floats, row: int) -> Bools:
        return ys.argmax(1) != self.labels[row]


def _leads(labels: Ints, clauses: Ints, classes: int) -> Floats:
    """Return the coefficients on the output `y` that give `y[label] − y[rival]`. For the claim's
    clause (condition) number k, the rival is the class k + 1 places after the label, wrapping
    around."""
    outputs, rivals = np.arange(classes)[None], (labels + 1 + clauses) % classes
    return 1.0 * (outputs == labels[:, None]) - (outputs == rivals[:, None])


@final
@dataclass(frozen=True, eq=False, kw_only=True)
class _ClassIsNot(Specification):
    label: int

    def _violates(self, ys: Floats, row: int) -> Bools:
        return ys.argmax(1) == self.label


def _expit(x: Floats) -> Floats:
    from scipy.special import expit  # slow to import

    return expit(x)


def _logit(p: Floats) -> Floats:
    return np.log(p) - np.log1p(-p)


def log_odds_room(tilt: float, rise: Any) -> Any:
    """Return how large `z' − tilt · z` may be, so that the probability with the log-odds z' is at
    most `rise` above that with the log-odds z.

    The pairs (z, z') that give a greater rise form a convex set, so the limit is at its tangent.
    """
    rise = np.minimum(rise, 1 - 1e-11)
    # p (1 − p) = tilt · q (1 − q), where q = p + rise, is a quadratic in p.
    a, b, c = tilt - 1, 1 - tilt * (1 - 2 * rise), -tilt * rise * (1 - rise)
    root = np.sqrt(b * b - 4 * a * c)
    p = np.where(b > 0, -2 * c / (b + root), (root - b) / (2 * a or 1))
    return (_logit(p + rise) - tilt * _logit(p)) - 1e-4 * np.minimum(1, rise + (tilt != 1))


@functools.cache
def _least_rises() -> tuple[Floats, Floats]:
    """Return a grid of rises in a probability, and the room for each at each of the `TILTS`."""
    rises = _expit(np.linspace(-25, 25, 25_001))
    return rises, np.maximum.accumulate([log_odds_room(t, rises) for t in TILTS], axis=1)


@final
class _ProbabilityRise(Distance):
    """The claim that a probability rises by at most some amount from one run to another, as its
    log-odds go from z to z'.

    The negated rise is bounded from below through linear functions (margins): z − z', z, −z', and
    `t · z − z'` for each factor t in `TILTS`. The last kind can show that the log-odds rise
    greatly only where the sigmoid is flat.
    """

    @staticmethod
    def _each(margins: Floats) -> Floats:
        """Return several lower bounds on `p − p'`, for probabilities with the log-odds z and z'.
        One comes from the bounds on z − z', z and −z' (the first three `margins`), and one from
        each other."""
        step, least, most = np.clip([-margins[0], margins[1], -margins[2]], -1e4, 1e4)
        last = np.maximum(least, most - step)
        starts = np.array([least, last, np.clip(-step / 2, least, last)])
        bounds = [(_expit(starts) - _expit(np.minimum(starts + step, most))).min(0)]
        rises, needs = _least_rises()
        for margin, need in zip(margins[3:], needs, strict=True):
            at = need.searchsorted(-margin, "right")
            bounds.append(np.where(at < len(rises), -rises.take(at, mode="clip"), -1))
        return np.array(bounds)

    def is_enough_alone(self, margin: int) -> bool:
        return False

    def combined(self, margins: Floats) -> Floats:
        return self._each(margins).max(0)

    def weights(self, margins: Floats) -> Floats:
        first, second = _expit(margins[1:3]) * _expit(-margins[1:3]) + 1e-30
        shared, best = np.minimum(first, second), super().weights(self._each(margins))
        slopes = np.array([shared, first - shared, second - shared]) / np.maximum(first, second)
        return np.vstack([slopes * best[:1], best[1:]])


def between(
    scores: Floats, low: Floats | float, high: Floats | float, slack: float
) -> Specification:
    """Claim that each of `scores · outputs` is from `low` to `high`. Each limit is one number, or
    is rows × scores. The clauses for the lower limits come first."""
    both = np.concatenate([scores, -scores])[:, None]
    needed = np.hstack([low, np.negative(high)])
    return Specification(both, np.zeros((len(both), 1)), needed, slack=slack)


def score_between(score: Floats, low: float, high: float) -> Specification:
    return between(score[None], low, high, SLACK / 2)


def outside(score: Floats, low: float, high: float) -> Specification:
    """Claim that `score · outputs` is below `low` or above `high`."""
    both, constants = np.array([-score, score]), np.array([low, -high])
    is_finite = np.isfinite(constants)
    return Specification(both[None, is_finite], constants[None, is_finite], np.zeros(1), True)


def always(labels: Ints | int, classes: int) -> Specification:
    """Claim that the network predicts the class in `labels`, which means that this output is the
    greatest. `labels` is one class for all input boxes, or one for each box."""
    labels, zeros = np.atleast_1d(labels), np.zeros(classes - 1)
    leads = _leads(labels[:1], np.arange(classes - 1), classes)[:, None]
    return _ClassIs(leads, zeros[:, None], zeros, True, labels=labels)


def never(label: int, classes: int) -> Specification:
    """Claim that the network never predicts the class `label`: another output is greater."""
    leads = -always(label, classes).coefficients.swapaxes(0, 1)
    return _ClassIsNot(leads, np.zeros((1, classes - 1)), np.zeros(1), True, label=label)


@final
class _SameClass(Specification):
    """The claim that two runs choose the same class. Its clause (condition) number i says that
    either the first run does not choose class i, or the second run does.

    For each rival class, clause i has three margins (linear functions of the outputs), stored in
    three blocks: the rival's lead over i in the first run; i's lead over the rival in the second;
    and the growth of i's lead between the runs. The clause holds if some rival leads in the first
    run, or if against every rival, i leads in the second run or its lead has grown. Each
    margin is one output minus another, so no table of coefficients is kept.
    """

    @property
    def _rivals(self) -> int:
        return self.constants.shape[1] // 3

    def _outputs(self, clauses: Ints, margins: Ints) -> tuple[Ints, Ints]:
        """Return the indices `i, j` for which each of these margins is `output[i] − output[j]`."""
        block, rival = np.divmod(margins, self._rivals)
        start = block * (self._rivals + 1)
        label, rival = start + clauses, start + rival + (rival >= clauses)
        return np.where(block == 0, rival, label), np.where(block == 0, label, rival)

    def coefficients_of(self, clauses: Ints, margins: Ints) -> Floats:
        added, subtracted = (at[..., None] for at in self._outputs(clauses, margins))
        outputs = np.arange(3 * (self._rivals + 1))
        return 1.0 * (outputs == added) - (outputs == subtracted)

    def _of_all_margins(self, clauses: Ints) -> tuple[Ints, Ints]:
        return self._outputs(clauses[None], np.arange(3 * self._rivals)[:, None])

    def margins(self, ys: Floats, clauses: Ints) -> Floats:
        (added, subtracted), rows = self._of_all_margins(clauses), np.arange(len(ys))[None]
        return ys[rows, added] - ys[rows, subtracted]

    def gradient(self, weights: Floats, clauses: Ints) -> Floats:
        total, rows = np.zeros((len(clauses), 3 * (self._rivals + 1))), np.arange(len(clauses))
        for outputs, sign in zip(self._of_all_margins(clauses), (1, -1), strict=True):
            np.add.at(total, (rows[None], outputs), sign * weights)
        return total

    def of_each_clause(self, ys: Floats) -> Floats:
        each = (self.margins(ys, np.array([clause])) for clause in range(len(self.needed)))
        return np.array([self.combined(margins) for margins in each])

    def combined(self, margins: Floats) -> Floats:
        first, second, growth = np.split(margins, 3)
        return np.fmax(np.fmax.reduce(first), np.fmax(second, growth).min(0))

    def weights(self, margins: Floats) -> Floats:
        is_deciding = margins == self.combined(margins)[None]
        return super().weights(1.0 * is_deciding)

    def _violates(self, ys: Floats, row: int) -> Bools:
        first, second, _ = np.split(ys, 3, axis=1)
        return first.argmax(1) != second.argmax(1)

    def is_enough_alone(self, margin: int) -> bool:
        return margin < self._rivals or self._rivals == 1

    def best_with(self, margin: int, bounds: Floats, seen: Floats) -> Floats:
        """Return the highest lower bound that a clause (condition) of the claim could get from
        tightening the bounds on this `margin` (one of its linear functions) and all later ones. The
        later ones count because a margin may help only together with them."""
        hoped = np.where(np.arange(len(bounds))[:, None] >= margin, seen, bounds)
        return np.minimum(seen[margin], self.combined(hoped))


def same_class(classes: int, is_symmetric: bool) -> Specification:
    """Claim that two runs of a classifier choose the same class. If the runs are interchangeable
    (`is_symmetric`), the last class needs no check of its own."""
    constants = np.broadcast_to(0.0, (classes - is_symmetric, 3 * (classes - 1)))
    return _SameClass(np.zeros(0), constants, constants[:, 0], True)


def within(scores: Floats, amount: float, is_symmetric: bool, are_odds: bool) -> Specification:
    """Claim that each of `scores · outputs` differs between two runs by at most `amount`. If the
    scores are log-odds (`are_odds`), their probabilities are compared instead."""
    rising = np.array([(0, 0, -1), (1, 0, 0), (0, -1, 0), *((t - 1, 0, -1) for t in TILTS)])
    falling = rising[:, [1, 0, 2]] * np.array([[1, 1, -1]])
    blocks = np.array([rising, falling])[: 2 - is_symmetric, : None if are_odds else 1]
    coefficients = np.einsum("wmb,so->wsmbo", blocks, scores)
    coefficients = coefficients.reshape(-1, blocks.shape[1], 3 * scores.shape[1])
    kind, needed = _ProbabilityRise if are_odds else Distance, np.full(len(coefficients), -amount)
    return kind(coefficients, np.zeros(coefficients.shape[:2]), needed, slack=SLACK)
