"""Where a claim is to hold: all of a model's domain, or each row with one column free."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glassfold.data.notes import note
from glassfold.errors import GlassfoldError, counted, in_prose
from glassfold.tasks.spaces.conditions import Condition, narrowed
from glassfold.tasks.spaces.space import Space
from glassfold.verification.boxes import Box

WHOLE = "every input in the model's domain"


class Region(NamedTuple):
    space: Space
    roots: Box
    words: list[str]  # a heading, and then a line for each column that varies
    named: int = 0  # how many of those columns the question names


def region_of(
    space: Space, conditions: Sequence[Condition], free: str | None, source: str | None
) -> Region:
    """With rows, a condition on another column than the `free` one picks some of them."""
    stated = f" where {in_prose(c.text for c in conditions)}" if conditions else ""
    if not len(space.numbers):
        space = narrowed(space, conditions)
        named = dict.fromkeys([*(c.column for c in conditions), *[free] * bool(free)])
        each = space.described(named | dict.fromkeys(space.columns))  # type: ignore[arg-type]
        heading = f"{WHOLE}{stated}" + f", in {space.scope}" * bool(space.scope)
        return Region(space, space.domain.box, [heading, *each], len(named))
    space = narrowed(space, [each for each in conditions if each.column == free])
    for condition in (each for each in conditions if each.column != free):
        space = space.at(condition.holds(space.rows[:, space.columns[condition.column]]).all(1))
        if not len(space.rows):
            raise GlassfoldError(f"No row of {source} is left{stated}.")
    numbers, places = space.numbers, space.columns.get(free or "", [])
    which = f"row {numbers[0]}" if len(numbers) == 1 else f"each of {counted(len(numbers), 'row')}"
    words = [f"{which} of {source}{stated}" + (f", with {free} free" if free else ", as it is")]
    words[0] += f", in {space.scope}" * bool(space.scope)
    words += space.described([free] if free else [])
    is_inside = [space.fields[i].variable.holds(space.rows[:, i]) for i in places]
    if outside := int(np.count_nonzero(~np.all(is_inside, axis=0))):
        note(
            f"In {counted(outside, 'row')}, {free!r} has a value outside the region. The claim is "
            "about the values inside it, and does not compare those with the row's own."
        )
    is_fixed = ~np.isin(np.arange(len(space.fields)), places) & ~space.domain.is_tied
    rows = space.rows
    space = space.changed(
        np.flatnonzero(is_fixed).tolist(), lambda i, f: f.variable.covering(rows[:, i])
    )
    roots = space.domain.box.mapped(lambda end: np.where(is_fixed[None], rows, end))
    return Region(space, space.domain.narrowed(roots), words, len(words) - 1)
