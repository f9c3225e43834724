"""What goes with a table's predictions: intervals, reasons, flags and ids."""

from dataclasses import replace
from typing import Any

import numpy as np

from glassfold.attribution.deeplift import DeepLift
from glassfold.attribution.problem import Problem
from glassfold.attribution.scoring import scored
from glassfold.core.batches.entries import flat
from glassfold.core.values import Value
from glassfold.data.schema.targets import Classes, Target
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.tasks.outputs import decisions, shortest
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.subject import Subject
from glassfold.tasks.table.intervals import Intervals
from glassfold.tasks.table.networks.embeddings import Entries
from glassfold.tasks.table.perturbation import MISSING


def _extended(found: Predictions, details: dict[str, Any], columns: dict[str, Any]) -> Predictions:
    return replace(
        found, _details={**found._details, **details}, _after={**found._after, **columns}
    )


def with_intervals(
    found: Predictions,
    intervals: Intervals,
    xs: Value,
    ys: Floats,
    origin: float,
    coverage: float | None,
) -> Predictions:
    coverage = intervals.usual_coverage if coverage is None else float(coverage)
    lower, upper = (
        shortest(end, origin) for end in intervals.around(Entries.of(xs), ys[:, 0], coverage)
    )
    ends = {"lower": lower, "upper": upper}
    return _extended(found, ends | {"coverage": coverage}, ends)


def with_flags(found: Predictions, doubts: dict[str, Bools]) -> Predictions:
    flags: list[list[str]] = [[] for _ in range(len(found))]
    for name, where in doubts.items():
        for row in np.flatnonzero(where).tolist():
            flags[row].append(name)
    return _extended(found, {"flags": flags}, {"flags": ["; ".join(names) for names in flags]})


def with_ids(found: Predictions, ids: dict[str, list[Any]]) -> Predictions:
    if not ids:
        return found
    taken = {"prediction", *found._after}
    columns = {name + " (id)" * (name in taken): values for name, values in ids.items()}
    rows = [dict(zip(ids, own, strict=True)) for own in zip(*ids.values(), strict=True)]
    return replace(found, _details={**found._details, "ids": rows}, _before=columns)


def with_reasons(
    found: Predictions,
    subject: Subject,
    target: Target,
    ys: Floats,
    cells: dict[str, np.ndarray],
    most: int,
) -> Predictions:
    picks = decisions(target, ys) if isinstance(target, Classes) else np.zeros(len(ys), int)
    reasons, columns = _main_reasons(subject, target, picks, cells, most), {}
    for n in range(min(most, len(cells))):
        for key, suffix in [("feature", ""), ("value", " value"), ("score", " score")]:
            none = np.nan if key == "score" else ""
            columns[f"reason {n + 1}{suffix}"] = [
                r[n][key] if n < len(r) else none for r in reasons
            ]
    return _extended(found, {"reasons": reasons}, columns)


def _main_reasons(
    subject: Subject, target: Target, picks: Ints, cells: dict[str, np.ndarray], most: int
) -> list[list[dict[str, Any]]]:
    """Of a quantity, those that move it most either way. Of a class, those that speak for the one
    in `picks`; or against the favourable one, if there is that. So a score is then above 0."""
    if isinstance(target, Classes) and target.favourable is not None:
        scores = strengths = -_scores(subject, np.full(len(picks), target.favourable), len(cells))
    else:
        scores = _scores(subject, picks, len(cells))
        strengths = scores if isinstance(target, Classes) else np.abs(scores)
    rows, order = (
        np.arange(len(picks))[:, None],
        np.argsort(-strengths, axis=1, kind="stable")[:, :most],
    )
    names, values = (
        np.array(list(cells), object)[order],
        np.column_stack([*cells.values()])[rows, order],
    )
    counts = np.sum(strengths[rows, order] > 0, axis=1).tolist()
    return [
        [
            {"feature": name, "value": value or MISSING, "score": score}
            for name, value, score in zip(*row, strict=True)
        ][:count]
        for count, *row in zip(
            counts, names.tolist(), values.tolist(), shortest(scores[rows, order]), strict=True
        )
    ]


def _scores(subject: Subject, outputs: Ints, columns: int) -> Floats:
    """Rows × columns."""
    view, found = subject.embedded or subject, np.zeros((len(outputs), columns))
    net = view.outputs.net
    for rows in subject.in_parts(np.arange(len(outputs))):
        xs, groups = view.inputs(rows)
        problem = Problem.of(net, xs, background=view.background, output=outputs[rows])
        owners = np.hstack(
            [np.ravel(part) for part in (groups if isinstance(groups, tuple) else [groups])]
        )
        starts = np.flatnonzero(np.diff(owners, prepend=-1))  # of the runs of one column's entries
        for part in scored(problem, DeepLift()):
            entries = flat(net.dom, part.found.scores)[: len(part.batch.rows)]
            at = rows[part.batch.rows][:, None], owners[starts][None]
            np.add.at(found, at, np.add.reduceat(entries, starts, axis=1))
    return found
