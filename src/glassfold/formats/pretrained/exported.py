"""Imports a text model that was exported to ONNX, as by Optimum, as a network on its tokens."""

import contextlib
import glob
import re
from pathlib import Path
from typing import Any

import numpy as np

from glassfold.core.composition import identity, named
from glassfold.core.primitives.affine import Zeros
from glassfold.core.term import Architecture, Network
from glassfold.core.types import Array, Seq, Token, atoms, expect_array
from glassfold.core.wiring import Wire, graph, record
from glassfold.errors import require_extra
from glassfold.files import read_unzipped
from glassfold.formats.onnx import checked_from_onnx
from glassfold.formats.onnx.exporting import trial
from glassfold.formats.pretrained.checkpoint import HUB, Checkpoint
from glassfold.formats.pretrained.inputs import gives_token_types
from glassfold.formats.pretrained.parts import CLASSES, Pretrained
from glassfold.formats.pretrained.sentences import check_model_settings, pooling
from glassfold.formats.pretrained.settings import unknown_settings
from glassfold.layers.schemes import map_

# The outputs in which sentence-transformers and CLIP give a whole text's finished embedding.
_FINISHED = "sentence_embedding", "text_embeds"
_EMBEDDING = re.compile("embed|pool|hidden|feature|vector", re.IGNORECASE)
_SCORES = re.compile("logit|score", re.IGNORECASE)


def import_onnx_text_model(checkpoint: Checkpoint, path: Path) -> Pretrained:
    """Import a text model's ONNX file as a network on one text's tokens.

    The attention mask is fixed at 1, since it has no padding. Only a pair has token types above 0.
    """
    require_extra("onnx", "onnx")
    from glassfold.formats.onnx.importing.protobuf import read_model  # it needs the extra

    check_model_settings(checkpoint)
    unknown = unknown_settings(checkpoint, reads_text=True, is_onnx=True)
    _fetch_weights_beside(checkpoint, path)
    net = checked_from_onnx(path, codes_as_numbers=False, ones=("attention_mask",)).net
    names = getattr(net, "inputs", ()) or ("input_ids",)
    doms = dict(zip(names, atoms(net.dom), strict=False))
    if set(doms) - {"token_type_ids"} != {"input_ids"} or not isinstance(doms["input_ids"], Seq):
        raise checkpoint.refusal(
            f"the model's ONNX file takes {', '.join(names)}, and not a text's tokens"
        )
    file = read_model(path)
    outputs = [output.name for output in file.graph.output]
    chosen = next((i for i, name in enumerate(outputs) if name in _FINISHED), 0)

    def zeros(token: Token) -> Any:
        return map_(graph(lambda _: record(Zeros((), token), ((),))))

    def on_tokens(tokens: Wire) -> Wire:
        given = (tokens if n == "input_ids" else zeros(dom.item)(tokens) for n, dom in doms.items())
        return list(atoms(net(*given)))[chosen]

    def on_pair(tokens: Wire, types: Wire) -> Wire:
        return list(atoms(net(*(tokens if n == "input_ids" else types for n in doms))))[chosen]

    def run_file(x: Any) -> np.ndarray:
        return _in_onnxruntime(file, *atoms(x))[chosen][0]

    typed = None
    if "token_type_ids" in doms and gives_token_types(checkpoint):
        both = doms["input_ids"], doms["token_type_ids"]
        typed = named("encoder", graph(lambda tokens, types: on_pair(tokens, types))).init(both)

    encoder = named("encoder", graph(lambda tokens: on_tokens(tokens))).init(doms["input_ids"])
    width = checkpoint.config.get("hidden_size") or checkpoint.config.get("dim")
    pool: Architecture | Network
    if not isinstance(encoder.cod, Seq):
        size = expect_array(encoder.cod).size
        pool = identity()
        head = identity() if _gives_scores(checkpoint, outputs[chosen], size, width) else None
    elif _SCORES.search(outputs[chosen]) or (width and encoder.cod.item != Array(width)):
        raise checkpoint.refusal(
            "the model's ONNX file gives scores for each token, and not the tokens' hidden states"
        )
    else:
        pool, head = pooling(checkpoint), None
    return Pretrained(checkpoint, encoder, pool, head, CLASSES, unknown, run_file, typed)


def _gives_scores(checkpoint: Checkpoint, output: str, size: int, width: int | None) -> bool:
    """Tell whether an ONNX output with one vector per text is class scores, not an embedding."""
    config = checkpoint.config
    if _SCORES.search(output):
        return True
    if _EMBEDDING.search(output):
        return False
    is_classifier = "SequenceClassification" in "".join(config.get("architectures") or [])
    if is_classifier and "prob" not in output.lower():
        return True
    if size in (width, config.get("projection_dim")):
        return False
    # transformers does not save the labels of a model that has the usual two.
    if size in (1, len(config.get("id2label") or "01")) and "prob" not in output.lower():
        return True
    raise checkpoint.unreadable(
        f"glassfold cannot tell whether the model's output {output!r} is the logits of classes or "
        "an embedding. Export one of those, under the name logits or sentence_embedding"
    )


def _fetch_weights_beside(checkpoint: Checkpoint, path: Path) -> None:
    """Fetch the files that a hub's ONNX file names as holding its weights."""
    import onnx
    from google.protobuf.message import DecodeError

    if not checkpoint.name.startswith(HUB):
        return
    with contextlib.suppress(DecodeError):  # the importer says what is wrong with it
        tensors = onnx.load_model_from_string(read_unzipped(path)).graph.initializer
        names = {e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}
        folder = path.parent.relative_to(checkpoint.folder)
        patterns = [glob.escape((folder / name).as_posix()) for name in sorted(names)]
        checkpoint.fetch([*patterns, (folder / f"{path.name}?data").as_posix()])


def _in_onnxruntime(
    file: Any, tokens: np.ndarray, types: np.ndarray | None = None
) -> list[np.ndarray]:
    from onnx.helper import tensor_dtype_to_np_dtype

    from glassfold.formats.onnx.runtime import declared_inputs

    types = np.zeros_like(tokens) if types is None else types
    fixed = {"attention_mask": np.ones_like(tokens), "token_type_ids": types}
    inputs = [
        fixed.get(given.name, tokens)[None].astype(
            tensor_dtype_to_np_dtype(given.type.tensor_type.elem_type)
        )
        for given in declared_inputs(file)
    ]
    return trial.run(file.SerializeToString(), inputs)
