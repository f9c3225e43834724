"""The folder in which `gf.train` keeps a checkpoint for each network that it fits."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import final

from glassfold.errors import GlassfoldError
from glassfold.files import write_atomically


@final
@dataclass(frozen=True)
class CheckpointFolder:
    path: Path

    @property
    def _finished(self) -> Path:
        """The file that marks the whole training run as finished.

        A run may train several networks, so complete checkpoints do not show that it has ended.
        """
        return self.path / "finished"

    def files(self) -> list[Path]:
        return list(self.path.glob("[0-9]*.progress"))

    def empty(self) -> None:
        """Remove the checkpoints, and nothing else that the folder holds."""
        if files := self.files():
            for file in [*files, self._finished]:
                file.unlink(missing_ok=True)

    @contextlib.contextmanager
    def in_use(self, resume: bool) -> Iterator[None]:
        """Use the folder for the training run in this block, and mark it finished at the end.

        Without `resume`, old checkpoints are deleted first, but those of an unfinished run raise an
        error.
        """
        if not resume:
            if self.files() and not self._finished.exists():
                raise GlassfoldError(
                    f"An earlier run did not finish, and its progress is in {self.path}. Give "
                    "resume=True to go on with it, or delete that folder to start afresh."
                )
            self.empty()
        yield
        if self.files():
            write_atomically(self._finished, b"")
