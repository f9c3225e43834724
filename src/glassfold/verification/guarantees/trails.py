"""Keeps the cuts that a proof makes, so that a certificate need not find them again."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple, final

import numpy as np

from glassfold.ndarrays import Floats, Ints
from glassfold.verification.branch_and_bound import Step
from glassfold.verification.domain import Domain
from glassfold.verification.guarantees.problems import DomainProblem

_KEPT = ContextVar[list["Trail"] | None]("trails", default=None)
_MOST_CUTS = 2**22
_LOWER, _UPPER, _BOTH = range(3)  # which halves of a cut the proof goes on in


class Guide(NamedTuple):
    """A tree of cuts. Cut k divides the node `nodes[k]` into the nodes 2k + 1, where its variable
    is at most its value, and 2k + 2. Node 0 is the root."""

    nodes: Ints
    variables: Ints
    values: Floats
    merges: tuple[Ints, ...] = ()  # by round, the pairs of trees that the bounds took together
    clause: int = 0  # its place among those that the claim has


@final
class Trail:
    """The cuts of one search, by subproblem. Clipping is a cut too, of which one half is proved."""

    def __init__(self, problem: DomainProblem) -> None:
        self.problem, self.count = problem, 0
        self._parts, self._cuts, self._grounds = list[Floats](), list[Floats](), list[Floats]()

    def add(self, step: Step) -> None:
        _keep(self)  # its search may have been set aside while others ran
        if step.splits is None or self.count > _MOST_CUTS:
            return
        parents, children, (ids, variables, points) = step.parents, step.children, step.splits
        before, after, *grounds = step.evidence
        self._grounds.append(np.array(np.broadcast_arrays(parents["id"], *grounds), float))
        self.count += len(parents["id"])
        # Where the clips of one variable leave nothing, the others are not needed.
        is_gone = after.lower > after.upper
        is_gone &= is_gone.cumsum(1) == 1
        is_needed = is_gone | ~is_gone.any(1, keepdims=True)
        # A ReLU network's clips are many and thin, so a certificate makes its own, at the leaves.
        is_needed &= self.problem.frontier.is_stepwise
        for is_clipped, ends, rest in [
            (after.lower > before.lower, np.nextafter(after.lower, -np.inf), _UPPER),
            (after.upper < before.upper, after.upper, _LOWER),
        ]:
            rows, clipped = np.nonzero(is_clipped & is_needed)
            self._add_cuts(parents["id"][rows], clipped, ends[rows, clipped], rest)
        self._add_cuts(ids, variables, points, _BOTH)
        sides, order = np.zeros(len(children["id"])), np.argsort(ids)
        if len(at := np.flatnonzero(np.isin(children["parent"], ids))):
            split = order[ids.searchsorted(children["parent"][at], sorter=order)]
            sides[at] = children["upper"][at, variables[split]] > points[split]
        roots = parents["parent"] < 0
        for parts, taken, its_sides in (parents, roots, 0), (children, slice(None), sides):
            columns = [parts[name][taken] for name in ("id", "parent", "clause", "bound")]
            self._parts.append(np.array(np.broadcast_arrays(*columns, its_sides), float))

    def _add_cuts(self, ids: Ints, variables: Ints, values: Floats, rest: int) -> None:
        self._cuts.append(np.array([ids, variables, values, np.full(len(ids), rest)], float))
        self.count += len(ids)

    def guides(self) -> Iterator[Guide]:
        """Yield a tree for each clause, without the cuts that only made its bound tighter."""
        if not self.count:
            return
        problem, parts, cuts = self.problem, np.hstack(self._parts), np.hstack(self._cuts)
        grounds, size = np.hstack(self._grounds), int(parts[0].max()) + 1
        parents, clauses, bounds, sides, uncut, cut = table = np.full((6, size), -np.inf)
        table[:4, parts[0].astype(int)], table[4:, grounds[0].astype(int)] = parts[1:], grounds[1:3]
        parents, sides = np.maximum([parents, sides], -1).astype(int)
        last_cuts = np.vstack([grounds[[0, 3, 4]], np.full(grounds.shape[1], _BOTH)])
        is_claimed = (problem.needed > -np.inf) | (problem.needed == -np.inf).all()
        places = np.where(is_claimed, is_claimed.cumsum() - 1, -1).tolist()
        merges = tuple(problem.frontier.forests.merges)
        for clause, needed in enumerate(problem.needed.tolist()):
            aim = np.nextafter(needed, np.inf) if needed > -np.inf else problem.proved[0, clause]
            is_open = (clauses == clause) & (np.maximum(bounds, uncut) < aim)
            kept = (cuts, is_open & (cut < aim)), (last_cuts, is_open & (cut >= aim))
            own = np.hstack([each[:, is_kept[each[0].astype(int)]] for each, is_kept in kept])
            own = own[:, np.argsort(own[0], kind="stable")]
            ids, variables, _, rests = own.astype(int)
            if len(ids) or merges:
                nodes = _nodes(ids, rests, parents, sides)
                values = _last_values(problem.domain, variables, own[2])
                yield Guide(nodes, variables, values, merges, places[clause])


def _nodes(ids: Ints, rests: Ints, parents: Ints, sides: Ints) -> Ints:
    """Return the node that each cut divides. The cuts are in order of their subproblems' `ids`."""
    each, lasts = np.arange(len(ids)), np.full(len(parents), -1)
    lasts[ids] = each
    heirs, above = ids.copy(), parents[ids]
    while (is_passed := (above >= 0) & (lasts[above] < 0)).any():  # it was only bounded again
        heirs[is_passed], above[is_passed] = above[is_passed], parents[above[is_passed]]
    is_first = np.diff(ids, prepend=-1) > 0
    earlier = np.where(is_first, lasts[above], each - 1)
    halves = np.where(rests[earlier] == _BOTH, sides[heirs], rests[earlier])
    return np.where(is_first & (above < 0), 0, 2 * earlier + 1 + halves)


def _last_values(domain: Domain, variables: Ints, cuts: Floats) -> Floats:
    """Return the last value that each variable can take at or below its cut."""
    values = cuts.copy()
    for i in np.unique(variables).tolist():
        alone = Domain((domain.variables[i],))
        values[variables == i] = alone.snap(cuts[variables == i, None], alone.box)[:, 0]
    return values


@contextlib.contextmanager
def keeping_trails() -> Iterator[None]:
    token = _KEPT.set([])
    try:
        yield
    finally:
        _KEPT.reset(token)


def is_keeping_trails() -> bool:
    return _KEPT.get() is not None


def _latest_proof(trails: list[Trail]) -> list[Trail]:
    """Return the last search that ended in a proof. One that only bounds a range comes second."""
    proved = [each for each in trails if each.problem.is_proved.all()]
    return sorted(proved, key=lambda each: bool(np.isfinite(each.problem.needed).any()))[-1:]


def _keep(trail: Trail) -> None:
    """Keep the trail that is in use, and the latest proof before it."""
    if (kept := _KEPT.get()) is not None and kept[-1:] != [trail]:
        kept[:] = [*_latest_proof(kept), trail]


def new_trail(problem: DomainProblem) -> Trail | None:
    """Begin a trail, if they are being kept and the problem is in one box. It must be about forests
    alone, or about ReLU networks alone."""
    kept, frontier = _KEPT.get(), problem.frontier
    is_of_forests = frontier.is_stepwise and problem.ordered is None
    is_of_relus = not frontier.forests and (problem.is_quick or problem.ordered is not None)
    if kept is None or problem.shape[0] > 1 or not (is_of_forests or is_of_relus):
        return None
    _keep(trail := Trail(problem))
    return trail


def take_guides() -> tuple[Guide, ...]:
    """Return the trees of the latest proof, and forget all the trails."""
    kept = _KEPT.get() or []
    latest, kept[:] = _latest_proof(kept), []
    return tuple(guide for trail in latest for guide in trail.guides())
