"""The state that a forecast model keeps from training, and how it reads new files with it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, final

import numpy as np

from glassfold.core.term import Network
from glassfold.core.values import Fixed
from glassfold.data.kinds import Data
from glassfold.data.notes import note
from glassfold.data.readers.tables import Table, read_table
from glassfold.data.schema.columns import Extent
from glassfold.data.schema.frequency import Frequency
from glassfold.data.schema.panels import Panel, build_panel
from glassfold.data.schema.placing import Name, RowPlacement, format_series_name, of_series
from glassfold.data.schema.series import Series, TimeColumn, remove_outliers
from glassfold.data.schema.targets import Quantity
from glassfold.data.schema.zones import Ticks
from glassfold.errors import GlassfoldError, counted, listed
from glassfold.ndarrays import Bools, Floats
from glassfold.tasks.capabilities import Forecasts, HasDomain, Perturbable
from glassfold.tasks.forecast.layout import SeriesColumn, WindowLayout
from glassfold.tasks.forecast.networks.unfolds import unfold_over_horizon
from glassfold.tasks.forecast.origins import Origins, SeriesStack
from glassfold.tasks.forecast.outliers import Limits, with_outlier_layer
from glassfold.tasks.forecast.scaling import TargetScaling
from glassfold.tasks.protocol import Examples, Trainable

COVERAGE = 0.9
_FEWEST_TO_SCORE = 7


@final
@dataclass(frozen=True)
class Memories:
    """The last training rows of many series, concatenated so that a model can store them."""

    names: tuple[Name, ...]
    starts: Fixed
    lengths: Fixed
    values: Fixed

    @staticmethod
    def of(panel: Panel) -> "Memories":
        starts, lengths = np.array([(one.start, len(one)) for one in panel.values()]).T
        values = np.vstack([one.values for one in panel.values()])
        return Memories(tuple(panel), *map(Fixed, (starts, lengths, values)))

    def panel(self) -> Panel:
        each = np.split(self.values.array, np.cumsum(self.lengths.array)[:-1])
        series = map(Series, self.starts.array.tolist(), each)
        return dict(zip(self.names, series, strict=True))


@dataclass(frozen=True)
class Windowed(Trainable, Forecasts, HasDomain, Perturbable):
    target: Quantity
    clock: TimeColumn
    frequency: Frequency
    readings: tuple[SeriesColumn, ...]
    cycles: tuple[str, ...]
    window: int
    margins: tuple[float, ...]  # half the interval's width at each step, in `scaling`'s units
    memory_start: int = 0
    memory: tuple[tuple[float, ...], ...] = ()  # the last rows of the training file's one series
    naming: tuple[str, ...] = ()  # the columns that name a series
    memories: Memories | None = None  # in place of `memory`, if there are such columns
    naive_errors: tuple[float | None, ...] = ()  # MASE's scale, for each series that is remembered
    seasons: tuple[int, ...] | None = None  # None for the calendar's
    fewest: int | None = None  # the steps that a forecast needs, if fewer than the window will do
    scaling: TargetScaling | None = None  # None if the margins are in the target's own units
    is_non_negative: bool = False
    is_direct: bool = False  # whether the network gives the whole horizon, and is not unfolded
    # Pairs of a series length and the factor that widens the margins from that length on.
    widenings: tuple[tuple[int, float], ...] = ()
    # The step of the horizon that is explained or proved, and whether for future rows only.
    step: int = 1
    is_future_only: bool = False
    domain: tuple[tuple[float, float, bool], ...] = ()  # each reading's extent over every row
    outlier_limits: tuple[Limits, ...] = ()  # past these, a value is read as its median
    repairs_outliers: bool = True  # whether `predict` replaces them, as it did for older files
    # exponential smoothing's state before each memory
    smoothers: tuple[tuple[float, ...], ...] = ()

    @property
    def horizon(self) -> int:
        return len(self.margins)

    @cached_property
    def layout(self) -> WindowLayout:
        usual = () if self.frequency.season is None else (self.frequency.season,)
        seasons = usual if self.seasons is None else self.seasons
        return WindowLayout(
            self.readings, self.frequency, self.cycles, seasons, self.window, self.horizon
        )

    @cached_property
    def remembered(self) -> Panel:
        if self.memories is not None:
            return self.memories.panel()
        return {(): Series(self.memory_start, np.array(self.memory))} if self.memory else {}

    @cached_property
    def extents(self) -> list[Extent]:
        """The range that proofs cover in each column; of label indices, if it is categorical."""
        return [Extent(*extent, allows_missing=False) for extent in self.domain]

    def outside_domain(self, stack: SeriesStack) -> Bools:
        """Return a rows × columns mask of the series' values outside the model's domain."""
        each = zip(self.extents, stack.values.T, strict=True)
        is_replaced = np.isnan(stack.raw) & ~np.isnan(stack.given)
        return np.transpose([extent.excludes(values) for extent, values in each]) | is_replaced

    @property
    def repaired_columns(self) -> list[int]:
        """The columns whose outliers `predict` replaces before the network sees them."""
        may_jump = [i for i, reading in enumerate(self.readings) if i and reading.wild_jump]
        return may_jump if self.repairs_outliers else []

    def over_steps(self, net: Network, steps: int) -> Network:
        """Extend `net` to forecast at least `steps` ahead, and put the outlier layer first."""
        unfolded, entries = (
            unfold_over_horizon(net, self.layout, steps),
            np.arange(self.layout.dom.size),
        )
        return with_outlier_layer(unfolded, self.layout, self.outlier_limits, entries)

    @property
    def known(self) -> list[int]:
        return [i for i, reading in enumerate(self.readings) if reading.role == "known"]

    @property
    def needed(self) -> int:
        """The number of steps of history that a forecast needs."""
        return self.fewest or self.window

    @property
    def needed_to_score(self) -> int:
        """The number of steps of history that a forecast needs before it is scored."""
        usual = min(self.window, max(_FEWEST_TO_SCORE, 2 * self.layout.lag))
        return usual if self.naming else self.needed

    def panel(self, table: Table, is_future: bool = False) -> Panel:
        """Read a table as evenly spaced time series, one for each series name.

        A table that has the columns known in advance but no target column is read as the dates that
        follow the training data.
        """
        is_alone = not is_future and bool(self.known) and not table.matches(self.target.name)
        wanted = (r.name for r in self.readings if r.role == "known" or not (is_future or is_alone))
        table.require([self.clock.name, *self.naming, *wanted])
        columns = {reading.name: reading.coding for reading in self.readings}
        panel = build_panel(table, self._times(table), self.frequency, columns, self.naming)
        if is_alone:
            ends = {name: memory.stop for name, memory in self.remembered.items()}
            if any(series.start < ends.get(name, series.start) for name, series in panel.items()):
                table.require([self.target.name])
            note(
                f"{table.source} has no {self.target.name!r}, so it was read as the future that "
                "follows the training file."
            )
        return panel

    def _times(self, table: Table) -> Ticks:
        return self.frequency.on_clock(self.clock.stamps(table))

    def with_memory(self, panel: Panel) -> Panel:
        """Prepend the model's stored training rows to each series that continues those rows."""
        if new := [format_series_name(name) for name in panel if name not in self.remembered]:
            are = "is" if len(new) == 1 else "are"
            note(f"{len(new):,} of the series {are} new since training: {listed(new, most=4)}.")

        def joined(series: Series, memory: Series | None) -> Series:
            if memory is None:
                return series
            if np.isnan(series.values[:, 0]).all() and series.start <= memory.stop < series.stop:
                series = series.last(series.stop - memory.stop)  # it has only the future to add
            return series.after(memory) if series.continues(memory) else series

        return {
            name: joined(new_rows, self.remembered.get(name)) for name, new_rows in panel.items()
        }

    def stacked(
        self, panel: Panel, keep_from: float = -math.inf, quietly: bool = False
    ) -> SeriesStack:
        """Concatenate the series in one array, and replace their outliers.

        Outliers from time position `keep_from` on are kept, except in `repaired_columns`.
        """
        if self.naming:
            panel = {name: series.from_first_target() for name, series in panel.items()}
        before_repair = panel
        for i, reading in enumerate(self.readings):
            if reading.wild_jump is not None:
                name = None if quietly else reading.name
                kept = math.inf if i in self.repaired_columns else keep_from
                panel = {
                    (): remove_outliers(panel[()], i, reading.wild_jump, name, self.frequency, kept)
                }
        stack = SeriesStack.of(panel, self.layout, before_repair)
        if not quietly:
            self._note_far_outliers(stack)
        return stack

    def _note_far_outliers(self, stack: SeriesStack) -> None:
        each = zip(self.readings, self.outlier_limits, stack.raw.T, strict=False)
        for reading, limits, values in each:
            if limits and (count := int(np.sum((values < limits[0]) | (values > limits[1])))):
                note(
                    f"{reading.name!r} has {counted(count, 'reading')} below {limits[0]:.6g} or "
                    f"above {limits[1]:.6g}. The model treats such a value as an outlier, and in "
                    "its place uses one at or near the column's median."
                )

    def examples(self, data: Data | Table) -> Examples:
        """Return an example for each row with enough history, counting stored training rows."""
        (table := read_table(data)).require([self.target.name])
        panel = self.panel(table)
        stack = self.stacked(self.with_memory(panel))
        starts = np.array([series.start for series in panel.values()])
        scored = stack.origins(self.needed_to_score, starts)
        if not len(scored):
            longest = int(np.argmax(stack.stops - stack.starts))
            raise self.too_short(stack, longest, stack.stops[longest], self.needed_to_score + 1)
        if unscored := len(stack.origins(0, starts)) - len(scored):
            some = f"The first {counted(unscored, 'step')}"
            some = (
                f"At the start of their series, {counted(unscored, 'step')}"
                if self.naming
                else some
            )
            note(
                f"{some} only fill the window (the history that a forecast reads) and are not "
                "scored, since the file does not continue from the end of the training file."
            )
        return examples_of(scored)

    def too_short(self, stack: SeriesStack, owner: int, stop: int, needed: int) -> GlassfoldError:
        name, other = stack.names[owner], ""
        if name in self.remembered:
            (resumes,) = self.frequency.format_positions(self.remembered[name].stop)
            other = f", or a file that continues the training file at {resumes}"
        return GlassfoldError(
            f"The history is too short to forecast from. A series needs {counted(needed, 'step')} "
            f"with {self.target.name!r}{of_series(name)}{other}. This one has "
            f"{stop - stack.starts[owner]}."
        )

    def placed(self, data: Data) -> Origins:
        """Return, for each row of the file, the origin of a one-step forecast of that row."""
        table = read_table(data)
        stack = self.stacked(self.with_memory(self.panel(table)))
        owners, names, times, _ = RowPlacement.of(
            table, self._times(table), self.frequency, self.naming
        )
        places = {name: i for i, name in enumerate(stack.names)}
        owners = np.array([places[name] for name in names])[owners]
        return Origins(stack, owners, self.frequency.positions(times))

    def interval(self, guesses: Floats, origins: Origins) -> tuple[Floats, Floats]:
        margins = np.array(self.margins[: guesses.shape[1]])[None]
        scaling = self.scaling or TargetScaling(None)
        if self.scaling is not None:
            lengths, factors = np.transpose([(0, 1.0), *self.widenings])
            widening = factors[lengths.searchsorted(origins.lengths, "right") - 1]
            margins = margins * (widening * scaling.units_at(origins))[:, None]
        lower, upper = (scaling.backward(scaling.forward(guesses) + s * margins) for s in (-1, 1))
        lower = np.minimum(np.maximum(lower, 0) if self.is_non_negative else lower, guesses)
        return lower, np.maximum(upper, guesses)

    def written(self, origin: Origins, values: Floats, first: int = 0) -> list[dict[str, Any]]:
        """Return one forecast's input `values` as the table rows that `predict` would take."""
        dates = origin.dates(-self.window, self.horizon if self.known else 0)
        name = dict(zip(self.naming, origin.stack.names[origin.owners[0]], strict=True))
        at_origin, as_read = values[self.window - 1], origin.values()[0, self.window - 1]
        for reading, new, old in zip(self.readings, at_origin, as_read, strict=True):
            if reading.name in name and new != old:  # a part of the name is an input too
                name[reading.name] = reading.labels[int(new)] if reading.labels else f"{new:g}"

        def cell(step: int, i: int, reading: SeriesColumn) -> Any:
            if reading.role == "constant":
                return reading.written(values[self.window - 1, i])
            is_unknown = step >= self.window and reading.role == "past"
            return None if is_unknown else reading.written(values[step, i])

        return [
            {self.clock.name: date}
            | {r.name: cell(step, i, r) for i, r in enumerate(self.readings)}
            | name
            for step, date in enumerate(dates)
            if step >= first
        ]


def examples_of(origins: Origins) -> Examples:
    return Examples(origins, origins.truths(1)[:, 0], origins.keys)
