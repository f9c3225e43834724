"""The driver of `gf.from_onnx`, which checks an ONNX graph and traces it into a network.

The graph is traced twice, with different batch sizes and sequence lengths. It is taken to work at
all sizes only if both traces give the same network.
"""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, final

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, helper, numpy_helper

from glassfold.core.combinators import Graph, chain
from glassfold.core.precision import DOUBLE, SINGLE, Float
from glassfold.core.term import Network
from glassfold.core.types import Seq, atoms
from glassfold.core.wiring import Wires, graph
from glassfold.errors import GlassfoldError, in_prose, raise_if_ours, whole_number
from glassfold.formats.onnx.importing.inputs import HINTS, GraphInput, input_of, sizes_of
from glassfold.formats.onnx.importing.interpreter import evaluate_graph, find_unsupported
from glassfold.formats.onnx.importing.labels import is_classical
from glassfold.formats.onnx.importing.modules import (
    Origin,
    has_named_modules,
    nest_modules,
    origin_of,
)
from glassfold.formats.onnx.importing.opsets import find_violations
from glassfold.formats.onnx.importing.outputs import nan_unless_length, output_of
from glassfold.formats.onnx.importing.protobuf import OnnxNode, needed_nodes
from glassfold.formats.onnx.importing.views import (
    MISFIT,
    MIXES_EXAMPLES,
    MIXES_STEPS,
    TraceContext,
    UnsupportedGraph,
)
from glassfold.formats.onnx.runtime import declared_inputs
from glassfold.formats.sizes import check_size

OLDEST_OPSET, _NEWEST_OPSET = 7, onnx.defs.onnx_opset_version()
_EXAMPLES = 2, 3
# Pairs of trial lengths, of which the first that fits is used. A table of positions may be short,
# and many strides need a long sequence.
_LENGTHS = (11, 19), (5, 7), (131, 259)


class ImportedGraph(NamedTuple):
    """An imported network, with what is needed to check it against its source."""

    net: Network
    inputs: list[GraphInput]
    steps: int  # a length that the graph takes
    codes: dict[int, int]  # for each input entry that is looked up, the rows of its table


@final
@dataclass(frozen=True)
class Importer:
    """Converts one ONNX model to a network, and holds the options for doing so."""

    model: ModelProto
    name: str
    codes_as_numbers: bool = False  # whether an input of whole numbers is an Array, and no token
    ones: Sequence[str] = ()  # the inputs that are all 1, and so no inputs of the network
    keeps_lengths: bool = False  # whether tokens of another length than the file's always give NaN
    exact_indices: bool = False  # whether a number becomes an index by a jump, and not by a ramp
    keeps_modules: bool = False  # whether each of PyTorch's modules becomes a part, by its name

    def read_at_axis(self, batch_axis: int | None, shape: Sequence[int] | None) -> ImportedGraph:
        """Import the graph, with the batch on this axis of every input."""
        batch_axis = None if batch_axis is None else whole_number("batch_axis", batch_axis, least=0)
        shapes = map(sizes_of, declared_inputs(self.model))
        if batch_axis == 0 and shape is None and all(len(s) <= 1 and None not in s for s in shapes):
            return self._read_batched_or_not()
        return self.read(batch_axis, shape)

    def read_inferring_batch(self) -> ImportedGraph:
        """Import the graph, and work out whether its inputs have a batch axis."""
        declared = declared_inputs(self.model)
        shapes = [*map(sizes_of, declared)]
        if any(None in sizes[1:] for sizes in shapes):  # sequences
            return self.read(0)
        if shapes and all(sizes[:1] == [None] for sizes in shapes):
            try:
                return self.read(0)
            except GlassfoldError as error:
                if MISFIT not in str(error):  # a free batch axis may in fact have to be 1
                    raise
        for given, sizes in zip(declared, shapes, strict=True):
            if sizes[:1] == [None]:
                given.type.tensor_type.shape.dim[0].dim_value = 1
        if any(
            len(sizes) == 1 and sizes[0] not in (None, 1) for sizes in shapes
        ):  # a vector is no batch
            return self.read(None)
        return self._read_batched_or_not()

    def _read_batched_or_not(self) -> ImportedGraph:
        with contextlib.suppress(GlassfoldError):
            return self.read(0)
        return self.read(None)

    def read(
        self, batch_axis: int | list[int] | None, shape: Sequence[int] | None = None
    ) -> ImportedGraph:
        """Import the ONNX graph as a network.

        `batch_axis` is the batch axis of all inputs, a list with one for each input, or None if
        they have none.
        """
        with explaining_refusals(self.name):
            imported = self._trace_at_any_size(self._inputs(batch_axis, shape))
        check_size(imported.net, self.name)
        return imported

    @property
    def _opset(self) -> int:
        standard = {o.version for o in self.model.opset_import if o.domain in ("", "ai.onnx")}
        if len(standard) > 1:
            raise UnsupportedGraph(
                f"it declares several opsets, {in_prose(map(str, sorted(standard)))}"
            )
        return max(standard, default=OLDEST_OPSET)

    def _inputs(
        self, axis: int | list[int] | None, shape: Sequence[int] | None
    ) -> list[GraphInput]:
        """Check that the graph's opset and operators are supported, and describe its inputs."""
        declared, body, opset = declared_inputs(self.model), self.model.graph, self._opset
        if words := [
            i.name for i in declared if i.type.tensor_type.elem_type == TensorProto.STRING
        ]:
            raise UnsupportedGraph(
                f"its input {words[0]!r} is text, and a network takes only numbers. Import it with "
                "the data and its target, as a model of a table"
            )
        if missing := sorted(set(find_unsupported(body, {given.name for given in declared}))):
            raise UnsupportedGraph(f"these are not supported: {'; '.join(missing)}")
        if not OLDEST_OPSET <= opset <= _NEWEST_OPSET:
            raise UnsupportedGraph(
                f"its opset is {opset}, and not from {OLDEST_OPSET} to {_NEWEST_OPSET}"
            )
        if undefined := sorted(set(find_violations(body, opset))):
            raise UnsupportedGraph(f"these are not supported: {'; '.join(undefined)}")
        if not declared or (shape is not None and len(declared) > 1):
            raise UnsupportedGraph(
                "a shape needs a file with one input" if declared else "it has no input"
            )
        axes = axis if isinstance(axis, list) else [axis] * len(declared)
        pairs = zip(declared, axes, strict=True)
        as_numbers = self.codes_as_numbers or is_classical(self.model)
        return [input_of(given, body, batch_axis, shape, as_numbers) for given, batch_axis in pairs]

    def _trace_at_any_size(self, inputs: list[GraphInput]) -> ImportedGraph:
        """Trace the ONNX graph into a network that works at any batch size and sequence length.

        The graph is traced at two sizes, and is refused if the two networks differ.
        """
        has_lengths = any(None in given.shape for given in inputs)
        trials = 1 + (has_lengths or any(given.examples is None for given in inputs))
        stored = {t.name: numpy_helper.to_array(t) for t in self.model.graph.initializer}
        refusals, copies = [], dict[Hashable, Any]()
        for lengths in _LENGTHS:
            try:
                sizes = [*zip(_EXAMPLES, lengths, strict=True)][:trials]
                first, *others = (self._trace(inputs, stored, copies, *pair) for pair in sizes)
            except UnsupportedGraph as refusal:
                refusals.append(refusal)
                if has_lengths and (MISFIT in str(refusal) or "wider" in str(refusal)):
                    continue
                break
            if others and first.net != others[0].net:
                raise UnsupportedGraph(
                    f"it depends on the size of a free axis. {HINTS[MIXES_STEPS][:-1]}"
                )
            return first
        raise refusals[0]

    def _precision(self, inputs: list[GraphInput]) -> list[Float]:
        """Return the network's float type, then any other that the ONNX graph may cast to."""
        kinds = [given.dtype for given in inputs if np.dtype(given.dtype).kind == "f"]
        stored = [
            helper.tensor_dtype_to_np_dtype(t.data_type) for t in self.model.graph.initializer
        ]
        if any(kind == np.float16 for kind in kinds or stored):
            raise UnsupportedGraph("it computes in float16")
        if self.model.producer_name == "glassfold":  # its columns and predictions are float64
            names = {each.name for node in self.model.graph.node for each in node.attribute}
            return [DOUBLE, SINGLE] if "nodes_values_as_tensor" in names else [SINGLE, DOUBLE]
        return [DOUBLE if any(kind == DOUBLE for kind in kinds or stored) else SINGLE]

    def _constant_matrices(self, stored: dict[str, np.ndarray]) -> list[tuple[np.ndarray, bool]]:
        """Return the file's constant matrices, each with whether a Gather looks rows up in it."""
        nodes = needed_nodes(self.model.graph)[0]
        held = {n.outputs[0]: n.attributes.get("value") for n in nodes if n.kind == "Constant"}
        arrays = stored | {k: numpy_helper.to_array(t) for k, t in held.items() if t is not None}
        gathered = {node.inputs[0] for node in nodes if node.kind == "Gather"}
        matrices = {name: np.squeeze(a) for name, a in arrays.items() if a.dtype.kind == "f"}
        return [(a, name in gathered) for name, a in matrices.items() if a.ndim == 2 and a.size]

    def _trace(
        self,
        inputs: list[GraphInput],
        stored: dict[str, np.ndarray],
        copies: dict[Hashable, Any],
        examples: int,
        steps: int,
    ) -> ImportedGraph:
        """Trace the graph into a network, with batch size `examples` and length `steps`."""
        sizes = {given.examples for given in inputs} - {None} or {examples}
        if len(sizes) > 1:
            raise UnsupportedGraph(
                f"its inputs differ in their batch sizes. {HINTS[MIXES_EXAMPLES][:-1]}"
            )
        is_time_free, floats = any(None in given.shape for given in inputs), self._precision(inputs)
        tables = self._constant_matrices(stored) if is_time_free else []
        trace = TraceContext(
            sizes.pop() or 1,
            is_time_free,
            floats[0],
            self._opset,
            floats,
            tables,
            self.exact_indices,
            copies,
        )
        real, codes = [given for given in inputs if given.name not in self.ones], dict[int, int]()
        origins = list[Origin]()

        def wiring(given: Any) -> Wires:
            wires = given if len(real) > 1 else (given,)
            known = {i.name: np.ones_like(i.entry_ids(trace, steps), i.dtype) for i in inputs}
            views = {
                i.name: i.view(trace, wire, steps) for i, wire in zip(real, wires, strict=True)
            }

            def note_origin(node: OnnxNode) -> None:
                if self.keeps_modules and (count := len(wires[0].tape.steps) - len(origins)):
                    origins.extend([origin_of(node)] * count)

            ys = evaluate_graph(self.model.graph, trace, stored | known | views, note_origin)
            firsts = np.cumsum([0, *(getattr(wire.type, "size", 0) for wire in wires)]).tolist()
            for wire, entry, count in trace.codes:
                if wire.tape is wires[0].tape and wire.number < len(wires):
                    codes[firsts[wire.number] + entry] = count
            results = tuple(output_of(trace, y, inputs[0].batch_axis) for y in ys)
            for spec, wire in zip(real, wires, strict=True):
                if self.keeps_lengths and isinstance(wire.type, Seq) and None not in spec.shape:
                    results = tuple(nan_unless_length(spec.shape[0] or 0, wire, y) for y in results)
            return results if len(results) > 1 else results[0]

        dom = tuple(given.type() for given in real)
        whole = graph(lambda given: wiring(given))
        net = whole.init(dom if len(dom) > 1 else dom[0], dtype=trace.dtype)
        is_nested = isinstance(net, Graph) and has_named_modules(origins)
        net = nest_modules(net, origins) if is_nested else _simplify_to_chain(net)  # type: ignore[arg-type]
        names = tuple(given.name for given in real)
        is_named = isinstance(net, Graph) and names not in (("input",), _default_input_names(net))
        return ImportedGraph(replace(net, inputs=names) if is_named else net, inputs, steps, codes)  # type: ignore[call-arg]


@contextlib.contextmanager
def explaining_refusals(name: str) -> Iterator[None]:
    """Turn what goes wrong in reading the graph of the file `name` into an error for the user."""
    try:
        yield
    except UnsupportedGraph as refusal:
        hint = next((f" {hint}" for cause, hint in HINTS.items() if cause in str(refusal)), "")
        raise GlassfoldError(f"Cannot import {name}: {refusal}.{hint}") from refusal
    except KeyError as error:
        problem = f"the graph uses {error} without defining it"
        raise GlassfoldError(f"{name} is damaged: {problem}.") from error
    except (ValueError, TypeError, IndexError, AttributeError, MemoryError) as error:
        raise_if_ours(error)
        raise GlassfoldError(
            f"{name} is damaged: the file's parts do not fit together as a valid ONNX "
            "graph. Export it again."
        ) from error


def _default_input_names(net: Network) -> tuple[str, ...]:
    return tuple(f"input_{i}" for i, _ in enumerate(atoms(net.dom)))


def _simplify_to_chain(net: Network) -> Network:
    """Turn a graph whose layers each feed only the next into a chain, which can be sliced."""
    if not isinstance(net, Graph) or isinstance(net.dom, tuple) or net.result != len(net.steps):
        return net
    if any(
        step != (i, i) or isinstance(net.boxes[i].cod, tuple) for i, step in enumerate(net.steps)
    ):
        return net
    return chain(*net.boxes, dom=net.dom)
