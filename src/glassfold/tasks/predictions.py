"""The result of `Model.predict`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, final

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike

from glassfold.data.coded import BLANK, Chained, Coded, Results, as_list, as_pandas
from glassfold.drawing.fans import Fan, save_fans
from glassfold.errors import GlassfoldError
from glassfold.files import PathLike
from glassfold.ndarrays import Bools

OF_ALL_ROWS = ("classes", "positive", "threshold", "coverage")  # the other details have rows


@final
@dataclass(frozen=True, eq=False)
class Predictions(Sequence[Any]):
    """A label or a number for each row, in order. It reads as a list, and as a NumPy array.

    A row that `strict` left undecided has None.
    """

    _values: Results
    _details: Mapping[str, Any] = field(default_factory=dict)  # further keys of the JSON
    _before: Mapping[str, Results] = field(default_factory=dict)  # further columns of the table
    _after: Mapping[str, Results] = field(default_factory=dict)
    _index: pd.Index | None = None  # of the DataFrame that they are for
    _fans: Sequence[Fan] = ()
    _undecided: int = 0  # rows

    def to_frame(self) -> pd.DataFrame:
        """Return the predictions as a table, with their probabilities, dates or intervals.

        Returns:
            A pandas DataFrame with a row for each prediction. Beside `prediction`, classes have a
            column `p(label)` each, and a forecast has the columns that name its series, `date`,
            `lower` and `upper`. A table's have its id columns, `lower` and `upper` for a quantity,
            any reasons, and `flags`. The predictions for a DataFrame's rows have its index.

        Example:
            >>> import pandas as pd
            >>> data = pd.DataFrame({"kg": np.arange(60) / 4, "pet": ["cat"] * 30 + ["dog"] * 30})
            >>> model = gf.train(data, target="pet", epochs=1)
            >>> frame = model.predict(data.tail(2)).to_frame()
            >>> list(frame.columns), list(frame.index)
            (['prediction', 'p(cat)', 'p(dog)', 'flags'], [58, 59])
        """
        columns = {name: as_pandas(column) for name, column in self._columns().items()}
        return pd.DataFrame(columns, self._index)

    def _columns(self) -> dict[str, Results]:
        is_wide = "largest" in self._after  # a vector has a column for each entry instead
        return {**self._before, **({} if is_wide else {"prediction": self._values}), **self._after}

    def to_dict(self) -> dict[str, Any]:
        """Return what `glassfold predict --json` prints."""
        details = self._details.items()
        return {
            "predictions": as_list(self._values),
            **{key: each if key in OF_ALL_ROWS else as_list(each) for key, each in details},
        }

    def plot(self, path: PathLike) -> None:
        """Draw a forecast: the history, forecast and interval of each of its first 12 series.

        Args:
            path: The file to write, which ends in .svg or .png.

        Example:
            >>> import pandas as pd
            >>> data = pd.DataFrame({"week": range(80), "sold": np.arange(80) % 4})
            >>> model = gf.train(data, "sold", time="week", horizon=4, epochs=1)
            >>> model.predict(data).plot("sold.svg")
        """

        if not self._fans:
            raise GlassfoldError(
                "Only a forecast has a plot. Use to_frame() to get other predictions as a table."
            )
        save_fans(self._fans, path)

    @cached_property
    def _list(self) -> list[Any]:
        return as_list(self._values)

    def __getitem__(self, index: int | slice) -> Any:
        return self._list[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._list)

    def __len__(self) -> int:
        return len(self._values)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._list, dtype)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Predictions | list):
            return self._list == list(other)
        return NotImplemented  # so that an array compares entry by entry

    def __repr__(self) -> str:
        return repr(self.to_frame())


def withhold(predictions: Predictions, is_withheld: Bools) -> Predictions:
    """Blank out these rows' predictions, with their probabilities or intervals."""

    def blanked(column: Any) -> Results:
        if isinstance(column, Coded):
            return Coded(np.where(is_withheld, BLANK, column.codes), column.values)
        return np.where(is_withheld, np.nan, column.T).T

    details, after = predictions._details.items(), predictions._after.items()
    return replace(
        predictions,
        _values=blanked(predictions._values),
        _details={key: each if key in OF_ALL_ROWS else blanked(each) for key, each in details},
        _after={name: blanked(column) for name, column in after},
        _undecided=int(is_withheld.sum()),
    )


def concatenate_predictions(parts: Iterable[Predictions], data: object) -> Predictions:
    """Concatenate the predictions that were made for consecutive parts of one table."""

    def whole(each: list[Mapping[str, Any]], shared: Sequence[str] = ()) -> dict[str, Any]:
        return {
            key: first if key in shared else Chained([part[key] for part in each])
            for key, first in each[0].items()
        }

    each, index = list(parts), data.index if isinstance(data, pd.DataFrame) else None
    if len(each) == 1:
        return each[0] if index is None else replace(each[0], _index=index)
    return Predictions(
        Chained([part._values for part in each]),
        whole([part._details for part in each], OF_ALL_ROWS),
        whole([part._before for part in each]),
        whole([part._after for part in each]),
        index,
        _undecided=sum(part._undecided for part in each),
    )
