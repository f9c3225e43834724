"""Fan charts: a series' history, and its forecast within an interval."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, final

import numpy as np
import pandas as pd

from glassfold.drawing.figures import plot_style, save_figure
from glassfold.drawing.markup import MODEL, OTHER, printable
from glassfold.files import PathLike
from glassfold.ndarrays import Floats

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_FANS = 12


@final
@dataclass(frozen=True)
class Fan:
    """The data for a fan chart: one series' history, its forecast and the prediction interval."""

    title: str
    target: str
    dates: list[Any]  # of the history, and then of the forecast
    history: Floats
    forecast: Floats
    lower: Floats
    upper: Floats
    truth: Floats  # NaN where it is not known


def label(text: str) -> str:
    """Make a text safe and short enough for a plot's title or axis."""
    return "\n".join(textwrap.wrap(printable(text), 34, max_lines=2, placeholder="…"))


def set_time_axis(axes: "Axes", dates: Sequence[Any]) -> Any:
    """Set up the time axis for these dates, and return their positions on it."""
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
    from matplotlib.ticker import MaxNLocator

    if not isinstance(dates[0], str):
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        return np.array(dates)
    locator = AutoDateLocator(minticks=2, maxticks=6)  # type: ignore[no-untyped-call]
    axes.xaxis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    return pd.to_datetime([date[:19] for date in dates])  # local, without the offsets


def draw_fan(axes: "Axes", fan: Fan) -> None:
    times = set_time_axis(axes, fan.dates)
    past, ahead = times[: len(fan.history)], times[len(fan.history) :]
    line: Any = {"linewidth": 1.2, "marker": "." * (len(ahead) < 10)}
    axes.plot(past, fan.history, color=OTHER, label="history", **line)
    if len(ahead) == 1:
        axes.vlines(ahead, fan.lower, fan.upper, MODEL, alpha=0.3, lw=5, label="90% interval")
    else:
        band = fan.lower, fan.upper
        axes.fill_between(ahead, *band, color=MODEL, alpha=0.18, lw=0, label="90% interval")
    if np.isfinite(fan.truth).any():
        axes.plot(ahead, fan.truth, color=OTHER, **line)
    axes.plot(ahead, fan.forecast, color=MODEL, label="forecast", **line)
    axes.set_ylabel(label(fan.target))
    axes.set_title(label(fan.title), loc="left", fontsize="medium")


def save_fans(fans: Sequence[Fan], path: PathLike) -> None:
    from matplotlib.figure import Figure  # slow to import

    columns = min(3, math.ceil(len(fans) / 3))
    rows = math.ceil(len(fans) / columns)
    with plot_style(font_size=10):
        size = max(8, 4.4 * columns), max(3.6, 2.5 * rows)
        figure = Figure(figsize=size, layout="constrained")
        for i, fan in enumerate(fans, 1):
            draw_fan(axes := figure.add_subplot(rows, columns, i), fan)
        keys = axes.get_legend_handles_labels()
        figure.legend(*keys, loc="outside upper center", ncols=3, frameon=False)
        save_figure(figure, path)
