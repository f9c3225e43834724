"""Where each row of a long table lies: in which series, and at which step of the grid."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from glassfold.data.readers.tables import Table
from glassfold.data.schema.frequency import DAY, Frequency
from glassfold.data.schema.zones import Ticks
from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Ints

Name: TypeAlias = tuple[str, ...]  # a series' cell in each naming column; () for a lone series


def spelt(name: Name) -> str:
    return "/".join(name)


def of_series(name: Name) -> str:
    """What a message adds to a date, to say whose it is."""
    return f" of series {spelt(name)!r}" if name else ""


def owners_of(table: Table, naming: Sequence[str]) -> tuple[Ints, list[Name]]:
    """The series of each row, and their names in the order that they first occur."""
    if not naming:
        return np.zeros(len(table), int), [()]
    texts = []
    for cells in map(table.column, naming):
        typed = cells.typed
        is_whole = typed is not None and typed.dtype.kind in "iu"  # a float may not hold them
        texts.append(typed.astype(str).to_numpy(object) if is_whole else cells.texts())  # type: ignore[union-attr]
        if (is_blank := (texts[-1] == "") | cells.values.isna().to_numpy()).any():
            raise GlassfoldError(
                f"{cells.name!r} names the series, but is blank in row "
                f"{table.index[int(is_blank.argmax())]} of {table.source}."
            )
    owners, names = pd.MultiIndex.from_arrays(texts).factorize()
    return owners, list(names)


class Placed(NamedTuple):
    """A series may keep the common step on days of its own, as Fridays among Mondays. It then has
    a grid of its own, and its `times` are those of the same positions on the common one."""

    owners: Ints
    names: list[Name]
    times: Ticks
    grids: dict[Name, Frequency]

    @staticmethod
    def of(table: Table, times: Ticks, frequency: Frequency, naming: Sequence[str]) -> "Placed":
        (owners, names), times, grids = owners_of(table, naming), times.copy(), {}
        if naming and (astray := np.unique(owners[frequency.astray(times)])).size:
            rows = pd.Series(owners).groupby(owners).indices
            for owner in astray.tolist():
                if (grid := _own_grid(frequency, own := times[rows[owner]])) is not None:
                    grids[names[owner]] = grid
                    times[rows[owner]] = frequency.times(grid.positions(own))
        return Placed(owners, names, times, grids)


def _own_grid(common: Frequency, times: Ticks) -> Frequency | None:
    if common.slots[1:] or common.roll or common.unit == "weekday":
        return None
    grid = replace(common, phase=int(common.ticks(times)[0] % common.step))
    grids = [grid]
    if common.unit == "month":
        days = (times - times.astype("M8[s]").astype("M8[M]").astype("M8[s]").astype(int)) // DAY
        grids = [replace(grid, slots=(day * DAY,)) for day in (-1, int(days.max()))]
    return next((own for own in grids if not own.astray(times).any()), None)
