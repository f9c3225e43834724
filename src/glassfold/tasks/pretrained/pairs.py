"""Pairs of texts that a model reads as one input, as a cross-encoder does."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, final

import numpy as np

from glassfold.attribution.blends import ABSENT
from glassfold.core.term import Network
from glassfold.core.types import Type, atoms
from glassfold.core.values import Value
from glassfold.core.wiring import graph
from glassfold.data.kinds import Data
from glassfold.data.readers.tables import Table
from glassfold.data.schema.targets import Quantity
from glassfold.data.schema.templates import share_room
from glassfold.data.schema.word_spans import NO_WORD, WordSpans
from glassfold.drawing.pictures import Passage, Passages
from glassfold.formats.pretrained import peers
from glassfold.formats.pretrained.checkpoint import Checkpoint
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks import baselines
from glassfold.tasks.features import FeatureValues, lengths
from glassfold.tasks.pretrained import heads
from glassfold.tasks.pretrained.metrics import correlations
from glassfold.tasks.pretrained.text import ScoresRows
from glassfold.tasks.pretrained.tokenized import TwoTextTask, tally_rows
from glassfold.tasks.protocol import Examples
from glassfold.tasks.subject import Subject, made_once

EACH_BLANKED = "the average of the two pairs in which one text has every word blanked out"


@dataclass(frozen=True)
class JoinedTask(TwoTextTask):
    """A task whose network reads two texts joined into one sequence of tokens."""

    has_types: bool = False  # whether it also takes a sequence of the tokens' types

    @classmethod
    def of(cls, checkpoint: Checkpoint, net: Network, target: Any, columns: Sequence[str]) -> Self:
        task = super().of(checkpoint, net, target, columns)
        return replace(task, has_types=isinstance(net.dom, tuple))

    def _joined(self, first: Sequence[int], second: Sequence[int]) -> Value:
        template = self.pieces.pair_template
        tokens = template.fill(first, second)
        return (tokens, template.fill_types(first, second)) if self.has_types else tokens

    def _groups(self, first: WordSpans, second: WordSpans) -> Value:
        """Return the word of each entry of the input. A baseline keeps the tokens' types."""
        owners = self.pieces.pair_template.owners(first, second)
        return (owners, np.full_like(owners, NO_WORD)) if self.has_types else owners

    def _kept(self, first: Sequence[int], second: Sequence[int]) -> tuple[int, int]:
        room = max(0, self.pieces.longest - self.pieces.pair_template.marks)
        return share_room(len(first), len(second), room)

    def _cut_pairs(self, *columns: Sequence[str]) -> tuple[list[Value], int]:
        """Return the input for each pair of texts, and how many of them had to be cut."""
        xs, cut = [], 0
        for first, second in zip(*map(self.pieces.leading_tokens, columns), strict=True):
            kept = self._kept(first, second)
            xs.append(self._joined(first[: kept[0]], second[: kept[1]]))
            cut += kept != (len(first), len(second))
        return xs, cut

    def _samples(self, *columns: list[str]) -> tuple[Sequence[Any], Sequence[Any]]:
        pairs = [*peers.made_up_pairs(self.pieces.longest), *zip(*columns, strict=True)]
        return pairs, self._cut_pairs(*zip(*pairs, strict=True))[0]


@final
@dataclass(frozen=True)
class PairTask(JoinedTask, ScoresRows):
    """Predicts a class or a number from a pair of texts."""

    def rivals(self, dom: Type, train: Examples, validation: Examples) -> dict[str, Network]:
        """Fit the constant baseline, and a bag of the words of both texts."""
        parts = (replace(part, xs=_tokens(part.xs)) for part in (train, validation))
        nets = baselines.word_baselines(self.target, next(atoms(dom)), *parts)
        tokens = graph(lambda x: next(atoms(x)))
        return {name: (tokens >> net).init(dom) for name, net in nets.items()}

    def score(
        self, answers: Any, ys: Any, main_only: bool = False, weights: Floats | None = None
    ) -> dict[str, float]:
        """A pair's number is mostly used to rank, so the rank correlation comes first."""
        usual = super().score(answers, ys, main_only, weights)
        return correlations(answers, ys) | usual if isinstance(self.target, Quantity) else usual

    def features(self, examples: Examples, data: Data) -> list[FeatureValues]:
        return [lengths("tokens", _tokens(examples.xs))]

    def subject(self, net: Network, data: Data) -> Subject:
        """Prepare to explain each text beside the other as it is, with half of the weight each.

        Two blank texts match, so a baseline of both blanked would score as a relevant pair.
        """
        table = self.read(data)
        xs, columns = self._encode(table), self._texts(table)
        words = made_once(lambda rows: (self._words([c[row] for c in columns]) for row in rows))

        def picture(row: int) -> Passages:
            both = zip(self.columns, *words([row]), strict=True)
            return Passages([Passage(name, found.text, found.spans) for name, found in both])

        def blanked(rows: Ints) -> list[Value]:
            tokens = [(first.tokens, second.tokens) for first, second in words(rows)]
            return [
                [self._joined([ABSENT] * len(first), second) for first, second in tokens],
                [self._joined(first, [ABSENT] * len(second)) for first, second in tokens],
            ]

        return Subject(
            heads.outputs_to_explain(self.target, net),
            table.index.to_numpy(),
            lambda rows: ([xs[row] for row in rows], [self._groups(*two) for two in words(rows)]),
            picture,
            EACH_BLANKED,
            own_baselines=blanked,
        )

    def describe_inputs(self) -> list[tuple[str, str]]:
        read = f"text; of the two together, up to {self.pieces.longest:,} tokens are read"
        return [(column, read) for column in self.columns]

    def _words(self, texts: list[str]) -> list[WordSpans]:
        kept = self._kept(*self.pieces.leading_tokens(texts))
        return [*map(self.pieces.whole_words, texts, kept)]

    def _encode(self, table: Table) -> list[Value]:
        xs, cut = self._cut_pairs(*self._texts(table))
        which = (
            f"of over {self.pieces.longest:,} tokens, in which the longer text's end is not read"
        )
        tally_rows(table, cut, "pair", which)
        return xs


def _tokens(xs: list[Value]) -> list[Value]:
    return [next(atoms(x)) for x in xs]
