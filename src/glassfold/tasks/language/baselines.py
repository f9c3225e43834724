"""What a prompt is compared with: itself with its words blanked out, or other prompts."""

import os
import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

import numpy as np

from glassfold.attribution.blends import ABSENT
from glassfold.data.kinds import Data
from glassfold.data.schema.word_spans import NO_WORD
from glassfold.errors import GlassfoldError, shortened
from glassfold.files import STANDARD_INPUT
from glassfold.ndarrays import Ints
from glassfold.tasks.language.prompts import Prompt, Prompts
from glassfold.tasks.language.task import LanguageTask
from glassfold.tasks.subject import sample_positions

_MOST_PROMPTS = 100
_FILE_NAME = re.compile(r"\S+\.(csv|tsv|txt|jsonl?|parquet|xlsx|gz|zip)", re.IGNORECASE)


class Baselines(NamedTuple):
    """The token sequences whose results are averaged."""

    name: str
    aligned: Sequence[Ints]  # each has a token for each of the prompt's
    written: Sequence[Ints]  # the same, at their own lengths


def blanked(prompts: Prompts, prompt: Prompt) -> Baselines:
    """Return the prompt with a line break for each token of its words.

    Of the candidates in docs/benchmarks.md, that did best in a deletion test. A tokenizer that has
    no token for a line break gets an embedding of zeros.
    """
    line_break = prompts.pieces.tokens("\n")[-1:]
    blank, name = ABSENT, "the same prompt with every word blanked out"
    if prompts.pieces.decode(line_break) == "\n":
        blank, name = line_break[0], "the same prompt with line breaks in place of its words"
    tokens = [np.where(prompt.owners == NO_WORD, prompt.tokens, blank)]
    return Baselines(name, tokens, tokens)


def other_prompts(prompts: Prompts, prompt: Prompt, others: Sequence[Prompt]) -> Baselines:
    name = f"the average over {len(others):,} prompts"
    if len(others) == 1:
        name = f"the prompt {shortened(others[0].text, 120)!r}"
    (blank,), written = blanked(prompts, prompt).aligned, [other.tokens for other in others]
    return Baselines(name, [_aligned(prompt.tokens, each, blank) for each in written], written)


def read_prompts(task: LanguageTask, baseline: Data) -> list[Prompt]:
    """Read the option `baseline`: a prompt, or data whose rows are prompts."""
    if isinstance(baseline, str) and not _names_a_file(baseline):
        others = [task.prompts.encode(baseline, "The baseline")]
    else:
        table = task.read(baseline)
        others = task.encode(table.rows(sample_positions(len(table), _MOST_PROMPTS)))
    if not others or not all(len(other.tokens) for other in others):
        raise GlassfoldError("A baseline's prompt is empty, so the model has nothing to continue.")
    return others


def _names_a_file(text: str) -> bool:
    exists = os.path.isfile(text)  # noqa: PTH113  # a Path raises for a long text
    return text == STANDARD_INPUT or exists or bool(_FILE_NAME.fullmatch(text))


def _aligned(tokens: Ints, other: Ints, blank: Ints) -> Ints:
    """Return the `other` prompt with the length of `tokens`, so that what they share lines up.

    A passage that is shorter there is filled from `blank`, and one that is longer loses its start.
    """
    if len(other) == len(tokens):
        return other
    aligned = blank.copy()
    matcher = SequenceMatcher(None, tokens.tolist(), other.tolist(), autojunk=False)
    for _, start, stop, other_start, other_stop in matcher.get_opcodes():
        count = min(stop - start, other_stop - other_start)
        aligned[stop - count : stop] = other[other_stop - count : other_stop]
    return aligned
