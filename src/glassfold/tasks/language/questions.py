"""What is asked of a language model about one prompt: which answer, and against which baseline."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, final

from glassfold.attribution.next_tokens import TokenTarget
from glassfold.core.term import Network
from glassfold.data.kinds import Data
from glassfold.data.readers.tables import Table
from glassfold.errors import GlassfoldError, counted, shortened
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.language.answers import (
    AGAINST,
    OUTPUT,
    Answer,
    answers_to,
    lack_spaces,
    note_joined_cells,
    warn_if_joined,
    with_spaces,
)
from glassfold.tasks.language.baselines import Baselines, blanked, other_prompts, read_prompts
from glassfold.tasks.language.prompts import Prompt, Prompts
from glassfold.tasks.language.runs import lay_out, values_of
from glassfold.tasks.language.task import LanguageTask
from glassfold.tasks.subject import positions_of

BASELINE = "baseline"


class Asked(NamedTuple):
    """The options of `explain` that say what is asked of a language model."""

    output: object = None
    against: object = None
    baseline: Data | None = None
    logits: bool = False
    tokens: int | None = None  # the most of the model's own answer


@final
@dataclass(frozen=True, eq=False)
class Question:
    """One prompt, the answer to explain and any to set against it, and the baselines.

    `x`, `baseline` and `target` are a batch of runs, whose results are to be added up.
    """

    prompts: Prompts
    row: int
    prompt: Prompt
    answers: Sequence[Answer]
    logits: bool
    baselines: Baselines

    def __post_init__(self) -> None:
        longest, count = self.prompts.longest, max(len(answer.tokens) for answer in self.answers)
        lengths = len(self.prompt.tokens), max(map(len, self.baselines.written))
        for what, length in zip(("prompt", "baseline"), lengths, strict=True):
            if length + count - 1 > longest:
                raise GlassfoldError(
                    f"The {what} of row {self.row} has {counted(length, 'token')} and the answer "
                    f"has {count:,}, but the model reads at most {longest:,}. Shorten one of them."
                )

    @property
    def explained(self) -> str:
        texts = [repr(shortened(answer.text, 120)) for answer in self.answers]
        is_long = any(len(answer.tokens) > 1 for answer in self.answers)
        unit = ("logit", "sum of the logits")[is_long] if self.logits else "log-probability"
        return f"the {unit} of {' less that of '.join(texts)}"

    @property
    def baseline_name(self) -> str:
        return self.baselines.name

    @property
    def length(self) -> int:
        """How many positions the runs have, without padding."""
        return len(self.prompt.tokens) + max(len(answer.tokens) for answer in self.answers) - 1

    @property
    def token_texts(self) -> list[str]:
        """The text of the token at each position of the first run."""
        tokens = [*self.prompt.tokens, *self.answers[0].tokens[:-1]]
        return [self.prompts.pieces.decode([token], with_marks=True) for token in tokens]

    @property
    def is_aligned(self) -> bool:
        return all(len(each) == len(self.prompt.tokens) for each in self.baselines.written)

    def require_aligned(self) -> None:
        count = len(self.prompt.tokens)
        for other in (len(each) for each in self.baselines.written if len(each) != count):
            raise GlassfoldError(
                f"The prompt of row {self.row} has {counted(count, 'token')} and its baseline has "
                f"{other:,}. Inner values are compared position by position, so give a baseline "
                "with as many tokens."
            )

    @functools.cached_property
    def x(self) -> Ints:
        return self.runs([self.prompt.tokens] * len(self.baselines.aligned))[0]

    @functools.cached_property
    def baseline(self) -> Ints:
        return self.runs(self.baselines.aligned)[0]

    @functools.cached_property
    def target(self) -> TokenTarget:
        target = self.runs(self.baselines.aligned)[1]
        return target._replace(weights=target.weights / len(self.baselines.aligned))

    def runs(self, prompts: Sequence[Ints]) -> tuple[Ints, TokenTarget]:
        """Return the runs that score the answers after each of these prompts in turn."""
        answers = [answer.tokens for answer in self.answers]
        return lay_out(prompts, answers, self.logits, self.prompts.longest)

    def values(self, net: Network, prompts: Sequence[Ints]) -> Floats:
        """Return what is explained, as it is after each of these prompts."""
        values: Floats = values_of(net, *self.runs(prompts)).reshape(len(prompts), -1).sum(1)
        return values


def questions(
    task: LanguageTask, net: Network, data: Data, row: int | None, asked: Asked
) -> Iterator[Question]:
    """Yield the question of one row of the data, or of each.

    A row's cells `output`, `against` and `baseline` stand for the options that are not given.
    """
    if asked.output is not None and asked.tokens is not None:
        raise GlassfoldError(
            "--tokens limits the model's own answer, and --output gives another. Leave one out."
        )
    table = task.read(data)
    table = table if row is None else table.rows(positions_of(row, len(table)))
    pairs = (OUTPUT, asked.output), (AGAINST, asked.against)
    given = {name: str(text) for name, text in pairs if text is not None}
    prompts = task.encode(table)
    for number, prompt in zip(table.index, prompts, strict=True):
        if not prompt.words:
            raise GlassfoldError(f"Row {number} of {table.source} has no words to score.")
    for name, text in given.items() if prompts else ():
        warn_if_joined(task, net, prompts[0], name, text)
    # A row's `against` belongs to its own `output`, and not to an answer that an option asks for.
    is_asked = OUTPUT in given or asked.tokens is not None
    cells = _cells(
        task, table, [] if is_asked else [n for n in (OUTPUT, AGAINST) if n not in given]
    )
    if any(cells) and table.typed is None:
        lacking = lack_spaces(task, net, prompts, [each.values() for each in cells])
        for each in itertools.compress(cells, lacking):
            each.update(with_spaces(each))
    elif any(cells):
        note_joined_cells(task, net, table, prompts, cells)
    common = None if asked.baseline is None else read_prompts(task, asked.baseline)
    rows = zip(table.index, prompts, cells, _cells(task, table, [BASELINE]), strict=True)
    for number, prompt, texts, own in rows:
        name = f"The baseline of row {number}"
        others = common or [task.prompts.encode(text, name) for text in own.values()]
        baselines = blanked(task.prompts, prompt)
        baselines = other_prompts(task.prompts, prompt, others) if others else baselines
        answers = answers_to(task, net, prompt, texts | given, asked.tokens)
        yield Question(task.prompts, int(number), prompt, answers, asked.logits, baselines)


def _cells(task: LanguageTask, table: Table, names: Sequence[str]) -> list[dict[str, str]]:
    """Return each row's cells that are not blank, in those of these columns that the table has."""
    present = (
        name for name in names if table.matches(name) not in ([], table.matches(task.column))
    )
    columns = {name: task.texts(table, name) for name in present}
    return [{n: texts[i] for n, texts in columns.items() if texts[i]} for i in range(len(table))]
