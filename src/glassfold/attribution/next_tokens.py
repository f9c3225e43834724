"""DeepLIFT through a language model, of the log-probabilities of chosen tokens at chosen positions.

The network reads tokens, and gives the logits of the next token at each position. Its last layer
is run only at the positions that are scored.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import numpy as np

from glassfold.attribution.backward import Backward, floats_of, relevance, with_floats
from glassfold.attribution.blends import Blend, amount
from glassfold.attribution.deeplift import BaselineAndInput, DeepLift
from glassfold.attribution.stagewise import Sinks, Stages, Stagewise
from glassfold.core.batches.padding import power_of_two
from glassfold.core.combinators import Chain, Frozen, Map, Named, Scan, chain
from glassfold.core.paths import PATCH, Path
from glassfold.core.precision import DOUBLE, Float, computing_in
from glassfold.core.primitives.families import Rows
from glassfold.core.primitives.nonlinear import Softmax
from glassfold.core.primitives.weighted import Dense, precision_of
from glassfold.core.recursion import cache_per_network, nodes
from glassfold.core.semantics.compiling import program
from glassfold.core.semantics.large import stages
from glassfold.core.semantics.running import forward, forward_rule
from glassfold.core.semantics.walk import Scope, walk
from glassfold.core.semantics.xla_options import for_gradients, for_short_work
from glassfold.core.term import Network
from glassfold.core.types import Seq
from glassfold.core.values import Numeric, Padded, Value
from glassfold.deferred import jax, jnp
from glassfold.ndarrays import Floats, Ints

_SCORED_AT_ONCE = 64  # tokens, each of which needs the logits of the whole vocabulary
_FEWEST_AT_ONCE = 4  # since XLA adds up the product of one row in an order that loses small terms


class TokenTarget(NamedTuple):
    """What is explained in each row: `Σ weights · log p(tokens | the input up to positions)`.

    Each array is rows × terms. A term with a weight of 0 is padding.
    """

    positions: Ints
    tokens: Ints
    weights: Floats
    logits: bool = False  # whether logits stand in place of the log-probabilities

    @property
    def needs_softmax(self) -> bool:
        """It is not needed where the weights at a position add up to 0, since it then cancels."""
        positions = np.asarray(self.positions)
        together = positions[:, :, None] == positions[:, None]
        return not self.logits and bool((together * np.asarray(self.weights)[:, None]).sum(2).any())


class Tap(NamedTuple):
    """One place inside a network: both runs' values there, and DeepLIFT's multipliers."""

    baseline: Value
    point: Value
    multiplier: Value

    @property
    def relevance(self) -> Value:
        def score(b: Floats, x: Floats, multiplier: Floats) -> Floats:
            return multiplier * (x - b) if x.dtype.kind == "f" else x

        return jax.tree.map(score, *self)


@final
@dataclass(frozen=True)
class Runs:
    """The result of one pass, for each row of a batch."""

    output: Floats
    baseline_output: Floats  # NaN for a method that takes no baseline
    scores: Floats  # rows × tokens
    inner: dict[str, Tap]
    absorbed: Floats  # by biases, under LRP


def score_tokens(
    net: Network,
    x: Ints,
    baseline: Ints,
    target: TokenTarget,
    *,
    places: Collection[str] = (),
    method: Backward | None = None,
    shares: Floats | None = None,
) -> Runs:
    """Share out the difference in `target` between two batches of rows × tokens, by DeepLIFT.

    Rows are padded on the right with any token, past their last scored position. `places` are
    inner values to record, as in `Stagewise`, anywhere before the last layer. With `shares`, each
    row's input lies that share of the way from the baseline's embeddings to those of `x`.
    """
    method, dtype = method or DeepLift(), precision_of(net)
    with computing_in(dtype):
        ends = (
            Padded(each, needed_lengths(net, target)) for each in _ends(x, baseline, shares, dtype)
        )
        start = method.start(net.dom, *ends)
        run = Stagewise(method, split_head(net)[0], start, Rows(len(x), dtype), places)
        (output, baseline_output, absorbed), seed = _from_head(method, net, run.output, target)
        at_input, sinks, inner = jax.device_get(run.pull(seed))
    scores = relevance(method, net.dom, start, at_input).values
    taps = {place: tap_of(*both) for place, both in inner.items()}
    return Runs(output, baseline_output, np.asarray(scores), taps, sum(sinks.values(), absorbed))


def target_values(net: Network, x: Ints, target: TokenTarget) -> Floats:
    """Return the value of `target` for each row of tokens."""
    states, dtype = Padded(np.asarray(x, np.int32), needed_lengths(net, target)), precision_of(net)
    with computing_in(dtype):
        for _, stage in split_head(net)[0]:
            states = forward(stage, states, len(x), dtype)
    return values_from_states(net, states, target)


def values_from_states(net: Network, states: Padded, target: TokenTarget) -> Floats:
    """Return the value of `target` for each row, from the input of the network's last layer."""
    (head, softmax, dtype), totals = _precise(net, target), np.zeros(len(target.tokens))
    with computing_in(dtype):
        for rows, positions, tokens, weights in _terms(target):
            chosen = np.asarray(states.values)[rows, positions].astype(dtype)
            found = _head_forward(head, chosen, tokens, softmax)
            np.add.at(totals, rows, weights * np.asarray(found))
    return totals


def pull_back(part: Network, baseline: Value, point: Value, multipliers: Value) -> Value:
    """Carry multipliers from the output of a network to its input, given its input in both runs.

    `multipliers` has one more leading axis than a batch, so that many go back at once.
    """
    with computing_in(dtype := precision_of(part)):
        return jax.device_get(_pull_back(part, baseline, point, multipliers, dtype))


@program("dtype", tune=lambda **_: for_gradients())
def _pull_back(part: Network, b: Value, x: Value, multipliers: Value, dtype: Float) -> Value:
    method = DeepLift()
    scope = Scope(method.rule(part, {}), Rows(len(jax.tree.leaves(x)[0]), dtype))

    def point(x: Value) -> Value:
        return method.sides(part.cod, walk(part, method.start(part.dom, b, x), scope))[1]

    return jax.vmap(jax.vjp(point, x)[1])(multipliers)[0]


def tap_of(value: Value, cotangent: Value) -> Tap:
    def side(pairs: Value, name: str) -> Value:
        def pick(leaf: Any) -> Value:
            return amount(getattr(leaf, name)) if isinstance(leaf, BaselineAndInput) else leaf

        return jax.tree.map(pick, pairs, is_leaf=lambda leaf: isinstance(leaf, BaselineAndInput))

    point, multiplier = side(value, "point"), floats_of(side(cotangent, "point"))
    return Tap(side(value, "baseline"), point, with_floats(multiplier, point))


def split_head(net: Network) -> tuple[Stages, Network]:
    """Return the stages that run at every position, and the rest as a network of one position."""

    def unnamed(path: Path, part: Network) -> tuple[Path, Network]:
        if isinstance(part, Named | Frozen):
            return unnamed((*path, *part.parts), part.body)
        return path, part

    root, whole = unnamed((), net)
    layers = stages(net) or [((*root, i), layer) for i, layer in enumerate(whole.layers)]
    *body, (path, last) = (unnamed(*layer) for layer in layers) if len(layers) > 1 else [((), net)]
    if isinstance(last, Map) and isinstance(last.dom, Seq):
        return body, last.each
    assert isinstance(net.cod, Seq)
    return [*body, (path, last)], Chain((), net.cod.item)


def needed_lengths(net: Network, target: TokenTarget) -> Ints | None:
    """Return where each row ends, if the network may read past a position, as a patch can."""
    if not _may_read_ahead(net):
        return None
    scored = np.where(np.asarray(target.weights) != 0, target.positions, 0)
    lengths: Ints = scored.max(1).astype(np.int32) + 1
    return lengths


@cache_per_network
def _may_read_ahead(net: Network) -> bool:
    return any(
        PATCH in path or (isinstance(node, Scan) and node.reverse) for path, node in nodes(net)
    )


def _ends(x: Ints, baseline: Ints, shares: Floats | None, dtype: Float) -> Iterator[Blend]:
    """Yield the baseline and the input, as blends of their tokens."""
    tokens: Any = [np.asarray(each, np.int32) for each in (x, baseline)]
    for share in (0, 1 if shares is None else shares[:, None]):
        presence: Any = np.full(tokens[0].shape, share, dtype)
        yield Blend(tokens[0], tokens[1], presence)


def _terms(target: TokenTarget) -> Iterator[tuple[Ints, Any, Ints, Floats]]:
    """Yield the rows, positions, tokens and weights of the target's terms, some at a time."""
    positions, tokens, weights = (np.asarray(each) for each in target[:3])
    rows, terms = np.nonzero(weights)
    size = min(_SCORED_AT_ONCE, power_of_two(max(_FEWEST_AT_ONCE, len(rows))))
    for first in range(0, len(rows), size):
        some = np.arange(first, first + size)
        at = rows.take(some, mode="clip"), terms.take(some, mode="clip")
        yield at[0], positions[at], tokens[at].astype(np.int32), weights[at] * (some < len(rows))


def _from_head(
    method: Backward, net: Network, states: Padded, target: TokenTarget
) -> tuple[Floats, Padded]:
    """Return the sums over terms of `_head_both_ways`, and the target's cotangent at `states`."""
    (head, softmax, dtype), values = _precise(net, target), jax.device_get(states.values)
    seed, totals = jax.tree.map(np.zeros_like, values), np.zeros((3, len(target.tokens)))
    for rows, positions, tokens, weights in _terms(target):
        chosen = jax.tree.map(lambda a, at=(rows, positions): a[at].astype(dtype), values)
        with computing_in(dtype):
            found = _head_both_ways(method, head, chosen, tokens, softmax, dtype)
        *outputs, back = jax.device_get(found)
        for total, output in zip(totals, outputs, strict=True):
            np.add.at(total, rows, weights * output)
        for whole, part in zip(jax.tree.leaves(seed), jax.tree.leaves(back), strict=True):
            np.add.at(whole, (rows, positions), weights[:, None] * part)
    lengths = None if states.lengths is None else np.zeros(len(totals[0]), jax.dtypes.float0)
    return totals, Padded(seed, lengths)


def _precise(net: Network, target: TokenTarget) -> tuple[Network, bool, Float]:
    """Return the head to run, whether a softmax follows it, and the precision to run it in.

    Logits may all be near −100, where a float32 sum errs by 1e-4, which is more than the rest of
    the pass does. A few are cheap in float64, and under a softmax their common part can go.
    """
    head, dtype = split_head(net)[1], precision_of(net)
    if not target.needs_softmax:
        return head, False, DOUBLE
    with computing_in(dtype):
        return _centred(head) if isinstance(head, Dense) else head, True, dtype


@cache_per_network
@program(tune=lambda **_: for_short_work())
def _centred(unembedding: Any) -> Network:
    weight, bias = unembedding.effective()
    centred = weight - weight.mean(0, keepdims=True)
    return Dense(unembedding.dom, unembedding.double, unembedding.units, centred, bias)


def _for_tokens(head: Network, tokens: Numeric, softmax: bool) -> tuple[Network, Numeric]:
    """Return a network that gives the numbers for these tokens, and where each token's number is.

    Without the softmax, a dense head keeps only these tokens' rows.
    """
    if softmax:
        return chain(head, Softmax(head.cod, 0, True)), tokens
    if not isinstance(head, Dense):
        return head, tokens
    weight, bias = head.effective()
    bias = None if bias is None else bias[tokens]
    return Dense(head.dom, head.double, len(tokens), weight[tokens], bias), jnp.arange(len(tokens))


@program("softmax", tune=lambda **_: for_short_work())
def _head_forward(head: Network, states: Numeric, tokens: Numeric, softmax: bool) -> jax.Array:
    net, index = _for_tokens(head, tokens, softmax)
    ys = walk(net, states, Scope(forward_rule, Rows(len(tokens), states.dtype)))
    return jnp.take_along_axis(ys, index[:, None], 1)[:, 0]


@program("method", "softmax", "dtype", tune=lambda **_: for_short_work())
def _head_both_ways(
    method: Backward, head: Network, states: Value, tokens: Numeric, softmax: bool, dtype: Float
) -> tuple[jax.Array, jax.Array, jax.Array, Value]:
    """Return each token's number in the input's run and in the baseline's, what the head absorbs
    of it, and its cotangent at `states`."""
    (net, index), rows = _for_tokens(head, tokens, softmax), Rows(len(tokens), dtype)

    def run(states: Value, sinks: Sinks) -> tuple[jax.Array, jax.Array]:
        ys = walk(net, states, Scope(method.rule(net, sinks), rows))
        b, x = method.sides(net.cod, ys)
        sides = x, jnp.full_like(x, np.nan) if b is None else b
        output, at_baseline = (jnp.take_along_axis(y, index[:, None], 1)[:, 0] for y in sides)
        return output, at_baseline

    output, pull, at_baseline = jax.vjp(run, states, method.sinks(net, rows), has_aux=True)
    back, sinks = pull(method.seed(output))
    return output, at_baseline, sum(sinks.values(), jnp.zeros_like(output)), back
