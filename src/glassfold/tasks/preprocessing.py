"""Helpers for a network's first layer, which standardises its inputs as fitted in training."""

from dataclasses import replace

import numpy as np

from glassfold.core.combinators import Named
from glassfold.core.term import Architecture, BuildSite, Network
from glassfold.core.types import Type
from glassfold.ndarrays import Floats


def moments(
    numbers: np.ndarray, axis: int | tuple[int, ...] = 0, weights: Floats | None = None
) -> tuple[Floats, Floats]:
    """Return the mean and standard deviation of `numbers` along `axis`, to standardise them.

    Where the numbers do not vary, the standard deviation is given as 1.
    """
    if weights is None:
        mean, spread = numbers.mean(axis, dtype=np.float64), numbers.std(axis, dtype=np.float64)
    else:
        mean = np.average(numbers, axis, weights)
        spread = np.sqrt(np.average((numbers - mean) ** 2, axis, weights))
    # It must vary by more than rounding, which 0.1 + 0.2 and 0.3 do not.
    return mean, np.where(np.ptp(numbers, axis) > 1e-12 * np.abs(mean), spread, 1)


def preprocessing(layer: Architecture) -> Architecture:
    """Mark a named layer as preprocessing: one that only rescales or encodes the inputs."""

    def build(dom: Type, site: BuildSite) -> Network:
        named = layer.build(dom, site)
        assert isinstance(named, Named)
        return replace(named, is_preprocessing=True)

    return replace(layer, build=build)
