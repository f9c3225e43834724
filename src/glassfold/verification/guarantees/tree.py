"""Branch and bound over a domain, with search beside it."""

import contextlib
from collections.abc import Sequence
from time import monotonic
from typing import NamedTuple, final

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.clock import CORES, Clock, OutOfTime, in_pieces, shared_out
from glassfold.verification.guarantees.questions import Bound, Question
from glassfold.verification.solver.deciding import PROVED, REFUTED, UNKNOWN
from glassfold.verification.solver.pool import Parts, joined, picked

_MOST_BYTES = 2**28
_DEEPEST = 400
_WORK_OF_A_LIST = 2e8  # a part whose points take no more multiplications is tried point by point
_DESCENTS, _STEPS, _BARREN = 48, 30, 6


class _Step(NamedTuple):
    halves: Parts
    settled: Floats  # for each part, the bound on what is in no half
    lost: Floats  # and the share of that which is not proved
    points: Floats  # that are worth trying
    whose: Ints  # the part of each


@final
class Tree:
    """The open parts of a question. A goal is a clause of a root."""

    def __init__(self, question: Question, seed: int) -> None:
        self.question, self.random = question, np.random.default_rng(seed)
        roots, clauses = np.indices(
            shape := (len(question.roots.lower), len(question.needed))
        ).reshape(2, -1)
        box = question.roots[roots]
        self.parts: Parts = {
            "root": roots,
            "clause": clauses,
            "lower": box.lower,
            "upper": box.upper,
        }
        self.parts |= {"bound": np.full(len(roots), -np.inf), "share": np.ones(len(roots))}
        self.parts["depth"] = np.zeros(len(roots), int)
        self.settled, self.lost = np.full(shape, np.inf), np.zeros(shape)
        self.spent = np.zeros(shape[0])  # by root, the parts that have been bounded
        self.few = np.clip(_WORK_OF_A_LIST / question.frontier.body.work, 8, 2048)
        self.searching = self.bounding = 0.0  # seconds
        self.searches = 0

    @property
    def _goals(self) -> tuple[Ints, Ints]:
        return self.parts["root"], self.parts["clause"]

    @property
    def proved(self) -> Floats:
        """Roots × clauses: a lower bound on each."""
        least = self.settled.copy()
        np.minimum.at(least, self._goals, self.parts["bound"])
        return least

    @property
    def _is_refuted(self) -> Bools:
        return np.isin(np.arange(len(self.spent)), [*self.question.counterexamples])

    @property
    def _holds(self) -> Bools:
        needed = self.question.needed[None]
        return self.question.holds(self.proved, needed) | (needed == -np.inf)

    @property
    def verdicts(self) -> list[str]:
        words = np.where(self._holds.all(1), PROVED, UNKNOWN)
        return np.where(self._is_refuted, REFUTED, words).tolist()

    @property
    def proved_shares(self) -> Floats:
        """Of each root. What any clause leaves open counts as open."""
        question, shares = self.question, self.lost.copy()
        is_open = ~question.holds(self.parts["bound"], question.needed[self.parts["clause"]])
        np.add.at(shares, self._goals, self.parts["share"] * is_open)
        return np.maximum(1 - (shares * ~self._holds).sum(1), 0)

    def _enough(self) -> Floats:
        """The bound at which a part is closed."""
        needed, aims = self.question.needed[None], self.question.aims()
        needed = np.where(self._is_refuted[:, None], -np.inf, needed)
        return needed if aims is None else np.fmax(aims, needed)

    def advance(self, narrows: bool, clock: Clock) -> bool:
        """Toward the verdicts; or if it `narrows`, toward the least values too. False if there is
        nothing to do."""
        question, enough = self.question, self._enough()
        is_undecided = ~self._holds & ~self._is_refuted[:, None]
        is_short = ~question.holds(self.proved, enough) & (question.aims() is not None)
        wanted = is_undecided | (narrows & is_short)
        aims = enough if narrows else np.broadcast_to(question.needed, enough.shape)
        is_due = wanted[self._goals] & ~question.holds(self.parts["bound"], aims[self._goals])
        is_full = sum(column.nbytes for column in self.parts.values()) > _MOST_BYTES
        due, started = np.flatnonzero(is_due & (not is_full)), monotonic()
        if not wanted.any() or (not len(due) and self.searches > 2):
            return False
        is_first = question.aims() is None and not self.bounding
        # If splitting has proved next to nothing so far, search is the likelier way to a verdict.
        is_barren = not question.is_tight and is_undecided.any() and self.proved_shares.max() < 1e-3
        share = question.searching * (_BARREN if is_barren and self.spent.sum() > 4 else 1)
        if not len(due) or (self.searching <= share * self.bounding and not is_first):
            self._search(np.argwhere(wanted), clock)
            self.searching += monotonic() - started
        else:
            self._branch(self._chosen(due, aims), enough, clock)
            self.bounding += monotonic() - started
        clock.check()
        return True

    def _search(self, goals: Ints, clock: Clock) -> None:
        self.searches += 1
        chosen = np.resize(self.random.permutation(len(goals)), np.clip(len(goals), _DESCENTS, 512))
        steps = _STEPS * min(self.searches, 4)
        self.question.search(goals[chosen, 0], goals[chosen, 1], steps, self.random, clock)

    def _chosen(self, due: Ints, aims: Floats) -> Ints:
        """The worst parts of the roots that have had the least."""
        count = 1 if self.question.width == 1 and self.question.is_tight else CORES
        parts = picked({name: self.parts[name] for name in ("root", "clause", "bound")}, due)
        aim = aims[parts["root"], parts["clause"]]
        shortfalls = parts["bound"] - np.where(np.isfinite(aim), aim, 0)
        order = np.lexsort((shortfalls, self.spent[parts["root"]]))
        return due[order[: count * self.question.width]]

    def _branch(self, chosen: Ints, enough: Floats, clock: Clock) -> None:
        question, parts = self.question, picked(self.parts, chosen)
        pieces = [picked(parts, own) for own in in_pieces(len(chosen), question.width)]

        def worked(own: Parts) -> list[tuple[Parts, _Step]]:
            is_few = question.domain.counts(Box(own["lower"], own["upper"])) <= self.few
            groups = (picked(own, is_few), self._listed), (picked(own, ~is_few), self._bounded)
            return [
                (group, work(group, enough[group["root"], group["clause"]], clock))
                for group, work in groups
                if len(group["root"])
            ]

        steps = [step for each in shared_out(worked, pieces) for step in each]
        self.parts = picked(self.parts, np.delete(np.arange(len(self.parts["root"])), chosen))
        np.add.at(self.spent, parts["root"], 1)
        for own, step in steps:
            np.minimum.at(self.settled, (own["root"], own["clause"]), step.settled)
            np.add.at(self.lost, (own["root"], own["clause"]), step.lost)
            self.parts = joined(self.parts, step.halves)
        tried = [(s.points, own["root"][s.whose], own["clause"][s.whose]) for own, s in steps]
        question.offer(*map(np.concatenate, zip(*tried, strict=True)))

    def _listed(self, parts: Parts, enough: Floats, clock: Clock) -> _Step:
        question, box, each = self.question, Box(parts["lower"], parts["upper"]), []
        for i, clause in enumerate(parts["clause"].tolist()):
            clock.check()
            each.append(question.exhausted(question.domain.enumerated(box[[i]]), clause, enough[i]))
        least = np.fmax([own for own, _ in each], parts["bound"])
        lost = parts["share"] * ~question.holds(least, question.needed[parts["clause"]])
        whose = np.repeat(np.arange(len(each)), [len(points) for _, points in each])
        points = np.vstack([points for _, points in each])
        return _Step(picked(parts, slice(0)), least, lost, points, whose)

    def _bounded(self, parts: Parts, enough: Floats, clock: Clock) -> _Step:
        question, box = self.question, Box(parts["lower"], parts["upper"])
        domain, found = question.domain, question.bound(box, parts["clause"], enough, clock)
        bound, left = np.fmax(parts["bound"], found.least), domain.narrowed(found.left)
        is_gone = (left.lower > left.upper).any(1)
        is_cut = ((left.lower > box.lower) | (left.upper < box.upper)).any(1)
        own = np.flatnonzero(~question.holds(bound, enough) & ~is_gone)
        left = left[own]
        share = parts["share"][own] * (domain.sizes(left) / domain.sizes(box[own])).prod(1)
        kept = picked(parts, own) | {"lower": left.lower, "upper": left.upper}
        kept |= {"bound": bound[own], "share": share}
        variables, cuts = self._cuts(left, found, own)
        can_split = (variables >= 0) & (kept["depth"] < _DEEPEST)
        halves = self._halves(picked(kept, can_split), variables[can_split], cuts[can_split])
        # What was clipped down to one point cannot be split, but can be tried.
        halves = joined(
            halves, picked(kept, is_again := ~can_split & is_cut[own] & (variables < 0))
        )

        # What is clipped off has a bound past enough.
        past = np.maximum(np.nextafter(enough, np.inf) if question.is_strict else enough, bound)
        is_stuck, settled, lost = ~can_split & ~is_again, bound.copy(), np.zeros(len(bound))
        settled[own[~is_stuck]] = np.where(is_cut, past, np.inf)[own[~is_stuck]]
        settled[is_gone] = past[is_gone]
        lost[own] = share * is_stuck * ~question.holds(bound[own], question.needed[kept["clause"]])
        points = domain.tied(found.points.reshape(-1, len(domain)))
        return _Step(halves, settled, lost, points, np.resize(np.arange(len(bound)), len(points)))

    def _cuts(self, box: Box, found: Bound, own: Ints) -> tuple[Ints, Floats]:
        """For each part, the variable to split, or −1; and where, by default a middle vertex."""
        question = self.question
        frontier, domain, ordered = question.frontier, question.domain, question.ordered
        first, (last, beyond) = frontier.located(box.lower)[0] + 1, frontier.located(box.upper)
        last = last - (beyond == 0)
        cuts = np.where(
            first <= last, frontier.coordinates.take((first + last) // 2, mode="clip"), box.centre
        )
        if found.cuts is not None:
            given = found.cuts[own]
            cuts = np.where((box.lower < given) & (given < box.upper), given, cuts)
        can_split = (box.lower < box.upper) & (cuts < box.upper) & ~(found.gains[own] < 0)
        if ordered is not None:
            cuts[:, ordered] = domain.snapped(cuts, box)[:, ordered]
            can_split[:, ordered] &= cuts[:, ordered] > box.lower[:, ordered]
            can_split[:, -1] = False
        # Where nothing is known to gain, the variable with the most values goes first.
        gains = np.nan_to_num(found.gains[own]).clip(0) + 1e-200 * domain.sizes(box)
        variables = np.where(can_split, gains, -1).argmax(1)
        return np.where(can_split.any(1), variables, -1), cuts[np.arange(len(own)), variables]

    def _halves(self, parts: Parts, variables: Ints, cuts: Floats) -> Parts:
        domain, ordered, count = self.question.domain, self.question.ordered, len(cuts)
        halves, rows = joined(parts, parts), np.arange(count)
        halves["upper"][rows, variables] = cuts
        past = np.where(variables == ordered, cuts, np.nextafter(cuts, np.inf))
        halves["lower"][count + rows, variables] = past
        if ordered is not None:
            for end in ("lower", "upper"):
                halves[end][:, -1] = halves[end][:, ordered]
        box = domain.narrowed(Box(halves["lower"], halves["upper"]))
        own = np.flatnonzero((box.lower <= box.upper).all(1))
        sizes = np.zeros(2 * count)
        sizes[own] = domain.sizes(box[own])[np.arange(len(own)), np.tile(variables, 2)[own]]
        shares = sizes / np.tile(sizes.reshape(2, -1).sum(0), 2)
        halves |= {"lower": box.lower, "upper": box.upper, "share": halves["share"] * shares}
        return picked(halves | {"depth": halves["depth"] + 1}, own)


def settle(trees: Sequence[Tree], clock: Clock, spare: float = 0.0, is_one: bool = False) -> None:
    """Until all is decided or time is up, and then for some `spare` seconds to narrow the least
    values. If the trees make up one claim about one root, one counterexample ends the deciding."""

    def share() -> float:
        return float(np.mean([tree.proved_shares.mean() for tree in trees]))

    with contextlib.suppress(OutOfTime):
        while sum(tree.advance(False, clock) for tree in trees):
            clock.report(share)
            if is_one and any(tree.question.counterexamples for tree in trees):
                break
        if spare > 0 and not clock.is_up:
            clock = clock.share(min(1, spare / clock.left))
            while sum(tree.advance(True, clock) for tree in trees):
                pass
