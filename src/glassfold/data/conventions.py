"""The user's options for reading ambiguous files, such as the decimal mark or order of dates."""

import contextlib
import contextvars
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from glassfold.errors import GlassfoldError, choose


class Conventions(NamedTuple):
    decimal: str | None = None
    day_first: bool | None = None
    header: bool | None = None
    columns: tuple[str, ...] | None = None  # the names, for a file with no header
    sheet: str | None = None
    encoding: str | None = None
    # These come from the model and not from the user: the training file's columns, in order.
    trained_on: tuple[str, ...] = ()
    had_header: bool = True


_current = contextvars.ContextVar("conventions", default=Conventions())  # noqa: B039
conventions = _current.get


@contextlib.contextmanager
def assuming(**changes: Any) -> Iterator[None]:
    token = _current.set(conventions()._replace(**changes))
    try:
        yield
    finally:
        _current.reset(token)


def reading(
    *,
    decimal: str | None = None,
    dates: str | None = None,
    header: bool | None = None,
    columns: str | Iterable[str] | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
) -> contextlib.AbstractContextManager[None]:
    """Say how tables are read within a `with` block. What is not given is detected.

    Args:
        decimal: the decimal mark, "point" or "comma".
        dates: "day-first" or "month-first".
        header: whether the first row names the columns.
        columns: the names, for a file that has no header.
        sheet: the name of a workbook's sheet.
        encoding: any that Python knows, such as "cp1251". It holds for every text file.

    Returns:
        A context manager.

    Example:
        >>> from pathlib import Path
        >>> rows = "".join(f"{n % 7},5;{'да' if n % 7 > 3 else 'нет'}\\n" for n in range(60))
        >>> _ = Path("rows.csv").write_text("x;y\\n" + rows, encoding="cp1251")
        >>> with gf.reading(encoding="cp1251", decimal="comma"):
        ...     gf.train("rows.csv", "y", epochs=1).predict("rows.csv").to_dict()["classes"]
        ['да', 'нет']
    """
    given: dict[str, Any] = {"header": header, "sheet": sheet, "encoding": encoding}
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise GlassfoldError(
            f"There is no text encoding {encoding!r}. The encoding must be a name such as utf-8 or "
            "cp1251."
        ) from None
    if decimal is not None:
        given["decimal"] = choose(
            "decimal mark", decimal, {"point": ".", "comma": ",", ".": ".", ",": ","}
        )
    if dates is not None:
        given["day_first"] = choose(
            "order of dates", dates, {"day-first": True, "month-first": False}
        )
    if columns is not None:
        names = columns.split(",") if isinstance(columns, str) else columns
        given["columns"] = tuple(str(name).strip() for name in names)
        if not all(given["columns"]):
            raise GlassfoldError(
                "--columns has an empty name. Give a name for each column, with commas between "
                "them."
            )
    return assuming(**{name: value for name, value in given.items() if value is not None})
