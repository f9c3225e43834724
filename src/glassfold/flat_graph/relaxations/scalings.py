"""Writes a rescaling or a batch norm as `gain · x + bias`, with the magnitudes that are needed to
bound its rounding error."""

from typing import NamedTuple

import numpy as np

from glassfold.flat_graph.boxes import Box, Numbers, Rounding, namespace

TERM_ROUNDINGS = 6  # the roundings of a term: its constant's, a product, a division
RESCALING_TERMS = 2


class DiagonalConstants(NamedTuple):
    gain: Numbers
    gain_size: Numbers
    bias: Numbers
    bias_size: Numbers
    terms: int


def _cast(constant: Numbers, rounding: Rounding) -> Numbers:
    """Cast a constant to the bounds' dtype, with NaN where the network's dtype cannot hold it."""
    wide = constant.astype(rounding.bounds)
    return rounding.checked(Box(wide, wide)).lower


def rescaling(scale: Numbers, shift: Numbers, rounding: Rounding) -> DiagonalConstants:
    scale, shift = _cast(scale, rounding), _cast(shift, rounding)
    return DiagonalConstants(
        scale, rounding.size(scale), shift, rounding.size(shift), RESCALING_TERMS
    )


def normalising(
    constants: tuple[Numbers, ...], epsilon: float, rounding: Rounding
) -> DiagonalConstants:
    """Return a batch norm's gain and bias, from its mean, variance, scale and shift."""
    xp = namespace(*constants)
    mean, variance, scale, shift = (_cast(xp.asarray(a), rounding) for a in constants)
    # A variance that cancels, or may be flushed to zero, leaves the gain unknown.
    is_clear = (variance >= 0) & (variance + epsilon > rounding.floor)
    deviation = xp.sqrt(xp.where(is_clear, _cast(variance + epsilon, rounding), np.nan))
    gain = _cast(scale / deviation, rounding)
    gain_size = rounding.size(gain) + rounding.floor / deviation
    bias_size = rounding.size(abs(shift) + gain_size * rounding.size(mean))
    return DiagonalConstants(gain, gain_size, shift - gain * mean, bias_size, 4)
