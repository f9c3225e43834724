"""Turns a user's text into a language model's tokens, and its tokens back into text."""

import functools
import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import final

import numpy as np
from numpy.typing import NDArray

from glassfold.data.schema.pieces import CHARACTERS_OF_A_TOKEN, PretrainedTokenizer
from glassfold.data.schema.word_spans import NO_WORD, WHOLE_WORD, find_words
from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Ints


@final
@dataclass(frozen=True)
class Prompts:
    """A language model's tokenizer, with the text that its chat template puts around a message.

    In a chat the user's message is only text: if it spells a special token, such as the one that
    ends a turn, it gets the tokens of those characters. Without a chat, the text is the model's
    whole input, and may hold special tokens.
    """

    pieces: PretrainedTokenizer
    ends: tuple[int, ...]  # the tokens that end a continuation
    is_chat: bool = False
    before: str = ""
    after: str = ""
    trims: bool = False  # whether the template takes the spaces off the ends of a message

    @property
    def longest(self) -> int:
        """The most tokens that the model reads."""
        return self.pieces.longest

    def encode(self, text: str, name: str = "The prompt") -> "Prompt":
        """Return a prompt with its tokens, or raise an error, about `name`, if it is too long."""
        is_huge = len(text) > CHARACTERS_OF_A_TOKEN * self.longest
        tokens = [] if is_huge else self.tokens_of(text)
        if is_huge or len(tokens) > self.longest:
            size = f"{len(text):,} characters" if is_huge else f"{len(tokens):,} tokens"
            raise GlassfoldError(
                f"{name} has {size}{' with its chat template' * (self.is_chat and not is_huge)}, "
                f"and the model reads at most {self.longest:,} tokens. Shorten it."
            )
        return Prompt(text.strip() if self.trims else text, np.array(tokens, np.int32), self)

    def tokens_of(self, text: str) -> list[int]:
        """Return the tokens of a prompt of any length."""
        return self._tokens(text.strip() if self.trims else text, self.after)

    def continuation(self, text: str, prompt: "Prompt | None" = None) -> NDArray[np.int32]:
        """Return the tokens of a text that the model might write, as after this prompt if given.

        Spaces count: " Paris" and "Paris" are different tokens.
        """
        if prompt is not None:  # some tokenizers put a space before a text that stands alone
            whole, count = self._tokens(prompt.text, self.after + text), len(prompt.tokens)
            if whole[:count] == prompt.tokens.tolist():
                return np.array(whole[count:], np.int32)
        return np.array(self.pieces.tokens(text), np.int32)

    def decode(self, tokens: Sequence[int] | Ints, prompt: "Prompt | None" = None) -> str:
        """Return the text of these tokens, as after this prompt if given, less any special ones."""
        if prompt is not None and not self.is_chat:  # or a first space could be dropped
            start, whole = (self.pieces.decode([*prompt.tokens, *more]) for more in ([], tokens))
            if whole.startswith(start):
                return whole[len(start) :]
        return self.pieces.decode([*tokens])

    def _tokens(self, text: str, after: str) -> list[int]:
        if not self.is_chat:
            return self.pieces.tokens(text + after, with_marks=True)
        if not self._special.search(text):  # the template writes any first token itself
            return self.pieces.tokens(self.before + text + after)
        start = max((mark.end() for mark in self._special.finditer(self.before)), default=0)
        stop = next((mark.start() for mark in self._special.finditer(after)), len(after))
        message = self._literal.tokens(self.before[start:] + text + after[:stop])
        return self.pieces.tokens(self.before[:start]) + message + self.pieces.tokens(after[stop:])

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        added = json.loads(self.pieces.described or "{}").get("added_tokens", [])
        marks = sorted((each["content"] for each in added if each["special"]), key=len)
        return re.compile("|".join([*map(re.escape, reversed(marks)), "(?!)"]))

    @functools.cached_property
    def _literal(self) -> PretrainedTokenizer:
        """The tokenizer without its special tokens."""
        described = json.loads(self.pieces.described)
        added = described["added_tokens"]
        # Numbers past the vocabulary are given out in order, so a special token keeps its place,
        # under a spelling that nobody can guess.
        vocabulary, secret = described["model"]["vocab"], secrets.token_hex()
        described["added_tokens"] = [
            each | {"content": f"{secret}{each['id']}"} if each["special"] else each
            for each in added
            if not (each["special"] and each["content"] in vocabulary)
        ]
        return replace(self.pieces, described=json.dumps(described))


@final
@dataclass(frozen=True, eq=False)
class Prompt:
    """A user's text, and the tokens that the model reads for it."""

    text: str
    tokens: NDArray[np.int32]
    _prompts: Prompts = field(repr=False)

    @property
    def words(self) -> list[str]:
        """The words of the text, as written. Those that share a token count as one."""
        return self._aligned[0]

    @property
    def owners(self) -> Ints:
        """The index of each token's word, or `NO_WORD` for a token that the user did not write."""
        return self._aligned[1]

    @functools.cached_property
    def _aligned(self) -> tuple[list[str], Ints]:
        prompts, tokens, text = self._prompts, self.tokens.tolist(), self.text
        if not prompts.is_chat:
            return prompts.pieces.words(text)
        start = _shared(prompts.pieces.tokens(prompts.before), tokens)
        stop = len(tokens) - _shared(
            prompts.pieces.tokens(prompts.after)[::-1], tokens[start:][::-1]
        )

        def tokenize(parts: Sequence[str]) -> list[list[int]]:
            """The message's first token may depend on the text before it."""
            alone = (prompts._literal if prompts._special.search(text) else prompts.pieces).tokens
            is_start = bool(parts) and text.startswith(parts[0])
            first = [prompts._tokens(part, "")[start:] for part in parts[:is_start]]
            return [*first, *map(alone, parts[is_start:])]

        found = find_words(text, tokens[start:stop], tokenize, WHOLE_WORD)
        return found.words, np.pad(
            found.owners, (start, len(tokens) - stop), constant_values=NO_WORD
        )


def _shared(one: list[int], other: list[int]) -> int:
    """Return how many tokens two lists begin with alike."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(one), len(other)))
