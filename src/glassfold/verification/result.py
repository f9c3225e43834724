"""The result that every proof method returns: a verdict for each box of inputs, with evidence."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import final

import numpy as np

from glassfold.ndarrays import Bools, Floats, Ints

PROVED, REFUTED, UNKNOWN = "proved", "refuted", "unknown"


def overall(verdicts: Iterable[str | None]) -> str | None:
    """Combine verdicts: refuted if any is, else unknown if any is, else proved; or None if
    empty."""
    given = set(verdicts)
    return next((word for word in (REFUTED, UNKNOWN, PROVED) if word in given), None)


@final
@dataclass
class Result:
    """The verdict on a claim for each row (box of inputs), with bounds and counterexamples. A
    counterexample is inputs × entries, since a claim such as monotonicity is refuted by two
    inputs."""

    verdicts: np.ndarray
    shares: Floats  # how much of each row's region is proved, from 0 to 1
    counterexamples: dict[int, Floats] = field(default_factory=dict)
    found: Floats | None = None  # rows × clauses: the least value that each was seen to take
    proved: Floats | None = None  # rows × clauses: a lower bound on each

    @staticmethod
    def unknown(rows: int) -> "Result":
        return Result(np.full(rows, UNKNOWN, object), np.zeros(rows))

    @staticmethod
    def no_difference(rows: int) -> "Result":
        """Return a result that is proved in every row, for two outputs known to be identical."""
        zero = np.zeros((1, 1))
        return Result(np.full(rows, PROVED, object), np.ones(rows), {}, zero, zero)

    @property
    def verdict(self) -> str:
        return str(overall(self.verdicts))

    @property
    def undecided(self) -> Ints:
        return np.flatnonzero(self.verdicts == UNKNOWN)

    @property
    def greatest_difference(self) -> tuple[float, float] | None:
        """For a claim that compares two outputs: the greatest difference that search found, and a
        proved upper bound on it."""
        if self.found is None or self.proved is None:
            return None
        found = max(0.0, -float(self.found.min()))
        return found, max(found, -float(self.proved.min()))

    def prove(self, rows: Ints | Bools) -> None:
        self.verdicts[rows], self.shares[rows] = PROVED, 1

    def refute(self, rows: Ints, runs: Sequence[Floats] | Floats) -> None:
        self.verdicts[rows] = REFUTED
        self.counterexamples |= zip(rows.tolist(), runs, strict=True)

    def copy_in(self, rows: Ints, part: "Result") -> None:
        """Overwrite this result's verdicts and counterexamples for the input boxes `rows` with
        those of `part`, which is a result for only those boxes."""
        self.verdicts[rows], self.shares[rows] = part.verdicts, part.shares
        self.counterexamples |= {int(rows[i]): runs for i, runs in part.counterexamples.items()}
