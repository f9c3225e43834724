"""Lays out a table's columns as its network's input: a vector of numbers, then tokens.

A token is an integer index, such as that of a category or of a date's month.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, final

import numpy as np

from glassfold.core.precision import SINGLE, Float
from glassfold.core.types import Array, Token, Type
from glassfold.core.values import Value
from glassfold.data.anonymity import FEWEST_HOLDERS, microaggregate
from glassfold.data.notes import note
from glassfold.data.readers.cells import Cells
from glassfold.data.readers.tables import Table
from glassfold.data.schema.columns import CategoryColumn, Column, DateColumn, NumberColumn
from glassfold.data.schema.inference import infer_column
from glassfold.errors import GlassfoldError, listed
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.progress import long_work, map_with_progress
from glassfold.tasks.subject import sample_positions, take_rows
from glassfold.tasks.table.roles import Roles

STAND_INS = 32
_MOST_SORTED = 100_000  # rows, to find their quantiles


class Entries(NamedTuple):
    """A table's encoded rows as two matrices: the numbers, and the tokens (category indices).

    An entry is one column of either matrix. Entries are counted through the numbers first.
    """

    numbers: Floats
    tokens: Ints

    @staticmethod
    def of(xs: Value) -> "Entries":
        first = int(xs[0].ndim == 2)
        numbers = xs[0] if first else np.zeros((len(xs[0]), 0), np.float32)
        return Entries(numbers, np.array(xs[first:], np.int32).reshape(-1, len(numbers)).T)


@final
@dataclass(frozen=True)
class Layout:
    """A table's input columns, and where each lies in the network's input.

    An entry of the input is one number or one token (category index). A column may have several.
    """

    columns: tuple[Column, ...]

    @staticmethod
    def of(
        train: Table, validation: Table, target: str, roles: Roles, most_levels: int
    ) -> "Layout":
        names = [n for n in train.names if n != target and n not in roles.left_out()]

        def inferred(name: str) -> Column | None:
            cells = train.column(name)
            column = infer_column(cells, len(names) > 1, roles.kind(name), most_levels)
            if isinstance(column, str):
                note(f"Left out column {name!r}: {column}.", "left_out_column")
                return None
            if isinstance(column, NumberColumn):
                validation.require([name])  # an outlier there would decide when training stops
                held_out = column.read(validation.column(name)) if len(validation) else np.zeros(0)
                return column.fit_outliers(np.append(cells.numbers(), held_out))
            return column

        columns = [*filter(None, map_with_progress(inferred, names, "finding what each column is"))]
        if not columns:
            raise GlassfoldError(
                f"{train.source} has no column to predict {target!r} from. To learn from free "
                "text, name its column with --text."
            )
        if pooled := [c.name for c in columns if isinstance(c, CategoryColumn) and c.has_unnamed]:
            note(
                f"In {listed(pooled)}, the categories that occur in fewer than {FEWEST_HOLDERS} "
                "training rows were merged into one, for privacy."
            )
        return Layout(tuple(columns))

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def cells(self, table: Table) -> Iterator[Cells]:
        table.require(self.names)
        return map(table.column, self.names)

    def covering(self, table: Table) -> "Layout":
        """Return the layout with each column's domain (allowed values) widened to cover the table.

        No prediction changes.
        """
        pairs = zip(self.columns, self.cells(table), strict=True)
        return Layout(tuple(column.covering(cells) for column, cells in pairs))

    def encode(self, table: Table, dtype: Float = SINGLE) -> Value:
        return self.encode_cells(self.cells(table), len(table), dtype)

    def encode_cells(self, cells: Iterable[Cells], rows: int, dtype: Float) -> Value:
        """Encode the cells as the network's input, a column at a time to save memory."""
        numbers, tokens = np.empty((rows, len(self.numeric)), dtype), []
        places = iter(numbers.T)
        with long_work() as show:
            for done, (column, column_cells) in enumerate(zip(self.columns, cells, strict=True)):
                show(done, len(self.columns), "encoding the columns")
                its_numbers, its_tokens = column.encode(column_cells)
                for values in its_numbers:
                    next(places)[:] = values
                tokens += [values.astype(np.int32) for values in its_tokens]
        return (*([numbers] if self.numeric else []), *tokens)

    def cast(self, xs: Value, dtype: Float) -> Value:
        """Return inputs, such as the stand-in rows, with the dtypes that `encode` gives."""
        return tuple(part.astype(dtype if part.ndim == 2 else np.int32) for part in xs)

    @staticmethod
    def flat(xs: Value) -> Floats:
        """Return the inputs as one matrix, rows × entries, as a flat graph reads them."""
        parts = [part.reshape(len(part), -1) for part in xs]
        return np.concatenate(parts, 1, dtype=xs[0].dtype if xs[0].ndim == 2 else SINGLE)

    def mix(self, xs: Value, others: Value, is_taken: Bools) -> Value:
        """Return the inputs `xs` with some cells, a mask of rows × columns, taken from `others`."""
        parts = zip(self.owners, others, xs, strict=True)
        return tuple(np.where(is_taken[:, owner], other, part) for owner, other, part in parts)

    @cached_property
    def numeric(self) -> list[int]:
        """The indices of the numeric and date columns, which each give the network one number."""
        return [i for i, c in enumerate(self.columns) if not isinstance(c, CategoryColumn)]

    @cached_property
    def sizes(self) -> list[int]:
        """The number of possible values of each categorical input (token)."""
        return [count for column in self.columns for count in column.token_counts]

    @property
    def known_sizes(self) -> list[int]:
        """The number of values that training saw of each categorical input.

        The index for an unknown category counts only if rare categories were pooled into it.
        """
        return [
            count - (isinstance(column, CategoryColumn) and not column.pools_rare)
            for column in self.columns
            for count in column.token_counts
        ]

    @property
    def dom(self) -> tuple[Type, ...]:
        return (*([Array(len(self.numeric))] if self.numeric else []), *map(Token, self.sizes))

    @cached_property
    def owners(self) -> Value:
        """The index of the table column behind each network input, structured like the input."""
        tokens = [i for i, column in enumerate(self.columns) for _ in column.token_counts]
        return (*([np.array(self.numeric)] if self.numeric else []), *tokens)

    @cached_property
    def flat_owners(self) -> Ints:
        return np.hstack(self.owners)

    def stand_ins(self, xs: Value) -> Any:
        """Return synthetic typical rows: each column's quantiles, shuffled independently.

        They are saved in place of training rows, so the model file holds no real row or rare
        number.
        """
        xs = take_rows(xs, sample_positions(len(xs[0]), _MOST_SORTED))
        entries, owner = (
            [*(xs[0].T if self.numeric else []), *xs[bool(self.numeric) :]],
            self.flat_owners,
        )
        ranks = ((np.arange(STAND_INS) + 0.5) / STAND_INS * len(xs[0])).astype(int)
        rows, random = np.zeros((STAND_INS, len(owner))), np.random.default_rng(0)
        for column in range(len(self.columns)):
            values = np.column_stack([entries[i] for i in np.flatnonzero(owner == column)])
            if not isinstance(schema := self.columns[column], CategoryColumn):
                values[:, 0] = np.nan_to_num(microaggregate(values[:, 0]))
            if isinstance(schema, DateColumn):
                calendar = np.column_stack(schema.calendar(values[:, 0] + schema.median))
                values[:, 1 : 1 + calendar.shape[1]] = calendar
            rows[:, owner == column] = values[np.lexsort(values.T[::-1])[random.permutation(ranks)]]
        parts = np.split(rows, np.cumsum([np.size(part) for part in self.owners])[:-1], axis=1)
        return tuple(tuple(map(tuple, part.tolist())) for part in parts)

    def outlier_columns(self) -> dict[int, tuple[float, float]]:
        """Return the centre and half-width of the usual values of each input with outliers."""
        return {
            i: (column.usual[0] - column.origin, column.usual[1])
            for i, column in enumerate(self.columns[at] for at in self.numeric)
            if isinstance(column, NumberColumn) and column.usual and column.has_wild
        }

    def binned(self) -> "Layout":
        """Return the layout for a network that bins numeric columns and clips their outliers."""
        return Layout(
            tuple(
                replace(c, has_wild=False, is_clipped=True) if isinstance(c, NumberColumn) else c
                for c in self.columns
            )
        )
