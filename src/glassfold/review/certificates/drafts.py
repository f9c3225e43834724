"""Writes what an answer states in the terms of a certificate. A draft has no proof yet, so it is
quick to make, and every answer about a table keeps its own."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, final

import numpy as np

from glassfold.core.term import Network
from glassfold.data.coded import widened
from glassfold.data.schema.columns import CategoryColumn
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.tasks.protocol import Task
from glassfold.tasks.spaces.space import Space
from glassfold.tasks.table.task import TableTask
from glassfold.verification.domain import ABSENT, Variable
from glassfold.verification.guarantees.trails import Guide
from glassfold.verification.result import PROVED, REFUTED

Json = dict[str, Any]
_BY_ROW = "rows", "numbers", "witnesses", "labels"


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
    labels: Ints | None = None  # the decision at each row, if it is known

    def named(self, name: str) -> "Draft":
        return replace(self, given=self.given | {"name": name})

    def claiming(self, change: Json) -> "Draft":
        return replace(self, given=self.given | {"claim": self.given["claim"] | change})

    def of_rows(self, is_kept: Bools) -> "Draft":
        """Return the draft for only some of its rows."""
        some = {name: self.arrays[name][is_kept] for name in _BY_ROW if name in self.arrays}
        labels = None if self.labels is None else self.labels[is_kept]
        return replace(self, arrays=self.arrays | some, labels=labels)

    def with_range(self, low: float, high: float) -> "Draft":
        """Return a draft of a range with these ends, as `predict` would print them."""
        ends = np.nextafter(*np.array([[low, high], [-np.inf, np.inf]], np.float32))
        low, high = widened(ends).tolist()
        spare = 0.05 * (high - low) if math.isfinite(high - low) else 0
        each = ((low, high), (low - spare, high + spare), (-math.inf, math.inf))
        claim, *weaker = ({"low": finite(first), "high": finite(last)} for first, last in each)
        return replace(self.claiming(claim), weaker=tuple(weaker))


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
    """Translates the variables of a space into a certificate's columns. Any `rankings` say which
    labels of a category to list first, since a proof splits that list into runs."""

    def __init__(self, space: Space, tasks: Sequence[Task]) -> None:
        self.space, self._keys = space, dict[int, list[str | None]]()
        self.rankings: Mapping[int, Floats] = {}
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
        keys = self._keys[place]
        ranked = [keys[int(label)] for label in self.rankings.get(place, ())]
        places = {key: k for k, key in enumerate(dict.fromkeys([*ranked, *keys]))}
        return [*places], np.array([places[key] for key in keys])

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
                if (ranked := self.rankings.get(place)) is not None:  # which the proof renumbered
                    x = ranked[np.sort(ranked).searchsorted(x)]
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
        labels: Ints | None = None,
    ) -> Iterator[Draft]:
        """Yield a draft for those of the rows at `positions` that are proved, and one for those
        that are refuted. The whole domain counts as one row."""
        for verdict in PROVED, REFUTED:
            if len(at := positions[verdicts[positions] == verdict]):
                given = {"verdict": verdict, "claim": claim, "region": self.region(variables)}
                arrays = self.rows(at)
                if verdict == REFUTED:
                    arrays["witnesses"] = self.cells(
                        np.array([counterexamples[i] for i in at.tolist()])
                    )
                yield Draft(given, arrays, labels=None if labels is None else labels[at])
