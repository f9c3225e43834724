"""`gf.decode` turns sources into sentences: exactly, by beam search, greedily or by sampling."""

import math
from collections.abc import Sequence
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
from glassfold.decoding.beam_search import Beam, Hypotheses, Sampling, search
from glassfold.decoding.dist import MOST_OUTCOMES, Dist
from glassfold.decoding.parts import one_step, output_token, parts_of
from glassfold.errors import GlassfoldError, choose, whole_number
from glassfold.layers.encoder_decoder import END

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
        return Dist.from_logs({(s.tokens, s.finished): s.log_probability for s in self.sentences})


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
    seed: int = 0,
) -> list[Decoding]:
    """Decode a batch of sources with an encoder–decoder. `steps` is a limit, or one for each.

    - "exact" gives every outcome, and is refused if there are more than 100,000.
    - "beam" keeps the `width` likeliest hypotheses at each step.
    - "greedy" takes the likeliest token at each step.
    - "sample" draws `width` sentences.

    Args:
        net: A network from `gf.bahdanau` or `gf.encoder_decoder`.
        sources: A batch of inputs for its encoder, such as a list of lists of tokens.
        strategy: One of the four above. An option that it does not use is refused.
        steps: The most tokens in a sentence, counting its end token. A sentence that is cut there
            is unfinished.
        width: The number of hypotheses in a beam, by default 5, or of samples, by default 1.
        temperature: In sampling, it divides the logits, so below 1 it favours likely tokens.
        top_k, top_p: In sampling, after the temperature, `top_k` keeps that many tokens, and
            `top_p` the fewest that have that much probability.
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
    networks, dtype = (parts_of(net).encoder, one_step(net)), precision_of(net)
    with computing_in(dtype, net, sources):
        store = pack(networks[0].dom, sources, dtype)
        limits, decodings = _limits(steps, size(store)), dict[int, Decoding]()
        if chosen is None:
            _check_size(output_token(net).count, int(limits.max(initial=0)))
            each = (example(take(store, np.array([row])), 0) for row in range(len(limits)))
            return [_decode_exactly(*networks, *pair) for pair in zip(each, limits, strict=True)]
        key = jax.random.key(whole_number("seed", seed, least=0))
        most = max(1, _HYPOTHESES_PER_CALL // chosen.width)
        for rows, filled, x in chunks(store, len(limits), most):
            capacity = bucket(max(limits[filled].max(), _LEAST_CAPACITY))
            chunk_key = jax.random.fold_in(key, len(decodings))
            ends = jax.device_get(
                search(chosen, capacity, dtype, networks, x, limits[filled], chunk_key)
            )
            for i, row in enumerate(rows):
                decodings[row] = _decoding(Hypotheses(*(part[i] for part in ends)), chosen)
    return [decodings[row] for row in range(len(limits))]


def _decode_exactly(encoder: Network, step: Network, source: Value, limit: int) -> Decoding:
    """List every possible output sentence with its probability, by Esteves's monadic unfold.

    A sentence stops at the end token or at the step limit.
    """
    first, context = encoder(source)

    def grow(seed: tuple[int, "_OpaqueState", int]) -> Dist[Any]:
        left, state, last = seed
        if not left or (last == END and left < limit):
            return Dist.unit(None)
        new, logs = step(state.value, last, context)
        moves, following = enumerate(_check_not_nan(np.asarray(logs)).tolist()), _OpaqueState(new)
        return Dist.from_logs(((token, (left - 1, following, token)), log) for token, log in moves)

    outcomes = Dist.unfold(grow, (int(limit), _OpaqueState(first), END))
    sentences = [
        Sentence(
            tokens[:-1] if tokens[-1] == END else tokens,
            tokens[-1] == END,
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


def _decoding(ends: Hypotheses, strategy: Beam | Sampling) -> Decoding:
    """Turn the final candidates of a search into the decoded sentences for one source."""
    logs = _check_not_nan(np.asarray(ends.log_probability)).tolist()
    sentences = [
        Sentence(tuple(tokens[tokens != END].tolist()), bool(finished), log)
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


def _check_size(vocabulary: int, steps: int) -> None:
    outcomes = going = 1
    for _ in range(min(steps, MOST_OUTCOMES)):
        going *= vocabulary - 1
        outcomes += going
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
