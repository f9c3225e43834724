"""The form in which each task takes its rows in a request, and how they become its data.

`predict` reads some strings as paths. None from a request may reach it in such a place.
"""

import base64
import binascii
import io
import math
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import FailFast, GetPydanticSchema
from pydantic_core import core_schema

from glassfold.core.types import Array, Seq, Token
from glassfold.data.kinds import Data
from glassfold.data.readers.cells import name_key
from glassfold.data.schema.columns import NumberColumn
from glassfold.errors import GlassfoldError
from glassfold.serve import limits
from glassfold.serve.what_if import typical_row

_PICTURE_FORMATS = "PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM"
_FLAG = "yes or no, true or false, or 1 or 0"
_SMALL_BYTES = 2**13


def expecting(kind: Any, words: str) -> Any:
    """Return a type for pydantic whose error says only that a value must be `words`."""

    def schema(source: Any, build: Any) -> core_schema.CoreSchema:
        message = f"Input should be {words}"
        return core_schema.custom_error_schema(build(source), "kind", custom_error_message=message)

    return Annotated[kind, GetPydanticSchema(schema)]


Cell: Any = expecting(float | str | bool | None, "a number, a text, true, false or null")


class Input(NamedTuple):
    """A column, or the one input of a model that has no columns."""

    name: str
    is_number: bool
    description: str
    shape: tuple[int, ...] = ()  # of one row's value; −1 where any length will do
    is_required: bool = True


class Form(NamedTuple):
    inputs: list[Input]
    row: Any  # the type of a row, for pydantic
    as_data: Callable[[list[Any]], Data]
    example: list[Any] | None  # rows that are made up
    has_columns: bool = False  # whether a row is an object of cells, and not just one value
    small_bytes: int = _SMALL_BYTES  # a body up to this size is answered in a moment


def _records(rows: list[Any]) -> Data:
    names = set[str]().union(*rows)
    limits.check_size(len(rows) * len(names), limits.CELLS, "cells")
    limits.check_size(sum(map(len, names)), limits.NAME_CHARACTERS, "characters of column names")
    return rows


def _of_columns(inputs: list[Input], example: list[Any] | None) -> Form:
    row = dict[str, Cell]
    one_row = sum(len(each.name) + 32 for each in inputs)
    return Form(inputs, row, _records, example, True, max(_SMALL_BYTES, 2 * one_row))


def _table(task: Any) -> Form:
    inputs = [
        Input(name, isinstance(column, NumberColumn), _FLAG if words == "flag" else words)
        for column, (name, words) in zip(task.columns, task.describe_inputs(), strict=True)
    ]
    ids = [name for name in task.roles.id if name not in task.layout.names]
    inputs += [Input(name, False, "an id, which is given back", (), False) for name in ids]
    return _of_columns(inputs, [typical_row(task)])


def _forecast(task: Any) -> Form:
    described = dict(task.describe_inputs())
    inputs = [Input(task.clock.name, False, f"the time: one row {task.frequency.describe()}")]
    inputs += [Input(name, False, "names the series") for name in task.naming]
    named = {each.name for each in inputs}
    readings = (each for each in task.readings if each.name not in named)
    inputs += [Input(each.name, not each.category, described[each.name]) for each in readings]
    return _of_columns(inputs, None)


def _of_values(
    task: Any, kind: Any, words: str, convert: Callable[[list[Any]], Data], example: Any
) -> Form:
    """Return the form of a task with one input. A row is its value, or an object that has it."""
    ((name, description),) = task.describe_inputs()

    def value(number: int, row: Any) -> Any:
        if not isinstance(row, dict):
            return row
        found = [row[key] for key in row if key == name]
        found = found or [row[key] for key in row if name_key(key) == name_key(name)]
        if len(found) != 1:
            raise GlassfoldError(f"Row {number} must have the key {name!r}, once.")
        return found[0]

    def as_data(rows: list[Any]) -> Data:
        return convert([value(number, row) for number, row in enumerate(rows, 1)])

    given = Input(name, not isinstance(example, str), f"{words}; {description}")
    row = expecting(kind | dict[str, kind | Cell], f"{words}, or an object with that as {name!r}")
    return Form([given], row, as_data, [example])


def _lines(values: list[Any]) -> list[str]:
    """Return each text as one line, in which no tab can end the sentence."""
    for number, text in enumerate(values, 1):
        if not isinstance(text, str):
            raise GlassfoldError(f"Row {number} must be a text.")
    return [text.translate({9: " ", 10: " ", 13: " "}) for text in values]


def _trees(values: list[Any]) -> Data:
    for number, line in enumerate(lines := _lines(values), 1):
        if not line.strip():  # it would be skipped, and the later answers would move up
            raise GlassfoldError(f"Row {number} is blank, but must be a tree in brackets.")
    return lines


def _text(task: Any) -> Form:
    if len(described := task.describe_inputs()) > 1:
        inputs = [Input(name, False, description) for name, description in described]
        example = [{each.name: "a text" for each in inputs}]
        return _of_columns(inputs, example)._replace(small_bytes=2**12)

    def as_records(texts: list[Any]) -> Data:
        return [{task.column: text} for text in texts]

    return _of_values(task, str, "a text", as_records, "a text")._replace(small_bytes=2**12)


def _language(task: Any) -> Form:
    return _text(task)._replace(small_bytes=2**9)


def _tree(task: Any) -> Form:
    form = _of_values(task, str, "a tree in brackets", _trees, "(_ (_ a) (_ tree))")
    return form._replace(small_bytes=2**12)


def _translation(task: Any) -> Form:
    return _of_values(task, str, "a sentence", _lines, "a sentence")._replace(small_bytes=2**9)


def as_array(nested: Any, what: str) -> np.ndarray:
    try:
        array = np.array(nested)
    except ValueError:
        array = np.zeros(0)
    if not array.size or array.dtype.kind not in "fiub":
        raise GlassfoldError(f"{what} must be numbers, in lists whose lengths agree.")
    return array


def _pixels(number: int, nested: Any) -> np.ndarray:
    pixels = as_array(nested, f"The pixels of row {number}")
    is_bytes = pixels.max() > 1 and not np.any(pixels % 1)
    if pixels.min() < 0 or pixels.max() > (255 if is_bytes else 1):
        raise GlassfoldError(
            f"The pixels of row {number} must be from 0 to 1, or whole numbers from 0 to 255."
        )
    return pixels.astype(np.float32) / np.float32(255 if is_bytes else 1)


def _opened(number: int, text: str) -> Any:
    """Open a picture file that is in base 64. Only its header is read as yet."""
    from PIL import Image

    encoded = text.partition(",")[2] if text.startswith("data:") else text
    try:
        content = base64.b64decode("".join(encoded.split()), validate=True)
        return Image.open(io.BytesIO(content), formats=_PICTURE_FORMATS)
    except Image.DecompressionBombError:
        limits.check_size(limits.PIXELS + 1, limits.PIXELS, "pixels")
    except (binascii.Error, OSError, ValueError, SyntaxError):
        raise GlassfoldError(
            f"Row {number} is not a picture. Send the file's bytes in base 64, as PNG, JPEG, BMP, "
            "GIF, TIFF, WebP or PPM. The service opens no path and no address."
        ) from None


def _pictures(values: list[Any]) -> Data:
    pictures = [
        _opened(number, each) if isinstance(each, str) else _pixels(number, each)
        for number, each in enumerate(values, 1)
    ]
    sizes = (each.shape[:2] if isinstance(each, np.ndarray) else each.size for each in pictures)
    limits.check_size(sum(map(math.prod, sizes)), limits.PIXELS, "pixels")
    return pictures


def _image(task: Any) -> Form:
    from PIL import Image

    Image.new("L", (8, 8), "grey").save(grey := io.BytesIO(), "PNG")
    words = "a picture file in base 64, or pixels as height × width × channels"
    example = base64.b64encode(grey.getvalue()).decode()
    form = _of_values(task, str | list[Any], words, _pictures, example)
    return form._replace(small_bytes=2**16)


def _bare(task: Any) -> Form:
    is_sequence = isinstance(task.dom, Seq)
    item = task.dom.item if is_sequence else task.dom
    if not isinstance(item, Array | Token):
        raise GlassfoldError(
            f"This network takes {task.dom}, but only one that takes an array or a sequence can be "
            "served."
        )
    shape = (-1,) * is_sequence + (item.shape if isinstance(item, Array) else ())
    example = np.zeros(np.abs(shape).astype(int), float if isinstance(item, Array) else int)
    kind = list[Any] if shape else float
    form = _of_values(task, kind, "numbers", lambda xs: as_array(xs, "The rows"), example.tolist())
    small_bytes = max(_SMALL_BYTES, 32 * example.size)
    return form._replace(inputs=[form.inputs[0]._replace(shape=shape)], small_bytes=small_bytes)


_FORMS = {
    "table": _table,
    "forecast": _forecast,
    "text": _text,
    "image": _image,
    "language": _language,
    "circuit": _language,
    "tree": _tree,
    "translation": _translation,
    "bare": _bare,
}


def form_of(task: Any) -> Form:
    return _FORMS[task.name](task)


def list_of(row: Any) -> Any:
    return Annotated[list[row], FailFast()]
