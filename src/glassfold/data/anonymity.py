"""Protects privacy: a model stores no value that fewer than three training rows hold."""

import numpy as np

from glassfold.ndarrays import Floats

FEWEST_HOLDERS = 3


def microaggregate(values: Floats) -> Floats:
    """Anonymise a column, by replacing each number that fewer than three rows hold.

    The numbers are sorted, and grouped in threes. A rare number becomes its group's mean. If the
    group has a common number, the rare one becomes that instead, since it could be worked out from
    their mean. Whole numbers stay whole, NaN stays NaN, and fewer than three numbers become NaN.

    >>> microaggregate(np.array([0.5, 1.0, 3.0, 4.5, 7.0, 7.0, 7.0, np.nan])).tolist()
    [1.5, 1.5, 1.5, 7.0, 7.0, 7.0, 7.0, nan]
    """
    result = np.full(len(values), np.nan)
    present = np.flatnonzero(~np.isnan(values))
    if len(present) < FEWEST_HOLDERS:
        return result
    order = present[np.argsort(values[present])]
    ordered = values[order].astype(float)
    firsts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1]))
    counts = np.diff(firsts, append=len(order))
    is_common = np.repeat(counts >= FEWEST_HOLDERS, counts)
    # Equal rare numbers may part ways, so they keep their rows' order. A stable sort is far slower.
    tied = np.flatnonzero(np.repeat(counts > 1, counts) & ~is_common)
    order[tied] = order[tied][np.lexsort((order[tied], ordered[tied]))]
    starts = np.arange(len(order) // FEWEST_HOLDERS) * FEWEST_HOLDERS
    sizes = np.diff(starts, append=len(order))
    means = np.add.reduceat(ordered, starts) / sizes
    means = means if np.any(ordered != np.floor(ordered)) else means.round()
    common = np.fmax.reduceat(np.where(is_common, ordered, np.nan), starts)
    substitutes = np.repeat(np.where(np.isnan(common), means, common), sizes)
    result[order] = np.where(is_common, ordered, substitutes)
    return result


def round_up(errors: Floats) -> Floats:
    """Round prediction errors up to the next power of 1.05, so that they are safe to store.

    An exact error would let someone confirm a guess at the training row that it came from.
    """
    with np.errstate(divide="ignore"):
        return 1.05 ** np.ceil(np.log(errors.astype(float)) / np.log(1.05))
