"""One pass of DeepLIFT over inputs and their baselines, with what it saw inside the network."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import final

import numpy as np

from glassfold.attribution.backward import in_stages
from glassfold.attribution.blends import select_output
from glassfold.attribution.deeplift import DeepLift
from glassfold.attribution.next_tokens import (
    Runs,
    Tap,
    TokenTarget,
    needed_lengths,
    score_tokens,
    split_head,
    tap_of,
    values_from_states,
)
from glassfold.attribution.problem import Batch, Problem
from glassfold.attribution.stagewise import Stages, trail_of
from glassfold.core.precision import Float, computing_in
from glassfold.core.primitives.weighted import precision_of
from glassfold.core.semantics.large import stages
from glassfold.core.semantics.probe import BEFORE
from glassfold.core.term import Network
from glassfold.core.values import Value
from glassfold.deferred import jax
from glassfold.ndarrays import Floats, Ints


@final
@dataclass(frozen=True)
class Comparison:
    """A batch of runs, each of an input and of its baseline."""

    weights: Floats  # of each run in the total, and 0 for padding
    output: Floats
    baseline_output: Floats
    taps: dict[str, Tap]
    stages: Stages
    inputs: list[tuple[Value, Value]]  # of each stage, in the baseline's run and in the input's
    # What is explained, from the last stage's output for some runs, less so many first positions.
    finish: Callable[[Value, Ints, int], Floats]
    dtype: Float
    shared: int = 0  # how many first positions are the same in both runs, in a causal network


def stage_inputs(parts: Stages) -> list[str]:
    return [trail_of(path) + BEFORE for path, _ in parts]


def compare_tokens(
    net: Network, x: Ints, baseline: Ints, target: TokenTarget, keys: Collection[str]
) -> tuple[Comparison, Runs]:
    """Compare rows of tokens by a language model's `target`, and record the values at `keys`."""
    body = split_head(net)[0]
    runs = score_tokens(net, x, baseline, target, places=[*keys, *stage_inputs(body)[1:]])

    def finish(states: Value, rows: Ints, skipped: int) -> Floats:
        positions = target.positions[rows] - skipped
        some = TokenTarget(positions, target.tokens[rows], target.weights[rows], target.logits)
        return values_from_states(net, states, some)

    # The first stage only embeds the tokens, so no patch starts there.
    inputs = [runs.inner[key][:2] for key in stage_inputs(body)[1:]]
    scored = np.asarray(target.positions)[np.asarray(target.weights) != 0]
    shared = min([*np.flatnonzero((x != baseline).any(0)), *scored], default=0)
    shared = shared if needed_lengths(net, target) is None else 0
    both = (
        np.any(target.weights, axis=1).astype(float),
        runs.output,
        runs.baseline_output,
        runs.inner,
    )
    return Comparison(*both, body[1:], inputs, finish, precision_of(net), int(shared)), runs


def compare_examples(problem: Problem, keys: Collection[str]) -> Iterator[tuple[Batch, Comparison]]:
    """Compare each batch of a problem with each baseline, and record the values at `keys`."""
    net, dtype, method = problem.net, problem.dtype, DeepLift()
    parts = stages(net) or [((), net)]
    starts = stage_inputs(parts)
    for batch in problem.batches():
        for baseline in batch.baselines:
            with computing_in(dtype):
                given = net, batch.x, baseline, batch.index, dtype
                found, inner = jax.device_get(in_stages(method, *given, [*keys, *starts]))
                pairs = zip(parts, starts, strict=True)
                inputs = [method.sides(part.dom, inner[key][0]) for (_, part), key in pairs]

            def finish(y: Value, rows: Ints, _: int, index: Ints = found.index) -> Floats:
                return np.asarray(select_output(net.cod, y, index[rows])[2])

            weights = (np.arange(len(batch.index)) < len(batch.rows)) / len(batch.baselines)
            taps = {key: tap_of(*inner[key]) for key in keys}
            both = weights, found.output, found.baseline_output, taps
            yield batch, Comparison(*both, parts, jax.device_get(inputs), finish, dtype)
