"""Writes what an answer states in the terms of a certificate. A draft has no proof yet, so it is
quick to make, and every answer about a table keeps its own."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, final

import numpy as np

from glassfold.core.term import Network
from glassfold.core.values import Value
from glassfold.data.coded import widened
from glassfold.data.schema.columns import DAY, CategoryColumn, Column, DateColumn, NumberColumn
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.protocol import Task
from glassfold.tasks.spaces.space import Space
from glassfold.tasks.table.layout import Layout
from glassfold.tasks.table.task import TableTask
from glassfold.tasks.variation import ANY, Variation, amount_and_share
from glassfold.verification.domain import ABSENT, Variable
from glassfold.verification.guarantees.trails import Guide
from glassfold.verification.result import PROVED, REFUTED

Json = dict[str, Any]


@final
@dataclass(frozen=True, eq=False)
class Draft:
    """A statement as the reference page on certificates defines it, with the tensors that it has
    so far. `other` is a second model. If no proof is found, the `weaker` claims are tried."""

    given: Json
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    other: tuple[Task, Network] | None = None
    weaker: tuple[Json, ...] = ()
    guides: tuple[Guide, ...] = ()  # the verifier's own cuts, if they were kept

    def named(self, name: str) -> "Draft":
        return replace(self, given=self.given | {"name": name})

    def with_range(self, low: float, high: float) -> "Draft":
        """Return a draft of a range with these ends, as `predict` would print them."""
        lower, upper = (
            np.nextafter(np.float32(x), np.float32(way))
            for x, way in ((low, -np.inf), (high, np.inf))
        )
        width = float(np.nan_to_num(upper - lower, posinf=0))
        each = (
            {
                "low": finite(float(str(lower)) - k * width),
                "high": finite(float(str(upper)) + k * width),
            }
            for k in (0, 0.05, np.inf)
        )
        claim, *weaker = each
        return replace(
            self, given=self.given | {"claim": self.given["claim"] | claim}, weaker=tuple(weaker)
        )


def finite(x: float) -> float | None:
    return float(x) if math.isfinite(x) else None


def output_of(task: Task, label: int | None) -> str | None:
    labels = getattr(task.target, "labels", None)
    return labels[label or 0] if labels else None


def _key(columns: Sequence[Any], label: str) -> str | None:
    return next((c.key_of(label) for c in columns if c.place_of(label) >= 0), None)


def _spans(variable: Variable, unit: float, step: float) -> Json:
    is_present = variable.stops != ABSENT
    spans = np.transpose([variable.starts, variable.stops])[is_present] * unit
    return {"spans": spans.tolist(), "step": step, "missing": not is_present.all()}


@final
class Columns:
    """Translates the variables of a space into a certificate's columns."""

    def __init__(self, space: Space, tasks: Sequence[Task]) -> None:
        self.space, self._keys = space, dict[int, list[str | None]]()
        self.places = {name: place for name, (place,) in space.columns.items()}
        layouts = [task.layout for task in tasks if isinstance(task, TableTask)]
        for name, place in self.places.items():
            given = (
                c for layout in layouts for c in layout.columns if isinstance(c, CategoryColumn)
            )
            if labels := space.fields[place].labels:
                columns = [column for column in given if column.name == name]
                self._keys[place] = [_key(columns, label) for label in labels]

    @staticmethod
    def of(space: Space, *tasks: Task) -> "Columns | None":
        return Columns(space, tasks) if all(isinstance(t, TableTask) for t in tasks) else None

    def _values(self, place: int) -> tuple[list[str | None], Ints]:
        """Return a column's distinct keys, and which of them each of its labels has."""
        places = {key: k for k, key in enumerate(dict.fromkeys(self._keys[place]))}
        return [*places], np.array([places[key] for key in self._keys[place]])

    def unit(self, place: int) -> float:
        return float(self.space.fields[place].seconds or 1)

    def region(self, variables: Sequence[Variable], steps: Floats | None = None) -> Json:
        region = {}
        for name, place in self.places.items():
            variable = variables[place]
            if place in self._keys:
                values, places = self._values(place)
                excluded = np.setdiff1d(range(len(values)), places[variable.starts.astype(int)])
                region[name] = {"values": values} | (
                    {"excluded": excluded.tolist()} if len(excluded) else {}
                )
            else:
                unit, step = self.unit(place), float(variable.is_whole)
                step = step if steps is None else float(steps[place]) or step
                region[name] = _spans(
                    variable, unit, step * unit or float(self.space.fields[place].seconds > 0)
                )
        return region

    def cells(self, points: Floats) -> Floats:
        """Convert points of the space, on the last axis."""
        cells = points[..., [*self.places.values()]].astype(float)
        for k, place in enumerate(self.places.values()):
            x = cells[..., k]
            if place in self._keys:
                cells[..., k] = self._values(place)[1][x.astype(int)]
            else:
                present = np.where(x == ABSENT, np.nan, x) * self.unit(place)
                cells[..., k] = np.rint(present) if self.space.fields[place].seconds else present
        return cells

    def guides(self, guides: Iterable[Guide]) -> tuple[Guide, ...]:
        """Convert the values at which some guides cut the space."""

        def converted(guide: Guide) -> Guide:
            values = guide.values.copy()
            for place in self.places.values():
                x = values[at := guide.variables == place]
                is_category = place in self._keys
                values[at] = (
                    self._values(place)[1][x.astype(int)] if is_category else x * self.unit(place)
                )
            return guide._replace(values=values)

        return tuple(map(converted, guides))

    def rows(self, at: Any = slice(None)) -> dict[str, np.ndarray]:
        if not len(self.space.numbers):
            return {}
        return {
            "rows": self.cells(self.space.rows[at]),
            "numbers": self.space.numbers[at].astype(np.int32),
        }

    def drafts(
        self,
        claim: Json,
        variables: Sequence[Variable],
        positions: Ints,
        verdicts: np.ndarray,
        counterexamples: Mapping[int, Floats],
    ) -> Iterator[Draft]:
        """Yield a draft for those of the rows at `positions` that are proved, and one for those
        that are refuted. The whole domain counts as one row."""
        for verdict in PROVED, REFUTED:
            if len(at := positions[verdicts[positions] == verdict]):
                given, arrays = (
                    {"verdict": verdict, "claim": claim, "region": self.region(variables)},
                    self.rows(at),
                )
                if verdict == REFUTED:
                    arrays["witnesses"] = self.cells(
                        np.array([counterexamples[i] for i in at.tolist()])
                    )
                yield Draft(given, arrays)


def _decoded(layout: Layout, entries: Floats) -> Floats:
    """Return the cells that some inputs of a network stand for. A category is its token."""
    cells = np.zeros((len(entries), len(layout.columns)))
    for i, column in enumerate(layout.columns):
        own = widened(entries[:, layout.flat_owners == i]).astype(float)
        cells[:, i] = own[:, 0]
        if not isinstance(column, CategoryColumn):
            is_date = isinstance(column, DateColumn)
            cells[:, i] = (
                np.rint((own[:, 0] + column.median) * DAY) if is_date else own[:, 0] + column.origin
            )  # type: ignore[union-attr]
            cells[column.has_missing & (own[:, -1] == 1), i] = np.nan
    return cells


def _around(column: Column, cells: Floats, by: Any, is_whole: bool) -> Json:
    """Return the values of one column that some rows can reach, if it moves `by` so much."""
    if isinstance(column, CategoryColumn):
        has_other = (by == ANY and column.pools_rare) or len(column.levels) in cells
        return {"values": [*column.levels, None]} | (
            {} if has_other else {"excluded": [len(column.levels)]}
        )
    present, (amount, share) = cells[~np.isnan(cells)], amount_and_share(by or 0.0)
    reach = amount + share * abs(present)
    spans = (
        [[float(np.min(present - reach)), float(np.max(present + reach))]] if len(present) else []
    )
    step = float(is_whole or isinstance(column, DateColumn))
    return {"spans": spans, "step": step, "missing": len(present) < len(cells)}


def drafts_near_rows(
    task: Task,
    variation: Variation | None,
    within: float | str | None,
    numbers: Ints,
    xs: Value,
    verdicts: Sequence[str | None],
    counterexamples: Mapping[int, Value],
) -> Iterator[Draft]:
    """Yield the drafts of the claim that each row's prediction holds as its columns vary."""
    if not isinstance(task, TableTask) or variation is None:
        return
    layout, (amount, share) = task.layout, amount_and_share(within or 0.0)
    moves: dict[str, Any] = {
        c.name: variation.radius for c in layout.columns if isinstance(c, NumberColumn)
    }
    moves = {name: by for name, by in (moves | variation.by_column(layout.names)).items() if by}
    vary = {
        name: dict(zip(("by", "share"), amount_and_share(by), strict=True))
        for name, by in moves.items()
        if by != ANY
    }
    is_whole = [
        getattr(c, "whole", False)
        and vary.get(c.name, {}).get("by", 0) % 1 == 0
        and not vary.get(c.name, {"share": 1})["share"]
        for c in layout.columns
    ]
    for name, *ends in variation.limits:
        if name in vary and is_whole[layout.names.index(name)]:
            vary[name]["limits"] = [*map(float, ends)]  # type: ignore[assignment]
    claim = {
        "kind": "steady",
        "within": None if within is None else amount,
        "share": share,
        "output": None,
    }
    claim |= {"columns": [name for name, by in moves.items() if by == ANY], "vary": vary}
    cells = _decoded(layout, Layout.flat(xs))
    # A row with a fraction moves by any amount, and only a row with an unknown category may keep it.
    others = [
        len(c.levels) if moves.get(c.name) == ANY and isinstance(c, CategoryColumn) else -1
        for c in layout.columns
    ]
    is_odd = (np.array(is_whole) & (cells % 1 > 0)) | ((cells == others) & (np.array(others) >= 0))
    kinds, of_rows = np.unique(is_odd, axis=0, return_inverse=True)
    for k, verdict in ((k, verdict) for k in range(len(kinds)) for verdict in (PROVED, REFUTED)):
        if len(at := np.flatnonzero((of_rows == k) & (np.array(verdicts, object) == verdict))):
            each = zip(layout.columns, cells[at].T, is_whole, kinds[k], strict=True)
            region = {
                c.name: _around(c, x, moves.get(c.name), whole and not odd)
                for c, x, whole, odd in each
            }
            arrays = {"rows": cells[at], "numbers": numbers[at].astype(np.int32)}
            if verdict == REFUTED:
                found = [np.hstack([*map(np.ravel, counterexamples[i])]) for i in at.tolist()]
                arrays["witnesses"] = _decoded(
                    layout, np.array(found, xs[0].dtype if layout.numeric else float)
                )[:, None]
            yield Draft({"verdict": verdict, "claim": claim, "region": region}, arrays)
