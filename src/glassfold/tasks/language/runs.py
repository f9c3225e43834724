"""Lays out prompts and answers as the rows of tokens that a language model is run on."""

from collections.abc import Iterator, Sequence

import numpy as np

from glassfold.attribution.next_tokens import TokenTarget, target_values
from glassfold.core.batches.padding import BatchLimits, power_of_two
from glassfold.core.semantics.large import batch_limits
from glassfold.core.term import Network
from glassfold.ndarrays import Floats, Ints

_LENGTHS = BatchLimits(places=1, step=16)  # to pad to, since each length is compiled anew
_MOST_RUNS = 32  # in a batch


def lay_out(
    prompts: Sequence[Ints], answers: Sequence[Ints], logits: bool, longest: int
) -> tuple[Ints, TokenTarget]:
    """Return the runs that score, after each prompt in turn, the first answer less any second.

    Answers that differ only in their last token share a run.
    """
    terms: dict[tuple[int, ...], dict[tuple[int, int], int]] = {}  # by the tokens that a run reads
    for sign, answer in zip((1, -1), answers, strict=False):
        weights = terms.setdefault(tuple(answer[:-1]), {})
        for term in enumerate(answer):
            weights[term] = weights.get(term, 0) + sign
    runs = [(prompt, *run) for prompt in prompts for run in terms.items()]
    length = max(_LENGTHS.step, *(len(prompt) + len(read) for prompt, read, _ in runs))
    x = np.zeros((len(runs), min(_LENGTHS.reach(length), longest)), np.int32)
    table = np.zeros((3, len(runs), max(map(len, terms.values()))), int)
    for run, (prompt, read, weights) in enumerate(runs):
        x[run, : len(prompt) + len(read)] = *prompt, *read
        for place, ((step, token), weight) in enumerate(weights.items()):
            table[:, run, place] = len(prompt) - 1 + step, token, weight
    return x, TokenTarget(table[0], table[1], table[2].astype(float), logits)


def in_batches(net: Network, x: Ints, target: TokenTarget) -> Iterator[tuple[Ints, TokenTarget]]:
    """Yield the numbers of each batch's runs, and its target. Runs of no weight fill the last."""
    size = batch_limits(net).rows(x.shape[1], min(_MOST_RUNS, power_of_two(len(x))))
    for first in range(0, len(x), size):
        wanted = np.arange(first, first + size)
        runs = wanted.clip(max=len(x) - 1)
        weights = target.weights[runs] * (wanted == runs)[:, None]
        yield runs, TokenTarget(target.positions[runs], target.tokens[runs], weights, target.logits)


def values_of(net: Network, x: Ints, target: TokenTarget) -> Floats:
    """Return the value of the target in each of any number of runs."""
    found = [target_values(net, x[runs], some) for runs, some in in_batches(net, x, target)]
    return np.concatenate(found)[: len(x)]
