"""The compiled programs: many training steps, or many validation batches, in one call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, final

import jax
import jax.numpy as jnp
import numpy as np
import optax

from glassfold.core.batches.packing import Ragged, Store, size
from glassfold.core.batches.padding import take
from glassfold.core.precision import Float
from glassfold.core.primitives.families import Rows
from glassfold.core.pytrees import Pytree, static
from glassfold.core.semantics.compiling import program
from glassfold.core.semantics.walk import Preparation, no_preparation
from glassfold.core.semantics.xla_options import Options, for_gradients, for_short_work
from glassfold.core.term import Network
from glassfold.core.types import atoms
from glassfold.core.values import Numeric, Value
from glassfold.training.certified import CertifiedLoss, GrowingBoxes
from glassfold.training.devices import Devices
from glassfold.training.mode import Statistics, run_inference, run_training
from glassfold.training.objectives import Objective
from glassfold.training.outer_products import defer_outer_products

C = TypeVar("C")
_GATHER_BYTES = 2**19


@final
@dataclass(frozen=True)
class StepSettings:
    """The settings of a training step. Runs with equal settings share their compiled programs."""

    objective: Objective
    optimizer: optax.GradientTransformation
    average: float | None
    dtype: Float
    devices: Devices
    certified: CertifiedLoss | None = None
    is_short: bool = False  # whether compiling takes longer than all the steps


class State(NamedTuple):
    """Everything that one training step passes to the next."""

    net: Network
    optimizer_state: optax.OptState
    statistics: Statistics
    averaged: Network | None
    step: jax.Array
    key: jax.Array
    boxes: GrowingBoxes | None


class Tally(NamedTuple):
    """The running total of the loss over some batches."""

    loss: jax.Array  # summed over the terms
    terms: jax.Array
    lengths_agree: jax.Array

    def plus(self, mean: jax.Array, terms: jax.Array, lengths_agree: jax.Array) -> "Tally":
        loss = self.loss + (mean * terms).astype(self.loss.dtype)
        terms = self.terms + terms.astype(self.terms.dtype)
        return Tally(loss, terms, self.lengths_agree & lengths_agree)


def _empty_tally(dtype: Float) -> Tally:
    return Tally(jnp.zeros((), dtype), jnp.zeros((), dtype), jnp.array(True))


@program("settings")
def start(
    settings: StepSettings,
    net: Network,
    statistics: Statistics,
    key: Numeric,
    boxes: GrowingBoxes | None,
) -> State:
    """Return the state before the first training step."""
    averaged = None if settings.average is None else net
    optimizer_state = settings.optimizer.init(net)
    state = State(net, optimizer_state, statistics, averaged, jnp.int32(0), jnp.asarray(key), boxes)
    return jax.tree.map(jnp.copy, state)  # since `advance` takes over the buffers


@final
class StepRange(Pytree):
    """A range of an epoch's batches, from index `first` up to `stop`, with their data.

    Changing `first` or `stop` causes no recompilation.
    """

    data: Store
    batches: jax.Array
    first: int
    stop: int
    reach: int = static()
    has_gaps: bool = static()


def _fold_batches(
    step: Callable[[C, Value, Value, Rows], C], carried: C, span: StepRange, settings: StepSettings
) -> C:
    """Apply `step` to each batch of a range in turn, passing `carried` from one to the next.

    Small batches are gathered many at a time: XLA gives each gather to its thread pool, and
    that costs more than a small step does.
    """
    data, first, stop, width = span.data, span.first, span.stop, span.batches.shape[1]
    row_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(data)) / size(data)
    # Where the padded length changes from batch to batch, a span is short.
    varies = any(isinstance(part, Ragged) and not part.even for part in atoms(data))
    together = int(np.clip(_GATHER_BYTES // (row_bytes * width), 1, 1 if varies else 64))

    def block(number: jax.Array, carried: C) -> C:
        start = first + number * together
        chosen = jnp.take(span.batches, start + jnp.arange(together), axis=0, mode="clip")
        gathered = take(data, jnp.where(chosen >= 0, chosen, chosen[:, :1]), span.reach)
        live = chosen >= 0 if span.has_gaps else None

        def one(index: jax.Array, carried: C) -> C:
            batch = jax.tree.map(lambda leaf: leaf[index], (gathered, live))
            (x, target), real = settings.devices.shard_rows(batch)
            return settings.devices.keep_replicated(
                step(carried, x, target, Rows(width, settings.dtype, real))
            )

        return jax.lax.fori_loop(0, jnp.minimum(together, stop - start), one, carried)

    return jax.lax.fori_loop(0, -((first - stop) // together), block, carried)


def _compiler_options(settings: StepSettings, **_: object) -> Options:
    """Return the compiler's options for these settings."""
    return for_gradients() + (for_short_work() if settings.is_short else ())


@program("settings", donate="state", tune=_compiler_options)
def advance(settings: StepSettings, state: State, span: StepRange) -> tuple[State, Tally]:
    """Train on the batches of `span`, and return the new training state and their total loss."""
    optimizer = optax.with_extra_args_support(settings.optimizer)

    def step(
        carried: tuple[State, Tally], x: Value, target: Value, rows: Rows
    ) -> tuple[State, Tally]:
        state, tally = carried
        key = jax.random.fold_in(
            jax.random.wrap_key_data(state.key, impl="threefry2x32"), state.step
        )

        def loss(net: Network, before_loop: Preparation = no_preparation) -> tuple[Any, Any]:
            y, statistics = run_training(net, x, rows, key, state.statistics, before_loop)
            mean, *rest = settings.objective.mean(y, target, rows.live)
            if settings.certified is not None and state.boxes is not None:
                model, batch = (net, state.statistics), (x, target, rows)
                mean = settings.certified.loss(mean, model, batch, state.boxes, state.step)
            return mean, (rest, statistics)

        with_gradient = jax.value_and_grad(loss, has_aux=True)
        (value, (rest, statistics)), gradient = with_gradient(state.net, defer_outer_products)
        for_line_search = {"value": value, "grad": gradient, "value_fn": lambda net: loss(net)[0]}
        updates, optimizer_state = optimizer.update(
            gradient, state.optimizer_state, state.net, **for_line_search
        )
        net = optax.apply_updates(state.net, updates)
        averaged = _update_average(settings, state, net)
        state = State(
            net, optimizer_state, statistics, averaged, state.step + 1, state.key, state.boxes
        )
        return state, tally.plus(value, *rest)

    carried = state, _empty_tally(settings.dtype)
    return _fold_batches(step, carried, span, settings)


def _update_average(settings: StepSettings, state: State, net: Network) -> Network | None:
    """Return the exponential moving average of the weights after this step, if one is kept."""
    if settings.average is None:
        return None
    # A shorter memory at first, so that the random start is soon forgotten.
    rate = jnp.maximum(1 - settings.average, 9 / (10 + state.step.astype(settings.dtype)))
    return jax.tree.map(lambda old, new: old + rate * (new - old), state.averaged, net)


@program("settings", tune=_compiler_options)
def measure(
    settings: StepSettings,
    model: tuple[Network, Statistics],
    boxes: GrowingBoxes | None,
    span: StepRange,
) -> Tally:
    """Total the loss over a range of batches, in inference mode."""
    (net, statistics), dtype = model, settings.dtype

    def step(tally: Tally, x: Value, target: Value, rows: Rows) -> Tally:
        y = run_inference(net, x, rows, statistics)
        mean, *rest = settings.objective.mean(y, target, rows.live)
        if settings.certified is not None and boxes is not None:
            mean = settings.certified.loss(mean, model, (x, target, rows), boxes, boxes.ramp)
        return tally.plus(mean, *rest)

    return _fold_batches(step, _empty_tally(dtype), span, settings)
