"""Builds the steps that make a table's network keep some rules.

The functions that keep orders and ignore columns form a lattice: the greater of two such is one
too, and so is the lesser. So a network that keeps them still does after it is raised to a floor
that keeps them, and lowered to such a cap. Every step is made of maxima and minima in that way.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, final

import numpy as np

from glassfold.core.precision import Float
from glassfold.core.primitives.forest import Forest
from glassfold.core.primitives.nonlinear import Softmax
from glassfold.core.term import Network
from glassfold.core.wiring import Wire, record
from glassfold.flat_graph.boxes import round_toward
from glassfold.flat_graph.forests.trees import Trees
from glassfold.layers.shapes import concat, reduce
from glassfold.ndarrays import Bools, Floats
from glassfold.review.policy.contradictions import Bound, lowered
from glassfold.review.policy.distilling import Distilled
from glassfold.review.policy.grid import Grid, without_idle_axes
from glassfold.review.policy.rules import CLEAR, Agreement, Limit, Relation, Rule
from glassfold.tasks.outputs import threshold_log_odds
from glassfold.tasks.table.forest_inputs import LARGEST, feature_owners, forest_inputs
from glassfold.tasks.table.steps import (
    FAR,
    MOST_LOG_ODDS,
    Adjustment,
    Step,
    greatest,
    least,
    score_of,
    with_steps,
)
from glassfold.tasks.table.task import TableTask
from glassfold.verification.specifications import log_odds_room

_USED = 0.98  # the share of a tolerance that a clamp uses. The rest is for rounding
# The slopes of the lines that follow a band of probabilities, in log-odds.
_TILTS = [1.0, 1 / 3, 3.0]
_MOST_GROUPS = 4  # of regions that each get a network of their own
Keeping = Callable[[Sequence[Relation], bool], Distilled]


@final
@dataclass(frozen=True)
class Plan:
    """One way to build the rules in.

    An agreement is a clamp around the network in `others`, or if it is in `tabulated`, a floor and
    a cap at every point. With `most_amount`, a clamp is no wider than that, and has no tilt.
    `relating` is the step that keeps the relations, if it has been built before. None is needed if
    they `are_kept` by the network as it is.
    """

    task: TableTask
    rules: Sequence[Rule]
    grid: Grid
    dtype: Float
    others: Mapping[Agreement, Network]
    tabulated: Mapping[Agreement, Floats]
    most_amount: float | None = None
    relating: tuple[Step, Network] | None = None
    are_kept: bool = False

    @property
    def _outputs(self) -> int:
        return int(self.task.target.outputs)

    @cached_property
    def relations(self) -> list[Relation]:
        return [rule for rule in self.rules if isinstance(rule, Relation)]

    @cached_property
    def _far(self) -> float:
        """A number past any score, which a tree gives where its rule does not apply."""
        if self._outputs > 1:
            return 2 * MOST_LOG_ODDS if self._outputs == 2 else 2.0**30
        levels = [abs(rule.level) for rule in self.rules if isinstance(rule, Limit)]
        size = max([abs(self.task.target.mean) + self.task.target.scale, *levels])
        return float(min(FAR * 2 ** np.ceil(np.log2(size)), 2.0**120))

    @cached_property
    def bounds(self) -> list[Bound]:
        """The floors and caps, each spread along the relations."""
        return [*map(self._spread, self._unspread_bounds())]

    def _spread(self, bound: Bound) -> Bound:
        def loosen(floors: Floats, relation: Relation) -> Floats:
            if relation.amount is None and self._outputs == 2:  # only a decision spreads
                edge = bound.sign * threshold_log_odds(self.task.target)
                return self._round_up(np.where(floors > edge - CLEAR / 2, edge + CLEAR, -np.inf))
            amount = (relation.amount or 0) * (self._outputs <= 2)
            less = lowered(floors, amount * (1 - 1e-9), self._outputs == 2)
            return np.minimum(self._round_up(less + 1e-13 * np.nan_to_num(abs(less))), floors)

        table, links = self._round_up(bound.table), bound.directions(self.relations)
        return bound._replace(table=self.grid.closure(without_idle_axes(table), links, loosen))

    def _round_up(self, scores: Floats) -> Floats:
        return round_toward(np.asarray(scores), self.dtype, 1).astype(float)

    def _unspread_bounds(self) -> Iterator[Bound]:
        for rule in self.rules:
            inside = self.grid.region(rule)
            if isinstance(rule, Limit):
                floors = np.where(inside, rule.built_level, -np.inf)
                yield Bound(rule, rule.label, rule.sign, floors)
            elif isinstance(rule, Agreement) and rule in self.tabulated:
                for sign in 1, -1:
                    theirs, are_odds = sign * self.tabulated[rule], self._outputs > 1
                    floors = self.grid.gathered(lowered(theirs, 0.999 * rule.amount, are_odds))
                    yield Bound(rule, self._outputs - 1, sign, np.where(inside, floors, -np.inf))

    def crossing(self) -> tuple[Bound, Bound] | None:
        """Return a floor that is somewhere above a cap, and that cap, if there are such."""
        pairs = itertools.combinations(self.bounds, 2)
        facing = ((a, b) for a, b in pairs if a.label == b.label and a.sign != b.sign)
        return next(((a, b) for a, b in facing if np.any(a.table > -b.table)), None)

    def build(self, keeping: Keeping) -> Distilled:
        """Return a network that keeps the rules, given networks that keep relations exactly."""
        groups, relations = self._groups, [] if self.are_kept else self.relations
        everywhere = (r for r in relations if all(r in kept for kept in groups))
        base = keeping(common := [relation for relation in everywhere if not relation.amount], True)
        steps = list[tuple[Step, Adjustment | Network]]()
        if self.relating is not None:
            steps.append(self.relating)
        elif others := [relation for relation in relations if relation not in common]:
            columns = dict.fromkeys(column for relation in others for column in relation.columns)
            step = Step(tuple(dict.fromkeys(relation.claim for relation in others)), tuple(columns))
            steps.append((step, self._relating(tuple(common), base.net, keeping)))
        steps += [
            (Step((rule.claim,)), self._agreeing(rule, net))
            for rule, net in self.others.items()
            if rule in self.rules and rule not in self.tabulated
        ]
        # A step for a class would undo the order of another, so a class with an order comes last.
        bounds = sorted(self.bounds, key=lambda bound: self._has_order(bound.label))
        for claim, its_bounds in itertools.groupby(bounds, lambda bound: bound.rule.claim):
            steps.append((Step((claim,)), self._limiting([*its_bounds])))
        features = forest_inputs(self.task.layout, self.dtype)
        task = replace(base.task, steps=tuple(step for step, _ in steps))
        task = replace(task, is_exact=task.is_exact or self.dtype.itemsize > 4)
        return Distilled(task, with_steps(base.net, features, steps, self.dtype))

    def _has_order(self, label: int) -> bool:
        return any(each.direction and each.label == label for each in self.relations)

    def _looked_up(self, table: Floats, features: Wire, units: int = 1) -> Wire:
        """Return a table's number for the row, as the output of one tree."""
        tree = self.grid.tree(without_idle_axes(np.clip(table, -self._far, self._far)))
        count = len(feature_owners(self.task.layout))
        forest = Forest.of(count, *Trees.of([tree], LARGEST), np.zeros(1), self.dtype)
        value: Wire = forest(features)
        return value[[0] * units]

    @cached_property
    def _groups(self) -> dict[tuple[Relation, ...], Bools]:
        """The cells by the relations that reach them. No relation links cells of two groups."""
        links = [(relation, 0) for relation in self.relations]
        regions = (np.where(self.grid.region(Rule("", r.conditions)), 0, -np.inf) for r, _ in links)
        reached = [self.grid.closure(region, links) == 0 for region in regions]
        groups: dict[tuple[Relation, ...], Bools] = {(): self.grid.region(Rule("", ()))}
        for relation, reach in zip(self.relations, reached, strict=True):
            inside = {(*kept, relation): cells & reach for kept, cells in groups.items()}
            outside = {kept: cells & ~reach for kept, cells in groups.items()}
            groups = {kept: cells for kept, cells in (inside | outside).items() if cells.any()}
            while len(groups) > _MOST_GROUPS:  # the two with most relations keep those of both
                first, second = sorted(groups, key=len)[-2:]
                cells = groups.pop(first) | groups.pop(second)
                both = tuple(each for each in self.relations if each in first + second)
                groups[both] = cells | groups.get(both, False)
        return groups

    def _relating(
        self, common: tuple[Relation, ...], base: Network, keeping: Keeping
    ) -> Adjustment:
        """Return the step that gives each group of cells a score that keeps its relations."""

        def adjust(score: Wire, features: Wire, row: Any) -> Wire:
            scores = {id(base): score}

            @cache
            def exactly(relations: tuple[Relation, ...]) -> Wire:
                net = base if relations == common else keeping(relations, False).net
                if id(net) not in scores:
                    scores[id(net)] = score_of(net(row))
                return scores[id(net)]

            def nearly(exact: tuple[Relation, ...], loose: list[Relation], used: float) -> Wire:
                if not loose:
                    return exactly(exact)
                # A score within half the amount of one that ignores the columns moves by no more.
                half = (loose[0].amount or 0) / 2
                anchor = nearly((*exact, loose[0]), loose[1:], half)
                if half == used or anchor is exactly(exact):
                    return anchor
                low, high = self._band(anchor, half - used, _TILTS)
                return least(greatest(exactly(exact), low), high)

            each = []
            for kept, cells in self._groups.items():
                loose = sorted((r for r in kept if r.amount), key=lambda r: r.amount or 0)
                its_score = nearly(tuple(r for r in kept if not r.amount), loose, 0)
                if cells.all():
                    return its_score
                gate = self._looked_up(np.where(cells, np.inf, -np.inf), features, score.shape[0])
                each.append(least(its_score, gate))
            return greatest(*each)

        return adjust

    def _band(self, centre: Wire, amount: float, tilts: Sequence[float]) -> tuple[Wire, Wire]:
        """Return scores below and above this one, whose predictions are within `amount` of it."""
        if self._outputs != 2:
            width = _USED * amount * (2 if self._outputs > 2 else 1)
            return centre - width, centre + width
        usable = min(_USED * amount, max(amount - 1e-4, amount / 2))
        lines = [(tilt, float(log_odds_room(tilt, usable))) for tilt in tilts]
        scaled = [(centre * tilt, room) for tilt, room in lines]
        return least(*(x - room for x, room in scaled)), greatest(*(x + room for x, room in scaled))

    def _agreeing(self, rule: Agreement, other: Network) -> Adjustment:
        inside = np.where(self.grid.region(rule), np.inf, -np.inf)
        sides = (Bound(rule, self._outputs - 1, sign, inside) for sign in (1, -1))
        gates = [self.grid.closure(inside, side.directions(self.relations)) for side in sides]
        amount, tilts = rule.amount, _TILTS
        if self.most_amount is not None:
            amount, tilts = min(amount, self.most_amount), _TILTS[:1]

        def adjust(score: Wire, features: Wire, row: Any) -> Wire:
            theirs, units = score_of(other(row)), score.shape[0]
            if units > 1 and not self.relations:  # logits mean the same after any common shift
                score += reduce("mean")(theirs - score)
            low, high = self._band(theirs, amount, tilts)
            if np.any(inside < 0):
                low = least(low, self._looked_up(gates[0], features, units))
                high = greatest(high, self._looked_up(-gates[1], features, units))
            return least(greatest(score, low), high)

        return adjust

    def _limiting(self, bounds: Sequence[Bound]) -> Adjustment:
        def adjust(score: Wire, features: Wire, _: Any) -> Wire:
            for rule, label, sign, table in bounds:
                level = self._looked_up(sign * table, features)
                choose = greatest if sign > 0 else least
                if self._outputs <= 2:
                    score = choose(score, level)
                    continue
                others = score[[i for i in range(self._outputs) if i != label]]
                if isinstance(rule, Limit) and rule.is_decision and not self._has_order(label):
                    rival = greatest(*(others[[i]] for i in range(self._outputs - 1)))
                else:  # their log-sum-exp
                    rival = others[:1] - record(Softmax(others.type, 0, True), (others,))[:1]
                both = concat((score, choose(score[[label]], rival + level)))
                score = both[[-1 if i == label else i for i in range(self._outputs)]]
            return score

        return adjust
