"""CROWN (Zhang et al., 2018) in JAX: a linear inequality goes backward through the network's linear
relaxation. This is also called back-substitution, or LiRPA on a general graph (Xu et al., 2020).

With each layer replaced by its linear bounds, a network is linear in its input and in an offset at
each layer, all of which lie in boxes. So `jax.vjp` of the ordinary interpreter gives the
coefficients of any linear function of the output, even through scans and trees. That function's
lower bound is the sum of each coefficient times the worst end of its box (concretisation).
"""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np

from glassfold.core.batches.entries import arrays, flat, over, unflat
from glassfold.core.precision import Float
from glassfold.core.primitives.affine import Impute
from glassfold.core.primitives.families import Lookup, Move, Primitive, Rows
from glassfold.core.primitives.forest import Forest
from glassfold.core.primitives.matrices import MatMul
from glassfold.core.primitives.nonlinear import Softmax
from glassfold.core.primitives.weighted import Conv
from glassfold.core.semantics.probe import Probe
from glassfold.core.semantics.walk import Scope, walk
from glassfold.core.term import Network
from glassfold.core.types import Array, Token, Type
from glassfold.core.values import Value
from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.relaxations.planes import Alpha, Planes, Relaxation, Slopes
from glassfold.layers.products import expand_matmul
from glassfold.verification.traced.affine_maps import affine
from glassfold.verification.traced.boxed import ends
from glassfold.verification.traced.ibp import Intervals, Setting
from glassfold.verification.traced.relaxations import Linear, back_substitute, relax_all

Trails = Iterable[str]
Site = tuple[str, int]  # an operand of a nonlinear primitive: its trail and its position


class JaxQuery(NamedTuple):
    """A linear function of a network's output and intermediate values, for CROWN to bound from
    below. It has coefficients for each row."""

    output: jax.Array | None = None  # on the entries of the output
    sites: Mapping[Site, jax.Array] = {}


def flat_box(type_: Type, value: Value, dtype: Float) -> Box:
    return Box(
        *(flat(type_, over(type_, lambda _, a: a.astype(dtype), end)) for end in ends(type_, value))
    )


def by_row(values: jax.Array, rows: int) -> jax.Array:
    return values.reshape(rows, -1)


@final
@dataclass(frozen=True)
class RelaxedNet:
    """A network with its interval bounds over the input box `x`, and the linear relaxations of its
    layers, keyed by their trails (paths in the network)."""

    net: Network
    x: Value
    intervals: Intervals
    setting: Setting
    rows: int
    relaxations: dict[str, Relaxation | Linear] = field(default_factory=dict)

    @staticmethod
    def of(
        net: Network, x: Value, intervals: Intervals, setting: Setting, rows: int, trails: Trails
    ) -> "RelaxedNet":
        relaxations = relax_all(
            {t: (intervals.places[t].node, intervals.visits[t]) for t in trails}, setting
        )
        return RelaxedNet(net, x, intervals, setting, rows, relaxations)

    @property
    def nonlinear(self) -> dict[str, Relaxation]:
        return {t: r for t, r in self.relaxations.items() if isinstance(r, Relaxation)}

    @property
    def start(self) -> dict[str, Alpha]:
        return {trail: relaxation.start for trail, relaxation in self.nonlinear.items()}

    def planes(self, alphas: Mapping[str, Alpha]) -> dict[str, Planes | Linear]:
        return {
            trail: each if isinstance(each, Linear) else each.planes(alphas[trail])
            for trail, each in self.relaxations.items()
        }

    @functools.cached_property
    def slack(self) -> float:
        values = self.x, self.intervals.y, self.intervals.visits
        numbers = sum(leaf.size for leaf in jax.tree.leaves(values)) // self.rows
        outputs = sum(entries for _, entries in self._extents())
        return self.setting.rounding.coefficient_share(numbers + outputs)

    @functools.cached_property
    def work(self) -> int:
        """The rough number of multiplications that CROWN needs to bound one function in one row."""
        return 1 + sum(weights + 30 * entries for weights, entries in self._extents())

    def _extents(self) -> Iterable[tuple[int, int]]:
        for trail, (node, lead, _) in self.intervals.places.items():
            visits = math.prod(lead[1:])
            if isinstance(node.cod, Array):
                entries = node.cod.size
            else:
                entries = arrays(node.dom, self.intervals.visits[trail].x)[0].lower[0].size
            is_read_whole = not isinstance(node, Lookup) or self.setting.tokens_vary
            places = entries // node.channels if isinstance(node, Conv) else is_read_whole
            yield visits * places * node.weight_count, visits * entries

    def crown(self, planes: Mapping[str, Planes | Linear], query: JaxQuery) -> jax.Array:
        """Bound the query's linear function from below in each row, by CROWN's
        back-substitution."""
        rounding, dtype = self.setting.rounding, self.setting.rounding.bounds
        on_inputs, on_offsets = self._coefficients(planes, query)

        def total(values: jax.Array) -> jax.Array:
            return by_row(values, self.rows).sum(1)

        box = flat_box(self.net.dom, self.x, dtype)
        least = _concretise(on_inputs, box, rounding.size(box.magnitude), self.slack, self.rows)
        for trail, a in on_offsets.items():
            bounds = planes[trail]
            least += _concretise(a, bounds.offset, bounds.size, self.slack, self.rows)
            if isinstance(bounds, Linear) and bounds.cheapest is not None:
                least += total(bounds.cheapest(a))
        terms = [(a, self.intervals.known[trail][i]) for (trail, i), a in query.sites.items()]
        if query.output is not None:
            terms.append((query.output, flat_box(self.net.cod, self.intervals.y, dtype)))
        for a, box in terms:  # the query's own coefficients are added to others, and so rounded
            least -= self.slack * total(jnp.where(a == 0, 0, jnp.abs(a) * box.magnitude))
        return jnp.where(jnp.isfinite(least), least, -np.inf)

    def _coefficients(
        self, planes: Mapping[str, Planes | Linear], query: JaxQuery
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        net, places, dtype = self.net, self.intervals.places, self.setting.rounding.bounds

        def rule(node: Primitive, x: Value, scope: Scope) -> Value:
            if isinstance(node, MatMul):
                return walk(expand_matmul(node.dom), x, scope)
            trail = scope.probe.trail
            if trail in {trail for trail, _ in query.sites}:
                scope.probe.seen[trail] = tuple(arrays(node.dom, x))
            if isinstance(node, Impute):
                return x
            if isinstance(node, Move) or trail not in planes:  # the second lie past the query
                return node.apply(x, scope.rows)
            slopes, offset = scope.probe.nudges[trail]
            if isinstance(node, Lookup | Forest):
                return offset
            if slopes is None:
                return affine(node, x, scope.rows, self.setting.rounding).linear(x) + offset
            y = _by_sign(node, slopes, tuple(arrays(node.dom, x)), offset)
            return over(node.cod, lambda *_: y, x) if isinstance(node, Softmax) else y

        def linear(x: Value, offsets: dict[str, jax.Array]) -> JaxQuery:
            slopes = {t: p.slopes for t, p in planes.items() if isinstance(p, Planes)}
            nudges = {t: places[t].nested((slopes.get(t), offsets[t])) for t in planes}
            probe = Probe(is_on=True, is_tapping=False, nudges=nudges)
            x = over(
                net.dom, lambda t, a: a.astype(jnp.int32 if isinstance(t, Token) else dtype), x
            )
            y = walk(net, x, Scope(rule, Rows(self.rows, dtype), probe=probe))
            numbers = over(net.cod, lambda _, a: a.astype(dtype), y)
            return JaxQuery(
                None if query.output is None else flat(net.cod, numbers),
                {(t, i): places[t].unnested(probe.seen[t])[i] for t, i in query.sites},
            )

        like = ends(net.dom, self.x)[0]
        zeros = {trail: jnp.zeros_like(bounds.size) for trail, bounds in planes.items()}
        entries = flat_box(net.dom, self.x, dtype).lower
        _, pull = jax.vjp(
            lambda e, offsets: linear(unflat(net.dom, like, e), offsets), entries, zeros
        )
        on_inputs, on_offsets = pull(JaxQuery(query.output, dict(query.sites)))
        return on_inputs, on_offsets


@functools.partial(jax.jit, static_argnums=(3, 4), inline=True)
def _concretise(a: jax.Array, box: Box, size: jax.Array, share: float, rows: int) -> jax.Array:
    """Return each row's minimum of `a · x` over the box, less an allowance for rounding in `a`."""
    underflow = 2**16 * float(np.finfo(a.dtype).tiny) * (1 + size)
    terms = a * box.widened(share * size).corner(a)
    return by_row(terms, rows).sum(1) - by_row(underflow, rows).sum(1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _by_sign(
    node: Primitive, slopes: Slopes, operands: tuple[jax.Array, ...], offset: jax.Array
) -> jax.Array:
    """Stand in for a nonlinear layer under `jax.vjp`. The forward value is a placeholder; the
    backward rule multiplies each coefficient by the lower or upper slope, as its sign selects."""
    return offset


_by_sign.defvjp(
    lambda node, slopes, operands, offset: (offset, slopes),
    lambda node, slopes, a: (None, back_substitute(node, slopes, a), a),
)
