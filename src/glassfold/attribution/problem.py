"""What is to be explained: examples, their baselines, their features and an output of each."""

import functools
import numbers
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from glassfold.attribution.blends import ABSENT, LARGEST
from glassfold.core.batches.entries import arrays, as_numbers, flat, live_entries, over
from glassfold.core.batches.packing import Ragged, Store, pack, size
from glassfold.core.batches.padding import batches, take
from glassfold.core.precision import DOUBLE, Float
from glassfold.core.primitives.forest import Forest
from glassfold.core.primitives.nonlinear import Pointwise
from glassfold.core.pytrees import is_traced
from glassfold.core.recursion import nodes
from glassfold.core.semantics.large import batch_limits
from glassfold.core.semantics.running import dtype_for
from glassfold.core.term import Network, check_network
from glassfold.core.types import Array, Seq, Token, Tree, Type, atoms, has_fixed_size
from glassfold.core.values import Numeric, Value
from glassfold.deferred import jax
from glassfold.errors import GlassfoldError, counted
from glassfold.flat_graph.activations import FUNCTIONS
from glassfold.ndarrays import Floats, Ints

NO_FEATURE = -1
BATCH_SIZE = 256
Output = ArrayLike | None  # the position of a number of the output, or one for each row


@final
@dataclass(frozen=True)
class Batch:
    """A batch of examples to explain. The first `len(rows)` are real, and the rest are padding."""

    rows: Ints
    x: Value
    groups: Value | None
    index: NDArray[np.int32]
    _baselines: Iterable[Value]  # made only if they are read, since a background may be large

    @functools.cached_property
    def baselines(self) -> list[Value]:
        return list(self._baselines)

    def __getstate__(self) -> dict[str, Any]:
        """A forked process sends its batches to another, and a generator cannot be pickled."""
        baselines = self.baselines
        return vars(self) | {"_baselines": baselines}

    def features(self, dom: Type) -> np.ndarray:
        """Return the number of the feature that each input entry belongs to, as rows × entries."""
        live = live_entries(dom, self.x)
        numbered = live.cumsum(1) - 1 if self.groups is None else flat(dom, self.groups)
        return np.where(live, numbered, NO_FEATURE).astype(np.int32)


@final
@dataclass(frozen=True)
class Problem:
    """The checked and packed arguments of `gf.explain`."""

    net: Network
    dtype: Float
    xs: Store
    against: Store  # a background, or else a baseline for every row or one for them all
    is_background: bool
    groups: Store | None  # for every row, or one for them all
    index: NDArray[np.int32]
    further: tuple[Store, ...] = ()  # baselines that are averaged with `against`, if it is one

    @staticmethod
    def of(
        net: Network,
        xs: Value,
        *,
        baseline: Value = None,
        background: Value = None,
        groups: Value = None,
        output: Output = None,
    ) -> "Problem":
        check_network(net)
        if is_traced((net, xs)):
            raise GlassfoldError(
                "An explanation was asked for inside jax.jit, grad or vmap. It compiles its own "
                "programs, so call it outside jit, grad and vmap."
            )
        dtype = dtype_for(net, xs)
        store = pack(net.dom, xs, dtype)
        if not size(store):
            raise GlassfoldError("There are no examples to explain: the batch given is empty.")
        against = _against(net.dom, store, baseline, background, dtype)
        is_refused = np.isinf if leaf_count(net) else lambda leaf: ~np.isfinite(leaf)
        for what, given in [("input", store), ("baseline", against)]:
            if any(is_refused(leaf).any() for leaf in arrays(net.dom, given)):
                kinds = "infinite" if leaf_count(net) else "NaN or infinite"
                raise GlassfoldError(f"The {what} holds {kinds} values.")
        if groups is not None:
            groups = _pack_like_input(net.dom, store, groups, "The groups")
            if any(np.any((g % 1 != 0) | (g < NO_FEATURE)) for g in arrays(net.dom, groups)):
                raise GlassfoldError(
                    "groups= must give each input entry the number of its feature: a whole number "
                    "from 0, or −1 for none. It holds a fraction or a number below −1."
                )
        index = _indices(net.cod, output, size(store))
        return Problem(net, dtype, store, against, background is not None, groups, index)

    def against_each(self, baselines: Iterable[Value]) -> "Problem":
        """Return this problem averaged over several baselines, each with an example for a row."""
        dom, dtype = self.net.dom, self.dtype
        first, *further = (_against(dom, self.xs, each, None, dtype) for each in baselines)
        return replace(self, against=first, is_background=False, further=tuple(further))

    def __len__(self) -> int:
        return len(self.index)

    @property
    def baseline_count(self) -> int:
        return size(self.against) if self.is_background else 1 + len(self.further)

    @functools.cached_property
    def baselines(self) -> list[Store]:
        """The baselines to average over. Each holds an example for every row, or one for all."""
        if not self.is_background:
            return [self.against, *self.further]
        dom, rows = self.net.dom, range(self.baseline_count)
        return [_typed(dom, _repack_row(dom, self.against, row), self.dtype) for row in rows]

    @property
    def is_even(self) -> bool:
        """Whether there are several examples, all of one shape, so that none needs padding."""
        return len(self) > 1 and _are_even(self.xs)

    def batches(self) -> Iterator[Batch]:
        # A backward pass is slower to compile than a forward one, so it gets fewer padded lengths.
        how = BATCH_SIZE, replace(batch_limits(self.net), step=16), not self.is_even
        for rows, filled, pick in batches(self.xs, len(self), *how):
            yield self._batch(rows, filled, pick)

    def first(self, count: int) -> Batch:
        """Return a batch of the first examples to explain, with no padding."""
        rows = np.arange(count, dtype=np.int32)
        return self._batch(rows, rows, take)

    def _batch(self, rows: Ints, filled: Ints, pick: Callable[[Store, Ints], Value]) -> Batch:
        x = pick(self.xs, filled)
        groups = None if self.groups is None else pick(self.groups, filled % size(self.groups))

        def baselines() -> Iterator[Value]:
            for store in self.baselines:
                one = pick(store, filled % size(store))
                yield (
                    one
                    if groups is None
                    else over(self.net.dom, _hold_non_features, x, one, groups)
                )

        return Batch(rows, x, groups, self.index[filled], baselines())


def leaf_count(net: Network) -> int:
    """Count the leaves of all the forests in a network."""
    return sum(node.trees.leaf_count for _, node in nodes(net) if isinstance(node, Forest))


def has_steps(net: Network) -> bool:
    functions = (node.function for _, node in nodes(net) if isinstance(node, Pointwise))
    return any(FUNCTIONS[name].is_step for name in functions)


def _hold_non_features(_: Type, x: np.ndarray, baseline: np.ndarray, group: Floats) -> np.ndarray:
    """Return the baseline, with the input's values at entries that `groups=` puts in no feature."""
    return np.where(group == NO_FEATURE, x, baseline)


def _against(dom: Type, xs: Store, baseline: Value, background: Value, dtype: Float) -> Store:
    if background is not None:
        if baseline is not None:
            raise GlassfoldError("Give a baseline or a background, not both.")
        store = pack(as_numbers(dom), background, DOUBLE)
        if not size(store):
            raise GlassfoldError("background= must hold at least one example, but it is empty.")
        for row in range(0 if has_fixed_size(dom) else size(store)):
            _check_same_structure(
                xs, _repack_row(dom, store, row), "Each example of the background"
            )
    elif baseline is None or isinstance(baseline, numbers.Real):
        like = _repack_row(dom, xs, 0) if _are_even(xs) else xs

        def fill(atom: Type, leaf: np.ndarray) -> Floats:
            return np.full(leaf.shape, ABSENT if isinstance(atom, Token) else baseline or 0, DOUBLE)

        store = over(dom, fill, like)
    else:
        store = _pack_like_input(dom, xs, baseline, "The baseline")
    return _typed(dom, store, dtype)


def _typed(dom: Type, store: Store, dtype: Float) -> Store:
    """Convert a baseline that is packed as numbers into the input's own floats and tokens."""

    def typed(atom: Type, leaf: Floats) -> np.ndarray:
        if not isinstance(atom, Token):
            return leaf.astype(dtype)
        if not np.all((leaf >= ABSENT) & (leaf < atom.count) & (leaf % 1 == 0)):
            raise GlassfoldError(
                f"The baseline for {atom} must be a token from 0 to {atom.count - 1}, or −1 for "
                "none, but it holds another value."
            )
        return leaf.astype(np.int32)

    return over(dom, typed, store)


def _repack_row(dom: Type, store: Store, row: int) -> Store:
    return pack(as_numbers(dom), take(store, np.array([row], np.int32)), DOUBLE)


def _pack_like_input(dom: Type, xs: Store, given: Value, what: str) -> Store:
    """Pack numbers that are shaped like the input: one example for all rows, or one for each."""
    try:
        store = pack(as_numbers(dom), [given], DOUBLE)
    except GlassfoldError as error:
        try:
            store = pack(as_numbers(dom), given, DOUBLE)
        except GlassfoldError:
            raise GlassfoldError(f"{what} must be shaped like the input. {error}") from None
    if size(store) not in (1, size(xs)):
        hint = " To average over several, give them as the background." * ("baseline" in what)
        raise GlassfoldError(
            f"{what} has {size(store):,} examples for {size(xs):,} inputs. Give one for all the "
            f"inputs, or one for each.{hint}"
        )
    _check_same_structure(xs, store, what)
    return store


def _structure(store: Store) -> list[Numeric]:
    """Return the sequence lengths and tree shapes of packed examples, at every level of nesting."""
    return [
        array
        for part in atoms(store)
        if isinstance(part, Ragged)
        for array in (part.lengths, *jax.tree.leaves(part.children), *_structure(part.values))
    ]


def _are_even(store: Store) -> bool:
    ragged = (part for part in atoms(store) if isinstance(part, Ragged))
    return all(part.even and part.children is None and _are_even(part.values) for part in ragged)


def _check_same_structure(xs: Store, other: Store, what: str) -> None:
    repeats = size(xs) // size(other)
    for ours, theirs in zip(_structure(xs), _structure(other), strict=True):
        if not np.array_equal(ours.ravel(), np.tile(theirs.ravel(), repeats)):
            raise GlassfoldError(
                f"{what} must have the input's lengths and tree shapes, since each entry is "
                "compared with its own counterpart."
            )


def _indices(cod: Type, output: Any, rows: int) -> NDArray[np.int32]:
    if not any(map(_holds_numbers, atoms(cod))):
        raise GlassfoldError(
            f"The network to explain must give an Array, such as logits, but it gives {cod}."
        )
    is_each = isinstance(output, list) or getattr(output, "ndim", 0) == 1
    if is_each and len(output) != rows:
        raise GlassfoldError(
            f"There are {counted(len(output), 'output')} for {counted(rows, 'row')}. Give output= "
            "one index for all the rows, or one for each."
        )
    if not is_each:
        return np.full(rows, _index(cod, output), np.int32)
    return np.array([_index(cod, one) for one in output], np.int32)


def _holds_numbers(atom: Type) -> bool:
    if isinstance(atom, Seq | Tree):
        return any(map(_holds_numbers, atoms(atom.item)))
    return isinstance(atom, Array)


def _index(cod: Type, output: object) -> int:
    """Convert the user's `output=` to an index into the flattened output.

    A negative index counts from the end, and None gives `LARGEST`, which means the largest output.
    """
    if output is None:
        return LARGEST
    keys = np.asarray(output)
    if keys.dtype.kind in "iu" and keys.ndim == 0 and abs(keys) < LARGEST:
        return int(keys)
    item = cod.item if isinstance(cod, Seq | Tree) else cod
    if keys.dtype.kind in "iu" and keys.ndim == 1 and isinstance(item, Array):
        step, within = (0, keys) if item is cod else (keys[0], keys[1:])
        if len(within) == len(item.shape) and all(
            -n <= k < n for k, n in zip(within, item.shape, strict=True)
        ):
            return int(step * item.size + np.arange(item.size).reshape(item.shape)[tuple(within)])
    raise GlassfoldError(
        f"The output is {cod}, which has no entry {output!r}. Give output= the index of one of its "
        "entries, counted from 0."
    )
