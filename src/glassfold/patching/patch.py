"""`gf.patch` fixes or changes values inside a network, by rewriting it into another network."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn, final

import numpy as np

from glassfold.attribution.inside import Triangle
from glassfold.attribution.places import Index, Place, Places, innermost
from glassfold.attribution.visits import Where
from glassfold.core.combinators import Frozen
from glassfold.core.precision import DOUBLE, Float, as_weights
from glassfold.core.primitives.affine import Tokens, joint_shape
from glassfold.core.primitives.routing import Concat, ItemAt
from glassfold.core.primitives.weighted import Dense, precision_of
from glassfold.core.semantics.probe import extend_trail
from glassfold.core.term import Architecture, Network, check_network
from glassfold.core.types import Array, Seq, Token, Tree, Type, atoms, map_atoms
from glassfold.core.values import Fixed, TreeValue, Value
from glassfold.core.wiring import Wire, graph, record
from glassfold.errors import GlassfoldError, counted
from glassfold.layers.activations import relu
from glassfold.layers.shapes import reduce, reshape
from glassfold.ndarrays import Floats
from glassfold.patching.rewriting import Counter, Edit, Extras, address_of, edited, nothing


def patch(net: Network, values: Mapping[Where, Value]) -> Network:
    """Return the network with some of its inner values fixed or changed.

    The result is an ordinary network, which can be run, explained, trained, proved, saved and
    exported. To patch a language model, use `Model.patch`.

    Args:
        net: The network to change. It is left as it is.
        values: The new value for each place. Places are written as for `gf.inspect`, as in `0`,
            `"cell"`, `"hidden.neuron_3"` or `"layer_5.head_9@-1"`. A value is a number or an array,
            which holds at every step of the maps and loops around the place; or one for each step,
            as `gf.inspect` gives it, after which further steps stay as they were; or a layer, or a
            function as for `gf.graph`, that makes the new value from the old one. For a tuple, and
            for a part that a graph calls several times, it may be a tuple of values, in which None
            leaves one as it is.

    Returns:
        A network with the same input and output types.

    Example:
        >>> net = gf.layer([[1.0, 0.0], [2.0, 0.0]]) >> gf.layer([[5.0, -1.0, 0.0]])
        >>> net([3.0]).tolist(), gf.patch(net, {0: [1.0, 1.0]})([3.0]).tolist()
        ([9.0], [4.0])
        >>> gf.patch(net, {"net[0].neuron_1": 0})([3.0]).tolist()
        [15.0]
        >>> gf.patch(net, {0: lambda hidden: 2 * hidden})([3.0]).tolist()
        [18.0]
    """
    places, dtype = Places(check_network(net)), precision_of(net)
    if not isinstance(values, Mapping):
        raise GlassfoldError(
            "The patches must be a dict from places to values, such as {0: 0.0} or "
            f'{{"layer_5.head_9": 0}}, not {type(values).__name__}.'
        )
    edits: list[Edit] = []
    for where, given in values.items():
        place, value = places[where], given.state if isinstance(given, Triangle) else given
        calls = len(place.sites)
        is_by_call = calls > 1 and isinstance(value, tuple) and len(value) == calls
        if value is None:
            _refuse(place, "it is None. To set it to zero, give 0")
        for site, each in zip(place.sites, value if is_by_call else [value] * calls, strict=True):
            edits += _edits(
                _Target(place, address_of(site), site.type, site.visit.schemes, dtype), each
            )
    return edited(net, _merged(edits))


def _refuse(place: Place, problem: str) -> NoReturn:
    raise GlassfoldError(f"Cannot patch {place.name} with this value: {problem}.")


_Levels = tuple[type, ...]  # Seq or Tree, from the outside in


class _Target(NamedTuple):
    """A place's value, or an item of it, inside the sequences and trees `levels`."""

    place: Place
    address: str
    type: Type
    levels: _Levels
    dtype: Float

    def item(self) -> "_Target":
        assert isinstance(self.type, Seq | Tree)
        address, levels = extend_trail(self.address, "each"), (*self.levels, type(self.type))
        return self._replace(address=address, type=self.type.item, levels=levels)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the entries that the place names, at one step."""
        assert isinstance(self.type, Array)
        entries = self.place.entries
        return self.type.shape if entries is None else np.empty(self.type.shape)[..., entries].shape


def _edits(target: _Target, value: Value) -> Iterator[Edit]:
    if value is None:
        return
    type_ = target.type
    if callable(value):
        yield _function(target, value)
    elif isinstance(type_, tuple):
        for lane, part in enumerate(type_):
            inner = target._replace(address=extend_trail(target.address, lane), type=part)
            yield from _edits(inner, _lane(target, value, lane))
    elif isinstance(innermost(type_), Token):
        yield _tokens(target, value)
    elif isinstance(type_, Seq | Tree):
        yield from _edits(target.item(), value)
    else:
        yield _numbers(target, value)


def _lane(target: _Target, value: Value, lane: int) -> Value:
    """Return what the value for a tuple holds for one of its items. A number serves for all."""
    if isinstance(value, list) and target.levels:
        return [_lane(target, step, lane) for step in value]
    if isinstance(value, TreeValue):
        return replace(value, values=_lane(target, value.values, lane))
    if isinstance(value, tuple) and len(value) == len(target.type):  # type: ignore[arg-type]
        return value[lane]
    if not isinstance(value, tuple | list) and np.ndim(value) == 0:
        return value
    _refuse(target.place, f"the place holds {target.type}, so give a tuple with a value for each")


# Positions


def _span(positions: Index | None) -> tuple[int, int | None]:
    if isinstance(positions, int):
        return positions, positions + 1 or None
    return (0, None) if positions is None else (positions.start or 0, positions.stop)


def _counters(positions: Index | None) -> tuple[Counter, ...]:
    """Return the step numbers that are needed to tell these positions from the others."""
    if positions is None:
        return ()
    return tuple({Counter(0, bound < 0): 0 for bound in _span(positions) if bound is not None})


def _past(bound: int, extras: Extras) -> Wire:
    """Return how far the current step is past a position, which may count from the end."""
    return -1 - bound - extras[Counter(0, True)] if bound < 0 else extras[Counter(0)] - bound


def _gate(positions: Index, extras: Extras) -> Wire:
    """Return exactly 1 at these positions, and exactly 0 at the others."""

    def reached(bound: int) -> Wire:
        past = _past(bound, extras)
        return relu(past + 1) - relu(past)

    start, stop = _span(positions)
    return reached(start) if stop is None else relu(reached(start) - reached(stop))


# Numbers


@final
@dataclass(frozen=True, eq=False)
class _Constant:
    """The change that puts `value` where `mask` is 1, at some positions."""

    mask: Floats
    value: Floats  # zero where the mask is
    positions: Index | None

    def __call__(self, old: Wire, extras: Extras) -> Wire:
        if self.positions is not None:
            gate = _gate(self.positions, extras)
            return (1 - gate * self.mask) * old + gate * self.value
        return (nothing(old.type) if self.mask.all() else old * (1 - self.mask)) + self.value


def _merged(edits: list[Edit]) -> list[Edit]:
    """Join constants that follow each other at one value, so many neurons cost no more than one."""
    by_address: dict[str, list[Edit]] = {}
    for edit in edits:
        earlier, new = by_address.setdefault(edit.address, []), edit.change
        old = earlier[-1].change if earlier else None
        if (
            isinstance(old, _Constant)
            and isinstance(new, _Constant)
            and old.positions == new.positions
        ):
            both = np.maximum(old.mask, new.mask), old.value * (1 - new.mask) + new.value
            earlier[-1] = edit._replace(change=_Constant(*both, new.positions))
        else:
            earlier.append(edit)
    return [edit for each in by_address.values() for edit in each]


def _numbers(target: _Target, value: Value) -> Edit:
    """Return the edit that sets an array to one value, or to a value for each step."""
    place, shape, levels = target.place, target.shape, target.levels
    free = [*range(len(levels))][isinstance(place.positions, int) :]
    table = _as_array(target, value)
    steps = max(0, table.ndim - len(shape))
    if steps > len(free) or joint_shape(table.shape[steps:], shape) != shape:
        also = f", or one of those for each {'position' if len(free) == 1 else 'step'}" * bool(free)
        wanted = f"a number or an array of shape {shape}" if shape else "a number"
        _refuse(place, f"its shape is {table.shape}, but it must be {wanted}{also}")
    depths = free[len(free) - steps :]  # as NumPy broadcasts
    if any(levels[depth] is Tree for depth in depths):
        _refuse(place, _TREE)
    start, stop = _span(place.positions)
    is_counted = (start < 0) == (stop is None or stop < 0)  # both ends count from the same side
    if 0 in depths and is_counted and len(table) != (count := max(0, (stop or 0) - start)):
        _refuse(place, f"it has {counted(len(table), 'row')}, for {counted(count, 'position')}")
    whole = (*table.shape[:steps], *target.type.shape)  # type: ignore[union-attr]
    values, mask = np.zeros(whole), np.zeros(whole[steps:])
    entries = ... if place.entries is None else (..., place.entries)
    values[entries], mask[entries] = table.filled(0), 1
    needs = _counters(place.positions)
    if not steps:
        return Edit(target.address, _Constant(mask, values, place.positions), needs)
    is_given = ~np.ma.getmaskarray(table).reshape(*table.shape[:steps], -1).any(-1)

    def change(old: Wire, extras: Extras) -> Wire:
        numbers = [extras[Counter(d)] if d else _past(start, extras) for d in depths]
        gate, new = (_looked_up(each, numbers, target.dtype) for each in (is_given, values))
        if place.positions is not None:
            chosen = _gate(place.positions, extras)
            gate, new = chosen * gate, chosen * new
        return (1 - gate * mask) * old + new

    numbered = (Counter(depth, not depth and start < 0) for depth in depths)
    return Edit(target.address, change, (*needs, *numbered))


_TREE = (
    "a tree's nodes cannot each have their own value, since a fold does not know where in the tree "
    "it is. Give one value for all nodes, or a function of the old value"
)


def _as_array(target: _Target, value: Value) -> Any:
    """Read a value as a masked array. Sequences of unequal lengths are masked past their ends."""
    if isinstance(value, TreeValue):
        _refuse(target.place, _TREE)
    try:
        if np.asarray(value).dtype.kind not in "biuf":
            raise TypeError
        array = np.ma.array(np.asarray(value, np.float64))
    except (TypeError, ValueError):
        is_nested = isinstance(value, list) and len(target.levels) > 1
        inner = target._replace(levels=target.levels[1:])
        rows = [_as_array(inner, row) for row in value] if is_nested else []
        depth = len(inner.levels)
        if len({(row.ndim, row.shape[depth:]) for row in rows}) != 1:
            _refuse(target.place, "it must be a number, an array of numbers, a layer or a function")
        array = np.ma.array(
            np.zeros((len(rows), *np.max([row.shape for row in rows], 0))), mask=True
        )
        for number, row in enumerate(rows):
            array[number][tuple(slice(size) for size in row.shape)] = row
    if not np.isfinite(array.filled(0)).all():
        _refuse(target.place, "it holds NaN or an infinity")
    if not array.size:
        _refuse(target.place, "it is empty")
    return array


def _looked_up(table: Any, numbers: list[Wire], dtype: Float) -> Wire:
    """Return `table[numbers]`, or zeros if a number lies outside the table."""

    def one_hot(number: Wire, count: int) -> Wire:
        distance = number - np.arange(count)
        return relu(1 - relu(distance) - relu(-distance))

    weight = as_weights(table.reshape(len(table), -1).T, dtype)
    rows = Dense(Array(len(table)), bool(dtype == DOUBLE), len(weight), weight, None)
    found = reshape(*table.shape[1:])(Frozen.of(rows)(one_hot(numbers[0], len(table))))
    for number in numbers[1:]:
        count, *rest = found.shape
        found = reduce("sum", axis=0)(
            reshape(count, *[1] * len(rest))(one_hot(number, count)) * found
        )
    return found


# Tokens and functions


def _tokens(target: _Target, value: Value) -> Edit:
    """Return the edit that sets a token, or a whole sequence of them."""
    token, numbers = innermost(target.type), _as_array(target, value)
    assert isinstance(token, Token)
    if np.any((numbers % 1 != 0) | (numbers < 0) | (numbers >= token.count)):
        _refuse(target.place, f"tokens are whole numbers from 0 to {token.count - 1}")
    while target.type != (Seq(token) if numbers.ndim else token) and target.type != token:
        target = target.item()
    if target.place.positions is not None or numbers.ndim != isinstance(target.type, Seq):
        _refuse(
            target.place,
            "tokens cannot be changed step by step. Give one token, or a whole sequence where the "
            "place is one, or else patch their embedding",
        )
    sentence = Tokens((), token, Fixed(numbers.filled(0).astype(np.int32).ravel()))
    layer = sentence if numbers.ndim else sentence >> ItemAt(sentence.cod, 0)
    return Edit(target.address, lambda *_: record(layer, ((),)))


def _function(target: _Target, function: Callable[..., Any]) -> Edit:
    """Return the edit that applies a layer or a function to a value, or else to each step."""
    place, positions, entries = target.place, target.place.positions, target.place.entries
    has_items = isinstance(target.type, Seq | Tree)
    if has_items and (positions is not None or entries is not None):
        return _function(target.item(), function)
    dom = target.type if entries is None else Array(*target.shape)
    term = function if isinstance(function, Architecture | Network) else graph(function)
    try:
        layer = term.init(dom, dtype=target.dtype)
        if layer.cod != dom:
            raise GlassfoldError(f"it gives {layer.cod}")
    except GlassfoldError as error:
        if has_items:
            return _function(target.item(), function)
        _refuse(place, f"it must take {dom} to {dom}, but {_reason(error)}")
    if positions is not None and not all(isinstance(atom, Array) for atom in atoms(dom)):
        _refuse(place, f"only arrays can be changed at some positions, and each step holds {dom}")

    def change(old: Any, extras: Extras) -> Any:
        new = layer(old) if entries is None else _spliced(old, entries, layer)
        if positions is None:
            return new
        gate, olds = _gate(positions, extras), atoms(old)
        return map_atoms(lambda wire: gate * wire + (1 - gate) * next(olds), new)

    return Edit(target.address, change, _counters(positions))


def _reason(error: GlassfoldError) -> str:
    text = str(error).removeprefix("In net: ").rstrip(".")
    return text if text.startswith("it ") else f"it cannot be applied: {text}"


def _spliced(old: Wire, entries: Index, layer: Network) -> Wire:
    """Apply a layer to some entries along the last axis, and keep the others."""
    (start, stop), (*outer, width) = _span(entries), old.shape
    assert stop is not None
    new = reshape(*outer, stop - start)(layer(old[..., entries]))
    before, after = [old[..., :start]] if start else [], [old[..., stop:]] if stop < width else []
    pieces = (*before, new, *after)
    return record(Concat(tuple(piece.type for piece in pieces), len(outer)), (pieces,))
