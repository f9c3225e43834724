"""The order in which a proof is tried, cheapest first. Nothing here or below it needs JAX."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from glassfold.flat_graph.graph import FlatGraph
from glassfold.ndarrays import Floats
from glassfold.verification.bounding.alpha_crown import NARROW, Effort
from glassfold.verification.claims import Claim
from glassfold.verification.clock import Clock, OutOfTime, on_all_cores
from glassfold.verification.domains import Boxes
from glassfold.verification.solver.branch_and_bound import branch_and_bound
from glassfold.verification.solver.prover import Prover

PROVED, REFUTED, UNKNOWN = "proved", "refuted", "unknown"
_SPARE_STEPS = 24  # of branch and bound, to tighten ranges once nothing is left to decide


def settle(prover: Prover) -> None:
    """Until all is decided, or time is up."""
    outer, has_ranges = prover.boxes.outer, prover.goals.aims is not None
    is_narrow, is_one = (outer.lower != outer.upper).sum(1).max() <= NARROW, len(prover.boxes) == 1
    # One range, with nothing claimed of it, may have all the time that someone chose to give.
    is_sought = is_one and prover.clock.is_chosen and bool(np.all(prover.needed == -np.inf))
    graph = prover.graphs[0][0]
    with on_all_cores(), contextlib.suppress(OutOfTime):
        prover.try_centres()
        prover.bound(Effort(work=0, reach=0))  # IBP, and back through the last affine layers
        if not is_narrow:
            prover.bound(Effort(work=0))
        prover.search_all(starts=32, steps=50 if has_ranges or not is_narrow else 20)
        if not is_narrow:
            if not is_one:  # enough for a network that was trained for proof
                prover.bound(Effort(work=0, steps=8))
            prover.bound(Effort(steps=0 if is_one else 8))
            if prover.undecided.any():
                prover.bound(Effort(work=0, steps=24))
                prover.search_all(starts=min(256, int(2e7 / graph.work)), steps=50)
            if is_sought or prover.undecided.any():
                prover.bound(Effort(work=2e11, inner_steps=5, steps=16))
            elif is_one:
                prover.bound(Effort(inner_steps=2, steps=8))
        is_cheap = is_narrow or not graph.is_smooth
        branch_and_bound(prover, is_narrow, math.inf if is_sought else _SPARE_STEPS * is_cheap)


def verdicts(prover: Prover) -> list[str]:
    return [
        REFUTED if row in prover.counterexamples else PROVED if is_proved else UNKNOWN
        for row, is_proved in enumerate(prover.is_proved)
    ]


def overall(words: list[str] | list[str | None]) -> str | None:
    """Refuted if any is, else unknown if any is."""
    return next((word for word in (REFUTED, UNKNOWN, PROVED) if word in words), None)


class Decision(NamedTuple):
    verdict: str
    counterexample: Floats | None
    proved_share: float


def decide(
    graph: FlatGraph,
    boxes: Boxes,
    claim: Claim,
    run: Callable[[Floats], Floats],
    clock: Clock,
    seed: int,
) -> Decision:
    """Of the union of the boxes. `run` is the network itself, from entries to entries."""
    live = np.ones((len(boxes), graph.outputs), bool)
    goals = claim._goals(live, lambda: np.stack([run(x) for x in boxes.centres]))

    def breaks(row: int, x: Floats) -> bool:
        return goals.breaks(row, np.asarray(run(x), float).ravel())

    prover = Prover([(graph, np.arange(len(boxes)))], boxes, goals, breaks, clock, seed, True)
    settle(prover)
    first = next(iter(prover.counterexamples.values()), None)
    return Decision(str(overall(verdicts(prover))), first, prover.proved_share())
