"""α-CROWN (Xu et al., 2021) and β-CROWN (Wang et al., 2021) on a flat graph.

Intermediate values are bounded first, which makes the linear relaxations tighter. Then gradient
ascent optimises the relaxations' slopes (α), and the Lagrange multipliers (β) that enforce the
splits made by branch and bound.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple, final

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.graph import FlatGraph
from glassfold.flat_graph.lookup import LookupOp, Sets
from glassfold.flat_graph.operations import AffineOp, SoftmaxOp
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.bounding import patches
from glassfold.verification.bounding.crown import CrownResult, Dual, Query, RelaxedGraph, Shape
from glassfold.verification.bounding.softmax import Logits
from glassfold.verification.bounding.trace import Trace
from glassfold.verification.clock import Clock, parallel_map, split_range

NARROW = 12  # an input with at most this many free entries is low-dimensional
_NODE_OVERHEAD = 5e5  # what Python spends on passing a node, in multiplications
_SHORTEST_REACH = 16
_LARGE = 1e8  # the multiplications that all of a graph's intermediate bounds take
_IN_CACHE, _IN_MEMORY, _AT_ONCE = 2**16, 2**22, 1e9  # entries at a node and at all; multiplications


@final
@dataclass(frozen=True)
class Effort:
    """How much computation α-CROWN may spend. `work` limits the multiplications spent on the
    intermediate bounds for one box of inputs. `inner_steps` is the number of gradient steps on the
    slopes α for intermediate bounds, and `steps` is the number for the output's bounds."""

    work: float = 2e10
    inner_steps: int = 0
    steps: int = 0
    reach: float = math.inf  # how many nonlinear nodes the final bound is back-substituted through
    is_recorded: bool = False  # whether to keep a `Trace`, and use only what it can hold


def most_queries(graph: FlatGraph, at_a_node: float = _IN_CACHE) -> float:
    """Return how many linear functions CROWN should bound in one batch, over all rows: few enough
    to fit the cache and memory, and for the time limit to be checked often."""
    return min(at_a_node / graph.widest, _IN_MEMORY / graph.entries, _AT_ONCE / graph.work)


def tighten_bounds(
    graph: FlatGraph,
    known: Box,
    sets: Sets,
    effort: Effort,
    clock: Clock,
    shape: Shape | None = None,
    outputs: Ints | None = None,
) -> RelaxedGraph:
    """Return the graph with bounds on every node, each tightened by CROWN from the input onward. If
    only some `outputs` matter, what they do not depend on keeps its interval."""
    unread = patches.unread(graph, outputs) if effort.work and outputs is not None else {}
    relaxed = RelaxedGraph(graph, sets, clock, shape)
    each = effort.work / max(1, sum(site.is_loose for site in graph.sites.values()))
    # In a long graph a query goes back only so far, so that time grows with the length alone.
    reach = max(_SHORTEST_REACH, each // _NODE_OVERHEAD)
    relaxed.trace = Trace(reach=reach) if effort.is_recorded else None
    for i in relaxed.propagate(known, _free_for_forward(graph, known, effort)):
        if effort.work and graph.sites[i].is_loose:
            work = graph.work_before[i] - (
                graph.work_before[int(i - 3 * reach)] if i > 3 * reach else 0
            )
            most = int(each // (2 * min(work, patches.least_work(graph, i))))
            chosen = _loosest(relaxed, i, most, unread.get(i))
            is_affordable = reach > i and 2 * len(chosen) * work * effort.inner_steps < each
            old = relaxed.boxes[i]
            new = _tighten(relaxed, i, chosen, effort.inner_steps * is_affordable, reach)
            relaxed.boxes[i] = new
            if relaxed.trace:
                relaxed.trace.ends[i] = np.hstack([new.lower > old.lower, new.upper < old.upper])
    return relaxed


def is_large(graph: FlatGraph) -> bool:
    return graph.work_of_sites >= _LARGE


def _free_for_forward(graph: FlatGraph, known: Box, effort: Effort) -> Ints | None:
    """Return the indices of the input entries that vary in each row, as entries × rows, or None if
    forward-mode bounds are not worth computing. Those bounds pay when few entries vary and the
    graph is large, since they cheaply fix most ReLUs' signs."""
    if not effort.work or effort.is_recorded or not is_large(graph):
        return None
    is_free = known[:, : graph.inputs].is_wide(graph.dtype)
    count = is_free.sum(1).max()
    return np.argsort(~is_free, axis=1, kind="stable")[:, :count].T if count <= NARROW else None


def _loosest(relaxed: RelaxedGraph, i: int, most: int, is_unread: Bools | None = None) -> Ints:
    """Choose up to `most` entries of node `i` in each row whose bounds most need tightening. The
    result is their indices, as entries × rows."""
    box = relaxed.boxes[i]
    is_kinked = relaxed.graph.sites[i].is_kinked
    gaps = np.minimum(-box.lower, box.upper) if is_kinked else box.upper - box.lower
    if is_unread is not None:
        gaps[:, is_unread] = 0
    count = min(most, np.count_nonzero(gaps > 0, axis=1).max())
    return np.argpartition(-gaps, max(count - 1, 0), axis=1)[:, :count].T


def _tighten(
    relaxed: RelaxedGraph, i: int, chosen: Ints, steps: int, reach: float = math.inf
) -> Box:
    """Return a node's box, with both bounds of the chosen entries tightened by CROWN."""
    box, node, (count, rows) = relaxed.boxes[i], relaxed.graph.nodes[i], chosen.shape
    if not count:
        return box
    logits = None
    if isinstance(node, SoftmaxOp):  # then it is the logits' leads that are bounded
        logits = Logits(node, relaxed.operands(i)[0], relaxed.graph.rounding, relaxed.slack)
        box = logits.leads()
    elif not steps and (tiles := patches.tiles(relaxed, i, chosen)):
        return patches.tighten(relaxed, i, tiles, reach)
    row, magnitude = np.arange(rows), box.magnitude

    def bound(piece: slice) -> Floats:
        entries = chosen[piece]
        if isinstance(node, AffineOp) and node.is_dense:  # then the first step only picks rows
            bias, error = relaxed.offset(i)
            start = node.sources[0]
            a = node.maps.exact.weight[entries]
            centre = bias[entries]
            charge = error[row, entries]
        elif logits is not None:
            start, a, centre = (
                node.sources[0],
                logits.coefficients(entries),
                np.zeros(entries.shape),
            )
            charge = relaxed.slack * np.vecdot(abs(a), relaxed.boxes[start].magnitude)
        else:
            start, a, centre = i, np.zeros((*entries.shape, node.size)), np.zeros(entries.shape)
            np.put_along_axis(a, entries[..., None], 1, -1)
            charge = relaxed.slack * magnitude[row, entries]
        constant = np.concatenate([centre - charge, -centre - charge])
        query = Query(start, np.concatenate([a, -a]), constant, reach)
        result = optimise_dual(relaxed, query, steps) if steps else relaxed.crown(query)
        if relaxed.trace and isinstance(result, DualResult):
            ends = np.concatenate([entries, entries + node.size])
            batch = ends, relaxed.relu_slopes(result.best, len(ends))
            relaxed.trace.slopes.setdefault(i, []).append(batch)
        return result.least.reshape(2, -1, rows)

    # Many rows are one thread's share, and threads wait less for each other in longer calls.
    most = most_queries(relaxed.graph, _IN_CACHE * (4 if rows > 16 else 1)) / (2 * rows)
    least, negated = np.concatenate([*parallel_map(bound, split_range(count, most))], axis=1)
    lower, upper = box.lower.copy(), box.upper.copy()
    tighter = box[row, chosen].cut(Box(least, -negated))
    lower[row, chosen], upper[row, chosen] = tighter.lower, tighter.upper
    return (
        Box(lower, upper)
        if logits is None
        else relaxed.boxes[i].cut(logits.image(Box(lower, upper)))
    )


class DualResult(NamedTuple):
    """The lower bounds that α,β-CROWN reached, with its final slopes and Lagrange multipliers."""

    least: Floats  # the best that was met
    last: CrownResult
    dual: Dual
    # By node, the mean of the points where the later bounds were least. It nears the solution of
    # the relaxed problem, of which the bound is the dual.
    solution: dict[int, Floats]
    best: Dual  # if the proof is recorded, what gave `least`


def optimise_dual(
    relaxed: RelaxedGraph,
    query: Query,
    steps: int,
    is_enough: Callable[[Floats], bool] = lambda _: False,
    warm: Dual | None = None,
    scales: Mapping[int, Floats] = MappingProxyType({}),
) -> DualResult:
    """Raise a CROWN lower bound by projected gradient ascent on its slopes (α) and Lagrange
    multipliers (β), for `steps` steps or until `is_enough` accepts the bounds.

    The gradient is read off at the point that attains the bound. A step follows only the sign of
    the gradient's running mean. `scales` sets the step length of each β, and is 0 where nothing is
    split.
    """
    dual, best = warm or Dual({}, {}), np.full(query.coefficients.shape[:2], -np.inf)
    trends: dict[tuple[int, str], Floats] = {}
    totals, counted, kept = dict[int, Floats](), 0, Dual({}, {})

    def trend(key: tuple[int, str], gradient: Floats) -> Floats:
        trends[key] = gradient + 0.7 * trends[key] if key in trends else gradient
        return trends[key]

    first = 0.3 if warm else 0.5 + 0.3 / max(steps, 1)
    lengths = np.geomspace(first, first / np.clip(steps / 2, 1, 10), steps).tolist()
    for step, length in enumerate([*lengths, None]):
        answer = relaxed.crown(query, dual if steps or warm else None, keep=True)
        if relaxed.trace:
            kept = blend_duals(answer.least > best, dual, kept if step else dual)
        best = np.maximum(best, answer.least)
        if length is None or is_enough(best):
            break
        points, gradients = primal_point(relaxed, answer, dual)
        if warm and step >= steps // 3:
            totals = {i: x + totals[i] if totals else x for i, x in points.items()}
            counted = counted + 1
        for i, gradient in gradients.items():
            dual.alphas[i] = _step_alphas(dual.alphas[i], trend((i, "alpha"), gradient), length)
        for i, beta in dual.betas.items():
            excess = points[i] - relaxed.boxes[i].corner(-scales[i])
            beta += length * abs(scales[i]) * _sign(trend((i, "beta"), excess))
            beta *= beta * scales[i] > 0
    solution: dict[int, Floats] = {i: total / counted for i, total in totals.items()}
    return DualResult(best, answer, dual, solution, kept)


def blend_duals(is_first: Bools, first: Dual, second: Dual) -> Dual:
    """Return a copy of one dual for the queries and rows that are marked, and else of the other."""
    return Dual(
        *(
            {i: np.where(is_first[..., None], ours[i], theirs[i]) for i in ours}
            for ours, theirs in zip(first, second, strict=True)
        )
    )


def _step_alphas(alphas: Floats, gradient: Floats, length: float) -> Floats:
    """Take one gradient ascent step on the parameters α that choose a node's linear relaxation."""
    if len(alphas) <= 1:
        return np.clip(alphas + length * _sign(gradient), 0, 1)
    # Toward the planes that lie closest, as in Frank and Wolfe's method.
    is_best = (gradient == gradient.max(0)) & (gradient > 0)
    return (1 - length) * alphas + is_best * (length / np.maximum(is_best.sum(0), 1))


def _sign(x: Floats) -> Floats:
    """Return the sign, with 0 for NaN."""
    return (x > 0).astype(float) - (x < 0)


def primal_point(
    relaxed: RelaxedGraph, answer: CrownResult, dual: Dual
) -> tuple[dict[int, Floats], dict[int, Floats]]:
    """Run the linearly relaxed network at the input that attains a CROWN bound. Return each node's
    value there, and the bound's gradient with respect to each node's α."""
    nodes, points, gradients = relaxed.graph.nodes, {}, {}
    for i, a in answer.concretised.items():
        if isinstance(node := nodes[i], LookupOp):
            points[i] = node.cheapest(a, relaxed.operands(i)[0], relaxed.sets)
        else:
            points[i] = relaxed.shape_of(i).corner(a)
    for i, a in reversed(answer.passed.items()):
        xs = [points[source] for source in nodes[i].sources]
        if i in dual.alphas:
            points[i], gradients[i] = relaxed.envelope(i).push(xs, a, dual.alphas[i])
        else:
            points[i] = nodes[i].evaluate(xs)
    return points, gradients


def output_box(graph: FlatGraph, box: Box, sets: Sets, effort: Effort, clock: Clock) -> Box:
    """Bound the outputs over one box of inputs by α-CROWN. If the budget does not cover all the
    outputs, those with the narrowest intervals keep their IBP bounds."""
    relaxed, last = tighten_bounds(graph, box, sets, effort, clock), len(graph.nodes) - 1
    affordable = max(1, int(2 * effort.work // graph.work)) if effort.work else 0
    steps = min(effort.steps, affordable // (40 * graph.outputs))
    chosen = np.argsort(-relaxed.boxes[last].radius.T, axis=0)[:affordable]
    return _tighten(relaxed, last, chosen, steps * (steps >= 4))
