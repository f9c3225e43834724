"""Joins the runs that a VNN-LIB property relates into one graph, so that one proof covers them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import final

import numpy as np

from glassfold.errors import GlassfoldError
from glassfold.flat_graph.builder import GraphBuilder
from glassfold.flat_graph.differences import are_near, side_by_side
from glassfold.flat_graph.graph import FlatGraph
from glassfold.formats.vnnlib.relations import Links
from glassfold.formats.vnnlib.unsafe import Unsafe
from glassfold.ndarrays import Floats, Ints

Run = Callable[[Floats], Floats | None]


@final
class JointRuns:
    """Several networks, or one whose inputs are compared, as one `graph`.

    Its inputs are the entries of the property's boxes. Its outputs are those of every network, then
    their inputs, and for two networks that are alike, the second's outputs less the first's. That
    difference is tracked from layer to layer, which bounds it far better than subtracting would.
    """

    def __init__(self, graphs: Sequence[FlatGraph], links: Links) -> None:
        if len({graph.dtype for graph in graphs}) > 1:
            raise GlassfoldError(
                "The property's networks must have the same precision, but one is float32 and "
                "another float64."
            )
        self.graphs, self.links = graphs, links
        self._starts = np.cumsum([graph.inputs for graph in graphs])[:-1]
        builder = GraphBuilder(len(links.origins), graphs[0].dtype)
        ids, is_shift = builder.inputs.copy(), links.is_shift
        if is_shift.any():
            ids[is_shift] = builder.add([ids[links.bases[is_shift]], ids[is_shift]])
        xs = np.split(ids[links.origins], self._starts)
        self.has_difference = len(graphs) == 2 and are_near(*graphs)
        if not self.has_difference:
            ys = [builder.copy_graph(*run)[-1] for run in zip(graphs, xs, strict=True)]
            differences = []
        elif graphs[0] is graphs[1] and np.array_equal(*xs):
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
