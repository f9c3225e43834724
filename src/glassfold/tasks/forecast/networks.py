"""The networks of the forecast task. Each reads a window: steps × (readings, then calendar)."""

from typing import Any

import numpy as np

from glassfold.core.primitives.routing import Concat
from glassfold.core.term import Architecture, Network
from glassfold.core.types import Array, expect_array
from glassfold.core.wiring import Wire, graph, record
from glassfold.layers.dense import dense
from glassfold.layers.schemes import unfold
from glassfold.layers.shapes import as_sequence, concat, reshape
from glassfold.ndarrays import Floats
from glassfold.tasks.architectures import Maker, sequence_readers
from glassfold.tasks.preprocessing import preprocessing
from glassfold.tasks.recipe import Recipe

UNITS = 16


def named_networks() -> dict[str, Maker]:
    return {
        name: lambda outputs, reader=reader: reader >> dense(outputs)  # type: ignore[misc]
        for name, reader in sequence_readers(UNITS).items()
    }


def standardised(mean: Floats, spread: Floats) -> Architecture:
    def standardise(window: Wire) -> Wire:
        return (window - mean) / spread

    return preprocessing(graph(standardise))


def candidates(
    head: Architecture, mean: Floats, spread: Floats, moves: Floats
) -> dict[str, Architecture]:
    """Three ways to the next standardised target. `moves` is how far each reading moves in a step.

    The last way sees only how the readings changed, so it carries over to levels that training
    never reached.
    """
    reader, scaled = as_sequence() >> head, standardised(mean, spread)
    is_reading = np.arange(len(mean)) < len(moves)
    gain = np.append(0.5 / moves, np.ones(len(mean) - len(moves)))

    def from_last(window: Wire, step: Wire) -> Wire:
        return (window[-1, :1] + moves[0] * step - mean[0]) / spread[0]

    def level(window: Wire) -> Wire:
        return reader(scaled(window))

    def change(window: Wire) -> Wire:
        return from_last(window, reader(scaled(window)))

    def change_from_changes(window: Wire) -> Wire:
        later, earlier = (window[1:], window[:-1]) if window.shape[0] > 1 else (window, window)
        return from_last(window, reader((later - earlier * is_reading) * gain))

    return {way.__name__: graph(way) for way in (level, change, change_from_changes)}


def mean_of(nets: list[Network]) -> Network:
    def mean(window: Wire) -> Any:
        return sum(net(window) for net in nets) / len(nets)

    return nets[0] if len(nets) == 1 else graph(mean).init(nets[0].dom)


def persistence(lag: int) -> Architecture:
    """The target as it was `lag` steps before the one to predict."""
    return graph(lambda window: window[-lag, :1])


def rollout(net: Network, readings: int, horizon: int) -> Network:
    """The unfold that predicts `horizon` steps, from a window and the calendar of those steps.

    Each prediction is fed back as the next target, beside the next calendar row. The other
    readings are not predicted: they stay at their last values.
    """
    dom = expect_array(net.dom)
    steps, width = dom.shape

    def step(window: Wire, ahead: Wire) -> tuple[tuple[Wire, Wire], Wire]:
        y = net(window)
        parts = [y]
        parts += [window[-1, 1:readings]] if readings > 1 else []
        parts += [ahead[0, readings:]] if width > readings else []
        newest = reshape(1, width)(concat(tuple(parts)))
        rows = (window[1:], newest) if steps > 1 else (newest,)
        shifted = record(Concat(tuple(row.type for row in rows), 0), (rows,))
        return (shifted, ahead[np.roll(np.arange(horizon), -1)]), y

    return unfold(graph(step), horizon).init((dom, Array(horizon, width)))


RECIPE = Recipe(
    rate=3e-3, weight_decay=0.1, batch_size=32, epochs=100, fewest_steps=2000, patience=15
)
