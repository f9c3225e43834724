"""Import rules for the ONNX operators RNN, LSTM, GRU and Scan, which loop over a sequence."""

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
from glassfold.formats.onnx.importing.lifting import lift_operator
from glassfold.formats.onnx.importing.operators import (
    Integers,
    NodeCall,
    OptionalOperand,
    is_off,
    operator,
    require_constant,
)
from glassfold.formats.onnx.importing.ops.moving import concat
from glassfold.formats.onnx.importing.ops.products import dense
from glassfold.formats.onnx.importing.views import (
    MIXES_EXAMPLES,
    Operand,
    Part,
    UnsupportedGraph,
    View,
    as_array,
    as_sequence,
    as_wire,
    move_entries,
)
from glassfold.layers import recurrent, shapes
from glassfold.layers.schemes import map_accum, scan
from glassfold.ndarrays import Floats

_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_COMMON: dict[str, Any] = {"direction": lambda way: way in _DIRECTIONS}

# A Maker takes one direction's W, R and two biases, each split by gate. It returns the cell, and
# the weight and bias of each dense layer, in the order in which the cell calls them.
Layers = Sequence[tuple[Floats, Floats | None]]
Cell = tuple[Architecture, Layers]
Maker = Callable[[int, Floats, Floats, Floats, Floats], Cell]
Results = list[View | None]


def _join_weights(
    order: list[int], w: Any, r: Any, wb: Floats, rb: Floats
) -> tuple[Floats, Floats]:
    """Combine a recurrent cell's weights into the matrix and bias of one dense layer.

    `w` and `wb` act on the input, and `r` and `rb` on the state. The gates are put in `order`.
    """
    return np.hstack([np.vstack(w[order]), np.vstack(r[order])]), (wb + rb)[order].ravel()


@operator("RNN", activations=lambda names: set(names) <= {"Tanh", "Relu", "Sigmoid"}, **_COMMON)
def _rnn(
    call: NodeCall,
    *given: OptionalOperand,
    activations: Sequence[str] = ("Tanh", "Tanh"),
    direction: str = "forward",
    layout: int = 0,
    hidden_size: int | None = None,
) -> Results:
    def make(side: int, *weights: Floats) -> Cell:
        return recurrent.rnn(weights[1].shape[1], activations[side].lower()), [
            _join_weights([0], *weights)
        ]

    return _recurrent(call, make, 1, given, direction, layout, hidden_size)


@operator(
    "LSTM",
    activations=lambda names: names in (["Sigmoid", "Tanh", "Tanh"] * n for n in (1, 2)),
    input_forget=is_off,
    **_COMMON,
)
def _lstm(
    call: NodeCall,
    *given: OptionalOperand,
    direction: str = "forward",
    layout: int = 0,
    hidden_size: int | None = None,
) -> Results:
    if len(given) > 7 and given[7] is not None and require_constant(given[7], "peepholes").any():
        raise UnsupportedGraph("it has peepholes, P")

    def make(_: int, *weights: Floats) -> Cell:  # ONNX has the gates as input, output, forget, cell
        return recurrent.lstm(weights[1].shape[1]), [_join_weights([0, 2, 3, 1], *weights)]

    return _recurrent(call, make, 2, given, direction, layout, hidden_size)


@operator(
    "GRU", activations=lambda names: names in (["Sigmoid", "Tanh"] * n for n in (1, 2)), **_COMMON
)
def _gru(
    call: NodeCall,
    *given: OptionalOperand,
    direction: str = "forward",
    layout: int = 0,
    hidden_size: int | None = None,
    linear_before_reset: int = 0,
) -> Results:
    def make(_: int, w: Floats, r: Floats, wb: Floats, rb: Floats) -> Cell:  # update, reset, hidden
        biases = (wb[2], rb[2]) if linear_before_reset else (wb[2] + rb[2], None)
        layers = [_join_weights([1, 0], w, r, wb, rb), (w[2], biases[0]), (r[2], biases[1])]
        return recurrent.gru(r.shape[1], reset="after" if linear_before_reset else "before"), layers

    return _recurrent(call, make, 1, given, direction, layout, hidden_size)


def _cell(call: NodeCall, architecture: Architecture, layers: Layers, inputs: int) -> Network:
    """Build a recurrent cell, and put the ONNX file's weights into its dense layers."""
    remaining = iter(layers)

    def weighted(_: Path, node: Network) -> Network:
        if not isinstance(node, Dense):
            return node
        weight, bias = next(remaining)
        return dense(weight, bias, call.trace.dtype)

    assert architecture.state is not None
    return rewrite(
        architecture.init((architecture.state, Array(inputs)), dtype=call.trace.dtype), weighted
    )


def _recurrent(
    call: NodeCall,
    make: Maker,
    states: int,
    given: Any,
    direction: str,
    layout: int,
    hidden_size: int | None,
) -> Results:
    """Import a recurrent operator whose cell comes from `make` and has this many state vectors."""
    x, w, r, b, lengths, *starts = [*given, *[None] * 4][: 5 + states]
    if not layout:  # from here on the batch is first
        x, *starts = (
            None if v is None else move_entries(v, lambda a: a.swapaxes(0, 1)) for v in (x, *starts)
        )
    if not isinstance(x, View):
        raise UnsupportedGraph("its sequence is a constant")
    if lengths is not None and np.any(require_constant(lengths, "sequence_lens") != x.shape[1]):
        raise UnsupportedGraph("it has sequence_lens")
    w, r = require_constant(w, "weights"), require_constant(r, "weights")
    units, gates = r.shape[2], r.shape[1] // r.shape[2]
    if hidden_size not in (None, units):
        raise UnsupportedGraph(
            f"its hidden_size is {hidden_size}, but its weights have {units} units"
        )
    b = np.zeros((len(w), 2 * gates * units)) if b is None else require_constant(b, "biases")
    has_start = any(isinstance(s, View) or np.any(s) for s in starts)
    shows_c = any(call.wanted[2:])
    outputs, lasts = [], []
    for side, reverse in enumerate(_DIRECTIONS[direction]):
        split = (part[side].reshape(gates, units, -1) for part in (w, r))
        cell = _cell(call, *make(side, *split, *b[side].reshape(2, gates, units)), x.shape[2])
        first_states = [
            np.zeros(units) if s is None else move_entries(s, lambda a, side=side: a[:, side])
            for s in starts
        ]
        ys = _scan_cell(
            call, _expose_state(cell) if shows_c else cell, reverse, x, first_states * has_start
        )
        outputs.append(move_entries(ys, lambda ids: ids[:, :, None, :units]))
        lasts.append(move_entries(ys, lambda ids, end=-(not reverse): ids[:, end, None]))
    y = concat(call, *outputs, axis=2) if call.wanted[0] else None
    last = concat(call, *lasts, axis=1) if any(call.wanted[1:]) else None
    order = ((0, 1, 2, 3), (0, 1, 2)) if layout else ((1, 2, 0, 3), (1, 0, 2))
    parts = [
        last
        and move_entries(
            last, lambda ids, i=i: ids[..., i * units :][..., :units].transpose(order[1])
        )
        for i in range(1 + shows_c)
    ]
    return [y and move_entries(y, lambda ids: ids.transpose(order[0])), *parts]


def _expose_state(cell: Network) -> Network:
    """Wrap an LSTM cell so that it outputs both its hidden state and its cell state."""

    def with_memory(state: tuple[Wire, Wire], x: Wire) -> Wires:
        state, _ = cell(state, x)
        return state, shapes.concat(state)

    return graph(with_memory).init(cell.dom)


def _scan_cell(
    call: NodeCall, cell: Network, reverse: bool, x: View, starts: list[Operand]
) -> View:
    """Run a cell over `x`, which is batch × time × inputs, and return its output at each step."""

    def run(sequence: Wire, *first: Part) -> Wire:
        is_free = isinstance(sequence.type, Seq)
        sequence, state = sequence if is_free else as_sequence(sequence), tuple(map(as_wire, first))
        if state:
            ys = scan(cell, reverse=reverse)(state if len(state) > 1 else state[0], sequence)[1]
        else:
            ys = map_accum(cell, reverse=reverse)(sequence)
        return ys if is_free else as_array(ys, x.shape[1])

    steps = x.steps if x.is_time(1) else None
    tie = None if call.tie is None else (call.tie, reverse)
    return lift_operator(
        call.trace, run, [x, *starts], [2] + [1] * len(starts), new_steps=steps, tie=tie
    )


def _are_alike(directions: list[int]) -> bool:
    return len(set(directions)) <= 1


@operator("Scan", scan_input_directions=_are_alike, scan_output_directions=_are_alike)
def _scan(
    call: NodeCall,
    *given: Any,
    body: onnx.GraphProto,
    num_scan_inputs: int,
    scan_input_directions: Integers = (0,),
    scan_output_directions: Integers = (0,),
) -> list[View]:
    """Import an ONNX Scan (a loop over a sequence) as a recurrent network.

    Each step gives its state and outputs as one vector, which is split afterwards.
    """
    starts, xs = given[: len(given) - num_scan_inputs], given[len(given) - num_scan_inputs :]
    count, reverse = call.trace.examples, bool(scan_input_directions[0])
    if call.trace.opset < 9 or (
        len(call.wanted) > len(starts) and scan_output_directions[0] != reverse
    ):
        raise UnsupportedGraph(
            "it must be of opset 9 or later, and give its outputs in the order of its inputs"
        )
    leading = [s.shape[:1] for s in starts] + [x.shape[1:2] for x in xs]
    if count > 1 and set(leading) != {(count,)}:
        raise UnsupportedGraph(MIXES_EXAMPLES)
    x = concat(
        call,
        *(move_entries(x, lambda a: a.reshape(len(a), count, -1).swapaxes(0, 1)) for x in xs),
        axis=2,
    )
    flat_starts = [move_entries(s, lambda a: a.reshape(count, -1)) for s in starts]
    result_shapes: list[Any] = []

    def cell(state: tuple[Wire, ...], item: Wire) -> Wires:
        def views(wire: Wire, shapes: list[tuple[int, ...]]) -> list[View]:
            return _cut(View(wire, np.arange(count * wire.shape[0]).reshape(count, -1)), shapes)

        held = [views(part, [s.shape])[0] for part, s in zip(state, starts, strict=True)]
        results = call.evaluate(body, held + views(item, [x.shape[1:] for x in xs]))
        result_shapes[:] = [result.shape for result in results]
        wires = tuple(_one_vector(call, result) for result in results)
        return wires[: len(starts)], shapes.concat(wires)

    def run(sequence: Wire, *first: Part) -> Wire:
        is_free = isinstance(sequence.type, Seq)
        scanned = scan(graph(cell), reverse=reverse)
        ys = scanned(tuple(map(as_wire, first)), sequence if is_free else as_sequence(sequence))[1]
        return ys if is_free else as_array(ys, x.shape[1])

    steps = x.steps if x.is_time(1) else None
    ys = lift_operator(call.trace, run, [x, *flat_starts], [2] + [1] * len(starts), new_steps=steps)
    parts = _cut(move_entries(ys, lambda ids: ids.swapaxes(0, 1)), result_shapes)
    lasts = [move_entries(part, lambda ids: ids[-(not reverse)]) for part in parts[: len(starts)]]
    return lasts + parts[len(starts) :]


def _cut(x: View, shapes: list[tuple[int, ...]]) -> list[View]:
    """Split the last axis of a tensor (… × examples × entries) into tensors of these shapes."""
    sizes = [np.prod(shape, dtype=int) // x.shape[-2] for shape in shapes]
    parts = np.split(x.ids, np.cumsum(sizes)[:-1], -1)
    return [replace(x, ids=p.reshape(p.shape[:-2] + s)) for p, s in zip(parts, shapes, strict=True)]


def _one_vector(call: NodeCall, x: Operand) -> Wire:
    """Return the tensor `x` as a traced value (a wire) that holds one flat vector per example."""
    count = call.trace.examples
    if not isinstance(x, View) or (count > 1 and x.shape[:1] != (count,)):
        raise UnsupportedGraph(MIXES_EXAMPLES)
    rows = move_entries(x, lambda ids: ids.reshape(count, -1))
    if np.any(rows.places()[0][:, 0] != np.arange(count)):
        raise UnsupportedGraph(MIXES_EXAMPLES)
    return lift_operator(call.trace, lambda wire: wire, [rows], [1]).wire
