"""The similarity of two texts, each of which one encoder turns into an embedding."""

from dataclasses import dataclass
from typing import Any, final

import numpy as np

from glassfold.core.composition import in_series, named
from glassfold.core.recursion import cache_per_network
from glassfold.core.term import Architecture, Network, Term
from glassfold.core.types import Type
from glassfold.core.values import Value
from glassfold.core.wiring import graph
from glassfold.data.kinds import Data
from glassfold.data.readers.tables import Table
from glassfold.data.schema.word_spans import NO_WORD
from glassfold.drawing.pictures import Passage, Passages
from glassfold.formats.pretrained.parts import unit_length
from glassfold.layers.shapes import concat
from glassfold.ndarrays import Floats
from glassfold.tasks import baselines
from glassfold.tasks.features import FeatureValues, lengths
from glassfold.tasks.pretrained.metrics import correlations
from glassfold.tasks.pretrained.pairs import EACH_BLANKED
from glassfold.tasks.pretrained.readouts import Readout, dot, layers_of, readout_subject
from glassfold.tasks.pretrained.text import ScoresRows
from glassfold.tasks.pretrained.tokenized import TwoTextTask
from glassfold.tasks.protocol import Examples
from glassfold.tasks.subject import Subject, made_once, take_rows


def comparing(embed: Network, function: str) -> Network:
    """Return the network from two texts to the "cosine" or the "dot" product of their embeddings.

    Each layer of `embed` is stored once, and is applied to both texts.
    """

    def on_both(shared: Term) -> Architecture:
        return graph(lambda first, second: (shared(first), shared(second)))

    layers: list[Term] = [*layers_of(embed), *[graph(unit_length)] * (function == "cosine")]
    encoder = named("encoder", in_series(*map(on_both, layers)))
    return (encoder >> named(function, dot)).init((embed.dom, embed.dom))


@cache_per_network
def _embeddings(net: Network) -> Network:
    """Return the network that gives the two embeddings end to end."""
    return (net[:-1] >> concat).init()


@final
@dataclass(frozen=True)
class SimilarityTask(TwoTextTask, ScoresRows):
    """Gives the similarity of two texts. The network's input is the tokens of each."""

    def rivals(self, dom: Type, train: Examples, validation: Examples) -> dict[str, Network]:
        return baselines.trivial(self.target, dom, train.ys)

    def score(
        self, answers: Any, ys: Any, main_only: bool = False, weights: Floats | None = None
    ) -> dict[str, float]:
        """People rate similarity on scales of their own, so only correlations mean anything."""
        return correlations(answers, ys)

    def features(self, examples: Examples, data: Data) -> list[FeatureValues]:
        pairs = zip(self.columns, examples.xs, strict=True)
        return [lengths(f"tokens of {column}", xs) for column, xs in pairs]

    def subject(self, net: Network, data: Data) -> Subject:
        """Prepare to explain each text against the other as it is, with half of the weight each.

        Two blank texts are alike, so a baseline of both blanked would have a cosine near 1.
        """
        table, embeddings = self.read(data), _embeddings(net)
        xs, columns = self._encode(table), self._texts(table)
        meaning = f"the {net[-1].label} similarity of {self.column} and {self.second}"

        def readout(row: int, vectors: Floats) -> Readout:
            both = [self.pieces.whole_words(texts[row], self.pieces.room) for texts in columns]
            first, second = map(self.pieces.template.owners, both)
            groups = first, np.where(second == NO_WORD, NO_WORD, second + len(both[0].spans))
            pairs = zip(self.columns, both, strict=True)
            picture = Passages([Passage(name, found.text, found.spans) for name, found in pairs])
            others = np.roll(vectors, len(vectors) // 2)
            return Readout((xs[0][row], xs[1][row]), groups, others / 2, picture, meaning)

        @made_once
        def readouts(rows: list[int]) -> list[Readout]:
            return [
                *map(readout, rows, np.asarray(embeddings.batch(take_rows(xs, np.array(rows)))))
            ]

        return readout_subject(embeddings, table, readouts, meaning, EACH_BLANKED)

    def _encode(self, table: Table) -> Value:
        return tuple(self._cut_tokens(table, texts) for texts in self._texts(table))
