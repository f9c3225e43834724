"""One step of branch and bound, compiled: the bounds on a batch of domains, and where to split."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from glassfold.core.compiling import program
from glassfold.core.entries import arrays
from glassfold.core.primitives.base import Affine, Primitive, Rows
from glassfold.core.primitives.nonlinear import Max
from glassfold.core.probe import Probe
from glassfold.core.running import point
from glassfold.core.term import Network
from glassfold.core.values import Value, select
from glassfold.core.walk import Scope, walk
from glassfold.verification.boxes import Box
from glassfold.verification.claims import Margins
from glassfold.verification.curves import KINKS
from glassfold.verification.inequalities import Query, Relaxed, Site, by_row, flat_box
from glassfold.verification.intervals import Setting, Sweep, sweep
from glassfold.verification.linear import Dual, Effort, ascent, in_chunks, joined, parted, tightened
from glassfold.verification.margins import interval_margins, least_over
from glassfold.verification.regions import boxed_value, value_of

MOST_BLAMED = 64


class Domains(NamedTuple):
    """Parts of a region, a row for each. The last three are None until something is known."""

    box: Box  # of the input's entries
    known: Box | None = None  # of the operands of the nonlinear primitives
    sides: Any = None  # for each of those: the sign that a split gave it, times a scale; or 0
    dual: Any = None  # where the parent's ascent ended


class Bounded(NamedTuple):
    least: Any  # rows × clauses × margins, without the constants
    linear: Any  # the same by planes alone, whose slopes in the input follow
    slopes: Any
    known: Box
    dual: Any
    gains: Any  # rows × known entries: what a split there may gain, if it is a kink
    scales: Any  # the size of its coefficient
    blame: Any  # rows × entries of the input: how much of the planes' loss each one causes


class Survey(NamedTuple):
    work: Any
    inner_values: Any
    kinks: Any
    choices: Any  # the entries of a dual, if there are kinks


def _sites(swept: Sweep) -> tuple[list[Site], list[Site]]:
    """All the operands of nonlinear primitives, and those that can be split at 0."""
    sites = [(trail, i) for trail, boxes in swept.known.items() for i in range(len(boxes))]
    return sites, [site for site in sites if swept.places[site[0]].node.label in KINKS]


def _input(net: Network, frame: Value, box: Box, setting: Setting) -> Value:
    own = jax.tree.map(lambda end: end.astype(setting.rounding.own), box)
    return boxed_value(net.dom, frame, setting.rounding.checked(own), setting.rounding.own)


def survey(net: Network, frame: Value, box: Box, setting: Setting) -> Survey:
    """The size of the problem for one row. Nothing is computed."""
    found: list[Survey] = []

    def look(net: Network, frame: Value, box: Box) -> None:
        x = _input(net, frame, box, setting)
        swept = sweep(net, x, Rows(1, setting.rounding.own), setting)
        inner, kinks = (sum(swept.known[t][i].lower.size for t, i in s) for s in _sites(swept))
        relaxed = Relaxed.of(net, x, swept, setting, 1, swept.known if kinks else ())
        tilts = sum(tilt.size for tilt in jax.tree.leaves(relaxed.start))
        found.append(Survey(relaxed.work, inner, kinks, tilts + kinks))

    jax.eval_shape(look, net, frame, box)
    return found[0]


@program("setting", tune=True)
def by_intervals(net: Network, frame: Value, box: Box, margins: Margins, setting: Setting) -> Any:
    rows, *shape, entries = margins.coefficients.shape
    asked = margins.coefficients.reshape(rows, -1, entries)
    return interval_margins(net, _input(net, frame, box, setting), asked, setting).reshape(
        rows, *shape
    )


@program("setting", "effort", tune=True)
def by_planes(
    net: Network, frame: Value, domains: Domains, margins: Margins, setting: Setting, effort: Effort
) -> Bounded:
    (rows, *shape, entries), dtype = margins.coefficients.shape, setting.rounding.own
    x = _input(net, frame, domains.box, setting)
    first = sweep(net, x, Rows(rows, dtype), setting)
    (sites, kinks), known, sides = _sites(first), None, {}
    if sites and domains.known is not None:
        lower, upper = (parted(first.known, sites, end) for end in jax.tree.leaves(domains.known))
        known = {
            trail: tuple(Box(lower[trail, i], upper[trail, i]) for i in range(len(boxes)))
            for trail, boxes in first.known.items()
        }
    if kinks and domains.sides is not None:
        sides = {
            site: side
            for site, side in parted(first.known, sites, domains.sides).items()
            if site in kinks
        }
    relaxed = tightened(net, x, rows, setting, effort, known)
    start = Dual(relaxed.start, jax.tree.map(jnp.zeros_like, sides))

    def bound(coefficients: Any, warm: Any) -> Any:
        answer, dual = ascent(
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
    least = jnp.maximum(linear.T, least_over(flat_box(net.cod, relaxed.sweep.y, dtype), asked))
    nothing = jnp.zeros((rows, 0), dtype)
    found = joined(relaxed.sweep.known, sites, rows) if sites else Box(nothing, nothing)
    is_empty = (found.lower > found.upper).any(1)  # the splits contradict one another
    gains = scales = blame = None
    if sites and domains.known is not None:
        gains, scales = _gains(relaxed, sites, on_planes, closest, kinks if sides else sites)
        if not sides and domains.box.lower.shape[1] <= MOST_BLAMED:
            blame = _blame(net, frame, domains.box, relaxed.sweep, sites, gains / found.radius)
    return Bounded(
        jnp.where(is_empty[:, None], np.inf, least).reshape(rows, *shape),
        linear.T.reshape(rows, *shape),
        jnp.swapaxes(slopes, 0, 1).reshape(rows, *shape, -1),
        found,
        None if dual is None else jnp.swapaxes(dual, 0, 1),
        gains,
        scales,
        blame,
    )


def _gains(
    relaxed: Relaxed,
    sites: list[Site],
    coefficients: dict[str, Any],
    closest: Any,
    among: list[Site],
) -> Any:
    """What the gap between its planes costs the closest margin, at each operand. A kink's gap is
    all under its chord, which the bound uses where the coefficient is negative."""
    rows, found = len(closest), {}
    for trail, each in coefficients.items():
        node, gaps = relaxed.sweep.places[trail].node, relaxed.relaxations[trail].gaps()
        a = each.reshape(len(each), rows, -1)[closest, jnp.arange(rows)].reshape(each.shape[1:])
        if isinstance(node, Max):
            a = jnp.expand_dims(a, 1 if node.axis is None else node.axis + 1)
        weight = jnp.maximum(-a, a / 4) if node.label in KINKS else jnp.abs(a)
        weight = ((trail, 0) in among) * (weight + float(np.finfo(a.dtype).eps))
        live = relaxed.sweep.visits[trail].live
        found[trail] = [
            (select(live, gap * weight), jnp.broadcast_to(jnp.abs(a), gap.shape)) for gap in gaps
        ]
    return joined(found, sites, rows)


def _blame(
    net: Network, frame: Value, box: Box, swept: Sweep, sites: list[Site], costs: Any
) -> Any:
    """Each operand's cost for each unit of its radius, times how far an input moves it."""
    rows, size = box.lower.shape

    def rule(node: Primitive, x: Value, scope: Scope) -> Value:
        if not isinstance(node, Affine):
            scope.probe.seen[scope.probe.trail] = tuple(arrays(node.dom, x))
        return point(node, x, scope)

    def operands(entries: Any) -> Any:
        probe = Probe(is_on=True, is_tapping=False)
        walk(
            net,
            value_of(net.dom, frame, entries),
            Scope(rule, Rows(rows, entries.dtype), probe=probe),
        )
        return joined(
            {t: swept.places[t].unnested(seen) for t, seen in probe.seen.items()}, sites, rows
        )

    moves = box.radius[None] * jnp.eye(size, dtype=box.lower.dtype)[:, None]
    moved = jax.vmap(lambda move: jax.jvp(operands, (box.centre,), (move,))[1])(moves)
    return jnp.nan_to_num(jnp.abs(moved) * costs[None], posinf=0).sum(-1).T


def _in_a_row(dual: Dual, rows: int) -> Any:
    return jnp.concatenate([by_row(leaf, rows) for leaf in jax.tree.leaves(dual)], axis=1)


def _warmed(cold: Dual, warm: Any) -> Dual:
    """The inverse of `_in_a_row`, where that is not NaN."""
    if warm is None:
        return cold
    leaves, structure = jax.tree.flatten(cold)
    edges = np.cumsum([leaf.size // len(warm) for leaf in leaves])[:-1].tolist()
    parts = [
        p.reshape(leaf.shape) for p, leaf in zip(jnp.split(warm, edges, 1), leaves, strict=True)
    ]
    mixed = (jnp.where(jnp.isnan(new), old, new) for new, old in zip(parts, leaves, strict=True))
    warmed: Dual = jax.tree.unflatten(structure, mixed)
    return warmed
