"""Implements `Model.verify`: chooses the kind of proof that its options ask for, and runs it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, final

import numpy as np

from glassfold.core.batches.padding import example
from glassfold.data.kinds import Data
from glassfold.data.readers.sources import is_path
from glassfold.data.readers.toml import Entries
from glassfold.errors import GlassfoldError, whole_number
from glassfold.files import PathLike, is_onnx
from glassfold.limits import TIMEOUT, DefaultTimeout
from glassfold.review.certificates.issuing import Issuer
from glassfold.review.certificates.near_rows import drafts_near_rows
from glassfold.review.competition import check_options, check_outputs, is_property, prove_file
from glassfold.review.guarantees.claims import Claims, Columns, prepare_claims, prove_in_turn
from glassfold.review.guarantees.guarantee import Guarantee, combine_guarantees
from glassfold.review.guarantees.proof_model import ProofModel
from glassfold.review.guarantees.substitutions import prove_substitutions
from glassfold.review.origin import name_of
from glassfold.review.parts import ModelParts
from glassfold.review.policy.claims import (
    NamedClaim,
    claims_of,
    prepare_named,
    read_claims,
    trained_apart_from,
)
from glassfold.review.policy.files import claim_files
from glassfold.review.proof_files import OF_ROWS, ending_of, endings_for, save_results
from glassfold.review.proofs import Proofs
from glassfold.review.proving import merge_proofs, prove_rows
from glassfold.tasks.capabilities import Forecasts, SwapsWords
from glassfold.tasks.options import Vary
from glassfold.tasks.policy import Reference
from glassfold.tasks.protocol import Task
from glassfold.tasks.variation import Variation
from glassfold.verification.clock import Clock, progress_clock
from glassfold.verification.inputs import batch_of


@final
@dataclass(frozen=True, kw_only=True)
class VerifyOptions:
    """The arguments of `Model.verify`. See that method for their meanings."""

    row: int | None = None
    vary: Vary | None = None
    radius: float | None = None
    within: float | str | None = None
    timeout: float = TIMEOUT
    seed: int = 0
    results: PathLike | None = None
    networks: Mapping[str, Any] | None = None  # the further ones of a VNN-LIB property
    increasing: Columns = None
    decreasing: Columns = None
    ignores: Columns = None
    range: Any = None
    always: object = None
    agrees_with: Any = None
    where: Columns = None
    output: object = None
    step: int | None = None
    claims: Entries | None = None
    already_read: list[NamedClaim] | None = None  # what `claims` holds
    # Where the command will write a counterexample. A wrong ending is refused before the proof.
    out: PathLike | None = None
    certificate: PathLike | None = None

    @property
    def of_flags(self) -> Claims:
        """The claims that these options state, apart from a claims file.

        `agrees_with` is left out, since the other model must be loaded first.
        """
        about_columns = self.increasing, self.decreasing, self.ignores
        return Claims(
            *about_columns, self.range, self.always, None, self.within, self.where, self.output
        )


def verify_and_certify(
    model: ModelParts,
    data: Data | None,
    options: VerifyOptions,
    load: Callable[[Any], Reference],
    issuer: Issuer,
) -> Proofs | Guarantee:
    """Run `verify_model`, and write any certificate that is asked for."""
    path, source = options.certificate, issuer.source
    if is_property(data):
        check_outputs(results=options.results, certificate=path)
        onnx_file = source if path is not None and source and is_onnx(source) else None
        return verify_model(model, data, options, load, onnx_file)
    inputs = [data, options.agrees_with]
    if path is not None:
        inputs += claim_files(options.claims)
    return issuer.answer(lambda: verify_model(model, data, options, load), path, inputs)


def verify_model(
    model: ModelParts,
    data: Data | None,
    options: VerifyOptions,
    load: Callable[[Any], Reference],
    onnx_file: PathLike | None = None,
) -> Proofs | Guarantee:
    """Prove claims, or the property in a VNN-LIB file, or that rows keep their predictions.

    `load` opens the model that `agrees_with` names. A VNN-LIB property's certificate is about the
    `onnx_file` that the model was read from.
    """
    names_more = options.agrees_with is not None or options.where or options.output is not None
    swaps_words = options.vary and isinstance(model.task, SwapsWords)
    if data is None or options.of_flags or options.claims is not None or names_more or swaps_words:
        check_options(data, [True], options.results)
        return _verify_claims(model, data, options, load)
    for_rows = options.row, options.vary or None, options.radius, options.within, options.step
    check_options(data, for_rows, options.results)
    if not is_property(data):
        return _verify_near_rows(model, data, options)
    net, limits = onnx_file or model.net, (options.timeout, options.seed)
    proofs = prove_file(
        net, data, *limits, certificate=options.certificate, networks=options.networks
    )
    if options.results is not None:
        save_results(proofs, options.results)
    return proofs


def as_proof_model(model: ModelParts) -> ProofModel:
    """Return the model as a `ProofModel`, for proofs about columns. A bare network is refused."""
    _check_has_columns(model.task)
    return ProofModel(model.task, model.net, model.origin.columns, model.origin.proxies)


def _check_has_columns(task: Task) -> None:
    if task.target is None:
        raise GlassfoldError(
            "This is a bare network, with no columns and no domain (the range of each "
            "input), so this command cannot prove claims about it. In Python, use gf.verify with "
            "gf.increasing, gf.decreasing, gf.ignores, gf.in_range, gf.keeps_class or gf.refines."
        )


def _each_step(
    model: ModelParts, data: Data | None, options: VerifyOptions
) -> Iterator[tuple[int, ModelParts, float]]:
    """Yield each forecast step to verify, the model for that step, and its time limit in seconds.

    Rows whose target is known are verified at the first step only. A model that does not forecast
    has just one step.
    """
    steps, clock = model.steps(options.step, data, options.row), Clock(options.timeout)
    for done, step in enumerate(steps):
        share = DefaultTimeout(max(clock.left, 1e-3) / (len(steps) - done))
        yield step, model.at_step(step, done > 0), share if steps[1:] else options.timeout


def _verify_claims(
    model: ModelParts, data: Data | None, options: VerifyOptions, load: Callable[[Any], Reference]
) -> Guarantee:
    if options.out is not None:
        ending_of(options.out, OF_ROWS)
    named, by_step = _named_claims(model, options, load), []
    for step, at_step, seconds in _each_step(model, data, options):
        judged, claims = as_proof_model(at_step), options.of_flags
        if (source := options.agrees_with) is not None:
            name = name_of(source) if is_path(source) else "the other model"
            claims = replace(claims, agrees_with=_other_at(step, load(source), name))
        of_step = [_claim_at(step, claim) for claim in named]
        by_step.append(_prove_claims(judged, claims, of_step, data, options, seconds))
    return combine_guarantees(by_step)


def _named_claims(
    model: ModelParts, options: VerifyOptions, load: Callable[[Any], Reference]
) -> list[NamedClaim]:
    """Return the claims of the file, or if nothing is claimed, those that the model remembers."""
    flags = options.of_flags
    others = options.agrees_with, flags.within, flags.output
    has_flags = flags or flags.where or any(each is not None for each in others)
    if options.claims is None:
        return [] if has_flags else claims_of(model.policy)
    if has_flags:
        raise GlassfoldError(
            "--claims goes with no other claim, and no --where, --within or --output. Put them in "
            "the claims file, or prove them in a separate command."
        )
    return options.already_read or read_claims(options.claims, load)


def _reference_at(step: int, other: Reference) -> Reference:
    if not isinstance(other.task, Forecasts):
        return other
    return Reference(*other.task.at_step(other.net, step, False), other.trained_on)


def _other_at(step: int, other: Reference, name: str) -> ProofModel:
    _check_has_columns(other.task)
    return ProofModel(*_reference_at(step, other), name=name)


def _claim_at(step: int, claim: NamedClaim) -> NamedClaim:
    return replace(claim, reference=claim.reference and _reference_at(step, claim.reference))


def _prove_claims(
    model: ProofModel,
    claims: Claims,
    named: list[NamedClaim],
    data: Data | None,
    options: VerifyOptions,
    seconds: float,
) -> Guarantee:
    row, vary, seed = options.row, options.vary, whole_number("seed", options.seed, least=0)
    only_varies = not (claims or claims.where) and claims.output is None and options.radius is None
    with progress_clock(seconds) as clock:
        swaps_words = isinstance(model.task, SwapsWords) and vary and not named
        if swaps_words and data is not None and only_varies:
            return prove_substitutions(model, data, row, vary, claims.within, clock, seed)
        if vary or options.radius is not None:
            raise GlassfoldError(
                "--vary and --radius must be given with DATA, and must go with no claim (such as "
                "--increasing), no --where and no --output. They test whether each row's "
                "prediction holds when its inputs change. Prove any other claim in a separate "
                "command."
            )
        proofs = prepare_named(model, named, data, row, seed) if named else []
        if not claims and options.claims is None:
            claims = replace(claims, **trained_apart_from(model.task, named))
        if claims or not named:
            proofs += prepare_claims(model, claims, data, row, seed)
        clock.restart()
        return combine_guarantees(prove_in_turn(proofs, clock))


def _verify_near_rows(model: ModelParts, data: Data, options: VerifyOptions) -> Proofs:
    by_step, row, variation = [], options.row, Variation.of(options.vary, options.radius)
    for _, at_step, seconds in _each_step(model, data, options):
        net, near, subject = at_step.net, at_step.perturbation(variation), at_step.subject(data)
        rows = subject.usable() if row is None else np.array([subject.position_of(row)])
        labels = _labels(model, data) if row is None and subject.outputs.labels else None
        if options.out is not None:
            x = example(batch_of(net.dom, subject.inputs(rows[:1])[0]), 0)
            ending_of(options.out, endings_for(near.readable(x, x, subject.picture(rows[0]))))
        given = options.within, seconds, options.seed, labels
        drafting = partial(drafts_near_rows, at_step.task, variation)
        by_step.append(prove_rows(net, subject, rows, near, *given, drafting))
    return merge_proofs(by_step)


def _labels(model: ModelParts, data: Data) -> dict[Any, int] | None:
    """Return the true class of each row by its key, or None if the data has no labels."""
    try:
        examples = model.task.examples(data)
    except GlassfoldError:
        return None
    return dict(zip(examples.keys.tolist(), examples.ys.tolist(), strict=True))
