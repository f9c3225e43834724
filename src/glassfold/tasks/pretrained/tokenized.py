"""What the tasks of pretrained text models share: their columns, their tokenizer and its check."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from glassfold.core.term import Network
from glassfold.core.types import Type
from glassfold.data.kinds import Data
from glassfold.data.notes import tally
from glassfold.data.readers.cells import name_key
from glassfold.data.readers.tables import Table, as_column, read_table
from glassfold.data.schema.pieces import PretrainedTokenizer
from glassfold.data.schema.targets import Classes
from glassfold.errors import GlassfoldError, counted
from glassfold.formats.agreement import Agreement
from glassfold.formats.pretrained import peers
from glassfold.formats.pretrained.checkpoint import Checkpoint
from glassfold.formats.pretrained.families import import_text_model, reads_text, reporting_bad_files
from glassfold.formats.pretrained.inputs import read_token_limit, read_tokenizer
from glassfold.formats.pretrained.parts import Pretrained
from glassfold.layers.causal_transformer import context_length
from glassfold.tasks.deployment import Deployment
from glassfold.tasks.features import FeatureValues, lengths
from glassfold.tasks.options import Options, names_in
from glassfold.tasks.pretrained import heads
from glassfold.tasks.protocol import Examples, Setup
from glassfold.tasks.rows import RowByRow, split_table, texts_in

_LONGEST = 512  # tokens, if neither the network nor its tokenizer has a limit
_ONE_TEXT = (
    "The model reads one text for each row, and cannot score a pair of texts. For pairs, import it "
    "again with two columns: --text FIRST --text SECOND."
)


@dataclass(frozen=True)
class TokenizedTask(RowByRow):
    """The task of a model that brings its own tokenizer. Its input has the special tokens too."""

    name = "text"
    reads_tables = True
    proof_advice = (
        "A pretrained transformer is also too deep for useful bounds, so its predictions can be "
        "explained, but not proved."
    )

    column: str
    pieces: PretrainedTokenizer
    trims: bool = True  # whether a text from Python loses the spaces at its ends, as in a file

    @classmethod
    def of(cls, checkpoint: Checkpoint, net: Network, target: Any, columns: Sequence[str]) -> Self:
        limits = filter(None, [context_length(net), read_token_limit(checkpoint)])
        pieces = PretrainedTokenizer(read_tokenizer(checkpoint), min(limits, default=_LONGEST))
        return cls(target, columns[0], pieces)

    @classmethod
    def set_up(cls, data: Data, options: Options) -> Setup:
        heads.check_options(options)
        target, *tables = split_table(data, options)
        columns = [tables[0].column(name).name for name in names_in(options.text)]
        if target.name in columns:
            raise GlassfoldError(
                f"--target and --text must be different columns, but both are {target.name!r}."
            )
        with reporting_bad_files(checkpoint := Checkpoint.at(str(options.net))):
            if not reads_text(checkpoint):
                raise GlassfoldError(
                    f"{checkpoint.name} reads pictures, and not text. Give --net a pretrained "
                    "text model."
                )
            model = import_text_model(checkpoint)
            model = model.for_pairs() if len(columns) == 2 else model
            task = cls.of(checkpoint, model.encoder, target, columns)
        if model.unknown_settings:
            task.check(model, tables[0])
        train, validation, test = map(task._examples, tables)
        features = (model.encoder >> model.pool).init()
        learn = functools.partial(
            heads.train_new_head, task, features, (train, validation), options
        )
        rivals = task.rivals(features.dom, train, validation)
        return Setup(task, train, validation, test, {}, heads.FINE_TUNING, rivals, learn)

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,)

    @property
    def default_depth(self) -> int:
        return 1

    def check(self, model: Pretrained, data: Data | None) -> Agreement:
        """Check that the imported model agrees with the original library's, on sample texts.

        They are synthetic texts, and those of `data` if it is given.
        """
        if not self.pieces.described:
            return peers.check_texts(model, None)
        texts = [[] for _ in self.columns] if data is None else self._texts(self.read(data))
        capacity = context_length(model.encoder) or self.pieces.longest
        return peers.check_texts(model, peers.Tokenized(*self._samples(*texts), capacity))

    def _samples(self, *columns: list[str]) -> tuple[Sequence[Any], Sequence[Any]]:
        """Return made-up texts and then the given ones, and the encoder's input for each."""
        texts = sum(columns, peers.made_up_texts(self.pieces.longest))
        return texts, self.pieces.encode(texts)[0]

    def rivals(self, dom: Type, train: Examples, validation: Examples) -> dict[str, Network]:
        """Fit the baselines that are networks."""
        return {}

    def read(self, data: Data) -> Table:
        return read_table(self._as_table(data))

    def _examples(self, table: Table) -> Examples:
        cells = table.column(self.target.name)
        encode = (
            self.target.encode_allowing_indices
            if isinstance(self.target, Classes)
            else self.target.encode
        )
        return Examples(self._encode(table), encode(cells), table.index.to_numpy())

    def features(self, examples: Examples, data: Data) -> list[FeatureValues]:
        return [lengths("tokens", examples.xs)]

    def deployment(self, net: Network) -> Deployment:
        metadata = {"tokenizer": self.pieces.described, "longest": self.pieces.longest}
        return replace(super().deployment(net), metadata=metadata)

    def describe_inputs(self) -> list[tuple[str, str]]:
        read = f"text, of which up to {self.pieces.longest:,} tokens are read"
        return [(column, read) for column in self.columns]

    def _as_table(self, data: Data) -> Data:
        return as_column(data, self.column)

    def _texts(self, table: Table) -> list[list[str]]:
        """Return the texts of each column."""
        table.require([*self.columns])
        if self.columns == ("text",) and table.matches("text_pair"):
            raise GlassfoldError(f"{table.source} has a column text_pair. {_ONE_TEXT}")
        return [texts_in(table, each, self.trims, self._advice_on_lists) for each in self.columns]

    @property
    def _advice_on_lists(self) -> str:
        return _ONE_TEXT

    def _cut_tokens(self, table: Table, texts: Sequence[str]) -> list[NDArray[np.int32]]:
        """Tokenize texts, each as a whole input, and say how many had to be cut."""
        xs, are_long = self.pieces.encode(texts)
        where = f"of over {self.pieces.longest:,} tokens, of which only the start is read"
        tally_rows(table, sum(are_long), "text", where)
        return xs


@dataclass(frozen=True)
class TwoTextTask(TokenizedTask):
    """The task of a pretrained model that reads two columns of text."""

    second: str = "text_pair"

    @classmethod
    def of(cls, checkpoint: Checkpoint, net: Network, target: Any, columns: Sequence[str]) -> Self:
        if name_key(columns[0]) == name_key(columns[1]):
            raise GlassfoldError(
                f"The two texts must be different columns, but both are {columns[0]!r}."
            )
        return replace(super().of(checkpoint, net, target, columns), second=columns[1])

    @property
    def columns(self) -> tuple[str, ...]:
        return self.column, self.second

    def _as_table(self, data: Data) -> Data:
        """Convert a list of pairs of texts to a table. Leave anything else as it is."""
        data = data.tolist() if isinstance(data, np.ndarray) else data
        if (rows := as_column(data, "")) is data:
            return data
        assert isinstance(rows, pd.DataFrame)
        for number, row in enumerate(rows[""], 1):
            if not isinstance(row, tuple | list | np.ndarray) or len(row) != 2:
                raise GlassfoldError(
                    f"The model reads two texts for each row, but row {number} is not a pair. Give "
                    f"a list of ({self.column}, {self.second}), or a table with those columns."
                )
        return pd.DataFrame([*map(list, rows[""])], rows.index, [*self.columns], dtype=object)

    def _texts(self, table: Table) -> list[list[str]]:
        texts = super()._texts(table)
        for column, own in zip(self.columns, texts, strict=True):
            tally_rows(table, sum(not text.strip() for text in own), "row", f"with no {column!r}")
        return texts

    @property
    def _advice_on_lists(self) -> str:
        return ""


def tally_rows(table: Table, count: int, noun: str, which: str) -> None:
    """Note that the table has so many of something, if it has any."""
    if count:
        tally((noun, which), count, lambda n: f"{table.source} has {counted(n, noun)} {which}.")
