"""The loop around the compiled steps: epochs, validation, early stopping and checkpoints."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import final

import jax
import numpy as np

import glassfold.stopping as stopping
from glassfold.core.term import Network
from glassfold.errors import GlassfoldError
from glassfold.files import PathLike
from glassfold.progress import Show
from glassfold.training import steps
from glassfold.training.checkpoints import CheckpointFile, Progress
from glassfold.training.feeding import InMemory, Streamed
from glassfold.training.mode import Statistics
from glassfold.training.steps import State, StepRange, StepSettings, Tally

_SECONDS_PER_CALL = 0.2  # long enough to hide the call, short enough for the bar and Ctrl-C
_STEPS_PER_CALL = 16  # at first; and always across processes, which must keep in step


@final
@dataclass(frozen=True)
class EpochPlan:
    epochs: int
    seed: int
    shuffle: bool
    patience: int | None
    grace: float  # the epochs in which patience does not run out


@final
class Trainer:
    """Runs the epochs of one training run."""

    def __init__(
        self,
        settings: StepSettings,
        epoch_plan: EpochPlan,
        state: State,
        training: InMemory | Streamed,
        validation: InMemory | Streamed | None,
    ) -> None:
        self.settings = settings
        self.epoch_plan = epoch_plan
        self.state = settings.devices.replicate(state)
        self.training, self.validation = training, validation
        self.progress, self.steps_per_call = Progress(), _STEPS_PER_CALL
        self.kept = self._snapshot() if epoch_plan.patience else None
        self.checkpoint: CheckpointFile | None = None

    def open_checkpoint(
        self,
        run: Callable[[], str],
        path: PathLike | None,
        resume: bool,
        formulas: Callable[[], str] | None = None,
    ) -> None:
        """Open the checkpoint, resuming from it if asked, and check that all processes agree.

        `run` and `formulas` compute the hashes that identify this run in a `CheckpointFile`. They
        are passed as functions because they are slow.
        """
        devices = self.settings.devices
        if path is None and not devices.span_processes:
            return
        digest = run()
        if path is not None:
            self.checkpoint = CheckpointFile(
                path, digest, formulas() if formulas else None, devices.may_write
            )
            if resume and Path(path).exists():
                self.progress, (state, self.kept) = self.checkpoint.load((self.state, self.kept))
                self.state = devices.replicate(state)
            elif devices.may_write and Path(path).exists():
                self.checkpoint.check_replaceable()
        devices.check_agreement(digest, self.progress.epoch, self.progress.steps)

    def run(self, show: Show) -> tuple[Network, Statistics]:
        """Train to the end, and return the network and batch-norm statistics that were kept."""
        with stopping.deferred():
            return self._run(show)

    def _run(self, show: Show) -> tuple[Network, Statistics]:
        progress, epoch_plan = self.progress, self.epoch_plan
        while not progress.is_over:
            self._epoch(show)
            record = {"epoch": progress.epoch, "loss": progress.mean_loss}
            if self.validation is not None:
                record["validation_loss"] = self._validate(self.validation)
            least = min(
                (past.get("validation_loss", 0) for past in progress.history), default=math.inf
            )
            if epoch_plan.patience is None:
                progress.kept_epoch = progress.epoch
            elif record["validation_loss"] < least:
                self.kept, progress.kept_epoch = self._snapshot(), progress.epoch
            waited = progress.epoch - max(progress.kept_epoch, epoch_plan.grace)
            progress.is_over = progress.epoch == epoch_plan.epochs or waited >= (
                epoch_plan.patience or math.inf
            )
            progress.history.append(record)
            progress.epoch += 1
            progress.steps = progress.loss = progress.terms = 0
            self._save()
        kept: tuple[Network, Statistics] = self.kept or self._snapshot()
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(kept)):
            raise _divergence_error("A weight", f"by the end of epoch {progress.kept_epoch}")
        return kept

    def _epoch(self, show: Show) -> None:
        progress = self.progress
        epoch_plan = self.epoch_plan
        devices = self.settings.devices
        before = 0
        random = (
            np.random.default_rng([epoch_plan.seed, progress.epoch]) if epoch_plan.shuffle else None
        )
        for data, plan in self.training.shards(random, is_ordered=True):
            plan = plan.divisible_by(devices.count)
            batches = devices.replicate(plan.batches)
            for first, end, reach in plan.runs():
                while (first := max(first, progress.steps - before)) < end:
                    stop, began = min(end, first + self.steps_per_call), time.perf_counter()
                    span = StepRange(data, batches, first, stop, reach, plan.has_gaps)
                    self.state, tally = steps.advance(self.settings, self.state, span)
                    progress.steps = before + stop
                    when = f"by step {progress.steps:,} of epoch {progress.epoch}"
                    loss, terms = _read_tally(tally, "The loss", when)
                    progress.loss, progress.terms = progress.loss + loss, progress.terms + terms
                    if not devices.span_processes:
                        pace = (stop - first) / max(time.perf_counter() - began, 1e-6)
                        self.steps_per_call = max(1, int(pace * _SECONDS_PER_CALL))
                    if devices.any(stopping.is_requested.is_set()):
                        self._save(is_due=True)
                        raise stopping.Stopped
                    self._save()
                    steps_per_epoch = self.training.steps
                    done = (progress.epoch - 1) * (steps_per_epoch or 0) + progress.steps
                    show(
                        done,
                        steps_per_epoch and steps_per_epoch * epoch_plan.epochs,
                        self._caption(),
                    )
            before += len(plan.reaches)

    def _validate(self, examples: InMemory | Streamed) -> float:
        settings, total, terms = replace(self.settings, optimizer=None, average=None), 0.0, 0
        for data, plan in examples.shards(None, is_ordered=False):
            plan = plan.divisible_by(settings.devices.count)
            batches = settings.devices.replicate(plan.batches)
            for first, stop, reach in plan.runs():
                span = StepRange(data, batches, first, stop, reach, plan.has_gaps)
                tally = steps.measure(settings, self._model, self.state.boxes, span)
                loss, count = _read_tally(
                    tally, "The validation loss", f"after epoch {self.progress.epoch}"
                )
                total, terms = total + loss, terms + count
        return total / max(terms, 1)

    @property
    def _model(self) -> tuple[Network, Statistics]:
        return self.state.averaged or self.state.net, self.state.statistics

    def _snapshot(self) -> tuple[Network, Statistics]:
        """Copy the network and its batch-norm statistics, which the next step would overwrite."""
        return jax.tree.map(np.array, self._model)

    def _save(self, is_due: bool = False) -> None:
        if self.checkpoint is not None:
            self.checkpoint.save(self.progress, (self.state, self.kept), is_due)

    def _caption(self) -> str:
        progress = self.progress
        caption = f"epoch {progress.epoch}/{self.epoch_plan.epochs}  loss {progress.mean_loss:.4f}"
        if progress.history and self.validation is not None:
            caption += f"  validation {progress.history[-1]['validation_loss']:.4f}"
        return caption


def _read_tally(tally: Tally, what: str, when: str) -> tuple[float, int]:
    """Return the accumulated loss and its number of terms.

    Raise an error if the loss is not finite, or if a target's length differed from its output's.
    """
    loss, terms, lengths_agree = jax.device_get(tally)
    if not lengths_agree:
        raise GlassfoldError(
            "A target is not as long as the network's output for its example. Give a target for "
            "each step or node of the output."
        )
    if not np.isfinite(loss):
        raise _divergence_error(what, when)
    return float(loss), int(terms)


def _divergence_error(what: str, when: str) -> GlassfoldError:
    return GlassfoldError(
        f"{what} became NaN or infinite {when}, so training stopped. "
        "Try a lower learning rate, gradient clipping, or inputs on a smaller scale."
    )
