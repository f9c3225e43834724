"""Lays out a forecast's input vector, from the past window and the columns known in advance."""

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
class SeriesColumn:
    """The schema of one input column of a forecast.

    A numeric column has the offset `origin` subtracted from it, and a categorical one is one-hot
    encoded.
    """

    name: str
    median: float  # for a category, the index of its commonest level
    origin: float
    wild_jump: float | None  # the largest jump that is not an outlier; None for no limit
    range: tuple[float, float] | None = None  # in training, without outliers
    whole: bool = False  # whether those were whole numbers
    role: Role = "past"
    category: CategoryColumn | None = None

    @property
    def is_flag(self) -> bool:
        return self.category is None and self.whole and self.range == (0, 1)

    @property
    def coding(self) -> Coding:
        """How to parse this column's cells: as categories, as yes or no, or as numbers.

        A yes/no column is recognised by its range of 0 to 1, since averaging rows leaves fractions.
        """
        return Coding(self.category, None if self.range is None else self.range == (0, 1))

    @property
    def levels(self) -> list[int]:
        """The category index of each of this column's one-hot inputs; `[NUMBER]` if numeric."""
        category = self.category
        return (
            [NUMBER]
            if category is None
            else list(range(len(category.levels) + category.pools_rare))
        )

    @property
    def labels(self) -> tuple[str, ...]:
        return () if self.category is None else (*self.category.names, "(any other)")

    def written(self, value: float) -> float | str | None:
        """Return a value as a file would hold it: a number, a label, or None for a blank."""
        return (self.labels[int(value)] or None) if self.category else float(value)


class WindowEntries(NamedTuple):
    """The time step, column and category that each entry of a forecast's input vector holds.

    The calendar features are numbered after the data's columns.
    """

    steps: Ints  # counted from the window's first
    columns: Ints
    levels: Ints


@final
@dataclass(frozen=True)
class WindowLayout:
    """The layout of a forecast's input vector, which has three blocks.

    `past` is the window's steps × the columns whose future is unknown, target first. `given` is the
    steps of the window and the horizon × the columns known in advance and the calendar features.
    `constants` is the columns that never change within a series.
    """

    readings: tuple[SeriesColumn, ...]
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
        """The seasonal period in steps, if it is shorter than the window, and otherwise 1."""
        return next((season for season in self.seasons[:1] if season < self.window), 1)

    def _row(self, role: Role) -> Ints:
        """Return (column index, category index) for one time step's inputs with this `role`.

        The role says whether a column is known only in the past, known in advance, or constant.
        """
        numbered = enumerate(self.readings)
        entries = [(i, level) for i, r in numbered if r.role == role for level in r.levels]
        waves = range(len(self.readings), len(self.readings) + 2 * len(self.cycles))
        entries += [(i, NUMBER) for i in waves if role == "known"]
        return np.array(entries, int).reshape(-1, 2)

    @cached_property
    def _blocks(self) -> list[Ints]:
        """The vector's three blocks, each as steps × entries × (step, column, category)."""
        steps: dict[Role, range] = {"past": range(self.window), "known": range(self.span)}
        steps["constant"] = range(self.window - 1, self.window)
        return [
            np.dstack(np.broadcast_arrays(np.array(span)[:, None], *self._row(role).T[:, None]))
            for role, span in steps.items()
        ]

    @cached_property
    def entries(self) -> WindowEntries:
        return WindowEntries(*np.vstack([block.reshape(-1, 3) for block in self._blocks]).T)

    @property
    def dom(self) -> Array:
        return Array(len(self.entries.steps))

    def _places(self, block: int) -> Ints:
        *before, (steps, width) = (array.shape[:2] for array in self._blocks[: block + 1])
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
        """The indices that rearrange the flat input vector as a recurrent network's steps × inputs.

        Each step has its own past-only columns, the next step's columns that are known in advance,
        and the columns that are constant within a series.
        """
        constants = np.tile(self.constants, (self.window, 1))
        return np.hstack([self.past, self.given[1 : self.window + 1], constants])

    @cached_property
    def origins(self) -> Floats:
        """The offset subtracted from each entry of the input vector, to keep float32 precise."""
        offsets = [reading.origin for reading in self.readings] + [0.0, 0.0] * len(self.cycles)
        return np.array(offsets)[self.entries.columns]

    def encode(self, values: Floats, calendar: Floats) -> Floats:
        """Build input vectors from `values` and `calendar`, each examples × steps × columns."""
        table, (steps, columns, levels) = np.dstack([values, calendar]), self.entries
        xs = table.reshape(len(table), -1).take(steps * table.shape[2] + columns, axis=1)
        hot = np.flatnonzero(levels != NUMBER)
        xs[:, hot] = xs[:, hot] == levels[None, hot]
        return xs - self.origins[None]

    def calendar(self, origins: Ints) -> Floats:
        dates = origins[:, None] + np.arange(-self.window, self.horizon)[None]
        distinct, which = np.unique(dates, return_inverse=True)
        return self.frequency.calendar(distinct, self.cycles)[which.reshape(dates.shape)]

    def decode(self, x: NDArray[np.float32], values: Floats) -> Floats:
        """Return `values` (steps × columns) with its numbers read back from the input vector `x`.

        Each number is the shortest decimal that reads back as the same float32.
        """
        (steps, columns, levels), decoded = self.entries, values.copy()
        is_number = (levels == NUMBER) & (columns < len(self.readings))
        decoded[steps[is_number], columns[is_number]] = (
            x[is_number].astype(str).astype(float) + self.origins[is_number]
        )
        return decoded
