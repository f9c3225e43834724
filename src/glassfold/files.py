"""Writing a file so that a failure leaves the old one whole."""

import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from glassfold.errors import GlassfoldError

PathLike = str | os.PathLike[str]


def existing(path: PathLike) -> Path:
    path = Path(path)
    if not path.exists():
        raise GlassfoldError(f"There is no file or folder {path}.")
    return path


def read_bytes(path: PathLike) -> bytes:
    if existing(path).is_dir():
        raise GlassfoldError(f"{path} is a folder, but a file is needed here.")
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise GlassfoldError(f"Cannot read {path}: {error.strerror}.") from None


def check_writable(path: PathLike, inputs: Iterable[PathLike | None] = ()) -> None:
    """Refuse now, before any long work, a path that cannot or must not be written."""
    target = Path(path).resolve()
    if target.is_dir():
        raise GlassfoldError(f"Cannot write {path}: it is a folder.")
    if target.exists() and not target.is_file():
        raise GlassfoldError(f"Cannot write {path}: it is not an ordinary file.")
    if not target.parent.is_dir():
        raise GlassfoldError(f"Cannot write {path}: there is no folder {Path(path).parent}.")
    if not os.access(target.parent, os.W_OK | os.X_OK):
        raise GlassfoldError(f"Cannot write {path}: permission denied.")
    for source in inputs:
        if source and target.exists() and Path(source).exists() and target.samefile(source):
            raise GlassfoldError(f"Cannot write {path}: it is also an input.")


def write_atomically(path: PathLike, content: bytes) -> None:
    check_writable(path)
    target = Path(path).resolve()
    draft = target.with_name(f".glassfold-{secrets.token_hex(6)}.part")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise GlassfoldError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        draft.unlink(missing_ok=True)
