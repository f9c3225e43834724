"""AdamW with a learning rate for each weight, an L1 penalty, and sign constraints that keep a
network monotone.

The number of steps is part of the optimiser's state, so runs of all lengths compile only once.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from glassfold.core.term import Network

_WARM_UP = 0.05  # the share of the steps in which the rate rises. It then falls to zero, linearly
_FEWEST_TO_SHRINK = 180  # steps. A shorter run is shrunk only as fast as one of this length
_ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(b2=0.99))


class Hyperparameters(NamedTuple):
    rates: list[jax.Array]  # for each leaf of the network. A weight whose rate is 0 stays 0
    signs: list[jax.Array]  # 1 or −1 where a weight must keep that sign; empty if none must
    decay: jax.Array  # the share of each weight that a step takes off, at the peak of the rate
    shrinks: list[jax.Array]  # how far the whole run pulls each weight toward 0; empty if none

    @staticmethod
    def of(
        rates: Network, signs: Network | None, decay: float, shrinks: Network | None = None
    ) -> "Hyperparameters":
        """Collect each weight's learning rate, required sign and L1 penalty, and the weight decay.

        `rates`, `signs` and `shrinks` are shaped like the network to be trained, with these in
        place of its weights.
        """
        leaves = jax.tree.leaves
        return Hyperparameters(leaves(rates), leaves(signs), jnp.float32(decay), leaves(shrinks))


class OptimiserState(NamedTuple):
    adam: optax.OptState
    step: jax.Array
    steps: Any = None
    hyperparameters: Hyperparameters | None = None


def _update(
    gradient: Network, state: OptimiserState, net: Network
) -> tuple[Network, OptimiserState]:
    assert state.hyperparameters is not None
    rates, signs, decay, shrinks = state.hyperparameters
    direction, adam = _ADAM.update(gradient, state.adam)
    time = (state.step + 0.5) / state.steps
    schedule = jnp.minimum(time / _WARM_UP, (1 - time) / (1 - _WARM_UP))
    (weights, structure), directions = jax.tree.flatten(net), jax.tree.leaves(direction)
    moves = jax.tree.map(
        lambda d, r, w: -schedule * (r * d + decay * w), directions, rates, weights
    )
    if shrinks:  # a proximal step, which stops at 0
        share = 2 * schedule / jnp.maximum(state.steps, _FEWEST_TO_SHRINK)
        moves = jax.tree.map(
            lambda m, s, w: m - jnp.clip(w + m, -share * s, share * s), moves, shrinks, weights
        )
    if signs:
        moves = jax.tree.map(
            lambda m, s, w: jnp.where(s * (w + m) < 0, -w, m), moves, signs, weights
        )
    return jax.tree.unflatten(structure, moves), state._replace(adam=adam, step=state.step + 1)


OPTIMISER = optax.GradientTransformation(
    lambda net: OptimiserState(_ADAM.init(net), jnp.zeros((), jnp.float32)), _update
)
