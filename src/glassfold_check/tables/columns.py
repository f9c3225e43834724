"""Reads a statement's region, and encodes its columns as the model file says that they are.

Each column is a variable. A number is itself, a date is its seconds since 1970, and a category is
its position in the region's list. A date's month, weekday and hour are further variables.
"""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from glassfold_check.kernel.domains import MISSING, Dependent, Domain, Variable
from glassfold_check.kernel.intervals import Floats
from glassfold_check.reading import Unsupported, number, require, require_known

DAY, LARGEST = 86_400, 1e30
# How many values each field of a date has, and the days within which none comes round again.
_CALENDAR = (12, 330), (7, 6), (24, 22 / 24)
_MOST_VALUES, _MOST_SPANS = 2**14, 2**10
_FIELDS = {
    *("is", "name", "median", "origin", "has_missing", "has_hours", "levels", "rare"),  # to encode
    *("range", "whole", "domain", "has_unnamed", "allows_blank"),  # the domain
    *("decimal", "delimiter", "day_first", "zone", "matching", "is_flag"),  # to read a text
    *("usual", "has_wild", "is_clipped", "keeps_blank", "pools_rare", "spellings"),  # for notes
    "is_incomplete",
}


class Entry(NamedTuple):
    """One entry of a network's input. It is constant or rising, and linear, on each span."""

    variable: int
    function: Callable[[Floats], Floats]
    origin: float = 0.0  # what is subtracted from a number
    is_divided: bool = False  # whether the number is rounded before that


def keys_of(column: Any) -> list[str]:
    """Return the categories that a model has names for. A blank is ""."""
    return [*column["levels"], *column.get("rare", ())]


def input_type(columns: Any) -> list[Any]:
    """Return the type of the input that some columns make, as a model file writes it."""
    counts, numbers = list[int](), sum(column["is"] != "category" for column in columns)
    for column in columns:
        if column["is"] == "date":
            counts += [count for count, _ in _CALENDAR[: 2 + column["has_hours"]]]
        is_category = column["is"] == "category"
        counts += [len(column["levels"]) + 1] if is_category else [2] * column["has_missing"]
    tokens = ({"is": "Token", "count": count} for count in counts)
    return [*[{"is": "Array", "shape": [numbers]}] * bool(numbers), *tokens]


def _require_plain(column: Any) -> None:
    """Refuse a column that `predict` might encode in another way than this file does."""
    require_known(column, _FIELDS)
    flags = (column.get(flag, False) for flag in ("has_missing", "has_hours"))
    is_known = column["is"] in ("number", "date", "category")
    require(is_known and all(flag in (False, True) for flag in flags), "it is malformed")
    if column["is"] == "category":
        keys = keys_of(column)
        require(len(set(keys)) == len(keys), "it has a category twice")
        is_exact = column.get("matching") == "exact"  # or else a cell's text is first made plain
        for key in keys:
            plain = " ".join(unicodedata.normalize("NFKC", key).casefold().split())
            require(is_exact or key == plain, "it has a category that no cell can match")


def _categories(given: Any, columns: list[Any]) -> Variable:
    values, known = given["values"], {key for column in columns for key in keys_of(column)}
    require(0 < len(values) == len(set(values)) <= _MOST_VALUES, "its values are malformed")
    require(known.issuperset(set(values) - {None}), "it has a value that the model does not know")
    for column in columns:  # a model would take "no." for "no", if it knew only that
        own = set(keys_of(column))
        if any(key.rstrip(".") in own for key in known - own if key.strip(".")):
            raise Unsupported("the two models spell its categories differently")
    places = np.setdiff1d(np.arange(float(len(values))), given.get("excluded", []))
    require(len(places), "it has no value")
    return Variable.among(places)


def _numbers(given: Any) -> Variable:
    require(len(given["spans"]) <= _MOST_SPANS, "it has too many spans")
    ends = np.array([(number(low), number(high)) for low, high in given["spans"]]).reshape(-1, 2)
    step, sizes = number(given["step"], 0), abs(ends).max(initial=0)
    is_sorted = np.all(ends[:, 0] <= ends[:, 1]) and np.all(ends[:-1, 1] < ends[1:, 0])
    require(is_sorted and sizes <= LARGEST, "its spans are malformed")
    is_round = step % 1 == 0 or (1e-30 < step < 1 and step == 1 / round(1 / step))
    require(is_round and (not step or sizes < 2**50 * step), "its step is malformed")
    ends = np.vstack([ends, [MISSING, MISSING]]) if given["missing"] is True else ends
    require(len(ends), "it has no value")
    return Variable(ends[:, 0], ends[:, 1], step)


def _filled(median: float, unit: float, origin: float, x: Floats) -> Floats:
    return np.where(x == MISSING, median, x / unit) - origin


def _calendar(median: float, field: int, x: Floats) -> Floats:
    seconds = np.rint(np.where(x == MISSING, median * DAY, x)).astype(int)
    months = seconds.astype("datetime64[s]").astype("datetime64[M]").astype(int)
    return 1.0 * [months % 12, (seconds // DAY + 3) % 7, seconds // 3600 % 24][field]


class Region:
    """The columns of some models, with the values that a statement gives each.

    `inputs` has each model's numbers and tokens, which are the input of its network.
    """

    def __init__(self, given: Any, tasks: Sequence[Any]) -> None:
        self.given, self.schemas = given, dict[str, list[Any]]()
        for column in (column for task in tasks for column in task["columns"]):
            self.schemas.setdefault(column["name"], []).append(column)
        self.names = [*self.schemas]
        require(set(given) == set(self.names), "the region's columns are not the model's")
        self._variables, self._dependents = (
            [*map(self._variable, self.names)],
            dict[Any, Dependent](),
        )
        self.inputs = [self._encoded(task["columns"]) for task in tasks]
        self.domain = Domain(self._variables, [*self._dependents.values()])

    def _variable(self, name: str) -> Variable:
        columns, given = self.schemas[name], self.given[name]
        try:
            for column in columns:
                _require_plain(column)
            ways = ((c["is"], c.get("zone"), c.get("matching"), c.get("is_flag")) for c in columns)
            if len(set(ways)) > 1:
                raise Unsupported("the two models read it in different ways")
            if columns[0]["is"] == "category":
                return _categories(given, columns)
            variable = _numbers(given)
            if columns[0]["is"] == "date":
                is_whole = variable.step >= 1 and np.all(variable.ends % 1 == 0)
                is_near = np.all((abs(variable.ends) < 1e13) | (variable.ends == MISSING))
                require(is_whole and is_near, "its dates are not in whole seconds")
            return variable
        except Exception as error:
            error.add_note(f"in the column {name!r}")
            raise

    def _encoded(self, columns: Any) -> tuple[list[Entry], list[Entry]]:
        numbers, tokens = list[Entry](), list[Entry]()
        for column in columns:
            i = self.names.index(column["name"])
            if column["is"] == "category":
                places = {level: place for place, level in enumerate(column["levels"])}
                codes = [
                    places.get(key, len(places)) for key in self.given[column["name"]]["values"]
                ]
                tokens.append(Entry(i, partial(lambda c, x: c[x.astype(int)], np.array(codes))))
                continue
            median = number(column["median"])
            if column["is"] == "date":
                numbers.append(Entry(i, partial(_filled, median, DAY, median), median, True))
                tokens += [
                    self._calendar_field(i, median, field)
                    for field in range(2 + column["has_hours"])
                ]
            else:
                origin = number(column["origin"])
                numbers.append(Entry(i, partial(_filled, median, 1, origin), origin))
            tokens += [Entry(i, lambda x: 1.0 * (x == MISSING))] * column["has_missing"]
        return numbers, tokens

    def _calendar_field(self, date: int, median: float, field: int) -> Entry:
        if (key := (date, median, field)) not in self._dependents:
            (count, days), function = _CALENDAR[field], partial(_calendar, median, field)
            self._dependents[key] = Dependent(len(self._variables), date, function, days * DAY)
            self._variables.append(Variable.among(np.arange(float(count))))
        return Entry(self._dependents[key].variable, np.asarray)

    def places(self, names: Sequence[str]) -> list[int]:
        """Return the variables of some columns. A column that no model reads has none."""
        require(all(isinstance(name, str) for name in names), "a column's name is no text")
        places = [i for i, name in enumerate(self.names) if name in names]
        return places + [
            dependent.variable for dependent in self.domain.dependents if dependent.parent in places
        ]


def with_copies(domain: Domain, copied: list[int]) -> Domain:
    """Add a second variable like each of these, with its own dependents."""
    new = {variable: len(domain) + k for k, variable in enumerate(copied)}
    tied = (dependent for dependent in domain.dependents if dependent.variable in new)
    dependents = [
        dependent._replace(variable=new[dependent.variable], parent=new[dependent.parent])
        for dependent in tied
    ]
    return replace(
        domain,
        variables=[*domain.variables, *(domain.variables[i] for i in copied)],
        dependents=[*domain.dependents, *dependents],
        vertices=[*domain.vertices, *(domain.vertices[i] for i in copied)],
    )
