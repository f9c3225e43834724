"""One step of branch and bound: some parts are bounded, and those that stay open are halved.

A part is the runs whose input and inner values lie in a box. It has these columns:

    row, clause     the goal that it is a part of
    bound           a lower bound on the clause there
    share, depth    how much of its row it is, and how many splits made it
    lower, upper    the box, on all the graph's sites
    scale           for each entry that was split, how far its multiplier steps, with its sign
    (name, node)    the alphas and betas where its parent's ascent ended
"""

from dataclasses import dataclass
from typing import NamedTuple, final

import numpy as np

from glassfold.ndarrays import Floats, Ints
from glassfold.verification import branching
from glassfold.verification.boxes import Box, least_over
from glassfold.verification.branching import P
from glassfold.verification.claims import Margins
from glassfold.verification.graph import pgd
from glassfold.verification.graph.alpha_crown import Climb, Effort, ascent, tightened
from glassfold.verification.graph.crown import Dual, Relaxed
from glassfold.verification.graph.dag import Graph
from glassfold.verification.pool import Parts, picked
from glassfold.verification.prover import Prover

_DEEPEST_UNBOUNDED = 24


class Step(NamedTuple):
    halves: Parts
    settled: Floats  # for each part, the least bound on whatever of it is in neither half
    lost: Floats  # the share that could be neither proved nor split
    corners: Floats  # an input in each part, where its bound is least
    values: Floats  # the clause's value there


@final
@dataclass(frozen=True)
class Splitter:
    prover: Prover
    graph: Graph
    effort: Effort
    by_inputs: bool
    candidates: int = 1  # the inner values whose splits are tried

    def __call__(self, parts: Parts, enough: Floats) -> Step:
        prover, graph, boxes = self.prover, self.graph, self.prover.boxes
        margins, each = prover.margins_of(parts["row"], parts["clause"]), np.arange(len(enough))
        relaxed, climb, least = self._bounded(parts, margins, enough, self.effort)
        bound, known, box = (
            np.fmax(parts["bound"], least),
            relaxed.known,
            Box(parts["lower"], parts["upper"])[:, : graph.inputs],
        )
        linear = climb.last.least + margins.constants.T
        slopes = np.nan_to_num(
            climb.last.concretised.get(0, np.zeros((*linear.shape, graph.inputs))),
            posinf=0,
            neginf=0,
        )
        closest = np.nan_to_num(linear).argmax(0)
        corners = boxes.allowed(box.corner(slopes[closest, each]), parts["row"])
        values = pgd.margins_at(graph.evaluate(corners), *margins).max(1)

        cut = box
        if self.by_inputs:
            cut = boxes.narrowed(branching.clipped(box, slopes, enough - linear, graph.dtype))
        passed = np.nextafter(enough, np.inf) if prover.goals.is_strict else enough
        bound = np.where((cut.lower > cut.upper).any(1), np.maximum(bound, passed), bound)
        is_open = ~prover.holds(bound, enough) & ~(cut.lower > cut.upper).any(1)
        is_cut = ((cut.lower > box.lower) | (cut.upper < box.upper)).any(1)
        widths = [end.upper - end.lower + boxes.is_whole for end in (cut, box)]
        share = parts["share"] * np.where(widths[1] > 0, widths[0] / widths[1], 1).prod(1)
        known.lower[:, : graph.inputs], known.upper[:, : graph.inputs] = cut.lower, cut.upper
        parts = parts | {"lower": known.lower, "upper": known.upper, "bound": bound, "share": share}
        if self.effort.steps:
            parts |= _columns(climb.dual)

        cost, sizes = branching.costs(
            relaxed, {i: a[closest, each] for i, a in climb.last.passed.items()}
        )
        own = np.flatnonzero(is_open)
        parts, cost, sizes = picked(parts, own), cost[own], sizes[own]
        positions, points = self._chosen(parts, cost, sizes, slopes[closest[own], own], enough[own])
        can_split = (positions >= 0) & (
            (parts["bound"] > -np.inf) | (parts["depth"] < _DEEPEST_UNBOUNDED)
        )
        is_open[own] = can_split
        lost = np.zeros(len(each))
        lost[own] = ~can_split * parts["share"]
        settled = np.where(is_open, np.where(is_cut, passed, np.inf), bound)
        kept = np.flatnonzero(can_split)
        halves = self._halves(picked(parts, kept), positions[kept], points[kept], sizes[kept])
        return Step(halves, settled, lost, corners, values)

    def _bounded(
        self, parts: Parts, margins: Margins, enough: Floats, effort: Effort
    ) -> tuple[Relaxed, Climb, Floats]:
        graph, prover = self.graph, self.prover
        relaxed = tightened(
            graph, Box(parts["lower"], parts["upper"]), prover.boxes.sets, effort, prover.clock
        )
        asked, constants = margins.coefficients.swapaxes(0, 1), margins.constants.T
        dual = scales = None
        if "scale" in parts:
            scales = {i: parts["scale"][:, site.entries] for i, site in graph.sites.items()}
            scales = {i: scale for i, scale in scales.items() if scale.any()}
            blank = {i: np.zeros((len(asked), *scale.shape)) for i, scale in scales.items()}
            betas = {i: _dual_of(parts, "beta").get(i, zeros) for i, zeros in blank.items()}
            dual = Dual(_dual_of(parts, "alpha"), betas)
        is_empty = relaxed.is_empty()

        def is_enough(least: Floats) -> bool:
            return bool((((least + constants).max(0) > enough) | is_empty).all())

        query = relaxed.query(len(graph.nodes) - 1, asked)
        climb = ascent(relaxed, query, effort.steps, dual, scales, is_enough, P("FS", 0.3))
        least = np.maximum(climb.least, least_over(relaxed.boxes[-1], asked)) + constants
        return relaxed, climb, np.where(is_empty, np.inf, np.fmax.reduce(least))

    def _chosen(
        self, parts: Parts, cost: Floats, sizes: Floats, slopes: Floats, enough: Floats
    ) -> tuple[Ints, Floats]:
        """For each part, the entry to split, or −1 if none can be; and the point to split it at."""
        known, inputs = Box(parts["lower"], parts["upper"]), self.graph.inputs
        positions, points = np.full(len(cost), -1), np.zeros(len(cost))
        if not self.by_inputs and len(cost):
            positions, points = self._inner_choice(parts, cost, sizes, enough)
        if len(rest := np.flatnonzero(positions < 0)):
            box, is_whole = known[rest, :inputs], self.prover.boxes.is_whole
            middles = np.where(is_whole, np.floor(box.centre), box.centre.astype(self.graph.dtype))
            can_split = (middles < box.upper) & (middles + is_whole > box.lower)
            gains = branching.input_gains(self.graph, box, known[rest], cost[rest], slopes[rest])
            # Tokens go first: they have few values, and each split removes some for good.
            gains = np.where(self.graph.is_token, 1e300, gains)
            best = np.where(can_split, gains, -1).argmax(1)
            positions[rest] = np.where(can_split.any(1), best, -1)
            points[rest] = middles[np.arange(len(rest)), best]
        return positions, points

    def _inner_choice(
        self, parts: Parts, cost: Floats, sizes: Floats, enough: Floats
    ) -> tuple[Ints, Floats]:
        known, each = Box(parts["lower"], parts["upper"]), np.arange(len(cost))
        cost = np.where(known.radius > 1e-6 * known.magnitude, cost, 0)
        count = min(self.candidates, cost.shape[1])
        positions = np.argpartition(-cost, count - 1, axis=1)[:, :count]
        points, worth = (
            branching.inner_points(self.graph, known, positions),
            np.take_along_axis(cost, positions, 1),
        )
        is_inner = (worth > 0) & (positions >= self.graph.inputs)
        if count > 1:
            margins = self.prover.margins_of(
                *(np.tile(parts[name], 2) for name in ("row", "clause"))
            )
            for k in range(count):
                tried = self._halves(parts, positions[:, k], points[:, k], sizes)
                least = self._bounded(
                    tried, margins, np.tile(enough, 2), Effort(work=0, steps=int(P("FSTEPS", 0)))
                )[2]
                least = np.minimum(least.reshape(2, -1), enough + P("CAP", 1e9))
                worth[:, k] = least.min(0) * (1 - P("MX", 0.5)) + P("MX", 0.5) * least.max(0)
        best = np.where(is_inner, np.nan_to_num(worth), -np.inf).argmax(1)
        return np.where(is_inner[each, best], positions[each, best], -1), points[each, best]

    def _halves(self, parts: Parts, positions: Ints, points: Floats, sizes: Floats) -> Parts:
        """All the lower halves, and then all the upper ones. A point that is no whole number's
        lies in both."""
        count, boxes, inputs = len(positions), self.prover.boxes, self.graph.inputs
        halves = {name: np.concatenate([column, column]) for name, column in parts.items()}
        below, above = (np.arange(count), positions), (np.arange(count, 2 * count), positions)
        is_input = positions < inputs
        halves["upper"][below] = points
        halves["lower"][above] = points + (
            is_input & boxes.is_whole[np.where(is_input, positions, 0)]
        )
        if boxes.sets:
            box = boxes.narrowed(Box(halves["lower"], halves["upper"])[:, :inputs])
            halves["lower"][:, :inputs], halves["upper"][:, :inputs] = box.lower, box.upper
        if "scale" in parts:
            scale = ~is_input * np.maximum(sizes[below], np.finfo(np.float32).eps) * P("BS", 1)
            halves["scale"][below], halves["scale"][above] = scale, -scale
        return halves | {"share": halves["share"] / 2, "depth": halves["depth"] + 1}


def _columns(dual: Dual) -> Parts:
    named = {"alpha": dual.alphas, "beta": dual.betas}
    return {
        (name, i): np.moveaxis(values, -2, 0).astype(np.float32)
        for name, by_node in named.items()
        for i, values in by_node.items()
    }


def _dual_of(parts: Parts, name: str) -> dict[int, Floats]:
    return {
        key[1]: np.moveaxis(column, 0, -2).astype(float, "C")
        for key, column in parts.items()
        if isinstance(key, tuple) and key[0] == name
    }
