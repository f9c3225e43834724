"""The report's plots, as SVG to put in a page. Their text stays text, and is never mathematics."""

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
from glassfold.drawing.fans import MAIN, OTHER, QUIET, draw_fan, label, on_time_axis
from glassfold.drawing.figures import styled, svg_of
from glassfold.ndarrays import Bools, Floats
from glassfold.tasks.outputs import Dated

P = ParamSpec("P")
_MOST_POINTS, _MOST_DATES = 1500, 365


def _plot(draw: Callable[Concatenate[Axes, P], None]) -> Callable[P, Markup]:
    @functools.wraps(draw)
    def plotted(*arguments: P.args, **options: P.kwargs) -> Markup:
        with styled(font_size=10):
            figure = Figure(figsize=(4.4, 3.3), layout="constrained")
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
    for key, name, colour in [("loss", "training", OTHER), ("validation_loss", "validation", MAIN)]:
        losses = [record[key] for record in history]
        axes.plot(epochs, losses, color=colour, label=name, marker="." * (len(epochs) < 30))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.set(xlabel="passes over the training rows", ylabel="loss (lower is better)")


@_plot
def calibration(axes: Axes, stated: Floats, happened: Bools, event: str) -> None:
    """The rows in up to ten equal groups by the stated chance, with Wilson's 95% intervals."""
    groups = np.array_split(np.argsort(stated, kind="stable"), np.clip(len(stated) // 20, 1, 10))
    said, share, count = np.array(
        [(stated[g].mean(), happened[g].mean(), len(g)) for g in groups]
    ).T
    z2 = 1.96**2 / count
    middle = (share + z2 / 2) / (1 + z2)
    half = np.sqrt(z2 * share * (1 - share) + z2**2 / 4) / (1 + z2)
    axes.plot([0, 1], [0, 1], color=QUIET, linestyle="--", label="perfect")
    axes.vlines(said, middle - half, middle + half, color=MAIN, alpha=0.5)
    axes.plot(said, share, "o", color=MAIN, label="network", markersize=4)
    axes.set(xlabel=label(f"stated chance {event}"), ylabel="how often it was so")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))


def _some(*columns: Floats) -> list[Floats]:
    rows = np.random.default_rng(0).permutation(len(columns[0]))[:_MOST_POINTS]
    return [column[rows] for column in columns]


@_plot
def against_truth(axes: Axes, guesses: Floats, truths: Floats, name: str) -> None:
    axes.axline(
        (truths.mean(), truths.mean()), slope=1, color=QUIET, linestyle="--", label="perfect"
    )
    axes.plot(*_some(guesses, truths), ".", color=MAIN, alpha=0.5, markersize=4)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.set(xlabel=label(f"predicted {name}"), ylabel=label(f"true {name}"))


@_plot
def residuals(axes: Axes, guesses: Floats, truths: Floats, name: str) -> None:
    axes.axhline(0, color=QUIET, linestyle="--")
    axes.plot(*_some(guesses, truths - guesses), ".", color=MAIN, alpha=0.5, markersize=4)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.set(xlabel=label(f"predicted {name}"), ylabel="truth less prediction")


@_plot
def forecast(axes: Axes, dated: Dated, guesses: Floats, truths: Floats, name: str) -> None:
    last = slice(-_MOST_DATES, None)
    times, band = on_time_axis(axes, dated.dates[last]), (dated.lower[last], dated.upper[last])
    axes.fill_between(times, *band, color=MAIN, alpha=0.18, linewidth=0, label="interval")
    axes.plot(times, truths[last], color=OTHER, linewidth=1, label="truth")
    axes.plot(times, guesses[last], color=MAIN, linewidth=1, label="forecast")
    axes.set(ylabel=label(name))


fan = _plot(draw_fan)


@_plot
def by_step(axes: Axes, steps: list[dict[str, float]], metric: str, title: str) -> None:
    scores = [own.get(metric, np.nan) for own in steps]
    axes.plot([own["step"] for own in steps], scores, color=MAIN, marker="." * (len(steps) < 30))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    top = 1.02 if metric == "coverage" else 1.1 * np.nanmax(scores) or 1
    axes.set(xlabel="steps ahead", ylabel=title, ylim=(0, top))
    if metric == "coverage":
        axes.axhline(0.9, color=QUIET, linestyle="--")
        axes.yaxis.set_major_formatter(PercentFormatter(1))


@_plot
def deletion(axes: Axes, checks: Checks) -> None:
    axes.plot(checks.deleted, checks.by_score, color=MAIN, label="by score")
    axes.plot(checks.deleted, checks.at_random, color=OTHER, label="at random")
    axes.axhline(0, color=QUIET, linewidth=0.6)
    axes.set(xlabel="share of the inputs removed", ylabel="evidence left for the answer")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
