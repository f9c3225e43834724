"""Manages one run of the command `train`: its checkpoint folder, and distributed training."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import final

import glassfold.stopping as stopping
from glassfold.cli.printing import print_status
from glassfold.errors import GlassfoldError
from glassfold.model.checkpoint_folder import CheckpointFolder

_INTERRUPTED = "Interrupted. To go on from here, repeat the command with --resume."


@final
@dataclass(frozen=True)
class Run:
    out: Path
    resume: bool
    restart: bool
    coordinator: str | None
    processes: int | None
    process: int | None
    wait: int

    @property
    def may_write(self) -> bool:
        return not self.process

    @property
    def checkpoint(self) -> Path:
        return self.out.with_name(self.out.name[:200] + ".checkpoint")

    @property
    def _folder(self) -> CheckpointFolder:
        return CheckpointFolder(self.checkpoint)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Wrap training and saving: prepare the checkpoint folder, and remove it on success."""
        self._check_earlier_run()
        self._join()
        if self.may_write and self.restart:
            self._folder.empty()
        if self.may_write and self.resume and not self._folder.files():
            print_status(
                f"note: There is no checkpoint in {self.checkpoint}, so training starts afresh."
            )
        try:
            # Joining makes JAX handle SIGTERM, so our handler must be installed after it.
            with stopping.handling_sigterm(), stopping.if_cut_short(self._on_abrupt_exit):
                yield
        except (KeyboardInterrupt, stopping.Stopped):
            if self.may_write and self._folder.files():
                print_status(_INTERRUPTED)
            raise
        else:
            if self.may_write:
                self._folder.empty()
        finally:
            self._remove_if_empty()

    def _check_earlier_run(self) -> None:
        if self.resume and self.restart:
            raise GlassfoldError("Give --resume or --restart, not both.")
        if self.may_write and self._folder.files() and not (self.resume or self.restart):
            raise GlassfoldError(
                f"An earlier run did not finish, and its progress is in {self.checkpoint}. Add "
                "--resume to go on with it, or --restart to throw it away."
            )

    def _on_abrupt_exit(self) -> None:
        if self.may_write and self._folder.files():
            os.write(2, f"{_INTERRUPTED}\n".encode())
        self._remove_if_empty()

    def _remove_if_empty(self) -> None:
        if self.may_write:
            with contextlib.suppress(OSError):
                self.checkpoint.rmdir()

    def _join(self) -> None:
        if self.coordinator is not None and self.processes is not None and self.process is not None:
            from glassfold.training.devices import join  # it loads JAX

            join(self.coordinator, self.processes, self.process, self.wait)
        elif (self.coordinator, self.processes, self.process) != (None, None, None):
            raise GlassfoldError(
                "--coordinator, --processes and --process go together: to train in several "
                "processes, give all three."
            )
