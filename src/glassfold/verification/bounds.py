"""`gf.bounds`: a box that holds every output of a box of inputs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from glassfold.core.batches.entries import arrays, over
from glassfold.core.batches.padding import example
from glassfold.core.paths import spell
from glassfold.core.precision import DOUBLE, Float, computing_in, handed_over, x64_is_on
from glassfold.core.primitives.families import Rows
from glassfold.core.primitives.nonlinear import Custom
from glassfold.core.recursion import nodes
from glassfold.core.semantics.compiling import is_staging, program
from glassfold.core.semantics.running import dtype_for
from glassfold.core.term import Network, check_network
from glassfold.core.types import Token, Type
from glassfold.core.values import Numeric, Value, is_traced
from glassfold.errors import GlassfoldError, choose
from glassfold.verification.boxes import Box, Rounding, boxed, ends
from glassfold.verification.propagation.alpha_crown import Effort, output_box, tightened
from glassfold.verification.propagation.ibp import Setting, ibp
from glassfold.verification.regions import batch_of_ends, boxed_value, rounded

METHODS = {"linear": Effort(inner_steps=3), "interval": None}


def bounds(
    net: Network, lower: Value, upper: Value, *, method: str = "linear"
) -> tuple[Value, Value]:
    """Two outputs between which lies `net(x)`, for every `x` from `lower` to `upper`.

    That holds in real arithmetic, and as the network runs with any order of summation.

    Args:
        net: The network. It cannot hold a Python function as an activation.
        lower, upper: The ends of the box, each written as one input is. A token ranges over all
            from its lower value to its upper one.
        method: "linear" is back-substitution, and is never wider than "interval", which carries a
            box forward through each layer and is quicker.

    Returns:
        A pair `(low, high)`, each shaped like one output. Where the network may overflow or give
        NaN, the bounds are infinite.

    Example:
        >>> net = gf.layer([[1.0, 0], [1, 0]]) >> gf.layer([[1.0, -1, 0]])  # x − x
        >>> [round(float(y[0]), 9) for y in gf.bounds(net, [0.0], [1.0], method="interval")]
        [-1.0, 1.0]
        >>> bool(max(abs(y[0]) for y in gf.bounds(net, [0.0], [1.0])) < 1e-9)
        True
    """
    effort, dtype = choose("method", method, METHODS), dtype_for(check_boundable(net), lower)
    # Bounds on a float32 network lose less in float64, but a caller's own trace cannot widen.
    own = DOUBLE if x64_is_on() or not (is_staging() or is_traced((net, lower, upper))) else dtype
    with computing_in(own, net, lower, upper):
        given = batch_of_ends(
            net.dom, [lower], [upper], own if is_traced((lower, upper)) else DOUBLE
        )
        setting = Setting(Rounding(dtype, own), _tokens_vary(net.dom, *given))
        low, high = _outward(net.dom, *given, dtype)
        x = boxed(net.dom, low, high)
        found = _bounded(net, x, setting, None)
        if effort is not None:  # two programs may round differently, so meet them
            found = _met(_bounded(net, x, setting, effort), found, net.cod)
        least, most = ends(net.cod, found if is_traced(found) else jax.device_get(found))
        low, high = (example(end, 0) for end in _outward(net.cod, least, most, dtype))
    return handed_over(low), handed_over(high)


@program("setting", "effort", tune=True)
def _bounded(net: Network, x: Value, setting: Setting, effort: Effort | None) -> Value:
    own = setting.rounding.own
    x = jax.tree.map(lambda a: a.astype(own) if a.dtype.kind == "f" else a, x)
    x = over(
        net.dom, lambda atom, b: b if isinstance(atom, Token) else setting.rounding.checked(b), x
    )
    if effort is None:
        return ibp(net, x, Rows(1, own), setting).y
    relaxed = tightened(net, x, 1, setting, effort)
    return boxed_value(
        net.cod, ends(net.cod, relaxed.intervals.y)[0], output_box(relaxed, effort), own
    )


@functools.partial(jax.jit, static_argnums=2)
def _met(one: Value, other: Value, type_: Type) -> Value:
    def met(_: Type, a: Box, b: Box) -> Box:
        return Box(jnp.fmax(a.lower, b.lower), jnp.fmin(a.upper, b.upper))

    return over(type_, met, one, other)


def _outward(type_: Type, lower: Value, upper: Value, dtype: Float) -> tuple[Value, Value]:
    def toward(direction: int, end: Value) -> Value:
        def moved(atom: Type, a: Numeric) -> Numeric:
            if isinstance(atom, Token):
                return a
            xp = jnp if is_traced(a) else np
            return rounded(xp.where(xp.isnan(a), direction * np.inf, a), dtype, direction)

        return over(type_, moved, end)

    return toward(-1, lower), toward(1, upper)


def _tokens_vary(type_: Type, lower: Value, upper: Value) -> bool:
    pairs = zip(arrays(type_, lower), arrays(type_, upper), strict=True)
    return any(a.dtype.kind == "i" and (is_traced((a, b)) or np.any(a != b)) for a, b in pairs)


def check_boundable(net: object) -> Network:
    for path, node in nodes(checked := check_network(net)):
        if isinstance(node, Custom):
            raise GlassfoldError(
                f"Cannot bound {spell(path)}: its activation {node.label} is Python code, whose "
                "shape is unknown. Use a named activation, or wire it with gf.graph."
            )
    return checked
