"""Forecast origins (the times that forecasts are made from), with windows built on demand."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, final

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from glassfold.core.term import Network
from glassfold.data.schema.frequency import Frequency
from glassfold.data.schema.panels import Panel
from glassfold.data.schema.placing import Name
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.forecast.layout import WindowLayout
from glassfold.tasks.outputs import check_finite

_ENTRIES_AT_ONCE = 2**20


@final
@dataclass(frozen=True, eq=False)
class SeriesStack:
    """The rows of all the time series of a file, concatenated in one array."""

    layout: WindowLayout
    names: list[Name]
    starts: Ints  # the position of each series' first step
    stops: Ints
    raw: Floats  # with NaN for what is not known
    values: Floats  # with the last reading carried forward
    grids: list[Frequency]  # of each series
    given: Floats  # `raw` before any outlier was blanked

    @staticmethod
    def of(panel: Panel, layout: WindowLayout, before_repair: Panel) -> "SeriesStack":
        starts, stops = np.array([(one.start, one.stop) for one in panel.values()]).T
        raw = pd.DataFrame(np.vstack([one.values for one in panel.values()]))
        medians = {i: reading.median for i, reading in enumerate(layout.readings)}
        filled = raw.groupby(np.repeat(np.arange(len(starts)), stops - starts)).ffill()
        grids = [one.grid or layout.frequency for one in panel.values()]
        values = np.ascontiguousarray(filled.fillna(medians))
        given = raw.to_numpy()
        if before_repair is not panel:
            given = np.vstack([series.values for series in before_repair.values()])
        return SeriesStack(layout, list(panel), starts, stops, raw.to_numpy(), values, grids, given)

    @cached_property
    def firsts(self) -> Ints:
        """The index of each series' first row in the stacked array, then the total row count."""
        return np.cumsum([0, *(self.stops - self.starts)])

    @cached_property
    def ends(self) -> Ints:
        """For each series, the position on the time grid just after its last known target."""
        known, ends = self.origins(), self.starts.copy()
        np.maximum.at(ends, known.owners, known.positions + 1)
        return ends

    @cached_property
    def _calendar(self) -> tuple[Ints, Floats]:
        layout, spans = self.layout, np.unique(np.column_stack([self.starts, self.stops]), axis=0)
        each = [np.arange(a - layout.span, b + layout.span) for a, b in spans.tolist()]
        dates = np.unique(np.concatenate(each))
        return dates, layout.frequency.calendar(dates, layout.cycles)

    def origins(self, least: int = 0, since: Ints | None = None) -> "Origins":
        """Return a forecast origin for each step with a known target and `least` steps of history.

        `since` gives each series' earliest allowed position.
        """
        owners = np.repeat(np.arange(len(self.names)), self.stops - self.starts)
        positions = np.arange(len(owners)) + (self.starts - self.firsts[:-1])[owners]
        first = self.starts + least if since is None else np.maximum(self.starts + least, since)
        kept = ~np.isnan(self.raw[:, 0]) & (positions >= first[owners])
        return Origins(self, owners[kept], positions[kept])

    def targets(self, owner: int, filled: bool = True) -> Floats:
        return (self.values if filled else self.raw)[self.firsts[owner] : self.firsts[owner + 1], 0]


@final
@dataclass(frozen=True, eq=False)
class Origins:
    """A set of forecast origins, each a series and the position of the first step to forecast."""

    stack: SeriesStack
    owners: Ints
    positions: Ints
    most: int | None = None  # a cap on the steps read before each, to simulate a short series

    def __len__(self) -> int:
        return len(self.owners)

    def __getitem__(self, chosen: Any) -> "Origins":
        return replace(self, owners=self.owners[chosen], positions=self.positions[chosen])

    @property
    def layout(self) -> WindowLayout:
        return self.stack.layout

    def under(self, layout: WindowLayout) -> "Origins":
        return replace(self, stack=replace(self.stack, layout=layout))

    def in_parts(self) -> Iterator["Origins"]:
        each = max(1, _ENTRIES_AT_ONCE // self.layout.dom.size)
        return (self[first : first + each] for first in range(0, len(self), each))

    @property
    def lengths(self) -> Ints:
        """The number of steps of history before each origin."""
        lengths = self.positions - self.stack.starts[self.owners]
        return lengths if self.most is None else np.minimum(lengths, self.most)

    def dates(self, first: int, stop: int) -> list[Any]:
        """Return the dates from `first` up to `stop` steps after each forecast origin."""
        positions = self.positions[:, None] + np.arange(first, stop)[None]
        dates, grids = np.empty(positions.shape, object), self.stack.grids
        for grid in {grids[owner] for owner in np.unique(self.owners)}:
            on_grid = np.array([other == grid for other in grids])[self.owners]
            texts = np.array(grid.format_positions(positions[on_grid].ravel()), object)
            dates[on_grid] = texts.reshape(-1, stop - first)
        return dates.ravel().tolist()

    @property
    def keys(self) -> Ints:
        """An id for each origin, which is the same for one date of one series in any file."""

        def hashed(name: Name) -> int:
            digest = hashlib.blake2b(repr(name).encode(errors="replace"), digest_size=7).digest()
            return int.from_bytes(digest) if name else 0

        return np.array([*map(hashed, self.stack.names)], np.int64)[self.owners] + self.positions

    def sources(self) -> Ints:
        """Return which step of its series fills each step of each origin's window and horizon.

        A series that is shorter than the window is padded by repeating its first season, or its
        first value.
        """
        layout, lengths, periods = self.layout, self.lengths, np.array([1, *self.layout.seasons])
        steps = np.arange(-layout.window, layout.span)[None]
        lines = np.where(steps < 0, steps % periods[:, None], steps)
        period = periods.searchsorted(np.maximum(lengths, 1), "right") - 1
        real = np.minimum(lengths, layout.window)
        return (
            sliding_window_view(lines, layout.span, axis=1)[period, real]
            + (lengths - real)[:, None]
        )

    def _rows(self, steps: Ints) -> Ints:
        firsts = self.stack.firsts
        steps = steps + (self.positions - self.stack.starts[self.owners] - self.lengths)[:, None]
        return np.minimum(firsts[self.owners, None] + steps, firsts[self.owners + 1, None] - 1)

    def rows(self) -> Ints:
        """Return the index into the stacked series of each origin's window and horizon steps."""
        return self._rows(self.sources())

    def values(self) -> Floats:
        """Return the data in the user's units, as origins × (window + horizon) × columns."""
        return self.stack.values.take(self.rows(), axis=0)

    def history(self) -> Floats:
        """Return the target's past values in each origin's window, minus the target's offset."""
        rows = self._rows(self.sources()[:, : self.layout.window])
        return self.stack.values[rows, 0] - self.layout.readings[0].origin

    def inputs(self) -> NDArray[np.float32]:
        layout, (dates, waves) = self.layout, self.stack._calendar
        at = dates.searchsorted(self.positions - layout.window)[:, None]
        calendar = waves.take(at + np.arange(layout.span)[None], axis=0)
        return layout.encode(self.values(), calendar).astype(np.float32)

    def ahead(self, steps: int | None = None, column: Any = 0) -> Floats:
        """Return a column's true values for `steps` from each forecast origin; NaN if unknown."""
        later = self.lengths[:, None] + np.arange(steps or self.layout.horizon)[None]
        left = self.lengths + self.stack.stops[self.owners] - self.positions
        return np.where(later < left[:, None], self.stack.raw[self._rows(later), column], np.nan)

    def truths(self, steps: int | None = None) -> Floats:
        return self.ahead(steps) - self.layout.readings[0].origin

    def forecasts(self, net: Network, steps: int | None = None) -> Floats:
        """Run a network at each forecast origin, and return its first `steps` forecasts, or all."""
        return check_finite(
            np.vstack([net.batch(part.inputs())[:, :steps] for part in self.in_parts()])
        )
