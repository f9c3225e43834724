"""Computes a model's metrics, allowing for sampling noise and for rows seen in training."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from glassfold.core.primitives.forest import forests_in
from glassfold.core.term import Network
from glassfold.data.spooling import LongArray, blocks_of
from glassfold.ndarrays import Bools
from glassfold.review.bootstrap import bootstrap_scores
from glassfold.review.evaluation import NETWORK, Evaluation
from glassfold.review.origin import row_checksums
from glassfold.tasks.capabilities import Forecasts
from glassfold.tasks.protocol import Examples, Task

FEWEST_ROWS = 10  # a score on fewer rows says nothing
_RESAMPLES = 50  # enough for a standard error
_CHECKSUMS_AT_ONCE = 2**21
_Nets: TypeAlias = tuple[Network, Mapping[str, Network]]  # the network, and its baselines


class ScoredRows(NamedTuple):
    """Some examples with each model's answers. The arrays of a long table are spools."""

    answers: Mapping[str, Any]
    examples: Examples
    checksums: LongArray | None = None  # of the rows, if the examples lack their inputs


def evaluate(
    task: Task, answers: Mapping[str, Any], examples: Examples, is_seen: Bools, nets: _Nets
) -> Evaluation:
    """Compute the metrics of the network and its baselines from their predictions, `answers`."""

    def unseen() -> ScoredRows:
        new = np.flatnonzero(~is_seen)
        return ScoredRows(answers_at(answers, new), examples.at(new))

    return evaluate_rows(task, ScoredRows(answers, examples), int(is_seen.sum()), unseen, nets)


def evaluate_rows(
    task: Task, rows: ScoredRows, seen: int, unseen: Callable[[], ScoredRows], nets: _Nets
) -> Evaluation:
    """Score all the rows. If some were `seen` in training, score the others by themselves too."""
    answers, examples, checksums = rows
    count = len(examples.ys)
    scores = {
        name: task.score(answer, examples.ys, weights=examples.weights)
        for name, answer in answers.items()
    }
    rivals = {name: each for name, each in scores.items() if name != NETWORK}
    evaluation = Evaluation(task.name, count, scores[NETWORK], rivals, (), task.steps_ahead)
    if isinstance(task, Forecasts):
        evaluation = replace(evaluation, **task.backtest(*nets, examples))
    evaluation = replace(evaluation, seen=seen, has_trees=bool(forests_in(nets[0])))
    if seen and count - seen >= FEWEST_ROWS:
        return replace(evaluation, unseen=evaluate_rows(task, unseen(), 0, unseen, nets))
    if count < FEWEST_ROWS:
        return replace(evaluation, within_luck=tuple(rivals))
    main = next(iter(evaluation.metrics))
    luck = bootstrap_scores(task, answers, examples, _RESAMPLES, True, scores)
    errors = {name: np.nanstd(luck[NETWORK, main] - luck[name, main], ddof=1) for name in rivals}
    reach = 2.0
    if not seen:  # copies of a row count as one, but known rows repeat by chance
        checksums = row_checksums(task, examples) if checksums is None else checksums
        reach *= np.sqrt(_mean_copies(checksums))
    close = (
        name for name, lead in evaluation._leads(main).items() if abs(lead) <= reach * errors[name]
    )
    return replace(evaluation, within_luck=tuple(close))


def _mean_copies(checksums: LongArray) -> float:
    """Return how many copies of itself the average row has, counting itself."""
    groups, total = -(-len(checksums) // _CHECKSUMS_AT_ONCE), 0.0
    for group in range(groups):
        blocks = (checksums[block] for block in blocks_of(len(checksums)))
        counted = (np.unique(b[b % groups == group], return_counts=True) for b in blocks)
        values, counts = map(np.concatenate, zip(*counted, strict=True))
        total += np.square(np.bincount(np.unique(values, return_inverse=True)[1], counts)).sum()
    return total / len(checksums)


def answers_at(answers: Mapping[str, Any], rows: NDArray[np.intp]) -> dict[str, Any]:
    return {name: answer.take(rows, axis=0) for name, answer in answers.items()}


def summarise_folds(rounds: list[dict[str, dict[str, float]]]) -> dict[str, Any]:
    """Average the scores of cross-validation's folds, for the models and metrics in every fold."""
    names = [name for name in rounds[0] if all(name in each for each in rounds)]
    metrics = [m for m in rounds[0][NETWORK] if all(m in each[NETWORK] for each in rounds)]
    scores = {name: {m: [each[name][m] for each in rounds] for m in metrics} for name in names}
    means = {
        name: {m: float(np.mean(values[m])) for m in metrics} for name, values in scores.items()
    }
    spread = {m: float(np.std(values, ddof=1)) for m, values in scores[NETWORK].items()}
    return {
        "folds": len(rounds),
        "metrics": means.pop(NETWORK),
        "spread": spread,
        "baselines": means,
    }
