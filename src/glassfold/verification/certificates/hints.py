"""Chooses the hints for the checker's backward pass: multipliers, slopes, prices and messages."""

from dataclasses import dataclass, field
from typing import NamedTuple, final

import numpy as np

from glassfold.verification.guarantees.bounds.pairwise import MessagePassing
from glassfold_check.kernel.domains import MISSING
from glassfold_check.kernel.intervals import Bools, Box, Floats, Ints
from glassfold_check.kernel.nodes import Activation, Affine, Max, Polyline
from glassfold_check.kernel.pairs import pair_costs
from glassfold_check.kernel.parts import BackwardPass, LowerBound, Parts
from glassfold_check.kernel.trees import first_message, first_price, lagrangian, without_pairs

_SLOPE_STEPS = 0.5, 0.35, 0.25, 0.15, 0.1
_PRICE_ROUNDS, _ZOOMS, _GRID = 4, 4, np.linspace(-1, 1, 13)


def stored(x: Floats) -> Floats:
    """Round hints as a certificate stores them."""
    return np.clip(x, -1e29, 1e29).astype(np.float32).astype(float)


@final
@dataclass
class Hints:
    """The hints of a batch of parts, as arrays by the place at which each starts."""

    count: int
    blocks: dict[int, Floats] = field(default_factory=dict)

    def __call__(self, first: int, count: int, default: float) -> Floats:
        return self.blocks.get(first, np.full((self.count, count), float(default)))

    def update(self, other: "Hints", rows: Bools, values: int) -> None:
        """Take some rows from other hints, for a graph with so many `values`."""
        for first in self.blocks.keys() | other.blocks.keys():
            given = (self.blocks | other.blocks)[first]
            both = (
                h(first, given.shape[1], np.nan if first == values else 0) for h in (other, self)
            )
            self.blocks[first] = np.where(rows[:, None], *both)

    def listed(self, values: int) -> list[tuple[Ints, Floats]]:
        """Return each part's places and hints, without those that are the default."""
        found: list[tuple[Ints, Ints, Floats]] = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
        for first, block in self.blocks.items():
            rows, places = np.nonzero(~np.isnan(block) if first == values else block)
            found.append((rows, first + places, block[rows, places]))
        rows, places, hints = map(np.concatenate, zip(*found, strict=True))
        order = np.argsort(rows, kind="stable")
        ends = rows[order].searchsorted(np.arange(1, self.count))
        return [*zip(np.split(places[order], ends), np.split(hints[order], ends), strict=True)]


class Attempt(NamedTuple):
    """A bound on a batch of parts, with what the choice of a split needs to know of it."""

    hints: Hints
    bound: LowerBound
    found: BackwardPass
    slots: dict[int, Ints]  # where each variable's cost is least
    gains: Floats  # parts × variables: what pairs and prices leave between the bound and the truth
    cuts: Floats  # parts × variables: where that is removed, or NaN

    @property
    def least(self) -> Floats:
        return np.nan_to_num(self.bound.least[:, 0], nan=-np.inf)

    def points(self, parts: Parts) -> Floats:
        points = parts.inputs.lower.copy()
        for i, slots in self.slots.items():
            points[:, i] = parts.slots(i).points[np.arange(len(parts)), slots]
        return points


def _priced(parts: Parts, bound: LowerBound, prices: Floats) -> LowerBound:
    """Add to a bound the prices of its budgets, which are parts × budgets × any number."""
    priced = LowerBound(bound.constant, dict(bound.costs), bound.pairs)
    for budget in range(len(parts.domain.budgets)):
        price, spending = prices[:, budget], parts.spending(budget)
        priced.constant = priced.constant + price * spending.constant
        for i, costs in spending.costs.items():
            priced.add(i, price[:, None] * costs)
    return priced


def _best_prices(parts: Parts, bound: LowerBound) -> Floats:
    """Maximise a bound with no pairs over the price of each budget in turn, on a shrinking grid."""
    prices, rows = np.zeros((len(parts), 2)), np.arange(len(parts))
    spread = sum(
        (np.ptp(costs[..., 0], axis=1) for costs in bound.costs.values()), 1e-30 + 0 * rows
    )
    for budget in [*range(len(parts.domain.budgets))] * len(parts.domain.budgets):
        centre, reach = np.nan_to_num(spread, posinf=1) / 100, 9.0
        for _ in range(_ZOOMS):
            tried = prices[..., None].repeat(len(_GRID), 2)
            tried[:, budget] = centre[:, None] * np.exp(reach * _GRID)
            least = np.nan_to_num(_priced(parts, bound, tried).least, nan=-np.inf)
            centre, reach = tried[rows, budget, least.argmax(1)], reach / 6
        prices[:, budget] = centre
    return stored(prices)


def _pass_messages(
    parts: Parts, bound: LowerBound, hints: Hints, is_open: Bools
) -> tuple[dict[int, Ints], Floats]:
    """Put TRW-S messages in the hints. Return good slots, and each variable's part of the gap."""
    paired = sorted({v for pair in bound.pairs for v in pair})
    costs = [(v, w, pair_costs(factors)) for (v, w), factors in bound.pairs.items()]
    chosen = {v: np.zeros(len(parts), int) for v in paired}
    gains = np.zeros(parts.inputs.lower.shape)
    messages = {
        (v, w): np.zeros((len(parts), len(parts.domain.vertices[v]))) for v, w in bound.pairs
    }
    for row in np.flatnonzero(is_open).tolist():
        counts = {v: int(np.ptp(parts.slots(v).vertices[row])) + 1 for v in paired}
        free = [v for v in paired if counts[v] > 1]
        ends = np.cumsum([0, *(counts[v] for v in free)]).tolist()
        spans = dict(zip(free, map(slice, ends, ends[1:]), strict=True))
        singles, pairs = np.zeros(ends[-1]), np.zeros((ends[-1], ends[-1]))
        for v in spans.keys() & bound.costs.keys():
            singles[spans[v]] = bound.costs[v][row, : counts[v], 0]
        for v, w, both in costs:
            block = both[row, : counts[v], : counts[w]]
            if v in spans and w in spans:
                pairs[spans[v], spans[w]], pairs[spans[w], spans[v]] = block, block.T
            elif v in spans or w in spans:
                singles[spans[v if v in spans else w]] += block.ravel()
        if not free:
            continue
        solver = MessagePassing(pairs, np.arange(len(free)).repeat(np.diff(ends)))
        kept = np.zeros((ends[-1], len(free)))
        _, slots, gains[row, free] = solver.solve(singles, kept)
        moved = solver.moved_costs(kept)
        for v, slot in zip(free, slots.tolist(), strict=True):
            chosen[v][row] = slot - spans[v].start
        for (v, w), message in messages.items():
            if v in spans and w in spans:
                message[row, parts.slots(v).vertices[row, : counts[v]]] = moved[
                    spans[v], free.index(w)
                ]
    for (v, w), message in messages.items():
        hints.blocks[first_message(parts.graph, v, w)] = stored(message)
    return chosen, gains


def _price_gaps(parts: Parts, bound: LowerBound, prices: Floats) -> tuple[Floats, Floats]:
    """At the best price, a variable is torn between a near slot and a far one. Return what a split
    between the two may gain, and where it is."""
    gains, cuts = np.zeros(parts.inputs.lower.shape), np.full(parts.inputs.lower.shape, np.nan)
    rows, spent = np.arange(len(parts)), parts.spending(0).costs
    for i, costs in _priced(parts, bound, prices[..., None] * [1.1, 0.9]).costs.items():
        if i in spent and costs.shape[1] > 1:
            (near, far), points, own = costs.argmin(1).T, parts.slots(i).points, spent[i][..., 0]
            first, last = points[rows, near], points[rows, far]
            gains[:, i] = (own[rows, far] - own[rows, near]) * prices[:, 0] / 4
            # Any change is charged, so first settle whether the variable changes.
            is_leaving = (own[rows, near] == 0) | (np.maximum(first, last) == MISSING)
            beside = np.where(last > first, first, np.nextafter(first, -np.inf))
            cuts[:, i] = np.where(
                near == far, np.nan, np.where(is_leaving, beside, first / 2 + last / 2)
            )
    return gains.clip(0), cuts


def attempt(
    parts: Parts, multipliers: Floats, is_open: Bools, slopes: Floats | None = None
) -> Attempt:
    """Bound some parts with these multipliers and slopes, and the best prices and messages."""
    graph, chosen = parts.graph, dict[int, Ints]()
    prices: Floats = np.zeros((len(parts), 2))
    slopes = np.full(multipliers.shape, np.nan) if slopes is None else slopes
    hints = Hints(len(parts), {0: multipliers, len(graph): slopes})
    found = lagrangian(parts, multipliers, slopes, prices)
    gains: Floats = np.zeros(parts.inputs.lower.shape)
    plain, cuts = without_pairs(parts, found.bound, hints), np.full(gains.shape, np.nan)
    has_budgets = bool(parts.domain.budgets)
    for _ in range(_PRICE_ROUNDS if has_budgets else 1) if found.bound.pairs else ():
        prices = _best_prices(parts, plain) if has_budgets else prices
        is_open = is_open & ~(_priced(parts, plain, prices[..., None]).least[:, 0] > 0)
        passed = Hints(len(parts))
        chosen, gains = _pass_messages(
            parts, _priced(parts, found.bound, prices[..., None]), passed, is_open
        )
        passed.blocks |= {0: multipliers, len(graph): slopes}
        hints.update(passed, is_open, len(graph))
        plain = without_pairs(parts, found.bound, hints)
    if has_budgets:
        hints.blocks[first_price(graph)] = prices = _best_prices(parts, plain)
        more, cuts = _price_gaps(parts, plain, prices)
        gains = gains + more
    bound = _priced(parts, plain, prices[..., None])
    slots = {i: costs[..., 0].argmin(1) for i, costs in bound.costs.items()} | chosen
    return Attempt(hints, bound, found, slots, gains, cuts)


def _relaxed_run(parts: Parts, last: Attempt) -> Floats:
    """Return each value at the input where a bound is least, as the bound's planes give it."""
    graph, values, rows = parts.graph, parts.box.centre, np.arange(len(parts))
    for i, a in reversed(last.found.coefficients.items()):
        node, span, is_low = graph.nodes[i], graph.span(i), a[:, 0] > 0
        xs = [values[:, ids] for ids in graph.sources(i)]
        if isinstance(node, Polyline):
            values[:, span] = parts.at_slots(node)[rows, last.slots[node.variable]]
        elif isinstance(node, Affine):
            values[:, span] = node.apply(node.weight, xs[0]) + node.bias
        elif planes := last.found.planes.get(i):
            each = zip(
                [*planes.below, planes.low], [*planes.above, planes.high], [*xs, 1], strict=True
            )
            values[:, span] = sum(np.where(is_low, below, above) * x for below, above, x in each)
        else:
            values[:, span] = np.where(is_low, parts.box.lower[:, span], parts.box.upper[:, span])
    return values


def _stepped_slopes(parts: Parts, last: Attempt, step: float) -> Floats:
    """Turn each lower line toward the tangent at the point where the bound is least."""
    graph, values = parts.graph, _relaxed_run(parts, last)
    slopes = np.full(values.shape, np.nan)
    for i, planes in last.found.planes.items():
        if isinstance(node := graph.nodes[i], Activation | Max):
            is_max, xs = isinstance(node, Max), [values[:, ids] for ids in graph.sources(i)]
            x, old = (xs[1] - xs[2], planes.below[1]) if is_max else (xs[0], planes.below[0])
            ends: Box = node.curve.slopes(parts.operands(i)[0])
            reach = step * (ends.upper - ends.lower)
            new = np.clip(
                old + np.clip(node.curve.slope(x) - old, -reach, reach), ends.lower, ends.upper
            )
            slopes[:, graph.span(i)] = np.where(
                (reach > 1e-9) & (last.found.coefficients[i][:, 0] > 0), new, np.nan
            )
    return stored(slopes)


def closing_slopes(parts: Parts, first: Attempt, is_hopeful: Bools) -> tuple[Hints, Bools]:
    """Search for slopes that close some parts. Return the hints, and which parts they close."""
    hints, is_closed, last = Hints(len(parts)), np.zeros(len(parts), bool), first
    for step in _SLOPE_STEPS:
        slopes = _stepped_slopes(parts, before := last, step)
        if np.isnan(slopes).all():
            break
        last = attempt(parts, first.hints.blocks[0], is_hopeful, slopes)
        hints.update(last.hints, is_new := is_hopeful & (last.least > 0), len(parts.graph))
        is_closed = is_closed | is_new
        # Each step gains less than the one before.
        is_hopeful = is_hopeful & ~is_new & (last.least + 2 * (last.least - before.least) > 0)
        if not is_hopeful.any():
            break
    return hints, is_closed
