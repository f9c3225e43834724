"""A run's progress in a file, from which it can go on to the very same weights."""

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


@final
@dataclass
class Progress:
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
class Checkpoint:
    """`run` stands for all that the result depends on, so no other run can take this one up."""

    def __init__(self, path: files.PathLike, run: str, may_write: bool) -> None:
        if may_write:
            files.check_writable(path)
        self.path, self.run, self.may_write = Path(path), run, may_write
        self.due = 0.0

    def save(self, progress: Progress, arrays: Value, is_due: bool = False) -> None:
        began = time.monotonic()
        if self.may_write and (is_due or began >= self.due or progress.is_over):
            leaves = [np.array(leaf, order="C") for leaf in jax.tree.leaves(arrays)]
            state = json.dumps(asdict(progress))
            about = {"run": self.run, "progress": state, "checksum": digest((state, leaves))}
            tensors = {str(i): leaf for i, leaf in enumerate(leaves)}
            files.write_atomically(self.path, safetensors.numpy.save(tensors, about))
            self.due = time.monotonic() + max(SECONDS, 50 * (time.monotonic() - began))

    def load(self, like: Value) -> tuple[Progress, Value]:
        raw = files.read_bytes(self.path)
        try:
            tensors = safetensors.numpy.load(raw)
            about = files.safetensors_metadata(raw)
            leaves = [tensors[str(i)] for i in range(len(tensors))]
            is_whole = about["checksum"] == digest((about["progress"], leaves))
        except (safetensors.SafetensorError, LookupError, ValueError):
            is_whole = False
        if not is_whole:
            raise GlassfoldError(f"The checkpoint {self.path} is damaged. Train without resuming.")
        if about.get("run") != self.run:
            raise GlassfoldError(
                f"The checkpoint {self.path} is of a run with other data or options. Repeat that "
                "run exactly, or train without resuming."
            )
        return Progress(**json.loads(about["progress"])), jax.tree.unflatten(
            jax.tree.structure(like), leaves
        )
