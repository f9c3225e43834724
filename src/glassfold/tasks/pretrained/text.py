"""The text task, for a model that brings its own tokenizer."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, final

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from glassfold.core.primitives.routing import Positions
from glassfold.core.recursion import nodes
from glassfold.core.term import Network
from glassfold.data.kinds import Data
from glassfold.data.notes import tally
from glassfold.data.readers.tables import Table, as_column, read_parts, read_table
from glassfold.data.schema.pieces import PretrainedTokenizer
from glassfold.data.schema.targets import Classes
from glassfold.drawing.pictures import Words
from glassfold.errors import GlassfoldError, counted
from glassfold.formats.agreement import Agreement
from glassfold.formats.pretrained import peers
from glassfold.formats.pretrained.checkpoint import Checkpoint
from glassfold.formats.pretrained.families import import_text_model, reads_text, reporting_bad_files
from glassfold.formats.pretrained.inputs import read_token_limit, read_tokenizer
from glassfold.formats.pretrained.parts import Pretrained
from glassfold.tasks import baselines, outputs
from glassfold.tasks.deployment import Deployment
from glassfold.tasks.features import FeatureValues, lengths
from glassfold.tasks.options import Options
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.pretrained import heads
from glassfold.tasks.protocol import Examples, Setup
from glassfold.tasks.rows import RowByRow, split_table
from glassfold.tasks.subject import Subject, take_rows

_LONGEST = 512  # tokens, if neither the network nor its tokenizer has a limit
_ONE_TEXT = "The model reads one text for each row, and cannot score a pair of texts."


def _positions(net: Network) -> int | None:
    """Return the most tokens that a network's position embeddings allow, or None if it has none."""
    return min((node.count for _, node in nodes(net) if isinstance(node, Positions)), default=None)


@final
@dataclass(frozen=True)
class PretrainedTextTask(RowByRow):
    """The task of a pretrained text model, whose input is tokens, the special ones included."""

    name = "text"
    reads_tables = True
    proof_advice = (
        "A pretrained transformer is also too deep for useful bounds, so its predictions can be "
        "explained, but not proved."
    )

    column: str
    pieces: PretrainedTokenizer
    trims: bool = True  # whether a text from Python loses the spaces at its ends, as in a file

    @staticmethod
    def of(checkpoint: Checkpoint, net: Network, target: Any, column: str) -> "PretrainedTextTask":
        limits = filter(None, [_positions(net), read_token_limit(checkpoint)])
        pieces = PretrainedTokenizer(read_tokenizer(checkpoint), min(limits, default=_LONGEST))
        return PretrainedTextTask(target, column, pieces)

    def check(self, model: Pretrained, data: Data | None) -> Agreement:
        """Check that the imported model agrees with the original library's, on sample texts.

        They are synthetic texts, and those of `data` if it is given.
        """
        if not self.pieces.described:
            return peers.check_texts(model, None)
        texts = peers.made_up_texts(self.pieces.longest)
        texts += [] if data is None else self._texts(read_table(as_column(data, self.column)))
        capacity = _positions(model.encoder) or self.pieces.longest
        tokens, _ = self.pieces.encode(texts)
        return peers.check_texts(model, peers.Tokenized(texts, tokens, capacity))

    @classmethod
    def set_up(cls, data: Data, options: Options) -> Setup:
        heads.check_options(options)
        target, *tables = split_table(data, options)
        if (column := tables[0].column(str(options.text)).name) == target.name:
            raise GlassfoldError(
                f"--target and --text must be different columns, but both are {column!r}."
            )
        with reporting_bad_files(checkpoint := Checkpoint.at(str(options.net))):
            if not reads_text(checkpoint):
                raise GlassfoldError(
                    f"{checkpoint.name} reads pictures, and not text. Give --net a pretrained "
                    "text model."
                )
            model = import_text_model(checkpoint)
            task = cls.of(checkpoint, model.encoder, target, column)
        if model.unknown_settings:
            task.check(model, tables[0])
        train, validation, test = map(task._examples, tables)
        features = (model.encoder >> model.pool).init()
        learn = functools.partial(
            heads.train_new_head, task, features, (train, validation), options
        )
        rivals = baselines.word_baselines(target, features.dom, train, validation)
        return Setup(task, train, validation, test, {}, heads.FINE_TUNING, rivals, learn)

    def examples(self, data: Data) -> Examples:
        heads.require_target(self.target)
        return super().examples(data)

    def _examples(self, table: Table) -> Examples:
        cells = table.column(self.target.name)
        encode = (
            self.target.encode_allowing_indices
            if isinstance(self.target, Classes)
            else self.target.encode
        )
        return Examples(self._encode(table), encode(cells), table.index.to_numpy())

    def predict_in_parts(self, net: Network, data: Data) -> Iterator[Predictions]:
        for table in read_parts(as_column(data, self.column)):
            ys = outputs.check_finite(net.batch(self._encode(table)), first_row=table.index[0])
            yield heads.predictions(self.target, ys)

    def read(self, data: Data) -> Data:
        return read_table(as_column(data, self.column))

    def features(self, examples: Examples, data: Data) -> list[FeatureValues]:
        return [lengths("tokens", examples.xs)]

    def subject(self, net: Network, data: Data) -> Subject:
        table = read_table(as_column(data, self.column))
        xs, texts = self._encode(table), self._texts(table)
        return Subject(
            heads.outputs_to_explain(self.target, net),
            table.index.to_numpy(),
            lambda rows: (take_rows(xs, rows), [self.pieces.words(texts[row])[1] for row in rows]),
            lambda row: Words(self.pieces.words(texts[row])[0]),
            "the same text with every word blanked out",
        )

    def deployment(self, net: Network) -> Deployment:
        metadata = {"tokenizer": self.pieces.described, "longest": self.pieces.longest}
        return replace(super().deployment(net), metadata=metadata)

    def describe_inputs(self) -> list[tuple[str, str]]:
        return [(self.column, f"text, of which up to {self.pieces.longest:,} tokens are read")]

    @property
    def default_depth(self) -> int:
        return 1

    def _texts(self, table: Table) -> list[str]:
        """Return each row's text. A cell that holds a pair or a list of texts is an error."""
        table.require([self.column])
        if self.column == "text" and table.matches("text_pair"):
            raise GlassfoldError(f"{table.source} has a column text_pair. {_ONE_TEXT}")
        cells = table.column(self.column)
        if cells.typed is None:
            return list(cells.texts())
        for row, cell in cells.typed.items():
            if not pd.api.types.is_scalar(cell):
                raise GlassfoldError(
                    f"Row {row} of {table.source} holds a {type(cell).__name__} where a text "
                    f"should be. {_ONE_TEXT}"
                )
        pairs = zip(cells.typed, cells.texts(), strict=True)
        return [cell if isinstance(cell, str) and not self.trims else text for cell, text in pairs]

    def _encode(self, table: Table) -> list[NDArray[np.int32]]:
        xs, are_long = self.pieces.encode(self._texts(table))
        if any(are_long):
            where = f"of over {self.pieces.longest:,} tokens, of which only the start is read"
            tally(
                "long", sum(are_long), lambda n: f"{table.source} has {counted(n, 'text')} {where}."
            )
        return xs
