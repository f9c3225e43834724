"""What is known of each clause of each row, and the moves that add to it."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import final

import numpy as np

from glassfold.flat_graph.boxes import DOUBLE, Box, least_over, rounded
from glassfold.flat_graph.graph import FlatGraph
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.bounding.alpha_crown import Effort, ascent, most_queries, tightened
from glassfold.verification.bounding.crown import Relaxed
from glassfold.verification.claims import Goals, Margins
from glassfold.verification.clock import CORES, Clock, in_pieces, shared_out
from glassfold.verification.domains import Boxes
from glassfold.verification.solver import pgd

_KEPT_BYTES = 2**28  # of intermediate bounds, from one move to the next


@final
class Prover:
    """`proved` is a lower bound on each clause over its row's box, and `found` is the least value
    that it was seen to take. Each graph serves the rows that it is paired with. `breaks` runs the
    network itself on a suspect input. Of a union, one counterexample is enough."""

    def __init__(
        self,
        graphs: Sequence[tuple[FlatGraph, Ints]],
        boxes: Boxes,
        goals: Goals,
        breaks: Callable[[int, Floats], bool],
        clock: Clock,
        seed: int,
        is_union: bool,
    ) -> None:
        self.graphs, self.boxes, self.goals, self.breaks = graphs, boxes, goals, breaks
        self.clock, self.random, self.is_union = clock, np.random.default_rng(seed), is_union
        self.clauses, self.margins = goals.margins(np.zeros(1, int)).constants.shape[1:]
        self.needed = np.broadcast_to(goals.needed, (len(boxes), self.clauses))
        self.proved = np.full(self.needed.shape, -np.inf)
        self.found = np.full(self.needed.shape, np.inf)
        self.open_shares = np.ones(self.needed.shape)  # of the row's box, while undecided
        self.witnesses: dict[tuple[int, int], Floats] = {}  # by default, the centre
        self.counterexamples: dict[int, Floats] = {}
        self.is_dropped = np.zeros(len(boxes), bool)  # it is refuted, or has no finite output
        self.is_hopeless = np.zeros(len(boxes), bool)
        self.known: dict[int, Box] = {}  # by row, the boxes of its graph's sites

    def holds(self, bound: Floats | float, needed: Floats) -> Bools:
        return bound > needed if self.goals.is_strict else (bound >= needed) & (bound > -np.inf)

    @property
    def is_proved(self) -> Bools:
        return np.all(self.holds(self.proved, self.needed), axis=1)

    @property
    def undecided(self) -> Bools:
        """Rows × clauses."""
        return ~self.holds(self.proved, self.needed) & ~self.is_dropped[:, None]

    @property
    def enough(self) -> Floats:
        """The bound at which a clause holds, and its value is known well enough."""
        if self.goals.aims is None:
            return self.needed
        aims = self.goals.aims(np.where(np.isfinite(self.found), self.found, -np.inf))
        return np.where(self.is_dropped[:, None], aims, np.fmax(aims, self.needed))

    @property
    def wanted(self) -> Bools:
        if self.goals.aims is None:
            return self.undecided
        return self.undecided | ((self.proved < self.enough) & ~self.is_hopeless[:, None])

    def proved_share(self) -> float:
        """The mean over the rows. What any clause leaves open counts as open."""
        is_open = ~self.holds(self.proved, self.needed)
        return float(np.maximum(1 - (is_open * self.open_shares).sum(1), 0).mean())

    def margins_of(self, rows: Ints, clauses: Ints) -> Margins:
        distinct, which = np.unique(rows, return_inverse=True)
        return Margins(*(a[which, clauses] for a in self.goals.margins(distinct)))

    def witness(self, row: int, clause: int) -> Floats:
        return self.boxes.as_given(row, self.witnesses.get((row, clause), self.boxes.centres[row]))

    def _pieces(self, is_wanted: Bools, queries: float) -> Iterator[tuple[FlatGraph, list[Ints]]]:
        for graph, rows in self.graphs:
            if len(own := rows[is_wanted[rows]]):
                most = min(
                    most_queries(graph) / queries,
                    2**22 / (self.clauses * self.margins * graph.outputs),
                )
                yield graph, [own[piece] for piece in in_pieces(len(own), most)]

    def try_centres(self) -> None:
        for graph, pieces in self._pieces(~self.is_dropped, 1):
            for rows in pieces:
                ys = graph.evaluate(self.boxes.centres[rows]).astype(DOUBLE)
                self.is_dropped[rows] |= (is_lost := ~np.all(np.isfinite(ys), axis=1))
                self.is_hopeless[rows] = is_lost
                coefficients, constants = self.goals.margins(rows)
                values = (np.vecdot(coefficients, ys[:, None, None]) + constants).max(-1)
                self.found[rows] = np.where(is_lost[:, None], np.inf, values)
                excess = self.found[rows] - self.needed[rows]
                for row, clause in zip(rows.tolist(), excess.argmin(1).tolist(), strict=True):
                    if self.found[row, clause] <= self.needed[row, clause]:
                        self._confirm(graph, row, clause, self.boxes.centres[row])
                self.clock.check()

    def seen(
        self, graph: FlatGraph, rows: Ints, clauses: Ints, values: Floats, entries: Floats
    ) -> None:
        """Take note of the values that some inputs gave."""
        better = np.flatnonzero(values < self.found[rows, clauses])
        for i in better[np.argsort(values[better])]:
            goal = int(rows[i]), int(clauses[i])
            if values[i] < self.found[goal]:
                self.found[goal], self.witnesses[goal] = values[i], entries[i].copy()
                if values[i] <= self.needed[goal]:
                    self._confirm(graph, *goal, entries[i])

    def _confirm(self, graph: FlatGraph, row: int, clause: int, entries: Floats) -> None:
        """The bounds at one point hold every run, and mostly show that each breaks the claim."""
        if self.is_dropped[row]:
            return
        x = self.boxes.as_given(row, entries)
        point = Box(*(rounded(x[None], graph.dtype, way).astype(DOUBLE) for way in (-1, 1)))
        relaxed = tightened(graph, point, self.boxes.sets, Effort(work=0), self.clock)
        coefficients, constants = self.margins_of(np.array([row]), np.array([clause]))
        negated = relaxed.crown(relaxed.query(len(graph.nodes) - 1, -coefficients.swapaxes(0, 1)))
        most = np.nextafter(np.nextafter(constants[0], np.inf) - negated.least[:, 0], np.inf)
        if np.all(most < self.needed[row, clause]) or self.breaks(row, x):
            self.counterexamples[row] = x
            self.is_dropped[slice(None) if self.is_union else row] = True

    def bound(self, effort: Effort) -> None:
        """Each wanted clause, over its row's whole box."""
        wanted, enough = self.wanted, self.enough
        queries = max(
            wanted.sum(1).max() * self.margins * (effort.reach > 0), 16 * bool(effort.work), 1
        )
        for graph, pieces in self._pieces(np.any(wanted, axis=1), queries):

            def bounded(rows: Ints, graph: FlatGraph = graph) -> tuple[Ints, Box]:
                relaxed = tightened(
                    graph, self.known_of(graph, rows), self.boxes.sets, effort, self.clock
                )
                count = wanted[rows].sum(1).max()
                chosen = np.argsort(~wanted[rows], axis=1, kind="stable")[:, :count].T
                most = most_queries(graph) / (len(rows) * self.margins)
                for piece in in_pieces(count, most, math.inf):
                    own, clauses = np.broadcast_arrays(rows, chosen[piece])
                    least = self._least(relaxed, own, clauses, effort, enough[own, clauses])
                    self.proved[own, clauses] = np.fmax(self.proved[own, clauses], least)
                return rows, relaxed.known

            for rows, known in shared_out(bounded, pieces):
                for i in np.flatnonzero(~self.holds(self.proved[rows], enough[rows]).all(1)):
                    if effort.work and (
                        rows[i] in self.known
                        or 16 * graph.site_entries * len(self.known) < _KEPT_BYTES
                    ):
                        self.known[int(rows[i])] = known[i].mapped(np.copy)
                self.clock.report(self.proved_share)

    def _least(
        self, relaxed: Relaxed, rows: Ints, clauses: Ints, effort: Effort, enough: Floats
    ) -> Floats:
        """Of clauses × rows."""
        coefficients, constants = (
            np.moveaxis(a.reshape(*rows.shape, *a.shape[1:]), 2, 0)
            for a in self.margins_of(rows.ravel(), clauses.ravel())
        )
        asked = coefficients.reshape(-1, *coefficients.shape[2:])
        query = relaxed.query(len(relaxed.boxes) - 1, asked, effort.reach)

        def is_enough(least: Floats) -> bool:
            return bool(((least.reshape(constants.shape) + constants).max(0) > enough).all())

        least = ascent(relaxed, query, effort.steps, is_enough).least
        least = np.maximum(least, least_over(relaxed.boxes[-1], asked))
        return np.fmax.reduce(least.reshape(constants.shape) + constants)

    def known_of(self, graph: FlatGraph, rows: Ints) -> Box:
        """The boxes of the sites; or of the input alone, if no more is known."""
        outer = self.boxes.outer[rows].mapped(lambda end: end.astype(DOUBLE))
        if not any(row in self.known for row in rows.tolist()):
            return outer
        known = padded(outer, graph.site_entries)
        for i, row in enumerate(rows.tolist()):
            if own := self.known.get(row):
                known.lower[i], known.upper[i] = own.lower, own.upper
        return known

    def search_all(self, starts: int, steps: int) -> None:
        """For each clause, about so many `starts` for the region in all, and at least one."""
        wanted = self.undecided | ((self.goals.aims is not None) & ~self.is_hopeless[:, None])
        for graph, rows in self.graphs:
            goals = np.argwhere(wanted[rows])
            goals[:, 0] = rows[goals[:, 0]]
            tasks = np.tile(goals, (max(1, starts // max(1, wanted.sum())), 1))
            width = CORES * max(1, int(most_queries(graph)))
            while len(tasks):
                (own, clauses), tasks = tasks[:width].T, tasks[width:]
                self.search(graph, own, clauses, self.boxes.inner[own], steps)
                tasks = tasks if self.goals.aims else tasks[~self.is_dropped[tasks[:, 0]]]

    def search(self, graph: FlatGraph, rows: Ints, clauses: Ints, box: Box, steps: int) -> None:
        """PGD for each goal, in a box of its own."""
        boxes, margins = self.boxes, self.margins_of(rows, clauses)
        box = box.mapped(lambda end: boxes.allowed(end, rows))
        pieces = in_pieces(len(rows), most_queries(graph))

        def attacked(task: tuple[slice, np.random.Generator]) -> tuple[Ints, Ints, Floats, Floats]:
            own, random = task
            clause = margins.coefficients[own], margins.constants[own]
            found = pgd.attack(graph, box[own], clause, boxes, steps, random, self.clock)
            return rows[own], clauses[own], *found

        tasks = list(zip(pieces, self.random.spawn(len(pieces)), strict=True))
        for found in shared_out(attacked, tasks):
            self.seen(graph, *found)
        self.clock.check()


def padded(box: Box, entries: int) -> Box:
    """With nothing known of the entries that are added."""
    missing = [(0, 0), (0, entries - box.lower.shape[1])]
    return box.mapped(lambda end: np.pad(end, missing, constant_values=np.nan))
