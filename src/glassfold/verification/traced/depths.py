"""Counts the nonlinear layers before each value, so that CROWN can tighten the shallowest first."""

import functools

import jax
import jax.numpy as jnp

from glassfold.core.batches.entries import arrays, over
from glassfold.core.primitives.families import Affine, Move, Primitive, Rows
from glassfold.core.semantics.probe import Probe
from glassfold.core.semantics.walk import Scope, walk
from glassfold.core.term import Network
from glassfold.core.types import Array
from glassfold.core.values import Value
from glassfold.verification.traced.ibp import Place


def depths(
    net: Network, x: Value, rows: Rows, places: dict[str, Place]
) -> dict[str, tuple[jax.Array, ...]]:
    """Return, for each nonlinear layer's operands, how many nonlinear layers come before them. Only
    the sequence lengths and tree shapes of `x` are used."""

    def rule(node: Primitive, x: Value, scope: Scope) -> Value:
        if isinstance(node, Move):
            return node.apply(x, scope.rows)
        operands = arrays(node.dom, x)
        if not isinstance(node, Affine):
            scope.probe.seen[scope.probe.trail] = tuple(operands)
        each = (a.reshape(len(a), -1).max(1).astype(rows.dtype) for a in operands)
        depth = functools.reduce(jnp.maximum, each) + (not isinstance(node, Affine))

        def filled(shape: tuple[int, ...]) -> jax.Array:
            return jax.lax.broadcast_in_dim(depth, shape, (0,))

        if isinstance(node.cod, Array):
            return filled((len(depth), *node.cod.shape))
        return over(node.cod, lambda _, a: filled(a.shape), x)

    probe = Probe(is_on=True, is_tapping=False)
    walk(net, over(net.dom, lambda _, a: jnp.zeros_like(a), x), Scope(rule, rows, probe=probe))
    return {trail: places[trail].unnested(seen) for trail, seen in probe.seen.items()}
