"""Printing: results go to standard output, and everything else to standard error."""

import json
import os
import sys
from collections.abc import Mapping
from typing import Any

from glassfold.errors import escape_controls

_CLOSED_PIPE = 141


def _printable(text: str, encoding: str | None) -> str:
    """Escape control characters, and whatever the terminal cannot encode.

    Text from the user's data must not be able to act on the terminal.
    """
    inert = escape_controls(text)
    return inert.encode(encoding or "utf-8", "backslashreplace").decode(encoding or "utf-8")


def print_status(text: str) -> None:
    print(_printable(text, sys.stderr.encoding), file=sys.stderr, flush=True)


def print_output(text: str, end: str = "\n") -> None:
    try:
        print(_printable(text, sys.stdout.encoding), end=end, flush=True)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_CLOSED_PIPE)


def print_json(document: Mapping[str, object]) -> None:
    print_output(json.dumps(document, allow_nan=False))


def print_result(result: Any, as_json: bool) -> None:
    if as_json:
        print_json(result.to_dict())
    else:
        print_output(str(result))
