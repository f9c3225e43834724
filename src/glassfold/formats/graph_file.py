"""Opens a table model's file as a flat graph (a list of plain array operations), without JAX."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from glassfold.core.semantics.lowering import lower_fixed_size
from glassfold.core.types import Array, Token
from glassfold.errors import GlassfoldError
from glassfold.files import PathLike
from glassfold.flat_graph.graph import FlatGraph
from glassfold.formats.container import MAIN, Tensors, read_document
from glassfold.formats.splits import read_splits


def open_graph(path: PathLike) -> FlatGraph:
    """Load a table model as the flat graph that its predictions and its proofs both use.

    The graph's input is an encoded row: the numeric columns, and then the integer codes of the
    categories.
    """
    if (graph := read_document(path, _lower)) is None:
        raise GlassfoldError(
            f"{path} holds no model of a table. Only such a model can be opened as a flat graph: "
            "open this file with gf.load or gf.Model.load."
        )
    return graph


def _lower(document: Any, tensors: Tensors) -> FlatGraph | None:
    if not document["model"] or document["model"]["task"]["is"] != "table":
        return None
    dtypes = []

    def record(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(record, value))
        if not isinstance(value, dict):
            return value
        fields = {name: record(part) for name, part in value.items() if name != "is"}
        match value["is"]:
            case "Array":
                return Array(*fields["shape"])
            case "Token":
                return Token(**fields)
            case "constant":
                return SimpleNamespace(array=tensors[fields["tensor"]])
            case "weights":
                dtypes.append(tensors[fields["tensor"]].dtype)
                return tensors[fields["tensor"]]
            case "splits":
                return read_splits(fields)
            case "named" | "frozen":
                fields["dom"] = fields["body"].dom
            case "parallel":
                fields["dom"] = tuple(lane.dom for lane in fields["lanes"])
        return SimpleNamespace(kind=value["is"], **fields)

    net = record(document["networks"][MAIN])
    return lower_fixed_size(net, np.result_type(np.float32, *dtypes))
