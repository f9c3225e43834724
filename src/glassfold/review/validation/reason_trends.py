"""Finds reasons that run against their column's overall trend, which a customer cannot be sent.

A model in which debt raises the risk may still refuse someone for having none.
"""

from collections import defaultdict

import numpy as np

from glassfold.core.term import Network
from glassfold.data.kinds import Data
from glassfold.data.notes import silence
from glassfold.data.schema.targets import Classes
from glassfold.ndarrays import Floats, Ints
from glassfold.review.validation.evidence import (
    Finding,
    binomial_p_value,
    is_beyond_chance,
    percent,
)
from glassfold.review.validation.profile import sample_positions
from glassfold.tasks.capabilities import Annotations, GivesReasons, Tabular
from glassfold.tasks.features import FeatureValues
from glassfold.tasks.outputs import as_explained, decisions
from glassfold.tasks.protocol import Examples, Task
from glassfold.tasks.rows import rows_of
from glassfold.tasks.subject import take_rows
from glassfold.tasks.table.directions import HIGH, LOW

_ROWS, _REASONS = 1000, 4  # a notice of refusal usually has up to four
_WEIGHTY = 0.1  # of the scores of a row's reasons; a lesser reason only fills up the list
_TOLERATED, _COMMON, _FEWEST = 0.02, 0.1, 5  # two shares of the refusals, and a count of them


def reason_findings(
    task: Task, net: Network, examples: Examples, data: Data, features: list[FeatureValues]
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
    refused = np.flatnonzero(
        (decisions(target, task.answers(net, examples)) == label) != is_against
    )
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
        rise = _trend(task, net, examples, features, place)[label]
        if not rise or (direction == HIGH) == ((rise > 0) != is_against):
            continue
        typical = feature.spelt(np.sort(feature.values[refused[rows]])[len(rows) // 2])
        message = (
            f"{percent(share)} of the rows that {'do not get' if is_against else 'get'} {outcome} "
            f"have as a main reason that {name} is {direction}, typically {typical}. Yet overall, "
            f"a {direction}er {name} makes {outcome} {'more' if is_against else 'less'} likely. "
            "If such a reason cannot be sent, train with "
            f"--{'increasing' if _raises_positive(target, label, rise) else 'decreasing'} {name}."
        )
        findings.append(Finding("reason", [name], message, "medium" if share >= _COMMON else "low"))
    return findings


def _raises_positive(target: Classes, label: int, rise: float) -> bool:
    return (rise > 0) == (target.positive_class in (None, label))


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


def _trend(
    task: Tabular, net: Network, examples: Examples, features: list[FeatureValues], place: int
) -> Floats:
    """Return how far each class's log-odds rise, on average, when a row has the higher of its own
    value and another row's in place of the lower."""
    rows: Ints = np.resize(sample_positions(len(examples.keys), _ROWS), _ROWS)
    donors = np.random.default_rng(0).choice(rows, _ROWS)
    is_taken = (np.arange(len(features)) == place)[None]
    xs = take_rows(examples.xs, rows)
    mixed = task.mix_columns(xs, take_rows(examples.xs, donors), is_taken)
    after, before = (task.answers(net, Examples(each, None, rows)) for each in (mixed, xs))
    signs = np.nan_to_num(np.sign(features[place].values[donors] - features[place].values[rows]))
    return np.mean(signs[:, None] * as_explained(after - before), axis=0)
