"""Writes counterexamples in the format that a file's name implies, and VNN-COMP result files."""

import contextlib
import csv
import io
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from glassfold.errors import GlassfoldError
from glassfold.files import PathLike, blocks
from glassfold.formats.endings import write_zipped_if_named
from glassfold.review.proofs import Proofs, is_picture

if TYPE_CHECKING:
    from glassfold.review.guarantees.guarantee import Guarantee

# In each, the first is for a name with no ending.
OF_ROWS = (".csv", ".json")
_OF_ARRAYS = (".npy", ".npz", *OF_ROWS)
_OF_PICTURES = (".png", *_OF_ARRAYS)
OF_PROPERTIES = (*_OF_ARRAYS, ".txt", ".counterexample")
_RESULTS = (b"sat\n", b"unsat\n", b"unknown\n", b"timeout\n")  # a result file's first line


def endings_for(example: object) -> tuple[str, ...]:
    """Return the file extensions in which a counterexample like `example` can be written."""
    if not isinstance(example, np.ndarray):
        return OF_ROWS
    return _OF_PICTURES if is_picture(example) else _OF_ARRAYS


def ending_of(path: PathLike, endings: tuple[str, ...]) -> str:
    ending = Path(Path(path).name.lower().removesuffix(".gz")).suffix or endings[0]
    if ending not in endings:
        raise GlassfoldError(
            f"Cannot write {path}: the file's name must end in {', '.join(endings[:-1])} or "
            f"{endings[-1]} for this counterexample."
        )
    return ending


def save_counterexample(proofs: "Proofs | Guarantee", path: PathLike) -> None:
    if not isinstance(proofs, Proofs):
        save_rows(proofs._rows_to_save, path)
        return
    endings = OF_PROPERTIES if proofs._witness else endings_for(proofs.counterexample)
    write_zipped_if_named(path, _content(proofs, ending_of(path, endings)))


def save_rows(rows: dict[str, Any] | list[dict[str, Any]], path: PathLike) -> None:
    is_json = ending_of(path, OF_ROWS) == ".json"
    write_zipped_if_named(
        path, (json.dumps(rows) + "\n" if is_json else _csv_of_rows(rows)).encode()
    )


def remove_old_results(path: PathLike) -> None:
    """Delete an earlier VNN-COMP result file, so that it is not mistaken for this run's result."""
    with contextlib.suppress(GlassfoldError, OSError):
        if Path(path).is_file() and next(blocks(path), b"").startswith(_RESULTS):
            Path(path).unlink()


def save_results(proofs: Proofs, path: PathLike) -> None:
    word = "timeout" if proofs._is_late else proofs._details["result"]
    write_zipped_if_named(
        path, f"{word}\n{proofs._witness.text() if proofs._witness else ''}".encode()
    )


def _content(proofs: Proofs, ending: str) -> bytes:
    x, witness, file = proofs.counterexample, proofs._witness, io.BytesIO()
    match ending:
        case ".txt" | ".counterexample" if witness:
            file.write(witness.text().encode())
        case ".json":
            file.write(json.dumps(proofs.to_dict()["counterexample"]).encode() + b"\n")
        case ".npy":
            np.save(file, x[None])
        case ".npz":
            _savez(file, witness.arrays() if witness else {"x": x[None]})
        case ".png":
            from glassfold.drawing.pictures import compared_png

            file.write(compared_png(proofs._original, x))
        case _:
            file.write(_csv(proofs).encode())
    return file.getvalue()


def _savez(file: io.BytesIO, arrays: dict[str, np.ndarray]) -> None:
    """Write an .npz file. `np.savez` would take an array named `file` for its own argument."""
    import zipfile

    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, array)


def _csv(proofs: Proofs) -> str:
    x = proofs.counterexample
    if isinstance(x, np.ndarray):
        rows = [proofs._entry_names(), list(map(str, x.ravel()))]
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
        return text.getvalue()
    return _csv_of_rows(x)


def _csv_of_rows(rows: dict[str, Any] | list[dict[str, Any]]) -> str:
    import pandas as pd

    from glassfold.data.writing import as_csv

    table = pd.DataFrame(rows if isinstance(rows, list) else [rows], dtype=object)
    return as_csv(table.map(_unambiguous))


def _unambiguous(cell: object) -> object:
    """Write a number like 1.234 as 1.2340, so its point is not read as a thousands separator."""
    has_three_decimals = isinstance(cell, float) and re.fullmatch(r"-?\d+\.\d{3}", str(cell))
    return f"{cell}0" if has_three_decimals else cell
