"""The report's plots, as SVG to put in a page."""

import functools
import re
from collections.abc import Callable
from typing import Concatenate, ParamSpec

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from glassfold.attribution.checks import Checks
from glassfold.drawing.fans import draw_fan, label, set_time_axis
from glassfold.drawing.figures import plot_style, svg_of
from glassfold.drawing.markup import MODEL, OTHER, QUIET
from glassfold.drawing.shapes import draw_shape
from glassfold.ndarrays import Floats
from glassfold.review.validation.reliability import Calibration
from glassfold.tasks.outputs import Band, Dated

P = ParamSpec("P")
_MOST_POINTS, _MOST_DATES = 1500, 365


def _plot(
    draw: Callable[Concatenate[Axes, P], None],
    size: tuple[float, float] = (4.4, 3.3),
    font_size: int = 10,
) -> Callable[P, Markup]:
    """Turn a function that draws on some axes into one that returns the plot as SVG."""

    @functools.wraps(draw)
    def plotted(*arguments: P.args, **options: P.kwargs) -> Markup:
        with plot_style(font_size):
            figure = Figure(figsize=size, layout="constrained")
            draw(axes := figure.subplots(), *arguments, **options)
            if axes.get_legend_handles_labels()[0]:
                figure.legend(loc="outside upper center", ncols=3, frameon=False, columnspacing=1)
            opening, rest = svg_of(figure).split(">", 1)
        box = re.findall(r'viewBox="[^"]*"', opening)[0]
        return Markup(f'<svg class="plot" role="img" {box}>{rest}')

    return plotted


@_plot
def learning_curves(axes: Axes, history: list[dict[str, float]]) -> None:
    epochs = [record["epoch"] for record in history]
    for key, name, colour in [
        ("loss", "training", OTHER),
        ("validation_loss", "validation", MODEL),
    ]:
        losses = [record[key] for record in history]
        axes.plot(epochs, losses, color=colour, label=name, marker="." * (len(epochs) < 30))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.set(xlabel="passes over the training rows", ylabel="loss (lower is better)")


@_plot
def calibration(axes: Axes, curve: Calibration) -> None:
    stated, share, low, high = np.array([(one.stated, *one.happened[:3]) for one in curve.bins]).T
    axes.plot([0, 1], [0, 1], color=QUIET, linestyle="--", label="perfect")
    axes.vlines(stated, low, high, color=MODEL, alpha=0.5)
    axes.plot(stated, share, "o", color=MODEL, label="model", markersize=4)
    axes.set(xlabel=label(f"stated chance of {curve.event}"), ylabel="how often it happened")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))


def _points(axes: Axes, xs: Floats, ys: Floats, shows_rows: bool) -> None:
    """Draw a scatter plot of a sample of the rows.

    Without `shows_rows`, plot only the means of up to 20 groups of ten or more rows.
    """
    if shows_rows:
        rows = np.random.default_rng(0).permutation(len(xs))[:_MOST_POINTS]
        axes.plot(xs[rows], ys[rows], ".", color=MODEL, alpha=0.5, markersize=4)
    elif count := min(len(xs) // 10, 20):
        groups = np.array_split(np.argsort(xs, kind="stable"), count)
        means = ([values[rows].mean() for rows in groups] for values in (xs, ys))
        axes.plot(*means, "o", color=MODEL, markersize=4, label="means of groups")
    axes.xaxis.set_major_locator(MaxNLocator(4))


@_plot
def against_truth(
    axes: Axes, predictions: Floats, truths: Floats, name: str, shows_rows: bool
) -> None:
    middle = truths.mean(), truths.mean()
    axes.axline(middle, slope=1, color=QUIET, linestyle="--", label="perfect")
    _points(axes, predictions, truths, shows_rows)
    axes.set(xlabel=label(f"predicted {name}"), ylabel=label(f"true {name}"))


@_plot
def residuals(axes: Axes, predictions: Floats, truths: Floats, name: str, shows_rows: bool) -> None:
    axes.axhline(0, color=QUIET, linestyle="--")
    _points(axes, predictions, truths - predictions, shows_rows)
    axes.set(xlabel=label(f"predicted {name}"), ylabel="truth minus prediction")


@_plot
def forecast(
    axes: Axes, dated: Dated, band: Band, predictions: Floats, truths: Floats, name: str
) -> None:
    last = slice(-_MOST_DATES, None)
    times, ends = set_time_axis(axes, dated.dates[last]), (band.lower[last], band.upper[last])
    axes.fill_between(times, *ends, color=MODEL, alpha=0.18, linewidth=0, label="interval")
    axes.plot(times, truths[last], color=OTHER, linewidth=1, label="truth")
    axes.plot(times, predictions[last], color=MODEL, linewidth=1, label="forecast")
    axes.set(ylabel=label(name))


fan = _plot(draw_fan)
shape = _plot(draw_shape, (3.3, 2.5), 9)


@_plot
def by_step(axes: Axes, steps: list[dict[str, float]], metric: str, title: str) -> None:
    scores = [step.get(metric, np.nan) for step in steps]
    axes.plot([step["step"] for step in steps], scores, color=MODEL, marker="." * (len(steps) < 30))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    top = 1.02 if metric == "coverage" else 1.1 * np.nanmax(scores) or 1
    axes.set(xlabel="steps ahead", ylabel=title, ylim=(0, top))
    if metric == "coverage":
        axes.axhline(0.9, color=QUIET, linestyle="--")
        axes.yaxis.set_major_formatter(PercentFormatter(1))


@_plot
def deletion(axes: Axes, checks: Checks) -> None:
    axes.plot(checks.deleted, checks.by_score, color=MODEL, label="by score")
    axes.plot(checks.deleted, checks.at_random, color=OTHER, label="at random")
    axes.axhline(0, color=QUIET, linewidth=0.6)
    axes.set(xlabel="share of the inputs removed", ylabel="evidence left for the answer")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
