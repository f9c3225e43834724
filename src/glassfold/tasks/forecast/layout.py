"""How a network reads a series: the rows before an origin and after it, as one vector."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, final

import numpy as np
from numpy.typing import NDArray

from glassfold.core.types import Array
from glassfold.data.schema.columns import CategoryColumn
from glassfold.data.schema.frequency import Frequency
from glassfold.data.schema.history import Role
from glassfold.data.schema.panels import Coding
from glassfold.ndarrays import Floats, Ints

NUMBER = -1  # the level of an entry that stands for no category


@final
@dataclass(frozen=True)
class Reading:
    """A column of the window. The network gets a number less `origin`, and a category one-hot."""

    name: str
    median: float  # of a category, the number of its commonest level
    origin: float
    wild_jump: float | None
    range: tuple[float, float] | None = None  # of its sane values in training
    whole: bool = False  # whether those were whole numbers
    role: Role = "past"
    category: CategoryColumn | None = None

    @property
    def is_flag(self) -> bool:
        return self.category is None and self.whole and self.range == (0, 1)

    @property
    def coding(self) -> Coding:
        """Repeated dates may have averaged a flag, and the oldest files have no range."""
        return Coding(self.category, None if self.range is None else self.range == (0, 1))

    @property
    def levels(self) -> list[int]:
        """One for each of its entries."""
        own = self.category
        return [NUMBER] if own is None else list(range(len(own.levels) + own.pools_rare))

    @property
    def labels(self) -> tuple[str, ...]:
        return () if self.category is None else (*self.category.names, "(any other)")

    def written(self, value: float) -> float | str | None:
        return (self.labels[int(value)] or None) if self.category else float(value)


class Entries(NamedTuple):
    """Where each entry of the vector comes from. The calendar's columns follow the readings."""

    steps: Ints  # counted from the window's first
    columns: Ints
    levels: Ints


@final
@dataclass(frozen=True)
class Layout:
    """The vector has three blocks. `past` is the window's steps × the readings that stop at the
    origin, target first. `given` is the steps of the window and of the horizon × the known columns
    and the calendar. `constants` is what is the same all along a series."""

    readings: tuple[Reading, ...]
    frequency: Frequency
    cycles: tuple[str, ...]
    seasons: tuple[int, ...]
    window: int
    horizon: int

    @property
    def span(self) -> int:
        return self.window + self.horizon

    @property
    def lag(self) -> int:
        """The season, if the window holds one."""
        return next((season for season in self.seasons[:1] if season < self.window), 1)

    def _row(self, role: Role) -> Ints:
        """The column and the level of each entry that a step has in this role."""
        own = enumerate(self.readings)
        found = [(i, level) for i, r in own if r.role == role for level in r.levels]
        waves = range(len(self.readings), len(self.readings) + 2 * len(self.cycles))
        found += [(i, NUMBER) for i in waves if role == "known"]
        return np.array(found, int).reshape(-1, 2)

    @cached_property
    def _blocks(self) -> list[Ints]:
        """Steps × entries × (step, column, level)."""
        steps: dict[Role, range] = {"past": range(self.window), "known": range(self.span)}
        steps["constant"] = range(self.window - 1, self.window)
        return [
            np.dstack(np.broadcast_arrays(np.array(own)[:, None], *self._row(role).T[:, None]))
            for role, own in steps.items()
        ]

    @cached_property
    def entries(self) -> Entries:
        return Entries(*np.vstack([block.reshape(-1, 3) for block in self._blocks]).T)

    @property
    def dom(self) -> Array:
        return Array(len(self.entries.steps))

    def _places(self, block: int) -> Ints:
        *before, (steps, width) = (own.shape[:2] for own in self._blocks[: block + 1])
        first = sum(rows * columns for rows, columns in before)
        return first + np.arange(steps * width).reshape(steps, width)

    @property
    def past(self) -> Ints:
        return self._places(0)

    @property
    def given(self) -> Ints:
        return self._places(1)

    @property
    def constants(self) -> Ints:
        return self._places(2)[0]

    @property
    def rows(self) -> Ints:
        """What a network of one step reads: each row of the window, beside what is given of the
        step after it."""
        constants = np.tile(self.constants, (self.window, 1))
        return np.hstack([self.past, self.given[1 : self.window + 1], constants])

    @cached_property
    def origins(self) -> Floats:
        """What each entry leaves out."""
        own = [reading.origin for reading in self.readings] + [0.0, 0.0] * len(self.cycles)
        return np.array(own)[self.entries.columns]

    def encoded(self, values: Floats, calendar: Floats) -> Floats:
        """From examples × the span's steps × the readings, and the same of the calendar."""
        table, (steps, columns, levels) = np.dstack([values, calendar]), self.entries
        xs = table.reshape(len(table), -1).take(steps * table.shape[2] + columns, axis=1)
        hot = np.flatnonzero(levels != NUMBER)
        xs[:, hot] = xs[:, hot] == levels[None, hot]
        return xs - self.origins[None]

    def calendar(self, origins: Ints) -> Floats:
        dates = origins[:, None] + np.arange(-self.window, self.horizon)[None]
        distinct, which = np.unique(dates, return_inverse=True)
        return self.frequency.calendar(distinct, self.cycles)[which.reshape(dates.shape)]

    def decoded(self, x: NDArray[np.float32], values: Floats) -> Floats:
        """The span's `values` with the numbers of the vector `x`, each as the shortest decimal
        that is read back as it is."""
        (steps, columns, levels), found = self.entries, values.copy()
        own = (levels == NUMBER) & (columns < len(self.readings))
        found[steps[own], columns[own]] = x[own].astype(str).astype(float) + self.origins[own]
        return found
