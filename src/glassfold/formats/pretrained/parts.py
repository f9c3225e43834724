"""What reading a checkpoint gives, and what the families of model share."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, final

from glassfold.core.composition import identity
from glassfold.core.primitives.routing import ItemAt
from glassfold.core.term import Architecture, Network, Term
from glassfold.core.wiring import Wire, graph
from glassfold.errors import whole_number
from glassfold.formats.pretrained.checkpoint import Checkpoint
from glassfold.layers.activations import activation, tanh
from glassfold.layers.shapes import reduce
from glassfold.layers.transformer import attend, block, multi_head

first_step = Architecture("first", lambda dom, _: ItemAt(dom, 0))


@final
@dataclass(frozen=True)
class Pretrained:
    checkpoint: Checkpoint
    encoder: Network  # from tokens, or from normalised pixels, to its last states
    pool: Term  # from those to one vector, for a new head
    head: "Term | None"  # from those to the logits, if the checkpoint has such a head
    skipped: str = ""  # the kind of head that it has instead
    unknown_settings: Sequence[str] = ()  # which only a check against the source can clear
    run_file: Callable[[Any], Any] | None = None  # its ONNX file, in onnxruntime


def labels_of(config: dict[str, Any], count: int) -> list[str]:
    """Labels that repeat, as two of ImageNet's do, are told apart by their numbers."""
    named = config.get("id2label") or config.get("label_names") or {}
    names = dict(enumerate(named)) if isinstance(named, list) else named
    by_number = {int(number): str(name) for number, name in names.items()}
    spelt = "LABEL_{}" if "model_type" in config else "{}"  # as each library would have it
    labels = [by_number.get(number, spelt.format(number)) for number in range(count)]
    uses = Counter(labels)
    return [f"{label} ({i})" if uses[label] > 1 else label for i, label in enumerate(labels)]


def unit_length(x: Wire) -> Wire:
    return x / activation("sqrt")(reduce("sum")(x**2) + 1e-24)


def _gelu_by_tanh(x: Wire) -> Wire:
    return (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2 * x


def activation_named(checkpoint: Checkpoint, name: str) -> Architecture:
    if name in ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"):
        return graph(_gelu_by_tanh)
    known = {"gelu": "gelu", "relu": "relu", "silu": "silu", "swish": "silu", "tanh": "tanh"}
    if name not in known:
        raise checkpoint.refusal(f"its activation, or hidden_act, is {name!r}")
    return activation(known[name])


def encoder_block(
    dense: list[Network], norms: list[Architecture], heads: int, bend: Term, norm_first: bool
) -> Architecture:
    """`dense` gives the queries, keys, values and output, and then widens and narrows."""
    query, key, value, output, widen, narrow = dense
    attention = multi_head(
        (query, key, value, output), whole_number("The number of heads", heads), attend()
    )
    feed_forward = identity() >> widen >> bend >> narrow
    return block(attention, feed_forward, (norms[0], norms[1]), norm_first, identity())
