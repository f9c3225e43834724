"""α-CROWN (Xu et al., 2021) in JAX: CROWN with optimised slopes.

The intermediate bounds come first, so that the relaxations fit closer.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np

from glassfold.core.combinators import Scan, TreeFold, Unfold
from glassfold.core.primitives.families import Affine, Rows
from glassfold.core.primitives.nonlinear import Pointwise, Product
from glassfold.core.recursion import nodes
from glassfold.core.term import Network
from glassfold.core.values import Numeric, Value, select
from glassfold.flat_graph.activations import FUNCTIONS
from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.relaxations.planes import Alpha
from glassfold.verification.traced.boxed import ends
from glassfold.verification.traced.crown import JaxQuery, RelaxedNet, Site, by_row, flat_box
from glassfold.verification.traced.depths import depths
from glassfold.verification.traced.ibp import Known, Setting, ibp

_MOST_STAGES = 8  # each is a program of its own; a deeper network shares one
_MOST_ROUNDS = 128
_CHUNK = 4e7  # the work of the queries that go backward together


@final
@dataclass(frozen=True)
class Budget:
    """How much computation α-CROWN may spend. `work` limits the multiplications spent on the
    intermediate bounds for one box of inputs. `inner_steps` is the number of gradient steps on the
    slopes α for intermediate bounds, if `work` allows, and `steps` is the number for the
    output's."""

    work: float = 2e10
    inner_steps: int = 0
    steps: int = 24


def tighten_bounds(
    net: Network, x: Value, rows: int, setting: Setting, effort: Budget
) -> RelaxedNet:
    """Return the network's linear relaxation over the box `x`, with its intermediate bounds
    tightened by CROWN."""
    in_flight = Rows(rows, setting.rounding.bounds)
    first = ibp(net, x, in_flight, setting)
    trails = list(first.places)

    def relax(known: Known, trails: list[str]) -> RelaxedNet:
        intervals = ibp(net, x, in_flight, setting, first.cuts(known)) if known else first
        return RelaxedNet.of(net, x, intervals, setting, rows, trails)

    stages = {
        trail: [(trail, i) for i, is_loose in enumerate(loose) if is_loose]
        for trail, (node, _, loose) in first.places.items()
        if not isinstance(node, Affine) and any(loose)
    }
    known: Known = {}
    affordable = int(effort.work // (2 * RelaxedNet(net, x, first, setting, rows).work))
    loose = sum(first.known[trail][i].lower.size for sites in stages.values() for trail, i in sites)
    steps = effort.inner_steps * (affordable * rows >= 4 * effort.inner_steps * loose)
    if not stages or affordable < len(stages):
        return relax(known, trails)

    if len(stages) <= _MOST_STAGES and not any(
        isinstance(node, Scan | Unfold | TreeFold) for _, node in nodes(net)
    ):
        for trail, sites in stages.items():
            relaxed = relax(known, trails[: trails.index(trail)])
            chosen = _loosest(relaxed, sites, affordable // len(stages))
            known = {**known, trail: _tighten_sites(relaxed, sites, chosen, steps)[trail]}
        return relax(known, trails)

    # One program for any length: it tightens a few entries at a time, the shallowest first.
    sites, relaxed = [site for stage in stages.values() for site in stage], relax(known, [])
    visits = sum(math.prod(first.places[trail].lead[1:]) for trail, _ in sites)
    rounds = min(max(len(stages), visits), _MOST_ROUNDS, affordable)
    chosen = _loosest(relaxed, sites, affordable)
    depth = join_sites(depths(net, ends(net.dom, x)[0], in_flight, first.places), sites, rows).T
    order = jnp.argsort(jnp.take_along_axis(jax.lax.stop_gradient(depth), chosen, 0), axis=0)
    each = math.ceil(len(chosen) / rounds)
    turns = np.minimum(np.arange(math.ceil(len(chosen) / each) * each), len(chosen) - 1)
    schedule = jnp.take_along_axis(chosen, order, 0)[turns].reshape(-1, each, rows)

    def round_(known: Value, chosen: jax.Array) -> tuple[Value, None]:
        return _tighten_sites(relax(known, trails), sites, chosen, steps), None

    return relax(jax.lax.scan(round_, relaxed.intervals.known, schedule)[0], trails)


def join_sites(known: Mapping[str, Any], sites: list[Site], rows: int) -> Any:
    parts = [jax.tree.map(lambda a: by_row(a, rows), known[trail][i]) for trail, i in sites]
    return jax.tree.map(lambda *each: jnp.concatenate(each, axis=1), *parts)


def split_sites(known: Known, sites: list[Site], entries: jax.Array) -> dict[Site, jax.Array]:
    """Split a rows × entries array into one array for each site (an operand of a nonlinear layer).
    This is the inverse of `join_sites`."""
    shapes = [known[trail][i].lower.shape for trail, i in sites]
    edges = np.cumsum([math.prod(shape) // len(entries) for shape in shapes])
    parts = jnp.split(entries, edges[:-1].tolist(), axis=1)
    return {s: part.reshape(shape) for s, part, shape in zip(sites, parts, shapes, strict=True)}


def _top(scores: Callable[[], jax.Array], rows: int, size: int, count: int) -> jax.Array:
    """Return the indices of the `count` highest scores in each row, as count × rows."""
    if count >= size:
        return jnp.broadcast_to(jnp.arange(size, dtype=jnp.int32)[:, None], (size, rows))
    ranking = jnp.nan_to_num(jax.lax.stop_gradient(scores()).astype(jnp.float32), nan=np.inf)
    return jax.lax.top_k(ranking, count)[1].T.astype(jnp.int32)


def _loosest(relaxed: RelaxedNet, sites: list[Site], count: int) -> jax.Array:
    """Choose in each row the `count` inputs of nonlinear layers whose linear relaxations are
    loosest."""
    intervals, rows = relaxed.intervals, relaxed.rows

    def gaps() -> jax.Array:
        local = RelaxedNet.of(relaxed.net, relaxed.x, intervals, relaxed.setting, rows, dict(sites))
        live = {t: select(intervals.visits[t].live, r.gaps()) for t, r in local.nonlinear.items()}
        return join_sites(live, sites, rows)

    return _top(gaps, rows, join_sites(intervals.known, sites, rows).lower.shape[1], count)


def _tighten_sites(relaxed: RelaxedNet, sites: list[Site], chosen: jax.Array, steps: int) -> Known:
    """Return the bounds on all nonlinear layers' operands, with the `chosen` entries of those in
    `sites` tightened by α-CROWN."""
    known = relaxed.intervals.known
    # A smooth curve's lines cost the most to optimise, and gain the least.
    nodes = {trail: relaxed.intervals.places[trail].node for trail in relaxed.start}
    alphas = {
        t: relaxed.start[t]
        for t, n in nodes.items()
        if isinstance(n, Product)
        or (isinstance(n, Pointwise) and FUNCTIONS[n.function].left_slope is not None)
    }
    box = join_sites(known, sites, relaxed.rows)
    box = _tighten(
        relaxed, box, lambda a: JaxQuery(None, split_sites(known, sites, a)), chosen, alphas, steps
    )
    lower, upper = (split_sites(known, sites, end) for end in (box.lower, box.upper))
    return {
        trail: tuple(
            Box(lower[trail, i], upper[trail, i]) if (trail, i) in lower else old
            for i, old in enumerate(boxes)
        )
        for trail, boxes in known.items()
    }


def output_box(relaxed: RelaxedNet, effort: Budget) -> Box:
    """Bound the network's outputs by α-CROWN. If the budget does not cover them all, those with the
    narrowest intervals keep their IBP bounds."""
    box = flat_box(relaxed.net.cod, relaxed.intervals.y, relaxed.setting.rounding.bounds)
    rows, size = box.lower.shape
    affordable = max(1, int(2 * effort.work // relaxed.work))
    steps = min(effort.steps, affordable // (40 * size))
    chosen = _top(lambda: box.radius, rows, size, affordable)
    return _tighten(relaxed, box, JaxQuery, chosen, relaxed.start, steps * (steps >= 4))


def _tighten(
    relaxed: RelaxedNet,
    box: Box,
    to_query: Callable[[jax.Array], JaxQuery],
    chosen: jax.Array,
    alphas: dict[str, Alpha],
    steps: int,
) -> Box:
    """Return the box, with both bounds of the chosen entries tightened by CROWN."""
    rows, size = box.lower.shape
    planes = None if steps and alphas else relaxed.planes(relaxed.start)

    def bound(entry: jax.Array, sign: jax.Array) -> jax.Array:
        query = to_query(sign * jax.nn.one_hot(entry, size, dtype=box.lower.dtype))
        if planes is not None:
            return relaxed.crown(planes, query)
        return optimise(relaxed, query, alphas, steps)

    signs = jnp.repeat(jnp.array([1, -1], box.lower.dtype), len(chosen))
    queries = jnp.concatenate([chosen, chosen]), signs
    least, negated = jnp.split(in_chunks(bound, queries, rows * relaxed.work), 2)
    where, blank = (jnp.arange(rows)[None], chosen), jnp.full_like(box.lower, np.nan)
    return box.cut(Box(blank.at[where].set(least), blank.at[where].set(-negated)))


def in_chunks(function: Callable[..., Any], arguments: tuple[Any, ...], work: int) -> Any:
    """Compute `jax.vmap(function)(*arguments)` in chunks that stay in the cache."""
    count = len(jax.tree.leaves(arguments)[0])
    chunks = min(count, math.ceil(count * work / _CHUNK))
    if chunks == 1:
        return jax.vmap(function)(*arguments)
    each = math.ceil(count / chunks)
    picks = np.resize(np.arange(count, dtype=np.int32), (math.ceil(count / each), each))
    given = jax.tree.map(lambda a: a[picks], arguments)
    results = jax.lax.map(lambda chunk: jax.vmap(function)(*chunk), given)
    return jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2)[:count], results)


def optimise(
    relaxed: RelaxedNet, query: JaxQuery, alphas: dict[str, Alpha], steps: int
) -> jax.Array:
    """Optimise the relaxations' slopes (α) by gradient ascent, and return the query's best lower
    bound.

    A step follows only the gradient's sign, which a small change of the network's weights does not
    flip. So α is locally constant in the weights, and the bound's derivative with respect to them
    is exact.
    """

    def bound(alphas: dict[str, Alpha]) -> tuple[jax.Array, jax.Array]:
        least = relaxed.crown(relaxed.planes(relaxed.start | alphas), query)
        return least.sum(), least

    def step(carried: Value, length: Numeric) -> tuple[Value, None]:
        alphas, trend, best = carried
        (_, least), gradient = jax.value_and_grad(bound, has_aux=True)(alphas)
        gradient = jax.tree.map(jnp.nan_to_num, jax.lax.stop_gradient(gradient))
        trend = jax.tree.map(lambda old, new: 0.7 * old + new, trend, gradient)
        noise = 1e3 * float(np.finfo(least.dtype).eps) ** 1.5

        def moved(alpha: jax.Array, slope: jax.Array) -> jax.Array:
            return jnp.clip(alpha + length * jnp.sign(slope) * (jnp.abs(slope) > noise), 0, 1)

        return (
            jax.tree.map(moved, alphas, trend),
            trend,
            jnp.where(least > best, least, best),
        ), None

    if steps <= 1 or not jax.tree.leaves(alphas):
        return bound(alphas)[1]
    dtype = relaxed.setting.rounding.bounds
    lengths = np.geomspace(0.5, 0.5 / min(steps / 2, 10), steps).astype(dtype)
    start = alphas, jax.tree.map(jnp.zeros_like, alphas), jnp.full(relaxed.rows, -np.inf, dtype)
    return jax.lax.scan(step, start, lengths)[0][2]
