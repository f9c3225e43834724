"""Reads the entries of a claims file, and finds the models that they name."""

from pathlib import Path
from typing import Any

from glassfold.data.notes import silence
from glassfold.data.readers.sources import is_path
from glassfold.data.readers.toml import Entries, Entry, read_entries

KINDS = "always", "range", "increasing", "decreasing", "ignores", "agrees_with"


def claim_entries(source: Entries) -> list[Entry]:
    return read_entries(source, "claim", ("name", *KINDS, "within", "where", "output"))


def located(model: Any, source: Any) -> Any:
    """Return what a claim `agrees_with`. A file names it relative to its own folder."""
    return Path(source).parent / model if is_path(source) and isinstance(model, str) else model


def claim_files(source: Entries | None) -> list[Path]:
    """List every file that reading these claims opens."""
    with silence():  # they are read again, with any notes
        entries = [] if source is None else claim_entries(source)
    models = (located(entry.values.get("agrees_with"), source) for entry in entries)
    return [Path(each) for each in (source, *models) if is_path(each)]
