"""All that a report says of a model on some data, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, final

import numpy as np
from numpy.typing import NDArray

from glassfold.attribution.checks import Checks
from glassfold.core.term import Network
from glassfold.data.kinds import Data
from glassfold.data.notes import note, warn
from glassfold.drawing.fans import Fan
from glassfold.errors import GlassfoldError
from glassfold.review.bootstrap import middle_95, resampled
from glassfold.review.evaluation import NETWORK, Evaluation, all_answers
from glassfold.review.explainer import Explainer
from glassfold.review.guarantees.claims import Claims, guarantees
from glassfold.review.guarantees.guarantee import Guarantee
from glassfold.review.guarantees.judged import Judged
from glassfold.review.origin import Origin, fingerprint, name_of
from glassfold.review.proofs import Proofs
from glassfold.review.proving import prove_rows
from glassfold.review.reasons import Reasons
from glassfold.review.scores import answers_at, evaluate
from glassfold.tasks.outputs import Outcomes
from glassfold.tasks.protocol import Examples, Task
from glassfold.tasks.variation import Perturbation
from glassfold.verification.bounds import check_boundable
from glassfold.verification.clock import Clock

RANKED_ROWS, EXAMPLES_OF_A_KIND = 1000, 3
PROVED_ROWS, PROOF_SECONDS = 200, 30.0


class Record(NamedTuple):
    """What was kept of a model's training."""

    task: Task
    net: Network
    baselines: Mapping[str, Network]
    origin: Origin
    tested: Evaluation
    history: list[dict[str, float]]
    notes: list[str]


class Worked(NamedTuple):
    reasons: Reasons
    name: object  # its date or its file, if it has one
    guess: str
    truth: str


@final
@dataclass(frozen=True)
class Findings:
    source: str
    is_test: bool  # whether the rows are those that training set aside
    whole: Evaluation
    intervals: dict[tuple[str, str], tuple[float, float]]  # by model and metric, on unseen rows
    outcomes: Outcomes
    overall: Reasons
    worked: dict[str, list[Worked]]
    checks: Checks | None
    proofs: Proofs | None
    guarantees: list[Guarantee]  # that the model was trained for
    fans: list[Fan]


def findings(
    record: Record, data: Data, perturbation: Perturbation | None, within: float | str | None
) -> Findings:
    task, net, baselines, origin, *_ = record
    examples, is_test = _test_rows(task.examples(data), data, origin)
    answers = all_answers(task, net, baselines, examples)
    is_seen = origin.has_seen(task, examples, data)
    whole = evaluate(task, answers, examples, is_seen, (net, baselines))
    whole = replace(whole, is_imported=bool(origin.imported))
    if whole.seen:
        sequel = "keeps to the others" if whole.unseen else "may flatter it"
        warn(
            f"{whole._learner} saw {whole.seen:,} of these rows in training, so the report "
            f"{sequel}."
        )
    if whole.unseen:
        new = np.flatnonzero(~is_seen)
        examples, answers = examples.at(new), answers_at(answers, new)
    outcomes = task.outcomes(answers[NETWORK], examples)
    intervals = {at: middle_95(each) for at, each in resampled(task, answers, examples).items()}
    fans = task.fans(net, examples)
    task, net = task.at_step(net, 1)
    explainer = Explainer(task.subject(net, data))
    position = {key: i for i, key in enumerate(explainer.subject.keys.tolist())}
    positions = np.array([position[key] for key in examples.keys.tolist()])
    proofs = checks = None
    if perturbation is not None:
        try:
            check_boundable(net)
        except GlassfoldError as error:
            note(f"Nothing was proved. {error}")
        else:
            most = min(PROVED_ROWS, explainer.subject.most_proved or PROVED_ROWS)
            rows = explainer.sampled(positions, most)
            proofs = prove_rows(
                net, explainer.subject, rows, perturbation, within, PROOF_SECONDS, 0
            )
    try:
        checks = explainer.checked(positions)
    except GlassfoldError as error:
        note(f"The explanations were not checked. {error}")
    overall = explainer.overall(explainer.sampled(positions, explainer.affordable(RANKED_ROWS)))
    worked, promised = _worked(explainer, positions, outcomes), _promised(record)
    return Findings(
        name_of(data),
        is_test,
        whole,
        intervals,
        outcomes,
        overall,
        worked,
        checks,
        proofs,
        promised,
        fans,
    )


def _promised(record: Record) -> list[Guarantee]:
    """Each is proved again, from the weights."""
    if not (claims := Claims(**record.task.promises())):
        return []
    model = Judged(record.task, record.net, record.origin.columns)
    return guarantees(model, claims, None, None, Clock(PROOF_SECONDS), 0).guarantees


def _test_rows(examples: Examples, data: Data, origin: Origin) -> tuple[Examples, bool]:
    """Of the very file that the model learnt from, those set aside; and whether it is that file."""
    set_aside = np.flatnonzero(np.isin(examples.keys, origin.set_aside))
    if not len(set_aside) or fingerprint(data) != origin.fingerprint:
        return examples, False
    warn(f"This is the training data, so the report keeps to its {len(set_aside):,} test rows.")
    return examples.at(set_aside), True


def _worked(
    explainer: Explainer, positions: NDArray[np.intp], outcomes: Outcomes
) -> dict[str, list[Worked]]:
    """The worst mistakes, and rows drawn at random from the others."""
    order = np.argsort(-outcomes.badness, kind="stable")
    worst = order[outcomes.is_mistake[order]][:EXAMPLES_OF_A_KIND]
    usual = explainer.sampled(np.setdiff1d(order, worst), EXAMPLES_OF_A_KIND)

    def example(i: int) -> Worked:
        key = explainer.subject.keys[positions[i]]
        name = key if isinstance(key, str) else None
        if (dated := outcomes.series) is not None:
            name = f"{dated.names[i]}, {dated.dates[i]}".removeprefix(", ")
        return Worked(
            explainer.one(int(positions[i])), name, outcomes.guesses[i], outcomes.truths[i]
        )

    return {
        "Rows drawn at random": [*map(example, usual)],
        "The worst mistakes": [*map(example, worst)],
    }
