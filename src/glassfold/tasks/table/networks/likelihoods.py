"""Likelihoods of a table's target. Each gives a training loss and the model's last layer."""

import abc
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
import optax

from glassfold.core.primitives.affine import Rescale
from glassfold.core.term import Network
from glassfold.core.types import Array
from glassfold.core.values import Fixed
from glassfold.core.wiring import graph
from glassfold.data.notes import note
from glassfold.data.schema.columns import NumberColumn
from glassfold.data.schema.targets import Classes, Quantity, Target
from glassfold.errors import counted
from glassfold.layers.activations import activation
from glassfold.ndarrays import Floats
from glassfold.tasks import outputs
from glassfold.tasks.calibration import fit_calibration
from glassfold.training.objectives import Objective

_SKEWED = 1.0  # the skewness from which a target that is never negative is taken to be like a count


class Truth(NamedTuple):
    """The target, the sample weight and the output offset of each row, as the loss takes them."""

    y: np.ndarray
    weight: Floats
    offset: Floats  # is added to the network's raw outputs: the prediction without it


def _weighted(loss: Objective) -> Objective:
    return Objective(lambda z, truth: truth[1] * loss.each(z + truth[2], truth[0]))


def _poisson(z: jax.Array, y: jax.Array) -> jax.Array:
    mean = jax.nn.softplus(z[0]) + 1e-6
    return mean - y + jax.scipy.special.xlogy(y, y) - y * jnp.log(mean)


_SQUARED = _weighted(Objective(lambda z, y: jnp.square(z[0] - y)))
_POISSON = _weighted(Objective(_poisson))
_BINARY = _weighted(Objective(lambda z, y: optax.sigmoid_binary_cross_entropy(z[0], y)))
_CLASSES = _weighted(
    Objective(lambda z, y: optax.softmax_cross_entropy_with_integer_labels(z, y.astype(jnp.int32)))
)


@dataclass(frozen=True)
class Likelihood(abc.ABC):
    """A probability model of the target, which gives the training loss and the last layer.

    In its methods, `zs` are the ensemble members' raw outputs on held-out `rows`, offsets included.
    """

    objective: Objective
    ys: np.ndarray  # as the objective takes them
    weights: Floats
    prior: Floats  # the raw outputs of a model that ignores its input
    signs: Floats  # 1 or −1: whether each raw output raises or lowers the prediction
    is_positive: ClassVar[bool] = False  # whether every prediction is

    @property
    def units(self) -> int:
        return len(self.prior)

    @abc.abstractmethod
    def loss(self, zs: Floats, rows: np.ndarray) -> float: ...

    @abc.abstractmethod
    def residuals(self, zs: Floats, rows: np.ndarray) -> Floats:
        """Return the true target minus its predicted mean, as rows × raw outputs."""

    @abc.abstractmethod
    def last_layer(self, zs: Floats, rows: np.ndarray) -> Network:
        """Fit the layer from raw outputs to calibrated logits, or to the target's units."""


@final
@dataclass(frozen=True)
class _Categorical(Likelihood):
    """The likelihood of classes. Two classes have one raw output, the log-odds of the second."""

    def _logits(self, zs: Floats) -> Floats:
        return zs * [[-0.5, 0.5]] if self.units == 1 else zs

    def loss(self, zs: Floats, rows: np.ndarray) -> float:
        """Return the log loss after temperature scaling.

        Mere overconfidence, which scaling removes, then does not end training (Berta et al., 2025).
        """
        return fit_calibration(self._logits(zs), self.ys[rows], self.weights[rows]).loss

    def residuals(self, zs: Floats, rows: np.ndarray) -> Floats:
        chances = outputs.probabilities(self._logits(zs))
        return (np.eye(chances.shape[1])[self.ys[rows]] - chances)[:, -self.units :]

    def last_layer(self, zs: Floats, rows: np.ndarray) -> Network:
        scale, shift, _ = fit_calibration(self._logits(zs), self.ys[rows], self.weights[rows])
        scales = scale * self._logits(np.ones((1, self.units)))[0]
        return graph(lambda z: z * scales + shift).init(Array(self.units))


@final
@dataclass(frozen=True)
class _Normal(Likelihood):
    mean: float
    scale: float

    def loss(self, zs: Floats, rows: np.ndarray) -> float:
        return float(np.average(self.residuals(zs, rows)[:, 0] ** 2, weights=self.weights[rows]))

    def residuals(self, zs: Floats, rows: np.ndarray) -> Floats:
        return self.ys[rows, None] - zs

    def last_layer(self, zs: Floats, rows: np.ndarray) -> Network:
        return Rescale(Array(1), Fixed(self.scale), Fixed(self.mean))


@final
@dataclass(frozen=True)
class _Poisson(Likelihood):
    """The Poisson likelihood, for a skewed target that is never negative.

    Its deviance is least at the mean, as the squared error is, but a few large values do not
    dominate it. The softplus keeps a prediction positive, and cannot overshoot as `exp` can.
    """

    is_positive = True
    mean: float

    def loss(self, zs: Floats, rows: np.ndarray) -> float:
        ys, means = self.ys[rows], np.logaddexp(0, zs[:, 0]) + 1e-6
        deviances = means - ys + ys * np.log(np.maximum(ys, 1e-30) / means)
        return float(np.average(deviances, weights=self.weights[rows]))

    def residuals(self, zs: Floats, rows: np.ndarray) -> Floats:
        return self.ys[rows, None] - np.logaddexp(0, zs)

    def last_layer(self, zs: Floats, rows: np.ndarray) -> Network:
        return graph(lambda z: activation("softplus")(z) * self.mean).init(Array(1))


def choose_likelihood(
    target: Target, ys: np.ndarray, weights: Floats, may_bend: bool
) -> Likelihood:
    """Choose the target's likelihood: categorical, normal, or Poisson for a skewed count or size.

    Poisson needs a nonlinear last layer, so it is chosen only if `may_bend` is set.
    """
    if isinstance(target, Classes):
        logs = np.log(np.bincount(ys, weights, target.outputs) + 0.5)
        signs = np.where(np.arange(target.outputs) == target.positive_class, 1.0, -1.0)
        if target.outputs == 2:
            return _Categorical(_BINARY, ys, weights, np.diff(logs), signs[1:])
        return _Categorical(_CLASSES, ys, weights, logs - logs.mean(), signs)
    mean, scale, up = float(np.average(ys, weights=weights)), float(ys.std()) or 1.0, np.ones(1)
    is_skewed = np.mean((ys - ys.mean()) ** 3) > _SKEWED * scale**3
    if may_bend and is_skewed and ys.min() >= 0 and not target.origin:
        return _Poisson(_POISSON, ys / mean, weights, np.log(np.expm1([1.0])), up, mean)
    return _Normal(_SQUARED, (ys - mean) / scale, weights, np.zeros(1), up, mean, scale)


def clip_outliers(target: Quantity, ys: Floats) -> Floats:
    """Move the few targets that lie far beyond all the others to the nearest usual value."""
    column = NumberColumn(target.name, 0, 0, False).fit_outliers(ys)
    if not (is_outlier := column.are_outliers(ys)).any():
        return ys
    text, redacted = (
        f"The target {target.name!r} lies far beyond its usual values in "
        f"{counted(is_outlier.sum(), 'row')}, as with {example}. "
        "The network was trained on the nearest usual value instead."
        for example in (f"{ys[is_outlier][0] + target.origin:g}", "…")
    )
    note(text, without_numbers=redacted)
    return np.clip(ys, ys[~is_outlier].min(), ys[~is_outlier].max())
