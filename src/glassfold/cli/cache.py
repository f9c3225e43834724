"""The commands' cache of compiled programs. Whoever can write to it can run code, so it is used
only if it belongs to this user alone."""

import contextlib
import hashlib
import os
import platform
import re
import sys
from pathlib import Path

from glassfold.files import processor_features

MOST_BYTES = 2**29


def use_cache() -> None:
    """Tells JAX, unless that is running already or has a cache of the user's choosing."""
    chosen = os.environ.get("GLASSFOLD_CACHE")
    if chosen == "off" or "jax" in sys.modules or "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    with contextlib.suppress(OSError, RuntimeError):  # no cache is only slower
        usual = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        root = Path(chosen or Path(usual) / "glassfold").resolve()
        folder = root / _processor()
        for own in (root, folder):
            own.mkdir(0o700, parents=True, exist_ok=True)
        if is_private(folder):
            _trim(folder)
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
            os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


def forget_damaged(warning: str) -> bool:
    """Whether this is JAX's warning of an entry that it cannot read, and the entry was removed.

    JAX goes on to compile the program, but would never write over the damaged entry.
    """
    found = re.match(r"Error reading persistent compilation cache entry for '([\w.-]+)'", warning)
    if found and (folder := os.environ.get("JAX_COMPILATION_CACHE_DIR")):
        with contextlib.suppress(OSError):
            for entry in Path(folder).glob(f"{found[1]}-*-cache"):  # it does not say which of them
                entry.unlink()
            return True
    return False


def is_private(folder: Path) -> bool:
    """No one else may enter the folder, or put another in its place."""
    if not hasattr(os, "getuid"):
        return folder.is_relative_to(Path.home())
    own, sticky = folder.lstat(), 0o1000
    above = [parent.stat() for parent in folder.parents]
    return (own.st_uid, own.st_mode & 0o077) == (os.getuid(), 0) and all(
        one.st_uid in (0, os.getuid()) and (not one.st_mode & 0o022 or one.st_mode & sticky)
        for one in above
    )


def _processor() -> str:
    """A home folder may be shared by machines that cannot run each other's code."""
    about = platform.machine(), processor_features()
    return hashlib.sha256(repr(about).encode()).hexdigest()[:16]


def _trim(folder: Path) -> None:
    files, total = [(entry.stat(), entry.path) for entry in os.scandir(folder)], 0
    for about, path in sorted(files, key=lambda file: -file[0].st_mtime):
        if (total := total + about.st_size) > MOST_BYTES:
            Path(path).unlink()
