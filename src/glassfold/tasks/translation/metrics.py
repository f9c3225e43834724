"""Scores translations by token error, sequence error and BLEU."""

from typing import Any

import numpy as np
import pandas as pd

from glassfold.data.schema.languages import Language

_MATCHES, _NGRAMS = ([f"{name} {n}" for n in range(1, 5)] for name in ("matches", "n-grams"))


def count_errors(language: Language, guesses: list[str], truths: list[str]) -> pd.DataFrame:
    from rapidfuzz.distance import Levenshtein  # predicting does without these

    bleu = _bleu()(tokenize="13a" if language.unit == "word" else "char", effective_order=True)

    def counts(guess: str, truth: str) -> list[Any]:
        mine, theirs = (language.bare(language.pieces(text)) for text in (guess, truth))
        score = bleu.sentence_score(guess, [truth])
        edits = Levenshtein.distance(mine, theirs)
        for_bleu = [score.sys_len, score.ref_len, *score.counts, *score.totals]
        return [guess, edits, len(theirs), *for_bleu]

    columns = ["text", "edits", "tokens", "written", "expected", *_MATCHES, *_NGRAMS]
    return pd.DataFrame(list(map(counts, guesses, truths)), columns=columns)


def translation_metrics(answers: pd.DataFrame) -> dict[str, float]:
    sums = answers.drop(columns="text").sum()
    statistics = list(sums[_MATCHES]), list(sums[_NGRAMS]), sums["written"], sums["expected"]
    return {
        "token_error": float(min(1, sums["edits"] / sums["tokens"])),
        "sequence_error": float(np.mean(answers["edits"] > 0)),
        "bleu": float(min(1, _bleu().compute_bleu(*statistics, smooth_method="exp").score / 100)),
    }


def _bleu() -> Any:
    from sacrebleu.metrics import BLEU  # type: ignore[attr-defined, unused-ignore]

    return BLEU
