"""Matches the networks that a VNN-LIB property declares with those that the user gives."""

import ast
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from glassfold.errors import GlassfoldError
from glassfold.formats.vnnlib.declarations import DeclaredNetwork

Networks: TypeAlias = Mapping[str, Any]  # files or networks by name, where "" is for any name


def by_name(given: Any) -> Networks:
    """Read the option `network`: a dict, a lone network, or texts such as `g=other.onnx`."""
    if isinstance(given, Mapping):
        return given
    named: dict[str, Any] = {}
    for each in given if isinstance(given, list | tuple) else [given]:
        name, is_named, path = each.partition("=") if isinstance(each, str) else ("", "", "")
        name, each = (name, path) if is_named and name.isidentifier() else ("", each)
        if name in named:
            raise GlassfoldError(
                f"--network gives two files for {name or 'one network'}. Give each network once, "
                "as NAME=FILE."
            )
        named[name] = each
    return named


def listed_files(model: Path) -> tuple[Path, list[str]]:
    """Read the competition's way to name several files, `[('f', 'a.onnx'), ('g', 'b.onnx')]`.
    Return the first file, and each as `name=file`."""
    try:
        pairs = [(name, Path(path)) for name, path in ast.literal_eval(str(model))]
        return pairs[0][1], [f"{name}={path}" for name, path in pairs]
    except (SyntaxError, LookupError, TypeError, ValueError, MemoryError, RecursionError):
        raise GlassfoldError(
            f"{model} is no file, nor a list such as [('f', 'a.onnx'), ('g', 'b.onnx')]."
        ) from None


def is_same(one: Any, other: Any) -> bool:
    if not all(isinstance(each, str | os.PathLike) for each in (one, other)):
        return bool(type(one) is type(other) and one == other)
    try:
        if Path(one).samefile(other):
            return True
        is_copy = Path(one).read_bytes() == Path(other).read_bytes()
    except OSError:
        return Path(one) == Path(other)
    from glassfold.formats.onnx.importing.protobuf import read_model  # it needs the onnx extra

    # Files with the same bytes may still keep different weights beside them.
    return is_copy and read_model(one) == read_model(other)


def match(declared: Sequence[DeclaredNetwork], model: Any, given: Networks) -> list[Any]:
    """Return the file or the network for each declared one. The first is the `model`."""
    names = [network.name for network in declared]
    if unknown := [name for name in given if name and name not in names]:
        raise GlassfoldError(
            f"--network names {unknown[0]}, but the property's networks are {', '.join(names)}."
        )
    found, spare = {names[0]: model}, [given[""]] if "" in given else []
    for name, equal_to, _ in declared[1:]:
        if equal_to is None and name not in given and not spare:
            raise GlassfoldError(
                f"The property has a further network, {name}. Give its file with --network "
                f"{name}=FILE."
            )
        found[name] = found[equal_to] if equal_to else given[name] if name in given else spare.pop()
    for name, equal_to, _ in declared:
        if name in given and not is_same(given[name], found[name]):
            why = f"says that it equals {equal_to}" if equal_to else "declares it first, as MODEL"
            raise GlassfoldError(
                f"--network gives {name} a file of its own, but the property {why}."
            )
    if spare and not any(is_same(spare[0], each) for each in found.values()):
        raise GlassfoldError("--network gives a file that the property has no network for.")
    return list(found.values())
