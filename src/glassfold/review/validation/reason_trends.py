"""Finds reasons that run against their column's overall trend, which a customer cannot be sent.

A model in which debt raises the risk may still refuse someone for having none. A column's trend is
the way that its partial dependence goes over the greater part of its range. A correlation would not
do, since a steep turn among many small values can outweigh all the rest.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import scipy

from glassfold.core.term import Network
from glassfold.data.kinds import Data
from glassfold.data.notes import silence
from glassfold.data.schema.targets import UNSEEN, Classes
from glassfold.ndarrays import Floats, Ints
from glassfold.review.evaluation import answers_of
from glassfold.review.validation.evidence import (
    Finding,
    binomial_p_value,
    is_beyond_chance,
    normal_p_value,
    percent,
)
from glassfold.tasks.capabilities import Annotations, GivesReasons, Tabular
from glassfold.tasks.features import FeatureValues
from glassfold.tasks.outputs import as_explained, decisions
from glassfold.tasks.protocol import Examples, Task
from glassfold.tasks.rows import rows_of
from glassfold.tasks.subject import sample_positions, take_rows
from glassfold.tasks.table.directions import HIGH, LOW

_ROWS, _REASONS = 1000, 4  # a notice of refusal usually has up to four
_WEIGHTY = 0.1  # of the scores of a row's reasons; a lesser reason only fills up the list
_TOLERATED, _COMMON, _FEWEST = 0.02, 0.1, 5  # two shares of the refusals, and a count of them
_POINTS, _ROWS_OF_A_CURVE = 25, 80
_SHUFFLES, _SHUFFLED_ROWS = 4, 10_000
_LEAST_RISE, _LEAST_SHARE = 0.1, 0.25  # of a trend: in log-odds, and of the fall before it


def reason_findings(
    task: Task,
    net: Network,
    examples: Examples,
    answers: Any,
    data: Data,
    features: list[FeatureValues],
) -> list[Finding]:
    """Check the reasons that `predict` gives to refusals: the rows that do not get the favourable
    class, or, if none was named, that get the positive one."""
    target = task.target
    if not (isinstance(task, Tabular) and isinstance(task, GivesReasons)):
        return []
    if not isinstance(target, Classes):
        return []
    is_against = target.favourable is not None
    if (label := target.favourable if is_against else target.positive_class) is None:
        return []
    refused = np.flatnonzero((decisions(target, answers) == label) != is_against)
    if len(refused := refused[sample_positions(len(refused), _ROWS)]) < _FEWEST:
        return []
    citing = _rows_citing(task, net, rows_of(examples.at(refused), data))
    numeric = {f.name: place for place, f in enumerate(features) if f.kind == "number"}
    outcome, findings = repr(target.labels[label]), []
    for (name, direction), rows in sorted(citing.items(), key=lambda item: -len(item[1])):
        share, p = len(rows) / len(refused), binomial_p_value(len(rows), len(refused), _TOLERATED)
        is_often = len(rows) >= _FEWEST and share > _TOLERATED and is_beyond_chance(p, len(numeric))
        if name not in numeric or not is_often:
            continue
        feature = features[place := numeric[name]]
        points, curves = _dependence(task, net, examples, features, place)
        risks, step = curves[:, label] * (-1 if is_against else 1), 1 if direction == LOW else -1
        if (turn := _start_of_rise(points[::step], risks[::step])) is None:
            continue
        if not is_beyond_chance(_p_of_no_effect(task, net, examples, len(features), place)):
            continue  # any model finds some turns in a column of noise
        typical = feature.spelt(np.sort(feature.values[refused[rows]])[len(rows) // 2])
        is_rising = (direction == LOW) == (is_against != (target.positive_class in (None, label)))
        message = (
            f"{percent(share)} of the rows {'not ' * is_against}predicted {outcome} have as a main "
            f"reason that {name} is {direction}, typically {typical}. Yet over most of its range, "
            f"from {feature.spelt(turn)} {'up' if direction == LOW else 'down'}, a {direction}er "
            f"{name} makes {outcome} {'more' if is_against else 'less'} likely. If such a reason "
            f"cannot be sent, train with --{'increasing' if is_rising else 'decreasing'} {name}."
        )
        findings.append(Finding("reason", [name], message, "medium" if share >= _COMMON else "low"))
    return findings


def _start_of_rise(points: Floats, risks: Floats) -> float | None:
    """Return the point of least risk, if the risk clearly rises from there over most of the way."""
    least = int(np.argmin(risks))
    fall, rise = risks[: least + 1].max() - risks[least], risks[-1] - risks[least]
    is_most = abs(points[-1] - points[least]) > abs(points[least] - points[0])
    return points[least] if is_most and rise >= max(_LEAST_RISE, _LEAST_SHARE * fall) else None


def _rows_citing(task: GivesReasons, net: Network, table: Data) -> dict[tuple[str, str], list[int]]:
    """Return the rows that have a number among their weighty reasons, by column and direction."""
    with silence():  # the report has already made the notes about these cells
        (predictions,) = task.predict_annotated(net, table, Annotations(_REASONS))
    citing = defaultdict(list)
    for row, reasons in enumerate(predictions.to_dict()["reasons"]):
        least = _WEIGHTY * sum(reason["score"] for reason in reasons)
        for reason in reasons:
            if reason["direction"] in (HIGH, LOW) and reason["score"] >= least:
                citing[reason["feature"], reason["direction"]].append(row)
    return citing


def _dependence(
    task: Tabular, net: Network, examples: Examples, features: list[FeatureValues], place: int
) -> tuple[Floats, Floats]:
    """Return a number's quantiles, and each class's mean log-odds with the number set to each."""
    values = features[place].values
    ordered = np.argsort(values, kind="stable")[: np.count_nonzero(~np.isnan(values))]
    donors = ordered[((np.arange(_POINTS) + 0.5) / _POINTS * len(ordered)).astype(int)]
    rows = sample_positions(len(values), _ROWS_OF_A_CURVE)
    each, others = np.tile(rows, _POINTS), take_rows(examples.xs, donors.repeat(len(rows)))
    is_taken = (np.arange(len(features)) == place)[None]
    mixed = task.mix_columns(take_rows(examples.xs, each), others, is_taken)
    log_odds = as_explained(task.answers(net, Examples(mixed, None, each)))
    return values[donors], log_odds.reshape(_POINTS, len(rows), -1).mean(axis=1)


def _p_of_no_effect(
    task: Tabular, net: Network, examples: Examples, columns: int, place: int
) -> float:
    """Test whether shuffling a column raises the log loss, and return the p-value."""
    known = np.flatnonzero(examples.ys != UNSEEN)
    rows = examples.at(known[sample_positions(len(known), _SHUFFLED_ROWS)])
    count, random = len(rows.keys), np.random.default_rng(0)

    def losses(donors: Ints) -> Floats:
        is_taken = (np.arange(columns) == place)[None]
        mixed = task.mix_columns(rows.xs, take_rows(rows.xs, donors), is_taken)
        logits = answers_of(task, net, Examples(mixed, None, rows.keys))
        return -scipy.special.log_softmax(logits, axis=1)[np.arange(count), rows.ys]

    shuffled = np.mean([losses(random.permutation(count)) for _ in range(_SHUFFLES)], axis=0)
    rises = shuffled - losses(np.arange(count))
    return float(normal_p_value(rises.mean() * np.sqrt(count) / (rises.std() or np.inf)))
