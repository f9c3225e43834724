"""Takes certificates and model files apart, changes them, and puts them together again."""

import hashlib
import json
import os
import zlib
from typing import NamedTuple
from unittest import mock

import numpy as np
import safetensors.numpy

import glassfold_check
from glassfold_check.onnx_proofs import replay
from glassfold_check.reading import KEY

MUTATIONS = int(os.environ.get("GLASSFOLD_MUTATIONS", "500"))  # in all the laws together


class Opened(NamedTuple):
    header: dict
    arrays: dict
    key: str = KEY

    @staticmethod
    def of(content, key=KEY):
        metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        arrays = {name: array.copy() for name, array in safetensors.numpy.load(content).items()}
        return Opened(json.loads(metadata["__metadata__"][key]), arrays, key)

    def with_checksum(self):
        """Return a model file whose checksum fits whatever it now holds."""
        document = {key: value for key, value in self.header.items() if key != "checksum"}
        digest = hashlib.sha256(json.dumps(document, separators=(",", ":")).encode())
        for name, array in sorted(self.arrays.items()):
            digest.update(
                f"{name} {array.dtype.name} {list(array.shape)}".encode() + array.tobytes()
            )
        return self._replace(header=document | {"checksum": digest.hexdigest()})

    @property
    def content(self):
        arrays = {name: np.array(array, order="C") for name, array in self.arrays.items()}
        return safetensors.numpy.save(arrays, {self.key: json.dumps(self.header)})


def new_random():
    return np.random.default_rng(None if "GLASSFOLD_UNSEEDED" in os.environ else 0)


def reason(model, certificate):
    """Return why the checker rejects a certificate, or None. It may raise nothing else."""
    try:
        glassfold_check.check(model, certificate)
    except glassfold_check.Rejected as error:
        return str(error)
    return None


def fields_of_steps(model, certificate):
    """Return the arrays that the checker reads from the stream of a valid ONNX proof, in turn."""
    fields, read = [], replay._Stream.read

    def spy(*given):
        fields.append(read(*given))
        return fields[-1]

    with mock.patch.object(replay._Stream, "read", spy):
        glassfold_check.check(model, certificate)
    return fields


def zipped(fields):
    return np.frombuffer(zlib.compress(b"".join(each.tobytes() for each in fields), 1), np.uint8)


def nudged(array, random):
    """Return a copy of an array with a few entries changed, mostly to likely values."""
    changed = np.array(array)
    flat, at = changed.reshape(-1), random.integers(array.size, size=random.choice([1, 1, 3, 20]))
    if array.dtype.kind == "f":
        noise = random.normal(size=len(at)) * 10.0 ** random.integers(-6, 2)
        odd = random.choice([0, 1, -1, 2, 1e30, -1e30, np.inf, -np.inf, np.nan], len(at))
        with np.errstate(all="ignore"):
            ways = flat[at] + noise, flat[at] * (1 + noise), random.random(len(at)), -flat[at], odd
            flat[at] = ways[random.integers(len(ways))]
    elif array.dtype.itemsize == 1 and random.random() < 0.5:
        flat[at] = flat[at] ^ (1 << random.integers(1 if array.dtype == bool else 8))
    else:
        ways = (
            flat[at] + random.choice([-1, 1]),
            random.choice(flat, len(at)),
            random.integers(-2, 4, len(at)),
        )
        flat[at] = ways[random.integers(len(ways))]
    return changed
