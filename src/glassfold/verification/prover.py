"""What is known of each clause of each row, and the moves that add to it, cheapest first."""

import time
from collections.abc import Callable, Iterator
from typing import Any, final

import jax
import numpy as np

from glassfold.core.batches.padding import power_of_two
from glassfold.core.precision import DOUBLE
from glassfold.core.term import Network
from glassfold.core.values import Numeric, Value
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification import beta_crown, pgd
from glassfold.verification.beta_crown import Bounded, Domains
from glassfold.verification.boxes import Box, Rounding
from glassfold.verification.claims import Goals, Margins
from glassfold.verification.propagation.alpha_crown import Effort
from glassfold.verification.propagation.ibp import Setting
from glassfold.verification.regions import Boxes, entries_of

CALL = 1e9  # the multiplications that one compiled call should take: about a tenth of a second


def width_for(count: int, work: float, most: int = 1024) -> int:
    return min(power_of_two(count), power_of_two(max(1, int(CALL // work))), most)


def pieces(items: Ints, width: int) -> Iterator[tuple[Ints, Ints]]:
    """Each run of `width` items, and the same repeated to fill the width."""
    for start in range(0, len(items), width):
        run = items[start : start + width]
        yield run, run[np.arange(width) % len(run)]


def at(values: Value, rows: Ints | int) -> Value:
    return jax.tree.map(lambda a: a[rows], values)


@final
class Prover:
    """`proved` is a lower bound on each clause over its row's box, and `found` is the least value
    that it was seen to take. `confirm` runs the network itself on a suspect input."""

    def __init__(
        self,
        net: Network,
        boxes: Boxes,
        goals_for: Callable[[Floats, Bools], Goals],
        timeout: float,
        seed: int,
        confirm: Callable[[int, Value], bool] | None = None,
    ) -> None:
        self.deadline, self.random = time.monotonic() + timeout, np.random.default_rng(seed)
        self.net, self.boxes, self.confirm = net, boxes, confirm or self._breaks
        tokens_vary = bool(np.any((boxes.outer.lower != boxes.outer.upper)[:, boxes.is_token]))
        self.setting = Setting(Rounding(boxes.centres.dtype, DOUBLE), tokens_vary)
        first = np.zeros(1, int)
        self.size = beta_crown.survey(
            net, boxes.frame_of(first), at(boxes.outer, first), self.setting
        )
        rows = np.arange(len(boxes))
        ys, self.live = self.outputs(rows, boxes.centres)
        self.goals = goals_for(ys, self.live)
        self.shape = self.goals.margins(first).constants.shape[1:]
        self.needed = np.broadcast_to(self.goals.needed, (len(rows), self.shape[0]))
        self.proved = np.full(self.needed.shape, -np.inf)
        self.found = np.full(self.needed.shape, np.inf)
        self.witnesses: dict[tuple[int, int], Any] = {}  # by default, the centre
        self.counterexamples: dict[int, Value] = {}
        self.is_hopeless: Any = ~np.isfinite(ys).all(1)
        for run, _ in pieces(rows, width_for(len(rows), 100 * ys.shape[1] * np.prod(self.shape))):
            self.found[run] = pgd.clause_values(ys[run], self.goals.margins(run))
        for row in np.flatnonzero((self.found <= self.needed).any(1)).tolist():
            self._confirm(row, boxes.centres[row])

    @property
    def has_time(self) -> bool:
        return time.monotonic() < self.deadline

    def holds(self, bound: Floats | float, needed: Floats) -> Bools:
        return bound > needed if self.goals.is_strict else (bound >= needed) & (bound > -np.inf)

    @property
    def is_refuted(self) -> Bools:
        return np.isin(np.arange(len(self.boxes)), list(self.counterexamples))

    @property
    def undecided(self) -> Bools:
        """Rows × clauses."""
        return (
            ~self.holds(self.proved, self.needed) & ~(self.is_refuted | self.is_hopeless)[:, None]
        )

    @property
    def aims(self) -> Floats:
        """The bound at which a clause's value is known well enough."""
        assert self.goals.aims is not None
        with np.errstate(invalid="ignore"):
            return self.goals.aims(self.found)

    @property
    def wanted(self) -> Bools:
        if self.goals.aims is None:
            return self.undecided
        return self.undecided | ((self.proved < self.aims) & ~self.is_hopeless[:, None])

    def outputs(self, rows: Ints, entries: Floats) -> tuple[Floats, Bools]:
        width, done = width_for(len(rows), self.size.work), []
        for run, filled in pieces(np.arange(len(rows)), width):
            found = pgd.outputs(self.net, self.boxes.frame_of(rows[filled]), entries[filled])
            done.append([np.asarray(part)[: len(run)] for part in found])
        ys, live = map(np.concatenate, zip(*done, strict=True))
        return ys.astype(DOUBLE), live

    def one_clause(self, rows: Ints, clauses: Ints) -> Margins:
        distinct, which = np.unique(rows, return_inverse=True)
        return Margins(*(a[which, clauses][:, None] for a in self.goals.margins(distinct)))

    def witness(self, row: int, clause: int) -> Value:
        return self.boxes.example(row, self.witnesses.get((row, clause), self.boxes.centres[row]))

    def seen(self, rows: Ints, clauses: Ints, values: Floats, entries: Floats) -> None:
        """Take note of the values that some inputs gave."""
        for i in np.flatnonzero(values < self.found[rows, clauses]):
            goal = int(rows[i]), int(clauses[i])
            if values[i] < self.found[goal]:
                self.found[goal], self.witnesses[goal] = values[i], entries[i].copy()
                if values[i] <= self.needed[goal]:
                    self._confirm(goal[0], entries[i])

    def _confirm(self, row: int, entries: Floats) -> None:
        if row not in self.counterexamples:
            x = self.boxes.example(row, entries)
            if self.confirm(row, x):
                self.counterexamples[int(row)] = x

    def _breaks(self, row: int, x: Value) -> bool:
        y = np.zeros(self.live.shape[1])
        y[self.live[row]] = entries_of(self.net.cod, self.net(x))
        if self.goals.is_broken is not None:
            return bool(np.isfinite(y).all()) and self.goals.is_broken(row, y)
        values = pgd.clause_values(y[None], self.goals.margins(np.array([row])))[0]
        return bool(np.any(values < self.needed[row]))

    def use_ibp(self) -> None:
        rows = np.flatnonzero(self.wanted.any(1))
        for run, filled in pieces(rows, width_for(len(self.boxes), 4 * self.size.work, 256)):
            margins, frame = self.goals.margins(filled), self.boxes.frame_of(filled)
            least = beta_crown.by_ibp(
                self.net, frame, at(self.boxes.outer, filled), margins, self.setting
            )
            self._learn(run, least, margins)
            if not self.has_time:
                return

    def _learn(self, rows: Ints, least: Numeric, margins: Margins) -> None:
        with np.errstate(invalid="ignore"):
            bounds = np.nan_to_num(
                np.asarray(least) + margins.constants, nan=-np.inf, posinf=np.inf, neginf=-np.inf
            )
        self.proved[rows] = np.maximum(self.proved[rows], bounds.max(-1)[: len(rows)])

    def use_crown(self, effort: Effort) -> Iterator[tuple[int, Bounded]]:
        rows = np.flatnonzero(self.wanted.any(1))
        cost = min(effort.work, 2 * self.size.work * self.size.inner_values)
        cost += 4 * self.size.work * effort.steps * np.prod(self.shape)
        for run, filled in pieces(rows, width_for(len(rows), cost, 16)):
            if not self.has_time:
                return
            margins, roots = self.goals.margins(filled), Domains(at(self.boxes.outer, filled))
            frame = self.boxes.frame_of(filled)
            found = jax.device_get(
                beta_crown.by_crown(self.net, frame, roots, margins, self.setting, effort)
            )
            self._learn(run, found.least, margins)
            yield from ((int(row), at(found, i)) for i, row in enumerate(run))

    def search_all(self, fewest: int) -> None:
        """From the centre and from random starts: `fewest` in all, or enough to fill a call."""
        has_aims = self.goals.aims is not None
        wanted = self.undecided | (has_aims & ~self.is_hopeless[:, None])
        goals = np.argwhere(wanted)
        if len(goals):
            starts = max(fewest, self.search_width // len(goals))
            tasks = np.column_stack(
                [np.tile(goals, (starts, 1)), np.arange(starts).repeat(len(goals))]
            )
            while len(tasks) and self.has_time:
                (rows, clauses, turn) = tasks[: self.search_width].T
                tasks = tasks[self.search_width :]
                self.search(rows, clauses, at(self.boxes.inner, rows), turn == 0)
                tasks = tasks if self.goals.aims else tasks[~self.is_refuted[tasks[:, 0]]]

    @property
    def search_width(self) -> int:
        return width_for(256, pgd.STEPS * self.size.work / 4)

    def search(
        self, rows: Ints, clauses: Ints, box: Box, from_centre: Bools | bool = False
    ) -> None:
        filled = np.arange(self.search_width) % len(rows)
        is_first = np.broadcast_to(from_centre, len(rows))[filled] & (
            np.arange(len(filled)) < len(rows)
        )
        rows, clauses, box = rows[filled], clauses[filled], at(box, filled)
        shares, is_token = self.random.random(box.lower.shape), self.boxes.is_token[None]
        start = box.lower + shares * (box.upper.astype(DOUBLE) - box.lower + is_token)
        start = np.where(is_token, np.floor(start), start)
        start = np.where(is_first[:, None], self.boxes.centres[rows], start)
        start = np.clip(start, box.lower, box.upper).astype(box.lower.dtype)
        margins = self.one_clause(rows, clauses)
        found = pgd.attack(self.net, self.boxes.frame_of(rows), box, start, margins)
        self.seen(rows, clauses, *jax.device_get(found))
