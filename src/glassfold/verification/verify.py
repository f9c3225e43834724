"""`gf.verify`: proved, refuted, or unknown within a time limit."""

import numbers
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, final

import jax
import numpy as np

from glassfold.core.primitives.weighted import precision_of
from glassfold.core.term import Network
from glassfold.core.values import Value
from glassfold.errors import GlassfoldError, counted, whole_number
from glassfold.ndarrays import Floats
from glassfold.verification.bounds import check_boundable
from glassfold.verification.branch_and_bound import NARROW, Branching
from glassfold.verification.claims import Claim
from glassfold.verification.propagation.alpha_crown import Effort
from glassfold.verification.prover import Prover
from glassfold.verification.refinement import Comparison, Refinement
from glassfold.verification.regions import Boxes, Region

PROVED, REFUTED, UNKNOWN = "proved", "refuted", "unknown"
_SPARE_CALLS = 24  # of branch and bound, to tighten ranges once nothing is left to decide


@final
@dataclass(frozen=True, eq=False, repr=False)
class Verification:
    """What `gf.verify` gives. Examples count from 0.

    `proved_range` holds every output, and `found_range` is what search reached. Each is a pair of
    arrays of the output's entries, with a leading axis if the region was around examples. Of a
    refinement they hold the distance instead, and `least_epsilon` brackets its greatest value.
    """

    verdicts: list[str | None]
    counterexamples: dict[int, Value]
    proved_range: tuple[Floats, Floats] | None = None
    found_range: tuple[Floats, Floats] | None = None
    least_epsilon: tuple[float, float] | None = None
    # From an example and an end of a found range to the input that gave it.
    _witness: Callable[[int, int], Value] | None = None

    @property
    def verdict(self) -> str | None:
        """Refuted if any example is, else unknown if any is. None if nothing was claimed."""
        return next((word for word in (REFUTED, UNKNOWN, PROVED) if word in self.verdicts), None)

    @property
    def counterexample(self) -> Value | None:
        return self.counterexamples[min(self.counterexamples)] if self.counterexamples else None

    @property
    def counts(self) -> dict[str, int]:
        return {word: Counter(self.verdicts)[word] for word in (PROVED, REFUTED, UNKNOWN)}

    def __repr__(self) -> str:
        said = [self.verdict or "no claim"]
        if len(self.verdicts) > 1 and self.verdict:
            counts = ", ".join(f"{count:,} {word}" for word, count in self.counts.items())
            said.append(f"of {counted(len(self.verdicts), 'example')}: {counts}")
        if self.least_epsilon:
            said.append("least ε from {:.4g} to {:.4g}".format(*self.least_epsilon))
        return f"<Verification {'; '.join(said)}>"


def verify(
    net: Network, region: Region, claim: Claim | Refinement, *, timeout: float = 60.0, seed: int = 0
) -> Verification:
    """Prove a claim of every input in a region, or find an input in it that breaks the claim.

    A proof covers real arithmetic and the network as it runs. A counterexample has been run.

    Args:
        net: The network. It cannot hold a Python function as an activation.
        region: The inputs, from `gf.box` or `gf.around`.
        claim: What is to hold of the output, from `gf.in_range`, `gf.keeps_class`, `gf.satisfies`
            or `gf.refines`.
        timeout: The time limit in seconds. It is checked between compiled calls, so a compilation
            can overrun it.
        seed: The seed of the search for counterexamples.

    Returns:
        A result whose `verdict` is "proved", "refuted" or "unknown", with a `counterexample` if it
        is refuted. Around many examples, `verdicts` and `counterexamples` go by position, and
        `counts` sums them up. For `gf.in_range`, `proved_range` holds every output, and
        `found_range` is what search reached. For `gf.refines`, see `least_epsilon`.

    Example:
        >>> net = gf.layer([[1.0, 1, 0]], "relu")
        >>> gf.verify(net, gf.box([0, 0], [1, 1]), gf.in_range(0, 2.1))
        <Verification proved>
        >>> gf.verify(net, gf.box([0, 0], [1, 1]), gf.in_range(0, 1.9)).counterexample.tolist()
        [1.0, 1.0]
    """
    if not isinstance(claim, Claim | Refinement):
        raise GlassfoldError(
            "A claim comes from gf.in_range, gf.keeps_class, gf.satisfies or gf.refines."
        )
    seed, timeout = whole_number("seed", seed, least=0), check_timeout(timeout)
    boxes = Boxes.of(region, check_boundable(net).dom, precision_of(net))

    with jax.enable_x64(True):
        if isinstance(claim, Refinement):
            compared = Comparison(claim, net, boxes)
            prover = Prover(
                compared.net, compared.boxes, compared.goals, timeout, seed, compared.breaks
            )
        else:
            prover = Prover(net, boxes, claim._goals, timeout, seed)
        settle(prover)
    is_proved: Any = prover.holds(prover.proved, prover.needed).all(1)
    verdicts: list[str | None] = [
        REFUTED if row in prover.counterexamples else PROVED if is_proved[row] else UNKNOWN
        for row in range(len(boxes))
    ]
    found = dict(sorted(prover.counterexamples.items()))

    def shown(ends: Any) -> tuple[Floats, Floats]:
        return (ends[0], ends[1]) if region._is_many else (ends[0][0], ends[1][0])

    if isinstance(claim, Refinement):
        reached, most = compared.distances(prover.found, -1), compared.distances(prover.proved, 1)
        return Verification(
            [None] * len(boxes) if claim.epsilon is None else verdicts,
            {row: compared.original(x) for row, x in found.items()},
            shown((np.zeros_like(most), most)),
            shown((np.zeros_like(reached), reached)),
            (float(reached.max()), float(most.max())),
        )
    if prover.goals.aims is None:
        return Verification(verdicts, found)
    halves = (np.split(values, 2, 1) for values in (prover.proved, prover.found))
    proved, seen = (shown((low, -negated)) for low, negated in halves)
    return Verification(verdicts, found, proved, seen, _witness=prover.witness)


def check_timeout(timeout: object) -> float:
    if not isinstance(timeout, numbers.Real) or not float(timeout) > 0:
        raise GlassfoldError(f"The timeout is a number of seconds above 0, not {timeout!r}.")
    return float(timeout)


def settle(prover: Prover) -> None:
    outer = prover.boxes.outer
    is_narrow = (outer.lower != outer.upper).sum(1).max() <= NARROW
    prover.use_ibp()
    prover.search_all(fewest=2 if len(prover.boxes) > 1 else 16)
    if not is_narrow and len(prover.boxes) > 1:  # enough for a network that was trained for proof
        deque(prover.use_crown(Effort(work=0, steps=8)), 0)
    branching = Branching(prover, by_relus=bool(prover.size.relus) and not is_narrow)
    if is_narrow:
        for row in np.flatnonzero(prover.wanted.any(1)).tolist():
            branching.add_root(row)
    else:
        for row, found in prover.use_crown(Effort()):
            branching.add_root(row, found.known)
    branching.run(_SPARE_CALLS * (is_narrow or branching.by_relus))
