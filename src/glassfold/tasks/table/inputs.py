"""Reads the rows that are to be predicted: the network's input, and which cells to flag."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from glassfold.core.precision import Float
from glassfold.core.values import Value
from glassfold.data.readers.cells import Cells, category_key
from glassfold.data.readers.tables import PART_CELLS, Table
from glassfold.data.schema.columns import CategoryColumn, Column
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.tasks.table.layout import Layout


class Inputs(NamedTuple):
    """Consecutive rows of a table, ready for the network. The masks are rows × columns."""

    points: Floats  # rows × entries: the numbers, and then the tokens
    is_flagged: Bools  # blank, unreadable, unknown or outside the model's domain
    is_missing: Bools  # blank, or with no number or date where one belongs
    texts: Callable[[int, Ints], np.ndarray]  # of one column's cells in some rows
    first_row: int = 1

    def parts(self) -> Iterator["Inputs"]:
        """Cut the rows into parts as large as a file's."""
        count, width = self.is_flagged.shape
        most = max(1, PART_CELLS // width)
        for start in range(0, count, most):
            rows = slice(start, start + most)
            yield Inputs(
                self.points[rows],
                self.is_flagged[rows],
                self.is_missing[rows],
                functools.partial(self._texts_from, start),
                self.first_row + start,
            )

    def _texts_from(self, start: int, place: int, rows: Ints) -> np.ndarray:
        return self.texts(place, start + rows)


def read_inputs(layout: Layout, table: Table, dtype: Float, is_withheld: Bools | None) -> Inputs:
    """Read a table's rows by the rules of each column.

    With `is_withheld`, those rows and all flagged ones are left as zeros, so that their cells can
    stop nothing.
    """
    cells = list(layout.cells(table))
    if is_withheld is None:  # first, so that the errors come in the order of the columns
        points = _points(layout.encode_cells(cells, len(table), dtype), dtype)
    masks = np.array([*map(_flagged_and_missing, layout.columns, cells)])
    is_flagged, is_missing = masks.transpose(1, 2, 0)
    if is_withheld is not None:
        points = np.zeros((len(table), len(layout.flat_owners)), dtype)
        if len(kept := np.flatnonzero(~(is_withheld | is_flagged.any(1)))):
            some = cells if len(kept) == len(table) else layout.cells(table.rows(kept))
            points[kept] = _points(layout.encode_cells(some, len(kept), dtype), dtype)

    def texts(place: int, rows: Ints) -> np.ndarray:
        return cells[place].at(rows).texts()

    return Inputs(points, is_flagged, is_missing, texts, table.index[0])


def _points(xs: Value, dtype: Float) -> Floats:
    return Layout.flat(xs).astype(dtype, copy=False)


def _flagged_and_missing(column: Column, cells: Cells) -> tuple[Bools, Bools]:
    is_odd = column.unrecognised(cells)
    if not isinstance(column, CategoryColumn):
        return is_odd | column.outside_domain(cells), is_odd
    return is_odd, cells.each(lambda text: not category_key(text), bool) if is_odd.any() else is_odd
