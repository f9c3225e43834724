"""Finds where a text's words lie, and which word each of its tokens belongs to.

Version 1.0 of the tokenizers library does not give a token's place in the text. So parts of the
text are tokenized alone, and a word ends wherever their tokens agree with those of the whole.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from glassfold.data.schema.words import UNSPACED, VOWEL_SIGNS
from glassfold.ndarrays import Ints

NO_WORD = -1  # the word index of a special token, such as [CLS]
_LETTERS = rf"(?:(?![{UNSPACED}])[\w{VOWEL_SIGNS}])+"
# Words as a reader counts them, such as "isn't" and "3.5".
WHOLE_WORD = re.compile(rf"{_LETTERS}(?:(?:['’]|(?<=\d)[.,](?=\d)){_LETTERS})*|\S")
# Words as BERT's tokenizer counts them, and as RoBERTa's does, which also reads line breaks.
BERT_WORD = re.compile(rf"(?:(?![{UNSPACED}_])[\w{VOWEL_SIGNS}])+|\S")
ROBERTA_WORD = re.compile(
    r"(?<! )'(?:[stmd]|re|ve|ll)|[^\W\d_]+|\d+|(?:[^\s\w]|_)+|\s+(?!\S)|[^\S ]"
)
Tokenize: TypeAlias = Callable[[Sequence[str]], list[list[int]]]


class WordSpans(NamedTuple):
    """A text with its tokens and its words."""

    text: str
    tokens: list[int]
    spans: list[list[int]]  # where each word starts and stops in the text
    owners: Ints  # the index of each token's word

    @property
    def words(self) -> list[str]:
        return [self.text[start:stop] for start, stop in self.spans]

    def extent(self, words: range) -> tuple[int, int]:
        """Return where a run of words starts and stops in the text, or (0, 0) if it is empty."""
        return (self.spans[words[0]][0], self.spans[words[-1]][1]) if words else (0, 0)

    def quote(self, words: range) -> str:
        return self.text[slice(*self.extent(words))]

    def tokens_of(self, words: range) -> Ints:
        return np.flatnonzero((self.owners >= words.start) & (self.owners < words.stop))

    def within(self, tokens: slice) -> "WordSpans":
        """Keep only some of the tokens, and the words that they belong to."""
        owners = self.owners[tokens]
        if not len(kept := owners[owners != NO_WORD]):
            return WordSpans(self.text, self.tokens[tokens], [], owners)
        renumbered = np.where(owners == NO_WORD, NO_WORD, owners - kept[0])
        spans = self.spans[kept[0] : kept[-1] + 1]
        return WordSpans(self.text, self.tokens[tokens], spans, renumbered)

    def find(self, wanted: str) -> list[range]:
        """Return each run of whole words that reads as `wanted`, or that START:END touches.

        Letter case is ignored if nothing matches otherwise.
        """
        starts, stops = ({span[end]: i for i, span in enumerate(self.spans)} for end in (0, 1))
        pattern = r"(?=({}))".format(r"\s+".join(map(re.escape, wanted.split())))
        for flags in (0, re.IGNORECASE) if wanted.strip() else ():
            places = (match.span(1) for match in re.finditer(pattern, self.text, flags))
            if found := [
                range(starts[a], stops[b] + 1) for a, b in places if a in starts and b in stops
            ]:
                return found
        if not (offsets := re.fullmatch(r"(\d{1,9}):(\d{1,9})", wanted.strip())):
            return []
        start, stop = map(int, offsets.groups())
        touched = [i for i, (a, b) in enumerate(self.spans) if max(a, start) < min(b, stop)]
        return [range(touched[0], touched[-1] + 1)] if touched else []


def find_words(
    text: str,
    tokens: list[int],
    tokenize: Tokenize,
    word: re.Pattern[str],
    most: int | None = None,
    continues: Callable[[int], bool] = lambda token: False,
) -> WordSpans:
    """Find the words of a text's tokens, or of only the first `most`.

    Matches of the pattern `word` are merged if they share a token, as the dots of "..." may, or if
    the second begins with a token that `continues` a word. Tokens of white space are in no word.
    """
    count = len(tokens) if most is None else min(most, len(tokens))
    matches = [match.span() for match in word.finditer(text)]
    so_far = _tokens_up_to([stop for _, stop in matches], text, tokens, tokenize)
    spans: list[list[int]] = []
    owners: list[int] = []
    start = None
    for begin, stop in matches:
        if len(owners) >= count and not (spans and spans[-1][1] == begin):
            break
        start = begin if start is None else start
        if (done := next(so_far)) is None or (done < len(tokens) and continues(tokens[done])):
            continue
        if done > len(owners):
            if len(owners) >= count:
                break
            is_blank = text[start:stop].isspace()
            owners += [NO_WORD if is_blank else len(spans)] * (done - len(owners))
            spans += [[start, stop]] * (not is_blank)
        elif spans and spans[-1][1] == start:  # it is the rest of the last token
            spans[-1][1] = stop
        start = None
    if start is not None and len(owners) < count and text[start:].strip():
        spans.append([start, len(text.rstrip())])
    owners += [len(spans) - 1 if spans else NO_WORD] * (count - len(owners))
    return WordSpans(text, tokens[:count], spans, np.array(owners[:count], int))


def _tokens_up_to(
    places: list[int], text: str, tokens: list[int], tokenize: Tokenize
) -> Iterator[int | None]:
    """Yield how many tokens lie before each place in the text, or None if it is inside one.

    The text is first cut as finely as leaves its tokens unchanged, so that no long start of it is
    tokenized again and again.
    """
    spaced = [at for at in places if text[at : at + 1] == " " and not text[at - 1].isspace()]
    for cuts in (places, spaced, []):
        edges = sorted({0, *cuts, len(text)})
        parts = tokenize([text[start:stop] for start, stop in pairwise(edges)])
        if [*chain.from_iterable(parts)] == tokens:
            break
    before, edge = dict(zip(edges, accumulate(map(len, parts), initial=0), strict=True)), 0
    for place in places:
        edge = place if place in before else edge
        (more,) = tokenize([text[edge:place]]) if place > edge else [[]]
        done = before[edge] + len(more)
        yield done if more == tokens[before[edge] : done] else None
