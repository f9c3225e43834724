"""Interval bound propagation, or IBP (Gowal et al., 2018), in JAX.

It carries a box of inputs forward through the network, and records the bounds on each layer's input
for CROWN to use.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np

from glassfold.core.batches.entries import arrays, over
from glassfold.core.paths import spell
from glassfold.core.primitives import families
from glassfold.core.primitives.affine import Dropout, Impute, OneHot
from glassfold.core.primitives.along import Along
from glassfold.core.primitives.families import Affine, Move, Primitive, Rows, rule_for
from glassfold.core.primitives.forest import Forest
from glassfold.core.primitives.matrices import MatMul
from glassfold.core.primitives.nonlinear import Max, Pointwise, Product, Softmax
from glassfold.core.primitives.routing import Reshape
from glassfold.core.pytrees import Pytree
from glassfold.core.semantics.compiling import program
from glassfold.core.semantics.probe import Probe
from glassfold.core.semantics.walk import Scope, walk
from glassfold.core.term import Network
from glassfold.core.values import Padded, TreeValue, Value, select
from glassfold.flat_graph.activations import FUNCTIONS
from glassfold.flat_graph.boxes import Box, Rounding
from glassfold.flat_graph.relaxations import curves, log_softmax, planes
from glassfold.layers.products import expand_matmul
from glassfold.verification.traced.affine_maps import Moments, affine
from glassfold.verification.traced.boxed import axis_of, boxed, ends
from glassfold.verification.traced.forests import bound_forest

# By a nonlinear primitive's trail, a box for each operand that is known to hold it.
Known = Mapping[str, tuple[Box, ...]]


@final
@dataclass(frozen=True)
class Setting:
    rounding: Rounding
    tokens_vary: bool  # if not, an embedding reads one row and need not look at the rest


@final
class Visits(Pytree):
    """The bounds on one layer's input each time that it is applied. Each step of a sequence, or
    node of a tree, gets a row of its own."""

    x: Value
    counted: jax.Array  # 0 at padding. A number, since a tree fold adds its records into place

    @property
    def live(self) -> jax.Array:
        return self.counted > 0


class Place(NamedTuple):
    node: Primitive
    lead: tuple[int, ...]  # the rows, and the capacity of each scheme around it
    loose: tuple[bool, ...]  # for each operand, whether intervals may have lost something

    def nested(self, values: Value) -> Value:
        """Reshape arrays that have a row for each use of a layer (each step of a sequence, say)
        into the nested, padded sequences that the layer receives when the network runs."""
        values = jax.tree.map(lambda a: a.reshape(*self.lead, *a.shape[1:]), values)
        for _ in self.lead[1:]:
            values = Padded(values)
        return values

    def unnested(self, values: Value) -> Value:
        for _ in self.lead[1:]:
            values = values.values
        count, depth = math.prod(self.lead), len(self.lead)
        return jax.tree.map(lambda a: a.reshape(count, *a.shape[depth:]), values)


class Intervals(NamedTuple):
    y: Value
    places: dict[str, Place]  # by trail, in the order of the walk
    visits: dict[str, Visits]

    @property
    def known(self) -> dict[str, tuple[Box, ...]]:
        return {
            trail: tuple(arrays(place.node.dom, self.visits[trail].x))
            for trail, place in self.places.items()
            if not isinstance(place.node, Affine)
        }

    def cuts(self, known: Known) -> dict[str, Value]:
        return {trail: self.places[trail].nested(boxes) for trail, boxes in known.items()}


def ibp(
    net: Network,
    x: Value,
    rows: Rows,
    setting: Setting,
    cuts: Mapping[str, Value] | None = None,
    statistics: Mapping[str, Moments] | None = None,
) -> Intervals:
    """Propagate a box through the network by interval arithmetic, recording each layer's input
    bounds. `cuts` holds bounds already known for some layers' inputs, which are intersected in."""
    met: dict[str, tuple[Primitive, tuple[bool, ...]]] = {}
    tightness = _Tightness(arrays(net.dom, x))

    def rule(node: Primitive, x: Value, scope: Scope) -> Value:
        if isinstance(node, MatMul):
            return walk(expand_matmul(node.dom), x, scope)
        trail, live, given = scope.probe.trail, scope.rows.live, arrays(node.dom, x)
        if (cut := scope.probe.nudges.get(trail)) is not None:
            boxes = (select(live, box.cut(by), box) for box, by in zip(given, cut, strict=True))
            x = over(node.dom, lambda *_: next(boxes), x)
        if not isinstance(node, Move):
            met[trail] = node, tuple(map(tightness.is_loose, given))
            counted = jnp.ones(scope.rows.count, bool) if live is None else live
            scope.probe.seen[trail] = Visits(x, counted.astype(jnp.int8))
        running = (statistics or {}).get(spell(scope.path))
        through = rule_for(RULES, node, scope.path)
        y = _traced_once(through, scope.rows.count, setting, node, x, running)
        tightness.follow(node, given, y)
        return y

    probe = Probe(is_on=True, is_tapping=False, nudges=dict(cuts or {}))
    y = walk(net, x, Scope(rule, rows, probe=probe))
    places = {
        trail: Place(node, _lead(probe.seen[trail]), loose) for trail, (node, loose) in met.items()
    }
    return Intervals(y, places, {t: place.unnested(probe.seen[t]) for t, place in places.items()})


def _lead(seen: Value) -> tuple[int, ...]:
    while isinstance(seen, Padded | TreeValue):
        seen = seen.values
    return seen.counted.shape


@final
class _Tightness:
    """Tracks which IBP bounds are already exact, so that CROWN can skip them: those of an affine
    map of inputs that vary independently, and those of an elementwise function."""

    def __init__(self, inputs: list[Box]) -> None:
        self.independent, self.tight = list(inputs), list(inputs)

    def is_loose(self, box: Box) -> bool:
        return not any(box is other for other in self.tight)

    def follow(self, node: Primitive, given: list[Box], y: Value) -> None:
        if not isinstance(y, Box) or len(given) != 1:
            return
        is_free = any(given[0] is other for other in self.independent)
        is_entrywise = isinstance(node, families.ElementwiseAffine | Reshape | Dropout | Pointwise)
        if is_free and is_entrywise and isinstance(node, Affine):
            self.independent.append(y)
        keeps = (is_entrywise or isinstance(node, Move)) and not self.is_loose(given[0])
        if is_free or keeps or isinstance(node, Pointwise):
            self.tight.append(y)


class _Context(NamedTuple):
    rows: Rows
    setting: Setting
    statistics: Moments | None


@program("rule", "rows", "setting")
def _traced_once(
    rule: Callable[..., Value],
    rows: int,
    setting: Setting,
    node: Primitive,
    x: Value,
    statistics: Moments | None,
) -> Value:
    """Apply a layer's interval rule as a compiled function, so that JAX traces it only once. CROWN
    runs IBP on the same layers many times."""
    return rule(node, x, _Context(Rows(rows, setting.rounding.bounds), setting, statistics))


def _move(node: Primitive, x: Value, at: _Context) -> Value:
    return boxed(node.cod, *(node.apply(end, at.rows) for end in ends(node.dom, x)))


def _affine(node: Primitive, x: Value, at: _Context) -> Box:
    """Bound an affine layer by interval arithmetic: `W · centre ± |W| · radius`, widened by the
    worst rounding error of any order of summation."""
    rounding = at.setting.rounding
    form = affine(node, x, at.rows, rounding, at.statistics)
    share = form.share(rounding)
    centre = form.linear(over(node.dom, lambda _, box: box.centre, x))
    radius = form.absolute(
        over(node.dom, lambda _, box: box.radius + share * rounding.size(box.magnitude), x)
    )
    centre += jnp.broadcast_to(form.bias, centre.shape)
    radius += share * jnp.broadcast_to(form.bias_size, centre.shape)
    largest = radius / share * form.divisor
    return rounding.checked(Box(centre, centre).widened(radius), largest)


def allowed(node: Any, x: Box) -> jax.Array:
    """Return a mask, rows × vocabulary, of the token ids between each row's lower and upper
    bound."""
    token = jnp.arange(node.dom.count, dtype=jnp.int32)[None]
    return (x.lower[:, None] <= token) & (token <= x.upper[:, None])


def _lookup(node: Any, x: Box, at: _Context) -> Box:
    if not at.setting.tokens_vary:
        y = node.apply(x.lower, at.rows)
        box = Box(y, y)
    elif isinstance(node, OneHot):
        possible = allowed(node, x).astype(at.rows.dtype)
        box = Box(select(x.lower == x.upper, possible), possible)
    else:
        table, mask = node.table.astype(at.rows.dtype)[None], allowed(node, x)[..., None]
        box = Box(jnp.where(mask, table, np.inf).min(1), jnp.where(mask, table, -np.inf).max(1))
    rounding = at.setting.rounding
    return box if isinstance(node, OneHot) else rounding.checked(box.widened(rounding.tiny))


def _pointwise(node: Pointwise, x: Box, at: _Context) -> Box:
    return curves.image(FUNCTIONS[node.function], x, at.setting.rounding)


def _product(node: Primitive, x: tuple[Box, Box], at: _Context) -> Box:
    return planes.bound_product(*x, at.setting.rounding)


def _max(node: Primitive, x: Value, at: _Context) -> Box:
    """Bound a maximum by intervals. A NaN (unknown) bound on any entry gives a NaN result, which is
    set explicitly because a compiled maximum may drop NaN."""
    along = Along.of(node, x)
    is_lost = jnp.isnan(along.values(x).radius).any(along.axis)
    return Box(*(jnp.where(is_lost, np.nan, node.apply(end, at.rows)) for end in ends(node.dom, x)))


def _softmax(node: Softmax, x: Value, at: _Context) -> Value:
    along = Along.of(node, x)
    box = along.values(x)
    return along.like(log_softmax.image(axis_of(along, box), box, node.log, at.setting.rounding))


RULES: dict[type, Callable[[Any, Any, _Context], Value]] = {
    Move: _move,
    Impute: lambda node, x, at: x,  # in a box, NaN stands for a bound that is lost
    families.Summing: _affine,
    families.Lookup: _lookup,
    Pointwise: _pointwise,
    Product: _product,
    Max: _max,
    Softmax: _softmax,
    Forest: lambda node, x, at: bound_forest(node, x, at.setting.rounding),
}
