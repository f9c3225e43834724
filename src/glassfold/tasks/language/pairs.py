"""Reads the rows that a circuit is found on, and holds some back to judge it."""

import random
from collections.abc import Mapping

from glassfold.circuits.batches import Pair
from glassfold.core.term import Network
from glassfold.data.notes import note
from glassfold.data.readers.tables import Table
from glassfold.errors import GlassfoldError, counted
from glassfold.tasks.language.answers import OUTPUT, warn_if_joined
from glassfold.tasks.language.questions import BASELINE, Asked, questions
from glassfold.tasks.language.task import LanguageTask

Rows = Mapping[int, Pair]  # by the number of each row in its file


def read_pairs(task: LanguageTask, net: Network, table: Table) -> Rows:
    """Return each row's prompt and baseline. A row where their lengths differ is left out."""
    table.require([task.column, BASELINE, OUTPUT])
    for column in task.column, BASELINE, OUTPUT:
        for row, text in zip(table.index, task.texts(table, column), strict=True):
            if not text:
                raise GlassfoldError(f"Row {row} of {table.source} has no {column}.")
    asked = list(questions(task, net, table, None, Asked()))
    if table.typed is not None:  # a file's answers get their spaces back
        warn_if_joined(task, net, asked[0].prompt, OUTPUT, asked[0].answers[0].text)
    uneven = [each for each in asked if not each.is_aligned]
    if len(uneven) == len(asked):
        uneven[0].require_aligned()
    if uneven:
        note(
            f"{table.source} has {counted(len(uneven), 'row')} whose text and baseline differ in "
            f"their numbers of tokens, left out. The first is row {uneven[0].row}."
        )
    return {
        each.row: Pair(each.x[:, : each.length], each.baseline[:, : each.length], each.target)
        for each in asked
        if each.is_aligned
    }


def shuffled(rows: Rows, seed: int) -> Rows:
    return dict(random.Random(seed).sample([*rows.items()], len(rows)))


def hold_back(rows: Rows) -> tuple[Rows, Rows]:
    """Split off the last third of the prompts. Rows with one prompt stay together."""
    prompts = [*dict.fromkeys(map(_prompt, rows.values()))]
    held = set(prompts[len(prompts) - (len(prompts) + 1) // 3 :])
    judging = {row: pair for row, pair in rows.items() if _prompt(pair) in held}
    return {row: pair for row, pair in rows.items() if row not in judging}, judging


def count_seen(judging: Rows, choosing: Rows) -> int:
    """Return how many of the rows that judge have a prompt that also chose."""
    seen = set(map(_prompt, choosing.values()))
    return sum(_prompt(pair) in seen for pair in judging.values())


def _prompt(pair: Pair) -> bytes:
    return pair.x[0, : pair.target.positions[0, 0] + 1].tobytes()
