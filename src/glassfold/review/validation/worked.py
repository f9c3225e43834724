"""A report's worked examples: a few rows with their attributions, and for a table their proofs."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from glassfold.data.kinds import Data
from glassfold.data.notes import note, silence
from glassfold.data.readers.tables import read_table
from glassfold.errors import GlassfoldError
from glassfold.limits import DefaultTimeout
from glassfold.ndarrays import Ints
from glassfold.review.explainer import Explainer
from glassfold.review.guarantees.proof_model import ProofModel
from glassfold.review.guarantees.row_proofs import ProofOptions
from glassfold.review.reasons import Reasons
from glassfold.tasks.capabilities import Tabular
from glassfold.tasks.outputs import Outcomes

_OF_A_KIND, _SECONDS = 3, DefaultTimeout(1.0)


class WorkedExample(NamedTuple):
    reasons: Reasons
    name: object  # its date or its file, if it has one
    guess: str
    truth: str
    sufficient: Any = None
    counterfactual: Any = None


def work_examples(
    model: ProofModel, data: Data, explainer: Explainer, positions: Ints, outcomes: Outcomes
) -> dict[str, list[WorkedExample]]:
    """Explain a few rows drawn at random, and the worst mistakes."""
    order = np.argsort(-outcomes.badness, kind="stable")
    worst = order[outcomes.is_mistake[order]][:_OF_A_KIND]
    usual = explainer.sample(np.delete(np.arange(len(order)), worst), _OF_A_KIND)

    def example(i: int) -> WorkedExample:
        key, position = explainer.subject.keys[positions[i]], int(positions[i])
        name = (
            outcomes.series.spelt(i) if outcomes.series else key if isinstance(key, str) else None
        )
        result = WorkedExample(
            explainer.one(position), name, outcomes.guesses[i], outcomes.truths[i]
        )
        if not isinstance(model.task, Tabular):
            return result
        row = read_table(data).rows(np.array([position]))
        try:
            with silence():  # the report has already made the notes about these cells
                reason, other = (case.of(model, row, 1, 0) for case in _cases(outcomes, i))
        except GlassfoldError as error:
            note(
                "The report's example rows are shown without sufficient reasons or "
                f"counterfactuals. {error}"
            )
            return result
        return result._replace(sufficient=reason, counterfactual=other)

    return {
        "Rows drawn at random": [*map(example, usual)],
        "The worst mistakes": [*map(example, worst)],
    }


def _cases(outcomes: Outcomes, i: int) -> tuple[ProofOptions, ProofOptions]:
    """Return the options for proving a sufficient reason and a counterfactual for row `i`.

    For a numeric target, the reason must hold the prediction within the model's mean error, and the
    counterfactual must move it by that much towards the true value.
    """
    reason = ProofOptions(sufficient=True, timeout=_SECONDS)
    other = ProofOptions(counterfactual=True, timeout=_SECONDS)
    if outcomes.numbers is None:
        return reason, other
    guess, truth = (side[i] for side in outcomes.numbers)
    error = float(f"{outcomes.badness.mean() or 1:.2g}")
    digits = 1 - int(np.floor(np.log10(error)))
    to = (
        (round(guess + error, digits), None)
        if truth > guess
        else (None, round(guess - error, digits))
    )
    return replace(reason, within=error), replace(other, to=to)
