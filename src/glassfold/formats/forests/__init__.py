"""Imports the trees of XGBoost, LightGBM, CatBoost and scikit-learn."""

import importlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from glassfold.core.term import Network
from glassfold.core.types import Mismatch
from glassfold.errors import MALFORMED, GlassfoldError, raise_if_ours, require_extra
from glassfold.files import PathLike, is_onnx, read_unzipped
from glassfold.formats.foreign import foreign_kind
from glassfold.formats.forests.checking import check_on_made_up_rows
from glassfold.formats.forests.imported import ImportedForest, Seen
from glassfold.limits import FOREST_BYTES

# The module here that reads each class, and the classes derived from it.
_READERS = {
    "xgboost": dict.fromkeys(["Booster", "XGBModel"], "xgboost"),
    "lightgbm": dict.fromkeys(["Booster", "LGBMModel"], "lightgbm"),
    "catboost": {"CatBoost": "catboost"},
    "sklearn": dict.fromkeys(
        [
            "DecisionTreeClassifier", "DecisionTreeRegressor", "ForestClassifier",
            "ForestRegressor", "BaseGradientBoosting", "BaseHistGradientBoosting",
            "BaseWeightBoosting", "BaggingClassifier", "BaggingRegressor",
        ],
        "scikit_learn",
    ),
}  # fmt: skip
_SOURCES = "XGBoost, LightGBM, CatBoost or scikit-learn"


def from_forest(source: Any, *, categories: Seen | None = None) -> Network:
    """Import the trees of XGBoost, LightGBM, CatBoost or scikit-learn as a network.

    A file needs no library. Where the library is installed, the result is checked against it on
    made-up rows. To use the model on a table by its columns' names, give it and the table to
    `gf.import_model`.

    Args:
        source: A fitted model, or its file: XGBoost's JSON or UBJSON, LightGBM's text,
            CatBoost's JSON, or an ONNX file of one tree operator.
        categories: The values of each categorical feature, by its name or place. CatBoost needs
            them, since it stores only their hashes.

    Returns:
        A float64 network from `Array(features)` to the raw outputs, before any link such as a
        sigmoid. Two classes have one output, which is about the second. NaN is a blank. A category
        is itself if all of its feature's are whole numbers, and otherwise its place in the list
        that the model stores, or for CatBoost in `categories`.

    Example:
        >>> from sklearn.tree import DecisionTreeRegressor
        >>> net = gf.from_forest(DecisionTreeRegressor().fit([[0.0], [1.0]], [1.0, 3.0]))
        >>> float(net([0.4])[0]), float(net([0.6])[0])
        (1.0, 3.0)
    """
    is_lists = isinstance(categories, Mapping) and not any(
        isinstance(values, str) or not hasattr(values, "__iter__") for values in categories.values()
    )
    if categories is not None and not is_lists:
        raise GlassfoldError(
            '`categories` must map features to lists of their values, as {"size": ["S", "L"]} does.'
        )
    if isinstance(source, str | os.PathLike) and is_onnx(source):
        require_extra("onnx", "onnx")
        return importlib.import_module(f"{__name__}.onnx_file").read_lone_forest(source)
    forest = read_forest(source, categories)
    check_on_made_up_rows(forest)
    return forest.net


def _reader_of(model: object) -> str | None:
    classes = ((kind.__module__.partition(".")[0], kind.__name__) for kind in type(model).__mro__)
    return next(filter(None, (_READERS.get(owner, {}).get(name) for owner, name in classes)), None)


def is_forest(source: object) -> bool:
    """Tell whether this is a model of trees, or a file that holds one, whatever its name."""
    if not isinstance(source, str | os.PathLike):
        return _reader_of(source) is not None
    is_file = Path(source).is_file() or Path(source).is_fifo()
    return is_file and (kind := foreign_kind(source)) is not None and kind.library is not None


def read_forest(source: Any, seen: Seen | None = None) -> ImportedForest:
    """Read a fitted model of trees, or its file.

    `seen` lists the values that the data has in each column of words or whole numbers, by the
    column's name or place. CatBoost needs them, since it stores hashes in place of its categories,
    and XGBoost and LightGBM do where what they store is incomplete. It may be a lazy mapping.
    """
    seen = {} if seen is None else seen
    if isinstance(source, str | os.PathLike):
        return _read_file(source, seen)
    if (reader := _reader_of(source)) is None:
        raise GlassfoldError(
            f"A {type(source).__name__} is not a model of trees from {_SOURCES}. For a pipeline or "
            "another kind of model, use gf.import_model."
        )
    if not _is_fitted(source):
        raise GlassfoldError(
            "This estimator is not fitted yet: call its `fit` method before importing it."
        )
    return importlib.import_module(f"{__name__}.{reader}").read_fitted(source, seen)


def _is_fitted(model: Any) -> bool:
    for question in ("__sklearn_is_fitted__", "is_fitted"):
        if hasattr(model, question):
            return getattr(model, question)()
    return hasattr(model, "n_features_in_") or not hasattr(model, "fit")


def _read_file(path: PathLike, seen: Seen) -> ImportedForest:
    if (kind := foreign_kind(path)) is None:
        raise GlassfoldError(
            f"{path} is not XGBoost's JSON or UBJSON, LightGBM's text, or CatBoost's JSON."
        )
    if kind.library is None or kind.remedy is not None:
        raise kind.error(path)
    reader = importlib.import_module(f"{__name__}.{kind.library.lower()}")
    try:
        with np.errstate(all="ignore"):
            return reader.read_file(read_unzipped(path, FOREST_BYTES), seen)
    except (*MALFORMED, Mismatch, RecursionError) as error:
        raise_if_ours(error)
        cause = "it is cut short, or is not as that library writes it"
        if isinstance(error, json.JSONDecodeError):
            cause = f"it is cut short, or its JSON is broken at line {error.lineno:,}"
        if isinstance(error, KeyError) and isinstance(error.args[0], str):
            cause = f"it has no {error.args[0][:40]!r}"
        raise GlassfoldError(
            f"{path} starts as {kind.description} does, but cannot be read as one: {cause}. Save "
            f"the model again with {kind.library}'s save_model."
        ) from error
