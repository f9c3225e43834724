"""The task of a language model: to continue each row's prompt."""

from dataclasses import dataclass
from typing import final

from glassfold.core.term import Network
from glassfold.data.kinds import Data
from glassfold.data.readers.tables import Table, as_column, read_table
from glassfold.errors import GlassfoldError
from glassfold.tasks.features import FeatureValues, lengths
from glassfold.tasks.language.prompts import Prompt, Prompts
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.protocol import Examples, Task
from glassfold.tasks.subject import Subject


@final
@dataclass(frozen=True)
class NextToken:
    """Describes what a language model predicts."""

    outputs: int
    name = "continuation"

    def describe(self) -> str:
        return f"the next token, one of {self.outputs:,}"


@final
@dataclass(frozen=True)
class LanguageTask(Task):
    """Continues texts with a network that gives the logits of the token after each token."""

    name = "language"
    reads_tables = True
    proof_advice = (
        "A language model is also too deep for useful bounds, so its predictions can be "
        "explained, but not proved."
    )

    target: NextToken
    column: str
    prompts: Prompts
    repetition_penalty: float = 1.0

    @property
    def title(self) -> str:
        return "a language model"

    @property
    def default_depth(self) -> int:
        return 1

    def describe_inputs(self) -> list[tuple[str, str]]:
        kind = "a message in a chat" if self.prompts.is_chat else "a text to continue"
        return [(self.column, f"{kind}, of up to {self.prompts.longest:,} tokens")]

    def read(self, data: Data) -> Table:
        return read_table(as_column(data, self.column))

    def texts(self, table: Table, column: str | None = None) -> list[str]:
        """Return each row's text in a column, by default the prompts'.

        A text from Python keeps the spaces at its ends, which a file's cell loses.
        """
        table.require([column or self.column])
        cells = table.column(column or self.column)
        if cells.typed is None:
            return list(cells.texts())
        pairs = zip(cells.typed, cells.texts(), strict=True)
        return [cell if isinstance(cell, str) else text for cell, text in pairs]

    def encode(self, table: Table, column: str | None = None) -> list[Prompt]:
        """Return each row's prompt, or raise an error if one is too long."""
        rows = zip(table.index, self.texts(table, column), strict=True)
        return [self.prompts.encode(text, f"Row {row} of {table.source}") for row, text in rows]

    def unlabelled_examples(self, data: Data) -> Examples:
        table = self.read(data)
        return Examples([each.tokens for each in self.encode(table)], None, table.index.to_numpy())

    def examples(self, data: Data) -> Examples:
        raise NotImplementedError

    def features(self, examples: Examples, data: Data) -> list[FeatureValues]:
        return [lengths("tokens", examples.xs)]

    def predict(self, net: Network, data: Data) -> Predictions:
        raise NotImplementedError

    def subject(self, net: Network, data: Data) -> Subject:
        raise GlassfoldError(self.proof_advice)
