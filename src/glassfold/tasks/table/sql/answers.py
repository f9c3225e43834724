"""Writes the query that gives a table model's answers, with the columns that `predict` has."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from glassfold.core.precision import SINGLE
from glassfold.core.primitives.weighted import precision_of
from glassfold.core.semantics.lowering import lower_fixed_size
from glassfold.core.term import Network
from glassfold.data.schema.columns import CategoryColumn, Column, DateColumn
from glassfold.data.schema.targets import Classes
from glassfold.errors import GlassfoldError, choose, listed
from glassfold.tasks.outputs import threshold_log_odds
from glassfold.tasks.table.intervals import ConformalIntervals
from glassfold.tasks.table.layout import Entries
from glassfold.tasks.table.predicting import Predicts
from glassfold.tasks.table.sql.categories import read_category
from glassfold.tasks.table.sql.cells import Reading, read_date, read_number
from glassfold.tasks.table.sql.dialects import DIALECTS, Dialect
from glassfold.tasks.table.sql.graphs import exp, softmax, write_graph
from glassfold.tasks.table.sql.query import Query, case, joined

_REMARKS = (
    "A glassfold model, for {}. It reads a table or view named input.",
    "Where it cannot read a cell as `glassfold predict` does, the prediction is NULL, and",
    "flags names the column.",
)


def write_sql(task: Predicts, net: Network, dialect_name: str) -> str:
    dialect, dtype = choose("dialect", dialect_name, DIALECTS), precision_of(net)
    query, columns = Query(dialect, 9 if dtype == SINGLE else 17), task.layout.columns
    _check_names(dialect, [*dict.fromkeys([*task.layout.names, *task.roles.id])])
    readings = [_read(query, column) for column in columns]
    rounded = query.to_float32 if dtype == SINGLE else query.let
    numbers = [rounded(number) for each in readings for number in each.numbers]
    tokens = [query.let(token) for each in readings for token in each.tokens]
    unread = [f"NOT {dialect.requirement}", *(f"({each.is_refused})" for each in readings)]
    query.refusals.append(query.let(joined("OR", unread)))
    ys = write_graph(query, lower_fixed_size(net, dtype), [*numbers, *tokens])
    if isinstance(task.target, Classes):
        answers = [*_classes(query, task.target, ys)]
    else:
        answers = [("prediction", ys[0])]
        if task.intervals is not None:
            answers += _interval(query, task.intervals, [*tokens, *numbers], ys[0])
        origin = f" + {query.number(task.target.origin)}" * bool(task.target.origin)
        answers = [(name, value + origin) for name, value in answers]
    is_refused = query.let(joined("OR", query.refusals))
    answers = [(name, case([(is_refused, "NULL")], value)) for name, value in answers]
    answers.append(("flags", _flags(query, columns, readings)))
    taken = {dialect.name_key(name) for name, _ in answers}
    ids = [(n + " (id)" * (dialect.name_key(n) in taken), query.cell(n)) for n in task.roles.id]
    return query.select(ids + answers, [remark.format(dialect.title) for remark in _REMARKS])


def _check_names(dialect: Dialect, names: Sequence[str]) -> None:
    seen: dict[bytes, str] = {}
    for name in names:
        if (other := seen.setdefault(dialect.name_key(name), name)) != name:
            raise GlassfoldError(
                f"{dialect.title} takes the columns {listed([other, name])} for one and the same. "
                "Rename one of them, and train the model again."
            )


def _read(query: Query, column: Column) -> Reading:
    if isinstance(column, CategoryColumn):
        return read_category(query, column)
    return (
        read_date(query, column) if isinstance(column, DateColumn) else read_number(query, column)
    )


def _classes(query: Query, target: Classes, logits: list[str]) -> Iterator[tuple[str, str]]:
    values = target.values()
    are_mixed = len({isinstance(value, str) for value in values}) > 1
    labels = [_literal(query, str(value) if are_mixed else value) for value in values]
    if target.outputs == 2:
        is_second = f"{logits[1]} - {logits[0]} > {query.number(threshold_log_odds(target))}"
        yield "prediction", case([(is_second, labels[1])], labels[0])
    else:
        top = query.let(query.greatest(logits))
        yield "prediction", case([(f"{y} = {top}", c) for y, c in zip(logits, labels, strict=True)])
    yield from zip((f"p({label})" for label in target.labels), softmax(query, logits), strict=True)


def _literal(query: Query, label: Any) -> str:
    if isinstance(label, int):
        return str(label).upper()
    return query.text(label) if isinstance(label, str) else query.number(label)


def _interval(
    query: Query, intervals: ConformalIntervals, entries: list[str], y: str
) -> list[tuple[str, str]]:
    unsized, nothing = replace(intervals, log_size=None), Entries.of((np.zeros((1, 0)),))
    _, (usual,) = unsized.around(nothing, np.zeros(1), intervals.usual_coverage)
    margin = query.number(usual)
    if (forest := intervals.log_size) is not None:
        graph = lower_fixed_size(forest, precision_of(forest))
        (log_size,) = write_graph(query, graph, [*entries, query.to_float32(y)])
        margin = query.let(f"{margin} * {exp(query, log_size)}")
    lower = f"({y} - {margin})"
    if intervals.floor is not None:
        floor = query.number(intervals.floor)
        lower = query.greatest([lower, case([(f"{y} < {floor}", y)], floor)])
    return [("lower", lower), ("upper", f"({y} + {margin})")]


def _flags(query: Query, columns: Sequence[Column], readings: Sequence[Reading]) -> str:
    names = [
        case([(reading.is_flagged, query.text(f"; {column.name}"))], "''")
        for column, reading in zip(columns, readings, strict=True)
    ]
    return f"substr({joined('||', names)}, 3)"
