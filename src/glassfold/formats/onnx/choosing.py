"""Writes the ONNX operators that find or use an index in terms of simpler ones.

An index that depends on the input is compared with each value that it may have, and the flags
choose among the entries. The importer and the direct lowering both use these compositions.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from glassfold.errors import GlassfoldError
from glassfold.limits import ARRAY_ENTRIES, check_limit

Tensor: TypeAlias = Any  # a constant array, or what stands for a tensor that depends on the input
REDUCTIONS = {"none": "", "add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}
# These give whole numbers of whole numbers, and do so in floats too.
EXACT_ON_WHOLES = frozenset(
    "Abs Add Clip Concat Max Min Mul Neg ReduceMax ReduceMin ReduceSum ScatterND Sign Sub".split()  # noqa: SIM905
)
_MOST_UPDATES = 1024  # of a scatter whose places vary, since each adds operations


class Comparison(NamedTuple):
    """A comparison of a and b as `activation(sign(a − b))`, or as 1 less that."""

    activation: str
    is_swapped: bool = False  # then it is of b − a
    is_negated: bool = False


COMPARISONS = {
    "Greater": Comparison("relu"),
    "Less": Comparison("relu", is_swapped=True),
    "GreaterOrEqual": Comparison("relu", is_swapped=True, is_negated=True),
    "LessOrEqual": Comparison("relu", is_negated=True),
    "Equal": Comparison("abs", is_negated=True),
}


class Algebra(NamedTuple):
    """How to compute with tensors. All their entries count as floats, with 0 and 1 for flags."""

    apply: Callable[..., Tensor]  # an ONNX operator's name, then its inputs and attributes
    move: Callable[[Tensor, Callable[[np.ndarray], np.ndarray]], Tensor]  # as the function does
    dtype: np.dtype[Any]

    def over_last(self, kind: str, x: Tensor) -> Tensor:
        return self.apply(kind, x, axes=[-1], keepdims=0)

    def one_hot(self, indices: Tensor, count: int) -> Tensor:
        """Add a last axis of flags. A negative index counts from the end."""
        places = np.arange(count, dtype=self.dtype)
        column = self.move(indices, lambda a: a[..., None])
        return self.apply(
            "Add", *(self.apply("Equal", column, p) for p in (places, places - count))
        )

    def pick(self, rows: Tensor, indices: Tensor) -> Tensor:
        """Take one entry from the last axis of `rows` for each index, with broadcasting."""
        _check_size(*np.broadcast_shapes(rows.shape, (*indices.shape, 1)))
        flags = self.one_hot(indices, rows.shape[-1])
        return self.over_last("ReduceSum", self.apply("Mul", flags, rows))


def _check_size(*shape: int) -> None:
    check_limit("its table of choices", math.prod(shape), ARRAY_ENTRIES, "numbers")


def place_of_extreme(
    is_least: bool,
    do: Algebra,
    x: Tensor,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Tensor:
    """ArgMax or ArgMin, from a comparison of each two entries, which bounds see as linear."""
    _check_size(*x.shape, count := x.shape[axis])
    rows = do.move(x, lambda a: np.moveaxis(a, axis, -1))
    pairs = np.triu_indices(count, min(1, count - 1))
    earlier, later = (
        do.move(rows, functools.partial(np.take, indices=at, axis=-1)) for at in pairs
    )
    beats = ("Less" if is_least else "Greater") + "OrEqual" * bool(select_last_index)
    later_wins, numbers = do.apply(beats, later, earlier), np.zeros((count, count), int)
    numbers[pairs] = numbers[pairs[::-1]] = range(len(pairs[0]))
    own = np.arange(count)[:, None]
    rivals = (own + 1 + np.arange(max(count - 1, 1))) % count
    is_later = (own > rivals).astype(do.dtype)
    results = do.move(later_wins, lambda a: a[..., numbers[own, rivals]])
    losses = do.apply("Add", do.apply("Mul", results, 1 - 2 * is_later), is_later)
    has_won = do.apply("Sub", np.ones((), do.dtype), do.over_last("ReduceMax", losses))
    found = do.over_last("ReduceSum", do.apply("Mul", has_won, np.arange(count, dtype=do.dtype)))
    return do.move(found, lambda a: np.expand_dims(a, axis)) if keepdims else found


def gather(do: Algebra, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis, rank = range(len(x.shape))[axis], len(indices.shape)
    if isinstance(x, np.ndarray):  # a product with a table is far smaller than all its choices
        _check_size(*indices.shape, x.shape[axis])
        table = np.moveaxis(x, axis, 0)
        flags = do.move(do.one_hot(indices, len(table)), lambda a: a.reshape(-1, len(table)))
        rows = do.apply("MatMul", flags, table.reshape(len(table), -1))
        shape, own = (*indices.shape, *table.shape[1:]), range(axis, axis + rank)
        return do.move(rows, lambda a: np.moveaxis(a.reshape(shape), range(rank), own))
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    rows = do.move(x, lambda a: np.moveaxis(a, axis, -1).reshape(*before, *[1] * rank, *after, -1))
    return do.pick(rows, do.move(indices, lambda a: a.reshape((*a.shape, *[1] * len(after)))))


def gather_elements(do: Algebra, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    cuts = [*map(slice, indices.shape)]
    cuts[axis] = slice(None)
    rows = do.move(x, lambda a: np.swapaxes(a[tuple(cuts)][..., None], range(a.ndim)[axis], -1))
    return do.pick(rows, indices)


def scatter(
    do: Algebra, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    """ScatterND, as one choice for each update, in order."""
    *each, depth = indices.shape
    if math.prod(each) > _MOST_UPDATES:
        raise GlassfoldError(f"it makes over {_MOST_UPDATES:,} updates in turn")
    for at in np.ndindex(*each):
        flags = None
        for axis in range(depth):
            index = do.move(indices, lambda a, at=(*at, axis): a[at])  # type: ignore[misc]
            shape = -1, *[1] * (len(x.shape) - axis - 1)
            along = do.move(do.one_hot(index, x.shape[axis]), lambda a, s=shape: a.reshape(s))  # type: ignore[misc]
            flags = along if flags is None else do.apply("Mul", flags, along)
        update = do.move(updates, lambda a, at=at: a[at])  # type: ignore[misc]
        if join := REDUCTIONS[reduction]:
            update = do.apply(join, x, update)
        x = do.apply("Where", flags, update, x)
    return x


RULES: dict[str, Callable[..., Tensor]] = {
    "ArgMax": functools.partial(place_of_extreme, False),
    "ArgMin": functools.partial(place_of_extreme, True),
    "Gather": gather,
    "GatherElements": gather_elements,
    "ScatterND": scatter,
}
