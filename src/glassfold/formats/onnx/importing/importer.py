"""`gf.from_onnx`: the file's graph as a term.

The graph is evaluated with its free axes at one pair of sizes, and again at another. It is taken
to work at all sizes only if both give the same term.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, final

import numpy as np
import onnx
from onnx import ModelProto, helper, numpy_helper

from glassfold.core.combinators import Graph, chain
from glassfold.core.precision import DOUBLE, SINGLE, Float
from glassfold.core.term import Network
from glassfold.core.types import Seq, atoms
from glassfold.core.wiring import Wires, graph
from glassfold.errors import GlassfoldError, in_prose, raise_if_ours, whole_number
from glassfold.formats.onnx.importing.inputs import HINTS, Input, input_of, sizes_of
from glassfold.formats.onnx.importing.interpreter import evaluated, unsupported
from glassfold.formats.onnx.importing.opsets import violations
from glassfold.formats.onnx.importing.outputs import only_at, output_of
from glassfold.formats.onnx.importing.protobuf import needed_nodes
from glassfold.formats.onnx.importing.views import (
    MISFIT,
    MIXES_EXAMPLES,
    MIXES_STEPS,
    Refusal,
    World,
)
from glassfold.formats.onnx.runtime import declared_inputs
from glassfold.formats.sizes import check_size

OLDEST_OPSET, _NEWEST_OPSET = 7, onnx.defs.onnx_opset_version()
_EXAMPLES = 2, 3
# The first that fit: a table of positions may be short, and many strides need a long sequence.
_LENGTHS = (11, 19), (5, 7), (131, 259)


class Read(NamedTuple):
    net: Network
    inputs: list[Input]
    steps: int  # a length that the graph takes
    codes: dict[int, int]  # for each of the input's numbers that is looked up, among how many


@final
@dataclass(frozen=True)
class Importer:
    model: ModelProto
    name: str
    codes_as_numbers: bool = False  # whether an input of whole numbers is an Array, and no token
    ones: Sequence[str] = ()  # the inputs that are all 1, and so no inputs of the network
    keeps_lengths: bool = False  # whether tokens of another length than the file's always give NaN

    def at_axis(self, batch_axis: int | None, shape: Sequence[int] | None) -> Read:
        batch_axis = None if batch_axis is None else whole_number("batch_axis", batch_axis, least=0)
        shapes = map(sizes_of, declared_inputs(self.model))
        if batch_axis == 0 and shape is None and all(len(s) <= 1 and None not in s for s in shapes):
            return self._batched_or_whole()
        return self.read(batch_axis, shape)

    def as_it_fits(self) -> Read:
        """The inputs may turn out to have no batch axis."""
        declared = declared_inputs(self.model)
        shapes = [*map(sizes_of, declared)]
        if any(None in own[1:] for own in shapes):  # sequences
            return self.read(0)
        if shapes and all(own[:1] == [None] for own in shapes):
            try:
                return self.read(0)
            except GlassfoldError as error:
                if MISFIT not in str(error):  # else it may call its batch free, and need it to be 1
                    raise
        for given, own in zip(declared, shapes, strict=True):
            if own[:1] == [None]:
                given.type.tensor_type.shape.dim[0].dim_value = 1
        if any(len(own) == 1 and own[0] not in (None, 1) for own in shapes):  # a vector is no batch
            return self.read(None)
        return self._batched_or_whole()

    def _batched_or_whole(self) -> Read:
        with contextlib.suppress(GlassfoldError):
            return self.read(0)
        return self.read(None)

    def read(self, batch_axis: int | list[int] | None, shape: Sequence[int] | None = None) -> Read:
        """There may be a batch axis for each input."""
        try:
            found = self._at_any_size(self._inputs(batch_axis, shape))
        except Refusal as refusal:
            hint = next((f" {hint}" for cause, hint in HINTS.items() if cause in str(refusal)), "")
            raise GlassfoldError(f"Cannot import {self.name}: {refusal}.{hint}") from refusal
        except KeyError as error:
            problem = f"it uses {error} without defining it"
            raise GlassfoldError(f"{self.name} is damaged: {problem}.") from error
        except (ValueError, TypeError, IndexError, AttributeError, MemoryError) as error:
            raise_if_ours(error)
            raise GlassfoldError(
                f"{self.name} is damaged: its parts do not fit together."
            ) from error
        check_size(found.net, self.name)
        return found

    @property
    def _opset(self) -> int:
        standard = {o.version for o in self.model.opset_import if o.domain in ("", "ai.onnx")}
        if len(standard) > 1:
            raise Refusal(f"it declares several opsets, {in_prose(map(str, sorted(standard)))}")
        return max(standard, default=OLDEST_OPSET)

    def _inputs(self, axis: int | list[int] | None, shape: Sequence[int] | None) -> list[Input]:
        declared, body, opset = declared_inputs(self.model), self.model.graph, self._opset
        if missing := sorted(set(unsupported(body, {given.name for given in declared}))):
            raise Refusal(f"these are not supported: {'; '.join(missing)}")
        if not OLDEST_OPSET <= opset <= _NEWEST_OPSET:
            raise Refusal(f"its opset is {opset}, and not from {OLDEST_OPSET} to {_NEWEST_OPSET}")
        if undefined := sorted(set(violations(body, opset))):
            raise Refusal(f"these are not supported: {'; '.join(undefined)}")
        if not declared or (shape is not None and len(declared) > 1):
            raise Refusal("a shape needs a file with one input" if declared else "it has no input")
        axes = axis if isinstance(axis, list) else [axis] * len(declared)
        pairs = zip(declared, axes, strict=True)
        return [input_of(given, body, own, shape, self.codes_as_numbers) for given, own in pairs]

    def _at_any_size(self, inputs: list[Input]) -> Read:
        has_lengths = any(None in given.shape for given in inputs)
        trials = 1 + (has_lengths or any(given.examples is None for given in inputs))
        stored = {t.name: numpy_helper.to_array(t) for t in self.model.graph.initializer}
        refusals = []
        for lengths in _LENGTHS:
            try:
                sizes = [*zip(_EXAMPLES, lengths, strict=True)][:trials]
                first, *others = (self._term(inputs, stored, *pair) for pair in sizes)
            except Refusal as refusal:
                refusals.append(refusal)
                if has_lengths and (MISFIT in str(refusal) or "wider" in str(refusal)):
                    continue
                break
            if others and first.net != others[0].net:
                raise Refusal(f"it depends on the size of a free axis. {HINTS[MIXES_STEPS][:-1]}")
            return first
        raise refusals[0]

    def _precision(self, inputs: list[Input]) -> list[Float]:
        """That of the network, and any other that the file may convert to."""
        kinds = [given.dtype for given in inputs if np.dtype(given.dtype).kind == "f"]
        stored = [
            helper.tensor_dtype_to_np_dtype(t.data_type) for t in self.model.graph.initializer
        ]
        if any(kind == np.float16 for kind in kinds or stored):
            raise Refusal("it computes in float16")
        if self.model.producer_name == "glassfold":  # its columns and predictions are float64
            return [SINGLE, DOUBLE]
        return [DOUBLE if any(kind == DOUBLE for kind in kinds or stored) else SINGLE]

    def _tables(self, stored: dict[str, np.ndarray]) -> list[tuple[np.ndarray, bool]]:
        nodes = needed_nodes(self.model.graph)[0]
        held = {n.outputs[0]: n.attributes.get("value") for n in nodes if n.kind == "Constant"}
        arrays = stored | {k: numpy_helper.to_array(t) for k, t in held.items() if t is not None}
        looked_up = {node.inputs[0] for node in nodes if node.kind == "Gather"}
        matrices = {name: np.squeeze(a) for name, a in arrays.items() if a.dtype.kind == "f"}
        return [(a, name in looked_up) for name, a in matrices.items() if a.ndim == 2 and a.size]

    def _term(
        self, inputs: list[Input], stored: dict[str, np.ndarray], examples: int, steps: int
    ) -> Read:
        sizes = {given.examples for given in inputs} - {None} or {examples}
        if len(sizes) > 1:
            raise Refusal(f"its inputs differ in their batch sizes. {HINTS[MIXES_EXAMPLES][:-1]}")
        is_time_free, floats = any(None in given.shape for given in inputs), self._precision(inputs)
        tables = self._tables(stored) if is_time_free else []
        world = World(sizes.pop() or 1, is_time_free, floats[0], self._opset, floats, tables)
        real, codes = [given for given in inputs if given.name not in self.ones], dict[int, int]()

        def wiring(given: Any) -> Wires:
            wires = given if len(real) > 1 else (given,)
            known = {i.name: np.ones_like(i.numbered(world, steps), i.dtype) for i in inputs}
            views = {
                i.name: i.view(world, wire, steps) for i, wire in zip(real, wires, strict=True)
            }
            ys = evaluated(self.model.graph, world, stored | known | views)
            firsts = np.cumsum([0, *(getattr(wire.type, "size", 0) for wire in wires)]).tolist()
            for wire, entry, count in world.codes:
                if wire.tape is wires[0].tape and wire.number < len(wires):
                    codes[firsts[wire.number] + entry] = count
            results = tuple(output_of(world, y, inputs[0].batch_axis) for y in ys)
            for own, wire in zip(real, wires, strict=True):
                if self.keeps_lengths and isinstance(wire.type, Seq) and None not in own.shape:
                    results = tuple(only_at(own.shape[0] or 0, wire, y) for y in results)
            return results if len(results) > 1 else results[0]

        dom = tuple(given.type() for given in real)
        whole = graph(lambda given: wiring(given))
        net = _straightened(whole.init(dom if len(dom) > 1 else dom[0], dtype=world.dtype))
        names = tuple(given.name for given in real)
        is_named = isinstance(net, Graph) and names not in (("input",), _numbered(net))
        return Read(replace(net, inputs=names) if is_named else net, inputs, steps, codes)  # type: ignore[call-arg]


def _numbered(net: Network) -> tuple[str, ...]:
    return tuple(f"input_{i}" for i, _ in enumerate(atoms(net.dom)))


def _straightened(net: Network) -> Network:
    """A graph in which each box feeds only the next is a chain, which can be sliced."""
    if not isinstance(net, Graph) or isinstance(net.dom, tuple) or net.result != len(net.steps):
        return net
    if any(
        step != (i, i) or isinstance(net.boxes[i].cod, tuple) for i, step in enumerate(net.steps)
    ):
        return net
    return chain(*net.boxes, dom=net.dom)
