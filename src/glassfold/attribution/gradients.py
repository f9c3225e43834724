"""The gradient methods, which Captum calls Saliency, InputXGradient and IntegratedGradients.

The gradient is from Simonyan, Vedaldi and Zisserman (2014), and keeps its sign here. Its product
with the input is from Shrikumar et al. (2016), and its integral from Sundararajan, Taly and Yan
(2017).
"""

import functools
from dataclasses import dataclass
from typing import final

import numpy as np

from glassfold.attribution.backward import (
    Attribution,
    AttributionMethod,
    Backward,
    Features,
    floats_of,
    run_blended,
    with_floats,
)
from glassfold.attribution.blends import amount, endpoints, interpolate
from glassfold.core.batches.entries import over
from glassfold.core.precision import Float
from glassfold.core.semantics.compiling import program
from glassfold.core.semantics.large import rows_at_once
from glassfold.core.semantics.xla_options import for_gradients
from glassfold.core.term import Network
from glassfold.core.types import Type
from glassfold.core.values import Numeric, Value
from glassfold.deferred import jax, jnp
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
class IntegratedGradients(AttributionMethod):
    """Integrates the gradient from the baseline to the input, by Gauss–Legendre quadrature."""

    steps: int = 64

    def __call__(
        self, net: Network, x: Value, baseline: Value, index: Ints, features: Features, dtype: Float
    ) -> Attribution:
        most = rows_at_once(net, x, _ROWS_AT_ONCE)
        points, weights = quadrature(self.steps, max(1, most // len(index)))
        line = points.astype(dtype), weights.astype(dtype)
        return jax.device_get(_integrate(net, x, baseline, index, line, dtype))


@functools.cache
def quadrature(steps: int, most: int) -> tuple[Floats, Floats]:
    """Return quadrature points and weights on [0, 1], in equal blocks padded with zero weights."""
    from scipy.special import roots_legendre

    points, weights = roots_legendre(steps)
    blocks = -(-steps // most)
    filler = 0, -steps % blocks
    return (
        np.pad((points + 1) / 2, filler, "edge").reshape(blocks, -1),
        np.pad(weights / 2, filler).reshape(blocks, -1),
    )


@program("dtype", tune=lambda **_: for_gradients())
def _integrate(
    net: Network, x: Value, baseline: Value, index: Numeric, line: Value, dtype: Float
) -> Attribution:
    first, last = endpoints(net.dom, baseline, x, dtype)
    index, output = run_blended(net, last, index, dtype)
    copies = line[0].shape[1]
    many = jax.tree.map(lambda a: jnp.repeat(a, copies, axis=0), (baseline, x, index))

    def weighted_outputs(share: Value, points: jax.Array, weights: jax.Array) -> jax.Array:
        def spread(_: Type, share: jax.Array) -> jax.Array:
            along = jnp.tile(points, len(share)).reshape(-1, *[1] * (share.ndim - 1))
            return jnp.repeat(share, copies, axis=0) + along

        shares = over(net.dom, spread, with_floats(share, x))
        outputs = run_blended(net, interpolate(net.dom, many[0], many[1], shares), many[2], dtype)[
            1
        ]
        return (outputs * jnp.tile(weights, len(index))).sum()

    # The derivative in the share is the gradient times the distance from the baseline.
    none = over(net.dom, lambda _, leaf: jnp.zeros(leaf.shape, dtype), x)

    def add(total: Value, block: tuple[jax.Array, jax.Array]) -> tuple[Value, None]:
        return jax.tree.map(
            jnp.add, total, jax.grad(weighted_outputs)(floats_of(none), *block)
        ), None

    scores = with_floats(jax.lax.scan(add, floats_of(none), line)[0], x)
    return Attribution(scores, index, output, run_blended(net, first, index, dtype)[1])
