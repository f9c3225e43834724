"""Tightens the bounds of unstable ReLUs by α-CROWN, with slopes found on the condensed network."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.ndarrays import Floats, Ints
from glassfold.verification.bounding.alpha_crown import Effort, tighten_bounds
from glassfold.verification.bounding.condensed import SINGLE, Condensed
from glassfold.verification.bounding.crown import RelaxedGraph
from glassfold.verification.bounding.patches import queries_at_once
from glassfold.verification.bounding.split_relus import bound_splits
from glassfold.verification.clock import parallel_map, split_range

Observer = Callable[[RelaxedGraph, int, Ints, Box, Floats], None]


class Round(NamedTuple):
    """How much tightening to do."""

    share: float  # of what the relaxations cost the goals: the units that make it up are chosen
    steps: int  # of gradient ascent on each bound's slopes
    work: float  # the most multiplications


def tighten_units(
    relaxed: RelaxedGraph, condensed: Condensed, effort: Round, observer: Observer | None = None
) -> RelaxedGraph:
    """Tighten, layer by layer, the units whose relaxations cost the goals most. `condensed` is kept
    up to date. For each layer, an `observer` is given the bounds so far, the site, its entries,
    their new box, and its ends' slopes."""
    graph, goals = relaxed.graph, np.arange(condensed.units, len(condensed.biases))
    phases = np.zeros((condensed.units, len(goals)), SINGLE)
    last = condensed.ascend(condensed.seeds(goals), phases, condensed.usual_slopes + phases, 0).last
    costs = ((last.rising / 4 - last.falling) * condensed.height).sum(1)
    later = [k for k, layer in enumerate(condensed.layers) if layer.units.start]
    costs[: condensed.layers[later[0]].units.start if later else None] = 0  # no slope comes first
    count = int(effort.work / (graph.work + effort.steps * condensed.work / 2))
    ranked = np.argsort(-costs)
    enough = np.count_nonzero(costs[ranked].cumsum() - costs[ranked] < effort.share * costs.sum())
    chosen = np.sort(ranked[: min(count, enough)])
    for k in later:
        layer = condensed.layers[k]
        if len(units := chosen[(layer.units.start <= chosen) & (chosen < layer.units.stop)]):
            entries = layer.entries[units - layer.units.start]
            known, at = relaxed.known, graph.sites[layer.site].entries.start + entries
            found, slopes = _bound_units(relaxed, condensed, k, units, effort.steps)
            box = known[0, at].cut(found)
            if observer:
                observer(relaxed, layer.site, entries, box, slopes)
            known.lower[0, at], known.upper[0, at] = box.lower, box.upper
            relaxed = tighten_bounds(graph, known, {}, Effort(work=0), relaxed.clock)
            condensed.relax(relaxed)
    return relaxed


def _bound_units(
    relaxed: RelaxedGraph, condensed: Condensed, k: int, units: Ints, steps: int
) -> tuple[Box, Floats]:
    """Bound these units of layer `k` from both sides. Also return the slopes of the earlier units,
    for each lower end and then for each upper end."""
    graph, layer, earlier = relaxed.graph, condensed.layers[k], condensed.layers[:k]
    start, sums, signs = layer.units.start, np.tile(units, 2), np.repeat([1.0, -1.0], len(units))

    def bound(piece: slice) -> tuple[Floats, Floats]:
        seeds = condensed.seeds(sums[piece], signs[piece], layer.units.stop)
        phases = np.zeros((start, seeds.shape[1]), SINGLE)
        usual = condensed.usual_slopes[:start] + phases
        slopes, bounds = condensed.ascend(seeds, phases, usual, steps).parameters.T, []
        for part in split_range(len(slopes), queries_at_once(graph), np.inf):
            a = np.zeros((len(slopes[part]), 1, graph.nodes[layer.site].size))
            a[:, 0, layer.entries] = seeds[start:, part].T
            query = relaxed.query(layer.site, a)
            bounds.append(bound_splits(relaxed, earlier, query, phases.T[part], slopes[part]))
        return np.hstack(bounds), slopes

    pieces = split_range(len(sums), condensed.most_queries)
    bounds, slopes = map(np.concatenate, zip(*parallel_map(bound, pieces), strict=True))
    least, negated = np.split(bounds, 2)
    return Box(least, -negated), slopes
