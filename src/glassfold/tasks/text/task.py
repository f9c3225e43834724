"""The text task: predict one column from the words of another."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from glassfold.core.term import Network
from glassfold.core.types import Seq, Token
from glassfold.core.values import Value
from glassfold.data.kinds import Data
from glassfold.data.notes import tally
from glassfold.data.readers.tables import Table, as_column, read_table
from glassfold.data.schema.words import UNKNOWN, Vocabulary, add_stems_and_bigrams, split_words
from glassfold.drawing.pictures import Words
from glassfold.errors import GlassfoldError, counted
from glassfold.tasks import baselines, outputs
from glassfold.tasks.architectures import resolve_network
from glassfold.tasks.capabilities import SwapsWords
from glassfold.tasks.deployment import Deployment
from glassfold.tasks.features import FeatureValues, lengths
from glassfold.tasks.options import Options
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.protocol import Examples, Setup
from glassfold.tasks.rows import RowByRow, rows_of, split_table
from glassfold.tasks.spaces.space import Space
from glassfold.tasks.subject import Subject, positions_of, take_rows
from glassfold.tasks.text.networks import MOST_ATTENDED, RECIPE, named_networks
from glassfold.tasks.text.space import substitutes_of, text_space


@final
@dataclass(frozen=True)
class TextTask(RowByRow, SwapsWords):
    """Predicts from a text. The network's input is a token for each word or punctuation mark."""

    name = "text"
    reads_tables = True
    proof_advice = (
        "To verify a text model, list substitutions in a file, and give that as --vary FILE."
    )

    column: str
    vocabulary: Vocabulary
    is_bag: bool  # a bag has no order, so it gets tokens for stems and for pairs of words too
    longest: int | None = None  # the most words that are read, since attention costs their square
    by_cluster: bool = False  # whether scripts without spaces, such as Thai, are cut up
    # Whether rows are told apart by their words. By their tokens, as in older files, all rare words
    # would be alike.
    identifies_by_words: bool = False

    @classmethod
    def set_up(cls, data: Data, options: Options) -> Setup:
        if options.text is None:
            raise GlassfoldError(
                "The text task needs the name of the text column. Give it with --text."
            )
        target, *tables = split_table(data, options)
        cells = tables[0].column(str(options.text))
        if cells.name == target.name:
            raise GlassfoldError(
                f"--target and --text must be different columns, but both are {cells.name!r}."
            )
        named = options.net if isinstance(options.net, str | None) else ""
        is_bag, attends = named in (None, "bag"), named == "transformer"
        longest = MOST_ATTENDED if attends else None
        task = cls(target, cells.name, Vocabulary(()), is_bag, longest, by_cluster=True)
        vocabulary = Vocabulary.of(map(task._pieces, cells.texts()))
        task = replace(task, vocabulary=vocabulary, identifies_by_words=True)
        if not any(map(task._words, cells.texts())):
            raise GlassfoldError(f"The text column {cells.name!r} is empty in every training row.")
        if not task.vocabulary.words:
            raise GlassfoldError(
                f"No word of column {cells.name!r} is in three training rows or more, and for "
                "privacy a model keeps no rarer word. Give more rows."
            )
        head = resolve_network(options.net, named_networks(), target.outputs, cls.name)
        train, validation, test = map(task._examples, tables)
        dom = Seq(Token(task.vocabulary.size))
        rivals = baselines.word_baselines(target, dom, train, validation)
        net = head.init(dom, seed=options.seed)
        return Setup(task, train, validation, test, {head.name: net}, RECIPE, rivals)

    def _examples(self, table: Table) -> Examples:
        return replace(super()._examples(table), context=list(table.column(self.column).texts()))

    def example_identity(self, examples: Examples) -> Value:
        if not self.identifies_by_words:
            return super().example_identity(examples)
        return [" ".join(self._words(text)) for text in examples.context], examples.ys

    def predict_in_parts(self, net: Network, data: Data) -> Iterator[Predictions]:
        return super().predict_in_parts(net, as_column(data, self.column))

    def read(self, data: Data) -> Data:
        return read_table(as_column(data, self.column))

    def features(self, examples: Examples, data: Data) -> list[FeatureValues]:
        texts = rows_of(examples, data).column(self.column).texts()
        return [lengths("words", map(self._words, texts))]

    def subject(self, net: Network, data: Data) -> Subject:
        table = read_table(as_column(data, self.column))
        xs, texts = self._encode(table), table.column(self.column).texts()

        def words(row: int) -> list[str]:
            return self._words(texts[row])[: self.longest]

        return Subject(
            outputs.explained(self.target, net),
            table.index.to_numpy(),
            lambda rows: (take_rows(xs, rows), [self._groups(len(xs[row])) for row in rows]),
            lambda row: Words(words(row)),
            "the same text with every word blanked out",
        )

    def substitution_spaces(
        self, data: Data, row: int | None, vary: Any
    ) -> dict[int, Space | None]:
        table, substitutes = (
            read_table(as_column(data, self.column)),
            substitutes_of(vary, self.column, self.by_cluster),
        )
        table.require([self.column])
        table, how = table.rows(positions_of(row, len(table))), (self.vocabulary, self.is_bag)
        read = (self._words(text) for text in table.column(self.column).texts())
        texts = zip(table.index, (words[: self.longest] for words in read), strict=True)
        return {
            number: text_space(self.column, words, number, substitutes, *how)
            if any(len(substitutes.get(word, ())) > 1 for word in words)
            else None
            for number, words in texts
        }

    def _groups(self, tokens: int) -> np.ndarray:
        """Return, for each token of a text, the word or bigram that gets the token's attribution.

        The text's words are numbered first, and its bigrams after them.
        """
        if not self.is_bag or not tokens:
            return np.arange(tokens)
        words = np.arange((tokens + 1) // 3)
        return np.delete(np.column_stack([words, words, len(words) + words - 1]), 2)

    def deployment(self, net: Network) -> Deployment:
        metadata = {"vocabulary": [None, *self.vocabulary.words], "stems_and_pairs": self.is_bag}
        return Deployment(net, metadata | {"by_cluster": self.by_cluster}, self.target)

    def describe_inputs(self) -> list[tuple[str, str]]:
        return [(self.column, f"text, with {counted(len(self.vocabulary.words), 'known token')}")]

    def _encode(self, table: Table) -> list[NDArray[np.int32]]:
        table.require([self.column])
        cells = table.column(self.column)
        texts = [self.vocabulary.encode(self._pieces(text)) for text in cells.texts()]
        blind = np.array([not (tokens != UNKNOWN).any() for tokens in texts])
        if blind.any():
            source, example = table.source, cells.example(blind)
            what = f"no word known from training, such as {example}"
            tally("blind", blind.sum(), lambda n: f"{source} has {counted(n, 'text')} with {what}.")
        if self.longest and (long := sum(len(tokens) > self.longest for tokens in texts)):
            cut = f"of over {self.longest:,} words, of which only the start is read"
            tally("long", long, lambda n: f"{table.source} has {counted(n, 'text')} {cut}.")
        return [tokens[: self.longest] for tokens in texts]

    def _words(self, text: str) -> list[str]:
        return split_words(text, self.by_cluster)

    def _pieces(self, text: str) -> list[str]:
        return add_stems_and_bigrams(self._words(text)) if self.is_bag else self._words(text)
