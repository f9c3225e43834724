"""The commands' cache of compiled programs.

Whoever can write to it can run code, so it is used only if it belongs to this user alone.
"""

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
    """Turn on JAX's compilation cache, unless JAX is loaded already or has a cache folder set."""
    chosen = os.environ.get("GLASSFOLD_CACHE")
    if chosen == "off" or "jax" in sys.modules or "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    with contextlib.suppress(OSError, RuntimeError):  # without a cache it is only slower
        cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        root = Path(chosen or Path(cache_home) / "glassfold").resolve()
        folder = root / _processor()
        for path in (root, folder):
            path.mkdir(0o700, parents=True, exist_ok=True)
        if is_private(folder):
            _trim(folder)
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
            os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


def remove_damaged_entry(warning: str) -> bool:
    """If JAX warned of a cache entry that it cannot read, remove the entry and return True.

    JAX goes on to compile the program, but would never write over the damaged entry.
    """
    match = re.match(r"Error reading persistent compilation cache entry for '([\w.-]+)'", warning)
    if match and (folder := os.environ.get("JAX_COMPILATION_CACHE_DIR")):
        with contextlib.suppress(OSError):
            for entry in Path(folder).glob(f"{match[1]}-*-cache"):  # it does not say which of them
                entry.unlink()
            return True
    return False


def is_private(folder: Path) -> bool:
    """Return whether the folder is safe from other users, who can neither enter nor replace it."""
    if not hasattr(os, "getuid"):
        return folder.is_relative_to(Path.home())
    status, sticky = folder.lstat(), 0o1000
    above = [parent.stat() for parent in folder.parents]
    return (status.st_uid, status.st_mode & 0o077) == (os.getuid(), 0) and all(
        parent.st_uid in (0, os.getuid())
        and (not parent.st_mode & 0o022 or parent.st_mode & sticky)
        for parent in above
    )


def _processor() -> str:
    """Return a name for this kind of processor.

    Each kind has its own cache, since machines that share a home folder may be unable to run each
    other's code.
    """
    features = platform.machine(), processor_features()
    return hashlib.sha256(repr(features).encode()).hexdigest()[:16]


def _trim(folder: Path) -> None:
    """Delete the oldest entries, until the cache holds at most `MOST_BYTES`."""
    files, total = [(entry.stat(), entry.path) for entry in os.scandir(folder)], 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        if (total := total + status.st_size) > MOST_BYTES:
            Path(path).unlink()
