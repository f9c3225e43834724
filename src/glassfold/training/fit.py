"""`gf.fit`: epochs of compiled mini-batch steps, with validation and early stopping."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, final

import jax
import numpy as np
import optax

from glassfold.core.combinators import Map, Named
from glassfold.core.precision import computing_in
from glassfold.core.primitives.weighted import precision_of
from glassfold.core.recursion import nodes
from glassfold.core.term import Network, check_network
from glassfold.core.values import Value
from glassfold.errors import GlassfoldError, GlassfoldWarning, whole_number
from glassfold.files import PathLike
from glassfold.training import steps
from glassfold.training.checkpoints import Checkpoint
from glassfold.training.devices import Devices, digest
from glassfold.training.feeding import Held, Streamed
from glassfold.training.mode import statistics_of, with_statistics
from glassfold.training.objectives import OBJECTIVES, Objective, objective_for
from glassfold.training.progress import progress_bar
from glassfold.training.proof import Proof, Prudence
from glassfold.training.steps import Method
from glassfold.training.trainer import Course, Trainer

_ADAM = optax.adam(1e-3)
_BATCH, _VALIDATION_BATCH = 64, 256
_GROWING = 0.4  # the share of the epochs


@final
@dataclass(frozen=True)
class FitResult:
    """`history` has a dict for each epoch: `epoch`, `loss`, and `validation_loss` if measured."""

    net: Network
    history: list[dict[str, float]]
    epoch: int  # the one whose weights `net` has, counted from 1


def fit(
    net: Network,
    xs: Value,
    ys: Value = None,
    *,
    loss: str | Callable[[Any, Any], Any] = "cross_entropy",
    optimizer: Any = None,
    epochs: int = 5,
    batch_size: int | None = None,
    seed: int = 0,
    shuffle: bool = True,
    buckets: int | None = None,
    validation: Any = None,
    patience: int | None = None,
    average: float | None = None,
    radius: Any = None,
    proof_weight: float | None = None,
    devices: Any = None,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    progress: bool | None = None,
) -> FitResult:
    """Train a network on examples, and give the trained network with its history.

    `xs` and `ys` are lists of examples, stacked arrays or `gf.Padded` batches. An output that is
    a sequence or a tree has a target at each place, and the label −1 there means unlabelled.
    Without `ys`, `xs` is a source of batches `(xs, ys)`: something that can be iterated in each
    epoch, or a function that gives an iterator. Each is one step, unless a `batch_size` cuts it.
    Sequences and trees are padded to one of `buckets` lengths, and each is compiled. By default
    there are up to 6, as far as this run is long enough to repay that.

    `loss` is "cross_entropy" or "binary_cross_entropy" (both take logits), "squared_error"
    (half the sum of squares), "mse", "mae", or a function of one output and its target.
    `optimizer` is any Optax optimiser, by default Adam at 0.001.

    With `patience`, training stops once that many epochs bring no better loss on the
    `validation` pair or source, and the best weights are kept. With `average`, such as 0.99, the
    weights that are validated and returned are an exponential moving average with that decay.

    With a `radius`, as in `gf.around`, the network is trained to be provable. A class's loss is
    then `proof_weight` that of the worst case in the box; any other loss gains `proof_weight`
    times the width of the bounds. The boxes grow during the first two fifths of the epochs.

    Each batch is shared out among the `devices`: by default all that JAX has, in all processes.
    Progress is kept in the file `checkpoint`, and with `resume` the run goes on from there.
    """
    epochs, seed = whole_number("epochs", epochs), whole_number("seed", seed, least=0)
    batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
    if buckets is not None and whole_number("buckets", buckets) and ys is None:
        raise GlassfoldError("buckets is for data in memory. A source has its own.")
    dtype, objective = precision_of(check_network(net)), objective_for(loss, net.cod)
    _check_options(net, objective, optimizer, validation, patience, average)
    if (radius is None and proof_weight is not None) or (resume and checkpoint is None):
        raise GlassfoldError("proof_weight needs a radius, and resume needs a checkpoint.")
    prudence, near = (
        (None, None) if radius is None else Prudence.of(net, objective, radius, proof_weight, dtype)
    )
    method = Method(objective, optimizer or _ADAM, average, dtype, Devices.of(devices), prudence)
    course = Course(epochs, seed, bool(shuffle), patience, 0 if near is None else _GROWING * epochs)
    with computing_in(dtype, net, xs, ys), method.devices.watched():
        training: Held | Streamed
        if ys is None:
            training = Streamed(
                "training", net, method, xs, batch_size, epochs + (near is not None)
            )
        else:
            training = Held(
                "training", net, method, (xs, ys), batch_size or _BATCH, epochs, buckets
            )
        held_out: Held | Streamed | None = None
        if isinstance(validation, tuple | list) and len(validation) == 2:
            held_out = Held("validation", net, method, validation, _VALIDATION_BATCH, epochs)
        elif validation is not None:
            held_out = Streamed("validation", net, method, validation, None, epochs)
        proof = None
        if near is not None:
            each = training.steps or sum(
                len(plan.reaches) for _, plan in training.lessons(None, True)
            )
            proof = Proof(near, np.array(course.grace * each, dtype))
        key = np.random.SeedSequence(seed).generate_state(2)
        start = steps.start(method, net, statistics_of(net, dtype), key, proof)
        trainer = Trainer(method, course, start, training, held_out)
        if checkpoint is not None or method.devices.span_processes:
            data = [examples.fingerprint() for examples in (training, held_out) if examples]
            shape = [(path, node.label) for path, node in nodes(net)]
            options = (
                course,
                batch_size,
                buckets,
                average,
                proof_weight,
                isinstance(loss, str) and loss,
            )
            run = digest((start, data, repr((shape, options))))
            if checkpoint is not None:
                trainer.checkpoint = Checkpoint(checkpoint, run, method.devices.may_write)
                if resume and Path(checkpoint).exists():
                    trainer.resume(trainer.checkpoint)
            method.devices.check_agreement(run, trainer.progress.epoch, trainer.progress.steps)
        with progress_bar(progress if method.devices.may_write else False) as show:
            trained, statistics = trainer.run(show)
        trained = jax.device_put(trained)
    return FitResult(
        with_statistics(trained, statistics), trainer.progress.history, trainer.progress.kept_epoch
    )


def _check_options(
    net: Network, objective: Objective, optimizer: Any, validation: Any, patience: Any, average: Any
) -> None:
    if not net.weight_count:
        raise GlassfoldError("This network has no weights to train.")
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise GlassfoldError("optimizer must be an Optax optimiser, such as optax.adam(1e-3).")
    if patience is not None and whole_number("patience", patience) and validation is None:
        raise GlassfoldError("Stopping early with patience needs validation=(xs, ys).")
    if average is not None and not 0 <= average < 1:
        raise GlassfoldError(f"average is a decay of at least 0 and less than 1, not {average}.")
    while isinstance(net, Named | Map) or len(net) > 1:
        net = [*net.parts.values()][-1]
    squashed = {"cross_entropy": "softmax", "binary_cross_entropy": "sigmoid"}
    for name, last in squashed.items():
        if objective is OBJECTIVES[name] and net.label == last:
            message = f"{name} takes logits, but this network ends in a {last}. Train without it."
            warnings.warn(message, GlassfoldWarning, stacklevel=3)
