"""Which data a model learnt from, so that no score passes training rows off as new ones."""

import base64
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast, final

import jax
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from glassfold.core.types import atoms
from glassfold.data.kinds import Data
from glassfold.data.notes import note
from glassfold.data.readers.sources import is_path
from glassfold.data.readers.tables import as_pandas
from glassfold.errors import counted
from glassfold.files import STANDARD_INPUT, opened, source_name
from glassfold.ndarrays import Bools
from glassfold.tasks.protocol import Examples, Setup, Task

MOST_CHECKSUMS = 5_000_000  # safetensors limits a file's header to 100 MB
_BYTES_AT_ONCE = 2**22
_OFTEN = 0.02  # a share of rows that repeat by chance


@final
@dataclass(frozen=True)
class Origin:
    name: str
    fingerprint: str
    rows: dict[str, int]
    set_aside: list[int | str]  # the keys of the test rows, if they came from this data
    columns: list[str]  # of a table, in order: what a later file without a header is taken to have
    had_header: bool
    checksums: str = ""  # of the training and validation rows, in base 64
    imported: str = ""  # the network's source, if only the baselines learnt from this data
    recipe: dict[str, Any] | None = None  # the `options` that were given, and the `versions`
    profile: dict[str, Any] | None = None  # what a `Profile` of the training rows holds
    # For each protected column, the inputs that predict it, strongest first. A strength is 0 for
    # guessing and 1 for certainty.
    proxies: dict[str, list[tuple[str, float]]] = field(default_factory=dict)

    @staticmethod
    def from_json(saved: dict[str, Any]) -> "Origin":
        proxies = {name: [*map(tuple, pairs)] for name, pairs in saved.get("proxies", {}).items()}
        return Origin(**saved | {"proxies": proxies})

    @staticmethod
    def of(
        data: Data, setup: Setup, has_own_test: bool, layout: tuple[list[str], bool]
    ) -> "Origin":
        parts = {"training": setup.train, "validation": setup.validation, "test": setup.test}
        rows = {name: len(part.ys) for name, part in parts.items()}
        set_aside = [] if has_own_test else setup.test.keys.tolist()
        seen = np.union1d(
            *(row_checksums(setup.task, part) for part in (setup.train, setup.validation))
        )
        checksums = base64.b64encode(seen[:MOST_CHECKSUMS].astype("<u8").tobytes()).decode()
        return Origin(name_of(data), fingerprint(data), rows, set_aside, *layout, checksums)

    def has_seen(self, task: Task, examples: Examples, data: Data) -> Bools:
        """For each of the examples from `data`, whether training or validation had the same.

        Where few rows are possible, new ones match by chance. Those that did not would be the odd
        ones, so to score them apart would wrong the model."""

        def by_keys() -> Bools:
            return ~np.isin(examples.keys, self.set_aside) & (fingerprint(data) == self.fingerprint)

        if not self.checksums:  # an older model knows only the very file that it learnt from
            return by_keys()
        seen = np.frombuffer(base64.b64decode(self.checksums), "<u8")
        matches = np.isin(row_checksums(task, examples), seen)
        if (chance := (self.profile or {}).get("chance_of_repeats") or 0) < _OFTEN:
            return matches
        others = matches[~(known := by_keys())]
        if is_beyond_repeating(int(others.sum()), len(others), chance):
            return matches
        if others.any() and fingerprint(data) != self.fingerprint:
            note(
                f"{counted(others.sum(), 'row')} of {len(others):,} match a training row. Rows of "
                "this data do that by chance, so they were scored as new ones."
            )
        return known


def is_beyond_repeating(matches: int, rows: int, chance: float) -> bool:
    """At the 1% level. The `chance` is that of a row's neighbours, and a row is likelier than
    those to be a common one, so it is doubled."""
    import scipy

    return matches > 0 and scipy.special.bdtrc(matches - 1, rows, min(1, 2 * chance + 1e-3)) < 0.01


def row_checksums(task: Task, examples: Examples) -> NDArray[np.uint64]:
    """Of the rows as the model reads them, so that it does not matter how a file was saved."""

    def checksum(content: bytes) -> int:
        return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")

    return np.fromiter(map(checksum, _contents([*atoms(task.identity(examples))])), "<u8")


def _contents(parts: list[Any]) -> Iterator[bytes]:
    """Each row's numbers, one after another."""
    if not all(
        isinstance(p, np.ndarray) and p.dtype.kind in "fiub" and p.dtype.isnative for p in parts
    ):
        for row in zip(*parts, strict=True):
            yield b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(row))
        return
    at_once = max(1, _BYTES_AT_ONCE // max(1, sum(part[:1].nbytes for part in parts)))
    for start in range(0, len(parts[0]), at_once):
        some = (np.ascontiguousarray(part[start : start + at_once]) for part in parts)
        yield from map(bytes, np.hstack([own.reshape(len(own), -1).view(np.uint8) for own in some]))


def name_of(data: Data) -> str:
    if not is_path(data):
        return "a list" if isinstance(data, list | tuple) else "a DataFrame"
    return source_name(data) if str(data) == STANDARD_INPUT else Path(data).resolve().name


def fingerprint(data: Data) -> str:
    if isinstance(data := as_pandas(data), pd.DataFrame):
        content = pd.util.hash_pandas_object(data.astype(str), index=False).to_numpy().tobytes()
    elif isinstance(data, list | tuple):
        content = repr(data).encode(errors="replace")
    elif Path(data).is_dir():
        files = sorted(path for path in Path(data).rglob("[!.]*") if path.is_file())
        listing = [(file.relative_to(data).as_posix(), file.stat().st_size) for file in files]
        content = ascii(listing).encode()
    else:
        with opened(data) as file:
            return hashlib.file_digest(cast(Any, file), "sha256").hexdigest()
    return hashlib.sha256(content).hexdigest()
