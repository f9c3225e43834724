"""Builds the input domain over which a forecast is verified: each column within its range."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from glassfold.data.kinds import Data
from glassfold.data.notes import note
from glassfold.data.schema.columns import Extent
from glassfold.errors import GlassfoldError, counted
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.tasks.forecast.layout import SeriesColumn
from glassfold.tasks.forecast.networks.linear import sample_origins
from glassfold.tasks.forecast.origins import Origins
from glassfold.tasks.forecast.outliers import check_no_repair_among
from glassfold.tasks.forecast.subject import (
    ForecastRows,
    check_size,
    column_names,
    describe_step,
    entries_read,
    fixed_columns,
)
from glassfold.tasks.forecast.windowed import Windowed
from glassfold.tasks.spaces.fields import Field
from glassfold.tasks.spaces.space import TYPICAL_ROWS, Encoder, Space
from glassfold.tasks.subject import positions_of
from glassfold.verification.domain import Variable
from glassfold.verification.graphs import blank


def _field_mask(task: Windowed, entries: Bools | slice = slice(None)) -> Bools:
    """Return a steps × columns mask of the cells that these `entries` of the input vector read."""
    steps, columns, _ = (part[entries] for part in task.layout.entries)
    count = len(task.readings)
    mask = np.zeros((task.layout.span, count), bool)
    mask[steps[columns < count], columns[columns < count]] = True
    return mask


def _values(points: Floats, is_field: Bools) -> Floats:
    values = np.zeros((len(points), *is_field.shape))
    values[:, is_field] = points[:, :-2]
    return values


def _encoder(task: Windowed) -> Encoder:
    layout, is_field = task.layout, _field_mask(task)

    def encode(points: Floats) -> Floats:
        return layout.encode(_values(points, is_field), layout.calendar(points[:, -1].astype(int)))

    fields = np.cumsum(is_field).reshape(is_field.shape) - 1
    date = np.full((layout.span, 2 * len(task.cycles)), is_field.sum() + 1)
    owners = np.hstack([fields, date])[layout.entries.steps, layout.entries.columns]
    return Encoder(owners, encode, blank(layout.dom))


def _field(name: str, reading: SeriesColumn, extent: Extent) -> Field:
    if reading.category is not None:
        return Field(name, Variable.among(range(int(extent.high) + 1)), reading.labels)
    return Field.of_numbers(name, (extent.low, extent.high), extent.is_whole, False)


def _check_alike(models: Sequence[Windowed]) -> None:
    def shape(task: Windowed) -> object:
        columns = [(r.name, r.role, r.labels) for r in task.readings]
        return task.frequency, task.window, task.naming, columns, task.known and task.horizon

    if any(shape(other) != shape(models[0]) for other in models):
        raise GlassfoldError(
            "The two forecasts must have the same steps, window and columns to be compared, but "
            "these differ. Train both with the same --window and --horizon, on the same columns "
            "at the same time interval."
        )


def _check_same_windows(models: Sequence[Windowed], data: Data, rows: Ints, values: Floats) -> None:
    """Raise an error if the compared models would read different input windows for these rows.

    That can happen since each model fills in missing history from its own stored training rows.
    """
    is_field = _field_mask(models[0])
    for other in models[1:]:
        forecast_rows = ForecastRows.of(other, data)
        theirs = forecast_rows.origins[rows].values()[:, _field_mask(other)]
        differs = ~forecast_rows.is_usable[rows] | np.any(theirs != values[:, is_field], axis=1)
        if differs.any():
            raise GlassfoldError(
                f"The two models read different windows for row {rows[differs][0] + 1}, since each "
                "fills in what the file lacks from its own training. Give a file that has every "
                f"value of the {counted(other.window, 'step')} before it."
            )


def _check_no_repairs(models: Sequence[Windowed], given: Floats) -> None:
    """Refuse a proof if `predict` could replace an outlier in the domain or in the rows `given`."""
    for task in models:
        for column in task.repaired_columns:
            values = np.append(models[0].extents[column][:2], given[:, column])
            check_no_repair_among(task.readings[column], values)


def _most_copies(origins: Origins) -> int:
    """Return the largest number of steps that one data cell fills in the first origin's window.

    A cell is repeated to fill a gap, or to pad a short series.
    """
    raw, rows = origins.stack.raw, origins[:1].rows()[0, : origins.layout.window]
    last_known = np.maximum.accumulate(np.arange(len(raw))[:, None] * ~np.isnan(raw), axis=0)
    each = zip(origins.layout.readings, last_known[rows].T, strict=True)
    return max(int(np.bincount(cells).max()) for r, cells in each if r.role != "constant")


def window_space(models: Sequence[Windowed], data: Data | None, row: int | None) -> Space:
    """Return a forecast's input domain, with each data row's input window as a point in it.

    With no data, the point is the window of the next forecast. The domain's last two variables, the
    series and the forecast origin, are hidden from the user.
    """
    _check_alike(models)
    task, is_field = models[0], _field_mask(models[0])
    if task.readings[0].range is None:
        note(
            "This model was saved without its training ranges, so the proof covers only each "
            "column's range in the last training rows, which the model stores."
        )
    scope = f"the forecast made {describe_step(task)}" * (task.step > 1)
    if data is None:  # stretches of the stored rows stand in for typical windows
        memory = task.stacked(task.remembered, quietly=True)
        stretches = memory.origins(min(task.window, int(np.diff(memory.firsts).max()) - 1))
        typical = sample_origins(stretches, TYPICAL_ROWS, 0)[::-1]
        latest = np.full(len(typical) + 1, memory.stops.argmax())
        origins, numbers = Origins(memory, latest, memory.stops[latest]), np.zeros(0, int)
        values = np.vstack([origins[:1].values(), typical.values()])
        (date,) = task.frequency.format_positions(origins.positions[0] + task.step - 1)
        ahead = f", {counted(task.step, 'step')} ahead" * (task.horizon > 1)
        scope, given = f"the forecast for {date}{ahead}", memory.given[:0]
    else:
        requested = ForecastRows.of(task, data)
        rows = positions_of(row, len(requested.keys))
        if not requested.is_usable[rows].any():
            problem = (
                "No row can be used. The last one cannot, because"
                if row is None
                else f"Row {row} cannot be used:"
            )
            raise GlassfoldError(f"{problem} {requested.why_not(task, rows[-1])}.")
        rows = rows[requested.is_usable[rows]]
        origins, numbers = check_size(requested.origins[rows]), rows + 1
        values, given = origins.values(), origins.stack.given
        _check_same_windows(models, data, rows, values)
        if origins.lengths.min() < task.window:
            note(
                "A series is shorter than the window, so it was padded with earlier steps. The "
                "proof lets those steps vary too, so a counterexample may have dates before the "
                "series begins."
            )
    _check_no_repairs(models, given)
    names, which = column_names(task)
    aliases = {names[i]: f"{names[i]} (future)" for i in task.known}
    names = [aliases.get(name, name) for name in names]
    sources = [*range(len(task.readings)), *task.known]
    templates = [
        _field(name, task.readings[i], task.extents[i])
        for name, i in zip(names, sources, strict=True)
    ]
    places = origins.owners, origins.positions
    is_shown = _field_mask(task, np.any([*map(entries_read, models)], axis=0))[is_field]
    fields = [
        replace(templates[i], is_shown=x) for i, x in zip(which[is_field], is_shown, strict=True)
    ]
    fields += [replace(Field(task.clock.name, Variable.among(x)), is_shown=False) for x in places]

    def written(point: Floats) -> list[dict[str, Any]]:
        origin = Origins(origins.stack, *point[-2:, None].astype(int))
        return task.written(origin, _values(point[None], is_field)[0])

    points = np.column_stack([values[:, is_field], *places])
    space = Space(tuple(fields), tuple(map(_encoder, models)), points, numbers, written)
    refusals, copies = fixed_columns(task), _most_copies(origins)
    return replace(space, scope=scope, aliases=aliases, refusals=refusals, most_copies=copies)
