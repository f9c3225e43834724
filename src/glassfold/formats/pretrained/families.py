"""Chooses the reader for a checkpoint's architecture."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from glassfold.core.term import Network
from glassfold.core.types import Array
from glassfold.errors import MALFORMED, GlassfoldError, in_prose, raise_if_ours
from glassfold.formats.pretrained import bert, decoders, resnet, vit
from glassfold.formats.pretrained.checkpoint import Checkpoint
from glassfold.formats.pretrained.parts import Pretrained
from glassfold.formats.pretrained.sentences import check_model_settings
from glassfold.formats.pretrained.settings import unknown_settings
from glassfold.formats.pretrained.weights import Weights

_KNOWN = "BERT, DistilBERT, RoBERTa, MiniLM, GPT-2, Llama, Mistral, Qwen2, ResNet and ViT"
_READ_ARGUMENTS = {  # of timm's models
    *("depth", "layers", "embed_dim", "num_classes"),
    *("img_size", "in_chans", "global_pool"),
}
Reader = Callable[[Checkpoint, Weights, Array], Pretrained]


def reads_text(checkpoint: Checkpoint) -> bool:
    """Tell whether a checkpoint reads text, and not pictures. Refuse an unknown architecture."""
    config = checkpoint.config
    if "auto_map" in config:
        raise checkpoint.refusal("the model needs code of its own, which glassfold never runs")
    if writes_text(checkpoint):
        decoders.refuse_other_heads(checkpoint)
    if not (is_text := str(config.get("model_type")) in bert.FAMILIES | decoders.FAMILIES):
        _picture_reader(checkpoint)
    return is_text


def writes_text(checkpoint: Checkpoint) -> bool:
    """Tell whether a checkpoint is of a language model, which continues a text."""
    return str(checkpoint.config.get("model_type")) in decoders.FAMILIES


def _picture_reader(checkpoint: Checkpoint) -> Reader:
    config = checkpoint.config
    name = str(config.get("architecture") or config.get("model_type") or "not stated")
    if "architecture" not in config and name in ("resnet", "vit"):
        return resnet.resnet if name == "resnet" else vit.vit
    arguments = config.get("model_args") or {}
    pooling = (config | arguments).get("global_pool", "avg")
    changes = sorted(set(arguments) - _READ_ARGUMENTS)
    if changes := changes + ["global_pool"] * (pooling not in ("avg", "token")):
        name += f" with another {in_prose(changes)}"
    for pattern, reader in [(resnet.TIMM_RESNET, resnet.timm_resnet), (vit.TIMM_VIT, vit.timm_vit)]:
        if pattern.fullmatch(name):
            return reader
    raise checkpoint.refusal(f"the model's architecture is {name}, and glassfold reads {_KNOWN}")


@contextlib.contextmanager
def reporting_bad_files(checkpoint: Checkpoint) -> Iterator[None]:
    """Report anything missing or inconsistent in the checkpoint's files as one clear error."""
    try:
        yield
    except MALFORMED as error:
        raise_if_ours(error)
        cause = f"{error} is not given" if isinstance(error, KeyError) else error
        raise GlassfoldError(
            f"Cannot import {checkpoint.name}: its files do not describe one model ({cause}). "
            "Check that its configuration and weights are complete and belong together."
        ) from error


def _weights(checkpoint: Checkpoint) -> Weights:
    if not (weights := Weights.of(checkpoint)).unread:
        raise GlassfoldError(
            f"{checkpoint.name} has no model.safetensors. Weights in a pickle, such as "
            "pytorch_model.bin, are never read, since loading one can run code. If you trust the "
            "model, load it with its own library and save it again."
        )
    return weights


def import_language_model(checkpoint: Checkpoint) -> tuple[Network, list[str]]:
    """Return a language model's network, and its settings that glassfold does not know."""
    unknown = decoders.unknown_settings(checkpoint)
    return decoders.read(checkpoint, _weights(checkpoint)), unknown


def import_text_model(checkpoint: Checkpoint) -> Pretrained:
    if writes_text(checkpoint):
        raise GlassfoldError(
            f"{checkpoint.name} is a language model, which continues a text, and no new head is "
            "trained on one. Use `glassfold import` to run and explain it, or give --net an "
            "encoder such as BERT."
        )
    check_model_settings(checkpoint)
    unknown = unknown_settings(checkpoint, reads_text=True)
    return replace(bert.bert(checkpoint, _weights(checkpoint)), unknown_settings=unknown)


def import_picture_model(checkpoint: Checkpoint, shape: tuple[int, int, int]) -> Pretrained:
    unknown = unknown_settings(checkpoint, reads_text=False)
    model = _picture_reader(checkpoint)(checkpoint, _weights(checkpoint), Array(*shape))
    return replace(model, unknown_settings=unknown)
