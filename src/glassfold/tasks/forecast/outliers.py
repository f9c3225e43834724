"""Handles outliers in a forecast's input columns, in a way that proofs can cover.

A layer before the network replaces a far outlier by the column's median, so proofs include it.
Models from older files have no such layer. Their `predict` "repairs" a value that jumps, replacing
it by the one before. No proof can follow that, so a claim is refused wherever it could happen.
"""

from collections.abc import Sequence

import numpy as np

from glassfold.core.term import Network
from glassfold.core.wiring import Wire, graph
from glassfold.data.schema.series import measure_jumps
from glassfold.errors import GlassfoldError
from glassfold.layers.activations import activation, relu
from glassfold.layers.shapes import concat, flatten
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.forecast.layout import SeriesColumn, WindowLayout
from glassfold.tasks.forecast.origins import Origins
from glassfold.tasks.preprocessing import preprocessing

Limits = tuple[float, float] | None
_FADE = 0.1  # how far past a limit a reading has become the median, as a share of their distance


def limits_around(usual_values: Floats) -> Limits:
    """Return a column's outlier thresholds: its usual range, extended by its width on each side."""
    low, high = float(np.nanmin(usual_values)), float(np.nanmax(usual_values))
    return 2 * low - high, 2 * high - low


def with_outlier_layer(
    net: Network, layout: WindowLayout, limits: Sequence[Limits], entries: Ints
) -> Network:
    """Prepend a layer that puts a column's median in place of each far outlier in that column.

    `limits` has each column's low and high outlier thresholds, or None. `entries` are the indices
    of the forecast's input vector that `net` reads.
    """
    columns = layout.entries.columns[entries.ravel()]
    limited = {
        column: np.array([*ends, layout.readings[column].median]) - layout.readings[column].origin
        for column, ends in enumerate(limits)
        if ends is not None
    }
    if not len(places := np.flatnonzero(np.isin(columns, list(limited)))):
        return net
    low, high, median = np.transpose([limited[column] for column in columns[places]])
    order, fade, ramp = np.arange(entries.size), _FADE * (high - low), activation("ramp")
    order[places] = entries.size + np.arange(len(places))

    def without_outliers(x: Wire) -> Wire:
        """Replace each outlier in the input `x` by a value at or nearer to its column's median.

        An outlier is a value beyond its column's low or high threshold. The further beyond it lies,
        the nearer its replacement is to the median. All other values stay exactly as they are.
        """
        x = flatten()(x) if entries.ndim > 1 else x
        above, below = x[places] - high, low - x[places]
        clipped = x[places] - relu(above) + relu(below)
        faded = clipped - ramp(above / fade) * (high - median) + ramp(below / fade) * (median - low)
        return concat(x, faded)[order.reshape(entries.shape)]

    return (preprocessing(graph(without_outliers)) >> net).init(net.dom)


def check_no_repair_among(reading: SeriesColumn, values: Floats) -> None:
    """Refuse a proof if `predict` could take a jump between two of these `values` for an outlier.

    In models from older files, `predict` replaces a value that jumps, and no proof covers that.
    """
    if np.nanmax(values) - np.nanmin(values) > (reading.wild_jump or np.inf):
        raise _repair_error(reading)


def check_no_repair_near(origin: Origins, column: int, radius: Floats) -> None:
    """Refuse a claim if changing a column's inputs by `radius` could make one of them an outlier.

    In models from older files, `predict` replaces such an outlier, and no proof covers that.
    """
    layout, stack = origin.layout, origin.stack
    reading, reach = layout.readings[column], radius[layout.entries.columns == column].max()
    given = stack.given[stack.firsts[origin.owners[0]] :][: origin.lengths[0], column]
    # The reading may move one way, and those that it is judged against the other.
    if reach and np.any(
        measure_jumps(given)[-layout.window :] + 2 * reach > (reading.wild_jump or np.inf)
    ):
        raise _repair_error(reading)


def _repair_error(reading: SeriesColumn) -> GlassfoldError:
    return GlassfoldError(
        f"This model is from an older file, and its `predict` replaces a reading of "
        f"{reading.name!r} that jumps by more than {reading.wild_jump:.6g}. That can happen in "
        "this region, and no proof covers it. Train the model again to prove this."
    )
