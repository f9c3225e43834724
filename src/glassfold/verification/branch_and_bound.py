"""Branch and bound (Bunel et al., 2018): split what is undecided until every part is settled.

A narrow input is split itself, and its inner values are bounded anew in each half. With a wide
input that would gain too little, so an unstable ReLU is split: once on, and once off.
"""

import heapq
import itertools
import time
from typing import Any, NamedTuple, final

import jax
import numpy as np

from glassfold.core.precision import DOUBLE
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification import beta_crown, pgd
from glassfold.verification.beta_crown import Bounded, Domains
from glassfold.verification.boxes import Box
from glassfold.verification.claims import Margins
from glassfold.verification.propagation.alpha_crown import Effort
from glassfold.verification.prover import Prover, at, width_for
from glassfold.verification.regions import rounded

NARROW = 12  # free entries of the input
_BY_INPUTS, _BY_RELUS = Effort(work=2e9, steps=1, most=16), Effort(work=0, steps=12)
_DEEPEST_UNBOUNDED, _MOST_BYTES = 24, 2**30
_SEARCH_SHARE = 0.1  # of the time


class _Part(NamedTuple):
    bound: float
    serial: int  # settles ties in the heap
    depth: int
    domain: tuple[Any, ...]  # one row of each array of a Domains


@final
class Branching:
    """For each goal, a row and a clause, a heap of the parts that are open, the worst first."""

    def __init__(self, prover: Prover, by_relus: bool) -> None:
        self.prover, self.by_relus = prover, by_relus
        self.effort = _BY_RELUS if by_relus else _BY_INPUTS
        self.heaps: dict[tuple[int, int], list[_Part]] = {}
        self.settled: dict[tuple[int, int], float] = {}  # the least bound of a closed part
        self.serials = itertools.count()
        inner = 0 if by_relus else 2 * min(prover.size.inner_values, 8 * self.effort.most)
        queries = inner + 4 * prover.shape[1] * self.effort.steps
        self.width = width_for(128, prover.size.work * queries / 2)

    def add_root(self, row: int, known: Box | None = None) -> None:
        prover, blank = self.prover, np.full(self.prover.size.inner_values, np.nan)
        box, known = at(prover.boxes.outer, row), known or Box(blank, blank)
        domain = box.lower, box.upper, known.lower, known.upper
        domain += (np.zeros_like(blank), None) * self.by_relus
        for clause in np.flatnonzero(prover.wanted[row]).tolist():
            self.heaps[row, clause] = [_Part(prover.proved[row, clause], 0, 0, domain)]
            self.settled[row, clause] = np.inf

    def run(self, spare_calls: int) -> None:
        """Until all is decided or time is up. Ranges alone get only the `spare_calls`."""
        prover, searching, began = self.prover, 0.0, time.monotonic()
        while prover.has_time:
            undecided = prover.undecided
            is_urgent = any(undecided[goal] for goal in self.heaps)
            spare_calls -= not is_urgent
            wanted = undecided if is_urgent else prover.wanted
            goals = [goal for goal in self.heaps if wanted[goal]]
            if not goals or (not is_urgent and spare_calls < 0):
                return
            aims = prover.needed if is_urgent else prover.aims
            rows, clauses, box = self._step(goals, aims)
            if is_urgent and searching < _SEARCH_SHARE * (time.monotonic() - began):
                start = time.monotonic()
                prover.search(rows, clauses, box)
                searching += time.monotonic() - start

    def _step(self, goals: list[tuple[int, int]], aims: Floats) -> tuple[Ints, Ints, Box]:
        prover, taken = self.prover, []
        for goal in goals[: self.width]:
            heap = self.heaps[goal] = self.heaps.pop(goal)  # to the back of the queue
            # Past the memory allowed, the last parts go first: they are the nearest to closing.
            is_full = len(heap) * len(goals) * _bytes(heap[0]) > _MOST_BYTES
            for turn in range(min(len(heap), max(1, self.width // len(goals)))):
                if turn and prover.holds(heap[0].bound, aims[goal]):
                    break
                taken.append((goal, heap.pop() if is_full else heapq.heappop(heap)))
        filled = [taken[i % len(taken)] for i in range(self.width)]
        rows, clauses = np.array([goal for goal, _ in filled]).T
        batch = self._stacked([part for _, part in filled])
        margins = prover.one_clause(rows, clauses)
        frame = prover.boxes.frame_of(rows)
        found = jax.device_get(
            beta_crown.by_crown(prover.net, frame, batch, margins, prover.setting, self.effort)
        )
        each = found.least[:, 0] + margins.constants[:, 0]
        slopes = found.slopes[np.arange(self.width), 0, np.nan_to_num(each).argmax(1)]
        inside = self._try_corners(rows, clauses, batch.box, slopes, margins)
        split_scores = _split_scores(batch.box, found.input_gains, slopes)
        if prover.goals.aims is None:
            room = aims[rows, clauses][:, None] - (found.linear + margins.constants)[:, 0]
            batch = batch._replace(
                box=_clipped(batch.box, found.slopes[:, 0], room, prover.boxes.is_token)
            )
            each = np.where((batch.box.lower > batch.box.upper).any(1)[:, None], np.inf, each)
        halves = self._halves(batch, found, split_scores)
        for i, (goal, part) in enumerate(taken):
            bound = max(part.bound, np.nanmax(each[i], initial=-np.inf))
            is_lost = halves[i] is None or (bound == -np.inf and part.depth > _DEEPEST_UNBOUNDED)
            is_done = prover.goals.aims is None and prover.holds(bound, aims[goal])
            if is_done or is_lost or bound == np.inf:
                self.settled[goal] = min(self.settled[goal], bound)
            else:
                for half in halves[i]():
                    heapq.heappush(
                        self.heaps[goal], _Part(bound, next(self.serials), part.depth + 1, half)
                    )
        for goal in {goal for goal, _ in taken}:
            heap = self.heaps[goal]
            least = min(self.settled[goal], heap[0].bound if heap else np.inf)
            prover.proved[goal] = max(prover.proved[goal], least)
            if not heap or not prover.holds(self.settled[goal], prover.needed[goal]):
                del self.heaps[goal]
        return rows, clauses, inside

    def _stacked(self, parts: list[_Part]) -> Domains:
        columns = list(zip(*(part.domain for part in parts), strict=True))
        lower, upper, low, high = map(np.stack, columns[:4])
        if not self.by_relus:
            return Domains(Box(lower, upper), Box(low, high))
        blank = np.full((self.prover.shape[1], self.prover.size.choices), np.nan)
        duals = [blank if dual is None else dual for dual in columns[5]]
        return Domains(Box(lower, upper), Box(low, high), np.stack(columns[4]), np.stack(duals))

    def _try_corners(
        self, rows: Ints, clauses: Ints, box: Box, slopes: Floats, margins: Margins
    ) -> Box:
        """Run the network where each bound is least. Gives the boxes to search in."""
        prover, region = self.prover, at(self.prover.boxes.inner, rows)
        inside = Box(*(np.clip(end, region.lower, region.upper) for end in (box.lower, box.upper)))
        corners = np.where(slopes >= 0, inside.lower, inside.upper)
        values = pgd.clause_values(prover.outputs(rows, corners)[0], margins)[:, 0]
        prover.seen(rows, clauses, values, corners)
        return inside

    def _halves(self, batch: Domains, found: Bounded, split_scores: Floats) -> list[Any]:
        """For each domain, a function that gives its two halves; or None if it cannot be split.

        Tokens go first: they have few values, and each split removes some for good.
        """
        box, is_token = batch.box, self.prover.boxes.is_token[None]
        below = np.where(is_token, np.floor(box.centre), box.centre)
        above = below + is_token
        can_split = (below < box.upper) & (above > box.lower)
        entries = np.where(
            can_split, np.where(is_token, np.inf, split_scores * box.radius), -1
        ).argmax(1)
        known = found.known
        relus = np.nan_to_num(found.gains).argmax(1) if self.by_relus else entries

        def by_input(i: int) -> Any:
            rest = known.lower[i].copy(), known.upper[i].copy()
            rest += (batch.sides[i].copy(), found.dual[i].copy()) if self.by_relus else ()
            yield box.lower[i].copy(), _with(box.upper[i], entries[i], below[i, entries[i]]), *rest
            yield _with(box.lower[i], entries[i], above[i, entries[i]]), box.upper[i].copy(), *rest

        def by_relu(i: int) -> Any:
            ends = (box.lower[i].copy(), box.upper[i].copy())
            j = relus[i]
            dual = found.dual[i].copy()
            scale = max(found.scales[i, j], np.finfo(DOUBLE).eps)
            low, high = known.lower[i], known.upper[i]
            yield *ends, _with(low, j, 0), high.copy(), _with(batch.sides[i], j, scale), dual
            yield *ends, low.copy(), _with(high, j, 0), _with(batch.sides[i], j, -scale), dual

        def choice(i: int) -> Any:
            if self.by_relus and found.gains[i, relus[i]] > 0:
                return lambda: by_relu(i)
            return (lambda: by_input(i)) if can_split[i].any() else None

        return [choice(i) for i in range(len(entries))]


def _split_scores(box: Box, input_gains: Floats | None, slopes: Floats) -> Floats:
    """What splitting each input may gain, for each unit of its radius."""
    scores = np.abs(np.nan_to_num(slopes, posinf=0, neginf=0))
    scores += scores.mean(1, keepdims=True) * (0.3 if input_gains is None else 0.01) + 1e-30
    if input_gains is None:
        return scores
    return scores + input_gains / np.where(box.radius > 0, box.radius, 1)


def _clipped(box: Box, slopes: Floats, room: Floats, is_token: Bools) -> Box:
    """The box, less the part where some margin is proved already.

    A margin's bound rises from its worst corner at its slopes. It has `room` to rise before it
    holds, so an input further from that corner than `room / slope` needs no more work.
    """
    lower, upper = (end[:, None].astype(DOUBLE) for end in (box.lower, box.upper))
    with np.errstate(all="ignore"):
        reach = room[..., None] / np.abs(slopes) * (1 + 1e-9) + 1e-15 * np.maximum(-lower, upper)
        reach = np.where(is_token[None, None] | ~(reach > 0), np.inf, reach)
        first = np.where(slopes < 0, upper - reach, lower).max(1)
        last = np.where(slopes > 0, lower + reach, upper).min(1)
    dtype = box.lower.dtype
    return Box(
        np.maximum(box.lower, rounded(first, dtype, -1)),
        np.minimum(box.upper, rounded(last, dtype, 1)),
    )


def _with(values: Floats, position: int, value: float) -> Floats:
    changed = values.copy()
    changed[position] = value
    return changed


def _bytes(part: _Part) -> int:
    return sum(array.nbytes for array in part.domain if array is not None)
