"""Measures what a scikit-learn pipeline's preprocessing (all but its last step) does to a row.

With the supported steps, the preprocessed row is a sum of one vector for each column. Those vectors
are measured by running the pipeline on test rows, so none of its arithmetic is written again.
"""

import numbers
import warnings
from dataclasses import dataclass, field
from typing import Any, final

import numpy as np
import pandas as pd
from sklearn import compose, decomposition, feature_selection, impute, pipeline, preprocessing
from sklearn.utils import _safe_indexing

from glassfold.errors import GlassfoldError
from glassfold.formats.shares import ColumnEffect
from glassfold.ndarrays import Floats

_FAR = 2.0**40  # so that a large mean leaves the slope all its digits
_SCALERS = (
    *(preprocessing.StandardScaler, preprocessing.MinMaxScaler),
    *(preprocessing.MaxAbsScaler, preprocessing.RobustScaler),
)
_ENCODERS = preprocessing.OneHotEncoder, preprocessing.OrdinalEncoder, preprocessing.TargetEncoder
_PROJECTIONS = decomposition.PCA, decomposition.TruncatedSVD
# For each column between two steps, the input column that it still is, or None if it was computed.
SourceColumns = list[int | None]


def unsupported_error(what: str) -> GlassfoldError:
    return GlassfoldError(
        f"Cannot import this estimator: {what}. gf.from_sklearn takes multi-layer perceptrons and "
        "linear models, after scalers, simple imputers, encoders of categories, PCA and selectors."
    )


@final
@dataclass
class _ColumnUses:
    """Records which table columns a scikit-learn pipeline treats as numeric or as categorical."""

    categories: dict[int, list[Any]] = field(default_factory=dict)
    numbers: set[int | None] = field(default_factory=set)
    with_none: set[int] = field(default_factory=set)  # to an encoder, None is not NaN

    def follow(self, step: Any, origins: SourceColumns) -> SourceColumns:
        """Record whether a pipeline step reads its columns as numbers or as categories.

        Return, for each output of the step, the table column that it copies, or None if computed.
        """
        kind = type(step)  # a subclass may do anything
        is_plain = kind is preprocessing.FunctionTransformer and step.func is None
        if is_plain or step in (None, "passthrough"):
            return origins
        if step == "drop" or not origins:
            return []
        if kind is pipeline.Pipeline:
            for _, inner in step.steps:
                origins = self.follow(inner, origins)
            return origins
        if kind is compose.ColumnTransformer:
            names = getattr(step, "feature_names_in_", None)
            places = pd.DataFrame([range(len(origins))], columns=names)
            return [
                origin
                for _, inner, key in step.transformers_
                for chosen in [np.ravel(_safe_indexing(places, key, axis=1)).astype(int)]
                for origin in self.follow(inner, [origins[i] for i in chosen])
            ]
        if kind is impute.SimpleImputer and pd.isna(step.missing_values):
            kept = step.keep_empty_features | ~pd.isna(step.statistics_)
            flags = len(step.indicator_.features_) if step.add_indicator else 0
            return [origins[i] for i in np.flatnonzero(kept)] + [None] * flags
        if isinstance(step, feature_selection.SelectorMixin):
            return [origins[i] for i in step.get_support(indices=True)]
        if kind in _ENCODERS:
            for origin, values in zip(origins, step.categories_, strict=True):
                if origin is None:
                    raise unsupported_error(
                        f"the {kind.__name__} reads a column that was computed by an earlier step"
                    )
                if any(value is None for value in values):
                    self.with_none.add(origin)
                known = [*self.categories.get(origin, ()), *values[~pd.isna(values)]]
                self.categories[origin] = list(dict.fromkeys(known))
        elif kind in (*_SCALERS, *_PROJECTIONS) and not getattr(step, "clip", False):
            self.numbers.update(origins)
        else:
            raise unsupported_error(f"the pipeline has the step {step!r}, which is not supported")
        return [None] * len(step.get_feature_names_out())


@final
class Preparation:
    """A pipeline's preprocessing, as a constant vector plus a vector from each input column."""

    def __init__(self, steps: Any, names: list[str] | None, count: int) -> None:
        """Measure what each of `count` columns adds to the output of the pipeline `steps`.

        `steps` is None if there is no preprocessing.
        """
        self.steps, self.names, uses = steps, names, _ColumnUses()
        uses.numbers.update(uses.follow(steps, [*range(count)]))
        if uses.numbers & uses.categories.keys():
            raise unsupported_error(
                "the pipeline reads one column both as a number and as a category"
            )
        for column, values in uses.categories.items():
            if odd := [v for v in values if not isinstance(v, str | numbers.Real | np.bool_)]:
                raise unsupported_error(
                    f"the pipeline encodes column {names[column] if names else column!r}, whose "
                    f"categories are neither text nor numbers, such as {odd[0]!r}. Turn them into "
                    "text first"
                )
        self.categories, self._with_none = uses.categories, uses.with_none
        self._first = [(self.categories.get(i) or [0.0])[0] for i in range(count)]
        self.constant: Floats = self._probe(0, self._first[:1])[0]
        # A column that nothing reads may hold anything, so it needs no place in a model.
        self.is_read = [i in uses.numbers or i in uses.categories for i in range(count)]
        self.shares = [self._share(i) for i in range(count)]

    def table(self, columns: list[Any]) -> Any:
        """Put columns into the form that the estimator was fitted on, a DataFrame or an array."""
        frame = pd.DataFrame(dict(enumerate(columns)))
        return frame.to_numpy() if self.names is None else frame.set_axis(self.names, axis=1)

    def _probe(self, column: int, values: list[Any]) -> Floats:
        """Run the pipeline with each of these values in one column, and fixed values elsewhere."""
        columns = [[value] * len(values) for value in self._first]
        is_text = isinstance(self._first[column], str) or column in self._with_none
        columns[column] = pd.Series(values, dtype=object if is_text else None)  # type: ignore[call-overload]
        with warnings.catch_warnings(action="ignore"):  # of unknown categories
            table = self.table(columns)
            table = table if self.steps is None else self.steps.transform(table)
        return np.asarray(table.toarray() if hasattr(table, "toarray") else table, float)

    def _try_value(self, column: int, value: Any) -> Floats | None:
        """Return the vector that `value`, in this column, adds to the preprocessed row.

        Return None if the pipeline rejects the value, or the vector is not finite.
        """
        try:
            added = self._probe(column, [value])[0] - self.constant
        except (ValueError, TypeError):
            return None
        return added if np.isfinite(added).all() else None

    def _share(self, column: int) -> ColumnEffect:
        name = self.names[column] if self.names else None
        blank_as = None if column in self._with_none else np.nan
        blank = self._try_value(column, blank_as)
        if not (known := self.categories.get(column)):
            slope = (self._probe(column, [_FAR])[0] - self.constant) / _FAR
            return ColumnEffect(name, slope, blank=blank)
        other = "".join(map(str, known)) + "?" if isinstance(known[0], str) else max(known) + 1
        rows = self._probe(column, known) - self.constant
        return ColumnEffect(
            name, None, tuple(known), rows, blank, self._try_value(column, other), blank_as
        )
