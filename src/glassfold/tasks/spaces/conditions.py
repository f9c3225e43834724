"""Parses `--where` conditions, such as "age>=60" and "region=north,east", to narrow a domain."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glassfold.data.readers.dates import finest_unit
from glassfold.data.readers.decimals import COMMA
from glassfold.errors import GlassfoldError, unknown
from glassfold.ndarrays import Bools, Floats
from glassfold.tasks.spaces.fields import Field
from glassfold.tasks.spaces.space import Space, name_among
from glassfold.verification.domain import ABSENT, Variable

_SIGNS = {"≥": ">=", "≤": "<=", "≠": "!=", "<>": "!=", "==": "="}
_OPERATOR = re.compile(r">=|<=|!=|<>|==|[≥≤≠<>=]")


class ColumnCondition(NamedTuple):
    text: str
    column: str
    allowed: Variable  # the values that meet it, in the model's domain or not

    def holds(self, values: Floats) -> Bools:
        return self.allowed.holds(values)

    def narrow(self, variable: Variable) -> Variable:
        if not variable.has_spans:
            return Variable.among(variable.starts[self.holds(variable.starts)])
        pieces = (variable.between(*ends) for ends in zip(*self.allowed[:2], strict=True))
        return variable.between(np.inf, -np.inf).joined(*pieces)


def conditions_of(space: Space, where: str | Sequence[str] | None) -> list[ColumnCondition]:
    texts = [where] if isinstance(where, str) else list(where or ())
    return [_parse_condition(space, str(text)) for text in texts]


def _parse_condition(space: Space, text: str) -> ColumnCondition:
    """Parse one condition, such as "age>=60". Names and categories may contain <, > or =."""
    splits = [
        (text[: sign.start()], sign[0], text[sign.end() :]) for sign in _OPERATOR.finditer(text)
    ]
    if not splits:
        raise GlassfoldError(
            f'Write a condition as "age>=60" or "region=north,east", not {text!r}.'
        )
    known = (each for each in splits if name_among(each[0].strip(), space.names))
    given, sign, values = next(known, splits[0])
    if (column := space.column(given.strip())) in space.unread:
        raise GlassfoldError(
            f"{column!r} is no input of the model, so a --where condition cannot use it."
        )
    field = space.fields[space.columns[column][0]]
    return ColumnCondition(
        text.strip(), column, _allowed_values(field, _SIGNS.get(sign, sign), values)
    )


def _split_values(field: Field, text: str) -> list[str]:
    """Split a list of values at its commas, except those within a category's name."""
    pieces, values = text.split(","), []
    marks = r"\d,\d" if field.decimal == COMMA else r"^\s*-?\d{1,3}(,\d{3})+(\.\d*)?\s*$"
    if not field.labels and re.search(marks, text):
        raise GlassfoldError(
            f"{text.strip()!r} may be one number or several. Write a number with a point and no "
            "comma, and put a space after each comma of a list."
        )
    while pieces:
        counts = range(len(pieces) * bool(field.labels), 1, -1)
        count = next((n for n in counts if field.places_of(",".join(pieces[:n]))), 1)
        values.append(",".join(pieces[:count]))
        del pieces[:count]
    return values


def _extent(field: Field, text: str) -> tuple[float, float]:
    """Return the range that a typed value means: one number, or a date's whole day or month."""
    first = field.parsed(text)
    if not field.seconds or first == ABSENT or (unit := finest_unit(text.strip())) == "s":
        return first, first
    start = np.datetime64(round(first * field.seconds), "s")
    length = (start.astype(f"M8[{unit}]") + 1 - start) / np.timedelta64(field.seconds, "s")
    return first, np.nextafter(first + length, first)


def _extents(field: Field, text: str) -> list[tuple[float, float]]:
    if not field.labels:
        return [_extent(field, text)]
    if not (places := field.places_of(text)):
        labels = (label or "missing" for label in field.labels)
        raise unknown(f"value of {field.column!r} like", text.strip(), labels)
    return [(place, place) for place in places]


def _allowed_values(field: Field, sign: str, text: str) -> Variable:
    if not text.strip():
        raise GlassfoldError(
            f"The condition on {field.column!r} has no value. Put one after the sign, or the word "
            "missing for a blank cell."
        )
    if sign in ("=", "!="):
        extents = [ends for value in _split_values(field, text) for ends in _extents(field, value)]
        starts, stops = np.unique(np.array(extents, float), axis=0).T
        is_new = stops > np.append(-np.inf, np.maximum.accumulate(stops)[:-1])
        starts, stops = starts[is_new], stops[is_new]  # a time may lie within a day that is listed
        is_widest = np.append(starts[:-1] < starts[1:], True)
        starts, stops = starts[is_widest], stops[is_widest]
        if sign == "!=":
            gaps = np.append(-np.inf, np.nextafter(stops, np.inf))
            starts, stops = gaps, np.append(np.nextafter(starts, -np.inf), np.inf)
        return Variable(starts, stops)
    if field.labels:
        raise GlassfoldError(
            f"{field.column!r} is a category, which has no order. List its values after = or !=."
        )
    first, last = _extent(field, text)
    if first == ABSENT:
        raise GlassfoldError(
            "A missing value has no order, so it cannot follow <, <=, > or >=. Write "
            f"{field.column}=missing."
        )
    low = {">=": first, ">": np.nextafter(last, np.inf)}.get(sign, -np.inf)
    high = {"<=": last, "<": np.nextafter(first, -np.inf)}.get(sign, ABSENT / 2)
    return Variable.span(low, high)


def narrowed(space: Space, conditions: Sequence[ColumnCondition]) -> Space:
    for condition in conditions:
        (before,) = space.described([condition.column])
        places = space.columns[condition.column]
        space = space.changed(places, lambda _, f, by=condition: by.narrow(f.variable))  # type: ignore[misc]
        if any(space.fields[i].variable.is_empty for i in places):
            raise GlassfoldError(
                f"No input meets {condition.text!r}: in the region to be verified, {before}. "
                "Loosen or remove that --where condition."
            )
    return space
