"""How far translations are from the truth."""

import numpy as np

from glassfold.data.pairs import Language


def translation_metrics(
    language: Language, guesses: list[str], truths: list[str]
) -> dict[str, float]:
    from rapidfuzz.distance import Levenshtein  # predicting does without these
    from sacrebleu.metrics import BLEU  # type: ignore[attr-defined, unused-ignore]

    mine, theirs = (
        [language.bare(language.pieces(t)) for t in texts] for texts in (guesses, truths)
    )
    edits = [Levenshtein.distance(*pair) for pair in zip(mine, theirs, strict=True)]
    bleu = BLEU(tokenize="13a" if language.unit == "word" else "char", force=True)
    return {
        "token_error": min(1.0, sum(edits) / sum(map(len, theirs))),
        "sequence_error": float(np.mean(np.array(edits) > 0)),
        "bleu": min(1.0, bleu.corpus_score(guesses, [truths]).score / 100),
    }
