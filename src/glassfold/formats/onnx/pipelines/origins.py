"""Finds which input column each value in a graph comes from, up to where columns are combined."""

from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from glassfold.core.precision import SINGLE
from glassfold.formats.onnx.importing import interpreter  # noqa: F401  (it registers the rules)
from glassfold.formats.onnx.importing.ensembles import TREE_OPERATORS
from glassfold.formats.onnx.importing.folding import BY_REFERENCE
from glassfold.formats.onnx.importing.masks import ENTRYWISE
from glassfold.formats.onnx.importing.operators import OPERATORS, NodeCall
from glassfold.formats.onnx.importing.protobuf import OnnxNode, needed_nodes
from glassfold.formats.onnx.importing.views import TraceContext
from glassfold.formats.onnx.pipelines.parts import part_of, runner_of
from glassfold.formats.onnx.runtime import declared_inputs, inputs_of
from glassfold.ndarrays import Ints

_MODELS = {"MatMul", "Gemm", "LinearClassifier", "LinearRegressor"}
_ENCODERS = {"OneHotEncoder", "LabelEncoder", "CategoryMapper"}
_MOVES = {"ArrayFeatureExtractor", "Gather", "Slice", "Split", "Identity"}
_MOVES |= {"Reshape", "Flatten", "Squeeze", "Unsqueeze"}
_KEEP_VALUES = {"Cast", "Imputer", "Where"}
_ENTRYWISE = (
    ENTRYWISE | _ENCODERS | {"Scaler", "Imputer", "Binarizer", "Clip", "Pow", "Exp", "Sqrt"}
)
# An entry's mark is twice its column's place, plus 1 if its value has been changed; or else this.
_CONSTANT = 2**40


class FeatureOrigins(NamedTuple):
    """Where a graph's preprocessing of single columns ends."""

    tensors: dict[str, Ints]  # for each tensor that the rest reads, its entries' columns, or -1
    keys: dict[int, list[Any]]  # for each column that an encoder reads as it is, the categories


def _short(node: OnnxNode) -> str:
    return node.kind.removeprefix("ai.onnx.ml.")


def find_origins(model: ModelProto) -> FeatureOrigins:
    nodes, inputs = needed_nodes(model.graph)[0], inputs_of(model)
    values = _first_values(model, nodes)
    ends = np.cumsum([given.size for given in inputs])
    marks = {
        i.name: 2 * np.arange(end - i.size, end).reshape(i.shape)
        for i, end in zip(inputs, ends, strict=True)
    }
    combined, tensors, keys = set[str](), dict[str, Ints](), dict[int, list[Any]]()
    for node in nodes:
        is_reached = combined.isdisjoint(node.inputs) and node.outputs[0] in values
        if is_reached and (node.kind == "Shape" or marks.keys().isdisjoint(node.inputs)):
            continue
        if not is_reached or (found := _marks_after(node, marks, values)) is None:
            combined.update(node.outputs)
            read = {name: marks[name] for name in node.inputs if name in marks}
            tensors |= {name: np.where(m < _CONSTANT, m // 2, -1) for name, m in read.items()}
            continue
        marks |= zip(node.outputs, found, strict=True)
        for mark in marks[node.inputs[0]].flat if _short(node) in _ENCODERS else ():
            if mark % 2 == 0:
                keys.setdefault(mark // 2, []).extend(_keys(node, values[node.inputs[0]]))
    return FeatureOrigins(tensors, keys)


def _first_values(model: ModelProto, nodes: list[OnnxNode]) -> dict[str, Any]:
    """Return every tensor that comes before the trees or the linear layers, for one made-up row."""
    later, names = set[str](), list[str]()
    for node in nodes:
        is_known = node.kind in OPERATORS or _short(node) in BY_REFERENCE | _ENCODERS | {"Shape"}
        is_model = node.kind in TREE_OPERATORS or _short(node) in _MODELS or not is_known
        (later.update if is_model or later.intersection(node.inputs) else names.extend)(
            node.outputs
        )
    values = {t.name: numpy_helper.to_array(t) for t in model.graph.initializer}
    feeds = {
        i.name: np.full(i.shape, "" if i.dtype == object else 1, i.dtype) for i in inputs_of(model)
    }
    first = part_of(model, declared_inputs(model), names)
    for attribute in (a for node in first.graph.node for a in node.attribute if a.name == "zeros"):
        attribute.i = 1  # so that a OneHotEncoder takes any value
    return values | feeds | dict(zip(names, runner_of(first)(feeds) if names else [], strict=True))


def _marks_after(
    node: OnnxNode, marks: dict[str, Ints], values: dict[str, Any]
) -> list[Ints] | None:
    """Return the marks of a node's outputs, or None if it combines columns or computes on text."""
    kind, shapes = _short(node), [np.shape(values[name]) for name in node.outputs]
    given = [marks.get(n, np.full(np.shape(values[n]), _CONSTANT)) for n in node.inputs if n]
    if kind in _MOVES and marks.keys().isdisjoint(node.inputs[1:]):
        call = NodeCall(TraceContext(1, False, SINGLE, 0, ()), [True] * len(shapes), lambda *_: [])
        return OPERATORS[node.kind](
            call, [given[0], *map(values.get, node.inputs[1:])], node.attributes
        )
    if kind == "Concat":
        return [np.concatenate(given, node.attributes["axis"])]
    if (
        kind == "FeatureVectorizer"
        and [m.size for m in given] == node.attributes["inputdimensions"]
    ):
        return [np.concatenate(given, None)[None]]
    is_text = any(np.asarray(values[name]).dtype.kind in "OU" for name in node.inputs if name)
    if is_text and kind not in (*_ENCODERS, "Where"):
        return None
    if kind == "Mul" and any(n not in marks and not values[n].any() for n in node.inputs):
        return [np.full(shapes[0], _CONSTANT)]  # which is how skl2onnx makes a column of ones
    given = [given[0][..., None]] if kind == "OneHotEncoder" else given
    each = (
        np.array(np.broadcast_arrays(*given)) if kind in _ENTRYWISE else np.concatenate(given, None)
    )
    least = each.min(0)
    if np.any((each < _CONSTANT) & (each // 2 != least // 2)):
        return None
    return [np.broadcast_to(least | (kind not in _KEEP_VALUES), shape) for shape in shapes]


def _keys(node: OnnxNode, given: np.ndarray) -> list[Any]:
    """Return the categories that an encoder lists, of the type that it is given."""
    lists = (
        numpy_helper.to_array(value).tolist() if isinstance(value, TensorProto) else value
        for name, value in node.attributes.items()
        if name.startswith(("cats_", "keys_", "classes_"))
    )
    is_text = given.dtype.kind in "OU"
    return [key for each in lists for key in each if isinstance(key, str) == is_text and key == key]
