"""What is claimed of a network's outputs over a domain: clauses, each made of some margins.

A claim about two runs has three blocks of outputs: the first run's, the second's, and the second
less the first.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import final

import numpy as np
import scipy  # its `special` is slow to import, and is loaded on first use

from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.claims import SLACK

_TILTS = np.array([0.8, 1.25, 0.6, 1.67, 0.4, 2.5, 0.2, 5.0])


@dataclass(frozen=True, eq=False)
class Specification:
    """A clause's value is its greatest margin, and must reach what is `needed`."""

    coefficients: Floats  # clauses × margins × outputs
    constants: Floats  # clauses × margins
    needed: Floats  # by clause
    is_strict: bool = False
    # By row of outputs, if ties need care.
    is_broken: Callable[[Floats], Bools] | None = None
    # If the clauses' least values are wanted too: from those found, the bounds that are enough.
    aims: Callable[[Floats], Floats] | None = None

    def coefficients_of(self, clauses: Ints, margins: Ints) -> Floats:
        """Return the coefficients of one margin of each clause. The two indices broadcast."""
        return self.coefficients[clauses, margins]

    def gradient(self, weights: Floats, clauses: Ints) -> Floats:
        """Return, by row, the coefficients of the clause's margins summed with these weights."""
        return np.einsum("mr,rmo->ro", weights, self.coefficients[clauses])

    def is_enough_alone(self, margin: int) -> bool:
        """Tell whether a clause's value is always at least this margin."""
        return True

    def best_with(self, margin: int, bounds: Floats, seen: Floats) -> Floats:
        """Return the most that bounding this margin can make of the clause's bound, given that no
        bound on a margin is above a value that was `seen`."""
        return self.combined(np.where(np.arange(len(bounds))[:, None] == margin, seen, bounds))

    def margins(self, ys: Floats, clauses: Ints) -> Floats:
        """Margins × rows."""
        return (np.vecdot(self.coefficients[clauses], ys[:, None]) + self.constants[clauses]).T

    def combined(self, margins: Floats) -> Floats:
        """It never falls as a margin rises, so bounds on the margins give one on the clause."""
        return np.fmax.reduce(margins)

    def of_each_clause(self, ys: Floats) -> Floats:
        """Clauses × rows: their values."""
        each = zip(self.coefficients, self.constants, strict=True)
        return np.array([self.combined(own @ ys.T + constants[:, None]) for own, constants in each])

    def weights(self, margins: Floats) -> Floats:
        """The slope of `combined` in each."""
        return 1.0 * (np.arange(len(margins))[:, None] == margins.argmax(0))

    def breaks(self, ys: Floats) -> Bools:
        is_finite = np.isfinite(ys).all(1)
        if self.is_broken is not None:
            return self.is_broken(ys) & is_finite
        return np.any(self.of_each_clause(ys) < self.needed[:, None], axis=0) & is_finite


@functools.cache
def _least_rises() -> tuple[Floats, Floats]:
    """Some rises of a probability; and for each tilt, the least that `z' − tilt · z` is over all
    log-odds z and z' that rise so much. Those are a convex set, so it is where slopes match."""
    rises, tilts = scipy.special.expit(np.linspace(-25, 25, 25_001))[None], _TILTS[:, None]
    # p (1 − p) = tilt · q (1 − q), where q = p + rise, is a quadratic in p.
    a, b, c = tilts - 1, 1 - tilts * (1 - 2 * rises), -tilts * rises * (1 - rises)
    root = np.sqrt(b * b - 4 * a * c)
    p = np.where(b > 0, -2 * c / (b + root), (root - b) / (2 * a))
    return rises[0], np.maximum.accumulate(
        scipy.special.logit(p + rises) - tilts * scipy.special.logit(p), axis=1
    ) - 1e-4


@final
class _Rise(Specification):
    """Minus the rise of a probability from one run to the other, whose log-odds are z and z'. The
    margins are z − z', z and −z'; and then `tilt · z − z'` for some tilts, which show that a great
    rise of the log-odds lies only where the probability is flat."""

    @staticmethod
    def _each(margins: Floats) -> Floats:
        """What the first three show together, and then what each other shows."""
        step, least, most = np.clip([-margins[0], margins[1], -margins[2]], -1e4, 1e4)
        last = np.maximum(least, most - step)
        starts = np.array([least, last, np.clip(-step / 2, least, last)])
        found = [
            (
                scipy.special.expit(starts) - scipy.special.expit(np.minimum(starts + step, most))
            ).min(0)
        ]
        rises, needs = _least_rises()
        for margin, own in zip(margins[3:], needs, strict=True):
            at = own.searchsorted(-margin, "right")
            found.append(np.where(at < len(rises), -rises.take(at, mode="clip"), -1))
        return np.array(found)

    def is_enough_alone(self, margin: int) -> bool:
        return False

    def combined(self, margins: Floats) -> Floats:
        return self._each(margins).max(0)

    def weights(self, margins: Floats) -> Floats:
        first, second = (
            scipy.special.expit(margins[1:3]) * scipy.special.expit(-margins[1:3]) + 1e-30
        )
        shared, best = np.minimum(first, second), super().weights(self._each(margins))
        slopes = np.array([shared, first - shared, second - shared]) / np.maximum(first, second)
        return np.vstack([slopes * best[:1], best[1:]])


def between(scores: Floats, low: float, high: float) -> Specification:
    """Of one score, which is `scores · outputs`. The first clause is its lower end."""

    def aims(found: Floats) -> Floats:
        width = np.maximum(-found.sum(1, keepdims=True), 1e-3 * abs(found[:, :1]))
        return found - SLACK / 2 * width

    both = np.array([[scores], [-scores]])
    return Specification(both, np.zeros((2, 1)), np.array([low, -high]), aims=aims)


def outside(scores: Floats, low: float, high: float) -> Specification:
    def is_inside(ys: Floats) -> Bools:
        return (low <= ys @ scores) & (ys @ scores <= high)

    constants = np.array([low, -high])
    own = np.isfinite(constants)
    both = np.array([-scores, scores])
    return Specification(both[None, own], constants[None, own], np.zeros(1), True, is_inside)


def always(label: int, classes: int) -> Specification:
    leads = np.delete(np.eye(classes)[label][None] - np.eye(classes), label, 0)[:, None]
    zeros = np.zeros(classes - 1)
    return Specification(leads, zeros[:, None], zeros, True, lambda ys: ys.argmax(1) != label)


def never(label: int, classes: int) -> Specification:
    leads = -always(label, classes).coefficients.swapaxes(0, 1)
    zeros = np.zeros((1, classes - 1))
    return Specification(leads, zeros, np.zeros(1), True, lambda ys: ys.argmax(1) == label)


@final
class _SameClass(Specification):
    """Clause i says that the first run does not choose class i, or else the second does too.

    Its margins are in three blocks, each with one for every rival class: the rival's lead over i in
    the first run; i's lead over the rival in the second; and how much that lead has grown. The
    clause holds if any of the first block does, or if for every rival one of the other two does.
    Each margin is one output less another, so no table of coefficients is kept.
    """

    @property
    def _rivals(self) -> int:
        return self.constants.shape[1] // 3

    def _outputs(self, clauses: Ints, margins: Ints) -> tuple[Ints, Ints]:
        """Return the output that each margin adds, and the one that it subtracts."""
        block, rival = np.divmod(margins, self._rivals)
        start = block * (self._rivals + 1)
        own, rival = start + clauses, start + rival + (rival >= clauses)
        return np.where(block == 0, rival, own), np.where(block == 0, own, rival)

    def coefficients_of(self, clauses: Ints, margins: Ints) -> Floats:
        added, subtracted = (own[..., None] for own in self._outputs(clauses, margins))
        outputs = np.arange(3 * (self._rivals + 1))
        return 1.0 * (outputs == added) - (outputs == subtracted)

    def _of_all_margins(self, clauses: Ints) -> tuple[Ints, Ints]:
        return self._outputs(clauses[None], np.arange(3 * self._rivals)[:, None])

    def margins(self, ys: Floats, clauses: Ints) -> Floats:
        (added, subtracted), rows = self._of_all_margins(clauses), np.arange(len(ys))[None]
        return ys[rows, added] - ys[rows, subtracted]

    def gradient(self, weights: Floats, clauses: Ints) -> Floats:
        found, rows = np.zeros((len(clauses), 3 * (self._rivals + 1))), np.arange(len(clauses))
        for outputs, sign in zip(self._of_all_margins(clauses), (1, -1), strict=True):
            np.add.at(found, (rows[None], outputs), sign * weights)
        return found

    def of_each_clause(self, ys: Floats) -> Floats:
        each = (self.margins(ys, np.array([clause])) for clause in range(len(self.needed)))
        return np.array([self.combined(margins) for margins in each])

    def combined(self, margins: Floats) -> Floats:
        first, second, growth = np.split(margins, 3)
        return np.fmax(np.fmax.reduce(first), np.fmax(second, growth).min(0))

    def weights(self, margins: Floats) -> Floats:
        is_deciding = margins == self.combined(margins)[None]
        return super().weights(1.0 * is_deciding)

    def is_enough_alone(self, margin: int) -> bool:
        return margin < self._rivals or self._rivals == 1

    def best_with(self, margin: int, bounds: Floats, seen: Floats) -> Floats:
        """A margin of the later blocks may help only together with those that are still to come."""
        hoped = np.where(np.arange(len(bounds))[:, None] >= margin, seen, bounds)
        return np.minimum(seen[margin], self.combined(hoped))


def same_class(classes: int, is_symmetric: bool) -> Specification:
    """Both runs choose one class. If the runs can be swapped, the last class needs no clause."""

    def differ(ys: Floats) -> Bools:
        return ys[:, :classes].argmax(1) != ys[:, classes : 2 * classes].argmax(1)

    constants = np.broadcast_to(0.0, (classes - is_symmetric, 3 * (classes - 1)))
    return _SameClass(np.zeros(0), constants, constants[:, 0], True, differ)


def within(scores: Floats, amount: float, is_symmetric: bool, are_odds: bool) -> Specification:
    """Each of the scores differs by at most the amount; if they `are_odds`, each probability."""

    def aims(found: Floats) -> Floats:  # only the greatest difference of all matters
        return np.full(found.shape, (1 + SLACK) * found.min())

    rising = np.array([(0, 0, -1), (1, 0, 0), (0, -1, 0), *((t - 1, 0, -1) for t in _TILTS)])
    falling = rising[:, [1, 0, 2]] * np.array([[1, 1, -1]])
    blocks = np.array([rising, falling])[: 2 - is_symmetric, : None if are_odds else 1]
    coefficients = np.einsum("wmb,so->wsmbo", blocks, scores)
    coefficients = coefficients.reshape(-1, blocks.shape[1], 3 * scores.shape[1])
    kind, needed = _Rise if are_odds else Specification, np.full(len(coefficients), -amount)
    return kind(coefficients, np.zeros(coefficients.shape[:2]), needed, aims=aims)
