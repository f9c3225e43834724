"""Implements `explain --inside` and `--lens` for a language model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from glassfold.attribution.next_tokens import TokenTarget
from glassfold.core.term import Network
from glassfold.ndarrays import Ints
from glassfold.patching.comparisons import Comparison, compare_tokens
from glassfold.patching.lens import logit_lens
from glassfold.patching.parts import Parts
from glassfold.review.inner_scores import InnerScores, Looking
from glassfold.review.looking_inside import score_parts, stream_names
from glassfold.tasks.language.questions import Question
from glassfold.tasks.language.runs import in_batches
from glassfold.tasks.language.scoring import TokenScores

_LIKELIEST = 5
_SHORT = 32  # prompts of up to so many tokens share their batches


def score_prompt_parts(
    net: Network, questions: Sequence[Question], asked: Looking, progress: bool | None
) -> tuple[InnerScores, list[TokenScores]]:
    """Return the mean scores of the parts, and from the same pass those of each one's tokens."""
    assert asked.inside is not None
    parts, by_length = Parts.of(net, asked.inside), defaultdict[int, list[int]](list)
    for number, question in enumerate(questions):
        question.require_aligned()
        by_length[max(_SHORT, question.x.shape[1])].append(number)
    lengths, found = np.array([question.length for question in questions]), list[TokenScores]()

    def passes() -> Iterator[tuple[Comparison, Ints]]:
        found[:] = [TokenScores(np.zeros(len(q.prompt.tokens)), 0.0, 0.0) for q in questions]
        for numbers in by_length.values():
            x, baseline, target = _joined([questions[number] for number in numbers])
            owners = np.repeat(numbers, [len(questions[number].x) for number in numbers])
            for rows, some in in_batches(net, x, target):
                comparison, runs = compare_tokens(net, x[rows], baseline[rows], some, parts.keys)
                for run, owner in enumerate(owners[rows]):
                    scores, output, at_baseline, *_ = found[owner]
                    found[owner] = TokenScores(
                        scores + runs.scores[run, : len(scores)],
                        output + float(runs.output[run]),
                        (at_baseline or 0) + float(runs.baseline_output[run]),
                    )
                yield comparison, lengths[owners[rows]]

    tokens = [_labels(question) for question in questions]
    return score_parts(parts, passes, len(questions), tokens, asked.confirm, progress), found


def _labels(question: Question) -> list[str]:
    """Return the text at each position. The answer that is set against the first may be longer."""
    texts = question.token_texts
    return texts + [""] * (question.length - len(texts))


def _joined(questions: Sequence[Question]) -> tuple[Ints, Ints, TokenTarget]:
    """Return the runs of several questions as one batch, with no more padding than they need."""

    def stacked(arrays: Sequence[Any], width: int) -> Any:
        return np.concatenate([np.pad(a, [(0, 0), (0, width)])[:, :width] for a in arrays])

    length, terms = (
        max(q.length for q in questions),
        max(q.target.tokens.shape[1] for q in questions),
    )
    x, baseline = (
        stacked([q.x for q in questions], length),
        stacked([q.baseline for q in questions], length),
    )
    positions, tokens, weights = (
        stacked([q.target[i] for q in questions], terms) for i in range(3)
    )
    return x, baseline, TokenTarget(positions, tokens, weights, questions[0].logits)


def lens_entries(net: Network, question: Question) -> list[dict[str, Any]]:
    """Return for each layer what is explained, and the likeliest tokens to follow the prompt."""
    tokens = question.prompt.tokens
    values, logits = logit_lens(net, *question.runs([tokens]), len(tokens) - 1)
    chances = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    decode = question.prompts.pieces.decode
    return [
        {
            "part": name,
            "output": float(value),
            "likeliest": [
                {"token": decode([token], with_marks=True), "probability": float(row[token])}
                for token in np.argsort(-row, kind="stable")[:_LIKELIEST].tolist()
            ],
        }
        for name, value, row in zip(stream_names(len(values) - 1), values, chances, strict=True)
    ]
