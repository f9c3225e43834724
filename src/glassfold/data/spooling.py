"""Keeps a few numbers for each row of a file of any length, in a fixed amount of memory."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import TypeAlias, final

import numpy as np

from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Ints

_BYTES_IN_MEMORY = 2**22
_NUMBERS_IN_A_BLOCK = 2**19


@final
class Spool:
    """An array that grows at its end, and moves to a temporary file once it is large.

    >>> spool = Spool([np.arange(3), np.arange(2)])
    >>> len(spool), spool[2:4].tolist(), spool.take(np.array([1, 4])).tolist()
    (5, [2, 0], [1, 1])
    """

    def __init__(self, parts: Iterable[np.ndarray] = ()) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._rows, self._row = 0, np.zeros(())
        for part in parts:
            self.append(part)

    def append(self, part: np.ndarray) -> None:
        """Add some rows, which must have the type and the width of any earlier ones."""
        self._row = np.zeros(part.shape[1:], part.dtype)
        try:
            self._file.seek(self._rows * self._row.nbytes)
            self._file.write(part.tobytes())
            self._file.flush()
        except OSError as error:
            raise GlassfoldError(
                f"Cannot write a temporary file: {error.strerror}. Set TMPDIR to a folder with "
                "more room."
            ) from None
        self._rows += len(part)

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, rows: slice | Ints) -> np.ndarray:
        if not isinstance(rows, slice):
            return self.take(rows)
        start, stop, _ = rows.indices(self._rows)
        self._file.seek(start * self._row.nbytes)
        content = self._file.read((stop - start) * self._row.nbytes)
        return np.frombuffer(content, self._row.dtype).reshape(-1, *self._row.shape)

    def take(self, rows: Ints, axis: int = 0) -> np.ndarray:
        """Return the rows at these positions, which must be in order."""
        assert not axis
        pieces = []
        for block in blocks_of(self._rows, self._row.size):
            first, last = rows.searchsorted([block.start, block.stop])
            pieces.append(self[block][rows[first:last] - block.start])
        return np.concatenate(pieces)


LongArray: TypeAlias = np.ndarray | Spool  # to be read in blocks


def blocks_of(rows: int, width: int = 1) -> Iterator[slice]:
    """Cut so many rows, of `width` numbers each, into blocks that are small enough to work on."""
    size = max(1, _NUMBERS_IN_A_BLOCK // width)
    return (slice(start, min(start + size, rows)) for start in range(0, max(rows, 1), size))
