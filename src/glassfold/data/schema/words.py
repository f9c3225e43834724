"""Text as tokens."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import final

import numpy as np
from numpy.typing import NDArray

from glassfold.data.readers.cells import normal

MOST_WORDS = 50_000
UNKNOWN = 0

UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Japanese and Chinese, read a character at a time
VOWEL_SIGNS = "\u0300-\u036f\u0900-\u0dff\u0e30-\u0e4e"  # which \w leaves out
_WORD = re.compile(rf"[{UNSPACED}]|n't|'\w+|(?:(?!n't\b|[{UNSPACED}])[\w{VOWEL_SIGNS}])+|\S")


def words_of(text: str) -> list[str]:
    """
    >>> words_of("It isn’t BAD, it's 'fine'")
    ['it', 'is', "n't", 'bad', ',', 'it', "'s", "'", 'fine', "'"]
    """
    spaced = re.sub(r"(?<!\w)'(?!(?:s|re|ve|ll|d|m)\b)", "' ", normal(text))
    return _WORD.findall(spaced)


def with_stems_and_pairs(words: list[str]) -> list[str]:
    """Each word, its first five letters, and its pair with the word before it.

    >>> with_stems_and_pairs(["not", "amusing"])
    ['not', 'not-', 'amusing', 'amusi-', 'not amusing']
    """
    pairs = [[], *([f"{before} {word}"] for before, word in itertools.pairwise(words))]
    return [
        x for word, pair in zip(words, pairs, strict=False) for x in (word, f"{word[:5]}-", *pair)
    ]


@final
@dataclass(frozen=True)
class Vocabulary:
    """Word i is token i + 1. Token 0 stands for every other word."""

    words: tuple[str, ...]

    @staticmethod
    def of(texts: Iterable[Iterable[str]]) -> "Vocabulary":
        """The commonest words. A pair of words must occur twice."""
        counts = Counter(word for words in texts for word in words)
        kept = (word for word in counts if counts[word] > 1 or " " not in word)
        return Vocabulary(tuple(sorted(kept, key=lambda w: (-counts[w], w))[:MOST_WORDS]))

    @property
    def size(self) -> int:
        return len(self.words) + 1

    @functools.cached_property
    def _tokens(self) -> dict[str, int]:
        return {word: token for token, word in enumerate(self.words, start=1)}

    def encode(self, words: Iterable[str]) -> NDArray[np.int32]:
        return np.array([self._tokens.get(word, UNKNOWN) for word in words], np.int32)
