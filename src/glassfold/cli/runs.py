"""What surrounds a training command: its checkpoint, and the other processes of the run."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import final

import glassfold.stopping as stopping
from glassfold.cli.printing import tell
from glassfold.errors import GlassfoldError


@final
@dataclass(frozen=True)
class Run:
    out: Path
    resume: bool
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

    def _files(self) -> list[Path]:
        return list(self.checkpoint.glob("[0-9]*.progress")) if self.may_write else []

    @contextlib.contextmanager
    def under_way(self) -> Iterator[None]:
        """The checkpoint goes only once the block has saved the model."""
        self._join()
        if self.may_write and self.resume and not self._files():
            tell(f"note: There is no checkpoint in {self.checkpoint}, so training starts afresh.")
        elif self._files() and not self.resume:
            tell("note: An earlier run did not finish. This one replaces it; --resume would not.")
        try:
            with stopping.on_request():  # after joining, since JAX then takes the signal for itself
                yield
        except (KeyboardInterrupt, stopping.Stopped):
            if self._files():
                tell("Interrupted. To go on from here, repeat the command with --resume.")
            raise
        else:
            for file in self._files():
                file.unlink()
        finally:
            if self.may_write:
                with contextlib.suppress(OSError):  # it goes only if it is empty
                    self.checkpoint.rmdir()

    def _join(self) -> None:
        if self.coordinator is not None and self.processes is not None and self.process is not None:
            from glassfold.training.devices import join

            join(self.coordinator, self.processes, self.process, self.wait)
        elif (self.coordinator, self.processes, self.process) != (None, None, None):
            raise GlassfoldError("--coordinator, --processes and --process go together.")
