"""Finds a circuit on some pairs of prompts, and measures it on others."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, final

import numpy as np

from glassfold.circuits.batches import Batcher, Pair
from glassfold.circuits.choosing import Faithfulness, connected, most_faithful
from glassfold.circuits.passes import Pass
from glassfold.circuits.splitting import SplitModel
from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Bools, Floats

_TRIAL_SHARE, _MOST_TRIAL_BATCHES = 0.25, 3
_LEAST_DIFFERENCE = 1e-4  # below which rounding decides a share of it


class Outputs(NamedTuple):
    """The measured number of each pair, in the three runs."""

    circuit: Floats
    text: Floats
    baseline: Floats


@final
class Search:
    """The scores of a model's edges on some pairs, from which circuits of any size are chosen.

    `others` are the pairs that will be measured later. `report` is told of each batch's pairs.
    """

    def __init__(
        self,
        model: SplitModel,
        pairs: Sequence[Pair],
        others: Sequence[Pair] = (),
        report: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._model, self._report, self._batcher = model, report, Batcher(pairs, others)
        # The first few pairs keep their runs, so that circuits can be tried on them cheaply.
        self._trial_count = count = self._batcher.leading(pairs, _TRIAL_SHARE, _MOST_TRIAL_BATCHES)
        self._trials = list(self._passes(pairs[:count]))
        each = map(Pass.scores, itertools.chain(self._trials, self._passes(pairs[count:])))
        self.scores: Floats = functools.reduce(np.add, each) / len(pairs)
        check_difference(self.scores[:, -1].sum(), "choose")

    def largest(self, count: int) -> Bools:
        return connected(self._model.edges, np.abs(self.scores), count)

    def most_faithful(self, count: int) -> Bools:
        return most_faithful(self._model.edges, self.scores, count, self.try_out)

    def try_out(self, mask: Bools) -> Faithfulness:
        """Return a circuit's faithfulness on the first few of the pairs that were scored."""
        return Faithfulness.of(*_outputs(self._trials, self._trial_count, [mask])[0])

    def outputs(self, pairs: Sequence[Pair], masks: Sequence[Bools]) -> list[Outputs]:
        """Run each of some circuits on these pairs, by patching the edges that it lacks."""
        return _outputs(self._passes(pairs), len(pairs), masks)

    def _passes(self, pairs: Sequence[Pair]) -> Iterator[Pass]:
        for batch in self._batcher.batches(pairs):
            yield Pass(self._model, batch)
            self._report(len(set(batch.owners[batch.target.weights.any(1)])))


def _outputs(passes: Iterable[Pass], count: int, masks: Sequence[Bools]) -> list[Outputs]:
    totals = np.zeros((2 + len(masks), count))
    for each in passes:
        found = each.output, each.baseline_output, *map(each.patched, masks)
        totals += [np.bincount(each.batch.owners, values, count) for values in found]
    text, baseline, *circuits = totals
    return [Outputs(circuit, text, baseline) for circuit in circuits]


def check_difference(mean: float, purpose: str) -> None:
    if not np.isfinite(mean):
        raise GlassfoldError(f"The model gives NaN or infinity on rows that {purpose} the edges.")
    if abs(mean) < _LEAST_DIFFERENCE:
        raise GlassfoldError(
            f"On the rows that {purpose} the edges, the texts and their baselines give the same "
            "result on average, so there is no difference for a circuit to keep. Give each text a "
            "baseline that takes away the reason for its output."
        )
