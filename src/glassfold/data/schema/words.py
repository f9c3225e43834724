"""Splits text into words, and maps words to tokens."""

import functools
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import final

import numpy as np
from numpy.typing import NDArray

from glassfold.data.anonymity import FEWEST_HOLDERS
from glassfold.data.readers.cells import normalise_word

MOST_WORDS = 50_000
UNKNOWN = 0

UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Japanese and Chinese, read a character at a time
VOWEL_SIGNS = "\u0300-\u036f\u0900-\u0dff\u0e30-\u0e4e"  # which \w leaves out
_WORD = re.compile(rf"[{UNSPACED}]|n't|'\w+|(?:(?!n't\b|[{UNSPACED}])[\w{VOWEL_SIGNS}])+|\S")


# Thai, Lao, Tibetan, Myanmar, Khmer, the Tai scripts, Balinese, Javanese, Yi, and the rarer Chinese
# characters. These have no spaces between words either.
_OTHER_UNSPACED = (
    "\u0e01-\u0fff\u1000-\u109f\u1780-\u17ff\u1950-\u19df\u1a00-\u1aaf\u1b00-\u1b7f\u3100-\u312f"
    "\ua000-\ua48f\ua980-\ua9ff\uaa60-\uaadf\uf900-\ufaff\U00020000-\U0003ffff"
)
_VOWELS_BEFORE, _VOWELS_AFTER = "\u0e40-\u0e44\u0ec0-\u0ec4", "\u0e30\u0e32\u0e33\u0eb0\u0eb2\u0eb3"
_STACKERS = "\u1039\u17d2\u1a60"  # which put the next consonant under the last


@functools.cache
def _cluster() -> re.Pattern[str]:
    """Return a regex for a letter with its vowels and marks, in Thai or another unspaced script."""
    letter = f"[{UNSPACED}{_OTHER_UNSPACED}]"
    candidates = map(chr, itertools.chain(range(0x0E00, 0x1B80), range(0xA980, 0xAAE0)))
    marks = "".join(c for c in candidates if unicodedata.category(c).startswith("M"))
    return re.compile(
        f"( ?[{_VOWELS_BEFORE}]?{letter}(?:[{_STACKERS}]{letter}|[{marks}{_VOWELS_AFTER}])*)"
    )


def find_tokens(word: re.Pattern[str], text: str, by_cluster: bool) -> list[str]:
    """Split a text into the matches of the pattern `word`.

    With `by_cluster`, a script with no spaces between words, such as Thai, is split into letters.
    Each keeps its vowels and marks, and any space before it.
    """
    if not by_cluster or text.isascii():
        return word.findall(text)
    parts = enumerate(_cluster().split(text))
    return [token for i, part in parts for token in ([part] if i % 2 else word.findall(part))]


def split_words(text: str, by_cluster: bool = True) -> list[str]:
    """Split a text into normalised words and punctuation marks.

    >>> split_words("It isn’t BAD, it's 'fine'")
    ['it', 'is', "n't", 'bad', ',', 'it', "'s", "'", 'fine', "'"]
    >>> split_words("ไม่ดีเลย ok")
    ['ไม่', 'ดี', 'เล', 'ย', 'ok']
    """
    each = map(_split_unspaced, normalise_word(text).split(), itertools.repeat(by_cluster))
    return [*itertools.chain.from_iterable(each)]


@functools.lru_cache(MOST_WORDS)  # most of any text is the same few words
def _split_unspaced(text: str, by_cluster: bool) -> tuple[str, ...]:
    spaced = re.sub(r"(?<!\w)'(?!(?:s|re|ve|ll|d|m)\b)", "' ", text)
    return tuple(token.lstrip(" ") for token in find_tokens(_WORD, spaced, by_cluster))


def add_stems_and_bigrams(words: list[str]) -> list[str]:
    """Return each word, its first five letters, and its bigram with the word before it.

    >>> add_stems_and_bigrams(["not", "amusing"])
    ['not', 'not-', 'amusing', 'amusi-', 'not amusing']
    """
    pieces = [""] * (3 * len(words))
    pieces[::3], pieces[1::3] = words, [word[:5] + "-" for word in words]
    pieces[5::3] = map(" ".join, itertools.pairwise(words))
    return pieces[:2] + pieces[3:]


@final
@dataclass(frozen=True)
class Vocabulary:
    """The words that a text model knows. Word i is token i + 1, and any unknown word is token 0."""

    words: tuple[str, ...]

    @staticmethod
    def of(texts: Iterable[Iterable[str]], most: int = MOST_WORDS) -> "Vocabulary":
        """Build a vocabulary of the `most` commonest words that occur in at least three texts.

        A rarer word may be a name or a card number, however often one text repeats it.
        """
        counts = Counter(itertools.chain.from_iterable(map(set, texts)))
        kept = (word for word in counts if counts[word] >= FEWEST_HOLDERS)
        return Vocabulary(tuple(sorted(kept, key=lambda word: (-counts[word], word))[:most]))

    @property
    def size(self) -> int:
        return len(self.words) + 1

    @functools.cached_property
    def _tokens(self) -> dict[str, int]:
        return {word: token for token, word in enumerate(self.words, start=1)}

    def encode(self, words: Iterable[str]) -> NDArray[np.int32]:
        return np.fromiter(map(self._tokens.get, words, itertools.repeat(UNKNOWN)), np.int32)
