"""The transformer (Vaswani et al., 2017). Attention with several heads is a map over the heads."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from glassfold.core.combinators import Named, chain
from glassfold.core.composition import identity, in_series, named
from glassfold.core.primitives.matrices import MatMul, Transpose
from glassfold.core.primitives.routing import AsArray, AsSeq
from glassfold.core.primitives.weighted import ScaleShift
from glassfold.core.term import Architecture, BuildSite, Network, Term, place
from glassfold.core.types import Array, Mismatch, Seq, Type, expect_array
from glassfold.core.wiring import Wire, graph
from glassfold.errors import GlassfoldError, whole_number
from glassfold.layers import activations
from glassfold.layers import dense as plain
from glassfold.layers.activations import Activation, relu, softmax
from glassfold.layers.dense import dense
from glassfold.layers.schemes import map_, map_accum
from glassfold.layers.shapes import as_sequence, flatten, reduce, reshape, zip_

MASKED_SCORE = -1e30  # added to a score, it leaves a weight of exactly 0, and no bound overflows

matmul = Architecture("matmul", lambda dom, _: MatMul(dom))
transpose = Architecture("transpose", lambda dom, _: Transpose(dom, None))
step_numbers = map_accum(graph(lambda count, _: (count + 1, count), state=Array()))


def layer_norm(*, epsilon: float = 1e-5) -> Architecture:
    """Compute `scale · (x − mean) / √(variance + epsilon) + shift` along an example's last axis.

    It follows Ba, Kiros and Hinton, 2016. The scale starts at 1 and the shift at 0.

    Args:
        epsilon: A small number that is added to the variance, so that nothing is divided by 0.

    Returns:
        An architecture from an Array to one of the same shape, or from a sequence of Arrays to one
        in which each is normalised.

    Example:
        >>> net = gf.layer_norm().init(gf.Array(2))
        >>> [round(y, 3) for y in net([10.0, 30.0]).tolist()], net.weight_count
        ([-1.0, 1.0], 4)
    """
    if not 0 < epsilon < math.inf:
        raise GlassfoldError(f"epsilon must be a number above 0, not {epsilon!r}.")

    def build(dom: Type, site: BuildSite) -> Network:
        if isinstance(dom, Seq):
            return place(map_(layer_norm(epsilon=epsilon)), dom, site)
        width = expect_array(dom, least_rank=1).shape[-1]
        learnt = ScaleShift(dom, site.double, site.full(1, width), site.full(0, width))
        return place(normalising(epsilon, learnt), dom, site)

    return Architecture("layer_norm", build)


def standardisation(epsilon: float) -> Architecture:
    """Standardise the last axis to mean 0 and variance 1.

    LRP gives no relevance to the standard deviation, which it treats as a gate.
    """

    def mean(x: Wire) -> Wire:
        average = reduce("mean")(x)
        return reshape(*average.shape, 1)(average)

    def standardise(x: Wire) -> Wire:
        centred = x - mean(x)
        return centred / activations.activation("sqrt")(mean(centred**2) + epsilon)

    return graph(standardise)


def normalising(epsilon: float, learnt: Term) -> Architecture:
    return named("layer_norm", standardisation(epsilon) >> learnt)


def split_heads(heads: int) -> Architecture:
    """Make a sequence for each attention head: `Seq(Array(heads · n)) → Seq(Seq(Array(n)))`."""
    return map_(reshape(heads, -1) >> as_sequence()) >> transpose


def attend(causal: bool = False, noise: "Term | None" = None) -> Architecture:
    """Return one head of attention, `(Q, K, V) → softmax(Q·Kᵀ)·V`."""
    weigh = map_(softmax() if noise is None else softmax() >> map_(noise))

    def hide(key: tuple[Wire, Wire], now: Wire) -> Wire:
        score, then = key
        return score + MASKED_SCORE * relu(then - now - 0.5)

    def up_to_now(query: tuple[Wire, Wire], times: Wire) -> Wire:
        scores, now = query
        return map_(graph(hide))(zip_(scores, times), now)

    def head(queries: Wire, keys: Wire, values: Wire) -> Wire:
        scores = matmul(queries, keys)
        if causal:
            times = step_numbers(keys)
            scores = map_(graph(up_to_now))(zip_(scores, times), times)
        return matmul(weigh(scores), values)

    return graph(head)


def multi_head(
    projections: tuple[Term, Term, Term, Term], heads: int, one_head: Architecture
) -> Architecture:
    """Return multi-head self-attention. `projections` give the queries, keys, values and output."""
    scaled = graph(lambda query: query / math.sqrt(query.shape[-1] // heads))
    steps = projections[0] >> scaled, *projections[1:3]
    query, key, value = (map_(step) >> split_heads(heads) for step in steps)
    stack = Architecture("as_array", lambda dom, _: AsArray(dom, heads))
    # Padding has no heads, and so is NaN until the first map ends. No weight may meet that.
    each_head, joined = map_(one_head), transpose >> map_(stack >> flatten())
    output = map_(projections[3])

    def self_attention(xs: Wire) -> Wire:
        return output(joined(each_head(zip_(query(xs), key(xs), value(xs)))))

    return graph(self_attention)


def self_attention(heads: int = 1, *, causal: bool = False, dropout: float = 0.0) -> Architecture:
    """Let each step attend to all: `softmax(Q·Kᵀ / √n)·V` in each head, and then a dense layer.

    It follows Vaswani et al., 2017. Q, K and V are dense maps of the steps, of which each head
    takes n numbers. Padding is never attended to, so there is no mask to pass.

    Args:
        heads: How many heads there are. It must divide the size of a step.
        causal: Whether a step attends only to itself and to earlier steps.
        dropout: The rate at which training drops the weights of attention.

    Returns:
        An architecture from a sequence of vectors to one of the same type. It also takes an Array
        with a vector in each row.

    Example:
        >>> net = gf.self_attention(2, causal=True).init(gf.Seq(gf.Array(8)))
        >>> net.cod, net.weight_count  # 4 × 8 × (8 + 1)
        (Seq(Array(8)), 288)
    """
    heads = whole_number("heads", heads)
    one_head = attend(bool(causal), plain.dropout(dropout) if dropout else None)

    def of_width(width: int) -> Architecture:
        if width % heads:
            raise Mismatch(f"steps whose size divides into {heads} heads")
        return multi_head((dense(width),) * 4, heads, one_head)

    return _on_steps("self_attention", of_width)


def block(
    attention: Term, feed_forward: Term, norms: tuple[Term, Term], norm_first: bool, noise: Term
) -> Architecture:
    """Return a transformer block: attention and a feed-forward map, each with a skip connection."""
    first, second = norms

    def skip(norm: Term) -> Architecture:
        return graph(lambda x, y: x + noise(y)) >> (identity() if norm_first else norm)

    before, after = map_(first), map_(skip(first))
    branch, join = (second >> feed_forward if norm_first else feed_forward), skip(second)
    feed = map_(graph(lambda x: join(x, branch(x))))

    def block(xs: Wire) -> Wire:
        return feed(after(zip_(xs, attention(before(xs) if norm_first else xs))))

    return graph(block)


def sinusoids(time: Wire, width: int) -> Wire:
    """Encode a position as sines and cosines, with wavelengths from 2π to 10,000 · 2π."""
    entry = np.arange(width)
    angle = time * 1e4 ** -(entry // 2 * 2 / width) + entry % 2 * math.pi / 2
    return activations.activation("sin")(angle)


def _with_positions(xs: Wire) -> Wire:
    add = map_(graph(lambda x, time: x + sinusoids(time, x.shape[-1])))
    return add(zip_(xs, step_numbers(xs)))


def transformer(
    layers: int = 2,
    *,
    heads: int = 4,
    hidden: int | None = None,
    activation: Activation = "gelu",
    causal: bool = False,
    dropout: float = 0.0,
    positions: bool = True,
    norm_first: bool = True,
) -> Architecture:
    """A transformer stacks blocks of self-attention and dense layers, with skips and norms.

    It is the encoder of Vaswani et al., 2017.

    Args:
        layers: How many blocks there are.
        heads, causal: As for `gf.self_attention`.
        hidden: The units between the two dense layers, by default four times the size of a step.
        activation: The function between them, as for `gf.activation`.
        dropout: The rate at which training drops what a branch adds to its skip connection.
        positions: Whether sinusoids of its position are first added to each step. Without them,
            attention cannot tell the order of the steps.
        norm_first: Whether each branch starts with its norm, and one more ends the network (Xiong
            et al., 2020). That trains without a warm-up. Otherwise a norm follows each sum.

    Returns:
        An architecture from a sequence of vectors to one of the same type. It also takes an Array
        with a vector in each row.

    Example:
        >>> words = gf.map(gf.embedding(16))
        >>> classify = words >> gf.transformer(2, heads=2) >> gf.reduce("mean") >> gf.dense(3)
        >>> classify.init(gf.Seq(gf.Token(100)))([7, 42, 9]).shape
        (3,)
    """
    layers, norm = whole_number("layers", layers), layer_norm()
    attention = self_attention(heads, causal=causal)
    units = None if hidden is None else whole_number("hidden", hidden)
    function = activations.activation(activation)
    noise = plain.dropout(dropout) if dropout else identity()

    def of_width(width: int) -> Architecture:
        feed_forward = dense(units or 4 * width, function) >> dense(width)
        one = block(attention, feed_forward, (norm, layer_norm()), norm_first, noise)
        start = [named("positions", graph(lambda xs: _with_positions(xs)))] * bool(positions)
        return named("transformer", in_series(*start, *[one] * layers, *[norm] * bool(norm_first)))

    return _on_steps("transformer", of_width)


def _on_steps(name: str, of_width: Callable[[int], Architecture]) -> Architecture:
    """Make a layer for sequences of vectors that also accepts a matrix, with a row per step."""

    def build(dom: Any, site: BuildSite) -> Network:
        match dom:
            case Seq(Array((width,))):
                return place(of_width(width), dom, site)
            case Array((length, width)):
                steps = AsSeq(dom)
                inner = place(of_width(width), steps.cod, site).parts[name]
                return Named(name, chain(steps, inner, AsArray(steps.cod, length)))
        raise Mismatch("a Seq of vectors, or an Array with two axes")

    return Architecture(name, build)
