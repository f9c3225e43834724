"""Find a transformer's layers, heads and neurons in its term, from the order of its primitives."""

from collections.abc import Iterator
from itertools import pairwise, takewhile
from typing import NamedTuple

from glassfold.attribution.visits import Visit, visits
from glassfold.core.combinators import Chain, Frozen, Named
from glassfold.core.paths import PATCH
from glassfold.core.primitives.affine import Add
from glassfold.core.primitives.families import Move, Primitive
from glassfold.core.primitives.matrices import MatMul
from glassfold.core.primitives.weighted import Dense, vector_size
from glassfold.core.semantics.probe import AFTER, BEFORE, Side
from glassfold.core.term import Network
from glassfold.core.types import Array, Seq, Type


class Site(NamedTuple):
    """The input or the output of one call of a subnetwork, or one item (`lane`) of that tuple."""

    visit: Visit
    side: Side
    lane: int | None = None

    @property
    def key(self) -> str:
        """The key under which a probe records the value."""
        return self.visit.trail + self.side

    @property
    def whole(self) -> Type:
        """The type of the whole input or output, at one step of any maps and loops around it."""
        return self.visit.node.dom if self.side == BEFORE else self.visit.node.cod

    @property
    def type(self) -> Type:
        return self.whole if self.lane is None else self.whole[self.lane]  # type: ignore[index]


class Block(NamedTuple):
    """One layer of a transformer: attention and an MLP, each of which is added to the stream."""

    visit: Visit
    entry: Site  # the stream that the layer reads
    heads: Site  # the heads' outputs, end to end, as the output projection reads them
    head_size: int
    attention_sum: Visit
    neurons: Site  # what the MLP's last dense layer reads
    mlp_sum: Visit

    @property
    def head_count(self) -> int:
        return vector_size(self.heads.type) // self.head_size

    @property
    def neuron_count(self) -> int:
        return vector_size(self.neurons.type)

    @property
    def stream(self) -> Site:
        """The residual stream after this layer."""
        return Site(self.visit, AFTER)

    @property
    def summands(self) -> dict[str, Site]:
        """By name, what each branch adds to the stream, and what skips that branch."""
        return {
            name + suffix: Site(visit, BEFORE, lane)
            for name, visit in (("attention", self.attention_sum), ("mlp", self.mlp_sum))
            for suffix, lane in (("", 1), ("_skip", 0))
        }


def blocks(net: Network) -> list[Block]:
    """Return the transformer layers of a network, in the order in which they run.

    A layer is attention's weighted sum, a dense layer that is added to the stream, and then an MLP
    whose last dense layer is added too. Patches in between are passed over.
    """
    calls = [*visits(net)]
    by_trail = {visit.trail: visit for visit in calls}
    steps = [
        visit
        for visit in calls
        if isinstance(visit.node, Primitive)
        and not isinstance(visit.node, Move)
        and PATCH not in visit.path
    ]
    found = []
    for start, visit in enumerate(steps):
        if not (size := _head_size(visit.node)):
            continue
        later = [*takewhile(lambda step: not _head_size(step.node), steps[start + 1 :])]
        sums = [
            (dense, add)
            for dense, add in pairwise(later)
            if isinstance(dense.node, Dense) and add.node == Add((dense.node.cod,) * 2)
        ]
        if len(sums) < 2 or sums[0][0] is not later[0]:
            continue
        (output, attention_sum), (narrow, mlp_sum) = sums[:2]
        both = (
            up for up in _ancestors(visit, by_trail) if mlp_sum.trail.startswith(up.trail + "/")
        )
        inner = next(both)
        around = takewhile(
            lambda up: _only_wraps(up) and _is_stream(up), _ancestors(inner, by_trail)
        )
        *_, outer = inner, *around
        if _is_stream(inner):
            entry, heads, neurons = (Site(at, BEFORE) for at in (inner, output, narrow))
            found.append(Block(outer, entry, heads, size, attention_sum, neurons, mlp_sum))
    return found


def _head_size(node: Network) -> int:
    """Return the size of a head if this is attention's sum of weighted values, and otherwise 0."""
    match node.cod if isinstance(node, MatMul) else None:
        case Seq(Array((*_, size))):
            return size
    return 0


def _ancestors(visit: Visit, by_trail: dict[str, Visit]) -> Iterator[Visit]:
    trail = visit.trail
    while trail:
        trail = trail.rpartition("/")[0]
        if trail in by_trail:  # which it is not, if a name holds a slash
            yield by_trail[trail]


def _only_wraps(visit: Visit) -> bool:
    """Return whether a subnetwork only names, freezes or patches the one layer that it holds."""
    if isinstance(visit.node, Chain):
        return sum(link.label != PATCH for link in visit.node.links) == 1
    return isinstance(visit.node, Named | Frozen)


def _is_stream(visit: Visit) -> bool:
    match visit.node.cod:
        case Seq(Array((_,))):
            return visit.node.dom == visit.node.cod
    return False
