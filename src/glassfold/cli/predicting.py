"""The body of the command `predict`, which prints, writes or plots the predictions."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from glassfold.cli.loading import load_any_model
from glassfold.cli.printing import print_json, print_output, print_status
from glassfold.data.readers.sources import reading_progress
from glassfold.data.writing import as_csv
from glassfold.drawing.fans import MOST_FANS
from glassfold.files import write_atomically
from glassfold.tasks.predictions import Predictions

_UNDECIDED = 3


def run_predict(
    model: Path, data: Path, out: Path | None, plot: Path | None, as_json: bool, **options: Any
) -> int:
    """Print or write the predictions, and return the exit status. `options` go to `predict`."""
    loaded, status = load_any_model(model), 0
    if is_whole := as_json or plot:
        whole = loaded.predict(data, **options)
    if plot is not None:
        whole.plot(plot)
        print_status(
            f"Wrote the plot to {plot}. It has up to {MOST_FANS} series, the first in the data."
        )
    parts = [whole] if is_whole else loaded._predict_in_parts(data, **options)

    def as_tables() -> Iterator[str]:
        nonlocal status
        for i, part in enumerate(parts):
            status = status or _status(part)
            yield as_csv(part.to_frame(), header=not i)

    if out is not None:
        with reading_progress():
            write_atomically(out, map(str.encode, as_tables()))
        print_status(f"Wrote the predictions to {out}.")
    if as_json:
        print_json(whole.to_dict())
    elif out is None:
        for table in as_tables():
            print_output(table.removesuffix("\n"))
    return _status(whole) if is_whole else status


def _status(predictions: Predictions) -> int:
    return _UNDECIDED if None in predictions._values else 0
