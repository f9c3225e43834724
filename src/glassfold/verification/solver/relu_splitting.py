"""Branching on the ReLUs of a network that has no other nonlinear node, for one box of inputs.

Slopes, multipliers and splits are searched for on the condensed network, in float32. Its bounds
are only estimates. Where one is high enough, β-CROWN bounds the graph itself with those slopes and
multipliers, and only that closes a subproblem. The table of subproblems has these further columns:

    phases          for each unstable unit, 1 or −1 if it was split, by the sign that it keeps
    parameters      for each margin and unit, the slope or multiplier that the parent ended with
    estimate        the parent's estimated bound
    allowance       how far the last true bound among its ancestors fell short of the estimate
"""

from dataclasses import replace
from typing import NamedTuple, final

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.bounding import patches
from glassfold.verification.bounding.alpha_crown import Effort, tighten_bounds
from glassfold.verification.bounding.condensed import SINGLE, Condensed, Pass
from glassfold.verification.bounding.crown import Dual, RelaxedGraph
from glassfold.verification.bounding.split_relus import (
    bound_splits,
    has_only_relus,
    unstable_layers,
)
from glassfold.verification.bounding.trace import Lines, Trace
from glassfold.verification.bounding.unstable_units import Round, tighten_units
from glassfold.verification.branch_and_bound import (
    SearchTree,
    Splits,
    Step,
    Strategy,
    branch_and_bound,
)
from glassfold.verification.clock import Clock, split_range
from glassfold.verification.pool import Subproblems, concatenate, select
from glassfold.verification.solver import pgd
from glassfold.verification.solver.prover import Prover
from glassfold.verification.solver.recording import Bounding, Recorder

_MOST_ROWS, _MOST_WEIGHTS = 32, 2**26  # more rows are better bounded together
_LARGEST = 1e15  # of a bound, so that float32 can multiply two
_ROUNDS = Round(0.7, 3, 5e9), Round(0.99, 12, 5e10)  # the second only if splits seem needed
_STEPS, _ROOT_STEPS, _LAST_STEPS = 8, 32, 128
_TRIED = 0, 1, 2, 0, 1, 2, 0, 1  # the score that proposes each split that is tried out
_ATTACK_SHARE, _ATTACK_STARTS, _ATTACK_STEPS = 0.08, 16, 20
_WORK_ON_CORNERS = 1e6


def split_relus(prover: Prover) -> None:
    """Decide what this strategy can. A recorded proof cannot hold a tree that is left unfinished,
    so then it is undone unless it leaves nothing open."""
    proved, undo = prover.proved.copy(), prover.recorder.checkpoint() if prover.recorder else None
    branch_and_bound(relu_trees(prover), prover.clock, spare_steps=0)
    prover.clock.check()
    if undo and prover.is_undecided.any():
        undo()
        prover.proved = proved


def relu_trees(prover: Prover) -> list[SearchTree]:
    """Return a search for each undecided row that this strategy suits."""
    is_open, domain, trees = np.any(prover.is_undecided, axis=1), prover.region.domain, []
    if prover.has_ranges or domain.is_whole.any() or domain.sets or is_open.sum() > _MOST_ROWS:
        return []
    for graph, rows in prover.graphs:
        for row in rows[is_open[rows]].tolist() if has_only_relus(graph) else ():
            known = prover.known_of(graph, np.array([row]))
            relaxed = tighten_bounds(graph, known, {}, Effort(work=0), prover.clock)
            box = relaxed.known[0]
            unread = patches.unread(
                graph, prover.outputs_read(np.array([row]), prover.is_undecided)
            )
            units = unstable_layers(relaxed, unread)[-1].units.stop
            sums = units + prover.is_undecided[row].sum() * prover.margins
            fits = sums * (units + graph.inputs) * is_open.sum() <= _MOST_WEIGHTS
            if units and fits and (box.magnitude < _LARGEST).all():
                trees.append(SearchTree(ReluSplitting(prover, row, relaxed, unread, is_open.sum())))
    return trees


class Bounded(NamedTuple):
    """For each of some subproblems, the margin that came closest to proving it. Arrays are units ×
    subproblems."""

    goals: Ints
    phases: Floats
    parameters: Floats
    last: Pass

    def of(self, at: Ints) -> "Bounded":
        last = Pass(*(each[..., at] for each in self.last))
        return Bounded(self.goals[at], self.phases[:, at], self.parameters[:, at], last)


@final
class ReluSplitting(Strategy):
    """A *goal* here is one margin of one of the row's undecided clauses."""

    gives_up = True

    def __init__(
        self, prover: Prover, row: int, relaxed: RelaxedGraph, unread: dict[int, Bools], rows: int
    ) -> None:
        self.problem = self.prover = prover
        self.graph, self.rows, self.memory_share = relaxed.graph, np.array([row]), 1 / rows
        self.clauses = np.flatnonzero(prover.is_undecided[row])
        goals, self.constants = prover.margins_of(self.rows.repeat(len(self.clauses)), self.clauses)
        self.goals = goals.reshape(-1, self.graph.outputs)
        self.condensed = Condensed(relaxed, unstable_layers(relaxed, unread), self.goals)
        self.entries = self.condensed.units
        self.width = max(1, self.condensed.most_queries // prover.margins)
        self.positions = np.hstack(  # of the units, among the entries of all the sites
            [self.graph.sites[x.site].entries.start + x.entries for x in self.condensed.layers]
        )
        self.relaxed, observer = relaxed, self._record_ends if prover.recorder else None
        for effort in _ROUNDS:
            if not self._roots_seem_proved():
                effort = effort._replace(work=effort.work / rows)
                self.relaxed = tighten_units(self.relaxed, self.condensed, effort, observer)

    def _roots_seem_proved(self) -> bool:
        rows = self.rows.repeat(len(self.clauses))
        roots = self.roots(rows) | {"clause": self.clauses, "depth": np.zeros(len(rows), int)}
        aims = self.prover.enough[rows, self.clauses]
        return bool((self._estimate(roots, aims)[0]["estimate"] > aims).all())

    def roots(self, rows: Ints) -> Subproblems:
        slopes = self.condensed.usual_slopes[:, 0]
        return {
            "phases": np.zeros((len(rows), self.entries), np.int8),
            "parameters": np.tile(slopes, (len(rows), self.prover.margins, 1)),
            "estimate": np.zeros(len(rows)),
            "allowance": np.zeros(len(rows)),
        }

    def order(self, tree: SearchTree, slots: Ints, aims: Floats) -> Ints:
        """Put first the lowest estimates, where a counterexample is likeliest."""
        return slots[np.argpartition(tree.pool.columns["estimate"][slots], self.cores * self.width)]

    def try_candidates(self, candidates: Subproblems) -> None:
        columns = (candidates[name] for name in ("row", "clause", "value", "point"))
        self.prover.try_points(self.graph, *columns)

    def is_attack_due(self, tree: SearchTree, can_branch: bool) -> bool:
        is_turn = tree.attack_seconds < _ATTACK_SHARE * tree.branching_seconds
        return can_branch and is_turn and tree.branchings >= 16

    def attack(self, tree: SearchTree, is_wanted: Bools, clock: Clock) -> None:
        prover = self.prover
        starts = int(np.clip(1e8 / self.graph.work, 2, _ATTACK_STARTS))
        clauses = prover.random.choice(np.flatnonzero(is_wanted[0]), starts)
        rows = self.rows.repeat(starts)
        prover.search(self.graph, rows, clauses, prover.region.inner[rows], _ATTACK_STEPS)

    def branch(self, parents: Subproblems, enough: Floats, clock: Clock) -> list[Step]:
        aims = enough + parents["allowance"]
        parts, bounded = self._estimate(parents, aims)
        least, at = np.full(len(aims), -np.inf), np.flatnonzero(parts["estimate"] > aims)
        if len(at):
            least[at] = self._bound(bounded.of(at))
        shortfall = np.where(np.isfinite(least), parts["estimate"] - least, parts["allowance"])
        parts |= {"bound": (bound := np.fmax(parts["bound"], least)), "allowance": shortfall}

        is_open = ~self.prover.holds(bound, enough)
        is_split = is_open & self._is_free(bounded.phases).any(0)
        at = np.flatnonzero(is_split)
        units, betas = self._choose(bounded.of(at))
        halves = concatenate(*[select(parts, at)] * 2)
        each, twice = np.arange(2 * len(at)), np.tile(units, 2)
        halves["phases"][each, twice] = np.repeat([-1, 1], len(at))
        halves["parameters"][each, :, twice] = betas[:, None]
        halves |= {"share": halves["share"] / 2, "depth": halves["depth"] + 1}

        settled, lost = np.where(is_split, np.inf, bound), parts["share"] * (is_open & ~is_split)
        splits = Splits(parts["id"][at], self.positions[units], np.zeros(len(at)))
        step = Step(parents, halves, settled, lost, self._corners(parts, bounded), splits)
        if (recorder := self.prover.recorder) and len(at := np.flatnonzero(~is_open)):
            step = step._replace(evidence=self._leaves(recorder, at, bounded.of(at)))
        return [step]

    def _leaves(self, recorder: Recorder, at: Ints, bounded: Bounded) -> Bounding:
        """Encode the bounds that close the subproblems `at`."""
        known, (places, margins) = self.relaxed.known, np.divmod(bounded.goals, self.prover.margins)
        phases, slopes, betas = np.zeros((3, len(at), self.graph.site_entries), SINGLE)
        phases[:, self.positions], own = bounded.phases.T, bounded.parameters.T
        slopes[:] = usual = np.where(phases == 0, known.upper > -known.lower, phases > 0)
        slopes[:, self.positions] = own.clip(0, 1)
        betas[:, self.positions] = -bounded.phases.T * np.maximum(own, 0)
        lines = Lines(self.clauses[places][None], margins[None], slopes[None], betas[None])
        is_free = (known.lower < 0) & (known.upper > 0) & (phases == 0)
        content = recorder.encode(
            Trace(lines=[lines]), self.rows.repeat(len(at)), usual, is_free, False
        )
        return Bounding(content, queries=1, narrows=False, leaves=at)

    def _record_ends(
        self, relaxed: RelaxedGraph, site: int, entries: Ints, box: Box, own: Floats
    ) -> None:
        old, ends = (
            relaxed.boxes[site][0, entries],
            np.append(entries, entries + self.graph.nodes[site].size),
        )
        is_tighter = np.zeros((1, 2 * self.graph.nodes[site].size), bool)
        is_tighter[0, ends] = np.append(box.lower > old.lower, box.upper < old.upper)
        slopes = relaxed.relu_slopes(Dual({}, {}), len(ends))
        slopes[:, 0, self.positions[: own.shape[1]]] = own.clip(0, 1)
        trace = Trace({site: is_tighter}, {site: [(ends[:, None], slopes)]})
        if recorder := self.prover.recorder:
            recorder.at_roots(
                self.rows, recorder.bounding(replace(relaxed, trace=trace), self.rows, True)
            )

    def record(self, step: Step) -> None:
        if self.prover.recorder:
            self.prover.recorder.add(step)

    def _is_free(self, phases: Floats) -> Bools:
        return (phases == 0) & (self.condensed.height > 0)

    def _seeds(self, goals: Ints) -> Floats:
        return self.condensed.seeds(self.entries + goals)

    def _estimate(self, parts: Subproblems, aims: Floats) -> tuple[Subproblems, Bounded]:
        """Optimise each margin's slopes and multipliers on the condensed network."""
        count, margins = len(aims), self.prover.margins
        places = self.clauses.searchsorted(parts["clause"])
        goals, constants = (
            (places[:, None] * margins + range(margins)).ravel(),
            self.constants[places],
        )
        phases = parts["phases"].repeat(margins, 0).T.astype(SINGLE, "C")
        parameters = parts["parameters"].reshape(len(goals), -1).T.copy()

        def is_enough(least: Floats) -> bool:
            return bool(((least.reshape(count, -1) + constants).max(1) > aims).all())

        steps = _STEPS if parts["depth"].any() else _ROOT_STEPS
        if not self._is_free(phases).any(0).all():  # one cannot be split, so it must be proved now
            steps = _LAST_STEPS
        least, parameters, last = self.condensed.ascend(
            self._seeds(goals), phases, parameters, steps, is_enough
        )
        estimates = least.reshape(count, -1) + constants
        columns = {
            "parameters": parameters.T.reshape(count, margins, -1),
            "estimate": estimates.max(1),
        }
        bounded = Bounded(goals, phases, parameters, last)
        if margins > 1:
            bounded = bounded.of(np.arange(count) * margins + estimates.argmax(1))
        return parts | columns, bounded

    def _bound(self, bounded: Bounded) -> Floats:
        """Return true lower bounds, from the graph itself."""
        relaxed, (goals, phases, parameters, _), bounds = self.relaxed, bounded, []
        for piece in split_range(len(goals), patches.queries_at_once(self.graph), np.inf):
            query = relaxed.query(len(self.graph.nodes) - 1, self.goals[goals[piece], None])
            own = phases.T[piece], parameters.T[piece]
            bounds.append(bound_splits(relaxed, self.condensed.layers, query, *own))
        return np.hstack(bounds) + self.constants.ravel()[goals]

    def _corners(self, parts: Subproblems, bounded: Bounded) -> Subproblems:
        """Try the inputs at which the lowest bounds are reached."""
        worst = np.argsort(parts["estimate"])[: max(1, int(_WORK_ON_CORNERS / self.graph.work))]
        goals, phases, parameters, _ = bounded.of(worst)
        corners = self.condensed.corners(
            self.condensed.lines(self._seeds(goals), phases, parameters)
        )
        rows, clauses = parts["row"][worst], parts["clause"][worst]
        points = self.prover.region.nearest_inputs(corners, rows)
        margins = pgd.margins_at(
            self.graph.evaluate(points), *self.prover.margins_of(rows, clauses)
        )
        return {"row": rows, "clause": clauses, "point": points, "value": margins.max(1)}

    def _choose(self, bounded: Bounded) -> tuple[Ints, Floats]:
        """Return the unit on which to split each subproblem, and the multiplier with which each
        lower and then each upper half starts. The best few by three scores are tried out (FSB)."""
        condensed, (goals, phases, parameters, last) = self.condensed, bounded
        if not (count := len(goals)):
            return goals, np.zeros(0)
        each, both = np.arange(count), np.arange(2 * count)
        shares, force = last.point * condensed.per_width, condensed.force(last)
        # What a unit's chord may cost the bound (BaBSR); what it costs at the relaxed solution; and
        # what the half that leaves out that solution may gain, if its multiplier pushes hard.
        possible = (last.rising / 100 - last.falling) * condensed.height
        gap = condensed.chord * last.point + condensed.height - np.maximum(last.point, 0)
        actual = possible / 20 - last.falling * np.maximum(gap, 0)
        far = possible + force / 2 * shares**2 * (last.falling < 0)
        is_free = self._is_free(phases)
        scores = np.where(is_free, np.fmax([possible, actual, far], 0), -1).swapaxes(1, 2).copy()
        lines = condensed.lines(self._seeds(np.tile(goals, 2)), *np.tile([phases, parameters], 2))
        is_upper, tried = both >= count, []
        for kind in _TRIED:
            units = scores[kind].argmax(1)
            is_new = scores[kind, each, units] >= 0
            scores[:, each, units] = -1
            # These multipliers leave the unit's coefficient as it was, if any can.
            rising, slopes = last.rising[units, each], parameters[units, each]
            push = (kind == 2) * force * shares[units, each] * condensed.per_width[units, 0]
            pushes = np.maximum(np.hstack([push, -push]), 0)
            betas = np.hstack([rising * slopes, rising * (1 - slopes)]) + pushes
            at = np.tile(units, 2), both
            before = [part[at] for part in lines]
            split = is_upper, is_upper, 0 * betas, np.where(is_upper, -betas, betas)
            for part, value in zip(lines, split, strict=True):
                part[at] = value
            gains = np.nan_to_num(condensed.least(lines).reshape(2, -1).mean(0))
            for part, value in zip(lines, before, strict=True):
                part[at] = value
            tried.append((np.where(is_new, gains, -np.inf), units, betas))
        gains, units, betas = map(np.array, zip(*tried, strict=True))
        best = gains.argmax(0)
        return units[best, each], betas[np.tile(best, 2), both]
