"""Imports BERT (Devlin et al., 2019), and its variants DistilBERT, RoBERTa, XLM-R and MiniLM."""

from typing import NamedTuple

import numpy as np

from glassfold.core.composition import in_series, named
from glassfold.core.primitives.routing import Positions
from glassfold.core.term import Architecture, Network, Term
from glassfold.core.types import Seq
from glassfold.core.wiring import Wire, graph
from glassfold.formats.pretrained.checkpoint import Checkpoint
from glassfold.formats.pretrained.inputs import gives_token_types
from glassfold.formats.pretrained.parts import (
    ANSWERS,
    CLASSES,
    TAGS,
    Pretrained,
    encoder_block,
    first_step,
    get_activation,
)
from glassfold.formats.pretrained.sentences import pooling
from glassfold.formats.pretrained.weights import Weights, lookup
from glassfold.layers.activations import relu, tanh
from glassfold.layers.schemes import map_
from glassfold.layers.shapes import zip_


class PartNames(NamedTuple):
    """The names that one BERT variant gives its layers (in the weights) and its settings."""

    encoder: str
    layers: str = "encoder.layer"
    dense: str = (
        "attention.self.query attention.self.key attention.self.value attention.output.dense "
        "intermediate.dense output.dense"
    )
    norms: str = "attention.output.LayerNorm output.LayerNorm"
    depth: str = "num_hidden_layers"
    heads: str = "num_attention_heads"
    activation: str = "hidden_act"


FAMILIES = {
    "bert": PartNames("bert"),
    **dict.fromkeys(["roberta", "xlm-roberta", "camembert"], PartNames("roberta")),
    "distilbert": PartNames(
        "distilbert",
        "transformer.layer",
        "attention.q_lin attention.k_lin attention.v_lin attention.out_lin ffn.lin1 ffn.lin2",
        "sa_layer_norm output_layer_norm",
        "n_layers",
        "n_heads",
        "activation",
    ),
}
_FOR_PRETRAINING = r"(\w+\.)?pooler|cls\.|lm_head|vocab_"


def bert(checkpoint: Checkpoint, weights: Weights) -> Pretrained:
    config = checkpoint.config
    names = FAMILIES[config["model_type"]]
    encoder_weights = weights.within(names.encoder)
    epsilon = 1e-12 if names.encoder == "distilbert" else config.get("layer_norm_eps", 1e-12)
    activation = get_activation(checkpoint, config.get(names.activation, "gelu"))
    # RoBERTa counts positions from just past the number of its padding token.
    first = config.get("pad_token_id", 1) + 1 if names.encoder == "roberta" else 0
    embed, embed_typed = _embeddings(encoder_weights / "embeddings", first, epsilon)
    blocks = [
        encoder_block(
            [layer.dense(name) for name in names.dense.split()],
            [layer.layer_norm(name, epsilon) for name in names.norms.split()],
            config[names.heads],
            activation,
            norm_first=False,
        ).init(embed.cod)
        for layer in (encoder_weights / names.layers / i for i in range(config[names.depth]))
    ]
    encoder = named("encoder", in_series(embed, *blocks)).init(embed.dom)
    made_for = "".join(config.get("architectures") or [])
    job = next((job for job in (CLASSES, TAGS, ANSWERS) if job in made_for), None)
    head = _head(job, names, weights) if job else None
    weights.check_all_read(besides=_FOR_PRETRAINING)
    typed = None
    if embed_typed is not None and gives_token_types(checkpoint):
        typed = named("encoder", in_series(embed_typed, *blocks)).init(embed_typed.dom)
    pool = pooling(checkpoint)
    return Pretrained(checkpoint, encoder, pool, head, job or CLASSES, typed_encoder=typed)


def _embeddings(weights: Weights, first: int, epsilon: float) -> tuple[Network, Network | None]:
    """Return BERT's layer that embeds a text's tokens and positions, and one for a pair of texts.

    In one text every token has type 0, so that type's vector is added to each position's. The
    second layer also takes each token's type, and is None if the model has only one.
    """
    word = lookup(weights.array("word_embeddings.weight"))
    places = weights.array("position_embeddings.weight")[first:]
    types = np.zeros_like(places[:1])
    if "token_type_embeddings" in weights:
        types = weights.array("token_type_embeddings.weight")
    count = Architecture("positions", lambda dom, _: Positions(dom, len(places)))
    words, positions = map_(word), count >> map_(lookup(places + types[:1]))
    norm = weights.layer_norm("LayerNorm", epsilon)
    join = map_(graph(lambda word, place: word + place) >> norm)

    def embeddings(tokens: Wire) -> Wire:
        return join(zip_(words(tokens), positions(tokens)))

    if len(types) == 1:
        return graph(embeddings).init(Seq(word.dom)), None
    token_types = map_(offset := lookup(types - types[:1]))
    join_typed = map_(graph(lambda word, place, type_: word + place + type_) >> norm)

    def typed_embeddings(tokens: Wire, types: Wire) -> Wire:
        return join_typed(zip_(words(tokens), positions(tokens), token_types(types)))

    doms = Seq(word.dom), Seq(offset.dom)
    return graph(embeddings).init(doms[0]), graph(typed_embeddings).init(doms)


def _head(job: str, names: PartNames, weights: Weights) -> Term:
    if job != CLASSES:
        return named("head", map_(weights.dense("classifier" if job == TAGS else "qa_outputs")))
    inner, activation, last = {
        "bert": ("bert.pooler.dense", tanh, "classifier"),
        "roberta": ("classifier.dense", tanh, "classifier.out_proj"),
        "distilbert": ("pre_classifier", relu, "classifier"),
    }[names.encoder]
    return named("head", first_step >> weights.dense(inner) >> activation >> weights.dense(last))
