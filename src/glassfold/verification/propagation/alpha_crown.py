"""α-CROWN (Xu et al., 2021): CROWN on the inner values and on the output, with optimised slopes.

The intermediate bounds come first, so that the relaxations fit closer. The same ascent moves the
multipliers of β-CROWN, where branch and bound has split ReLUs.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np

from glassfold.core.combinators import Scan, TreeFold, Unfold
from glassfold.core.primitives.families import Affine, Rows
from glassfold.core.primitives.nonlinear import Product
from glassfold.core.recursion import nodes
from glassfold.core.term import Network
from glassfold.core.values import Numeric, Value, select
from glassfold.verification.boxes import Box, ends
from glassfold.verification.propagation.crown import Answer, Query, Relaxed, Site, by_row, flat_box
from glassfold.verification.propagation.curves import is_relu_like
from glassfold.verification.propagation.depths import depths
from glassfold.verification.propagation.ibp import Known, Setting, ibp
from glassfold.verification.propagation.relaxations import Alpha

_MOST_STAGES = 8  # each is a program of its own; a deeper network shares one
_MOST_ROUNDS = 128
_CHUNK = 4e7  # the work of the queries that go backward together


@final
@dataclass(frozen=True)
class Effort:
    """`work` limits the multiplications spent on one row's inner values, and `most` how many of
    them are bounded at a time. The alphas take `inner_steps` steps there, if that is
    affordable for them all, and `steps` at the end."""

    work: float = 2e10
    inner_steps: int = 0
    steps: int = 24
    most: float = math.inf


def tightened(
    net: Network, x: Value, rows: int, setting: Setting, effort: Effort, known: Known | None = None
) -> Relaxed:
    """The relaxed network, after its inner boxes have been cut by back-substitution."""
    in_flight = Rows(rows, setting.rounding.own)
    first = ibp(net, x, in_flight, setting)
    trails = list(first.places)

    def relaxing(known: Known, trails: list[str]) -> Relaxed:
        intervals = ibp(net, x, in_flight, setting, first.cuts(known)) if known else first
        return Relaxed.of(net, x, intervals, setting, rows, trails)

    stages = {
        trail: [(trail, i) for i, is_loose in enumerate(loose) if is_loose]
        for trail, (node, _, loose) in first.places.items()
        if not isinstance(node, Affine) and any(loose)
    }
    known = known or {}
    affordable = int(effort.work // (2 * Relaxed(net, x, first, setting, rows).work))
    loose = sum(first.known[trail][i].lower.size for sites in stages.values() for trail, i in sites)
    steps = effort.inner_steps * (affordable * rows >= 4 * effort.inner_steps * loose)
    if not stages or affordable < len(stages):
        return relaxing(known, trails)

    if len(stages) <= _MOST_STAGES and not any(
        isinstance(node, Scan | Unfold | TreeFold) for _, node in nodes(net)
    ):
        for trail, sites in stages.items():
            relaxed = relaxing(known, trails[: trails.index(trail)])
            chosen = _loosest(relaxed, sites, int(min(affordable // len(stages), effort.most)))
            known = {**known, trail: _cut(relaxed, sites, chosen, steps)[trail]}
        return relaxing(known, trails)

    # One program for any length: it takes the inner values a few at a time, the shallowest first.
    sites, relaxed = [site for stage in stages.values() for site in stage], relaxing(known, [])
    visits = sum(math.prod(first.places[trail].lead[1:]) for trail, _ in sites)
    rounds = min(max(len(stages), visits), _MOST_ROUNDS, affordable)
    chosen = _loosest(relaxed, sites, int(min(affordable, rounds * effort.most)))
    depth = joined(depths(net, ends(net.dom, x)[0], in_flight, first.places), sites, rows).T
    order = jnp.argsort(jnp.take_along_axis(jax.lax.stop_gradient(depth), chosen, 0), axis=0)
    each = math.ceil(len(chosen) / rounds)
    turns = np.minimum(np.arange(math.ceil(len(chosen) / each) * each), len(chosen) - 1)
    schedule = jnp.take_along_axis(chosen, order, 0)[turns].reshape(-1, each, rows)

    def round_(known: Value, chosen: jax.Array) -> tuple[Value, None]:
        return _cut(relaxing(known, trails), sites, chosen, steps), None

    return relaxing(jax.lax.scan(round_, relaxed.intervals.known, schedule)[0], trails)


def joined(known: Mapping[str, Any], sites: list[Site], rows: int) -> Any:
    parts = [jax.tree.map(lambda a: by_row(a, rows), known[trail][i]) for trail, i in sites]
    return jax.tree.map(lambda *each: jnp.concatenate(each, axis=1), *parts)


def parted(known: Known, sites: list[Site], entries: jax.Array) -> dict[Site, jax.Array]:
    """The inverse of `joined`."""
    shapes = [known[trail][i].lower.shape for trail, i in sites]
    edges = np.cumsum([math.prod(shape) // len(entries) for shape in shapes])
    parts = jnp.split(entries, edges[:-1].tolist(), axis=1)
    return {s: part.reshape(shape) for s, part, shape in zip(sites, parts, shapes, strict=True)}


def _top(worth: Callable[[], jax.Array], rows: int, size: int, count: int) -> jax.Array:
    """Entries × rows: the positions of each row's `count` worthiest entries."""
    if count >= size:
        return jnp.broadcast_to(jnp.arange(size, dtype=jnp.int32)[:, None], (size, rows))
    ranking = jnp.nan_to_num(jax.lax.stop_gradient(worth()).astype(jnp.float32), nan=np.inf)
    return jax.lax.top_k(ranking, count)[1].T.astype(jnp.int32)


def _loosest(relaxed: Relaxed, sites: list[Site], count: int) -> jax.Array:
    """The entries whose planes lie furthest apart."""
    intervals, rows = relaxed.intervals, relaxed.rows

    def gaps() -> jax.Array:
        own = Relaxed.of(relaxed.net, relaxed.x, intervals, relaxed.setting, rows, dict(sites))
        found = {t: select(intervals.visits[t].live, r.gaps()) for t, r in own.relaxations.items()}
        return joined(found, sites, rows)

    return _top(gaps, rows, joined(intervals.known, sites, rows).lower.shape[1], count)


def _cut(relaxed: Relaxed, sites: list[Site], chosen: jax.Array, steps: int) -> Known:
    """The known boxes, with the chosen entries at these sites bounded anew."""
    known = relaxed.intervals.known
    # A smooth curve's lines cost the most to optimise, and gain the least.
    nodes = {trail: relaxed.intervals.places[trail].node for trail in relaxed.start}
    alphas = {
        t: relaxed.start[t] for t, n in nodes.items() if isinstance(n, Product) or is_relu_like(n)
    }
    box = joined(known, sites, relaxed.rows)
    box = _entrywise(
        relaxed, box, lambda a: Query(None, parted(known, sites, a)), chosen, alphas, steps
    )
    lower, upper = (parted(known, sites, end) for end in (box.lower, box.upper))
    return {
        trail: tuple(
            Box(lower[trail, i], upper[trail, i]) if (trail, i) in lower else old
            for i, old in enumerate(boxes)
        )
        for trail, boxes in known.items()
    }


def output_box(relaxed: Relaxed, effort: Effort) -> Box:
    """The entries of the output. If they are too many, the narrowest keep their intervals."""
    box = flat_box(relaxed.net.cod, relaxed.intervals.y, relaxed.setting.rounding.own)
    rows, size = box.lower.shape
    affordable = max(1, int(2 * effort.work // relaxed.work))
    steps = min(effort.steps, affordable // (40 * size))
    chosen = _top(lambda: box.radius, rows, size, affordable)
    return _entrywise(relaxed, box, Query, chosen, relaxed.start, steps * (steps >= 4))


def _entrywise(
    relaxed: Relaxed,
    box: Box,
    asking: Callable[[jax.Array], Query],
    chosen: jax.Array,
    alphas: dict[str, Alpha],
    steps: int,
) -> Box:
    """The box, cut by both bounds on each of the chosen entries."""
    rows, size = box.lower.shape
    planes = None if steps and alphas else relaxed.planes(relaxed.start)

    def bound(entry: jax.Array, sign: jax.Array) -> jax.Array:
        query = asking(sign * jax.nn.one_hot(entry, size, dtype=box.lower.dtype))
        if planes is not None:
            return relaxed.crown(planes, query).least
        return ascent(relaxed, query, Dual(alphas), steps)[0].least

    signs = jnp.repeat(jnp.array([1, -1], box.lower.dtype), len(chosen))
    asked = jnp.concatenate([chosen, chosen]), signs
    least, negated = jnp.split(in_chunks(bound, asked, rows * relaxed.work), 2)
    where, blank = (jnp.arange(rows)[None], chosen), jnp.full_like(box.lower, np.nan)
    return box.cut(Box(blank.at[where].set(least), blank.at[where].set(-negated)))


def in_chunks(function: Callable[..., Any], arguments: tuple[Any, ...], work: int) -> Any:
    """`jax.vmap(function)(*arguments)`, a few at a time so that they stay in the cache."""
    count = len(jax.tree.leaves(arguments)[0])
    chunks = min(count, math.ceil(count * work / _CHUNK))
    if chunks == 1:
        return jax.vmap(function)(*arguments)
    each = math.ceil(count / chunks)
    picks = np.resize(np.arange(count, dtype=np.int32), (math.ceil(count / each), each))
    given = jax.tree.map(lambda a: a[picks], arguments)
    found = jax.lax.map(lambda chunk: jax.vmap(function)(*chunk), given)
    return jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2)[:count], found)


class Dual(NamedTuple):
    """All that can be chosen in a bound. `betas` are Lagrange multipliers on split ReLUs."""

    alphas: dict[str, Alpha]
    betas: Mapping[Site, jax.Array] = {}


def ascent(
    relaxed: Relaxed,
    query: Query,
    dual: Dual,
    steps: int,
    sides: Mapping[Site, jax.Array] | None = None,
    first_step: float = 0.5,
) -> tuple[Answer, Dual]:
    """The best bound met while the dual climbs.

    A step follows only the gradient's sign. So the alphas do not move with the weights, and the
    derivative of the bound in the weights is exact. Where `sides` is not 0, the value at that
    site is known to have its sign, so `beta · side · value` may be taken off the query.
    """

    def bound(dual: Dual) -> tuple[jax.Array, Answer]:
        charged = {site: -beta * (sides or {})[site] for site, beta in dual.betas.items()}
        answer = relaxed.crown(
            relaxed.planes(relaxed.start | dual.alphas),
            Query(query.output, {**query.sites, **charged}),
        )
        return answer.least.sum(), answer

    def step(carried: Value, length: Numeric) -> tuple[Value, None]:
        dual, trend, best = carried
        (_, answer), gradient = jax.value_and_grad(bound, has_aux=True)(dual)
        best = _better(answer.least > best[0].least, (answer, dual), best)
        gradient = jax.tree.map(jnp.nan_to_num, jax.lax.stop_gradient(gradient))
        trend = jax.tree.map(lambda old, new: 0.7 * old + new, trend, gradient)
        noise = 1e3 * float(np.finfo(answer.least.dtype).eps) ** 1.5
        moved = jax.tree.map(
            lambda a, g: a + length * jnp.sign(g) * (jnp.abs(g) > noise), dual, trend
        )
        alphas = jax.tree.map(lambda a: jnp.clip(a, 0, 1), moved.alphas)
        betas = jax.tree.map(lambda a: jnp.maximum(a, 0), moved.betas)
        return (Dual(alphas, betas), trend, best), None

    dual = Dual(dual.alphas, dict(dual.betas))
    if steps <= 1 or not jax.tree.leaves(dual):
        return bound(dual)[1], dual
    dtype = relaxed.setting.rounding.own
    entries = jnp.zeros_like(flat_box(relaxed.net.dom, relaxed.x, dtype).lower)
    zeros = {trail: jnp.zeros_like(p.size) for trail, p in relaxed.planes(relaxed.start).items()}
    nothing = Answer(jnp.full(relaxed.rows, -np.inf, dtype), entries, zeros)
    lengths = np.geomspace(first_step, first_step / min(steps / 2, 10), steps).astype(dtype)
    start = dual, jax.tree.map(jnp.zeros_like, dual), (nothing, dual)
    return jax.lax.scan(step, start, lengths)[0][2]


def _better(is_new: jax.Array, new: Value, old: Value) -> Value:
    """Row by row, for arrays whose first axis may count visits."""

    def choose(new: jax.Array, old: jax.Array) -> jax.Array:
        return select(jnp.repeat(is_new, len(new) // len(is_new)), new, old)

    return jax.tree.map(choose, new, old)
