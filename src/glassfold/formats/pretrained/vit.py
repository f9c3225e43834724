"""Imports the vision transformer (Dosovitskiy et al., 2021), as transformers and timm save it."""

import itertools
import re

import jax
import numpy as np

from glassfold.core.composition import in_series, named
from glassfold.core.primitives.affine import Zeros
from glassfold.core.primitives.routing import Concat
from glassfold.core.primitives.weighted import ScaleShift
from glassfold.core.term import Architecture, Term
from glassfold.core.types import Array
from glassfold.core.wiring import Wire, graph, record
from glassfold.formats.pretrained.checkpoint import Checkpoint
from glassfold.formats.pretrained.parts import Pretrained, encoder_block, first_step, get_activation
from glassfold.formats.pretrained.weights import Weights, linear
from glassfold.layers.activations import activation
from glassfold.layers.schemes import map_
from glassfold.layers.shapes import as_sequence, reshape
from glassfold.ndarrays import Floats

TIMM_VIT = re.compile(r"(?:vit|deit)_(tiny|small|base|large)_patch(\d+)_\d+")
_TIMM_HEADS = {"tiny": 3, "small": 6, "base": 12, "large": 16}
_DENSE = (
    "attention.attention.query attention.attention.key attention.attention.value "
    "attention.output.dense intermediate.dense output.dense"
)


def _encoder(
    cut: Term, token: Floats, places: Floats, blocks: list[Architecture], norm: Term
) -> Architecture:
    """Join a vision transformer's patch embedding, blocks and last norm into an encoder.

    The class token is the same for every picture, so it is added to the first positional embedding.
    """
    count, width = places.shape[1:]
    shift = places[0] + np.pad(token[0], [(0, count - 1), (0, 0)])
    positions = ScaleShift(Array(count, width), False, None, jax.device_put(shift))
    patches = cut >> reshape(-1, width)

    def embeddings(pixels: Wire) -> Wire:
        parts = record(Zeros((), Array(1, width)), ((),)), patches(pixels)
        return as_sequence()(positions(Concat((parts[0].type, parts[1].type), 0)(parts)))

    return named("encoder", in_series(graph(embeddings), *blocks, map_(norm)))


def vit(checkpoint: Checkpoint, weights: Weights, dom: Array) -> Pretrained:
    config, encoder_weights = checkpoint.config, weights.within("vit")
    epsilon, start = config.get("layer_norm_eps", 1e-12), encoder_weights / "embeddings"
    blocks = [
        encoder_block(
            [layer.dense(name) for name in _DENSE.split()],
            [layer.layer_norm(f"layernorm_{when}", epsilon) for when in ("before", "after")],
            config["num_attention_heads"],
            get_activation(checkpoint, config.get("hidden_act", "gelu")),
            norm_first=True,
        )
        for layer in (
            encoder_weights / "encoder.layer" / i for i in range(config["num_hidden_layers"])
        )
    ]
    cut = start.conv("patch_embeddings.projection", config["patch_size"], is_padded=False)
    learnt = start.array("cls_token"), start.array("position_embeddings")
    encoder = _encoder(cut, *learnt, blocks, encoder_weights.layer_norm("layernorm", epsilon))
    head = first_step >> weights.dense("classifier") if "classifier" in weights else None
    weights.check_all_read(besides=r"(vit\.)?(pooler|embeddings.mask_token)|decoder")
    return Pretrained(checkpoint, encoder.init(dom), first_step, head)


def timm_vit(checkpoint: Checkpoint, weights: Weights, dom: Array) -> Pretrained:
    size, patch = TIMM_VIT.findall(checkpoint.config["architecture"])[0]
    blocks = []
    for i in itertools.takewhile(lambda i: f"blocks.{i}" in weights, itertools.count()):
        layer = weights / "blocks" / i
        together, biases = layer.weight_and_bias("attn.qkv")
        apart = np.split(together, 3), [None] * 3 if biases is None else np.split(biases, 3)
        rest = map(layer.dense, ["attn.proj", "mlp.fc1", "mlp.fc2"])
        dense = [*map(linear, *apart), *rest]
        norms = [layer.layer_norm(name, 1e-6) for name in ("norm1", "norm2")]
        blocks.append(encoder_block(dense, norms, _TIMM_HEADS[size], activation("gelu"), True))
    cut = weights.conv("patch_embed.proj", int(patch), is_padded=False)
    learnt = weights.array("cls_token"), weights.array("pos_embed")
    encoder = _encoder(cut, *learnt, blocks, weights.layer_norm("norm", 1e-6))
    head = first_step >> weights.dense("head") if "head" in weights else None
    weights.check_all_read()
    return Pretrained(checkpoint, encoder.init(dom), first_step, head)
