"""`gf.fit`: epochs of compiled mini-batch steps, with validation and early stopping."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray

from glassfold.core.batching import spans
from glassfold.core.combinators import Map, Named
from glassfold.core.packing import Store, pack, size
from glassfold.core.precision import computing_in
from glassfold.core.primitives.weighted import precision_of
from glassfold.core.term import Network, check_network
from glassfold.core.values import Value
from glassfold.errors import GlassfoldError, GlassfoldWarning, counted, whole_number
from glassfold.training import steps
from glassfold.training.mode import Statistics, statistics_of, with_statistics
from glassfold.training.objectives import OBJECTIVES, Objective, objective_for
from glassfold.training.progress import progress_bar
from glassfold.training.proof import Proof, Prudence
from glassfold.training.schedule import Schedule, by_length, in_order, shuffled
from glassfold.training.steps import Method, State, Tally

_ADAM = optax.adam(1e-3)
_SECONDS_PER_CALL = 0.2  # long enough to hide the call, short enough for the bar and Ctrl-C
_VALIDATION_BATCH = 256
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
    ys: Value,
    *,
    loss: str | Callable[[Any, Any], Any] = "cross_entropy",
    optimizer: Any = None,
    epochs: int = 5,
    batch_size: int = 64,
    seed: int = 0,
    shuffle: bool = True,
    validation: tuple[Value, Value] | None = None,
    patience: int | None = None,
    average: float | None = None,
    radius: Any = None,
    proof_weight: float | None = None,
    progress: bool | None = None,
) -> FitResult:
    """Train a network on examples, and give the trained network with its history.

    `xs` and `ys` are lists of examples, stacked arrays or `gf.Padded` batches. An output that is
    a sequence or a tree has a target at each place, and the label −1 there means unlabelled.

    `loss` is "cross_entropy" or "binary_cross_entropy" (both take logits), "squared_error"
    (half the sum of squares), "mse", "mae", or a function of one output and its target.
    `optimizer` is any Optax optimiser, by default Adam at 0.001.

    With `patience`, training stops once that many epochs bring no better loss on the
    `validation` pair, and the best weights are kept. With `average`, such as 0.99, the weights
    that are validated and returned are an exponential moving average with that decay.

    With a `radius`, as in `gf.around`, the network is trained to be provable. A class's loss is
    then `proof_weight` that of the worst case in the box; any other loss gains `proof_weight`
    times the width of the bounds. The boxes grow during the first two fifths of the epochs.
    """
    epochs, batch_size = whole_number("epochs", epochs), whole_number("batch_size", batch_size)
    seed, objective = whole_number("seed", seed, least=0), objective_for(loss)
    _check_options(check_network(net), objective, optimizer, validation, patience, average)
    method = Method(objective, optimizer or _ADAM, average, precision_of(net))
    if radius is not None:
        prudence, near, proof_weight = Prudence.of(
            net, objective, radius, proof_weight, method.dtype
        )
        method = replace(method, prudence=prudence)
    elif proof_weight is not None:
        raise GlassfoldError("proof_weight needs a radius.")
    with computing_in(method.dtype, net, xs, ys):
        train = _Examples.of("training", net, method, xs, ys)
        held_out = _Examples.of("validation", net, method, *validation) if validation else None
        batch_size = min(batch_size, len(train.spans))
        per_epoch, growing = math.ceil(len(train.spans) / batch_size), _GROWING * epochs
        proof = None
        if radius is not None:
            proof = Proof(near, *np.array([proof_weight, growing * per_epoch], method.dtype))
        trainer = _Trainer(method, net, train, seed, proof)
        history: list[dict[str, float]] = []
        kept, kept_epoch, least = trainer.snapshot(), 0, math.inf
        with progress_bar(epochs * per_epoch, progress) as show:
            for epoch in range(1, epochs + 1):
                if shuffle:
                    plan = shuffled(train.spans, batch_size, np.random.default_rng([seed, epoch]))
                else:
                    plan = in_order(train.spans, batch_size)
                record = {"epoch": epoch, "loss": math.nan}
                for done, mean in trainer.epoch(epoch, plan):
                    record["loss"] = mean
                    show((epoch - 1) * per_epoch + done, _caption(record, history, epochs))
                history.append(record)
                if held_out:
                    record["validation_loss"] = trainer.validate(epoch, held_out)
                if patience is None:
                    continue
                if record["validation_loss"] < least:
                    kept, kept_epoch, least = trainer.snapshot(), epoch, record["validation_loss"]
                elif epoch - max(kept_epoch, growing if proof else 0) >= patience:
                    break
        if patience is None:
            kept, kept_epoch = trainer.snapshot(), epochs
    if not all(np.isfinite(leaf).all() for leaf in map(np.asarray, jax.tree.leaves(kept))):
        raise _diverged("A weight", f"by the end of epoch {kept_epoch}")
    return FitResult(with_statistics(*kept), history, kept_epoch)


@final
@dataclass(frozen=True)
class _Examples:
    data: Store
    spans: NDArray[Any]

    @staticmethod
    def of(role: str, net: Network, method: Method, xs: Value, ys: Value) -> "_Examples":
        data = pack(net.dom, xs, method.dtype), method.objective.targets(net.cod, ys, method.dtype)
        inputs, targets = map(size, data)
        if inputs != targets or not inputs:
            raise GlassfoldError(
                f"The {role} data has {counted(inputs, 'input')} and {counted(targets, 'target')}."
            )
        for name, store in zip(("inputs", "targets"), data, strict=True):
            if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(store)):
                raise GlassfoldError(
                    f"The {role} {name} hold NaN or infinite values. Drop or fill them first."
                )
        return _Examples(jax.device_put(data), spans(data))


@final
class _Trainer:
    def __init__(
        self, method: Method, net: Network, examples: _Examples, seed: int, proof: Proof | None
    ) -> None:
        self.method, self.examples = method, examples
        key_data = np.random.SeedSequence(seed).generate_state(2)
        self.state: State = steps.start(
            method, net, statistics_of(net, method.dtype), key_data, proof
        )
        self.steps_per_call = 16

    def epoch(self, epoch: int, plan: Schedule) -> Iterator[tuple[int, float]]:
        """Takes the steps, and yields after each call how many are done and their mean loss."""
        batches, total, terms = jax.device_put(plan.batches), 0.0, 0.0
        for first, end, reach in plan.runs():
            while first < end:
                stop, began = min(end, first + self.steps_per_call), time.perf_counter()
                self.state, tally = steps.advance(
                    self.method, reach, self.state, self.examples.data, batches, first, stop
                )
                loss, count = _read(tally, "The loss", f"by step {stop:,} of epoch {epoch}")
                pace = (stop - first) / max(time.perf_counter() - began, 1e-6)
                self.steps_per_call = max(1, int(pace * _SECONDS_PER_CALL))
                first, total, terms = stop, total + loss, terms + count
                yield stop, total / max(terms, 1)

    def validate(self, epoch: int, examples: _Examples) -> float:
        plan = by_length(examples.spans, min(_VALIDATION_BATCH, len(examples.spans)))
        method, total, terms = replace(self.method, optimizer=None, average=None), 0.0, 0.0
        for first, stop, reach in plan.runs():
            tally = steps.measure(
                method,
                reach,
                self.model,
                self.state.proof,
                examples.data,
                plan.batches,
                first,
                stop,
            )
            loss, count = _read(tally, "The validation loss", f"after epoch {epoch}")
            total, terms = total + loss, terms + count
        return total / max(terms, 1)

    @property
    def model(self) -> tuple[Network, Statistics]:
        return self.state.averaged or self.state.net, self.state.statistics

    def snapshot(self) -> tuple[Network, Statistics]:
        """A copy of the model, since the next step reuses its buffers."""
        copy: tuple[Network, Statistics] = jax.tree.map(jnp.copy, self.model)
        return copy


def _read(tally: Tally, what: str, when: str) -> tuple[float, int]:
    loss, terms, lengths_agree = jax.device_get(tally)
    if not lengths_agree:
        raise GlassfoldError("A target is not as long as the network's output for its example.")
    if not np.isfinite(loss):
        raise _diverged(what, when)
    return float(loss), int(terms)


def _diverged(what: str, when: str) -> GlassfoldError:
    return GlassfoldError(
        f"{what} became NaN or infinite {when}, so training stopped. "
        "Try a lower learning rate, gradient clipping, or inputs on a smaller scale."
    )


def _caption(record: dict[str, float], history: list[dict[str, float]], epochs: int) -> str:
    caption = f"epoch {record['epoch']}/{epochs}  loss {record['loss']:.4f}"
    if history and "validation_loss" in history[-1]:
        caption += f"  validation {history[-1]['validation_loss']:.4f}"
    return caption


def _check_options(
    net: Network, objective: Objective, optimizer: Any, validation: Any, patience: Any, average: Any
) -> None:
    if not net.weight_count:
        raise GlassfoldError("This network has no weights to train.")
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise GlassfoldError("optimizer must be an Optax optimiser, such as optax.adam(1e-3).")
    if validation is not None and not (
        isinstance(validation, tuple | list) and len(validation) == 2
    ):
        raise GlassfoldError("validation must be a pair (xs, ys).")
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
