"""Grows the tree of a certificate, depth first. Every bound is the checker's own, so a tree that is
finished here is accepted there. What is searched for is only the hints and the splits."""

from collections.abc import Collection
from typing import Any, NamedTuple, final

import numpy as np

from glassfold.verification.certificates.branching import choose_splits, cuts_of_small_trees
from glassfold.verification.certificates.cases import Plan, Planner
from glassfold.verification.certificates.hints import (
    Attempt,
    Hints,
    attempt,
    closing_slopes,
    stored,
)
from glassfold.verification.clock import Clock
from glassfold_check.kernel.intervals import Bools, Box, Floats, Ints
from glassfold_check.kernel.parts import Parts
from glassfold_check.kernel.trees import (
    AGAIN,
    EACH,
    LEAF,
    SPLIT,
    UNBOUNDED,
    Case,
    Tree,
    each_point,
    halves,
    hinted_bound,
    start,
    take,
)
from glassfold_check.reading import Rejected
from glassfold_check.tables.changes import Change

_DEEPEST, _MOST_NODES, _MOST_HINTS = 200, 2**20, 2**24
_FEW_POINTS, _FEW_NEAR = 64, 1024  # that are listed; and if a budget rules out most of the box
_MARGINS_TRIED = 3
# An effort on a batch costs 1, and earns so much if it closes every part. Each batch adds a little.
_FIRST_CREDIT, _WORTH, _RETRIED = 12.0, 6.0, 0.1


class Found(NamedTuple):
    """A tree, with the root that each node comes from, and which roots are wholly closed."""

    tree: Tree
    roots: Ints
    is_closed: Bools

    def of(self, is_kept: Bools) -> Tree:
        """Return the tree of only some of the roots."""
        tree, is_in = self.tree, is_kept[self.roots]
        counts, numbers = np.diff(tree.ends, prepend=0), (np.cumsum(is_in) - 1).astype(np.int32)
        own = (each[is_in] for each in (*tree[:4], numbers[tree.children]))
        ends, has = counts[is_in].cumsum().astype(np.int32), is_in.repeat(counts)
        return Tree._make([*own, ends, tree.places[has], tree.hints[has]])


@final
class _Search:
    def __init__(self, case: Case, clock: Clock, most_nodes: float, is_hard: bool) -> None:
        self.case, self.clock, self.most_nodes = case, clock, min(most_nodes, _MOST_NODES)
        count, self.hint_count = len(case.roots.lower), 0
        # The fields of each node, and what the search remembers of it.
        self.kinds, self.ids, self.children = ([0] * count for _ in range(3))
        self.cuts, self.roots, self.depths = [0.0] * count, [*range(count)], [0] * count
        self.margins = [0] * count
        self.hints, self.plans = dict[int, tuple[Ints, Floats]](), dict[int, Plan]()
        self.credit = dict.fromkeys(("margins", "slopes"), _FIRST_CREDIT)
        self.is_failed, self.next_test = np.zeros(count, bool), 64 * count
        # A margin is a limited value less its upper limit, or its lower limit less the value.
        self.which, sides = np.nonzero(np.isfinite([case.limits.upper[0], case.limits.lower[0]]).T)
        self.signs, ends = 1.0 - 2 * sides, np.array([case.limits.upper, case.limits.lower])
        self.limits = np.broadcast_to(ends[sides, :, self.which].T, (count, len(sides)))
        # For a change, intervals are nearly as good after the first layer, and far quicker.
        self.layers = 1 if any(isinstance(node, Change) for node in case.graph.nodes) else 100
        self.tightens = [self.layers * is_hard] * count
        self.planner = Planner(case.graph, case.ids[self.which], self.signs)

    def _bear(self, nodes: Ints, kind: int, tightens: Ints | int) -> Ints:
        """Give some nodes their children, and return the first child of each."""
        count = 1 + (kind == SPLIT)
        firsts = len(self.kinds) + count * np.arange(len(nodes))
        wishes = np.broadcast_to(tightens, len(nodes))
        for node, first, wish in zip(nodes.tolist(), firsts.tolist(), wishes.tolist(), strict=True):
            self.kinds[node], self.children[node] = kind, first
            fields: tuple[list[Any], ...] = (
                self.kinds,
                self.ids,
                self.children,
                self.cuts,
                self.tightens,
                self.roots,
                self.depths,
                self.margins,
            )
            own = LEAF, 0, 0, 0.0, wish, self.roots[node], self.depths[node] + 1, self.margins[node]
            for field, value in zip(fields, own, strict=True):
                field.extend([value] * count)
        return firsts

    def _of(self, field: list[int], parts: Parts) -> Ints:
        return np.array([field[node] for node in parts.tags.tolist()], int)

    def _fail(self, parts: Parts) -> None:
        self.is_failed[self._of(self.roots, parts)] = True

    def _keep(self, nodes: Ints, hints: Hints, is_kept: Bools) -> None:
        listed = hints.listed(len(self.case.graph))
        for row in np.flatnonzero(is_kept).tolist():
            self.hints[int(nodes[row])] = listed[row]
            self.hint_count += len(listed[row][0])

    def _multipliers(self, margins: Ints) -> Floats:
        multipliers = np.zeros((len(margins), len(self.case.graph)))
        multipliers[np.arange(len(margins)), self.case.ids[self.which[margins]]] = self.signs[
            margins
        ]
        return multipliers

    def _split(self, parts: Parts, ids: Ints, cuts: Floats, tightens: Ints | int) -> list[Parts]:
        for node, value, cut in zip(parts.tags.tolist(), ids.tolist(), cuts.tolist(), strict=True):
            self.ids[node], self.cuts[node] = value, cut
        return halves(parts, ids, cuts, self._bear(parts.tags, SPLIT, tightens))

    def _split_by_plans(self, parts: Parts, plans: Collection[Plan]) -> list[Parts]:
        """Make all the splits of some plans. Only their leaves are bounded."""
        leaves, ids = list[Parts](), np.array([plan.split for plan in plans], int)
        for side, half in enumerate(self._split(parts, ids, 0.0 * ids, 0) if plans else ()):
            own = [plan.halves[side] for plan in plans]
            is_leaf = np.array([plan.split is None for plan in own])
            for node, plan in zip(half.tags.tolist(), own, strict=True):
                if plan.split is None:
                    self.plans[node] = plan
                else:
                    self.tightens[node] = UNBOUNDED
            others = [plan for plan in own if plan.split is not None]
            leaves += [half[is_leaf], *self._split_by_plans(half[~is_leaf], others)]
        return leaves

    def _follow_plans(self, parts: Parts, is_open: Bools) -> list[Parts]:
        """Take the next step of each proof by cases. The parts that have one are no longer open."""
        count, splitting, hints = len(parts.graph), list[tuple[int, Plan]](), Hints(len(parts))
        hints.blocks = {
            0: np.zeros((len(parts), count)),
            count: np.full((len(parts), count), np.nan),
        }
        charges = parts.errors + parts.graph.slack * parts.sizes
        for row in np.flatnonzero(is_open).tolist():
            node = int(parts.tags[row])
            plan = self.plans.pop(node, None)
            if plan is None and not self.tightens[node] and self.depths[node] < 24:
                plan = self.planner.plan(
                    parts.box[row], charges[row], self.limits[self.roots[node]]
                )
            if plan is not None and plan.split is not None:
                splitting.append((row, plan))
                is_open[row] = False
            elif plan is not None:
                for block, given in zip(
                    hints.blocks.values(), (plan.multipliers, plan.slopes), strict=True
                ):
                    block[row, [*(given or {})]] = stored(np.array([*(given or {}).values()]))
        if (has_hints := hints.blocks[0].any(1)).any():
            is_closed = has_hints & (hinted_bound(parts, hints).least[:, 0] > 0)
            self._keep(parts.tags, hints, is_closed)
            is_open &= ~is_closed
        children = self._split_by_plans(
            parts[[row for row, _ in splitting]], dict(splitting).values()
        )
        if is_open.any():  # a plan may be found in each of their cells
            ids, cuts = cuts_of_small_trees(parts)
            is_cut = is_open & (ids >= 0)
            is_open &= ~is_cut
            children += self._split(parts[is_cut], ids[is_cut], cuts[is_cut], 0)
        return children

    def _list_points(self, parts: Parts, is_open: Bools) -> None:
        """Close by listing each open part that has few inputs."""
        domain, inputs = parts.domain, parts.inputs
        counts = np.array(
            [domain.variables[i].count(inputs.lower[:, i], inputs.upper[:, i]) for i in domain.free]
        )
        is_few = is_open & (counts.prod(0) <= _FEW_POINTS)
        for row in (
            np.flatnonzero(is_open & ~is_few & (counts.sum(0) <= _FEW_NEAR))
            if domain.budgets
            else ()
        ):
            try:
                is_few[row] = len(domain.points(inputs[row], _FEW_NEAR)) <= _FEW_NEAR
            except Rejected:
                continue
        is_few &= counts.prod(0) > 1
        is_open &= ~is_few
        for points in each_point(few := parts[is_few], self._bear(few.tags, EACH, 0)):
            if len(points := points.within_budgets()) and (is_left := points.forward()).any():
                hints = Hints(len(points), {0: self._multipliers(self._of(self.margins, points))})
                self._keep(points.tags, hints, is_left)
                self._fail(points[is_left & ~(hinted_bound(points, hints).least[:, 0] > 0)])

    def _values_at(self, parts: Parts, last: Attempt) -> Box:
        """Bound each margin at the input where a bound is least."""
        points = last.points(parts)
        there = start(parts.graph, Box(points, points), parts.tags)
        there.forward()
        ends = there.box[:, self.case.ids[self.which]].mapped(
            lambda end: self.signs * (end - self.limits[self._of(self.roots, parts)])
        )
        return Box(np.minimum(ends.lower, ends.upper), np.maximum(ends.lower, ends.upper))

    def _fail_if_met(self, parts: Parts, last: Attempt, is_open: Bools) -> None:
        """Give up a root in which some input surely meets the case, since no split can help. This
        is tested each time that the tree has doubled."""
        domain = parts.domain
        if len(self.kinds) >= self.next_test and not (domain.budgets or domain.dependents):
            self.next_test = 2 * len(self.kinds)
            self._fail(parts[is_open & (self._values_at(parts, last).upper < 0).all(1)])

    def _pays(self, effort: str) -> bool:
        """Tell whether to spend this kind of effort on a batch: it has closed parts, or is due."""
        self.credit[effort] += _RETRIED
        return self.credit[effort] > 0

    def _close(
        self, effort: str, parts: Parts, hints: Hints, is_closed: Bools, is_open: Bools
    ) -> None:
        self.credit[effort] += _WORTH * is_closed.sum() / is_open.sum() - 1
        self._keep(parts.tags, hints, is_closed)
        is_open &= ~is_closed

    def _other_margins(self, parts: Parts, best: Attempt, is_open: Bools) -> Attempt:
        """Try any margins that might be above 0 where the last bound was least. Return the attempt
        with each part's most hopeful one."""
        margins = chosen = self._of(self.margins, parts)
        rows, hopes = np.arange(len(parts)), np.full((len(parts), len(self.signs)), np.inf)
        widths, last = parts.box[:, self.case.ids[self.which]].radius + 1e-300, best
        for _ in range(_MARGINS_TRIED):
            hopes = np.minimum(hopes, self._values_at(parts, last).centre)
            hopes[rows, chosen] = -np.inf
            if not (is_hopeful := is_open & (hopes.max(1) > 0)).any():
                break
            last = attempt(parts, self._multipliers(chosen := hopes.argmax(1)), is_hopeful)
            self._close("margins", parts, last.hints, is_hopeful & (last.least > 0), is_open)
            is_better = last.least / widths[rows, chosen] > best.least / widths[rows, margins]
            if (is_better := is_better & is_hopeful & is_open).any():
                self.credit["margins"] += is_better.mean()
                margins = np.where(is_better, chosen, margins)
                best = attempt(parts, self._multipliers(margins), is_open)
        for node, margin in zip(parts.tags.tolist(), margins.tolist(), strict=True):
            self.margins[node] = margin
        return best

    def _bound(self, parts: Parts, is_open: Bools, tries_slopes: bool) -> Attempt:
        """Close what hints can close. Return the attempt by which to clip and split the rest."""
        best = attempt(parts, self._multipliers(self._of(self.margins, parts)), is_open)
        self._keep(parts.tags, best.hints, is_closed := is_open & (best.least > 0))
        is_open &= ~is_closed
        if len(self.signs) > 1 and is_open.any() and self._pays("margins"):
            best = self._other_margins(parts, best, is_open)
        if is_open.any() and tries_slopes and self._pays("slopes"):
            self._close("slopes", parts, *closing_slopes(parts, best, is_open), is_open)
        self._keep(parts.tags, best.hints, is_open)
        return best

    def _step(self, parts: Parts, tightens: int) -> list[Parts]:
        """Make one node of the tree for each part, and return the parts of their children."""
        if not len(parts := parts.within_budgets()):
            return []
        if not (is_open := parts.forward(tightens)).any():
            return []
        children = self._follow_plans(parts, is_open) if self.planner else []
        if not len(self.signs) or self.most_nodes <= 1:
            self._fail(parts[is_open])
            return children
        self._list_points(parts, is_open)
        if not is_open.any():
            return children
        # Tighter intervals come before slopes, which would then be sought again.
        best = self._bound(parts, is_open, bool(tightens) or self._of(self.depths, parts).min() > 0)
        if not is_open.any():
            return children
        self._fail_if_met(parts, best, is_open)
        choice = choose_splits(parts, best, self.case.ids)
        left = parts.clipped(best.bound, is_open)
        at = np.flatnonzero(np.isin(parts.tags, left.tags))
        ids, cuts, is_loose = (each[at] for each in choice)
        layers = self.layers * is_loose
        # A cut that clipping has passed is chosen again, and so is one made with loose intervals.
        ends, before = left.box[np.arange(len(left)), ids], parts.inputs[at]
        is_cut = ((left.inputs.lower > before.lower) | (left.inputs.upper < before.upper)).any(1)
        is_inside = (ids >= 0) & (ends.lower <= cuts) & (cuts < ends.upper)
        is_again = (is_loose & (not tightens)) | (is_cut & ~is_inside)
        is_stuck = (~is_again & ~is_inside) | (self._of(self.depths, left) >= _DEEPEST)
        self._fail(left[is_stuck])
        again, is_split = is_again & ~is_stuck, ~is_again & ~is_stuck
        children.append(
            Parts(parts.graph, left.box[again], self._bear(left.tags[again], AGAIN, layers[again]))
        )
        return children + self._split(
            left[is_split], ids[is_split], cuts[is_split], layers[is_split]
        )

    def run(self) -> None:
        width = min(self.case.width, 512)
        for roots in self.case.batches():
            waiting = [roots]
            while waiting:
                batch = take(waiting, width)
                batch = batch[~self.is_failed[self._of(self.roots, batch)]]
                is_large = (
                    len(self.kinds) > self.most_nodes * len(self.is_failed)
                    or self.hint_count > _MOST_HINTS
                )
                if self.clock.is_up or is_large or len(self.kinds) > _MOST_NODES:
                    self._fail(batch)
                    continue
                for tightens in set(self._of(self.tightens, batch).tolist()):
                    waiting += filter(
                        len, self._step(batch[self._of(self.tightens, batch) == tightens], tightens)
                    )

    def found(self) -> Found:
        counts = np.zeros(len(self.kinds), np.int32)
        counts[[*self.hints]] = [len(places) for places, _ in self.hints.values()]
        given = [self.hints[node] for node in sorted(self.hints)] or [(np.zeros(0), np.zeros(0))]
        places, hints = map(np.concatenate, zip(*given, strict=True))
        fields = (
            self.kinds,
            self.tightens,
            self.ids,
            self.cuts,
            self.children,
            counts.cumsum(),
            places,
            hints,
        )
        types = (
            "i1",
            "i1",
            "i4",
            "f8",
            "i4",
            "i4",
            "i4" if places.max(initial=0) < 2**31 else "i8",
            "f4",
        )
        return Found(Tree(*map(np.array, fields, types)), np.array(self.roots), ~self.is_failed)


def find_tree(case: Case, clock: Clock, most_nodes: float = np.inf, is_hard: bool = False) -> Found:
    """Search for a proof of one case, with at most so many nodes for each root. If it `is_hard`,
    plain intervals are not tried first."""
    search = _Search(case, clock, most_nodes, is_hard)
    with np.errstate(all="ignore"):
        search.run()
    return search.found()
