"""The task of a circuit: a language model that also reads each prompt's baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

import numpy as np

from glassfold.circuits.term import with_baseline
from glassfold.core.term import Network
from glassfold.data.kinds import Data
from glassfold.data.readers.tables import Table
from glassfold.errors import GlassfoldError, counted
from glassfold.ndarrays import Ints
from glassfold.tasks.capabilities import ReadsBaselines
from glassfold.tasks.deployment import Deployment
from glassfold.tasks.features import FeatureValues
from glassfold.tasks.language.prompts import Prompt
from glassfold.tasks.language.questions import BASELINE
from glassfold.tasks.language.task import LanguageTask
from glassfold.tasks.predictions import Predictions, concatenate_predictions
from glassfold.tasks.protocol import Examples, Task
from glassfold.tasks.subject import Subject, positions_of

_ROWS_AT_ONCE = 8  # each has the logits of the whole vocabulary at every position


@final
@dataclass(frozen=True)
class CircuitTask(ReadsBaselines):
    """Predicts the next token with a network from a prompt and its baseline to logits."""

    name = "circuit"
    reads_tables = True
    proof_advice = LanguageTask.proof_advice

    language: LanguageTask

    @property
    def title(self) -> str:
        return "a circuit"

    @property
    def default_depth(self) -> int:
        return 0

    def describe_inputs(self) -> list[tuple[str, str]]:
        baseline = "a text of as many tokens, whose values the edges outside the circuit carry"
        return [*self.language.describe_inputs(), (BASELINE, baseline)]

    def read(self, data: Data) -> Table:
        return self.language.read(data)

    def examples(self, data: Data) -> Examples:
        raise GlassfoldError(
            "A circuit is judged by its faithfulness, when it is found. To judge it on other rows, "
            "give them to the command circuit with --test."
        )

    def unlabelled_examples(self, data: Data) -> Examples:
        table = self.language.read(data)
        prompts, baselines = self._encode(table)
        return Examples(([p.tokens for p in prompts], baselines), None, table.index.to_numpy())

    def features(self, examples: Examples, data: Data) -> list[FeatureValues]:
        return []

    def subject(self, net: Network, data: Data) -> Subject:
        raise GlassfoldError(
            "That is not offered for a circuit. To see what an answer rests on, use explain."
        )

    def predict(self, net: Network, data: Data) -> Predictions:
        """Return each row's likeliest next token, with its log-probability."""
        prompts, baselines = self._encode(self.language.read(data))
        pairs = [(p.tokens, baseline) for p, baseline in zip(prompts, baselines, strict=True)]
        tokens, chances = [], []
        for first in range(0, len(pairs), _ROWS_AT_ONCE):
            for logits in net.batch(pairs[first : first + _ROWS_AT_ONCE]):
                last = np.asarray(logits)[-1].astype(float)
                tokens.append(int(last.argmax()))
                chances.append(float(last.max() - np.logaddexp.reduce(last)))
        decode = self.language.prompts.decode
        texts = [decode([token], prompt) for token, prompt in zip(tokens, prompts, strict=True)]
        found = Predictions(texts, {"log_probabilities": chances}, {}, {"log_probability": chances})
        return concatenate_predictions([found], data)

    def for_row(self, net: Network, data: Data, row: int | None) -> tuple[Task, Network]:
        if row is None:
            raise GlassfoldError("A circuit is explained one row at a time. Add --row N.")
        table = self.language.read(data)
        _, (baseline,) = self._encode(table.rows(positions_of(row, len(table))))
        return self.language, with_baseline(net, baseline, self.language.prompts.longest)

    def deployment(self, net: Network) -> Deployment:
        return self.language.deployment(net)

    def _encode(self, table: Table) -> tuple[Sequence[Prompt], list[Ints]]:
        table.require([self.language.column, BASELINE])
        prompts, baselines = self.language.encode(table), self.language.encode(table, BASELINE)
        for row, prompt, baseline in zip(table.index, prompts, baselines, strict=True):
            if not prompt.text or len(prompt.tokens) != len(baseline.tokens):
                raise GlassfoldError(
                    f"Row {row} of {table.source} has a text of "
                    f"{counted(len(prompt.tokens), 'token')} and a baseline of "
                    f"{len(baseline.tokens):,}. A circuit needs two texts of one length."
                )
        return prompts, [baseline.tokens for baseline in baselines]
