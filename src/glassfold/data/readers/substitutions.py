"""A file that lists which words may stand for which."""

import re
from collections.abc import Iterator

from glassfold.data.readers.sources import lines_of
from glassfold.errors import GlassfoldError
from glassfold.files import PathLike, source_name

_ARROW, _MARKS = re.compile(r"->|=>|→|[:=]"), re.compile(r"[,;\t|]")


def _items(text: str) -> list[str]:
    """Spaces part the words only of a line that has no other marks."""
    each = _MARKS.split(text) if _MARKS.search(text.strip()) else text.split()
    return [item for item in (own.strip().strip('"').strip() for own in each) if item]


def read_substitutions(path: PathLike) -> Iterator[tuple[str, list[str], list[str]]]:
    """For each line: its place, some words, and what each of them may become.

    "good: fine, great" lets one word become others. In "good, fine, great" each may become any.
    """
    for number, line in enumerate(lines_of(path), 1):
        if _items(line) and not line.lstrip().startswith("#"):
            place, sides = (
                f"Line {number} of {source_name(path)}",
                [*map(_items, _ARROW.split(line))],
            )
            if len(sides) > 2 or not all(sides) or sum(map(len, sides)) < 2:
                raise GlassfoldError(
                    f"{place} is {line.strip()[:60]!r}. Write a word and its substitutes as "
                    "'good: fine, great', or words that stand for one another as 'good, fine'."
                )
            yield place, sides[0], sides[-1]
