"""Prepares a table model's rows for explanation, with a score for each of the user's columns."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from glassfold.core.primitives.weighted import precision_of
from glassfold.core.term import Network
from glassfold.core.values import Value
from glassfold.data.kinds import Data
from glassfold.data.notes import silence
from glassfold.data.readers.tables import Table, read_parts
from glassfold.data.schema.columns import CategoryColumn, Column, DateColumn
from glassfold.data.schema.targets import Classes
from glassfold.drawing.pictures import Columns, Feature
from glassfold.errors import whole_number
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks import outputs
from glassfold.tasks.features import MISSING
from glassfold.tasks.subject import Adjusted, Stepped, Subject, UsualScores, positions_of, take_rows
from glassfold.tasks.table.explainable import ROWS_FOR_TABLES, Explainable, parts_of_blend
from glassfold.tasks.table.layout import STAND_INS, Layout
from glassfold.tasks.table.step_scores import step_names, step_scores
from glassfold.tasks.table.steps import base_of

if TYPE_CHECKING:
    from glassfold.tasks.table.reason_scores import TableScores


def subjects_of_parts(
    task: Explainable, net: Network, data: Data, row: int | None
) -> Iterator[Subject]:
    """Yield a subject for each part of a file. Given a `row`, yield only its part, and stop."""
    done, wanted = 0, None if row is None else whole_number("The row", row)
    for table in read_parts(data):
        if wanted is None or wanted <= done + len(table):
            yield replace(table_subject(task, net, table), rows_before=done)
            if wanted is not None:
                return
        else:
            _settle_formats(task.layout, table)
        done += len(table)
    if wanted is not None:
        positions_of(wanted, done)  # which says that there is no such row


def _settle_formats(layout: Layout, table: Table) -> None:
    """Find a part's decimal marks and orders of dates, which later parts follow."""
    with silence():
        for column, cells in zip(layout.columns, layout.cells(table), strict=True):
            if not isinstance(column, CategoryColumn):
                column.read(cells)


def table_subject(task: Explainable, net: Network, table: Table) -> Subject:
    layout, xs = task.layout, task.layout.encode(table, precision_of(net))

    def points(rows: Ints) -> Floats:
        return layout.flat(take_rows(xs, rows))

    def cells(row: int) -> Columns:
        row_cells = layout.cells(table.rows(np.array([row])))
        pairs = zip(layout.names, row_cells, strict=True)
        return Columns([Feature(name, each.texts()[0] or MISSING) for name, each in pairs])

    def substitutes(row: int) -> list[str]:
        def of(column: Column) -> Any:
            if isinstance(column, DateColumn):  # the other rows show whether the day is first
                return column.substitutes(table.column(column.name))[row]
            return column.substitutes(table.rows(np.array([row])).column(column.name))[0]

        return [*map(of, layout.columns)]

    space = functools.cache(lambda: task.input_space(table, None))

    def written(row: int) -> dict[str, Any]:
        with silence():  # encoding has already made the notes about these cells
            return space().written(space().rows[row])

    subject = Subject(
        outputs.explained(task.target, net),
        table.index.to_numpy(),
        lambda rows: (take_rows(xs, rows), layout.owners),
        cells,
        f"the average over {STAND_INS} rows that mimic the training data, column by column",
        task.background(),
        Columns([Feature(name) for name in layout.names], is_signed=False),
        substitutes=substitutes,
        ids=lambda row: {k: v[0] for k, v in task.roles.ids(table.rows(np.array([row]))).items()},
        written=written,
        usual=_usual_scores(task, net, points, table.index[0], ()),
    )
    if not task.steps:
        return _with_parts(subject, task, net, xs)
    base = base_of(net, task.steps)
    plain = _with_parts(
        replace(subject, outputs=outputs.explained(task.target, base)), task, base, xs
    )

    def adjust(rows: Ints, explained: Ints, scores: Floats) -> Adjusted:
        return step_scores(task, net).adjust(points(rows), explained, scores)

    return replace(subject, stepped=Stepped(plain, step_names(task.steps), adjust))


def _usual_scores(
    task: Explainable,
    net: Network,
    points: Callable[[Ints], Floats],
    first_row: int,
    backgrounds: Sequence[Value],
) -> UsualScores:
    others = [*map(task.layout.flat, backgrounds)]

    @functools.cache
    def scores() -> "TableScores":
        from glassfold.tasks.table import reason_scores  # a proof should not wait for it

        if others:
            return reason_scores.TableScores(task, net, others)
        return reason_scores.table_scores(task, net)

    return UsualScores(
        lambda rows, output: scores().explain(points(rows), output, first_row + rows[0]),
        lambda: scores().trees,
        functools.partial(_usual_scores, task, net, points, first_row),
        max([2 * ROWS_FOR_TABLES, *map(len, others)]),  # each batch goes through a background
    )


def _with_parts(subject: Subject, task: Explainable, net: Network, xs: Value) -> Subject:
    """Add the views of `net` that make it quick to explain: its embeddings, and a blend's parts."""
    if task.average is None:
        return subject
    if not (named := parts_of_blend(net)):
        return _with_embeddings(subject, task, net, task.average.array, xs)
    # The network's part takes the threshold and the origin, which must be counted once.
    plain = (
        replace(task.target, threshold=None) if isinstance(task.target, Classes) else task.target
    )
    network, trees = named["network"], named["trees"]
    first = replace(subject, outputs=outputs.explained(task.target, network))
    second = replace(subject, outputs=replace(outputs.explained(plain, trees), origin=0.0))
    first = _with_embeddings(first, task, network, task.average.array, xs)
    return replace(subject, blend=(first, second))


def _with_embeddings(
    subject: Subject, task: Explainable, net: Network, average: Floats, xs: Value
) -> Subject:
    owners = np.broadcast_to(task.layout.flat_owners[:, None], average.shape)
    embedded = replace(
        subject,
        outputs=outputs.explained(task.target, net[1:]),
        inputs=lambda rows: (np.asarray(net[0].batch(take_rows(xs, rows))), owners),
        baseline="each column's average over the training rows, as the network sees it",
        background=average[None],
    )
    return replace(subject, embedded=embedded, is_additive=task.terms is not None)
