"""Narrows the intervals of inner values by backward passes, as CROWN does (Zhang et al., 2018).

Only the last lines of `tighten` are the argument. The rest finds such bounds sooner, or higher.
"""

from typing import TYPE_CHECKING, cast

import numpy as np

from glassfold_check.kernel.graph import Graph
from glassfold_check.kernel.intervals import Bools, Box, Floats, Ints
from glassfold_check.kernel.nodes import Affine, Polyline

if TYPE_CHECKING:
    from glassfold_check.kernel.parts import LowerBound, Parts

_AT_ONCE = 2**19  # coefficients on one node
_PRICES = 0.6, 0.2, 0.05  # as shares of the greatest price that is of any use


def tighten(parts: "Parts", ids: Ints, is_chosen: Bools) -> None:
    """Narrow the chosen intervals of some values, which are parts × ids. A value's upper end is the
    negated lower end of its negative."""
    graph, routes = parts.graph, parts.graph.route(ids)
    if all(isinstance(graph.nodes[route.node], Polyline) for route in routes):
        return
    is_lone = len(routes) == 1 and not parts.domain.budgets
    if is_lone and (terms := graph.once(_terms_by_variable, routes[0].node)):
        _tighten_sum(parts, routes[0].node, *terms)
        return
    ranked = np.argsort(~is_chosen, axis=1, kind="stable")[:, : is_chosen.sum(1).max()]
    rows, each = np.arange(len(parts))[:, None], max(1, _AT_ONCE // (2 * len(parts) * len(ids)))
    for start in range(0, ranked.shape[1], each):
        entries = ranked[:, start : start + each]
        ones = entries[..., None] == np.arange(len(ids))
        least = _least(parts, parts.backward(routes, np.hstack([1.0 * ones, -1.0 * ones])).bound)
        least[~(np.tile(is_chosen[rows, entries], 2) & np.isfinite(least))] = -np.inf
        lower, negated = np.hsplit(least, 2)
        np.maximum.at(parts.box.lower, (rows, ids[entries]), lower)
        np.minimum.at(parts.box.upper, (rows, ids[entries]), -negated)


def _terms_by_variable(graph: Graph, i: int) -> tuple[dict[int, Floats], Floats] | None:
    """If a node is an affine function of polylines, return what each variable adds to it at each
    vertex, and a bound on what the polylines' errors add."""
    node, terms, errors = graph.nodes[i], dict[int, Floats](), np.zeros(len(graph.nodes[i]))
    if not isinstance(node, Affine):
        return None
    for source, places, entries, _ in graph.routes(i)[0]:
        if not isinstance(polyline := graph.nodes[source], Polyline):
            return None
        x = np.zeros((len(polyline.values) + 1, len(node.operands[0])))
        # The sum rounds at the vertices, where its terms may be larger than anywhere in a part.
        charge = polyline.allowance + graph.slack * polyline.size
        x[:-1, places], x[-1, places] = polyline.values[:, entries], charge[entries]
        terms[polyline.variable] = terms.get(polyline.variable, 0) + node.apply(node.weight, x[:-1])
        errors += node.apply(node.sizes, x[-1]) * (1 + graph.slack)
    return terms, errors


def _tighten_sum(parts: "Parts", i: int, terms: dict[int, Floats], error: Floats) -> None:
    """Narrow an affine function of polylines to the sum of its range in each variable. Many parts
    have the same ends of a variable, so each distinct pair of ends is taken once."""
    bias, span = cast(Affine, parts.graph.nodes[i]).bias, parts.graph.span(i)
    margin = error + parts.errors[:, span] + parts.graph.slack * parts.sizes[:, span]
    lower, upper = bias - margin, bias + margin
    for variable, term in terms.items():
        ends = parts.box[:, variable]
        pairs, which = np.unique(ends.lower + 1j * ends.upper, return_inverse=True)
        values = parts.domain.slots(variable, Box(pairs.real, pairs.imag)).of(term)
        lower += values.min(1)[which]
        upper += values.max(1)[which]
    np.fmax(parts.box.lower[:, span], lower, out=parts.box.lower[:, span])
    np.fmin(parts.box.upper[:, span], upper, out=parts.box.upper[:, span])


def _least(parts: "Parts", bound: "LowerBound") -> Floats:
    """Return a bound's least value. What is overspent of a budget is at most 0, so any multiple of
    it may be added to the bound. A few such *prices* are tried."""
    least = bound.least
    if not parts.domain.budgets:
        return least
    spending, highest = parts.spending(0), np.zeros(least.shape)
    both = {i: x for i, x in bound.costs.items() if i in spending.costs and x.shape[1] > 1}
    extras = {i: spending.costs[i] - spending.costs[i].min(1, keepdims=True) for i in both}
    for i, extra in extras.items():
        staying = both[i][np.arange(len(parts)), extra[..., 0].argmin(1)][:, None]
        rates = (staying - both[i]) * np.divide(1, extra, 0 * extra, where=extra > 1e-9)
        np.maximum(highest, rates.max(1), out=highest)
    rest = sum((x.min(1) for i, x in bound.costs.items() if i not in both), bound.constant)
    for price in (share * highest for share in _PRICES):
        priced = ((both[i] + price[:, None] * extra).min(1) for i, extra in extras.items())
        least = np.fmax(least, sum(priced, rest + price * spending.least))
    return least
