"""Branch and bound (Bunel et al., 2018): split what is undecided until every part is settled.

A narrow input is split itself, and its inner values are bounded anew in each half. With a wide
input that would gain too little, so an inner value is split.
"""

from typing import final

import numpy as np

from glassfold.flat_graph.graph import FlatGraph
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.bounding.alpha_crown import most_queries
from glassfold.verification.clock import CORES, in_pieces, shared_out
from glassfold.verification.solver.pool import Parts, Pool, picked
from glassfold.verification.solver.prover import Prover, padded
from glassfold.verification.solver.splitting import Splitter, box_of

MOST_BYTES = 2**29  # of open parts
_INNER_QUERIES, _WORK_OF_A_PIECE = 12, 1.5e7
_SEARCH_EVERY, _SEARCH_STEPS = 4, 20


@final
class Tree:
    """The open parts of the goals of one graph. A goal is a clause of a row; here the rows count
    from 0 among the graph's own."""

    def __init__(self, prover: Prover, graph: FlatGraph, rows: Ints, by_inputs: bool) -> None:
        self.prover, self.graph, self.rows, self.steps = prover, graph, rows, 0
        self.splitter, self.pool = Splitter(prover, graph, by_inputs), Pool()
        self.is_waiting = np.ones((len(rows), prover.clauses), bool)
        self.settled = np.full(self.is_waiting.shape, -np.inf)  # the least bound of a closed part
        self.lost = np.ones(self.is_waiting.shape)  # the share that is unproved, and in no part
        most = most_queries(graph) / max(prover.margins, _INNER_QUERIES * by_inputs)
        self.width = max(1, int(min(most, _WORK_OF_A_PIECE / graph.work)))
        self.room = MOST_BYTES * len(rows) / len(prover.boxes)

    def _goals(self, slots: Ints) -> tuple[Ints, Ints]:
        columns = self.pool.columns
        return self.rows.searchsorted(columns["row"][slots]), columns["clause"][slots]

    def _admit(self, wanted: Bools) -> None:
        """Roots take up at most half the memory."""
        count = int((self.room / 2 - self.pool.bytes) // (64 * self.graph.site_entries))
        is_idle = not self.pool.columns or not wanted[self._goals(self.pool.slots)].any()
        own, clauses = np.argwhere(self.is_waiting & wanted)[: max(count, is_idle)].T
        if not len(rows := self.rows[own]):
            return
        known = padded(self.prover.known_of(self.graph, rows), self.graph.site_entries)
        roots: Parts = {"row": rows, "clause": clauses, "lower": known.lower, "upper": known.upper}
        roots |= {"bound": self.prover.proved[rows, clauses], "share": np.ones(len(rows))}
        roots["depth"] = np.zeros(len(rows), int)
        if not self.splitter.by_inputs:
            roots["scale"] = np.zeros(known.lower.shape, np.float32)
        self.pool.add(roots)
        self.is_waiting[own, clauses] = False
        self.settled[own, clauses] = np.inf
        self.lost[own, clauses] = 0

    def _next(self, wanted: Bools, aims: Floats) -> Ints:
        """The slots to work on: the worst parts of each goal in turn. Past the memory allowed,
        the deepest go first instead, since they are the nearest to closing."""
        columns, slots, count = self.pool.columns, self.pool.slots, CORES * self.width
        goals = self._goals(slots)
        is_due = wanted[goals] & ~self.prover.holds(columns["bound"][slots], aims[goals])
        slots, goal = slots[is_due], np.ravel_multi_index(goals, wanted.shape)[is_due]
        if len(slots) <= count:
            return slots
        is_full = self.pool.bytes > self.room
        keys = -columns["depth"][slots] if is_full else columns["bound"][slots]
        if goal.min() < goal.max() and not is_full:
            order = np.lexsort((keys, goal))
            slots, goal = slots[order], goal[order]
            keys = (
                np.arange(len(goal))
                - goal.searchsorted(goal)
                + self.prover.random.random(len(goal))
            )
        return slots[np.argpartition(keys, count)[:count]]

    def step(self, wanted: Bools, aims: Floats) -> bool:
        """Toward these aims, for all the prover's goals. False if there is nothing to do."""
        prover, wanted, aims = self.prover, wanted[self.rows], aims[self.rows]
        # A goal that has lost a part cannot reach its aim.
        wanted = wanted & (self.is_waiting | prover.holds(self.settled, aims))
        self._admit(wanted)
        if not self.pool.columns or self.pool.bytes > 2 * self.room + MOST_BYTES / 8:
            return False
        if not len(slots := self._next(wanted, aims)):
            return False
        (rows, clauses), parts = self._goals(slots), self.pool.take(slots)
        enough, pieces = prover.enough[parts["row"], clauses], in_pieces(len(slots), self.width)
        steps = list(shared_out(lambda own: self.splitter(picked(parts, own), enough[own]), pieces))
        for own, step in zip(pieces, steps, strict=True):
            np.minimum.at(self.settled, (rows[own], clauses[own]), step.settled)
            np.add.at(self.lost, (rows[own], clauses[own]), step.lost)
            self.pool.add(step.halves)
        self._tally()
        for own, step in zip(pieces, steps, strict=True):
            prover.seen(self.graph, parts["row"][own], clauses[own], step.values, step.corners)
        self.steps += 1
        if self.steps % _SEARCH_EVERY == 0:
            self._search()
        return True

    def _search(self) -> None:
        """In some of the worst parts."""
        prover = self.prover
        if len(slots := self._next(prover.undecided[self.rows], prover.needed[self.rows])):
            chosen = prover.random.choice(slots, max(len(slots) // 4, min(16, self.width)))
            parts = picked(self.pool.columns, chosen)
            box = box_of(parts)[:, : self.graph.inputs]
            prover.search(self.graph, parts["row"], parts["clause"], box, _SEARCH_STEPS)

    def _tally(self) -> None:
        """A goal's bound is the least of its parts'. Those of a goal that is done are dropped."""
        prover, columns, slots, rows = self.prover, self.pool.columns, self.pool.slots, self.rows
        goals, bounds = self._goals(slots), columns["bound"][slots]
        least, shares = self.settled.copy(), self.lost.copy()
        np.minimum.at(least, goals, bounds)
        is_open = ~prover.holds(bounds, prover.needed[rows][goals])
        np.add.at(shares, goals, columns["share"][slots] * is_open)
        prover.proved[rows] = np.maximum(prover.proved[rows], least)
        prover.open_shares[rows] = shares
        is_done = ~prover.wanted[rows]
        self.settled[is_done], self.lost[is_done] = -np.inf, shares[is_done]
        self.pool.take(slots[is_done[goals]])


def branch_and_bound(prover: Prover, by_inputs: bool, spare_steps: float) -> None:
    """Until all is decided or time is up. Ranges alone get only the `spare_steps`."""
    trees = [Tree(prover, graph, rows, by_inputs) for graph, rows in prover.graphs]

    def advance(wanted: Bools, aims: Floats) -> bool:
        prover.clock.report(prover.proved_share)
        return sum(tree.step(wanted, aims) for tree in trees) > 0

    while advance(prover.undecided, prover.needed):
        pass
    while prover.goals.aims and spare_steps > 0 and advance(prover.wanted, prover.enough):
        spare_steps -= 1
