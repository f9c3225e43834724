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

_FEW, _EVERY = 4, 3  # among splits of the input, so few open steps get a turn at so many levels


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
    """Choose the step to split in each subproblem whose inputs are being split, or −1. Its turn
    comes once those splits have left few steps open, as happens along a jump."""
    entries = np.hstack([np.r_[graph.sites[i].entries] for i in graph.steps])
    is_open = (parts["lower"] < parts["upper"])[:, entries] & (costs[:, entries] > 0)
    is_due = is_open.any(1) & (is_open.sum(1) <= _FEW) & (parts["depth"] % _EVERY == _EVERY - 1)
    return np.where(is_due, entries[np.where(is_open, costs[:, entries], 0).argmax(1)], -1)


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
