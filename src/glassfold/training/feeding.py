"""Feed examples to the training steps, from memory or a part at a time from a source."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, final

import jax
import numpy as np

from glassfold.core.batches import padding
from glassfold.core.batches.packing import (
    Ragged,
    Store,
    check_finite,
    concatenate_stores,
    pack,
    size,
)
from glassfold.core.primitives.affine import Impute
from glassfold.core.primitives.forest import Forest
from glassfold.core.recursion import nodes
from glassfold.core.term import Network
from glassfold.core.types import map_atoms
from glassfold.core.values import Value
from glassfold.errors import GlassfoldError, counted
from glassfold.ndarrays import Ints
from glassfold.training.devices import digest
from glassfold.training.schedule import Schedule, by_length, choose_capacities, in_order, shuffled
from glassfold.training.steps import StepSettings

PART_BYTES, PART_STEPS = 2**22, 256  # the most that is read from a source at a time


class Shard(NamedTuple):
    """The training examples now in memory, with the plan of which go into which batch."""

    data: Store
    plan: Schedule


@final
@dataclass(frozen=True)
class RandomBatches:
    """A source of random batches, drawn by the trainer's generator so that a run can resume."""

    batches: Callable[[np.random.Generator], Iterable[Any]]
    data: Value  # all that they are drawn from


def _pack_examples(role: str, net: Network, settings: StepSettings, xs: Value, ys: Value) -> Store:
    data = (
        pack(net.dom, xs, settings.dtype),
        settings.objective.targets(net.cod, ys, settings.dtype, role),
    )
    inputs, targets = map(size, data)
    if inputs != targets or not inputs:
        raise GlassfoldError(
            f"The {role} data has {counted(inputs, 'input')} and {counted(targets, 'target')}. "
            "Give at least one input, and one target for each."
        )
    if not _handles_missing(net, xs, data[0]):
        check_finite(data[0], f"{role} inputs")
    return jax.tree.map(np.asarray, data)


def _handles_missing(net: Network, xs: Value, store: Store) -> bool:
    """Tell whether the inputs hold NaN, and forests or imputers keep all of it from the outputs."""
    parts = jax.tree.leaves(store)
    return (
        any(isinstance(node, Forest | Impute) for _, node in nodes(net))
        and any(np.isnan(part).any() for part in parts)
        and not any(np.isinf(part).any() for part in parts)
        and all(np.isfinite(y).all() for y in jax.tree.leaves(net.batch(xs)))
    )


@final
class InMemory:
    """Examples that are all held in memory.

    `passes` is the number of epochs, which decides how many padded lengths are worth compiling for.
    An epoch takes all the examples, or those at the `chosen` positions.
    """

    def __init__(
        self,
        role: str,
        net: Network,
        settings: StepSettings,
        examples: Any,
        batch_size: int,
        passes: int,
        buckets: int | None = None,
        chosen: Ints | None = None,
    ) -> None:
        data = _pack_examples(role, net, settings, *examples)
        self.spans, self.data = padding.spans(data), settings.devices.replicate(data)
        used = np.asarray(np.arange(len(self.spans)) if chosen is None else chosen, np.int32)
        self.groups = [
            (used[group], width, choose_capacities(self.spans[used[group]], passes, buckets))
            for group, width in padding.separate_long_examples(
                self.spans[used], min(batch_size, len(used))
            )
        ]
        self.steps: int | None = sum(math.ceil(len(rows) / width) for rows, width, _ in self.groups)

    def fingerprint(self) -> str:
        return digest(self.data)

    def shards(self, random: np.random.Generator | None, is_ordered: bool) -> Iterator[Shard]:
        """Yield the examples with the schedule of their batches, for one epoch.

        They are shuffled if `random` is given. Otherwise they keep their order if `is_ordered`, and
        are sorted by length if not.
        """
        unshuffled = in_order if is_ordered else by_length
        for rows, width, edges in self.groups:
            arguments = self.spans[rows], width, edges
            plan = unshuffled(*arguments) if random is None else shuffled(*arguments, random)
            batches = np.where(plan.batches < 0, plan.batches, rows[plan.batches])
            yield Shard(self.data, replace(plan, batches=batches))


@final
class Streamed:
    """Examples that are read from a source of batches, without loading them all into memory.

    Each `(xs, ys)` of the source makes one training step, or several of `cut` examples each.
    """

    def __init__(
        self,
        role: str,
        net: Network,
        settings: StepSettings,
        source: Any,
        cut: int | None,
        passes: int,
    ) -> None:
        is_source = callable(source) or isinstance(source, Iterable | RandomBatches)
        if hasattr(source, "shape") or not is_source:
            raise GlassfoldError(
                f"The {role} data has no targets. Give the targets too, or else give a source (an "
                "iterable, or a function that makes one) of batches (xs, ys)."
            )
        if isinstance(source, Iterator) and passes > 1:
            raise GlassfoldError(
                f"The {role} data is an iterator, which would be empty after one epoch. Pass the "
                "function that makes the iterator instead."
            )
        self.role, self.net, self.settings, self.batch_size = role, net, settings, cut
        self.source = source
        self.steps: int | None = None  # known after one pass
        self._room: Any = None

    def fingerprint(self) -> str:
        return digest(self.source.data) if isinstance(self.source, RandomBatches) else "a source"

    def _batches(self, random: np.random.Generator | None) -> Iterable[Any]:
        if isinstance(self.source, RandomBatches):
            return self.source.batches(random or np.random.default_rng(0))
        return self.source() if callable(self.source) else self.source

    def shards(self, random: np.random.Generator | None, is_ordered: bool) -> Iterator[Shard]:
        stores: list[Store] = []
        batches: list[Any] = []
        steps = byte_count = 0
        for pair in self._batches(random):
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise GlassfoldError(
                    f"The {self.role} data has no targets, and its items are not batches (xs, ys). "
                    "Give the targets too, or else a source of such pairs."
                )
            # A source may fill the same buffer again.
            store = jax.tree.map(np.copy, _pack_examples(self.role, self.net, self.settings, *pair))
            start, count = sum(map(len, batches)), size(store)
            is_cut = self.batch_size is not None
            order = random.permutation(count) if is_cut and random else np.arange(count)
            batches += np.split(
                start + order, range(self.batch_size or count, count, self.batch_size or count)
            )
            stores.append(store)
            byte_count += sum(leaf.nbytes for leaf in jax.tree.leaves(store))
            if byte_count >= PART_BYTES or len(batches) >= PART_STEPS:
                yield self._shard(stores, batches)
                steps, stores, batches, byte_count = steps + len(batches), [], [], 0
        if stores:
            yield self._shard(stores, batches)
        self.steps = steps + len(batches)
        if not self.steps:
            raise GlassfoldError(
                f"The source of {self.role} data gave no batch. It must give at least one in every "
                "epoch, so it must start afresh each time that it is read."
            )

    def _shard(self, stores: list[Store], batches: list[Ints]) -> Shard:
        """Join some batches from the source into one block of data, with its schedule.

        The block's arrays never shrink from one call to the next, and mostly grow by doubling, so
        that few programs are compiled.
        """
        data = padding.round_capacities(concatenate_stores(stores))
        lengths, leaves = padding.spans(data), jax.tree.leaves(data)
        sizes = [len(batches), max(map(len, batches)), *map(len, leaves)]
        room = [size if i == 1 else padding.power_of_two(size) for i, size in enumerate(sizes)]
        steps, width, *room = self._room = np.maximum(
            self._room if self._room is not None else 1, room
        )
        padded = (
            padding.resize_array(leaf, (size, *leaf.shape[1:]))
            for leaf, size in zip(leaves, room, strict=True)
        )
        data = _forget_longest(jax.tree.unflatten(jax.tree.structure(data), padded))
        table = np.full((steps, width), -1, np.int32)
        for row, batch in zip(table, batches, strict=False):
            row[: len(batch)] = batch
        self.settings.devices.check_agreement(data, table)
        reaches = np.array([padding.bucket(lengths[batch].max()) for batch in batches])
        return Shard(self.settings.devices.replicate(data), Schedule(table, reaches, True))


def _forget_longest(store: Store) -> Store:
    """Replace the recorded longest length of packed sequences by a constant, to avoid recompiling.

    Each batch is padded to the length that the schedule gives it.
    """
    return map_atoms(lambda s: replace(s, longest=2**30) if isinstance(s, Ragged) else s, store)
