"""What the report says. The template says how."""

from dataclasses import replace
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np
from markupsafe import Markup

from glassfold.data.notes import note, warn
from glassfold.data.targets import UNSEEN
from glassfold.drawing.diagram import draw
from glassfold.drawing.markup import environment
from glassfold.drawing.pictures import png
from glassfold.errors import GlassfoldError, counted
from glassfold.report import plots
from glassfold.report.intervals import RESAMPLES, middle_95, resampled
from glassfold.report.scores import answers_at, evaluate
from glassfold.tasks.base import Examples
from glassfold.tasks.evaluation import (
    NETWORK,
    Evaluation,
    all_answers,
    spelt,
    title_of,
)
from glassfold.tasks.origin import Origin, fingerprint, name_of
from glassfold.tasks.outcomes import Outcomes
from glassfold.tasks.proving import prove_rows
from glassfold.tasks.reasons import Explainer
from glassfold.tasks.variation import (
    Leeway,
)
from glassfold.verification.bounds import check_boundable

if TYPE_CHECKING:
    from glassfold.model.model import Model

RANKED_ROWS, EXAMPLES_OF_A_KIND = 1000, 3
PROVED_ROWS, PROOF_SECONDS = 200, 30.0
_MOST_CLASSES, _MOST_CONFUSIONS = 10, 12


def page(
    model: "Model", data: Any, notes: list[str], leeway: Leeway | None, within: float | None
) -> str:
    task = model._task
    examples, is_test = _test_rows(task.examples(data), data, model._origin)
    answers = all_answers(task, model.net, model._baselines, examples)
    is_seen = model._origin.has_seen(task, examples, data)
    whole = evaluate(task, answers, examples, is_seen)
    if whole.seen:
        sequel = "keeps to the others" if whole.unseen else "may flatter it"
        warn(f"The model saw {whole.seen:,} of these rows in training, so the report {sequel}.")
    if whole.unseen:
        new = np.flatnonzero(~is_seen)
        examples, answers = examples.at(new), answers_at(answers, new)
    evaluation, outcomes = whole.unseen or whole, task.outcomes(answers[NETWORK], examples)
    luck = resampled(task, answers, examples.ys)
    explainer = Explainer(task.subject(model.net, data))
    position = {key: i for i, key in enumerate(explainer.subject.keys.tolist())}
    positions = np.array([position[key] for key in examples.keys.tolist()])
    tested, proofs = model.evaluation.unseen or model.evaluation, None
    if leeway is not None:
        rows = explainer.sampled(positions, PROVED_ROWS)
        try:
            check_boundable(model.net)
        except GlassfoldError as error:
            note(f"Nothing was proved. {error}")
        else:
            proofs = prove_rows(
                model.net, explainer.subject, rows, leeway, within, PROOF_SECONDS, 0
            )
            proofs = replace(proofs, _spread=model._spread)
    try:
        checks = explainer.checked(positions)
    except GlassfoldError as error:
        checks = None
        note(f"The explanations were not checked. {error}")
    return (
        environment()
        .get_template("report.html")
        .render(
            model=model,
            target=task.target,
            name=getattr(task.target, "name", None),
            inputs=task.inputs(),
            origin=model._origin,
            source=name_of(data),
            is_test=is_test,
            whole=whole,
            notes=notes,
            diagram=Markup(draw(model.net).svg.replace(' xmlns="http://www.w3.org/2000/svg"', "")),
            evaluation=evaluation,
            scores=_scores(evaluation, luck),
            tested=tested,
            tested_scores=_scores(tested, None),
            resamples=RESAMPLES,
            learning=plots.learning_curves(model.history),
            **_errors(outcomes, getattr(task.target, "name", "")),
            overall=explainer.overall(explainer.sampled(positions, RANKED_ROWS)),
            worked=_worked(explainer, positions, outcomes),
            checks=checks,
            proofs=proofs,
            png=png,
            deletion=checks and plots.deletion(checks),
            counted=counted,
            title_of=title_of,
            version=version("glassfold"),
        )
    )


def _test_rows(examples: Examples, data: Any, origin: Origin) -> tuple[Examples, bool]:
    """Of the very file that the model learnt from, those set aside; and whether it is that file."""
    set_aside = np.flatnonzero(np.isin(examples.keys, origin.set_aside))
    if not len(set_aside) or fingerprint(data) != origin.fingerprint:
        return examples, False
    warn(f"This is the training data, so the report keeps to its {len(set_aside):,} test rows.")
    return examples.at(set_aside), True


def _scores(evaluation: Evaluation, luck: Any) -> list[tuple[str, list[tuple[str, str]]]]:
    def cell(name: str, metric: str, score: float) -> tuple[str, str]:
        ends = () if luck is None else middle_95(luck[name, metric])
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
        labels, chances, truths = outcomes.classes
        picks, known = chances.argmax(axis=1), truths != UNSEEN
        counts = np.zeros((len(labels), len(labels)), int)
        np.add.at(counts, (truths[known], picks[known]), 1)
        found["confusion"] = _confusion(labels, counts)
        if len(labels) == 2:
            stated = chances[:, 1], truths == 1, f"of {labels[1]}"
        else:
            stated = chances.max(axis=1), truths == picks, "of being right"
        found["calibration"] = plots.calibration(*stated)
    if outcomes.numbers is not None:
        found["fit"] = plots.against_truth(*outcomes.numbers, name)
        found["residuals"] = plots.residuals(*outcomes.numbers, name)
        if outcomes.series is not None:
            dates, margin, promised = outcomes.series
            found["fit"] = plots.forecast(dates, *outcomes.numbers, margin, name)
            found["coverage"] = promised, float(np.mean(outcomes.badness <= margin))
    return found | {"mistakes": int(outcomes.is_mistake.sum())}


def _confusion(labels: list[str], counts: Any) -> dict[str, Any]:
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


def _worked(explainer: Explainer, positions: Any, outcomes: Outcomes) -> dict[str, list[Any]]:
    """The worst mistakes, and rows drawn at random from the others."""
    order = np.argsort(-outcomes.badness, kind="stable")
    worst = order[outcomes.is_mistake[order]][:EXAMPLES_OF_A_KIND]
    usual = explainer.sampled(np.setdiff1d(order, worst), EXAMPLES_OF_A_KIND)

    def example(i: int) -> dict[str, Any]:
        key = explainer.subject.keys[positions[i]]
        return {
            "reasons": explainer.one(int(positions[i])),
            "name": outcomes.series[0][i]
            if outcomes.series
            else key
            if isinstance(key, str)
            else None,
            "guess": outcomes.guesses[i],
            "truth": outcomes.truths[i],
        }

    return {
        "Rows drawn at random": [*map(example, usual)],
        "The worst mistakes": [*map(example, worst)],
    }
