"""Beam search and sampling, as one compiled unfold.

Each step extends every hypothesis, and a strategy says which live on. `top_p` is the nucleus
sampling of Holtzman et al. (2020).
"""

from dataclasses import dataclass
from typing import NamedTuple, final

import jax
import jax.numpy as jnp

from glassfold.core.precision import Float
from glassfold.core.semantics.compiling import program
from glassfold.core.semantics.running import forward
from glassfold.core.term import Network
from glassfold.core.values import Value
from glassfold.layers.encoder_decoder import END


class Frontier(NamedTuple):
    """Sources × hypotheses. A slot that holds none has the log-probability −∞."""

    tokens: jax.Array  # with a third axis for time; the end token and what follows it are 0
    log_probability: jax.Array
    finished: jax.Array
    dropped: jax.Array  # for each source, the logarithm of all the mass pruned so far
    best_dropped: jax.Array  # and that of the likeliest prefix among it


@final
@dataclass(frozen=True)
class Beam:
    """Keeps the likeliest `width` of all extensions. A beam of 1 is greedy."""

    width: int

    def start(self) -> jax.Array:
        return jnp.arange(self.width) == 0

    def choose(
        self, so_far: jax.Array, moves: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Which extensions survive, as `parent × vocabulary + token`; and those that do not."""
        totals = (so_far[..., None] + moves).reshape(len(moves), -1)
        chosen = jax.lax.top_k(totals, self.width)[1]
        return chosen, totals.at[jnp.arange(len(totals))[:, None], chosen].set(-jnp.inf)


@final
@dataclass(frozen=True)
class Sampling:
    """Extends each of `width` hypotheses by a draw of its own."""

    width: int
    temperature: float
    top_k: int | None
    top_p: float | None

    def start(self) -> jax.Array:
        return jnp.ones(self.width, bool)

    def choose(
        self, so_far: jax.Array, moves: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        logits, count = moves / self.temperature, moves.shape[-1]
        if self.top_k is not None or self.top_p is not None:
            ranked, order = jax.lax.top_k(logits, min(count, self.top_k or count))
            chances = jax.nn.softmax(ranked)
            is_needed = jnp.cumsum(chances, axis=-1) - chances < (self.top_p or jnp.inf)
            rank = jax.random.categorical(key, jnp.where(is_needed, ranked, -jnp.inf))
            tokens = jnp.take_along_axis(order, rank[..., None], axis=-1)[..., 0]
        else:
            tokens = jax.random.categorical(key, logits)
        nothing = jnp.full_like(so_far[:, :1], -jnp.inf)  # the caller counts what was not drawn
        return jnp.arange(self.width)[None] * count + tokens, nothing


@program("strategy", "capacity", "dtype")
def search(
    strategy: Beam | Sampling,
    capacity: int,
    dtype: Float,
    networks: tuple[Network, Network],
    sources: Value,
    limits: jax.Array,
    key: jax.Array,
) -> Frontier:
    """Unfolds until each hypothesis has ended or has as many tokens as its source's limit."""
    (encoder, step), rows, width = networks, len(limits), strategy.width
    encoded = forward(encoder, sources, rows, dtype)
    start, context = jax.tree.map(lambda leaf: jnp.repeat(leaf, width, axis=0), encoded)
    row = jnp.arange(rows)[:, None]

    def is_stopped(time: jax.Array, frontier: Frontier) -> jax.Array:
        return (
            frontier.finished | (time >= limits)[:, None] | (frontier.log_probability == -jnp.inf)
        )

    def grow(carried: tuple[jax.Array, Value, Frontier]) -> tuple[jax.Array, Value, Frontier]:
        time, state, old = carried
        last = jnp.where(time > 0, old.tokens[:, :, time - 1], END).ravel()
        state, moves = forward(step, (state, last, context), rows * width, dtype)
        stopped, count = is_stopped(time, old), moves.shape[-1]
        stay = jnp.where(jnp.arange(count) == END, 0, -jnp.inf).astype(dtype)
        moves = jnp.where(stopped[..., None], stay[None, None], moves.reshape(rows, width, count))
        chosen, pruned = strategy.choose(old.log_probability, moves, jax.random.fold_in(key, time))
        parent, token = jnp.divmod(chosen.astype(jnp.int32), count)
        new = Frontier(
            old.tokens[row, parent].at[:, :, time].set(token),
            old.log_probability[row, parent] + moves[row, parent, token],
            jnp.where(stopped[row, parent], old.finished[row, parent], token == END),
            jnp.logaddexp(old.dropped, jax.nn.logsumexp(pruned, axis=1)),
            jnp.maximum(old.best_dropped, pruned.max(axis=1)),
        )
        return time + 1, jax.tree.map(lambda leaf: leaf[(row * width + parent).ravel()], state), new

    nothing = jnp.full(rows, -jnp.inf, dtype)
    tokens = jnp.zeros((rows, width, capacity), jnp.int32)
    scores = jnp.tile(jnp.where(strategy.start(), 0, -jnp.inf).astype(dtype), (rows, 1))
    frontier = Frontier(tokens, scores, jnp.zeros((rows, width), bool), nothing, nothing)
    first = jnp.int32(0), start, frontier
    final = jax.lax.while_loop(lambda now: ~is_stopped(now[0], now[2]).all(), grow, first)
    return final[2]
