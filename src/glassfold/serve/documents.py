"""Reads and writes JSON. Whatever two readers could take in different ways is refused."""

import json
import math
import re
from collections import Counter
from http import HTTPStatus
from typing import Any, NoReturn

from glassfold.serve.limits import Refusal

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_MOST_DIGITS = 300


def _refuse(cause: str) -> NoReturn:
    raise Refusal(HTTPStatus.BAD_REQUEST, f"The body {cause}") from None


def _constant(word: str) -> NoReturn:
    _refuse(f"has {word}, which is not JSON. Write null for a missing value.")


def _float(digits: str) -> float:
    if math.isinf(number := float(digits)):
        _refuse(f"has a number that is too large: {digits[:20]}.")
    return number


def _int(digits: str) -> int:
    if len(digits) > _MOST_DIGITS:
        _refuse(f"has a number that is too large: {digits[:20]}….")
    return int(digits)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        _refuse(f"has the key {key[:80]!r} twice in one object.")
    return found


_decode = json.JSONDecoder(
    parse_constant=_constant, parse_float=_float, parse_int=_int, object_pairs_hook=_object
).decode
_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def parse(body: bytes) -> dict[str, Any]:
    """Return the JSON object in a request's body.

    >>> parse(b'{"kg": NaN}')
    Traceback (most recent call last):
    glassfold.serve.limits.Refusal: The body has NaN, which is not JSON. Write null for a ...
    """
    try:
        document = _decode(text := body.decode().removeprefix("\ufeff"))
        if _SURROGATE.search(text):
            json.dumps(document, ensure_ascii=False).encode()
    except UnicodeDecodeError as error:
        _refuse(f"is not in UTF-8, at byte {error.start + 1}.")
    except UnicodeEncodeError:
        _refuse("has half of a surrogate pair, such as \\ud800, which is no character.")
    except json.JSONDecodeError as error:
        _refuse(f"is not JSON. {error.msg}: line {error.lineno}, column {error.colno}.")
    except RecursionError:
        _refuse("has brackets that are nested too deeply.")
    if not isinstance(document, dict):
        _refuse('must be a JSON object, such as {"rows": [...]}.')
    return document


def written(document: object) -> bytes:
    """Return a document as one line of ASCII."""
    return _encode(document).encode()
