"""Measures how much of a score is luck, by Efron's paired bootstrap."""

from collections.abc import Mapping
from typing import Any, ClassVar, Protocol

import numpy as np

from glassfold.ndarrays import Floats
from glassfold.tasks.protocol import Examples
from glassfold.tasks.subject import take_rows

Answers = Mapping[str, Any]  # of the model and of each baseline, in the task's own form
RESAMPLES = 200
_LARGEST_RESAMPLE = 2000


class Scorer(Protocol):
    """The part of a `Task` that judges answers."""

    steps_ahead: ClassVar[int | None]

    def score(
        self, answers: Any, ys: Any, main_only: bool = False, weights: Floats | None = None
    ) -> dict[str, float]: ...


def bootstrap_scores(
    task: Scorer,
    answers: Answers,
    examples: Examples,
    resamples: int = RESAMPLES,
    main_only: bool = False,
    known: Mapping[str, Mapping[str, float]] | None = None,
) -> dict[tuple[str, str], Floats]:
    """Return the score in each bootstrap resample, by model and metric, or NaN if undefined.

    A time series is resampled in blocks, since neighbouring errors are correlated. A large file
    gets resamples of m of its n rows, whose spread is then multiplied by √(m / n). `known` may
    give each model's scores on all the rows, to save computing them again.
    """
    ys, weights = examples.ys, examples.weights
    random, count = np.random.default_rng(0), len(ys)
    size, block = min(count, _LARGEST_RESAMPLE), round(count ** (1 / 3)) if task.steps_ahead else 1
    starts = random.integers(count, size=(resamples, -(-size // block), 1))
    draws = (starts + np.arange(block)[None, None]).reshape(resamples, -1)[:, :size] % count
    drawn, draws = np.unique(draws, return_inverse=True)  # a spool is read only once
    ours = take_rows((ys, weights), drawn)
    truths = [(rows, take_rows(ours, rows)) for rows in draws.reshape(resamples, size)]
    results = {}
    for name, answer in answers.items():
        its = answer.take(drawn, axis=0)
        scores = [task.score(its.take(rows, axis=0), y, main_only, w) for rows, (y, w) in truths]
        wholes = known[name] if known else task.score(answer, ys, main_only, weights)
        for metric, whole in wholes.items():
            each = np.array([score.get(metric, np.nan) for score in scores])
            results[name, metric] = whole + (each - whole) * np.sqrt(size / count)
    return results


def middle_95(values: Floats) -> tuple[float, float]:
    low, high = np.nanquantile(values, [0.025, 0.975])
    return float(low), float(high)
