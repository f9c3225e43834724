"""What a forecast does to its window, as ONNX nodes. Raw numbers come in as float64."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from glassfold.formats.onnx.exporting.tensors import DOUBLE, FLOAT, Tensor

if TYPE_CHECKING:
    from glassfold.formats.onnx.exporting.builder import Builder


def from_window(
    g: "Builder", window: int, origins: Sequence[float], periods: Sequence[float]
) -> Tensor:
    readings = g.input("readings", (window, len(origins)), DOUBLE)
    parts: list[Any] = [g.Cast(g.Sub(readings, np.array(origins, float)), to=FLOAT)]
    if periods:
        times = g.Unsqueeze(g.input("next_times", (window,), DOUBLE), [2])
        for period in periods:
            turn = g.Mod(g.Div(times, np.float64(period)), np.float64(1), fmod=1)
            angle = g.Cast(g.Mul(turn, np.float64(2 * math.pi)), to=FLOAT)
            parts += [g.Sin(angle), g.Cos(angle)]
    return Tensor(g.Concat(*parts, axis=2), (window, len(origins) + 2 * len(periods)))
