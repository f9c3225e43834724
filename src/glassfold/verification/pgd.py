"""PGD, projected gradient descent (Madry et al., 2018): the search for a counterexample."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from glassfold.core.batches.entries import flat, live_entries, over
from glassfold.core.semantics.compiling import program
from glassfold.core.semantics.running import forward
from glassfold.core.term import Network
from glassfold.core.values import Numeric, Value
from glassfold.verification.boxes import Box
from glassfold.verification.claims import Margins
from glassfold.verification.regions import value_of

STEPS = 50


@program()
def outputs(net: Network, frame: Value, entries: Numeric) -> tuple[jax.Array, jax.Array]:
    """Rows × entries of the output, and which are no padding."""
    x = value_of(net.dom, frame, entries)
    y = forward(net, x, len(entries), entries.dtype)
    y = over(net.cod, lambda _, a: a.astype(entries.dtype), y)
    numbers = flat(net.cod, y)
    return numbers, jnp.broadcast_to(live_entries(net.cod, y), numbers.shape)


def clause_values(ys: Numeric, margins: Margins) -> Any:
    """Rows × clauses: the greatest margin of each. Infinite where the output is not finite."""
    xp = np if isinstance(ys, np.ndarray) else jnp
    is_finite = xp.isfinite(ys).all(1)[:, None]
    terms = margins.coefficients * xp.where(is_finite, ys, 0)[:, None, None]
    return xp.where(is_finite, (terms.sum(-1) + margins.constants).max(-1), np.inf)


@program("steps", tune=True)
def attack(
    net: Network, frame: Value, box: Box, start: Numeric, margins: Margins, steps: int = STEPS
) -> tuple[jax.Array, Numeric]:
    """For each row, the least value of its one clause that is met, and the input there.

    A token has no gradient, so it stays as it starts.
    """

    def value(entries: Numeric) -> tuple[jax.Array, jax.Array]:
        each = clause_values(outputs(net, frame, entries)[0], margins)[:, 0]
        return each.sum(), each

    def step(carried: Value, length: Numeric) -> tuple[Value, None]:
        entries, trend, least, best = carried
        gradient, each = jax.grad(value, has_aux=True)(entries)
        least, best = jnp.minimum(each, least), jnp.where((each < least)[:, None], entries, best)
        trend = 0.5 * trend + jnp.sign(jnp.nan_to_num(gradient))
        moved = entries - length * box.radius * jnp.sign(trend)
        return (jnp.clip(moved, box.lower, box.upper), trend, least, best), None

    nothing = jnp.full(len(start), np.inf, margins.constants.dtype)
    lengths = np.geomspace(1, 0.01, steps).astype(start.dtype)
    (*_, best), _ = jax.lax.scan(step, (start, jnp.zeros_like(start), nothing, start), lengths)
    return value(best)[1], best  # run again, since a run under `jax.grad` may round otherwise
