"""Tabulates the first layers of a network, in which each value depends on one column alone.

Such a value is piecewise linear, so it is known from its values at the *vertices* where it bends.
The vertices that are chosen affect only how tight that is: a kink that is missed adds to the error.
The nodes after this *first layers* are the *body*.
"""

import copy
from dataclasses import replace

import numpy as np

from glassfold_check.kernel.domains import MISSING
from glassfold_check.kernel.intervals import OWN_ERROR, Box, Floats, Ints, hull
from glassfold_check.kernel.nodes import Activation, Affine
from glassfold_check.reading import require
from glassfold_check.tables.forests import features_of
from glassfold_check.tables.terms import Encoded, Forest, Net

_MOST_NEW_VERTICES, _MOST_ENTRIES = 1024, 2**26


class FirstLayers:
    """What a network's `outputs` are computed from. Its `domain` has the vertices.

    The values are kept as vertices × ids. Row k has each variable at its vertex k, or at its last.
    What the network computes is within `errors` of the straight lines between the rows.
    """

    def __init__(self, net: Net, outputs: Ints, file_bytes: int) -> None:
        self._most_entries = min(2**23 + 32 * file_bytes, _MOST_ENTRIES)
        self.net, self.vertices = net, [variable.ends for variable in net.domain.variables]
        self.reads, self.is_tabulated = np.zeros((len(net.domain), 0), bool), np.zeros(0, bool)
        self._catch_up()
        self.is_tabulated[net.zero] = True
        self.tabulated, self.body = list[int](), list[int]()
        self._start_again()
        for i in self._needed(outputs):
            self.is_tabulated[net.span(i)] = is_plain = self._is_plain(i)
            (self.tabulated if is_plain else self.body).append(i)
        self.domain = replace(net.domain, vertices=[*self.vertices])
        self._fill_in()
        self.errors = self._errors()

    def _catch_up(self) -> None:
        """Find which variables each value reads, for the nodes that are new."""
        net, known = self.net, len(self.is_tabulated)
        require(len(net.domain) * len(net) <= _MOST_ENTRIES, "the network is too large")
        self.reads = np.pad(self.reads, [(0, 0), (0, len(net) - known)])
        self.is_tabulated = np.pad(self.is_tabulated, (0, len(net) - known))
        for i in range(max(1, net.node_of(known)), len(net.nodes)):
            if isinstance(node := net.nodes[i], Encoded):
                self.reads[node.variable, net.span(i)] = np.ptp(node.at_ends, axis=0) != 0
            else:
                self.reads[:, net.span(i)] = node.reads([self.reads[:, x] for x in net.sources(i)])
        self.owners = self.reads.argmax(0)

    def reaching(self, ids: Ints) -> "FirstLayers":
        """Return a copy whose body computes these values, which may have been added since."""
        first_layers = copy.copy(self)
        first_layers._catch_up()
        first_layers.body = [i for i in self._needed(ids) if i not in self.tabulated]
        return first_layers

    def add_vertices(self, variable: int, points: Floats) -> None:
        """Give `domain` more vertices, at which the values lie on the same straight lines."""
        vertices = [*self.domain.vertices]
        vertices[variable] = np.union1d(vertices[variable], points)
        self.domain = replace(self.domain, vertices=vertices)

    def at_vertices(self, variable: int, ids: Ints) -> tuple[Floats, Floats]:
        """Return some values at each of a variable's vertices in `domain`, and their errors."""
        own, points = self.vertices[variable], self.domain.vertices[variable]
        values = self._values[: len(own), ids]
        if len(points) == len(own):
            return values, self.errors[ids]
        slots = replace(self.domain, vertices=self.vertices).slots(variable, Box(points, points))
        return slots.of(values)[:, 0], self.errors[ids] + OWN_ERROR * abs(values).max(0)

    def _needed(self, outputs: Ints) -> list[int]:
        net, needed = self.net, self.net.nodes_of(outputs)
        for i in reversed(range(len(net.nodes))):
            if i in needed and isinstance(net.nodes[i], Forest):
                read = (owner or 0 for owner, _ in net.once(features_of, i).values())
                needed.update(net.node_of(value) for value in read if value >= len(net.domain))
            elif i in needed:
                needed.update(net.read_by(i))
        return sorted(needed - {0})

    def _is_plain(self, i: int) -> bool:
        """Tell whether a node is to be tabulated, and if so add its vertices."""
        node = self.net.nodes[i]
        if not all(self.is_tabulated[x].all() for x in node.operands):
            return False
        if isinstance(node, Activation) and not node.curve.bend:
            return self._add_kinks(node)
        is_linear = isinstance(node, Encoded | Affine)
        return is_linear and bool(self.reads[:, self.net.span(i)].sum(0).max() <= 1)

    def _stacked(self, columns: list[np.ndarray]) -> np.ndarray:
        rows = np.arange(max(map(len, self.vertices)))
        return np.column_stack([column.take(rows, mode="clip") for column in columns])

    def _start_again(self) -> None:
        rows, self._done = max(map(len, self.vertices)), 0
        require(rows * len(self.net) <= self._most_entries, "the columns have too many vertices")
        self._values = np.zeros((len(self.net), rows)).T  # the body's columns then take no memory

    def _fill_in(self) -> Floats:
        """Compute the tabulated nodes that are not yet known at the present vertices."""
        net, points, values = self.net, self._stacked(self.vertices), self._values
        waiting, self._done = self.tabulated[self._done :], len(self.tabulated)
        for i in waiting:
            node, xs = net.nodes[i], [values[:, x] for x in net.sources(i)]
            if isinstance(node, Encoded):
                values[:, net.span(i)] = node.function(points[:, node.variable])
            elif isinstance(node, Affine):
                values[:, net.span(i)] = node.apply(node.weight, xs[0]) + node.bias
            elif isinstance(node, Activation):
                values[:, net.span(i)] = node.curve.value(xs[0])
        return values

    def _joins(self) -> np.ndarray:
        pairs = zip(self.net.domain.variables, self.vertices, strict=True)
        return self._stacked([variable.joins(vertices) for variable, vertices in pairs])

    def _add_kinks(self, node: Activation) -> bool:
        (x,), points, vertices = node.operands, self._stacked(self.vertices), [*self.vertices]
        inputs, owners, crossings = self._fill_in()[:, x], self.owners[x], list[Floats]()
        is_joined = self._joins()[:-1, owners]
        for kink in node.curve.turns:
            heights = inputs - kink
            signs = np.sign(heights) * (abs(heights) > 4 * node.rounding.unit + 1e-14)
            row, entry = np.nonzero(is_joined & (signs[:-1] * signs[1:] < 0))
            first, last = points[row, owners[entry]], points[row + 1, owners[entry]]
            share = heights[row, entry] / (heights[row, entry] - heights[row + 1, entry])
            crossings.append(np.array([owners[entry], first + share * (last - first)]))
        whose, where = np.hstack(crossings)
        for i in np.unique(whose).astype(int).tolist():
            variable, found = self.net.domain.variables[i], np.sort(where[whose == i])
            near = 1e-14 * abs(vertices[i][vertices[i] < MISSING]).max()
            found = found[np.diff(found, prepend=-np.inf) > near]
            if variable.step:
                found = np.append(variable.down(found + near), variable.up(found - near))
            found = found[np.isfinite(found) & (variable.up(found) == found)]
            vertices[i] = np.union1d(vertices[i], found)
            if len(vertices[i]) > len(self.vertices[i]) + _MOST_NEW_VERTICES:
                return False
        if sum(map(len, vertices)) > sum(map(len, self.vertices)):
            self.vertices = vertices
            self._start_again()
        return True

    def _errors(self) -> Floats:
        """On each segment, carry forward how far a run can be from the straight line."""
        net, values, is_joined = self.net, self._values, self._joins()
        errors = np.zeros(values.shape[::-1]).T

        def line(ids: Ints | slice) -> Box:
            here = values[:, ids]
            return hull(here, np.where(is_joined[:, self.owners[ids]], np.roll(here, -1, 0), here))

        greatest = np.zeros(len(net))
        for i in self.tabulated:
            node, span = net.nodes[i], net.span(i)
            if isinstance(node, Encoded):
                size, error = line(span).size, node.rounding.tiny + 0 * values[:, span]
                if node.origin is not None:
                    error += node.rounding.share(1) * size + OWN_ERROR * (
                        size + abs(node.origin) * node.is_divided
                    )
            else:
                (x,) = net.sources(i)
                ends = line(x)
                box = ends.widened(errors[:, x] + OWN_ERROR * ends.size)
                image = node.image([box], None)  # type: ignore[arg-type]
                size, error = image.box.size + image.size, image.error + 0 * values[:, span]
                if image.share is not None:
                    error += image.share * image.box.size
                if isinstance(node, Affine):
                    error += node.apply(node.sizes, errors[:, x]) * (1 + 1e-9)
                elif isinstance(node, Activation):
                    error += node.curve.slopes(box).size * errors[:, x]
                    for kink in node.curve.turns:
                        error += 2 * np.minimum(kink - ends.lower, ends.upper - kink).clip(0)
            require(size.max() < node.rounding.most, "the network may overflow")
            errors[:, span], greatest[span] = error, error.max(0)
        return greatest
