"""Builds the ONNX nodes that turn a forecast's raw float64 columns into its network's input."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from glassfold.core.term import Network
from glassfold.formats.onnx.exporting.tensors import DOUBLE, OnnxTensor
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.deployment import Deployment
from glassfold.tasks.forecast.layout import NUMBER
from glassfold.tasks.forecast.origins import Origins
from glassfold.tasks.forecast.outliers import with_outlier_layer
from glassfold.tasks.forecast.windowed import Windowed

if TYPE_CHECKING:
    from glassfold.formats.onnx.exporting.builder import OnnxBuilder


def _numbers(g: "OnnxBuilder", name: str, origins: Floats) -> Any:
    return g.as_float(g.Sub(g.input(name, origins.shape, DOUBLE), origins))


def _waves(g: "OnnxBuilder", name: str, steps: int, periods: Sequence[float]) -> list[Any]:
    times, waves = g.Unsqueeze(g.input(name, (steps,), DOUBLE), [2]) if periods else None, []
    for period in periods:
        turn = g.Mod(g.Div(times, np.float64(period)), np.float64(1), fmod=1)
        angle = g.as_float(g.Mul(turn, np.float64(2 * math.pi)))
        waves += [g.Sin(angle), g.Cos(angle)]
    return waves


def _titles(task: Windowed, places: Ints) -> list[str]:
    """Return the column name of each input at `places`, as "name=label" for a one-hot input."""
    entries = task.layout.entries
    return [
        task.readings[i].name + ("" if level == NUMBER else f"={task.readings[i].labels[level]}")
        for i, level in zip(entries.columns[places], entries.levels[places], strict=True)
    ]


def _metadata(task: Windowed) -> dict[str, Any]:
    metadata = {
        "readings": _titles(task, task.layout.past[0]),
        "frequency": task.frequency.describe(),
    }
    return metadata | ({"margin": task.margins[0]} if task.scaling is None else {})


def one_step_deployment(task: Windowed, net: Network, sample: Origins) -> Deployment:
    layout, periods = task.layout, task.frequency.periods(task.cycles)

    net = with_outlier_layer(net, layout, task.outlier_limits, layout.rows)

    def prepare(g: "OnnxBuilder") -> OnnxTensor:
        readings = _numbers(g, "readings", layout.origins[layout.past])
        waves = _waves(g, "next_times", task.window, periods)
        return OnnxTensor(g.Concat(readings, *waves, axis=2), layout.rows.shape)

    times = task.frequency.local_times(sample.positions[0] + np.arange(1 - task.window, 1))
    given = [sample.values()[:, : task.window], *[times[None]] * bool(periods)]
    return Deployment(
        net, _metadata(task), task.target, prepare, (given, sample.inputs()[:, layout.rows])
    )


def horizon_deployment(task: Windowed, net: Network, sample: Origins) -> Deployment:
    layout, periods = task.layout, task.frequency.periods(task.cycles)
    known = layout.given[:, : layout.given.shape[1] - 2 * len(periods)]
    blocks = {"readings": layout.past, "known": known, "constants": layout.constants}
    blocks = {name: places for name, places in blocks.items() if places.size}

    def prepare(g: "OnnxBuilder") -> OnnxTensor:
        tensors = {
            name: _numbers(g, name, layout.origins[places]) for name, places in blocks.items()
        }
        given = [tensors["known"]] if known.size else []
        given += _waves(g, "times", layout.span, periods)
        parts = [tensors["readings"], *([g.Concat(*given, axis=2)] if given else [])]
        parts += [tensors["constants"]] if layout.constants.size else []
        return OnnxTensor(g.Concat(*map(g.Flatten, parts), axis=1), layout.dom.shape)

    raw = layout.encode(sample.values(), layout.calendar(sample.positions)) + layout.origins[None]
    times = task.frequency.local_times(sample.positions[0] + np.arange(-task.window, task.horizon))
    given = [*(raw[:, places] for places in blocks.values()), *[times[None]] * bool(periods)]
    titles = {name: _titles(task, np.atleast_2d(places)[0]) for name, places in blocks.items()}
    metadata = _metadata(task) | titles | {"horizon": task.horizon}
    return Deployment(net, metadata, task.target, prepare, (given, sample.inputs()))
