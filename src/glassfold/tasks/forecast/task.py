"""The forecast task: the next values of one column, in one series or in many."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, final

import numpy as np

from glassfold.core.term import Network
from glassfold.core.wiring import Wire, graph
from glassfold.data.kinds import Data
from glassfold.data.notes import note
from glassfold.data.readers.tables import read_table
from glassfold.data.schema.panels import Panel
from glassfold.data.schema.placing import Name, format_series_name, of_series
from glassfold.data.schema.series import Series
from glassfold.drawing.fans import MOST_FANS, Fan
from glassfold.errors import GlassfoldError, counted, in_prose, listed, whole_number
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.tasks import outputs
from glassfold.tasks.deployment import Deployment
from glassfold.tasks.features import MISSING, FeatureValues
from glassfold.tasks.forecast import backtests, onnx_inputs, setting_up, space, subject
from glassfold.tasks.forecast.backtests import BacktestScorer
from glassfold.tasks.forecast.layout import SeriesColumn
from glassfold.tasks.forecast.origins import Origins
from glassfold.tasks.forecast.smoothing import Smoother, forecast_by_smoothing
from glassfold.tasks.forecast.windowed import COVERAGE, Windowed
from glassfold.tasks.options import Options
from glassfold.tasks.outputs import Band, Dated, Outcomes
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.protocol import Examples, Setup, Task
from glassfold.tasks.spaces.space import Space
from glassfold.tasks.subject import Subject, positions_of
from glassfold.tasks.table.annotations import with_flags
from glassfold.tasks.variation import Perturbation, Variation, usual_amount

_HORIZONS_SHOWN = 3  # of history, in a picture
_WORST_SHOWN = _USUAL_SHOWN = 2


@final
@dataclass(frozen=True)
class ForecastTask(Windowed):
    name = "forecast"
    reads_tables = True
    steps_ahead = 1

    @classmethod
    def set_up(cls, data: Data, options: Options) -> Setup:
        return setting_up.set_up(cls, data, options)

    def example_identity(self, examples: Examples) -> tuple[Ints, Floats]:
        return examples.keys, examples.ys

    def answers(self, net: Network, examples: Examples) -> Floats:
        return examples.xs.forecasts(self.over_steps(net, 1), 1)

    def outcomes(self, answers: Floats, examples: Examples) -> Outcomes:
        origins: Origins = examples.xs
        lower, upper = (end[:, 0] + self.target.origin for end in self.interval(answers, origins))
        names = [format_series_name(origins.stack.names[owner]) for owner in origins.owners]
        series, band = Dated(origins.dates(0, 1), names), Band(lower, upper, COVERAGE)
        outcomes = outputs.outcomes(self.target, answers, examples.ys)
        return replace(outcomes, series=series, band=band)

    def unlabelled_examples(self, data: Data) -> Examples:
        origins = self.placed(data)
        origins = origins[np.lexsort((origins.positions, origins.owners))]
        return Examples(origins, None, origins.keys)

    def features(self, examples: Examples, data: Data) -> list[FeatureValues]:
        """Return each column's value at the step that is forecast, for reports to group rows by.

        A numeric column's value is marked as outside the model's domain if the column leaves the
        domain at that step, or anywhere in the input window.
        """
        origins: Origins = examples.xs
        is_outside = self.outside_domain(origins.stack)
        in_window = self._outside_in_window(origins, is_outside)
        at_step = np.vstack(
            [is_outside[part.rows()[:, self.window]] for part in origins.in_parts()]
        )

        def feature(column: int, reading: SeriesColumn) -> FeatureValues:
            values = origins.ahead(1, column)[:, 0]
            if not (labels := tuple(label or MISSING for label in reading.labels)):
                return FeatureValues(
                    reading.name, values, is_outside=(in_window | at_step)[:, column]
                )
            values = np.nan_to_num(values, nan=len(labels))
            return FeatureValues(
                reading.name, values, "category", (*labels, MISSING), at_step[:, column]
            )

        return [feature(*pair) for pair in enumerate(self.readings)]

    def _outside_in_window(self, origins: Origins, is_outside: Bools) -> Bools:
        """Return an origins × columns mask of the windows that have a value outside the domain.

        The domain is the range of values that the model allows in each column.
        """
        counts = np.cumsum(np.vstack([np.zeros_like(is_outside[:1]), is_outside]), axis=0)
        firsts, lengths = origins.stack.firsts[origins.owners], np.maximum(origins.lengths, 0)
        ends = np.minimum(firsts + lengths, len(is_outside))
        return np.asarray(counts[ends] > counts[np.maximum(firsts, ends - self.window)])

    def _flags(self, origins: Origins) -> Bools:
        """Tell which forecasts read a value from outside the domain: forecasts × columns."""
        is_outside = self.outside_domain(origins.stack)
        flags = np.repeat(self._outside_in_window(origins, is_outside)[:, None], self.horizon, 1)
        ahead = is_outside[:, self.known][origins.rows()[:, self.window :]]
        # An unfolded network carries each step's known columns on to the steps after it.
        flags[..., self.known] |= ahead if self.is_direct else np.logical_or.accumulate(ahead, 1)
        return flags.reshape(-1, flags.shape[-1])

    def _forecasts(self, net: Network, origins: Origins) -> Floats:
        return origins.forecasts(self.over_steps(net, self.horizon))

    def _scorer(self, origins: Origins) -> BacktestScorer:
        """Return a scorer for backtests from these origins, with each series' MASE scale.

        A series that training did not score is scaled by its steps before the first origin.
        """
        stack, firsts = origins.stack, origins.stack.stops.copy()
        np.minimum.at(firsts, origins.owners, origins.positions)
        computed = zip(stack.names, backtests.naive_errors(stack, firsts), strict=True)
        saved = dict(zip(self.remembered, self.naive_errors, strict=False))
        return BacktestScorer(
            {name: saved.get(name) or error for name, error in computed}, self.is_non_negative
        )

    def _smoothers(self, origins: Origins) -> dict[int, Smoother]:
        """Return the saved Holt-Winters states that can serve these origins, by series index.

        The series must begin with the rows that the model stores, and be forecast only after them,
        since the state was fitted on the whole training file.
        """
        stack, saved = origins.stack, dict(zip(self.remembered, self.smoothers, strict=False))
        owners, firsts = np.unique(origins.owners, return_index=True)
        return {
            owner: saved[name]
            for owner, first in zip(owners.tolist(), origins.positions[firsts], strict=True)
            if (name := stack.names[owner]) in saved
            if stack.starts[owner] == self.remembered[name].start
            if first >= self.remembered[name].stop
        }

    def backtest(
        self, net: Network, baselines: Mapping[str, Network], examples: Examples
    ) -> dict[str, Any]:
        origins = backtests.thin_origins(backtests.keep_whole_horizons(examples.xs))
        errors, guesses = self._scorer(origins), self._forecasts(net, origins)
        (lower, upper), truths = self.interval(guesses, origins), origins.truths()
        sums = errors.sums(origins, guesses, (lower <= truths) & (truths <= upper))
        rivals = {name: self._forecasts(baseline, origins) for name, baseline in baselines.items()}
        rivals["exponential_smoothing"] = forecast_by_smoothing(origins, self._smoothers(origins))
        return {
            "horizon_metrics": sums.scores(),
            "backtest": {
                "horizon": self.horizon,
                "origins": len(origins),
                "series": len(sums.names),
                "baselines": {n: errors.sums(origins, ys).scores() for n, ys in rivals.items()},
                "steps": sums.by_step(),
                "worst_series": sums.worst_series(),
            },
        }

    def fan_charts(self, net: Network, examples: Examples) -> list[Fan]:
        """Return fan charts of the last forecast of the worst series, and of a few others."""
        origins = backtests.thin_origins(backtests.keep_whole_horizons(examples.xs))
        guesses = self._forecasts(net, origins)
        worst = self._scorer(origins).sums(origins, guesses).worst()[:_WORST_SHOWN]
        lasts = np.flatnonzero(np.diff(origins.owners, append=-1))
        others = np.random.default_rng(0).permutation(np.delete(lasts, worst))[:_USUAL_SHOWN]
        shown = np.append(others, lasts[worst]).astype(int)
        fans = self._fans(origins[shown], guesses[shown])
        return [
            replace(fan, title=fan.title + ", among the worst" * (0 < len(others) <= i))
            for i, fan in enumerate(fans)
        ]

    def _fans(self, origins: Origins, guesses: Floats) -> list[Fan]:
        stack, zero = origins.stack, self.target.origin
        shown = max(_HORIZONS_SHOWN * max(self.horizon, self.layout.lag), 30)
        bands = zip(guesses, *self.interval(guesses, origins), origins.truths(), strict=True)
        fans = []
        for i, (owner, band) in enumerate(zip(origins.owners, bands, strict=True)):
            history = stack.targets(owner, filled=False)[: origins.lengths[i]][-shown:]
            dates = origins[[i]].dates(-len(history), self.horizon)
            where = format_series_name(stack.names[owner]), self.target.name, dates
            fans.append(Fan(*where, history, *(line + zero for line in band)))
        return fans

    def predict(self, net: Network, data: Data) -> Predictions:
        return self.forecast(net, data, None)

    def forecast(self, net: Network, data: Data, future: Data | None) -> Predictions:
        panel = self.with_memory(self.panel(read_table(data)))
        empty = {
            name: series for name, series in panel.items() if np.isnan(series.values[:, 0]).all()
        }
        if 0 < len(empty) < len(panel):
            note(
                f"{len(empty):,} of the series cannot be forecast, having no {self.target.name!r} "
                f"yet: {listed(map(format_series_name, empty), most=4)}."
            )
            panel = {name: series for name, series in panel.items() if name not in empty}
        stack = self.stacked(panel if future is None else self._with_future(panel, future))
        origins = Origins(stack, np.arange(len(stack.names)), stack.ends)
        if origins.lengths[shortest := int(origins.lengths.argmin())] < self.needed:
            raise self.too_short(stack, shortest, stack.ends[shortest], self.needed)
        self._check_future(origins, future is not None)
        self._note_doubts(origins)
        guesses = self._forecasts(net, origins)
        middle, lower, upper = (
            outputs.shortest_decimals(line.ravel(), self.target.origin)
            for line in (guesses, *self.interval(guesses, origins))
        )
        dates = origins.dates(0, self.horizon)
        interval, names = {"lower": lower, "upper": upper}, self._name_columns(stack.names)
        details = {"dates": dates, **interval, "coverage": COVERAGE}
        if self.naming:
            joined = [format_series_name(name) for name in stack.names for _ in range(self.horizon)]
            details["series"] = joined if self.naming[1:] else names[self.naming[0]]
        taken = {"date", "prediction", "flags", *interval}
        before = {key + " (series)" * (key in taken): column for key, column in names.items()}
        fans = self._fans(origins[:MOST_FANS], guesses[:MOST_FANS])
        predictions = Predictions(middle, details, before | {"date": dates}, interval, None, fans)
        return with_flags(predictions, [each.name for each in self.readings], self._flags(origins))

    def _name_columns(self, names: list[Name]) -> dict[str, list[Any]]:
        """Return the output columns that identify each forecast's series, such as its shop.

        A column of plain whole numbers is returned as integers, and any other as text.
        """

        def typed(texts: tuple[str, ...]) -> list[Any]:
            are_whole = all(re.fullmatch(r"0|-?[1-9]\d{0,14}", text) for text in texts)
            return [int(t) if are_whole else t for t in texts for _ in range(self.horizon)]

        return dict(zip(self.naming, map(typed, zip(*names, strict=True)), strict=True))

    def _with_future(self, panel: Panel, future: Data) -> Panel:
        """Return the series extended over the horizon, with the known columns from `future`."""
        if not self.known:
            note(
                "This model reads no known column (one named with --known in training), so the "
                "data given as --future is not used."
            )
            return panel
        later = self.panel(table := read_table(future), is_future=True)
        if others := [name for name in later if name not in panel]:
            note(
                f"{table.source} has {len(others):,} series with no history in the data, such as "
                f"{format_series_name(others[0])!r}. Those were not forecast."
            )

        def joined(series: Series, ahead: Series | None) -> Series:
            end = series.up_to_last_target().stop
            rows = series.between(series.start, end + self.horizon)
            if ahead is not None:
                given = ahead.between(end, end + self.horizon)[:, self.known]
                present = rows[-self.horizon :, self.known]
                rows[-self.horizon :, self.known] = np.where(np.isnan(given), present, given)
            return replace(series, values=rows)

        return {name: joined(series, later.get(name)) for name, series in panel.items()}

    def _check_future(self, origins: Origins, is_given: bool) -> None:
        missing = [np.argwhere(np.isnan(origins.ahead(column=i))) for i in self.known]
        for column, places in zip(self.known, missing, strict=True):
            if len(places):
                (owner, step), more = places[0], sum(map(len, missing)) - 1
                (date,) = origins[[owner]].dates(step, step + 1)
                how = "with --future, or in last rows whose target is blank"
                raise GlassfoldError(
                    f"The forecast needs {self.readings[column].name!r} for {date}"
                    f"{of_series(origins.stack.names[owner])}"
                    + f", and {counted(more, 'other future value')}" * bool(more)
                    + f". Give each known column for all {counted(self.horizon, 'step')} after the "
                    + f"last {self.target.name!r}{f', {how}' * (not is_given)}."
                )

    def _note_doubts(self, origins: Origins) -> None:
        if short := int(np.sum(origins.lengths < self.window)):
            which = f"{short:,} of the series" if self.naming else "The series"
            note(
                f"{which} {'is' if short == 1 else 'are'} shorter than the window of {self.window} "
                "steps, so the earliest values were repeated to fill it."
            )
        if self.is_non_negative and min(part.history().min() for part in origins.in_parts()) < 0:
            note(
                f"{self.target.name!r} has negative values. It had none in training, so this model "
                "never forecasts one. Train it again with these rows."
            )

    def steps_to_review(self, step: int | None, data: Data | None, row: int | None) -> list[int]:
        """Return which steps ahead to explain or verify: `step` if it is given, and by default 1.

        For a row that lies n steps after its series' last known target, the default is n.
        """
        if step is not None or data is None or self.horizon == 1:
            return [1 if step is None else whole_number("step", step)]
        rows = self.placed(data)
        chosen = rows[positions_of(row, len(rows))]
        leads = chosen.positions - chosen.stack.ends[chosen.owners] + 1
        if row is None and (beyond := int(np.sum(leads > self.horizon))):
            note(
                f"Left out {counted(beyond, 'row')} beyond the horizon: this model forecasts only "
                f"{counted(self.horizon, 'step')} past the last known {self.target.name!r}."
            )
        return np.unique(np.clip(leads, 1, self.horizon)).tolist()

    def at_step(self, net: Network, step: int, future_only: bool = False) -> tuple[Task, Network]:
        if step > self.horizon:
            raise GlassfoldError(
                f"There is no step {step}: the horizon has {counted(self.horizon, 'step')}."
            )

        def one_step(ys: Wire) -> Wire:
            return ys[step - 1 : step]

        net = self.over_steps(net, step)
        one = net if net.cod.size == 1 else (net >> graph(one_step)).init()  # type: ignore[union-attr]
        return replace(self, step=step, is_future_only=future_only), one

    def subject(self, net: Network, data: Data) -> Subject:
        return subject.forecast_subject(self, net, data)

    def perturbation(self, variation: Variation) -> Perturbation:
        return subject.perturbation(self, variation)

    def input_space(self, data: Data | None, row: int | None, other: Any = None) -> Space:
        return space.window_space([self, other] if other else [self], data, row)

    def default_variation(self) -> Variation | None:
        """Return a small change to each numeric column, for a report to verify by default.

        With many series it is 1% of each value, since no one amount suits them all.
        """
        recent = np.vstack([series.values for series in self.remembered.values()]).T
        amounts = {
            reading.name: "1%"
            if self.naming
            else usual_amount(np.append(recent[i], reading.range or ()))
            for i, reading in enumerate(self.readings)
            if reading.role != "constant" and reading.category is None and not reading.is_flag
            if i not in self.repaired_columns
        }
        return Variation.of(amounts, None)

    def deployment(self, net: Network) -> Deployment:
        if self.is_direct or self.naming or self.known:
            return self.horizon_deployment(net)
        return onnx_inputs.one_step_deployment(self, net, self._last_origin())

    def horizon_deployment(self, net: Network) -> Deployment:
        whole = self.over_steps(net, self.horizon)
        return onnx_inputs.horizon_deployment(self, whole, self._last_origin())

    def _last_origin(self) -> Origins:
        stack = self.stacked(self.remembered, quietly=True)
        return Origins(stack, np.zeros(1, int), stack.stops[:1])

    def describe_inputs(self) -> list[tuple[str, str]]:
        window = f"the last {counted(self.window, 'reading')}, one {self.frequency.describe()}"
        known = f"{window}, and the next {self.horizon:,}"
        roles = {"past": window, "known": known, "constant": "one value for each series"}
        inputs = [(reading.name, roles[reading.role]) for reading in self.readings]
        if self.cycles:
            inputs.append((self.clock.name, f"its place in the {in_prose(self.cycles)}"))
        return inputs

    def describe_left_out(self) -> list[tuple[str, str]]:
        read = {reading.name for reading in self.readings}
        role = f"names the series, of which the model remembers {len(self.remembered):,}"
        return [(name, role) for name in self.naming if name not in read]
