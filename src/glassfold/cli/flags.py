"""The arguments and flags that commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

from glassfold.cli.parsing import Argument, Option, switch
from glassfold.data.conventions import reading
from glassfold.tasks.options import COLUMNS, RADIUS, VARY, Options

F = TypeVar("F", bound=Callable[..., None])


option = Option


ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A model file.")]
AnyModel = Annotated[Path, Argument(metavar="MODEL", help="A model file, or an .onnx file.")]
Data = Annotated[
    Path, Argument(metavar="DATA", help="A file, a folder of pictures, or - for standard input.")
]
Json = Annotated[bool, switch("--json", "Print one JSON object.")]
Vary = Annotated[list[str] | None, option(*VARY)]
Radius = Annotated[float | None, option(*RADIUS)]
Within = Annotated[
    str | None, option("AMOUNT|N%", "Claim that a numeric prediction moves by at most this.")
]
Claims = Annotated[Path | None, option("FILE.toml", "A file of claims to prove.")]
Step = Annotated[int | None, option("N", "For a forecast: how many steps ahead; 1 by default.")]
_TYPES = {
    "N": int,
    "AMOUNT": float,
    "P": float,
    "DATA": Path,
    "FILE.toml": Path,
    VARY[0]: list[str],
    COLUMNS: list[str],
}


def _flag(name: str, metavar: str, help_: str, default: object = None) -> inspect.Parameter:
    """Return a parameter that is read as a flag.

    With no metavar it is a switch. A switch that is off by default gets no --no- form.
    """
    spelt = [f"--{name.replace('_', '-')}"] * (default is False)
    kind = _TYPES.get(metavar, str) if metavar else bool
    annotation = Annotated[kind | None, option(metavar, help_, *spelt)]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


_READING = [
    _flag("decimal", "point|comma", "The decimal mark, if the file does not show it."),
    _flag("dates", "day-first|month-first", "Their order, if the file does not show it."),
    _flag("header", "", "Whether the first row names the columns."),
    _flag("columns", "A,B,...", "The names, for a file with no header."),
    _flag("sheet", "NAME", "Which sheet of an Excel file."),
    _flag("encoding", "NAME", "Such as cp1251, for text that is not Unicode or Windows-1252."),
]


def _with_flags(command: F, flags: list[inspect.Parameter], position: int) -> F:
    """Insert flags into a command's signature, from which they are read."""
    parameters = inspect.signature(command).parameters.values()
    named = [p.replace(kind=p.KEYWORD_ONLY) for p in parameters if p.kind is not p.VAR_KEYWORD]
    named[position:position] = flags
    vars(command)["__signature__"] = inspect.Signature(named)
    command.__annotations__ = {p.name: p.annotation for p in named}
    return command


def with_options(names: str = "", position: int = 2) -> Callable[[F], F]:
    """Make a decorator that adds a flag to a command for each training option in `names`.

    With no `names`, every option gets a flag. The flags come after the command's first `position`
    parameters.
    """
    flags = [
        _flag(each.name, each.metadata["metavar"], each.metadata["help"], each.default)
        for each in fields(Options)
        if each.metadata.get("metavar") is not None and (not names or each.name in names.split())
    ]
    return lambda command: _with_flags(command, flags, position)


def reads_tables(command: F) -> F:
    """Give a command the flags that say how to read a table, such as --decimal."""

    @functools.wraps(command)
    def wrapped(*arguments: object, **options: Any) -> None:
        with reading(**{flag.name: options.pop(flag.name, None) for flag in _READING}):
            command(*arguments, **options)

    return _with_flags(cast(F, wrapped), _READING, len(inspect.signature(command).parameters))
