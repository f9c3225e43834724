"""What an answer says of its certificate, and the writing of that file."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from glassfold.errors import GlassfoldError
from glassfold.files import PathLike, blocks, write_atomically

Status = dict[str, Any]  # the `file` that was written, or None; and in words, what is `left_out`
_MARK = b"glassfold_certificate"
_SHOWN = 5


def refusal(why: str) -> GlassfoldError:
    return GlassfoldError(
        f"There is no certificate for this, since {why}. Leave out --certificate, to get the "
        "verdict alone."
    )


def without_certificate(why: str) -> Status:
    return {"file": None, "left_out": [why]}


def write_certificate(
    path: PathLike, content: bytes | None, left_out: Sequence[str] = ()
) -> Status:
    """Write a certificate. If there is none, remove an earlier one, which might be taken for it."""
    if content is not None:
        write_atomically(path, content)
    else:
        with contextlib.suppress(GlassfoldError, OSError):
            if Path(path).is_file() and _MARK in next(blocks(path), b""):
                Path(path).unlink()
    return {"file": None if content is None else str(path), "left_out": list(left_out)}


def in_words(status: Status | None) -> str:
    if status is None:
        return ""
    left_out = "; ".join(status["left_out"][:_SHOWN]) + "; …" * (len(status["left_out"]) > _SHOWN)
    if status["file"] is None:
        return f"This answer has no certificate: {left_out}."
    return f"Its certificate is in {status['file']}." + f" Left out: {left_out}." * bool(left_out)
