"""`gf.bounds` as a JAX program, which can be compiled, mapped and differentiated."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from glassfold.core.batches.entries import arrays, over
from glassfold.core.primitives.families import Rows
from glassfold.core.pytrees import is_traced
from glassfold.core.semantics.compiling import program
from glassfold.core.term import Network
from glassfold.core.types import Token, Type
from glassfold.core.values import Value
from glassfold.flat_graph.boxes import Box, Rounding
from glassfold.verification.inputs import value_of
from glassfold.verification.traced.alpha_crown import Budget, output_box, tighten_bounds
from glassfold.verification.traced.boxed import boxed, ends
from glassfold.verification.traced.ibp import Setting, ibp

EFFORT = Budget(inner_steps=3)


def traced_bounds(
    net: Network, lower: Value, upper: Value, rounding: Rounding, is_linear: bool
) -> tuple[Value, Value]:
    """Bound the outputs over one box, whose ends are given as batches of one."""
    x = boxed(net.dom, lower, upper)
    setting = Setting(rounding, _tokens_vary(net.dom, lower, upper))
    y = _bound(net, x, setting, None)
    if is_linear:  # two programs may round differently, so intersect their bounds
        y = _intersect(_bound(net, x, setting, EFFORT), y, net.cod)
    return ends(net.cod, y)


@program("setting", "effort")
def _bound(net: Network, x: Value, setting: Setting, effort: Budget | None) -> Value:
    dtype = setting.rounding.bounds
    x = jax.tree.map(lambda a: a.astype(dtype) if a.dtype.kind == "f" else a, x)
    x = over(
        net.dom, lambda atom, b: b if isinstance(atom, Token) else setting.rounding.checked(b), x
    )
    if effort is None:
        return ibp(net, x, Rows(1, dtype), setting).y
    relaxed = tighten_bounds(net, x, 1, setting, effort)
    like, y = ends(net.cod, relaxed.intervals.y)[0], output_box(relaxed, effort)
    return boxed(net.cod, value_of(net.cod, like, y.lower), value_of(net.cod, like, y.upper))


@functools.partial(jax.jit, static_argnums=2)
def _intersect(one: Value, other: Value, type_: Type) -> Value:
    def intersect(_: Type, a: Box, b: Box) -> Box:
        return Box(jnp.fmax(a.lower, b.lower), jnp.fmin(a.upper, b.upper))

    return over(type_, intersect, one, other)


def _tokens_vary(type_: Type, lower: Value, upper: Value) -> bool:
    pairs = zip(arrays(type_, lower), arrays(type_, upper), strict=True)
    return any(a.dtype.kind == "i" and (is_traced((a, b)) or np.any(a != b)) for a, b in pairs)
