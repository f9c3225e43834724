"""The head of a pretrained model: its original one, none, or one that is newly trained."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, final

import numpy as np

from glassfold.core.composition import frozen, named
from glassfold.core.term import Network
from glassfold.core.types import expect_array
from glassfold.core.values import Numeric, Value
from glassfold.data.schema.targets import Classes, Quantity, Target
from glassfold.errors import GlassfoldError, counted, listed
from glassfold.formats.pretrained.parts import Pretrained, read_labels
from glassfold.layers.dense import layer
from glassfold.ndarrays import Floats
from glassfold.tasks import baselines, outputs
from glassfold.tasks.options import Options
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.preprocessing import moments
from glassfold.tasks.protocol import Examples, Learnt, Task
from glassfold.tasks.recipe import Recipe
from glassfold.tasks.subject import Outputs
from glassfold.training.fit import fit

FINE_TUNING = Recipe(rate=5e-5, weight_decay=0.01, batch_size=32, epochs=3, clip=1.0)


@final
@dataclass(frozen=True)
class Vector:
    """Describes the output of a model with no one target: an embedding, or multi-label logits."""

    name: str
    outputs: int
    labels: tuple[str, ...] = ()

    def describe(self) -> str:
        each = f", the log-odds of each of {listed(self.labels, most=10)}" * bool(self.labels)
        return f"{self.name}: {counted(self.outputs, 'number')}{each}"


def with_original_head(model: Pretrained, name: str | None) -> tuple[Network, Target | Vector]:
    """Return the network with the head that it was published with, and its target."""
    net = (model.encoder >> (model.pool if model.head is None else model.head)).init()
    return net, target_of(model.checkpoint.config, net, model.head is not None, name)


def target_of(
    config: dict[str, Any], net: Network, has_head: bool, name: str | None
) -> Target | Vector:
    count, kind = expect_array(net.cod).size, config.get("problem_type")
    if not has_head:
        return Vector("embedding", count)
    if count == 1:
        return Quantity(name or "score", 0.0, 0.0, 1.0)
    labels = tuple(read_labels(config, count))
    if kind in ("multi_label_classification", "regression"):
        return Vector("scores", count, labels * (kind != "regression"))
    return Classes(name or "label", labels)


def require_target(target: Target | Vector) -> Target:
    """Return the target, or refuse if the output is a vector, which cannot be scored."""
    if isinstance(target, Vector):
        raise GlassfoldError(
            f"This model gives {counted(target.outputs, 'number')} for each input, and no one "
            "answer to score. To predict a target with it, train a model on labelled data with "
            "--net hf:NAME."
        )
    return target


def outputs_to_explain(target: Target | Vector, net: Network) -> Outputs:
    if not isinstance(target, Vector):
        return outputs.explained(target, net)
    if not target.labels:
        return Outputs(net, () if target.name == "embedding" else None)
    meanings = [f"the log-odds of {label!r}" for label in target.labels]
    return Outputs(net, meanings, Classes(target.name, target.labels))


def predictions(
    target: Target | Vector, ys: Numeric, names: Mapping[str, Any] | None = None
) -> Predictions:
    if not isinstance(target, Vector):
        return outputs.predictions(target, ys, names)
    return outputs.vectors(np.asarray(ys, np.float32), target.labels, names)


def check_options(options: Options) -> None:
    if options.is_for_proof:
        raise GlassfoldError(
            "A pretrained network is too deep to be trained for proof. Leave out --vary and "
            "--radius."
        )
    if options.epochs is not None and not options.fine_tune:
        raise GlassfoldError(
            "With a pretrained network, --epochs needs --fine-tune. Otherwise only a new last "
            "layer is fitted, in one step, so it has no epochs."
        )


def train_new_head(
    task: Task,
    features: Network,
    parts: tuple[Examples, Examples],
    options: Options,
    batches: Callable[[Value, Numeric, int], Any] | None = None,
) -> Learnt:
    """Fit a linear head to a pretrained encoder's outputs, and fine-tune both if `options` say so.

    Fine-tuning starts from that head, which spoils the encoder less than a random one does (Kumar
    et al., 2022). `batches` builds a batch source for `fit`, if the inputs must first be converted.
    """
    target = task.target
    train, validation = (part.known_to(target) for part in parts)
    training, held_out = (task.answers(features, part) for part in (train, validation))
    head = _fit_head(target, training, held_out, train.ys, validation.ys)
    if not options.fine_tune:
        return Learnt(task, outputs.in_units(target, frozen(features) >> head), [])

    def pair(part: Examples) -> tuple[Value, Value]:
        return part.xs, outputs.standardised(target, part.ys)

    arguments = FINE_TUNING.arguments(len(train.ys), options.epochs)
    arguments |= {"seed": options.seed, "progress": options.progress, "resume": options.resume}
    arguments |= {"patience": arguments["epochs"], "loss": outputs.loss_for(target)}
    arguments["checkpoint"] = options.checkpoint and Path(options.checkpoint) / "0.progress"
    if batches is None:
        given, held = pair(train), pair(validation)
    else:
        size = arguments.pop("batch_size")
        given, held = (batches(*pair(train), size), None), batches(*pair(validation), size)
    result = fit(features >> head, *given, validation=held, **arguments)
    return Learnt(task, outputs.in_units(target, result.net), result.history)


def _fit_head(target: Target, xs: Floats, held: Floats, ys: Floats, held_ys: Floats) -> Network:
    mean, spread = moments(xs)
    fitting = baselines.Design((xs - mean) / spread, ys)
    choosing = baselines.Design((held - mean) / spread, held_ys)
    transition = baselines.fit_linear_map(target, fitting, choosing, is_thorough=True)
    weight = transition[:, :-1] / spread
    bias = transition[:, -1] - weight @ mean
    return named("head", layer(np.column_stack([weight, bias]).astype(np.float32)))
