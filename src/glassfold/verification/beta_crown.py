"""β-CROWN (Wang et al., 2021): one compiled step of branch and bound.

It bounds a batch of domains under their split constraints, and scores where to split next, in the
manner of BaBSR (Bunel et al., 2020).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from glassfold.core.batches.entries import arrays
from glassfold.core.primitives.families import Affine, Primitive, Rows
from glassfold.core.primitives.nonlinear import Max
from glassfold.core.semantics.compiling import program
from glassfold.core.semantics.probe import Probe
from glassfold.core.semantics.running import point
from glassfold.core.semantics.walk import Scope, walk
from glassfold.core.term import Network
from glassfold.core.values import Numeric, Value, select
from glassfold.verification.boxes import Box
from glassfold.verification.claims import Margins
from glassfold.verification.propagation import alpha_crown
from glassfold.verification.propagation.alpha_crown import Dual, Effort, in_chunks, joined, parted
from glassfold.verification.propagation.crown import Query, Relaxed, Site, by_row, flat_box
from glassfold.verification.propagation.curves import is_relu_like
from glassfold.verification.propagation.ibp import Intervals, Setting, ibp
from glassfold.verification.propagation.margins import ibp_margins, least_over
from glassfold.verification.regions import boxed_value, value_of

MOST_SCORED_INPUTS = 64


class Domains(NamedTuple):
    """Parts of a region, a row for each. The last three are None until something is known."""

    box: Box  # of the input's entries
    known: Box | None = None  # of the operands of the nonlinear primitives
    sides: Value = None  # for each of those: the sign that a split gave it, times a scale; or 0
    dual: Numeric | None = None  # where the parent's ascent ended


class Bounded(NamedTuple):
    least: Any  # rows × clauses × margins, without the constants
    linear: Any  # the same by planes alone, whose slopes in the input follow
    slopes: Any
    known: Box
    dual: Any
    gains: Any  # rows × known entries: what a split there may gain, if it is a ReLU
    scales: Any  # the size of its coefficient
    input_gains: Any  # rows × entries of the input: how much of the planes' loss each one causes


class Survey(NamedTuple):
    work: int
    inner_values: int
    relus: int
    choices: int  # the entries of a dual, if there are relus


def _sites(intervals: Intervals) -> tuple[list[Site], list[Site]]:
    """All the operands of nonlinear primitives, and those that can be split at 0."""
    sites = [(trail, i) for trail, boxes in intervals.known.items() for i in range(len(boxes))]
    return sites, [site for site in sites if is_relu_like(intervals.places[site[0]].node)]


def _input(net: Network, frame: Value, box: Box, setting: Setting) -> Value:
    own = jax.tree.map(lambda end: end.astype(setting.rounding.own), box)
    return boxed_value(net.dom, frame, setting.rounding.checked(own), setting.rounding.own)


def survey(net: Network, frame: Value, box: Box, setting: Setting) -> Survey:
    """The size of the problem for one row. Nothing is computed."""
    found: list[Survey] = []

    def look(net: Network, frame: Value, box: Box) -> None:
        x = _input(net, frame, box, setting)
        intervals = ibp(net, x, Rows(1, setting.rounding.own), setting)
        inner, relus = (
            sum(intervals.known[t][i].lower.size for t, i in s) for s in _sites(intervals)
        )
        relaxed = Relaxed.of(net, x, intervals, setting, 1, intervals.known if relus else ())
        alphas = sum(alpha.size for alpha in jax.tree.leaves(relaxed.start))
        found.append(Survey(relaxed.work, inner, relus, alphas + relus))

    jax.eval_shape(look, net, frame, box)
    return found[0]


@program("setting", tune=True)
def by_ibp(net: Network, frame: Value, box: Box, margins: Margins, setting: Setting) -> jax.Array:
    rows, *shape, entries = margins.coefficients.shape
    asked = margins.coefficients.reshape(rows, -1, entries)
    return ibp_margins(net, _input(net, frame, box, setting), asked, setting).reshape(rows, *shape)


@program("setting", "effort", tune=True)
def by_crown(
    net: Network, frame: Value, domains: Domains, margins: Margins, setting: Setting, effort: Effort
) -> Bounded:
    (rows, *shape, entries), dtype = margins.coefficients.shape, setting.rounding.own
    x = _input(net, frame, domains.box, setting)
    first = ibp(net, x, Rows(rows, dtype), setting)
    (sites, relus), known, sides = _sites(first), None, {}
    if sites and domains.known is not None:
        lower, upper = (parted(first.known, sites, end) for end in jax.tree.leaves(domains.known))
        known = {
            trail: tuple(Box(lower[trail, i], upper[trail, i]) for i in range(len(boxes)))
            for trail, boxes in first.known.items()
        }
    if relus and domains.sides is not None:
        given = parted(first.known, sites, domains.sides)
        sides = {site: side for site, side in given.items() if site in relus}
    relaxed = alpha_crown.tightened(net, x, rows, setting, effort, known)
    start = Dual(relaxed.start, jax.tree.map(jnp.zeros_like, sides))

    def bound(coefficients: jax.Array, warm: jax.Array | None) -> Any:
        answer, dual = alpha_crown.ascent(
            relaxed, Query(coefficients), _warmed(start, warm), effort.steps, sides
        )
        on_planes = {trail: answer.coefficients[trail] for trail in first.known}
        return answer.least, answer.slopes, on_planes, _in_a_row(dual, rows) if sides else None

    asked = margins.coefficients.reshape(rows, -1, entries)
    warm = None if domains.dual is None else jnp.swapaxes(domains.dual, 0, 1)
    linear, slopes, on_planes, dual = in_chunks(
        bound, (jnp.swapaxes(asked, 0, 1), warm), rows * relaxed.work
    )
    closest = jnp.argmax(linear.T + margins.constants.reshape(rows, -1), axis=1)
    least = jnp.maximum(linear.T, least_over(flat_box(net.cod, relaxed.intervals.y, dtype), asked))
    nothing = jnp.zeros((rows, 0), dtype)
    found = joined(relaxed.intervals.known, sites, rows) if sites else Box(nothing, nothing)
    is_empty = (found.lower > found.upper).any(1)  # the splits contradict one another
    gains = scales = input_gains = None
    if sites and domains.known is not None:
        gains, scales = _gains(relaxed, sites, on_planes, closest, relus if sides else sites)
        if not sides and domains.box.lower.shape[1] <= MOST_SCORED_INPUTS:
            input_gains = _input_gains(
                net, frame, domains.box, relaxed.intervals, sites, gains / found.radius
            )
    return Bounded(
        jnp.where(is_empty[:, None], np.inf, least).reshape(rows, *shape),
        linear.T.reshape(rows, *shape),
        jnp.swapaxes(slopes, 0, 1).reshape(rows, *shape, -1),
        found,
        None if dual is None else jnp.swapaxes(dual, 0, 1),
        gains,
        scales,
        input_gains,
    )


def _gains(
    relaxed: Relaxed,
    sites: list[Site],
    coefficients: dict[str, jax.Array],
    closest: jax.Array,
    among: list[Site],
) -> tuple[jax.Array, jax.Array]:
    """What the gap between its planes costs the closest margin, at each operand. A ReLU's gap is
    all under its chord, which the bound uses where the coefficient is negative."""
    rows, found = len(closest), {}
    for trail, each in coefficients.items():
        node, gaps = relaxed.intervals.places[trail].node, relaxed.relaxations[trail].gaps()
        a = each.reshape(len(each), rows, -1)[closest, jnp.arange(rows)].reshape(each.shape[1:])
        if isinstance(node, Max):
            a = jnp.expand_dims(a, 1 if node.axis is None else node.axis + 1)
        weight = jnp.maximum(-a, a / 4) if is_relu_like(node) else jnp.abs(a)
        weight = ((trail, 0) in among) * (weight + float(np.finfo(a.dtype).eps))
        live = relaxed.intervals.visits[trail].live
        found[trail] = [
            (select(live, gap * weight), jnp.broadcast_to(jnp.abs(a), gap.shape)) for gap in gaps
        ]
    return joined(found, sites, rows)


def _input_gains(
    net: Network, frame: Value, box: Box, intervals: Intervals, sites: list[Site], costs: jax.Array
) -> jax.Array:
    """Each operand's cost for each unit of its radius, times how far an input moves it."""
    rows, size = box.lower.shape

    def rule(node: Primitive, x: Value, scope: Scope) -> Value:
        if not isinstance(node, Affine):
            scope.probe.seen[scope.probe.trail] = tuple(arrays(node.dom, x))
        return point(node, x, scope)

    def operands(entries: jax.Array) -> jax.Array:
        probe = Probe(is_on=True, is_tapping=False)
        x = value_of(net.dom, frame, entries)
        walk(net, x, Scope(rule, Rows(rows, entries.dtype), probe=probe))
        seen = {t: intervals.places[t].unnested(each) for t, each in probe.seen.items()}
        return joined(seen, sites, rows)

    moves = box.radius[None] * jnp.eye(size, dtype=box.lower.dtype)[:, None]
    moved = jax.vmap(lambda move: jax.jvp(operands, (box.centre,), (move,))[1])(moves)
    return jnp.nan_to_num(jnp.abs(moved) * costs[None], posinf=0).sum(-1).T


def _in_a_row(dual: Dual, rows: int) -> jax.Array:
    return jnp.concatenate([by_row(leaf, rows) for leaf in jax.tree.leaves(dual)], axis=1)


def _warmed(cold: Dual, warm: jax.Array | None) -> Dual:
    """The inverse of `_in_a_row`, where that is not NaN."""
    if warm is None:
        return cold
    leaves, structure = jax.tree.flatten(cold)
    edges = np.cumsum([leaf.size // len(warm) for leaf in leaves])[:-1].tolist()
    parts = [
        p.reshape(leaf.shape) for p, leaf in zip(jnp.split(warm, edges, 1), leaves, strict=True)
    ]
    mixed = (jnp.where(jnp.isnan(new), old, new) for new, old in zip(parts, leaves, strict=True))
    return jax.tree.unflatten(structure, mixed)
