"""Branching on step functions.

The halves of a split input share a point, so a jump there would never be left behind. It is the
step's value that is split, between two whole numbers, and its operand is cut at that jump.
"""

import functools

import numpy as np

from glassfold.flat_graph.graph import FlatGraph
from glassfold.flat_graph.operations import GatherOp
from glassfold.ndarrays import Floats, Ints
from glassfold.verification.pool import Subproblems

_FEW = 4


@functools.lru_cache(16)
def _operands(graph: FlatGraph) -> dict[int, Ints]:
    """Return, for each step node, where its operands are among the sites' entries, or −1."""
    places: list[Ints] = []
    for i, node in enumerate(graph.nodes):
        if isinstance(node, GatherOp):
            places.append(node.evaluate([places[s] for s in node.sources]))  # type: ignore[arg-type, misc]
        else:
            site = graph.sites.get(i)
            places.append(np.full(node.size, -1) if site is None else np.r_[site.entries])
    return {i: places[node.sources[0]] for i, node in graph.steps.items()}


def due_steps(graph: FlatGraph, parts: Subproblems, costs: Floats) -> Ints:
    """Choose a step to split in place of an input in each subproblem, or −1. It is of the first
    node that still has open steps, since those may settle the later ones. Its turn comes once few
    are open there, as happens along a jump."""
    chosen, depths = np.full(len(costs), -1), parts["depth"]
    for i in reversed(graph.steps):
        span = graph.sites[i].entries
        is_open = parts["lower"][:, span] < parts["upper"][:, span]
        # One that costs the bound nothing may still settle others, so it has every other turn.
        is_open &= (costs[:, span] > 0) | (depths[:, None] % 4 == 3)
        best = span.start + np.where(is_open, costs[:, span], -1).argmax(1)
        is_due = (is_open.sum(1) <= _FEW + depths // 8) & (depths % 2 == 1)
        chosen = np.where(is_open.any(1), np.where(is_due, best, -1), chosen)
    return chosen


def split_steps(graph: FlatGraph, parts: Subproblems, halves: Subproblems, positions: Ints) -> None:
    """Where a step's value was chosen, move its split to the middle jump, and cut its operand
    there. `halves` has all the lower halves of `parts`, and then all the upper ones."""
    tiny, count = graph.rounding.tiny, len(positions)
    for i, operands in _operands(graph).items():
        span = graph.sites[i].entries
        rows = np.flatnonzero((span.start <= positions) & (positions < span.stop))
        at = positions[rows]
        values = np.floor(parts["lower"][rows, at] / 2 + parts["upper"][rows, at] / 2)
        halves["upper"][rows, at], halves["lower"][rows + count, at] = values, values + 1
        is_site = operands[at - span.start] >= 0
        rows, at, values = rows[is_site], at[is_site], values[is_site]
        cut, jumps = operands[at - span.start], graph.steps[i].function.jump_after(values)
        # The half that has the value 0 keeps the numbers that may be flushed to 0.
        halves["upper"][rows, cut] = np.fmin(
            parts["upper"][rows, cut], jumps + tiny * (values >= 0)
        )
        lower = np.fmax(parts["lower"][rows, cut], jumps - tiny * (values < 0))
        halves["lower"][rows + count, cut] = lower
        if "scale" in halves:
            widths = (parts["upper"] - parts["lower"])[rows, cut]
            scale = np.clip(halves["scale"][rows, at] / widths, 1e-7, 1e30) * (cut >= graph.inputs)
            halves["scale"][rows, cut], halves["scale"][rows + count, cut] = scale, -scale
