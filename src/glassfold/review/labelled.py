"""Reads the labelled rows of a table a part at a time, so that it need not fit in memory."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar, final

import numpy as np

from glassfold.data.kinds import Data
from glassfold.data.notes import adding_up, silence
from glassfold.data.readers.sources import is_path, reading_progress
from glassfold.data.readers.tables import Table, read_parts
from glassfold.data.schema.targets import UNSEEN, Classes
from glassfold.data.streaming import map_in_threads
from glassfold.tasks.capabilities import Tabular
from glassfold.tasks.protocol import Examples
from glassfold.tasks.rows import rows_of

R = TypeVar("R")


@final
class LabelCheck:
    """Refuses a table that has no row to score, though any one of its parts may have none."""

    def __init__(self, task: Tabular) -> None:
        self._task, self._is_passed = task, False
        self._first: dict[bool, Table] = {}  # part, by whether it has labels

    def add(self, part: Table, labels: Examples) -> None:
        is_quantity = not isinstance(self._task.target, Classes)
        self._is_passed |= bool(np.any(is_quantity | (labels.ys != UNSEEN)))
        if not self._is_passed:
            self._first.setdefault(len(labels.ys) > 0, part)

    def finish(self) -> None:
        if not self._is_passed:
            with silence():  # read as a whole table, the part is refused with the reason
                self._task.examples(self._first[max(self._first)])


def map_parts(data: Data, function: Callable[[Table], R]) -> Iterator[R]:
    with reading_progress() if is_path(data) else contextlib.nullcontext():
        yield from map_in_threads(function, read_parts(data))


def map_labelled(task: Tabular, data: Data, function: Callable[[Examples], R]) -> Iterator[R]:
    """Yield the function's result for the labelled examples of each part that has any."""

    def work(part: Table) -> tuple[Table, Examples, list[R]]:
        if not len((labels := task.labels(part)).ys):
            return part, labels, []
        xs = task.unlabelled_examples(rows_of(labels, part)).xs
        return part, labels, [function(replace(labels, xs=xs))]

    check = LabelCheck(task)
    with adding_up():
        for part, labels, results in map_parts(data, work):
            check.add(part, labels)
            yield from results
        check.finish()
