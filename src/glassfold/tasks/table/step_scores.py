"""Scores the steps that make a table's network keep its claims, so that explanations still add up.

The base network is explained as any other is. Each step then gets what it adds to the output.
"""

from typing import final

import numpy as np

from glassfold.core.composition import in_series
from glassfold.core.precision import DOUBLE
from glassfold.core.primitives.weighted import precision_of
from glassfold.core.semantics.direct import direct_runner
from glassfold.core.term import Network
from glassfold.data.schema.targets import Classes
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.tasks.outputs import as_explained, decisions
from glassfold.tasks.subject import Adjusted
from glassfold.tasks.table.explainable import Explainable, cache_per_model
from glassfold.tasks.table.steps import MOST_LOG_ODDS, Step, base_of, stages_of

_TRIED = 8  # typical values of a column
_ENTRIES_AT_ONCE = 2**17  # of the rows in which they are tried


def rules_of(steps: tuple[Step, ...]) -> list[str]:
    """Return the names of the steps that set a floor or a cap, each of which may decide a row."""
    return [*dict.fromkeys(step.name for step in steps if not step.columns)]


def step_names(steps: tuple[Step, ...]) -> list[str]:
    """Return the rules, and then the other steps. A claim that has several steps is named once."""
    return [*dict.fromkeys([*rules_of(steps), *(step.name for step in steps)])]


def before_rules(net: Network, steps: tuple[Step, ...]) -> Network:
    """Return the network with only its first step, if that is about columns, or else with none."""
    if not (steps and steps[0].columns):
        return base_of(net, steps)
    start, first, *_, finish = net.layers
    return in_series(start, first, finish).init(net.dom, dtype=precision_of(net))


@final
class StepScores:
    """Scores the steps of a network, on rows that are given as its flattened inputs."""

    def __init__(self, task: Explainable, net: Network) -> None:
        self.steps, self.target, self.layout = task.steps, task.target, task.layout
        self.dtype, names = precision_of(net), step_names(task.steps)
        self.run = direct_runner(stages_of(net)).graph.predict
        self.run_base = direct_runner(base_of(net, task.steps)).graph.predict
        self.places = len(self.layout.columns) + np.array([names.index(s.name) for s in self.steps])
        self.columns = [[*map(self.layout.names.index, step.columns)] for step in self.steps]
        typical = np.hstack(task.stand_ins).astype(self.dtype)
        self.typical = {c: self._typical_values(typical, c) for each in self.columns for c in each}

    def adjust(self, points: Floats, outputs: Ints, scores: Floats) -> Adjusted:
        """Turn the base's scores of these rows and outputs into the whole network's."""
        step = max(1, _ENTRIES_AT_ONCE // (points.shape[1] * max(1, len(self.typical))))
        parts = (slice(at, at + step) for at in range(0, len(points), step))
        each = (self._adjust(points[at], outputs[at], scores[at]) for at in parts)
        return Adjusted(*map(np.concatenate, zip(*each, strict=True)))

    def _adjust(self, points: Floats, outputs: Ints, of_base: Floats) -> Adjusted:
        (stages, tried), rows = self._try_columns(points), np.arange(len(points))
        changes = self._differences(stages[:, 1:], stages[:, :-1])[rows, :, outputs]
        scores = np.zeros((len(points), self.places.max() + 1))
        scores[:, : of_base.shape[1]] = of_base
        falls = {
            c: self._differences(stages, each)[:, rows, :, outputs] for c, each in tried.items()
        }
        for number, (columns, place) in enumerate(zip(self.columns, self.places, strict=True)):
            scores[:, place] += changes[:, number]
            for column in columns:
                before, after = falls[column][..., number], falls[column][..., number + 1]
                is_changed = _changes_effect(before, after, changes[:, number] != 0)
                # Measured from the column's typical values, so it is zero where the column is
                # ignored, and within any limit on it.
                effect = (after * self.typical[column][1]).sum(1)
                scores[is_changed, place] += (scores[:, column] - effect)[is_changed]
                scores[is_changed, column] = effect[is_changed]
        is_deciding = self._deciding(stages, changes)
        last = len(self.steps) - 1 - np.argmax(is_deciding[:, ::-1], axis=1)
        return Adjusted(scores, changes.sum(1), np.where(is_deciding.any(1), self.places[last], -1))

    def _try_columns(self, points: Floats) -> tuple[Floats, dict[int, Floats]]:
        """Return the rows' stages, and those with each typical value of each step's columns."""
        owners, mixed = self.layout.flat_owners, [points[None]]
        mixed += [np.where(owners == c, of[0][:, None], points) for c, of in self.typical.items()]
        stages = self._stages(np.concatenate(mixed).reshape(-1, len(owners)))
        stages = stages.reshape(-1, len(points), *stages.shape[1:])
        own, *tried = np.split(stages, np.cumsum([*map(len, mixed[:-1])], dtype=int))
        return own[0], dict(zip(self.typical, tried, strict=True))

    def _stages(self, points: Floats) -> Floats:
        """Return the outputs before the first step and after each: rows × stages × outputs."""
        stages = self.run(points).astype(DOUBLE).reshape(len(points), -1, self.target.outputs)
        is_clipped = np.abs(stages[:, :1]) >= MOST_LOG_ODDS / 2
        if self.target.outputs == 2 and is_clipped.any():  # but the base is explained unclipped
            base = self.run_base(points)[:, None]
            stages = np.where(is_clipped & (stages == stages[:, :1]), base, stages)
        return stages

    def _differences(self, after: Floats, before: Floats) -> Floats:
        """Subtract outputs as they are explained, and take mere rounding to be no difference."""
        differences = as_explained(after - before)
        size = np.maximum(np.abs(after), np.abs(before)).max(-1, keepdims=True)
        return differences * (np.abs(differences) > 8 * np.finfo(self.dtype).eps * size)

    def _typical_values(self, typical: Floats, column: int) -> tuple[Floats, Floats]:
        """Return stand-in rows that have a column's typical values, and the share of each."""
        entries = typical[:, self.layout.flat_owners == column]
        _, firsts, counts = np.unique(entries, axis=0, return_index=True, return_counts=True)
        if len(firsts) > _TRIED:
            middles = ((np.arange(_TRIED) + 0.5) / _TRIED * len(entries)).astype(int)
            firsts, counts = np.unique(firsts.repeat(counts)[middles], return_counts=True)
        return typical[firsts], counts / counts.sum()

    def _deciding(self, stages: Floats, changes: Floats) -> Bools:
        """Tell which rules change a row's quantity, or turn its class into the final one."""
        is_rule = np.array([not step.columns for step in self.steps])[None]
        if not isinstance(self.target, Classes):
            return is_rule & (changes != 0)
        logits = stages.reshape(-1, stages.shape[-1]).astype(self.dtype)
        decided = decisions(self.target, logits).reshape(len(stages), -1)
        is_final = decided == decided[:, -1:]
        return is_rule & is_final[:, 1:] & ~is_final[:, :-1]


def _changes_effect(before: Floats, after: Floats, acts: Bools) -> Bools:
    """Tell in which rows a step changes a column's effect, given how far the output falls with
    each typical value before and after the step, and where the step changes the output."""
    is_same = (abs(before - after) <= 1e-4 * abs(after)).all(axis=1)
    return np.where(after.any(axis=1), acts & ~is_same, acts | ~is_same)


step_scores = cache_per_model(StepScores)
