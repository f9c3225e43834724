"""Beam search and sampling, as one compiled loop.

Each step extends every hypothesis, and a strategy chooses which to keep. `top_p` is the nucleus
sampling of Holtzman et al. (2020).
"""

from dataclasses import dataclass
from typing import NamedTuple, final

import jax
import jax.numpy as jnp

from glassfold.core.precision import Float
from glassfold.core.semantics.compiling import program
from glassfold.core.semantics.running import forward
from glassfold.core.semantics.xla_options import for_rows
from glassfold.core.term import Network
from glassfold.core.values import Value
from glassfold.layers.encoder_decoder import END


class Hypotheses(NamedTuple):
    """The candidate sentences (hypotheses) of a search so far, as sources × hypotheses.

    An empty slot has the log-probability −∞.
    """

    tokens: jax.Array  # with a third axis for time; the end token and what follows it are 0
    log_probability: jax.Array
    finished: jax.Array
    dropped: jax.Array  # for each source, the logarithm of all the mass pruned so far
    best_dropped: jax.Array  # the log-probability of the likeliest prefix that was pruned


@final
@dataclass(frozen=True)
class Beam:
    """Beam search, which keeps the `width` likeliest partial sentences. Width 1 is greedy."""

    width: int

    def start(self) -> jax.Array:
        return jnp.arange(self.width) == 0

    def choose(
        self, so_far: jax.Array, next_logs: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Choose which one-token extensions of the partial sentences to keep.

        Return the indices of those kept, each `sentence index × vocabulary size + token`, and the
        log-probabilities of all the extensions, with −∞ for those kept.
        """
        totals = (so_far[..., None] + next_logs).reshape(len(next_logs), -1)
        chosen = jax.lax.top_k(totals, self.width)[1]
        return chosen, totals.at[jnp.arange(len(totals))[:, None], chosen].set(-jnp.inf)


@final
@dataclass(frozen=True)
class Sampling:
    """Sampling, which extends each of `width` hypotheses by an independent random draw."""

    width: int
    temperature: float
    top_k: int | None
    top_p: float | None

    def start(self) -> jax.Array:
        return jnp.ones(self.width, bool)

    def choose(
        self, so_far: jax.Array, next_logs: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        logits, count = next_logs / self.temperature, next_logs.shape[-1]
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


@program("strategy", "capacity", "dtype", tune=lambda limits, **_: for_rows(len(limits)))
def search(
    strategy: Beam | Sampling,
    capacity: int,
    dtype: Float,
    networks: tuple[Network, Network],
    sources: Value,
    limits: jax.Array,
    key: jax.Array,
) -> Hypotheses:
    """Decode each source a token at a time, until its sentences end or reach its step limit."""
    (encoder, step), rows, width = networks, len(limits), strategy.width
    encoded = forward(encoder, sources, rows, dtype)
    start, context = jax.tree.map(lambda leaf: jnp.repeat(leaf, width, axis=0), encoded)
    row = jnp.arange(rows)[:, None]

    def is_stopped(time: jax.Array, hypotheses: Hypotheses) -> jax.Array:
        return (
            hypotheses.finished
            | (time >= limits)[:, None]
            | (hypotheses.log_probability == -jnp.inf)
        )

    def grow(carried: tuple[jax.Array, Value, Hypotheses]) -> tuple[jax.Array, Value, Hypotheses]:
        time, state, old = carried
        last = jnp.where(time > 0, old.tokens[:, :, time - 1], END).ravel()
        state, next_logs = forward(step, (state, last, context), rows * width, dtype)
        stopped, count = is_stopped(time, old), next_logs.shape[-1]
        stay = jnp.where(jnp.arange(count) == END, 0, -jnp.inf).astype(dtype)
        next_logs = jnp.where(
            stopped[..., None], stay[None, None], next_logs.reshape(rows, width, count)
        )
        chosen, pruned = strategy.choose(
            old.log_probability, next_logs, jax.random.fold_in(key, time)
        )
        parent, token = jnp.divmod(chosen.astype(jnp.int32), count)
        new = Hypotheses(
            old.tokens[row, parent].at[:, :, time].set(token),
            old.log_probability[row, parent] + next_logs[row, parent, token],
            jnp.where(stopped[row, parent], old.finished[row, parent], token == END),
            jnp.logaddexp(old.dropped, jax.nn.logsumexp(pruned, axis=1)),
            jnp.maximum(old.best_dropped, pruned.max(axis=1)),
        )
        return time + 1, jax.tree.map(lambda leaf: leaf[(row * width + parent).ravel()], state), new

    nothing = jnp.full(rows, -jnp.inf, dtype)
    tokens = jnp.zeros((rows, width, capacity), jnp.int32)
    scores = jnp.tile(jnp.where(strategy.start(), 0, -jnp.inf).astype(dtype), (rows, 1))
    hypotheses = Hypotheses(tokens, scores, jnp.zeros((rows, width), bool), nothing, nothing)
    first = jnp.int32(0), start, hypotheses
    final = jax.lax.while_loop(lambda now: ~is_stopped(now[0], now[2]).all(), grow, first)
    return final[2]
