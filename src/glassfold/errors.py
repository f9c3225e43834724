"""The errors and warnings that a user can cause, and helpers for wording their messages."""

import importlib.util
import numbers
import re
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import TypeVar

T = TypeVar("T")
# What code raises when a file's contents are not of the shape that it expects. A handler
# that blames the file calls `raise_if_ours` first.
MALFORMED = (ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError)


class GlassfoldError(Exception):
    """An error of input or usage. Its message names the cause and, if certain, the remedy.

    Every error that a user can cause is one of these.

    Example:
        >>> try:
        ...     gf.activation("rleu")
        ... except gf.GlassfoldError as error:
        ...     print(error)
        There is no activation 'rleu'. Did you mean 'relu'?
    """


class GlassfoldWarning(UserWarning):
    """A warning that the work went on, but that something about the input deserves a look.

    It is a `UserWarning`, so Python's `warnings` module can silence it, or make it an error.

    Example:
        >>> import warnings
        >>> net = gf.dense(2, "softmax").init(gf.Array(1))
        >>> try:
        ...     with warnings.catch_warnings(action="error", category=gf.GlassfoldWarning):
        ...         gf.fit(net, [[0.0], [1.0]], [0, 1])
        ... except gf.GlassfoldWarning as warning:
        ...     print(warning)
        cross_entropy takes logits, but this network ends in a softmax. ...
    """


_WRONG_CALL = re.compile(r"keyword argument|positional argument|keyword-only argument")


def raise_if_ours(error: BaseException) -> None:
    """Re-raise an error caught while reading a file, if it is a bug and not the file's fault.

    A missing name or a call with the wrong arguments is a bug, in glassfold or in a library that
    has changed. A missing attribute of plain data is the file's fault, since a file may hold a
    number where a list should be.
    """
    if isinstance(error, AttributeError):
        is_data = type(error.obj).__module__ in ("builtins", "numpy") and error.name is not None
        if not is_data or isinstance(error.obj, type | ModuleType):
            raise error
    if isinstance(error, ImportError | NameError):
        raise error
    if isinstance(error, TypeError) and _WRONG_CALL.search(str(error)):
        raise error


_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def escape_controls(text: str) -> str:
    r"""Replace control characters by escapes: terminals act on them, and XML cannot hold them.

    >>> print(escape_controls("a\x1b[2Jb"))
    a\x1b[2Jb
    """
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, in the plural where needed.

    >>> counted(1, "row"), counted(1200, "row"), counted(2, "class")
    ('1 row', '1,200 rows', '2 classes')
    """
    if count != 1:
        noun = noun[:-1] + "ies" if noun.endswith("ry") else noun + "es"[not noun.endswith("s") :]
    return f"{count:,} {noun}"


def in_prose(words: Iterable[str]) -> str:
    """Join words with commas and a final "and".

    >>> in_prose("abc")
    'a, b and c'
    """
    *most, last = words
    return f"{', '.join(most)} and {last}" if most else last


def listed(items: Iterable[object], most: int = 8) -> str:
    """Quote the first few items, and count the rest.

    >>> listed("abcd", most=2)
    "'a', 'b' and 2 more"
    """
    shown = [repr(str(item)) for item in items]
    rest = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def shortened(text: str, most: int) -> str:
    """Return a text of up to `most` characters, with an ellipsis where it was cut."""
    return text if len(text) <= most else text[: most - 1] + "…"


def format_ids(ids: Mapping[str, object]) -> str:
    """Format a row's identifiers to follow its number.

    >>> "Row 3" + format_ids({"account": "A-17"}), "Row 3" + format_ids({})
    ('Row 3 (account A-17)', 'Row 3')
    """
    return f" ({', '.join(f'{name} {value}' for name, value in ids.items())})" * bool(ids)


def aligned(rows: list[list[str]], left: int = 1) -> str:
    """Format a table as text, with the first `left` columns flush left and the rest flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.ljust] * left + [str.rjust] * (len(widths) - left)
    lines = ("  ".join(map(lambda pad, *cell: pad(*cell), pads, row, widths)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def unknown(what: str, name: object, known: Iterable[str]) -> GlassfoldError:
    """Return the error for an unknown name, suggesting the nearest known one."""
    import difflib  # which no command should wait for unless it fails

    by_case = {option.casefold(): option for option in known}
    nearest = difflib.get_close_matches(str(name).casefold(), by_case, n=1)
    if nearest:
        advice = f"Did you mean {by_case[nearest[0]]!r}?"
    else:
        advice = f"Choose from {listed(by_case.values(), most=25)}."
    return GlassfoldError(f"There is no {what} {name!r}. {advice}")


def choose(what: str, name: object, options: Mapping[str, T]) -> T:
    """Return the option with this name, or raise an error that suggests the nearest."""
    if not isinstance(name, str) or name not in options:
        raise unknown(what, name, options)
    return options[name]


def require_extra(module: str, extra: str, package: str = "") -> None:
    """Raise an error that says how to install an optional package, if it is missing."""
    if importlib.util.find_spec(module) is None:
        package = package or module
        raise GlassfoldError(
            f"This needs the {package} package. Install it with: pip install {package}\n"
            f'In a clone of glassfold, pip install ".[{extra}]" brings all that goes with it.'
        )


def whole_number(what: str, value: object, least: int = 1) -> int:
    """Check that an argument is a whole number of at least `least`, and return it as an int."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise GlassfoldError(f"{what} must be a whole number of at least {least}, not {value!r}.")
    return int(value)
