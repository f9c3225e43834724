"""An operator on a batch, as a function of one example.

That succeeds only if it treats every example and every step alike, and mixes none.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from glassfold.core.types import Token
from glassfold.core.wiring import Wire, graph
from glassfold.formats.onnx.importing.arranging import arranged
from glassfold.formats.onnx.importing.positions import by_position
from glassfold.formats.onnx.importing.views import (
    MIXES_EXAMPLES,
    MIXES_STEPS,
    Operand,
    Refusal,
    View,
    World,
    as_array,
    as_sequence,
    as_wire,
    moved,
    settled,
    stacked,
    stepwise,
)
from glassfold.ndarrays import Ints


def lifted(
    world: World,
    function: Callable[..., Wire],
    operands: Sequence[Operand],
    cores: Sequence[int],
    *,
    is_wide: bool = False,
    new_steps: int | None = None,
    tie: Hashable = None,
) -> View:
    """`function` of the last `cores` axes of the operands, at each position of the other axes.

    If it `is_wide`, it takes all the positions of one example at once, on leading axes. With
    `new_steps`, the first operand's core starts with time, and it gets that sequence whole. Calls
    with one `tie` share their weights, where they have one type.
    """
    if any(isinstance(x, View) and x.queries for x in operands):
        how: Any = {"is_wide": is_wide, "new_steps": new_steps}
        return _for_each_query(
            world, operands, cores, lambda *at: lifted(at[0], function, at[1], cores, **how)
        )
    operands = [settled(x) for x in operands]
    try:
        return _lifted(world, function, operands, cores, is_wide, new_steps, tie)
    except Refusal as refusal:
        has_tokens = any(isinstance(getattr(x, "item", None), Token) for x in operands)
        if world.is_time_free or new_steps or has_tokens or str(refusal) != MIXES_STEPS:
            raise
    return _lifted(world, function, [*map(stacked, operands)], cores, is_wide, None, tie)


def _for_each_query(
    world: World,
    operands: Sequence[Operand],
    cores: Sequence[int],
    lift: Callable[[World, list[Any]], View],
) -> View:
    """A map over the queries. Inside it each is an example, with the keys as its context."""
    pairs = [*zip(operands, cores, strict=True)]
    outer = np.broadcast_shapes(*(x.shape[: x.ndim - core] for x, core in pairs))
    scores, core = next((x, core) for x, core in pairs if isinstance(x, View) and x.queries)
    owner, queries = (
        np.broadcast_to(scores.places()[0].min(tuple(range(-core, 0))), outer),
        scores.queries,
    )

    def inside(x: Any, core: int) -> tuple[Any, bool]:
        """As one query sees it, and whether it changes from query to query."""
        if not isinstance(x, View) or x.queries:
            return x, isinstance(x, View)
        x = moved(settled(x), lambda a: np.broadcast_to(a, outer + a.shape[a.ndim - core :]))
        (example, step, entry), own = x.places(), owner.reshape(outer + (1,) * core)
        if np.any(example != own // queries):
            raise Refusal(MIXES_EXAMPLES)
        size = getattr(x.item, "size", 1)
        if x.is_sequence and x.steps == queries and np.all(step == own % queries):
            return replace(x, ids=own * size + entry, steps=1), True
        return replace(x, ids=(own * x.steps + step) * size + entry), False

    views, mapped = zip(*(inside(*pair) for pair in pairs), strict=True)
    results: list[View] = []

    def one_query(*wires: Wire | None) -> Wire:
        given = [
            x if wire is None else replace(x, wire=wire, queries=0)
            for x, wire in zip(views, wires, strict=True)
        ]
        results.append(lift(replace(world, examples=world.examples * queries, tables=()), given))
        return results[-1].wire

    wire, y = stepwise(one_query, [getattr(x, "wire", None) for x in views], mapped), results[-1]
    return replace(y, wire=wire, queries=queries) if y.is_sequence else View(wire, y.ids, queries)


def _lifted(
    world: World,
    function: Callable[..., Wire],
    operands: list[Any],
    cores: Sequence[int],
    is_wide: bool,
    new_steps: int | None,
    tie: Hashable,
) -> View:
    outer = np.broadcast_shapes(
        *(x.shape[: x.ndim - c] for x, c in zip(operands, cores, strict=True))
    )

    def listed(array: np.ndarray, core: int) -> np.ndarray:
        inner = array.shape[array.ndim - core :]
        return np.broadcast_to(array, outer + inner).reshape(-1, *inner)

    operands = [moved(x, lambda a, c=c: listed(a, c)) for x, c in zip(operands, cores, strict=True)]
    if new_steps:
        operands[0] = moved(operands[0], lambda ids: ids[:, 0])
    views = [x for x in operands if isinstance(x, View)]
    mapped = [isinstance(x, View) and x.is_sequence and not new_steps for x in operands]
    order = _order(world, views, [x for x, m in zip(operands, mapped, strict=True) if m])
    wires, patterns = [getattr(x, "wire", None) for x in operands], list[np.ndarray]()
    for i, x in enumerate(operands):
        each = (x.places()[2] if isinstance(x, View) else x)[order]
        _check_alike(each, each[:1], MIXES_EXAMPLES)
        if world.is_time_free and not isinstance(x, View) and not _is_alike(each, each[:, :1]):
            steps = each[0].reshape(order.shape[1], -1)
            wires[i], entries = by_position(world, steps, wires[mapped.index(True)])  # type: ignore[arg-type]
            each, mapped[i] = entries.reshape(1, 1, *each.shape[2:]), True
        _check_alike(each, each[:, :1], MIXES_STEPS)
        patterns.append(each[0, 0])
    count, widest = order.shape[2], max(views, key=lambda x: getattr(x.item, "size", 0))
    lead = _leading_shape(count, widest) if is_wide else (count,) * (count > 1)
    if new_steps and (sum(x.is_sequence for x in views) > 1 or (count > 1 and not is_wide)):
        raise Refusal(MIXES_STEPS)

    patterns = [pattern.reshape(lead + pattern.shape[1:]) for pattern in patterns]

    def computed(*parts: Any) -> Wire:
        if is_wide or count == 1:
            return function(*parts)
        rows = [as_sequence(as_wire(part)) for part in parts]
        return as_array(stepwise(function, rows, [True] * len(rows)), count)

    def one_example(*given: Wire | None) -> Wire:
        pairs = zip(given, patterns, strict=True)
        return computed(*(pattern if x is None else arranged(x, pattern) for x, pattern in pairs))

    if tie is None or wires[0] is None or any(wire is not None for wire in wires[1:]):
        wire = stepwise(one_example, wires, mapped)
    else:  # only a graph ties, and only a box that it calls itself
        given, rest = arranged(wires[0], patterns[0]), patterns[1:]
        box = graph(lambda x: stepwise(lambda x: computed(x, *rest), [x], mapped[:1]))
        key = tie, id(given.tape), given.type, *(constant.tobytes() for constant in rest)
        wire = world.tied.setdefault(key, box)(given)
    result = View(wire, order, order.shape[1])
    core = getattr(result.item, "shape", ())[len(lead) :]
    if new_steps and result.is_sequence:
        ids = np.arange(world.examples * new_steps * count * math.prod(core))
        ids = ids.reshape(world.examples, new_steps, count, *core).swapaxes(1, 2)
        result, core = replace(result, steps=new_steps), (new_steps, *core)
    else:
        ids = np.arange(order.size * math.prod(core))
    return replace(
        result, ids=ids.reshape(order.size, *core)[np.argsort(order, None)].reshape(outer + core)
    )


def _order(world: World, views: list[View], sequences: list[View]) -> np.ndarray:
    """The outer positions as examples × steps × the rest, the rest in the order of storage."""

    def shared(among: list[View], part: int, count: int, complaint: str) -> Ints:
        each = np.hstack([x.places()[part].reshape(len(x.ids), -1) for x in among])
        if np.ptp(each, axis=1).any() or np.ptp(np.bincount(each[:, 0], minlength=count)):
            raise Refusal(complaint)
        return each[:, 0]

    example = shared(views, 0, world.examples, MIXES_EXAMPLES)
    steps = max([1] + [x.steps for x in sequences])
    step = shared(sequences, 1, steps, MIXES_STEPS) if sequences else 0 * example
    if np.ptp(np.bincount(example * steps + step, minlength=world.examples * steps)) or any(
        x.steps != steps for x in sequences
    ):
        raise Refusal(MIXES_STEPS)
    widest = max(views, key=lambda x: getattr(x.item, "size", 0))
    entry = widest.places()[2].reshape(len(example), -1)[:, 0]
    return np.lexsort((entry, step, example)).reshape(world.examples, steps, -1)


def _is_alike(each: np.ndarray, first: np.ndarray) -> bool:
    return bool(np.array_equal(each, np.broadcast_to(first, each.shape), equal_nan=True))


def _check_alike(each: np.ndarray, first: np.ndarray, complaint: str) -> None:
    if not _is_alike(each, first):
        raise Refusal(complaint)


def _leading_shape(count: int, x: View) -> tuple[int, ...]:
    """The wire's own, if that saves a reshape."""
    shape, core = getattr(x.item, "shape", ()), x.shape[1:]
    lead: tuple[int, ...] = shape[: max(0, len(shape) - len(core))]
    return lead if lead + core == shape and math.prod(lead) == count else (count,) * (count > 1)
