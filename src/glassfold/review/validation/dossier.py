"""All that a report says of a model on some data, as plain data."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, final

import numpy as np

from glassfold.attribution.checks import Checks
from glassfold.core.term import Network
from glassfold.data.kinds import Data
from glassfold.data.notes import note, warn
from glassfold.drawing.fans import Fan
from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Ints
from glassfold.progress import long_work
from glassfold.review.bootstrap import middle_95, resampled
from glassfold.review.evaluation import NETWORK, Evaluation, all_answers, describe_estimate
from glassfold.review.explainer import Explainer
from glassfold.review.guarantees.claims import Claims, guarantees
from glassfold.review.guarantees.guarantee import Guarantee
from glassfold.review.guarantees.judged import Judged
from glassfold.review.origin import Origin, fingerprint, name_of
from glassfold.review.proofs import Proofs
from glassfold.review.proving import prove_rows
from glassfold.review.reasons import Reasons
from glassfold.review.scores import FEWEST_ROWS, answers_at, evaluate
from glassfold.review.seen import find_seen, find_test_rows, note_chance_repeats
from glassfold.review.validation import standing
from glassfold.review.validation.audit import Audit, DataChecks
from glassfold.review.validation.effects import Effects, effects
from glassfold.review.validation.evidence import Finding, worst_first
from glassfold.review.validation.groups import stored_proxy_findings
from glassfold.review.validation.histograms import without_rare_values
from glassfold.review.validation.leakage import overlap
from glassfold.review.validation.profile import Profile, target_trait
from glassfold.review.validation.provenance import SCORED_APART, checksum_of_weights, versions
from glassfold.review.validation.rare_names import hide_rare_names
from glassfold.review.validation.worked import Worked, worked
from glassfold.tasks.capabilities import Forecasts, Tabular, protected_traits_of, trained_claims_of
from glassfold.tasks.outputs import Outcomes, decisions
from glassfold.tasks.protocol import Task
from glassfold.tasks.variation import Perturbation
from glassfold.verification.bounds import check_boundable
from glassfold.verification.clock import Clock

RANKED_ROWS, PROVED_ROWS, PROOF_SECONDS, GUARANTEE_SECONDS = 1000, 200, 15.0, 30.0
_STAGES = 6


class Record(NamedTuple):
    """What was kept of a model's training."""

    task: Task
    net: Network
    baselines: Mapping[str, Network]
    origin: Origin
    tested: Evaluation
    history: list[dict[str, float]]
    notes: list[str]
    profile: Profile | None
    file_checksum: str


class Asked(NamedTuple):
    perturbation: Perturbation | None
    within: float | str | None
    protected: Sequence[str]
    shows_rows: bool
    training_data: Sequence[Data]


@final
@dataclass(frozen=True)
class Dossier:
    findings: list[Finding]  # the worst first
    source: str
    checksums: dict[str, str]  # of the "data" and of the "weights"
    versions: dict[str, str]
    is_test: bool  # whether the rows are those that training set aside
    is_overlap_exact: bool  # whether each row was compared with the training rows
    shows_rows: bool
    is_weighted: bool
    whole: Evaluation
    intervals: dict[tuple[str, str], tuple[float, float]]  # by model and metric, on unseen rows
    keys: list[Any]  # of those rows
    outcomes: Outcomes
    majority_class: int | None  # what the majority baseline always answers
    data_checks: DataChecks
    audit: Audit
    overall: Reasons
    effects: Effects | None
    worked: dict[str, list[Worked]]
    checks: Checks | None
    proofs: Proofs | None
    guarantees: list[Guarantee]  # that the model was trained for
    fans: list[Fan]


@final
@dataclass(frozen=True, repr=False)
class Report:
    """What `Model.report` gives. Each finding has its `kind`, `columns`, `message` and `severity`,
    and the worst come first."""

    findings: list[dict[str, Any]]
    verdict: str

    def to_dict(self) -> dict[str, Any]:
        """What `glassfold report --json` prints."""
        return dict(vars(self))

    def __repr__(self) -> str:
        lines = [f"{own['severity']}: {own['message']}" for own in self.findings]
        return "\n\n".join(
            ["\n".join(lines) or "No check found anything beyond chance.", self.verdict]
        )


def dossier(record: Record, data: Data, asked: Asked) -> Dossier:
    read, stages = record.task.read(data), itertools.count()
    with long_work() as show:
        return _dossier(record, data, read, asked, lambda what: show(next(stages), _STAGES, what))


def _dossier(
    record: Record, data: Data, read: Data, asked: Asked, begin: Callable[[str], None]
) -> Dossier:
    task, net, baselines, origin, *_ = record
    begin("checking the data")
    checksum, source = fingerprint(data), name_of(data)
    examples = task.examples(read)
    seen = find_seen(origin, task, examples, data, asked.training_data)
    note_chance_repeats(seen.by_chance)
    is_seen, set_aside = seen.rows, np.flatnonzero(find_test_rows(origin, task, examples, data))
    if is_test := bool(len(set_aside)):
        warn(f"This is the training data, so the report keeps to its {len(set_aside):,} test rows.")
        examples, is_seen = examples.at(set_aside), is_seen[set_aside]
    traits, protected = (
        task.traits(examples, read),
        protected_traits_of(task, examples, read, asked.protected),
    )
    data_checks = DataChecks.of(task, record.profile, traits, target_trait(task, examples))

    begin("scoring the rows")
    answers = all_answers(task, net, baselines, examples)
    whole = evaluate(task, answers, examples, is_seen, (net, baselines))
    whole = replace(whole, is_imported=bool(origin.imported), seen_estimate=seen.estimate)
    if whole.seen:
        sequel = "keeps to the others" if whole.unseen else "may flatter it"
        warn(
            f"{whole._learner} saw {whole.seen:,} of these rows in training, so the report "
            f"{sequel}."
        )
    if whole.unseen:
        new = np.flatnonzero(~is_seen)
        examples, answers = examples.at(new), answers_at(answers, new)
        traits, protected = ([own.at(new) for own in each] for each in (traits, protected))
    outcomes, draws = task.outcomes(answers[NETWORK], examples), resampled(task, answers, examples)
    if (is_tiny := len(examples.keys) < FEWEST_ROWS) and not asked.shows_rows:
        raise GlassfoldError(
            f"Figures of under {FEWEST_ROWS} rows would give those rows away, so a report without "
            "rows needs more."
        )
    shown = task if asked.shows_rows else hide_rare_names(task, record.profile)
    if not asked.shows_rows:
        traits, protected = ([*map(without_rare_values, each)] for each in (traits, protected))
    audit = Audit.of(shown, outcomes, traits, protected, examples.weights)

    begin("explaining the rows")
    model = Judged(task, net, origin.columns, origin.proxies)
    one_step, its_net = task.at_step(net, 1) if isinstance(task, Forecasts) else (task, net)
    explainer = Explainer(one_step.subject(its_net, read))
    position = {key: i for i, key in enumerate(explainer.subject.keys.tolist())}
    positions = np.array([position[key] for key in examples.keys.tolist()])
    ranked = explainer.sampled(positions, explainer.affordable(RANKED_ROWS))
    overall, checks = (
        explainer.overall(ranked, asked.shows_rows),
        None if is_tiny else _checks(explainer, positions),
    )
    begin("tracing each input's effect")
    main = [own["feature"] for own in overall.scores]
    traced = effects(shown, net, examples, traits, main) if isinstance(shown, Tabular) else None
    begin("working through examples")
    cases = worked(model, read, explainer, positions, outcomes) if asked.shows_rows else {}
    begin("proving")
    proofs, promised = _proofs(its_net, explainer, positions, asked), _promised(model)

    name, where = getattr(task.target, "name", ""), "the test rows" if is_test else source
    findings = _overlaps(record, whole, is_test, source) + data_checks.findings(name, where)
    findings += standing.guarantee_findings(promised)
    findings += standing.baseline_findings(whole.unseen or whole, draws)
    findings += audit.findings(name) + standing.explanation_findings(checks)
    findings += stored_proxy_findings(origin.proxies, findings)
    return Dossier(
        worst_first(findings),
        source,
        {"data": checksum, "weights": checksum_of_weights(net)},
        versions(),
        is_test,
        seen.is_exact,
        asked.shows_rows,
        examples.weights is not None,
        whole,
        {at: middle_95(each) for at, each in draws.items() if not is_tiny},
        examples.keys.tolist(),
        outcomes,
        int(decisions(task.target, answers["majority"])[0]) if "majority" in answers else None,
        data_checks,
        audit,
        overall,
        traced,
        cases,
        checks,
        proofs,
        promised,
        task.fan_charts(net, examples) if isinstance(task, Forecasts) and asked.shows_rows else [],
    )


def _overlaps(record: Record, whole: Evaluation, is_test: bool, source: str) -> list[Finding]:
    """Among the report's rows; or else among those that training was tested on."""
    if whole.seen_estimate:
        said = describe_estimate(whole.seen_estimate, whole.rows - whole.seen)
        return [Finding("overlap", [], said, "high")]
    chance, tested = record.profile.chance_of_repeats if record.profile else None, record.tested
    sequel = (
        "The scores here leave them out."
        if whole.unseen
        else "So the scores may flatter the model."
    )
    here = overlap(
        whole.seen, whole.rows, chance, "test rows" if is_test else f"rows of {source}", sequel
    )
    return here or overlap(tested.seen, tested.rows, chance, "test rows", SCORED_APART)


def _checks(explainer: Explainer, positions: Ints) -> Checks | None:
    try:
        return explainer.checked(positions)
    except GlassfoldError as error:
        note(f"The explanations were not checked. {error}")
        return None


def _proofs(net: Network, explainer: Explainer, positions: Ints, asked: Asked) -> Proofs | None:
    if asked.perturbation is None:
        return None
    try:
        check_boundable(net)
    except GlassfoldError as error:
        note(f"Nothing was proved. {error}")
        return None
    subject = explainer.subject
    rows = explainer.sampled(positions, min(PROVED_ROWS, subject.most_proved or PROVED_ROWS))
    return prove_rows(net, subject, rows, asked.perturbation, asked.within, PROOF_SECONDS, 0)


def _promised(model: Judged) -> list[Guarantee]:
    """Each is proved again, from the weights."""
    if not (claims := Claims(**trained_claims_of(model.task))):
        return []
    return guarantees(model, claims, None, None, Clock(GUARANTEE_SECONDS), 0).guarantees
