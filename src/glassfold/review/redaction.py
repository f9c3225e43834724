"""Removes quoted values of the training data from a model's notes, before they are stored."""

import re
from collections.abc import Iterable

from glassfold.data.notes import Note
from glassfold.data.readers.cells import category_key
from glassfold.review.origin import Origin

# What `repr` makes of a text. An apostrophe in prose follows a letter, so it opens none.
_QUOTED = re.compile(r"""(?<!\w)('(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")(?!\w)""")


def redact_notes(notes: Iterable[Note], origin: Origin, target: object) -> list[Note]:
    """Return the notes with quoted cells replaced by "…", and folders removed from file paths.

    All quoted text is replaced, unless it names a column or a class, which the model holds anyway,
    or is a word for a blank. Row numbers stay, so that the cells can be looked up.
    """
    public = {*origin.columns, getattr(target, "name", ""), *getattr(target, "labels", ())}
    options = origin.recipe["options"] if origin.recipe else {}
    files = [origin.name, *options.get("test", ()), *options.get("validation", ())]
    folders = re.compile(rf"\S*[/\\](?=(?:{'|'.join(map(re.escape, files))})(?!\w))")

    def redact(quoted: re.Match[str]) -> str:
        is_public = quoted[0] in map(repr, public) or not category_key(quoted[0][1:-1])
        return quoted[0] if is_public else "'…'"

    return [
        Note(folders.sub("", _QUOTED.sub(redact, note.without_numbers or note.text)), note.kind)
        for note in notes
    ]
