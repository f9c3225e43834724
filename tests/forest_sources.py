"""Fits trees in other libraries, and compares their imports with them at every split."""

import importlib
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax

from glassfold.formats.forests import read_forest

QUIET = {
    "xgboost": {"n_jobs": 1, "enable_categorical": True, "random_state": 0},
    "lightgbm": {"n_jobs": 1, "verbose": -1, "random_state": 0},
    "catboost": {"thread_count": 1, "verbose": 0, "allow_writing_files": False},
    "sklearn.ensemble": {"random_state": 0},
    "sklearn.tree": {"random_state": 0},
}
# As shares of the largest prediction, or of 1. XGBoost adds in float32, and the others in float64.
ROUNDING = {"XGBoost": 3e-6, "LightGBM": 1e-13, "CatBoost": 1e-13, "scikit-learn": 1e-10}


class Comparison(NamedTuple):
    splits: int  # that were tried
    rows: int
    difference: float  # as a share of the largest prediction, or of 1


def words(frame):
    return [name for name in frame if isinstance(frame[name].dtype, pd.CategoricalDtype)]


def seen(frame):
    return {name: frame[name].dropna().unique().tolist() for name in words(frame)}


def fitted(kind, frame, target, fitting=None, **options):
    """Fit the class with this full name, such as "xgboost.XGBClassifier"."""
    module, _, name = kind.rpartition(".")
    options |= {"cat_features": words(frame)} if module == "catboost" else {}
    model = getattr(importlib.import_module(module), name)(**QUIET[module] | options)
    with warnings.catch_warnings(action="ignore"):
        return model.fit(frame, target, **fitting or {})


def saved(model, folder):
    """Save a model in each of its library's formats that can be read, and return the paths."""
    library, path = type(model).__module__.partition(".")[0], Path(folder) / "model.json"
    if library == "xgboost":
        model.save_model(path), model.save_model(path.with_suffix(".ubj"))
        return [path, path.with_suffix(".ubj")]
    if library == "lightgbm":
        getattr(model, "booster_", model).save_model(path.with_suffix(".txt"))
        return [path.with_suffix(".txt")]
    if library == "catboost":
        model.save_model(str(path), format="json")
    return [path] * (library == "catboost")


def predictions(model, frame):
    """Return what the library itself predicts, with probabilities that add up to 1."""
    with warnings.catch_warnings(action="ignore"):
        if not hasattr(model, "predict_proba"):
            return model.predict(frame).reshape(len(frame), -1)
        chances = model.predict_proba(frame).astype(float)
    return chances / chances.sum(1, keepdims=True)


def around(cuts):
    """Return the cuts and the nearest float32s, with the next of each precision on both sides."""
    doubles = cuts[abs(cuts) < 3e38]
    singles = doubles.astype(np.float32)
    centres = doubles, singles, singles.astype(float)
    steps = [np.nextafter(xs, xs.dtype.type(way)) for xs in centres for way in (-np.inf, np.inf)]
    return np.concatenate([doubles, singles, *steps]).tolist()


def _reaching(trees, xs):
    """Return for each node a row that reaches it, or -1."""
    rows = np.full(len(trees.features), -1)
    rows[np.flatnonzero(trees.is_leaf)[trees.leaves(xs)]] = np.arange(len(xs))[:, None]
    for splits in trees.levels[::-1]:
        rows[splits] = np.maximum(rows[trees.left[splits]], rows[trees.left[splits] + 1])
    return rows


def trials(forest, frame):
    """Return the number of splits that the frame's rows reach, and rows that try each of them.

    A row that reaches a split is given each number around its cuts, or each category and a new one,
    and a blank. To those come the frame's rows, also with their columns shuffled.
    """
    table, names = frame.astype(object).to_numpy(), [*frame]
    xs, levels, tried = forest.encode(table.T), seen(frame), 0
    stages = [(forest.forest.trees, xs)]
    if forest.statistics is not None:
        wider = np.hstack([xs, forest.statistics.batch(xs)])
        stages = [(forest.forest.trees, wider), (forest.statistics.trees, xs)]
    changes = {}
    for trees, inputs in stages:
        rows, ends = _reaching(trees, inputs), np.cumsum(trees.cut_counts)
        for node in np.flatnonzero((rows >= 0) & ~trees.is_leaf & (trees.features < len(names))):
            feature, tried = trees.features[node], tried + 1
            if (values := levels.get(names[feature])) is None:
                values = [
                    0.0,
                    *around(trees.cuts[ends[node] - trees.cut_counts[node] : ends[node]]),
                ]
            elif forest.library != "XGBoost":  # which refuses a new category
                values = [*values, "new" if isinstance(values[0], str) else 10**6]
            is_word = names[feature] in levels
            if feature not in forest.refuses_blank and (forest.library, is_word) != ("CatBoost", 1):
                values = [*values, np.nan]
            changes |= dict.fromkeys((rows[node], feature, value) for value in values)
    rows, features, values = np.array([*changes], object).reshape(-1, 3).T
    changed = table[rows.astype(int)]
    changed[np.arange(len(changed)), features.astype(int)] = values
    shuffled = np.random.default_rng(0).permuted(table, axis=0)
    result = pd.DataFrame(np.vstack([table, shuffled, changed]), columns=names)
    for name in names:
        if name in levels:
            known = [*frame[name].cat.categories]
            known += [*{*result[name].dropna()} - {*known}]
            result[name] = pd.Categorical(result[name], known, frame[name].cat.ordered)
        else:
            result[name] = result[name].astype(float)
    return tried, result


def compare(model, frame, files=()):
    """Compare the import of a model, and of each of its files, with its own predictions."""
    forests = [read_forest(source, seen(frame)) for source in (model, *files)]
    splits, rows = trials(forests[0], frame)
    expected, columns, gaps = predictions(model, rows), rows.astype(object).to_numpy().T, []
    for forest in forests:
        ys = np.asarray(forest.with_link().batch(forest.encode(columns)))
        ys = softmax(ys, 1) if forest.is_classifier else ys
        assert ys.shape == expected.shape
        gaps.append(abs(ys - expected).max())
    gaps.append(abs(forests[0].run(columns[:, -300:]) - expected[-300:]).max())
    return Comparison(splits, len(rows), np.max(gaps) / max(1, abs(expected).max()))
