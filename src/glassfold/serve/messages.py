"""What the process that speaks HTTP and its workers tell each other."""

import pickle
from typing import Any, NamedTuple

from glassfold.serve import documents

INFER = "/v2/models/{name}/infer"
LENGTH_BYTES = 8


class Settings(NamedTuple):
    name: str
    checksum: str
    strict: bool = False
    timeout: float = 30.0
    is_logged: bool = False
    decimal: str | None = None  # these two are as `gf.reading` takes them
    dates: str | None = None


class Description(NamedTuple):
    """What a worker says of its model when it is ready."""

    task: str
    routes: list[str]  # that a worker answers
    small_bytes: int  # a body up to this size is answered in a moment
    openapi: dict[str, Any]
    metadata: dict[str, Any]  # for the Open Inference Protocol
    page: dict[str, Any] | None  # for the what-if page


class Reply(NamedTuple):
    status: int
    body: bytes
    log_line: bytes = b""


def error_reply(status: int, message: str) -> Reply:
    return Reply(status, documents.written({"error": message}))


def framed(message: object) -> bytes:
    """Return a message as it goes through a pipe: its length, and then its pickle."""
    content = pickle.dumps(message)
    return len(content).to_bytes(LENGTH_BYTES) + content
