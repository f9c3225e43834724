"""The shape of a network that was made to keep claims: a base network, and then some steps.

Its layers are `start >> step >> … >> finish`. Each step takes and gives `(score, features, row)`.
The score is the quantity, the log-odds of the second of two classes, or the logits of more.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, final

import numpy as np

from glassfold.core.combinators import Named
from glassfold.core.composition import in_series, named
from glassfold.core.precision import Float
from glassfold.core.primitives.affine import Zeros
from glassfold.core.primitives.weighted import precision_of
from glassfold.core.term import Network
from glassfold.core.types import Array
from glassfold.core.wiring import Wire, graph, record
from glassfold.layers.shapes import concat, reduce, reshape

MOST_LOG_ODDS = 128.0  # past this, a probability is 0 or 1 in float32
# Where a claim does not apply, its limit is at least this many times a quantity's size.
FAR = 2.0**30
# From the score, the forests' features and the network's input, to the new score.
Adjustment = Callable[[Wire, Wire, Any], Wire]
_BASE = "base"


@final
@dataclass(frozen=True)
class Step:
    """One step's `claims` by name, and the `columns` whose effect it orders or limits, if any."""

    claims: tuple[str, ...]
    columns: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return "; ".join(self.claims)


def greatest(*wires: Wire) -> Wire:
    if len(wires) == 1:
        return wires[0]
    return reduce("max", axis=0)(reshape(len(wires), -1)(concat(wires)))


def least(*wires: Wire) -> Wire:
    return wires[0] if len(wires) == 1 else -greatest(*(-wire for wire in wires))


def score_of(outputs: Wire) -> Wire:
    """Turn a network's outputs into a score. Log-odds are clipped, which bounds their rounding."""
    if outputs.shape != (2,):
        return outputs
    odds = outputs[1:] - outputs[:1]
    return least(greatest(odds, constant([-MOST_LOG_ODDS])), constant([MOST_LOG_ODDS]))


def constant(values: Any) -> Wire:
    """Return a wire that always carries this vector."""
    return record(Zeros((), Array(len(values))), ((),)) + np.asarray(values, float)


def with_steps(
    base: Network,
    features: Network,
    steps: Sequence[tuple[Step, Adjustment | Network]],
    dtype: Float,
) -> Network:
    """Return the network that runs `base`, and then adjusts its score by each step in turn."""
    if not steps:
        return base.astype(dtype)
    parts, has_odds = [named(_BASE, base), named("features", features)], base.cod == Array(2)

    def start(row: Any) -> Any:
        return score_of(parts[0](row)), parts[1](row), row

    def layer(step: Step, adjust: Adjustment | Network) -> Any:
        if isinstance(adjust, Network):  # a step of an earlier network
            return adjust
        return named(step.name, graph(lambda *state: (adjust(*state), *state[1:])))

    def finish(score: Wire, *_: Any) -> Wire:
        return score * np.array([-0.5, 0.5]) if has_odds else score

    layers = graph(lambda row: start(row)), *(layer(*each) for each in steps), graph(finish)
    return in_series(*layers).init(base.dom, dtype=dtype)


def base_of(net: Network, steps: Sequence[Step]) -> Network:
    """Return the network as it is before its steps, with outputs of the same kind."""
    if not steps:
        return net
    parts = net[0].parts.values()
    return next(part.body for part in parts if isinstance(part, Named) and part.name == _BASE)


def stages_of(net: Network) -> Network:
    """Return a network that gives the outputs before the first step and after each, a row each.

    The first row has the base's probabilities or quantity, and the last is the output of `net`.
    """
    *layers, finish = net.layers

    def stages(state: Any) -> Any:
        each = [finish(state := layer(state)) for layer in layers]
        return reshape(len(each), -1)(concat(tuple(each)))

    return graph(stages).init(net.dom, dtype=precision_of(net))
