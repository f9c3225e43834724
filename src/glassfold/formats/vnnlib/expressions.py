"""Parses S-expressions into nested lists of words."""

import re
from typing import TypeAlias
from urllib.parse import quote

from glassfold.errors import GlassfoldError
from glassfold.limits import PROPERTY_DEPTH

Expression: TypeAlias = "str | list[Expression]"

_STRING_OR_COMMENT = re.compile(r'"([^"\r\n]*)"|;[^\r\n]*')


def expressions(text: str) -> list[Expression]:
    """Parse VNN-LIB text into nested lists of words.

    An indexed variable such as `X [0, 1]` is one word. So is a quoted string, which is
    percent-encoded.
    """
    stack: list[list[Expression]] = []
    current: list[Expression] = []
    for word in _words(text):
        if word == "(":
            stack.append(current)
            current = []
            if len(stack) >= PROPERTY_DEPTH:
                raise GlassfoldError(f"brackets are nested more than {PROPERTY_DEPTH} deep.")
        elif word != ")":
            current.append(word)
        elif stack:
            stack[-1].append(current)
            current = stack.pop()
        else:
            raise GlassfoldError("a bracket is closed that was never opened.")
    if stack:
        raise GlassfoldError("a bracket is never closed.")
    return current


def _words(text: str) -> list[str]:
    text = _STRING_OR_COMMENT.sub(lambda m: "" if m[1] is None else f' "{quote(m[1])}" ', text)
    if "[" in text:
        text = " ".join(text.split())
        for spaced in (" [", "[ ", " ,", ", ", " ]"):
            text = text.replace(spaced, spaced.strip())
    return text.replace("(", " ( ").replace(")", " ) ").split()


def excerpt(expression: Expression) -> str:
    """Return the beginning of an expression, to quote in a message."""
    text = (
        expression if isinstance(expression, str) else f"({' '.join(map(excerpt, expression[:4]))})"
    )
    return text if len(text) <= 60 else text[:59] + "…"
