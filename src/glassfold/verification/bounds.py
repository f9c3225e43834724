"""`gf.bounds`: lower and upper bounds on a network's outputs over a box of inputs."""

import math

import numpy as np

from glassfold.core.batches.entries import flat, over
from glassfold.core.batches.padding import example
from glassfold.core.paths import spell
from glassfold.core.precision import DOUBLE, SINGLE, Float, computing_in, to_caller, x64_is_on
from glassfold.core.primitives.nonlinear import Custom
from glassfold.core.pytrees import is_traced
from glassfold.core.recursion import nodes
from glassfold.core.semantics.running import dtype_for
from glassfold.core.term import Network, check_network
from glassfold.core.types import Token, Type
from glassfold.core.values import Numeric, Value
from glassfold.errors import GlassfoldError, choose
from glassfold.flat_graph.boxes import Box, Rounding, namespace, round_toward
from glassfold.verification.bounding.alpha_crown import Effort, output_box
from glassfold.verification.clock import Clock, on_all_cores
from glassfold.verification.graphs import GraphCache
from glassfold.verification.inputs import batch_of_ends, value_of

METHODS = {"linear": Effort(inner_steps=2, steps=12), "interval": Effort(work=0)}


def bounds(
    net: Network, lower: Value, upper: Value, *, method: str = "linear"
) -> tuple[Value, Value]:
    """Return a lower and an upper bound on `net(x)`, for every `x` from `lower` to `upper`.

    The bounds hold in exact arithmetic, and in floating point with any order of summation.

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
    return bounds_by(GraphCache(net, dtype_for(check_boundable(net), lower)), lower, upper, method)


def bounds_by(graphs: GraphCache, lower: Value, upper: Value, method: str) -> tuple[Value, Value]:
    """Compute `gf.bounds` for the network whose flat graphs are cached in `graphs`. It uses NumPy,
    or JAX if it is called under a transformation such as `jax.jit`."""
    net, dtype, effort = graphs.net, graphs.dtype, choose("method", method, METHODS)
    has_tracers = is_traced((net, lower, upper))
    # Bounds on a float32 network lose less in float64, but a caller's own trace cannot widen.
    working = DOUBLE if x64_is_on() or not has_tracers else dtype
    with computing_in(working if has_tracers else SINGLE, net, lower, upper):
        given = batch_of_ends(
            net.dom, [lower], [upper], working if is_traced((lower, upper)) else DOUBLE
        )
        low, high = _round_outward(net.dom, *given, dtype)
        if has_tracers:
            from glassfold.verification.traced.bounds import traced_bounds  # it imports JAX

            ends = traced_bounds(net, low, high, Rounding(dtype, working), method == "linear")
        else:
            ends = _bound_flat(graphs, low, high, effort)
        low, high = (example(end, 0) for end in _round_outward(net.cod, *ends, dtype))
    return to_caller(low), to_caller(high)


def _bound_flat(graphs: GraphCache, low: Value, high: Value, effort: Effort) -> tuple[Value, Value]:
    net, clock = graphs.net, Clock(math.inf)
    graph, frame, _ = graphs.at(low, clock)
    with on_all_cores():
        x = Box(flat(net.dom, low), flat(net.dom, high)).mapped(lambda end: end.astype(DOUBLE))
        y = output_box(graph, x, {}, effort, clock)
    return value_of(net.cod, frame, y.lower), value_of(net.cod, frame, y.upper)


def _round_outward(type_: Type, lower: Value, upper: Value, dtype: Float) -> tuple[Value, Value]:
    def toward(direction: int, end: Value) -> Value:
        def moved(atom: Type, a: Numeric) -> Numeric:
            if isinstance(atom, Token):
                return a
            xp = namespace(a)
            return round_toward(xp.where(xp.isnan(a), direction * np.inf, a), dtype, direction)

        return over(type_, moved, end)

    return toward(-1, lower), toward(1, upper)


def check_boundable(net: object) -> Network:
    for path, node in nodes(checked := check_network(net)):
        if isinstance(node, Custom):
            raise GlassfoldError(
                f"Cannot bound {spell(path)}: its activation {node.label} is Python code, which "
                "the verifier cannot analyse. Use a named activation, or build the function from "
                "glassfold's layers with gf.graph."
            )
    return checked
