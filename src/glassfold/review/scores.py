"""Computes a model's metrics, allowing for sampling noise and for rows seen in training."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassfold.core.primitives.forest import forests_in
from glassfold.core.term import Network
from glassfold.ndarrays import Bools
from glassfold.review.bootstrap import bootstrap_scores
from glassfold.review.evaluation import NETWORK, Evaluation
from glassfold.review.origin import row_checksums
from glassfold.tasks.capabilities import Forecasts
from glassfold.tasks.protocol import Examples, Task

FEWEST_ROWS = 10  # a score on fewer rows says nothing
_RESAMPLES = 50  # enough for a standard error


def evaluate(
    task: Task,
    answers: Mapping[str, Any],
    examples: Examples,
    is_seen: Bools,
    nets: tuple[Network, Mapping[str, Network]],
) -> Evaluation:
    """Compute the metrics of the network and its baselines from their predictions, `answers`.

    If some rows were seen in training, the others are also scored by themselves.
    """
    ys = examples.ys
    scores = {
        name: task.score(answer, ys, weights=examples.weights) for name, answer in answers.items()
    }
    evaluation = Evaluation(task.name, len(ys), scores.pop(NETWORK), scores, (), task.steps_ahead)
    if isinstance(task, Forecasts):
        evaluation = replace(evaluation, **task.backtest(*nets, examples))
    evaluation = replace(evaluation, seen=int(is_seen.sum()), has_trees=bool(forests_in(nets[0])))
    new = np.flatnonzero(~is_seen)
    if evaluation.seen and len(new) >= FEWEST_ROWS:
        rest = evaluate(task, answers_at(answers, new), examples.at(new), is_seen[new], nets)
        return replace(evaluation, unseen=rest)
    if len(ys) < FEWEST_ROWS:
        return replace(evaluation, within_luck=tuple(scores))
    main, luck = (
        next(iter(evaluation.metrics)),
        bootstrap_scores(task, answers, examples, _RESAMPLES, True),
    )
    errors = {name: np.nanstd(luck[NETWORK, main] - luck[name, main], ddof=1) for name in scores}
    # Copies of a row count as one. Where nearly all rows are known ones, they repeat by chance.
    _, copies = np.unique(row_checksums(task, examples), return_counts=True)
    reach = 2 if evaluation.seen else 2 * np.sqrt(np.square(copies).sum() / len(ys))
    close = (
        name for name, lead in evaluation._leads(main).items() if abs(lead) <= reach * errors[name]
    )
    return replace(evaluation, within_luck=tuple(close))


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
