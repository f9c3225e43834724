"""Checks the certificates of glassfold's proofs. It imports nothing from glassfold, reads the model
file itself, and searches for nothing.

`kernel` checks a proof about a graph, and can be read alone. `tables` and `onnx_proofs` each turn a
model and a claim into such a graph, and say in words what was checked.
"""

import zlib

import numpy as np
import safetensors

from glassfold_check.reading import (
    FORMAT,
    KEY,
    MOST_BYTES,
    Rejected,
    Source,
    read_bytes,
    read_container,
    read_model,
    require,
    unzipped,
)
from glassfold_check.tables.checking import check_table

__all__ = ["Rejected", "check"]

_MALFORMED = (
    *(LookupError, TypeError, ValueError, ArithmeticError, AttributeError, AssertionError),
    *(RecursionError, MemoryError, safetensors.SafetensorError, zlib.error),
)


def _escaped(text: str) -> str:
    """No text from a file may start a line, or act on a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _checked(model: Source, certificate: Source, other: Source | None) -> str:
    header, arrays = read_container(read_bytes(certificate, MOST_BYTES), KEY)
    require(header["format"] == FORMAT, f"it is not in format {FORMAT}. Upgrade the checker")
    if header["kind"] == "vnnlib":
        from glassfold_check.onnx_proofs import check_onnx  # which needs the package onnx

        return check_onnx(unzipped(read_bytes(model)), header, arrays)
    require(header["kind"] == "table", "it is of no known kind")
    second = None if other is None else read_model(read_bytes(other))
    return check_table(read_model(read_bytes(model)), header, arrays, second)


def check(model: Source, certificate: Source, other: Source | None = None) -> str:
    """Check a certificate, and return in words what it proves.

    Args:
        model: The model's file, as a path or as bytes.
        certificate: The certificate, in the same way.
        other: The file of a second model that a claim is about. Without it, the certificate's own
            copy of that model is used.

    Raises:
        Rejected: If the certificate is damaged or wrong. The message names the step that fails.
    """
    try:
        with np.errstate(all="ignore"):
            return "\n".join(map(_escaped, _checked(model, certificate, other).split("\n")))
    except (Rejected, *_MALFORMED) as error:
        cause = str(error) if isinstance(error, Rejected) else f"it is malformed ({error!r:.100})"
        raise Rejected(_escaped(", ".join([cause, *getattr(error, "__notes__", ())]))) from error
