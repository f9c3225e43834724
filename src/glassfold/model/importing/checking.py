"""Comparing an imported model of a table with its source, on every row of the user's data.

The source gets the cells as they are, and not as glassfold reads them, so a misreading shows.
"""

import math
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from glassfold.data.readers.cells import FLAGS, Cells, text_key
from glassfold.data.readers.tables import Table
from glassfold.data.schema.columns import BLANK_TO_PANDAS, CategoryColumn, Column, NumberColumn
from glassfold.errors import GlassfoldError, counted
from glassfold.files import PathLike
from glassfold.formats.agreement import Agreement
from glassfold.formats.shares import ColumnEffect
from glassfold.ndarrays import Floats, Ints

Source = Callable[[Ints], Floats]  # from the positions of some rows to the source's outputs
_FLAGS_AS_NUMBERS = {text: float(answer == "yes") for text, answer in FLAGS.items()}
_MOST_KINDS = 256  # of odd rows, each of which takes a run of the source


def as_given(cells: Cells, column: Column, share: ColumnEffect) -> pd.Series:
    """Return a column's cells in the form that the original model expects.

    A data frame's cells are unchanged, and a file's are as pandas reads them. Numbers in text are
    parsed by glassfold's rules, which accept more forms.
    """
    is_text = any(isinstance(value, str) for value in share.categories)
    given = pd.Series(cells.texts()) if cells.typed is None else cells.typed.reset_index(drop=True)
    if not is_text and not pd.api.types.is_numeric_dtype(given):
        numbers = column.read(cells) if isinstance(column, NumberColumn) else cells.numbers()
        flags = cells.each(lambda text: _FLAGS_AS_NUMBERS.get(text_key(text), np.nan), float)
        is_flag = isinstance(column, CategoryColumn) and column.is_flag
        return pd.Series(np.where(np.isnan(numbers) & is_flag, flags, numbers))
    if cells.typed is not None:
        return given
    known = {str(value).strip(): value for value in share.categories}
    known = dict.fromkeys(BLANK_TO_PANDAS, share.blank_as) | known
    return pd.Series([known.get(text, text) for text in given], dtype=object)


def odd_cells(given: Sequence[pd.Series], shares: Sequence[ColumnEffect]) -> pd.DataFrame:
    """Return a table that marks each cell that is blank or an unknown category.

    A marked cell holds the `repr` of the value given, and every other cell is an empty string.
    """

    def spelt(cells: pd.Series, share: ColumnEffect) -> pd.Series:
        is_usual = cells.isin(share.categories) if share.categories else cells.notna()
        return cells[~is_usual].astype(object).map(repr).reindex(cells.index, fill_value="")

    return pd.DataFrame(dict(enumerate(map(spelt, given, shares))))


def compare_on_rows(
    name: str, source: Source, ours: Floats, table: Table, odd: pd.DataFrame
) -> Agreement:
    """Refuse the import unless its outputs, `ours`, match the original model's on the table.

    Rows that the original rejects are skipped. `odd` marks the blank and unknown cells.
    """
    with warnings.catch_warnings(action="ignore"):
        positions, theirs = _run_on_accepted_rows(name, source, table, odd)
    is_answered = np.isfinite(theirs).reshape(len(theirs), -1).all(1)
    if not is_answered.any():
        raise GlassfoldError(
            f"The import cannot be checked, since {name} gives no finite output for any row of "
            f"{table.source}. Give data on which the original model works."
        )
    positions, theirs = positions[is_answered], theirs[is_answered]
    rows = f"{counted(len(positions), 'row')} of {table.source}"
    if others := len(table) - len(positions):
        rows += f" (it gave no answer for the other {others:,})"
    return Agreement.of(name, ours[positions], theirs, rows)


def _run_on_accepted_rows(
    name: str, source: Source, table: Table, odd: pd.DataFrame
) -> tuple[Ints, Floats]:
    """Return the positions of the rows that the original model accepts, and its outputs for them.

    If it rejects the whole table, the rows are grouped by their blank and unknown cells, and each
    group is tried alone. So a row is never left out just because glassfold cannot read it.
    """
    everything = np.arange(len(table))
    try:
        return everything, source(everything)
    except Exception as error:  # each library has errors of its own
        refusal = error
    kinds = odd.assign(always="").groupby([*odd.columns, "always"]).indices
    answered: list[tuple[Ints, Floats]] = []
    for cells_of_kind, positions in sorted(kinds.items(), key=lambda p: -len(p[1]))[:_MOST_KINDS]:
        try:
            answered.append((np.asarray(positions), source(np.asarray(positions))))
        except Exception as error:
            if not any(cells_of_kind):  # type: ignore[arg-type]
                refusal, answered = error, []
                break
    if not answered:
        raise GlassfoldError(
            f"The import cannot be checked, since {name} does not take the rows of "
            f"{table.source}: {refusal}"
        ) from refusal
    taken, outputs = zip(*answered, strict=True)
    return np.concatenate(taken), np.concatenate(outputs)


def run_onnx(path: PathLike, numbers: Floats, takes_blank: Sequence[bool]) -> Source:
    """Return a function that runs an ONNX file in onnxruntime, on chosen rows of `numbers`.

    It gives the file's first output. That is NaN for a row with a blank in a column where the file
    does not test for one (where `takes_blank` is False).
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    inputs = session.get_inputs()
    shapes = [[size if isinstance(size, int) else -1 for size in i.shape] for i in inputs]
    has_batch = sum(abs(math.prod(shape[1:])) for shape in shapes) == numbers.shape[1]
    examples = [[abs(size) for size in shape[has_batch:]] for shape in shapes]
    cuts = np.cumsum([math.prod(shape) for shape in examples])[:-1]
    at_once = shapes[0][0] if has_batch and shapes[0][0] > 0 else 4096 if has_batch else 1
    dtypes = [i.type[len("tensor(") : -1].replace("float", "float32") for i in inputs]

    def run_batch(batch: Floats) -> Floats:
        count = at_once if shapes[0][0] > 0 else len(batch)
        parts = np.split(np.resize(batch, (count, batch.shape[1])), cuts, axis=1)
        feeds = {
            given.name: part.reshape([count] * has_batch + shape).astype(dtype)
            for given, part, shape, dtype in zip(inputs, parts, examples, dtypes, strict=True)
        }
        return session.run(None, feeds)[0].reshape(count, -1)[: len(batch)]

    def run(rows: Ints) -> Floats:
        batches = np.split(numbers[rows], range(at_once, len(rows), at_once))
        is_undefined = (np.isnan(numbers[rows]) & ~np.array([takes_blank])).any(1, keepdims=True)
        return np.where(is_undefined, np.nan, np.vstack([*map(run_batch, batches)]))

    return run
