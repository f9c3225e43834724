"""Presents a file's rows in the one form that explanation and verification take for any task."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, final

import numpy as np

from glassfold.core.term import Network
from glassfold.core.values import Value
from glassfold.data.schema.targets import Classes
from glassfold.drawing.pictures import Picture
from glassfold.errors import GlassfoldError, counted, whole_number
from glassfold.ndarrays import Floats, Ints

if TYPE_CHECKING:
    from glassfold.attribution.tree_stages import TreeStages

_EMBEDDED_AT_ONCE = 2048

T = TypeVar("T")


@final
@dataclass(frozen=True)
class Outputs:
    """The outputs to be explained: a network that gives them, and a description of each."""

    net: Network
    meanings: Sequence[str] | None  # None if they have only indices, and () for an embedding
    labels: Classes | None = None  # the Classes, if a user may choose among them
    origin: float = 0.0  # what the network's numbers leave out
    default: int | None = None  # None for the largest
    spread: float = np.inf  # the standard deviation of a numeric target in training

    @property
    def is_embedding(self) -> bool:
        return self.meanings == ()


class Adjusted(NamedTuple):
    """Rows' scores, once the steps that keep a model's claims are allowed for."""

    scores: Floats  # rows × features, which the steps follow
    change: Floats  # what the steps together add to each row's output
    deciding: Ints  # the place in `scores` of the rule that decides each row, or −1


class Explained(NamedTuple):
    """Rows' scores, with the outputs that they explain."""

    scores: Floats  # as in `Adjusted`
    chosen: Ints  # the index of each row's explained output
    output: Floats
    baseline_output: Floats
    residual: Floats
    deciding: Ints


class UsualScores(NamedTuple):
    """A quick way to the default method's scores, with no JAX."""

    explain: Callable[[Ints, int | None], Explained]  # of positions, and an output or the largest
    trees: "Callable[[], TreeStages | None]"  # if some of the scores come from leaves
    against: "Callable[[list[Value]], UsualScores]"  # other backgrounds, for each part of a blend
    at_once: int  # the rows that are best scored together


class Stepped(NamedTuple):
    """A network that is a base and then some named steps, each of which adjusts its output."""

    base: "Subject"
    names: Sequence[str]
    adjust: Callable[[Ints, Ints, Floats], Adjusted]  # of positions, outputs and the base's scores


@final
@dataclass(frozen=True)
class Subject:
    """The rows of a data file, prepared to be explained or verified.

    It has their network inputs, the baseline input that attributions are measured from, and how to
    display each row.
    """

    outputs: Outputs
    keys: np.ndarray  # each row's id, as in `Examples.keys`
    inputs: Callable[[np.ndarray], tuple[Value, Value]]  # positions to xs and groups
    picture: Callable[[int], Picture]
    baseline: str
    background: Value = None  # None for absent tokens
    # If every row has the same features. It is a function if it must read all the rows.
    overall: Picture | Callable[[], Picture] | None = None
    unusable: Callable[[int], str | None] = lambda position: None  # why a row has no input
    substitutes: Callable[[int], list[str]] | None = None  # what was used for each cell of a row
    ids: Callable[[int], dict[str, Any]] = lambda position: {}  # by column, what names a row
    written: Callable[[int], dict[str, Any]] = lambda position: {}  # a row, as `predict` reads it
    # The same subject from the network's embeddings onward. There one baseline can stand for all
    # the training rows, so an explanation takes one pass.
    embedded: "Subject | None" = None
    blend: "tuple[Subject, Subject] | None" = None  # a network and trees, whose outputs add up
    stepped: Stepped | None = None
    usual: UsualScores | None = None
    is_additive: bool = False  # then what it learnt lies in the embeddings, and not after them
    at_once: int | None = None  # the most inputs to make at a time, if they are large
    # By position, if each row has its own: one batch of baselines, or several to average over.
    own_baselines: Callable[[Ints], list[Value]] | None = None
    originals: Callable[[Ints], Ints] | None = None  # for each entry, the one that it is a copy of
    rows_before: int = 0  # in the file, if these are only a part of it
    most_proved: int | None = None  # a cap on the rows that a report proves, if each is slow
    meaning: Callable[[int], str] | None = None  # by position, if each row has its own output
    choose: "Callable[[str], Subject] | None" = None  # the subject for an output named in words

    def in_parts(self, positions: Ints) -> list[Ints]:
        most = self.at_once if self.embedded is None else _EMBEDDED_AT_ONCE
        return np.split(positions, range(most, len(positions), most) if most else [])

    def position_of(self, row: int) -> int:
        positions_of(row, self.rows_before + len(self.keys))
        position = int(row) - self.rows_before - 1
        if reason := self.unusable(position):
            raise GlassfoldError(f"Row {row} cannot be used: {reason}.")
        return position

    def usable(self) -> np.ndarray:
        reasons = list(map(self.unusable, range(len(self.keys))))
        if all(reasons):
            raise GlassfoldError(f"No row can be used. The last one cannot, because {reasons[-1]}.")
        return np.flatnonzero([reason is None for reason in reasons])


def positions_of(row: int | None, count: int) -> Ints:
    """Return the 0-based index of `row` (counted from 1) in an array, or all indices for None."""
    if row is not None and whole_number("The row", row) > count:
        raise GlassfoldError(f"There is no row {row}: the data has {counted(count, 'row')}.")
    return np.arange(count) if row is None else np.array([row - 1])


def sample_positions(count: int, most: int) -> Ints:
    return np.sort(np.random.default_rng(0).permutation(count)[:most])


def made_once(make: Callable[[list[int]], Iterable[T]]) -> Callable[[Collection[int]], list[T]]:
    """Wrap a function from positions to an item for each, so that it makes each item only once."""
    made: dict[int, T] = {}

    def items(positions: Collection[int]) -> list[T]:
        if new := [position for position in dict.fromkeys(positions) if position not in made]:
            made.update(zip(new, make(new), strict=True))
        return [made[position] for position in positions]

    return items


def take_rows(values: Value, positions: Ints) -> Value:
    """Select rows of a list, an array, or a tuple of these."""
    if isinstance(values, tuple):
        return tuple(take_rows(part, positions) for part in values)
    if isinstance(values, list):
        return [values[position] for position in positions]
    return None if values is None else values[positions]
