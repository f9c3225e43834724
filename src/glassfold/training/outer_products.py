"""The gradient of a loop's dense layers, as one product after the loop.

A dense layer's gradient is `Σₜ erosionₜ ⊗ inputₜ`. Left to itself, JAX adds each step's outer
product to a whole matrix. Here the steps only hand back their inputs and erosions, as if those
were the gradient of a blank that each step was given. Stacked, they multiply once.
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
from glassfold.core.primitives.weighted import Dense, biased
from glassfold.core.semantics.tuning import RowTimes
from glassfold.core.semantics.walk import Rule, Scope
from glassfold.core.term import Network
from glassfold.core.types import atoms, expect_array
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
    rows, dtype = scope.rows.count, scope.rows.dtype
    layers = {
        path: _Layer.of(jax.tree.map(lambda a: a.astype(dtype), (weight, bias)), sizes)
        for path, (weight, bias), sizes in _met_once(body, scope.path)
        if weight.size > STACKING_COST * rows * sum(weight.shape)
    }
    # A layer of several parts joins them itself, in place of the link before it.
    joinings = {(*at[:-1], int(at[-1]) - 1) for at, own in layers.items() if len(own.backward) > 1}

    def rule_with(blanks: list[Blank]) -> Rule:
        own = dict(zip(layers, blanks, strict=True))

        def rule(node: Primitive, x: Value, at: Scope) -> Value:
            if at.path in own:
                return _dense(layers[at.path], tuple(atoms(x)), own[at.path])
            return x if at.path in joinings else scope.rule(node, x, at)

        return rule

    return [_blanks(layer.affine, length, rows) for layer in layers.values()], rule_with


class _Layer(NamedTuple):
    """Each direction has the matrix in its own order: on few rows that is up to 3 times as fast.
    Backward it is cut by the parts of its input, since often one of them needs no erosion."""

    affine: Affine
    forward: jax.Array
    backward: list[jax.Array]

    @staticmethod
    def of(affine: Affine, sizes: list[int]) -> "_Layer":
        weight, _ = affine
        return _Layer(affine, weight.T, [*jax.lax.split(weight, sizes, axis=1)])


def _met_once(
    net: Network, path: Path, before: Network | None = None
) -> Iterator[tuple[Path, Affine, list[int]]]:
    """The dense layers that a walk meets just once, since two visits would add up their inputs;
    each with the sizes of the parts that are joined for it."""
    if isinstance(net, Dense | RowTimes):
        affine = net.effective() if isinstance(net, Dense) else (net.matrix.T, net.bias)
        parts = atoms(before.dom if isinstance(before, Concat) else net.dom)
        yield path, affine, [expect_array(part).size for part in parts]
    elif isinstance(net, Chain):
        for at, link in enumerate(net.links):
            yield from _met_once(link, (*path, at), net.links[at - 1] if at else None)
    elif isinstance(net, Named | Parallel | Graph):
        calls = Counter(box for box, _ in net.steps) if isinstance(net, Graph) else Counter()
        for box, (key, part) in enumerate(net.parts.items()):
            if calls[box] <= 1:
                yield from _met_once(part, (*path, key))


def _times(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision="highest")


@jax.custom_vjp
def _dense(layer: _Layer, parts: tuple[jax.Array, ...], blank: Blank) -> jax.Array:
    return _forward(layer, parts, blank)[0]


def _forward(layer: _Layer, parts: tuple[jax.Array, ...], _: Blank) -> tuple[jax.Array, Value]:
    x = jnp.concatenate(parts, axis=1)
    return biased(_times(x, layer.forward), layer.affine[1]), (layer.backward, x)


def _backward(kept: Value, erosion: jax.Array) -> tuple[None, tuple[jax.Array, ...], Blank]:
    matrices, x = kept
    return None, tuple(_times(erosion, matrix) for matrix in matrices), (x, erosion)


_dense.defvjp(_forward, _backward)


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
