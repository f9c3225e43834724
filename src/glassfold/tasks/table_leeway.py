"""A variation of a table's columns, as a neighbourhood of its network's input."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from glassfold.core.values import Value
from glassfold.data.columns import CategoryColumn, Column, DateColumn, NumberColumn
from glassfold.drawing.pictures import Picture
from glassfold.errors import GlassfoldError
from glassfold.tasks.variation import (
    ANY,
    Leeway,
    Variation,
    described,
    in_units,
)
from glassfold.verification.regions import Neighbourhood

OTHER, MISSING = "(any other)", "(missing)"


def table_leeway(
    columns: Sequence[Column], owners: Value, known: list[int], variation: Variation
) -> Leeway:
    """`owners` has the column of each entry of the input, and `known` the values of each token."""
    amounts: dict[str, Any] = {
        c.name: variation.radius
        for c in columns
        if isinstance(c, NumberColumn) and variation.radius is not None
    }
    amounts |= variation.by_column([column.name for column in columns])
    if not amounts:
        raise GlassfoldError("This model reads no number for a radius to move. Vary a column.")
    for column in (column for column in columns if column.name in amounts):
        if isinstance(column, DateColumn):
            raise GlassfoldError(f"{column.name!r} is a date. Only numbers and categories vary.")
        if isinstance(column, CategoryColumn) != (amounts[column.name] == ANY):
            kind, how = (
                ("number", "AMOUNT") if isinstance(column, NumberColumn) else ("category", ANY)
            )
            raise GlassfoldError(f"{column.name!r} is a {kind}, so vary it as {column.name}={how}.")
    has_numbers = len(owners) > len(known)
    numbers, tokens = list(owners[0]) if has_numbers else [], owners[has_numbers:]
    radius: list[Any] = [np.array([amounts.get(columns[i].name, 0) for i in numbers])] * has_numbers
    radius += [amounts.get(columns[i].name) == ANY for i in tokens]
    most = [np.inf] * has_numbers + [count - 1 for count in known]

    def frozen(xs: Value) -> Any:
        """A number that is flagged as missing stays missing."""
        mask = np.zeros((len(xs[0]), len(numbers) + len(tokens)), bool)
        for i, flags in zip(tokens, xs[has_numbers:], strict=True):
            if isinstance(columns[i], NumberColumn):
                mask[:, numbers.index(i)] = flags == 1
        return mask

    def readable(x: Value, centre: Value, picture: Picture) -> dict[str, Any]:
        row: dict[str, Any] = {
            name: None if text == MISSING else text for name, text in picture.features()
        }
        for i, column in enumerate(columns):
            if isinstance(column, CategoryColumn):
                part = has_numbers + tokens.index(i)
                if x[part] != centre[part]:
                    row[column.name] = (*column.levels, OTHER)[int(x[part])] or None
            elif isinstance(column, NumberColumn):
                new, old = (value[0][numbers.index(i)] for value in (x, centre))
                if new != old or row[column.name] is not None:
                    row[column.name] = in_units(new, column.origin)
        return row

    return Leeway(
        Neighbourhood(tuple(radius), most=tuple(most)), described(amounts), readable, frozen
    )
