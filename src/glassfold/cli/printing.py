"""Results to standard output, and everything else to standard error."""

import json
import os
import sys
from collections.abc import Mapping
from typing import Any

from glassfold.errors import spelt_out

_CLOSED_PIPE = 141


def _printable(text: str, encoding: str | None) -> str:
    """Text from the user's data must not act on the terminal, nor fail to encode for it."""
    inert = spelt_out(text)
    return inert.encode(encoding or "utf-8", "backslashreplace").decode(encoding or "utf-8")


def tell(text: str) -> None:
    print(_printable(text, sys.stderr.encoding), file=sys.stderr, flush=True)


def say(text: str) -> None:
    try:
        print(_printable(text, sys.stdout.encoding), flush=True)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_CLOSED_PIPE)


def say_json(document: Mapping[str, object]) -> None:
    say(json.dumps(document, allow_nan=False))


def say_result(result: Any, as_json: bool) -> None:
    if as_json:
        say_json(result.to_dict())
    else:
        say(str(result))
