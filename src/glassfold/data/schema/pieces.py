"""Tokenizes text for a pretrained model, and maps its word pieces back to whole words."""

import contextlib
import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from glassfold.data.schema.templates import Template
from glassfold.data.schema.word_spans import (
    BERT_WORD,
    ROBERTA_WORD,
    WHOLE_WORD,
    WordSpans,
    find_words,
)
from glassfold.errors import GlassfoldError, require_extra
from glassfold.ndarrays import Ints

_SAMPLE = "a 1 ."
CHARACTERS_OF_A_TOKEN = 200  # seldom more, so the rest of a huge text need not be tokenized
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

    def _encodings(self, inputs: Sequence[Any], with_marks: bool) -> Any:
        tokenizer = self._tokenizer
        with _reporting_bad_tokenizer():
            return tokenizer.encode_batch(inputs, add_special_tokens=with_marks)

    def _tokens(self, texts: Sequence[str], with_marks: bool = False) -> list[list[int]]:
        """Tokenize texts without truncating them. Invalid Unicode is replaced by "?"."""
        valid = [text.encode(errors="replace").decode() for text in texts]
        return [each.ids for each in self._encodings(valid, with_marks)]

    def tokens(self, text: str, with_marks: bool = False) -> list[int]:
        """Return all the tokens of a text, and if asked the special ones that go around it."""
        return self._tokens([text], with_marks)[0]

    def decode(self, tokens: Sequence[int], with_marks: bool = False) -> str:
        """Return the text of these tokens, and only if asked that of the special ones."""
        tokenizer = self._tokenizer
        with _reporting_bad_tokenizer():
            return str(tokenizer.decode([*map(int, tokens)], skip_special_tokens=not with_marks))

    @functools.cached_property
    def template(self) -> Template:
        return self._template("", _SAMPLE)

    @functools.cached_property
    def pair_template(self) -> Template:
        return self._template(("", ""), (_SAMPLE, ""), ("", _SAMPLE))

    def _template(self, empty: Any, *samples: Any) -> Template:
        """Find where each text goes, from an empty input and a sample with that text alone."""
        bare, *filled = self._encodings([empty, *samples], with_marks=True)
        marks, template = bare.ids, Template(bare.ids, bare.type_ids, [])
        for earlier, each in enumerate(filled):
            at = next((i for i, mark in enumerate(marks) if mark != each.ids[i]), len(marks))
            template.tokens.insert(at + earlier, 0)
            template.types.insert(at + earlier, [*each.type_ids, 0][at])
            template.slots.append(at + earlier)
        return template

    @property
    def room(self) -> int:
        """How many tokens of text fit in the model's input, besides special ones like [CLS]."""
        return max(0, self.longest - self.template.marks)

    def leading_tokens(self, texts: Sequence[str]) -> Iterator[list[int]]:
        """Tokenize each text, but stop early in a huge one, once past the model's length limit."""
        most = CHARACTERS_OF_A_TOKEN * self.longest
        for at in range(0, len(texts), _AT_ONCE):
            some = texts[at : at + _AT_ONCE]
            for text, start in zip(some, self._tokens([text[:most] for text in some]), strict=True):
                is_enough = len(text) <= most or len(start) >= 2 * self.longest
                yield start if is_enough else self.tokens(text)

    def encode(self, texts: Sequence[str]) -> tuple[list[NDArray[np.int32]], list[bool]]:
        """Return each text's tokens, and whether each text was truncated."""
        encoded, are_long = [], []
        for tokens in self.leading_tokens(texts):
            encoded.append(self.template.fill(tokens[: self.room]))
            are_long.append(len(tokens) > self.room)
        return encoded, are_long

    def words(self, text: str) -> tuple[list[str], Ints]:
        """Return the text's words as written, and the index of each token's word."""
        found = self.whole_words(text, self.room)
        return found.words, self.template.owners(found)

    def whole_words(self, text: str, most: int) -> WordSpans:
        """Find the words of a text's first `most` tokens, as a reader would count them."""
        (tokens,), start = (
            self.leading_tokens([text]),
            text[: CHARACTERS_OF_A_TOKEN * self.longest],
        )
        is_enough = start == text or tokens == self.tokens(start)
        return find_words(start if is_enough else text, tokens, self._tokens, WHOLE_WORD, most)

    def own_words(self, text: str) -> WordSpans:
        """Find all of a text's words as the tokenizer counts them, with "Ann's" split after "Ann".

        Tags and answers are made of these.
        """
        tokens = self.tokens(text)
        if self._has_merges:
            return find_words(text, tokens, self._tokens, ROBERTA_WORD)
        return find_words(text, tokens, self._tokens, BERT_WORD, continues=self._continues_word)

    @functools.cached_property
    def _has_merges(self) -> bool:
        return "merges" in json.loads(self.described)["model"]

    def _continues_word(self, token: int) -> bool:
        return bool(self._tokenizer.id_to_token(token).startswith("##"))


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
