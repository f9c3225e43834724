"""Writes each affine layer (dense, convolution, batch norm, sum) as `linear(x) + bias`, for
bounds."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from glassfold.core.batches.entries import over
from glassfold.core.primitives.affine import Add, Rescale, Sum
from glassfold.core.primitives.families import Primitive, Rows
from glassfold.core.primitives.weighted import BatchNorm, Conv, Dense, ScaleShift
from glassfold.core.values import Numeric, Value
from glassfold.errors import GlassfoldError
from glassfold.flat_graph.boxes import Rounding
from glassfold.flat_graph.relaxations import scalings

Moments = tuple[Numeric, Numeric]  # a batch norm's mean and variance


class AffineMap(NamedTuple):
    linear: Callable[[Value], jax.Array]
    absolute: Callable[[Value], jax.Array]  # the same map with the size of each weight
    bias: jax.Array
    bias_size: jax.Array
    terms: int  # in the sum for one output
    divisor: int = 1  # at most; the sum is so much larger before it is divided

    def share(self, rounding: Rounding) -> float:
        return rounding.share(self.terms + scalings.TERM_ROUNDINGS)


def affine(
    node: Primitive, x: Value, rows: Rows, rounding: Rounding, statistics: Moments | None = None
) -> AffineMap:
    """Write a layer as `linear(x) + bias`. If given, `statistics` are the mean and variance to use
    in place of a batch norm's stored ones."""

    def weighted(
        layer: Callable[..., Primitive], weight: jax.Array, bias: jax.Array | None, terms: int
    ) -> AffineMap:
        bias = jnp.zeros((), rows.dtype) if bias is None else bias.astype(rows.dtype)
        weight = jax.lax.optimization_barrier(weight)  # or XLA merges it with the next layer's
        maps = [layer(w) for w in (weight, rounding.size(weight.astype(rows.dtype)))]
        linear, absolute = (lambda x, map_=map_: map_.apply(x, rows) for map_ in maps)
        return AffineMap(linear, absolute, bias, rounding.size(bias), terms)

    def diagonal(scaling: scalings.DiagonalConstants) -> AffineMap:
        gains = jax.lax.optimization_barrier(scaling.gain), scaling.gain_size
        linear, absolute = (lambda x, g=g: x * jnp.broadcast_to(g, x.shape) for g in gains)
        return AffineMap(linear, absolute, *scaling[2:])

    match node:
        case Dense():
            weight, bias = node.effective()
            plain = replace(node, bias=None, mutable=None, frozen=None)
            return weighted(lambda w: replace(plain, weight=w), weight, bias, weight.shape[1])
        case Conv():
            terms = node.kernel.size // node.channels
            return weighted(
                lambda w: replace(node, kernel=w, bias=None), node.kernel, node.bias, terms
            )
        case BatchNorm():
            moments = statistics or (node.mean.array, node.variance.array)
            constants = tuple(
                jnp.asarray(a, rows.dtype) for a in (*moments, node.scale, node.shift)
            )
            return diagonal(scalings.normalising(constants, node.epsilon, rounding))
        case Rescale():
            scale, shift = (jnp.asarray(c.array, rows.dtype) for c in (node.scale, node.shift))
            return diagonal(scalings.rescaling(scale, shift, rounding))
        case ScaleShift():
            given = 1 if node.scale is None else node.scale, 0 if node.shift is None else node.shift
            scale, shift = (jnp.asarray(part, rows.dtype) for part in given)
            return diagonal(scalings.rescaling(scale, shift, rounding))
        case Add():
            terms = len(x)
        case Sum():
            terms = jax.tree.leaves(x)[0].shape[1 if node.axis is None else node.axis + 1]
        case _:
            raise GlassfoldError(
                f"Cannot bound {node.label} inside a JAX trace. Call gf.bounds outside jax.jit, "
                "jax.grad and jax.vmap."
            )
    zero = jnp.zeros((), rows.dtype)
    total = lambda x: node.apply(x, rows)  # noqa: E731
    divisor = terms if isinstance(node, Sum) and node.mean else 1
    return AffineMap(total, total, zero, rounding.size(zero), terms, divisor)


def size_of(node: Primitive, form: AffineMap, x: Value, rounding: Rounding) -> jax.Array:
    """Bound `|W| · |x| + |bias|` of an affine layer, to which its rounding error is
    proportional."""
    total = form.absolute(over(node.dom, lambda _, box: rounding.size(box.magnitude), x))
    return total + jnp.broadcast_to(form.bias_size, total.shape)
