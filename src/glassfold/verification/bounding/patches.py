"""Back-substitution in patches, which keeps the coefficients of convolutions sparse.

A unit of a convolutional layer depends only on its receptive field. So the units to be bounded are
grouped into square tiles, and each tile goes back through its own cone of the graph. The bounds are
those of CROWN on the whole graph, since every coefficient that is left out is 0.
"""

import math
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from glassfold.flat_graph import cones
from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.graph import FlatGraph
from glassfold.flat_graph.operations import ActivationOp, AffineOp
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.bounding.crown import Centred, RelaxedGraph
from glassfold.verification.clock import parallel_map, split_range

_NODE_OVERHEAD = 1.5e6  # what Python spends on cropping a node and passing it, in multiplications
_FEWEST_TILES = 16
_SETUP_QUERIES = 6  # relaxing a cone costs about as much as this many queries


class Tiling(NamedTuple):
    places: Ints  # of a node's entries in its picture, as axes × entries
    works: dict[int, int]  # by a tile's side, the multiplications of one query in its cone


_TILINGS = WeakKeyDictionary[FlatGraph, dict[int, Tiling]]()


def tilings(graph: FlatGraph) -> dict[int, Tiling]:
    """Return the ways to tile each pre-activation that is a picture, and costly enough to bound."""
    if graph not in _TILINGS:
        large = [
            i
            for i, site in graph.sites.items()
            if site.is_loose and _is_costly(graph, i, graph.nodes[i].size)
        ]
        places = cones.places(graph) if large and not graph.is_token.any() else {}
        _TILINGS[graph] = {
            i: _tiling(graph, i, places[i]) for i in large if i in places and places[i].any()
        }
    return _TILINGS[graph]


def _is_costly(graph: FlatGraph, i: int, count: int) -> bool:
    """Tell whether so many entries of a node cost enough, on the whole graph, to consider tiles."""
    return 2 * count * graph.work_before[i] > _FEWEST_TILES * i * _NODE_OVERHEAD


def _tiling(graph: FlatGraph, i: int, places: Ints) -> Tiling:
    middle = places[:, abs(places - places.mean(1, keepdims=True)).sum(0).argmin(), None]
    works = {}
    for side in (2**k for k in range(int(places.max()).bit_length())):
        is_inside = ((places - middle + side // 2) // side == 0).all(0)
        crops = cones.crops(graph, i, np.flatnonzero(is_inside))
        works[side] = sum(crop.work for crop in crops.values())
    return Tiling(places, works)


def queries_at_once(graph: FlatGraph) -> float:
    """Return a batch whose coefficients stay in the cache, or that is large enough for quick
    products if the layers are wide."""
    return max(2**16 / graph.widest, min(graph.work / graph.entries / 4, 2**23 / graph.widest, 48))


def is_sparse(graph: FlatGraph) -> bool:
    """Tell whether the graph is a large convolutional one, on which patches save most work."""
    return any(4 * least_work(graph, i) < graph.work_before[i] for i in tilings(graph))


def least_work(graph: FlatGraph, i: int) -> float:
    """Return the multiplications of one query about node `i` in the smallest patch, or ∞."""
    return tiling.works[1] if (tiling := tilings(graph).get(i)) else math.inf


def tiles(relaxed: RelaxedGraph, i: int, chosen: Ints) -> list[Ints]:
    """Group the chosen entries of node `i` (entries × rows) into the tiles that are quickest to
    bound. Return none if the whole graph is quicker."""
    graph, rows = relaxed.graph, chosen.shape[1]
    if relaxed.shape or not _is_costly(graph, i, chosen.size) or i not in tilings(graph):
        return []
    (places, works), entries = tilings(graph)[i], np.unique(chosen)
    least, best = 2.0 * chosen.size * graph.work_before[i], None
    for side, work in works.items():
        tile = np.ravel_multi_index(tuple(places[:, entries] // side), places.max(1) + 1)
        count = len(np.unique(tile))
        queries = 1.5 * len(entries) + _SETUP_QUERIES * count  # a dead unit takes only one
        if (cost := queries * rows * work + count * i * _NODE_OVERHEAD) < least:
            least, best = cost, tile
    return [] if best is None else [entries[best == tile] for tile in np.unique(best)]


def unread(graph: FlatGraph, outputs: Ints) -> dict[int, Bools]:
    """Mark the entries of each pre-activation that these outputs do not depend on."""
    if len(outputs) == graph.outputs:
        return {}
    crops = cones.crops(graph, len(graph.nodes) - 1, outputs)
    marks = {i: np.ones(graph.nodes[i].size, bool) for i in graph.sites}
    for i in marks.keys() & crops.keys():
        marks[i][crops[i].entries] = False
    return marks


def tighten(relaxed: RelaxedGraph, i: int, tiles: list[Ints], reach: float) -> Box:
    """Return the box of node `i`, with each tile's entries tightened by CROWN within their cone."""
    lower, upper = relaxed.boxes[i].lower.copy(), relaxed.boxes[i].upper.copy()
    readers = [node for node in relaxed.graph.nodes if i in node.sources]
    may_die = all(isinstance(n, ActivationOp) and n.function.left_slope == 0 for n in readers)

    def bound(entries: Ints) -> Box:
        cone, at = in_cone(relaxed, i, entries), np.arange(len(entries))
        most, least = -_least(cone, at, -1, reach), np.full((len(lower), len(at)), -np.inf)
        # The lower bound of a unit that is never active does not matter.
        if len(at := at[~(most <= 0).all(0)] if may_die else at):
            least[:, at] = _least(cone, at, 1, reach)
        return cone.boxes[-1].cut(Box(least, most))

    for entries, box in zip(tiles, parallel_map(bound, tiles), strict=True):
        lower[:, entries], upper[:, entries] = box.lower, box.upper
    return Box(lower, upper)


def _least(cone: RelaxedGraph, outputs: Ints, sign: int, reach: float) -> Floats:
    """Bound these outputs of a cone, times `sign`, from below. The result is rows × outputs."""
    graph, rows, bounds = cone.graph, len(cone.boxes[0].lower), []
    for piece in split_range(len(outputs), queries_at_once(graph) / rows, math.inf):
        a = np.zeros((len(outputs[piece]), rows, graph.outputs))
        a[np.arange(len(a)), :, outputs[piece]] = sign
        bounds.append(cone.crown(cone.query(len(graph.nodes) - 1, a, reach)).least)
    return np.concatenate(bounds).T


def in_cone(relaxed: RelaxedGraph, i: int, entries: Ints) -> RelaxedGraph:
    """Return the cone of these entries of node `i`, with the bounds that the whole graph has."""
    graph, origins = cones.cone_of(relaxed.graph, i, entries)
    offsets = dict[int, Centred]()
    cone = RelaxedGraph(graph, {}, relaxed.clock, _offsets=offsets)
    for j, node in enumerate(graph.nodes):
        if j not in origins:
            cone.boxes.append(node.interval(cone.operands(j), graph.rounding))
            continue
        original, kept = origins[j]
        cone.boxes.append(relaxed.boxes[original][:, kept])
        if isinstance(node, AffineOp):
            offsets[j] = Centred(node.bias, relaxed.offset(original).radius[:, kept])
    return cone
