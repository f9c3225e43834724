"""Proofs compose as networks do: in series (`>>`) and side by side (`@`)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeGuard, final

import numpy as np

from glassfold.core.batches.entries import flat, live_entries
from glassfold.core.batches.padding import example
from glassfold.core.composition import lanes_of
from glassfold.core.precision import DOUBLE
from glassfold.core.predicates import AllOf, Predicate, PulledClaim
from glassfold.core.primitives.weighted import precision_of
from glassfold.core.pytrees import leaves_of
from glassfold.core.semantics.running import run_on_flat_graph
from glassfold.core.term import Network
from glassfold.core.types import Array, Type, has_fixed_size
from glassfold.core.values import Value
from glassfold.core.wiring import graph
from glassfold.errors import GlassfoldError
from glassfold.flat_graph.boxes import Box, end_to_end
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.claims import InRange, KeepsClass, in_range
from glassfold.verification.clock import Clock
from glassfold.verification.graphs import GraphCache, blank
from glassfold.verification.inputs import TypedRegion, batch_of, box, frame_like, is_token, value_of
from glassfold.verification.refinement import NORMS, Refinement, targets_of
from glassfold.verification.relations import Relation, ignores

_UPWARD = 1 + 8 * float(np.finfo(DOUBLE).eps)  # covers the rounding of a new ε


@final
@dataclass(frozen=True, eq=False)
class Theorem:
    """What a proof shows: `claim` holds of `net` on all of `region`."""

    net: Network
    region: TypedRegion
    claim: Predicate
    outputs: Box | None = None  # holds every output of each box, if the proof gave a range
    epsilon: float | None = None  # bounds the difference, if the claim compares two outputs

    @property
    def rows(self) -> int:
        return len(self.region.region)


# Bounds a range or a difference that no proof in hand states.
Prove = Callable[[Network, TypedRegion, Predicate], Theorem]


def in_series(first: Theorem, second: Theorem, prove: Prove) -> Theorem:
    """Return the theorem about `first.net >> second.net`, on the first one's region."""
    net = _in_one_precision(first.net >> second.net, first, second)
    middle = _conclusion(first, prove)
    rows = _boxes_that_hold(first, middle, second)
    claim = _for_rows(second.claim, second, rows)
    outputs = second.outputs and second.outputs[rows]
    if isinstance(claim, Relation):
        return Theorem(net, first.region, _order_of_both(first, claim))
    if _refines_a_network(first.claim) and _refines_a_network(claim):
        # d(g f x, g' f' x) ≤ d(g f x, g' f x) + d(g' f x, g' f' x)
        spread = _greatest_change(claim, middle, _epsilon(first.claim), prove)
        epsilon = (_epsilon(claim) + spread) * (_UPWARD if spread else 1)
        both = Refinement(first.claim.specification >> claim.specification, epsilon, claim.distance)
        return Theorem(net, first.region, both, epsilon=epsilon)
    return Theorem(net, first.region, _with_input(claim, first.net, None), outputs, second.epsilon)


def side_by_side(left: Theorem, right: Theorem, prove: Prove) -> Theorem:
    """Return the theorem about `left.net @ right.net`, on the product of their regions."""
    net, both = _in_one_precision(left.net @ right.net, left, right), (left, right)
    rows, region = _product_of_regions(left, right)
    one, other = (_for_rows(t.claim, t, at) for t, at in zip(both, rows, strict=True))
    if _refines_a_network(one) and _refines_a_network(other):
        specification = one.specification @ other.specification
        if one.distance == other.distance and len(lanes_of(specification)) == len(lanes_of(net)):
            epsilon = np.linalg.norm([_epsilon(one), _epsilon(other)], NORMS[one.distance]).item()
            epsilon *= 1 if one.distance == "max" else _UPWARD
            joint = Refinement(specification, epsilon, one.distance)
            return Theorem(net, region, joint, epsilon=epsilon)
    outputs = None
    if has_fixed_size(net.cod) and any(t.outputs or _refines_outputs(t.claim) for t in both):
        outputs = end_to_end([_conclusion(t, prove)[at] for t, at in zip(both, rows, strict=True)])
        if isinstance(one, InRange) and isinstance(other, InRange):
            ends = end_to_end([_claimed_range(t)[:1] for t in both])
            return Theorem(net, region, in_range(ends.lower[0], ends.upper[0]), outputs)
    claims, start = [], 0
    for part, claim in zip(both, (one, other), strict=True):
        span = slice(start, start := start + len(lanes_of(part.net)))
        before = _entries_before(left) if span.start else 0
        inputs, own = (_projection(t, span, part.net) for t in (net.dom, net.cod))
        claims.append(own << _with_input(claim, inputs, before))
    return Theorem(net, region, AllOf(tuple(claims)), outputs)


def outputs_at_centres(net: Network, typed: TypedRegion) -> Floats:
    ys = run_on_flat_graph(net, value_of(net.dom, typed.frame, typed.region.examples))
    return flat(net.cod, batch_of(net.cod, ys)).astype(DOUBLE)


def _in_one_precision(net: Network, *parts: Theorem) -> Network:
    if any(part.net.weight_count and precision_of(part.net) != precision_of(net) for part in parts):
        raise GlassfoldError(
            "These proofs do not compose: one network is float32 and the other float64, so "
            "together they would run in float64. Convert one with .astype, and prove it again."
        )
    return net


def _refines_a_network(claim: Predicate) -> TypeGuard[Refinement]:
    return isinstance(claim, Refinement) and isinstance(claim.specification, Network)


def _refines_outputs(claim: Predicate) -> TypeGuard[Refinement]:
    return isinstance(claim, Refinement) and not isinstance(claim.specification, Network)


def _epsilon(claim: Refinement) -> float:
    return math.inf if claim.epsilon is None else claim.epsilon


def _output_shapes(theorem: Theorem) -> list[tuple[Value, Bools]]:
    """Return for each box a batch of one that has its outputs' lengths, and the mask of the entries
    that are not padding."""
    net, typed = theorem.net, theorem.region
    if has_fixed_size(net.cod):
        frame = blank(net.cod)
        return [(frame, live_entries(net.cod, frame)[0])] * theorem.rows
    graphs = GraphCache(net, precision_of(net))
    return [graphs.at(typed.frame_of([row]), Clock(math.inf))[1:] for row in range(theorem.rows)]


def _claimed_range(theorem: Theorem) -> Box:
    """Return the box that the claim itself puts each row's output in. Its ends may be infinite."""
    claim, live = theorem.claim, np.array([mask for _, mask in _output_shapes(theorem)])
    if isinstance(claim, InRange):
        return Box(claim.low, claim.high).mapped(lambda a: np.broadcast_to(a.ravel(), live.shape))
    if not _refines_outputs(claim):
        return Box(np.full(live.shape, -np.inf), np.full(live.shape, np.inf))
    centres = np.zeros(live.shape)
    centres[live] = np.concatenate(targets_of(theorem.net, claim.specification, theorem.rows))
    return Box(centres - _epsilon(claim), centres + _epsilon(claim))


def _conclusion(theorem: Theorem, prove: Prove) -> Box:
    """Return a box that holds each row's outputs: the claim's own ends, and proved ones where it
    has none. The claim comes first, since how tight a proved range is depends on the time taken."""
    claimed = _claimed_range(theorem)
    if np.isfinite(claimed.lower).all() and np.isfinite(claimed.upper).all():
        return claimed
    proved = theorem.outputs or prove(theorem.net, theorem.region, in_range()).outputs
    if proved is None:  # the time ran out
        return claimed
    return Box(
        np.where(np.isfinite(claimed.lower), claimed.lower, proved.lower),
        np.where(np.isfinite(claimed.upper), claimed.upper, proved.upper),
    )


def _shape_key(type_: Type, frame: Value) -> object:
    if has_fixed_size(type_):
        return None
    leaves = leaves_of(example(frame_like(type_, frame, DOUBLE), 0))
    return [np.asarray(leaf).tolist() for leaf in leaves]


def _boxes_that_hold(first: Theorem, middle: Box, second: Theorem) -> Ints:
    """Return, for each box of the first region, a box of the second that holds all its outputs."""
    target = second.region
    region, type_ = target.region, target.type
    # A claim about pairs is proved on the boxes as given, and any other on the floats around them.
    boxes = region.boxes if isinstance(second.claim, Relation) else region.outer
    is_listed = np.isin(np.arange(region.outer.lower.shape[1]), list(region.domain.sets))
    whole = np.flatnonzero(is_listed | region.domain.is_whole & ~is_token(type_, target.frame))
    if whole.size:
        raise GlassfoldError(
            f"These proofs do not compose: the second covers only some values of entry {whole[0]}, "
            "and the first network may give any in between. Prove it without `whole` and `among`."
        )
    keys = [_shape_key(type_, target.frame_of([row])) for row in range(len(region))]
    is_live = np.broadcast_to(live_entries(type_, target.frame), region.outer.lower.shape)
    chosen = []
    for row, (frame, live) in enumerate(_output_shapes(first)):
        given, key, nearest = middle[row][live], _shape_key(type_, frame), None
        for at in np.roll(np.arange(len(region)), -row):  # a row's own box is the likeliest
            if keys[at] != key:
                continue
            covered = boxes[at][is_live[at]]
            gaps = np.maximum(covered.lower - given.lower, given.upper - covered.upper)
            if nearest is None or gaps.max() < nearest[0].max():
                nearest = gaps, at
            if np.all(gaps <= 0):
                chosen.append(at)
                break
        else:
            which = f" for example {row}" * (first.rows > 1)
            if nearest is None:
                raise GlassfoldError(
                    f"These proofs do not compose: the first network's output{which} has other "
                    "lengths or another tree than any input that the second proof covers."
                )
            gaps, at = nearest
            raise _gap(given, region.boxes[at][is_live[at]], int(gaps.argmax()), which, len(region))
    return np.array(chosen)


def _gap(given: Box, covered: Box, entry: int, which: str, boxes: int) -> GlassfoldError:
    (low, high), (least, most) = ((b.lower[entry], b.upper[entry]) for b in (given, covered))
    sides = (low, min(high, least), low < least), (max(low, most), high, high > most)
    gap = " and ".join(f"from {start:.9g} to {end:.9g}" for start, end, is_gap in sides if is_gap)
    nearest = f"the nearest of its {boxes:,} boxes" if boxes > 1 else "it"
    return GlassfoldError(
        f"These proofs do not compose. The first shows that entry {entry} of its output{which} is "
        f"from {low:.9g} to {high:.9g}. That is the second's input, but {nearest} covers only "
        f"{least:.9g} to {most:.9g}, which leaves a gap {gap}. Prove a narrower gf.in_range of the "
        "first network, or prove the second's claim on a wider box."
    )


def _for_rows(claim: Predicate, theorem: Theorem, rows: Ints) -> Predicate:
    """Restate a theorem's claim for a region whose boxes stand for these boxes of its own."""
    match claim:
        case KeepsClass(labels):
            if labels is None:
                labels = outputs_at_centres(theorem.net, theorem.region).argmax(1)
            labels = np.broadcast_to(labels.ravel(), theorem.rows)[rows].astype(DOUBLE)
            return KeepsClass(labels if np.ptp(labels) else labels[:1])
        case Refinement(given) if _refines_outputs(claim):
            if isinstance(theorem.net.cod, Array):
                targets = np.stack(targets_of(theorem.net, given, theorem.rows))
                return replace(claim, specification=targets[rows])
            ys = batch_of(theorem.net.cod, given)
            return replace(claim, specification=[example(ys, row) for row in rows])
        case PulledClaim(net, inner):
            longer = replace(theorem, net=theorem.net >> net)
            return PulledClaim(net, _for_rows(inner, longer, rows))
        case AllOf(claims):
            return AllOf(tuple(_for_rows(each, theorem, rows) for each in claims))
    return claim


def _with_input(claim: Predicate, before: Network, offset: int | None) -> Predicate:
    """Restate a claim for a network that gets its old input from `before`. If that only picks out a
    part of the new input, `offset` is the number of entries ahead of the part."""
    match claim:
        case Refinement() if _refines_a_network(claim):
            return replace(claim, specification=before >> claim.specification)
        case Relation():
            if offset is None:
                raise _no_rule()
            return replace(claim, entries=tuple(entry + offset for entry in claim.entries))
        case PulledClaim(net, inner):
            return PulledClaim(net, _with_input(inner, before, offset))
        case AllOf(claims):
            return AllOf(tuple(_with_input(each, before, offset) for each in claims))
    return claim


def _order_of_both(first: Theorem, second: Relation) -> Relation:
    """Compose two orders through a single number: each reverses it or keeps it."""
    claim, cod = first.claim, first.net.cod
    is_one = isinstance(cod, Array) and cod.size == 1
    if not (is_one and isinstance(claim, Relation) and claim.direction and second.direction):
        raise _no_rule()
    sign = 1 if isinstance(claim.output, int) else int(np.sign(claim.output[0]))
    return Relation(claim.entries, sign * claim.direction * second.direction, second.output)


def _no_rule() -> GlassfoldError:
    return GlassfoldError(
        "These proofs do not compose: the second speaks of changing an entry of its own input, "
        "which says nothing of the first network's input. Only two orders compose, where the first "
        "network gives one number. Verify the composed network itself."
    )


def _greatest_change(claim: Refinement, middle: Box, step: float, prove: Prove) -> float:
    """Bound the distance between two outputs of a refinement's specification, where one input is in
    `middle`, and the other is within `step` of it in every entry."""
    if not step:
        return 0.0
    net = claim.specification
    frame = blank(net.dom) if has_fixed_size(net.dom) else None
    if frame is None or is_token(net.dom, frame).any():
        raise GlassfoldError(
            f"Refinements compose through arrays of a fixed size, but these meet at {net.dom}. "
            "Verify the composed network itself."
        )
    # The two inputs are y + δ and y + δ', where y is the lesser of them in each entry.
    shifted = graph(lambda y, delta: net(_added(y, delta))).init((net.dom, net.dom))
    low, high = np.nextafter(middle.lower.min(0) - step, -np.inf), middle.upper.max(0)
    ends = np.array([low, np.zeros_like(low), high, np.full_like(low, step)])
    batch = value_of(net.dom, frame, ends)
    lower, upper = ((example(batch, row), example(batch, row + 1)) for row in (0, 2))
    region = TypedRegion.of(box(lower, upper), shifted.dom, precision_of(shifted))
    most = prove(shifted, region, ignores(range(len(low), 2 * len(low)), math.inf)).epsilon
    if most is None or not math.isfinite(most):
        raise GlassfoldError(
            "These refinements do not compose: no bound was found on how far the second "
            f"specification's output moves when its input moves by the first ε, {step:g}."
        )
    return most * flat(net.cod, blank(net.cod)).size ** (1 / NORMS[claim.distance])


def _added(one: Value, other: Value) -> Value:
    return tuple(map(_added, one, other)) if isinstance(one, tuple) else one + other


def _product_of_regions(left: Theorem, right: Theorem) -> tuple[list[Ints], TypedRegion]:
    """Return the region of pairs, and for each side the box that each pair takes from it. Unions
    pair every box with every box, and examples pair up in order."""
    both, is_union = (left, right), [t.region.region.is_union for t in (left, right)]
    rows: list[Ints]
    if all(is_union):
        rows = list(np.indices((left.rows, right.rows)).reshape(2, -1))
    elif 1 in (left.rows, right.rows) or (left.rows == right.rows and not any(is_union)):
        rows = list(np.broadcast_arrays(np.arange(left.rows), np.arange(right.rows)))
    else:
        raise GlassfoldError(
            f"These proofs do not go side by side: their regions have {left.rows:,} and "
            f"{right.rows:,} boxes. Examples of gf.around pair up with as many, or with one box."
        )
    types, frames = list[Type](), list[Value]()
    for part, at in zip(both, rows, strict=True):
        type_, frame = part.region.type, part.region.frame_of(at)
        is_many = len(lanes_of(part.net)) > 1
        types += type_ if is_many else [type_]  # type: ignore[arg-type]
        frames += frame if is_many else [frame]
    region = left.region.region[rows[0]].beside(right.region.region[rows[1]])
    return rows, TypedRegion(tuple(types), tuple(frames), replace(region, is_union=all(is_union)))


def _entries_before(left: Theorem) -> int | None:
    """Count the entries of the left input, or return None if its boxes differ in length."""
    counts = np.unique(live_entries(left.region.type, left.region.frame).sum(1))
    return int(counts[0]) if len(counts) == 1 else None


def _projection(type_: Type, span: slice, lane: Network) -> Network:
    """Return the network that picks the items of one side out of a tuple."""
    pick = span if len(lanes_of(lane)) > 1 else span.start
    return graph(lambda *items: items[pick]).init(type_)
