"""Works out the lookup tables that an additive model amounts to, by running it in float64."""

import itertools
from collections.abc import Iterator
from decimal import Context, Decimal
from typing import NamedTuple

import numpy as np

from glassfold.core.precision import DOUBLE, SINGLE, Float
from glassfold.core.primitives.families import Affine, Primitive
from glassfold.core.primitives.forest import Forest, forests_in
from glassfold.core.primitives.weighted import precision_of
from glassfold.core.recursion import nodes
from glassfold.core.semantics.direct import DirectRunner
from glassfold.core.semantics.lowering import lower_fixed_size
from glassfold.core.term import Network
from glassfold.core.values import Value
from glassfold.data.notes import silence
from glassfold.data.readers.cells import Cells
from glassfold.data.schema.columns import CategoryColumn, Column, DateColumn, NumberColumn
from glassfold.ndarrays import Floats
from glassfold.tasks.table.forest_inputs import is_forest_inputs
from glassfold.tasks.table.layout import Entries, Layout
from glassfold.tasks.table.measuring import Effects, embed_each
from glassfold.tasks.table.positions import features_in_pairs, path_through
from glassfold.tasks.table.shapes import Terms, token_parts

_LARGEST_CUT = 1e30  # as for a cell; a forest's other cuts only set blanks apart
_NOISE = 1e-12  # of float64 sums, relative to their size
_DAY_ZERO = 25_569  # 1 January 1970, as a spreadsheet counts days
_INSTANT = 1e-9  # of a day: far below a second, and above the rounding of a date
_SPREADSHEET = Context(prec=15, Emin=-286)  # the numbers that a spreadsheet can hold


class Lookup(NamedTuple):
    """What one input adds. A row of `values` has the points of each output, and then the input's
    position in the tables of its pairs.

    A token has a row for each of its values. A number has a row for each straight piece, which
    applies from its start up to the next one's. The first applies below the second's start.
    """

    column: Column
    reads: str  # "number", "date", "category", "month", "weekday", "hour" or "missing"
    values: Floats
    blank: Floats  # the row for a blank cell
    starts: Floats | None = None  # in the column's own units, and a date as a spreadsheet's day
    slopes: Floats | None = None


class Lookups(NamedTuple):
    """A model's outputs are `constant`, plus a row of each single and a point of each pair."""

    constant: Floats
    singles: list[Lookup]
    pairs: dict[tuple[int, int], Floats]  # the first's positions × the second's × outputs


class _Input(NamedTuple):
    """An input, and the values at which it is measured, as the network reads them.

    A number has the start of each piece, and then a second value on each. A blank's comes last.
    """

    column: Column
    reads: str
    values: np.ndarray
    starts: Floats | None = None


def is_sum_of_columns(net: Network) -> bool:
    """Tell whether a network is linear, but for trees that each read one column as it is."""
    parts = [part for _, part in nodes(net)]
    steps = (pair for part in parts for pair in itertools.pairwise(part.layers))
    on_columns = [after for before, after in steps if is_forest_inputs(before)]
    return all(
        _reads_one_feature_each(part) and any(part is each for each in on_columns)
        if isinstance(part, Forest)
        else isinstance(part, Affine)
        for part in parts
        if isinstance(part, Primitive)
    )


def _reads_one_feature_each(forest: Forest) -> bool:
    trees = forest.trees
    at_root = trees.features[trees.roots][trees.tree_of_nodes]
    return precision_of(forest) == DOUBLE and bool(
        np.all(trees.is_leaf | (trees.features == at_root))
    )


def additive_lookups(
    net: Network, layout: Layout, terms: Terms, average: Floats, scores: Floats
) -> Lookups:
    """Tabulate an additive network, from its mean embedding. `scores` is the matrix that takes
    its outputs to those that are wanted."""
    numbers = (
        _pieces(column, np.array(knots), np.array(knots), 0.0, SINGLE)
        for column, knots in zip(_numeric(layout), terms.knots, strict=True)
    )
    inputs, head = _with_tokens_and_blanks([*numbers], layout, net), _in_float64(net[1:])
    points = embed_each(_in_float64(net[0]), len(layout.numeric), [i.values for i in inputs])
    effects = Effects(lambda rows: head(rows) @ scores, average.astype(float), points)
    is_read, paths = features_in_pairs(head.graph, points, scores.shape[1]), []
    for each, embeddings, mask in zip(inputs, points, is_read, strict=True):
        along = embeddings[:, mask].sum(1) if each.starts is None else each.values
        paths.append(path_through(embeddings[:, mask], np.argsort(along, kind="stable")))
    return Lookups(
        effects.at_reference(),
        [_lookup(each, effects.alone(i), paths[i].positions) for i, each in enumerate(inputs)],
        {pair: effects.together({i: paths[i].corners for i in pair}) for pair in terms.pairs},
    )


def linear_lookups(net: Network, layout: Layout, scores: Floats) -> Lookups:
    """Tabulate a network that `is_sum_of_columns`, from each number's median and each token's
    first value. `scores` is as for `additive_lookups`."""
    numbers = [_steps(column, i, net) for i, column in enumerate(_numeric(layout))]
    inputs = _with_tokens_and_blanks(numbers, layout, net)
    reference = [[0 if each.starts is None else each.values[-1]] for each in inputs]
    runner, points = _in_float64(net), [each.values[:, None] for each in inputs]
    effects = Effects(lambda rows: runner(rows) @ scores, np.array(reference, float), points)
    singles = [_lookup(each, effects.alone(i), 0 * each.values) for i, each in enumerate(inputs)]
    return Lookups(effects.at_reference(), singles, {})


def _in_float64(net: Network) -> DirectRunner:
    return DirectRunner(lower_fixed_size(net, DOUBLE), net.cod)


def _numeric(layout: Layout) -> Iterator[NumberColumn | DateColumn]:
    return (column for column in layout.columns if not isinstance(column, CategoryColumn))


def cuts_in(net: Network, feature: int) -> Floats:
    """Return the numbers just past which any of a network's trees changes, in order."""
    edges = (forest.trees.edges.get(feature, np.zeros(0)) for forest in forests_in(net))
    cuts = np.unique(np.concatenate([[], *edges]))
    return cuts[np.abs(cuts) <= _LARGEST_CUT]


def _steps(column: NumberColumn | DateColumn, feature: int, net: Network) -> _Input:
    """Return the pieces of a number that a linear model reads, and perhaps cuts into bins."""
    if len(cuts := cuts_in(net, feature)):
        return _pieces(column, np.nextafter(cuts, np.inf), cuts, 1 + np.abs(cuts).max(), DOUBLE)
    middle = np.array([column.median - column.origin if isinstance(column, NumberColumn) else 0])
    return _pieces(column, middle, middle, 1 + abs(column.median), DOUBLE)


def _pieces(
    column: NumberColumn | DateColumn, starts: Floats, ends: Floats, reach: float, dtype: Float
) -> _Input:
    """Return a number whose pieces go up to each of `ends`, and on from each of `starts`.

    The outer two are measured over the distance `reach`, so if that is 0 they are flat.
    """
    values = np.r_[ends[0], starts, ends[0] - reach, ends[1:], ends[-1] + reach]
    shown = np.array([written_start(column, start, dtype) for start in [starts[0], *starts]])
    return _Input(column, "date" if isinstance(column, DateColumn) else "number", values, shown)


def written_start(column: NumberColumn | DateColumn, start: float, dtype: Float) -> float:
    """Return the cell from which a network of this precision reads `start` or more."""
    number = float(str(SINGLE.type(start))) if dtype == SINGLE else _past_a_cut(start)
    if isinstance(column, NumberColumn):
        return number + column.origin
    if column.has_hours:  # a time has no short decimal, so this takes the least that rounds up
        number = (float(start) + float(np.nextafter(dtype.type(start), -np.inf))) / 2 - _INSTANT
    return number + column.median + _DAY_ZERO


def _past_a_cut(start: float) -> float:
    """Return a bin's start, moved up if a spreadsheet would round it into the bin before.

    >>> _past_a_cut(2.5), _past_a_cut(np.nextafter(2.5, 3)), _past_a_cut(5e-324)
    (2.5, 2.50000000000001, 1e-300)
    """
    rounded = Decimal(f"{start:.12g}") if abs(start) > 1e-300 else Decimal(0)
    above = float(_SPREADSHEET.next_plus(rounded))
    return above if float(rounded) < start < above else float(start)


def blank_row(layout: Layout, dtype: Float) -> Value:
    """Return a batch of one encoded row, whose cells are all blank."""
    with silence():
        return layout.encode_cells((Cells.of(n, [""], "a row") for n in layout.names), 1, dtype)


def _with_tokens_and_blanks(numbers: list[_Input], layout: Layout, net: Network) -> list[_Input]:
    parts = [(column, part) for column in layout.columns for part in token_parts(column)]
    tokens = [_Input(*part, np.arange(n)) for part, n in zip(parts, layout.sizes, strict=True)]
    blanks = Entries.of(blank_row(layout, precision_of(net)))
    pairs = zip([*numbers, *tokens], [*blanks.numbers[0], *blanks.tokens[0]], strict=True)
    return [each._replace(values=np.append(each.values, blank)) for each, blank in pairs]


def _lookup(given: _Input, points: Floats, positions: Floats) -> Lookup:
    measured = np.column_stack([points, positions])
    if given.starts is None:
        return Lookup(given.column, given.reads, measured[:-1], measured[-1])
    (first, second), (low, high) = np.split(measured[:-1], 2), np.split(given.values[:-1], 2)
    is_flat = np.abs(second - first) <= _NOISE * np.abs(measured).max(0)
    widths = np.where(high == low, np.inf, high - low)[:, None]
    slopes = np.where(is_flat, 0, second - first) / widths
    return Lookup(given.column, given.reads, first, measured[-1], given.starts, slopes)
