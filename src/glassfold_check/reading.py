"""Opens the two untrusted files: a certificate and a model. Both are safetensors files, with a JSON
document in their metadata. Neither holds code, and neither is compressed."""

import hashlib
import json
import math
import os
import zlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import safetensors.numpy

FORMAT, KEY = 1, "glassfold_certificate"
MODEL_FORMAT = 3
MOST_MODEL_BYTES, MOST_BYTES, MOST_HEADER_BYTES = 2**29, 2**28, 2**24  # the second: a certificate's

Source: TypeAlias = bytes | str | os.PathLike[str]
Arrays: TypeAlias = Mapping[str, np.ndarray]


class Rejected(Exception):
    """The certificate does not prove its statement. The message names the step that fails."""


class Unsupported(Rejected):
    """The model has a part about which the checker cannot reason."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Rejected(message)


class Allowance:
    """Limits some work, so that a small file cannot ask for a great deal of it."""

    def __init__(self, total: float, message: str) -> None:
        self.left, self.message = total, message

    def spend(self, amount: float) -> None:
        self.left -= amount
        require(self.left >= 0, self.message)


def number(value: Any, least: float = -math.inf) -> float:
    """Return a finite number from a JSON document."""
    is_number = isinstance(value, int | float) and math.isfinite(value)
    require(is_number and value >= least, f"{value!r:.40} is not a number that is allowed there")
    return float(value)


def require_known(record: Mapping[str, Any], fields: set[str]) -> None:
    """Refuse a record of a model file with any other field. A later release may add one that
    changes the predictions."""
    if not record.keys() <= fields:
        raise Unsupported(f"the model has the unknown field {min(record.keys() - fields)!r:.40}")


def read_bytes(source: Source, most: int = MOST_MODEL_BYTES) -> bytes:
    if isinstance(source, bytes):
        require(len(source) <= most, f"a file is over {most // 2**20} MB")
        return source
    require((path := Path(source)).is_file(), f"{path} is not a file")
    require(path.stat().st_size <= most, f"{path} is over {most // 2**20} MB")
    try:
        return path.read_bytes()
    except OSError as error:
        raise Rejected(f"{path} cannot be read ({error.strerror})") from None


def unzipped(raw: bytes) -> bytes:
    """Return the contents of a gzip file, or any other file as it is."""
    if raw[:2] != b"\x1f\x8b":
        return raw
    unzipper = zlib.decompressobj(31)
    content = read_bytes(unzipper.decompress(raw, MOST_MODEL_BYTES + 1))
    require(unzipper.eof and not unzipper.unused_data, "the model is not one whole gzip file")
    return content


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    require(len(found := dict(pairs)) == len(pairs), "its JSON has a key twice")
    return found


def read_container(raw: bytes, key: str) -> tuple[dict[str, Any], Arrays]:
    """Return the JSON document in the metadata entry `key`, and the tensors."""
    what = "a certificate" if key == KEY else "a model file"
    length = int.from_bytes(raw[:8], "little")
    is_whole = length <= min(len(raw) - 8, MOST_HEADER_BYTES)
    require(is_whole and f'"{key}"'.encode() in raw[8 : 8 + length], f"this is not {what}")
    # A model's JSON is read just as glassfold reads it.
    parse = partial(json.loads, object_pairs_hook=_without_repeats if key == KEY else None)
    document = parse(parse(raw[8 : 8 + length])["__metadata__"][key])
    require(isinstance(document, dict), f"this is not {what}")
    return document, safetensors.numpy.load(raw)


class ModelFile(NamedTuple):
    checksum: str
    term: Any  # the network
    task: Any  # its columns and its target
    tensors: Arrays
    content: bytes

    @property
    def sha256(self) -> str:
        """What `sha256sum` prints for the file. The `checksum` is of the same, in any layout."""
        return hashlib.sha256(self.content).hexdigest()


def read_model(raw: bytes) -> ModelFile:
    """Read a table's model file, and compute its checksum from its contents."""
    document, tensors = read_container(raw, "glassfold")
    if document["format"] != MODEL_FORMAT:
        raise Unsupported(f"the model file is not in format {MODEL_FORMAT}. Load it and save it")
    stored = document.pop("checksum")
    digest = hashlib.sha256(json.dumps(document, allow_nan=False, separators=(",", ":")).encode())
    for name, array in sorted(tensors.items()):
        digest.update(f"{name} {array.dtype.name} {list(array.shape)}".encode())
        digest.update(array.tobytes())
    require(digest.hexdigest() == stored, "the model file is damaged: its checksum does not match")
    if not document["model"] or document["model"]["task"]["is"] != "table":
        raise Unsupported("the model is not one of a table")
    return ModelFile(stored, document["networks"]["net"], document["model"]["task"], tensors, raw)
