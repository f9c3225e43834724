"""Imports BERT (Devlin et al., 2019), and its variants DistilBERT, RoBERTa, XLM-R and MiniLM."""

from typing import NamedTuple

from glassfold.core.composition import in_series, named
from glassfold.core.primitives.routing import Positions
from glassfold.core.term import Architecture, Term
from glassfold.core.types import Seq
from glassfold.core.wiring import Wire, graph
from glassfold.formats.pretrained.checkpoint import Checkpoint
from glassfold.formats.pretrained.parts import Pretrained, encoder_block, first_step, get_activation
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
_OTHER_HEADS = {"TokenClassification": "tags each token", "QuestionAnswering": "answers questions"}
_FOR_PRETRAINING = r"(\w+\.)?pooler|cls\.|lm_head|vocab_"


def bert(checkpoint: Checkpoint, weights: Weights) -> Pretrained:
    config = checkpoint.config
    names = FAMILIES[config["model_type"]]
    encoder_weights = weights.within(names.encoder)
    epsilon = 1e-12 if names.encoder == "distilbert" else config.get("layer_norm_eps", 1e-12)
    activation = get_activation(checkpoint, config.get(names.activation, "gelu"))
    # RoBERTa counts positions from just past the number of its padding token.
    first = config.get("pad_token_id", 1) + 1 if names.encoder == "roberta" else 0
    embed, dom = _embeddings(encoder_weights / "embeddings", first, epsilon)
    blocks = [
        encoder_block(
            [layer.dense(name) for name in names.dense.split()],
            [layer.layer_norm(name, epsilon) for name in names.norms.split()],
            config[names.heads],
            activation,
            norm_first=False,
        )
        for layer in (encoder_weights / names.layers / i for i in range(config[names.depth]))
    ]
    encoder = named("encoder", in_series(embed, *blocks)).init(dom)
    made_for = "".join(config.get("architectures") or [])
    head = _head(names, weights) if "SequenceClassification" in made_for else None
    skipped = next((does for kind, does in _OTHER_HEADS.items() if kind in made_for), "")
    weights.check_all_read(besides=_FOR_PRETRAINING + "|classifier|qa_outputs" * bool(skipped))
    return Pretrained(checkpoint, encoder, pooling(checkpoint), head, skipped)


def _embeddings(weights: Weights, first: int, epsilon: float) -> tuple[Architecture, Seq]:
    """Return BERT's layer that embeds tokens and positions, and its input type.

    Every token has token type 0, so that type's vector is added to each position's vector.
    """
    table, places = (
        weights.array("word_embeddings.weight"),
        weights.array("position_embeddings.weight"),
    )
    if "token_type_embeddings" in weights:
        places = places + weights.array("token_type_embeddings.weight")[:1]
    count = Architecture("positions", lambda dom, _: Positions(dom, len(places) - first))
    words, positions = map_(word := lookup(table)), count >> map_(lookup(places[first:]))
    join = map_(graph(lambda word, place: word + place) >> weights.layer_norm("LayerNorm", epsilon))

    def embeddings(tokens: Wire) -> Wire:
        return join(zip_(words(tokens), positions(tokens)))

    return graph(embeddings), Seq(word.dom)


def _head(names: PartNames, weights: Weights) -> Term:
    inner, activation, last = {
        "bert": ("bert.pooler.dense", tanh, "classifier"),
        "roberta": ("classifier.dense", tanh, "classifier.out_proj"),
        "distilbert": ("pre_classifier", relu, "classifier"),
    }[names.encoder]
    return named("head", first_step >> weights.dense(inner) >> activation >> weights.dense(last))
