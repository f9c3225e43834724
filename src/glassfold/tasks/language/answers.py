"""Finds the answer to explain, and any to set against it: given, in a file, or the model's own."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from glassfold.attribution.next_tokens import TokenTarget
from glassfold.core.term import Network
from glassfold.data.notes import note, warn
from glassfold.data.readers.tables import Table
from glassfold.errors import GlassfoldError, counted
from glassfold.ndarrays import Bools, Ints
from glassfold.tasks.language.prompts import Prompt
from glassfold.tasks.language.runs import lay_out, values_of
from glassfold.tasks.language.task import LanguageTask

OUTPUT, AGAINST = "output", "against"  # each is an option, and a column that can stand for it
_FAR_LIKELIER = np.log(20)


class Answer(NamedTuple):
    text: str
    tokens: Ints


def answers_to(
    task: LanguageTask, net: Network, prompt: Prompt, texts: Mapping[str, str], most: int | None
) -> list[Answer]:
    """Return the answers of these texts, by their options' names, with the output first.

    Without an output, it is the model's own answer of up to `most` tokens, or by default of as
    many as the text that it is set against.
    """
    answers = {
        n: Answer(text, task.prompts.continuation(text, prompt)) for n, text in texts.items()
    }
    for name, answer in answers.items():
        if not len(answer.tokens):
            raise GlassfoldError(f"--{name} is empty. Give a text that could follow the prompt.")
    if OUTPUT not in answers:
        most = len(answers[AGAINST].tokens) if most is None and AGAINST in answers else most
        answers[OUTPUT] = _own_answer(task, net, prompt, most)
    if AGAINST not in answers:
        return [answers[OUTPUT]]
    if np.array_equal(answers[OUTPUT].tokens, answers[AGAINST].tokens):
        raise GlassfoldError(
            f"The answer and what it is set against are both {answers[OUTPUT].text!r}, so there "
            "is no difference to explain. Give --output and --against different texts."
        )
    return [answers[OUTPUT], answers[AGAINST]]


def _own_answer(task: LanguageTask, net: Network, prompt: Prompt, most: int | None) -> Answer:
    """Return the greedy continuation, or if the model writes nothing, the token that ends it."""
    (sentence,) = task.generate(net, [prompt], most)
    if sentence.tokens:
        return Answer(task.prompts.decode(sentence.tokens, prompt), np.array(sentence.tokens))
    end, *others = (np.array([token]) for token in task.prompts.ends)
    for other in others:
        runs = lay_out([prompt.tokens], [other, end], False, task.prompts.longest)
        end = other if values_of(net, *runs)[0] > 0 else end
    return Answer(task.prompts.pieces.decode([*end], with_marks=True), end)


def lack_spaces(
    task: LanguageTask, net: Network, prompts: Sequence[Prompt], answers: Sequence[Collection[str]]
) -> Bools:
    """Tell for each prompt whether its answers should start with a space, which a cell loses.

    Their spelling decides, unless the model finds the other reading far likelier, as for an ending.
    """
    tokens, weights = np.zeros((2, len(prompts), 2 * max(map(len, answers))), int)
    for row, (prompt, texts) in enumerate(zip(prompts, answers, strict=True)):
        for at, text in enumerate(texts):
            both = [task.prompts.continuation(space + text, prompt) for space in (" ", "")]
            if all(map(len, both)) and both[0][0] != both[1][0]:
                tokens[row, 2 * at : 2 * at + 2] = both[0][0], both[1][0]
                weights[row, 2 * at : 2 * at + 2] = 1, -1
    x, ends = lay_out([p.tokens for p in prompts], [np.zeros(1, int)], False, task.prompts.longest)
    positions = np.broadcast_to(ends.positions, tokens.shape)
    weights = weights / np.maximum(weights.clip(0).sum(1, keepdims=True), 1)
    log_odds = values_of(net, x, TokenTarget(positions, tokens, weights))
    is_spelt = [
        not task.prompts.is_chat and any(_starts_a_word(prompt.text, text) for text in texts)
        for prompt, texts in zip(prompts, answers, strict=True)
    ]
    return np.where(abs(log_odds) > _FAR_LIKELIER, log_odds > 0, is_spelt)


def _starts_a_word(prompt: str, answer: str) -> bool:
    last, first = prompt[-1], answer[0]
    is_number = last.isdigit() and first.isdigit()
    return first.isalnum() and (last.isalnum() or last in ".,:;!?") and not is_number


def with_spaces(answers: Mapping[str, str]) -> dict[str, str]:
    """Give each answer of a row its space, except punctuation that is set against a word."""
    has_word = any(text[0].isalnum() for text in answers.values())
    return {
        name: text if has_word and text[0] in ".,:;!?)" else f" {text}"
        for name, text in answers.items()
    }


def _may_be_joined(task: LanguageTask, prompt: Prompt, text: str) -> bool:
    return not task.prompts.is_chat and bool(prompt.text[-1:].strip()) and text[:1].isalpha()


def note_joined_cells(
    task: LanguageTask,
    net: Network,
    table: Table,
    prompts: Sequence[Prompt],
    cells: Sequence[Mapping[str, str]],
) -> None:
    """Tell of the rows whose answers, taken as written, seem to lack the space before a word."""
    texts = [
        [text for text in each.values() if _may_be_joined(task, prompt, text)]
        for prompt, each in zip(prompts, cells, strict=True)
    ]
    if not (rows := [row for row, each in enumerate(texts) if each]):
        return
    lacking = lack_spaces(task, net, [prompts[row] for row in rows], [texts[row] for row in rows])
    if joined := [row for row, lacks in zip(rows, lacking, strict=True) if lacks]:
        note(
            f"{table.source} has {counted(len(joined), 'row')} whose answer is joined to the end "
            f"of the prompt, with no space between. For a new word in row "
            f"{table.index[joined[0]]}, give {' ' + texts[joined[0]][0]!r}."
        )


def warn_if_joined(task: LanguageTask, net: Network, prompt: Prompt, name: str, text: str) -> None:
    """Warn where an answer seems to lack the space that starts a word."""
    if _may_be_joined(task, prompt, text) and lack_spaces(task, net, [prompt], [[text]])[0]:
        warn(
            f"--{name} {text!r} is joined to the end of the prompt, with no space between. For a "
            f"new word, give {' ' + text!r}."
        )
