"""The state of a proof in progress, which bounding methods, attacks and branching all add to."""

import numpy as np

from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.result import PROVED, REFUTED, UNKNOWN, Result


class ProofState:
    """What is known so far in a proof that each clause of a specification reaches its `needed`
    value, over each row's region of inputs.

    One clause of one row is a *goal*. The arrays here are rows × clauses: `proved` is a lower bound
    on each goal, and `found` is the least value that it was seen to take.
    """

    def __init__(self, rows: int, needed: Floats, is_strict: bool) -> None:
        self.shape = rows, needed.shape[-1]
        self.needed, self.is_strict = needed, is_strict
        self.proved, self.found = np.full(self.shape, -np.inf), np.full(self.shape, np.inf)
        self.open_shares = np.ones(self.shape)  # how much of the row's region is not yet proved
        self.witnesses: dict[tuple[int, int], Floats] = {}  # the input at which each was `found`
        self.counterexamples: dict[int, Floats] = {}
        self.is_dropped = np.zeros(rows, bool)  # the row needs no more work toward a verdict
        self.is_hopeless = np.zeros(rows, bool)  # its output is not finite, so it has no bounds

    def aims(self) -> Floats | None:
        """Return the lower bounds at which each clause's minimum counts as known closely enough.
        Return None if only a verdict is wanted, and no range of outputs."""
        return None

    def holds(self, bounds: Floats, needed: Floats) -> Bools:
        return bounds > needed if self.is_strict else (bounds >= needed) & (bounds > -np.inf)

    @property
    def is_proved(self) -> Bools:
        return self.holds(self.proved, self.needed)

    @property
    def is_undecided(self) -> Bools:
        return ~self.is_proved & ~self.is_dropped[:, None]

    @property
    def enough(self) -> Floats:
        """For each row and clause, the lower bound at which work may stop: it proves the clause,
        and makes any output range that was asked for tight enough."""
        needed = np.broadcast_to(self.needed, self.shape)
        if (aims := self.aims()) is None:
            return needed
        return np.fmax(aims, np.where(self.is_dropped[:, None], -np.inf, needed))

    @property
    def is_wanted(self) -> Bools:
        """Whether each row and clause needs more work: it is undecided, or its bound is too
        loose."""
        if self.aims() is None:
            return self.is_undecided
        is_loose = ~self.holds(self.proved, self.enough) & ~self.is_hopeless[:, None]
        return self.is_undecided | is_loose

    @property
    def proved_shares(self) -> Floats:
        """The fraction of each row's region on which every clause is proved, estimated from
        below."""
        return np.maximum(1 - (self.open_shares * ~self.is_proved).sum(1), 0)

    def record(self, rows: Ints, clauses: Ints, values: Floats, points: Floats) -> Ints:
        """Record the value of a row's clause at each of some inputs, and keep the lowest. Return
        the indices of the inputs that set a new low and seem to violate the claim, lowest first."""
        better, suspects = np.flatnonzero(values < self.found[rows, clauses]), []
        needed = np.broadcast_to(self.needed, self.shape)
        for i in better[np.argsort(values[better])].tolist():
            goal = int(rows[i]), int(clauses[i])
            if values[i] < self.found[goal]:
                self.found[goal], self.witnesses[goal] = values[i], points[i].copy()
                if values[i] <= needed[goal] and not self.is_dropped[goal[0]]:
                    suspects.append(i)
        return np.array(suspects, int)

    def refute(self, row: int, point: Floats) -> None:
        self.counterexamples[row], self.is_dropped[row] = point, True

    def result(self) -> Result:
        verdicts = np.where(self.is_proved.all(1), PROVED, UNKNOWN).astype(object)
        verdicts[[*self.counterexamples]] = REFUTED
        runs = {row: point[None] for row, point in self.counterexamples.items()}
        return Result(verdicts, self.proved_shares, runs, self.found, self.proved)
