"""Replays a proof, which is a tree. It shows that no run of a graph meets some conditions.

Each node of the tree is given a part, and does this:

1. It narrows the part's intervals, with no help from the certificate.
2. If it has hints, it makes one backward pass with them, which clips the part or closes it.
3. It hands what is left to its children. A leaf must have nothing left.

The children's parts are made here, from their parent's, so they always cover it. No hint can make a
bound wrong. So whatever the tree holds, if all its leaves close, then the roots hold no run.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from glassfold_check.kernel.graph import Graph
from glassfold_check.kernel.intervals import Box, Floats, Ints
from glassfold_check.kernel.nodes import Polyline
from glassfold_check.kernel.pairs import pair_costs
from glassfold_check.kernel.parts import BackwardPass, LowerBound, Parts
from glassfold_check.reading import Rejected, require

# A node has no child; one for what is left; one leaf, for each input that is left; or two halves.
LEAF, AGAIN, EACH, SPLIT = range(4)
UNBOUNDED = -1  # in place of how much a node tightens: it skips the first two steps
_IN_A_BATCH, _MOST_WAITING = 2**19, 2**25  # intervals
_MOST_HINTS, _MOST_BUDGETS = 2**23, 2
DEEPEST = 2048


class Case(NamedTuple):
    """A way in which a claim could fail: a run in one of the `roots`, with the values `ids` in
    their `limits`."""

    graph: Graph
    roots: Box  # roots × variables
    ids: Ints
    limits: Box  # roots × ids, or one row for all the roots
    rows: Ints | None = None  # which of the statement's rows the roots are, if not all

    @property
    def width(self) -> int:
        """How many parts to take at once."""
        polylines = sum(node.values.size for node in self.graph.nodes if isinstance(node, Polyline))
        is_narrow = np.mean(self.roots.lower[0] < self.roots.upper[0]) < 0.2
        size = len(self.graph) + polylines / (64 if is_narrow else 8)
        return int(np.clip(_IN_A_BATCH / size, 1, 4096))

    def batches(self) -> Iterator[Parts]:
        """Yield the parts of the roots."""
        count, width = len(self.roots.lower), self.width
        limits = self.limits.mapped(lambda end: np.broadcast_to(end, (count, len(self.ids))))
        for rows in np.split(np.arange(count), range(width, count, width)):
            parts = start(self.graph, self.roots[rows], rows)
            np.maximum.at(parts.box.lower.T, self.ids, limits.lower[rows].T)
            np.minimum.at(parts.box.upper.T, self.ids, limits.upper[rows].T)
            yield parts


def start(graph: Graph, inputs: Box, tags: Ints) -> Parts:
    """Return the parts that hold every run on some boxes of inputs."""
    lower, upper = (np.full((len(tags), len(graph)), end) for end in (-np.inf, np.inf))
    lower[:, : graph.zero], upper[:, : graph.zero] = inputs.lower, inputs.upper
    lower[:, graph.zero] = upper[:, graph.zero] = 0
    return Parts(graph, Box(lower, upper), tags)


class Hints(Protocol):
    def __call__(self, first: int, count: int, default: float) -> Floats:
        """Return the hints at `count` places from `first` on, as parts × places."""


def first_price(graph: Graph) -> int:
    """The places of hints are: a multiplier for each value, a slope for each value, a price for
    each budget, and then the messages."""
    return 2 * len(graph)


def first_message(graph: Graph, v: int, w: int) -> int:
    """The pair of the variables v and w has a message for each vertex of v."""
    most = max(map(len, graph.domain.vertices))
    return first_price(graph) + _MOST_BUDGETS + (v * len(graph.domain) + w) * most


def lagrangian(parts: Parts, multipliers: Floats, slopes: Floats, prices: Floats) -> BackwardPass:
    """Bound from below a quantity that is at most 0 in every run of each part.

    It is `multipliers · values` less the most that their intervals allow, plus `prices` times what
    is overspent of each budget.
    """
    ids = np.flatnonzero(multipliers.any(0))
    a = multipliers[:, None, ids]
    found = parts.backward(parts.graph.route(ids), a, slopes)
    bound, size = found.bound, np.sum(abs(a) * parts.box[:, ids].size[:, None], axis=2)
    bound.constant += parts.least_in_box(ids, -a) - parts.graph.slack * size
    for budget in range(len(parts.domain.budgets)):
        price, spending = np.maximum(prices[:, [budget]], 0), parts.spending(budget)
        bound.constant += price * spending.constant
        for i, costs in spending.costs.items():
            bound.add(i, price[:, None] * costs)
    return found


def without_pairs(parts: Parts, bound: LowerBound, hints: Hints) -> LowerBound:
    """Share each pair's cost between its variables. The first takes its *message*, which may be
    anything, and the second takes the least that is then left."""
    shared = LowerBound(bound.constant.copy(), dict(bound.costs))
    for (v, w), factors in bound.pairs.items():
        given = hints(first_message(parts.graph, v, w), len(parts.domain.vertices[v]), 0)
        message = np.take_along_axis(given, parts.slots(v).vertices, 1)[..., None]
        is_fixed = parts.box.lower[:, w] == parts.box.upper[:, w]  # then the first takes it all
        message = np.where(is_fixed[:, None, None], pair_costs(factors, np.s_[:1]), message)
        shared.add(v, message)
        width, left = max(1, _IN_A_BATCH // message.size), []  # slots of the second at a time
        for at in range(0, parts.slots(w).points.shape[1], width):
            left.append(np.min(pair_costs(factors, np.s_[at : at + width]) - message, axis=1))
        shared.add(w, np.hstack(left)[..., None])
        shared.constant -= parts.graph.slack * abs(message).max(1)
    return shared


def hinted_bound(parts: Parts, hints: Hints) -> LowerBound:
    """Return a cost for each variable, whose sum is at most 0 in every run, for any hints."""
    count = len(parts.graph)
    given = hints(0, count, 0), hints(count, count, np.nan)
    prices = hints(first_price(parts.graph), _MOST_BUDGETS, 0)
    return without_pairs(parts, lagrangian(parts, *given, prices).bound, hints)


def halves(parts: Parts, ids: Ints, cuts: Floats, tags: Ints) -> list[Parts]:
    """Split each part where one value passes a cut. The halves get `tags` and the next numbers.
    Both keep the cut itself, unless the value is a variable that takes only floats."""
    rows, is_float = np.arange(len(parts)), np.zeros(len(parts.graph), bool)
    is_float[: len(parts.domain)] = [not each.is_real for each in parts.domain.variables]
    left, right = (Parts(parts.graph, parts.box.mapped(np.copy), tags + k) for k in (0, 1))
    past = np.where(is_float[ids], np.nextafter(cuts, np.inf), cuts)
    left.box.upper[rows, ids] = np.minimum(left.box.upper[rows, ids], cuts)
    right.box.lower[rows, ids] = np.maximum(right.box.lower[rows, ids], past)
    return [left, right]


def each_point(parts: Parts, tags: Ints) -> Iterator[Parts]:
    """Yield every input of some parts, as a part of its own with its parent's entry of `tags`."""
    free, width = parts.domain.free, max(1, _IN_A_BATCH // len(parts.graph))
    owners, points = np.zeros(0, int), np.zeros((0, len(free)))
    for row in range(len(parts)):
        more = parts.domain.points(parts.inputs[row])[:, free]
        owners, points = np.append(owners, np.full(len(more), row)), np.vstack([points, more])
        while len(owners) >= (width if row < len(parts) - 1 else 1):
            some = Parts(parts.graph, parts.box[owners[:width]], tags[owners[:width]])
            some.box.lower[:, free] = some.box.upper[:, free] = points[:width]
            owners, points = owners[width:], points[width:]
            yield some


def take(waiting: list[Parts], count: int) -> Parts:
    """Remove up to `count` parts from the end of a list of batches."""
    taken = list[Parts]()
    while waiting and (room := count - sum(map(len, taken))) > 0:
        taken.append(last := waiting.pop())
        if len(last) > room:
            taken[-1] = last[:room]
            waiting.append(last[np.arange(room, len(last))])
    ends = (np.vstack([getattr(each.box, end) for each in taken]) for end in ("lower", "upper"))
    return Parts(taken[0].graph, Box(*ends), np.concatenate([each.tags for each in taken]))


class Tree(NamedTuple):
    """A proof. Each of the first six arrays has an entry for each node. The roots come first."""

    kinds: Ints
    tightens: Ints  # how many nonlinear layers get tighter operands, or UNBOUNDED
    ids: Ints  # the value that a node splits
    cuts: Floats
    children: Ints  # a node's first child. Its second is the next node
    ends: Ints  # where a node's hints end, among the `places` and the `hints`
    places: Ints
    hints: Floats

    def hints_of(self, nodes: Ints) -> Hints | None:
        ends = self.ends[nodes].astype(int)
        firsts = np.where(nodes > 0, self.ends[nodes - 1], 0).astype(int)
        require(np.sum(ends - firsts) <= _MOST_HINTS, "there are too many hints")
        rows = np.repeat(np.arange(len(nodes)), ends - firsts)
        at = np.arange(len(rows)) + (ends - np.cumsum(ends - firsts))[rows]
        places, values = self.places[at].astype(int), self.hints[at]

        def hints(first: int, count: int, default: float) -> Floats:
            found = np.full((len(nodes), count), float(default))
            is_there = (places >= first) & (places < first + count)
            found[rows[is_there], places[is_there] - first] = values[is_there]
            return found

        return hints if len(rows) else None


def left_open(tree: Tree, parts: Parts, tightens: int) -> Parts:
    """Do the first two steps of some nodes, and return what is left of their parts."""
    if tightens == UNBOUNDED or not len(parts := parts.within_budgets()):
        return parts
    is_open = parts.forward(tightens)
    if not is_open.any() or (hints := tree.hints_of(parts.tags)) is None:
        return parts[is_open]
    return parts.clipped(hinted_bound(parts, hints), is_open)


def open_leaves(case: Case, tree: Tree) -> Iterator[Parts]:
    """Walk a tree, and yield what is left at each batch of its leaves."""
    width = case.width
    for roots in case.batches():
        # A node that bounds nothing is cheap, so those go first, until the others fill a batch.
        bounded, unbounded, born = list[Parts](), list[Parts](), [roots]
        while born or bounded or unbounded:
            for parts in born:
                is_bounded = tree.tightens[parts.tags] != UNBOUNDED
                bounded += [parts[is_bounded]] if is_bounded.any() else []
                unbounded += [] if is_bounded.all() else [parts[~is_bounded]]
            counts = sum(map(len, bounded)), sum(map(len, unbounded))
            require(sum(counts) * len(case.graph) <= _MOST_WAITING, "the tree is too deep")
            batch, born = take(unbounded if counts[0] < width and counts[1] else bounded, width), []
            for tightens in set(tree.tightens[batch.tags].tolist()):
                parts = left_open(tree, batch[tree.tightens[batch.tags] == tightens], tightens)
                kinds, children = tree.kinds[parts.tags], tree.children[parts.tags].astype(int)
                if tightens != UNBOUNDED or np.any(kinds != SPLIT):
                    yield parts[kinds == LEAF]
                    for points in each_point(parts[kinds == EACH], children[kinds == EACH]):
                        yield left_open(tree, points, 0)
                    born += [Parts(case.graph, parts.box[kinds == AGAIN], children[kinds == AGAIN])]
                    parts, children = parts[kinds == SPLIT], children[kinds == SPLIT]
                at = tree.ids[parts.tags], tree.cuts[parts.tags].astype(float)
                born = [*filter(len, born + halves(parts, *at, children))]


def replay(case: Case, tree: Tree) -> None:
    """Reject a tree unless it shows that no run is in a case."""
    for leaves in filter(len, open_leaves(case, tree)):
        raise Rejected(f"step {leaves.tags.min()} ends a branch, but its bound does not hold")
