"""Answers a question by a span of its context, as the pipeline of transformers 4.57 chooses it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, final

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from glassfold.core.term import Network
from glassfold.data.kinds import Data
from glassfold.data.readers.tables import Table, read_parts
from glassfold.data.schema.templates import windows
from glassfold.data.schema.word_spans import NO_WORD, WordSpans
from glassfold.drawing.pictures import Passage, Passages
from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks import outputs
from glassfold.tasks.outputs import Outcomes
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.pretrained.metrics import match_answers
from glassfold.tasks.pretrained.pairs import JoinedTask
from glassfold.tasks.pretrained.readouts import Readout, log_odds_weights, quoted, readout_subject
from glassfold.tasks.pretrained.tokenized import tally_rows
from glassfold.tasks.protocol import Examples
from glassfold.tasks.subject import Subject, made_once

_WINDOW, _LONGEST_ANSWER = 384, 15  # tokens
_CANDIDATES = 12  # the likeliest spans of each window, which are then widened to whole words


@final
@dataclass(frozen=True)
class Answer:
    """The target of a model that answers questions."""

    name: str
    is_optional: bool = False

    def describe(self) -> str:
        return f"{self.name}: a span of the context" + ", or none" * self.is_optional


class Span(NamedTuple):
    """An answer in one window. Its `words` are empty if it says that there is no answer."""

    chance: float
    window: int
    ends: tuple[int, int]  # its first and last token, as rows of the window's `chances`
    words: range


class Reading(NamedTuple):
    """A question and its context, as the network read them."""

    question: WordSpans
    context: WordSpans
    windows: list[slice]  # of the context's tokens
    # For each window, the probabilities that the answer starts and that it ends at each token. The
    # first row is of [CLS], which stands for no answer, and the others are of the context.
    chances: list[Floats]

    def text_of(self, span: Span) -> str:
        return self.context.quote(span.words)

    def no_answer(self) -> Span:
        """There is no answer only if no window has one, so the least probability counts."""
        each = enumerate(self.chances)
        return min(Span(chances[0].prod(), at, (0, 0), range(0)) for at, chances in each)

    def best(self) -> Span:
        """Return the likeliest answer. Spans that read alike add up their probabilities.

        The answer's own probability is that sum in one window, since windows overlap.
        """
        alike = defaultdict[str, list[Span]](list)
        for window in range(len(self.windows)):
            for span in self._likeliest(window):
                alike[self.text_of(span).lower()].append(span)
        if not alike:
            return self.no_answer()
        spans = max(alike.values(), key=lambda spans: sum(span.chance for span in spans))
        best = max(spans, key=lambda span: span.chance)
        return best._replace(chance=sum(s.chance for s in spans if s.window == best.window))

    def _likeliest(self, window: int) -> Iterator[Span]:
        starts, ends = self.chances[window][1:].T
        owners = self.context.owners[self.windows[window]]
        later = sliding_window_view(np.pad(ends, (0, _LONGEST_ANSWER)), _LONGEST_ANSWER)[:-1]
        chances = starts[:, None] * later
        for place in np.argsort(-chances, axis=None, kind="stable")[:_CANDIDATES].tolist():
            first, more = divmod(place, _LONGEST_ANSWER)
            words = [word for word in owners[first : first + more + 1] if word != NO_WORD]
            if words and first + more < len(owners):
                run = range(words[0], words[-1] + 1)
                yield Span(chances[first, more], window, (first + 1, first + more + 1), run)

    def spans_of(self, output: str) -> Iterator[Span]:
        """Yield the span of each place where the context has `output`, in each window that does."""
        for words in self.context.find(output):
            tokens = self.context.tokens_of(words)
            for at, window in enumerate(self.windows):
                if window.start <= tokens[0] and tokens[-1] < window.stop:
                    first, last = tokens[[0, -1]] - window.start + 1
                    chance = self.chances[at][first, 0] * self.chances[at][last, 1]
                    yield Span(chance, at, (first, last), words)


@final
@dataclass(frozen=True)
class AnswerTask(JoinedTask):
    """Answers questions. The network gives each token the logits of the answer's start and end.

    A long context is read in overlapping windows, each beside the question.
    """

    target: Answer

    @property
    def _window(self) -> int:
        return min(self.pieces.longest, _WINDOW)

    @property
    def _room(self) -> int:
        return self._window - self.pieces.pair_template.marks

    @property
    def _longest_question(self) -> int:
        return self._room - max(1, self._window // 4)

    def predict_in_parts(self, net: Network, data: Data) -> Iterator[Predictions]:
        for table in read_parts(self._as_table(data)):
            rows = self._read(net, *self._texts(table))
            pairs = [(row, self._answer(row)) for row in rows]
            starts, ends = np.array([row.context.extent(span.words) for row, span in pairs]).T
            chances = outputs.as_printed(np.array([span.chance for _, span in pairs]))
            nones = outputs.as_printed(np.array([row.no_answer().chance for row in rows]))
            which = "that the model finds likelier to have no answer. If it was trained to say so, "
            which += "import it with --allow-no-answer"
            tally_rows(table, int(np.sum(nones > chances)), "question", which)
            columns = {"probability": chances, "start": starts, "end": ends, "p(no answer)": nones}
            details = {"probabilities": chances, "starts": starts, "ends": ends, "no_answer": nones}
            yield Predictions([row.text_of(span) for row, span in pairs], details, {}, columns)

    def _read(
        self, net: Network, questions: Sequence[str], contexts: Sequence[str]
    ) -> list[Reading]:
        rows, words_of = [], {text: self.pieces.own_words(text) for text in set(contexts)}
        for asked, context in zip(questions, map(words_of.__getitem__, contexts), strict=True):
            question = self.pieces.own_words(asked).within(slice(self._longest_question))
            parts = windows(len(context.tokens), self._room - len(question.tokens), self._window)
            rows.append(Reading(question, context, parts, []))
        pairs = [(row, window) for row in rows for window in row.windows]
        xs = [self._joined(row.question.tokens, row.context.tokens[at]) for row, at in pairs]
        for (row, window), logits in zip(pairs, net.batch(xs), strict=True):
            own = np.asarray(logits)[self._positions(row, window)]
            row.chances.append(outputs.probabilities(own.T).T)
        return rows

    def _positions(self, row: Reading, window: slice) -> Ints:
        """Return where [CLS] and the window's tokens lie in the network's input."""
        start = self.pieces.pair_template.slots[1] - 1 + len(row.question.tokens)
        return np.append(0, start + np.arange(window.stop - window.start))

    def _answer(self, row: Reading) -> Span:
        best, none = row.best(), row.no_answer()
        return none if self.target.is_optional and none.chance > best.chance else best

    def subject(self, net: Network, data: Data, output: str | None = None) -> Subject:
        """Prepare to explain each row's answer, or the span that `output` names."""
        table = self.read(data)
        columns = self._texts(table)
        read = made_once(lambda rows: self._read(net, *([c[row] for row in rows] for c in columns)))

        def chosen(row: Reading) -> Any:
            if output is None:
                return self._answer(row)
            named = row.spans_of(output) if output.strip() else [row.no_answer()]
            return max(named, key=lambda span: span.chance, default=None)

        def unusable(row: int) -> str | None:
            if not self.pieces.own_words(columns[1][row]).spans:
                return "its context has no words"
            if output is None or chosen(*read([row])):
                return None
            return f"no window of its context has the words or offsets {quoted(output)}"

        readouts = made_once(lambda rows: (self._readout(row, chosen(row)) for row in read(rows)))
        of = "each row's answer" if output is None else f"the answer {quoted(output)}"
        baseline = "the same texts with every word blanked out"
        subject = readout_subject(net, table, readouts, f"the log-odds of {of}", baseline)
        return replace(subject, unusable=unusable, choose=lambda x: self.subject(net, table, x))

    def _readout(self, row: Reading, span: Span) -> Readout:
        """Return the log-odds of the span's start plus those of its end, in its window."""
        question, window = row.question, row.windows[span.window]
        seen, positions = row.context.within(window), self._positions(row, window)
        length = self.pieces.pair_template.marks + len(question.tokens) + len(seen.tokens)
        weights = np.zeros((length, 2))
        weights[positions] = np.transpose([log_odds_weights(n, len(positions)) for n in span.ends])
        meaning = "the log-odds of there being no answer"
        if span.words:
            start, end = row.context.extent(span.words)
            meaning = f"the log-odds of the answer {quoted(row.text_of(span))} ({start}:{end})"
        if len(row.windows) > 1 and seen.spans:
            meaning += ", in the window {}:{}".format(*seen.extent(range(len(seen.spans))))
        marked = seen.owners[span.ends[0] - 1 : span.ends[1]].tolist() if span.words else []
        passages = [
            Passage(self.column, question.text, question.spans),
            Passage(self.second, seen.text, seen.spans, marked),
        ]
        x, groups = self._joined(question.tokens, seen.tokens), self._groups(question, seen)
        return Readout(x, groups, weights, Passages(passages), meaning)

    def examples(self, data: Data) -> Examples:
        (table := self.read(data)).require([self.target.name])
        cells = table.column(self.target.name)
        given = cells.texts() if cells.typed is None else cells.typed
        ys = [*map(_accepted_answers, given, cells.texts())]
        if not len(kept := np.flatnonzero([self.target.is_optional or any(y) for y in ys])):
            raise GlassfoldError(
                f"The target {self.target.name!r} is missing in every row of {table.source}."
            )
        which = "with no answer, which only a model imported with --allow-no-answer is scored on"
        tally_rows(table, len(table) - len(kept), "row", which)
        table, ys = table.rows(kept), [ys[row] for row in kept]
        texts = tuple(self._texts(table))
        return Examples(self._tokens(*texts), ys, table.index.to_numpy(), context=texts)

    def answers(self, net: Network, examples: Examples) -> pd.DataFrame:
        rows = self._read(net, *examples.context)
        return match_answers([row.text_of(self._answer(row)) for row in rows], examples.ys)

    def other_baseline_answers(self, examples: Examples) -> dict[str, Any]:
        return {"no_answer": match_answers([""] * len(examples.ys), examples.ys)}

    def score(
        self, answers: pd.DataFrame, ys: Any, main_only: bool = False, weights: object = None
    ) -> dict[str, float]:
        return {name: float(answers[name].mean()) for name in ("f1", "exact_match")}

    def outcomes(self, answers: pd.DataFrame, examples: Examples) -> Outcomes:
        truths, is_wrong = [" or ".join(y) for y in examples.ys], answers["exact_match"] == 0
        badness = 1 - answers["f1"].to_numpy()
        return Outcomes(list(answers["text"]), truths, badness, is_wrong.to_numpy())

    def describe_inputs(self) -> list[tuple[str, str]]:
        context = f"its context, read beside it in windows of up to {self._window:,} tokens"
        return [(self.column, "a question"), (self.second, context)]

    def _texts(self, table: Table) -> list[list[str]]:
        texts, most = super()._texts(table), self._longest_question
        long = sum(len(tokens) > most for tokens in self.pieces.leading_tokens(texts[0]))
        which = f"of over {most:,} tokens, of which only the start is read"
        tally_rows(table, long, "question", which)
        return texts

    def _encode(self, table: Table) -> list[Ints]:
        return self._tokens(*self._texts(table))

    def _tokens(self, *columns: list[str]) -> list[Ints]:
        """Return each row's tokens with no windows, by which rows are measured and told apart."""
        return [*map(self.pieces.pair_template.fill, *map(self.pieces.leading_tokens, columns))]


def _accepted_answers(cell: Any, text: str) -> list[str]:
    """Return a cell's answers: its text, a list of texts, or those of a record as SQuAD has it."""
    cell = cell.get("text", text) if isinstance(cell, Mapping) else cell
    return ([*map(str, cell)] or [""]) if isinstance(cell, list | tuple | np.ndarray) else [text]
