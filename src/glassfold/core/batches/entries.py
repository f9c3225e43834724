"""Map over the arrays and tokens of a batch, or flatten it to one row for each example."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from glassfold.core.pytrees import is_traced, leaves_of
from glassfold.core.types import Array, Seq, Token, Tree, Type
from glassfold.core.values import Numeric, Value
from glassfold.deferred import jnp


def over(type_: Type, function: Callable[..., Value], *values: Value) -> Value:
    """Map a function over the arrays and tokens of several values of one type, in step.

    Each call gets the Array or Token type at one position, and then what each value holds there.
    """
    if isinstance(type_, tuple):
        return tuple(
            over(part, function, *inner) for part, *inner in zip(type_, *values, strict=True)
        )
    if isinstance(type_, Seq | Tree):
        inner = over(type_.item, function, *(value.values for value in values))
        return replace(values[0], values=inner)
    return function(type_, *values)


def as_numbers(type_: Type) -> Type:
    """Return the type with each Token replaced by a scalar, to describe scores or labels."""
    if isinstance(type_, tuple):
        return tuple(map(as_numbers, type_))
    if isinstance(type_, Seq | Tree):
        return type(type_)(as_numbers(type_.item))
    return Array() if isinstance(type_, Token) else type_


def arrays(type_: Type, value: Value) -> list[Any]:
    """Return the arrays of a value, including those of its tokens, from left to right."""
    leaves: list[Any] = []
    over(type_, lambda _, leaf: leaves.append(leaf), value)
    return leaves


def flat(type_: Type, value: Value) -> Any:
    """Flatten a batch to rows × entries, padding included."""
    return _concatenate_rows(arrays(type_, value))


def unflat(type_: Type, like: Value, entries: Numeric) -> Value:
    """Reshape a rows × entries matrix into a batch that is shaped as `like` is, undoing `flat`."""
    start = 0

    def cut(_: Type, leaf: Numeric) -> Numeric:
        nonlocal start
        start += (size := math.prod(leaf.shape[1:]))
        return entries[:, start - size : start].reshape(len(entries), *leaf.shape[1:])

    return over(type_, cut, like)


def live_entries(type_: Type, value: Value) -> Any:
    """Return a rows × entries mask of a flattened batch, which is false at the padding."""

    def masks(type_: Type, value: Value, live: Numeric) -> Iterator[Any]:
        if isinstance(type_, tuple):
            for part, inner in zip(type_, value, strict=True):
                yield from masks(part, inner, live)
        elif isinstance(type_, Seq | Tree):
            live, capacity = live[..., None], leaves_of(value.values)[0].shape[live.ndim]
            if value.lengths is not None:
                time = np.arange(capacity, dtype=np.int32).reshape((1,) * (live.ndim - 1) + (-1,))
                live = live & (time < value.lengths[..., None])
            yield from masks(type_.item, value.values, live)
        else:
            spread = live.reshape(live.shape + (1,) * (value.ndim - live.ndim))
            yield (jnp if is_traced(spread) else np).broadcast_to(spread, value.shape)

    return _concatenate_rows(list(masks(type_, value, np.ones(1, bool))))


def _concatenate_rows(leaves: list[Numeric]) -> Numeric:
    rows = [leaf.reshape(len(leaf), -1) for leaf in leaves]
    return rows[0] if len(rows) == 1 else (jnp if is_traced(rows) else np).concatenate(rows, axis=1)
