"""Builds the set of texts that word substitutions can make of one text, for verification."""

import functools
import itertools
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from glassfold.core.types import Seq, Token
from glassfold.data.readers.substitutions import read_substitutions
from glassfold.data.schema.words import Vocabulary, add_stems_and_bigrams, split_words
from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.spaces.fields import Field
from glassfold.tasks.spaces.space import Encoder, Space, name_among
from glassfold.verification.domain import Tie, Variable
from glassfold.verification.inputs import batch_of

Substitutes = dict[str, list[str]]  # by word


def _lines(vary: Any, column: str) -> Iterable[tuple[str, Iterable[str], Iterable[str]]]:
    if isinstance(vary, Mapping):
        for word, others in vary.items():
            if isinstance(others, str) or not isinstance(others, Iterable):
                raise GlassfoldError(
                    f"The substitutes of {word!r} must be a list of words, but they are {others!r}."
                )
            yield f"The entry for {word!r}", [word], others
        return
    for given in [vary] if isinstance(vary, str | os.PathLike) else vary:
        name, _, path = str(given).partition("=")
        yield from read_substitutions(path if path and name_among(name, [column]) else given)


def substitutes_of(vary: Any, column: str, by_cluster: bool) -> Substitutes:
    """Read each word's substitutes from files, or from a mapping of words to lists."""

    def word(place: str, text: object) -> str:
        if len(parts := split_words(str(text), by_cluster)) != 1:
            raise GlassfoldError(
                f"{place} has {text!r}, which the model reads as {len(parts)} words. Only one word "
                "can stand for another."
            )
        return parts[0]

    substitutes: dict[str, dict[str, None]] = {}
    for place, *sides in _lines(vary, column):
        words, others = (dict.fromkeys(word(place, text) for text in side) for side in sides)
        for original in words:
            substitutes.setdefault(original, {original: None}).update(others)
    if not substitutes:
        raise GlassfoldError(
            "No substitution is listed in --vary. List each word with its substitutes, as in "
            "'good: fine, great'."
        )
    return {original: list(others) for original, others in substitutes.items()}


def _place_of_pair(places: Ints, first: Floats, second: Floats) -> Floats:
    return places[first.astype(int), second.astype(int)].astype(float)


def text_space(
    column: str,
    words: list[str],
    number: int,
    substitutes: Substitutes,
    vocabulary: Vocabulary,
    is_bag: bool,
) -> Space:
    """Return the domain of a text's word substitutions, with a variable for each word.

    Each variable's first value is the original word. In a bag-of-words model, each bigram is a
    hidden variable that is determined by its two words.
    """
    choices = [substitutes.get(word, [word]) for word in words]
    fields = [
        Field(f"word {i}", Variable.among(range(len(options))), tuple(options))
        for i, options in enumerate(choices, 1)
    ]
    ties, entries = list[Tie](), list[tuple[int, Any]]()
    for i, options in enumerate(choices):
        pieces = zip(
            *(add_stems_and_bigrams([word])[: 1 + is_bag] for word in options), strict=True
        )
        entries += [(i, vocabulary.encode(piece)) for piece in pieces]
        if is_bag and i:
            pairs = (
                add_stems_and_bigrams([*two])[-1]
                for two in itertools.product(choices[i - 1], options)
            )
            tokens, places = np.unique(vocabulary.encode(pairs), return_inverse=True)
            place = functools.partial(_place_of_pair, places.reshape(-1, len(options)))
            entries.append((len(fields), tokens))
            ties.append(Tie(len(fields), (i - 1, i), place))
            fields.append(Field(column, Variable.among(range(len(tokens))), is_shown=False))
    frame = batch_of(Seq(Token(vocabulary.size)), [np.zeros(len(entries), np.int32)])
    entries += [(0, np.zeros(len(choices[0])))] * (frame.values.shape[1] - len(entries))

    def encode(points: Floats) -> Floats:
        return np.array([tokens[points[:, i].astype(int)] for i, tokens in entries], float).T

    def written(point: Floats) -> dict[str, str]:
        text = " ".join(options[int(x)] for options, x in zip(choices, point, strict=False))
        return {column: re.sub(r" (?='\w)", "", text)}  # "c 'est" would be read as three words

    encoder = Encoder(np.array([owner for owner, _ in entries]), encode, frame)
    rows = np.zeros((1, len(fields)))
    space = Space(tuple(fields), (encoder,), rows, np.array([number]), written, tuple(ties))
    rows[:] = space.domain.tied(rows)
    return space
