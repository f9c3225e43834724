"""Networks that forecast all the steps of the horizon at once (direct forecasting).

The target's window is centred, and no layer after that has a bias. Layers without a bias scale
their output with their input, so a series twice the size gets twice the forecast, with no division
by its scale. The network stays piecewise linear in the window, which keeps verification bounds
tight and attributions free of cancelling terms.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, final

import jax
import numpy as np

from glassfold.core.composition import frozen
from glassfold.core.precision import SINGLE, as_weights
from glassfold.core.primitives.routing import Broadcast
from glassfold.core.term import Architecture, Network
from glassfold.core.wiring import Wire, graph, record
from glassfold.layers.activations import activation, relu
from glassfold.layers.convolution import conv
from glassfold.layers.dense import dense, residual
from glassfold.layers.shapes import concat, reduce
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.forecast.layout import NUMBER, WindowLayout
from glassfold.tasks.forecast.networks.linear import WeightedExamples
from glassfold.tasks.forecast.origins import Origins
from glassfold.tasks.forecast.scaling import TargetScaling
from glassfold.tasks.preprocessing import moments

_EFFECT_UNITS = 32
_RECENT = 7  # steps of the columns, other than the target, that stop at the origin
_CLIP_DEVIATIONS = 5  # standard deviations, at which such a column is cut off
_DAMPING = 0.3  # scales down the paths that are learnt, so that the linear one leads at first

mean = reduce("mean", axis=0)


def _with_weights(layer: Architecture, change: Callable[[Any], Any]) -> Architecture:
    def changed(weights: Any) -> Any:
        return as_weights(change(np.asarray(weights)), SINGLE)

    return Architecture(layer.name, lambda *where: jax.tree.map(changed, layer.build(*where)))


def _at_zero(layer: Architecture) -> Architecture:
    return _with_weights(layer, np.zeros_like)


def _matrix(weights: Floats) -> Architecture:
    return _with_weights(dense(len(weights), bias=False), lambda _: weights)


def autoregression(layout: WindowLayout, scaling: TargetScaling, weights: Floats) -> Network:
    """Build a linear autoregression from the centred window to all steps ahead.

    Its outputs are on the scale of the transformed target, which may be a logarithm.
    """
    linear = _matrix(weights)

    def autoregression(x: Wire) -> Wire:
        history = scaling.wired_forward(x[layout.past[:, 0]])
        level = mean(history)
        return level + linear(history - level)

    return graph(autoregression).init(layout.dom)


def undo_transform(net: Network, scaling: TargetScaling, is_non_negative: bool) -> Network:
    """Append layers that undo any logarithm of the target, and a ReLU if it is never negative."""

    def in_units(ys: Wire) -> Wire:
        return scaling.wired_backward(ys)

    net = net if scaling.shift is None else (net >> graph(in_units)).init()
    return (net >> relu).init() if is_non_negative else net


@final
@dataclass(frozen=True, eq=False)
class DirectForecaster:
    """Builds a network that forecasts all steps at once, standardised by a `sample` of windows."""

    sample: Origins
    scaling: TargetScaling
    weights: Floats  # of the ridge regression that the linear path starts from

    def network(self, units: int, blocks: int, seed: int) -> Network:
        """Build a regression on the known columns and calendar, with autoregressive errors.

        If `blocks` is above 0, both the regression and the autoregression gain a perceptron. The
        output is on the scale of the transformed target.
        """
        layout, xs = self.sample.layout, self.sample.inputs()
        window, horizon, lag = layout.window, layout.horizon, layout.lag
        linear, correction = frozen(_matrix(self.weights)), _at_zero(dense(horizon, bias=False))
        block = dense(units, "relu", bias=False) >> _with_weights(
            dense(units, bias=False), lambda weights: _DAMPING * weights
        )
        perceptron = dense(units, bias=False)
        for _ in range(blocks):
            perceptron = perceptron >> residual(block)
        perceptron = perceptron >> relu >> _at_zero(dense(horizon, bias=False))
        effects = self._effects(xs, bool(blocks))
        # One reading near 0 is a huge outlier among logarithms, and could send the forecast far up.
        # So it rises over the window's mean only so far as a trend could, and a little more.
        reach = 1.5 + 3 * horizon / window

        def forecast(x: Wire) -> Wire:
            history = self.scaling.wired_forward(x[layout.past[:, 0]])
            level = mean(history)
            history = history - level
            size = (
                self._typical_deviation() or mean(activation("abs")(history)) + self.scaling.floor
            )
            if layout.given.size:
                effect = effects(x)
                effect = (effect - mean(effect[:window])) * size
                history, level = history - effect[:window], level + effect[window:]
            parts = [history[lag:] - history[:-lag]] if lag < window else []
            parts += [_DAMPING * history[-lag:]]
            parts += [_DAMPING * size * context for context in self._context(x, xs)]
            features = concat(tuple(parts)) if len(parts) > 1 else parts[0]
            ys = linear(history) + _DAMPING * correction(features)
            ys = ys + perceptron(features) if blocks else ys
            if self.scaling.shift is not None:
                ys = ys - relu(ys - reach * reduce("max")(history))
            return level + ys

        return graph(forecast).init(layout.dom, seed=seed)

    @property
    def _has_many(self) -> bool:
        return self.sample.stack.names != [()]

    def _typical_deviation(self) -> float | None:
        """Return the transformed target's mean absolute deviation within a window.

        Return None if there are many series and the target is not log-transformed, since each
        window then needs its own scale.
        """
        if self._has_many and self.scaling.shift is None:
            return None
        history = self.scaling.forward(self.sample.history())
        return float(np.abs(history - history.mean(1, keepdims=True)).mean()) + self.scaling.floor

    def _standardise(self, x: Wire, xs: Floats, places: Ints) -> Wire:
        """Standardise the inputs `x[places]` by the sample `xs`. One-hot inputs are only centred.

        The last axis of `places` runs over the columns.
        """
        centre, spread = moments(xs[:, places].reshape(-1, places.shape[-1]))
        is_number = self.sample.layout.entries.levels[places.reshape(-1, len(centre))[0]] == NUMBER
        return (x[places] - centre) / np.where(is_number, spread, 1)

    def _context(self, x: Wire, xs: Floats) -> list[Wire]:
        layout, parts = self.sample.layout, []
        if (recent := layout.past[-_RECENT:, 1:]).size:
            cut = activation("ramp")(
                self._standardise(x, xs, recent) / (2 * _CLIP_DEVIATIONS) + 0.5
            )
            parts += [(2 * _CLIP_DEVIATIONS * (cut[step] - 0.5)) for step in range(len(recent))]
        if layout.constants.size:
            parts.append(self._standardise(x, xs, layout.constants))
        return parts

    def _effects(self, xs: Floats, is_deep: bool) -> Architecture:
        """Build layers for what the calendar and columns known in advance add at each step."""
        layout = self.sample.layout
        hidden = conv(_EFFECT_UNITS, 1, "relu")
        linear, perceptron = _at_zero(conv(1, 1)), hidden >> hidden >> _at_zero(conv(1, 1))
        if any(reading.role == "known" for reading in layout.readings):
            slopes = self._slopes(xs)

            def starting(weights: Floats) -> Floats:
                """Return the initial weights. The bias and the constants' weights are zero."""
                first = np.pad(slopes, (0, weights.size - len(slopes))) if weights.ndim > 1 else 0
                return np.reshape(first, weights.shape)

            linear = _with_weights(conv(1, 1), starting)

        def effects(x: Wire) -> Wire:
            parts = self._given(x, xs)
            if layout.constants.size and is_deep:
                constants = self._standardise(x, xs, layout.constants)
                shape = layout.span, *constants.shape
                parts.append(record(Broadcast(constants.type, shape), (constants,)))
            rows = concat(tuple(parts)) if len(parts) > 1 else parts[0]
            return (linear(rows) + perceptron(rows) if is_deep else linear(rows))[:, 0]

        return graph(effects)

    def _given(self, x: Wire, xs: Floats) -> list[Wire]:
        return [self._standardise(x, xs, self.sample.layout.given), *self._within_series(x, xs)]

    def _slopes(self, xs: Floats) -> Floats:
        """Estimate the linear effects of the known columns and calendar, by ridge regression.

        The autoregression is held fixed. The result initialises those weights, since gradient
        descent from zero has too few steps to reach a large effect.
        """
        layout, window = self.sample.layout, self.sample.layout.window

        def given(x: Wire) -> Wire:
            parts = self._given(x, xs)
            return concat(tuple(parts)) if len(parts) > 1 else parts[0]

        rows = np.asarray(graph(given).init(layout.dom).batch(xs), float)
        rows = rows - rows[:, :window].mean(1, keepdims=True)
        history, ys, weights = WeightedExamples.of(self.sample, self.sample.history(), self.scaling)
        level = history.mean(1, keepdims=True)
        size = (
            self._typical_deviation()
            or np.abs(history - level).mean(1, keepdims=True) + self.scaling.floor
        )
        errors = ((ys - level - (history - level) @ self.weights.T) * weights).ravel()
        design = rows[:, window:] - self.weights[None] @ rows[:, :window]
        design = (design * (size * weights)[..., None]).reshape(len(errors), -1)
        unexplained = errors - design @ np.linalg.lstsq(design, errors, rcond=1e-6)[0]
        # A slope is expected to be about 1, and the horizons overlap, so each step counts often.
        penalty = (layout.horizon * np.mean(unexplained**2) + 1e-9) * np.eye(design.shape[1])
        return np.linalg.solve(design.T @ design + penalty, design.T @ errors)

    def _within_series(self, x: Wire, xs: Floats) -> list[Wire]:
        """Return each numeric column known in advance, such as price, relative to its window mean.

        This makes series comparable, since one product's low price is another's high one. A column
        that is always positive is compared on a log scale.
        """
        layout, parts = self.sample.layout, []
        for places in layout.given.T if self._has_many else ():
            if (column := layout.entries.columns[places[0]]) >= len(layout.readings):
                break
            reading = layout.readings[column]
            if reading.category is None and reading.range and reading.range != (0, 1):
                least = 0 if reading.origin else reading.range[0]
                scaling = TargetScaling(least / 100 if least > 0 else None)
                seen = scaling.forward(xs[:, places[: layout.window]])
                _, spread = moments((seen - seen.mean(1, keepdims=True)).ravel())
                values = scaling.wired_forward(x[places[:, None]])
                parts.append((values - mean(values[: layout.window])) / spread)
        return parts
