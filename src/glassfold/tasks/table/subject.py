"""Prepares a table model's rows for explanation, with a score for each of the user's columns."""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from glassfold.core.combinators import Named
from glassfold.core.primitives.weighted import precision_of
from glassfold.core.term import Network
from glassfold.core.values import Fixed, Value
from glassfold.data.notes import silence
from glassfold.data.readers.tables import Table
from glassfold.data.schema.columns import Column, DateColumn
from glassfold.data.schema.targets import Classes
from glassfold.drawing.pictures import Columns, Feature
from glassfold.ndarrays import Floats
from glassfold.tasks import outputs
from glassfold.tasks.features import MISSING
from glassfold.tasks.subject import Stepped, Subject, take_rows
from glassfold.tasks.table.layout import STAND_INS, Layout
from glassfold.tasks.table.roles import Roles
from glassfold.tasks.table.step_scores import StepScores
from glassfold.tasks.table.steps import Step, base_of

if TYPE_CHECKING:
    from glassfold.tasks.spaces.space import Space


class Explainable(Protocol):
    """What explanations read of the table task, which imports this module."""

    @property
    def target(self) -> Any: ...
    @property
    def layout(self) -> Layout: ...
    @property
    def roles(self) -> Roles: ...
    @property
    def average(self) -> Fixed | None: ...
    @property
    def terms(self) -> object: ...
    @property
    def steps(self) -> tuple[Step, ...]: ...
    def background(self) -> Value: ...
    def input_space(self, data: Table, row: None) -> "Space": ...


def table_subject(task: Explainable, net: Network, table: Table, xs: Value) -> Subject:
    layout, ids = task.layout, task.roles.ids(table)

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
        ids=lambda row: {name: values[row] for name, values in ids.items()},
        written=written,
    )
    if not task.steps:
        return _with_parts(subject, task, net, xs)
    base = base_of(net, task.steps)
    plain = _with_parts(
        replace(subject, outputs=outputs.explained(task.target, base)), task, base, xs
    )
    typical = layout.cast(task.background(), precision_of(net))
    steps = StepScores(net, task.steps, task.target, layout, typical, xs)
    return replace(subject, stepped=Stepped(plain, steps.names, steps.adjust))


def parts_of_blend(net: Network) -> dict[str, Network]:
    """Return a blend's "network" and "trees" by name, or nothing if it is no blend."""
    parts = {part.name: part.body for part in net.parts.values() if isinstance(part, Named)}
    return parts if parts.keys() == {"network", "trees"} else {}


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
