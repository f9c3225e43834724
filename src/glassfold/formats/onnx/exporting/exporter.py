"""Exports a network to ONNX by tracing it: each layer adds nodes instead of computing numbers."""

from collections.abc import Callable
from dataclasses import replace
from typing import assert_never, cast

import jax
import numpy as np
import onnx
from safetensors import SafetensorError

from glassfold.core.combinators import (
    Chain,
    Combinator,
    Frozen,
    Graph,
    Map,
    Named,
    Parallel,
    Scan,
    TreeFold,
    Unfold,
)
from glassfold.core.primitives.families import Primitive
from glassfold.core.primitives.forest import Forest
from glassfold.core.primitives.nonlinear import check_no_code
from glassfold.core.primitives.weighted import precision_of
from glassfold.core.recursion import nodes
from glassfold.core.term import Network
from glassfold.core.types import (
    Array,
    Mismatch,
    Seq,
    Token,
    Tree,
    Type,
    atoms,
    map_atoms,
    split_context,
    with_context,
)
from glassfold.core.values import Padded, TreeValue, Value
from glassfold.core.wiring import graph
from glassfold.decoding.parts import one_step, parts_of
from glassfold.errors import MALFORMED, GlassfoldError, whole_number
from glassfold.formats.onnx.exporting import kept
from glassfold.formats.onnx.exporting.builder import OnnxBuilder
from glassfold.formats.onnx.exporting.rules import export_pooling, export_primitive
from glassfold.formats.onnx.exporting.tensors import BOOL, DOUBLE, WHOLE, OnnxTensor
from glassfold.layers.activations import softmax
from glassfold.layers.encoder_decoder import END


def export_network(
    net: Network,
    *,
    lengths: bool = False,
    greedy: int | None = None,
    prepare: Callable[[OnnxBuilder], Value] | None = None,
    classifies: bool = False,
    origin: float | None = None,
    metadata: dict[str, str] | None = None,
) -> bytes:
    """Return the bytes of the ONNX file for a network.

    `prepare`, if given, declares the file's inputs and adds the nodes that preprocess them. With
    `classifies`, the outputs are logits and probabilities. With `origin`, the output is a
    regression's prediction, to which the offset `origin` is added.
    """
    check_no_code(net, "export", "an ONNX file")
    # A number that was rounded to float32 could cross one of a forest's cuts.
    has_forest = any(isinstance(node, Forest) for _, node in nodes(net))
    g = OnnxBuilder(is_double=has_forest and precision_of(net) == np.float64)
    net = net.astype(g.floats(0).dtype)
    dom = net.dom if greedy is None else parts_of(net).encoder.dom
    if prepare is None and isinstance(net, Graph) and net.inputs:
        names = iter(net.inputs)
        x = map_atoms(lambda atom: _declare_inputs(g, atom, next(names), (), lengths), dom)
    else:
        x = prepare(g) if prepare else _declare_inputs(g, dom, "input", (), lengths)
    if not g.inputs:
        raise GlassfoldError(
            "This network has no input, so it cannot be exported. An ONNX file must have at least "
            "one."
        )
    rows = g.Shape(g.inputs[0], end=1)
    steps = None if greedy is None else whole_number("greedy", greedy)
    y = emit(g, net, x, rows) if steps is None else _greedy(g, net, x, rows, steps)
    if classifies:
        outputs = {"logits": y, "probabilities": OnnxTensor(g.Softmax(y), y.tail)}
    elif origin is not None:
        whole = g.Add(g.Cast(y, to=DOUBLE), np.float64(origin))
        outputs = {"prediction": OnnxTensor(whole, y.tail, DOUBLE)}
    else:
        outputs = _name_outputs(g, y, "output", lengths)
    options = {
        "lengths": bool(lengths),
        "greedy": steps,
        "classifies": classifies,
        "origin": origin,
    }
    term = {} if prepare else {kept.KEY: kept.store(net, g.constants, options)}
    return g.file(outputs, (metadata or {}) | term)


def restore_network(model: onnx.ModelProto) -> Network | None:
    """Return the network that export stored in an ONNX file's metadata.

    Return None if there is none, or if the file's graph has been edited since.
    """
    if not (texts := [entry.value for entry in model.metadata_props if entry.key == kept.KEY]):
        return None
    try:
        constants = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
        net, options = kept.restore(texts[0], constants)
        again = onnx.load_model_from_string(export_network(net, **options))
    except (*MALFORMED, GlassfoldError, Mismatch, RecursionError, SafetensorError):
        return None
    if (again.graph, again.opset_import) != (model.graph, model.opset_import) or model.functions:
        return None
    if options["classifies"]:
        return (net >> graph(lambda logits: (logits, softmax()(logits)))).init()
    return (net >> graph(lambda y: y + options["origin"])).init() if options["origin"] else net


def _declare_inputs(
    g: OnnxBuilder, type_: Type, name: str, axes: tuple[str, ...], lengths: bool
) -> Value:
    """Declare the ONNX inputs that hold a value of this type.

    `axes` names the axes of the sequences or trees that the value is nested in.
    """
    if isinstance(type_, tuple):
        return tuple(
            _declare_inputs(g, part, f"{name}_{i}", axes, lengths) for i, part in enumerate(type_)
        )
    if isinstance(type_, Array | Token):
        if isinstance(type_, Array):
            return g.input(name, axes + type_.shape)
        return g.input(name, axes, WHOLE)
    inner = (*axes, f"{name}_{'time' if isinstance(type_, Seq) else 'nodes'}")
    is_nested = isinstance(type_.item, Seq | Tree)
    values = _declare_inputs(g, type_.item, name + "_item" * is_nested, inner, lengths)
    children = [g.input(f"{name}_children", (*inner, 2), WHOLE)] if isinstance(type_, Tree) else []
    sizes = g.input(f"{name}_lengths", axes, WHOLE) if lengths else None
    container = TreeValue(values, children[0], sizes) if children else Padded(values, sizes)
    live = container.lengths and _live_at(g, container, len(axes))
    return replace(container, values=g.select(live, values))  # the padding may hold anything


def _live_at(g: OnnxBuilder, x: Padded | TreeValue, depth: int) -> OnnxTensor:
    """Return a mask of the items that are not padding, in a sequence or tree at this depth."""
    leaf = jax.tree.leaves(x.values)[0]
    time = g.count_up_to(g.Shape(leaf, start=depth + 1, end=depth + 2))
    return OnnxTensor(
        g.Less(time, g.Unsqueeze(x.lengths, [depth + 1])), leaf.tail[: depth + 1], BOOL
    )


def _name_outputs(
    g: OnnxBuilder, y: Value, name: str, lengths: bool, depth: int = 1
) -> dict[str, OnnxTensor]:
    """Return the tensors that make up the network's output `y`, by their ONNX output names."""
    if isinstance(y, tuple):
        parts = (_name_outputs(g, part, f"{name}_{i}", lengths, depth) for i, part in enumerate(y))
        return {key: tensor for part in parts for key, tensor in part.items()}
    if isinstance(y, OnnxTensor):
        return {name: y}
    is_nested = isinstance(y.values, Padded | TreeValue)
    outputs = _name_outputs(g, y.values, name + "_item" * is_nested, lengths, depth + 1)
    if y.lengths is None or lengths:
        return outputs if y.lengths is None else outputs | {f"{name}_lengths": y.lengths}
    length = g.ReduceMax(g.Reshape(y.lengths, [-1]))  # every row has this one
    return {key: replace(t, name=g.Slice(t, [0], length, [depth])) for key, t in outputs.items()}


def emit(g: OnnxBuilder, net: Network, x: Value, rows: str) -> Value:
    """Add the ONNX nodes that apply a network to `x`, and return their output.

    `rows` is the name of a tensor that holds the batch size.
    """
    node = cast(Primitive | Combinator, net)
    match node:
        case Primitive():
            return export_primitive(g, node, x, rows)
        case Named():
            return export_pooling(g, node.body.layers, x) or emit(g, node.body, x, rows)
        case Frozen():
            return emit(g, node.body, x, rows)
        case Chain():
            for layer in node.links:
                x = emit(g, layer, x, rows)
            return x
        case Parallel():
            return tuple(emit(g, lane, x[i], rows) for i, lane in enumerate(node.lanes))
        case Graph():
            wires = list(atoms(x))
            for box, pattern in node.steps:
                wires += atoms(
                    emit(g, node.boxes[box], map_atoms(wires.__getitem__, pattern), rows)
                )
            return map_atoms(wires.__getitem__, node.result)
        case Map():
            container, context = split_context(x)
            return replace(container, values=_map_items(g, node.each, container, context, rows))
        case Scan():
            return _scan(g, node, x, rows)
        case Unfold():
            start, context = (x[0], x[1:]) if node.has_context else (x, ())
            body = OnnxBuilder(g)
            seed, output = emit(
                body, node.step, with_context(body.inputs_like(start), context), rows
            )
            return _loop(g, body, [node.length, ""], start, seed, output)
        case TreeFold():
            return _tree_fold(g, node, x, rows)
        case _:
            assert_never(node)


def _map_items(
    g: OnnxBuilder,
    net: Network,
    container: Padded | TreeValue,
    context: tuple[Value, ...],
    rows: str,
) -> Value:
    """Add nodes that apply a network to each item of a sequence or tree, as one large batch."""
    places = g.capacity(container)
    inner_rows = g.Mul(rows, places)

    def reshape(
        t: OnnxTensor, head: list[str], drop: int, axes: tuple[str, ...] = ()
    ) -> OnnxTensor:
        shape = g.Concat(*head, g.Shape(t, start=drop), axis=0)
        return OnnxTensor(g.Reshape(t, shape), axes + t.tail[drop - 1 :], t.dtype)

    if context:
        owners = g.Div(g.count_up_to(inner_rows), places)
        context = jax.tree.map(lambda t: replace(t, name=g.Gather(t, owners)), context)
    items = jax.tree.map(lambda t: reshape(t, [inner_rows], 2), container.values)
    y = emit(g, net, with_context(items, context), inner_rows)
    parted = jax.tree.map(lambda t: reshape(t, [rows, places], 1, ("time",)), y)
    return g.select(g.live(container), parted)


def _add_loop_node(
    g: OnnxBuilder,
    kind: str,
    inputs: list[object],
    state: Value,
    output: Value,
    **attributes: object,
) -> Value:
    """Add an ONNX Scan or Loop, and return its last state and its outputs, batch axis first."""
    last, stacked = jax.tree.map(lambda t: replace(t, name=g.fresh(kind)), (state, output))
    g.node(kind, inputs, [t.name for t in jax.tree.leaves((last, stacked))], **attributes)
    return last, jax.tree.map(
        lambda t: OnnxTensor(
            g.swap_first_axes(t.name, len(t.tail) + 2), ("time", *t.tail), t.dtype
        ),
        stacked,
    )


def _scan(g: OnnxBuilder, node: Scan, x: Value, rows: str) -> Value:
    start, sequence, *context = x
    body, steps = OnnxBuilder(g), (sequence.values, g.live(sequence))
    state, (item, real) = body.inputs_like(start), body.inputs_like(steps, drop=1)
    new_state, output = emit(body, node.cell, (state, with_context(item, tuple(context))), rows)
    results = body.select(real, new_state, state), body.select(real, output)
    scanned = [g.swap_first_axes(t.name, len(t.tail) + 1) for t in jax.tree.leaves(steps)]
    last, outputs = _add_loop_node(
        g,
        "Scan",
        [*jax.tree.leaves(start), *scanned],
        *results,
        body=body.body(jax.tree.leaves(results)),
        num_scan_inputs=len(scanned),
        scan_input_directions=[int(node.reverse)] * len(scanned),
        scan_output_directions=[int(node.reverse)] * len(jax.tree.leaves(output)),
    )
    return last, Padded(outputs, sequence.lengths)


def _loop(
    g: OnnxBuilder,
    body: OnnxBuilder,
    limits: list[object],
    start: Value,
    state: Value,
    output: Value,
    go_on: str | None = None,
) -> Value:
    steps = body.body(jax.tree.leaves((state, output)), is_loop=True, go_on=go_on)
    last, outputs = _add_loop_node(
        g, "Loop", [*limits, *jax.tree.leaves(start)], state, output, body=steps
    )
    return last, Padded(outputs)


def _tree_fold(g: OnnxBuilder, node: TreeFold, x: Value, rows: str) -> Value:
    """Export a recursive network over a tree, as a loop that merges children from the leaves up."""
    tree, context = split_context(x)
    start, body = _map_items(g, node.leaf, tree, context, rows), OnnxBuilder(g)
    states, row = body.inputs_like(start), g.Unsqueeze(g.count_up_to(rows), [1])
    children = body.Gather(tree.children, body.step, axis=1)

    def at(place: str) -> str:
        return body.Concat(row, body.Expand(place, body.Shape(row)), axis=1)

    def read(places: str) -> Value:
        return jax.tree.map(
            lambda t: OnnxTensor(body.GatherND(t, places), t.tail[1:], t.dtype), states
        )

    # Padding may name any child, so each is kept inside the tree.
    sides = (
        body.Min(body.Max(body.Slice(children, [i], [i + 1], [1]), 0), body.step) for i in (0, 1)
    )
    joined = emit(body, node.node, (*(read(at(side)) for side in sides), *context), rows)
    is_inner = OnnxTensor(body.GreaterOrEqual(body.Gather(children, 0, axis=1), 0), (), BOOL)
    here = at(body.step)
    new = body.select(is_inner, joined, read(here))
    written = jax.tree.map(lambda t, n: replace(t, name=body.ScatterND(t, here, n)), states, new)
    last, _ = _loop(g, body, [g.Squeeze(g.capacity(tree)), ""], start, written, ())
    return replace(tree, values=g.select(g.live(tree), last))


def _greedy(g: OnnxBuilder, net: Network, source: Value, rows: str, steps: int) -> Value:
    """Export greedy decoding: a loop that picks the likeliest token until every sequence ends.

    A sequence that ends early is padded with 0.
    """
    first, context = emit(g, parts_of(net).encoder, source, rows)
    start = (
        first,
        OnnxTensor(g.Expand(END, rows), (), WHOLE),
        OnnxTensor(g.Expand(False, rows), (), BOOL),
    )
    body = OnnxBuilder(g)
    state, last, ended = body.inputs_like(start)
    state, chances = emit(body, one_step(net), (state, last, context), rows)
    token = replace(last, name=body.Where(ended, END, body.ArgMax(chances, axis=1, keepdims=0)))
    go_on = body.Greater(body.ReduceMax(token, keepdims=0), END)
    ended = replace(ended, name=body.Equal(token, END))
    return _loop(g, body, [steps, True], start, (state, token, ended), token, go_on)[1]
