"""Holds a column of text in Arrow, so that no cell needs a Python object of its own."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from glassfold.data.readers.readings import Readings, Rule, read_column
from glassfold.ndarrays import Ints

_MOST_BYTES = 2**31 - 1  # in an array of Arrow's ordinary strings


def stripped(texts: pa.Array) -> pa.Array:
    """Remove from both ends of each text the white space that `str.strip` does."""
    return pc.utf8_trim_whitespace(texts)


@final
@dataclass(frozen=True)
class Texts:
    """A column of stripped texts, or a selection of its rows, which copies none of them."""

    column: pa.Array  # of strings, with no null
    rows: Ints | None = None
    # The whole column as numbers, once it has been read so. Its selections share the list.
    _read: list[Readings] = field(default_factory=list)

    @staticmethod
    def joined(pieces: Sequence[pa.Array]) -> "Texts":
        is_large = sum(piece.get_total_buffer_size() for piece in pieces) > _MOST_BYTES
        if is_large:
            pieces = [piece.cast(pa.large_string()) for piece in pieces]
        return Texts(pa.concat_arrays(pieces))

    def __len__(self) -> int:
        return len(self.column if self.rows is None else self.rows)

    def __getitem__(self, positions: Ints) -> "Texts":
        return replace(self, rows=positions if self.rows is None else self.rows[positions])

    def arrow(self) -> pa.Array:
        return self.column if self.rows is None else self.column.take(self.rows)

    def distinct(self) -> tuple[Ints, np.ndarray]:
        """Return an index for each cell, and the distinct texts that the indices point into."""
        coded = self.arrow().dictionary_encode()
        return coded.indices.to_numpy(), coded.dictionary.to_numpy(zero_copy_only=False)

    def readings(self, rule: Rule) -> Readings:
        if not self._read:
            self._read.append(read_column(self.column, rule))
        return self._read[0] if self.rows is None else self._read[0].at(self.rows)
