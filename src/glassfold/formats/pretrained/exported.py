"""A model of text that Optimum exported to ONNX, on its tokens alone."""

from pathlib import Path
from typing import Any

from glassfold.core.composition import identity, named
from glassfold.core.primitives.affine import Zeros
from glassfold.core.types import Array, Seq, Token, atoms
from glassfold.core.wiring import Wire, graph, record
from glassfold.formats.agreement import Agreement
from glassfold.formats.pretrained.bert import pooling
from glassfold.formats.pretrained.checkpoint import Checkpoint
from glassfold.formats.pretrained.parts import Pretrained
from glassfold.layers.schemes import map_


def exported_text_model(checkpoint: Checkpoint, path: Path) -> tuple[Pretrained, Agreement | None]:
    """A text is one segment with no padding, so its mask is all 1 and its segments are all 0."""
    from glassfold.formats.onnx import checked_from_onnx

    file = checked_from_onnx(path, codes_as_numbers=False, ones=("attention_mask",))
    net, names = file.net, getattr(file.net, "inputs", ()) or ("input_ids",)
    doms = dict(zip(names, atoms(net.dom), strict=False))
    if set(doms) - {"token_type_ids"} != {"input_ids"} or not isinstance(doms["input_ids"], Seq):
        raise checkpoint.refusal(f"its ONNX file takes {', '.join(names)}, and not a text's tokens")

    def zeros(token: Token) -> Any:
        return map_(graph(lambda _: record(Zeros((), token), ((),))))

    def on_tokens(tokens: Wire) -> Wire:
        given = (tokens if n == "input_ids" else zeros(dom.item)(tokens) for n, dom in doms.items())
        return next(atoms(net(*given)))

    encoder = named("encoder", graph(lambda tokens: on_tokens(tokens))).init(doms["input_ids"])
    if not isinstance(encoder.cod, Seq):
        return Pretrained(checkpoint, encoder, identity(), identity()), file.agreement
    width = checkpoint.config.get("hidden_size") or checkpoint.config.get("dim")
    if width and encoder.cod.item != Array(width):
        raise checkpoint.refusal("its ONNX file gives scores for each token, and not their states")
    return Pretrained(checkpoint, encoder, pooling(checkpoint), None), file.agreement
