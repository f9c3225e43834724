"""Converts a network to JSON and named arrays, and back. Decoding calls only node constructors."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import MISSING, fields
from types import UnionType
from typing import Any, get_args, get_origin

import numpy as np

from glassfold.core import combinators
from glassfold.core.precision import as_weights, check_float
from glassfold.core.primitives import (
    affine,
    forest,
    matrices,
    nonlinear,
    routing,
    weighted,
    windows,
)
from glassfold.core.term import Network, check_network
from glassfold.core.types import Array, Mismatch, Seq, Token, Tree, atoms
from glassfold.core.values import Fixed
from glassfold.deferred import jax
from glassfold.errors import GlassfoldError
from glassfold.flat_graph.forests.trees import Trees
from glassfold.formats.container import Tensors
from glassfold.formats.splits import arrays_of, read_splits

NODES: dict[str, type[Network]] = {
    node.kind: node
    for module in (combinators, affine, forest, matrices, nonlinear, routing, weighted, windows)
    for node in vars(module).values()
    if isinstance(node, type) and issubclass(node, Network) and "kind" in vars(node)
    if node is not nonlinear.Custom
}
RECORDS: dict[str, Any] = {
    **NODES,
    "Token": Token,
    "Seq": Seq,
    "Tree": Tree,
    "Sliding": windows.Sliding,
}
_TAGS = {record: tag for tag, record in RECORDS.items()}


def encode(net: Network, name: str, tensors: Tensors) -> Any:
    """Return a network's JSON. Its arrays are added to `tensors`, with names that start with
    `name`."""
    nonlinear.check_no_code(net, "save", "a model file")
    shared: dict[int, str] = {}  # the tensor of each array of weights, which layers may share

    def encoded(value: Any, name: str) -> Any:
        if isinstance(value, tuple):
            return [encoded(part, f"{name}.{i}") for i, part in enumerate(value)]
        if isinstance(value, Array):
            return {"is": "Array", "shape": list(value.shape)}
        if isinstance(value, Fixed):
            tensors[name] = np.asarray(value.array, order="C")
            return {"is": "constant", "tensor": name}
        if isinstance(value, jax.Array | np.ndarray):
            if shared.setdefault(id(value), name) == name:
                tensors[name] = np.asarray(value, order="C")
            return {"is": "weights", "tensor": shared[id(value)]}
        if isinstance(value, Trees):
            arrays = {key: Fixed(array) for key, array in arrays_of(value).items()}
            return {"is": "splits"} | {k: encoded(a, f"{name}.{k}") for k, a in arrays.items()}
        if isinstance(value, combinators.Frozen):
            return {"is": "frozen", "body": encoded(value.body, f"{name}.body")}
        if type(value) in _TAGS:
            parts = {field.name: getattr(value, field.name) for field in fields(value)}
            inner = {key: encoded(part, f"{name}.{key}") for key, part in parts.items()}
            return {"is": _TAGS[type(value)], **inner}
        return value

    return encoded(net, name)


def decode(value: Any, tensors: Tensors, in_numpy: bool = False) -> Any:
    """Rebuild a network or one of its parts from its JSON, and check the type of every field.

    With `in_numpy` the weights stay NumPy's arrays, so that JAX does not start.
    """

    @functools.cache  # so that layers that shared an array share it again
    def weights(name: str) -> Any:
        dtype = check_float((array := tensors[name]).dtype)
        return Fixed(array).array if in_numpy else as_weights(array, dtype)

    return _decode(value, tensors, weights)


def _decode(value: Any, tensors: Tensors, weights: Callable[[str], Any]) -> Any:
    if isinstance(value, list):
        return tuple(_decode(part, tensors, weights) for part in value)
    if not isinstance(value, dict):
        return value
    parts = {key: _decode(part, tensors, weights) for key, part in value.items() if key != "is"}
    match value["is"]:
        case "Array":
            return Array(*parts["shape"])
        case "constant":
            return Fixed(tensors[parts["tensor"]])
        case "weights":
            return weights(parts["tensor"])
        case "splits":
            return read_splits(parts)
        case "frozen":
            return combinators.Frozen.of(check_network(parts["body"]))
        case tag:
            given = [field for field in fields(RECORDS[tag]) if field.init]
            needed = {f.name for f in given if f.default is f.default_factory is MISSING}
            if not needed <= set(parts) <= {field.name for field in given}:
                raise ValueError(f"a {tag} has the wrong fields")
            for field in fields(RECORDS[tag]):
                if field.name in parts and not _fits(parts[field.name], field.type):
                    raise ValueError(f"the {field.name} of a {tag} is of the wrong kind")
            try:
                return RECORDS[tag](**parts)
            except (GlassfoldError, Mismatch) as error:
                raise ValueError(f"the parts of a {tag} do not fit together") from error


_ACCEPTED: dict[type, Any] = {float: float | int, bool: int, jax.Array: jax.Array | np.ndarray}


def _fits(value: Any, annotation: Any) -> bool:
    """Tell whether a value is of the annotated type. A whole number must not be negative."""
    if isinstance(annotation, UnionType):
        return any(_fits(value, option) for option in get_args(annotation))
    if get_origin(annotation) is tuple:
        first, *rest = get_args(annotation)
        kinds = itertools.repeat(first) if rest == [...] else (first, *rest)
        return isinstance(value, tuple) and all(map(_fits, value, kinds))
    if annotation is not Any and isinstance(annotation, type):
        kind = _ACCEPTED.get(annotation, annotation)
        return isinstance(value, kind) and not (isinstance(value, int) and value < 0)
    return all(isinstance(atom, int | Array | Token | Seq | Tree) for atom in atoms(value))
