"""Reads a file that lists which words may be substituted for which."""

import re
from collections.abc import Iterator

from glassfold.data.readers.sources import lines_of
from glassfold.errors import GlassfoldError
from glassfold.files import PathLike, source_name

_ARROW, _MARKS = re.compile(r"->|=>|→|[:=]"), re.compile(r"[,;\t|]")


def _split_words(text: str) -> list[str]:
    """Split at commas and the like, or at spaces if the text has none of those."""
    pieces = _MARKS.split(text) if _MARKS.search(text.strip()) else text.split()
    return [item for item in (piece.strip().strip('"').strip() for piece in pieces) if item]


def read_substitutions(path: PathLike) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yield each line's place (for messages), its words, and their substitutes.

    "good: fine, great" lets one word become others. In "good, fine, great" each word may become any
    of the others.
    """
    for number, line in enumerate(lines_of(path), 1):
        if _split_words(line) and not line.lstrip().startswith("#"):
            place, sides = (
                f"Line {number} of {source_name(path)}",
                [*map(_split_words, _ARROW.split(line))],
            )
            if len(sides) > 2 or not all(sides) or sum(map(len, sides)) < 2:
                raise GlassfoldError(
                    f"{place} is {line.strip()[:60]!r}, which is not a valid substitution. Write a "
                    "word and its substitutes as 'good: fine, great', or words that stand for one "
                    "another as 'good, fine'."
                )
            yield place, sides[0], sides[-1]
