"""The text task: predict one column from the words of another."""

from dataclasses import dataclass
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from glassfold.core.term import Network
from glassfold.core.types import Seq, Token
from glassfold.core.wiring import graph
from glassfold.data.kinds import Data
from glassfold.data.notes import tally
from glassfold.data.readers.tables import Table, read_table
from glassfold.data.schema.words import UNKNOWN, Vocabulary, with_stems_and_pairs, words_of
from glassfold.drawing.pictures import Words
from glassfold.errors import GlassfoldError, counted
from glassfold.layers.schemes import map_
from glassfold.layers.shapes import reduce
from glassfold.tasks import baselines, outputs
from glassfold.tasks.architectures import chosen_network
from glassfold.tasks.deployment import Deployment
from glassfold.tasks.options import Options
from glassfold.tasks.protocol import Setup
from glassfold.tasks.rows import RowByRow, three_parts
from glassfold.tasks.spaces.space import Space
from glassfold.tasks.subject import Subject, picked, positions_of
from glassfold.tasks.text.networks import RECIPE, named_networks
from glassfold.tasks.text.space import substitutes_of, text_space
from glassfold.tasks.variation import Perturbation, Variation


@final
@dataclass(frozen=True)
class TextTask(RowByRow):
    """The network's input is a sequence of tokens, one for each word or mark."""

    name = "text"
    reads_tables = swaps_words = True

    column: str
    vocabulary: Vocabulary
    is_bag: bool  # a bag has no order, so it gets tokens for stems and for pairs of words too

    @classmethod
    def set_up(cls, data: Data, options: Options) -> Setup:
        if options.text is None:
            raise GlassfoldError("The text task needs the name of the text column.")
        target, *tables = three_parts(data, options)
        cells = tables[0].column(options.text)
        if cells.name == target.name:
            raise GlassfoldError("The target and the text must be different columns.")
        is_bag = options.net is None or (isinstance(options.net, str) and options.net == "bag")
        vocabulary = Vocabulary.of(_pieces(text, is_bag) for text in cells.texts())
        task = cls(target, cells.name, vocabulary, is_bag)
        if not task.vocabulary.words:
            raise GlassfoldError(f"The text column {cells.name!r} is empty in every training row.")
        head = chosen_network(options.net, named_networks(), target.outputs, cls.name)
        train, validation, test = map(task._examples, tables)
        dom = Seq(Token(task.vocabulary.size))
        weights, bias = baselines.bag_of_words(
            target, task.vocabulary.size, (train.xs, train.ys), (validation.xs, validation.ys)
        )
        bag = (map_(weights) >> reduce("sum") >> graph(lambda total: total + bias)).init(dom)
        rivals = baselines.trivial(target, dom, train.ys) | {
            "linear": outputs.in_units(target, bag)
        }
        net = head.init(dom, seed=options.seed)
        return Setup(task, train, validation, test, {head.name: net}, RECIPE, rivals)

    def subject(self, net: Network, data: Data) -> Subject:
        table = read_table(data)
        xs, words = self._encode(table), list(map(words_of, table.column(self.column).texts()))
        groups = [self._groups(len(text)) for text in words]
        return Subject(
            outputs.explained(self.target, net),
            table.index.to_numpy(),
            lambda rows: picked((xs, groups), rows),
            lambda row: Words(words[row]),
            "the same text with every word blanked out",
        )

    def substituted(self, data: Data, row: int | None, vary: Any) -> dict[int, Space | None]:
        table, substitutes = read_table(data), substitutes_of(vary, self.column)
        table.require([self.column])
        table, how = table.rows(positions_of(row, len(table))), (self.vocabulary, self.is_bag)
        texts = zip(table.index, map(words_of, table.column(self.column).texts()), strict=True)
        return {
            number: text_space(self.column, words, number, substitutes, *how)
            if any(len(substitutes.get(word, ())) > 1 for word in words)
            else None
            for number, words in texts
        }

    def perturbation(self, variation: Variation) -> Perturbation:
        raise GlassfoldError(
            "Words cannot move by an amount. To verify a text model, list substitutions in a file, "
            "and give that as --vary FILE."
        )

    def _groups(self, count: int) -> np.ndarray:
        """The feature of each token: its word, or past the words, its pair."""
        if not self.is_bag:
            return np.arange(count)
        return np.array(
            [g for i in range(count) for g in [i, i, count + i - 1][: 2 + (i > 0)]], int
        )

    def deployment(self, net: Network) -> Deployment:
        metadata = {"vocabulary": [None, *self.vocabulary.words], "stems_and_pairs": self.is_bag}
        return Deployment(net, metadata, self.target)

    def inputs(self) -> list[tuple[str, str]]:
        return [(self.column, f"text, with {counted(len(self.vocabulary.words), 'known token')}")]

    def _encode(self, table: Table) -> list[NDArray[np.int32]]:
        table.require([self.column])
        cells = table.column(self.column)
        texts = [self.vocabulary.encode(_pieces(text, self.is_bag)) for text in cells.texts()]
        blind = np.array([not np.any(tokens != UNKNOWN) for tokens in texts])
        if blind.any():
            source, example = table.source, cells.example(blind)
            what = f"no word known from training, such as {example}"
            tally("blind", blind.sum(), lambda n: f"{source} has {counted(n, 'text')} with {what}.")
        return texts


def _pieces(text: str, is_bag: bool) -> list[str]:
    return with_stems_and_pairs(words_of(text)) if is_bag else words_of(text)
