"""The gradient methods, which Captum calls Saliency, InputXGradient and IntegratedGradients.

The gradient is from Simonyan, Vedaldi and Zisserman (2014), and keeps its sign here. Its product
with the input is from Shrikumar et al. (2016), and its integral from Sundararajan, Taly and Yan
(2017).
"""

import functools
from dataclasses import dataclass
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from glassfold.attribution.backward import Backward, Features, Found, Method, floats, run
from glassfold.attribution.blends import amount, between, ends
from glassfold.core.batches.entries import over
from glassfold.core.precision import Float
from glassfold.core.semantics.compiling import program
from glassfold.core.semantics.large import rows_at_once
from glassfold.core.semantics.xla_options import for_gradients
from glassfold.core.term import Network
from glassfold.core.types import Type
from glassfold.core.values import Numeric, Value
from glassfold.ndarrays import Floats, Ints

_ROWS_AT_ONCE = 256


@final
@dataclass(frozen=True)
class Gradient(Backward):
    uses_baseline = promises_sum = False

    def score(self, value: jax.Array, cotangent: jax.Array) -> jax.Array:
        return amount(cotangent)


@final
@dataclass(frozen=True)
class GradientTimesInput(Backward):
    uses_baseline = promises_sum = False

    def score(self, value: jax.Array, cotangent: jax.Array) -> jax.Array:
        return amount(value) * amount(cotangent)


@final
@dataclass(frozen=True)
class IntegratedGradients(Method):
    """The gradient along the line from the baseline, by Gauss–Legendre quadrature."""

    steps: int = 64

    def __call__(
        self, net: Network, x: Value, baseline: Value, index: Ints, features: Features, dtype: Float
    ) -> Found:
        most = rows_at_once(net, x, _ROWS_AT_ONCE)
        points, weights = _quadrature(self.steps, max(1, most // len(index)))
        line = points.astype(dtype), weights.astype(dtype)
        return jax.device_get(_integrated(net, x, baseline, index, line, dtype))


@functools.cache
def _quadrature(steps: int, most: int) -> tuple[Floats, Floats]:
    """Points and weights on [0, 1], in blocks of equal size. A filler has no weight."""
    from scipy.special import roots_legendre

    points, weights = roots_legendre(steps)
    blocks = -(-steps // most)
    filler = 0, -steps % blocks
    return (
        np.pad((points + 1) / 2, filler, "edge").reshape(blocks, -1),
        np.pad(weights / 2, filler).reshape(blocks, -1),
    )


@program("dtype", tune=lambda **_: for_gradients())
def _integrated(
    net: Network, x: Value, baseline: Value, index: Numeric, line: Value, dtype: Float
) -> Found:
    first, last = ends(net.dom, baseline, x, dtype)
    index, output = run(net, last, index, dtype)
    copies = line[0].shape[1]
    many = jax.tree.map(lambda a: jnp.repeat(a, copies, axis=0), (baseline, x, index))

    def weighed_outputs(share: Value, points: jax.Array, weights: jax.Array) -> jax.Array:
        def spread(_: Type, share: jax.Array) -> jax.Array:
            along = jnp.tile(points, len(share)).reshape(-1, *[1] * (share.ndim - 1))
            return jnp.repeat(share, copies, axis=0) + along

        shares = over(net.dom, spread, eqx.combine(share, x))
        outputs = run(net, between(net.dom, many[0], many[1], shares), many[2], dtype)[1]
        return (outputs * jnp.tile(weights, len(index))).sum()

    # The derivative in the share is the gradient times the distance from the baseline.
    none = over(net.dom, lambda _, leaf: jnp.zeros(leaf.shape, dtype), x)

    def add(total: Value, block: tuple[jax.Array, jax.Array]) -> tuple[Value, None]:
        return jax.tree.map(jnp.add, total, jax.grad(weighed_outputs)(floats(none), *block)), None

    scores = eqx.combine(jax.lax.scan(add, floats(none), line)[0], x)
    return Found(scores, index, output, run(net, first, index, dtype)[1])
