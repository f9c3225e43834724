"""Gathers everything that a report says about a model on some data, as plain data."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, final

import numpy as np

from glassfold.attribution.checks import Checks
from glassfold.core.term import Network
from glassfold.data.kinds import Data
from glassfold.data.notes import Note, note, warn
from glassfold.drawing.fans import Fan
from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Ints
from glassfold.progress import long_work
from glassfold.review.bootstrap import bootstrap_scores, middle_95
from glassfold.review.certificates.issuing import why_not
from glassfold.review.certificates.near_rows import drafts_near_rows
from glassfold.review.evaluation import NETWORK, Evaluation, all_answers, describe_estimate
from glassfold.review.explainer import Explainer
from glassfold.review.guarantees.proof_model import ProofModel
from glassfold.review.origin import Origin, fingerprint, name_of
from glassfold.review.proofs import Proofs
from glassfold.review.proving import prove_rows
from glassfold.review.reasons import Reasons
from glassfold.review.scores import FEWEST_ROWS, answers_at, evaluate
from glassfold.review.seen import find_seen, find_test_rows, note_chance_repeats
from glassfold.review.validation import standing
from glassfold.review.validation.audit import Audit, DataChecks
from glassfold.review.validation.certificate_folder import CertificateFolder, ReportCertificates
from glassfold.review.validation.claim_checks import ClaimChecks
from glassfold.review.validation.effects import Effects, partial_dependence, strongest_in_trees
from glassfold.review.validation.evidence import Finding, describe_findings, worst_first
from glassfold.review.validation.groups import stored_proxy_findings
from glassfold.review.validation.histograms import without_rare_values
from glassfold.review.validation.leakage import overlap_findings
from glassfold.review.validation.profile import Profile, target_feature
from glassfold.review.validation.provenance import SCORED_APART, checksum_of_weights, versions
from glassfold.review.validation.rare_names import hide_rare_names
from glassfold.review.validation.reason_trends import reason_findings
from glassfold.review.validation.score_changes import decline_findings
from glassfold.review.validation.weak_slices import column_swap
from glassfold.review.validation.worked import WorkedExample, work_examples
from glassfold.tasks.capabilities import Forecasts, Tabular, protected_features_of
from glassfold.tasks.outputs import Outcomes, decisions
from glassfold.tasks.protocol import Task
from glassfold.tasks.variation import Perturbation, Variation
from glassfold.verification.bounds import check_boundable

RANKED_ROWS, PROVED_ROWS, PROOF_SECONDS = 1000, 200, 15.0
_SECONDS_FOR_SENSITIVITY = 4.0  # of a table, if nobody asked for a proof
_STAGES = 6


class TrainingRecord(NamedTuple):
    """A trained model's networks, test scores and training history, as a report needs them."""

    task: Task
    net: Network
    baselines: Mapping[str, Network]
    origin: Origin
    tested: Evaluation
    history: list[dict[str, float]]
    notes: list[Note]
    profile: Profile | None
    file_checksum: str


class ReportOptions(NamedTuple):
    perturbation: Perturbation | None
    is_asked: bool  # whether the user or training chose that perturbation, or a claim about it
    within: float | str | None
    protected: Sequence[str]
    shows_rows: bool
    training_data: Sequence[Data]
    claims: ClaimChecks
    certificates: CertificateFolder | None = None
    variation: Variation | None = None  # which gave the perturbation


@final
@dataclass(frozen=True)
class Dossier:
    """The contents of a report, before it is rendered."""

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
    worked: dict[str, list[WorkedExample]]
    checks: Checks | None
    proofs: Proofs | None
    are_proofs_asked: bool  # if not, they measure sensitivity and test nothing
    claims: ClaimChecks
    fans: list[Fan]
    certificates: ReportCertificates


@final
@dataclass(frozen=True, repr=False)
class Report:
    """The result of `Model.report`.

    Each finding has its `kind`, `columns`, `message` and `severity`, and the worst come first.
    """

    findings: list[dict[str, Any]]
    verdict: str
    failed: bool = False  # whether a finding is as severe as `fail_on`

    def to_dict(self) -> dict[str, Any]:
        """Return what `glassfold report --json` prints."""
        return dict(vars(self))

    def __repr__(self) -> str:
        found = describe_findings(self.findings) or "No check found anything beyond chance."
        return f"{found}\n\n{self.verdict}"


def build_dossier(record: TrainingRecord, data: Data, options: ReportOptions) -> Dossier:
    read, stages = record.task.read(data), itertools.count()
    with long_work() as show:
        return _run_checks(
            record, data, read, options, lambda what: show(next(stages), _STAGES, what)
        )


def _run_checks(
    record: TrainingRecord,
    data: Data,
    read: Data,
    options: ReportOptions,
    begin: Callable[[str], None],
) -> Dossier:
    task, net, baselines, origin, *_ = record
    begin("checking the data")
    checksum, source = fingerprint(data), name_of(data)
    examples = task.examples(read)
    seen = find_seen(origin, task, examples, data, options.training_data)
    note_chance_repeats(int(seen.by_chance.sum()), len(seen.rows))
    is_seen, set_aside = seen.rows, np.flatnonzero(find_test_rows(origin, task, examples, data))
    if is_test := bool(len(set_aside)):
        what = "data that the model was imported with" if origin.imported else "training data"
        warn(f"This is the {what}, so the report uses only its {len(set_aside):,} test rows.")
        examples, is_seen = examples.at(set_aside), is_seen[set_aside]
    features, protected = (
        task.features(examples, read),
        protected_features_of(task, examples, read, options.protected),
    )
    data_checks = DataChecks.of(task, record.profile, features, target_feature(task, examples))

    begin("scoring the rows")
    answers = all_answers(task, net, baselines, examples)
    whole = evaluate(task, answers, examples, is_seen, (net, baselines))
    whole = replace(whole, is_imported=bool(origin.imported), seen_estimate=seen.estimate)
    if whole.seen:
        sequel = "uses only the other rows" if whole.unseen else "may flatter the model"
        warn(
            f"{whole._learner} saw {whole.seen:,} of these rows in training, so the report "
            f"{sequel}."
        )
    if whole.unseen:
        new = np.flatnonzero(~is_seen)
        examples, answers = examples.at(new), answers_at(answers, new)
        features, protected = ([one.at(new) for one in each] for each in (features, protected))
    scores, outcomes = whole.unseen or whole, task.outcomes(answers[NETWORK], examples)
    known = {NETWORK: scores.metrics, **scores.baselines}
    draws = bootstrap_scores(task, answers, examples, known=known)
    if (is_tiny := len(examples.keys) < FEWEST_ROWS) and not options.shows_rows:
        raise GlassfoldError(
            f"A report with --no-rows needs at least {FEWEST_ROWS} rows, since statistics of fewer "
            "would give those rows away. Give more data."
        )
    shown = task if options.shows_rows else hide_rare_names(task, record.profile)
    if not options.shows_rows:
        features, protected = ([*map(without_rare_values, each)] for each in (features, protected))
    inputs = [feature.name for feature in features]
    swap = column_swap(task, net, examples, inputs) if isinstance(task, Tabular) else None
    audit = Audit.of(shown, outcomes, features, protected, examples.weights, swap)

    begin("explaining the rows")
    model = ProofModel(task, net, origin.columns, origin.proxies)
    one_step, its_net = task.at_step(net, 1) if isinstance(task, Forecasts) else (task, net)
    explainer = Explainer(one_step.subject(its_net, read))
    position = dict(zip(explainer.subject.keys.tolist(), itertools.count()))
    positions = np.array([*map(position.__getitem__, examples.keys.tolist())])
    ranked = explainer.sample(positions, explainer.affordable(RANKED_ROWS))
    overall, checks = (
        explainer.overall(ranked, options.shows_rows),
        None if is_tiny else _check_explanations(explainer, positions),
    )
    begin("tracing each input's effect")
    main = [one["feature"] for one in overall.scores if "is_claim" not in one]
    traced = (
        partial_dependence(shown, net, examples, features, main)
        if isinstance(shown, Tabular)
        else None
    )
    if traced:
        pairs = strongest_in_trees(explainer, positions, inputs)
        traced = traced._replace(in_trees=pairs)
    begin("working through examples")
    cases = work_examples(model, read, explainer, positions, outcomes) if options.shows_rows else {}
    begin("proving")
    is_brief = isinstance(task, Tabular) and not options.is_asked
    seconds = _SECONDS_FOR_SENSITIVITY if is_brief else PROOF_SECONDS
    proofs = _prove_sample(task, its_net, explainer, positions, options, seconds)
    certificates = _certificates(task, options, proofs)

    name, where = getattr(task.target, "name", ""), "the test rows" if is_test else source
    findings = _overlap_findings(record, whole, is_test, source) + data_checks.findings(name, where)
    findings += options.claims.findings() + certificates.findings()
    findings += standing.baseline_findings(scores, draws)
    its_draws = draws[NETWORK, next(iter(scores.metrics))]
    findings += decline_findings(record.tested, scores.metrics, its_draws, examples.ys)
    findings += standing.robustness_findings(proofs) if proofs and options.is_asked else []
    findings += audit.findings(name) + standing.explanation_findings(checks)
    findings += reason_findings(task, net, examples, answers[NETWORK], read, features)
    findings += stored_proxy_findings(origin.proxies, findings)
    return Dossier(
        worst_first(findings),
        source,
        {"data": checksum, "weights": checksum_of_weights(net)},
        versions(),
        is_test,
        seen.is_exact,
        options.shows_rows,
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
        options.is_asked,
        options.claims,
        task.fan_charts(net, examples)
        if isinstance(task, Forecasts) and options.shows_rows
        else [],
        certificates,
    )


def _certificates(task: Task, options: ReportOptions, proofs: Proofs | None) -> ReportCertificates:
    """Write and check any certificates that were asked for. One about rows holds those rows."""
    if options.certificates is None:
        return ReportCertificates(why_none=why_not(task))
    is_wanted = proofs is not None and proofs.verdict and options.is_asked and options.shows_rows
    near_rows = proofs if is_wanted else None
    return ReportCertificates.of(options.certificates, options.claims.guarantees, near_rows)


def _overlap_findings(
    record: TrainingRecord, whole: Evaluation, is_test: bool, source: str
) -> list[Finding]:
    """Return a finding if too many of the report's rows are copies of training rows.

    If they are not, the model's test rows are checked in the same way.
    """
    if whole.seen_estimate:
        message = describe_estimate(whole.seen_estimate, whole.rows - whole.seen)
        return [Finding("overlap", [], message, "high")]
    chance, tested = record.profile.chance_of_repeats if record.profile else None, record.tested
    sequel = (
        "The scores here leave them out."
        if whole.unseen
        else "So the scores may flatter the model."
    )
    here = overlap_findings(
        whole.seen, whole.rows, chance, "test rows" if is_test else f"rows of {source}", sequel
    )
    if here or record.origin.is_repaired:
        return here
    return overlap_findings(tested.seen, tested.rows, chance, "test rows", SCORED_APART)


def _check_explanations(explainer: Explainer, positions: Ints) -> Checks | None:
    try:
        return explainer.checked(positions)
    except GlassfoldError as error:
        note(f"The explanations were not checked. {error}")
        return None


def _prove_sample(
    task: Task,
    net: Network,
    explainer: Explainer,
    positions: Ints,
    options: ReportOptions,
    seconds: float,
) -> Proofs | None:
    if options.perturbation is None:
        return None
    try:
        check_boundable(net)
    except GlassfoldError as error:
        note(
            "The report has no proofs that the rows' predictions hold when their inputs vary. "
            f"{error}"
        )
        return None
    subject = explainer.subject
    rows = explainer.sample(positions, min(PROVED_ROWS, subject.most_proved or PROVED_ROWS))
    given, drafting = (
        (options.within, seconds, 0, None),
        partial(drafts_near_rows, task, options.variation),
    )
    return prove_rows(net, subject, rows, options.perturbation, *given, drafting)
