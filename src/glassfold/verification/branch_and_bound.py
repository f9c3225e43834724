"""Branch and bound (Bunel et al., 2018): split what is undecided until every part is settled.

A narrow input is split itself, and its inner values are bounded anew in each half. With a wide
input that would gain too little, so an inner value is split: a ReLU at 0, and others in the middle.
"""

from typing import final

import numpy as np

from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.boxes import Box
from glassfold.verification.branching import P
from glassfold.verification.clock import CORES, in_pieces, shared_out
from glassfold.verification.graph.alpha_crown import Effort, most_queries
from glassfold.verification.graph.dag import Graph
from glassfold.verification.pool import Pool, picked
from glassfold.verification.prover import Prover, padded
from glassfold.verification.splitting import Splitter

_MOST_BYTES = 2**30
_SEARCH_EVERY, _SEARCH_STEPS = 4, 20


@final
class Tree:
    """The open parts of the goals of one graph. A goal is a clause of a row."""

    def __init__(self, prover: Prover, graph: Graph, rows: Ints, by_inputs: bool) -> None:
        self.prover, self.graph, self.pool, self.steps = prover, graph, Pool(), 0
        self.waiting = np.argwhere(prover.wanted[rows])
        self.waiting[:, 0] = rows[self.waiting[:, 0]]
        self.settled = np.full(prover.needed.shape, -np.inf)  # the least bound of a closed part
        self.lost = np.ones(prover.needed.shape)  # the share of a goal that is in no open part
        self.rows = rows
        if by_inputs:
            self.splitter = Splitter(prover, graph, Effort(work=2e9, steps=int(P("IS", 0))), True)
        else:
            self.splitter = Splitter(
                prover,
                graph,
                Effort(work=P("W", 0), inner_steps=int(P("INS", 0)), steps=int(P("ST", 12))),
                False,
                int(P("K", 3)),
            )
        self.width = max(
            1,
            int(
                most_queries(graph) / max(prover.margins, P("QI", 12) if by_inputs else P("QR", 4))
            ),
        )
        self.room = _MOST_BYTES * len(rows) / len(prover.boxes)

    def _admit(self) -> None:
        """Roots take up at most half the memory."""
        count = int((self.room / 2 - self.pool.bytes) // (64 * self.graph.site_entries))
        count = max(count, not self.pool.is_used.any())
        (rows, clauses), self.waiting = self.waiting[:count].T, self.waiting[count:]
        if not len(rows):
            return
        known = padded(self.prover.known_of(self.graph, rows), self.graph.site_entries)
        roots = {"row": rows, "clause": clauses, "lower": known.lower, "upper": known.upper}
        roots |= {
            "bound": self.prover.proved[rows, clauses],
            "share": np.ones(len(rows)),
            "depth": np.zeros(len(rows), int),
        }
        if not self.splitter.by_inputs:
            roots["scale"] = np.zeros(known.lower.shape, np.float32)
        self.pool.add(roots)  # type: ignore[arg-type]
        self.settled[rows, clauses], self.lost[rows, clauses] = np.inf, 0

    def _next(self, wanted: Bools, aims: Floats) -> Ints:
        """The slots to work on: the worst parts of each goal in turn. Past the memory allowed,
        the deepest go first instead, since they are the nearest to closing."""
        columns, slots = self.pool.columns, self.pool.slots
        goals = columns["row"][slots], columns["clause"][slots]
        is_due = wanted[goals] & ~self.prover.holds(columns["bound"][slots], aims[goals])
        # A goal with a lost part cannot be proved.
        is_due &= self.prover.holds(self.settled[goals], aims[goals]) | (
            self.prover.goals.aims is None
        )
        slots, goal = slots[is_due], np.ravel_multi_index(goals, wanted.shape)[is_due]
        if len(slots) <= (count := CORES * self.width):
            return slots
        keys = -columns["depth"][slots] if self.pool.bytes > self.room else columns["bound"][slots]
        if goal.min() < goal.max() and self.pool.bytes <= self.room:
            order = np.lexsort((keys, goal))
            slots, goal = slots[order], goal[order]
            keys = (
                np.arange(len(goal))
                - goal.searchsorted(goal)
                + self.prover.random.random(len(goal))
            )
        return slots[np.argpartition(keys, count)[:count]]

    def step(self, wanted: Bools, aims: Floats) -> bool:
        """False if there is nothing to do."""
        prover = self.prover
        self.waiting = self.waiting[prover.wanted[tuple(self.waiting.T)]]
        self._admit()
        if not self.pool.columns or not len(slots := self._next(wanted, aims)):
            return False
        parts = self.pool.take(slots)
        rows, clauses = parts["row"], parts["clause"]
        enough, pieces = prover.enough[rows, clauses], in_pieces(len(slots), self.width)
        steps = shared_out(lambda own: self.splitter(picked(parts, own), enough[own]), pieces)
        for own, step in zip(pieces, list(steps), strict=True):
            np.minimum.at(self.settled, (rows[own], clauses[own]), step.settled)
            np.add.at(self.lost, (rows[own], clauses[own]), step.lost)
            self.pool.add(step.halves)
            prover.seen(self.graph, rows[own], clauses[own], step.values, step.corners)
        self._tally()
        self.steps += 1
        if self.steps % _SEARCH_EVERY == 0 and len(
            slots := self._next(prover.undecided, prover.needed)
        ):
            own = prover.random.choice(slots, max(len(slots) // 4, min(16, self.width)))
            box = Box(self.pool.columns["lower"][own], self.pool.columns["upper"][own])[
                :, : self.graph.inputs
            ]
            prover.search(
                self.graph,
                self.pool.columns["row"][own],
                self.pool.columns["clause"][own],
                box,
                _SEARCH_STEPS,
            )
        return True

    def _tally(self) -> None:
        prover, columns, slots, rows = self.prover, self.pool.columns, self.pool.slots, self.rows
        goals, bounds = (columns["row"][slots], columns["clause"][slots]), columns["bound"][slots]
        least, shares = self.settled.copy(), self.lost.copy()
        np.minimum.at(least, goals, bounds)
        np.add.at(
            shares, goals, columns["share"][slots] * ~prover.holds(bounds, prover.needed[goals])
        )
        prover.proved[rows] = np.maximum(prover.proved[rows], least[rows])
        prover.open_shares[rows] = shares[rows]
        is_done = ~prover.wanted[goals]
        self.settled[goals[0][is_done], goals[1][is_done]] = -np.inf
        self.pool.is_used[slots[is_done]] = False


def branch_and_bound(prover: Prover, by_inputs: bool, spare_steps: float) -> None:
    """Until all is decided or time is up. Ranges alone get only the `spare_steps`."""
    trees = [Tree(prover, graph, rows, by_inputs) for graph, rows in prover.graphs]
    while True:
        prover.clock.report(prover.proved_share)
        if any([tree.step(prover.undecided, prover.needed) for tree in trees]):  # noqa: C419
            continue
        if prover.goals.aims is None or (spare_steps := spare_steps - 1) < 0:
            return
        if not any([tree.step(prover.wanted, prover.enough) for tree in trees]):  # noqa: C419
            return
