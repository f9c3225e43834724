"""Prompts of two tasks on which language models' circuits are studied.

Each row has a `text`, a `baseline` of as many tokens, and the two continuations `output` and
`against`. The templates and the words are our own. The rows for choosing and those for judging
come from the same templates, and no text is in both.

    python benchmarks/language_tasks.py indirect-object 100 > prompts.csv
"""

# ruff: noqa: SIM905

import csv
import random
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Literal

Row = dict[str, str]
Purpose = Literal["choosing", "judging"]

# After a space, each of these words is one token for GPT-2 and for SmolLM2.
NAMES = (
    "Adam Alice Amy Andrew Anna Ben Brian Daniel David Emily Emma Eric Frank George Grace Helen "
    "Henry Jack James Jane Jason John Kate Kevin Laura Lisa Lucy Mark Martin Mary Michael Paul "
    "Peter Rachel Robert Ruth Sam Sarah Simon Susan Thomas Tom"
).split()
PLACES = "market library station harbor museum beach bank park farm hotel church airport".split()
THINGS = "book letter ticket coat key map cake lamp ball hat bottle camera".split()
SCENES = (
    "When {first} and {second} got to the {place}, {giver} gave a {thing} to",
    "After {first} and {second} left the {place}, {giver} handed a {thing} to",
    "While {first} and {second} were waiting at the {place}, {giver} passed a {thing} to",
    "Then {first} and {second} walked to the {place}, and {giver} gave a {thing} to",
    "Yesterday {first} and {second} met at the {place}. {giver} offered a {thing} to",
    "Once {first} and {second} had reached the {place}, {giver} decided to give a {thing} to",
)
EVENTS = (
    "war siege famine reign voyage dispute alliance drought rebellion occupation strike plague "
    "expedition marriage partnership dynasty campaign crisis trial journey"
).split()
CENTURIES = (13, 15, 16, 17)
SPANS = (
    "The {event} lasted from the year {start} to the year {century}",
    "The {event} went on from the year {start} until the year {century}",
    "The {event} began in the year {start} and ended in the year {century}",
)


def indirect_object(draw: random.Random) -> Row:
    """Return a prompt that the name which was not repeated completes (Wang et al., 2022).

    The baseline has three other names, so nothing in it points to either answer.
    """
    receiver, giver, *others = draw.sample(NAMES, 5)
    first, second = draw.sample([receiver, giver], 2)
    scene, words = draw.choice(SCENES), {"place": draw.choice(PLACES), "thing": draw.choice(THINGS)}
    return {
        "text": scene.format(first=first, second=second, giver=giver, **words),
        "baseline": scene.format(first=others[0], second=others[1], giver=others[2], **words),
        "output": f" {receiver}",
        "against": f" {giver}",
    }


def greater_than(draw: random.Random) -> Row:
    """Return a prompt that a later year completes, and not an earlier (Hanna et al., 2023).

    The baseline starts in the century's year 01, so that both answers are later than its start.
    GPT-2 reads each year of these centuries as two tokens, and each answer as one.
    """
    century, year, gap = draw.choice(CENTURIES), draw.randint(12, 88), draw.randint(2, 9)
    span, words = draw.choice(SPANS), {"event": draw.choice(EVENTS), "century": century}
    return {
        "text": span.format(start=f"{century}{year}", **words),
        "baseline": span.format(start=f"{century}01", **words),
        "output": f"{year + gap:02}",
        "against": f"{year - gap:02}",
    }


TASKS: dict[str, Callable[[random.Random], Row]] = {
    "indirect-object": indirect_object,
    "greater-than": greater_than,
}


def rows(task: str, count: int, purpose: Purpose = "choosing", seed: int = 0) -> list[Row]:
    """Return `count` rows of a task. With one seed, the two purposes share no text."""
    start = ("choosing", "judging").index(purpose)
    return list(islice(_distinct(task, seed), start, 2 * count, 2))


def _distinct(task: str, seed: int) -> Iterator[Row]:
    draw, seen = random.Random(seed), set()
    while True:
        row = TASKS[task](draw)
        if row["text"] not in seen:
            seen.add(row["text"])
            yield row


if __name__ == "__main__":
    writer = csv.DictWriter(sys.stdout, ["text", "baseline", "output", "against"])
    writer.writeheader()
    writer.writerows(rows(sys.argv[1], int(sys.argv[2])))
