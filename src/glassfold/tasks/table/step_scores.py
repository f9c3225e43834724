"""Scores the steps that make a table's network keep its claims, so that explanations still add up.

The base network is explained as any other is. Each step then gets what it adds to the output.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import final

import numpy as np

from glassfold.core.composition import in_series
from glassfold.core.precision import DOUBLE
from glassfold.core.primitives.weighted import precision_of
from glassfold.core.recursion import cache_per_network
from glassfold.core.semantics.running import run_many
from glassfold.core.term import Network
from glassfold.core.values import Value
from glassfold.data.schema.targets import Classes, Target
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.tasks.outputs import as_explained, decisions
from glassfold.tasks.subject import Adjusted, take_rows
from glassfold.tasks.table.layout import Layout
from glassfold.tasks.table.steps import MOST_LOG_ODDS, Step, base_of, stages_of

_TRIED = 8  # typical values of a column
_stages_of = cache_per_network(stages_of)


def rules_of(steps: tuple[Step, ...]) -> list[str]:
    """Return the names of the steps that set a floor or a cap, each of which may decide a row."""
    return [*dict.fromkeys(step.name for step in steps if not step.columns)]


def before_rules(net: Network, steps: tuple[Step, ...]) -> Network:
    """Return the network with only its first step, if that is about columns, or else with none."""
    return _after_first_step(net) if steps and steps[0].columns else base_of(net, steps)


@cache_per_network
def _after_first_step(net: Network) -> Network:
    start, first, *_, finish = net.layers
    return in_series(start, first, finish).init(net.dom, dtype=precision_of(net))


@final
@dataclass(frozen=True)
class StepScores:
    """The steps of `net`, on the rows `xs`. `typical` has the stand-in rows."""

    net: Network
    steps: tuple[Step, ...]
    target: Target
    layout: Layout
    typical: Value
    xs: Value

    @cached_property
    def names(self) -> list[str]:
        """The rules, and then the other steps. A claim that has several steps is named once."""
        return [*dict.fromkeys([*rules_of(self.steps), *(step.name for step in self.steps)])]

    def adjust(self, positions: Ints, outputs: Ints, scores: Floats) -> Adjusted:
        """Turn the base's scores of these rows and outputs into the whole network's."""
        xs, rows = take_rows(self.xs, positions), np.arange(len(positions))
        stages = self._stages(xs)
        changes = self._differences(stages[:, 1:], stages[:, :-1])[rows, :, outputs]
        scores, count = (
            np.pad(scores.astype(float), [(0, 0), (0, len(self.names))]),
            scores.shape[1],
        )
        places = count + np.array([self.names.index(step.name) for step in self.steps])
        for number, (step, place) in enumerate(zip(self.steps, places, strict=True)):
            scores[:, place] += changes[:, number]
            for column in map(self.layout.names.index, step.columns):
                is_changed, effect = self._effect(xs, stages, number, column, outputs)
                scores[is_changed, place] += (scores[:, column] - effect)[is_changed]
                scores[is_changed, column] = effect[is_changed]
        is_deciding = self._deciding(stages, changes)
        last = len(self.steps) - 1 - np.argmax(is_deciding[:, ::-1], axis=1)
        return Adjusted(scores, changes.sum(1), np.where(is_deciding.any(1), places[last], -1))

    def _stages(self, xs: Value) -> Floats:
        """Return the outputs before the first step and after each: rows × stages × outputs."""
        stages = np.array(run_many(_stages_of(self.net), xs), DOUBLE)
        is_clipped = np.abs(stages[:, :1]) >= MOST_LOG_ODDS / 2
        if self.target.outputs == 2 and is_clipped.any():  # but the base is explained unclipped
            base = np.asarray(run_many(base_of(self.net, self.steps), xs))[:, None]
            stages = np.where(is_clipped & (stages == stages[:, :1]), base, stages)
        return stages

    def _differences(self, after: Floats, before: Floats) -> Floats:
        """Subtract outputs as they are explained, and take mere rounding to be no difference."""
        differences = as_explained(after - before)
        size = np.maximum(np.abs(after), np.abs(before)).max(-1, keepdims=True)
        return differences * (np.abs(differences) > 8 * np.finfo(precision_of(self.net)).eps * size)

    def _effect(
        self, xs: Value, stages: Floats, number: int, column: int, outputs: Ints
    ) -> tuple[Bools, Floats]:
        """Return the rows in which a step changes a column's effect, and that effect after it.

        The effect is how far the output is above its mean over the column's typical values. So it
        is zero where the column is ignored, and within any limit on it.
        """
        rows, ends = np.arange(len(outputs)), slice(number, number + 2)
        is_taken = (np.arange(len(self.layout.columns)) == column)[None]
        donors, weights = self._typical_values(column)
        falls = []
        for donor in donors:
            mixed = self.layout.mix(xs, take_rows(self.typical, np.array([donor])), is_taken)
            tried = self._stages(mixed)[:, ends]
            falls.append(self._differences(stages[:, ends], tried)[rows, :, outputs])
        before, after = np.transpose(falls, (2, 1, 0))
        acts = self._differences(*stages[:, ends].swapaxes(0, 1))[rows, outputs] != 0
        is_ignored = ~after.any(axis=1)
        is_same = np.isclose(before, after, rtol=1e-4, atol=0).all(axis=1)
        return np.where(is_ignored, acts | ~is_same, acts & ~is_same), after @ weights

    def _typical_values(self, column: int) -> tuple[Ints, Floats]:
        """Return stand-in rows that have a column's typical values, and the share of each."""
        entries = np.column_stack(self.typical)[:, self.layout.flat_owners == column]
        _, firsts, counts = np.unique(entries, axis=0, return_index=True, return_counts=True)
        if len(firsts) > _TRIED:
            middles = ((np.arange(_TRIED) + 0.5) / _TRIED * len(entries)).astype(int)
            firsts, counts = np.unique(firsts.repeat(counts)[middles], return_counts=True)
        return firsts, counts / counts.sum()

    def _deciding(self, stages: Floats, changes: Floats) -> Bools:
        """Tell which rules change a row's quantity, or turn its class into the final one."""
        is_rule = np.array([not step.columns for step in self.steps])[None]
        if not isinstance(self.target, Classes):
            return is_rule & (changes != 0)
        logits = stages.reshape(-1, stages.shape[-1]).astype(precision_of(self.net))
        decided = decisions(self.target, logits).reshape(len(stages), -1)
        is_final = decided == decided[:, -1:]
        return is_rule & is_final[:, 1:] & ~is_final[:, :-1]
