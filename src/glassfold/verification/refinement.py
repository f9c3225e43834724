"""The claim that a network stays within ε of another network, or of given outputs (ε-refinement;
Esteves, 3.1 and 3.2). It is proved by bounding a network that computes the distance."""

from dataclasses import dataclass
from typing import final

import numpy as np

from glassfold.core.batches.entries import flat, live_entries
from glassfold.core.precision import DOUBLE
from glassfold.core.predicates import Predicate
from glassfold.core.primitives.weighted import precision_of
from glassfold.core.term import Network
from glassfold.core.types import Array
from glassfold.core.values import Value
from glassfold.core.wiring import Wire, graph
from glassfold.errors import GlassfoldError, choose, counted
from glassfold.flat_graph.builder import GraphBuilder
from glassfold.flat_graph.differences import side_by_side
from glassfold.flat_graph.graph import FlatGraph
from glassfold.layers.activations import activation
from glassfold.layers.shapes import flatten, reduce
from glassfold.ndarrays import Bools, Floats
from glassfold.verification.bounds import check_boundable
from glassfold.verification.claims import around_values, numbers_in
from glassfold.verification.inputs import TypedRegion, batch_of, entries_of
from glassfold.verification.specifications import SLACK, Distance, Specification

NORMS = {"max": np.inf, "sum": 1, "euclidean": 2}


@final
@dataclass(frozen=True, eq=False)
class Refinement(Predicate):
    specification: Network | Value
    epsilon: float | None
    distance: str


def refines(
    specification: Network | Value, epsilon: float | None = None, *, distance: str = "max"
) -> Refinement:
    """Claim that `distance(net(x), specification(x)) ≤ epsilon`, for each input `x` of the network
    `net` being verified. `specification` is the reference: another network, or fixed outputs. This
    is Esteves's ε-refinement.

    Args:
        specification: Another network with the same types and precision, or the right output for
            each example.
        epsilon: The greatest distance that is allowed. Without it, the result has no verdict, and
            only brackets the least that holds.
        distance: How two outputs are compared: by the "max" or the "sum" of the sizes of their
            differences, or by the "euclidean" distance.

    Returns:
        A claim for `gf.verify`. Its result then has `least_epsilon`, a pair of the greatest
        distance that was found and the greatest that is possible.

    Example:
        >>> net = gf.layer([[1.0, 1, 0]], "relu")  # max(a + b, 0)
        >>> region = gf.around([[1.0, 2.0], [3.0, 4.0]], radius=0.1)
        >>> result = gf.verify(net, region, gf.refines([[3.0], [7.0]], epsilon=0.25))
        >>> result.verdict, [round(end, 2) for end in result.least_epsilon]
        ('proved', [0.2, 0.2])
    """
    choose("distance", distance, NORMS)
    if epsilon is not None and not 0 <= numbers_in("epsilon", epsilon) < np.inf:
        raise GlassfoldError(f"`epsilon` must be a finite number of at least 0, not {epsilon}.")
    return Refinement(specification, None if epsilon is None else float(epsilon), distance)


@final
class DistanceNet:
    """Builds a network, `net`, that outputs the distance between a network's output and the
    reference given to `gf.refines` (another network, or fixed outputs).

    For the distance "max", `net` outputs each entry's difference. Otherwise it sums their absolute
    values, or their squares if Euclidean. For "max" with fixed outputs, `net` is just the original
    network, whose output may then have any type.
    """

    def __init__(self, claim: Refinement, net: Network, typed: TypedRegion) -> None:
        self.claim, self.subject, self.net, self.typed = claim, net, net, typed
        other = claim.specification
        self.targets = (
            None if isinstance(other, Network) else targets_of(net, other, len(typed.region))
        )
        if self.targets is not None and claim.distance == "max":
            return
        if not isinstance(net.cod, Array):
            raise GlassfoldError(
                "gf.refines needs a network whose output is an Array, but this one gives "
                f"{net.cod}. For such a network, pass gf.refines the expected output of each "
                'example, with distance="max".'
            )
        if self.targets is not None:
            self.typed = typed.beside(np.stack(self.targets))
            self.net = graph(lambda x, y: self._distance(flatten()(net(x)) - y)).init(
                self.typed.type
            )
            return
        if (check_boundable(other).dom, other.cod) != (net.dom, net.cod):
            raise GlassfoldError(
                "gf.refines must compare networks with the same input and output types, but their "
                f"types differ: one maps {net.dom} to {net.cod}, and the other {other.dom} to "
                f"{other.cod}."
            )
        if precision_of(other) != precision_of(net) and other.weight_count:
            raise GlassfoldError(
                "The two networks that gf.refines compares must have the same precision, but one "
                "is float32 and the other float64. Convert one with .astype."
            )
        self.net = graph(lambda x: self._distance(flatten()(net(x) - other(x)))).init(net.dom)

    def difference_graph(self, first: FlatGraph, second: FlatGraph) -> FlatGraph:
        """Return a flat graph of the distance between the outputs of two similar networks, which
        tracks their difference layer by layer (as ReluDiff does) for tighter bounds."""
        builder = GraphBuilder(first.inputs, first.dtype)
        *_, difference = side_by_side(builder, (second, first), (builder.inputs, builder.inputs))
        if self.claim.distance != "max":
            difference = builder.sum(builder.activate(difference, self._size)[:, None], 0)
        return builder.graph(difference)

    @property
    def _size(self) -> str:
        return "abs" if self.claim.distance == "sum" else "square"

    def _distance(self, difference: Wire) -> Wire:
        if self.claim.distance == "max":
            return difference
        return reduce("sum")(activation(self._size)(difference))

    def specification(self, live: Bools) -> Specification:
        self.origin = np.zeros(live.shape)
        if self.targets is not None and self.net is self.subject:
            if list(map(len, self.targets)) != live.sum(1).tolist():
                raise GlassfoldError(
                    "An output given to gf.refines is not as long as the network's output for "
                    "that example. Give outputs of the same lengths."
                )
            self.origin[live] = np.concatenate(self.targets)
        limit = np.inf if self.claim.epsilon is None else self.claim.epsilon
        is_squared = self.claim.distance == "euclidean" and limit < np.inf
        limit = np.nextafter(limit**2, 0) if is_squared else limit
        ranges, offset = (
            around_values(self.origin, limit, live),
            np.hstack([self.origin, -self.origin]),
        )
        return Distance(ranges.coefficients, ranges.constants, ranges.needed, False, SLACK, offset)

    def original(self, x: Value) -> Value:
        return x if self.typed.type == self.subject.dom else x[0]

    def violates(self, row: int, x: Value) -> bool:
        x, cod, other = self.original(x), self.subject.cod, self.claim.specification
        target = entries_of(cod, other(x)) if self.targets is None else self.targets[row]
        distance = np.linalg.norm(
            entries_of(cod, self.subject(x)) - target, NORMS[self.claim.distance]
        )
        return self.claim.epsilon is not None and bool(self.claim.epsilon < distance < np.inf)

    def distances(self, values: Floats, direction: int) -> Floats:
        """Return, for each input box, the greatest distance between the network's output and the
        reference. `values` has the minima of the outputs of `net`, and then of their negatives. The
        result is rounded up if `direction` is 1, and down if it is −1."""
        lower, negated = np.split(values, 2, axis=1)
        most = np.maximum(self.origin - lower, -negated - self.origin).max(1).clip(0)
        most = np.sqrt(most) if self.claim.distance == "euclidean" else most
        return most * (1 + direction * 4 * np.finfo(DOUBLE).eps)


def targets_of(net: Network, given: Value, rows: int) -> list[Floats]:
    if isinstance(net.cod, Array):
        given = numbers_in("The specified outputs", given)
        targets = list(given.reshape(rows, -1)) if given.size == rows * net.cod.size else []
    else:
        ys = batch_of(net.cod, given)
        entries = flat(net.cod, ys)
        live = np.broadcast_to(live_entries(net.cod, ys), entries.shape)
        targets = [row[kept] for row, kept in zip(entries, live, strict=True)]
    if len(targets) != rows or not all(np.isfinite(y).all() for y in targets):
        raise GlassfoldError(
            f"gf.refines must get {counted(rows, 'finite output')} of type {net.cod}, one for each "
            "example or box of the region. Those given have the wrong count or size, or are not "
            "finite."
        )
    return targets
