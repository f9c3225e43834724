"""Writes a `Deployment` as an ONNX file, and tests that file in onnxruntime."""

import json
from typing import Any

import jax
import numpy as np

from glassfold.core.values import Numeric, TreeValue, Value
from glassfold.data.schema.targets import Classes, Quantity
from glassfold.decoding.decode import decode
from glassfold.decoding.parts import parts_of
from glassfold.errors import GlassfoldError
from glassfold.files import PathLike
from glassfold.formats.agreement import largest_difference
from glassfold.formats.endings import write_zipped_if_named
from glassfold.formats.onnx.exporting import trial
from glassfold.formats.onnx.exporting.exporter import export_network
from glassfold.tasks.deployment import Deployment
from glassfold.tasks.outputs import probabilities


def deploy(deployment: Deployment, path: PathLike) -> float | None:
    """Write the ONNX file, and return how far its outputs in onnxruntime are from the network's.

    The result is the largest difference, or None if onnxruntime is not installed.
    """
    net, target, greedy = deployment.net, deployment.target, deployment.greedy
    described: dict[str, Any] = {"classes": target.values()} if isinstance(target, Classes) else {}
    described |= {"target": target.name} if isinstance(target, Classes | Quantity) else {}
    if isinstance(target, Classes) and target.threshold:
        positive = target.values()[target.positive_class or 0]
        described |= {"positive": positive, "threshold": target.threshold}
    texts = {key: json.dumps(value) for key, value in {**deployment.metadata, **described}.items()}
    ending: Any = {
        "classifies": isinstance(target, Classes),
        "origin": getattr(target, "origin", None),
    }
    content = export_network(
        net, greedy=greedy, prepare=deployment.prepare, metadata=texts, **ending
    )
    difference = None
    if trial.can_run():
        made_up = trial.made_up(
            parts_of(net).encoder.dom if greedy else net.dom, np.random.default_rng(0)
        )
        given, xs = deployment.sample or (made_up, made_up)
        difference = largest_difference(trial.run(content, given), _expected(deployment, xs))
        if not np.isfinite(difference):
            raise GlassfoldError(
                "The ONNX file was not written, since in a trial in onnxruntime it gave a "
                "different result from the model. The model itself is unchanged."
            )
    write_zipped_if_named(path, content)
    return difference


def _expected(deployment: Deployment, xs: Value) -> list[Numeric]:
    net, target = deployment.net, deployment.target
    if deployment.greedy:
        best = [
            decoded.best for decoded in decode(net, xs, strategy="greedy", steps=deployment.greedy)
        ]
        width = max(len(sentence.tokens) + sentence.finished for sentence in best)
        return [np.array([[*s.tokens, *[0] * (width - len(s.tokens))] for s in best])]
    ys = net.batch(xs)
    if isinstance(target, Classes):
        return [ys, probabilities(ys)]
    if isinstance(target, Quantity):
        return [np.asarray(ys, float) + target.origin]
    parts = jax.tree.leaves(ys, is_leaf=lambda part: isinstance(part, TreeValue))
    return jax.tree.leaves([part.values if isinstance(part, TreeValue) else part for part in parts])
