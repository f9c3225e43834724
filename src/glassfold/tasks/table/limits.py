"""Lists the floors and caps that a claim's step puts on a score, by running the step."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from glassfold.core.precision import Float
from glassfold.core.primitives.forest import Forest, forests_in
from glassfold.core.primitives.weighted import Weighted, precision_of
from glassfold.core.recursion import nodes
from glassfold.core.semantics.lowering import lower_fixed_size
from glassfold.core.term import Network
from glassfold.data.schema.columns import CategoryColumn, Column
from glassfold.limits import check_limit
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.table.forest_inputs import feature_owners, forest_inputs, is_forest_inputs
from glassfold.tasks.table.layout import Layout
from glassfold.tasks.table.lookups import blank_row, cuts_in, written_start

_MOST_CASES, _AT_ONCE = 2**20, 4096
_EXTREME = 1e38


class Condition(NamedTuple):
    """The values of one column to which a limit applies."""

    column: Column
    places: Ints  # among its tokens, or among the ranges between `edges`
    has_blank: bool
    edges: Floats | None  # in the column's own units, from −∞ to ∞


class Limit(NamedTuple):
    floor: float
    cap: float
    conditions: list[Condition]


class _Axis(NamedTuple):
    feature: int
    values: Floats  # one in each range, or each token; and then a blank's
    column: Column
    edges: Floats | None


def only_limits(step: Network) -> bool:
    """Tell whether a step consults nothing but its own trees: no second network, and so no row."""
    parts = [part for _, part in nodes(step)]
    has_weights = any(isinstance(p, Weighted) and not isinstance(p, Forest) for p in parts)
    return not has_weights and not any(map(is_forest_inputs, parts))


def limits_of(step: Network, layout: Layout, far: float) -> Iterator[Limit]:
    """Yield the limits of a step that `only_limits` one score. No two apply to the same row.

    An end that lies beyond ±`far` limits nothing, and is given as infinite.
    """
    dtype, forests = precision_of(step), forests_in(step)
    blanks = np.asarray(forest_inputs(layout, dtype).batch(blank_row(layout, dtype)))[0]
    read = sorted({feature for forest in forests for feature in forest.trees.edges})
    axes = [_axis(step, layout, feature, blanks[feature], dtype) for feature in read]
    shape = [len(axis.values) for axis in axes]
    check_limit("A claim's table", math.prod(shape), _MOST_CASES, "cases")
    graph, ends = lower_fixed_size(step, dtype), []
    cases = itertools.product(*(axis.values for axis in axes), (-_EXTREME, _EXTREME))
    while batch := [*itertools.islice(cases, _AT_ONCE)]:
        states = np.zeros((len(batch), graph.inputs), dtype)  # the score, the features and the row
        states[:, [*(1 + feature for feature in read), 0]] = batch
        ends.append(graph.predict(states)[:, 0])
    table, groups = np.concatenate(ends).astype(float).reshape(*shape, 2), []
    table = np.where(table * [-1, 1] >= far, [-np.inf, np.inf], table)
    for i in range(len(axes)):  # values that no limit tells apart are listed together
        table, group = np.unique(table, axis=i, return_inverse=True)
        groups.append(group)
    for case in np.argwhere(np.isfinite(table).any(-1)):
        masks = (group == at for group, at in zip(groups, case, strict=True))
        conditions = [
            Condition(axis.column, np.flatnonzero(mask[:-1]), bool(mask[-1]), axis.edges)
            for axis, mask in zip(axes, masks, strict=True)
            if not mask.all()
        ]
        floor, cap = table[tuple(case)].tolist()
        yield Limit(floor, cap, conditions)


def _axis(step: Network, layout: Layout, feature: int, blank: float, dtype: Float) -> _Axis:
    column = layout.columns[feature_owners(layout)[feature]]
    if isinstance(column, CategoryColumn):
        return _Axis(feature, np.append(np.arange(column.token_counts[0]), blank), column, None)
    cuts = cuts_in(step, feature).astype(dtype)
    starts = np.nextafter(cuts, dtype.type(np.inf))
    edges = np.array([-np.inf, *(written_start(column, x, dtype) for x in starts), np.inf])
    return _Axis(feature, np.r_[cuts[:1] if len(cuts) else 0, starts, blank], column, edges)
