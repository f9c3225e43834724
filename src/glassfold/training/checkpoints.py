"""Checkpoints, from which an interrupted run resumes and reaches exactly the same weights."""

import json
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import final

import jax
import numpy as np
import safetensors
import safetensors.numpy

import glassfold.files as files
from glassfold.core.values import Value
from glassfold.errors import GlassfoldError
from glassfold.training.devices import digest

SECONDS = 2.0  # between two checkpoints, or longer if writing one takes over a fiftieth of that
_RESTART = "To start afresh, delete it, or on the command line give --restart and not --resume."


@final
@dataclass
class Progress:
    """How far a training run has come, and its losses so far."""

    epoch: int = 1
    steps: int = 0  # taken in this epoch
    loss: float = 0.0  # summed over their terms
    terms: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    kept_epoch: int = 0
    is_over: bool = False

    @property
    def mean_loss(self) -> float:
        return self.loss / max(self.terms, 1)


@final
class CheckpointFile:
    """The file in which a training run keeps its progress.

    `run` is a hash of the data, the initial weights and the options, and `formulas` is a hash of
    the loss and the optimiser. Only a run with the same hashes can resume from the file.
    """

    def __init__(
        self, path: files.PathLike, run: str, formulas: str | None, may_write: bool
    ) -> None:
        if may_write:
            files.check_writable(path)
        self.path, self.may_write = Path(path), may_write
        # Another version of JAX may trace the same formulas differently, so they are compared only
        # within one version.
        self.identity = {"run": run} | ({f"jax {jax.__version__}": formulas} if formulas else {})
        self.due = 0.0

    def save(self, progress: Progress, arrays: Value, is_due: bool = False) -> None:
        """Write the checkpoint if enough time has passed, if `is_due`, or if the run is over."""
        began = time.monotonic()
        if self.may_write and (is_due or began >= self.due or progress.is_over):
            leaves = [np.array(leaf, order="C") for leaf in jax.tree.leaves(arrays)]
            state = json.dumps(asdict(progress))
            metadata = {**self.identity, "progress": state, "checksum": digest((state, leaves))}
            tensors = {str(i): leaf for i, leaf in enumerate(leaves)}
            files.write_atomically(self.path, safetensors.numpy.save(tensors, metadata))
            self.due = time.monotonic() + max(SECONDS, 50 * (time.monotonic() - began))

    def check_replaceable(self) -> None:
        """Refuse to write over anything but an empty file or the checkpoint of a finished run."""
        if self.path.stat().st_size and not self._read()[0].is_over:
            raise GlassfoldError(
                f"An earlier run did not finish, and its progress is in {self.path}. Give "
                "resume=True to go on with it, or delete that file to start afresh."
            )

    def load(self, like: Value) -> tuple[Progress, Value]:
        """Return the saved progress, and the saved arrays in the structure of `like`."""
        progress, leaves, metadata = self._read()
        is_same = all(metadata.get(key, value) == value for key, value in self.identity.items())
        if not is_same or "run" not in metadata:
            raise GlassfoldError(
                f"The checkpoint {self.path} was written by a run with other data or options. To "
                f"resume, give exactly the same ones. {_RESTART}"
            )
        return progress, jax.tree.unflatten(jax.tree.structure(like), leaves)

    def _read(self) -> tuple[Progress, list[np.ndarray], dict[str, str]]:
        raw = files.read_bytes(self.path)
        try:
            tensors = safetensors.numpy.load(raw)
            metadata = files.safetensors_metadata(raw)
            leaves = [tensors[str(i)] for i in range(len(tensors))]
            is_intact = metadata["checksum"] == digest((metadata["progress"], leaves))
        except (safetensors.SafetensorError, LookupError, ValueError):
            is_intact = False
        if not is_intact:
            raise GlassfoldError(f"{self.path} is damaged, or is no checkpoint. {_RESTART}")
        return Progress(**json.loads(metadata["progress"])), leaves, metadata
