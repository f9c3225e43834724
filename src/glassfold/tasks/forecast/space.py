"""A forecast's domain: each reading of the window in its training range, for a given date."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from glassfold.core.types import Array
from glassfold.data.schema.frequency import Frequency
from glassfold.data.schema.series import Series
from glassfold.errors import GlassfoldError, counted
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.spaces.fields import Field
from glassfold.tasks.spaces.space import Encoder, Space
from glassfold.tasks.subject import positions_of
from glassfold.verification.graphs import blank
from glassfold.verification.guarantees.domain import Variable


class Windows(NamedTuple):
    readings: Floats  # rows × steps × columns, in the user's units
    positions: Ints  # of the steps that are forecast
    numbers: Ints  # of the rows in their file; none if they are only typical

    @staticmethod
    def of_memory(memory: Series, steps: int) -> "Windows":
        """Each stretch of it, as if it came just before the next step."""
        stretches = sliding_window_view(memory.values, steps, axis=0).swapaxes(1, 2)[::-1]
        return Windows(stretches, np.full(len(stretches), memory.stop), np.zeros(0, int))

    @staticmethod
    def before(series: Series, steps: int, positions: Ints, row: int | None) -> "Windows":
        """Of the rows that have so many steps before them."""
        rows = positions_of(row, len(positions))
        if not len(rows := rows[positions[rows] - series.start >= steps]):
            which = "No row has" if row is None else f"Row {row} does not have"
            raise GlassfoldError(f"{which} the {counted(steps, 'step')} before it that it needs.")
        lags = positions[rows, None] - series.start + np.arange(-steps, 0)[None]
        return Windows(series.values[lags], positions[rows], rows + 1)


def _encoder(frequency: Frequency, steps: int, origins: Floats, cycles: tuple[str, ...]) -> Encoder:
    def encode(points: Floats) -> Floats:
        following = points[:, -1:].astype(int) + np.arange(1 - steps, 1)[None]
        distinct, which = np.unique(following, return_inverse=True)
        calendar = frequency.calendar(distinct, cycles)[which.reshape(following.shape)]
        readings = points[:, :-1].reshape(len(points), steps, -1) - origins[None, None]
        return np.dstack([readings, calendar]).reshape(len(points), -1)

    count, more = len(origins), frequency.calendar(np.zeros(1, int), cycles).shape[1]
    owners = np.arange(steps * count).reshape(steps, count)
    owners = np.hstack([owners, np.full((steps, more), owners.size)])
    return Encoder(owners.ravel(), encode, blank(Array(*owners.shape)))


def window_space(
    clock: str,
    frequency: Frequency,
    columns: list[Field],
    models: Sequence[tuple[Floats, tuple[str, ...]]],
    windows: Windows,
) -> Space:
    """Each model has the origins of its readings, and its cycles. The last field is the date."""
    steps = windows.readings.shape[1]
    fields = columns * steps
    fields.append(Field(clock, Variable.among(windows.positions), is_shown=False))
    rows = np.column_stack(
        [windows.readings.reshape(len(windows.positions), -1), windows.positions]
    )
    spell = frequency.spell

    def written(point: Floats) -> list[dict[str, Any]]:
        dates, readings = (
            spell(int(point[-1]) + np.arange(-steps, 0)),
            point[:-1].reshape(steps, -1),
        )
        return [
            {clock: date} | {f.column: f.written(x) for f, x in zip(columns, own, strict=True)}
            for date, own in zip(dates, readings, strict=True)
        ]

    encoders = tuple(_encoder(frequency, steps, *model) for model in models)
    scope = f"the forecast for {spell(windows.positions[:1])[0]}" * (not len(windows.numbers))
    return Space(tuple(fields), encoders, rows, windows.numbers, written, scope=scope)
