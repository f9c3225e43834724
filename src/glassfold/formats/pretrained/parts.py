"""The result of importing a checkpoint, and the layers that several architectures share."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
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

# What a head on a text's encoder can be for, as the classes of transformers name it.
CLASSES, TAGS, ANSWERS = "SequenceClassification", "TokenClassification", "QuestionAnswering"
first_step = Architecture("first", lambda dom, _: ItemAt(dom, 0))


@final
@dataclass(frozen=True)
class Pretrained:
    """An imported checkpoint: its encoder, its pooling, and any head."""

    checkpoint: Checkpoint
    encoder: Network  # from tokens, or from normalised pixels, to its last states
    pool: Term  # from those to one vector, for a new head
    head: "Term | None"  # from those to the logits, if the checkpoint has such a head
    job: str = CLASSES  # what that head is for
    unknown_settings: Sequence[str] = ()  # only a comparison can show these to be harmless
    run_file: Callable[[Any], Any] | None = None  # runs its ONNX file in onnxruntime
    typed_encoder: Network | None = None  # the same from (tokens, token types), if it reads those

    def for_pairs(self) -> "Pretrained":
        """Return the model as it reads two texts that are joined into one input."""
        return self if self.typed_encoder is None else replace(self, encoder=self.typed_encoder)


def read_labels(config: dict[str, Any], count: int) -> list[str]:
    """Return the class labels in a checkpoint's configuration.

    A label that occurs twice, as some of ImageNet's do, gets its class number appended.
    """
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


def get_activation(checkpoint: Checkpoint, name: str) -> Architecture:
    if name in ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"):
        return graph(_gelu_by_tanh)
    known = {"gelu": "gelu", "relu": "relu", "silu": "silu", "swish": "silu", "tanh": "tanh"}
    if name not in known:
        raise checkpoint.refusal(
            f"the model's activation, or hidden_act, is {name!r}, which glassfold does not support"
        )
    return activation(known[name])


def encoder_block(
    dense: list[Network],
    norms: list[Architecture],
    heads: int,
    nonlinearity: Term,
    norm_first: bool,
) -> Architecture:
    """Return a transformer encoder block, built from the given layers.

    `dense` holds six layers: attention's query, key, value and output, and two feed-forward layers.
    """
    query, key, value, output, widen, narrow = dense
    attention = multi_head(
        (query, key, value, output), whole_number("The number of heads", heads), attend()
    )
    feed_forward = identity() >> widen >> nonlinearity >> narrow
    return block(attention, feed_forward, (norms[0], norms[1]), norm_first, identity())
