"""Implements `Model.explain` when it proves a sufficient reason or a counterfactual."""

from functools import partial
from typing import Any

from glassfold.data.kinds import Data
from glassfold.errors import GlassfoldError, whole_number
from glassfold.review.certificates.issuing import Issuer
from glassfold.review.guarantees.counterfactual import Counterfactual
from glassfold.review.guarantees.row_proofs import ProofOptions
from glassfold.review.guarantees.sufficient import SufficientReason
from glassfold.review.parts import ModelParts
from glassfold.review.verifying import as_proof_model


def explain_with_proof(
    model: ModelParts,
    data: Data,
    *,
    row: int | None,
    step: int | None,
    seed: int,
    has_score_options: bool,
    issuer: Issuer,
    **options: Any,
) -> SufficientReason | Counterfactual:
    """Explain one row with a proof. The `options` are the fields of `ProofOptions`."""
    case = ProofOptions(**options)
    if row is None or has_score_options:
        raise GlassfoldError(
            "--sufficient and --counterfactual explain one row, so you must name it with --row. "
            "You must also give none of the options for scores of features: --method and its "
            "settings, --output, --baseline, --sample, --similar-to and --check."
        )
    prepared = as_proof_model(model.at_first_step(step, data, row))
    work = partial(case.of, prepared, data, row, whole_number("seed", seed, least=0))
    return issuer.answer(work, case.certificate, [data])
