"""Changes what a table's network reads: holds some columns fixed, or feeds it another model's row.

No layer turns one token into another. So a token is recoded by rewriting the tables in which the
network looks it up.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, final

import numpy as np

from glassfold.core.combinators import Chain, Frozen, Graph, Named, Parallel
from glassfold.core.composition import in_series
from glassfold.core.primitives.affine import OneHot
from glassfold.core.primitives.weighted import Embedding, precision_of, token_count
from glassfold.core.term import Network
from glassfold.core.types import Token, Type, atoms, map_atoms
from glassfold.core.wiring import Wire, graph, record
from glassfold.data.schema.columns import CategoryColumn, Column, DateColumn, NumberColumn
from glassfold.errors import GlassfoldError, listed
from glassfold.formats.shares import lookup
from glassfold.layers.shapes import concat
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.spaces.space import name_among
from glassfold.tasks.table.layout import Layout
from glassfold.tasks.table.steps import constant


@final
@dataclass(frozen=True, eq=False)
class _Recoded:
    """The token `codes[token]`. If it has one code, it reads no token."""

    codes: Ints
    token: Wire | None = None


def _run(net: Network, x: Any) -> Any:
    """Apply a network to wires, and open each of its parts that a recoded token enters."""
    if not any(isinstance(atom, _Recoded) for atom in atoms(x)):
        return record(net, (x,))
    match net:
        case Embedding() | OneHot():
            table = net.table if isinstance(net, Embedding) else np.eye(token_count(net.dom))
            rows = np.asarray(table)[x.codes]
            return constant(rows[0]) if x.token is None else lookup(rows)(x.token)
        case Named() | Frozen():
            return _run(net.body, x)
        case Chain():
            return functools.reduce(lambda y, layer: _run(layer, y), net.layers, x)
        case Parallel():
            return tuple(map(_run, net.lanes, x))
        case Graph():
            wires = [*atoms(x)]
            for box, pattern in net.steps:
                wires += atoms(_run(net.boxes[box], map_atoms(wires.__getitem__, pattern)))
            return map_atoms(wires.__getitem__, net.result)
    raise GlassfoldError(f"The network gives a category to {net.label}, so it cannot be recoded.")


def _behind(net: Network, dom: Type, convert: Callable[[Any], Any]) -> Network:
    """Return the network with its input converted. Its layers stay apart where they can."""
    done = next(i for i, n in enumerate(net, 1) if not any(type(t) is Token for t in atoms(n.cod)))
    first = graph(lambda row: _run(net[:done], convert(row)))
    return in_series(first, *net.layers[done:]).init(dom, dtype=precision_of(net))


def pinned(net: Network, layout: Layout, columns: Collection[str], typical: Floats) -> Network:
    """Return the network with these columns held at their values in the encoded row `typical`."""
    is_held = np.isin(np.array(layout.names, object)[layout.flat_owners], [*columns])
    count = len(layout.numeric)

    def convert(row: Any) -> Any:
        numbers, held = row[: bool(count)], np.flatnonzero(is_held[:count])
        if len(held):
            order = np.arange(count)
            order[held] = count + np.arange(len(held))
            numbers = (concat((row[0], constant(typical[held])))[order.tolist()],)
        tokens = zip(row[bool(count) :], is_held[count:], typical[count:], strict=True)
        return *numbers, *(_Recoded(np.array([int(x)])) if h else t for t, h, x in tokens)

    return _behind(net, layout.dom, convert) if columns else net


def reading(net: Network, theirs: Layout, ours: Layout, name: str) -> Network:
    """Return the network of the model `name`, so that it takes a row as `ours` lays it out."""
    places = [_place_among(column, ours, name) for column in theirs.columns]
    dtype, count = precision_of(net).type, len(ours.numeric)

    def convert(row: Any) -> Any:
        numbers, tokens = list[Wire](), list[Any]()
        for column, place in zip(theirs.columns, places, strict=True):
            own: Any = ours.columns[place]
            given = [
                row[bool(count) + i] for i in np.flatnonzero(ours.flat_owners[count:] == place)
            ]
            if isinstance(column, CategoryColumn):
                codes = column.tokens_at(np.array([*map(column.place_of, own.names), -1]))
                tokens.append(_Recoded(codes, given[0]))
                continue
            x = row[0][[ours.numeric.index(place)]]
            fills = [float(dtype(_fill(each))) for each in (own, column)]
            if own.has_missing and fills[0] != fills[1]:  # in two steps, which round nothing
                for shift in -fills[0], fills[1]:
                    x += lookup(np.array([[0], [shift]]))(given[-1])
            flag = given[-1] if own.has_missing else _Recoded(np.zeros(1, int))
            tokens += given[: len(column.token_counts) - column.has_missing]
            tokens += [flag] * column.has_missing
            numbers.append(x)
        return *([concat(tuple(numbers))] if numbers else []), *tokens

    return _behind(net, ours.dom, convert)


def _fill(column: NumberColumn | DateColumn) -> float:
    """Return the number that the network reads in place of a blank."""
    return column.median - column.origin if isinstance(column, NumberColumn) else 0.0


def _place_among(theirs: Any, ours: Layout, name: str) -> int:
    """Find our column from which another model's can be computed exactly."""
    if (found := name_among(theirs.name, ours.names)) is None:
        raise GlassfoldError(
            f"{name} reads {theirs.name!r}, which is no input of this model. So this model cannot "
            "be made to follow it."
        )
    own: Any = ours.columns[place := ours.names.index(found)]
    if type(own) is not type(theirs):
        raise GlassfoldError(
            f"{name} reads {found!r} as a {theirs.describe()}, and this model as a "
            f"{own.describe()}. Train it with --numeric or --categorical, so that they are alike."
        )
    if (wanted := _read_like(own, theirs)) != own:
        new = set(getattr(wanted, "names", ())) - set(getattr(own, "names", ()))
        how = f"tells apart {listed(sorted(new))}" if new else "has an encoding of its own"
        raise GlassfoldError(
            f"In column {found!r}, {name} {how}, which this model cannot compute. Use `train "
            "--claims`, which gives the new model the same encoding."
        )
    return place


def read_like(layout: Layout, others: Sequence[Layout]) -> Layout:
    """Return the layout, changed so that the others' inputs can be computed from it exactly."""
    columns = dict(zip(layout.names, layout.columns, strict=True))
    for theirs in (column for other in others for column in other.columns):
        if (name := name_among(theirs.name, columns)) and type(columns[name]) is type(theirs):
            columns[name] = _read_like(columns[name], theirs)
    return Layout(tuple(columns.values()))


def _read_like(own: Column, theirs: Any) -> Column:
    if isinstance(own, CategoryColumn):
        if theirs.matching not in ("loose", own.matching):
            return replace(theirs, name=own.name, has_unnamed=own.has_unnamed)
        places = [*map(own.place_of, theirs.names)]
        is_pooled = own.allows(np.array(places)) & (
            own.tokens_at(np.array(places)) == len(own.levels)
        )
        new = [name for name, pooled in zip(theirs.names, is_pooled, strict=True) if pooled]
        if not new:
            return own
        levels = *own.levels, *map(own.key_of, new)
        rare = tuple(level for level in own.rare if level not in levels)
        return replace(own, levels=levels, spellings=(*own.names, *new), rare=rare)
    is_filled_alike = own.median == theirs.median and not theirs.has_missing
    has_missing = own.has_missing or (own.extent.allows_missing and not is_filled_alike)
    if isinstance(own, NumberColumn):
        return replace(own, origin=theirs.origin, has_missing=has_missing)
    has_hours = own.has_hours or theirs.has_hours
    return replace(own, median=theirs.median, has_hours=has_hours, has_missing=has_missing)
