"""The inputs that a claim covers: a model's whole domain, or each data row with one column
varied."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glassfold.errors import GlassfoldError, counted, in_prose
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.spaces.conditions import ColumnCondition, narrowed
from glassfold.tasks.spaces.space import Space
from glassfold.verification.region import Region

WHOLE = "every input in the model's domain"


class Group(NamedTuple):
    """Data rows that are proved together, because the column that the claim varies has the same
    range of values in each of them."""

    positions: Ints  # among all the rows
    region: Region


class ClaimRegion(NamedTuple):
    space: Space
    groups: list[Group]  # the whole domain is one group, with one root
    words: list[str]  # a heading, and then a line for each column that varies
    named: int = 0  # how many of those columns the claim names

    @staticmethod
    def whole(space: Space, words: list[str], named: int = 0) -> "ClaimRegion":
        return ClaimRegion(space, [Group(np.zeros(1, int), whole_region(space))], words, named)

    @property
    def size(self) -> int:
        """The number of verdicts: one for each row of data, or one for the model's whole domain."""
        return sum(len(group.positions) for group in self.groups)


def whole_region(space: Space) -> Region:
    return Region.of_variables(space.domain, space.domain.box, space.rows)


def region_of(
    space: Space,
    conditions: Sequence[ColumnCondition],
    free: Sequence[str],
    source: str | None,
    is_ordered: bool = False,
) -> ClaimRegion:
    """Return the inputs on which a claim is to be proved, with their description in words.

    With no data, these are all the inputs in the model's domain that meet the `conditions`. With
    data, they are the rows that meet the conditions, with only the `free` columns allowed to
    vary. If the claim `is_ordered` (monotonicity), values with no order, such as a blank, are left
    out of that column.
    """
    places = [place for column in free for place in space.columns[column]]
    if is_ordered:
        space = space.changed(places, lambda _, field: field.present)
    where = f" where {in_prose(c.text for c in conditions)}" if conditions else ""
    if not len(space.numbers):
        space = narrowed(space, conditions)
        named = dict.fromkeys([*(c.column for c in conditions), *free])
        each = space.described(named | dict.fromkeys(space.columns))
        heading = f"{WHOLE}{where}" + f", in {space.scope}" * bool(space.scope)
        return ClaimRegion.whole(space, [heading, *each], len(named))
    space = narrowed(space, [each for each in conditions if each.column in free])
    for condition in conditions:
        space = space.at(condition.holds(space.rows[:, space.columns[condition.column]]).all(1))
        if not len(space.rows):
            raise GlassfoldError(
                f"There is no row of {source}{where}, so there is nothing to prove. Give --where "
                "conditions that some row meets."
            )
    numbers = space.numbers
    which = f"row {numbers[0]}" if len(numbers) == 1 else f"each of {counted(len(numbers), 'row')}"
    words = [
        f"{which} of {source}{where}" + (f", with {in_prose(free)} free" if free else ", as it is")
    ]
    words[0] += f", in {space.scope}" * bool(space.scope)
    words += space.described(free)
    extras = _values_outside(space, places, is_ordered)
    if outside := int(np.isfinite(extras).any(1).sum()):
        words[1] += f"; or the row's own value, which is outside that in {counted(outside, 'row')}"
    # Sorted, so the rows that need nothing added come first.
    kinds, of_rows = np.unique(extras, axis=0, return_inverse=True)
    groups = [
        _group(space, np.flatnonzero(of_rows == i), places, kind) for i, kind in enumerate(kinds)
    ]
    return ClaimRegion(space, groups, words, len(words) - 1)


def _values_outside(space: Space, places: list[int], is_ordered: bool) -> Floats:
    """Return each row's values that lie outside the model's domain, for the inputs at `places`.

    The array is rows × inputs, with −∞ in place of each value that lies inside the domain.
    """
    extras = np.full((len(space.rows), len(places) + 1), -np.inf)  # never without a column
    for column, place in enumerate(places):
        field, values = space.fields[place], space.rows[:, place]
        lacking = [
            value
            for value in np.unique(values[~field.variable.contains(values)]).tolist()
            if not is_ordered or field.has_order_at(value)
        ]
        extras[:, column] = np.where(np.isin(values, lacking), values, -np.inf)
    return extras


def _group(space: Space, positions: Ints, places: list[int], extras: Floats) -> Group:
    """Build the proof region for the rows at `positions`, varying only the inputs at `places`.

    Those inputs range over the model's domain, widened to include `extras`, the rows' values that
    lie outside it.
    """
    is_lone = len(space.rows) == 1
    added = {place: x for place, x in zip(places, extras.tolist(), strict=False) if x > -np.inf}
    space = space.at(positions).changed([*added], lambda i, f: f.variable.including(added[i]))
    is_fixed = ~np.isin(np.arange(len(space.fields)), places) & ~space.domain.is_tied
    rows = space.rows
    space = space.changed(
        np.flatnonzero(is_fixed).tolist(), lambda i, f: f.variable.covering(rows[:, i])
    )
    roots = space.domain.box.mapped(lambda end: np.where(is_fixed[None], rows, end))
    roots = space.domain.narrow(roots)
    examples = roots.lower if is_lone else rows
    return Group(positions, Region.of_variables(space.domain, roots, examples))
