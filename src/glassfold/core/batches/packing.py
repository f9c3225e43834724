"""Check the examples that a user passes against a type, and pack them without padding."""

import reprlib
from typing import Any, TypeAlias, final

import numpy as np

from glassfold.core.precision import Float
from glassfold.core.pytrees import Pytree, is_traced, leaves_of, map_leaves, static
from glassfold.core.types import Array, Numbers, Seq, Token, Tree, Type
from glassfold.core.values import Numeric, Padded, TreeValue, Value
from glassfold.deferred import jnp
from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Ints

# A store holds examples along a leading axis. It is an array, a Ragged, or a tuple of stores.
Store: TypeAlias = Any


@final
class Ragged(Pytree):
    """Sequences or trees laid end to end, so that memory follows their total size."""

    values: Store
    children: Any  # None for sequences
    starts: Numeric
    lengths: Numeric
    longest: int = static()
    even: bool = static()


def size(store: Store) -> int:
    """Return the number of examples in a store (a batch that is packed without padding)."""
    parts = leaves_of(store, is_leaf=lambda part: isinstance(part, Ragged))
    sizes = {len(part.starts if isinstance(part, Ragged) else part) for part in parts}
    if len(sizes) > 1:
        raise GlassfoldError(
            f"The parts of a tuple differ in length: {sorted(sizes)}. Give each part the same "
            "number of examples or steps."
        )
    return sizes.pop() if sizes else 0


def pack(type_: Type, examples: Value, dtype: Float) -> Store:
    """Check listed or stacked examples against a type, and pack them without padding.

    If one example was given for a batch, or a batch for one example, the error says so.
    """

    def count(given: Value) -> int:
        try:
            return size(pack_without_hints(type_, given, dtype))
        except (GlassfoldError, TypeError, IndexError):
            return 0

    try:
        return pack_without_hints(type_, examples, dtype)
    except GlassfoldError:
        if count([examples]):
            raise GlassfoldError(
                f"Expected a batch of {type_}, but got one example. Make it a batch as [x], or "
                "run it alone as net(x)."
            ) from None
        if isinstance(examples, list) and len(examples) == 1 and (rows := count(examples[0])):
            raise GlassfoldError(
                f"Expected {type_}, one example, but got a batch of {rows:,}. Pick one, or run "
                "them all as net.batch(xs)."
            ) from None
        raise


def pack_without_hints(type_: "Type | Any", examples: Value, dtype: Float) -> Store:
    """Check values against a type, and pack them without padding.

    Unlike `pack`, its errors never suggest that one example was mistaken for a batch.
    """
    if isinstance(type_, tuple):
        return _pack_tuples(type_, examples, dtype)
    if isinstance(type_, Seq | Tree):
        if isinstance(examples, list):
            return _pack_listed(type_, examples, dtype)
        return _pack_stacked(type_, examples, dtype)
    return _pack_numbers(type_, examples, dtype)


def _pack_tuples(type_: tuple[Type, ...], examples: Value, dtype: Float) -> Store:
    listed = isinstance(examples, list)
    for given in examples if listed else [examples]:
        if not isinstance(given, tuple | list) or len(given) != len(type_):
            raise GlassfoldError(f"Expected a tuple {type_}, but got {_describe(given)}.")
    parts = [[x[i] for x in examples] for i in range(len(type_))] if listed else examples
    store = tuple(pack_without_hints(*pair, dtype) for pair in zip(type_, parts, strict=True))
    size(store)
    return store


def _pack_numbers(type_: Array | Token | Numbers, examples: Value, dtype: Float) -> Numeric:
    shape = type_.shape if isinstance(type_, Array) else ()
    if isinstance(examples, list) and not examples:
        return np.zeros((0, *shape), np.int32 if isinstance(type_, Token) else dtype)
    array = _numeric(examples, type_)
    if array.ndim == 0:
        raise GlassfoldError(f"Expected several values of type {type_}, but got one number.")
    if not isinstance(type_, Numbers) and array.shape[1:] != shape:
        raise GlassfoldError(f"Expected {type_}, but got an array of shape {array.shape[1:]}.")
    if isinstance(type_, Token):
        return _tokens(array, type_)
    is_whole = isinstance(type_, Numbers) and array.dtype.kind in "iu"
    with np.errstate(over="ignore"):
        if is_whole and (is_traced(array) or np.abs(array).max(initial=0) < 2**31):
            return array.astype(np.int32)
        return array if array.dtype == dtype else array.astype(dtype)


def _numeric(examples: Value, type_: object) -> Numeric:
    try:
        array = jnp.asarray(examples) if is_traced(examples) else np.asarray(examples)
        if array.dtype.kind == "O":  # a table whose columns have different numeric dtypes
            array = array.astype(float)
    except (TypeError, ValueError):
        array = None
    if array is None or array.dtype.kind not in "fiub":
        wanted = "numbers" if isinstance(type_, Numbers) else f"{type_}: numbers"
        raise GlassfoldError(f"Expected {wanted} of one shape, but got {_describe(examples)}.")
    return array


def _tokens(array: Numeric, type_: Token) -> Numeric:
    if is_traced(array):
        if array.dtype.kind == "f":
            raise GlassfoldError(f"Expected {type_}, an integer, but got {array.dtype}.")
    else:
        wrong = array[~((array >= 0) & (array < type_.count) & (array == np.floor(array)))]
        if wrong.size:
            raise GlassfoldError(
                f"Expected {type_}, an integer from 0 to {type_.count - 1}, but got {wrong[0]}."
            )
    return array.astype(np.int32)


def _unpack_container(type_: Seq | Tree, x: Value) -> Any:
    """Return the values, children and lengths of a sequence or a tree, or of a stack of them."""
    if isinstance(type_, Tree) != isinstance(x, TreeValue):
        hint = " Make one with gf.tree." if isinstance(type_, Tree) else ""
        raise GlassfoldError(f"Expected {type_}, but got {_describe(x)}.{hint}")
    if isinstance(x, TreeValue):
        return x.values, _numeric(x.children, type_).astype(np.int32), x.lengths
    return (x.values, None, x.lengths) if isinstance(x, Padded) else (x, None, None)


def _pack_listed(type_: Seq | Tree, examples: list[Value], dtype: Float) -> Ragged:
    if isinstance(type_, Seq) and _are_alike(examples):  # so they are checked all at once
        slots = np.array([*map(len, examples)], np.int32)
        values = pack_without_hints(type_.item, np.concatenate(examples), dtype)
        starts = (np.cumsum(slots) - slots).astype(np.int32)
        return _ragged(values, None, starts, slots, int(slots.max()))
    stores, links, lengths = [], [np.zeros((0, 2), np.int32)], []
    for example in examples:
        values, children, length = _unpack_container(type_, example)
        if length is not None:
            stacked = map_leaves(lambda a: a[None], _as_arrays(example))
            one = _pack_stacked(type_, stacked, dtype)
            items, children, length = one.values, one.children, one.lengths[0]
        else:
            is_empty = hasattr(values, "shape") and values.shape == (0,)
            items = pack_without_hints(type_.item, [] if is_empty else values, dtype)
            length = size(items)
            _check_tree(children, length)
        stores.append(items)
        links.append(children)
        lengths.append(length)
    slots = np.array([size(store) for store in stores], np.int32)
    filled = [store for store, slot in zip(stores, slots, strict=True) if slot]
    values = concatenate_stores(filled) if filled else pack_without_hints(type_.item, [], dtype)
    children = _xp(links).concatenate(links) if isinstance(type_, Tree) else None
    starts = (np.cumsum(slots) - slots).astype(np.int32)
    longest = int(slots.max(initial=0))
    return _ragged(values, children, starts, _xp(lengths).asarray(lengths, np.int32), longest)


def _are_alike(examples: list[Value]) -> bool:
    """Return whether the examples are all NumPy arrays that differ only in length."""
    if not all(type(x) is np.ndarray and x.ndim and len(x) for x in examples):
        return False
    return len({(x.shape[1:], x.dtype) for x in examples}) == 1


def _pack_stacked(type_: Seq | Tree, examples: Value, dtype: Float) -> Ragged:
    values, children, lengths = _unpack_container(type_, examples)
    values = _as_arrays(values)
    leading = {leaf.shape[:2] for leaf in leaves_of((values, children))}
    if len(leading) != 1 or len(min(leading)) < 2:
        raise GlassfoldError(
            f"Expected a batch of {type_}: a list, or arrays with the examples first and time "
            f"second. Got {_describe(examples)}."
        )
    rows, capacity = leading.pop()
    flat = map_leaves(lambda a: a.reshape(rows * capacity, *a.shape[2:]), (values, children))
    starts = np.arange(rows, dtype=np.int32) * np.int32(capacity)
    lengths = np.full(rows, capacity) if lengths is None else _numeric(lengths, type_)
    if lengths.shape != (rows,) or lengths.dtype.kind not in "iu":
        raise GlassfoldError(
            f"`lengths` must hold an integer for each padded sequence or tree ({rows} in all), "
            f"but got {_describe(lengths)}."
        )
    if not is_traced(lengths) and np.any(lengths != capacity):
        if lengths.min() < 0 or lengths.max() > capacity:
            raise GlassfoldError(
                f"Each of `lengths` must lie between 0 and {capacity}, the length of the padded "
                f"arrays, but they run from {lengths.min()} to {lengths.max()}."
            )
        real = np.flatnonzero(np.arange(capacity)[None] < lengths[:, None])
        flat = map_leaves(lambda a: a[real], flat)  # drop the padding unread
        starts, capacity = (np.cumsum(lengths) - lengths).astype(np.int32), int(lengths.max())
    values, children = flat
    if children is not None and not is_traced((children, lengths)):
        for start, length in zip(starts, lengths, strict=True):
            _check_tree(children[start : start + length], length)
    items = pack_without_hints(type_.item, values, dtype)
    return _ragged(items, children, starts, lengths.astype(np.int32), capacity)


def _ragged(
    values: Store, children: Ints | None, starts: Ints, lengths: Numeric, longest: int
) -> Ragged:
    even = longest > 0 and not is_traced(lengths) and bool(np.all(lengths == longest))
    return Ragged(values, children, starts, lengths, longest, even)


def concatenate_stores(stores: list[Store]) -> Store:
    """Concatenate several packed batches of examples into one."""
    first = stores[0]
    if len(stores) == 1:
        return first
    if isinstance(first, tuple):
        return tuple(concatenate_stores(list(parts)) for parts in zip(*stores, strict=True))
    if not isinstance(first, Ragged):
        if len({store.shape[1:] for store in stores}) > 1:
            raise GlassfoldError("The items of the sequences must all have the same shape.")
        return _xp(stores).concatenate(stores)
    offsets = np.cumsum([0] + [size(store.values) for store in stores], dtype=np.int32)
    return _ragged(
        concatenate_stores([store.values for store in stores]),
        None
        if first.children is None
        else concatenate_stores([store.children for store in stores]),
        concatenate_stores(
            [store.starts + offset for store, offset in zip(stores, offsets, strict=False)]
        ),
        concatenate_stores([store.lengths for store in stores]),
        max(store.longest for store in stores),
    )


def check_finite(store: Store, what: str) -> None:
    if fault := _first_not_finite(store):
        raise GlassfoldError(
            f"The {what} hold NaN or an infinite value in example {fault[0]}{fault[1]}, counting "
            "from 0. Drop such examples, or fill in their values."
        )


def _first_not_finite(store: Store) -> tuple[int, str] | None:
    """Locate the first NaN or infinity in packed examples, or return None if there is none.

    The result is the example's number, and text for a message, such as ", position 3".
    """
    if isinstance(store, tuple):
        each = enumerate(map(_first_not_finite, store))
        return min(
            ((fault[0], f", part {i}{fault[1]}") for i, fault in each if fault), default=None
        )
    if isinstance(store, Ragged):
        if not (fault := _first_not_finite(store.values)):
            return None
        row = int(np.searchsorted(store.starts, fault[0], "right")) - 1
        return row, f", position {fault[0] - store.starts[row]}{fault[1]}"
    if np.isfinite([np.min(store, initial=0), np.max(store, initial=0)]).all():
        return None
    row, *entry = map(int, np.unravel_index(np.argmin(np.isfinite(store)), store.shape))
    return row, f", entry {entry}" * bool(entry)


def _check_tree(children: Ints | None, nodes: int) -> None:
    if children is None or is_traced(children):
        return
    if children.shape == (nodes, 2) and nodes:
        inner = np.flatnonzero(children.max(axis=1) >= 0)
        each_once = np.array_equal(np.sort(children[inner].ravel()), np.arange(nodes - 1))
        if each_once and np.all(children[inner].max(axis=1) < inner):
            return
    raise GlassfoldError(
        "The TreeValue given is not a tree in post-order. Each node must have a value and a row "
        "of `children`: (-1, -1), or two earlier nodes. Every node but the last must be a child "
        "exactly once. gf.tree makes such a tree from nested lists."
    )


def _as_arrays(x: Value) -> Value:
    """Convert nested lists of numbers to arrays, inside tuples, Padded and TreeValue."""
    return map_leaves(
        lambda leaf: _numeric(leaf, Numbers()), x, is_leaf=lambda part: isinstance(part, list)
    )


def _xp(values: Value) -> Any:
    return jnp if is_traced(values) else np


def _describe(x: Value) -> str:
    if hasattr(x, "shape") and hasattr(x, "dtype"):
        return f"an array of shape {x.shape} and dtype {x.dtype}"
    brief = reprlib.Repr()  # since a whole data set would take seconds to write out
    brief.maxlist = brief.maxtuple = 21
    brief.maxstring = brief.maxother = brief.maxlong = 61
    text = brief.repr(x[:3] if isinstance(x, list) else x)
    return text if len(text) <= 60 else f"a {type(x).__name__}"
