"""Recurrent networks that forecast one step, and are run repeatedly to forecast further ahead."""

from typing import Any

import numpy as np

from glassfold.core.primitives.routing import Concat
from glassfold.core.term import Architecture, Network
from glassfold.core.types import expect_array
from glassfold.core.wiring import Wire, graph, record
from glassfold.layers.activations import activation
from glassfold.layers.dense import dense
from glassfold.layers.schemes import unfold
from glassfold.layers.shapes import as_sequence, concat, reduce, reshape
from glassfold.ndarrays import Floats
from glassfold.tasks.architectures import Maker, sequence_readers
from glassfold.tasks.forecast.layout import WindowLayout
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
    """Return, by name, three architectures that predict the next standardised target with `head`.

    "level" predicts the target's value, and "change" its change, from the inputs' values.
    "change_from_changes" predicts its change from the inputs' changes, and so also works at values
    that training never reached. `head` is the recurrent part of each, and `moves` is how far each
    column usually moves in a step.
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


def rescaled(head: Architecture, mean: Floats, spread: Floats, floor: float) -> Architecture:
    """Wrap the architecture `head` so that one network serves series of different sizes.

    The target is standardised within each window, and the predicted change is scaled back.
    """
    reader, average = as_sequence() >> head, reduce("mean", axis=0)

    def rescaled(window: Wire) -> Wire:
        centred = window[:, :1] - average(window[:, :1])
        size = average(activation("abs")(centred)) + floor
        rows = centred / size
        if len(mean) > 1:
            rows = concat(rows, (window[:, 1:] - mean[1:]) / spread[1:])
        return window[-1, :1] + size * reader(rows)

    return graph(rescaled)


def is_one_step(net: Network) -> bool:
    """Tell whether a network predicts one step from a window's rows, and not a whole horizon."""
    return len(expect_array(net.dom).shape) == 2


def unfold_over_horizon(net: Network, layout: WindowLayout, steps: int) -> Network:
    """Return a network that forecasts at least `steps` ahead from a forecast's input vector.

    A one-step network is run repeatedly: each prediction is fed back as the next target, with the
    columns known in advance. Other columns keep their last values. Any other network is unchanged.
    """
    if not is_one_step(net):
        return net
    readings, given = layout.past.shape[1], layout.given.shape[1]

    def step(state: Any) -> tuple[tuple[Wire, ...], Wire]:
        window, made, *ahead = state
        y = net(window)
        parts = [y, *([window[-1, 1:readings]] if readings > 1 else [])]
        parts += [future[0] for future in ahead]
        parts += [window[-1, readings + given :]] if layout.constants.size else []
        newest = reshape(1, -1)(concat(tuple(parts)))
        rest = (_shift_in(future, future[-1:]) for future in ahead)
        return (_shift_in(window, newest), _shift_in(made, y), *rest), y

    unfolded = unfold(graph(step), steps, final_state=True)

    def horizon(x: Wire) -> Wire:
        if steps == 1:
            return net(x[layout.rows])
        later = np.minimum(layout.window + 1 + np.arange(steps), layout.span - 1)
        ahead = [x[layout.given[later]]] if given else []
        last, _ = unfolded((x[layout.rows], 0.0 * x[np.zeros(steps, int)], *ahead))
        return last[1]

    return graph(horizon).init(layout.dom)


def _shift_in(rows: Wire, newest: Wire) -> Wire:
    """Drop the first row, and append `newest`."""
    if rows.shape[0] == 1:
        return newest
    kept = rows[1:]
    return record(Concat((kept.type, newest.type), 0), ((kept, newest),))


RECIPE = Recipe(
    rate=3e-3, weight_decay=0.1, batch_size=32, epochs=100, fewest_steps=2000, patience=15
)
