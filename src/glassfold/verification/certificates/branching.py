"""Chooses where to split a part whose bound does not hold.

Each relaxation is blamed for what it costs the bound. That blame goes backward, shared among the
operands by their widths, until it reaches the variables.
"""

from typing import NamedTuple

import numpy as np

from glassfold.verification.certificates.hints import Attempt
from glassfold_check.kernel.domains import MISSING
from glassfold_check.kernel.intervals import Floats, Ints
from glassfold_check.kernel.nodes import Affine, Max, Polyline
from glassfold_check.kernel.parts import Parts
from glassfold_check.tables.changes import Change, MaxChange, RoundingChange
from glassfold_check.tables.forests import Leaves, unpacked

_FEW_UNITS, _CASES_FIRST = 3, 100  # the first is of a node that is split by cases


class Choice(NamedTuple):
    """For each part: the value to split, or −1 if no split can help, and where."""

    ids: Ints
    cuts: Floats
    is_loose: np.ndarray  # whether tighter inner bounds would help more than a little


def _own_gaps(parts: Parts, last: Attempt) -> dict[int, Floats]:
    """For each relaxed node, its coefficients times the gap between its planes in the middle."""
    gaps = {}
    for i, planes in last.found.planes.items():
        each = zip(planes.below, planes.above, parts.operands(i), strict=True)
        gap = sum(
            ((above - below) * x.centre for below, above, x in each), planes.high - planes.low
        )
        gap = (gap - 4 * parts.errors[:, parts.graph.span(i)]).clip(0)
        gaps[i] = abs(last.found.coefficients[i][:, 0]) * gap
    return gaps


def _blame(parts: Parts, gaps: dict[int, Floats], extra: Floats) -> Floats:
    graph, blame, widths = parts.graph, extra.copy(), parts.box.radius
    for i in reversed(range(1, len(graph.nodes))):
        node, own = graph.nodes[i], blame[:, graph.span(i)] + gaps.get(i, 0)
        for value in (x for x in getattr(node, "axes", ()) if x >= len(graph.domain)):
            blame[:, value] += own.sum(1) * (widths[:, value] > 0) / 4
        if not node.operands or isinstance(node, RoundingChange) or not own.any():
            continue
        xs = [widths[:, ids] for ids in graph.sources(i)]
        if isinstance(node, Affine):
            shares = [
                xs[0] * node.transposed(node.sizes, own / (node.apply(node.sizes, xs[0]) + 1e-300))
            ]
        elif isinstance(node, Change):  # its own gap closes with the range of its slope
            passed = blame[:, graph.span(i)] / 2
            shares = [(own - passed) / 2] * 2 + [passed * (x > 0) for x in xs[2:]]
        else:
            shares = [own * (x > 0) / len(xs) if x.shape == own.shape else 0 * x for x in xs]
        for ids, share in zip(graph.sources(i), shares, strict=True):
            blame[:, ids] += share
    return blame


def _halfway(parts: Parts, variable: int, lengths: Floats) -> Floats:
    """Return the point at half of the `lengths` between a variable's slots."""
    points, rows = parts.slots(variable).points, np.arange(len(parts))
    lengths = lengths + 1e-300 * (np.diff(points) > 0)
    totals = lengths.cumsum(1)
    at = (totals >= totals[:, -1:] / 2).argmax(1)
    share = 1 - (totals[rows, at] - totals[:, -1] / 2) / np.maximum(lengths[rows, at], 1e-300)
    first, last = points[rows, at], points[rows, at + 1]
    if parts.domain.variables[variable].is_real:  # its steps go from 2k to 2k + 1
        is_one = points[:, -1] - points[:, 0] <= 1
        between = np.clip(
            2 * np.floor(first / 2) + 1.5,
            2 * np.floor(points[:, 0] / 2) + 1.5,
            2 * np.floor(points[:, -1] / 2) - 0.5,
        )
        return np.where(is_one, points[:, 0] / 2 + points[:, -1] / 2, between)
    return np.where(last == MISSING, first, first + share.clip(0.1, 0.9) * (last - first))


def _reached(node: Leaves, parts: Parts) -> np.ndarray:
    """Tell which leaves each part can reach."""
    masks, places = node.rankings[0].reached(parts.box), node.rankings[0].places
    return np.unpackbits(masks.view(np.uint8), 1, bitorder="little")[:, places] != 0


def _forest_cuts(parts: Parts, node: Leaves, a: Floats, gains: Floats, cuts: Floats) -> None:
    """Raise the `gains` of the cuts across which the trees' least leaves pull most. Both arrays are
    parts × variables. Where no leaves conflict, the bound is met at some input."""
    outputs = node.outputs[node.trees, None] + np.arange(node.values.shape[1])
    scores, is_reached = np.sum(a[:, outputs] * node.values, axis=2), _reached(node, parts)
    owners, rows = np.cumsum(np.diff(node.trees, prepend=-1) > 0) - 1, np.arange(len(parts))
    least = np.minimum.reduceat(reached := np.where(is_reached, scores, np.inf), node.firsts, 1)
    is_best = reached == least[:, owners]
    best = np.maximum.reduceat(np.where(is_best, np.arange(len(owners)), 0), node.firsts, 1)
    rises = np.add.reduceat(np.where(is_reached, scores - least[:, owners], 0), node.firsts, 1)
    rises /= np.add.reduceat(is_reached, node.firsts, 1, dtype=float)
    for i, axis in node.axes.items():
        if i >= len(parts.domain):  # its blame goes to what it is computed from
            continue
        first, last = (
            axis.starts.searchsorted(x[:, i], "right") - 1
            for x in (parts.inputs.lower, parts.inputs.upper)
        )
        if not (first < last).any():
            continue
        places = np.arange(len(axis.starts))
        held = unpacked(axis.sets[:, best.ravel()], axis.lasts[-1] + 1)
        held = (held[:, axis.firsts] | held[:, axis.lasts]).reshape(len(parts), -1, len(places))
        held &= ((first[:, None] <= places) & (places <= last[:, None]))[:, None]
        pulls = np.zeros((2, len(parts), len(places)))
        np.add.at(pulls[0], (rows[:, None], len(places) - 1 - held[..., ::-1].argmax(2)), rises)
        np.add.at(pulls[1], (rows[:, None], held.argmax(2)), rises)
        left, right = pulls[0].cumsum(1)[:, :-1], pulls[1, :, ::-1].cumsum(1)[:, -2::-1]
        holes = np.einsum("pt,ptc->pc", rises, ~held)[:, :-1]
        each = np.sqrt(left * right) + 0.02 * (left + right) + 1e-4 * holes
        each *= (first[:, None] <= places[:-1]) & (places[:-1] < last[:, None])
        is_better = each.max(1) > gains[:, i]
        cuts[is_better, i] = np.nextafter(axis.starts[each.argmax(1) + 1], -np.inf)[is_better]
        gains[:, i] += each.max(1)


def _by_variable(parts: Parts, last: Attempt, blame: Floats) -> tuple[Floats, Floats]:
    """Return the gain and the place of a split of each variable."""
    graph, gains, cuts = parts.graph, last.gains.copy(), np.zeros(last.gains.shape)
    lengths, forests = dict[int, Floats](), list[tuple[Leaves, Floats]]()
    for i, node in enumerate(graph.nodes):
        own = blame[:, graph.span(i)]
        if (
            isinstance(node, Polyline)
            and own.any()
            and (values := parts.at_slots(node)).shape[1] > 1
        ):
            widths = np.ptp(values, axis=1)
            gains[:, node.variable] += np.sum(own * (widths > 0), axis=1)
            steps = abs(np.diff(values, axis=1)) @ (own / (widths + 1e-300))[..., None]
            lengths[node.variable] = lengths.get(node.variable, 0) + steps[..., 0]
        elif isinstance(node, Leaves):
            a = last.found.coefficients.get(i, np.zeros((1, 1, 1)))[:, 0]
            weights = own / (parts.box[:, graph.span(i)].radius + 1e-300)
            if (a := np.where(a == 0, weights, a)).any():
                forests.append((node, a))
    for i in np.flatnonzero((parts.inputs.lower < parts.inputs.upper).any(0)).tolist():
        cuts[:, i] = _halfway(parts, i, lengths.get(i, 0 * parts.slots(i).points[:, 1:]))
    cuts = np.where((last.gains > gains / 2) & ~np.isnan(last.cuts), last.cuts, cuts)
    for node, a in forests:
        _forest_cuts(parts, node, a, gains, cuts)
    for tie in parts.domain.dependents:  # a date decides its month only once it is narrow
        gains[:, tie.parent] += gains[:, tie.variable] + 1e-3 * gains.max(1)
    return gains * ((parts.inputs.lower <= cuts) & (cuts < parts.inputs.upper)), cuts


def choose_splits(parts: Parts, last: Attempt, limited: Ints) -> Choice:
    """`limited` has the values that the claim limits. If they are several, and each is bounded
    exactly, they are still least at different inputs."""
    gaps = _own_gaps(parts, last)
    extra = np.zeros(parts.box.lower.shape)
    lacking = abs(last.least.clip(-1e30))
    extra[:, limited] = (0.01 if len(limited) > 1 else 1e-6) * lacking[:, None] + 1e-200
    gains, cuts = _by_variable(parts, last, _blame(parts, gaps, extra))
    ids, rows, of_curves = gains.argmax(1), np.arange(len(parts)), np.zeros(len(parts))
    best, cuts = gains[rows, ids], cuts[rows, ids]
    for i, gap in gaps.items():
        node = parts.graph.nodes[i]
        if isinstance(node, Max | MaxChange) and not node.curve.bend and gap.shape[1] <= _FEW_UNITS:
            # A change has a case for each run. Cases go first, since each is settled by one split.
            is_change = isinstance(node, MaxChange)
            for leads in node.operands[: 1 + is_change]:
                lead = parts.box[:, leads]
                own = (
                    gap * ((lead.lower < 0) & (lead.upper > 0)) * (_CASES_FIRST if is_change else 1)
                )
                is_better, best = own.max(1) > best, np.maximum(best, own.max(1))
                ids[is_better], cuts[is_better] = leads[own.argmax(1)][is_better], 0
        of_curves += gap.sum(1) * (not isinstance(node, Max))
    return Choice(np.where(best > 0, ids, -1), cuts, of_curves > 0.02 * lacking)


def cuts_of_small_trees(parts: Parts) -> tuple[Ints, Floats]:
    """Choose a cut of the lone tree that varies most in each part, or −1 if none varies. Such trees
    are the floors, caps and gates of a model with claims."""
    gains, cuts = np.zeros((2, *parts.inputs.lower.shape))
    for i, node in enumerate(parts.graph.nodes):
        varies = parts.box[:, parts.graph.span(i)].radius > 0
        if isinstance(node, Leaves) and len(node.firsts) == 1 and varies.any():
            _forest_cuts(parts, node, 1.0 * varies, gains, cuts)
    ids = gains.argmax(1)
    return np.where(gains.max(1) > 0, ids, -1), cuts[np.arange(len(parts)), ids]
