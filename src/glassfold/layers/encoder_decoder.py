"""Encoder–decoders, as networks from a source and a target to the logits of each target token.

That is teacher forcing, so `gf.fit` trains one as it stands. `gf.decode` unfolds the same parts.
"""

from typing import Any

from glassfold.core.combinators import Named
from glassfold.core.composition import identity
from glassfold.core.term import Architecture, BuildSite, Network, Term, check_term
from glassfold.core.types import Array, Mismatch, Seq, Token, Type, map_atoms
from glassfold.core.wiring import Wire, Wires, graph, trace
from glassfold.errors import choose
from glassfold.layers import attention as attending
from glassfold.layers import dense as plain
from glassfold.layers.dense import dense
from glassfold.layers.recurrent import gru
from glassfold.layers.schemes import bidirectional, fold, map_, map_accum, scan
from glassfold.layers.shapes import concat

NAME = "encoder_decoder"
END = 0  # ends a sentence, and is fed to the decoder to begin one


def encoder_decoder(encoder: Term, embedding: Term, cell: Term, readout: Term) -> Architecture:
    """Make an encoder–decoder, which gives the logits of each target token from those before it.

    Its type is `(source, Seq(Token(n))) → Seq(Array(n))`.

    A target ends with the end token, 0. The network reads the true earlier tokens, which is teacher
    forcing, so `gf.fit` trains it as it stands.

    Args:
        encoder: Maps the source to `(first state, context)`.
        embedding: Maps the previous token to the cell's input. At the start that token is 0.
        cell: Maps `(state, (input, context))` to `(state, features)`; or to
            `(state, (features, weights))`, where the weights are a sequence that aligns it to the
            source.
        readout: Maps the features to a vector. A last dense layer gives the logits.

    Returns:
        An architecture on `(source, target)`. Once it is built, `gf.decode` makes sentences with
        it.

    Example:
        >>> start = gf.dense(8, "tanh")
        >>> encoder = gf.graph(lambda source: (start(source), source))
        >>> captioner = gf.encoder_decoder(encoder, gf.embedding(4), gf.gru(8), gf.identity())
        >>> captioner.init((gf.Array(5), gf.Seq(gf.Token(20)))).cod
        Seq(Array(20))
    """
    for part in (encoder, embedding, cell, readout):
        check_term(part)

    def build(dom: Type, site: BuildSite) -> Network:
        match dom:
            case (_, Seq(Token() as token)):
                pass
            case _:
                raise Mismatch("(source, Seq(Token(n)))")
        delay = map_accum(graph(lambda last, new: (new, last), state=token))
        embed, decoder = map_(embedding), scan(cell)
        features, logits = map_(graph(features_of)), map_(readout >> dense(token.count))

        def teacher_forced(source: Wire, target: Wire) -> Wire:
            encoded = encoder(source)
            if not (isinstance(encoded, tuple) and len(encoded) == 2):
                raise Mismatch("an encoder that gives (first state, context)")
            _, outputs = decoder(encoded[0], embed(delay(target)), encoded[1])
            return logits(features(outputs))

        return Named(NAME, trace(teacher_forced, dom, site.at(NAME)))

    return Architecture(NAME, build)


def is_aligned(output: Type) -> bool:
    """Return whether a cell's output type is `(features, attention weights)`."""
    return isinstance(output, tuple) and len(output) == 2 and output[1] == Seq(Array(1))


def features_of(output: Any) -> Wire:
    return output[0] if is_aligned(map_atoms(lambda wire: wire.type, output)) else output


def bahdanau(
    units: int, *, embedding: int = 64, attention: str | None = "additive", dropout: float = 0.0
) -> Architecture:
    """Make Bahdanau's translation model, by the equations of Esteves, section 5.2.

        hⱼ = the states of a bidirectional GRU at source token j
        cᵢ = attention(sᵢ₋₁, h)
        sᵢ = GRU(sᵢ₋₁, (E yᵢ₋₁, cᵢ)), with the reset gate before the product
        p(yᵢ) ∝ exp(Wₒ maxout(sᵢ₋₁, E yᵢ₋₁, cᵢ))

    The model is from Bahdanau, Cho and Bengio, 2015.

    Args:
        units: The size of each GRU's state, of the attention's keys and of the maxout layer.
        embedding: The size of a token's vector, in the source and in the target.
        attention: "additive" or "dot". With None this is the plain encoder–decoder, a fold and then
            an unfold: every cᵢ is the pair of the encoder's last states.
        dropout: The rate of dropout in training, after the embeddings and before the maxout layer.

    Returns:
        An architecture from `(Seq(Token(m)), Seq(Token(n)))`, a source and a target, to the logits
        of each target token, as from `gf.encoder_decoder`.

    Example:
        >>> source, target = gf.Seq(gf.Token(30)), gf.Seq(gf.Token(20))
        >>> gf.bahdanau(16, embedding=8).init((source, target)).cod
        Seq(Array(20))
    """
    kinds = {
        "additive": attending.attention(units, weights=True),
        "dot": attending.dot_attention(weights=True),
    }
    attend = None if attention is None else choose("attention", attention, kinds)
    noise = plain.dropout(dropout) if dropout else identity()
    embed, update = plain.embedding(embedding, scale=0.5) >> noise, gru(units, reset="before")
    words, start, key = map_(embed), dense(units, "tanh"), dense(units, bias=False)
    forward, backward = fold(update), fold(update, reverse=True)
    annotate = bidirectional(update, update)
    keyed = map_(graph(lambda annotation: (key(annotation), annotation)))
    first = fold(graph(lambda _, x: (x, x), state=Array(2 * units)), reverse=True)

    def annotating(source: Wire) -> tuple[Wire, Wire]:
        annotations = annotate(words(source))
        return start(first(annotations)[units:]), keyed(annotations)

    def summarising(source: Wire) -> tuple[Wire, Wire]:
        xs = words(source)
        summary = concat(forward(xs), backward(xs))
        return start(summary), summary

    def step(s: Wire, given: tuple[Wire, Wire]) -> Wires:
        y, context = given
        c, alpha = (context, None) if attend is None else attend(s, context)
        new, _ = update(s, concat(y, c))
        return new, concat(s, y, c) if alpha is None else (concat(s, y, c), alpha)

    encoder = graph(summarising if attend is None else annotating)
    return encoder_decoder(encoder, embed, graph(step), noise >> attending.maxout(units))
