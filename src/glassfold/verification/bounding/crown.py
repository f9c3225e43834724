"""IBP (Gowal et al., 2018) and CROWN (Zhang et al., 2018) on a flat graph.

IBP carries a box forward. CROWN carries a linear inequality backward through the nodes' linear
relaxations, which is also called back-substitution, or LiRPA on a general graph (Xu et al., 2020).
The resulting linear function of the input is then concretised: minimised over the input's box.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, cast, final

import numpy as np

from glassfold.flat_graph import live_channels
from glassfold.flat_graph.boxes import Box, end_to_end
from glassfold.flat_graph.exact_ends import sharpened
from glassfold.flat_graph.graph import Coefficients, FlatGraph
from glassfold.flat_graph.linear_maps import Convolution
from glassfold.flat_graph.lookup import LookupOp, Sets
from glassfold.flat_graph.matrix_products import MatrixProductOp
from glassfold.flat_graph.operations import AffineOp, GatherOp, LinearTerm, NonlinearOp, SoftmaxOp
from glassfold.flat_graph.relaxations.planes import relax_step
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.bounding import forward
from glassfold.verification.bounding.bilinear import MatrixProductEnvelope
from glassfold.verification.bounding.envelopes import Envelope
from glassfold.verification.bounding.softmax import Logits, SoftmaxEnvelope
from glassfold.verification.bounding.trace import Trace
from glassfold.verification.clock import Clock

_UNDERFLOW = 2**16 * float(np.finfo(float).tiny)
AnyEnvelope = Envelope | SoftmaxEnvelope | MatrixProductEnvelope


class Query(NamedTuple):
    """A batch of linear functions of one node's value, for CROWN to bound from below."""

    node: int
    coefficients: Floats  # queries × rows × entries
    constant: Floats | float = 0.0
    reach: float = math.inf  # the nonlinear nodes that it passes; it takes the boxes of the rest
    others: Sequence[LinearTerm] = ()  # terms in other nodes


class Dual(NamedTuple):
    """The slopes (α) and Lagrange multipliers (β) that α,β-CROWN optimises, by node. A positive β
    enforces the upper bound of a value that was split, and a negative β the lower bound."""

    alphas: dict[int, Floats]  # others × queries × rows × entries
    betas: Mapping[int, Floats]


class CrownResult(NamedTuple):
    """The lower bounds from one backward pass of CROWN, and the coefficients that the pass gave
    each node."""

    least: Floats  # queries × rows
    passed: dict[int, Floats]  # the coefficients on the nodes that were passed, if they were kept
    concretised: dict[int, Floats]  # and on those whose box was taken: the input, above all


class Shape(Protocol):
    """A set of points over which a linear function can be minimised, such as a box."""

    def least(self, a: Floats) -> Floats: ...

    def corner(self, a: Floats) -> Floats:
        """Return the point that minimises `a · x`."""


class Centred(NamedTuple):
    """A box, given by its centre and radius."""

    centre: Floats
    radius: Floats

    def least(self, a: Floats) -> Floats:
        return np.vecdot(a, self.centre) - np.vecdot(abs(a), self.radius)

    def corner(self, a: Floats) -> Floats:
        return self.centre - np.copysign(self.radius, a)


@final
@dataclass(eq=False)
class RelaxedGraph:
    """A flat graph with its intermediate bounds and relaxations, which `propagate` fills in."""

    graph: FlatGraph
    sets: Sets
    clock: Clock
    shape: Shape | None = None  # the set of inputs, if it is smaller than their box
    boxes: list[Box] = field(default_factory=list)
    trace: Trace | None = None  # if the proof is recorded
    _envelopes: dict[int, AnyEnvelope] = field(default_factory=dict)
    _offsets: dict[int, Centred] = field(default_factory=dict)
    _spans: dict[int, Centred] = field(default_factory=dict)
    _counted: tuple[int, Floats | float] = 0, 0.0

    def __post_init__(self) -> None:
        rounding = self.graph.rounding
        self.slack = rounding.coefficient_share(self.graph.entries + self.graph.outputs)

    def propagate(self, known: Box, free: Ints | None = None) -> Iterator[int]:
        """Compute every node's interval by IBP, and yield the index of each pre-activation node so
        that the caller can tighten its bounds.

        `known` bounds the input, and may bound all the pre-activations too. If `free` lists the
        input entries that vary, forward-mode linear bounds are used as well.
        """
        graph, boxes, forms = self.graph, self.boxes, dict[int, forward.Form]()
        for i, node in enumerate(graph.nodes):
            self.clock.check()
            xs = self.operands(i) if i else [known[:, : graph.inputs]]
            if isinstance(node, LookupOp):
                boxes.append(node.interval(xs, graph.rounding, self.sets))
            else:
                boxes.append(node.interval(xs, graph.rounding))
            if i in graph.before_ties:
                boxes[i] = sharpened(node, xs, boxes[i], graph.rounding)
            if free is not None:
                forms[i] = self._form(i, [forms[source] for source in node.sources], free)
                forms = {j: form for j, form in forms.items() if graph.last_reads[j] > i}
                if i and (i in graph.sites or i == len(graph.nodes) - 1):
                    boxes[i] = boxes[i].cut(forms[i].concretise(self.slack))
            if i and (site := graph.sites.get(i)):
                if known.lower.shape[1] > graph.inputs:
                    boxes[i] = boxes[i].cut(known[:, site.entries])
                if i in graph.steps:
                    boxes[i] = Box(np.ceil(boxes[i].lower), np.floor(boxes[i].upper))
                    self._envelopes.pop(i, None)
                yield i

    def _form(self, i: int, xs: list[forward.Form], free: Ints) -> forward.Form:
        node, share = self.graph.nodes[i], self.slack
        if isinstance(node, GatherOp):
            return forward.through_gather(node, xs)
        if isinstance(node, AffineOp):
            return forward.through_affine(node, xs, self.offset(i).radius, share)
        if isinstance(node, NonlinearOp) and not isinstance(node, SoftmaxOp | MatrixProductOp):
            return forward.through_relaxation(cast(Envelope, self.envelope(i)), xs, share)
        return forward.Form.of(self.boxes[i], free, share, is_input=not i)

    def operands(self, i: int) -> list[Box]:
        return [self.boxes[source] for source in self.graph.nodes[i].sources]

    @property
    def known(self) -> Box:
        """The bounds on the input and on every pre-activation (each `Site`), joined in one box."""
        return end_to_end([self.boxes[i] for i in self.graph.sites])

    def relu_slopes(self, dual: Dual, queries: int) -> Floats:
        """Return the slope of the line under each ReLU that `dual` chooses if the ReLU is unstable,
        as queries × rows × the sites' entries. Each ReLU must read a site of its own."""
        graph, rows = self.graph, len(self.boxes[0].lower)
        slopes = np.zeros((queries, rows, graph.site_entries), np.float32)
        for i, box in enumerate(self.boxes):
            if i in graph.sites:
                slopes[..., graph.sites[i].entries] = box.upper > -box.lower
        for i, (alphas,) in dual.alphas.items():
            own = slopes[..., graph.sites[graph.nodes[i].sources[0]].entries]
            np.abs(own - alphas, out=own)
        return slopes

    def is_empty(self) -> Bools:
        """Tell for each row whether some lower bound exceeds its upper bound, so that no input
        satisfies the splits made by branch and bound."""
        boxes = (self.boxes[i] for i in self.graph.sites)
        return np.any([(box.lower > box.upper).any(1) for box in boxes], axis=0)

    def envelope(self, i: int) -> AnyEnvelope:
        if i not in self._envelopes:
            self._envelopes[i] = self._relax(i)
        return self._envelopes[i]

    def _relax(self, i: int) -> AnyEnvelope:
        node, rounding = cast(NonlinearOp, self.graph.nodes[i]), self.graph.rounding
        xs = self.operands(i)
        if isinstance(node, SoftmaxOp):
            return SoftmaxEnvelope(Logits(node, xs[0], rounding, self.slack), self.boxes[i])
        if step := self.graph.steps.get(i):  # a split may have narrowed its value
            relaxation = relax_step(step.function, xs[0], self.boxes[i], rounding)
            return Envelope(node, relaxation, self.slack)
        # A split changes nothing before it, so the rows of early nodes are often all alike.
        if all((x.lower == x.lower[0]).all() and (x.upper == x.upper[0]).all() for x in xs):
            xs = [x[:1] for x in xs]
        if isinstance(node, MatrixProductOp):
            return MatrixProductEnvelope(node, xs, rounding, self.slack)
        return Envelope(node, node.relaxation(xs, rounding), self.slack)

    def with_envelopes(self, envelopes: Mapping[int, Any]) -> "RelaxedGraph":
        """Return the same bounds, with other relaxations of these nodes for `crown` to pass."""
        return replace(self, _envelopes={**self._envelopes, **envelopes})

    def offset(self, i: int) -> Centred:
        """Return an affine node's bias as an interval, wide enough to cover the rounding errors of
        the network and of CROWN's coefficients."""
        if i not in self._offsets:
            node = cast(AffineOp, self.graph.nodes[i])
            error = node.error(self.operands(i), self.boxes[i], self.graph.rounding, self.slack)
            self._offsets[i] = Centred(node.bias, error)
        return self._offsets[i]

    def span(self, i: int) -> Centred:
        """Return a node's bounds, widened to cover the rounding error of CROWN's coefficients."""
        if i not in self._spans:
            box = self.boxes[i]
            size = self.graph.rounding.size(box.magnitude)
            self._spans[i] = Centred(box.centre, box.radius + self.slack * size)
        return self._spans[i]

    def shape_of(self, i: int) -> Shape:
        return self.span(i) if i or self.shape is None else self.shape

    def query(self, i: int, coefficients: Floats, reach: float = math.inf) -> Query:
        """Return `coefficients · (node i's value)` as a linear function for CROWN to bound from
        below. It includes a small negative constant, which covers rounding in the coefficients."""
        charge = self.slack * np.vecdot(abs(coefficients), self.boxes[i].magnitude)
        return Query(i, coefficients, -charge, reach)

    def crown(self, query: Query, dual: Dual | None = None, keep: bool = False) -> CrownResult:
        """Bound the query's linear functions from below, by CROWN's back-substitution. Where `dual`
        has no slope parameters α for a nonlinear node on the way, starting values are stored in
        it."""
        least, reach = query.constant + np.zeros(query.coefficients.shape[:2]), query.reach
        pending = Coefficients(self.graph, [(query.node, None, query.coefficients), *query.others])
        passed = {}
        concretised = {}
        for i, beta in dual.betas.items() if dual else ():
            pending.add([(i, None, beta)])
            least += self.span(i).least(-beta)
        for i, node, a in pending:
            self.clock.check()
            if isinstance(node, GatherOp):
                pending.add(node.gradient(a))
            elif isinstance(node, AffineOp):
                least += self.offset(i).least(a)
                pending.add(self._through_affine(node, a))
            elif isinstance(node, NonlinearOp) and (reach := reach - 1) >= 0:
                envelope, alphas = self.envelope(i), None
                if dual is not None:
                    if i not in dual.alphas:
                        dual.alphas[i] = envelope.first_alphas(a)
                    alphas = dual.alphas[i]
                constant, pulled = envelope.pull(a, alphas)
                least += constant
                pending.add((s, None, on_x) for s, on_x in zip(node.sources, pulled, strict=True))
            elif isinstance(node, LookupOp):
                error = self.slack * self.boxes[i].magnitude + self.graph.rounding.tiny
                least += Centred(node.cheapest(a, self.operands(i)[0], self.sets), error).least(a)
                concretised[i] = a
                continue
            else:
                least += self.shape_of(i).least(a)
                concretised[i] = a
                continue
            if keep:
                passed[i] = a
        least -= self.underflow()
        return CrownResult(np.where(np.isfinite(least), least, -np.inf), passed, concretised)

    def _through_affine(self, node: AffineOp, a: Floats) -> Iterable[LinearTerm]:
        if not isinstance(conv := node.maps.exact, Convolution):
            return node.gradient(a)
        (source,) = node.sources
        x = self.boxes[source]  # a value that is always 0 may have any coefficient
        pulled = live_channels.transposed(conv, a, lambda: (x.magnitude != 0).any(0))
        return [(source, None, pulled)]

    def underflow(self) -> Floats | float:
        """Bound the error that float64 underflow in CROWN's coefficients may cause, summed over all
        the nodes that have bounds so far."""
        counted, total = self._counted
        for box in self.boxes[counted:]:
            total = total + _UNDERFLOW * (1 + box.magnitude).sum(1)
        self._counted = len(self.boxes), total
        return total
