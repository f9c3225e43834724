"""Whether 1,234 is about one or about a thousand.

Most numbers can be read in one way only, and are. They vote on how the others are read. Between
votes that keep the expected mark and votes that overturn it lies a refusal, too wide for one row to
cross. So no row changes how another is read.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from glassfold.ndarrays import Bools

POINT, COMMA = ".", ","
OTHER = {POINT: COMMA, COMMA: POINT}
_FEW = 1 / 20


class Votes(NamedTuple):
    """For each row: whether it shows a decimal point, a decimal comma, and an unclear mark."""

    point: Bools
    comma: Bools
    either: Bools

    def for_(self, mark: str) -> Bools:
        return self.point if mark == POINT else self.comma

    def proven(self, expected: str | None) -> str | None:
        """The mark that these rows show beyond doubt. To overturn the expected one takes half."""
        fewest, marked = min(2, len(self.point)), np.any(self, axis=0).sum()
        for mark, other in OTHER.items():
            share = 0.5 if other == expected else _FEW
            if self.for_(mark).sum() >= max(fewest, 4 * self.for_(other).sum(), share * marked):
                return mark
        return None

    def kept(self, mark: str | None, expected: str | None) -> str | None:
        """`mark`, if next to nothing speaks against it."""
        if mark is None:
            return None
        support = self.for_(mark).sum() + self.either.sum() * (mark == expected)
        return mark if self.for_(OTHER[mark]).sum() <= _FEW * support else None


def decimal_mark(
    column: Votes, table: Callable[[], Votes], trained: str | None, usual: str | None, guess: bool
) -> str | None:
    """The column's mark, or None if it is in doubt.

    `trained` is the training file's mark, and `usual` the one that the kind of file suggests.
    `guess` allows a point where nothing suggests or shows a mark.
    """
    expected = trained or usual
    if mark := column.proven(expected):
        return mark
    rows = table()
    mark = rows.proven(expected) or rows.kept(expected or (POINT if guess else None), expected)
    return column.kept(mark, expected) if trained in (mark, None) else None
