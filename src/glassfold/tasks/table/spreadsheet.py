"""Lays an additive model out as one table, from which its predictions can be worked out."""

import calendar
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from glassfold.core.term import Network
from glassfold.data.schema.columns import DAY, CategoryColumn, DateColumn
from glassfold.data.schema.targets import Classes, Target
from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Floats
from glassfold.tasks.table.layout import Layout
from glassfold.tasks.table.limits import Limit, limits_of, only_limits
from glassfold.tasks.table.lookups import (
    Lookup,
    Lookups,
    additive_lookups,
    is_sum_of_columns,
    linear_lookups,
)
from glassfold.tasks.table.shapes import Terms
from glassfold.tasks.table.steps import FAR, MOST_LOG_ODDS, Step, base_of

Row: TypeAlias = dict[str, Any]

_RULES = (
    "Take one row of each numbered shape. Add up their points, and those of the intercept.",
    "For a blank or unreadable cell, take the row 'blank'.",
    "For a category, take its row, or the row 'other' if it has none.",
    "For a number x, take the last row 'from' that is at most x, or the row 'below' if none is. "
    "It gives points + slope * (x - from).",
)
_RULE_OF_DATES = "A date is a number: its days since 30 December 1899, as a spreadsheet counts."
_RULES_OF_PAIRS = (
    "A pair names two shapes. Each has a position in the row that you took, which for a number is "
    "position + position slope * (x - from).",
    "Add the points of the pair's rows within 1 of both positions. Weigh each by (1 - its distance "
    "from the first position) * (1 - its distance from the second).",
)
_RULES_OF_CLAIMS = (
    "The shapes that read 'claim' are not added. Apply them to the sum afterwards, in order: raise "
    "it to a 'floor', or lower it to a 'cap'.",
    "A claim applies only if, for every column that it lists, one of its rows fits the cell. A "
    "'range' fits a number that is at least 'from' and below 'until', and 'other' fits a category "
    "that has no row in the column's own shape.",
)
_LINKS = {
    "identity": "The sum is the prediction, in the target's own units.",
    "logistic": "The probability of the class in the row 'threshold' is 1 / (1 + exp(-sum)). The "
    "points include any calibration.",
    "softmax": "Each class has a sum. Its probability is exp(sum), divided by the total of that "
    "over the classes, and the largest is predicted. The points include any calibration.",
}
_MATCHING = {
    "loose": "Case and extra spaces do not matter.",
    "exact": "A category must be spelt exactly as here.",
    "number": "Numbers are matched by their value.",
}
_OF_PAIRS = "first shape", "first position", "second shape", "second position"
_DIGITS = 12


def spreadsheet(
    whole: Network,
    steps: Sequence[Step],
    target: Target,
    layout: Layout,
    terms: Terms | None,
    average: Floats | None,
) -> pd.DataFrame:
    """Return the table. `terms` and `average` are those of the network before the `steps`, if
    that is an additive one."""
    net, limits = base_of(whole, steps), [*_limits(whole, steps, target, layout)]
    scores, labels = np.eye(target.outputs), [""]
    if isinstance(target, Classes) and target.outputs == 2:
        scores = 2 * scores[:, [target.positive_class or 0]] - 1
    elif isinstance(target, Classes):
        labels = [f"({label})" for label in target.labels]
    if terms is not None and average is not None:
        lookups = additive_lookups(net, layout, terms, average, scores)
    elif is_sum_of_columns(net):
        lookups = linear_lookups(net, layout, scores)
    else:
        raise GlassfoldError(
            "Only an additive model can be written as a table, and this one is not a sum of "
            "straight pieces or steps in each column. Train one with --net additive, or import a "
            "linear model or a scorecard. To draw this one, give --out FILE.svg."
        )
    points, slopes = ([f"{kind}{label}" for label in labels] for kind in ("points", "slope"))
    rows = [*_heading(target, lookups, bool(limits), points)]
    rows += _shapes(lookups, layout, points, slopes)
    for number, (claim, limit) in enumerate(limits, rows[-1]["shape"] + 1):
        rows += ({"shape": number, "reads": "claim"} | row for row in _limit_rows(claim, limit))
    names = ["shape", "column", "reads", "row", "category", "from", *["until"] * bool(limits)]
    names += [*points, *slopes]
    names += ["position", "position slope", *_OF_PAIRS] if lookups.pairs else []
    table = pd.DataFrame(rows, columns=[*names, "note"])
    return table.astype({name: "Int64" for name in names if name in ("shape", *_OF_PAIRS)})


def _limits(
    net: Network, steps: Sequence[Step], target: Target, layout: Layout
) -> Iterator[tuple[str, Limit]]:
    """Yield each limit on the sum with its claim's name, in the order in which they act."""
    for step, layer in zip(steps, net.layers[1:], strict=False):
        if target.outputs > 2 or step.columns or not only_limits(layer):
            raise GlassfoldError(
                f"This model cannot be written as a table, since the claim {step.claims[0]!r} "
                "changes its predictions after the shapes are added up. A table can hold such a "
                "claim only if it is `always` or `range`, about a quantity or two classes. To "
                "draw the shapes alone, give --out FILE.svg."
            )
        if isinstance(target, Classes):  # a step's score is the log-odds of the second class
            for floor, cap, conditions in limits_of(layer, layout, MOST_LOG_ODDS):
                ends = (floor, cap) if target.positive_class else (-cap, -floor)
                yield step.name, Limit(*ends, conditions)
        else:
            far = FAR / 2 * (abs(target.mean) + target.scale)
            for floor, cap, conditions in limits_of(layer, layout, far):
                yield step.name, Limit(floor + target.origin, cap + target.origin, conditions)


def _limit_rows(claim: str, limit: Limit) -> Iterator[Row]:
    for name, end in ("floor", limit.floor), ("cap", limit.cap):
        if np.isfinite(end):
            yield {"row": name, "points": end, "note": claim}
    for column, places, has_blank, edges in limit.conditions:
        where = {"column": column.name}
        if isinstance(column, CategoryColumn):
            yield from (where | row for at, row in _categories(column) if at in places)
        for at in () if edges is None else places:
            assert edges is not None
            ends = zip(("from", "until"), edges[at : at + 2].tolist(), strict=True)
            yield where | {"row": "range"} | {name: end for name, end in ends if np.isfinite(end)}
        if has_blank:
            yield where | {"row": "blank"}


def _named(names: list[str], numbers: Floats) -> Row:
    rounded = (float(f"{number:.{_DIGITS}g}") + 0.0 for number in numbers)  # 0, and never -0
    return dict(zip(names, rounded, strict=False))


def _heading(
    target: Target, lookups: Lookups, has_limits: bool, points: list[str]
) -> Iterator[Row]:
    has_dates = any(each.reads == "date" for each in lookups.singles)
    rules = [*_RULES, *[_RULE_OF_DATES] * has_dates, *_RULES_OF_PAIRS * bool(lookups.pairs)]
    for rule in (*rules, *_RULES_OF_CLAIMS * has_limits):
        yield {"row": "rule", "note": rule}
    link, about = {1: "identity", 2: "logistic"}.get(target.outputs, "softmax"), target.name
    yield {"column": about, "row": "link", "category": link, "note": _LINKS[link]}
    if isinstance(target, Classes) and target.outputs == 2:
        positive, threshold = target.positive_class or 0, target.threshold or 0.5
        cut_off = np.log(threshold / (1 - threshold))
        when = f"Predicted if its probability is above 'from', that is for a sum above {cut_off:g}."
        decided = {"category": target.labels[positive], "from": threshold, "note": when}
        yield {"column": about, "row": "threshold", **decided}
        yield {"column": about, "row": "otherwise", "category": target.labels[1 - positive]}
    intercept = lookups.constant + (0 if isinstance(target, Classes) else target.origin)
    yield {"row": "intercept", **dict(zip(points, intercept, strict=True))}


def _shapes(
    lookups: Lookups, layout: Layout, points: list[str], slopes: list[str]
) -> Iterator[Row]:
    paired, places = set[int]().union(*lookups.pairs), {n: i for i, n in enumerate(layout.names)}
    singles = _with_flags_merged(lookups.singles, paired)
    order = sorted(singles, key=lambda i: places[singles[i].column.name])
    numbers = {i: number for number, i in enumerate(order, 1)}
    for i, number in numbers.items():
        lookup, is_paired = singles[i], i in paired
        names = [*points, *["position"] * is_paired], [*slopes, *["position slope"] * is_paired]
        shape = {"shape": number, "column": lookup.column.name, "reads": lookup.reads}
        for at, row in _cases(lookup):
            values = _named(names[0], lookup.values[at])
            rises = {} if lookup.slopes is None else _named(names[1], lookup.slopes[at])
            yield shape | row | values | rises
        yield shape | {"row": "blank"} | _named(names[0], lookup.blank)
    for number, ((i, j), grid) in enumerate(lookups.pairs.items(), len(numbers) + 1):
        name = " × ".join(singles[k].column.name for k in (i, j))
        for first, second in np.ndindex(grid.shape[:2]):
            place = zip(_OF_PAIRS, (numbers[i], first, numbers[j], second), strict=True)
            shape = {"shape": number, "column": name, "reads": "pair", "row": "pair"}
            yield shape | dict(place) | _named(points, grid[first, second])


def _with_flags_merged(singles: list[Lookup], paired: set[int]) -> dict[int, Lookup]:
    """Move the points for being blank or not into the column's own shape, if no pair needs them."""
    merged = dict(enumerate(singles))
    numbers = {each.column.name: i for i, each in merged.items() if each.starts is not None}
    for i, flag in enumerate(singles):
        if flag.reads == "missing" and i not in paired:
            own = merged[at := numbers[merged.pop(i).column.name]]
            merged[at] = own._replace(
                values=own.values + flag.values[0], blank=own.blank + flag.blank
            )
    return merged


def _cases(lookup: Lookup) -> Iterator[tuple[int, Row]]:
    """Yield the index of each row that is listed, with the cells that say when it applies."""
    column = lookup.column
    if lookup.starts is not None:
        for at, start in enumerate(lookup.starts.tolist()):
            note = _date(start, column.zone) if isinstance(column, DateColumn) else None
            yield at, {"row": "from" if at else "below", "from": start, "note": note}
    elif isinstance(column, CategoryColumn):
        yield from _categories(column)
    elif lookup.reads == "missing":
        yield 0, {"row": "other", "note": "The cell is not blank."}
    else:
        words = {"month": calendar.month_name[1:], "weekday": list(calendar.day_name)}
        for at in range(len(lookup.values)):
            note = words[lookup.reads][at] if lookup.reads in words else None
            yield at, {"row": "category", "category": str(at + (note is not None)), "note": note}


def _categories(column: CategoryColumn) -> Iterator[tuple[int, Row]]:
    for at, name in enumerate(column.names):
        if column.levels[at]:
            yield at, {"row": "category", "category": name}
    flags = " Any spelling of yes or no counts, such as 1 or false." * column.is_flag
    yield len(column.levels), {"row": "other", "note": _MATCHING[column.matching] + flags}


def _date(day: float, zone: str | None) -> str:
    when = np.datetime64("1899-12-30") + np.timedelta64(round(day * DAY), "s")
    return str(when).removesuffix("T00:00:00").replace("T", " ") + f" in {zone}" * bool(zone)
