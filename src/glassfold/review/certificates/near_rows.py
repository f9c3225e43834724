"""Drafts the certificate of the claim that each row keeps its prediction as some columns vary."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from glassfold.core.values import Value
from glassfold.data.coded import widened
from glassfold.data.schema.columns import DAY, CategoryColumn, Column, DateColumn, NumberColumn
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.review.certificates.drafts import Draft, Json
from glassfold.tasks.protocol import Task
from glassfold.tasks.table.layout import Layout
from glassfold.tasks.table.task import TableTask
from glassfold.tasks.variation import ANY, Variation, amount_and_share
from glassfold.verification.result import PROVED, REFUTED

Move = float | str | None  # an amount, a percentage, or `ANY`


def _decoded(layout: Layout, entries: Floats) -> Floats:
    """Return the cells that some inputs of a network stand for. A category is its token."""
    cells = np.zeros((len(entries), len(layout.columns)))
    for i, column in enumerate(layout.columns):
        own = widened(entries[:, layout.flat_owners == i]).astype(float)
        if isinstance(column, CategoryColumn):
            cells[:, i] = own[:, 0]
            continue
        if isinstance(column, DateColumn):
            cells[:, i] = np.rint((own[:, 0] + column.median) * DAY)
        else:
            cells[:, i] = own[:, 0] + column.origin
        cells[column.has_missing & (own[:, -1] == 1), i] = np.nan
    return cells


def _is_in_whole_steps(column: Column, by: Move) -> bool:
    is_whole = isinstance(column, NumberColumn) and column.whole
    return is_whole and by is not None and not isinstance(by, str) and by % 1 == 0


def _are_odd(column: Column, cells: Floats, by: Move) -> Bools:
    """Tell which cells need a region of their own. A fraction moves by any amount, and only a row
    with an unknown category may keep it."""
    if isinstance(column, CategoryColumn):
        return (cells == len(column.levels)) & (by == ANY)
    return (cells % 1 > 0) & _is_in_whole_steps(column, by)


def _reach(column: Column, cells: Floats, by: Move) -> Json:
    """Return the values of one column that some rows can reach, if it moves `by` so much."""
    if isinstance(column, CategoryColumn):
        has_other = (by == ANY and column.pools_rare) or len(column.levels) in cells
        return {
            "values": [*column.levels, None],
            "excluded": [len(column.levels)] * (not has_other),
        }
    present, (amount, share) = cells[~np.isnan(cells)], amount_and_share(by or 0.0)
    reach = amount + share * abs(present)
    spans = [[np.min(present - reach), np.max(present + reach)]] if len(present) else []
    is_whole = _is_in_whole_steps(column, by) and not np.any(present % 1)
    step = float(is_whole or isinstance(column, DateColumn))
    return {"spans": spans, "step": step, "missing": len(present) < len(cells)}


def _claim(layout: Layout, moves: Sequence[Move], variation: Variation, within: Move) -> Json:
    limits = {name: [*map(float, ends)] for name, *ends in variation.limits}
    free, vary = list[str](), dict[str, Json]()
    for column, by in zip(layout.columns, moves, strict=True):
        if by == ANY:
            free.append(column.name)
        elif by:
            vary[column.name] = dict(zip(("by", "share"), amount_and_share(by), strict=True))
            if column.name in limits and _is_in_whole_steps(column, by):
                vary[column.name]["limits"] = limits[column.name]
    amount, share = amount_and_share(within or 0.0)
    claim = {"kind": "steady", "columns": free, "vary": vary, "output": None, "share": share}
    return claim | {"within": None if within is None else amount}


def drafts_near_rows(
    task: Task,
    variation: Variation | None,
    within: Move,
    numbers: Ints,
    xs: Value,
    verdicts: Sequence[str | None],
    counterexamples: Mapping[int, Value],
) -> Iterator[Draft]:
    """Yield a draft for each group of rows that share a verdict and a region."""
    if not isinstance(task, TableTask) or variation is None:
        return
    layout, entries, given = task.layout, Layout.flat(xs), variation.by_column(task.layout.names)
    columns, cells = layout.columns, _decoded(layout, entries)
    usual = (variation.radius if isinstance(c, NumberColumn) else None for c in columns)
    moves = [given.get(name, by) or None for name, by in zip(layout.names, usual, strict=True)]
    claim = _claim(layout, moves, variation, within)
    kinds, of_rows = np.unique(
        [*map(_are_odd, columns, cells.T, moves)], axis=1, return_inverse=True
    )
    for k, verdict in itertools.product(range(kinds.shape[1]), (PROVED, REFUTED)):
        if len(at := np.flatnonzero((of_rows == k) & (np.array(verdicts, object) == verdict))):
            region = dict(zip(layout.names, map(_reach, columns, cells[at].T, moves), strict=True))
            arrays = {"rows": cells[at], "numbers": numbers[at].astype(np.int32)}
            if verdict == REFUTED:
                found = [np.hstack([*map(np.ravel, counterexamples[i])]) for i in at.tolist()]
                arrays["witnesses"] = _decoded(layout, np.array(found, entries.dtype))[:, None]
            yield Draft({"verdict": verdict, "claim": claim, "region": region}, arrays)
