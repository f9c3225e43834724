"""The command `clean`, which removes traces of the training rows from an older model file."""

from pathlib import Path
from typing import Annotated

from glassfold.cli import flags
from glassfold.cli.flags import ModelPath, option
from glassfold.cli.loading import load_model
from glassfold.cli.printing import print_status
from glassfold.files import check_writable


@flags.reads_tables
def clean(
    model: ModelPath,
    out: Annotated[Path, option("FILE.gf", "The file to write.")],
    training_data: Annotated[
        Path | None,
        option("DATA", "What it was trained on, to find its rare categories and words."),
    ] = None,
) -> None:
    """Copy a model from an earlier release, removing what could reveal its training rows."""
    check_writable(out, [model, training_data])
    load_model(model).clean(training_data).save(out)
    print_status(f"Wrote the cleaned model to {out}.")
