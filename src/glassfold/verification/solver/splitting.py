"""Branching on a network's inputs or on its inner values, with α,β-CROWN and PGD.

If few input entries vary, the input box is split, and the inner values are bounded anew in each
half. If many vary, that gains too little, so an inner value's range is split. A subproblem's box
bounds the input and every pre-activation, and the table of subproblems has these further columns:

    scale           for each inner value that was split, its beta's sign and the length of its steps
    rank            if subproblems have twins, the bound of the hardest twin of its parent
    (name, node)    the alphas and betas that its parent's bound ended with
"""

from dataclasses import replace
from typing import NamedTuple, final

import numpy as np

from glassfold.flat_graph.boxes import Box, least_over
from glassfold.flat_graph.graph import FlatGraph
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.bounding.alpha_crown import (
    DualResult,
    Effort,
    blend_duals,
    is_large,
    most_queries,
    optimise_dual,
    tighten_bounds,
)
from glassfold.verification.bounding.crown import Dual, RelaxedGraph
from glassfold.verification.bounding.trace import Lines
from glassfold.verification.branch_and_bound import SearchTree, Splits, Step, Strategy, box_of
from glassfold.verification.clock import Clock
from glassfold.verification.pool import Subproblems, concatenate, select
from glassfold.verification.solver import branching, pgd, step_splits
from glassfold.verification.solver.prover import Prover, pad_box
from glassfold.verification.solver.recording import Bounding
from glassfold.verification.solver.twins import Twins
from glassfold.verification.specifications import Margins

_DEEPEST_UNBOUNDED, _WHOLE_EVERY = 24, 3
_INNER_QUERIES, _WORK_OF_A_PIECE = 12, 1.5e7
_ATTACK_EVERY, _ATTACK_STEPS = 4, 20
_FIRST_ATTACK, _SAMPLES = 64, 4096  # the subproblems after which one is due, and its points
_BY_INPUTS, _BY_RELUS = Effort(work=2e9, steps=1), Effort(work=0, steps=12)
_BY_FORMS = Effort(work=1)  # too little for any back-substitution to an inner value
_MANY_BOXES, _FEW_INPUTS = 32, 2
_STEPS_IN_BULK = 4  # on the slopes, where a batch is so large that Python's share is small
_FAR = 4, 16  # a bound that loses so many times the room for it needs one more split, or two
_BY_CURVES, _A_TRIAL = Effort(work=0, steps=6), Effort(work=0)


class SplitScores(NamedTuple):
    """The data for choosing where to split each subproblem, from the CROWN bound that came closest
    to proving it. The first three fields are the scores from `branching.split_costs`."""

    possible: Floats
    actual: Floats
    sizes: Floats
    solution: Floats
    slopes: Floats  # in the input
    enough: Floats

    def of(self, parts: Ints) -> "SplitScores":
        return SplitScores(*(column[parts] for column in self))


@final
class NetworkSplitting(Strategy):
    gives_up = True

    def __init__(self, prover: Prover, graph: FlatGraph, rows: Ints, by_inputs: bool) -> None:
        self.problem = self.prover = prover
        self.graph, self.rows, self.by_inputs = graph, rows, by_inputs
        most = most_queries(graph) / max(prover.margins, _INNER_QUERIES * by_inputs)
        self.width = max(1, int(min(most, _WORK_OF_A_PIECE / graph.work)))
        self.entries, self.memory_share = graph.site_entries, len(rows) / len(prover.region)
        # The two ends of a range lie in different parts of the region.
        self.has_twins = by_inputs and prover.clauses > 1 and not prover.has_ranges
        self.effort = _BY_INPUTS if by_inputs else _BY_CURVES if graph.is_smooth else _BY_RELUS
        # In many boxes with so few free inputs, a split costs far less than CROWN's inner bounds.
        # A certificate cannot hold those linear forms.
        is_long = by_inputs and not prover.recorder and len(rows) >= _MANY_BOXES and is_large(graph)
        outer = prover.region.outer
        if is_long and np.median(outer[rows].is_wide(graph.dtype).sum(1)) <= _FEW_INPUTS:
            self.effort, self.width = _BY_FORMS, max(1, int(most_queries(graph) / 2))

    def roots(self, rows: Ints) -> Subproblems:
        known = pad_box(self.prover.known_of(self.graph, rows), self.entries)
        roots: Subproblems = {"lower": known.lower, "upper": known.upper}
        if not self.by_inputs:
            roots["scale"] = np.zeros(known.lower.shape, np.float32)
        if self.has_twins:
            roots["rank"] = np.full(len(rows), -np.inf)
        return roots

    def order(self, tree: SearchTree, slots: Ints, aims: Floats) -> Ints:
        """Put first the subproblems with the lowest bounds, taking turns among the input boxes and
        the claim's clauses (conditions). Twins stay side by side."""
        if self.has_twins:
            columns = tree.pool.columns
            corners = columns["lower"][slots, : self.graph.inputs].sum(1)
            return slots[np.lexsort((corners, columns["rank"][slots]))]
        goal = np.ravel_multi_index(tree.goals_of(slots), aims.shape)
        keys = tree.pool.columns["bound"][slots]
        if goal.min() < goal.max():
            order = np.lexsort((keys, goal))
            slots, goal = slots[order], goal[order]
            ranks = np.arange(len(goal)) - goal.searchsorted(goal)
            keys = ranks + self.prover.random.random(len(goal))
        return slots[np.argpartition(keys, self.cores * self.width)]

    def try_candidates(self, candidates: Subproblems) -> None:
        columns = (candidates[name] for name in ("row", "clause", "value", "point"))
        self.prover.try_points(self.graph, *columns)

    def is_attack_due(self, tree: SearchTree, can_branch: bool) -> bool:
        is_turn = tree.branchings >= _ATTACK_EVERY * (tree.attacks + 1)
        is_turn |= self.by_inputs and tree.created >= _FIRST_ATTACK << tree.attacks
        return is_turn and bool(self.prover.is_undecided[self.rows].any())

    def attack(self, tree: SearchTree, is_wanted: Bools, clock: Clock) -> None:
        """Run PGD in some of the subproblems with the lowest bounds, to find a counterexample.
        If few inputs vary, that takes turns with sampling the whole boxes."""
        prover = self.prover
        if self.by_inputs and not tree.attacks % 2:
            prover.try_samples(self.graph, self.rows, _SAMPLES)
        elif len(
            slots := tree.next_slots(prover.is_undecided[self.rows], prover.needed[self.rows])
        ):
            chosen = prover.random.choice(slots, max(len(slots) // 4, min(16, self.width)))
            parts = select(tree.pool.columns, chosen)
            box = box_of(parts)[:, : self.graph.inputs]
            prover.search(self.graph, parts["row"], parts["clause"], box, _ATTACK_STEPS)

    def branch(self, parents: Subproblems, enough: Floats, clock: Clock) -> list[Step]:
        parts, rows = parents, parents["row"]
        prover, graph = self.prover, self.graph
        margins = all_margins = prover.margins_of(parts["row"], parts["clause"])
        box = box_of(parts)[:, : graph.inputs]
        effort = replace(self.effort, is_recorded=prover.recorder is not None)
        twins, steps = Twins.of(box_of(parts)) if self.has_twins else None, effort.steps
        relaxed = self._relax(box_of(parts), effort, twins)
        chosen = np.indices(margins.constants.shape)[1]
        if self.by_inputs and steps and 4 * len(rows) >= self.width:
            chosen, steps = _most_promising(relaxed, margins), _STEPS_IN_BULK
            margins = Margins(*(part[np.arange(len(rows))[:, None], chosen] for part in margins))
        result, least = self._bound(relaxed, parts, margins, enough, steps)
        linear = result.last.least + margins.constants.T
        slopes = result.last.concretised.get(0, np.zeros((*linear.shape, graph.inputs)))
        scores = self._score(relaxed, result, linear.argmax(0), slopes, enough)
        corners = prover.region.nearest_inputs(box.corner(scores.slopes), parts["row"])
        values = pgd.margins_at(graph.evaluate(corners), *all_margins).max(1)

        known, cut, room = relaxed.known, box, enough - linear
        bound = np.fmax(parts["bound"], least)
        losses = (values - bound) / (values - enough)
        if twins:
            hardest = twins.hardest(bound - enough)
            scores, losses = scores.of(hardest), losses[hardest]
            parts = parts | {"rank": (bound - enough)[hardest]}
            room[:, twins.are_several(~prover.holds(bound, enough))] = np.inf  # none is clipped
        is_closed = prover.holds(least, enough)
        is_clipped = np.logical_and((room < np.inf).any(0), self.by_inputs)
        evidence = self._evidence(parts, relaxed, result, (margins, chosen), is_closed, is_clipped)
        if self.by_inputs:
            cut = prover.region.domain.round_inward(
                branching.clip_box(box, slopes, room, graph.dtype)
            )
        else:
            parts = parts | _columns(result.dual)
        known.lower[:, : graph.inputs], known.upper[:, : graph.inputs] = cut.lower, cut.upper
        # What is clipped off has a bound past enough.
        past = np.nextafter(enough, np.inf) if prover.is_strict else enough
        is_cut = ((cut.lower > box.lower) | (cut.upper < box.upper)).any(1)
        is_gone = (cut.lower > cut.upper).any(1)
        settled = np.where(is_cut, np.maximum(past, bound), np.inf)
        left, whole = (b.upper - b.lower + prover.region.domain.is_whole for b in (cut, box))
        share = parts["share"] * np.where(whole > 0, left / whole, 1).prod(1)
        parts = parts | {"lower": known.lower, "upper": known.upper, "bound": bound, "share": share}

        is_open = ~prover.holds(bound, enough) & ~is_gone
        at = np.flatnonzero(is_open & ((bound > -np.inf) | (parts["depth"] < _DEEPEST_UNBOUNDED)))
        positions, points = self._choose_splits(select(parts, at), scores.of(at))
        can_split = positions >= 0
        at, positions, points = at[can_split], positions[can_split], points[can_split]
        halves = self._split(select(parts, at), positions, points, scores.sizes[at])
        if self.by_inputs:
            halves, further = self._split_further(halves, np.tile(at, 2), scores, losses)
            evidence = evidence and evidence._replace(further=further)
        is_kept = np.isin(np.arange(len(bound)), at)
        # What was clipped down to one point cannot be split, but its next bound is closer.
        if (is_again := is_open & is_cut & ~is_kept).any():
            halves, is_kept = concatenate(halves, select(parts, is_again)), is_kept | is_again
        settled = np.where(is_kept | is_gone, settled, bound)
        lost, splits = (
            np.where(is_open & ~is_kept, share, 0),
            Splits(parts["id"][at], positions, points),
        )
        candidates: Subproblems = {
            "row": rows,
            "clause": parts["clause"],
            "point": corners,
            "value": values,
        }
        return [Step(parents, halves, settled, lost, candidates, splits, evidence)]

    def _evidence(
        self,
        parts: Subproblems,
        relaxed: RelaxedGraph,
        result: DualResult,
        bounded: tuple[Margins, Ints],
        is_closed: Bools,
        is_clipped: Bools,
    ) -> Bounding | None:
        """Encode the best bound of each subproblem that is closed, and those that clip the others.
        `bounded` has the margins that were bounded, and which of their clauses' they are."""
        if not (self.prover.recorder and relaxed.trace):
            return None
        margins, chosen = bounded
        a, constants = margins.coefficients.swapaxes(0, 1), margins.constants.T
        bounds = np.fmax(result.least, least_over(relaxed.boxes[-1], a)) + constants
        each = np.indices(bounds.shape)[0]
        is_needed = np.where(is_closed, each == bounds.argmax(0), is_clipped)
        dual, betas = blend_duals(is_closed, result.best, result.dual), None
        slopes = relaxed.relu_slopes(dual, len(a))
        if dual.betas:
            betas = np.zeros_like(slopes)
            for i, beta in dual.betas.items():
                betas[..., self.graph.sites[i].entries] = beta
        relaxed.trace.lines = [
            Lines(np.where(is_needed, parts["clause"], -1), chosen.T, slopes, betas)
        ]
        return self.prover.recorder.bounding(relaxed, parts["row"], self.by_inputs, self.by_inputs)

    def record(self, step: Step) -> None:
        if self.prover.recorder:
            self.prover.recorder.add(step)

    def _relax(self, known: Box, effort: Effort, twins: Twins | None = None) -> RelaxedGraph:
        if twins and len(twins.firsts) < len(twins.groups):
            shared = self._relax(known[twins.firsts], effort)
            relaxed = self._relax(shared.known[twins.groups], Effort(work=0))
            if trace := shared.trace:
                ends = {i: each[twins.groups] for i, each in trace.ends.items()}
                relaxed.trace = replace(trace, ends=ends)
            return relaxed
        sets = self.prover.region.domain.sets
        return tighten_bounds(self.graph, known, sets, effort, self.prover.clock)

    def _bound(
        self,
        relaxed: RelaxedGraph,
        parts: Subproblems,
        margins: Margins,
        enough: Floats,
        steps: int,
    ) -> tuple[DualResult, Floats]:
        graph = self.graph
        a, constants = margins.coefficients.swapaxes(0, 1), margins.constants.T
        warm, scales, is_empty = None, {}, relaxed.is_empty()
        if not self.by_inputs:
            scales = {i: parts["scale"][:, site.entries] for i, site in graph.sites.items()}
            scales = {i: scale for i, scale in scales.items() if scale.any()}
            kept = _from_columns(parts, "beta")
            betas = {i: kept.get(i, np.zeros((len(a), *s.shape))) for i, s in scales.items()}
            warm = Dual(_from_columns(parts, "alpha"), betas)

        def is_enough(least: Floats) -> bool:
            return bool((((least + constants).max(0) > enough) | is_empty).all())

        query = relaxed.query(len(graph.nodes) - 1, a)
        result = optimise_dual(relaxed, query, steps, is_enough, warm, scales)
        least = np.maximum(result.least, least_over(relaxed.boxes[-1], a)) + constants
        return result, np.where(is_empty, np.inf, np.fmax.reduce(least))

    def _score(
        self, relaxed: RelaxedGraph, dual: DualResult, closest: Ints, slopes: Floats, enough: Floats
    ) -> SplitScores:
        at = closest, np.arange(len(closest))
        passed, solution = (
            {i: a[at] for i, a in by_node.items()} for by_node in (dual.last.passed, dual.solution)
        )
        known = {i: relaxed.boxes[i].centre for i in self.graph.sites} | solution
        sites = [known[i] for i in self.graph.sites]
        finite = np.where(np.isfinite(slopes[at]), slopes[at], 0)
        possible, actual, sizes = branching.split_costs(relaxed, passed, solution)
        return SplitScores(possible, actual, sizes, np.hstack(sites), finite, enough)

    def _choose_splits(self, parts: Subproblems, scores: SplitScores) -> tuple[Ints, Floats]:
        """Choose the input entry or intermediate value on which to split each subproblem, or −1 if
        it has none, and the split point."""
        known, is_whole = box_of(parts), self.prover.region.domain.is_whole
        positions: Ints = np.full(len(scores.enough), -1)
        points: Floats = np.zeros(len(positions))
        ends = known[:, : self.graph.inputs]
        is_due = is_whole & self._due_whole(
            ends, scores.solution[:, : self.graph.inputs], parts["depth"]
        )
        may_split = is_due | ~is_due.any(1, keepdims=True)
        if not self.by_inputs and len(at := np.flatnonzero(~is_due.any(1))):
            positions[at], points[at] = self._inner_choice(select(parts, at), scores.of(at))
        if self.graph.steps:
            due = step_splits.due_steps(self.graph, parts, scores.possible)
            has_turn = (due >= 0) & ((positions < 0) | (parts["depth"] % 4 == 3))
            positions = np.where(has_turn, due, positions)
        if len(rest := np.flatnonzero(positions < 0)):
            box = ends[rest]
            middles = np.where(is_whole, np.floor(box.centre), box.centre.astype(self.graph.dtype))
            can_split = (middles < box.upper) & (middles + is_whole > box.lower) & may_split[rest]
            gains = branching.input_gains(
                self.graph, box, known[rest], scores.possible[rest], scores.slopes[rest]
            )
            # Tokens go first: they have few values, and each split removes some for good.
            best = np.where(can_split, np.where(self.graph.is_token, np.inf, gains), -1).argmax(1)
            positions[rest] = np.where(can_split.any(1), best, -1)
            points[rest] = middles[np.arange(len(rest)), best]
        return positions, points

    def _due_whole(self, box: Box, solution: Floats, depths: Ints) -> Bools:
        """Tell which integer inputs to split before any intermediate value.

        An input is chosen if the relaxed problem's solution lies strictly inside its range, as in
        integer programming. Every few levels of the search, all that still vary are chosen, so that
        a region of finitely many inputs is always decided.
        """
        is_between = (box.lower < solution) & (solution < box.upper)
        has_turn = (depths[:, None] % _WHOLE_EVERY == _WHOLE_EVERY - 1) & (box.lower < box.upper)
        return (is_between | has_turn) & (not self.by_inputs)

    def _inner_choice(self, parts: Subproblems, scores: SplitScores) -> tuple[Ints, Floats]:
        """Return, for each subproblem, the index of the intermediate value to split (or −1) and the
        split point. In a ReLU network the best few splits are tried out first, as in filtered smart
        branching (FSB). In other networks such trials cost more than they save."""
        known, graph, each = box_of(parts), self.graph, np.arange(len(scores.enough))
        is_wide = known.radius > 1e-6 * known.magnitude
        ranked = [np.where(is_wide, scores.actual, 0), np.where(is_wide, scores.possible, 0)]
        candidates, gains = [], []
        for cost in [ranked[i] for i in ((0,) if graph.is_smooth else (0, 1, 0, 1))]:
            candidates.append(best := cost.argmax(1))
            gains.append(np.where(best < graph.inputs, 0, cost[each, best]))
            ranked[0][each, best] = ranked[1][each, best] = 0
        positions, gain = np.stack(candidates, 1), np.stack(gains, 1)
        points = branching.inner_points(graph, known, scores.solution, positions)
        can_split = gain > 0
        if len(candidates) > 1:
            margins = self.prover.margins_of(np.tile(parts["row"], 2), np.tile(parts["clause"], 2))
            for k in np.flatnonzero(can_split.any(0)):
                tried = self._split(parts, positions[:, k], points[:, k], scores.sizes)
                relaxed, enough = self._relax(box_of(tried), _A_TRIAL), np.tile(scores.enough, 2)
                least = self._bound(relaxed, tried, margins, enough, _A_TRIAL.steps)[1]
                gain[:, k] = np.nan_to_num(least.reshape(2, -1).mean(0))
        best = np.where(can_split, gain, -np.inf).argmax(1)
        return np.where(can_split[each, best], positions[each, best], -1), points[each, best]

    def _split_further(
        self, parts: Subproblems, parents: Ints, scores: SplitScores, losses: Floats
    ) -> tuple[Subproblems, list[Splits]]:
        """Split again, with no bound in between, the halves that are very unlikely to be proved.

        `scores` and `losses` are by parent. A loss is how far the bound lies below a value of the
        clause, as a multiple of how far it may. Each round's splits are returned too, with the
        places that their subproblems then had.
        """
        rounds = []
        for limit in _FAR:
            if not len(at := np.flatnonzero(losses[parents] > limit)):
                break
            positions, points = self._choose_splits(select(parts, at), scores.of(parents[at]))
            can_split = positions >= 0
            at, positions, points = at[can_split], positions[can_split], points[can_split]
            halves = self._split(select(parts, at), positions, points, scores.sizes[parents[at]])
            rest = np.delete(np.arange(len(parents)), at)
            parts, parents = concatenate(select(parts, rest), halves), parents[np.r_[rest, at, at]]
            rounds.append(Splits(at, positions, points))
        return parts, rounds

    def _split(
        self, parts: Subproblems, positions: Ints, points: Floats, sizes: Floats
    ) -> Subproblems:
        """Split each subproblem in two, and return all the lower halves and then all the upper
        ones. The split point belongs to both halves, unless the entry is an integer."""
        count, domain, inputs = len(positions), self.prover.region.domain, self.graph.inputs
        halves = concatenate(parts, parts)
        below, above = (np.arange(count), positions), (np.arange(count, 2 * count), positions)
        is_input = positions < inputs
        halves["upper"][below] = points
        halves["lower"][above] = points + (is_input & domain.is_whole[positions * is_input])
        if domain.sets:
            box = domain.round_inward(box_of(halves)[:, :inputs])
            halves["lower"][:, :inputs], halves["upper"][:, :inputs] = box.lower, box.upper
        if not self.by_inputs:
            # A beta of the size of the coefficient there cancels it. A curve's split asks for less.
            scale = (
                ~is_input * np.clip(sizes[below], 1e-7, 1e30) * (0.2 if self.graph.is_smooth else 1)
            )
            halves["scale"][below], halves["scale"][above] = scale, -scale
        if self.graph.steps:
            step_splits.split_steps(self.graph, parts, halves, positions)
        return halves | {"share": halves["share"] / 2, "depth": halves["depth"] + 1}


def _most_promising(relaxed: RelaxedGraph, margins: Margins) -> Ints:
    """Return each subproblem's margin with the highest bound, since any one proves a clause."""
    if len(a := margins.coefficients.swapaxes(0, 1)) == 1:
        return np.zeros((len(margins.constants), 1), int)
    least = relaxed.crown(relaxed.query(len(relaxed.boxes) - 1, a)).least
    best = (np.maximum(least, least_over(relaxed.boxes[-1], a)) + margins.constants.T).argmax(0)
    return best[:, None]


def _columns(dual: Dual) -> Subproblems:
    """Convert α,β-CROWN's parameters to columns of the subproblem table, in float32 to save memory.
    The alphas are shrunk slightly, so that rounding cannot take their sum past 1."""
    alphas = {i: a * (1 - 2**-20) if len(a) > 1 else a for i, a in dual.alphas.items()}
    return {
        (name, i): np.moveaxis(values, -2, 0).astype(np.float32)
        for name, by_node in (("alpha", alphas), ("beta", dual.betas))
        for i, values in by_node.items()
    }


def _from_columns(parts: Subproblems, name: str) -> dict[int, Floats]:
    return {
        key[1]: np.moveaxis(column, 0, -2).astype(float, "C")
        for key, column in parts.items()
        if isinstance(key, tuple) and key[0] == name
    }
