"""Which data a model learnt from, so that a report does not pass training rows off as new ones."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast, final

import pandas as pd

from glassfold.data.sources import STANDARD_INPUT, opened, source_name
from glassfold.tasks.base import Setup


@final
@dataclass(frozen=True)
class Origin:
    name: str
    fingerprint: str
    rows: dict[str, int]
    set_aside: list[Any]  # the keys of the test rows, if they came from this data
    columns: list[str]  # of a table, in order: what a later file without a header is taken to have
    had_header: bool

    @staticmethod
    def of(data: Any, setup: Setup, has_own_test: bool, layout: tuple[list[str], bool]) -> "Origin":
        parts = {"training": setup.train, "validation": setup.validation, "test": setup.test}
        rows = {name: len(part.ys) for name, part in parts.items()}
        set_aside = [] if has_own_test else setup.test.keys.tolist()
        return Origin(name_of(data), fingerprint(data), rows, set_aside, *layout)


def name_of(data: Any) -> str:
    if isinstance(data, pd.DataFrame | list | tuple):
        return "a DataFrame" if isinstance(data, pd.DataFrame) else "a list"
    return source_name(data) if str(data) == STANDARD_INPUT else Path(data).resolve().name


def fingerprint(data: Any) -> str:
    if isinstance(data, pd.DataFrame):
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
