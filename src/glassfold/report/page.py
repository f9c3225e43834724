"""Findings as a page. The template has the words."""

import re
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import numpy as np
from markupsafe import Markup

from glassfold.data.schema.targets import UNSEEN, Classes
from glassfold.drawing.diagram import draw
from glassfold.drawing.markup import environment
from glassfold.drawing.pictures import png
from glassfold.drawing.shapes import as_svg
from glassfold.errors import counted
from glassfold.ndarrays import Ints
from glassfold.report import plots
from glassfold.review.bootstrap import RESAMPLES
from glassfold.review.evaluation import NETWORK, Evaluation, spelt, title_of
from glassfold.review.findings import Findings, Record
from glassfold.tasks.outputs import Outcomes

_MOST_CLASSES, _MOST_CONFUSIONS = 10, 12


def page(record: Record, found: Findings, notes: list[str]) -> str:
    """`notes` say what was done to the report's own data."""
    evaluation, tested = (each.unseen or each for each in (found.whole, record.tested))
    target, shapes = record.task.target, record.task.shapes(record.net)
    name = getattr(target, "name", "")
    template = environment("report").get_template("report.html")
    return template.render(
        **vars(found),
        **_errors(found.outcomes, name),
        record=record,
        domain=found.guarantees and record.task.space(None, None).described(),
        name=name,
        notes=notes,
        diagram=Markup(draw(record.net).svg.replace(' xmlns="http://www.w3.org/2000/svg"', "")),
        shapes=shapes and Markup(re.sub(r' xmlns(:xlink)?="[^"]*"', "", as_svg(shapes))),
        positive=repr(target.labels[target.positive_class or 0])
        if isinstance(target, Classes)
        else "",
        evaluation=evaluation,
        scores=_scores(evaluation, found.intervals),
        tested=tested,
        tested_scores=_scores(tested, {}),
        resamples=RESAMPLES,
        learning=record.history and plots.learning_curves(record.history),
        deletion=found.checks and plots.deletion(found.checks),
        plots=plots,
        spelt=spelt,
        png=png,
        counted=counted,
        title_of=title_of,
        version=version("glassfold"),
    )


def _scores(
    evaluation: Evaluation, intervals: Mapping[tuple[str, str], tuple[float, float]]
) -> list[tuple[str, list[tuple[str, str]]]]:
    def cell(name: str, metric: str, score: float) -> tuple[str, str]:
        # Resampling adds noise, which can only raise a calibration error.
        ends = () if metric == "calibration_error" else intervals.get((name, metric), ())
        return spelt(metric, score), " to ".join(spelt(metric, end) for end in ends)

    return [
        (name.replace("_", " "), [cell(name, *score) for score in scores.items()])
        for name, scores in {NETWORK: evaluation.metrics, **evaluation.baselines}.items()
    ]


def _errors(outcomes: Outcomes, name: str) -> dict[str, Any]:
    found: dict[str, Any] = dict.fromkeys(
        ["confusion", "calibration", "fit", "residuals", "coverage"]
    )
    if outcomes.classes is not None:
        labels, chances, truths, picks = outcomes.classes
        known = truths != UNSEEN
        counts = np.zeros((len(labels), len(labels)), int)
        np.add.at(counts, (truths[known], picks[known]), 1)
        found["confusion"] = _confusion(labels, counts)
        if len(labels) == 2:
            stated = chances[:, 1], truths == 1, f"of {labels[1]}"
        else:
            stated = chances.max(axis=1), truths == chances.argmax(axis=1), "of being right"
        found["calibration"] = plots.calibration(*stated)
    if outcomes.numbers is not None:
        found["fit"] = plots.against_truth(*outcomes.numbers, name)
        found["residuals"] = plots.residuals(*outcomes.numbers, name)
        if (dated := outcomes.series) is not None:
            values = outcomes.numbers[1]
            if len(set(dated.names)) == 1:
                found["fit"] = plots.forecast(dated, *outcomes.numbers, name)
            held = (dated.lower <= values) & (values <= dated.upper)
            found["coverage"] = dated.coverage, float(held.mean())
    return found | {"mistakes": int(outcomes.is_mistake.sum())}


def _confusion(labels: list[str], counts: Ints) -> dict[str, Any]:
    """The whole table if it is small, and else the commonest confusions."""
    wrong = counts * (1 - np.eye(len(labels), dtype=int))
    commonest = zip(*np.unravel_index(np.argsort(-wrong, None, "stable"), wrong.shape), strict=True)
    return {
        "labels": labels,
        "counts": counts.tolist() if len(labels) <= _MOST_CLASSES else None,
        "is_numbered": len(labels) > 3 and max(map(len, labels)) > 2,
        "pairs": [(labels[i], labels[j], wrong[i, j]) for i, j in commonest if wrong[i, j]][
            :_MOST_CONFUSIONS
        ],
    }
