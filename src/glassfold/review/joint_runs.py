"""Joins the runs that a VNN-LIB property relates into one graph, so that one proof covers them."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import final

import numpy as np

from glassfold.errors import GlassfoldError
from glassfold.flat_graph.boxes import Box, least_over
from glassfold.flat_graph.builder import GraphBuilder
from glassfold.flat_graph.differences import are_near, side_by_side
from glassfold.flat_graph.graph import FlatGraph
from glassfold.formats.vnnlib import Property
from glassfold.formats.vnnlib.relations import Links
from glassfold.formats.vnnlib.unsafe import Unsafe
from glassfold.ndarrays import Floats, Ints
from glassfold.verification.bounding.alpha_crown import NARROW, Effort, tighten_bounds
from glassfold.verification.clock import Clock, OutOfTime

Run = Callable[[Floats], Floats | None]
_PROBES, _HALVINGS = 8, 12
_COST = 4  # of a bound on a tracked difference, against one on the two runs alone


@final
class JointRuns:
    """Several networks, or one whose inputs are compared, as one `graph`.

    Its inputs are the entries of the property's boxes. Its outputs are those of every network, then
    their inputs, and if it `has_difference`, the second network's outputs less the first's. That
    difference is tracked from layer to layer, so the two must be alike.
    """

    def __init__(self, graphs: Sequence[FlatGraph], links: Links, has_difference: bool) -> None:
        if len({graph.dtype for graph in graphs}) > 1:
            raise GlassfoldError(
                "The property's networks must have the same precision, but one is float32 and "
                "another float64."
            )
        self.graphs, self.links, self.has_difference = graphs, links, has_difference
        self._starts = np.cumsum([graph.inputs for graph in graphs])[:-1]
        builder = GraphBuilder(len(links.origins), graphs[0].dtype)
        ids, is_shift = builder.inputs.copy(), links.is_shift
        if is_shift.any():
            ids[is_shift] = builder.add([ids[links.bases[is_shift]], ids[is_shift]])
        xs = np.split(ids[links.origins], self._starts)
        if not self.has_difference:
            ys = [builder.copy_graph(*run)[-1] for run in zip(graphs, xs, strict=True)]
            differences = []
        elif graphs[0] is graphs[1] and np.array_equal(xs[0], xs[1]):
            ys = [builder.copy_graph(graphs[0], xs[0])[-1]] * 2
            differences = [builder.constant(np.zeros(graphs[0].outputs))]
        else:
            pair, change = (graphs[0], graphs[1]), self._change_of_input(builder, *xs)
            *ys, difference = side_by_side(builder, pair, (xs[0], xs[1]), change=change)
            differences = [difference]
        self.graph = builder.graph(np.concatenate([*ys, *xs, *differences]))

    @property
    def is_one_network_shifted(self) -> bool:
        """Whether there are two runs of one network, and each input of the second is that of the
        first or a shift of it."""
        if len(self.graphs) != 2 or self.graphs[0] is not self.graphs[1]:
            return False
        (first, second), own = np.split(self.links.origins, 2), np.arange(self.graphs[0].inputs)
        is_shift = self.links.bases[second] == own
        return bool(np.all((first == own) & ((second == own) | is_shift)) and is_shift.any())

    def _change_of_input(self, builder: GraphBuilder, first: Ints, second: Ints) -> Ints:
        """Return the ids of the second network's inputs less the first's."""
        origins = self.links.origins[len(first) :]
        is_shift = self.links.bases[origins] == first
        change = np.where(is_shift, origins, builder.constant(np.zeros(len(first))))
        if (is_free := ~is_shift & (first != second)).any():
            change[is_free] = builder.add(
                [second[is_free], builder.scale(first[is_free], -1.0, 0.0)]
            )
        return change

    def inputs_at(self, x: Floats) -> Floats:
        """Return the networks' inputs at a point of the property's boxes."""
        x, is_shift = x.astype(float), self.links.is_shift
        bases, shifts = x[self.links.bases[is_shift]], x[is_shift]
        x[is_shift] = np.where(shifts == 0, bases, (bases + shifts).astype(self.graph.dtype))
        return x[self.links.origins]

    def run_by(self, runs: Sequence[Run], x: Floats) -> Floats | None:
        """Return the graph's outputs, given a way to run each network."""
        xs = np.split(self.inputs_at(x), self._starts)
        ys = [y for run, own in zip(runs, xs, strict=True) if (y := run(own)) is not None]
        if len(ys) < len(runs):
            return None
        differences = [ys[1].astype(float) - ys[0]] if self.has_difference else []
        return np.concatenate([*ys, *xs, *differences], dtype=float)

    def on_differences(self, unsafe: Unsafe) -> Unsafe:
        """Rewrite a box's conditions to read the difference, wherever they subtract two outputs."""
        if not self.has_difference:
            return unsafe
        count = self.graphs[0].outputs
        first, second, inputs = np.split(unsafe.coefficients, [count, 2 * count], -1)
        moved = np.where(first == -second, second, 0)
        parts = first + moved, second - moved, inputs, moved
        return replace(unsafe, coefficients=np.concatenate(parts, -1))

    def count_safe(self, unsafe: Unsafe, boxes: Box, clock: Clock) -> int:
        """Count the boxes in which one pass of CROWN rules out every unsafe case."""
        relaxed = tighten_bounds(self.graph, boxes, {}, Effort(work=2e9), clock)
        rows = self.on_differences(unsafe).coefficients.reshape(-1, 1, self.graph.outputs)
        a = rows.repeat(len(boxes.lower), 1)
        least = relaxed.crown(relaxed.query(len(self.graph.nodes) - 1, a)).least
        least = np.maximum(least, least_over(relaxed.boxes[-1], a))
        margins = least.reshape(*unsafe.constants.shape, -1) + unsafe.constants[..., None]
        return int((margins.max(1) >= 0).all(0).sum())


def join(graphs: Sequence[FlatGraph], prop: Property, clock: Clock) -> JointRuns:
    """Join a property's networks, with their difference if that is likely to pay.

    With many free inputs it does. With few, splitting them soon makes both networks nearly linear,
    and then they cancel by themselves. So both ways are tried on some ever smaller boxes.
    """
    assert prop.links is not None
    if len(graphs) != 2 or not are_near(*graphs):
        return JointRuns(graphs, prop.links, False)
    tracked, unsafe = JointRuns(graphs, prop.links, True), prop.boxes[0]
    low, high = unsafe.outer
    free = np.count_nonzero(unsafe.nearest[0] != unsafe.nearest[1])
    if not 0 < free <= NARROW or tracked.graph.has_forests:
        return tracked
    plain, lead = JointRuns(graphs, prop.links, False), 0
    places = np.random.default_rng(0).random((_PROBES, len(low)))
    # A lead of one halving, in every probe, saves a factor of 2 in boxes for each free input.
    enough = _PROBES * min(1, math.log2(_COST) / free)
    with contextlib.suppress(OutOfTime), np.errstate(all="ignore"):
        for share in 0.5 ** np.arange(_HALVINGS):
            first = low + places * (1 - share) * (high - low)
            boxes = Box(first, first + share * (high - low))
            counts = [joint.count_safe(unsafe, boxes, clock) for joint in (tracked, plain)]
            lead += counts[0] - counts[1]
            if counts[1] == _PROBES or lead >= enough:
                break
    return tracked if lead >= enough else plain
