"""Turns the changes allowed in a table's columns into a region around its network's input."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from glassfold.core.values import Value
from glassfold.data.schema.columns import CategoryColumn, Column, DateColumn, NumberColumn
from glassfold.drawing.pictures import Picture
from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Bools
from glassfold.tasks.table.space import unnamed_label
from glassfold.tasks.variation import (
    ANY,
    Perturbation,
    Variation,
    amount_and_share,
    described,
    in_units,
    usual_amount,
)
from glassfold.verification.inputs import Neighbourhood


def usual_table_variation(
    columns: Sequence[Column], typical: tuple[tuple[float, ...], ...]
) -> Variation | None:
    """Return a small change to each numeric column, for a report to verify by default.

    The amounts come from the `typical` rows. A column of whole numbers moves by at least 1, so it
    is kept within those rows' range: no count turns negative, and no rating leaves its scale.
    """
    numeric = (column for column in columns if not isinstance(column, CategoryColumn))
    pairs = zip(numeric, np.transpose(typical), strict=False)
    moving = [(c, x) for c, x in pairs if isinstance(c, NumberColumn) and np.ptp(x)]
    vary = tuple((c.name, usual_amount(x)) for c, x in moving)
    limits = tuple((c.name, x.min() + c.origin, x.max() + c.origin) for c, x in moving if c.whole)
    return Variation(vary, None, limits) if vary else None


def table_perturbation(
    columns: Sequence[Column], owners: Value, known: list[int], variation: Variation
) -> Perturbation:
    """Translate the changes allowed in a table's columns into a region around the network's input.

    `owners` has the column of each input, and `known` each categorical input's number of known
    values.
    """
    amounts: dict[str, Any] = {
        c.name: variation.radius
        for c in columns
        if isinstance(c, NumberColumn) and variation.radius is not None
    }
    amounts |= variation.by_column([column.name for column in columns])
    if not amounts:
        raise GlassfoldError(
            "This model reads no number for a radius to move. Vary a categorical column instead, "
            "with --vary COLUMN=any."
        )
    for column in (column for column in columns if column.name in amounts):
        if isinstance(column, DateColumn):
            raise GlassfoldError(
                f"{column.name!r} is a date, and --vary can change only numbers and categories. "
                "Leave it out of --vary."
            )
        if isinstance(column, CategoryColumn) != (amounts[column.name] == ANY):
            kind, how = (
                ("number", "AMOUNT") if isinstance(column, NumberColumn) else ("category", ANY)
            )
            raise GlassfoldError(f"{column.name!r} is a {kind}, so vary it as {column.name}={how}.")
    has_numbers = len(owners) > len(known)
    numbers, tokens = list(owners[0]) if has_numbers else [], owners[has_numbers:]
    each = [amount_and_share(amounts.get(columns[i].name, 0)) for i in numbers]
    plain, shares = np.reshape(each, (-1, 2)).T
    radius: list[Any] = [plain] * has_numbers
    radius += [amounts.get(columns[i].name) == ANY for i in tokens]
    lines = dict(zip(amounts, described(amounts), strict=True))
    limits = {name: np.array(ends) for name, *ends in variation.limits}
    ends = np.tile([-np.inf, np.inf], (len(numbers), 1))
    is_whole = np.zeros(len(numbers) + len(tokens), bool)
    for entry, column in enumerate(columns[i] for i in numbers):
        if isinstance(column, NumberColumn) and column.whole and (by := float(plain[entry])):
            is_whole[entry] = by % 1 == 0  # an amount with a fraction asks for fractions
            lines[column.name] += ", in whole steps" * (by % 1 == 0)
            if column.name in limits:
                ends[entry] = limits[column.name] - column.origin
                lines[column.name] += ", but not out past {:.0f} or {:.0f}".format(
                    *limits[column.name]
                )
    least = [ends[:, 0]] * has_numbers + [0] * len(known)
    most = [ends[:, 1]] * has_numbers + [count - 1 for count in known]

    def frozen(xs: Value) -> Bools:
        """Mark the missing cells of numeric columns, which a robustness check must not vary."""
        mask = np.zeros((len(xs[0]), len(numbers) + len(tokens)), bool)
        for i, flags in zip(tokens, xs[has_numbers:], strict=True):
            if isinstance(columns[i], NumberColumn):
                mask[:, numbers.index(i)] = flags == 1
        return mask

    def readable(x: Value, centre: Value, _: Picture) -> dict[str, Any]:
        """Return, by column name, the cells where input `x` differs from the original, `centre`."""
        row: dict[str, Any] = {}
        for i, new, old in zip(
            numbers, x[0] if numbers else (), centre[0] if numbers else (), strict=True
        ):
            if isinstance(column := columns[i], NumberColumn) and new != old:
                row[column.name] = in_units(new, column.origin)
        for i, new, old in zip(tokens, x[has_numbers:], centre[has_numbers:], strict=True):
            if isinstance(column := columns[i], CategoryColumn) and new != old:
                row[column.name] = (*column.names, unnamed_label(column))[int(new)] or None
        return row

    def outside(row: dict[str, Any]) -> list[str]:
        """Return the varied columns whose number in this row is outside the model's domain."""
        return [
            column.name
            for column in columns
            if isinstance(column, NumberColumn)
            and column.name in amounts
            and column.extent.excludes(np.array(row[column.name], float))
        ]

    def further(xs: Value) -> Value:
        origins = np.array([[getattr(columns[i], "origin", 0.0) for i in numbers]])
        return shares[None] * np.abs(xs[0] + origins), *[0] * len(tokens)

    near, descriptions = (
        Neighbourhood(tuple(radius), tuple(least), tuple(most)),
        list(lines.values()),
    )
    by_share = further if shares.any() else None
    return Perturbation(near, descriptions, readable, frozen, is_whole, by_share, outside)
