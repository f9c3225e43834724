"""The target to be predicted: one of several classes, or a quantity."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, final

import numpy as np

from glassfold.data.notes import note, tally
from glassfold.data.readers.cells import FLAGS, Cells, category_key, looks_numeric, text_key
from glassfold.data.schema.columns import (
    MIN_TYPED_SHARE,
    are_flags,
    choose_origin,
    merge_full_stops,
    read_numbers,
)
from glassfold.data.writing import unescape
from glassfold.errors import GlassfoldError, choose, counted, listed, unknown
from glassfold.ndarrays import Floats

_WHOLE = re.compile(r"0|-?[1-9]\d{0,14}", re.ASCII)
MOST_NUMBERED_CLASSES = 20
MOST_CLASSES = 1000
UNSEEN = -1
# These usually mean that a label is missing, but each is also some people's name for a class.
_MAY_BE_CLASS = re.compile(r"(?i:na|n/a|n\.a\.|null)|NAT|Nat|Nan")
_COMMON = 0.1  # of the rows


def label_key(text: str) -> str:
    """Normalise a class label's spelling. Unlike `category_key`, this keeps "NA" as a label."""
    return category_key(text) or text_key(text)


@final
@dataclass(frozen=True)
class Classes:
    """A classification target: its labels, and the rule that chooses among them."""

    name: str
    labels: tuple[str, ...]
    typed: tuple[bool | int | float | str, ...] = ()  # the labels, typed as in their data frame
    positive: int | None = None  # the index of the positive class, if the user named one
    threshold: float | None = None  # its probability above which it is predicted
    costs: tuple[float, float] | None = None  # of a false positive and of a false negative
    favourable: int | None = None  # the desirable class: reasons explain why a row did not get it

    @property
    def positive_class(self) -> int | None:
        """The index of the positive class: the one that the user named, or the second of two."""
        return 1 if self.positive is None and self.outputs == 2 else self.positive

    def named(self, label: object) -> int:
        if (number := self.label_lookup()(str(label))) == UNSEEN:
            raise unknown("class", label, self.labels)
        return int(number)

    def decision(self) -> str:
        """Say in words above which probability the positive class is predicted."""
        label = self.labels[self.positive_class or 0]
        return f"{label!r} where its probability is above {self.threshold:.4g}"

    @property
    def outputs(self) -> int:
        return len(self.labels)

    def values(self) -> list[Any]:
        """Return the class labels as predictions show them: as ints, if all are integers."""
        if self.typed:
            return list(self.typed)
        if all(map(_WHOLE.fullmatch, self.labels)):
            return [int(label) for label in self.labels]
        return list(self.labels)

    def label_lookup(self) -> Any:
        """Return a function from a label to its class index, ignoring case and full stops."""
        exact = {label: number for number, label in enumerate(self.labels)}
        loose = {label_key(label): number for label, number in exact.items()}
        loose = {key.rstrip("."): number for key, number in loose.items()} | loose
        # A label such as "'+ve", from a data frame, loses its apostrophe in another program's CSV.
        loose = {unescape(key): number for key, number in loose.items()} | loose
        if are_flags(loose) and len(loose) == 2:
            meaning = {FLAGS[key]: number for key, number in loose.items()}
            loose = {key: meaning[flag] for key, flag in FLAGS.items()}

        def number(text: str) -> int:
            spelt = label_key(text)
            return exact.get(text, loose.get(spelt, loose.get(spelt.rstrip("."), UNSEEN)))

        return number

    def encode(self, cells: Cells, is_part: bool = False) -> np.ndarray:
        """Return each cell's class. Only a part of a table may have none that the model knows."""
        numbers = cells.each(self.label_lookup(), np.int32)
        unseen, source = numbers == UNSEEN, cells.source
        unseen_labels = listed(sorted(set(cells.texts()[unseen])), most=4) if unseen.any() else ""
        if unseen.all() and not is_part:
            raise GlassfoldError(
                f"No label in {cells.source} is one that the model knows: the data has "
                f"{unseen_labels}, and the model has {listed(self.labels)}."
            )
        if unseen.any():
            what = f"a label not seen in training ({unseen_labels})"
            what += ". The model cannot get those right."
            about = source, "unseen labels"
            tally(about, unseen.sum(), lambda n: f"{source} has {counted(n, 'row')} with {what}")
        return numbers

    def encode_allowing_indices(self, cells: Cells) -> np.ndarray:
        """Encode labels as `encode` does, but also accept class indices, counted from 0."""
        numbers, texts = [*map(str, range(self.outputs))], set(cells.texts())
        if not texts <= set(numbers) or any(self.label_lookup()(text) != UNSEEN for text in texts):
            return self.encode(cells)
        pairs = (
            f"{number} as {self.labels[int(number)]!r}" for number in sorted(texts, key=int)[:3]
        )
        note(f"The labels in {cells.source} were read as class numbers: {', '.join(pairs)}.")
        return cells.each(int, np.int32)

    def describe(self) -> str:
        classes = f"{counted(len(self.labels), 'class')}, {listed(self.labels, most=10)}"
        rule = f"; the decision is {self.decision()}" if self.threshold else ""
        return f"{self.name}: {classes}{rule}"


@final
@dataclass(frozen=True)
class Quantity:
    """A regression target. The network predicts its value minus the offset `origin`.

    During training the target is standardised by `mean` and `scale`.
    """

    name: str
    origin: float
    mean: float
    scale: float

    @staticmethod
    def of(name: str, values: Floats, origin: float | None = None) -> "Quantity":
        if np.ptp(values) == 0:
            raise GlassfoldError(
                f"The target {name!r} is {values[0]:g} in every training row, so there is "
                "nothing to learn."
            )
        origin = choose_origin(values) if origin is None else origin
        return Quantity(name, origin, float(values.mean()) - origin, float(values.std()))

    @property
    def outputs(self) -> int:
        return 1

    def encode(self, cells: Cells, is_part: bool = False) -> Floats:
        return cells.numbers() - self.origin

    def describe(self) -> str:
        return f"{self.name}: a number"


Target: TypeAlias = Classes | Quantity


def is_classification(cells: Cells, kind: str | None) -> bool:
    """Tell whether a target is classes: words, two values, or a few frequent whole numbers."""
    filled = ~cells.blank()
    if not filled.any() and not any(cells.keys()):
        raise GlassfoldError(f"The target {cells.name!r} is missing in every row.")
    kinds = {"classification": True, "regression": False}
    if choose("kind", kind, kinds) if kind else cells.is_categorical:
        return True
    are_numbers = cells.are_numbers()
    if not are_numbers.any() or are_numbers.sum() < MIN_TYPED_SHARE * filled.sum():
        if kind:
            words = cells.example(~are_numbers & (cells.keys() != ""))
            raise GlassfoldError(
                f"Regression needs numbers, but {cells.name!r} has {words}. Correct such cells, or "
                "give --kind classification."
            )
        return True
    known = cells.numbers()[are_numbers]
    distinct = len(np.unique(known))
    is_few = distinct <= min(MOST_NUMBERED_CLASSES, len(known) / 5) and np.all(known % 1 == 0)
    if not kind and is_few and distinct > 2:
        note(
            f"The target {cells.name!r} has {distinct} whole values, taken as classes. If it is a "
            "quantity, give --kind regression."
        )
    return not kind and bool(distinct <= 2 or is_few)


def classes_like_missing(cells: Cells) -> list[str]:
    """Return the labels that look like missing values, such as "NA", but are really classes.

    Among numbers or yes/no values they always mean missing. Among words, one is a class if a data
    frame lists it as a category, if it is common, or if it is "NA" among other two-letter codes.
    """
    counts = cells.counts()
    candidates = [text for text in counts if _MAY_BE_CLASS.fullmatch(text)]
    if not candidates or cells.is_categorical:
        return candidates
    others = [text for text in counts if category_key(text)]
    keys = set(map(category_key, others))
    if keys <= FLAGS.keys() or all(map(looks_numeric, others)):
        return []
    usual = sum(counts[text] for text in others) / len(keys)
    fewest = max(_COMMON * counts.total(), usual / 2)

    def is_class(text: str) -> bool:
        alike = [c for c in others if len(c) == 2 and c.isalpha() and c.isupper() == text.isupper()]
        is_code = len(text) == 2 and 2 * len(alike) > len(others)
        return (
            is_code or sum(counts[c] for c in candidates if text_key(c) == text_key(text)) >= fewest
        )

    if classes := [*filter(is_class, candidates)]:
        note(
            f"In the target {cells.name!r}, {listed(classes)} was taken as a class. If it means "
            "that the label is missing, leave those cells empty."
        )
    return classes


def labelled_rows(
    cells: Cells, as_classes: bool, labels: Iterable[str] = (), is_part: bool = False
) -> np.ndarray:
    """Return the positions of the rows whose target is not missing.

    Any of `labels` counts as a class, even if it looks like a missing value, as "NA" does. Only a
    part of a table may have no label at all.
    """
    if as_classes:
        known = set(map(text_key, labels)) - {""}
        present = cells.each(lambda text: bool(category_key(text)) or text_key(text) in known, bool)
    else:
        present = ~np.isnan(read_numbers(cells))
    if not present.any() and not is_part:
        raise GlassfoldError(
            f"The target {cells.name!r} is missing in every row of {cells.source}."
        )
    if not present.all():
        which = f"of {cells.source} with no {cells.name!r}, such as {cells.example(~present)}"
        about = cells.source, cells.name, "unlabelled"
        tally(about, (~present).sum(), lambda n: f"Left out {counted(n, 'row')} {which}.")
    return np.flatnonzero(present)


def infer_classes(cells: Cells) -> Classes:
    """Infer the classes. Spellings that differ only in case, spacing or a full stop are merged."""
    spellings: dict[str, list[str]] = {}
    counts = cells.counts()
    keys = dict(zip(counts, merge_full_stops([*map(label_key, counts)]), strict=True))
    if are_flags(keys.values()):
        keys = {text: FLAGS[key] for text, key in keys.items()}
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        spellings.setdefault(keys[text], []).append(text)
    for texts in spellings.values():
        if len(texts) > 1:
            note(f"The labels {listed(texts)} of {cells.name!r} were taken as one class.")
    if len(spellings) > min(MOST_CLASSES, max(MOST_NUMBERED_CLASSES, len(cells.index) / 2)):
        raise GlassfoldError(
            f"The target {cells.name!r} has {len(spellings):,} different labels in "
            f"{counted(len(cells.index), 'row')}: too many to be classes. Check that it is the "
            "column to predict, or merge rare labels."
        )
    order = sort_labels(spellings)
    whole = {key: key for key in order if re.fullmatch(r"-?\d+", key)}  # "2.0" is named 2
    classes = classes_of(cells.name, [whole.get(key, spellings[key][0]) for key in order])
    if cells.typed is None:
        return classes
    typed_labels = dict(zip(cells.texts(), cells.typed.astype(object), strict=True))
    typed = tuple(np.asarray(typed_labels[spellings[key][0]]).tolist() for key in order)
    can_be_saved = all(isinstance(label, int | float | str) for label in typed)
    return replace(classes, typed=typed) if can_be_saved else classes


def classes_of(name: str, labels: list[str]) -> Classes:
    if len(labels) < 2:
        raise GlassfoldError(
            f"The target {name!r} has only one class, {listed(labels)}, so there is nothing to "
            "tell apart. Training needs examples of at least two."
        )
    return Classes(name, tuple(labels))


def sort_labels(labels: Iterable[str]) -> list[str]:
    """Return the distinct labels in order: numbers by value, and then words alphabetically."""

    def size(label: str) -> float:
        return float(label) if re.fullmatch(r"-?\d+(\.\d+)?", label) else np.inf

    return sorted(sorted(set(labels)), key=size)


def label_cells(labels: np.ndarray | Sequence[str], source: str) -> Cells:
    """Wrap labels that come from outside a table as a column."""
    return Cells.of("label", [str(label) for label in labels], source)
