"""Tokenizes the source and target sentences of a translation, and splits their pairs into sets."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import final

import numpy as np
import pandas as pd

from glassfold.data.kinds import Data
from glassfold.data.notes import note
from glassfold.data.readers.pairs import SentencePair, read_pairs
from glassfold.data.schema.splits import split
from glassfold.data.schema.words import Vocabulary, find_tokens
from glassfold.errors import GlassfoldError, choose, counted
from glassfold.limits import SENTENCE_TOKENS, check_limit

_WORD = re.compile(r" ?(?:\w+(?:['’-]\w+)*|\S)")


def pieces(text: str, unit: str, by_cluster: bool = True) -> list[str]:
    """Split a text into characters, or into words that keep their leading space.

    >>> pieces("Geht's, Tom?", "word")
    [" Geht's", ',', ' Tom', '?']
    """
    is_word = choose("kind of token", unit, _IS_WORD)
    return find_tokens(_WORD, " " + text, by_cluster) if is_word else list(text)


_IS_WORD = {"char": False, "word": True}


@final
@dataclass(frozen=True)
class Language:
    """The tokenizer and vocabulary of a translation's source or target language.

    A source's words are folded to lower case, since they are never written back.
    """

    unit: str
    is_source: bool
    vocabulary: Vocabulary
    by_cluster: bool = False  # whether scripts without spaces, such as Thai, are cut up

    @staticmethod
    def of(texts: Iterable[str], unit: str, is_source: bool, most: int) -> "Language":
        blank = Language(unit, is_source, Vocabulary(()), by_cluster=True)
        return replace(blank, vocabulary=Vocabulary.of(map(blank.pieces, texts), most))

    def shown(self, text: str) -> list[str]:
        """Split a text into tokens for display, keeping its own spelling and letter case."""
        return self.bare(pieces(text, self.unit, self.by_cluster))

    def pieces(self, text: str) -> list[str]:
        cut = pieces(text, self.unit, self.by_cluster)
        check_limit(f"The sentence that begins {text[:40]!r}", len(cut), SENTENCE_TOKENS, "tokens")
        if self.is_source and self.unit == "word":
            return [piece.strip().casefold().replace("’", "'") for piece in cut]
        return cut

    def bare(self, pieces: list[str]) -> list[str]:
        """Strip the leading spaces from word tokens, so that they can be shown or compared."""
        return [piece.strip() for piece in pieces] if self.unit == "word" else pieces

    def describe(self) -> str:
        known = counted(len(self.vocabulary.words), "word" if self.unit == "word" else "character")
        return f"{'source' if self.is_source else 'target'} text, with {known} known"


def split_pairs(
    data: Data, validation: Data | None, test: Data | None, unit: str, seed: int
) -> list[list[SentencePair]]:
    """Return the training, validation and test pairs. Equal sources stay in the same set."""
    pairs, name = read_pairs(data)
    tokenize = Language(unit, True, Vocabulary(()), by_cluster=True).pieces
    given = {1: validation, 2: test}
    from_files = {part: read_pairs(file)[0] for part, file in given.items() if file is not None}
    held_out = {tuple(tokenize(pair.source)) for part in from_files.values() for pair in part}
    keyed = [(key, pair) for pair in pairs if (key := tuple(tokenize(pair.source))) not in held_out]
    if not keyed:
        raise GlassfoldError(
            f"Every source sentence of {name} is also in the validation or test file, so none is "
            "left to train on. Give files that do not overlap."
        )
    if shared := len(pairs) - len(keyed):
        note(
            f"Left out {counted(shared, 'pair')} of {name} whose source sentence is also in the "
            "validation or test file."
        )
    groups, distinct = pd.factorize(pd.Series([key for key, _ in keyed]))
    sides = split(
        len(distinct), None, seed, test=2 not in from_files, validation=1 not in from_files
    )
    parts = [[keyed[i][1] for i in np.flatnonzero(np.isin(groups, side))] for side in sides]
    return [from_files.get(part, parts[part]) for part in range(3)]
