"""Decides a VNN-LIB property whose free inputs the network reads only after rounding them.

Its region is then a finite set of cells, in each of which the network does exactly the same. So
each cell is run once. Bounds could not do that for a deep network, since their allowance for every
order of every sum grows from layer to layer, even at one input.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from glassfold.flat_graph.activations import ScalarFunction
from glassfold.flat_graph.boxes import round_toward
from glassfold.flat_graph.graph import FlatGraph
from glassfold.flat_graph.operations import ConstantOp, GatherOp
from glassfold.formats.vnnlib.unsafe import Unsafe
from glassfold.ndarrays import Floats, Ints
from glassfold.verification.clock import Clock
from glassfold.verification.result import PROVED, REFUTED, UNKNOWN

_MOST_CELLS, _MOST_WHOLE = 2**16, 2**23
_CLOSEST = 16  # the cells nearest to unsafe, which are run again in float64


class Cells(NamedTuple):
    """The cells of one box. Its free `entries` are rounded to whole numbers from `firsts` on."""

    box: Unsafe
    entries: Ints
    firsts: Floats
    counts: tuple[int, ...]

    def point(self, number: int) -> Floats:
        x = self.box.witnesses[0].copy()
        x[self.entries] = self.firsts + np.unravel_index(number, self.counts)
        return x


def _only_steps(graph: FlatGraph) -> dict[int, ScalarFunction]:
    """Return the input entries that one step function reads and nothing else does, with it."""
    copies, readers = [np.arange(graph.inputs)], dict[object, Ints]()
    for i, node in list(enumerate(graph.nodes))[1:]:
        read = [copies[source] for source in node.sources]
        is_copy = isinstance(node, GatherOp)
        copies.append(node.evaluate(read) if is_copy else np.full(node.size, -1))  # type: ignore[arg-type]
        if not isinstance(node, GatherOp | ConstantOp):
            reader = graph.steps[i].function if i in graph.steps else None
            entries = np.hstack(read)
            readers[reader] = np.union1d(readers.get(reader, entries[:0]), entries[entries >= 0])
    outputs = copies[-1][copies[-1] >= 0]
    counts = np.bincount(np.hstack([*readers.values(), outputs]), minlength=graph.inputs)
    steps = {f: entries for f, entries in readers.items() if isinstance(f, ScalarFunction)}
    return {e: f for f, entries in steps.items() for e in entries.tolist() if counts[e] == 1}


def find_cells(graph: FlatGraph, boxes: list[Unsafe]) -> list[Cells] | None:
    """Return the cells of each box, or None unless they are few and every box has a free input."""
    if not graph.steps:
        return None
    steps, found = _only_steps(graph), []
    for box in boxes:
        entries = np.flatnonzero(box.nearest[0] != box.nearest[1])
        if not len(entries) or not steps.keys() >= set(entries.tolist()):
            return None
        ends = np.array([round_toward(box.outer[i], graph.dtype, 2 * i - 1) for i in (0, 1)], float)
        firsts, lasts = np.transpose([steps[entry](ends[:, entry]) for entry in entries.tolist()])
        if not np.all(abs(np.array([firsts, lasts])) < _MOST_WHOLE):
            return None
        found.append(Cells(box, entries, firsts, tuple(map(int, lasts - firsts + 1))))
    return found if sum(math.prod(cells.counts) for cells in found) <= _MOST_CELLS else None


def run_cells(
    graph: FlatGraph,
    each_box: list[Cells],
    in_runtime: Callable[[Floats], Floats | None],
    clock: Clock,
    seed: int,
) -> tuple[str, Floats | None, float]:
    """Run every cell, in onnxruntime if there is a file for it. Return the verdict, any
    counterexample's inputs and then outputs, and the share of the cells that are safe."""

    def run(x: Floats) -> Floats:
        return graph.predict(x[None].astype(graph.dtype))[0] if (y := in_runtime(x)) is None else y

    random, safe = np.random.default_rng(seed), 0
    total = sum(math.prod(cells.counts) for cells in each_box)
    for cells in each_box:
        box, margins = cells.box, dict[int, float]()
        for number in random.permutation(math.prod(cells.counts)).tolist():
            if clock.is_up:
                return UNKNOWN, None, safe / total
            if box.holds_at(y := run(x := cells.point(number))):
                x = np.clip(x, *box.witnesses)  # a whole number may lie outside its cell's part
                if box.holds_at(y := run(x)):
                    return REFUTED, np.concatenate([x, y], dtype=float), safe / total
            elif np.isfinite(y).all():
                margins[number] = (box.coefficients @ y + box.constants).max(1).min()
                safe += 1
            clock.report(lambda safe=safe: safe / total)  # type: ignore[misc]
        # A verdict that hangs on how one runtime rounds is not given.
        closest = sorted(margins, key=margins.__getitem__)[:_CLOSEST]
        safe -= sum(box.holds_at(graph.evaluate(cells.point(n)[None])[0]) for n in closest)
    return PROVED if safe == total else UNKNOWN, None, safe / total
