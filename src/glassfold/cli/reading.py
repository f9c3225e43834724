"""The options that every command has for reading a table."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, cast

import typer

from glassfold.data.conventions import reading

F = TypeVar("F", bound=Callable[..., None])


def _text(metavar: str, help_: str) -> Any:
    return Annotated[str | None, typer.Option(metavar=metavar, help=help_, show_default=False)]


_OPTIONS = {
    "decimal": _text("point|comma", "The decimal mark, if the file does not show it."),
    "dates": _text("day-first|month-first", "Their order, if the file does not show it."),
    "header": Annotated[
        bool | None,
        typer.Option(help="Whether the first row names the columns.", show_default=False),
    ],
    "columns": _text("A,B,...", "The names, for a file with no header."),
    "sheet": _text("NAME", "Which sheet of an Excel file."),
}


def reads_tables(command: F) -> F:
    @functools.wraps(command)
    def wrapped(*arguments: Any, **options: Any) -> None:
        with reading(**{name: options.pop(name, None) for name in _OPTIONS}):
            command(*arguments, **options)

    own = inspect.signature(command)
    more = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in _OPTIONS.items()
    ]
    wrapped.__signature__ = own.replace(parameters=[*own.parameters.values(), *more])  # type: ignore[attr-defined]
    wrapped.__annotations__ = {**command.__annotations__, **_OPTIONS}
    return cast(F, wrapped)
