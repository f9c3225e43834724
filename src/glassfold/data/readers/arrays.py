"""Reads inputs for a bare network, which takes only numbers, from a NumPy file or a table."""

import io
import warnings
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from glassfold.data.readers.sources import first_block
from glassfold.data.readers.tables import read_table
from glassfold.errors import GlassfoldError
from glassfold.files import PathLike, read_unzipped


def read_array(path: PathLike) -> tuple[np.ndarray, list[str] | None]:
    """Return a file's numbers, and its column names if it is a table."""
    if not first_block(path).startswith(b"\x93NUMPY"):
        return _read_numeric_table(path)
    file = io.BytesIO(raw := read_unzipped(path))
    try:  # np.load would first ask for all the memory that the header claims
        is_version_1 = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        with warnings.catch_warnings(action="ignore"):  # about a header that Python 2 wrote
            shape, is_fortran, dtype = read_header(file)
        flat = np.frombuffer(raw, dtype, offset=file.tell())
        array = flat.reshape(shape, order="F" if is_fortran else "C")
    except (ValueError, TypeError, SyntaxError, TokenError, OverflowError, RecursionError):
        raise GlassfoldError(
            f"{path} is damaged, or holds objects and not numbers. Save an array of numbers with "
            "numpy.save."
        ) from None
    if array.dtype.kind not in "fiub" or not array.size or not np.isfinite(array).all():
        raise GlassfoldError(
            f"{path} must hold finite numbers, but it is empty or has NaN, infinity or a value "
            "that is not a real number."
        )
    return array.astype(dtype.newbyteorder("=")), None


def _read_numeric_table(path: PathLike) -> tuple[np.ndarray, list[str] | None]:
    table = read_table(path)
    columns = [table.column(name) for name in table.names]
    numbers = [cells.numbers() for cells in columns]
    for cells, values in zip(columns, numbers, strict=True):
        if np.isnan(values).any():
            raise GlassfoldError(
                f"Column {cells.name!r} of {path} has {cells.example(np.isnan(values))}, but this "
                "network takes only numbers."
            )
    return np.column_stack(numbers), [cells.name for cells in columns]
