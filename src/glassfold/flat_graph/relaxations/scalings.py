"""The affine maps that act on each entry alone, with the sizes that their errors are shares of."""

from typing import NamedTuple

import numpy as np

from glassfold.flat_graph.boxes import Box, Numbers, Rounding, namespace

BESIDE_THE_SUM = 6  # the roundings of a term: its constant's, a product, a division
RESCALING_TERMS = 2


class DiagonalConstants(NamedTuple):
    gain: Numbers
    gain_size: Numbers
    bias: Numbers
    bias_size: Numbers
    terms: int


def _held(constant: Numbers, rounding: Rounding) -> Numbers:
    """NaN where the network's dtype cannot hold it."""
    wide = constant.astype(rounding.own)
    return rounding.checked(Box(wide, wide)).lower


def rescaling(scale: Numbers, shift: Numbers, rounding: Rounding) -> DiagonalConstants:
    scale, shift = _held(scale, rounding), _held(shift, rounding)
    return DiagonalConstants(
        scale, rounding.size(scale), shift, rounding.size(shift), RESCALING_TERMS
    )


def normalising(
    constants: tuple[Numbers, ...], epsilon: float, rounding: Rounding
) -> DiagonalConstants:
    """A batch norm, from its mean, variance, scale and shift."""
    xp = namespace(*constants)
    mean, variance, scale, shift = (_held(xp.asarray(a), rounding) for a in constants)
    # A variance that cancels, or may be flushed to zero, leaves the gain unknown.
    is_clear = (variance >= 0) & (variance + epsilon > rounding.floor)
    deviation = xp.sqrt(xp.where(is_clear, _held(variance + epsilon, rounding), np.nan))
    gain = _held(scale / deviation, rounding)
    gain_size = rounding.size(gain) + rounding.floor / deviation
    bias_size = rounding.size(abs(shift) + gain_size * rounding.size(mean))
    return DiagonalConstants(gain, gain_size, shift - gain * mean, bias_size, 4)
