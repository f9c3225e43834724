"""Implements `Model.explain` when it scores features, for one row or over many."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from glassfold.attribution.scoring import check_baseline, method_for
from glassfold.data.kinds import Data
from glassfold.errors import GlassfoldError
from glassfold.review.explainer import Explainer, with_background, with_comparison
from glassfold.review.origin import name_of
from glassfold.review.parts import ModelParts
from glassfold.review.reasons import Reasons


def score_features(
    model: ModelParts,
    data: Data,
    method: str,
    method_options: Mapping[str, Any],
    *,
    row: int | None,
    step: int | None,
    seed: int,
    progress: bool | None,
    output: str | int | None,
    baseline: Data | None,
    similar_to: object,
    sample: int | None,
    check: bool | None,
) -> Reasons:
    if row is not None and sample is not None:
        raise GlassfoldError(
            "Give --row to explain one row, or --sample to rank features over many, but not both."
        )
    check_baseline(method, method_for(method, **method_options), baseline)
    model = model.at_first_step(step, data, row)
    subject = model.subject(data)
    if baseline is not None:
        subject = with_background(subject, model.subject(baseline), name_of(baseline))
    if similar_to is not None:
        subject = with_comparison(subject, lambda: model.subject([similar_to]), similar_to)
    progress = progress if row is None else False
    explainer = Explainer(subject, method, dict(method_options), output, seed, progress)
    if row is None:
        positions = subject.usable()
        positions = positions if sample is None else explainer.sample(positions, sample)
        reasons = explainer.overall(positions)
    else:
        positions = np.array([subject.position_of(row)])
        reasons = explainer.one(int(positions[0]))
    return replace(reasons, checks=explainer.checked(positions)) if check else reasons
