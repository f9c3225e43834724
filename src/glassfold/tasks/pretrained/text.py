"""The text task, for a model that brings its own tokenizer and gives one answer for each text."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import final

import numpy as np
from numpy.typing import NDArray

from glassfold.core.term import Network
from glassfold.core.types import Type
from glassfold.data.kinds import Data
from glassfold.data.readers.tables import Table, read_parts
from glassfold.drawing.pictures import Words
from glassfold.tasks import baselines, outputs
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.pretrained import heads
from glassfold.tasks.pretrained.tokenized import TokenizedTask
from glassfold.tasks.protocol import Examples
from glassfold.tasks.subject import Subject, take_rows


class ScoresRows(TokenizedTask):
    """A task whose network gives the classes, the number or the embedding of a whole row."""

    def examples(self, data: Data) -> Examples:
        heads.require_target(self.target)
        return super().examples(data)

    def predict_in_parts(self, net: Network, data: Data) -> Iterator[Predictions]:
        for table in read_parts(self._as_table(data)):
            ys = outputs.check_finite(net.batch(self._encode(table)), first_row=table.index[0])
            yield heads.predictions(self.target, ys)


@final
@dataclass(frozen=True)
class PretrainedTextTask(ScoresRows):
    """Predicts from one text, or embeds it."""

    def rivals(self, dom: Type, train: Examples, validation: Examples) -> dict[str, Network]:
        return baselines.word_baselines(self.target, dom, train, validation)

    def subject(self, net: Network, data: Data) -> Subject:
        table = self.read(data)
        xs, (texts,) = self._encode(table), self._texts(table)
        return Subject(
            heads.outputs_to_explain(self.target, net),
            table.index.to_numpy(),
            lambda rows: (take_rows(xs, rows), [self.pieces.words(texts[row])[1] for row in rows]),
            lambda row: Words(self.pieces.words(texts[row])[0]),
            "the same text with every word blanked out",
        )

    def _encode(self, table: Table) -> list[NDArray[np.int32]]:
        return self._cut_tokens(table, *self._texts(table))
