"""Changes of units, learnt from training rows, as the first layer of a network."""

from dataclasses import replace

import numpy as np

from glassfold.core.combinators import Named
from glassfold.core.term import Architecture, Network, Site
from glassfold.core.types import Type
from glassfold.ndarrays import Floats


def moments(numbers: np.ndarray, axis: int | tuple[int, ...] = 0) -> tuple[Floats, Floats]:
    """The mean and the standard deviation; 1 for the deviation of a constant."""
    mean, width = numbers.mean(axis, dtype=np.float64), np.ptp(numbers, axis)
    varies = width > 1e-12 * np.abs(mean)  # by more than rounding, which 0.1 + 0.2 and 0.3 do not
    return mean, np.where(varies, numbers.std(axis, dtype=np.float64), 1)


def preprocessing(layer: Architecture) -> Architecture:
    """The named layer, marked as one that only changes units."""

    def build(dom: Type, site: Site) -> Network:
        named = layer.build(dom, site)
        assert isinstance(named, Named)
        return replace(named, is_preprocessing=True)

    return replace(layer, build=build)
