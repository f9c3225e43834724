"""What a model keeps of its training data: enough to recognise it, and no row."""

import base64
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast, final

import numpy as np
import pandas as pd

from glassfold.core.pytrees import leaves_of
from glassfold.core.types import atoms
from glassfold.data.kinds import Data
from glassfold.data.readers.sources import is_path
from glassfold.data.readers.tables import as_given, as_pandas
from glassfold.files import STANDARD_INPUT, opened, source_name
from glassfold.ndarrays import Bools
from glassfold.review.sketch import Checksums, Sketch, pack_bits, unpack_bits
from glassfold.tasks.protocol import Examples, Task

FEWEST_TO_DIGEST = 8  # rows; a digest of fewer could confirm a guess at them
_BYTES_AT_ONCE = 2**22


@final
@dataclass(frozen=True)
class RowSet:
    """A single hash of a set of rows, by which a model recognises a file that it was trained on.

    The rows' order does not matter. Only someone who has all the rows can match the hash.
    """

    rows: int
    digest: str
    learnt: str  # in base 64: in the order of their checksums, whether each row was learnt from

    @staticmethod
    def of(checksums: Checksums, is_learnt: Bools) -> "RowSet":
        in_order = is_learnt[np.argsort(checksums, kind="stable")]
        return RowSet(len(checksums), _digest(checksums), pack_bits(in_order))

    def is_of(self, checksums: Checksums) -> bool:
        return len(checksums) == self.rows and _digest(checksums) == self.digest

    def learnt_among(self, checksums: Checksums) -> Bools:
        """Return which of this set's rows the model learnt from, given all their checksums."""
        return unpack_bits(self.learnt)[np.argsort(np.argsort(checksums, kind="stable"))]


def _digest(checksums: Checksums) -> str:
    return hashlib.sha256(np.sort(checksums).astype("<u8").tobytes()).hexdigest()


@final
@dataclass(frozen=True)
class Origin:
    """The record of a model's training: its data's name, hashes and histograms, and its options."""

    name: str
    fingerprint: str
    rows: dict[str, int]
    # The numbers of the test rows, if they came from this data. Older files name pictures here.
    set_aside: list[int | str]
    columns: list[str]  # of a table, in order: what a later file without a header is taken to have
    had_header: bool
    checksums: str = ""  # in older files only: of each training and validation row, in base 64
    imported: str = ""  # the network's source, if only the baselines learnt from this data
    recipe: dict[str, Any] | None = None  # the `options` that were given, and the `versions`
    profile: dict[str, Any] | None = None  # what a `Profile` of the training rows holds
    # For each protected column, the inputs that predict it, strongest first. A strength is 0 for
    # guessing and 1 for certainty.
    proxies: dict[str, list[tuple[str, float]]] = field(default_factory=dict)
    row_sets: tuple[RowSet, ...] = ()  # by which its files are recognised, however they are saved
    sketch: Sketch | None = None  # of the training and validation rows
    is_repaired: bool = False  # then it was tested on the repair's data, which may hold those rows

    @staticmethod
    def from_json(saved: dict[str, Any]) -> "Origin":
        origin = Origin(**saved)
        return replace(
            origin,
            proxies={name: [(c, r) for c, r in pairs] for name, pairs in origin.proxies.items()},
            row_sets=tuple(RowSet(**fields) for fields in saved.get("row_sets", ())),
            sketch=saved.get("sketch") and Sketch(**saved["sketch"]),
        )

    def old_checksums(self) -> Checksums:
        return np.frombuffer(base64.b64decode(self.checksums), "<u8")


def row_checksums(task: Task, examples: Examples) -> Checksums:
    """Hash each row as the model reads it, so that it does not matter how a file was saved."""

    start, digests = hashlib.blake2b(digest_size=8).copy, []  # quicker than making one anew
    for content in _contents([*atoms(task.example_identity(examples))]):
        (checksum := start()).update(content)
        digests.append(checksum.digest())
    return np.frombuffer(b"".join(digests), "<u8")


def _contents(parts: list[Any]) -> Iterator[bytes]:
    """Yield each row's numbers as bytes."""
    if not all(
        isinstance(p, np.ndarray) and p.dtype.kind in "fiub" and p.dtype.isnative for p in parts
    ):
        for row in zip(*parts, strict=True):
            yield b"".join(np.asarray(leaf).tobytes() for leaf in leaves_of(row))
        return
    at_once = max(1, _BYTES_AT_ONCE // max(1, sum(part[:1].nbytes for part in parts)))
    for start in range(0, len(parts[0]), at_once):
        some = (np.ascontiguousarray(part[start : start + at_once]) for part in parts)
        rows = np.hstack([block.reshape(len(block), -1).view(np.uint8) for block in some])
        yield from rows.view(f"V{rows.shape[1]}").ravel().tolist()


def name_of(data: Data) -> str:
    if not is_path(data := as_given(data)):
        return "a list" if isinstance(data, list | tuple) else "a DataFrame"
    return source_name(data) if str(data) == STANDARD_INPUT else Path(data).resolve().name


def fingerprint(data: Data) -> str:
    if isinstance(data := as_pandas(as_given(data)), pd.DataFrame):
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
