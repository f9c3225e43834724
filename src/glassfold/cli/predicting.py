"""The body of the command `predict`, which prints, writes or plots the predictions."""

import contextlib
import functools
import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from glassfold.cli.loading import load_any_model
from glassfold.cli.printing import print_output, print_status
from glassfold.data.readers.sources import reading_progress
from glassfold.data.streaming import map_in_threads
from glassfold.data.writing import csv_header, csv_rows
from glassfold.drawing.fans import MOST_FANS
from glassfold.errors import GlassfoldError
from glassfold.files import BLOCK, write_atomically
from glassfold.tasks.predictions import OF_ALL_ROWS, Predictions

_UNDECIDED = 3


def run_predict(
    model: Path, data: Path, out: Path | None, plot: Path | None, as_json: bool, **options: Any
) -> int:
    """Print or write the predictions, and return the exit status. `options` go to `predict`."""
    loaded, undecided = load_any_model(model), 0
    parts: Iterable[Predictions] = loaded._predict_in_parts(data, **options)
    if plot is not None:
        parts = [whole := loaded.predict(data, **options)]
        whole.plot(plot)
        print_status(
            f"Wrote the plot to {plot}. It has up to {MOST_FANS} series, the first in the data."
        )
    with contextlib.closing(_JsonOutput()) as document:

        def counted() -> Iterator[Predictions]:
            nonlocal undecided
            for part in parts:
                undecided += part._undecided
                if as_json:
                    document.add(part)
                yield part

        if out is not None:
            with reading_progress():
                write_atomically(out, map_in_threads(_as_csv, enumerate(counted())))
            print_status(f"Wrote the predictions to {out}.")
        elif as_json:
            for _ in counted():
                pass
        else:  # with no look-ahead, so that the notes follow the last row
            for table in map(_as_csv, enumerate(counted())):
                print_output(table.decode(), end="")
        if as_json:
            document.print()
    return _UNDECIDED if undecided else 0


def _as_csv(numbered: tuple[int, Predictions]) -> bytes:
    columns = numbered[1]._columns()
    return (b"" if numbered[0] else csv_header(columns)) + csv_rows(columns.values())


class _JsonOutput:
    """Gathers the JSON of a table's parts. Each key lists every row, so long ones wait on disk."""

    def __init__(self) -> None:
        self._texts: dict[str, IO[str]] = {}

    def add(self, part: Predictions) -> None:
        try:
            for key, value in part.to_dict().items():
                if is_first := key not in self._texts:
                    self._texts[key] = tempfile.SpooledTemporaryFile(BLOCK, "w+")  # noqa: SIM115
                text = json.dumps(value, allow_nan=False)
                if key not in OF_ALL_ROWS:
                    self._texts[key].write(("[" if is_first else ", ") + text[1:-1])
                elif is_first:
                    self._texts[key].write(text)
        except OSError as error:
            raise GlassfoldError(
                f"Cannot write a temporary file for the JSON: {error.strerror}. Set TMPDIR to a "
                "folder with more room, or write CSV with --out."
            ) from None

    def print(self) -> None:
        for i, (key, file) in enumerate(self._texts.items()):
            print_output(f"{', ' if i else '{'}{json.dumps(key)}: ", end="")
            file.seek(0)
            for text in iter(functools.partial(file.read, BLOCK), ""):
                print_output(text, end="")
            print_output("" if key in OF_ALL_ROWS else "]", end="")
        print_output("}")

    def close(self) -> None:
        for file in self._texts.values():
            file.close()
