"""`gf.verify`, which proves or refutes a claim about a network, or says "unknown" if time runs
out."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, final

import numpy as np

from glassfold.core.predicates import AllOf, Predicate, PulledClaim
from glassfold.core.primitives.weighted import precision_of
from glassfold.core.term import Network
from glassfold.core.values import Value
from glassfold.errors import GlassfoldError, counted, whole_number
from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.differences import are_near
from glassfold.flat_graph.graph import FlatGraph
from glassfold.limits import DefaultTimeout
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification import composing
from glassfold.verification.bounds import bounds_by, check_boundable
from glassfold.verification.claims import Claim, KeepsClass
from glassfold.verification.clock import Clock, OutOfTime, progress_clock
from glassfold.verification.composing import Theorem
from glassfold.verification.graphs import GraphCache, blank, structure
from glassfold.verification.inputs import InputSet, TypedRegion, entries_of
from glassfold.verification.refinement import DistanceNet, Refinement
from glassfold.verification.relations import Relation, prove_relation
from glassfold.verification.result import PROVED, REFUTED, UNKNOWN, Result, overall
from glassfold.verification.solver.deciding import solve
from glassfold.verification.solver.prover import Prover

_TIMEOUT = DefaultTimeout(60)
_GRACE = 0.5  # the seconds that lowering gets under any time limit, so that a result has its shape


@final
@dataclass(frozen=True, eq=False, repr=False)
class Verification:
    """The result of `gf.verify`: whether the claim holds, with bounds and counterexamples.

    `verdicts` has "proved", "refuted" or "unknown" for each example given to `gf.around`, or one
    verdict for a box or a union of boxes. `counterexamples` maps the index of each refuted verdict
    to an input that breaks the claim.

    `proved_range` is proved to contain every output, and `found_range` spans the outputs at the
    inputs that were tried. Each is a (low, high) pair of arrays of the output's entries, with a
    leading axis for the examples of `gf.around`. For `gf.refines` they are instead ranges of the
    distance between the network's output and the reference that it is compared with, and
    `least_epsilon` has a lower and an upper bound on the greatest such distance. `proved_share` is
    the fraction of the input region on which the claim is proved, from 0 to 1.

    `net`, `region` and `claim` say what was verified. Proofs compose as networks do: `first >>
    second` is a proof about `first.net >> second.net`, and `left @ right` one about both networks
    side by side.
    """

    verdicts: list[str | None]
    counterexamples: dict[int, Value]
    proved_range: tuple[Floats, Floats] | None = None
    found_range: tuple[Floats, Floats] | None = None
    least_epsilon: tuple[float, float] | None = None
    _extremes: tuple[Value, ...] = ()  # if there is one range, the inputs that gave its found ends
    proved_share: float = 0.0
    counterexample_pairs: dict[int, tuple[Value, Value]] = field(default_factory=dict, kw_only=True)
    net: Network | None = field(default=None, kw_only=True)
    region: TypedRegion | None = field(default=None, kw_only=True)
    claim: Predicate | None = field(default=None, kw_only=True)

    @property
    def verdict(self) -> str | None:
        """The overall verdict: "refuted" if any example's is, else "unknown" if any is, else
        "proved". It is None if nothing was claimed."""
        return overall(self.verdicts)

    @property
    def counterexample(self) -> Value | None:
        return self.counterexamples[min(self.counterexamples)] if self.counterexamples else None

    @property
    def counterexample_pair(self) -> tuple[Value, Value] | None:
        """The two inputs that refute a claim about pairs of inputs, such as `gf.increasing`. The
        second is the `counterexample`."""
        pairs = self.counterexample_pairs
        return pairs[min(pairs)] if pairs else None

    @property
    def counts(self) -> dict[str, int]:
        return {word: Counter(self.verdicts)[word] for word in (PROVED, REFUTED, UNKNOWN)}

    def __rshift__(self, second: "Verification") -> "Verification":
        both = _proved(self, "first"), _proved(second, "second")
        return _of_theorem(composing.in_series(*both, _bounded))

    def __matmul__(self, right: "Verification") -> "Verification":
        both = _proved(self, "left"), _proved(right, "right")
        return _of_theorem(composing.side_by_side(*both, _bounded))

    def __repr__(self) -> str:
        parts = [self.verdict or "no claim"]
        if len(self.verdicts) > 1 and self.verdict:
            counts = ", ".join(f"{count:,} {word}" for word, count in self.counts.items())
            parts.append(f"of {counted(len(self.verdicts), 'example')}: {counts}")
        elif self.verdict == UNKNOWN and self.proved_share:
            parts.append(f"{math.floor(1000 * self.proved_share) / 10:g}% of the region is proved")
        if self.least_epsilon:
            parts.append("least ε from {:.4g} to {:.4g}".format(*self.least_epsilon))
        return f"<Verification {'; '.join(parts)}>"


def verify(
    net: Network,
    region: InputSet | TypedRegion,
    claim: Predicate,
    *,
    timeout: float = _TIMEOUT,
    seed: int = 0,
    progress: bool | None = None,
) -> Verification:
    """Prove that a claim holds for every input in a region, or find an input in it that breaks the
    claim.

    A proof covers real arithmetic and the network as it runs. A counterexample breaks the claim
    in a plain call. To ask many questions of one network, use `gf.Verifier`.

    Args:
        net: The network. It cannot hold a Python function as an activation.
        region: The inputs, from `gf.box`, `gf.union` or `gf.around`.
        claim: What is to hold of the output, from `gf.in_range`, `gf.keeps_class`, `gf.satisfies`
            or `gf.refines`; or of pairs of inputs, from `gf.increasing`, `gf.decreasing` or
            `gf.ignores`. `later << claim` is that claim about `net >> later`.
        timeout: The time limit in seconds. If you give one and claim nothing of a range, the range
            narrows until then, or until it is within 1% of what search found.
        seed: The seed of the search for counterexamples.
        progress: Whether a long proof shows a bar. By default it does in a terminal or a notebook.

    Returns:
        A result whose `verdict` is "proved", "refuted" or "unknown", with a `counterexample` if it
        is refuted. Around many examples, `verdicts` and `counterexamples` go by position, and
        `counts` sums them up. For `gf.in_range`, `proved_range` holds every output, and
        `found_range` is what search reached. For `gf.refines`, see `least_epsilon`. A claim
        about pairs that is refuted has a `counterexample_pair`.
        `proved_share` is how much of the region was proved in the time.

    Example:
        >>> net = gf.layer([[1.0, 1, 0]], "relu")
        >>> gf.verify(net, gf.box([0, 0], [1, 1]), gf.in_range(0, 2.1))
        <Verification proved>
        >>> gf.verify(net, gf.box([0, 0], [1, 1]), gf.in_range(0, 1.9)).counterexample.tolist()
        [1.0, 1.0]
    """
    return Verifier(net).verify(region, claim, timeout=timeout, seed=seed, progress=progress)


@final
class Verifier:
    """A network prepared for many queries. It is lowered to a flat graph once for each set of input
    lengths, and nothing is compiled.

    Args:
        net: The network. It cannot hold a Python function as an activation.

    Example:
        >>> verifier = gf.Verifier(gf.layer([[1.0, 1, 0]], "relu"))  # max(a + b, 0)
        >>> [verifier.verify(gf.box([0, 0], [1, b]), gf.in_range(0, 2.5)).verdict for b in (1, 2)]
        ['proved', 'refuted']
    """

    def __init__(self, net: Network) -> None:
        self._graphs = GraphCache(check_boundable(net), precision_of(net))

    def bounds(self, lower: Value, upper: Value, *, method: str = "linear") -> tuple[Value, Value]:
        """Bound this network's outputs over a box, as `gf.bounds` does.

        Args:
            lower, upper: The ends of the box, each written as one input is.
            method: "linear" or "interval".

        Returns:
            A pair `(low, high)`, each shaped like one output.

        Example:
            >>> low, high = gf.Verifier(gf.relu.init(gf.Array(1))).bounds([-1.0], [2.0])
            >>> low.tolist(), high.tolist()
            ([0.0], [2.0])
        """
        return bounds_by(self._graphs, lower, upper, method)

    def verify(
        self,
        region: InputSet | TypedRegion,
        claim: Predicate,
        *,
        timeout: float = _TIMEOUT,
        seed: int = 0,
        progress: bool | None = None,
    ) -> Verification:
        """Prove or refute a claim about this network, as `gf.verify` does.

        Args:
            region, claim, timeout, seed, progress: As for `gf.verify`.

        Returns:
            What `gf.verify` gives.

        Example:
            >>> gf.Verifier(gf.relu.init(gf.Array(1))).verify(gf.box([-1], [2]), gf.in_range(0, 2))
            <Verification proved>
        """
        if not isinstance(claim, Predicate):
            raise GlassfoldError(
                "`claim` must come from gf.in_range, gf.keeps_class, gf.satisfies, gf.refines, "
                "gf.increasing, gf.decreasing or gf.ignores, but it is of type "
                f"{type(claim).__name__}."
            )
        with progress_clock(timeout, progress) as clock:
            typed = TypedRegion.of(region, self._graphs.net.dom, self._graphs.dtype)
            return self._verify_any(typed, claim, clock, seed)

    def _verify_any(
        self, typed: TypedRegion, claim: Predicate, clock: Clock, seed: int
    ) -> Verification:
        net = self._graphs.net
        if isinstance(claim, PulledClaim):
            longer = Verifier(net >> claim.net)
            typed = TypedRegion.of(typed, net.dom, longer._graphs.dtype)
            return longer._verify_any(typed, claim.claim, clock, seed)
        if isinstance(claim, AllOf):
            count = len(claim.claims)
            shares = (clock.share(1 / (count - done)) for done in range(count))
            pairs = zip(claim.claims, shares, strict=True)
            result = _of_all([self._verify_any(typed, *pair, seed) for pair in pairs])
        else:
            assert isinstance(claim, Claim | Refinement | Relation)
            result = self._verify_typed(typed, claim, clock, seed)
        return replace(result, net=net, region=typed, claim=claim)

    def _verify_typed(
        self, typed: TypedRegion, claim: Claim | Refinement | Relation, clock: Clock, seed: int
    ) -> Verification:
        graphs, seed = self._graphs, whole_number("seed", seed, least=0)
        if typed.region.is_union and len(typed.region) > 1:
            _check_for_a_union(claim)
        if isinstance(claim, Relation):
            lowered, _ = _lower_rows(graphs, typed, Clock(math.inf))
            return _of_pairs(prove_relation(graphs.net, typed, lowered, claim, clock, seed), typed)
        goal = DistanceNet(claim, graphs.net, typed) if isinstance(claim, Refinement) else claim
        if isinstance(goal, DistanceNet):
            typed = goal.typed
            graphs = graphs if goal.net is graphs.net else GraphCache(goal.net, graphs.dtype)
        try:
            lowered, live = _lower_rows(graphs, typed, graced := Clock(max(clock.left, _GRACE)))
            if isinstance(goal, DistanceNet) and goal.targets is None:
                lowered = self._difference_graphs(goal, lowered, graced)
        except OutOfTime:
            return Verification([UNKNOWN] * (1 if typed.region.is_union else len(typed.region)), {})
        prover = _prover(graphs.net, typed, lowered, live, goal, clock, seed)
        return _of_one_run(solve(prover), prover, typed, goal)

    def _difference_graphs(
        self, compared: DistanceNet, lowered: list[tuple[FlatGraph, Ints]], clock: Clock
    ) -> list[tuple[FlatGraph, Ints]]:
        """Where the two compared networks have similar weights, replace each flat graph by one that
        tracks their difference layer by layer (ReluDiff), which gives tighter bounds."""
        both = self._graphs, GraphCache(compared.claim.specification, self._graphs.dtype)
        pairs = zip(*(_lower_rows(cache, compared.typed, clock)[0] for cache in both), strict=True)
        return [
            (compared.difference_graph(first, second), rows) if are_near(first, second) else plain
            for ((first, rows), (second, _)), plain in zip(pairs, lowered, strict=True)
        ]

    def _graph(self) -> FlatGraph:
        """Return the flat graph of a network whose input has a fixed size."""
        return self._graphs.at(blank(self._graphs.net.dom), Clock(math.inf)).graph


def _theorem(result: Verification) -> Theorem:
    net, typed, claim = result.net, result.region, result.claim
    assert net
    assert typed
    assert claim
    epsilon, outputs = result.least_epsilon and result.least_epsilon[1], None
    if isinstance(claim, Refinement):
        epsilon = epsilon if claim.epsilon is None else claim.epsilon
        claim = replace(claim, epsilon=epsilon)
    elif result.proved_range:
        shape = len(typed.region), result.proved_range[0].shape[-1]
        outputs = Box(*(np.broadcast_to(end, shape) for end in result.proved_range))
    return Theorem(net, typed, claim, outputs, epsilon)


def _proved(result: object, which: str) -> Theorem:
    if not isinstance(result, Verification) or result.net is None:
        raise GlassfoldError(
            f"A proof composes only with another result of gf.verify, but the {which} is of type "
            f"{type(result).__name__}."
        )
    if result.verdict in (REFUTED, UNKNOWN):
        raise GlassfoldError(f"Only proofs compose, but the {which} verdict is {result.verdict}.")
    return _theorem(result)


def _bounded(net: Network, region: TypedRegion, claim: Predicate) -> Theorem:
    return _theorem(verify(net, region, claim))


def _of_theorem(theorem: Theorem) -> Verification:
    is_union, ends = theorem.region.region.is_union, theorem.outputs
    if ends and is_union:
        ends = Box(ends.lower.min(0), ends.upper.max(0))
    return Verification(
        [PROVED] * (1 if is_union else theorem.rows),
        {},
        ends and (ends.lower, ends.upper),
        least_epsilon=None if theorem.epsilon is None else (0.0, theorem.epsilon),
        proved_share=1.0,
        net=theorem.net,
        region=theorem.region,
        claim=theorem.claim,
    )


def _of_all(results: list[Verification]) -> Verification:
    """Merge the results of several claims on one region."""
    return Verification(
        [*map(overall, zip(*(result.verdicts for result in results), strict=True))],
        {row: x for result in results for row, x in result.counterexamples.items()},
        proved_share=max(0.0, 1 - sum(1 - result.proved_share for result in results)),
        counterexample_pairs={
            row: pair for result in results for row, pair in result.counterexample_pairs.items()
        },
    )


def _check_for_a_union(claim: Claim | Refinement | Relation) -> None:
    if isinstance(claim, Relation):
        raise GlassfoldError(
            "For gf.increasing, gf.decreasing and gf.ignores, the region must come from gf.box or "
            "gf.around, and not a union. Verify each box in a separate call."
        )
    if isinstance(claim, KeepsClass) and (claim.labels is None or claim.labels.size != 1):
        raise GlassfoldError(
            "A union of boxes has no centre to take the class from, so give gf.keeps_class one "
            "label, as in gf.keeps_class(0)."
        )


def _lower_rows(
    graphs: GraphCache, typed: TypedRegion, clock: Clock
) -> tuple[list[tuple[FlatGraph, Ints]], Bools]:
    """Convert the network to a flat graph for each shape of input in the region. Return each graph
    with the rows that have its shape, and a mask of each row's outputs that are not padding."""
    _, first, kinds = np.unique(structure(typed.type, typed.frame), True, True, axis=0)
    nets = [graphs.at(typed.frame_of([row]), clock) for row in first]
    paired: list[tuple[FlatGraph, Ints]] = [
        (net.graph, np.flatnonzero(kinds == kind)) for kind, net in enumerate(nets)
    ]
    return paired, np.stack([net.live for net in nets])[kinds.ravel()]


def _prover(
    net: Network,
    typed: TypedRegion,
    graphs: list[tuple[FlatGraph, Ints]],
    live: Bools,
    claim: Claim | DistanceNet,
    clock: Clock,
    seed: int,
) -> Prover:
    def violates(row: int, entries: Floats) -> bool:
        x = typed.example(row, entries)
        if isinstance(claim, DistanceNet):
            return claim.violates(row, x)
        y = np.zeros(live.shape[1])
        y[live[row]] = entries_of(net.cod, net(x))
        return bool(specification.violates(y[None], row)[0])

    if isinstance(claim, DistanceNet):
        specification = claim.specification(live)
    else:
        centres: Floats = np.zeros(live.shape)
        if claim._needs_centres:
            centres = composing.outputs_at_centres(net, typed)[:, : live.shape[1]]
        specification = claim._specification(live, centres)
    return Prover(graphs, typed.region, specification, violates, clock, seed)


def _of_pairs(result: Result, typed: TypedRegion) -> Verification:
    """Convert the solver's result for a claim about pairs of inputs to a `Verification`."""
    pairs = {
        row: (typed.example(row, first), typed.example(row, second))
        for row, (first, second) in sorted(result.counterexamples.items())
    }
    return Verification(
        result.verdicts.tolist(),
        {row: second for row, (_, second) in pairs.items()},
        least_epsilon=result.greatest_difference,
        proved_share=float(result.shares.mean()),
        counterexample_pairs=pairs,
    )


def _of_one_run(
    result: Result, prover: Prover, typed: TypedRegion, claim: Claim | DistanceNet
) -> Verification:
    """Convert the solver's result for a claim about single inputs to a `Verification`."""
    verdicts: list[Any] = [result.verdict] if typed.region.is_union else result.verdicts.tolist()
    counterexamples = {
        0 if typed.region.is_union else row: typed.example(row, entries)
        for row, (entries,) in sorted(result.counterexamples.items())
    }
    share = float(result.shares.mean())

    def shown(low: Floats, high: Floats) -> tuple[Floats, Floats]:
        return (low.min(0), high.max(0)) if typed.region.is_union else (low, high)

    if isinstance(claim, DistanceNet):
        reached, most = claim.distances(prover.found, -1), claim.distances(prover.proved, 1)
        return Verification(
            [None] * len(verdicts) if claim.claim.epsilon is None else verdicts,
            {row: claim.original(x) for row, x in counterexamples.items()},
            shown(np.zeros_like(most), most),
            shown(np.zeros_like(reached), reached),
            (float(reached.max()), float(most.max())),
            proved_share=share,
        )
    if not prover.has_ranges:
        return Verification(verdicts, counterexamples, proved_share=share)
    halves = (np.split(values, 2, 1) for values in (prover.proved, prover.found))
    proved, found = (shown(low, -negated) for low, negated in halves)
    ends = (0, 1) if prover.shape == (1, 2) else ()
    extremes = tuple(typed.example(0, prover.witness(0, end)) for end in ends)
    return Verification(verdicts, counterexamples, proved, found, None, extremes, share)
