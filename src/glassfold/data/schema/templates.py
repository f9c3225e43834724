"""Fits tokens into a model's input: a pair of texts by cutting, and a long text in windows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from glassfold.data.schema.word_spans import NO_WORD, WordSpans
from glassfold.ndarrays import Ints

_MOST_OVERLAP = 128  # tokens, as in transformers


class Template(NamedTuple):
    """How a tokenizer sets one text or two among its special tokens, as in [CLS] A [SEP] B [SEP].

    Its entries are the special tokens, and one stand-in for each text, at the positions `slots`.
    """

    tokens: list[int]
    types: list[int]
    slots: list[int]

    @property
    def marks(self) -> int:
        """The number of special tokens."""
        return len(self.tokens) - len(self.slots)

    def fill(self, *texts: Sequence[int]) -> NDArray[np.int32]:
        return self._filled(self.tokens, texts)

    def fill_types(self, *texts: Sequence[int]) -> NDArray[np.int32]:
        pairs = zip(self.slots, texts, strict=True)
        return self._filled(self.types, [[self.types[slot]] * len(text) for slot, text in pairs])

    def owners(self, *texts: WordSpans) -> Ints:
        """Return the index of each token's word, among the words of all the texts in order."""
        earlier = np.cumsum([0, *(len(text.spans) for text in texts[:-1])])
        pairs = zip((text.owners for text in texts), earlier, strict=True)
        owners = [np.where(own == NO_WORD, NO_WORD, own + count).tolist() for own, count in pairs]
        return self._filled([NO_WORD] * len(self.tokens), owners)

    def _filled(self, entries: list[int], texts: Sequence[Sequence[int]]) -> NDArray[np.int32]:
        filled = list(entries)
        for slot, text in reversed([*zip(self.slots, texts, strict=True)]):
            filled[slot : slot + 1] = text
        return np.array(filled, np.int32)


def share_room(first: int, second: int, room: int) -> tuple[int, int]:
    """Return how many tokens of two texts are kept. The longer is cut first, as in transformers."""
    if first > second:
        second, first = share_room(second, first, room)
        return first, second
    first = min(first, room // 2) if first + second > room else first
    return first, min(second, room - first)


def windows(count: int, room: int, longest: int) -> list[slice]:
    """Cover `count` tokens by overlapping windows of `room`, for inputs of `longest` tokens."""
    overlap = min(longest // 2, _MOST_OVERLAP)
    overlap = overlap if overlap < room else room // 2
    starts = range(0, max(1, count - overlap), max(1, room - overlap))
    return [slice(start, min(start + room, count)) for start in starts]
