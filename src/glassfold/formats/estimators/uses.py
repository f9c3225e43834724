"""Follows a table's columns through a pipeline, to learn which are numbers and which categories."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias, final

import numpy as np
import pandas as pd
from sklearn import compose, decomposition, feature_selection, impute, pipeline, preprocessing
from sklearn.utils import _safe_indexing

from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Ints

_AFFINE = (
    *(preprocessing.StandardScaler, preprocessing.MinMaxScaler),
    *(preprocessing.MaxAbsScaler, preprocessing.RobustScaler),
    *(decomposition.PCA, decomposition.TruncatedSVD),
)
_NUMERIC = (
    *(preprocessing.KBinsDiscretizer, preprocessing.Binarizer, preprocessing.SplineTransformer),
    *(preprocessing.PowerTransformer, preprocessing.QuantileTransformer),
    preprocessing.PolynomialFeatures,
)
_ENCODERS = preprocessing.OneHotEncoder, preprocessing.OrdinalEncoder, preprocessing.TargetEncoder
# For the columns between two steps, the table column that each still is, or None if it was
# computed. The list may stop short of computed columns at the end.
Origins: TypeAlias = list[int | None]


def unsupported_error(what: str) -> GlassfoldError:
    return GlassfoldError(f"Cannot import this estimator: {what}.")


def is_passthrough(step: Any) -> bool:
    is_plain = type(step) is preprocessing.FunctionTransformer and step.func is None
    return is_plain or step in (None, "passthrough")


def branches(step: Any) -> Iterator[tuple[str, Any, Any, Ints]]:
    """Yield each working part of a `ColumnTransformer`, with its name, its key to the columns that
    it reads, and their positions."""
    names = getattr(step, "feature_names_in_", None)
    places = pd.DataFrame([range(step.n_features_in_)], columns=names)
    for name, inner, key in step.transformers_:
        if len(chosen := np.ravel(_safe_indexing(places, key, axis=1))) and inner != "drop":
            yield name, inner, key, chosen.astype(int)


@final
@dataclass
class ColumnUses:
    """Records how the steps of pipelines read each column of a table."""

    categories: dict[int, list[Any]] = field(default_factory=dict)
    numbers: set[int | None] = field(default_factory=set)
    opaque: set[int | None] = field(default_factory=set)  # read by code that may do anything
    with_none: set[int] = field(default_factory=set)  # to an encoder, None is not NaN
    with_dtype: set[int] = field(default_factory=set)  # which a forest takes as categories
    foreign: list[str] = field(default_factory=list)  # the steps that are not scikit-learn's
    is_affine: bool = True  # in every number

    def add_categories(self, origin: int | None, values: Any) -> None:
        self.is_affine &= origin is not None
        if origin is not None:
            self.with_none |= {origin for value in values if value is None}
            known = [*self.categories.get(origin, ()), *(v for v in values if not pd.isna(v))]
            self.categories[origin] = list(dict.fromkeys(known))

    def follow(self, step: Any, origins: Origins) -> Origins:
        """Record how a step reads its columns, and return the origins of its outputs."""
        kind = type(step)  # a subclass may do anything
        if is_passthrough(step):
            return origins
        if step == "drop":
            return []
        origins = origins + [None] * (getattr(step, "n_features_in_", 0) - len(origins))
        if kind is pipeline.Pipeline:
            for _, inner in step.steps:
                origins = self.follow(inner, origins)
            return origins
        if kind is compose.ColumnTransformer:
            outputs: Origins = []
            for name, inner, _, chosen in branches(step):
                outputs += [None] * (step.output_indices_[name].start - len(outputs))
                outputs += self.follow(inner, [origins[i] for i in chosen])
            return outputs
        if kind is impute.SimpleImputer and pd.isna(step.missing_values):
            kept = step.keep_empty_features | ~pd.isna(step.statistics_)
            return [origins[i] for i in np.flatnonzero(kept)]
        if isinstance(step, feature_selection.SelectorMixin):
            return [origins[i] for i in step.get_support(indices=True)]
        if kind in _ENCODERS:
            for origin, values in zip(origins, step.categories_, strict=True):
                self.add_categories(origin, values)
        elif kind is pipeline.FeatureUnion:
            for _, inner in step.transformer_list:
                self.numbers.update(self.follow(inner, origins))
        elif kind in (*_AFFINE, *_NUMERIC):
            self.numbers.update(origins)
            self.is_affine &= kind in _AFFINE and not getattr(step, "clip", False)
        else:
            self.opaque.update(origins)
            self.is_affine = False
            self.foreign += [kind.__name__] * (not kind.__module__.startswith("sklearn."))
        return []
