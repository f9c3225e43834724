"""`gf.decode` turns sources into sentences: exactly, by beam search, greedily or by sampling."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import jax
import numpy as np
from numpy.typing import NDArray

from glassfold.core.batches.packing import pack, size
from glassfold.core.batches.padding import bucket, chunks, example, take
from glassfold.core.forking import served_after_fork
from glassfold.core.precision import computing_in
from glassfold.core.primitives.weighted import precision_of
from glassfold.core.term import Network
from glassfold.core.values import Value
from glassfold.decoding.beam_search import (
    Beam,
    Decoder,
    Hypotheses,
    Sampling,
    python_loop,
    search,
    unfold,
)
from glassfold.decoding.dist import MOST_OUTCOMES, Dist
from glassfold.decoding.language_models import language_model
from glassfold.decoding.parts import one_step, output_token, parts_of
from glassfold.errors import GlassfoldError, choose, whole_number
from glassfold.layers.causal_transformer import is_language_model
from glassfold.layers.encoder_decoder import END, NAME
from glassfold.ndarrays import Ints

_HYPOTHESES_PER_CALL = 512
_LEAST_CAPACITY = 64  # tokens. Spare room costs a search little, and saves it a compilation
_ROUNDING = 1e-4  # the allowance for rounding in a log-probability, for each token


class Sentence(NamedTuple):
    """One decoded sentence, without its end token. It is unfinished if it hit the step limit."""

    tokens: tuple[int, ...]
    finished: bool
    log_probability: float

    @property
    def probability(self) -> float:
        return math.exp(self.log_probability)


@final
@dataclass(frozen=True)
class Decoding:
    """The sentences decoded from one input (source), each with its probability under the model."""

    sentences: list[Sentence]  # the likeliest first; samples stay in the order of their draws
    dropped: float  # the probability of all the outcomes that are not here
    is_optimal: bool  # whether `best` is provably the likeliest sentence of all, of any length

    @property
    def best(self) -> Sentence:
        return max(self.sentences, key=lambda sentence: sentence.log_probability)

    @property
    def distribution(self) -> Dist[tuple[tuple[int, ...], bool]]:
        """The distribution over the decoded sentences alone, with their probabilities renormalised.

        Each outcome is a pair: a sentence's tokens, and whether it reached its end token.
        """
        distinct = dict.fromkeys(self.sentences)  # but different end tokens add up
        return Dist.from_logs(((s.tokens, s.finished), s.log_probability) for s in distinct)


@served_after_fork
def decode(
    net: Network,
    sources: Value,
    *,
    strategy: str = "beam",
    steps: int | Sequence[int] = 50,
    width: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int = 0,
) -> list[Decoding]:
    """Decode a batch of sources with an encoder–decoder, or continue prompts with a language model.

    - "exact" gives every outcome, and is refused if there are more than 100,000.
    - "beam" keeps the `width` likeliest hypotheses at each step.
    - "greedy" takes the likeliest token at each step.
    - "sample" draws `width` sentences.

    Args:
        net: A network from `gf.bahdanau` or `gf.encoder_decoder`, or a language model: one from
            `Seq(Token(n))` to `Seq(Array(n))`, the logits of the token after each.
        sources: A batch of inputs for its encoder, or of prompts, such as a list of lists of
            tokens. A sentence does not repeat its prompt.
        strategy: One of the four above. An option that it does not use is refused.
        steps: The most tokens in a sentence, counting its end token, or a limit for each source. A
            sentence that is cut there, or at a language model's last position, is unfinished.
        width: The number of hypotheses in a beam, by default 5, or of samples, by default 1.
        temperature: In sampling, it divides the logits, so below 1 it favours likely tokens.
        top_k, top_p: In sampling, after the temperature, `top_k` keeps that many tokens, and
            `top_p` the fewest that have that much probability.
        repetition_penalty: For a language model, what to divide the positive logits of tokens
            that have come already by, and to multiply the negative ones by (Keskar et al., 2019).
        seed: The seed of the samples.

    Returns:
        A list with a result for each source. Its `sentences` are those found, and `best` is the
        likeliest of them; each has `tokens`, without the end token, `finished`, `probability` and
        `log_probability`. `dropped` is the probability of all the other outcomes, and `is_optimal`
        says whether `best` is provably the likeliest sentence of any length.

    Example:
        >>> encoder = gf.graph(lambda source: (source, source))
        >>> architecture = gf.encoder_decoder(encoder, gf.one_hot(), gf.rnn(1), gf.identity())
        >>> net = architecture.init((gf.Array(1), gf.Seq(gf.Token(2))))
        >>> (result,) = gf.decode(net, [[0.5]], strategy="exact", steps=2)
        >>> sorted((s.tokens, s.finished) for s in result.sentences)
        [((), True), ((1,), True), ((1, 1), False)]
        >>> round(sum(s.probability for s in result.sentences), 4)
        1.0
    """
    chosen = _strategy(strategy, width, temperature, top_k, top_p)
    seed = whole_number("seed", seed, least=0)
    if isinstance(net, Network) and is_language_model(net):
        return _continue(net, sources, chosen, steps, seed, repetition_penalty)
    if not isinstance(net, Network) or net.label != NAME:
        raise GlassfoldError(
            "The network must come from gf.bahdanau or gf.encoder_decoder, or be a language model, "
            "from Seq(Token(n)) to Seq(Array(n)). The one given is neither."
        )
    if repetition_penalty is not None:
        raise GlassfoldError("repetition_penalty is for a language model. Leave it out.")
    networks, dtype = (parts_of(net).encoder, one_step(net)), precision_of(net)
    with computing_in(dtype, net, sources):
        store = pack(networks[0].dom, sources, dtype)
        limits, decodings = _limits(steps, size(store)), dict[int, Decoding]()
        if chosen is None:
            _check_size(output_token(net).count, 1, int(limits.max(initial=0)))
            each = (example(take(store, np.array([row])), 0) for row in range(len(limits)))
            return [_translate_exactly(*networks, *pair) for pair in zip(each, limits, strict=True)]
        most = max(1, _HYPOTHESES_PER_CALL // chosen.width)
        for rows, filled, x in chunks(store, len(limits), most):
            key = jax.random.fold_in(jax.random.key(seed), len(decodings))
            capacity = _capacity(limits[filled])
            ends = search(chosen, capacity, dtype, networks, x, limits[filled], key)
            decodings |= _decodings(rows, ends, chosen)
    return [decodings[row] for row in range(len(limits))]


def _continue(
    net: Network,
    sources: Value,
    strategy: Beam | Sampling | None,
    steps: int | Sequence[int],
    seed: int,
    penalty: float | None,
) -> list[Decoding]:
    """Decode with a language model, whose sources are prompts."""
    if penalty is not None and not 0 < penalty < math.inf:
        raise GlassfoldError(f"repetition_penalty must be above 0, not {penalty}.")
    dtype, decodings = precision_of(net), dict[int, Decoding]()
    with computing_in(dtype, net, sources):
        model = language_model(net)
        prompts = model.prompts(sources)
        limits = np.minimum(_limits(steps, len(prompts)), model.room_after(prompts))
        if strategy is None:
            _check_size(model.token.count, len(model.ends), int(limits.max(initial=0)))
            each = zip(prompts, limits, strict=True)
            return [_continue_exactly(model.decoder([p], 1, n, penalty), n) for p, n in each]
        for rows, filled in model.batches(prompts, strategy.width, int(limits.max(initial=0))):
            key, most = jax.random.fold_in(jax.random.key(seed), len(decodings)), limits[filled]
            decoder = model.decoder(
                [prompts[i] for i in filled], strategy.width, most.max(), penalty
            )
            ends = unfold(strategy, _capacity(most), dtype, decoder, most, key, python_loop)
            decodings |= _decodings(rows, ends, strategy)
    return [decodings[row] for row in range(len(limits))]


def _capacity(limits: NDArray[np.int32]) -> int:
    return bucket(max(limits.max(), _LEAST_CAPACITY))


def _translate_exactly(encoder: Network, step: Network, source: Value, limit: int) -> Decoding:
    first, context = encoder(source)
    return _decode_exactly(lambda state, last: step(state, last, context), first, END, [END], limit)


def _continue_exactly(decoder: Decoder, limit: int) -> Decoding:
    def step(state: Value, last: int) -> tuple[Value, Value]:
        copy = decoder.take(state, np.zeros(1, np.int32))  # since a step uses up its state
        new, logs = decoder.step(copy, np.array([last], np.int32))
        return new, np.asarray(logs)[0]

    return _decode_exactly(step, decoder.state, int(decoder.first[0]), decoder.ends, limit)


def _decode_exactly(
    step: Callable[[Value, int], Value], state: Value, first: int, ends: Sequence[int], limit: int
) -> Decoding:
    """List every possible output sentence with its probability, by Esteves's monadic unfold.

    A sentence stops at an end token or at the step limit.
    """

    def grow(seed: tuple[int, "_OpaqueState", int]) -> Dist[Any]:
        left, state, last = seed
        if not left or (last in ends and left < limit):
            return Dist.unit(None)
        new, logs = step(state.value, last)
        moves, following = enumerate(_check_not_nan(np.asarray(logs)).tolist()), _OpaqueState(new)
        return Dist.from_logs(((token, (left - 1, following, token)), log) for token, log in moves)

    outcomes = Dist.unfold(grow, (int(limit), _OpaqueState(state), first))
    sentences = [
        Sentence(
            tokens[:-1] if tokens[-1] in ends else tokens,
            tokens[-1] in ends,
            outcomes.log_probability(tokens),
        )
        for tokens, _ in outcomes.most_likely()
    ]
    return Decoding(sentences, 0.0, _is_optimal(sentences, -math.inf))


@final
@dataclass(frozen=True, eq=False)
class _OpaqueState:
    """Wraps a decoder's state so that `Dist` tells outcomes apart by their tokens alone."""

    value: Value


def _decodings(rows: Ints, ends: Hypotheses, strategy: Beam | Sampling) -> dict[int, Decoding]:
    ends = jax.device_get(ends)
    each = (Hypotheses(*(part[i] for part in ends)) for i in range(len(rows)))
    return {row: _decoding(one, strategy) for row, one in zip(rows, each, strict=True)}


def _decoding(ends: Hypotheses, strategy: Beam | Sampling) -> Decoding:
    """Turn the final candidates of a search into the decoded sentences for one source."""
    logs = _check_not_nan(np.asarray(ends.log_probability)).tolist()
    sentences = [
        Sentence(tuple(tokens[tokens >= 0].tolist()), bool(finished), log)
        for tokens, finished, log in zip(ends.tokens, ends.finished, logs, strict=True)
        if log > -math.inf
    ]
    if isinstance(strategy, Beam):
        return Decoding(
            sentences, math.exp(ends.dropped), _is_optimal(sentences, float(ends.best_dropped))
        )
    distinct = {(s.tokens, s.finished): s for s in sentences}
    dropped = max(0.0, 1 - sum(s.probability for s in distinct.values()))
    return Decoding(sentences, dropped, _is_optimal([*distinct.values()], math.log(dropped + 1e-5)))


def _is_optimal(sentences: list[Sentence], best_dropped: float) -> bool:
    """Return whether the best sentence is provably likelier than any other, found or not.

    A prefix is likelier than any sentence that it begins, so the best pruned prefix bounds all the
    sentences that were not found.
    """
    best, *others = sorted(sentences, key=lambda sentence: -sentence.log_probability)
    rival = max([best_dropped, *(sentence.log_probability for sentence in others[:1])])
    return best.finished and best.log_probability > rival + _ROUNDING * (len(best.tokens) + 1)


def _check_not_nan(logs: np.ndarray) -> np.ndarray:
    if np.isnan(logs).any() or logs.max() == -np.inf:
        raise GlassfoldError(
            "The network gives NaN, so it cannot be decoded. Check its weights and the sources "
            "for NaN or infinite values."
        )
    return logs


def _limits(steps: Any, count: int) -> NDArray[np.int32]:
    each = [steps] * count if np.ndim(steps) == 0 else list(steps)
    if len(each) != count:
        raise GlassfoldError(
            f"There are {count} sources, but {len(each)} step limits. Give steps= one number, or "
            "one for each source."
        )
    return np.array([whole_number("steps", limit) for limit in each], np.int32)


def _check_size(vocabulary: int, ends: int, steps: int) -> None:
    outcomes = going = 1
    for _ in range(min(steps, MOST_OUTCOMES)):
        outcomes += going * (vocabulary - 1)
        going *= vocabulary - ends
        if outcomes > MOST_OUTCOMES:
            raise GlassfoldError(
                f"Exact decoding lists every sentence, and {vocabulary:,} tokens over {steps} "
                f"steps make more than the limit of {MOST_OUTCOMES:,}. Use fewer steps, or a beam."
            )


def _strategy(
    name: str, width: int | None, temperature: float | None, top_k: int | None, top_p: float | None
) -> Beam | Sampling | None:
    """Check the options, and return the search strategy, or None for exact decoding."""
    options = {"width": width, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    reads = {"exact": [], "beam": ["width"], "greedy": [], "sample": list(options)}
    for option, value in options.items():
        if option not in choose("strategy", name, reads) and value is not None:
            raise GlassfoldError(f"{option} does not apply to the strategy {name!r}. Leave it out.")
    width = (5 if name == "beam" else 1) if width is None else whole_number("width", width)
    if name != "sample":
        return None if name == "exact" else Beam(width)
    if temperature is not None and not 0 < temperature < math.inf:
        raise GlassfoldError('temperature must be above 0. For 0, use the strategy "greedy".')
    if top_p is not None and not 0 < top_p <= 1:
        raise GlassfoldError(f"top_p must be above 0 and at most 1, not {top_p}.")
    top_k = None if top_k is None else whole_number("top_k", top_k)
    return Sampling(width, float(temperature or 1), top_k, top_p)
