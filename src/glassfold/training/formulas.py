"""Hash a run's optimiser and loss, so that a checkpoint can tell whether they have changed.

They are functions, so their settings show only when they are traced.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from glassfold.core.batches.packing import Store
from glassfold.core.batches.padding import take
from glassfold.core.primitives.families import Rows
from glassfold.training.devices import digest
from glassfold.training.mode import run_inference
from glassfold.training.steps import State, StepSettings


def digest_formulas(settings: StepSettings, state: State, data: Store | None) -> str:
    """Hash the optimiser's update, and the loss too if there is `data` to trace it on."""
    optimizer = optax.with_extra_args_support(settings.optimizer)

    def formulas(state: State, example: Any) -> object:
        net, zero = state.net, np.zeros((), settings.dtype)
        update = optimizer.update(
            net, state.optimizer_state, net, value=zero, grad=net, value_fn=lambda _: zero
        )
        if example is None:
            return update
        y = run_inference(net, example[0], Rows(1, settings.dtype), state.statistics)
        return update, settings.objective.mean(y, example[1], None)

    example = None if data is None else take(jax.device_get(data), np.zeros(1, np.int32))
    return digest([*_contents(jax.make_jaxpr(formulas)(jax.device_get(state), example))])


def _contents(part: object) -> Iterator[object]:
    """Yield the names of a traced program's operations and all its numbers, in order."""
    if isinstance(part, ClosedJaxpr):
        for constant in part.consts:
            is_key = jnp.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
            yield jax.random.key_data(constant) if is_key else constant
        part = part.jaxpr  # from JAX 0.11 the two classes are one, and this is `part` itself
    if isinstance(part, Jaxpr):
        for equation in part.eqns:
            yield equation.primitive.name
            yield from (operand.val for operand in equation.invars if isinstance(operand, Literal))
            yield from _contents([equation.params[name] for name in sorted(equation.params)])
    elif isinstance(part, list | tuple):
        for item in part:
            yield from _contents(item)
    elif isinstance(part, int | float):
        yield repr(part)
