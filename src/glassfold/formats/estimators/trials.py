"""Chooses the values to try in each column of a pipeline, and runs the pipeline on them.

A pipeline is measured in this way, so none of its arithmetic is written again.
"""

import numbers
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, final

import numpy as np
import pandas as pd

from glassfold.formats.estimators.uses import ColumnUses, unsupported_error
from glassfold.formats.probing import GRID, stored_values, within_domain
from glassfold.formats.shares import ColumnEffect
from glassfold.ndarrays import Floats

Transform: TypeAlias = Callable[[Any], Floats]  # from a table to a row of numbers for each row
_MOST_PROBES = 512  # of each kind
_AT_ONCE = 2**22  # cells of results


class Sample(NamedTuple):
    """The user's table, as pandas would give it to a pipeline."""

    source: str
    names: list[str]  # of the columns that may be inputs
    read: Callable[[str], pd.Series]
    categorical: Sequence[str] = ()  # the numeric columns that take only the values that they have


class TrialColumn(NamedTuple):
    """The values that a pipeline takes in one column."""

    values: Any  # all its categories, or an array of numbers in order
    typical: list[Any]
    blank: tuple[Any, ...] = ()  # how it is given a blank, if it takes one
    unseen: tuple[Any, ...] = ()  # a category that it does not know, if it takes one

    @property
    def is_number(self) -> bool:
        return isinstance(self.values, np.ndarray)


def quietly(function: Callable[[Any], Any], given: Any) -> Any:
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return function(given)


def differ(first: Floats, second: Floats) -> Any:
    return (first != second) & ~(np.isnan(first) & np.isnan(second))


def _spread(values: Any) -> Any:
    return values[np.unique(np.linspace(0, len(values) - 1, _MOST_PROBES).astype(int))]


@final
class Trials:
    """Runs parts of a pipeline with some values in one column, and fixed values in the others.

    Attributes:
        columns: The columns that the pipeline reads, by their places in its input.
    """

    def __init__(
        self,
        run: Transform,
        steps: Any,
        uses: ColumnUses,
        names: Sequence[str],
        has_names: bool,
        sample: Sample | None,
        for_trees: bool,
    ) -> None:
        """Find which values `run`, the whole preprocessing, takes. It raises an error for others.

        `steps` holds that preprocessing. If it is `for_trees`, a column that is float32 in the
        `sample` is tried as float32, since a scaler then rounds in another way.
        """
        self.names, self._has_names, self._run, self._uses = names, has_names, run, uses
        used = uses.numbers | uses.opaque | uses.categories.keys()
        read = [i for i in range(len(names)) if i in used]
        given = {i: sample.read(names[i]) for i in read} if sample else {}
        self._singles = {i for i in given if for_trees and given[i].dtype == np.float32}
        stored, self._texts = stored_values(steps)
        self._stored = stored[: 4 * _MOST_PROBES if for_trees or uses.opaque else 64]
        declared = {i for i in given if sample and names[i] in sample.categorical}
        self.columns = {i: self._guess(i, given.get(i), i in declared) for i in read}
        self._choose_base()
        self.columns = {i: self._settle(i, i in declared) for i in self.columns}
        for i in read if sample else ():
            if i in uses.opaque and len(self.columns) > 1 and not self.changed_by(run, i).any():
                del self.columns[i]
        for i, column in self.columns.items():
            if odd := [
                v for v in column.values if not isinstance(v, str | numbers.Real | np.bool_)
            ]:
                raise unsupported_error(
                    f"the pipeline encodes column {names[i]!r}, whose categories are neither text "
                    f"nor numbers, such as {odd[0]!r}. Turn them into text first"
                )

    def _guess(self, i: int, given: pd.Series | None, is_declared: bool) -> TrialColumn:
        known, uses = self._uses.categories.get(i, []), self._uses
        is_text = any(not isinstance(value, numbers.Real | np.bool_) for value in known)
        if known and (is_text or i not in uses.numbers | uses.opaque):
            return TrialColumn(known, known)
        seen = [] if given is None else given.dropna().unique().tolist()
        numeric = np.unique([v for v in seen if isinstance(v, numbers.Real)]).astype(float)
        if i in uses.opaque and len(numeric) < len(seen):
            return TrialColumn(seen, seen)
        numeric = numeric[np.abs(numeric) < GRID[-1]]
        if is_declared and 0 < len(numeric) == len(seen):
            return TrialColumn(sorted(seen), seen)
        stored = np.append(self._stored, known)
        typical = _spread(numeric if len(numeric) else np.union1d(stored, np.arange(-8, 9) / 3))
        between = np.linspace(typical[0], typical[-1], _MOST_PROBES // 4)
        return TrialColumn(np.unique(np.r_[GRID, stored, typical, between]), typical.tolist())

    def _choose_base(self) -> None:
        """Find a row that the pipeline takes. Zeros are best, since they add no rounding."""
        self._base: list[Any] = [0.0] * len(self.names)
        for number, place in ((0.0, 0), (None, 0.5), (1.0, 0), (None, 0), (None, 0.99)):
            for i, column in self.columns.items():
                usual = column.typical[int(place * len(column.typical))]
                self._base[i] = number if column.is_number and number is not None else usual
            try:
                self._width = quietly(self._run, self.table({}, 1)).shape[1]
                return
            except Exception as error:  # each step has errors of its own
                refusal = error
        raise unsupported_error(f"its steps take no row that was tried: {refusal}") from refusal

    def _takes(self, i: int, values: Any) -> bool:
        try:
            self.vary(self._run, i, values)
        except Exception:
            return False
        return True

    def _taken(self, i: int, values: list[Any]) -> list[Any]:
        if not values or self._takes(i, values):
            return values
        half = len(values) // 2
        return self._taken(i, values[:half]) + self._taken(i, values[half:]) if half else []

    def _settle(self, i: int, is_declared: bool) -> TrialColumn:
        """Keep those of a column's values that the pipeline takes."""
        column, base = self.columns[i], self._base[i]
        blank = (*self._taken(i, [None if i in self._uses.with_none else np.nan]),)
        if column.is_number:
            reach = 4 * np.abs(column.typical).max() + 1
            values = within_domain(lambda xs: self._takes(i, xs), column.values, base, reach)
            typical = [value for value in column.typical if values[0] <= value <= values[-1]]
            if len(self._taken(i, [v for v in column.typical[::16] if v not in typical])) > 0:
                raise unsupported_error(
                    f"its steps take only scattered numbers in column {self.names[i]!r}. If those "
                    "are categories, name it with --categorical"
                )
            return TrialColumn(values, typical or [base], blank)
        known = column.values if i in self._uses.categories else self._taken(i, column.values)
        if is_declared and i not in self._uses.categories and not isinstance(base, str):
            return TrialColumn(known, known, blank)
        other = "".join(map(str, known[:64])) + "?" if isinstance(base, str) else base
        other = max(known) + 1 if isinstance(base, numbers.Real | np.bool_) else other
        unseen = (*self._taken(i, [other]),)
        if i in self._uses.opaque and isinstance(base, str):
            known = self._listed(i, known, unseen)
        elif len(known := self._taken(i, known)) < len(column.values):  # one model of several
            known = known or [base]
        return TrialColumn(known, known, blank, unseen)

    def _listed(self, i: int, seen: list[Any], unseen: tuple[Any, ...]) -> list[Any]:
        """Return the categories of a column that unknown code reads: those that the data has, and
        those that the code stores and treats in a way of their own."""
        variants = [v for t in map(str, seen[:8]) for v in (t.upper(), t.lower(), f"{t}?", f" {t}")]
        tried = self._taken(i, [*dict.fromkeys([*seen, *self._texts, *variants])])
        if unseen:
            results = self.vary(self._run, i, [*tried, *unseen])
            tried = [tried[at] for at in np.flatnonzero(differ(results, results[-1]).any(1))]
        if unlisted := sorted({t for t in tried if isinstance(t, str)} - set(self._texts)):
            raise unsupported_error(
                f"a step computes with the text of column {self.names[i]!r}, such as "
                f"{unlisted[0]!r}, and does not look it up in a list of categories. Do that before "
                "the pipeline, in the table"
            )
        return [*dict.fromkeys([*seen, *tried])]

    def table(self, given: Mapping[int, Any], rows: int) -> Any:
        """Return a table in the form that the pipeline was fitted on, a DataFrame or an array. The
        columns that are not `given` have their fixed values."""

        def column(i: int) -> Any:
            values, base = given.get(i, self._base[i]), self._base[i]
            if isinstance(base, str) or i in self._uses.with_none:
                return pd.Series(values, range(rows), object)
            return np.asarray(values, np.float32) if i in self._singles else values

        frame = pd.DataFrame({i: column(i) for i in range(len(self.names))}, range(rows))
        return frame.set_axis([*self.names], axis=1) if self._has_names else frame.to_numpy()

    def base(self, i: int) -> Any:
        return self._base[i]

    def vary(self, run: Transform, i: int, values: Any) -> Floats:
        """Run a part of the pipeline with each of these values in column i."""
        step = max(64, _AT_ONCE // max(self._width, len(self.names)))
        parts = (values[at : at + step] for at in range(0, len(values), step))
        return np.vstack([quietly(run, self.table({i: part}, len(part))) for part in parts])

    def effect(self, run: Transform, i: int) -> ColumnEffect:
        """Return the results for each category of a column, for a blank and for an unseen one."""
        column = self.columns[i]
        blank, unseen = (self.vary(run, i, [*odd])[0] if odd else None for odd in column[2:])
        blank_as = None if i in self._uses.with_none else np.nan
        effect = ColumnEffect(self.names[i], blank=blank, unseen=unseen, blank_as=blank_as)
        if column.is_number:
            return effect
        rows = self.vary(run, i, column.values)
        return effect._replace(categories=tuple(column.values), rows=rows)

    def random_rows(self, count: int, with_blanks: bool = True) -> dict[int, list[Any]]:
        """Make up some rows, with each column's values drawn apart from the others'."""
        random, rows = np.random.default_rng(0), {}
        for i, column in self.columns.items():
            values = column.typical + [*column.blank * (len(column.typical) // 8 + 1)] * with_blanks
            rows[i] = [values[at] for at in random.integers(len(values), size=count)]
        return rows

    def changed_by(self, run: Transform, i: int) -> Any:
        """Tell which results of a part of the pipeline depend on column i."""
        column, rows = self.columns[i], self.random_rows(64, with_blanks=False)
        before = quietly(run, self.table(rows, 64))
        is_changed = np.zeros(before.shape[1], bool)
        for values in filter(len, (column.values, column.blank, column.unseen)):
            copies = -(-len(values) // 64)
            given = {at: cells * copies for at, cells in rows.items()}
            given[i] = ([*values] * (64 // len(values) + 2))[: 64 * copies]
            after = quietly(run, self.table(given, 64 * copies)).reshape(copies, 64, -1)
            is_changed |= differ(after, before[None]).any((0, 1))
        return is_changed
