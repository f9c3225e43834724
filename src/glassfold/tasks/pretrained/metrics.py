"""The metrics of similarities, of tags and of answers."""

import re
import string
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from glassfold.ndarrays import Floats

_PREFIXED = re.compile(r"([BIESLU])-(.+)")
_ARTICLES = re.compile(r"\b(a|an|the)\b")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
OUTSIDE = "O"  # the tag of a word that is in no entity


def correlations(answers: Floats, ys: Floats) -> dict[str, float]:
    """Return the rank correlation and the linear one. Each is 0 if either side is constant."""

    def pearson(one: Floats, other: Floats) -> float:
        return float(np.corrcoef(one, other)[0, 1]) if np.ptp(one) and np.ptp(other) else 0.0

    sides = answers[:, 0], ys
    ranks = (pd.Series(side).rank().to_numpy() for side in sides)
    return {"rank_correlation": pearson(*ranks), "correlation": pearson(*sides)}


def entities_in(tags: Sequence[str]) -> list[tuple[range, str]]:
    """Return the words and the type of each entity, from the words' tags.

    Neighbours of one type are one entity, unless a prefix parts them: B- begins an entity, E- or L-
    ends one, and S- or U- is one alone.
    """
    entities: list[tuple[range, str]] = []
    open_type = None
    for word, tag in enumerate(tags):
        prefix, type_ = found.groups() if (found := _PREFIXED.fullmatch(tag)) else ("I", tag)
        if tag != OUTSIDE:
            start = entities.pop()[0].start if type_ == open_type and prefix in "IEL" else word
            entities.append((range(start, word + 1), type_))
        open_type = type_ if tag != OUTSIDE and prefix in "BI" else None
    return entities


def count_tags(guesses: Sequence[list[str]], truths: Sequence[list[str]]) -> pd.DataFrame:
    """Count the entities and the words that each row's guessed tags get right."""

    def counts(guess: list[str], truth: list[str]) -> tuple[object, ...]:
        found, expected = set(entities_in(guess)), set(entities_in(truth))
        right = sum(one == other for one, other in zip(guess, truth, strict=True))
        return " ".join(guess), len(found), len(expected), len(found & expected), len(truth), right

    columns = ["text", "found", "expected", "matched", "words", "right"]
    return pd.DataFrame([*map(counts, guesses, truths)], columns=columns)


def tag_metrics(counts: pd.DataFrame) -> dict[str, float]:
    """Return the F1, precision and recall of whole entities as in CoNLL, and words' accuracy."""
    found, expected, matched, words, right = counts.drop(columns="text").sum()
    shares = {
        "f1": (2 * matched, found + expected),
        "entity_precision": (matched, found),
        "entity_recall": (matched, expected),
        "word_accuracy": (right, words),
    }
    return {name: float(part / max(1, whole)) for name, (part, whole) in shares.items()}


def match_answers(guesses: Sequence[str], truths: Sequence[Sequence[str]]) -> pd.DataFrame:
    """Score each guess as SQuAD does (Rajpurkar et al., 2016), by the nearest accepted answer."""

    def scores(guess: str, accepted: Sequence[str]) -> tuple[object, ...]:
        ours, theirs = _bare_words(guess), [*map(_bare_words, accepted)]
        return guess, max(_overlap(ours, truth) for truth in theirs), float(ours in theirs)

    return pd.DataFrame([*map(scores, guesses, truths)], columns=["text", "f1", "exact_match"])


def _bare_words(answer: str) -> list[str]:
    return _ARTICLES.sub(" ", answer.lower().translate(_NO_PUNCTUATION)).split()


def _overlap(guess: list[str], truth: list[str]) -> float:
    shared = (Counter(guess) & Counter(truth)).total()
    return 2 * shared / (len(guess) + len(truth)) if guess or truth else 1.0
