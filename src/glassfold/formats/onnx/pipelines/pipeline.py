"""A converter's ONNX file as a model of a table, whose trees read the columns directly."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, final

import numpy as np
from onnx import ModelProto, TensorProto, helper

from glassfold.core.composition import frozen, identity
from glassfold.core.precision import DOUBLE
from glassfold.core.term import Network
from glassfold.core.types import Array
from glassfold.core.wiring import Wire, graph
from glassfold.errors import GlassfoldError
from glassfold.formats.folding import ModelInputs, Staircase, pull_back, sum_of_effects
from glassfold.formats.onnx.importing.ensembles import TREE_OPERATORS, read_ensemble
from glassfold.formats.onnx.importing.importer import Importer, explaining_refusals
from glassfold.formats.onnx.importing.inputs import sizes_of
from glassfold.formats.onnx.importing.labels import class_labels, is_classical
from glassfold.formats.onnx.importing.ops.classical import scores_of
from glassfold.formats.onnx.importing.protobuf import needed_nodes
from glassfold.formats.onnx.importing.views import reshape_wire
from glassfold.formats.onnx.pipelines.parts import part_of
from glassfold.formats.onnx.pipelines.preparation import OnnxPreparation
from glassfold.formats.onnx.runtime import declared_inputs, inputs_of
from glassfold.formats.shares import ColumnEffect
from glassfold.layers.shapes import concat
from glassfold.limits import COLUMNS, check_limit
from glassfold.ndarrays import Floats

Shapes = Mapping[str, tuple[int, ...]]  # of some tensors, for one row


def takes_rows(model: ModelProto) -> bool:
    """Tell whether this is a converter's file whose inputs are all columns of a table."""
    shapes = [*map(sizes_of, declared_inputs(model))]
    are_rows = all(s == [None] or (len(s) == 2 and s[1]) for s in shapes)
    return is_classical(model) and bool(shapes) and are_rows


@final
class OnnxPipeline:
    """An ONNX file in two parts: its `preparation` of single columns, and the model after that."""

    def __init__(self, model: ModelProto, name: str) -> None:
        for given in declared_inputs(model):
            given.type.tensor_type.shape.dim[0].dim_param = "rows"
        self.name, self.labels, self.output = name, class_labels(model), model.graph.output[0].name
        self.model = model = part_of(model, declared_inputs(model), [self.output])
        with explaining_refusals(name):
            check_limit(name, sum(given.size for given in inputs_of(model)), COLUMNS, "columns")
            self.preparation = OnnxPreparation(model)
            self._shapes = {n: x.shape[1:] for n, x in self.preparation.tensors.items()}
            nodes = needed_nodes(_part(model, self._shapes, self.output).graph)[0]
            readers = [node for node in nodes if self._shapes.keys() & node.inputs]
            readers *= all(node.kind in TREE_OPERATORS for node in readers)
            self._ensembles = [read_ensemble(node.attributes) for node in readers]
            places = _places(self._shapes)
            self._reads = [places[node.inputs[0]] for node in readers]
            pairs = zip(self._ensembles, self._reads, strict=True)
            self.forests = [ensemble.forest(len(read), DOUBLE) for ensemble, read in pairs]
        self._scores = [node.outputs[-1] for node in readers]
        self.head = (
            self._after_trees() if readers else self._imported(model, self._shapes, self.output)
        )

    def effects(self, columns: Mapping[int, tuple[str, Floats]]) -> list[ColumnEffect]:
        """Measure the features that come from these columns, given each one's name and numbers."""
        edges = [np.zeros(0)] * len(self.preparation.owners)
        for forest, read in zip(self.forests, self._reads, strict=True):
            for feature, cuts in forest.trees.edges.items():
                edges[read[feature]] = np.union1d(edges[read[feature]], cuts)
        with explaining_refusals(self.name):
            measure = functools.partial(
                self.preparation.effect, edges=edges if self.forests else None
            )
            return [measure(i, *column) for i, column in columns.items()]

    def front(self, inputs: ModelInputs, effects: Sequence[ColumnEffect]) -> Network:
        """Return the network from the table to what `head` takes: the sums of the trees if only
        they read the features, and otherwise the features."""
        owners = self.preparation.owners
        places = [np.flatnonzero(owners == i) for i in np.unique(owners)]
        if not self.forests:
            units, constant, spread = np.eye(len(owners)), np.zeros(len(owners)), []
            for effect, own in zip(effects, places, strict=True):
                if effect.cuts is not None and not len(effect.cuts):  # only lines
                    start = constant[own] = np.ravel(effect.rows)  # type: ignore[arg-type]
                    effect = effect._replace(
                        rows=None,
                        cuts=None,
                        blank=None if effect.blank is None else effect.blank - start,
                    )
                spread.append(effect.mapped(lambda y, own=own: y @ units[own]))  # type: ignore[misc]
            return sum_of_effects(inputs, spread, constant)
        sources, first = dict[int, Staircase](), inputs.features()
        for column, (effect, own) in enumerate(zip(effects, places, strict=True)):
            stairs = inputs.staircase(column, effect, np.full(len(own), np.nan))
            sources |= {
                at: stairs._replace(rows=rows)
                for at, rows in zip(own.tolist(), stairs.rows.T, strict=True)
            }
        size: int = first.cod.size  # type: ignore[union-attr]
        forests = [
            pull_back(forest, {i: sources[at] for i, at in enumerate(read)}, size, inputs.largest)
            for forest, read in zip(self.forests, self._reads, strict=True)
        ]
        if len(forests) == 1:
            return first >> forests[0]
        return first >> graph(lambda x: concat(tuple(f(x) for f in forests))).init(
            first.cod, dtype=DOUBLE
        )

    def _after_trees(self) -> Network:
        sizes = {name: (len(f.bias),) for name, f in zip(self._scores, self.forests, strict=True)}

        def output(sums: Wire) -> Wire:
            parts = zip(_split(sums, sizes), self._ensembles, strict=True)
            scores = [scores_of(part, ensemble, DOUBLE) for part, ensemble in parts]
            shapes = {name: each.shape for name, each in zip(sizes, scores, strict=True)}
            rest = self._imported(self.model, shapes, self.output)
            return rest(concat(tuple(scores)) if len(scores) > 1 else scores[0])

        dom = Array(sum(size for (size,) in sizes.values()))
        return frozen(graph(lambda sums: output(sums)).init(dom, dtype=DOUBLE))

    def unsquashed(self) -> Network | None:
        """Return `head` only as far as its one forest or its last linear layer, if it has such."""
        if self.forests:
            return identity(self.head.dom) if len(self.forests) == 1 else None
        model, last = _part(self.model, self._shapes, self.output), None
        for node in model.graph.node:
            is_bias = (
                last
                and last.op_type == "MatMul"
                and node.op_type == "Add"
                and last.output[0] in node.input
            )
            last = node if is_bias or node.op_type in ("MatMul", "LinearClassifier") else last
        if last is None:
            return None
        for given in last.attribute:
            if given.name == "post_transform":
                given.s = b"NONE"
        with contextlib.suppress(GlassfoldError):  # one score for two classes needs its transform
            return self._imported(model, self._shapes, last.output[-1])
        return None

    def _imported(self, model: ModelProto, shapes: Shapes, output: str) -> Network:
        """Import the nodes from these tensors to the output, as a network from vector to vector."""
        part, dom = _part(model, shapes, output), Array(sum(map(len, _places(shapes).values())))
        if all(node.op_type == "Identity" for node in part.graph.node):
            return identity(dom)
        net = Importer(part, self.name).read(0).net.astype(DOUBLE)
        if net.dom == dom and len(getattr(net.cod, "shape", ())) == 1:
            return net

        def flat(x: Wire) -> Wire:
            parts = _split(x, shapes)
            y: Any = net(parts if len(parts) > 1 else parts[0])
            return reshape_wire(y, y.type.size)

        return graph(lambda x: flat(x)).init(dom, dtype=DOUBLE)


def _places(shapes: Shapes) -> dict[str, list[int]]:
    """Return the places of each tensor's entries, once they are all in one vector."""
    ends = np.cumsum([0, *(np.prod(shape, dtype=int) for shape in shapes.values())])
    return {name: [*range(*ends[i : i + 2])] for i, name in enumerate(shapes)}


def _split(x: Wire, shapes: Shapes) -> tuple[Wire, ...]:
    parts = [x[places] for places in _places(shapes).values()] if len(shapes) > 1 else [x]
    return tuple(
        reshape_wire(part, *shape) for part, shape in zip(parts, shapes.values(), strict=True)
    )


def _part(model: ModelProto, shapes: Shapes, output: str) -> ModelProto:
    is_double = any(t.data_type == TensorProto.DOUBLE for t in model.graph.initializer)
    dtype = TensorProto.DOUBLE if is_double else TensorProto.FLOAT
    inputs = [helper.make_tensor_value_info(name, dtype, [None, *s]) for name, s in shapes.items()]
    return part_of(model, inputs, [output])
