"""The state of a proof in progress, which bounding methods, attacks and branching all add to."""

import numpy as np

from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.result import PROVED, REFUTED, UNKNOWN, Result


class ProofState:
    """What is known so far in a proof. The claim is a list of clauses, each a function of the
    output that must reach its `needed` value everywhere in each row (a box of inputs).

    One clause in one row is a *goal*. The arrays are rows × clauses: `proved` is a lower bound on
    each goal, and `found` is the least value that it took at any input tried.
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
        """Return the target lower bounds at which tightening may stop, or None if only a verdict is
        wanted.

        There is a target for each input box and each clause (one of the conditions that make up the
        claim). Once the targets are proved, the reported bounds, such as an output range, are close
        to the most extreme values found at real inputs.
        """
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
        """For each input box and each clause (condition) of the claim, the lower bound at which
        work may stop: high enough to prove the clause, and to make any requested output range
        tight."""
        needed = np.broadcast_to(self.needed, self.shape)
        if (aims := self.aims()) is None:
            return needed
        return np.fmax(aims, np.where(self.is_dropped[:, None], -np.inf, needed))

    @property
    def is_wanted(self) -> Bools:
        """Whether each clause (condition) of the claim needs more work in each input box, because
        it is undecided there or its bound is too loose."""
        if self.aims() is None:
            return self.is_undecided
        is_loose = ~self.holds(self.proved, self.enough) & ~self.is_hopeless[:, None]
        return self.is_undecided | is_loose

    @property
    def proved_shares(self) -> Floats:
        """The fraction of each input box on which the whole claim is proved, estimated from
        below."""
        return np.maximum(1 - (self.open_shares * ~self.is_proved).sum(1), 0)

    def record(self, rows: Ints, clauses: Ints, values: Floats, points: Floats) -> Ints:
        """Record that input `points[i]` gave the claim's clause (condition) `clauses[i]` the value
        `values[i]` in box `rows[i]`, keeping the lowest for each clause and box. Return the indices
        of the inputs that set a new low and seem to violate the claim, lowest first."""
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
