"""Predicts a table in parts, with its intervals, reasons, flags and ids."""

import numbers
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from glassfold.core.precision import Float
from glassfold.core.primitives.weighted import precision_of
from glassfold.core.semantics.direct import direct_runner
from glassfold.core.term import Network
from glassfold.core.values import Value
from glassfold.data.kinds import Data
from glassfold.data.notes import tally
from glassfold.data.readers.cells import Cells
from glassfold.data.readers.tables import Table, read_parts
from glassfold.data.schema.columns import CategoryColumn, Column
from glassfold.data.schema.targets import Quantity
from glassfold.errors import GlassfoldError, counted
from glassfold.ndarrays import Bools
from glassfold.tasks import outputs
from glassfold.tasks.capabilities import Annotations
from glassfold.tasks.predictions import Predictions, withhold
from glassfold.tasks.subject import take_rows
from glassfold.tasks.table.annotations import with_flags, with_ids, with_intervals
from glassfold.tasks.table.explainable import Explainable
from glassfold.tasks.table.intervals import ConformalIntervals


class Predicts(Explainable, Protocol):
    """What predictions read of the table task, which imports this module."""

    @property
    def intervals(self) -> ConformalIntervals | None: ...


def predict_table(
    task: Predicts, net: Network, data: Data, asked: Annotations
) -> Iterator[Predictions]:
    _check_coverage(task, asked.coverage)
    codes = None
    if asked.reasons is not None:
        from glassfold.tasks.table.reason_codes import ReasonCodes  # it loads the explainers

        codes = ReasonCodes.of(task, net, asked.reasons, asked.wording)
    elif asked.wording is not None:
        raise GlassfoldError(
            "--wording puts reasons into words, so say how many to give, as with --reasons 4."
        )
    layout, dtype = task.layout, precision_of(net)
    for table in read_parts(data):
        cells = list(layout.cells(table))
        is_withheld = np.zeros(len(table), bool)
        if not asked.strict:
            xs = layout.encode_cells(cells, len(table), dtype)
        flags = {
            c.name: _is_flagged(c, each) for c, each in zip(layout.columns, cells, strict=True)
        }
        if asked.strict:
            is_withheld = np.any([*flags.values()], axis=0)
            xs = _encode_unflagged(task, table, is_withheld, dtype)
        ys = outputs.check_finite(direct_runner(net)(xs), first_row=table.index[0])
        predictions = outputs.predictions(task.target, ys.astype(dtype))
        if task.intervals is not None:
            predictions = with_intervals(
                predictions, task.intervals, xs, ys, task.target.origin, asked.coverage
            )
        if is_withheld.any():
            predictions = withhold(predictions, is_withheld)
            tally("undecided", int(is_withheld.sum()), _describe_undecided)
        if codes:
            predictions = codes.add_to(
                predictions,
                xs,
                ys,
                is_withheld,
                lambda place, rows, cells=cells: cells[place].at(rows).texts(),
                np.column_stack([*map(_is_missing, layout.columns, cells)]),
            )
        yield with_ids(
            with_flags(predictions, layout.names, np.column_stack([*flags.values()])),
            task.roles.ids(table),
        )


def _check_coverage(task: Predicts, coverage: float | None) -> None:
    if coverage is None:
        return
    if task.intervals is None:
        is_quantity = isinstance(task.target, Quantity)
        why = "was saved without intervals" if is_quantity else "predicts classes"
        raise GlassfoldError(
            "The option coverage is for a quantity's prediction intervals, but this model "
            f"{why}. Leave the option out."
        )
    if not (isinstance(coverage, numbers.Real) and 0 < coverage < 1):
        raise GlassfoldError(
            f"The coverage must be a share between 0 and 1, such as 0.9, but it is {coverage!r}."
        )


def _is_missing(column: Column, cells: Cells) -> Bools:
    return cells.keys() == "" if isinstance(column, CategoryColumn) else column.unrecognised(cells)


def _is_flagged(column: Column, cells: Cells) -> Bools:
    """Tell which cells are blank, unreadable, unknown or outside the model's domain."""
    is_odd = column.unrecognised(cells)
    return is_odd if isinstance(column, CategoryColumn) else is_odd | column.outside_domain(cells)


def _encode_unflagged(task: Predicts, table: Table, is_flagged: Bools, dtype: Float) -> Value:
    """Encode the table with a stand-in for each flagged row, whose cells then can stop nothing."""
    xs = task.layout.cast(take_rows(task.background(), np.zeros(len(table), int)), dtype)
    if len(kept := np.flatnonzero(~is_flagged)):
        for part, encoded in zip(xs, task.layout.encode(table.rows(kept), dtype), strict=True):
            part[kept] = encoded
    return xs


def _describe_undecided(count: int) -> str:
    return f"--strict left {counted(count, 'row')} undecided. The flags name the cells to correct."
