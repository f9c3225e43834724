"""Text as the word pieces of a pretrained model, and the whole words that those belong to."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from glassfold.data.schema.words import UNSPACED, VOWEL_SIGNS
from glassfold.errors import GlassfoldError, require_extra
from glassfold.ndarrays import Ints

NO_WORD = -1  # of a mark that the tokenizer adds, such as [CLS]
_LETTERS = rf"(?:(?![{UNSPACED}])[\w{VOWEL_SIGNS}])+"
_WHOLE_WORD = re.compile(rf"{_LETTERS}(?:(?:['’]|(?<=\d)[.,](?=\d)){_LETTERS})*|\S")
_CHARACTERS_OF_A_TOKEN = 200  # at most, so that the rest of a huge text need not be cut up


@final
@dataclass(frozen=True)
class Pieces:
    described: str = field(repr=False)  # the tokenizer, as the JSON of the tokenizers library
    longest: int  # the most tokens of one text, with its marks

    @functools.cached_property
    def _tokenizer(self) -> Any:
        require_extra("tokenizers", "pretrained")
        from tokenizers import Tokenizer

        if not self.described:
            raise GlassfoldError(
                "This model came without a tokenizer, so it cannot read text. Save the tokenizer "
                "in the model's folder, and import it again."
            )
        try:
            tokenizer = Tokenizer.from_str(self.described)
        except Exception as error:  # the library raises nothing narrower
            raise GlassfoldError(f"This model's tokenizer cannot be read: {error}.") from None
        tokenizer.enable_truncation(self.longest)
        return tokenizer

    def _cut(self, texts: Sequence[str]) -> Any:
        """A lone surrogate, which the library refuses, becomes one question mark."""
        starts = (text[: _CHARACTERS_OF_A_TOKEN * self.longest] for text in texts)
        return self._tokenizer.encode_batch([s.encode(errors="replace").decode() for s in starts])

    def encode(self, texts: Sequence[str]) -> tuple[list[NDArray[np.int32]], list[bool]]:
        """The tokens of each text, and whether it was too long to be read to its end."""
        cut = [
            (np.array(each.ids, np.int32), bool(each.overflowing))
            for start in range(0, len(texts), 1024)
            for each in self._cut(texts[start : start + 1024])
        ]
        return [tokens for tokens, _ in cut], [is_long for _, is_long in cut]

    def words(self, text: str) -> tuple[list[str], Ints]:
        """The words as they were written, and the word of each token. Words that share a token,
        as the stops of "..." may, are one."""
        (cut,) = self._cut([text])
        end = max((stop for _, stop in cut.offsets), default=0)
        found = re.finditer(_WHOLE_WORD, text[: end + _CHARACTERS_OF_A_TOKEN])
        starts, stops = np.array([word.span() for word in found], int).reshape(-1, 2).T
        spans: list[list[int]] = []  # the first and the last of the words in each feature
        owners = np.full(len(cut.ids), NO_WORD)
        for i, (start, stop) in enumerate(cut.offsets):
            if cut.sequence_ids[i] is None or not len(starts):
                continue
            first = min(int(np.searchsorted(stops, start, "right")), len(starts) - 1)
            last = max(first, int(np.searchsorted(starts, stop)) - 1)
            if not spans or first > spans[-1][1]:
                spans.append([first, last])
            spans[-1][1], owners[i] = max(spans[-1][1], last), len(spans) - 1
        return [text[starts[first] : stops[last]] for first, last in spans], owners
