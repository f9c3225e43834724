"""Predicts a table in parts, with its intervals, reasons, flags and ids."""

import numbers
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from glassfold.core.primitives.weighted import precision_of
from glassfold.core.semantics.direct import direct_runner
from glassfold.core.term import Network
from glassfold.data.kinds import Data
from glassfold.data.notes import tally
from glassfold.data.readers.records import Records
from glassfold.data.readers.sources import is_path
from glassfold.data.readers.tables import Table, read_parts, read_table
from glassfold.data.schema.targets import Quantity
from glassfold.data.streaming import map_in_threads
from glassfold.errors import GlassfoldError, counted
from glassfold.tasks import outputs
from glassfold.tasks.capabilities import Annotations
from glassfold.tasks.predictions import Predictions, concatenate_predictions, withhold
from glassfold.tasks.table.annotations import with_flags, with_ids, with_intervals
from glassfold.tasks.table.explainable import Explainable, cache_per_model
from glassfold.tasks.table.inputs import Inputs, read_inputs
from glassfold.tasks.table.intervals import ConformalIntervals
from glassfold.tasks.table.layout import Entries
from glassfold.tasks.table.record_inputs import RecordReader

if TYPE_CHECKING:
    from glassfold.tasks.table.reason_codes import ReasonCodes


class Predicts(Explainable, Protocol):
    """What predictions read of the table task, which imports this module."""

    @property
    def intervals(self) -> ConformalIntervals | None: ...


def predict_table(
    task: Predicts, net: Network, data: Data, asked: Annotations
) -> Iterator[Predictions]:
    """Yield the predictions for each part of a file, or for the whole of any other table."""
    _check_coverage(task, asked.coverage)
    codes = None
    if asked.reasons is not None:
        from glassfold.tasks.table.reason_codes import ReasonCodes  # it loads the explainers

        codes = ReasonCodes.of(task, net, asked.reasons, asked.wording)
    elif asked.wording is not None:
        raise GlassfoldError(
            "--wording puts reasons into words, so say how many to give, as with --reasons 4."
        )
    predictor = _Predictor(task, net, asked, codes)
    if records := Records.of(data):
        yield predictor.for_records(records)
    elif is_path(data):
        yield from map_in_threads(predictor.for_part, read_parts(data))
    else:
        yield predictor.for_whole(read_table(data))


@cache_per_model
def _record_reader(task: Explainable, net: Network) -> RecordReader:
    """It remembers users' cells, so it is kept where no pickle of the model takes it."""
    return RecordReader(task.layout, task.roles, precision_of(net))


class _Predictor(NamedTuple):
    task: Predicts
    net: Network
    asked: Annotations
    codes: "ReasonCodes | None"

    def for_records(self, records: Records) -> Predictions:
        reader = _record_reader(self.task, self.net)
        inputs = reader.read(records, self.asked.strict)
        return with_ids(self._answer(inputs), reader.ids(records))

    def for_part(self, table: Table) -> Predictions:
        return with_ids(self._answer(self._read(table)), self.task.roles.id_columns(table))

    def for_whole(self, table: Table) -> Predictions:
        parts = map_in_threads(self._answer, self._read(table).parts())
        return with_ids(concatenate_predictions(parts, table), self.task.roles.id_columns(table))

    def _read(self, table: Table) -> Inputs:
        is_withheld = np.zeros(len(table), bool) if self.asked.strict else None
        return read_inputs(self.task.layout, table, precision_of(self.net), is_withheld)

    def _answer(self, inputs: Inputs) -> Predictions:
        task, asked, points = self.task, self.asked, inputs.points
        is_withheld = inputs.is_flagged.sum(1) > 0 if asked.strict else np.zeros(len(points), bool)
        if undecided := asked.strict and int(is_withheld.sum()):
            points[is_withheld] = task.layout.flat(task.background())[0]
        ys = direct_runner(self.net).graph.predict(points)
        predictions = outputs.predictions(task.target, ys, first_row=inputs.first_row)
        if task.intervals is not None:
            count = len(task.layout.numeric)
            entries = Entries(points[:, :count], points[:, count:].astype(np.int32))
            predictions = with_intervals(
                predictions, task.intervals, entries, ys, task.target.origin, asked.coverage
            )
        if undecided:
            predictions = withhold(predictions, is_withheld)
            tally("undecided", undecided, _describe_undecided)
        if self.codes:
            predictions = self.codes.add_to(
                predictions, points, ys, is_withheld, inputs.texts, inputs.is_missing
            )
        return with_flags(predictions, task.layout.names, inputs.is_flagged)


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


def _describe_undecided(count: int) -> str:
    return f"--strict left {counted(count, 'row')} undecided. The flags name the cells to correct."
