"""Parses S-expressions into nested lists of words."""

import itertools
import re
from collections.abc import Iterator
from typing import TypeAlias
from urllib.parse import quote

from glassfold.errors import GlassfoldError
from glassfold.limits import PROPERTY_DEPTH

Expression: TypeAlias = "str | list[Expression]"

_STRING_OR_COMMENT = re.compile(r'"([^"\r\n]*)"|;[^\r\n]*')
_TOKEN = re.compile(r"\([^()]*\)|[()]|[^\s()]+")  # an innermost list is one token


def expressions(text: str) -> list[Expression]:
    """Parse VNN-LIB text into nested lists of words.

    An indexed variable such as `X [0, 1]` is one word. So is a quoted string, which is
    percent-encoded. Innermost lists that are written alike are one object, since a union of
    thousands of boxes repeats nearly all its bounds.
    """
    stack: list[list[Expression]] = []
    current: list[Expression] = []
    innermost: dict[str, list[Expression]] = {}
    for token in _tokens(text):
        if token in innermost:
            current.append(innermost[token])
        elif token == "(":
            stack.append(current)
            current = []
            if len(stack) >= PROPERTY_DEPTH:
                raise GlassfoldError(f"brackets are nested more than {PROPERTY_DEPTH} deep.")
        elif token[0] == "(":
            current.append(innermost.setdefault(token, [*token[1:-1].split()]))
        elif token != ")":
            current.append(token)
        elif stack:
            stack[-1].append(current)
            current = stack.pop()
        else:
            raise GlassfoldError("a bracket is closed that was never opened.")
    if stack:
        raise GlassfoldError("a bracket is never closed.")
    return current


def _tokens(text: str) -> Iterator[str]:
    text = _STRING_OR_COMMENT.sub(lambda m: "" if m[1] is None else f' "{quote(m[1])}" ', text)
    if "[" in text:
        text = " ".join(text.split())
        for spaced in (" [", "[ ", " ,", ", ", " ]"):
            text = text.replace(spaced, spaced.strip())
    return itertools.chain.from_iterable(map(_TOKEN.findall, text.splitlines()))


def excerpt(expression: Expression) -> str:
    """Return the beginning of an expression, to quote in a message."""
    text = (
        expression if isinstance(expression, str) else f"({' '.join(map(excerpt, expression[:4]))})"
    )
    return text if len(text) <= 60 else text[:59] + "…"
