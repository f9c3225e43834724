"""Beam search and sampling, as one loop for every kind of decoder.

Each step extends every hypothesis, and a strategy chooses which to keep. `top_p` is the nucleus
sampling of Holtzman et al. (2020).
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp

from glassfold.core.precision import Float
from glassfold.core.semantics.compiling import program
from glassfold.core.semantics.running import forward
from glassfold.core.semantics.xla_options import for_rows
from glassfold.core.term import Network
from glassfold.core.values import Numeric, Value
from glassfold.layers.encoder_decoder import END


class Hypotheses(NamedTuple):
    """The candidate sentences (hypotheses) of a search so far, as sources × hypotheses.

    An empty slot has the log-probability −∞.
    """

    tokens: jax.Array  # with a third axis for time; the end token and what follows it are -1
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


class Decoder(NamedTuple):
    """A decoder that has read its sources, and has a row of state for each hypothesis."""

    step: Callable[[Value, Any], tuple[Value, jax.Array]]  # reads a token, and scores the next
    take: Callable[[Value, Any], Value]  # gives a copy of some rows of a state
    state: Value
    first: jax.Array  # the token that each row reads first
    ends: tuple[int, ...]  # the tokens that end a sentence


class _Progress(NamedTuple):
    time: jax.Array
    last: jax.Array  # the token that each hypothesis took last
    hypotheses: Hypotheses
    goes_on: jax.Array


def unfold(
    strategy: Beam | Sampling,
    capacity: int,
    dtype: Float,
    decoder: Decoder,
    limits: Numeric,
    key: jax.Array,
    while_loop: Callable[..., Any] = jax.lax.while_loop,
) -> Hypotheses:
    """Decode each source a token at a time, until its sentences end or reach its step limit."""
    is_reordered = isinstance(strategy, Beam) and strategy.width > 1

    def grow(carried: tuple[Value, _Progress]) -> tuple[Value, _Progress]:
        state, old = carried
        state, next_logs = decoder.step(state, old.last)
        new, parents = _extend(strategy, decoder.ends, old, next_logs, limits, key)
        return decoder.take(state, parents) if is_reordered else state, new

    first = decoder.state, _start(strategy, capacity, dtype, decoder.first)
    final: _Progress = while_loop(lambda carried: carried[1].goes_on, grow, first)[1]
    return final.hypotheses


def python_loop(goes_on: Callable[[Any], Any], step: Callable[[Any], Any], carried: Any) -> Any:
    """Loop as `jax.lax.while_loop` does, for a step that is several compiled programs."""
    while goes_on(carried):
        carried = step(carried)
    return carried


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _start(strategy: Beam | Sampling, capacity: int, dtype: Float, first: jax.Array) -> _Progress:
    rows, width = len(first) // strategy.width, strategy.width
    nothing = jnp.full(rows, -jnp.inf, dtype)
    tokens = jnp.full((rows, width, capacity), -1, jnp.int32)
    scores = jnp.tile(jnp.where(strategy.start(), 0, -jnp.inf).astype(dtype), (rows, 1))
    hypotheses = Hypotheses(tokens, scores, jnp.zeros((rows, width), bool), nothing, nothing)
    return _Progress(jnp.int32(0), first, hypotheses, jnp.bool_(True))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _extend(
    strategy: Beam | Sampling,
    ends: tuple[int, ...],
    progress: _Progress,
    next_logs: jax.Array,
    limits: jax.Array,
    key: jax.Array,
) -> tuple[_Progress, jax.Array]:
    """Extend the hypotheses by one token. Also return the row of each new one's parent."""
    time, _, old, _ = progress
    (rows, width), count = old.finished.shape, next_logs.shape[-1]
    row = jnp.arange(rows)[:, None]

    def is_stopped(time: jax.Array, hypotheses: Hypotheses) -> jax.Array:
        is_empty = hypotheses.log_probability == -jnp.inf
        return hypotheses.finished | (time >= limits)[:, None] | is_empty

    stopped = is_stopped(time, old)
    stay = jnp.where(jnp.arange(count) == 0, 0, -jnp.inf).astype(next_logs.dtype)
    next_logs = jnp.where(
        stopped[..., None], stay[None, None], next_logs.reshape(rows, width, count)
    )
    chosen, pruned = strategy.choose(old.log_probability, next_logs, jax.random.fold_in(key, time))
    parent, token = jnp.divmod(chosen.astype(jnp.int32), count)
    stays, is_end = stopped[row, parent], jnp.isin(token, jnp.array(ends, jnp.int32))
    new = Hypotheses(
        old.tokens[row, parent].at[:, :, time].set(jnp.where(stays | is_end, -1, token)),
        old.log_probability[row, parent] + next_logs[row, parent, token],
        jnp.where(stays, old.finished[row, parent], is_end),
        jnp.logaddexp(old.dropped, jax.nn.logsumexp(pruned, axis=1)),
        jnp.maximum(old.best_dropped, pruned.max(axis=1)),
    )
    goes_on = ~is_stopped(time + 1, new).all()
    return _Progress(time + 1, token.ravel(), new, goes_on), (row * width + parent).ravel()


@jax.jit
def take_rows(state: Value, rows: jax.Array) -> Value:
    return jax.tree.map(lambda leaf: leaf[rows], state)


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
    """Encode the sources of an encoder–decoder and unfold its decoder, as one compiled program."""
    (encoder, one_step), count = networks, len(limits) * strategy.width
    encoded = forward(encoder, sources, len(limits), dtype)
    start, context = jax.tree.map(lambda leaf: jnp.repeat(leaf, strategy.width, axis=0), encoded)

    def step(state: Value, last: jax.Array) -> Value:
        return forward(one_step, (state, last, context), count, dtype)

    decoder = Decoder(step, take_rows, start, jnp.full(count, END, jnp.int32), (END,))
    return unfold(strategy, capacity, dtype, decoder, limits, key)
