"""The forecast task: the next value of one column, from a window of the rows before it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, final

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from glassfold.core.term import Network
from glassfold.core.types import Array
from glassfold.data.kinds import Data
from glassfold.data.notes import note
from glassfold.data.readers.tables import Table, read_table
from glassfold.data.schema.columns import origin_for
from glassfold.data.schema.frequency import Frequency
from glassfold.data.schema.history import History
from glassfold.data.schema.series import Clock, Series, regular, tamed, wild_jump
from glassfold.data.schema.targets import Quantity
from glassfold.drawing.pictures import Window
from glassfold.errors import GlassfoldError, counted, in_prose, whole_number
from glassfold.layers.shapes import flatten
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks import baselines, outputs
from glassfold.tasks.architectures import chosen_network
from glassfold.tasks.deployment import Deployment
from glassfold.tasks.forecast import networks, onnx_inputs
from glassfold.tasks.forecast.networks import RECIPE
from glassfold.tasks.forecast.space import Windows, window_space
from glassfold.tasks.options import Options
from glassfold.tasks.outputs import Outcomes
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.preprocessing import moments
from glassfold.tasks.protocol import Examples, Setup, Task
from glassfold.tasks.rows import target_column
from glassfold.tasks.spaces.fields import Field
from glassfold.tasks.spaces.space import Space
from glassfold.tasks.subject import Subject
from glassfold.tasks.variation import (
    ANY,
    Perturbation,
    Variation,
    described,
    in_units,
    usual_amount,
)
from glassfold.verification.regions import Neighbourhood

COVERAGE = 0.9
_LUCK = 1.1  # validation losses within this factor count as equal
_WAYS = {
    "level": "the level of {}",
    "change": "the change in {}, from the levels of the readings",
    "both": "the change in {}, as the mean of a network on levels and one on changes",
    "change_from_changes": "the change in {}, from the changes in the readings",
}


@final
@dataclass(frozen=True)
class Reading:
    """A column of the window. The network gets it less `origin`."""

    name: str
    median: float
    origin: float
    wild_jump: float | None
    range: tuple[float, float] | None = None  # of its sane values in training
    whole: bool = False  # whether those were whole numbers


@final
@dataclass(frozen=True)
class ForecastTask(Task):
    """The network's input has a row for each step of the window: the readings, target first,
    and then the calendar of the following step."""

    name = "forecast"
    reads_tables = True
    steps_ahead = 1

    target: Quantity
    clock: Clock
    frequency: Frequency
    readings: tuple[Reading, ...]
    cycles: tuple[str, ...]
    window: int
    margins: tuple[float, ...]  # half the width of the interval, for each step of the horizon
    memory_start: int = 0
    memory: tuple[tuple[float, ...], ...] = ()  # the last rows of the training file

    @classmethod
    def set_up(cls, data: Data, options: Options) -> Setup:
        horizon = whole_number("horizon", 1 if options.horizon is None else options.horizon)
        if options.time is None:
            raise GlassfoldError("A forecast needs the name of the time column.")
        table = read_table(data)
        history = History.read(table, target_column(table, options), options.time, options.test)
        task = cls._fitted_to(history, options.window, horizon)
        series = task._cleaned(history.series, keep_from=history.test_start)
        remembered = task._filled(series).last(2 * task.window + 5)
        task = replace(task, memory_start=remembered.start, memory=_nested(remembered.values))

        first = series.start + task.window
        train = task._windows(series, first, history.validation_start)
        validation = task._windows(series, history.validation_start, history.test_start, horizon)
        if history.separate_test is None:
            test = task._windows(series, history.test_start, series.stop)
        else:
            test = task._scored(history.separate_test)
        if not len(train.ys) or not len(validation.ys) or not len(test.ys):
            raise GlassfoldError(
                f"{task.target.name!r} is missing on too many dates to learn from."
            )

        mean, spread = moments(train.xs[:, -1])
        mean[0], spread[0], count = task.target.mean, task.target.scale, len(task.readings)
        mean[count:], spread[count:] = 0, 1
        _, moves = moments(np.diff(task._rows(series.before(history.validation_start)), axis=0))
        head = chosen_network(options.net, networks.named_networks(), 1, cls.name)
        ways = networks.candidates(head, mean, spread, moves[:count])
        dom = Array(*train.xs.shape[1:])
        candidates = {name: way.init(dom, seed=options.seed) for name, way in ways.items()}
        lags = {"persistence": 1, "seasonal_persistence": task.frequency.season or math.inf}
        rivals = {
            name: networks.persistence(int(lag)).init(dom)
            for name, lag in lags.items()
            if lag <= task.window
        }
        lagged = (networks.standardised(mean, spread) >> flatten()).init(dom)
        rivals |= baselines.linear(task.target, lagged, train, validation)
        return Setup(task, train, validation, test, candidates, RECIPE, rivals)

    @classmethod
    def _fitted_to(cls, history: History, window: int | None, horizon: int) -> "ForecastTask":
        training, frequency = history.series.before(history.validation_start), history.frequency
        usual = min(max(14, (frequency.season or 0) + 2), len(training) // 3)
        window = usual if window is None else whole_number("window", window)
        if window > len(training) - 4:
            raise GlassfoldError(
                f"A window of {window} is too long for {counted(len(training), 'training step')}."
            )
        if horizon > (held := history.test_start - history.validation_start) - 1:
            raise GlassfoldError(
                f"A horizon of {horizon} cannot be checked on {counted(held, 'validation step')}. "
                "Choose a shorter one, or give a longer series."
            )
        if frequency.season and frequency.season > window:
            note(f"The window holds no season of {frequency.season} steps: no seasonal baseline.")
        columns = tuple(
            Reading(name, float(np.nanmedian(values)), _origin(values), wild_jump(values))
            for name, values in zip(history.names, training.values.T, strict=True)
        )
        stand_in = Quantity(columns[0].name, columns[0].origin, 0.0, 1.0)
        cycles = tuple(frequency.cycles(len(training)))
        task = cls(stand_in, history.clock, frequency, columns, cycles, window, (0.0,) * horizon)
        cleaned = task._cleaned(training, keep_from=math.inf, quietly=True).values.T
        sane = [values[~np.isnan(values)] for values in cleaned]
        ranged = (
            replace(column, range=(float(own.min()), float(own.max())), whole=not np.any(own % 1))
            for column, own in zip(columns, sane, strict=True)
        )
        target = Quantity.of(stand_in.name, sane[0], stand_in.origin)
        return replace(task, target=target, readings=tuple(ranged))

    def choose(self, losses: Mapping[str, float]) -> list[str]:
        """The ways to the change that do about equally well; or the level, if it clearly wins.

        A model of the level fails when the level drifts, so it must win by more than luck.
        """
        changes = sorted(losses.keys() - {"level"}, key=losses.__getitem__)
        least = losses[changes[0]]
        if _LUCK * losses["level"] < least:
            return ["level"]
        return [way for way in changes if losses[way] <= _LUCK * least]

    def finish(self, chosen: Mapping[str, Network], setup: Setup) -> tuple[Task, Network]:
        what = _WAYS[min(chosen) if len(chosen) == 1 else "both"].format(repr(self.target.name))
        note(f"Validation chose to predict {what}.")
        net = outputs.in_units(self.target, networks.mean_of([*chosen.values()]))
        ahead, truth = setup.validation.context
        errors = np.abs(self._roll(net, setup.validation.xs, ahead) - truth)
        margins = np.maximum.accumulate([_conformal(column) for column in errors.T])
        return replace(self, margins=tuple(margins.tolist())), net

    def examples(self, data: Data) -> Examples:
        return self._scored(self._series(read_table(data)))

    def identity(self, examples: Examples) -> tuple[Ints, Floats]:
        return examples.keys, examples.ys

    def predict(self, net: Network, data: Data) -> Predictions:
        series = self._with_memory(self._series(read_table(data)).up_to_last_target())
        if len(series) < self.window:
            raise self._too_short(series, self.window)
        stop, horizon = np.array([series.stop]), len(self.margins)
        window = self._rows(self._cleaned(series, keep_from=-math.inf))[None, -self.window :]
        values = self._roll(net, window, self._ahead(stop, horizon))[0]
        middle, lower, upper = (
            outputs.shortest(values + side * np.array(self.margins), self.target.origin)
            for side in (0, -1, 1)
        )
        dates = self.frequency.spell(stop + np.arange(horizon))
        interval = {"lower": lower, "upper": upper}
        details = {"dates": dates, **interval, "coverage": COVERAGE}
        return Predictions(middle, details, {"date": dates}, interval)

    def outcomes(self, answers: Floats, examples: Examples) -> Outcomes:
        series = self.frequency.spell(examples.keys), self.margins[0], COVERAGE
        return replace(outputs.outcomes(self.target, answers, examples.ys), series=series)

    def subject(self, net: Network, data: Data) -> Subject:
        """A row's forecast is from the rows before it, so its own target may be blank."""
        positions, series = self._placed(data)
        rows, count = self._rows(series), len(self.readings)
        earlier, lags = positions - series.start, np.arange(-self.window, 0)
        columns = [reading.name for reading in self.readings] + ["calendar"] * bool(self.cycles)
        groups = (
            len(columns) * np.arange(self.window)[:, None]
            + np.minimum(np.arange(rows.shape[1]), count)[None]
        )
        origins = np.array([reading.origin for reading in self.readings])
        typical = np.zeros((1, *groups.shape))
        typical[..., :count] = [reading.median for reading in self.readings] - origins

        def picture(row: int) -> Window:
            readings = rows[earlier[row] + lags, :count] + origins[None]
            values = [[*(f"{x:.6g}" for x in step), None] for step in readings]
            return Window(
                columns, list(map(str, self.frequency.spell(positions[row] + lags))), values
            )

        def unusable(row: int) -> str | None:
            have = f"it has {counted(int(earlier[row]), 'step')} before it, and needs {self.window}"
            return have if earlier[row] < self.window else None

        ago = [f"{counted(-lag, 'step')} before" for lag in lags.tolist()]
        return Subject(
            outputs.explained(self.target, net),
            positions,
            lambda chosen: (rows[earlier[chosen][:, None] + lags[None]], groups),
            picture,
            "a window with every reading at its training median, and no season",
            typical,
            Window(columns, ago, joint=", "),
            unusable=unusable,
        )

    def perturbation(self, variation: Variation) -> Perturbation:
        names = [reading.name for reading in self.readings]
        amounts: dict[str, Any] = dict.fromkeys(
            names * (variation.radius is not None), variation.radius
        )
        amounts |= variation.by_column(names)
        if ANY in amounts.values():
            raise GlassfoldError("A forecast reads numbers, so each varies by an amount.")

        def readable(x: Floats, _: Floats, picture: Any) -> list[dict[str, Any]]:
            return [
                {self.clock.name: date}
                | {r.name: in_units(v, r.origin) for r, v in zip(self.readings, step, strict=False)}
                for date, step in zip(picture.steps, x, strict=True)
            ]

        calendar = [0] * self.frequency.calendar(np.zeros(1, int), self.cycles).shape[1]
        near = Neighbourhood(np.array([amounts.get(name, 0) for name in names] + calendar))
        return Perturbation(near, [f"{line} at each step" for line in described(amounts)], readable)

    def _placed(self, data: Data) -> tuple[Ints, Series]:
        """The position of each row, and the series that their windows come from."""
        table = read_table(data)
        positions = self.frequency.positions(self.frequency.on_clock(self.clock.stamps(table)))
        series = self._with_memory(self._series(table))
        return positions, self._cleaned(series, keep_from=-math.inf)

    def space(self, data: Data | None, row: int | None, other: Any = None) -> Space:
        """With no data, it is that of the first forecast after training."""
        models, memory = [own for own in (self, other) if own], np.array(self.memory)
        if len({(m.frequency, m.window, *(r.name for r in m.readings)) for m in models}) > 1:
            raise GlassfoldError("The two forecasts must have the same steps, window and columns.")
        if self.readings[0].range is None:
            note("This model was saved without its training ranges, so its last rows' are used.")
        fields = [
            Field.of_numbers(own.name, own.range or (recent.min(), recent.max()), own.whole, False)
            for own, recent in zip(self.readings, memory.T, strict=True)
        ]
        if data is None:
            windows = Windows.of_memory(Series(self.memory_start, memory), self.window)
        else:
            positions, series = self._placed(data)
            windows = Windows.before(self._filled(series), self.window, positions, row)
        ways = [(np.array([r.origin for r in own.readings]), own.cycles) for own in models]
        return window_space(self.clock.name, self.frequency, fields, ways, windows)

    def usual_variation(self) -> Variation | None:
        recent = zip(self.readings, np.transpose(self.memory), strict=True)
        return Variation.of(
            {reading.name: usual_amount(values) for reading, values in recent}, None
        )

    def deployment(self, net: Network) -> Deployment:
        origins, periods = [r.origin for r in self.readings], self.frequency.periods(self.cycles)
        last = Series(self.memory_start, np.array(self.memory)).last(self.window)
        times = self.frequency.local_times(np.arange(last.start, last.stop) + 1)
        return Deployment(
            net,
            {
                "readings": [reading.name for reading in self.readings],
                "frequency": self.frequency.describe(),
                "margin": self.margins[0],
            },
            self.target,
            lambda g: onnx_inputs.from_window(g, self.window, origins, periods),
            ([last.values[None], *[times[None]] * bool(periods)], self._rows(last)[None]),
        )

    def inputs(self) -> list[tuple[str, str]]:
        window = f"the last {counted(self.window, 'reading')}, one {self.frequency.describe()}"
        calendar = [(self.clock.name, f"its place in the {in_prose(self.cycles)}")]
        return [(reading.name, window) for reading in self.readings] + calendar * bool(self.cycles)

    def _series(self, table: Table) -> Series:
        names = [reading.name for reading in self.readings]
        table.require([self.clock.name, *names])
        times = self.frequency.on_clock(self.clock.stamps(table))
        return regular(table, times, self.frequency, names)

    def _with_memory(self, series: Series) -> Series:
        memory = Series(self.memory_start, np.array(self.memory))
        return series.after(memory) if series.continues(memory) else series

    def _scored(self, own: Series) -> Examples:
        """Every row that has a window before it, from the model's memory where that joins on."""
        series = self._with_memory(own)
        first = max(own.start, series.start + self.window)
        examples = self._windows(self._cleaned(series, keep_from=-math.inf), first, series.stop)
        if not len(examples.ys):
            raise self._too_short(series, self.window + 1)
        if first > own.start:
            note(
                f"The first {counted(first - own.start, 'step')} only fill the window and are not "
                "scored, since the file does not continue from the end of the training file."
            )
        return examples

    def _too_short(self, series: Series, needed: int) -> GlassfoldError:
        (resumes,) = self.frequency.spell(self.memory_start + len(self.memory))
        return GlassfoldError(
            f"This needs {counted(needed, 'step')} with {self.target.name!r}, or a file that "
            f"continues the training file at {resumes}. This one has {len(series)}."
        )

    def _cleaned(self, series: Series, keep_from: float, quietly: bool = False) -> Series:
        """Without wild readings. From `keep_from` on, the target is the truth, wild or not."""
        for i, reading in enumerate(self.readings):
            name, kept = None if quietly else reading.name, math.inf if i else keep_from
            series = tamed(series, i, reading.wild_jump, name, self.frequency, kept)
        return series

    def _filled(self, series: Series) -> Series:
        medians = {i: reading.median for i, reading in enumerate(self.readings)}
        return Series(series.start, pd.DataFrame(series.values).ffill().fillna(medians).to_numpy())

    def _rows(self, series: Series) -> NDArray[np.float32]:
        values = self._filled(series).values - [reading.origin for reading in self.readings]
        calendar = self.frequency.calendar(np.arange(series.start, series.stop) + 1, self.cycles)
        return np.hstack([values, calendar]).astype(np.float32)

    def _windows(self, series: Series, first: int, stop: int, horizon: int = 0) -> Examples:
        """An example for each position that has a target; with what follows it, up to `stop`."""
        targets = series.before(stop).values[:, 0] - self.target.origin
        rows = np.arange(first, stop) - series.start
        rows = rows[~np.isnan(targets[rows])]
        xs = self._rows(series)[rows[:, None] + np.arange(-self.window, 0)]
        following = np.append(targets, [np.nan] * horizon)[rows[:, None] + np.arange(horizon)]
        positions = series.start + rows
        context = self._ahead(positions, horizon), following
        return Examples(xs, targets[rows], positions, context=context)

    def _ahead(self, firsts: np.ndarray, horizon: int) -> NDArray[np.float32]:
        """The rows that predictions from these positions on will fill, as far as they are known."""
        following = firsts[:, None] + np.arange(1, horizon + 1)
        calendar = self.frequency.calendar(following.ravel(), self.cycles)
        rows = np.hstack([np.zeros((len(calendar), len(self.readings))), calendar])
        return rows.reshape(len(firsts), horizon, rows.shape[1]).astype(np.float32)

    def _roll(self, net: Network, windows: Floats, ahead: Floats) -> Floats:
        unfolded = networks.rollout(net, len(self.readings), ahead.shape[1])
        return outputs.finite(np.asarray(unfolded.batch((windows, ahead)))[..., 0])


def _conformal(errors: Floats) -> float:
    """Split conformal prediction (Lei et al., 2018): the error that the next one exceeds with
    chance 1 − COVERAGE, if it is like these."""
    known = np.sort(errors[~np.isnan(errors)])
    rank = min(len(known), math.ceil(COVERAGE * (len(known) + 1)))
    return float(known[rank - 1]) if rank else 0.0


def _origin(values: Floats) -> float:
    return origin_for(values[~np.isnan(values)])


def _nested(values: Floats) -> tuple[tuple[float, ...], ...]:
    return tuple(map(tuple, values.tolist()))
