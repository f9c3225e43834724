"""Measures what a pipeline's preprocessing (all but its last step) does to a row.

Where the result is a sum of a line or a staircase for each column, it is measured as a whole. The
steps that bend their inputs or multiply them are measured one by one, and become layers after that.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import numpy as np
import pandas as pd
from sklearn import compose, pipeline
from sklearn.utils import _safe_indexing

from glassfold.core.composition import frozen, named
from glassfold.core.precision import DOUBLE
from glassfold.core.term import Network
from glassfold.core.types import Array
from glassfold.core.wiring import graph
from glassfold.formats.estimators.steps import Layers, as_floats, step_layers
from glassfold.formats.estimators.trials import Transform, Trials, quietly
from glassfold.formats.estimators.uses import branches, is_passthrough, unsupported_error
from glassfold.formats.folding import ModelInputs, sum_of_effects
from glassfold.formats.probing import find_cuts
from glassfold.formats.shares import ColumnEffect
from glassfold.layers.shapes import concat
from glassfold.ndarrays import Floats

_MOST_CUTS = 2**14  # in one column
_TRIAL_ROWS = 256


def transform(steps: Sequence[Any], table: Any) -> Any:
    """Run a table through these fitted steps."""
    table = table.copy() if steps else table  # a step may write to its input
    for step in steps:
        table = table if is_passthrough(step) else step.transform(table)
    return table


class _Sum(NamedTuple):
    """A constant vector plus a vector from each column."""

    effects: list[ColumnEffect]
    constant: Floats

    def at(self, rows: dict[int, Any]) -> Floats:
        pairs = zip(self.effects, rows.values(), strict=True)
        return sum((_vectors(*pair) for pair in pairs), self.constant)


def _vectors(effect: ColumnEffect, values: Any) -> Floats:
    if effect.slope is None:
        places = {value: place for place, value in enumerate(effect.categories)}
        rows = np.vstack([effect.rows, effect.rows[0] if effect.unseen is None else effect.unseen])  # type: ignore[list-item,index]
        vectors = rows[[places.get(value, -1) for value in values]]
    else:
        vectors = effect.at(np.array(values, float))
    if effect.blank is not None:
        vectors[pd.isna(values)] = effect.blank
    return vectors


def _side_by_side(sums: Sequence[_Sum]) -> _Sum:
    effects = []
    for parts in zip(*(each.effects for each in sums), strict=True):
        if cuts := [part.cuts for part in parts if part.cuts is not None]:
            joint = functools.reduce(np.union1d, cuts)
            flat = (part._replace(slope=0 * part.slope) for part in parts)
            parts = tuple(
                part._replace(cuts=joint, rows=each.at(np.append(joint, 2 * abs(joint[-1]) + 1)))
                for part, each in zip(parts, flat, strict=True)
            )
        names = [
            n for n in ("slope", "rows", "blank", "unseen") if getattr(parts[0], n) is not None
        ]
        effects.append(
            parts[0]._replace(**{n: np.hstack([getattr(p, n) for p in parts]) for n in names})
        )
    return _Sum(effects, np.hstack([each.constant for each in sums]))


def _measure_number(run: Transform, trials: Trials, i: int, at_base: Floats) -> ColumnEffect | None:
    """Return a numeric column's slopes and steps, or None if some result is neither."""
    xs, base = trials.columns[i].values, trials.base(i)
    if not np.isfinite(ys := trials.vary(run, i, xs) - at_base).all():
        return None
    far = np.abs(xs - base).argmax()
    slope = ys[far] / (xs[far] - base or 1)
    sizes = np.outer(np.abs(xs) + abs(base), np.abs(slope)) + np.abs(at_base).max()
    is_line = np.all(np.abs(ys - np.outer(xs - base, slope)) <= 1e-12 * sizes, axis=0)
    if is_line.all():
        return ColumnEffect(None, slope)

    def others(values: Floats) -> Floats:
        return trials.vary(run, i, values.clip(xs[0], xs[-1]))[:, ~is_line]

    if not np.array_equal(others(xs * 1.000314), others(xs * 1.000314001)):
        return None
    if (cuts := find_cuts(others, xs, _MOST_CUTS)) is None:
        return None
    rows = (trials.vary(run, i, np.append(cuts, xs[-1])) - at_base) * ~is_line
    return ColumnEffect(None, slope * is_line, rows=rows, cuts=cuts)


def _measure_sum(run: Transform, trials: Trials) -> _Sum | None:
    """Measure a part of a pipeline as a sum over the columns, or return None if it is not one."""
    at_base = quietly(run, trials.table({}, 1))[0]
    effects, constant = [], at_base
    for i, column in trials.columns.items():
        effect = trials.effect(run, i).mapped(lambda y: np.nan_to_num(y - at_base, False, 0, 0, 0))
        if column.is_number:
            if (found := _measure_number(run, trials, i, at_base)) is None:
                return None
            shift = trials.base(i) * np.asarray(found.slope)
            blank = None if effect.blank is None else effect.blank + shift
            effect, constant = found._replace(name=effect.name, blank=blank), constant - shift
        effects.append(effect)
    total, rows = _Sum(effects, constant), trials.random_rows(_TRIAL_ROWS)
    theirs = quietly(run, trials.table(rows, _TRIAL_ROWS))
    is_wrong = _are_wrong(total.at(rows), theirs, 1e-6 * np.abs(constant).max())
    return None if (is_wrong & np.isfinite(theirs)).any() else total


def _are_wrong(ours: Floats, theirs: Floats, size: float) -> Any:
    sizes = np.abs(np.nan_to_num(theirs)).max(1, keepdims=True) + size
    return ~(np.abs(ours - theirs) <= 1e-8 * sizes)


class _Stage(NamedTuple):
    """The values at one place in a pipeline."""

    run: Callable[[Any], Any]  # from the table
    layers: Callable[[], Layers] | None  # makes them from the sums, by way of earlier stages


@final
class _Translator:
    """Turns a pipeline's stages into layers, and collects the sums that those layers read."""

    def __init__(self, trials: Trials) -> None:
        self.trials, self.sums, self.bending = trials, list[_Sum](), list[str]()
        self._done: dict[_Stage, Layers] = {}
        self._exact: set[_Stage] = set()  # the stages that only copy their numbers

    def layers(self, stage: _Stage) -> Layers:
        if stage not in self._done:
            total = _measure_sum(lambda table: as_floats(stage.run(table)), self.trials)
            if total is None:
                assert stage.layers is not None  # the table itself is a sum
                return self._done.setdefault(stage, stage.layers())
            start = sum(len(each.constant) for each in self.sums)
            self.sums.append(total)
            if all(e.slope is None or np.isin(e.slope, (0, 1)).all() for e in total.effects):
                self._exact.add(stage)
            self._done[stage] = lambda x: x[start : start + len(total.constant)]
        return self._done[stage]

    def after(self, before: _Stage, step: Any) -> _Stage:
        if is_passthrough(step):
            return before
        if type(step) is pipeline.Pipeline:
            return functools.reduce(self.after, (inner for _, inner in step.steps), before)

        def layers() -> Layers:
            if type(step) is compose.ColumnTransformer:
                parts = {n: self.after(self._picked(before, *k), s) for n, s, *k in branches(step)}
            elif type(step) is pipeline.FeatureUnion:
                parts = {n: self.after(before, s) for n, s in step.transformer_list if s != "drop"}
            else:
                first, rows = self.layers(before), self.trials.random_rows(_TRIAL_ROWS, False)
                given = quietly(before.run, self.trials.table(rows, _TRIAL_ROWS))
                second = step_layers(step, given, before in self._exact)
                self.bending.append(type(step).__name__)
                return lambda x: second(first(x))
            weights = step.transformer_weights or {}
            made = [(self.layers(part), weights.get(name)) for name, part in parts.items()]
            return lambda x: concat(tuple(f(x) if w is None else f(x) * w for f, w in made))

        return _Stage(lambda table: step.transform(before.run(table)), layers)

    def _picked(self, before: _Stage, key: Any, places: Any) -> _Stage:
        def layers() -> Layers:
            first = self.layers(before)
            return lambda x: first(x)[places.tolist()]

        return _Stage(lambda table: _safe_indexing(before.run(table), key, axis=1), layers)


@final
@dataclass(frozen=True)
class Preparation:
    """A pipeline's preprocessing: a constant vector plus an effect of each column, and then
    `layers`, if that sum is not the result already."""

    effects: list[ColumnEffect]
    constant: Floats
    layers: Network | None = None

    @staticmethod
    def of(steps: Sequence[Any], trials: Trials) -> "Preparation":
        translator = _Translator(trials)
        last = functools.reduce(translator.after, steps, _Stage(lambda table: table.copy(), None))

        def run(table: Any) -> Floats:
            return as_floats(last.run(table))

        if (whole := _measure_sum(run, trials)) is not None:
            return Preparation(*whole)
        assert last.layers is not None
        bend = last.layers()
        total = _side_by_side(translator.sums)
        size = len(total.constant)
        layers = graph(lambda x: bend(x)).init(Array(size), dtype=DOUBLE)
        if (rest := _remainder(total, layers, run, trials)) is not None:
            total = _side_by_side([total, rest])
            completed = graph(lambda x: bend(x[:size]) + x[size:])
            layers = completed.init(Array(len(total.constant)), dtype=DOUBLE)
        rows = trials.random_rows(_TRIAL_ROWS)
        theirs = quietly(run, trials.table(rows, _TRIAL_ROWS))
        ours = np.asarray(layers.batch(total.at(rows)))
        is_wrong = _are_wrong(ours, theirs, 1 + 1e-6 * np.abs(total.constant).max())
        if (is_wrong & ~np.isnan(theirs)).any():
            raise unsupported_error(
                f"its step {' or '.join(dict.fromkeys(translator.bending))} could not be "
                "reproduced. If it combines columns or rows, as a ratio or a rank does, compute "
                "its result before the pipeline, in the table"
            )
        return Preparation(*total, frozen(named("curves", layers)))

    def network(self, inputs: ModelInputs) -> Network:
        first = sum_of_effects(inputs, self.effects, self.constant)
        return first if self.layers is None else first >> self.layers


def _remainder(total: _Sum, layers: Network, run: Transform, trials: Trials) -> _Sum | None:
    """Return what blanks and categories add beyond what the layers make of them, if anything.

    The layers carry only numbers, and a step that bends those may also fill a blank or read a text.
    """
    cases = {
        i: [*(() if column.is_number else column.values), *column.unseen, *column.blank]
        for i, column in trials.columns.items()
    }
    rows = {
        i: [v if j == i else trials.base(i) for j, values in cases.items() for v in values]
        for i in cases
    }
    if not (count := sum(map(len, cases.values()))):
        return None
    ours, theirs = np.asarray(layers.batch(total.at(rows))), quietly(run, trials.table(rows, count))
    if not (gaps := np.nan_to_num(theirs - ours) * _are_wrong(ours, theirs, 1)).any():
        return None
    effects, zero = [], np.zeros(gaps.shape[1])
    ends = np.cumsum([*map(len, cases.values())])
    for effect, its in zip(total.effects, np.split(gaps, ends), strict=False):
        known = len(effect.categories)
        blank = None if effect.blank is None else its[-1]
        unseen = None if effect.unseen is None else its[known]
        slope, own = (None, its[:known]) if known else (zero, None)
        effects.append(
            effect._replace(slope=slope, rows=own, blank=blank, unseen=unseen, cuts=None)
        )
    return _Sum(effects, zero)
