"""Branch and bound (Bunel et al., 2018): split what is undecided until all is proved or refuted.

This is the verifier's one loop. A `Strategy` plugs in how a subproblem is bounded and split, which
ones go first, and how counterexamples are sought. Subproblems are stored in a table with these
columns, and any more that the strategy adds:

    row, clause     the original input box, and the clause of the claim, that it helps to prove
    lower, upper    its box
    bound           a lower bound on the clause there
    share, depth    its fraction of that original box, and how many splits made it
    id, parent      its number, and that of the subproblem that it came from; a root's is −1
"""

import abc
import contextlib
import math
from collections.abc import Sequence
from time import monotonic
from typing import Any, NamedTuple, final

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.clock import CORES, Clock, OutOfTime, parallel_map, split_range
from glassfold.verification.pool import Pool, Subproblems, concatenate, select
from glassfold.verification.problem import ProofState

MOST_BYTES = 2**29  # of open subproblems


class Splits(NamedTuple):
    """A record of how some subproblems were split: on which entry of the box, and at what value."""

    ids: Ints
    entries: Ints
    points: Floats


class Step(NamedTuple):
    """The outcome of bounding some subproblems, and splitting those that stayed open."""

    parents: Subproblems
    children: Subproblems
    settled: Floats  # for each parent, a lower bound on whatever of it is in no child
    lost: Floats  # for each parent, the share that could be neither proved nor split
    candidates: Subproblems  # inputs worth trying: a `point` for a `row` and a `clause`
    splits: Splits | None = None
    evidence: Any = None  # of those bounds, if the strategy records its proof


class Strategy(abc.ABC):
    """The bounding method, the branching rule and the attack that branch and bound uses."""

    problem: ProofState
    rows: Ints  # the rows of the problem that it handles, in order
    width: int  # how many subproblems one core takes at a time
    entries: int  # of a subproblem's box
    cores = CORES
    memory_share = 1.0  # of `MOST_BYTES`
    gives_up = False  # whether it leaves a goal as soon as one subproblem cannot be settled

    @abc.abstractmethod
    def roots(self, rows: Ints) -> Subproblems:
        """Return the initial subproblems of branch and bound, one for the whole input box of each
        of these rows. The result maps `lower`, `upper` and any fields of this strategy to
        arrays."""

    @abc.abstractmethod
    def order(self, tree: "SearchTree", slots: Ints, aims: Floats) -> Ints:
        """Sort open subproblems so that those to be worked on next come first."""

    @abc.abstractmethod
    def branch(self, parts: Subproblems, enough: Floats, clock: Clock) -> list[Step]:
        """Bound the subproblems, and split each one whose lower bound does not reach `enough`."""

    def record(self, step: Step) -> None:  # noqa: B027
        """Take note of a step that is done, whose children now have their ids."""

    @abc.abstractmethod
    def try_candidates(self, candidates: Subproblems) -> None: ...

    @abc.abstractmethod
    def is_attack_due(self, tree: "SearchTree", can_branch: bool) -> bool: ...

    @abc.abstractmethod
    def attack(self, tree: "SearchTree", is_wanted: Bools, clock: Clock) -> None:
        """Search for counterexamples to the clauses (conditions) of the claim that are marked in
        `is_wanted`, a mask of input boxes × clauses."""


def box_of(parts: Subproblems) -> Box:
    return Box(parts["lower"], parts["upper"])


@final
class SearchTree:
    """The state of one branch-and-bound search: its open subproblems, and the bounds from the
    closed ones. Its arrays are rows (input boxes) × clauses of the claim."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy, self.problem, self.rows = strategy, strategy.problem, strategy.rows
        self.pool = Pool()
        self.is_waiting = np.ones((len(self.rows), self.problem.shape[1]), bool)  # has no root yet
        self.settled = np.full(self.is_waiting.shape, -np.inf)  # of closed subproblems
        self.lost = np.ones(self.is_waiting.shape)  # the unproved share that is in no subproblem
        self.bounded = np.zeros(len(self.rows), int)  # how many subproblems each row has had
        self.room = MOST_BYTES * strategy.memory_share
        self.created = self.branchings = self.attacks = 0
        self.branching_seconds = self.attack_seconds = 0.0

    def goals_of(self, slots: Ints) -> tuple[Ints, Ints]:
        """Return what each of these subproblems helps to prove: its input box (as a position in
        `self.rows`), and the index of its clause (condition) of the claim."""
        columns = self.pool.columns
        return self.rows.searchsorted(columns["row"][slots]), columns["clause"][slots]

    def step(self, narrows: bool, clock: Clock) -> bool:
        """Do one round of branching or of counterexample search, and tell whether there was any to
        do. With `narrows`, go on tightening the bounds of claims that are already decided."""
        problem, strategy, started = self.problem, self.strategy, monotonic()
        is_wanted = (problem.is_wanted if narrows else problem.is_undecided)[self.rows]
        aims = problem.enough if narrows else np.broadcast_to(problem.needed, problem.shape)
        if strategy.gives_up:
            is_wanted &= self.is_waiting | problem.holds(self.settled, aims[self.rows])
        if not is_wanted.any():
            return False
        self._admit(is_wanted)
        slots = self.next_slots(is_wanted, aims[self.rows])
        if strategy.is_attack_due(self, len(slots) > 0):
            self.attacks += 1
            strategy.attack(self, is_wanted, clock)
            self.attack_seconds += monotonic() - started
        elif len(slots):
            self.branchings += 1
            self._branch(slots, clock)
            self.branching_seconds += monotonic() - started
        else:
            return False
        clock.check()
        return True

    def _admit(self, is_wanted: Bools) -> None:
        """Start branch and bound on each clause (condition) of the claim in each input box where
        `is_wanted` marks it, unless already started, by adding a first subproblem. Stop adding at
        half the memory budget."""
        if not (is_due := self.is_waiting & is_wanted).any():
            return
        count = int((self.room / 2 - self.pool.bytes) // (64 * self.strategy.entries))
        is_idle = not self.pool.columns or not is_wanted[self.goals_of(self.pool.slots)].any()
        places, clauses = goals = tuple(np.argwhere(is_due)[: max(count, is_idle)].T)
        if not len(rows := self.rows[places]):
            return
        roots = self.strategy.roots(rows) | {"row": rows, "clause": clauses}
        roots |= {"bound": self.problem.proved[rows, clauses], "share": np.ones(len(rows))}
        self._add(roots | {"depth": np.zeros(len(rows), int), "id": np.full(len(rows), -1)})
        self.is_waiting[goals], self.settled[goals], self.lost[goals] = False, np.inf, 0

    def _add(self, parts: Subproblems) -> None:
        """Add subproblems to the pool with new ids. The `id` that each arrives with becomes its
        `parent`."""
        first, self.created = self.created, self.created + len(parts["id"])
        parts |= {"parent": parts["id"], "id": np.arange(first, self.created)}
        self.pool.add(parts)

    def next_slots(self, is_wanted: Bools, aims: Floats) -> Ints:
        """Return the indices in the pool of the subproblems to work on next. If the pool is over
        its memory budget, choose the deepest, which should close soonest; if far over, choose
        none."""
        columns, slots, used = self.pool.columns, self.pool.slots, self.pool.bytes
        if not len(slots) or used > 2 * self.room + MOST_BYTES / 8:
            return slots[:0]
        goals, count = self.goals_of(slots), self.strategy.cores * self.strategy.width
        slots = slots[is_wanted[goals] & ~self.problem.holds(columns["bound"][slots], aims[goals])]
        if len(slots) <= count:
            return slots
        if used > self.room:
            return slots[np.argpartition(-columns["depth"][slots], count)[:count]]
        return self.strategy.order(self, slots, aims)[:count]

    def _branch(self, slots: Ints, clock: Clock) -> None:
        parts = select(self.pool.columns, slots)
        enough = self.problem.enough[parts["row"], parts["clause"]]

        def branch(piece: slice) -> list[Step]:
            return self.strategy.branch(select(parts, piece), enough[piece], clock)

        pieces = split_range(len(slots), self.strategy.width)
        steps = [step for each in parallel_map(branch, pieces) for step in each]
        np.add.at(self.bounded, self.goals_of(slots)[0], 1)
        self.pool.remove(slots)  # only now, since the time may have run out above
        for step in steps:
            goals = self.rows.searchsorted(step.parents["row"]), step.parents["clause"]
            np.minimum.at(self.settled, goals, step.settled)
            np.add.at(self.lost, goals, step.lost)
            self._add(step.children)
            self.strategy.record(step)
        self._tally()
        self.strategy.try_candidates(concatenate(*(step.candidates for step in steps)))

    def _tally(self) -> None:
        """Update the proved bound of each clause (condition) of the claim in each input box to the
        least bound among its subproblems. Drop the subproblems of the clauses that need no more
        work."""
        problem, columns, slots, rows = self.problem, self.pool.columns, self.pool.slots, self.rows
        goals, bounds = self.goals_of(slots), columns["bound"][slots]
        least, shares = self.settled.copy(), self.lost.copy()
        flat = np.ravel_multi_index(goals, least.shape)  # which NumPy scatters many times faster
        np.minimum.at(least.reshape(-1), flat, bounds)
        is_open = ~problem.holds(
            bounds, np.broadcast_to(problem.needed, problem.shape)[rows][goals]
        )
        np.add.at(shares.reshape(-1), flat, columns["share"][slots] * is_open)
        problem.proved[rows] = np.maximum(problem.proved[rows], least)
        problem.open_shares[rows] = shares
        is_done = ~problem.is_wanted[rows]
        self.settled[is_done], self.lost[is_done] = -np.inf, shares[is_done]
        self.pool.remove(slots[is_done[goals]])


def branch_and_bound(
    trees: Sequence[SearchTree],
    clock: Clock,
    spare_seconds: float = math.inf,
    spare_steps: float = math.inf,
    is_one_claim: bool = False,
) -> None:
    """Run branch and bound until every claim is decided or time is up. Then tighten the proved
    output ranges for at most `spare_seconds` and `spare_steps`. With `is_one_claim`, a
    counterexample in any tree refutes them all."""

    def advance(narrows: bool, clock: Clock) -> bool:
        clock.report(lambda: float(np.hstack([t.problem.proved_shares for t in trees]).mean()))
        return sum(tree.step(narrows, clock) for tree in trees) > 0

    with contextlib.suppress(OutOfTime):
        while trees and advance(False, clock):
            if is_one_claim and any(tree.problem.counterexamples for tree in trees):
                break
        if spare_seconds > 0 and (left := clock.left) > 0:
            clock = clock if spare_seconds >= left else clock.share(spare_seconds / left)
            while spare_steps > 0 and advance(True, clock):
                spare_steps -= 1
