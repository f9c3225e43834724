"""LRP, layer-wise relevance propagation (Bach et al., 2015).

A point goes forward, and relevance goes backward. The ε, γ and z⁺ rules are as in Montavon et al.
(2019), and a gate passes all relevance to its signal, as in Arras et al. (2017). A product of
matrices, and a softmax that comes before one, follow AttnLRP (Achtibat et al., 2024).

The cotangent is the relevance itself. What a rule does not pass on is computed separately and
added to a sink, so checking that the two add up is a real test of the rules.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, final

from glassfold.attribution.backward import Backward, floats_of, pullback, with_floats, with_pullback
from glassfold.attribution.blends import amount, apply
from glassfold.attribution.stagewise import Sinks
from glassfold.core.paths import Path, spell
from glassfold.core.primitives import families
from glassfold.core.primitives.affine import Rescale, Zeros
from glassfold.core.primitives.along import Along
from glassfold.core.primitives.families import Primitive, Rows, rule_for
from glassfold.core.primitives.matrices import MatMul
from glassfold.core.primitives.nonlinear import Max, Product, Softmax
from glassfold.core.primitives.weighted import Conv, Dense
from glassfold.core.recursion import nodes
from glassfold.core.semantics.compiling import with_constants, without_constants
from glassfold.core.semantics.walk import Rule, Scope
from glassfold.core.term import Network
from glassfold.core.values import Fixed, Value
from glassfold.deferred import jax, jnp

RULE_NAMES = ("epsilon", "gamma", "z_plus")
Passed = tuple[Value, Value, Value]  # the relevance that goes on, and the two kinds absorbed


@final
@dataclass(frozen=True)
class Lrp(Backward):
    uses_baseline = False

    rule_name: str = "epsilon"
    epsilon: float = 1e-9
    gamma: float = 0.25
    preprocessing: tuple[Path, ...] = ()  # in these parts, a shift changes units and is not a bias

    def within(self, path: Path) -> "Lrp":
        near = (part for part in self.preprocessing if part[: len(path)] == path[: len(part)])
        return replace(self, preprocessing=tuple(part[len(path) :] for part in near))

    def sinks(self, net: Network, rows: Rows) -> Sinks:
        return {
            (spell(path), cause): jnp.zeros(rows.count, rows.dtype)
            for path, node in nodes(net)
            if isinstance(node, Primitive)
            for cause in _causes(node)
        }

    def rule(self, net: Network, sinks: Sinks) -> Rule:
        attending = _attention_softmaxes(net)

        def through(node: Primitive, x: Value, scope: Scope) -> Value:
            node_sinks = [sinks[spell(scope.path), cause] for cause in _causes(node)]
            examples, rows = len(node_sinks[0]), Rows(scope.rows.count, scope.rows.dtype)
            is_unit = isinstance(node, Rescale) and any(
                scope.path[: len(part)] == part for part in self.preprocessing
            )
            share = _pass_on if is_unit else rule_for(RULES, node, scope.path)
            share = _attention_weights if scope.path in attending else share

            def pull(
                node: Primitive, arrays: list[jax.Array], x: Value, relevance: Value
            ) -> tuple[Value, list[jax.Array]]:
                node = with_constants(node, [Fixed(array) for array in arrays])
                passed, *absorbed = share(self, node, rows, x, relevance)
                # Inside a map each example has many rows, which are adjacent.
                each = [
                    [a.reshape(examples, -1).sum(1) for a in jax.tree.leaves(b)] for b in absorbed
                ]
                return passed, [sum(parts, jnp.zeros(examples, rows.dtype)) for parts in each]

            # A backward rule may not close over a program's arguments, as constants are.
            known, constants = jax.lax.stop_gradient(x), list[Fixed]()
            saved = (
                without_constants(node, constants),
                [constant.array for constant in constants],
                known,
            )
            return with_pullback(apply(node, known, rows), (x, node_sinks), pullback(pull, *saved))

        return through

    def seed(self, output: jax.Array) -> jax.Array:
        return output

    def score(self, value: Value, cotangent: Value) -> jax.Array:
        return amount(cotangent)


def _attention_softmaxes(net: Network) -> set[Path]:
    """Return the paths of the softmaxes that come before a matrix product, as in attention."""
    paths: set[Path] = set()
    waiting: set[Path] = set()
    for path, node in nodes(net):
        if isinstance(node, Softmax) and not node.log:
            waiting.add(path)
        elif isinstance(node, MatMul):
            paths |= waiting
    return paths


def _causes(node: Primitive) -> tuple[str, str]:
    """Return the labels under which the relevance that a primitive does not pass on is reported."""
    return "bias", "initial state" if isinstance(node, Zeros) else "stabiliser"


def _affine(lrp: Lrp, node: Primitive, rows: Rows, x: Value, relevance: Value) -> Passed:
    """Share each output's relevance among an affine layer's inputs, by what each contributes."""
    weigh = _contribution_map(lrp, node, rows, x)
    total, pull = jax.vjp(weigh, floats_of(x))
    bias = weigh(jax.tree.map(jnp.zeros_like, floats_of(x)))
    epsilon = lrp.epsilon if isinstance(node, families.Summing) else 0.0
    rate, stabilised = _rates(relevance, total, epsilon)
    return _times(floats_of(x), pull(rate)[0]), _times(bias, rate), stabilised


def _times(terms: Value, rates: Value) -> Value:
    """Multiply each term of a sum by its rate (relevance per unit), giving 0 where the rate is 0.

    A plain product would keep any NaN in the padding.
    """
    return jax.tree.map(lambda term, rate: jnp.where(rate == 0, 0, term * rate), terms, rates)


def _rates(relevance: Value, total: Value, epsilon: float) -> tuple[Value, Value]:
    """Return `relevance / (total ± ε)`, and the relevance that the stabiliser ε absorbs."""
    margin = jax.tree.map(lambda z: jnp.where(z < 0, -epsilon, epsilon).astype(z.dtype), total)

    def per_unit(r: jax.Array, z: jax.Array, margin: jax.Array) -> jax.Array:
        is_void = (z + margin == 0) | (r == 0)
        return jnp.where(is_void, 0, r / jnp.where(is_void, 1, z + margin))

    def stabilised(r: jax.Array, z: jax.Array, margin: jax.Array, rate: jax.Array) -> jax.Array:
        return jnp.where(z + margin == 0, r, margin * rate)  # a sum of zero has nothing to share by

    rate = jax.tree.map(per_unit, relevance, total, margin)
    return rate, jax.tree.map(stabilised, relevance, total, margin, rate)


def _contribution_map(lrp: Lrp, node: Primitive, rows: Rows, x: Value) -> Callable[[Value], Value]:
    """Return a layer's affine map, as modified by the chosen LRP rule (ε, γ or z⁺) at `x`."""

    def plain(values: Value) -> Value:
        return floats_of(apply(node, with_floats(values, x), rows))

    if lrp.rule_name == "epsilon" or not isinstance(node, Dense | Conv):
        return plain
    if isinstance(node, Dense):
        weight, bias = node.effective()
        node = replace(node, weight=weight, bias=bias, mutable=None, frozen=None)
    raising = jax.tree.map(lambda w: jnp.maximum(w, 0), node)
    lowering = replace(jax.tree.map(lambda w: jnp.minimum(w, 0), node), bias=None)

    def positive(values: Value) -> Value:
        above, below = jnp.where(x > 0, values, 0), jnp.where(x > 0, 0, values)
        return raising.apply(above, rows) + lowering.apply(below, rows)

    def favoured(values: Value) -> Value:
        agreeing = jnp.where(plain(x) < 0, plain(values) - positive(values), positive(values))
        return plain(values) + lrp.gamma * agreeing

    return positive if lrp.rule_name == "z_plus" else favoured


def _pass_on(lrp: Lrp, node: Primitive, rows: Rows, x: Value, relevance: Value) -> Passed:
    """Pass relevance back unchanged, entry by entry. A softmax's denominator gets none."""
    return relevance, (), ()


def _to_signal(lrp: Lrp, node: Primitive, rows: Rows, x: Value, relevance: Value) -> Passed:
    """Give all the relevance of a product `gate × signal` to the signal, as for an LSTM."""
    return (jnp.zeros_like(relevance), relevance), (), ()


def _matmul(lrp: Lrp, node: Primitive, rows: Rows, x: Value, relevance: Value) -> Passed:
    """Apply the ε rule to a matrix product, and give half of each term to each factor.

    That is `Rⱼᵢ = Σₚ AⱼᵢVᵢₚ Rⱼₚ / (2Oⱼₚ + ε)`.
    """
    total, pull = jax.vjp(
        lambda both: floats_of(node.apply(with_floats(both, x), rows)), floats_of(x)
    )
    rate, stabilised = _rates(relevance, jax.tree.map(lambda z: 2 * z, total), lrp.epsilon)
    return _times(floats_of(x), pull(rate)[0]), (), stabilised


def _attention_weights(lrp: Lrp, node: Primitive, rows: Rows, x: Value, relevance: Value) -> Passed:
    """Pass relevance through attention's softmax, by Taylor decomposition at the input.

    That is `Rᵢ = xᵢ(Rᵢ − sᵢΣⱼRⱼ)`. The constant term, `1 − (xᵢ − Σⱼsⱼxⱼ)` of each output, counts as
    a bias.
    """
    along = Along.of(node, x)
    scores, weights = along.values(x), along.values(node.apply(x, rows))
    incoming = along.masked(along.values(relevance))
    passed = scores * (incoming - weights * incoming.sum(along.axis, keepdims=True))
    centred = scores - (weights * scores).sum(along.axis, keepdims=True)
    return floats_of(along.like(passed)), incoming * (1 - centred), ()


def _to_winner(lrp: Lrp, node: Primitive, rows: Rows, x: Value, relevance: Value) -> Passed:
    """Give all of a maximum's relevance to its largest input."""
    along = Along.of(node, x)
    winner = along.winner(x)
    passed = along.like(jnp.where(winner, along.spread(relevance), 0))
    return floats_of(passed), (), jnp.where(winner.any(along.axis), 0, relevance)


RULES: dict[type, Callable[..., Any]] = {
    families.Affine: _affine,
    families.Activation: _pass_on,
    Product: _to_signal,
    MatMul: _matmul,
    Max: _to_winner,
    Softmax: _pass_on,
}
