"""`gf.fit` runs epochs of compiled mini-batch steps, with validation and early stopping."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, final

import jax
import numpy as np
import optax

from glassfold.core.combinators import Frozen, Map, Named
from glassfold.core.forking import refuse_if_forked
from glassfold.core.precision import computing_in
from glassfold.core.primitives.weighted import precision_of
from glassfold.core.recursion import nodes
from glassfold.core.term import Network, check_network
from glassfold.core.values import Value
from glassfold.errors import GlassfoldError, GlassfoldWarning, whole_number
from glassfold.files import PathLike
from glassfold.progress import progress_bar
from glassfold.training import steps
from glassfold.training.backprop import Optimizer, choose_optimizer
from glassfold.training.certified import CertifiedLoss, GrowingBoxes
from glassfold.training.devices import Devices, digest
from glassfold.training.feeding import InMemory, Streamed
from glassfold.training.formulas import digest_formulas
from glassfold.training.mode import statistics_of, with_statistics
from glassfold.training.objectives import OBJECTIVES, Objective, objective_for, on_probabilities
from glassfold.training.steps import StepSettings
from glassfold.training.trainer import EpochPlan, Trainer

Loss: TypeAlias = str | Callable[[Value, Value], Value]
_ADAM = optax.adam(1e-3)
_BATCH, _VALIDATION_BATCH = 64, 256
_RAMP_SHARE = 0.4  # the share of the epochs in which certified training's boxes grow


@final
@dataclass(frozen=True)
class FitResult:
    """A trained network and the history of its training.

    `history` has a dict for each epoch: `epoch`, `loss`, and `validation_loss` if measured.
    """

    net: Network
    history: list[dict[str, float]]
    epoch: int  # the one whose weights `net` has, counted from 1


def fit(
    net: Network,
    xs: Value,
    ys: Value = None,
    *,
    loss: Loss | Sequence[Loss] = "cross_entropy",
    class_weights: Value = None,
    optimizer: Optimizer | None = None,
    epochs: int = 5,
    batch_size: int | None = None,
    seed: int = 0,
    shuffle: bool = True,
    buckets: int | None = None,
    validation: Value = None,
    patience: int | None = None,
    average: float | None = None,
    radius: Value = None,
    proof_weight: float | None = None,
    devices: int | Sequence[jax.Device] | None = None,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    progress: bool | None = None,
) -> FitResult:
    """Train a network on examples, and give the trained network with its history.

    Args:
        net: The network to start from. It is left as it is.
        xs: The inputs: a list of examples, stacked arrays or a `gf.Padded` batch. Without `ys`, it
            is a source of batches `(xs, ys)`: something that can be iterated in each epoch, or a
            function that gives an iterator.
        ys: The targets, in any of the forms of the inputs. An output that is a sequence or a tree
            has a target at each place, and the label −1 there means unlabelled.
        loss: "cross_entropy" or "binary_cross_entropy" (both take logits), "squared_error" (half
            the sum of squares), "mse", "mae", or a function of one output and its target. For a
            network that gives a tuple, it may be a tuple of these, and their sum is minimised.
        class_weights: For a cross-entropy, what each class's examples count for: a number for each
            class, or a dict from some classes to numbers. With a tuple of losses it is a tuple too,
            with None for an output that has no weights.
        optimizer: Any Optax optimiser, by default Adam at 0.001.
        epochs: The number of passes over the examples, unless `patience` stops it sooner.
        batch_size: The number of examples in a step, by default 64. Each batch of a source is one
            step, unless this is given to cut it.
        seed: The seed of the shuffling and of dropout.
        shuffle: Whether the examples come in a new random order in each epoch. A source's batches
            always come in its own order.
        buckets: How many lengths sequences and trees in memory are padded to. Each is compiled, so
            by default there are up to 6, as far as this run is long enough to repay that.
        validation: A pair `(xs, ys)` or a source of batches, whose loss is measured after each
            epoch.
        patience: Training stops once this many epochs bring no better loss on `validation`, and the
            best weights are kept.
        average: A decay, such as 0.99. The weights that are validated and returned are then an
            exponential moving average with that decay.
        radius: How far each input may move, as in `gf.around`. With it the network is trained to be
            provable over those boxes, which grow during the first two fifths of the epochs.
        proof_weight: How much the boxes count. This share of a class's loss, by default 0.5, is
            that of the worst case in the box. Any other loss gains this times the width of the
            bounds, by default 0.02.
        devices: The devices among which each batch is shared out: a number, or a list from
            `jax.devices()`. By default they are all that JAX has, in all processes.
        checkpoint: A file in which progress is kept. One that an unfinished run left is never
            written over: resume it, or delete it.
        resume: Whether the run goes on from `checkpoint`, if that file exists.
        progress: Whether to show a progress bar. By default it shows in a terminal or a notebook.

    Returns:
        A result whose `net` is the trained network. Its `history` has a dict for each epoch, with
        `epoch`, `loss`, and `validation_loss` if measured. Its `epoch`, counted from 1, is the one
        whose weights `net` has.

    Example:
        >>> import optax
        >>> xs = np.tile([[-1.0], [1.0]], (32, 1))
        >>> net = gf.dense(1).init(gf.Array(1))
        >>> result = gf.fit(net, xs, 2 * xs + 1, loss="mse", optimizer=optax.sgd(0.5), epochs=2)
        >>> [round(weight, 3) for weight in result.net.transition[0].tolist()], len(result.history)
        ([2.0, 1.0], 2)
    """
    refuse_if_forked()
    epochs, seed = whole_number("epochs", epochs), whole_number("seed", seed, least=0)
    batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
    if buckets is not None and whole_number("buckets", buckets) and ys is None:
        raise GlassfoldError(
            "buckets= applies only to data given as xs and ys, but ys is missing. Leave it out "
            "when xs is a source of batches."
        )
    dtype, objective = precision_of(check_network(net)), objective_for(loss, net.cod, class_weights)
    _check_options(net, validation, patience, average)
    objective = _adapt_to_last_layer(objective, net, is_for_proof=radius is not None)
    if (radius is None and proof_weight is not None) or (resume and checkpoint is None):
        raise GlassfoldError(
            "proof_weight needs a radius, and resume needs a checkpoint. Give gf.fit radius= with "
            "proof_weight=, and checkpoint= with resume=True."
        )
    certified = near = None
    if radius is not None:
        certified, near = CertifiedLoss.of(net, objective, radius, proof_weight, dtype)
    settings = StepSettings(
        objective,
        choose_optimizer(_ADAM, optimizer),
        average,
        dtype,
        Devices.of(devices),
        certified,
    )
    epoch_plan = EpochPlan(
        epochs, seed, bool(shuffle), patience, 0 if near is None else _RAMP_SHARE * epochs
    )
    with computing_in(dtype, net, xs, ys), settings.devices.catching_lost_processes():
        training: InMemory | Streamed
        if ys is None:
            training = Streamed(
                "training", net, settings, xs, batch_size, epochs + (near is not None)
            )
        else:
            training = InMemory(
                "training", net, settings, (xs, ys), batch_size or _BATCH, epochs, buckets
            )
        held_out: InMemory | Streamed | None = None
        if isinstance(validation, tuple | list) and len(validation) == 2:
            held_out = InMemory("validation", net, settings, validation, _VALIDATION_BATCH, epochs)
        elif validation is not None:
            held_out = Streamed("validation", net, settings, validation, None, epochs)
        boxes = None
        if near is not None:
            steps_per_epoch = training.steps or sum(
                len(plan.reaches) for _, plan in training.shards(None, True)
            )
            boxes = GrowingBoxes(near, np.array(epoch_plan.grace * steps_per_epoch, dtype))
        key = np.random.SeedSequence(seed).generate_state(2)
        start = steps.start(settings, net, statistics_of(net, dtype), key, boxes)
        trainer = Trainer(settings, epoch_plan, start, training, held_out)

        def digest_run() -> str:
            data = [examples.fingerprint() for examples in (training, held_out) if examples]
            shape = [(path, node.label) for path, node in nodes(net)]
            named_loss: object = isinstance(loss, str) and loss
            named_loss = named_loss if class_weights is None else (named_loss, class_weights)
            options = epoch_plan, batch_size, buckets, average, proof_weight, named_loss
            return digest((start, data, repr((shape, options))))

        def formulas() -> str:
            data = training.data if isinstance(training, InMemory) else None
            return digest_formulas(settings, start, data)

        trainer.open_checkpoint(digest_run, checkpoint, resume, formulas)
        with progress_bar(progress if settings.devices.may_write else False) as show:
            trained, statistics = trainer.run(show)
        trained = jax.block_until_ready(jax.device_put(trained))
    return FitResult(
        with_statistics(trained, statistics), trainer.progress.history, trainer.progress.kept_epoch
    )


def _check_options(
    net: Network, validation: Value, patience: int | None, average: float | None
) -> None:
    if not jax.tree.leaves(net):
        frozen = ": all of them are frozen" * bool(net.weight_count)
        raise GlassfoldError(f"This network has no weights to train{frozen}.")
    if patience is not None and whole_number("patience", patience) and validation is None:
        raise GlassfoldError("Stopping early with patience needs validation=(xs, ys).")
    if average is not None and not 0 <= average < 1:
        raise GlassfoldError(
            f"average must be a decay of at least 0 and less than 1, not {average}."
        )


def _adapt_to_last_layer(objective: Objective, net: Network, is_for_proof: bool) -> Objective:
    """Undo a last softmax or sigmoid before a cross-entropy, which would apply it a second time."""
    while isinstance(net, Named | Frozen | Map) or len(net) > 1:
        net = [*net.parts.values()][-1]
    name = {"softmax": "cross_entropy", "sigmoid": "binary_cross_entropy"}.get(net.label)
    if name is None or objective.check is not OBJECTIVES[name].check:
        return objective
    problem = f"{name} takes logits, but this network ends in a {net.label}."
    if is_for_proof:
        raise GlassfoldError(f"{problem} To train with radius=, remove that last activation.")
    message = f"{problem} The loss undoes that, but is more accurate if you train without it."
    warnings.warn(message, GlassfoldWarning, stacklevel=3)
    return on_probabilities(objective, is_binary=net.label == "sigmoid")
