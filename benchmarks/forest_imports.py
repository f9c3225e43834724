"""Whether imported trees agree with their libraries at every split, on the 11 real tables.

python benchmarks/forest_imports.py DATA_FOLDER [TABLE ...]

Each model is imported as fitted and from each of its files. A row that reaches a split is given the
split's threshold, the floats around it, a blank, and each category and an unseen one.
"""

import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from table_data import QUANTITIES, TABLES, parts

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from forest_sources import ROUNDING, compare, fitted, saved, words

ROWS, TREES = 2_000, 24
XGBOOST, LIGHTGBM = {"max_depth": 4}, {"num_leaves": 15}
CATBOOST, FOREST = {"depth": 5, "max_ctr_complexity": 4}, {"max_depth": 5}
# By library and kind: the start of the class's name, what it calls its rounds, and its options.
KINDS = {
    ("XGBoost", "boosted"): ("xgboost.XGB", "n_estimators", XGBOOST),
    ("XGBoost", "DART"): (
        "xgboost.XGB", "n_estimators", XGBOOST | {"booster": "dart", "rate_drop": 0.3}
    ),
    ("XGBoost", "averaged"): ("xgboost.XGBRF", "n_estimators", XGBOOST),
    ("LightGBM", "boosted"): ("lightgbm.LGBM", "n_estimators", LIGHTGBM),
    ("LightGBM", "DART, zero is missing"): (
        "lightgbm.LGBM", "n_estimators",
        LIGHTGBM | {"boosting_type": "dart", "zero_as_missing": True},
    ),
    ("LightGBM", "averaged"): (
        "lightgbm.LGBM", "n_estimators",
        LIGHTGBM | {"boosting_type": "rf", "subsample": 0.7, "subsample_freq": 1},
    ),
    ("CatBoost", "symmetric"): ("catboost.CatBoost", "iterations", CATBOOST),
    ("CatBoost", "not symmetric"): (
        "catboost.CatBoost", "iterations",
        {"depth": 4, "grow_policy": "Depthwise", "nan_mode": "Max"},
    ),
    ("scikit-learn", "one tree"): ("sklearn.tree.DecisionTree", "max_depth", {"max_depth": 9}),
    ("scikit-learn", "random forest"): ("sklearn.ensemble.RandomForest", "n_estimators", FOREST),
    ("scikit-learn", "extra trees"): ("sklearn.ensemble.ExtraTrees", "n_estimators", FOREST),
    ("scikit-learn", "boosted"): ("sklearn.ensemble.GradientBoosting", "n_estimators", {}),
    ("scikit-learn", "histograms"): (
        "sklearn.ensemble.HistGradientBoosting", "max_iter", {"max_leaf_nodes": 15}
    ),
}  # fmt: skip


def prepared(frame, start):
    """The table as people give it to this class: some take no words, and some no blanks."""
    if start.startswith("catboost"):
        filled = {name: frame[name].astype(object).fillna("(none)") for name in words(frame)}
        return frame.assign(**{name: cells.astype("category") for name, cells in filled.items()})
    if start.startswith("sklearn") and "Hist" not in start:
        frame = frame.assign(**{name: frame[name].cat.codes for name in words(frame)})
        return frame.fillna(-1) if "Boosting" in start else frame
    return frame


def results(folder, table):
    frame, _, target = parts(folder, table, seed=0)
    frame = frame[:ROWS].reset_index(drop=True)
    ys, task, rounds = frame.pop(target), "Regressor", TREES
    if table not in QUANTITIES:
        ys, task = ys.astype("category").cat.codes, "Classifier"
        rounds = TREES if ys.nunique() == 2 else 2  # a round may have a tree for each class
    frame = frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category"))
    for kind, (start, count, options) in KINDS.items():
        rows = prepared(frame, start)
        model = fitted(start + task, rows, ys, **{count: rounds} | options)
        with tempfile.TemporaryDirectory() as scratch:
            yield kind, compare(model, rows, saved(model, scratch))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    by_kind = defaultdict(list)
    for table in sys.argv[2:] or TABLES:
        for kind, result in results(sys.argv[1], table):
            by_kind[kind].append(result)
            if not result.difference <= ROUNDING[kind[0]]:
                print(f"{table}: {' '.join(kind)} differs by {result.difference:.2g}", flush=True)
    print("| Library | Kind | Models | Splits | Rows | Largest difference |")
    print("| --- " * 6 + "|")
    for (library, kind), each in by_kind.items():
        splits, rows, gaps = zip(*each, strict=True)
        cells = library, kind, len(each), f"{sum(splits):,}", f"{sum(rows):,}", f"{max(gaps):.1e}"
        print("|", " | ".join(map(str, cells)), "|")
    sys.exit(any(not r.difference <= ROUNDING[kind[0]] for kind in by_kind for r in by_kind[kind]))
