"""Tokenizes text for a pretrained model, and maps its word pieces back to whole words."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from glassfold.data.schema.words import UNSPACED, VOWEL_SIGNS
from glassfold.errors import GlassfoldError, require_extra
from glassfold.ndarrays import Ints

NO_WORD = -1  # the word index of a special token, such as [CLS]
_LETTERS = rf"(?:(?![{UNSPACED}])[\w{VOWEL_SIGNS}])+"
_WHOLE_WORD = re.compile(rf"{_LETTERS}(?:(?:['’]|(?<=\d)[.,](?=\d)){_LETTERS})*|\S")
_CHARACTERS_OF_A_TOKEN = 200  # seldom more, so the rest of a huge text need not be tokenized
_AT_ONCE = 1024


@final
@dataclass(frozen=True)
class PretrainedTokenizer:
    """A pretrained model's tokenizer.

    It uses only what versions 0.20 and 1.0 of the tokenizers library share, which leaves out
    truncation and each token's place in the text.
    """

    described: str = field(repr=False)  # the tokenizer, as the JSON of the tokenizers library
    longest: int  # the most tokens of one text, with its special tokens

    @functools.cached_property
    def _tokenizer(self) -> Any:
        require_extra("tokenizers", "pretrained")
        from tokenizers import Tokenizer

        if not self.described:
            raise GlassfoldError(
                "This model came without a tokenizer, so it cannot read text. Save the tokenizer "
                "in the model's folder, and import it again."
            )
        with _reporting_bad_tokenizer():
            tokenizer: Any = Tokenizer.from_str(self.described)
            return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def _tokens(self, texts: Sequence[str], with_marks: bool = False) -> list[list[int]]:
        """Tokenize texts without truncating them. Invalid Unicode is replaced by "?"."""
        tokenizer, valid = self._tokenizer, [t.encode(errors="replace").decode() for t in texts]
        with _reporting_bad_tokenizer():
            encodings = tokenizer.encode_batch(valid, add_special_tokens=with_marks)
        return [each.ids for each in encodings]

    def tokens(self, text: str, with_marks: bool = False) -> list[int]:
        """Return all the tokens of a text, and if asked the special ones that go around it."""
        return self._tokens([text], with_marks)[0]

    def decode(self, tokens: Sequence[int], with_marks: bool = False) -> str:
        """Return the text of these tokens, and only if asked that of the special ones."""
        tokenizer = self._tokenizer
        with _reporting_bad_tokenizer():
            return str(tokenizer.decode([*map(int, tokens)], skip_special_tokens=not with_marks))

    @functools.cached_property
    def _special_tokens(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer adds before a text, and those that it adds after it."""
        marks, around_text = self._tokens(["", "a 1 ."], with_marks=True)
        before = next((i for i, mark in enumerate(marks) if mark != around_text[i]), len(marks))
        return marks[:before], marks[before:]

    @property
    def _room(self) -> int:
        """How many tokens of text fit in the model's input, besides special ones like [CLS]."""
        return max(0, self.longest - sum(map(len, self._special_tokens)))

    def _leading_tokens(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenize each text, but stop early in a huge one, once past the model's length limit."""
        most = _CHARACTERS_OF_A_TOKEN * self.longest
        starts = self._tokens([text[:most] for text in texts])
        return [
            self._tokens([text])[0] if len(text) > most and len(start) < 2 * self.longest else start
            for text, start in zip(texts, starts, strict=True)
        ]

    def encode(self, texts: Sequence[str]) -> tuple[list[NDArray[np.int32]], list[bool]]:
        """Return each text's tokens, and whether each text was truncated."""
        (before, after), room = self._special_tokens, self._room
        encoded, are_long = [], []
        for start in range(0, len(texts), _AT_ONCE):
            for tokens in self._leading_tokens(texts[start : start + _AT_ONCE]):
                encoded.append(np.array([*before, *tokens[:room], *after], np.int32))
                are_long.append(len(tokens) > room)
        return encoded, are_long

    def words(self, text: str) -> tuple[list[str], Ints]:
        """Return the text's words as written, and the index of each token's word.

        Words that share a token, as the dots of "..." may, are merged. The boundaries are found by
        tokenizing each prefix of the text, and checking that it agrees with the whole text's
        tokens.
        """
        (tokens,) = self._leading_tokens([text])
        count = min(len(tokens), self._room)
        spans: list[list[int]] = []  # where each feature starts and stops in the text
        owners: list[int] = []
        start = None
        for word in _WHOLE_WORD.finditer(text):
            is_attached = bool(spans) and spans[-1][1] == word.start()
            if len(owners) >= count and not is_attached:
                break
            start = word.start() if start is None else start
            (so_far,) = self._tokens([text[: word.end()]])
            if so_far != tokens[: len(so_far)]:
                continue
            if len(so_far) > len(owners):
                if len(owners) >= count:
                    break
                owners += [len(spans)] * (len(so_far) - len(owners))
                spans.append([start, word.end()])
            elif spans and spans[-1][1] == start:  # it is the rest of the last token
                spans[-1][1] = word.end()
            start = None
        if start is not None and len(owners) < count:
            spans.append([start, len(text.rstrip())])
        owners += [len(spans) - 1 if spans else NO_WORD] * (count - len(owners))
        before, after = ([NO_WORD] * len(marks) for marks in self._special_tokens)
        return [text[a:b] for a, b in spans], np.array([*before, *owners[:count], *after], int)


def whole_words(text: str) -> list[tuple[int, int]]:
    """Return where each word or mark of punctuation starts and stops."""
    return [word.span() for word in _WHOLE_WORD.finditer(text)]


@contextlib.contextmanager
def _reporting_bad_tokenizer() -> Iterator[None]:
    """Turn an error of the tokenizers library into a `GlassfoldError` that explains it.

    The library raises a plain Exception, or from version 1.0 a ValueError.
    """
    try:
        yield
    except Exception as error:
        if type(error) not in (Exception, ValueError):
            raise
        from tokenizers import __version__

        raise GlassfoldError(
            f"Version {__version__} of the tokenizers package cannot use this model's tokenizer: "
            f"{error}. The tokenizer is damaged, or a later version wrote it: try upgrading the "
            "package."
        ) from error
