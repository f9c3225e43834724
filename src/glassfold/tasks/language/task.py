"""The task of a language model: to continue each row's prompt."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, final

import numpy as np
import pandas as pd

from glassfold.core.term import Network
from glassfold.data.kinds import Data
from glassfold.data.notes import note
from glassfold.data.readers.cells import name_key
from glassfold.data.readers.sources import is_path, read_lines
from glassfold.data.readers.tables import Table, as_column, read_table
from glassfold.decoding.decode import Sentence, decode
from glassfold.errors import GlassfoldError, counted, whole_number
from glassfold.tasks.capabilities import ContinuesTexts
from glassfold.tasks.deployment import Deployment
from glassfold.tasks.features import FeatureValues, lengths
from glassfold.tasks.language import perplexity
from glassfold.tasks.language.prompts import Prompt, Prompts
from glassfold.tasks.predictions import Predictions, concatenate_predictions
from glassfold.tasks.protocol import Examples
from glassfold.tasks.rows import texts_in
from glassfold.tasks.subject import Subject

TOKENS = 50  # the most that a prediction has, by default
_ONE_TEXT = (
    "A prompt is one text, which a chat model reads as the user's message. For several turns, "
    "import it with --plain and write their markup. For token ids, use gf.decode."
)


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
class LanguageTask(ContinuesTexts):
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
        """Read a table, a list of texts, or a .txt file with a text on each line."""
        if is_path(data) and str(data).lower().endswith(".txt"):
            lines, source = read_lines(data)
            if lines and name_key(self.column) not in map(name_key, re.split("[\t,;]", lines[0])):
                return replace(read_table(as_column(lines, self.column)), source=source)
        return read_table(as_column(data, self.column))

    def texts(self, table: Table, column: str | None = None) -> list[str]:
        """Return each row's text in a column, by default the prompts'.

        A text from Python keeps the spaces at its ends, which a file's cell loses.
        """
        table.require([column or self.column])
        return texts_in(table, column or self.column, trims=False, advice=_ONE_TEXT)

    def encode(self, table: Table, column: str | None = None) -> list[Prompt]:
        """Return each row's prompt, or raise an error if one is too long."""
        rows = zip(table.index, self.texts(table, column), strict=True)
        return [self.prompts.encode(text, f"Row {row} of {table.source}") for row, text in rows]

    def unlabelled_examples(self, data: Data) -> Examples:
        table = self.read(data)
        return Examples([each.tokens for each in self.encode(table)], None, table.index.to_numpy())

    def examples(self, data: Data) -> Examples:
        """Encode each text with no chat template, to be scored on all but its first token."""
        table = self.read(data)
        texts = np.array(self.texts(table), object)
        xs = [np.array(self.prompts.pieces.tokens(text, True), np.int32) for text in texts]
        rows = [i for i, (text, x) in enumerate(zip(texts, xs, strict=True)) if text and len(x) > 1]
        if not rows:
            raise GlassfoldError(
                f"{table.source} has no text of two tokens or more, so there is nothing to score."
            )
        if short := len(xs) - len(rows):
            note(f"{table.source} has {counted(short, 'text')} too short to score, left out.")
        if long := sum(len(x) > self.prompts.longest for x in xs):
            note(
                f"{table.source} has {counted(long, 'text')} of over {self.prompts.longest:,} "
                "tokens, read in windows that overlap by half."
            )
        return Examples([xs[i] for i in rows], [*texts[rows]], table.index.to_numpy()[rows])

    def answers(self, net: Network, examples: Examples) -> pd.DataFrame:
        return perplexity.losses(net, examples.xs, self.prompts.longest)

    def other_baseline_answers(self, examples: Examples) -> dict[str, Any]:
        return {"token_frequency": perplexity.frequency_losses(examples.xs, self.target.outputs)}

    def score(
        self, answers: pd.DataFrame, ys: Any, main_only: bool = False, weights: object = None
    ) -> dict[str, float]:
        return perplexity.perplexity_metrics(answers)

    def features(self, examples: Examples, data: Data) -> list[FeatureValues]:
        return [lengths("tokens", examples.xs)]

    def generate(
        self, net: Network, prompts: Sequence[Prompt], tokens: int | None = None
    ) -> list[Sentence]:
        """Return each prompt's greedy continuation, of up to so many tokens with its end token."""
        decodings = decode(
            net,
            [prompt.tokens for prompt in prompts],
            strategy="greedy",
            steps=TOKENS if tokens is None else whole_number("tokens", tokens),
            repetition_penalty=self.repetition_penalty,
        )
        return [each.best for each in decodings]

    def predict(self, net: Network, data: Data) -> Predictions:
        return self.continue_texts(net, data, None)

    def continue_texts(self, net: Network, data: Data, tokens: int | None) -> Predictions:
        table, most = self.read(data), TOKENS if tokens is None else whole_number("tokens", tokens)
        prompts = dict(zip(table.index, self.encode(table), strict=True))
        asked = {row: prompt for row, prompt in prompts.items() if prompt.text}
        written = self.generate(net, [*asked.values()], most) if asked else []
        sentences = dict.fromkeys(prompts, Sentence((), True, 0.0))
        sentences |= zip(asked, written, strict=True)
        oddities = {
            "an empty prompt, which gets an empty answer": [r for r in prompts if r not in asked],
            f"an answer cut short, since the model reads at most {self.prompts.longest:,} tokens": [
                row for row, s in sentences.items() if not s.finished and len(s.tokens) < most
            ],
        }
        for what, rows in oddities.items():
            if rows:
                note(
                    f"{table.source} has {counted(len(rows), 'row')} with {what}, as row {rows[0]}."
                )
        texts = [self.prompts.decode(s.tokens, prompts[row]) for row, s in sentences.items()]
        details = {
            "finished": [s.finished for s in sentences.values()],
            "log_probabilities": [s.log_probability for s in sentences.values()],
        }
        after = {"finished": details["finished"]}
        return concatenate_predictions([Predictions(texts, details, {}, after)], data)

    def deployment(self, net: Network) -> Deployment:
        prompts = self.prompts
        metadata = {"tokenizer": prompts.pieces.described, "longest": prompts.longest}
        metadata |= {"end_tokens": prompts.ends, "repetition_penalty": self.repetition_penalty}
        chat = {"before": prompts.before, "after": prompts.after, "trims": prompts.trims}
        return Deployment(net, metadata | ({"chat": chat} if prompts.is_chat else {}))

    def subject(self, net: Network, data: Data) -> Subject:
        raise GlassfoldError(
            "That is not offered for a language model. To see what an answer rests on, use "
            "explain, with --row N and if you like --inside."
        )
