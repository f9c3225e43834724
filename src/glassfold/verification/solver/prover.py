"""Bounds and attacks on whole boxes, which come before any branching."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import final

import numpy as np

from glassfold.flat_graph.boxes import DOUBLE, Box, least_over, round_toward
from glassfold.flat_graph.builder import GraphBuilder
from glassfold.flat_graph.graph import FlatGraph
from glassfold.flat_graph.matrix_products import fuse_matrix_products
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.bounding.alpha_crown import (
    Effort,
    most_queries,
    optimise_dual,
    tighten_bounds,
)
from glassfold.verification.bounding.crown import RelaxedGraph
from glassfold.verification.clock import CORES, Clock, parallel_map, split_range
from glassfold.verification.domain import Domain
from glassfold.verification.problem import ProofState
from glassfold.verification.region import Region
from glassfold.verification.solver import pgd, surrogates
from glassfold.verification.solver.recording import Recorder, proving_lines
from glassfold.verification.specifications import Margins, Specification

_KEPT_BYTES = 2**28  # of intermediate bounds, kept from one stage to the next


@final
class Prover(ProofState):
    """The state of a proof over boxes of a network's input, with methods to bound and attack them.

    `graphs` pairs each flat graph with the indices of the boxes that have its input shape.
    `violates` runs the network itself on a suspected counterexample. If the region is a union, one
    counterexample refutes all its boxes.
    """

    def __init__(
        self,
        graphs: Sequence[tuple[FlatGraph, Ints]],
        region: Region,
        specification: Specification,
        violates: Callable[[int, Floats], bool],
        clock: Clock,
        seed: int,
        recorder: Recorder | None = None,
    ) -> None:
        self.clauses, self.margins = specification.constants.shape
        needed = np.broadcast_to(specification.needed, (len(region), self.clauses))
        super().__init__(len(region), needed, specification.is_strict)
        self.graphs = [
            (fuse_matrix_products(_with_ties(graph, region.domain)), rows) for graph, rows in graphs
        ]
        self.region, self.specification, self.violates = region, specification, violates
        self.clock, self.random = clock, np.random.default_rng(seed)
        self.recorder = recorder
        self.known: dict[int, Box] = {}  # by row, the boxes of its graph's sites

    def aims(self) -> Floats | None:
        return self.specification.aims(self.found)

    @property
    def has_ranges(self) -> bool:
        return self.specification.slack is not None

    def margins_of(self, rows: Ints, clauses: Ints) -> Margins:
        return self.specification.margins_of(rows, clauses)

    def witness(self, row: int, clause: int) -> Floats:
        return self.region.as_given(
            row, self.witnesses.get((row, clause), self.region.examples[row])
        )

    def _pieces(self, is_wanted: Bools, queries: float) -> Iterator[tuple[FlatGraph, list[Ints]]]:
        for graph, rows in self.graphs:
            if len(wanted := rows[is_wanted[rows]]):
                most = min(
                    most_queries(graph) / queries,
                    2**22 / (self.clauses * self.margins * graph.outputs),
                )
                yield graph, [wanted[piece] for piece in split_range(len(wanted), most)]

    def try_centres(self) -> None:
        for graph, pieces in self._pieces(~self.is_dropped, 1):
            for rows in pieces:
                ys = graph.evaluate(self.region.examples[rows]).astype(DOUBLE)
                self.is_dropped[rows] |= (is_lost := ~np.all(np.isfinite(ys), axis=1))
                self.is_hopeless[rows] = is_lost
                values = self.specification.clause_values(ys, rows)
                self.found[rows] = np.where(is_lost[:, None], np.inf, values)
                excess = self.found[rows] - self.needed[rows]
                for row, clause in zip(rows.tolist(), excess.argmin(1).tolist(), strict=True):
                    if self.found[row, clause] <= self.needed[row, clause]:
                        self._confirm(graph, row, clause, self.region.examples[row])
                self.clock.check()

    def try_points(
        self, graph: FlatGraph, rows: Ints, clauses: Ints, values: Floats, entries: Floats
    ) -> None:
        """Record the values that the claim's clauses (conditions) take at some inputs, and check
        any inputs that seem to be counterexamples."""
        for i in self.record(rows, clauses, values, entries).tolist():
            self._confirm(graph, int(rows[i]), int(clauses[i]), entries[i])

    def _confirm(self, graph: FlatGraph, row: int, clause: int, entries: Floats) -> None:
        """Mark the input box `row` as refuted if the input `entries` really violates the claim.
        Output bounds at that input usually show the violation however the network rounds; if they
        do not, the network itself is run."""
        if self.is_dropped[row]:
            return
        x = self.region.as_given(row, entries)
        point = Box(*(round_toward(x[None], graph.dtype, way).astype(DOUBLE) for way in (-1, 1)))
        relaxed = tighten_bounds(graph, point, self.region.domain.sets, Effort(work=0), self.clock)
        coefficients, constants = self.margins_of(np.array([row]), np.array([clause]))
        negated = relaxed.crown(relaxed.query(len(graph.nodes) - 1, -coefficients.swapaxes(0, 1)))
        most = np.nextafter(np.nextafter(constants[0], np.inf) - negated.least[:, 0], np.inf)
        if np.all(most < self.needed[row, clause]) or self.violates(row, x):
            self.refute(row, x)
            self.is_dropped |= self.region.is_union

    def bound(self, effort: Effort) -> None:
        """Bound from below each clause (condition) of the claim that still needs work, over each
        whole input box and without branching."""
        wanted, enough = self.is_wanted, self.enough
        effort = replace(effort, is_recorded=self.recorder is not None)
        queries = max(
            wanted.sum(1).max() * self.margins * (effort.reach > 0), 16 * bool(effort.work), 1
        )
        for graph, pieces in self._pieces(np.any(wanted, axis=1), queries):

            def bound_rows(rows: Ints, graph: FlatGraph = graph) -> tuple[Ints, Box]:
                known, sets = self.known_of(graph, rows), self.region.domain.sets
                outputs = self.outputs_read(rows, wanted) if effort.work else None
                relaxed = tighten_bounds(graph, known, sets, effort, self.clock, outputs=outputs)
                count = wanted[rows].sum(1).max()
                chosen = np.argsort(~wanted[rows], axis=1, kind="stable")[:, :count].T
                most = most_queries(graph) / (len(rows) * self.margins)
                for piece in split_range(count, most, math.inf):
                    at, clauses = np.broadcast_arrays(rows, chosen[piece])
                    least = self._least(relaxed, at, clauses, effort, enough[at, clauses])
                    self.proved[at, clauses] = np.fmax(self.proved[at, clauses], least)
                if self.recorder and relaxed.trace and (effort.work or relaxed.trace.lines):
                    bounding = self.recorder.bounding(relaxed, rows, bool(effort.work))
                    self.recorder.at_roots(rows, bounding)
                return rows, relaxed.known

            for rows, known in parallel_map(bound_rows, pieces):
                for i in np.flatnonzero(~self.holds(self.proved[rows], enough[rows]).all(1)):
                    if effort.work and (
                        rows[i] in self.known
                        or 16 * graph.site_entries * len(self.known) < _KEPT_BYTES
                    ):
                        self.known[int(rows[i])] = known[i].mapped(np.copy)
                self.clock.report(lambda: float(self.proved_shares.mean()))

    def outputs_read(self, rows: Ints, is_wanted: Bools) -> Ints:
        """Return the outputs that the wanted clauses of these rows depend on."""
        at, clauses = np.nonzero(is_wanted[rows])
        return np.flatnonzero(self.margins_of(rows[at], clauses).coefficients.any((0, 1)))

    def _least(
        self, relaxed: RelaxedGraph, rows: Ints, clauses: Ints, effort: Effort, enough: Floats
    ) -> Floats:
        """Return α-CROWN's lower bounds on these clauses (conditions) of the claim over the input
        boxes `rows`, as clauses × rows."""
        coefficients, constants = (
            np.moveaxis(a.reshape(*rows.shape, *a.shape[1:]), 2, 0)
            for a in self.margins_of(rows.ravel(), clauses.ravel())
        )
        stacked = coefficients.reshape(-1, *coefficients.shape[2:])
        query = relaxed.query(len(relaxed.boxes) - 1, stacked, effort.reach)

        def is_enough(least: Floats) -> bool:
            return bool(((least.reshape(constants.shape) + constants).max(0) > enough).all())

        result = optimise_dual(relaxed, query, effort.steps, is_enough)
        least = np.maximum(result.least, least_over(relaxed.boxes[-1], stacked))
        bounds = least.reshape(constants.shape) + constants
        if relaxed.trace and (is_proved := self.holds(np.fmax.reduce(bounds), enough)).any():
            slopes = relaxed.relu_slopes(result.best, len(stacked))
            lines = proving_lines(clauses, bounds, is_proved, slopes)
            relaxed.trace.lines.append(lines._replace(reach=effort.reach))
        return np.fmax.reduce(bounds)

    def known_of(self, graph: FlatGraph, rows: Ints) -> Box:
        """Return these rows' intermediate bounds from an earlier stage, or else their input
        boxes."""
        outer = self.region.outer[rows].mapped(lambda end: end.astype(DOUBLE))
        if not any(row in self.known for row in rows.tolist()):
            return outer
        known = pad_box(outer, graph.site_entries)
        for i, row in enumerate(rows.tolist()):
            if stored := self.known.get(row):
                known.lower[i], known.upper[i] = stored.lower, stored.upper
        return known

    def search_all(self, starts: int, steps: int, most: float = math.inf) -> None:
        """Search for counterexamples by PGD on each clause (condition) of the claim that needs
        work. About `starts` starting points are shared among the clauses, and each gets at least
        one. For a verdict, only the `most` clauses of a row that are nearest to failing are tried.
        """
        wanted = self.is_undecided | (self.has_ranges & ~self.is_hopeless[:, None])
        if most < self.clauses and not self.has_ranges:
            wanted &= (
                np.where(wanted, self.found - self.needed, np.inf).argsort(1).argsort(1) < most
            )
        for graph, rows in self.graphs:
            goals = np.argwhere(wanted[rows])
            goals[:, 0] = rows[goals[:, 0]]
            tasks = np.tile(goals, (max(1, starts // max(1, wanted.sum())), 1))
            width = CORES * max(1, int(most_queries(graph)))
            while len(tasks):
                (at, clauses), tasks = tasks[:width].T, tasks[width:]
                self.search(graph, at, clauses, self.region.inner[at], steps)
                tasks = tasks if self.has_ranges else tasks[~self.is_dropped[tasks[:, 0]]]

    def search_nearest(self, count: int, steps: int) -> None:
        """Run PGD `count` times for each undecided box, on the clauses that are nearest to failing
        at its centre."""
        for graph, rows in self.graphs:
            for row in rows.tolist():
                if not len(clauses := np.flatnonzero(self.is_undecided[row])):
                    continue
                margins = self.margins_of(np.full(len(clauses), row), clauses)
                guide = surrogates.in_logs(graph, *margins) or graph
                values = pgd.margins_at(guide.evaluate(self.region.examples[[row]]), *margins)
                chosen = np.resize(clauses[values.max(1).argsort()], count)
                at = np.full(count, row)
                self.search(graph, at, chosen, self.region.inner[at], steps)

    def try_samples(self, graph: FlatGraph, rows: Ints, most: int) -> None:
        """Try random points of those rows that are undecided. Where few inputs vary, that finds
        counterexamples that no gradient leads to."""
        if not len(rows := rows[self.is_undecided[rows].any(1)]):
            return
        entries = graph.entries + self.clauses * self.margins * graph.outputs
        rows = self.random.choice(rows, 1 + int(min(1e8 / graph.work, 2**21 / entries, most)))
        points = pgd.sample(self.region.inner[rows], self.region.domain, self.random)
        points = self.region.nearest_inputs(points, rows)
        ys = graph.evaluate(points).astype(DOUBLE)
        values = self.specification.clause_values(ys, rows)
        needed = np.broadcast_to(self.needed, self.shape)[rows]
        clauses = (values - needed).argmin(1)
        least = np.where(np.isfinite(ys).all(1), values[np.arange(len(rows)), clauses], np.inf)
        self.try_points(graph, rows, clauses, least, points)

    def search(self, graph: FlatGraph, rows: Ints, clauses: Ints, box: Box, steps: int) -> None:
        """Run PGD within `box[i]` against the claim's condition `clauses[i]` for the input box
        `rows[i]`, and record the inputs that come nearest to violating the claim."""
        region, margins = self.region, self.margins_of(rows, clauses)
        box = box.mapped(lambda end: region.nearest_inputs(end, rows))
        pieces = split_range(len(rows), most_queries(graph))

        def attack(task: tuple[slice, np.random.Generator]) -> tuple[Ints, Ints, Floats, Floats]:
            piece, random = task
            clause = margins.coefficients[piece], margins.constants[piece]
            worst = pgd.attack(graph, box[piece], clause, region.domain, steps, random, self.clock)
            return rows[piece], clauses[piece], *worst

        tasks = list(zip(pieces, self.random.spawn(len(pieces)), strict=True))
        for worst in parallel_map(attack, tasks):
            self.try_points(graph, *worst)
        self.clock.check()


def _with_ties(graph: FlatGraph, domain: Domain) -> FlatGraph:
    """Rewire the graph so that input entries which the domain requires to be equal are all read
    from one entry. Bounds then take that equality into account."""
    if not domain.ties:
        return graph
    builder = GraphBuilder(graph.inputs, graph.dtype)
    originals = domain.tied(builder.inputs[None].astype(float))[0].astype(int)
    return builder.graph(builder.copy_graph(graph, originals)[-1])


def pad_box(box: Box, entries: int) -> Box:
    """Extend each row of a box to the length `entries`, with NaN, which means no known bound."""
    missing = [(0, 0), (0, entries - box.lower.shape[1])]
    return box.mapped(lambda end: np.pad(end, missing, constant_values=np.nan))
