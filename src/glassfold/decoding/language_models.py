"""A language model as a decoder: it reads a prompt, and then one token at each step."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from glassfold.core.batches.packing import pack, size
from glassfold.core.batches.padding import bucket, example, power_of_two, take
from glassfold.core.combinators import Map, Named, chain
from glassfold.core.forking import served_after_fork
from glassfold.core.precision import computing_in
from glassfold.core.primitives.weighted import precision_of
from glassfold.core.recursion import cache_per_network
from glassfold.core.semantics.large import stages
from glassfold.core.semantics.running import forward
from glassfold.core.term import Network
from glassfold.core.types import Seq, Token, expect_seq
from glassfold.core.values import Padded, Value
from glassfold.decoding.beam_search import Decoder, take_rows
from glassfold.decoding.cache import LooksAhead, Memory, Stage, enlarged
from glassfold.errors import GlassfoldError
from glassfold.layers.causal_transformer import context_length, end_tokens
from glassfold.ndarrays import Floats, Ints

Tokens = NDArray[np.int32]
_MOST_ROWS, _MOST_CACHED = 32, 2**28  # in a batch; the second counts the numbers in its caches
_PLACES_AT_ONCE = 256  # of prompts: enough for a product of matrices to reach its full speed
_WORTH_SHARING = 64  # tokens that need not be read again
_ROOM_AT_FIRST = 128  # for new tokens. A text often ends early, and a step reads the whole cache


class _State(NamedTuple):
    memories: list[Memory]  # for each stage; or, where there can be no cache,
    tokens: Value  # all the tokens so far
    seen: jax.Array | None  # for a penalty, which tokens each row has had
    lengths: Tokens  # on the host, so that a step need not wait to learn when a cache is full
    capacity: int


@final
class LanguageModel:
    """Runs a language model on a few tokens at a time.

    Its `body` mixes positions, and its `head` is the last layers, which need run only where logits
    are wanted. If the body may look ahead, as when it is patched at its last position, there is no
    cache and each step runs it on all the tokens.
    """

    def __init__(self, net: Network) -> None:
        token = expect_seq(net.dom).item
        assert isinstance(token, Token)
        self.token, self.dtype = token, precision_of(net)
        self.ends, self.longest = end_tokens(net), context_length(net)
        layers = [stage for _, stage in stages(net)] or [*net.layers]
        cut = 1 + max((i for i, each in enumerate(layers) if not _is_map(each)), default=0)
        # A copy of each, since a cached value must not keep its own network alive.
        body = [replace(layer) for layer in layers[:cut]]
        self._body, self._head = chain(*body), Stage(chain(*layers[cut:], dom=body[-1].cod))
        try:
            self._stages = [*map(Stage, body if stages(net) else [self._body])]
        except LooksAhead:
            self._stages = []

    def prompts(self, sources: Value) -> list[Tokens]:
        """Check a batch of prompts, and return the tokens of each."""
        store = pack(Seq(self.token), sources, self.dtype)
        prompts = [np.asarray(example(take(store, np.array([i])), 0)) for i in range(size(store))]
        for number, prompt in enumerate(prompts):
            if not 0 < len(prompt) <= (self.longest or len(prompt)):
                most = f"from 1 to {self.longest:,}" if self.longest else "at least 1"
                raise GlassfoldError(
                    f"The prompt at index {number} has {len(prompt):,} tokens, and this language "
                    f"model needs {most}."
                )
        return prompts

    def room_after(self, prompts: Sequence[Tokens]) -> Tokens:
        """Return how many tokens can be written after each prompt. The last need not be read."""
        longest = self.longest or np.iinfo(np.int32).max
        return np.array([longest - len(prompt) + 1 for prompt in prompts], np.int32)

    def batches(
        self, prompts: Sequence[Tokens], width: int, steps: int
    ) -> Iterator[tuple[Ints, Ints]]:
        """Yield the indices of prompts of like length, and those repeated to a usual number."""
        order = np.argsort([-len(prompt) for prompt in prompts], kind="stable")
        cached = max(1, sum(stage.cached_numbers for stage in self._stages))
        while len(order):
            length = len(prompts[order[0]])
            most = max(1, min(_MOST_ROWS, _MOST_CACHED // (cached * (length + steps))) // width)
            # Padding a prompt to twice its length is about as slow as writing apart from it.
            alike = sum(2 * len(prompts[row]) + steps + 16 >= length for row in order[:most])
            rows, order = order[:alike], order[alike:]
            yield rows, np.resize(rows, min(most, power_of_two(alike), -(-alike // 8) * 8))

    def decoder(
        self, prompts: Sequence[Tokens], width: int, steps: int, penalty: float | None
    ) -> Decoder:
        """Read all of each prompt but its last token, and copy the state for `width` hypotheses."""
        length = max(map(len, prompts)) + min(steps, _ROOM_AT_FIRST) - 1
        starts = [prompt[:-1] for prompt in prompts]
        shared = _shared_length(starts)  # as of a chat's system message, which is read once
        if shared * (len(prompts) - 1) >= _WORTH_SHARING:
            state = self._after(self._empty(1, length), [starts[0][:shared]])
            state = _take(state, np.zeros(len(prompts), np.int32))
            state = self._after(state, [start[shared:] for start in starts])
        else:
            state = self._after(self._empty(len(prompts), length), starts)
        if penalty not in (None, 1):
            seen = np.zeros((len(prompts), self.token.count), bool)
            for row, prompt in enumerate(prompts):
                seen[row, prompt] = True
            state = state._replace(seen=jnp.asarray(seen))
        copies = np.repeat(np.arange(len(prompts), dtype=np.int32), width)
        first = jnp.asarray(np.array([prompt[-1] for prompt in prompts], np.int32)[copies])
        step = functools.partial(self._step, penalty=float(penalty or 1))
        return Decoder(step, _take, _take(state, copies) if width > 1 else state, first, self.ends)

    def log_probabilities(self, texts: Sequence[Tokens]) -> list[Floats]:
        """Return the log-probability of each token but the first, given those before it."""
        results: dict[int, Floats] = {}
        for rows, filled in self.batches(texts, 1, 0):
            inputs, following = ([texts[i][part] for i in filled] for part in np.s_[:-1, 1:])
            state, logs = self._empty(len(filled), max(map(len, inputs))), []
            most = None if self._stages else state.capacity
            for piece, wanted in zip(_pieces(inputs, most), _pieces(following, most), strict=True):
                state, hidden = self._read(state, piece)
                logs.append(_picked(self._logits(hidden), wanted.values))
            each = np.concatenate(logs, axis=1)
            results |= {row: each[i, : len(inputs[i])] for i, row in enumerate(rows)}
        return [results[row] for row in range(len(texts))]

    def _empty(self, rows: int, length: int) -> _State:
        capacity = _rounded(length, least=64, step=256)
        memories = [stage.empty(rows, capacity, self.dtype) for stage in self._stages]
        tokens = None if self._stages else np.zeros((rows, capacity), np.int32)
        return _State(memories, tokens, None, np.zeros(rows, np.int32), capacity)

    def _after(self, state: _State, texts: Sequence[Tokens]) -> _State:
        for piece in _pieces(texts):
            state = self._read(state, piece)[0] if self._stages else _kept(state, piece)
        return state

    def _read(self, state: _State, x: Padded) -> tuple[_State, Padded]:
        """Read the next tokens of each row. Return the body's values there, or with no cache at
        every position."""
        if not self._stages:
            state = _kept(state, x)
            whole = Padded(state.tokens[:, : bucket(state.lengths.max())], state.lengths)
            return state, forward(self._body, whole, len(state.lengths), self.dtype)
        read, memories = jnp.asarray(state.lengths), []
        lengths = state.lengths + (1 if x.lengths is None else x.lengths)
        for stage, memory in zip(self._stages, state.memories, strict=True):
            x, memory = stage.advance(x, memory, read, self.dtype)
            memories.append(memory)
        return state._replace(memories=memories, lengths=lengths), x

    def _logits(self, hidden: Padded) -> jax.Array:
        read = np.zeros(len(jax.tree.leaves(hidden)[0]), np.int32)
        return self._head.advance(hidden, Memory([], []), read, self.dtype)[0].values

    def _step(self, state: _State, last: jax.Array, penalty: float) -> tuple[_State, jax.Array]:
        if state.lengths.max() == state.capacity:
            state = _enlarged(state, _rounded(state.capacity * 3 // 2, least=64, step=256))
        state, hidden = self._read(state, Padded(np.asarray(last)[:, None]))
        if not self._stages:
            at = np.arange(len(last)), state.lengths - 1
            hidden = Padded(jax.tree.map(lambda leaf: leaf[at][:, None], hidden.values))
        logs, seen = _penalised(self._logits(hidden), state.seen, last, penalty)
        return state._replace(seen=seen), logs


language_model = cache_per_network(LanguageModel)


@served_after_fork
def token_log_probabilities(net: Network, texts: Sequence[Tokens]) -> list[Floats]:
    """Return, for each text of two tokens or more, the log-probability of all but its first."""
    with computing_in(precision_of(net), net):
        return language_model(net).log_probabilities(texts)


def _is_map(layer: Network) -> bool:
    return isinstance(layer.body if isinstance(layer, Named) else layer, Map)


def _shared_length(texts: Sequence[Tokens]) -> int:
    """Return how many tokens all the texts begin with alike."""
    shortest = min(map(len, texts))
    starts = np.stack([text[:shortest] for text in texts])
    return int(np.cumprod((starts == starts[0]).all(axis=0)).sum())


def _rounded(length: int, least: int, step: int) -> int:
    """Round a length up to a power of two, or past `step` to a multiple of that."""
    return max(least, power_of_two(length)) if length <= step else -(-int(length) // step) * step


def _pieces(texts: Sequence[Tokens], most: int | None = None) -> Iterator[Padded]:
    """Yield a batch of texts in consecutive pieces, each padded to one of a few lengths."""
    most = most or max(8, 2 * _PLACES_AT_ONCE // power_of_two(len(texts) + 1))
    for start in range(0, max(map(len, texts)), most):
        parts = [text[start : start + most] for text in texts]
        lengths = np.array([*map(len, parts)], np.int32)
        values = np.zeros((len(texts), min(most, _rounded(lengths.max(), 8, 16))), np.int32)
        for row, part in enumerate(parts):
            values[row, : len(part)] = part
        yield Padded(values, lengths)


def _kept(state: _State, x: Padded) -> _State:
    """Add tokens to a state that has no cache."""
    tokens, counts = (
        state.tokens.copy(),
        np.broadcast_to(1 if x.lengths is None else x.lengths, len(x.values)),
    )
    for row, (start, count) in enumerate(zip(state.lengths, counts, strict=True)):
        tokens[row, start : start + count] = x.values[row, :count]
    return state._replace(tokens=tokens, lengths=(state.lengths + counts).astype(np.int32))


def _enlarged(state: _State, capacity: int) -> _State:
    more = (0, 0), (0, capacity - state.capacity)
    tokens = None if state.tokens is None else np.pad(state.tokens, more)
    memories = [enlarged(memory, capacity) for memory in state.memories]
    return state._replace(memories=memories, tokens=tokens, capacity=capacity)


def _take(state: _State, rows: jax.Array | Ints) -> _State:
    rows = np.asarray(rows)
    memories = [take_rows(memory, rows) for memory in state.memories]
    tokens = None if state.tokens is None else state.tokens[rows]
    return _State(
        memories, tokens, take_rows(state.seen, rows), state.lengths[rows], state.capacity
    )


@functools.partial(jax.jit, static_argnames="penalty")
def _penalised(
    logits: jax.Array, seen: jax.Array | None, last: jax.Array, penalty: float
) -> tuple[jax.Array, jax.Array | None]:
    """Return the log-probabilities after a repetition penalty, and the tokens seen by now."""
    logits = logits[:, 0]
    if seen is not None:
        seen = seen.at[jnp.arange(len(last)), last].set(True)
        logits = jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)
    return jax.nn.log_softmax(logits), seen


@jax.jit
def _picked(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    chosen = jnp.take_along_axis(logits, tokens[..., None], axis=-1)[..., 0]
    return chosen - jax.nn.logsumexp(logits, axis=-1)
