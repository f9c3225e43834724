"""The gradient of a loop's dense layers, as one product after the loop.

A dense layer's gradient is `Σₜ erosionₜ ⊗ inputₜ`. Left to itself, JAX adds each step's outer
product to a whole matrix. Here the steps only hand back their inputs and erosions, as if those
were the gradient of a blank that each step was given. Stacked, they multiply once.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeAlias

import jax
import jax.numpy as jnp

from glassfold.core.combinators import Chain, Graph, Named, Parallel
from glassfold.core.paths import Path
from glassfold.core.primitives.families import Primitive
from glassfold.core.primitives.weighted import Dense, biased
from glassfold.core.semantics.tuning import RowTimes
from glassfold.core.semantics.walk import Rule, Scope
from glassfold.core.term import Network
from glassfold.core.values import Value

Affine: TypeAlias = tuple[jax.Array, jax.Array | None]  # a weight, units × inputs, and its bias
Blank: TypeAlias = tuple[jax.Array, jax.Array]  # shaped like a layer's input and its output
STACKING_COST = 2  # of a number that a step hands back, over that of a weight that it adds to


def multiplied_once(
    body: Network, length: int, scope: Scope
) -> tuple[list[Blank], Callable[[list[Blank]], Rule]]:
    """The blanks of all the steps of a loop, and the rule of a step that has its own.

    The rule has no forward derivative, so it is only for a gradient that we take ourselves.
    """
    layers = {
        path: jax.tree.map(lambda a: a.astype(scope.rows.dtype), (weight, bias))
        for path, (weight, bias) in _met_once(body, scope.path)
        if weight.size > STACKING_COST * scope.rows.count * sum(weight.shape)
    }
    transposes = {path: weight.T for path, (weight, _) in layers.items()}

    def rule_with(blanks: list[Blank]) -> Rule:
        own = dict(zip(layers, blanks, strict=True))

        def rule(node: Primitive, x: Value, at: Scope) -> Value:
            if at.path not in own:
                return scope.rule(node, x, at)
            return _dense(layers[at.path], transposes[at.path], x, own[at.path])

        return rule

    return [_blanks(layer, length, scope.rows.count) for layer in layers.values()], rule_with


def _met_once(net: Network, path: Path) -> Iterator[tuple[Path, Affine]]:
    """The dense layers that a walk meets just once. Two visits would add up their inputs."""
    if isinstance(net, Dense):
        yield path, net.effective()
    elif isinstance(net, RowTimes):
        yield path, (net.matrix.T, net.bias)
    elif isinstance(net, Chain | Named | Parallel | Graph):
        calls = Counter(net.names[box] for box, _ in net.steps) if isinstance(net, Graph) else {}
        for key, part in net.parts.items():
            if calls.get(key, 1) == 1:
                yield from _met_once(part, (*path, key))


def _times(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision="highest")


@jax.custom_vjp
def _dense(layer: Affine, transpose: jax.Array, x: jax.Array, blank: Blank) -> jax.Array:
    """Each direction has the matrix in its own order: on few rows that is up to 3 times as fast."""
    return biased(_times(x, transpose), layer[1])


_dense.defvjp(
    lambda layer, transpose, x, blank: (_dense.fun(layer, transpose, x, blank), (layer[0], x)),
    lambda kept, erosion: (None, None, _times(erosion, kept[0]), (kept[1], erosion)),
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _blanks(layer: Affine, length: int, rows: int) -> Blank:
    weight, _ = layer
    units, inputs = weight.shape
    blank = functools.partial(jnp.zeros, dtype=weight.dtype)
    return blank((length, rows, inputs)), blank((length, rows, units))


def _gradient(length: int, rows: int, bias: jax.Array | None, stacked: Blank) -> tuple[Affine]:
    inputs, erosions = (jax.lax.collapse(each, 0, 2) for each in stacked)
    return ((_times(erosions.T, inputs), None if bias is None else erosions.sum(0)),)


_blanks.defvjp(lambda layer, *extent: (_blanks.fun(layer, *extent), layer[1]), _gradient)
