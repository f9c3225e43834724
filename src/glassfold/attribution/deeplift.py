"""DeepLIFT (Shrikumar, Greenside and Kundaje, 2017), with its rescale rule.

A point and its baseline go forward, and multipliers go backward. Averaged over a background, this
is DeepSHAP (Lundberg and Lee, 2017), which Captum calls DeepLiftShap.

Each rule gives a linear map that takes the difference of a primitive's inputs exactly to the
difference of its outputs. Such maps compose, so the scores of any term add up.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, final

import numpy as np

from glassfold.attribution import direct
from glassfold.attribution.backward import (
    Attribution,
    Backward,
    Features,
    Pullback,
    floats_of,
    pullback,
    with_floats,
    with_pullback,
)
from glassfold.attribution.blends import amount, apply
from glassfold.attribution.losses import LossLayer, mean_gradient
from glassfold.attribution.stagewise import Sinks
from glassfold.core.batches.entries import over
from glassfold.core.precision import Float
from glassfold.core.primitives.along import Along
from glassfold.core.primitives.families import Activation, Affine, Move, Primitive, Rows, rule_for
from glassfold.core.primitives.forest import Forest
from glassfold.core.primitives.matrices import MatMul
from glassfold.core.primitives.nonlinear import Max, Product, Softmax
from glassfold.core.primitives.weighted import Dense
from glassfold.core.pytrees import Pytree
from glassfold.core.semantics.tuning import dense_on_few_rows
from glassfold.core.semantics.walk import Rule, Scope
from glassfold.core.term import Network
from glassfold.core.types import Token, Type
from glassfold.core.values import Value
from glassfold.deferred import jax, jnp
from glassfold.flat_graph import multipliers
from glassfold.flat_graph.forests import shapley
from glassfold.ndarrays import Ints

_MANY_WEIGHTS = 2**16  # in a dense layer, from which reading them is much of its time


@final
class BaselineAndInput(Pytree):
    """The values that the baseline and the input have at one place in the network."""

    baseline: Value
    point: Value


@final
@dataclass(frozen=True)
class DeepLift(Backward):
    has_missing: bool = False  # whether an input holds NaN, which only a forest may read

    def __call__(
        self, net: Network, x: Value, baseline: Value, index: Ints, features: Features, dtype: Float
    ) -> Attribution:
        if any(np.isnan(leaf).any() for leaf in jax.tree.leaves((x, baseline))):
            return Backward.__call__(DeepLift(True), net, x, baseline, index, features, dtype)
        direct_result = direct.deeplift(net, x, baseline, index, dtype)
        return direct_result or super().__call__(net, x, baseline, index, features, dtype)

    def start(self, type_: Type, baseline: Value, x: Value) -> Value:
        return over(type_, lambda _, *both: BaselineAndInput(*both), baseline, x)

    def sides(self, type_: Type, value: Value) -> tuple[Value, Value]:
        baseline = over(type_, lambda _, pair: jax.lax.stop_gradient(pair.baseline), value)
        return baseline, over(type_, lambda _, pair: pair.point, value)

    def rule(self, net: Network, sinks: Sinks) -> Rule:
        def through(node: Primitive, pairs: Value, scope: Scope) -> Value:
            b, x = self.sides(node.dom, pairs)
            if self.has_missing and not isinstance(node, Forest | Move):
                x = over(node.dom, _refusing_missing, b, x)
            if isinstance(node, Dense) and node.weight.size >= _MANY_WEIGHTS:
                return self.start(node.cod, *_dense_on_both(node, scope.rows, b, x))
            fb, fx = (apply(node, side, scope.rows) for side in (b, x))
            if not isinstance(node, Affine):  # an affine map is its own multiplier
                known = jax.lax.stop_gradient((b, x, fb, fx))
                fx = with_pullback(
                    fx, x, rule_for(RULES, node, scope.path)(node, scope.rows, *known)
                )
            return self.start(node.cod, fb, fx)

        return through

    def score(self, value: Any, cotangent: Any) -> jax.Array:
        return amount(cotangent.point) * shapley.change(amount(value.baseline), amount(value.point))


def _refusing_missing(atom: Type, b: jax.Array, x: jax.Array) -> jax.Array:
    """Return `x`, with a multiplier of NaN where it is missing: arithmetic has no rule for that."""
    if isinstance(atom, Token):
        return x
    multiplier = jnp.where(jnp.isnan(b) | jnp.isnan(x), jnp.nan, 1).astype(x.dtype)
    return with_pullback(x, x, pullback(jnp.multiply, multiplier))


def _dense_on_both(
    node: Dense, rows: Rows, b: jax.Array, x: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Apply a dense layer to both runs in one product, which reads its weights once."""
    both = jax.lax.stop_gradient(jnp.concatenate([b, x]))
    fb, fx = jnp.split(dense_on_few_rows(node, both, rows), 2)
    weight = node.effective()[0].astype(x.dtype)
    return fb, with_pullback(fx, x, pullback(_times_weight, weight))


def _times_weight(weight: jax.Array, back: jax.Array) -> jax.Array:
    return jnp.matmul(back, weight, precision="highest")


def _rescale(
    node: Activation, rows: Rows, b: jax.Array, x: jax.Array, fb: jax.Array, fx: jax.Array
) -> Pullback:
    slope = jax.jvp(lambda x: node.apply(x, rows), (x,), (jnp.ones_like(x),))[1]
    return pullback(jnp.multiply, multipliers.rescale(slope, b, x, fb, fx))


def _product(
    node: Product, rows: Rows, b: Value, x: Value, fb: jax.Array, fx: jax.Array
) -> Pullback:
    """Share the change in a product, gate g times signal s, between its factors (Shapley values).

    That is `Δ(g·s) = s̄·Δg + ḡ·Δs`, where a bar is the mean of the baseline's and the input's
    value.
    """
    means = [(one + other) / 2 for one, other in zip(b, x, strict=True)]
    return pullback(lambda gate, signal, back: (back * signal, back * gate), *means)


def _matmul(node: MatMul, rows: Rows, b: Value, x: Value, fb: Value, fx: Value) -> Pullback:
    """Share the change in a matrix product between its factors: `Δ(A·B) = ΔA·B̄ + Ā·ΔB`."""
    means = jax.tree.map(lambda one, other: (one + other) / 2, floats_of(b), floats_of(x))

    def pull(means: Value, back: Value) -> Value:
        def product(factors: Value) -> Value:
            return floats_of(node.apply(with_floats(factors, means), Rows(rows.count, rows.dtype)))

        return jax.vjp(product, floats_of(means))[1](back)[0]

    return pullback(pull, with_floats(means, x))


def _max(node: Max, rows: Rows, b: Value, x: Value, fb: jax.Array, fx: jax.Array) -> Pullback:
    along = Along.of(node, x)
    bare = Along(along.axis, False, along.lengths)  # for the values without their lengths
    multiplier = multipliers.max_multipliers(bare, along.values(b), along.values(x), fx - fb)
    return pullback(
        lambda along, m, back: floats_of(along.like(m * along.spread(back))), along, multiplier
    )


def _softmax(node: Softmax, rows: Rows, b: Value, x: Value, fb: Value, fx: Value) -> Pullback:
    along = Along.of(node, x)
    before, after = (jax.nn.log_softmax(along.lowest_padding(v), along.axis) for v in (b, x))
    mean, share = multipliers.softmax_multipliers(along, along.axis, before, after)

    def pull(along: Along, mean: jax.Array, share: jax.Array, back: Value) -> Value:
        at_logs = along.masked(along.values(back)) * (1 if node.log else mean)
        return floats_of(along.like(at_logs - share * at_logs.sum(along.axis, keepdims=True)))

    return pullback(pull, along, mean, share)


def _forest(node: Forest, rows: Rows, b: jax.Array, x: jax.Array, fb: Value, fx: Value) -> Pullback:
    """Credit each feature with its exact Shapley value against the baseline, which NumPy finds."""
    trees, dtype = node.trees, x.dtype

    def on_host(*words: Ints) -> Ints:
        given = (np.ascontiguousarray(each).view(dtype)[..., 0] for each in words)
        return shapley.multipliers(trees, *given)[..., None].view(np.uint16)

    def pull(values: jax.Array, b: jax.Array, x: jax.Array, back: jax.Array) -> jax.Array:
        # Floats cross as their bits, since the host's thread may have float64 turned off.
        words = [jax.lax.bitcast_convert_type(v, np.uint16) for v in (values, b, x, back)]
        shape = jax.ShapeDtypeStruct(words[2].shape, np.uint16)
        found = jax.pure_callback(on_host, shape, *words, vmap_method="sequential")
        return jax.lax.bitcast_convert_type(found, dtype)

    return pullback(pull, node.values.astype(dtype), b, x)


RULES: dict[type, Callable[..., Pullback]] = {
    Activation: _rescale,
    Product: _product,
    MatMul: _matmul,
    Forest: _forest,
    Max: _max,
    Softmax: _softmax,
    LossLayer: mean_gradient,
}
