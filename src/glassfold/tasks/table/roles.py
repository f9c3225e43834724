"""The roles that the user gave to a table's columns, and the decision rule for its classes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, final

import numpy as np

from glassfold.data.coded import Results, as_list
from glassfold.data.notes import note, tally
from glassfold.data.readers.tables import Table
from glassfold.data.readers.texts import Texts
from glassfold.data.schema.columns import are_flags, read_numbers
from glassfold.data.schema.targets import Classes, Target
from glassfold.errors import GlassfoldError, counted
from glassfold.ndarrays import Floats
from glassfold.tasks.options import Options

_NO_INPUTS = {
    "ignore": "ignored",
    "id": "names the rows",
    "weight": "how much each row counts",
    "split_by": "rows that share a value were kept in one part",
    "protected": "protected",
}
_CLASHES = [
    *((a, b) for a in _NO_INPUTS for b in ("increasing", "decreasing")),
    *(("categorical", other) for other in ("numeric", "increasing", "decreasing")),
    ("increasing", "decreasing"),
]


@final
@dataclass(frozen=True, repr=False)
class Roles:
    """The columns that the user named in each training option, such as `ignore` or `weight`."""

    ignore: tuple[str, ...] = ()
    id: tuple[str, ...] = ()
    protected: tuple[str, ...] = ()
    weight: tuple[str, ...] = ()
    split_by: tuple[str, ...] = ()
    split_in_time: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()
    increasing: tuple[str, ...] = ()
    decreasing: tuple[str, ...] = ()

    @staticmethod
    def of(table: Table, target: str, options: Options) -> "Roles":
        named: dict[str, tuple[str, ...]] = {}
        for role in (field.name for field in fields(Roles)):
            given = getattr(options, role)
            names = given if np.iterable(given) and not isinstance(given, str) else [given]
            spelt = (table.column(str(name)).name for name in names if name is not None)
            named[role] = tuple(dict.fromkeys(spelt))
            if target in named[role]:
                raise GlassfoldError(
                    f"{target!r} is the target, so it cannot also be named in the option {role}."
                )
            if len(named[role]) > 1 and role in ("weight", "split_by", "split_in_time"):
                raise GlassfoldError(
                    f"The option {role} takes one column, but {len(named[role])} were given."
                )
        for one, other in _CLASHES:
            if both := [name for name in named[one] if name in named[other]]:
                raise GlassfoldError(
                    f"Column {both[0]!r} cannot be given as both {one} and {other}. Remove it "
                    "from one of these two options."
                )
        return Roles(**named)

    def __repr__(self) -> str:
        return (
            f"Roles({', '.join(f'{role}={names}' for role, names in vars(self).items() if names)})"
        )

    def left_out(self) -> dict[str, str]:
        """Return the columns that are not inputs, each with the option that excludes it."""
        return {name: role for role in _NO_INPUTS for name in getattr(self, role)}

    def described(self) -> list[tuple[str, str]]:
        return [(name, _NO_INPUTS[role]) for name, role in self.left_out().items()]

    def kind(self, name: str) -> str | None:
        if name in self.categorical:
            return "categorical"
        return "numeric" if name in self.numeric or self.direction(name) else None

    def direction(self, name: str) -> int:
        return (name in self.increasing) - (name in self.decreasing)

    def weights(self, table: Table) -> Floats | None:
        """Return the rows' weights, or None if the table has no column of them."""
        if not (self.weight and table.matches(self.weight[0])):
            return None
        cells = table.column(self.weight[0])
        weights = read_numbers(cells)
        if not np.all(weights >= 0):
            raise GlassfoldError(
                f"Each weight must be a number of at least 0, but column {cells.name!r} of "
                f"{cells.source} has {cells.example(~(weights >= 0))}."
            )
        return weights

    def drop_zero_weights(self, table: Table, is_part: bool = False) -> Table:
        weights = self.weights(table)
        if weights is None or weights.all():
            return table
        if not weights.any() and not is_part:
            raise GlassfoldError(
                f"Every weight in column {table.column(self.weight[0]).name!r} of {table.source} "
                "is zero. At least one row must have a weight above 0."
            )
        which = f"of {table.source} with weight 0"
        tally(which, np.sum(weights == 0), lambda n: f"Left out {counted(n, 'row')} {which}.")
        return table.rows(np.flatnonzero(weights))

    def ids(self, table: Table) -> dict[str, list[Any]]:
        return {name: as_list(column) for name, column in self.id_columns(table).items()}

    def id_columns(self, table: Table) -> dict[str, Results]:
        """Return the table's id columns: a data frame's integers as such, and all else as text."""
        ids: dict[str, Results] = {}
        for name in filter(table.matches, self.id):
            cells = table.column(name)
            whole = None if cells.frame is None else cells.frame[cells.name]
            if whole is not None and whole.dtype.kind in "iu":
                own = whole.loc[cells.index]
                ids[name] = (own.astype("string").fillna("") if whole.hasnans else own).tolist()
            elif isinstance(cells.held, Texts):
                ids[name] = cells.arrow()
            else:
                ids[name] = [str(text) for text in cells.texts()]
        return ids


NO_ROLES = Roles()


def with_decision(target: Target, options: Options) -> Target:
    """Return the target with the positive class, threshold and favourable class that were set."""
    given = [
        n
        for n in ("positive", "threshold", "costs", "favourable")
        if getattr(options, n) is not None
    ]
    if not isinstance(target, Classes):
        if given:
            raise GlassfoldError(
                f"The option {given[0]} is for classes, but the target {target.name!r} is a "
                "quantity (a number to predict). Leave the option out."
            )
        return target
    target = with_threshold(target, options.threshold, options.costs)
    if options.positive is None and (target.threshold or options.increasing or options.decreasing):
        if target.outputs > 2:
            raise GlassfoldError(
                f"{target.name!r} has more than two classes, so --increasing and --decreasing "
                "need --positive, to name the class whose probability is to be monotone."
            )
        if not are_flags(label.casefold() for label in target.labels):
            note(f"The positive class is taken to be {target.labels[1]!r}, since none was named.")
    positive, favourable = (
        None if label is None else target.named(label)
        for label in (options.positive, options.favourable)
    )
    return replace(target, positive=positive, favourable=favourable)


def with_threshold(
    target: Classes, threshold: float | None, given_costs: Sequence[float] | str | None
) -> Classes:
    """Return the target with this threshold, or with the one at which mistakes cost least."""
    costs = None if given_costs is None else _costs(given_costs)
    if costs and threshold is not None:
        raise GlassfoldError(
            "The costs set the threshold, so give only one of --costs and --threshold."
        )
    threshold = costs[0] / sum(costs) if costs else threshold
    if threshold is not None and not 0 < _number(threshold) < 1:
        raise GlassfoldError(
            f"The threshold must be a probability between 0 and 1, but it is {threshold!r}."
        )
    if threshold is not None and target.outputs > 2:
        raise GlassfoldError(
            f"--threshold and --costs need a target with two classes, but {target.name!r} has "
            f"{target.outputs}. Leave them out."
        )
    return replace(target, threshold=None if threshold is None else float(threshold), costs=costs)


def _costs(given: Sequence[float] | str) -> tuple[float, float]:
    parts = given.split(":") if isinstance(given, str) else np.ravel(given)
    costs = [*map(_number, parts)]
    if len(costs) != 2 or not all(0 < cost < math.inf for cost in costs):
        raise GlassfoldError(
            "The costs must be two numbers above 0, for a false positive and a false negative, "
            f"as in 1:5, but {given!r} was given."
        )
    return costs[0], costs[1]


def _number(given: Any) -> float:
    try:
        return float(given)
    except (TypeError, ValueError):
        return math.nan
