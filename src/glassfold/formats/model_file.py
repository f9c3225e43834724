"""Saving networks to a model file, and loading them from one."""

import functools
import importlib
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, final

from glassfold.core.term import Network
from glassfold.core.values import Fixed
from glassfold.errors import GlassfoldError
from glassfold.files import PathLike
from glassfold.formats.container import MAIN, Tensors, read_document, write_document
from glassfold.formats.endings import check_model_ending
from glassfold.formats.sizes import check_size
from glassfold.formats.term_json import decode, encode

T = TypeVar("T")


@final
@dataclass(frozen=True)
class Contents:
    """What a model file holds: networks by name and, if `Model.save` wrote it, JSON metadata."""

    networks: Mapping[str, Network]  # MAIN, and any that go with it, such as baselines
    model: Any = None  # what a Model adds: JSON, which may hold networks and `Fixed` arrays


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
        raise GlassfoldError(
            f"The first argument of gf.save must be a network, not {type(net).__name__}. Call it "
            "as gf.save(net, path)."
        )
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
    return read(path, lambda contents: contents.networks[MAIN], runs_in_numpy=())


def write(path: PathLike, contents: Contents) -> None:
    check_model_ending(path)
    tensors: Tensors = {}
    for net in contents.networks.values():  # or the file would not open again
        check_size(net, "This network")
    networks = {name: encode(net, name, tensors) for name, net in contents.networks.items()}
    model = _extract_arrays(contents.model, "model", tensors)
    write_document(path, networks, model, tensors)


def read(
    path: PathLike, interpret: Callable[[Contents], T], runs_in_numpy: Container[str] = ("table",)
) -> T:
    """Read a model file, and return `interpret` applied to its contents.

    The checksum has passed by then, so an error in `interpret` is not reported as a damaged file.
    A model of one of the tasks `runs_in_numpy` is read without JAX.
    """
    return interpret(read_document(path, functools.partial(_decode_contents, runs_in_numpy)))


def _decode_contents(runs_in_numpy: Container[str], document: Any, tensors: Tensors) -> Contents:
    in_numpy = bool(document["model"]) and document["model"]["task"]["is"] in runs_in_numpy
    if not in_numpy:
        importlib.import_module("jax")  # or each call would copy the weights to the device
    decoded = functools.partial(decode, tensors=tensors, in_numpy=in_numpy)
    networks = {name: decoded(term) for name, term in document["networks"].items()}
    if MAIN not in networks or not all(isinstance(n, Network) for n in networks.values()):
        raise ValueError("a network is missing")
    for net in networks.values():
        check_size(net, "it")
    return Contents(networks, _restore_arrays(document["model"], decoded))


def _extract_arrays(value: Any, name: str, tensors: Tensors) -> Any:
    """Move the arrays of a JSON value into `tensors`, and leave their names in their place."""
    if isinstance(value, Network):
        return {"is": "network", "term": encode(value, name, tensors)}
    if isinstance(value, Fixed):
        tensors[name] = value.array
        return {"is": "constant", "tensor": name}
    if isinstance(value, dict):
        return {key: _extract_arrays(part, f"{name}.{key}", tensors) for key, part in value.items()}
    return value


def _restore_arrays(value: Any, decoded: Callable[[Any], Any]) -> Any:
    """Replace the array names in a JSON value by the `decoded` arrays."""
    if not isinstance(value, dict):
        return value
    if value.get("is") == "network":
        return decoded(value["term"])
    if value.get("is") == "constant":
        return decoded(value)
    return {key: _restore_arrays(part, decoded) for key, part in value.items()}
