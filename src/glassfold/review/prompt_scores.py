"""Implements `Model.explain` for a language model: a score for each word of a prompt."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from glassfold.attribution.lrp import Lrp
from glassfold.attribution.scoring import LARGE_RESIDUAL, check_baseline, method_for
from glassfold.core.term import Network
from glassfold.data.kinds import Data
from glassfold.data.notes import note, warn
from glassfold.data.schema.word_spans import NO_WORD
from glassfold.drawing.pictures import Columns, Feature, Words
from glassfold.errors import GlassfoldError, counted, whole_number
from glassfold.progress import progress_bar
from glassfold.review.explainer import DAMPING
from glassfold.review.explaining import check_row_or_sample
from glassfold.review.inner_scores import InnerScores, Looking
from glassfold.review.parts import ModelParts
from glassfold.review.prompt_parts import lens_entries, score_prompt_parts
from glassfold.review.reasons import Reasons
from glassfold.tasks.language.questions import Asked, Question, questions
from glassfold.tasks.language.scoring import TokenScores, token_scores
from glassfold.tasks.language.task import LanguageTask

LENGTH = "(the difference in length)"
OTHER_TOKENS = "(tokens outside the words)"


def explain_prompts(
    model: ModelParts,
    data: Data,
    method: str,
    method_options: Mapping[str, Any],
    *,
    row: int | None,
    sample: int | None,
    seed: int,
    progress: bool | None,
    output: object,
    against: object,
    baseline: Data | None,
    logits: bool | None,
    tokens: int | None,
    looking: Looking,
    **others: object,
) -> Reasons:
    task, net = model.task, model.net
    assert isinstance(task, LanguageTask)
    for name in (name for name, value in others.items() if value is not None):
        raise GlassfoldError(f"The option {name} is not for a language model. Leave it out.")
    check_row_or_sample(row, sample)
    check_baseline(method, scorer := method_for(method, **method_options), baseline)
    if isinstance(scorer, Lrp) and not logits:
        raise GlassfoldError(
            "LRP shares out a logit, and not a log-probability. Add --logits, or use the method "
            "deeplift."
        )

    def reasons(question: Question) -> Reasons:
        scorer = method_for(method, len(question.baselines.aligned), seed, **method_options)
        found = token_scores(net, question, scorer)
        return prompt_reasons(net, question, found, method, scorer.promises_sum)

    asked = Asked(output, against, baseline, bool(logits), tokens)
    if looking.lens and row is None:
        raise GlassfoldError("--lens shows what each layer makes of one prompt. Add --row.")

    def with_parts(several: list[Question]) -> tuple[list[Reasons], InnerScores]:
        inner, found = score_prompt_parts(net, several, looking, progress)
        return [
            prompt_reasons(net, *each, method) for each in zip(several, found, strict=True)
        ], inner

    if row is not None:
        (question,) = questions(task, net, data, row, asked)
        (one,), inner = with_parts([question]) if looking.inside else ([reasons(question)], None)
        return replace(
            one, _inner=inner, _lens=lens_entries(net, question) if looking.lens else None
        )
    table = task.read(data)
    positions = np.flatnonzero([bool(text.strip()) for text in task.texts(table)])
    if not len(positions):
        raise GlassfoldError(f"{table.source} has no prompt to explain.")
    if empty := len(table) - len(positions):
        note(f"{table.source} has {counted(empty, 'row')} with an empty prompt, left out.")
    if sample is not None:
        random = np.random.default_rng(whole_number("seed", seed, least=0))
        positions = np.sort(random.permutation(positions)[: whole_number("The sample", sample)])
    unit = "the logits" if logits else "the log-probability"
    if looking.inside:
        each, inner = with_parts([*questions(task, net, table.rows(positions), None, asked)])
        return replace(_ranking(each, unit), _inner=inner)
    each = []
    with progress_bar(progress) as show:
        for question in questions(task, net, table.rows(positions), None, asked):
            each.append(reasons(question))
            show(len(each), len(positions), f"{len(each):,} of {len(positions):,} rows")
    return _ranking(each, unit)


def prompt_reasons(
    net: Network, question: Question, found: TokenScores, method: str, adds_up: bool = True
) -> Reasons:
    """Add up the tokens' scores by word, and say what they explain."""
    words, owners = question.prompt.words, question.prompt.owners
    outside, *scores = np.bincount(owners - NO_WORD, found.scores, len(words) + 1).tolist()
    entries: list[dict[str, Any]] = [
        {"feature": word, "score": score + 0.0} for word, score in zip(words, scores, strict=True)
    ]
    if found.variances is not None and found.variances.any():
        variances = np.bincount(owners - NO_WORD, found.variances, len(words) + 1)[1:]
        for entry, variance in zip(entries, variances, strict=True):
            entry["standard_error"] = float(np.sqrt(variance))
    if outside:
        entries.append({"feature": OTHER_TOKENS, "score": outside})
    at_baseline = found.baseline_output
    if found.baseline_output is not None and not question.is_aligned:
        at_baseline = float(question.values(net, question.baselines.written).mean())
        entries.append({"feature": LENGTH, "score": found.baseline_output - at_baseline})
    totals = np.array([entry["score"] for entry in entries])
    shared = found.output - (at_baseline or found.absorbed or 0)
    if not np.isfinite([shared, *totals]).all():
        raise GlassfoldError(
            f"Row {question.row} has an output or scores that are NaN or infinite."
        )
    residual = float(shared - totals.sum()) if adds_up else None
    if residual and abs(residual) > LARGE_RESIDUAL * abs(shared) + 1e-3:
        remedy = " Try more steps." * (method == "integrated_gradients")
        warn(f"The scores of row {question.row} miss their sum by {abs(residual):.3g}.{remedy}")
    by_token = zip(question.token_texts, owners.tolist(), found.scores.tolist(), strict=False)
    answer, *against = (each.text for each in question.answers)
    return Reasons(
        method,
        question.row,
        1,
        question.explained,
        float(found.output),
        None if at_baseline is None else question.baseline_name,
        at_baseline,
        found.absorbed,
        residual,
        entries,
        _details={
            "answer": answer,
            "against": against[0] if against else None,
            "prompt_tokens": [
                {"token": text, "word": None if word == NO_WORD else word, "score": score + 0.0}
                for text, word, score in by_token
            ],
        },
        _draw=partial(Words([entry["feature"] for entry in entries]).html, totals),
    )


def _ranking(rows: Sequence[Reasons], unit: str) -> Reasons:
    """Rank words by their mean absolute score, as for any model of text."""
    sizes = defaultdict[str, list[float]](list)
    for entry in (entry for row in rows for entry in row.scores):
        sizes[entry["feature"]].append(abs(entry["score"]))
    means = Counter({word: sum(each) / (len(each) + DAMPING) for word, each in sizes.items()})
    ranked, scores = zip(*means.most_common(), strict=True)

    def known(name: str) -> list[Any]:
        return [getattr(row, name) for row in rows if getattr(row, name) is not None]

    def mean(name: str) -> Any:
        return float(np.mean(known(name))) if known(name) else None

    def common(name: str, otherwise: str) -> Any:
        return getattr(rows[0], name) if len(set(known(name))) < 2 else otherwise

    return Reasons(
        rows[0].method,
        None,
        len(rows),
        common("explained", f"{unit} of each row's answer"),
        mean("output"),
        common("baseline", "each row's own"),
        mean("baseline_output"),
        mean("absorbed"),
        max(known("residual"), key=abs, default=None),
        [{"feature": word, "score": score} for word, score in zip(ranked, scores, strict=True)],
        _draw=partial(Columns([*map(Feature, ranked)], is_signed=False).html, np.array(scores)),
    )
