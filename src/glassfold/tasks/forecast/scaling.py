"""Makes series of different sizes comparable, by a log transform and by scaling their errors."""

from dataclasses import dataclass, replace
from typing import final

import numpy as np

from glassfold.core.wiring import Wire
from glassfold.layers.activations import activation, relu
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.forecast.origins import Origins

# Caps a logarithm, so that no input makes a forecast overflow and no proof need allow for it.
_CEILING = 44.0
LARGEST = 1e15  # of a target whose logarithm is taken: far below the ceiling
_PRIOR_STEPS = 2  # what the typical unit counts for, beside a short series' own steps
_OF_DEVIATION = 0.1  # so that a series that repeats exactly still has a unit


@final
@dataclass(frozen=True)
class TargetScaling:
    """The target's transform, `log(y + shift)` or none, and the scale of its forecast errors.

    A forecast's errors are divided by its unit: the mean size of the seasonal changes in its
    window, after the transform.
    """

    shift: float | None
    typical: float = 0.0  # the median unit; without the logarithm, as a share of series size
    floor: float = 0.0
    order: int = 1  # of that mean: 2 where the changes are rare, and their variance says more

    @staticmethod
    def fitted(shift: float | None, order: int, origins: Origins) -> "TargetScaling":
        bare, history = TargetScaling(shift, order=order), origins.history()
        units = bare.units(bare.forward(history), origins.lengths, origins.layout.lag)
        sizes = bare._sizes(history)
        if not (moves := (units > 0) & (sizes > 0)).any():
            return replace(bare, floor=1.0)
        typical, small = np.median(units[moves] / sizes[moves]), np.quantile(units[moves], 0.05)
        return replace(bare, typical=float(typical), floor=float(small / 10))

    def forward(self, ys: Floats) -> Floats:
        return ys if self.shift is None else np.log(np.maximum(ys, 0) + self.shift)

    def backward(self, ys: Floats) -> Floats:
        return ys if self.shift is None else np.exp(np.minimum(ys, _CEILING)) - self.shift

    def wired_forward(self, ys: Wire) -> Wire:
        return ys if self.shift is None else activation("log")(relu(ys) + self.shift)

    def wired_backward(self, ys: Wire) -> Wire:
        if self.shift is None:
            return ys
        return activation("exp")(_CEILING - relu(_CEILING - ys)) - self.shift

    def _sizes(self, history: Floats) -> Floats:
        return np.abs(history).mean(1) if self.shift is None else np.ones(len(history))

    def units(self, history: Floats, lengths: Ints, lag: int) -> Floats:
        """Return the scale of forecast errors for each window: its mean seasonal change, smoothed.

        Only the last `lengths` steps of a window are real, and the rest is padding.
        """
        window = history.shape[1]
        changes = np.abs(history[:, lag:] - history[:, :-lag], dtype=float) ** self.order
        pairs = np.clip(lengths - lag, 0, max(0, window - lag))
        changes *= np.arange(changes.shape[1])[None] >= (changes.shape[1] - pairs)[:, None]
        prior = _PRIOR_STEPS * (self.typical * self._sizes(history).astype(float)) ** self.order
        deviation = np.abs(history - history.mean(1, keepdims=True)).mean(1)
        change = ((changes.sum(1) + prior) / (pairs + _PRIOR_STEPS)) ** (1 / self.order)
        return change + _OF_DEVIATION * deviation + self.floor

    def units_at(self, origins: Origins) -> Floats:
        lag, parts = origins.layout.lag, origins.in_parts()
        return np.concatenate(
            [self.units(self.forward(p.history()), p.lengths, lag) for p in parts]
        )
