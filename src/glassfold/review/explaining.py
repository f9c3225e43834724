"""Implements `Model.explain` when it scores features, for one row or over many."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np

from glassfold.attribution.scoring import check_baseline, method_for
from glassfold.core.wiring import graph
from glassfold.data.kinds import Data
from glassfold.data.notes import adding_up
from glassfold.errors import GlassfoldError, counted
from glassfold.formats.pretrained.parts import unit_length
from glassfold.layers.dense import layer
from glassfold.review.explainer import MOST_BASELINES, Explainer, overall_of_parts
from glassfold.review.inner_scores import Looking
from glassfold.review.origin import name_of
from glassfold.review.parts import ModelParts
from glassfold.review.reasons import Reasons
from glassfold.tasks.capabilities import GivesReasons
from glassfold.tasks.subject import Outputs, Subject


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
    looking: Looking,
) -> Reasons:
    check_row_or_sample(row, sample)
    check_baseline(method, method_for(method, **method_options), baseline)
    model = model.at_first_step(step, data, row)
    if looking.inside is not None:
        from glassfold.review.looking_inside import check_parts, score_parts_of_rows

        check_parts(model.net, looking.inside)
    is_usual = method == "deeplift" and all(
        o is None for o in (baseline, sample, similar_to, check, looking.inside)
    )
    if isinstance(model.task, GivesReasons) and row is None and is_usual:
        with adding_up():
            parts = model.task.subjects(model.net, data)
            return overall_of_parts(
                Explainer(part, label=output, progress=progress) for part in parts
            )
    if isinstance(model.task, GivesReasons) and row is not None:
        (subject,) = model.task.subjects(model.net, data, row)
    else:
        subject = model.subject(data)
    if subject.choose and output is not None:
        subject, output = subject.choose(str(output)), None
    progress = progress if row is None else False
    if similar_to is not None:
        subject = _with_comparison(subject, lambda: model.subject([similar_to]), similar_to)
    explainer = Explainer(subject, method, dict(method_options), output, seed, progress)
    if baseline is not None:
        subject = _with_background(explainer, model.subject(baseline), name_of(baseline))
        if subject.usual:
            base = subject.stepped.base if subject.stepped else subject
            backgrounds = [part.background for part in base.blend or [base]]
            subject = replace(subject, usual=subject.usual.against(backgrounds))
        explainer = replace(explainer, subject=subject)
    if row is None:
        positions = subject.usable()
        positions = positions if sample is None else explainer.sample(positions, sample)
        reasons = explainer.overall(positions)
    else:
        positions = np.array([subject.position_of(row)])
        reasons = explainer.one(int(positions[0]))
    if looking.inside is not None:
        reasons = replace(reasons, _inner=score_parts_of_rows(explainer, positions, looking))
    return replace(reasons, checks=explainer.checked(positions)) if check else reasons


def check_row_or_sample(row: int | None, sample: int | None) -> None:
    if row is not None and sample is not None:
        raise GlassfoldError(
            "Give --row to explain one row, or --sample to rank features over many, but not both."
        )


def _with_background(explainer: Explainer, reference: Subject, name: str) -> Subject:
    if (subject := explainer.subject).background is None:
        raise GlassfoldError(
            "This model takes no --baseline, since its explanations always compare the input with "
            f"{subject.baseline}. Leave that option out."
        )
    if explainer.base and subject.stepped:
        base = _with_background(explainer.base, reference, name)
        return replace(subject, stepped=subject.stepped._replace(base=base))
    if explainer.parts:
        network, trees = (_with_background(part, reference, name) for part in explainer.parts)
        return replace(subject, blend=(network, trees))
    positions = reference.usable()
    if not explainer.trees:  # whose cost hardly grows with the background
        positions = Explainer(reference).sample(positions, MOST_BASELINES)
    described = f"the average over {counted(len(positions), 'row')} of {name}"
    subject = replace(subject, embedded=None, own_baselines=None)
    return replace(subject, baseline=described, background=reference.inputs(positions)[0])


def _with_comparison(subject: Subject, read_other: Callable[[], Subject], name: object) -> Subject:
    """Return `subject` with its output replaced by a cosine similarity, for `--similar-to`.

    The similarity is between the embedding of the explained row and the embedding of the text or
    picture that `read_other` reads.
    """
    if not subject.outputs.is_embedding:
        raise GlassfoldError(
            "--similar-to needs a model that gives an embedding (a vector that stands for a text "
            "or picture), and this model does not. Leave that option out."
        )
    net = subject.outputs.net
    (vector,) = np.asarray(net.batch(read_other().inputs(np.array([0]))[0]))
    direction = layer([[*vector / np.linalg.norm(vector), 0.0]])
    cosine = (net >> graph(unit_length) >> direction).init()
    named = repr(str(name)[:60]) if isinstance(name, str | PathLike) else "the picture given"
    return replace(subject, outputs=Outputs(cosine, [f"the cosine similarity to {named}"]))
