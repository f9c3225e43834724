"""Lifting, which turns an operator on a whole batch into a function of one example.

That succeeds only if the operator treats every example and every step alike, and mixes none.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from glassfold.core.types import Token
from glassfold.core.wiring import Wire, graph
from glassfold.formats.onnx.importing.arranging import gather_entries
from glassfold.formats.onnx.importing.positions import embed_positions
from glassfold.formats.onnx.importing.views import (
    MIXES_EXAMPLES,
    MIXES_STEPS,
    Operand,
    TraceContext,
    UnsupportedGraph,
    View,
    as_array,
    as_sequence,
    as_wire,
    map_steps,
    move_entries,
    select_end_step,
    stack_steps,
)
from glassfold.ndarrays import Ints


def lift_operator(
    trace: TraceContext,
    function: Callable[..., Wire],
    operands: Sequence[Operand],
    cores: Sequence[int],
    *,
    is_wide: bool = False,
    new_steps: int | None = None,
    tie: Hashable = None,
) -> View:
    """Import an operator on batched ONNX tensors, by adding `function` to one example's network.

    `function` acts on the last `cores[i]` axes of operand i, and is mapped over the other axes, as
    in NumPy's generalised ufuncs. With `is_wide`, it gets one example's mapped axes too, as leading
    axes. With `new_steps`, the first operand's core axes start with time, and `function` gets that
    whole sequence. Calls with the same `tie` share weights, if their inputs have the same type.
    """
    if any(isinstance(x, View) and x.queries for x in operands):
        how: Any = {"is_wide": is_wide, "new_steps": new_steps}
        return _for_each_query(
            trace,
            operands,
            cores,
            lambda inner, xs: lift_operator(inner, function, xs, cores, **how),
        )
    operands = [select_end_step(x) for x in operands]
    try:
        return _lift(trace, function, operands, cores, is_wide, new_steps, tie)
    except UnsupportedGraph as refusal:
        has_tokens = any(isinstance(getattr(x, "item", None), Token) for x in operands)
        if trace.is_time_free or new_steps or has_tokens or str(refusal) != MIXES_STEPS:
            raise
    return _lift(trace, function, [*map(stack_steps, operands)], cores, is_wide, None, tie)


def _for_each_query(
    trace: TraceContext,
    operands: Sequence[Operand],
    cores: Sequence[int],
    lift: Callable[[TraceContext, list[Any]], View],
) -> View:
    """Import an operator on attention scores, by mapping it over the queries.

    Inside the map, each query is treated as one example, and all queries share the keys.
    """
    pairs = [*zip(operands, cores, strict=True)]
    outer = np.broadcast_shapes(*(x.shape[: x.ndim - core] for x, core in pairs))
    scores, core = next((x, core) for x, core in pairs if isinstance(x, View) and x.queries)
    owner, queries = (
        np.broadcast_to(scores.places()[0].min(tuple(range(-core, 0))), outer),
        scores.queries,
    )

    def inside(x: Any, core: int) -> tuple[Any, bool]:
        """Return an operand's layout for one attention query, and whether it varies by query."""
        if not isinstance(x, View) or x.queries:
            return x, isinstance(x, View)
        x = move_entries(
            select_end_step(x), lambda a: np.broadcast_to(a, outer + a.shape[a.ndim - core :])
        )
        (example, step, entry), query = x.places(), owner.reshape(outer + (1,) * core)
        if np.any(example != query // queries):
            raise UnsupportedGraph(MIXES_EXAMPLES)
        size = getattr(x.item, "size", 1)
        if x.is_sequence and x.steps == queries and np.all(step == query % queries):
            return replace(x, ids=query * size + entry, steps=1), True
        return replace(x, ids=(query * x.steps + step) * size + entry), False

    views, mapped = zip(*(inside(*pair) for pair in pairs), strict=True)
    results: list[View] = []

    def one_query(*wires: Wire | None) -> Wire:
        given = [
            x if wire is None else replace(x, wire=wire, queries=0)
            for x, wire in zip(views, wires, strict=True)
        ]
        results.append(lift(replace(trace, examples=trace.examples * queries, tables=()), given))
        return results[-1].wire

    wire, y = map_steps(one_query, [getattr(x, "wire", None) for x in views], mapped), results[-1]
    return replace(y, wire=wire, queries=queries) if y.is_sequence else View(wire, y.ids, queries)


def _lift(
    trace: TraceContext,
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

    def flatten_outer(array: np.ndarray, core: int) -> np.ndarray:
        inner = array.shape[array.ndim - core :]
        return np.broadcast_to(array, outer + inner).reshape(-1, *inner)

    operands = [
        move_entries(x, lambda a, c=c: flatten_outer(a, c))
        for x, c in zip(operands, cores, strict=True)
    ]
    if new_steps:
        operands[0] = move_entries(operands[0], lambda ids: ids[:, 0])
    views = [x for x in operands if isinstance(x, View)]
    mapped = [isinstance(x, View) and x.is_sequence and not new_steps for x in operands]
    places = {x: x.places() for x in views}
    order = _order(trace, places, [x for x, m in zip(operands, mapped, strict=True) if m])
    wires, patterns = [getattr(x, "wire", None) for x in operands], list[np.ndarray]()
    for i, x in enumerate(operands):
        each = (places[x][2] if isinstance(x, View) else x)[order]
        _check_alike(each, each[:1], MIXES_EXAMPLES)
        if trace.is_time_free and not isinstance(x, View) and not _is_alike(each, each[:, :1]):
            steps = each[0].reshape(order.shape[1], -1)
            wires[i], entries = embed_positions(trace, steps, wires[mapped.index(True)])  # type: ignore[arg-type]
            each, mapped[i] = entries.reshape(1, 1, *each.shape[2:]), True
        _check_alike(each, each[:, :1], MIXES_STEPS)
        patterns.append(each[0, 0])
    count, widest = order.shape[2], max(views, key=lambda x: getattr(x.item, "size", 0))
    lead = _leading_shape(count, widest) if is_wide else (count,) * (count > 1)
    if new_steps and (sum(x.is_sequence for x in views) > 1 or (count > 1 and not is_wide)):
        raise UnsupportedGraph(MIXES_STEPS)

    patterns = [pattern.reshape(lead + pattern.shape[1:]) for pattern in patterns]

    def compute(*parts: Any) -> Wire:
        if is_wide or count == 1:
            return function(*parts)
        rows = [as_sequence(as_wire(part)) for part in parts]
        return as_array(map_steps(function, rows, [True] * len(rows)), count)

    def one_example(*given: Wire | None) -> Wire:
        pairs = zip(given, patterns, strict=True)
        return compute(
            *(pattern if x is None else gather_entries(x, pattern) for x, pattern in pairs)
        )

    if tie is None or wires[0] is None or any(wire is not None for wire in wires[1:]):
        wire = map_steps(one_example, wires, mapped)
    else:  # weights are shared only between the boxes that one graph calls directly
        given, rest = gather_entries(wires[0], patterns[0]), patterns[1:]
        box = graph(lambda x: map_steps(lambda x: compute(x, *rest), [x], mapped[:1]))
        key = tie, id(given.tape), given.type, *(constant.tobytes() for constant in rest)
        wire = trace.tied.setdefault(key, box)(given)
    result = View(wire, order, order.shape[1])
    core = getattr(result.item, "shape", ())[len(lead) :]
    if new_steps and result.is_sequence:
        ids = np.arange(trace.examples * new_steps * count * math.prod(core))
        ids = ids.reshape(trace.examples, new_steps, count, *core).swapaxes(1, 2)
        result, core = replace(result, steps=new_steps), (new_steps, *core)
    else:
        ids = np.arange(order.size * math.prod(core))
    unsorted = np.empty((order.size, *core), ids.dtype)
    unsorted[order.ravel()] = ids.reshape(unsorted.shape)
    return replace(result, ids=unsorted.reshape(outer + core))


def _order(
    trace: TraceContext, places: dict[View, tuple[np.ndarray, ...]], sequences: list[View]
) -> np.ndarray:
    """Sort the tensor positions that an operator is mapped over, and return their indices.

    The result has the shape examples × time steps × positions. Within a step, the positions are in
    the order in which the network stores their values.
    """

    def shared(among: list[View], part: int, count: int, complaint: str) -> Ints:
        each = [places[x][part].reshape(len(x.ids), -1) for x in among]
        first = each[0][:, :1]
        if any(np.any(x != first) for x in each) or np.ptp(np.bincount(first[:, 0], None, count)):
            raise UnsupportedGraph(complaint)
        return first[:, 0]

    example = shared([*places], 0, trace.examples, MIXES_EXAMPLES)
    steps = max([1] + [x.steps for x in sequences])
    step = shared(sequences, 1, steps, MIXES_STEPS) if sequences else 0 * example
    if np.ptp(np.bincount(example * steps + step, minlength=trace.examples * steps)) or any(
        x.steps != steps for x in sequences
    ):
        raise UnsupportedGraph(MIXES_STEPS)
    widest = max(places, key=lambda x: getattr(x.item, "size", 0))
    entry = places[widest][2].reshape(len(example), -1)[:, 0]
    rank = (example * steps + step) * getattr(widest.item, "size", 1) + entry
    return np.argsort(rank, kind="stable").reshape(trace.examples, steps, -1)


def _is_alike(each: np.ndarray, first: np.ndarray) -> bool:
    return bool(np.all(each == first)) or np.array_equal(
        each, np.broadcast_to(first, each.shape), equal_nan=True
    )


def _check_alike(each: np.ndarray, first: np.ndarray, complaint: str) -> None:
    if not _is_alike(each, first):
        raise UnsupportedGraph(complaint)


def _leading_shape(count: int, x: View) -> tuple[int, ...]:
    """Return a shape with `count` entries, for the leading axes that an operator is mapped over.

    The leading axes that `x` already has in the network are used if they fit, to save a reshape.
    """
    shape, core = getattr(x.item, "shape", ()), x.shape[1:]
    lead: tuple[int, ...] = shape[: max(0, len(shape) - len(core))]
    return lead if lead + core == shape and math.prod(lead) == count else (count,) * (count > 1)
