"""Lower bounds on a sum of terms in one or two variables, such as an additive network.

Such a sum has its minimum with every variable at a breakpoint, so minimising it is inference in a
pairwise Markov random field. Message passing (TRW-S; Kolmogorov, 2006) moves cost from the pairwise
terms to the single ones. Any messages give a sound lower bound, and good ones give a tight one.
"""

import functools
from collections.abc import Collection
from typing import NamedTuple, final

import numpy as np

from glassfold.flat_graph.graph import Coefficients, FlatGraph
from glassfold.flat_graph.operations import AffineOp, GatherOp, ProductOp
from glassfold.flat_graph.rounding_errors import carried_error
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.bounding.alpha_crown import Effort
from glassfold.verification.clock import Clock
from glassfold.verification.guarantees.bounds.ensembles import EnsembleCrown
from glassfold.verification.guarantees.bounds.frontier import Frontier
from glassfold.verification.guarantees.bounds.hull import Hull, LowerBound
from glassfold.verification.guarantees.bounds.lower_bounds import (
    Bounder,
    Crown,
    LinearInForests,
    LowerBounds,
    is_linear,
    relax_over,
)
from glassfold.verification.guarantees.bounds.members import find_members

_MOST_VERTICES, _KEPT_BYTES = 4096, 2**28
_MOST_ROUNDS, _WORTH_A_ROUND = 12, 0.1  # the share of the gap that the last round must have closed
Factors = dict[int, tuple[Ints, Ints]]  # by product: the entries of the frontier that it multiplies


def choose_bounder(frontier: Frontier) -> Bounder:
    if members := find_members(frontier):
        return EnsembleCrown(frontier, members)
    if frontier.forests:
        return LinearInForests(frontier) if is_linear(frontier.body) else Crown(frontier)
    factors = _factors(frontier)
    if factors is None or (factors and len(frontier.coordinates) > _MOST_VERTICES):
        return Crown(frontier)
    return Pairwise(frontier, factors)


def is_pairwise(graph: FlatGraph, copies: Collection[int]) -> bool:
    """Tell whether the graph's output is at most quadratic in the values of the nodes `copies`. It
    is if every other node is affine, or multiplies two entries of those nodes."""
    copies = set(copies)
    for i, node in enumerate(graph.nodes):
        is_copy = copies.issuperset(node.sources)
        allowed = AffineOp | GatherOp | ProductOp if is_copy else AffineOp | GatherOp
        if isinstance(node, GatherOp) and is_copy:
            copies.add(i)
        elif not (i in copies or isinstance(node, allowed)):
            return False
    return True


def _factors(frontier: Frontier) -> Factors | None:
    if not is_pairwise(frontier.body, {0}):
        return None
    copies, factors = {0: np.arange(frontier.body.inputs)}, Factors()
    for i, node in list(enumerate(frontier.body.nodes))[1:]:
        is_copy = all(source in copies for source in node.sources)
        if isinstance(node, GatherOp) and is_copy:
            copies[i] = node.evaluate([copies[source] for source in node.sources])  # type: ignore[assignment, misc]
        elif isinstance(node, ProductOp):
            factors[i] = copies[node.sources[0]], copies[node.sources[1]]
    # A product of two curves in one variable is no straight line.
    is_sloped = np.concatenate(
        [
            (np.diff(table, axis=0)[variable.holds(xs[:-1] / 2 + xs[1:] / 2)] != 0).any(0)
            for table, xs, variable in zip(
                frontier.tables, frontier.vertices, frontier.domain.variables, strict=True
            )
        ]
    )
    owners = frontier.owners
    is_curved = (
        is_sloped[g] & is_sloped[s] & (owners[g] == owners[s]) for g, s in factors.values()
    )
    return None if any(map(np.any, is_curved)) else factors


class Energy(NamedTuple):
    """A linear function of the output, written as the energy of a pairwise Markov random field
    whose states are the input variables' breakpoints."""

    constant: float  # less what rounding may take
    singles: Floats
    pairs: Floats | None  # vertices × vertices, symmetric
    messages: Floats  # vertices × variables: the last that were passed, to start from


@final
class Pairwise(Bounder):
    width, is_tight = 1, True

    def __init__(self, frontier: Frontier, factors: Factors) -> None:
        self.frontier, self.factors = frontier, factors
        whole = Hull(frontier, frontier.domain.box)
        self.relaxed, self.error = relax_over(whole, Effort(work=0), Clock(np.inf)), whole.error
        size = 8 * len(frontier.coordinates) ** (1 + bool(factors))
        self.field = functools.lru_cache(max(3, _KEPT_BYTES // size))(self._field)

    def over(self, hull: Hull, clock: Clock) -> LowerBounds:
        clock.check()
        return _PairwiseBounds(self, hull)

    def _field(self, coefficients: tuple[float, ...]) -> Energy:
        frontier, relaxed, count = self.frontier, self.relaxed, len(self.frontier.coordinates)
        body, a = frontier.body, np.array(coefficients)[None, None]
        constant = float(np.sum(relaxed.query(len(body.nodes) - 1, a).constant))
        singles, pairs = np.zeros(count), np.zeros((count, count)) if self.factors else None
        pending = Coefficients(body, [(len(body.nodes) - 1, None, a)])
        for i, node, on_i in pending:
            if isinstance(node, AffineOp | GatherOp):
                pending.add(node.gradient(on_i))
                constant += (
                    relaxed.offset(i).least(on_i).item() if isinstance(node, AffineOp) else 0
                )
            elif pairs is not None and i:
                errors = [self.error[None, entries] for entries in self.factors[i]]
                error = carried_error(node, relaxed.operands(i), errors, body.rounding)
                error += relaxed.slack * relaxed.boxes[i].magnitude
                constant -= abs(on_i[0, 0]) @ error[0]
                self._add_products(singles, pairs, on_i[0, 0], *self.factors[i])
            else:
                constant -= abs(on_i[0, 0]) @ self.error
                each = zip(frontier.tables, frontier.entries, strict=True)
                singles += np.concatenate([table @ on_i[0, 0, entries] for table, entries in each])
        messages = np.zeros((count, len(frontier.domain) * bool(self.factors)))
        return Energy(np.nan_to_num(constant, nan=-np.inf), singles, pairs, messages)

    def _add_products(
        self, singles: Floats, pairs: Floats, weights: Floats, *factors: Ints
    ) -> None:
        frontier = self.frontier
        owners = frontier.owners[np.array(factors)]
        for pair in np.unique(owners[:, weights != 0], axis=1).T:
            terms = np.flatnonzero((owners == pair[:, None]).all(0))
            first, second = (
                frontier.tables[i][:, entries[terms] - frontier.entries[i].start]
                for i, entries in zip(pair, factors, strict=True)
            )
            rows, columns = (slice(*frontier.firsts[i : i + 2]) for i in pair)
            if rows == columns:
                singles[rows] += (first * second) @ weights[terms]
            else:
                block = (first * weights[terms]) @ second.T
                pairs[rows, columns] += block
                pairs[columns, rows] += block.T


@final
class _PairwiseBounds(LowerBounds):
    """Gives lower bounds over one box, by message passing among the variables that vary in it."""

    def __init__(self, bounder: Pairwise, hull: Hull) -> None:
        self.bounder, self.hull = bounder, hull
        is_free = (hull.parts.lower < hull.parts.upper)[0]
        self.free, self.slots = np.flatnonzero(is_free), np.flatnonzero(is_free[hull.owners])
        self.fixed = hull.starts[~is_free]
        self.local = functools.cache(self._local)

    def _local(
        self, coefficients: tuple[float, ...]
    ) -> tuple[Energy, Floats, "MessagePassing | None"]:
        field, hull = self.bounder.field(coefficients), self.hull
        costs = hull.at_slots(field.singles[None, None, hull.vertices])[0, 0]
        if field.pairs is None:
            return field, costs, None
        pairs = field.pairs[hull.vertices][:, hull.vertices]
        if (hull.coordinates[0] != hull.frontier.coordinates[hull.vertices]).any():
            pairs = hull.at_slots(hull.at_slots(pairs[:, None])[:, 0].T[:, None])[:, 0]
        with_fixed = pairs[self.fixed].sum(0)
        costs += np.where(np.isin(hull.owners, self.free), with_fixed, with_fixed / 2)
        if len(self.free) < 2:
            return field, costs, None
        owners = self.free.searchsorted(hull.owners[self.slots])
        return field, costs, MessagePassing(pairs[self.slots][:, self.slots], owners)

    def under(self, coefficients: Floats, tilt: Floats | None = None) -> LowerBound:
        hull, slots = self.hull, self.slots
        field, costs, free = self.local(tuple(coefficients[0].tolist()))
        tilted, gains = costs + (0 if tilt is None else tilt[0]), np.zeros(hull.parts.lower.shape)
        points, constant = hull.cheapest(tilted[None]), field.constant
        if free is not None:
            kept = np.ix_(hull.vertices[slots], self.free)
            messages, costs = field.messages[kept], costs.copy()
            moved, chosen, gains[0, self.free] = free.solve(tilted[slots], messages)
            field.messages[kept], points[0, self.free] = (
                messages,
                hull.coordinates[0, slots[chosen]],
            )
            costs[slots] += moved
            constant -= 1e-14 * len(self.free) * abs(messages).max(0).sum()  # their own rounding
        return LowerBound(
            np.array([constant]), np.nan_to_num(costs)[None], gains, points, free is not None
        )


@final
class MessagePassing:
    """Minimises a pairwise Markov random field by TRW-S message passing. `messages[s, v]` is the
    cost moved to the state `s` from the pair term that its variable shares with variable `v`."""

    def __init__(self, pairs: Floats, owners: Ints) -> None:
        self.pairs, self.owners = pairs, owners
        self.starts = np.flatnonzero(np.diff(owners, prepend=-1))
        stops = [*self.starts[1:].tolist(), len(owners)]
        self.blocks = list(map(slice, self.starts.tolist(), stops))
        sizes = np.maximum.reduceat(np.maximum.reduceat(abs(pairs), self.starts), self.starts, 1)
        self.is_pair: Bools = sizes > 1e-10 * sizes.max()
        later, earlier = np.triu(self.is_pair), np.tril(self.is_pair)
        most = np.maximum(np.maximum(later.sum(1), earlier.sum(1)), 1)[:, None]
        self.shares = later / most, earlier / most

    def _least(self, costs: Floats) -> Floats:
        return np.minimum.reduceat(costs, self.starts, axis=0)

    def _sweep(self, singles: Floats, messages: Floats) -> None:
        """Update the TRW-S messages in one forward and one backward pass over the variables. Each
        variable collects the minima of its pairwise terms, and shares its total among the
        neighbours that come later in the pass."""
        order = np.flatnonzero(self.is_pair.any(1)).tolist()
        for shares, variables in zip(self.shares, (order, order[::-1]), strict=True):
            for i in variables:
                block = self.blocks[i]
                taken = np.minimum.reduceat(self.pairs[block] - messages[:, i], self.starts, axis=1)
                taken *= self.is_pair[i]
                belief = singles[block] + taken.sum(1)
                messages[block] = taken - np.multiply.outer(belief - belief.min(), shares[i])

    def moved_costs(self, messages: Floats) -> Floats:
        """Return how much of each pairwise term's cost is moved to each state of its two variables.
        The two take half each of what the messages leave, so that no pairwise cost becomes
        negative."""
        left = np.minimum.reduceat(self.pairs - messages.T[self.owners], self.starts, axis=1)
        moved = (left + messages) / 2
        moved[np.arange(len(moved)), self.owners] = 0
        return moved

    def _improve(self, singles: Floats, beliefs: Floats) -> Ints:
        """Choose a state of low energy for each variable: start from the least `beliefs`, and then
        improve one variable at a time (iterated conditional modes)."""
        chosen = np.array([span.start + beliefs[span].argmin() for span in self.blocks])
        for _ in range(2):
            for i, span in enumerate(self.blocks):
                chosen[i] = span.start + (singles[span] + self.pairs[chosen, span].sum(0)).argmin()
        return chosen

    def solve(self, singles: Floats, messages: Floats) -> tuple[Floats, Ints, Floats]:
        """Pass messages until the lower bound stops rising, updating `messages` in place. Return
        the cost moved to each state, a good state for each variable, and each variable's part of
        the gap between the lower bound and those states' energy."""
        messages *= self.is_pair[self.owners]
        before, best = -np.inf, np.inf
        chosen: Ints = self.starts
        for _ in range(_MOST_ROUNDS):
            self._sweep(singles, messages)
            moved = self.moved_costs(messages)
            beliefs = singles + moved.sum(1)
            least, tried = self._least(beliefs), self._improve(singles, beliefs)
            cost = singles[tried].sum() + self.pairs[tried][:, tried].sum() / 2
            best, chosen = (cost, tried) if cost < best else (best, chosen)
            gap = best - least.sum()
            if not gap > 1e-9 * abs(best) or least.sum() - before < _WORTH_A_ROUND * gap:
                break
            before = least.sum()
        in_pairs = self.pairs[chosen][:, chosen] - moved[chosen] - moved[chosen].T
        return moved.sum(1), chosen, (beliefs[chosen] - least + in_pairs.sum(1) / 2).clip(0)
