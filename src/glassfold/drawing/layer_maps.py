"""Heat maps of the scores inside a transformer: layers against positions, and against heads."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from glassfold.drawing.markup import AGAINST, FOR, printable
from glassfold.ndarrays import Floats

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_COLUMNS = 48
_CELL = 0.21  # inches


class HeatMap(NamedTuple):
    title: str
    rows: Sequence[str]
    columns: Sequence[str]
    scores: Floats  # rows × columns


def strongest_columns(scores: Floats) -> list[int]:
    """Return, in order, as many of the columns with the largest scores as can be drawn."""
    return sorted(np.argsort(-np.abs(scores).max(0), kind="stable")[:MOST_COLUMNS].tolist())


def draw_heat_maps(title: str, maps: Sequence[HeatMap]) -> "Figure":
    """Draw the maps in a grid, each with its own scale. Call this inside `plot_style`."""
    from matplotlib.colors import LinearSegmentedColormap  # slow to import
    from matplotlib.figure import Figure

    ends = [np.divide(colour, 255) for colour in (AGAINST, (255, 255, 255), FOR)]
    colours = LinearSegmentedColormap.from_list("scores", ends, 255)
    height, width = np.max([each.scores.shape for each in maps], axis=0)
    across = 1 if width > MOST_COLUMNS // 2 + 6 else 2 if len(maps) == 4 else len(maps)
    down = -(-len(maps) // across)
    size = max(8, across * (_CELL * width + 1.7)), down * (_CELL * max(height, 5) + 1.3) + 0.5
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(printable(title), wrap=True)
    for number, (name, rows, columns, scores) in enumerate(maps, 1):
        axes, largest = figure.add_subplot(down, across, number), np.abs(scores).max() or 1
        cells = axes.pcolormesh(scores, cmap=colours, vmin=-largest, vmax=largest)
        labels = [printable(text if len(text) <= 14 else text[:13] + "…") for text in columns]
        is_short = max(map(len, labels)) <= 2
        axes.set_xticks(np.arange(len(columns)) + 0.5, labels, rotation=0 if is_short else 90)
        axes.set_yticks(np.arange(len(rows)) + 0.5, rows)
        axes.tick_params(length=0)
        axes.spines[:].set(visible=True, color="0.8")
        axes.set_title(name, loc="left", fontsize="medium")
        figure.colorbar(cells, aspect=30).ax.spines[:].set_color("0.8")
    return figure
