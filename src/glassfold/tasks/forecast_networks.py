"""The networks of the forecast task. Each reads a window: steps × (readings, then calendar)."""

from typing import Any

import numpy as np

from glassfold.core.primitives.routing import Concat
from glassfold.core.term import Architecture, Network
from glassfold.core.types import Array, expect_array
from glassfold.core.wiring import graph, record
from glassfold.layers.dense import dense
from glassfold.layers.schemes import unfold
from glassfold.layers.shapes import as_sequence, concat, reshape
from glassfold.tasks.networks import Maker, sequence_readers

UNITS = 16


def named_networks() -> dict[str, Maker]:
    return {
        name: lambda outputs, reader=reader: reader >> dense(outputs)  # type: ignore[misc]
        for name, reader in sequence_readers(UNITS).items()
    }


def standardised(mean: Any, spread: Any) -> Architecture:
    def standardise(window: Any) -> Any:
        return (window - mean) / spread

    return graph(standardise)


def candidates(
    head: Architecture, mean: Any, spread: Any, readings: int, step_size: float
) -> dict[str, Architecture]:
    """Three ways to the next standardised target, of which validation picks one.

    `step_size` is the standard deviation of its changes. The last way sees each reading only as
    its distance from the latest, so it carries over to levels that training never reached.
    """
    reader, scaled = as_sequence() >> head, standardised(mean, spread)
    is_reading = np.arange(len(mean)) < readings

    def level(window: Any) -> Any:
        return reader(scaled(window))

    def change(window: Any) -> Any:
        z = scaled(window)
        return z[-1, :1] + step_size * reader(z)

    def change_from_changes(window: Any) -> Any:
        z = scaled(window)
        return z[-1, :1] + step_size * reader((z - z[-1] * is_reading) * gain)

    gain = np.where(np.arange(len(mean)) == 0, 0.5 / step_size, 1)
    return {way.__name__: graph(way) for way in (level, change, change_from_changes)}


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

    def step(window: Any, ahead: Any) -> Any:
        y = net(window)
        parts = [y]
        parts += [window[-1, 1:readings]] if readings > 1 else []
        parts += [ahead[0, readings:]] if width > readings else []
        newest = reshape(1, width)(concat(tuple(parts)))
        rows = (window[1:], newest) if steps > 1 else (newest,)
        shifted = record(Concat(tuple(row.type for row in rows), 0), (rows,))
        return (shifted, ahead[np.roll(np.arange(horizon), -1)]), y

    return unfold(graph(step), horizon).init((dom, Array(horizon, width)))
