"""Decides a column's decimal mark: whether 1,234 is about one or about a thousand.

Most numbers can be read in one way only, and they vote on how the ambiguous ones are read. A few
votes against the expected mark are an error, and it takes many to overturn it. Because of that gap
between few and many, adding one row never silently changes how another is read.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from glassfold.ndarrays import Bools

POINT, COMMA = ".", ","
OTHER = {POINT: COMMA, COMMA: POINT}
_FEW = 1 / 20


class Votes(NamedTuple):
    """Three masks of rows: those with a decimal point, a decimal comma, and an ambiguous mark."""

    point: Bools
    comma: Bools
    either: Bools

    def for_(self, mark: str) -> Bools:
        return self.point if mark == POINT else self.comma

    def proven(self, expected: str | None) -> str | None:
        """Return the decimal mark (point or comma) that the rows clearly use, or None.

        To overturn the `expected` mark, half of the rows with a point or comma must use the other.
        """
        fewest = min(2, len(self.point))
        marked = int(np.count_nonzero(self.point | self.comma | self.either))
        counts = {mark: int(np.count_nonzero(self.for_(mark))) for mark in OTHER}
        for mark, other in OTHER.items():
            share = 0.5 if other == expected else _FEW
            if counts[mark] >= max(fewest, 4 * counts[other], share * marked):
                return mark
        return None

    def kept(self, mark: str | None, expected: str | None) -> str | None:
        """Return the decimal `mark` if almost no row contradicts it, and otherwise None."""
        if mark is None:
            return None
        support = self.for_(mark).sum() + self.either.sum() * (mark == expected)
        return mark if self.for_(OTHER[mark]).sum() <= _FEW * support else None


def infer_decimal_mark(
    column: Votes, table: Callable[[], Votes], trained: str | None, usual: str | None, guess: bool
) -> str | None:
    """Decide whether a column's decimal mark is a point or a comma. Return None if in doubt.

    `trained` is the training file's mark, and `usual` is the mark that the file's delimiter
    suggests. With `guess`, a point is assumed where there is no evidence for either.
    """
    expected = trained or usual
    if mark := column.proven(expected):
        return mark
    rows = table()
    mark = rows.proven(expected) or rows.kept(expected or (POINT if guess else None), expected)
    return column.kept(mark, expected) if trained in (mark, None) else None
