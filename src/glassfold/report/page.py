"""Renders a report's contents (the dossier) as an HTML page. The sentences are in the templates."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

import numpy as np
from markupsafe import Markup

from glassfold.data.notes import Note
from glassfold.data.schema.targets import UNSEEN, Classes
from glassfold.drawing.diagram import draw
from glassfold.drawing.markup import environment, figure
from glassfold.drawing.pictures import png
from glassfold.drawing.shapes import as_svg, limits_of
from glassfold.errors import counted
from glassfold.report import plots
from glassfold.review.bootstrap import RESAMPLES
from glassfold.review.evaluation import NETWORK, Evaluation, spelt, title_of
from glassfold.review.makeup import describe_inputs, describe_makeup
from glassfold.review.origin import Origin
from glassfold.review.proofs import cell
from glassfold.review.validation.dossier import Dossier, TrainingRecord
from glassfold.review.validation.evidence import percent
from glassfold.review.validation.rare_names import hide_rare_names
from glassfold.tasks.capabilities import HasDomain, Tabular, shapes_of, trained_claims_of
from glassfold.tasks.outputs import Outcomes

_MOST_CLASSES, _MOST_CONFUSIONS = 10, 12
_HELPERS = figure, spelt, png, counted, title_of, percent, cell, limits_of


def page(record: TrainingRecord, dossier: Dossier, notes: list[Note]) -> str:
    """Return the report's HTML. `notes` say what was done to the report's own data."""
    evaluation, tested = (each.unseen or each for each in (dossier.whole, record.tested))
    task = record.task if dossier.shows_rows else hide_rare_names(record.task, record.profile)
    target, shapes = task.target, shapes_of(task, record.net)
    is_classes, finding_messages = (
        isinstance(target, Classes),
        {finding.message for finding in dossier.findings},
    )

    def shown(notes: list[Note]) -> list[str]:
        """Return the notes to print, leaving out any that repeat one of the report's findings.

        A report that hides its rows also leaves out any note that may quote a cell.
        """
        notes = [
            note for note in notes if note.kind != "overlap" and note.text not in finding_messages
        ]
        kept = [note.text for note in notes if dossier.shows_rows or note.kind == "left_out_column"]
        rest = f"Not shown, since notes quote the data: {counted(len(notes) - len(kept), 'note')}."
        return kept + [rest] * (len(kept) < len(notes))

    from_training = {note.text for note in record.notes}
    return (
        environment("report")
        .get_template("report.html")
        .render(
            **vars(dossier),
            **{helper.__name__: helper for helper in _HELPERS},
            record=record,
            guarantees=dossier.claims.guarantees,
            task=task,
            makeup=describe_makeup(task, record.net),
            inputs=describe_inputs(task, record.net),
            is_tabular=isinstance(task, Tabular),
            proxies=_proxies(record, dossier),
            majority=is_classes and repr(target.labels[dossier.majority_class or 0]),
            name=getattr(target, "name", ""),
            positive=repr(target.labels[target.positive_class or 0]) if is_classes else "",
            favourable=is_classes and repr(target.labels[target.favourable or 0]),
            domain=task.input_space(None, None).described()
            if dossier.claims.guarantees and isinstance(task, HasDomain)
            else [],
            training_notes=shown(record.notes),
            notes=shown([note for note in notes if note.text not in from_training]),
            diagram=Markup(draw(record.net).svg.replace(' xmlns="http://www.w3.org/2000/svg"', "")),
            shapes=shapes and Markup(re.sub(r' xmlns(:xlink)?="[^"]*"', "", as_svg(shapes))),
            shapes_are_limited=any(shape.claims for shape in shapes),
            evaluation=evaluation,
            scores=_scores(evaluation, dossier.intervals),
            tested=tested,
            # The same scores may differ in their last bits, by how they were added up.
            tested_otherwise=_as_printed(tested) != _as_printed(evaluation),
            tested_scores=_scores(tested, {}),
            confusion=_confusion(dossier.outcomes, target),
            command=_command(record.origin),
            resamples=RESAMPLES,
            plots=plots,
        )
    )


def _scores(
    evaluation: Evaluation, intervals: Mapping[tuple[str, str], tuple[float, float]]
) -> list[tuple[str, list[tuple[str, str]]]]:
    """Format each predictor's scores, with their confidence intervals."""

    def cell(name: str, metric: str, score: float) -> tuple[str, str]:
        # Resampling adds noise, which can only raise a calibration error.
        ends = () if metric == "calibration_error" else intervals.get((name, metric), ())
        return spelt(metric, score), " to ".join(spelt(metric, end) for end in ends)

    return [
        (
            evaluation._name if name == NETWORK else name.replace("_", " "),
            [cell(name, *score) for score in scores.items()],
        )
        for name, scores in {NETWORK: evaluation.metrics, **evaluation.baselines}.items()
    ]


def _as_printed(evaluation: Evaluation) -> tuple[int, dict[str, str]]:
    return evaluation.rows, {name: spelt(name, score) for name, score in evaluation.metrics.items()}


def _proxies(record: TrainingRecord, dossier: Dossier) -> dict[str, list[str]]:
    """Return each protected column's proxies: the inputs from which it can be predicted.

    Proxies found in the training data and in the report's data both count.
    """
    here = {groups.column: [p.column for p in groups.proxies] for groups in dossier.audit.groups}
    trained = {column: [*dict(pairs)] for column, pairs in record.origin.proxies.items()}
    return {
        column: [*dict.fromkeys(trained.get(column, []) + here.get(column, []))]
        for column in trained_claims_of(record.task).get("ignores", ())
    }


def _command(origin: Origin) -> str:
    """Return the command line that would make the model again, or "" if it is not recorded."""
    if origin.recipe is None:
        return ""
    words = ["import", origin.imported, "--data"] if origin.imported else ["train"]
    words.append(origin.name)
    for name, values in origin.recipe["options"].items():
        flag = f"--{name.replace('_', '-')}"
        words += [word for value in values for word in (flag, value)] or [flag]
    return shlex.join(["glassfold", *words, "--out", "model.gf"])


def _confusion(outcomes: Outcomes, target: Classes) -> dict[str, Any] | None:
    """Return the confusion matrix if it is small, and the commonest confusions in any case."""
    if outcomes.classes is None:
        return None
    labels, (*_, truths, picks) = target.labels, outcomes.classes
    counts, known = np.zeros((len(labels), len(labels)), int), truths != UNSEEN
    np.add.at(counts, (truths[known], picks[known]), 1)
    wrong = counts * (1 - np.eye(len(labels), dtype=int))
    commonest = zip(*np.unravel_index(np.argsort(-wrong, None, "stable"), wrong.shape), strict=True)
    return {
        "labels": labels,
        "wrong": int(wrong.sum()),
        "unseen": int(np.sum(~known)),
        "counts": counts.tolist() if len(labels) <= _MOST_CLASSES else None,
        "is_numbered": len(labels) > 3 and max(map(len, labels)) > 2,
        "pairs": [(labels[i], labels[j], wrong[i, j]) for i, j in commonest if wrong[i, j]][
            :_MOST_CONFUSIONS
        ],
    }
