"""The model file's container: safetensors, with one checksummed JSON document in its metadata."""

import hashlib
import json
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np
import safetensors
import safetensors.numpy

import glassfold.limits as limits
from glassfold.core.types import Mismatch
from glassfold.errors import MALFORMED, GlassfoldError, raise_if_ours
from glassfold.files import PathLike, is_onnx, read_bytes, safetensors_metadata, write_atomically
from glassfold.formats.foreign import foreign_kind
from glassfold.formats.migrations import FORMAT, migrate

MAIN = "net"  # the name of the model's own network, beside any baselines
Tensors: TypeAlias = dict[str, np.ndarray]
T = TypeVar("T")
_FAULTS = (*MALFORMED, safetensors.SafetensorError, GlassfoldError, Mismatch, RecursionError)


def document_bytes(networks: Any, model: Any, tensors: Tensors) -> bytes:
    document = {"format": FORMAT, "networks": networks, "model": model}
    document["checksum"] = _checksum(document, tensors)
    return safetensors.numpy.save(tensors, {"glassfold": _text(document)})


def write_document(path: PathLike, networks: Any, model: Any, tensors: Tensors) -> None:
    size = sum(array.nbytes for array in tensors.values())  # or the file would not open again
    limits.check_limit("This model", size, limits.FILE_BYTES, "bytes of weights to save")
    write_atomically(path, document_bytes(networks, model, tensors))


def read_document(path: PathLike, decode: Callable[[Any, Tensors], T]) -> T:
    """Read a model file, check it, migrate it to today's format, and pass it to `decode`.

    An error in any of these steps is reported as a damaged file.
    """
    raw = read_bytes(path)
    if b'"glassfold"' not in raw[:64]:
        if is_onnx(path):
            raise GlassfoldError(
                f"{path} is an ONNX file, but a glassfold model file is needed here. Use the ONNX "
                "file with the commands predict, explain and show, or with gf.from_onnx."
            )
        if kind := foreign_kind(path):
            raise kind.error(path)
        raise GlassfoldError(f"{path} is not a glassfold model file, or it is damaged.")
    try:
        tensors = safetensors.numpy.load(raw)
        document = json.loads(safetensors_metadata(raw)["glassfold"])
        if document["format"] <= FORMAT:  # a later format may have another kind of checksum
            if document.pop("checksum") != _checksum(document, tensors):
                raise ValueError("the file's checksum does not match")
            task = document["model"] and document["model"]["task"]["is"]
            document = migrate(document, document["format"], task)
            return decode(document, tensors)
    except _FAULTS as error:
        raise_if_ours(error)
        is_clear = type(error) is ValueError or "glassfold's limit" in str(error)
        cause = str(error).rstrip(".") if is_clear else ("the file cannot be read to the end")
        raise GlassfoldError(f"{path} is damaged: {cause}. Use another copy of it.") from error
    raise GlassfoldError(
        f"{path} is in format {document['format']}, from a newer glassfold; this one reads up to "
        f"format {FORMAT}. Upgrade glassfold."
    )


def _text(document: Any) -> str:
    return json.dumps(document, allow_nan=False, separators=(",", ":"))


def _checksum(document: Any, tensors: Tensors) -> str:
    digest = hashlib.sha256(_text(document).encode())
    for name, array in sorted(tensors.items()):
        digest.update(f"{name} {array.dtype.name} {list(array.shape)}".encode())
        digest.update(np.ascontiguousarray(array).ravel().view(np.uint8).data)
    return digest.hexdigest()
