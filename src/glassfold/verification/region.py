"""The set of inputs that a proof covers: a box for each row, within a domain of allowed values."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import final

import numpy as np

from glassfold.errors import GlassfoldError
from glassfold.flat_graph.boxes import DOUBLE, Box, Float, end_to_end, round_toward
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.domain import Domain, Tie, Variable


@final
@dataclass(frozen=True, eq=False)
class Region:
    """The inputs that a proof covers: the points of `domain` that lie in some boxes, whose ends are
    arrays of boxes × variables.

    The network's dtype seldom represents the requested ends exactly. So when the variables are the
    network's input entries, each box is also kept rounded outward (`outer`) and inward (`inner`).
    """

    domain: Domain
    boxes: Box  # in float64. A counterexample keeps within these
    examples: Floats  # a point of each box; or if there is one box, any number of typical points
    outer: Box  # these hold the boxes, and are what a proof covers
    inner: Box  # these lie within the boxes, or as near as the dtype can come, and are searched
    is_union: bool = False  # whether the boxes get one verdict together

    @staticmethod
    def of_variables(domain: Domain, boxes: Box, examples: Floats) -> "Region":
        return Region(domain, boxes, examples, boxes, boxes)

    @staticmethod
    def of_entries(
        outer: Box,
        boxes: Box,
        dtype: Float,
        centres: Floats | None = None,
        is_whole: Bools | bool = False,
        sets: Mapping[int, Ints] | None = None,
        originals: Ints | None = None,
    ) -> "Region":
        """Make a region from bounds on each entry of a network's flattened input. A proof covers
        `outer`, and counterexamples stay within `boxes`.

        `is_whole` marks integer entries, and `sets` lists the only values that some may take.
        `originals` gives, for each entry, the entry that it must equal.
        """
        domain = _domain_of_entries(_outward(outer, dtype), is_whole, sets or {}, originals)
        outer, boxes = domain.round_inward(outer), domain.round_inward(boxes)
        if np.any(is_empty := (outer.lower > outer.upper) & domain.is_whole):
            raise _empty(np.argwhere(is_empty)[0, 1])
        first, last = round_toward(boxes.lower, dtype, 1), round_toward(boxes.upper, dtype, -1)
        with np.errstate(over="ignore"):
            nearest = boxes.centre.astype(dtype)
            middles = nearest if centres is None else centres.astype(dtype)
        inner = Box(first, last).mapped(lambda end: np.where(first <= last, end, nearest))
        middles = np.where(domain.is_whole, np.clip(middles, inner.lower, inner.upper), middles)
        return Region(domain, boxes, domain.round_down(middles), _outward(outer, dtype), inner)

    def __len__(self) -> int:
        return len(self.boxes.lower)

    def __getitem__(self, rows: Ints) -> "Region":
        parts = self.boxes[rows], self.examples[rows], self.outer[rows], self.inner[rows]
        return Region(self.domain, *parts, self.is_union)

    def beside(self, other: "Region") -> "Region":
        """Return the Cartesian product of two regions, box by box: each box has this region's
        variables and then those of `other`."""
        pairs = (self.boxes, other.boxes), (self.outer, other.outer), (self.inner, other.inner)
        boxes, outer, inner = map(end_to_end, pairs)
        domain = replace(self.domain, variables=self.domain.variables + other.domain.variables)
        examples = np.hstack([self.examples, other.examples])
        return Region(domain, boxes, examples, outer, inner, self.is_union)

    def nearest_inputs(self, points: Floats, rows: Ints) -> Floats:
        """Return, near each point, an input of the network's dtype that lies in its row's box."""
        inner = self.inner[rows]
        points = np.minimum(np.maximum(points, inner.lower), inner.upper).astype(inner.lower.dtype)
        return self.domain.round_down(np.where(np.isnan(points), inner.lower, points))

    def as_given(self, row: int, entries: Floats) -> Floats:
        """Clip an input to its row's box as the user gave it, before any rounding. The result is in
        float64 if it had to move, since the box may hold no number of the network's dtype."""
        inside = np.clip(entries.astype(DOUBLE), self.boxes.lower[row], self.boxes.upper[row])
        return self.domain.tied((entries if np.array_equal(inside, entries) else inside)[None])[0]


def _outward(box: Box, dtype: Float) -> Box:
    return Box(round_toward(box.lower, dtype, -1), round_toward(box.upper, dtype, 1))


def _domain_of_entries(
    outer: Box, is_whole: Bools | bool, sets: Mapping[int, Ints], originals: Ints | None
) -> Domain:
    lows, highs = (
        outer.lower.min(0)[:, None].astype(DOUBLE),
        outer.upper.max(0)[:, None].astype(DOUBLE),
    )
    is_whole = np.broadcast_to(is_whole, len(lows))
    lows[is_whole], highs[is_whole] = np.ceil(lows[is_whole]), np.floor(highs[is_whole])
    if len(empty := np.flatnonzero(is_whole & (lows > highs)[:, 0])):
        raise _empty(empty[0])
    variables = [*map(Variable, lows, highs, is_whole.tolist())]
    for entry, values in sets.items():
        variables[entry] = Variable.among(values).between(lows[entry, 0], highs[entry, 0])
        variables[entry] = variables[entry]._replace(is_whole=True)
        if variables[entry].is_empty:
            raise _empty(entry)
    copies = enumerate([] if originals is None else originals.tolist())
    ties = (Tie(entry, (original,), np.positive) for entry, original in copies if entry != original)
    return Domain(tuple(variables), tuple(ties))


def _empty(entry: int) -> GlassfoldError:
    return GlassfoldError(
        f"The box is empty: entry {entry} has no value that it may take. Its range must include a "
        "whole number, and if `among` lists values for the entry, one of those. Widen the range."
    )
