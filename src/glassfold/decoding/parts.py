"""Take an encoder–decoder apart, and build from its parts the networks that decoding needs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glassfold.core.batches.packing import pack
from glassfold.core.precision import SINGLE
from glassfold.core.primitives.affine import Tokens
from glassfold.core.term import Network
from glassfold.core.types import Token, expect_seq
from glassfold.core.values import Fixed
from glassfold.core.wiring import Wire, Wires, graph, record
from glassfold.errors import GlassfoldError
from glassfold.layers.activations import softmax
from glassfold.layers.encoder_decoder import END, NAME, features_of, is_aligned
from glassfold.layers.schemes import map_
from glassfold.layers.shapes import flatten, one_hot, reduce, zip_

_pick = graph(lambda y, logits: reduce("sum")(one_hot()(y) * softmax(log=True)(logits)))


class EncoderDecoderParts(NamedTuple):
    """The parts of a `gf.encoder_decoder`, in the order in which it calls them."""

    encoder: Network
    delay: Network
    embed: Network
    decoder: Network
    features: Network
    logits: Network


def parts_of(net: Network) -> EncoderDecoderParts:
    if not isinstance(net, Network) or net.label != NAME:
        raise GlassfoldError(
            "The network must come from gf.bahdanau or gf.encoder_decoder, and the one given does "
            "not."
        )
    return EncoderDecoderParts(*net.parts[NAME].parts.values())


def output_token(net: Network) -> Token:
    token = expect_seq(parts_of(net).delay.cod).item
    assert isinstance(token, Token)
    return token


def one_step(net: Network) -> Network:
    """Return the network of one decoding step.

    It maps `(state, last token, context)` to `(state, log-probabilities of the next token)`.
    """
    parts = parts_of(net)
    embed, cell, logits = (
        next(iter(scheme.parts.values())) for scheme in (parts.embed, parts.decoder, parts.logits)
    )

    def step(state: Wires, last: Wire, context: Wire) -> Wires:
        state, output = cell(state, (embed(last), context))
        return state, softmax(log=True)(logits(features_of(output)))

    state, context = parts.encoder.cod  # type: ignore[misc]
    return graph(step).init((state, output_token(net), context))


def log_probability(net: Network, tokens: Sequence[int], *, finished: bool = True) -> Network:
    """Return a network that maps an input (source) to the log-probability of decoding `tokens`.

    A decoder's choice of token is not continuous, so this is the network to explain or to bound.

    Args:
        net: A network from `gf.bahdanau` or `gf.encoder_decoder`.
        tokens: The sentence to score. It leaves out the end token.
        finished: Whether the end token is scored too. If not, the result is the log-probability
            that a sentence begins with `tokens`.

    Returns:
        An ordinary network, with the weights of `net`, that takes the source alone.

    Example:
        >>> net = gf.bahdanau(4, embedding=2).init((gf.Seq(gf.Token(9)), gf.Seq(gf.Token(5))))
        >>> score = gf.log_probability(net, [3, 1])
        >>> score.dom, score.cod
        (Seq(Token(9)), Array(1))
    """
    token = output_token(net)
    target = pack(token, [*tokens, *[END] * finished], SINGLE)
    if np.any(target[: len(tokens)] == END) or not len(target):
        raise GlassfoldError(
            "`tokens` must not hold the end token, 0, and must not be empty if finished=False."
        )
    sentence = Tokens((), token, Fixed(target))
    total = map_(_pick) >> reduce("sum") >> flatten()

    def score(source: Wire) -> Wire:
        fixed_target = record(sentence, ((),))
        return total(zip_(fixed_target, net(source, fixed_target)))

    return graph(score).init(parts_of(net).encoder.dom)


def token_scores(net: Network) -> Network:
    """Return the network from `(source, target)` to the log-probability of the target.

    It gives a pair: the total, and the log-probability of each token.
    """

    def score(source: Wire, target: Wire) -> tuple[Wire, Wire]:
        each = map_(_pick)(zip_(target, net(source, target)))
        return reduce("sum")(each), each

    return graph(score).init(net.dom)


def alignment(net: Network) -> Network:
    """Return the network from `(source, target)` to each target token's attention weights.

    Args:
        net: A network from `gf.bahdanau` with attention, or from `gf.encoder_decoder` with a cell
            that gives its weights.

    Returns:
        A network whose output has a row for each target token and a column for each source token.
        With the attention of `gf.bahdanau`, each row sums to 1.

    Example:
        >>> net = gf.bahdanau(4, embedding=2).init((gf.Seq(gf.Token(9)), gf.Seq(gf.Token(5))))
        >>> weights = gf.alignment(net)([7, 2, 8], [3, 0])
        >>> weights.shape, np.allclose(weights.sum(axis=1), 1)
        ((2, 3), True)
    """
    parts = parts_of(net)
    if not has_alignment(net):
        raise GlassfoldError(
            "This network has no attention, so it gives no alignment. Build it with attention, as "
            "gf.bahdanau does by default."
        )
    weights = map_(graph(lambda _, alpha: map_(reduce("sum"))(alpha)))

    def align(source: Wire, target: Wire) -> Wire:
        state, context = parts.encoder(source)
        return weights(parts.decoder(state, parts.embed(parts.delay(target)), context)[1])

    return graph(align).init(net.dom)


def has_alignment(net: Network) -> bool:
    return is_aligned(expect_seq(parts_of(net).features.dom).item)
