"""Measures what each claim does to a model: on how many rows it acts, and what it costs."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from glassfold.core.term import Network
from glassfold.data.schema.targets import Classes
from glassfold.ndarrays import Floats
from glassfold.review.evaluation import RATES
from glassfold.review.policy.distilling import Distilled, entries_of, run
from glassfold.review.policy.rules import Relation
from glassfold.tasks.outputs import decisions, probabilities
from glassfold.tasks.protocol import Examples
from glassfold.tasks.subject import sample_positions
from glassfold.tasks.table.steps import stages_of
from glassfold.tasks.table.task import TableTask
from glassfold.tasks.table.trees.boosting import HistogramBooster
from glassfold.tasks.table.trees.forests import TWO_LOGITS, TableTrees

_MOST_ROWS = 100_000
_NOTICEABLE = 1e-5  # of a probability, or of a quantity's standard deviation


def measure_effects(
    built: Distilled,
    added: Sequence[str],
    without: Callable[[Sequence[str]], Network],
    names: Sequence[str],
    examples: Examples,
    estimates: Mapping[str, float],
) -> dict[str, dict[str, Any]]:
    """Add the claims one at a time, and compare each network with the one before it.

    First come the claims about two rows that were `added` after training: `without` builds a
    network that lacks some of them. `estimates` has the cost of the orders that were trained in.
    """
    task, net = built
    examples = examples.at(sample_positions(len(examples.ys), _MOST_ROWS))
    entries, later = entries_of(examples.xs), [s.claims[0] for s in task.steps if not s.columns]
    stages = run(stages_of(net) if task.steps else net, entries)
    stages = stages.reshape(len(entries), -1, task.target.outputs).swapaxes(0, 1)
    outputs = [run(without(added[i:]), entries) for i in range(len(added))]
    outputs += [*stages[-1 - len(later) :]]
    scores = [_loss(task, ys, examples) for ys in outputs]
    effects = {}
    for name in names:
        own = [i for i, each in enumerate([*added, *later]) if each == name]
        changes = np.zeros((2, len(entries)), bool)
        for i in own:
            changes |= _changes(task, *outputs[i : i + 2])
        acts_on, changed = changes.sum(1).tolist() if own or name not in estimates else (None, None)
        effects[name] = {
            "rows": len(entries),
            "acts_on": acts_on,
            "changed_decisions": changed if isinstance(task.target, Classes) else None,
            "metric": scores[0][0],
            "cost": sum((scores[i + 1][1] - scores[i][1] for i in own), estimates.get(name, 0.0)),
            "is_estimate": name in estimates,
        }
    return effects


def _loss(task: TableTask, outputs: Floats, examples: Examples) -> tuple[str, float]:
    """Return the main metric's name, and its value with the sign for which more is worse."""
    metric, score = next(iter(task.score(outputs, examples.ys, True, examples.weights).items()))
    return metric, -score if metric in RATES else score


def _changes(task: TableTask, before: Floats, after: Floats) -> np.ndarray:
    """Tell for each row whether its prediction moved, and whether its decision changed."""
    if not isinstance(target := task.target, Classes):
        return np.array([abs(after - before)[:, 0] > _NOTICEABLE * target.scale] * 2)
    is_changed = decisions(target, before) != decisions(target, after)
    is_moved = abs(probabilities(after) - probabilities(before)).max(1) > _NOTICEABLE
    return np.array([is_moved | is_changed, is_changed])


def estimate_costs(
    task: TableTask, trees: TableTrees, orders: Sequence[Relation]
) -> dict[str, float]:
    """Estimate what each order that was trained in cost, from the held-out scores of the boosting
    baseline with and without it. To train the model itself again for each would take too long."""
    claims = [*dict.fromkeys(order.claim for order in orders)]
    names = [task.layout.names[i] for i in task.layout.numeric]

    def loss(count: int) -> float:
        held = {order.columns[0] for order in orders if order.claim in claims[:count]}
        directed = trees.directed([task.roles.direction(name) * (name in held) for name in names])
        zs = directed.boost(HistogramBooster, lambda *_: None).held_out
        outputs = zs * TWO_LOGITS[None] if task.target.outputs == 2 else zs
        return _loss(task, outputs, trees.rows.at(trees.held))[1]

    losses = map(loss, range(len(claims) + 1 if claims else 0))
    return {name: b - a for name, (a, b) in zip(claims, itertools.pairwise(losses), strict=True)}
