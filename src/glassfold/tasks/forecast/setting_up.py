"""Sets up a forecast from its training rows, before any network is trained."""

import functools
import math
from dataclasses import replace

import numpy as np

from glassfold.core.term import Network
from glassfold.core.wiring import Wire, graph
from glassfold.data.anonymity import FEWEST_HOLDERS
from glassfold.data.kinds import Data
from glassfold.data.notes import note, silence
from glassfold.data.readers.tables import Table, read_table
from glassfold.data.schema.columns import choose_origin
from glassfold.data.schema.history import History, InputColumn, horizon_error, without_last
from glassfold.data.schema.panels import Panel
from glassfold.data.schema.seasons import detect_seasons
from glassfold.data.schema.series import Series, outlier_threshold
from glassfold.data.schema.targets import Quantity
from glassfold.errors import GlassfoldError, choose, counted, whole_number
from glassfold.ndarrays import Floats
from glassfold.tasks.forecast import learning
from glassfold.tasks.forecast.backtests import BacktestScorer, naive_errors
from glassfold.tasks.forecast.layout import SeriesColumn, WindowLayout
from glassfold.tasks.forecast.networks import direct, unfolds
from glassfold.tasks.forecast.networks.linear import (
    candidate_windows,
    seasonal_naive,
    select_linear,
)
from glassfold.tasks.forecast.origins import SeriesStack
from glassfold.tasks.forecast.outliers import Limits, limits_around
from glassfold.tasks.forecast.scaling import LARGEST
from glassfold.tasks.forecast.smoothing import smoother_for_last
from glassfold.tasks.forecast.windowed import Memories, Windowed, examples_of
from glassfold.tasks.options import Options, names_in
from glassfold.tasks.protocol import Setup
from glassfold.tasks.rows import target_column

_USUAL_WINDOW = 14
_INTERMITTENT = 0.3  # past this share of zeros, the median says little, and the mean is forecast


def set_up(kind: type[Windowed], data: Data, options: Options) -> Setup:
    horizon = whole_number("horizon", 1 if options.horizon is None else options.horizon)
    if options.time is None:
        raise GlassfoldError("A forecast needs the name of the time column. Give it with --time.")
    table = read_table(data)
    roles = names_in(options.series), names_in(options.known), horizon
    history = History.read(table, target_column(table, options), options.time, options.test, *roles)
    before_test = without_last(history.panel, history.test_steps)
    task = _fit_task(kind, history, options, horizon)
    test_start = max(series.stop for series in before_test.values())
    whole = task.stacked(history.panel, keep_from=test_start)
    both = task.stacked(before_test, keep_from=math.inf, quietly=True)
    training = task.stacked(without_last(before_test, history.validation_steps), math.inf, True)
    fewest = task.needed_to_score
    parts = learning.OriginSplit(
        training.origins(task.needed),
        both.origins(fewest, both.stops - history.validation_steps),
        both.origins(task.needed),
    )
    if not len(parts.training) or not len(parts.validation):
        if task.naming:
            raise horizon_error(horizon, int((whole.stops - whole.starts).max()))
        raise _too_sparse_error(task)
    naive = dict(zip(both.names, naive_errors(both), strict=True))
    errors = BacktestScorer(naive, task.is_non_negative, _is_intermittent(training.raw[:, 0]))

    if task.is_direct or task.naming:
        is_free = task.is_direct and options.window is None
        longest = int(np.quantile(np.diff((both if task.naming else training).firsts), 0.75))
        windows = candidate_windows(task.layout, longest) if is_free else [task.window]
        shifts = _candidate_shifts(task, training) if task.is_direct else [None]
        linear = select_linear(
            parts.training, parts.validation, windows, shifts, errors, options.seed
        )
        task = replace(task, window=linear.layout.window, scaling=linear.scaling)
        if task.is_direct and not task.known:  # the window shows any cycle that it holds
            steps = task.window * task.frequency.seconds
            cycles = zip(task.cycles, task.frequency.periods(task.cycles), strict=True)
            task = replace(task, cycles=tuple(name for name, period in cycles if period > steps))
        parts = learning.OriginSplit(*(part.under(task.layout) for part in vars(parts).values()))
        ridge = direct.autoregression(task.layout, linear.scaling, linear.weights)
        baselines = {"linear": direct.undo_transform(ridge, linear.scaling, task.is_non_negative)}
    else:
        baselines = learning.one_step_ridge(task, parts)
    whole = replace(whole, layout=task.layout)
    task = _add_domain(task, history, table, whole)
    task = _add_memory(task, whole)
    task = replace(task, naive_errors=tuple(map(naive.get, task.remembered)))

    if history.separate_test is None:
        test = examples_of(whole.origins(fewest, whole.stops - history.test_steps))
    else:
        test = task.examples(history.separate_test)
    if not len(test.ys):
        raise _too_sparse_error(task)
    if task.is_direct:
        learn = functools.partial(learning.learn_direct, task, parts, linear, errors, options)
    else:
        learn = functools.partial(learning.learn_unfolded, task, parts, options)
    seen = examples_of(parts.training), examples_of(parts.validation)
    return Setup(
        task, *seen, test, {}, unfolds.RECIPE, _naive_baselines(task.layout) | baselines, learn
    )


def _too_sparse_error(task: Windowed) -> GlassfoldError:
    return GlassfoldError(
        f"{task.target.name!r} is missing on too many dates to learn from. Give a series with "
        "fewer gaps."
    )


def _is_direct(options: Options, history: History, horizon: int) -> bool:
    """Tell whether to forecast the whole horizon at once, and not with a recurrent network."""
    if isinstance(options.net, str) and ".py" not in options.net:
        choose("forecast network named", options.net, learning.DIRECT | unfolds.named_networks())
    if options.net is not None:
        return isinstance(options.net, str) and options.net in learning.DIRECT
    has_known = any(column.role == "known" for column in history.columns.values())
    return bool(history.naming) or has_known or (horizon > 1 and not options.is_for_proof)


def _fit_task(kind: type[Windowed], history: History, options: Options, horizon: int) -> Windowed:
    training = without_last(history.panel, history.validation_steps + history.test_steps)
    frequency, longest = history.frequency, max(map(len, training.values()))
    given = None if options.season is None else whole_number("season", options.season)
    seasons = detect_seasons((one.values[:, 0] for one in training.values()), frequency, given)
    if seasons and seasons[0] != (given or frequency.season):
        note(
            f"The series repeat every {seasons[0]} steps, which was taken as the season.", "choice"
        )
    season = (*seasons, 0)[0]
    room = longest + history.validation_steps * bool(history.naming)
    usual = max(2, min(max(_USUAL_WINDOW, season + 2), room // 3))
    if history.naming and longest <= horizon:
        note(
            "The series are short for this horizon. Once the validation and test steps are set "
            f"aside, the longest has {counted(longest, 'step')} left, so the network may do poorly."
        )
    window = usual if options.window is None else whole_number("window", options.window)
    if window > longest - 4 and (options.window or not history.naming):
        raise GlassfoldError(
            f"A window of {window} is too long for {counted(longest, 'training step')}. Choose a "
            "shorter --window, or give a longer series."
        )
    if horizon > (held := history.validation_steps) - 1 and not history.naming:
        raise GlassfoldError(
            f"A horizon of {horizon} cannot be checked on {counted(held, 'validation step')}. "
            "Choose a shorter --horizon, or give a longer series."
        )
    is_direct = _is_direct(options, history, horizon)
    if season > window and (options.window or not is_direct or 2 * season > room):
        note(
            f"The window is shorter than the season of {season} steps, so there is no seasonal "
            "baseline to compare with. A longer --window gives one."
        )
    columns = _fit_columns(history, training)
    stand_in = Quantity(columns[0].name, columns[0].origin, 0.0, 1.0)
    cycles, margins = tuple(frequency.cycles(longest)), (0.0,) * horizon
    task = kind(stand_in, history.clock, frequency, columns, cycles, window, margins)
    fewest = 1 if history.naming else min(usual, window) if is_direct else None
    task = replace(task, naming=history.naming, seasons=seasons, fewest=fewest, is_direct=is_direct)
    task = replace(task, repairs_outliers=False)
    cleaned = task.stacked(training, keep_from=math.inf, quietly=True).raw.T
    usual_values = [values[~np.isnan(values)] for values in cleaned]
    ranged = (
        replace(column, range=(float(x.min()), float(x.max())), whole=not np.any(x % 1))
        for column, x in zip(columns, usual_values, strict=True)
    )
    # A target that can be negative is so whichever part of the file shows it.
    goes_negative = any(np.any(one.values[:, 0] < 0) for one in history.panel.values())
    is_non_negative = not stand_in.origin and not goes_negative
    target = Quantity.of(stand_in.name, usual_values[0], stand_in.origin)
    return replace(task, target=target, readings=tuple(ranged), is_non_negative=is_non_negative)


def _fit_columns(history: History, training: Panel) -> tuple[SeriesColumn, ...]:
    """Fit the schema of each input column of a forecast to its training values.

    A sudden jump counts as an outlier only if the data has one series, and the column's future is
    unknown. A jump in the target is no outlier if the target is often zero, or if a column known in
    advance could explain the jump.
    """
    columns = np.vstack([series.values for series in training.values()]).T
    has_known = any(spec.role == "known" for spec in history.columns.values())

    def reading(i: int, name: str, spec: InputColumn) -> SeriesColumn:
        if not len(values := columns[i][~np.isnan(columns[i])]):
            raise GlassfoldError(
                f"A forecast needs numbers, but column {name!r} has none in the earliest rows, "
                "which are the ones used for training. Fill in those rows."
            )
        if (category := spec.coding.category) is not None:
            commonest = float(np.bincount(values.astype(int)).argmax())
            return SeriesColumn(name, commonest, 0.0, None, role=spec.role, category=category)
        may_jump = history.naming or spec.role != "past"
        may_jump = may_jump or (not i and (has_known or _is_intermittent(values)))
        jump = None if may_jump else outlier_threshold(values)
        return SeriesColumn(
            name, float(np.median(values)), choose_origin(values), jump, role=spec.role
        )

    return tuple(reading(i, *pair) for i, pair in enumerate(history.columns.items()))


def _is_intermittent(ys: Floats) -> bool:
    return bool(np.mean(ys[~np.isnan(ys)] == 0) > _INTERMITTENT)


def _candidate_shifts(task: Windowed, training: SeriesStack) -> list[float | None]:
    """Return the target transforms to try: None for none, or the `shift` of `log(y + shift)`."""
    ys = training.raw[:, 0]
    if not task.is_non_negative or _is_intermittent(ys) or np.nanmax(ys) > LARGEST:
        return [None]
    return [None, float(ys[ys > 0].min()) * (1 if np.any(ys == 0) else 0.1)]


def _naive_baselines(layout: WindowLayout) -> dict[str, Network]:
    def repeating(lag: int) -> Network:
        def persistence(x: Wire) -> Wire:
            return x[layout.past[seasonal_naive(layout, lag), 0]]

        return graph(persistence).init(layout.dom)

    lags = dict(zip(["persistence", "seasonal_persistence"], [1, *layout.seasons], strict=False))
    return {name: repeating(lag) for name, lag in lags.items() if lag <= layout.window}


def _add_domain(task: Windowed, history: History, table: Table, whole: SeriesStack) -> Windowed:
    """Return the task with each column's outlier thresholds and domain (range of values).

    The domain covers every cell of the training and test files, and the values that filled gaps.
    """
    tables = [table] if history.separate_test is None else [table, history.separate_test]

    def extent(column: int, reading: SeriesColumn) -> tuple[float, float, bool]:
        with silence():
            files = (file for file in tables if file.matches(reading.name))
            cells = [reading.coding.numbers(file.column(reading.name)) for file in files]
        levels = reading.levels if reading.category else []
        as_read = whole.values[:, column], whole.given[:, column]
        values = np.concatenate([*cells, *as_read, levels])
        values = values[~np.isnan(values)]
        return float(values.min()), float(values.max()), not np.any(values % 1)

    limits: list[Limits] = [None] * len(task.readings)
    if any(reading.wild_jump for reading in task.readings[1:]):
        usual = task.stacked(history.panel, keep_from=math.inf, quietly=True).raw.T
        limits[1:] = [
            limits_around(values) if reading.wild_jump else None
            for reading, values in zip(task.readings[1:], usual[1:], strict=True)
        ]
    domain = tuple(extent(*pair) for pair in enumerate(task.readings))
    return replace(task, domain=domain, outlier_limits=tuple(limits))


def _add_memory(task: Windowed, whole: SeriesStack) -> Windowed:
    """Return the task with the last rows of each series stored, so that it can forecast onward.

    For privacy, a series of very few rows is not stored, since its name could identify someone.
    """
    rows, each = task.window + task.horizon - 1, np.split(whole.values, whole.firsts[1:-1])
    counts = np.bincount(whole.origins().owners, minlength=len(whole.names))
    owners = np.flatnonzero(counts >= FEWEST_HOLDERS).tolist()
    if not owners:
        raise _too_sparse_error(task)
    last = {whole.names[i]: Series(int(whole.starts[i]), each[i]).last(rows) for i in owners}
    task = replace(task, smoothers=tuple(smoother_for_last(whole, i, rows) for i in owners))
    if task.naming:
        return replace(task, memories=Memories.of(last))
    memory = tuple(map(tuple, last[()].values.tolist()))
    return replace(task, memory_start=last[()].start, memory=memory)
