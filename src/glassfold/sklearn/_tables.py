"""How the estimators fit data that is read as a table: by `gf.train`, on all its rows."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from glassfold.data.notes import muting
from glassfold.data.readers.cells import FLAGS, category_key
from glassfold.data.readers.tables import as_pandas, read_table
from glassfold.errors import GlassfoldError
from glassfold.model.model import Model
from glassfold.model.train import train
from glassfold.ndarrays import Floats

COLUMN_OPTIONS = (
    *("ignore", "id", "protected", "categorical", "numeric"),
    *("increasing", "decreasing", "split_by", "split_in_time"),
)
_TARGET, _WEIGHT = "(target)", "(weight)"


class _InputError(GlassfoldError, ValueError):
    """A GlassfoldError that is also the ValueError which scikit-learn expects for bad input."""


@contextlib.contextmanager
def as_value_errors() -> Iterator[None]:
    try:
        yield
    except GlassfoldError as error:
        raise _InputError(str(error)) from None


def has_text_or_dates(X: Any) -> bool:
    """Return whether `X` is a data frame with a column that cannot be read as numbers."""
    if not isinstance(frame := as_pandas(X), pd.DataFrame):
        return False
    try:
        frame.select_dtypes(exclude="number").astype(object).fillna(0).astype(float)
    except (TypeError, ValueError):
        return True
    return False


def as_frame(X: Any, names: np.ndarray | None) -> pd.DataFrame:
    """Return `X` as a data frame with these column names, or else x0, x1 and so on."""
    frame = pd.DataFrame(as_pandas(X)).reset_index(drop=True)
    return frame.set_axis(
        [f"x{i}" for i in range(frame.shape[1])] if names is None else names, axis=1
    )


def label_texts(classes: np.ndarray) -> list[str]:
    """Return each class as text, for the target column that `gf.train` reads.

    If `gf.train` would read two texts as one class, or a text as a missing value, each text gets
    its class's index in front.
    """
    keys = {FLAGS.get(key, key).rstrip(".") for key in (category_key(str(c)) for c in classes)}
    are_clear = len(keys - {""}) == len(classes)
    return [str(label) if are_clear else f"{n}: {label}" for n, label in enumerate(classes)]


def fit_table(
    frame: pd.DataFrame, ys: np.ndarray, weights: Floats | None, options: Mapping[str, Any]
) -> Model:
    """Train a Model on all the rows. An option may name a column by its position.

    A column with a numeric dtype is never dropped for looking like a row identifier. No rows are
    held out, so the model's test scores are of rows that it learnt from, and are marked as such.
    """

    def names(given: Any) -> list[Any]:
        each: Any = [] if given is None else np.ravel(np.array(given, object))
        return [frame.columns[one] if one in range(frame.shape[1]) else one for one in each]

    named: dict[str, Any] = {option: names(options[option]) for option in COLUMN_OPTIONS}
    categories = {read_table(frame[:1]).column(str(name)).name for name in named["categorical"]}
    named["numeric"] += [
        name for name in frame.select_dtypes("number") if str(name).strip() not in categories
    ]
    for option in ("split_by", "split_in_time"):
        named[option] = named[option][0] if named[option] else None
    table = frame.assign(**{_TARGET: ys}, **({} if weights is None else {_WEIGHT: weights}))
    weight = None if weights is None else _WEIGHT
    given = {**options, **named}
    with muting("overlap"):
        return train(table, _TARGET, test=table[:2000], weight=weight, progress=False, **given)


def run_model(model: Model, frame: pd.DataFrame) -> Floats:
    """Run the model in float64, so that a row's answer does not depend on its batch."""
    with as_value_errors(), model._reading():
        xs, _ = model._parts.subject(frame).inputs(np.arange(len(frame)))
    return np.asarray(model.net.astype("float64").batch(xs))
