"""Compute the gradient of a loop's dense layers as one matrix product after the loop.

A dense layer's gradient is `Σₜ δₜ ⊗ inputₜ`, where δₜ is the gradient at its output. Left to
itself, JAX adds each step's outer product to a whole matrix. Here each step is given a placeholder,
and returns its input and δₜ as if they were that placeholder's gradient. They are then stacked and
multiplied once.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from glassfold.core.combinators import Chain, Graph, Named, Parallel
from glassfold.core.paths import Path
from glassfold.core.primitives.families import Primitive
from glassfold.core.primitives.routing import Concat
from glassfold.core.primitives.weighted import Dense, add_bias
from glassfold.core.semantics.tuning import RowTimes
from glassfold.core.semantics.walk import Rule, Scope
from glassfold.core.term import Network
from glassfold.core.types import atoms, expect_array
from glassfold.core.values import Value

WeightAndBias: TypeAlias = tuple[jax.Array, jax.Array | None]  # the weight is units × inputs
Placeholder: TypeAlias = tuple[jax.Array, jax.Array]  # shaped like a layer's input and its output
STACKING_COST = 2  # the cost of stacking one number, relative to that of updating one weight


def defer_outer_products(
    body: Network, length: int, scope: Scope
) -> tuple[list[Placeholder], Callable[[list[Placeholder]], Rule]]:
    """Prepare a loop so that its dense layers' gradients are computed once, after its last step.

    Return placeholders that collect each step's inputs and gradients, and a function that takes one
    step's placeholders and returns the function that runs that step's primitives. This supports
    only reverse-mode differentiation, so it is only for gradients that glassfold takes itself.
    """
    rows, dtype = scope.rows.count, scope.rows.dtype
    layers = {
        path: _Layer.of(jax.tree.map(lambda a: a.astype(dtype), (weight, bias)), sizes)
        for path, (weight, bias), sizes in _dense_layers_called_once(body, scope.path)
        if weight.size > STACKING_COST * rows * sum(weight.shape)
    }
    # A layer whose input has several parts concatenates them itself, so the link before it is
    # skipped.
    concatenations = {
        (*at[:-1], int(at[-1]) - 1) for at, layer in layers.items() if len(layer.backward) > 1
    }

    def rule_with(placeholders: list[Placeholder]) -> Rule:
        by_path = dict(zip(layers, placeholders, strict=True))

        def rule(node: Primitive, x: Value, at: Scope) -> Value:
            if at.path in by_path:
                return _dense(layers[at.path], tuple(atoms(x)), by_path[at.path])
            return x if at.path in concatenations else scope.rule(node, x, at)

        return rule

    return [_placeholders(layer.affine, length, rows) for layer in layers.values()], rule_with


class _Layer(NamedTuple):
    """A dense layer's weights, in one layout for the forward pass and another for the backward.

    For small batches that is up to 3 times as fast as one layout. The backward matrix is split by
    the concatenated inputs of the layer, since often one of them needs no gradient.
    """

    affine: WeightAndBias
    forward: jax.Array
    backward: list[jax.Array]

    @staticmethod
    def of(affine: WeightAndBias, sizes: list[int]) -> "_Layer":
        weight, _ = affine
        return _Layer(affine, weight.T, [*jax.lax.split(weight, sizes, axis=1)])


def _dense_layers_called_once(
    net: Network, path: Path, before: Network | None = None
) -> Iterator[tuple[Path, WeightAndBias, list[int]]]:
    """Yield each dense layer that is called just once, with the sizes of its input's parts.

    Two calls would add up their inputs in one placeholder.
    """
    if isinstance(net, Dense | RowTimes):
        affine = net.effective() if isinstance(net, Dense) else (net.matrix.T, net.bias)
        parts = atoms(before.dom if isinstance(before, Concat) else net.dom)
        yield path, affine, [expect_array(part).size for part in parts]
    elif isinstance(net, Chain):
        for at, link in enumerate(net.links):
            yield from _dense_layers_called_once(
                link, (*path, at), net.links[at - 1] if at else None
            )
    elif isinstance(net, Named | Parallel | Graph):
        calls = Counter(box for box, _ in net.steps) if isinstance(net, Graph) else Counter()
        for box, (key, part) in enumerate(net.parts.items()):
            if calls[box] <= 1:
                yield from _dense_layers_called_once(part, (*path, key))


def _matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision="highest")


@jax.custom_vjp
def _dense(layer: _Layer, parts: tuple[jax.Array, ...], placeholder: Placeholder) -> jax.Array:
    return _forward(layer, parts, placeholder)[0]


def _forward(
    layer: _Layer, parts: tuple[jax.Array, ...], _: Placeholder
) -> tuple[jax.Array, Value]:
    x = jnp.concatenate(parts, axis=1)
    return add_bias(_matmul(x, layer.forward), layer.affine[1]), (layer.backward, x)


def _backward(
    residuals: Value, erosion: jax.Array
) -> tuple[None, tuple[jax.Array, ...], Placeholder]:
    matrices, x = residuals
    return None, tuple(_matmul(erosion, matrix) for matrix in matrices), (x, erosion)


_dense.defvjp(_forward, _backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _placeholders(layer: WeightAndBias, length: int, rows: int) -> Placeholder:
    weight, _ = layer
    units, inputs = weight.shape
    placeholder = functools.partial(jnp.zeros, dtype=weight.dtype)
    return placeholder((length, rows, inputs)), placeholder((length, rows, units))


def _gradient(
    length: int, rows: int, bias: jax.Array | None, stacked: Placeholder
) -> tuple[WeightAndBias]:
    inputs, erosions = (jax.lax.collapse(each, 0, 2) for each in stacked)
    return ((_matmul(erosions.T, inputs), None if bias is None else erosions.sum(0)),)


_placeholders.defvjp(
    lambda layer, *extent: (_placeholders.fun(layer, *extent), layer[1]), _gradient
)
