"""Classifies the notes of an older model, which stored them as plain text with no kind.

Only here is a note recognised by its wording. That is the wording of past releases, which never
changes.
"""

import re

from glassfold.data.notes import Note

_OVERLAP = "Scores that count them flatter the model, so its verdict goes by any others."
# The numbers that were cited as outliers, in a series and in a table's target.
_OUTLIER = re.compile(
    r"(?:(?<=\()|(?<=, ))-?\d[\d.e+-]*(?= on )|(?<=as with )-?\d[\de+-]*(?:\.\d[\de+-]*)?"
)


def upgrade_note(text: str) -> Note:
    if text.startswith("Left out column "):
        return Note(text, "left_out_column")
    return Note(text, "overlap" if text.endswith(_OVERLAP) else "data", _OUTLIER.sub("…", text))


def tell_of_repair(notes: list[str]) -> bool:
    return any(text.startswith("It was repaired") for text in notes)
