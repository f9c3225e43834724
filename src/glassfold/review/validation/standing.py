"""Writes a report's findings on a model's baselines, robustness and explanations."""

import numpy as np

from glassfold.attribution.checks import Checks
from glassfold.errors import counted
from glassfold.ndarrays import Floats
from glassfold.review.evaluation import NETWORK, Evaluation, spelt, title_of
from glassfold.review.proofs import Proofs
from glassfold.review.scores import FEWEST_ROWS
from glassfold.review.validation.evidence import Finding, is_beyond_chance, normal_p_value
from glassfold.verification.result import REFUTED

_TRIVIAL = {
    "majority": "always giving the same answer",
    "mean": "always answering with the average",
}


def baseline_findings(scores: Evaluation, draws: dict[tuple[str, str], Floats]) -> list[Finding]:
    """Return findings if the model clearly loses to a baseline, or does not beat a trivial one."""
    findings, main = [], next(iter(scores.metrics))
    if scores.rows < FEWEST_ROWS:
        message = (
            f"Only {counted(scores.rows, 'row')} could be scored, which is too few to judge the "
            "model by."
        )
        return [Finding("baseline", [], message, "high")]
    for name, lead in scores._leads(main).items():
        z = lead / (np.nanstd(draws[NETWORK, main] - draws[name, main], ddof=1) or 1e-300)
        both = (
            f"its {title_of(main)} is {spelt(main, scores.metrics[main])}, against "
            f"{spelt(main, scores.baselines[name][main])}"
        )
        if is_beyond_chance(normal_p_value(-z), len(scores.baselines)):
            message = (
                f"The model loses to the {name.replace('_', ' ')} baseline by more than luck "
                f"would explain: {both}."
            )
            findings.append(
                Finding("baseline", [], message, "high" if name in _TRIVIAL else "medium")
            )
        elif name in _TRIVIAL and z <= 2:
            message = f"These rows do not show that the model beats {_TRIVIAL[name]}: {both}."
            findings.append(Finding("baseline", [], message, "high"))
    return findings


def robustness_findings(proofs: Proofs) -> list[Finding]:
    if not (refuted := proofs.counts[REFUTED]):
        return []
    message = (
        f"For {refuted:,} of {counted(len(proofs.rows), 'row')}, it is false that {proofs.claim} "
        "when the inputs vary as was asked."
    )
    return [Finding("robustness", [], message, "low")]


def explanation_findings(checks: Checks | None) -> list[Finding]:
    if checks is None or checks.follows_the_weights is not False:
        return []
    message = (
        "The model's explanations change little when its weights are scrambled, so they may say "
        "more about the inputs than about what it learnt."
    )
    return [Finding("explanation", [], message, "low")]
