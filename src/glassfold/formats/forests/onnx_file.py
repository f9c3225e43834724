"""Reads an ONNX file that holds only a tree operator and its link, as that operator's forest."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto, numpy_helper

from glassfold.core.precision import DOUBLE
from glassfold.core.primitives.forest import Forest
from glassfold.errors import GlassfoldError
from glassfold.files import PathLike
from glassfold.formats.forests.cuts import single_cuts
from glassfold.formats.onnx import from_onnx
from glassfold.formats.onnx.importing.ensembles import TREE_OPERATORS, read_ensemble
from glassfold.formats.onnx.importing.protobuf import needed_nodes, read_model
from glassfold.formats.onnx.runtime import declared_inputs

_LINKS: tuple[list[str], ...] = [], ["Sigmoid"], ["Exp"], ["Exp", "Mul"]


def read_lone_forest(path: PathLike) -> Forest:
    graph = (model := read_model(path)).graph
    nodes = [node for node in needed_nodes(graph)[0] if node.kind != "Identity"]
    kinds, stored = [node.kind for node in nodes], {t.name: t for t in graph.initializer}
    factors = [stored.get(node.inputs[-1]) for node in nodes if node.kind == "Mul"]
    numbers = [
        numpy_helper.to_array(t).min() if t and t.dims[:] in ([], [1]) else 0 for t in factors
    ]
    if not (
        kinds and kinds[0] in TREE_OPERATORS and kinds[1:] in _LINKS and min([1, *numbers]) > 0
    ):
        raise GlassfoldError(
            f"{path} is not just one of ONNX's tree operators. To import all that it computes, use "
            "gf.from_onnx, or gf.import_model with the data."
        )
    features: int = from_onnx(path).dom.size  # type: ignore[union-attr]  # which checks the file
    ensemble = read_ensemble(nodes[0].attributes)
    if ensemble.aggregate in ("MIN", "MAX"):
        raise GlassfoldError(
            f"{path} takes the {ensemble.aggregate} of its trees, and a forest adds them up. Use "
            "gf.from_onnx."
        )
    trees, bias = ensemble.trees, ensemble.bias + np.log(numbers, dtype=float).sum()
    if declared_inputs(model)[0].type.tensor_type.elem_type == TensorProto.FLOAT:
        trees = replace(trees, cuts=single_cuts(trees.cuts))
    return ensemble._replace(trees=trees, bias=bias).forest(features, DOUBLE)
