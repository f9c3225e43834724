"""Reads a wording file, which groups a model's columns and claims under sentences and codes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, final

from glassfold.data.notes import note
from glassfold.data.readers.cells import name_key
from glassfold.data.readers.toml import Entries, Entry, read_entries
from glassfold.data.schema.columns import CategoryColumn, Column, are_flags
from glassfold.data.schema.targets import Classes, Target
from glassfold.errors import GlassfoldError, choose, listed, unknown
from glassfold.tasks.table.directions import BLANK, CATEGORY, HIGH, LOW, RULE

_KEYS = ("code", "text", "columns", "claims", "direction", "decision")


class Sentence(NamedTuple):
    """One `[[reason]]` of the file."""

    code: str
    text: str
    group: tuple[int, ...]  # places among the model's columns, which its claims follow
    direction: str | None  # None for any
    decision: int | None  # the class of the rows that it is for, or None for all


@final
@dataclass(frozen=True)
class Wording:
    sentences: tuple[Sentence, ...]

    @staticmethod
    def read(
        source: Entries, target: Target, columns: Sequence[Column], claims: Sequence[str]
    ) -> "Wording":
        if not (entries := read_entries(source, "reason", _KEYS)):
            raise GlassfoldError("The wording is empty. Give at least one reason, or leave it out.")
        names, sentences = [*(column.name for column in columns), *claims], list[Sentence]()
        for entry in entries:
            sentence = _read_sentence(entry, target, columns, claims)
            for earlier, its_entry in zip(sentences, entries, strict=False):
                _check_apart(entry, sentence, earlier, its_entry.place, names)
            sentences.append(sentence)
        return Wording(tuple(sentences))

    @cached_property
    def groups(self) -> list[tuple[int, ...]]:
        return [*dict.fromkeys(sentence.group for sentence in self.sentences)]

    def group_of(self, place: int) -> tuple[int, ...]:
        return next((group for group in self.groups if place in group), (place,))

    def words_columns_for(self, decision: int, columns: int) -> bool:
        """Tell whether any of the model's `columns` columns has a sentence for this class."""
        return any(s.group[0] < columns and s.decision in (None, decision) for s in self.sentences)

    def find(self, place: int, direction: str, decision: int) -> Sentence | None:
        """Return the most particular sentence that fits a reason, if any does."""
        fitting = (
            s
            for s in self.sentences
            if place in s.group
            and s.direction in (None, direction)
            and (s.decision in (None, decision))
        )
        return min(fitting, key=lambda s: (s.direction is None, s.decision is None), default=None)


def _read_sentence(
    entry: Entry, target: Target, columns: Sequence[Column], claims: Sequence[str]
) -> Sentence:
    inputs = _places(entry, "columns", "input column", [column.name for column in columns])
    rules = _places(entry, "claims", "deciding claim", claims)
    with entry.blamed():
        if not inputs and not rules:
            raise GlassfoldError(
                'This reason is about nothing. Add a line such as columns = ["income", "debt"].'
            )
        if "text" not in entry.values:
            raise GlassfoldError('This reason has no sentence. Add a line such as text = "…".')
    possible = [RULE] * bool(rules)
    for place in inputs:
        is_category = isinstance(columns[place], CategoryColumn)
        possible += [CATEGORY, BLANK] if is_category else [HIGH, LOW, BLANK]
    group = (*inputs, *(len(columns) + place for place in rules))
    code, text = (_text(entry, key) for key in ("code", "text"))
    return Sentence(
        code, text, group, _direction(entry, possible), _decision(entry, target, bool(inputs))
    )


def _text(entry: Entry, key: str) -> str:
    if (value := entry.values.get(key)) is None and key == "code":
        return ""
    with entry.blamed(key):
        is_text = isinstance(value, str) or (key == "code" and type(value) is int)
        if not is_text or not str(value).strip():
            raise GlassfoldError(f"The {key} must be some text in quotes, but it is {value!r}.")
    return " ".join(str(value).split())


def _places(entry: Entry, key: str, what: str, known: Sequence[str]) -> list[int]:
    """Find the names under `key` among the `known` ones, in any case and spacing."""
    given = entry.values.get(key, [])
    places = {name_key(name): place for place, name in enumerate(known)}
    places |= {name: place for place, name in enumerate(known)}
    found = set()
    with entry.blamed(key):
        for name in map(str, given if isinstance(given, list | tuple) else [given]):
            if not known:
                raise GlassfoldError(f"There is no {what} {name!r}: this model has none.")
            if (place := places.get(name, places.get(name_key(name)))) is None:
                raise unknown(what, name, known)
            found.add(place)
    return sorted(found)


def _direction(entry: Entry, possible: Sequence[str]) -> str | None:
    if (given := entry.values.get("direction")) is None:
        return None
    with entry.blamed("direction"):
        every: Mapping[str, str] = {word: word for word in (HIGH, LOW, CATEGORY, BLANK, RULE)}
        if (direction := choose("direction", name_key(given).rstrip("."), every)) not in possible:
            raise GlassfoldError(
                f"This reason can never have the direction {direction!r}. Choose from "
                f"{listed(dict.fromkeys(possible))}."
            )
    return direction


def _decision(entry: Entry, target: Target, has_columns: bool) -> int | None:
    """Return the class that a sentence is for. One about refusals must not go to an approval."""
    given = entry.values.get("decision")
    with entry.blamed("decision"):
        if not isinstance(target, Classes):
            if given is not None:
                raise GlassfoldError("This model predicts a quantity, so leave out the decision.")
            return None
        if given is not None:
            if (decision := target.named(given)) == target.favourable and has_columns:
                raise GlassfoldError(
                    f"{given!r} is this model's favourable class, and columns are only given as "
                    "reasons against it."
                )
            return decision
        if target.favourable is not None or not has_columns:
            return None
        is_yes_or_no = target.outputs == 2 and are_flags(map(str.casefold, target.labels))
        if target.positive is None and not is_yes_or_no:
            raise GlassfoldError(
                f"Say which of {listed(target.labels)} this is a reason for, with a line such as "
                f'decision = "{target.labels[0]}". Or train with --favourable.'
            )
    yes = target.named("yes") if target.positive is None else target.positive
    label = target.labels[yes]
    note(
        f"The wording is taken to say why {target.name} is {label!r}. If it is for another class, "
        "give each reason a decision."
    )
    return yes


def _check_apart(
    entry: Entry, sentence: Sentence, earlier: Sentence, place: str, names: Sequence[str]
) -> None:
    """Refuse two sentences between which a reason could not choose, or that share a code."""
    if sentence.group == earlier.group:
        with entry.blamed():
            if (sentence.direction, sentence.decision) == (earlier.direction, earlier.decision):
                raise GlassfoldError(
                    f"This reason is for the same cases as an earlier one ({place}). Give each a "
                    "direction of its own, or remove one."
                )
    elif shared := sorted({*sentence.group} & {*earlier.group}):
        with entry.blamed("columns"):
            raise GlassfoldError(
                f"{names[shared[0]]!r} is already in another group ({place}). Its score can count "
                "only once, so reasons that share a name must share them all."
            )
    elif sentence.code and sentence.code == earlier.code:
        with entry.blamed("code"):
            raise GlassfoldError(
                f"The code {sentence.code!r} is already used ({place}). Choose another, or list "
                "the columns of both under one reason."
            )
