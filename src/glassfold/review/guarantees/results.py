"""Turns the verifier's result into a guarantee, in the user's terms."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from glassfold.ndarrays import Floats
from glassfold.review.certificates.drafts import Columns, Draft, Json
from glassfold.review.guarantees.guarantee import Guarantee
from glassfold.review.guarantees.proof_model import ProofModel
from glassfold.review.guarantees.regions import ClaimRegion
from glassfold.verification.guarantees.trails import is_keeping_trails, take_guides
from glassfold.verification.result import Result, overall

EVERY_RUN = (
    "A proof of this claim allows for floating-point rounding. Where the possible inputs were few, "
    "each was tried as predict runs it."
)


def _drafts(
    models: list[ProofModel], stated: Json, region: ClaimRegion, answer: Result
) -> Iterator[Draft]:
    if columns := Columns.of(region.space, *(model.task for model in models)):
        other = (models[1].task, models[1].net) if models[1:] else None
        guides = columns.guides(take_guides())
        space, labels = region.space, None
        is_of_decisions = stated["kind"] == "ignores" and stated["within"] is None
        if is_keeping_trails() and is_of_decisions and len(space.numbers):
            labels = models[0].encoded_net(space.encoders[0], True).run(space.rows).argmax(1)
        for positions, group in region.groups:
            given = group.domain.variables, positions, answer.verdicts, answer.counterexamples
            yield from (
                replace(draft, other=other, guides=guides)
                for draft in columns.drafts(stated, *given, labels)
            )


def summarise(
    models: list[ProofModel],
    claim: str,
    region: ClaimRegion,
    answer: Result,
    rounding: str,
    label: int | None = None,
    stated: Json | None = None,
) -> Guarantee:
    """Turn the verifier's result into a `Guarantee`, with any counterexample in the user's columns.

    If the counterexample compares two predictions, the guarantee's `breach` is their difference.
    `stated` is the claim as a certificate has it.
    """
    space, model, verdicts = region.space, models[0], answer.verdicts.tolist()
    numbers = space.numbers.tolist()
    rows = [
        {"row": number, "verdict": verdict} | ({"ids": ids} if (ids := space.ids(number)) else {})
        for number, verdict in zip(numbers, verdicts, strict=False)
    ]
    share = float(answer.shares.mean())
    result = Guarantee(
        str(overall(verdicts)), claim, region.words, rounding, share, rows, _named=region.named
    )
    if stated is not None:
        result = replace(result, _drafts=tuple(_drafts(models, stated, region, answer)))
    if not answer.counterexamples:
        return replace(result, _measure=model.measure(label))
    first = min(answer.counterexamples)
    points, ids = answer.counterexamples[first], space.ids(numbers[first]) if numbers else {}
    each = [m.predict(encoder, points) for m, encoder in zip(models, space.encoders, strict=False)]
    predictions: list[Any] = [y for ys, _ in each for y in ys]
    values: Floats = np.vstack([ys for _, ys in each])
    if label is None and model.classes:
        label = model.label(None) if model.has_odds else int(np.ptp(values, axis=0).argmax())
    measured = values[:, label or 0].tolist()
    answers = [("the decision", predictions)] * bool(model.classes) + [
        (model.measure(label), measured)
    ]
    if len(models) > 1:
        whose = "", f" of {models[1].name}"
        answers = [(name + whose[i], [ys[i]]) for i in (0, 1) for name, ys in answers]
    written = [ids | row if ids else row for row in map(space.written, points)]
    details = {"counterexample_prediction": predictions[len(points) - 1]}
    details |= {"counterexample_predictions": predictions} if len(predictions) > 1 else {}
    details |= {"counterexample_row": numbers[first]} if numbers else {}
    return replace(
        result,
        counterexample=written[-1],
        counterexample_pair=written if len(written) > 1 else None,
        breach=abs(measured[0] - measured[-1]) if len(measured) > 1 else None,
        _details=details | ({"counterexample_ids": ids} if ids else {}),
        _measure=model.measure(label),
        _answers=answers,
    )
