"""Reads and writes the model file: safetensors, with one JSON document in its metadata."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, final

import numpy as np
import safetensors
import safetensors.numpy

from glassfold.core.term import Network
from glassfold.core.types import Mismatch
from glassfold.core.values import Fixed
from glassfold.errors import MALFORMED, GlassfoldError, raise_if_ours
from glassfold.files import PathLike, is_onnx, read_bytes, safetensors_metadata, write_atomically
from glassfold.formats.endings import check_model_ending
from glassfold.formats.migrations import FORMAT, migrate
from glassfold.formats.sizes import check_size
from glassfold.formats.term_json import Tensors, decode, encode

MAIN = "net"
T = TypeVar("T")
_FAULTS = (*MALFORMED, safetensors.SafetensorError, GlassfoldError, Mismatch, RecursionError)


@final
@dataclass(frozen=True)
class Contents:
    """What a model file holds: networks by name, and the description that a Model adds."""

    networks: Mapping[str, Network]  # MAIN, and any that go with it, such as baselines
    model: Any = None  # what a Model adds: JSON, in which an array is a `Fixed`


def save(net: Network, path: PathLike) -> None:
    """Write a network to one file. If that fails, what was at `path` is left as it was.

    Args:
        net: The network. It cannot hold a Python function as an activation. A `gf.Model` has a
            `save` of its own.
        path: The file to write, such as "net.gf". `gf.load` reads it.

    Example:
        >>> net = gf.dense(2, "relu").init(gf.Array(4))
        >>> gf.save(net, "net.gf")
        >>> gf.load("net.gf") == net
        True
    """
    if not isinstance(net, Network):
        raise GlassfoldError(f"gf.save takes a network and then a path, not {type(net).__name__}.")
    write(path, Contents({MAIN: net}))


def load(path: PathLike) -> Network:
    """Load the network in a file from `gf.save` or `Model.save`. No code in the file is run.

    Args:
        path: The file to read.

    Returns:
        The network, with its weights. For a model's columns and labels too, use `gf.Model.load`.

    Example:
        >>> gf.save(gf.dense(2, "relu").init(gf.Array(4)), "net.gf")
        >>> gf.load("net.gf")
        <Network dense: Array(4) -> Array(2)>
    """
    return read(path, lambda contents: contents.networks[MAIN])


def write(path: PathLike, contents: Contents) -> None:
    check_model_ending(path)
    tensors: Tensors = {}
    for net in contents.networks.values():  # or the file would not open again
        check_size(net, "This network")
    networks = {name: encode(net, name, tensors) for name, net in contents.networks.items()}
    model = _extract_arrays(contents.model, "model", tensors)
    document: Any = {"format": FORMAT, "networks": networks, "model": model}
    document["checksum"] = _checksum(document, tensors)
    write_atomically(path, safetensors.numpy.save(tensors, {"glassfold": _text(document)}))


def read(path: PathLike, interpret: Callable[[Contents], T]) -> T:
    """Read a file, and return what `interpret` makes of its contents.

    By then the checksum has shown them to be whole, so an error in `interpret` is not reported as
    damage.
    """
    return interpret(_read_contents(path))


def _read_contents(path: PathLike) -> Contents:
    """Read a file, check it and migrate it. Any fault in it is reported as damage."""
    raw = read_bytes(path)
    if b'"glassfold"' not in raw[:64]:
        if is_onnx(path):
            raise GlassfoldError(
                f"{path} is an ONNX file, which has no target or baselines. The commands predict, "
                "explain and show take it, and so does gf.from_onnx."
            )
        raise GlassfoldError(f"{path} is not a glassfold model file, or it is damaged.")
    try:
        tensors = safetensors.numpy.load(raw)
        document = json.loads(safetensors_metadata(raw)["glassfold"])
        if document["format"] <= FORMAT:  # a later format may have another kind of checksum
            if document.pop("checksum") != _checksum(document, tensors):
                raise ValueError("its checksum does not match")
            task = document["model"] and document["model"]["task"]["is"]
            document = migrate(document, document["format"], task)
            networks = {name: decode(term, tensors) for name, term in document["networks"].items()}
            if MAIN not in networks or not all(isinstance(n, Network) for n in networks.values()):
                raise ValueError("a network is missing")
            for net in networks.values():
                check_size(net, "it")
            return Contents(networks, _restore_arrays(document["model"], tensors))
    except _FAULTS as error:
        raise_if_ours(error)
        is_clear = type(error) is ValueError or "glassfold's limit" in str(error)
        cause = str(error).rstrip(".") if is_clear else "it cannot be read to the end"
        raise GlassfoldError(f"{path} is damaged: {cause}. Use another copy of it.") from error
    raise GlassfoldError(
        f"{path} is in format {document['format']}, from a newer glassfold; this one reads up to "
        f"format {FORMAT}. Upgrade glassfold."
    )


def _extract_arrays(value: Any, name: str, tensors: Tensors) -> Any:
    """Move the arrays of a JSON value into `tensors`, and leave their names in their place."""
    if isinstance(value, Fixed):
        tensors[name] = value.array
        return {"is": "constant", "tensor": name}
    if isinstance(value, dict):
        return {key: _extract_arrays(part, f"{name}.{key}", tensors) for key, part in value.items()}
    return value


def _restore_arrays(value: Any, tensors: Tensors) -> Any:
    """Undo `_extract_arrays`."""
    if not isinstance(value, dict):
        return value
    if value.get("is") == "constant":
        return decode(value, tensors)
    return {key: _restore_arrays(part, tensors) for key, part in value.items()}


def _text(document: Any) -> str:
    return json.dumps(document, allow_nan=False, separators=(",", ":"))


def _checksum(document: Any, tensors: Tensors) -> str:
    digest = hashlib.sha256(_text(document).encode())
    for name, array in sorted(tensors.items()):
        digest.update(f"{name} {array.dtype.name} {list(array.shape)}".encode())
        digest.update(np.ascontiguousarray(array).tobytes())
    return digest.hexdigest()
