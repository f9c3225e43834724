"""BERT (Devlin et al., 2019) and the encoders that differ from it only in detail: DistilBERT,
RoBERTa, XLM-RoBERTa and MiniLM."""

from typing import NamedTuple

from glassfold.core.composition import in_series, named
from glassfold.core.primitives.routing import Positions
from glassfold.core.term import Architecture, Term
from glassfold.core.types import Seq
from glassfold.core.wiring import Wire, graph
from glassfold.formats.pretrained.checkpoint import Checkpoint
from glassfold.formats.pretrained.parts import (
    Pretrained,
    activation_named,
    encoder_block,
    first_step,
)
from glassfold.formats.pretrained.weights import Weights, lookup
from glassfold.layers.activations import activation, relu, tanh
from glassfold.layers.schemes import map_
from glassfold.layers.shapes import reduce, zip_


class Names(NamedTuple):
    """What a family calls its parts, in its weights and then in its configuration."""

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
    "bert": Names("bert"),
    **dict.fromkeys(["roberta", "xlm-roberta", "camembert"], Names("roberta")),
    "distilbert": Names(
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
    if config.get("is_decoder") or config.get("position_embedding_type", "absolute") != "absolute":
        raise checkpoint.refusal("it is a decoder, or its positions are relative")
    own, epsilon = weights.within(names.encoder), config.get("layer_norm_eps", 1e-12)
    bend = activation_named(checkpoint, config.get(names.activation, "gelu"))
    # RoBERTa counts positions from just past the number of its padding token.
    first = config.get("pad_token_id", 1) + 1 if names.encoder == "roberta" else 0
    embed, dom = _embeddings(own / "embeddings", first, epsilon)
    blocks = [
        encoder_block(
            [layer.dense(name) for name in names.dense.split()],
            [layer.layer_norm(name, epsilon) for name in names.norms.split()],
            config[names.heads],
            bend,
            norm_first=False,
        )
        for layer in (own / names.layers / i for i in range(config[names.depth]))
    ]
    encoder = named("encoder", in_series(embed, *blocks)).init(dom)
    made_for = "".join(config.get("architectures") or [])
    head = _head(names, weights) if "SequenceClassification" in made_for else None
    skipped = next((does for kind, does in _OTHER_HEADS.items() if kind in made_for), "")
    weights.check_all_read(besides=_FOR_PRETRAINING + "|classifier|qa_outputs" * bool(skipped))
    pool = pooling(checkpoint) if head is None else reduce("mean")
    return Pretrained(checkpoint, encoder, pool, head, skipped)


def _embeddings(own: Weights, first: int, epsilon: float) -> tuple[Architecture, Seq]:
    """A text is one segment, so the first segment's vector is a part of each position's."""
    table, places = own.array("word_embeddings.weight"), own.array("position_embeddings.weight")
    if "token_type_embeddings" in own:
        places = places + own.array("token_type_embeddings.weight")[:1]
    count = Architecture("positions", lambda dom, _: Positions(dom, len(places) - first))
    words, positions = map_(word := lookup(table)), count >> map_(lookup(places[first:]))
    join = map_(graph(lambda word, place: word + place) >> own.layer_norm("LayerNorm", epsilon))

    def embeddings(tokens: Wire) -> Wire:
        return join(zip_(words(tokens), positions(tokens)))

    return graph(embeddings), Seq(word.dom)


def _head(names: Names, weights: Weights) -> Term:
    inner, bend, last = {
        "bert": ("bert.pooler.dense", tanh, "classifier"),
        "roberta": ("classifier.dense", tanh, "classifier.out_proj"),
        "distilbert": ("pre_classifier", relu, "classifier"),
    }[names.encoder]
    return named("head", first_step >> weights.dense(inner) >> bend >> weights.dense(last))


def _unit_length(x: Wire) -> Wire:
    return x / activation("sqrt")(reduce("sum")(x**2) + 1e-24)


def pooling(checkpoint: Checkpoint) -> Term:
    """The mean of the tokens' states, unless sentence-transformers saved another way."""
    ways = {"mean": reduce("mean"), "cls": first_step, "max": reduce("max")}
    steps: list[Term] = []
    if (checkpoint.described("config_sentence_transformers.json") or {}).get("default_prompt_name"):
        raise checkpoint.refusal("it puts a prompt before each text")
    for module in checkpoint.described("modules.json") or []:
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            config = checkpoint.described(f"{module['path']}/config.json") or {}
            modes = [
                key.removeprefix("pooling_mode_").removesuffix("s").removesuffix("_token")
                for key, value in config.items()
                if key.startswith("pooling_mode_") and value
            ]
            if (mode := config.get("pooling_mode") or " and ".join(modes) or "mean") not in ways:
                raise checkpoint.refusal(f"it pools its tokens by {mode}")
            steps.append(ways[mode])
        elif kind == "Normalize":
            steps.append(graph(_unit_length))
        elif kind != "Transformer":
            raise checkpoint.refusal(f"it has a {kind} module after its encoder")
    return named("pooling", in_series(*steps or [ways["mean"]]))
