"""RNN, LSTM and GRU as scans over the library's own cells, and Scan as a scan over its body."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from glassfold.core.paths import Path
from glassfold.core.primitives.weighted import Dense
from glassfold.core.recursion import rewrite
from glassfold.core.term import Architecture, Network
from glassfold.core.types import Array, Seq
from glassfold.core.wiring import Wire, Wires, graph
from glassfold.formats.onnx.importing.lifting import lifted
from glassfold.formats.onnx.importing.operators import Call, Given, Wholes, fixed, is_off, operator
from glassfold.formats.onnx.importing.ops.moving import concat
from glassfold.formats.onnx.importing.ops.products import dense
from glassfold.formats.onnx.importing.views import (
    MIXES_EXAMPLES,
    Operand,
    Part,
    Refusal,
    View,
    as_array,
    as_sequence,
    as_wire,
    moved,
)
from glassfold.layers import recurrent, shapes
from glassfold.layers.schemes import map_accum, scan
from glassfold.ndarrays import Floats

_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_COMMON: dict[str, Any] = {"direction": lambda way: way in _DIRECTIONS}

# From one direction's W, R and two biases, each split by gate: the cell, and the weight and bias
# of its dense layers, in the order in which it calls them.
Layers = Sequence[tuple[Floats, Floats | None]]
Cell = tuple[Architecture, Layers]
Maker = Callable[[int, Floats, Floats, Floats, Floats], Cell]
Results = list[View | None]


def _joint(order: list[int], w: Any, r: Any, wb: Floats, rb: Floats) -> tuple[Floats, Floats]:
    return np.hstack([np.vstack(w[order]), np.vstack(r[order])]), (wb + rb)[order].ravel()


@operator("RNN", activations=lambda names: set(names) <= {"Tanh", "Relu", "Sigmoid"}, **_COMMON)
def _rnn(
    at: Call,
    *given: Given,
    activations: Sequence[str] = ("Tanh", "Tanh"),
    direction: str = "forward",
    layout: int = 0,
    hidden_size: int | None = None,
) -> Results:
    def make(side: int, *weights: Floats) -> Cell:
        return recurrent.rnn(weights[1].shape[1], activations[side].lower()), [
            _joint([0], *weights)
        ]

    return _recurrent(at, make, 1, given, direction, layout, hidden_size)


@operator(
    "LSTM",
    activations=lambda names: names in (["Sigmoid", "Tanh", "Tanh"] * n for n in (1, 2)),
    input_forget=is_off,
    **_COMMON,
)
def _lstm(
    at: Call,
    *given: Given,
    direction: str = "forward",
    layout: int = 0,
    hidden_size: int | None = None,
) -> Results:
    if len(given) > 7 and given[7] is not None and fixed(given[7], "peepholes").any():
        raise Refusal("it has peepholes, P")

    def make(_: int, *weights: Floats) -> Cell:  # ONNX has the gates as input, output, forget, cell
        return recurrent.lstm(weights[1].shape[1]), [_joint([0, 2, 3, 1], *weights)]

    return _recurrent(at, make, 2, given, direction, layout, hidden_size)


@operator(
    "GRU", activations=lambda names: names in (["Sigmoid", "Tanh"] * n for n in (1, 2)), **_COMMON
)
def _gru(
    at: Call,
    *given: Given,
    direction: str = "forward",
    layout: int = 0,
    hidden_size: int | None = None,
    linear_before_reset: int = 0,
) -> Results:
    def make(_: int, w: Floats, r: Floats, wb: Floats, rb: Floats) -> Cell:  # update, reset, hidden
        biases = (wb[2], rb[2]) if linear_before_reset else (wb[2] + rb[2], None)
        layers = [_joint([1, 0], w, r, wb, rb), (w[2], biases[0]), (r[2], biases[1])]
        return recurrent.gru(r.shape[1], reset="after" if linear_before_reset else "before"), layers

    return _recurrent(at, make, 1, given, direction, layout, hidden_size)


def _cell(at: Call, architecture: Architecture, layers: Layers, inputs: int) -> Network:
    remaining = iter(layers)

    def weighted(_: Path, node: Network) -> Network:
        if not isinstance(node, Dense):
            return node
        weight, bias = next(remaining)
        return dense(weight, bias, at.world.dtype)

    assert architecture.state is not None
    return rewrite(
        architecture.init((architecture.state, Array(inputs)), dtype=at.world.dtype), weighted
    )


def _recurrent(
    at: Call,
    make: Maker,
    states: int,
    given: Any,
    direction: str,
    layout: int,
    hidden_size: int | None,
) -> Results:
    x, w, r, b, lengths, *starts = [*given, *[None] * 4][: 5 + states]
    if not layout:  # from here on the batch is first
        x, *starts = (
            None if v is None else moved(v, lambda a: a.swapaxes(0, 1)) for v in (x, *starts)
        )
    if not isinstance(x, View):
        raise Refusal("its sequence is a constant")
    if lengths is not None and np.any(fixed(lengths, "sequence_lens") != x.shape[1]):
        raise Refusal("it has sequence_lens")
    w, r = fixed(w, "weights"), fixed(r, "weights")
    units, gates = r.shape[2], r.shape[1] // r.shape[2]
    if hidden_size not in (None, units):
        raise Refusal(f"its hidden_size is {hidden_size}, but its weights have {units} units")
    b = np.zeros((len(w), 2 * gates * units)) if b is None else fixed(b, "biases")
    has_start = any(isinstance(s, View) or np.any(s) for s in starts)
    shows_c = any(at.wanted[2:])
    outputs, lasts = [], []
    for side, reverse in enumerate(_DIRECTIONS[direction]):
        split = (part[side].reshape(gates, units, -1) for part in (w, r))
        cell = _cell(at, *make(side, *split, *b[side].reshape(2, gates, units)), x.shape[2])
        own = [
            np.zeros(units) if s is None else moved(s, lambda a, side=side: a[:, side])
            for s in starts
        ]
        ys = _scanned(at, _showing_state(cell) if shows_c else cell, reverse, x, own * has_start)
        outputs.append(moved(ys, lambda ids: ids[:, :, None, :units]))
        lasts.append(moved(ys, lambda ids, end=-(not reverse): ids[:, end, None]))
    y = concat(at, *outputs, axis=2) if at.wanted[0] else None
    last = concat(at, *lasts, axis=1) if any(at.wanted[1:]) else None
    order = ((0, 1, 2, 3), (0, 1, 2)) if layout else ((1, 2, 0, 3), (1, 0, 2))
    parts = [
        last
        and moved(last, lambda ids, i=i: ids[..., i * units :][..., :units].transpose(order[1]))
        for i in range(1 + shows_c)
    ]
    return [y and moved(y, lambda ids: ids.transpose(order[0])), *parts]


def _showing_state(cell: Network) -> Network:
    def with_memory(state: tuple[Wire, Wire], x: Wire) -> Wires:
        state, _ = cell(state, x)
        return state, shapes.concat(state)

    return graph(with_memory).init(cell.dom)


def _scanned(at: Call, cell: Network, reverse: bool, x: View, starts: list[Operand]) -> View:
    """`x` is batch × time × inputs."""

    def run(sequence: Wire, *first: Part) -> Wire:
        is_free = isinstance(sequence.type, Seq)
        sequence, state = sequence if is_free else as_sequence(sequence), tuple(map(as_wire, first))
        if state:
            ys = scan(cell, reverse=reverse)(state if len(state) > 1 else state[0], sequence)[1]
        else:
            ys = map_accum(cell, reverse=reverse)(sequence)
        return ys if is_free else as_array(ys, x.shape[1])

    steps = x.steps if x.is_time(1) else None
    tie = None if at.tie is None else (at.tie, reverse)
    return lifted(at.world, run, [x, *starts], [2] + [1] * len(starts), new_steps=steps, tie=tie)


def _are_alike(directions: list[int]) -> bool:
    return len(set(directions)) <= 1


@operator("Scan", scan_input_directions=_are_alike, scan_output_directions=_are_alike)
def _scan(
    at: Call,
    *given: Any,
    body: onnx.GraphProto,
    num_scan_inputs: int,
    scan_input_directions: Wholes = (0,),
    scan_output_directions: Wholes = (0,),
) -> list[View]:
    """The state and the outputs leave each step as one vector, and every result is a view of it."""
    starts, xs = given[: len(given) - num_scan_inputs], given[len(given) - num_scan_inputs :]
    count, reverse = at.world.examples, bool(scan_input_directions[0])
    if at.world.opset < 9 or (
        len(at.wanted) > len(starts) and scan_output_directions[0] != reverse
    ):
        raise Refusal(
            "it must be of opset 9 or later, and give its outputs in the order of its inputs"
        )
    leading = [s.shape[:1] for s in starts] + [x.shape[1:2] for x in xs]
    if count > 1 and set(leading) != {(count,)}:
        raise Refusal(MIXES_EXAMPLES)
    x = concat(
        at, *(moved(x, lambda a: a.reshape(len(a), count, -1).swapaxes(0, 1)) for x in xs), axis=2
    )
    flat_starts = [moved(s, lambda a: a.reshape(count, -1)) for s in starts]
    result_shapes: list[Any] = []

    def cell(state: tuple[Wire, ...], item: Wire) -> Wires:
        def views(wire: Wire, shapes: list[tuple[int, ...]]) -> list[View]:
            return _cut(View(wire, np.arange(count * wire.shape[0]).reshape(count, -1)), shapes)

        held = [views(part, [s.shape])[0] for part, s in zip(state, starts, strict=True)]
        results = at.evaluate(body, held + views(item, [x.shape[1:] for x in xs]))
        result_shapes[:] = [result.shape for result in results]
        wires = tuple(_one_vector(at, result) for result in results)
        return wires[: len(starts)], shapes.concat(wires)

    def run(sequence: Wire, *first: Part) -> Wire:
        is_free = isinstance(sequence.type, Seq)
        scanned = scan(graph(cell), reverse=reverse)
        ys = scanned(tuple(map(as_wire, first)), sequence if is_free else as_sequence(sequence))[1]
        return ys if is_free else as_array(ys, x.shape[1])

    steps = x.steps if x.is_time(1) else None
    ys = lifted(at.world, run, [x, *flat_starts], [2] + [1] * len(starts), new_steps=steps)
    parts = _cut(moved(ys, lambda ids: ids.swapaxes(0, 1)), result_shapes)
    lasts = [moved(part, lambda ids: ids[-(not reverse)]) for part in parts[: len(starts)]]
    return lasts + parts[len(starts) :]


def _cut(x: View, shapes: list[tuple[int, ...]]) -> list[View]:
    """From … × examples × entries to parts of these shapes."""
    sizes = [np.prod(shape, dtype=int) // x.shape[-2] for shape in shapes]
    parts = np.split(x.ids, np.cumsum(sizes)[:-1], -1)
    return [replace(x, ids=p.reshape(p.shape[:-2] + s)) for p, s in zip(parts, shapes, strict=True)]


def _one_vector(at: Call, x: Operand) -> Wire:
    count = at.world.examples
    if not isinstance(x, View) or (count > 1 and x.shape[:1] != (count,)):
        raise Refusal(MIXES_EXAMPLES)
    rows = moved(x, lambda ids: ids.reshape(count, -1))
    if np.any(rows.places()[0][:, 0] != np.arange(count)):
        raise Refusal(MIXES_EXAMPLES)
    return lifted(at.world, lambda wire: wire, [rows], [1]).wire
