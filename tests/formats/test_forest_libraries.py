"""Trees from XGBoost, LightGBM, CatBoost and scikit-learn, against those libraries themselves."""

import gzip
import json
import pickle
import sys

import numpy as np
import pandas as pd
import pytest
from forest_sources import QUIET, ROUNDING, compare, fitted, predictions, saved, seen
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression

import glassfold as gf
from glassfold.formats.forests import is_forest, read_forest
from glassfold.formats.forests.city_hash import city_hash
from glassfold.formats.forests.cuts import single_cuts

random, ROWS = np.random.default_rng(0), 400
FRAME = pd.DataFrame(
    {
        "size in m": random.normal(size=ROWS),
        "town": pd.Categorical(random.choice(["Ayr", "Bath", "Cork", "Derry", "Ely"], ROWS)),
        "count": random.integers(-2, 3, ROWS).astype(float),
        "zone": pd.Categorical(random.choice([3, 4, 9, 20], ROWS)),
        "owner": pd.Categorical(random.choice(["yes", "no"], ROWS)),
    }
)
is_matched = FRAME.town.isin(["Ayr", "Derry"]) ^ FRAME.zone.isin([4, 20])
score = FRAME["size in m"] + 3 * is_matched + (FRAME["count"] == 0) + (FRAME.owner == "no")
score = (score + 2 * FRAME.town.isin(["Bath", "Ayr"]) + (FRAME.zone == 9)).to_numpy()
FRAME.loc[random.random(ROWS) < 0.1, "size in m"] = np.nan
NUMBERS = FRAME.astype({"zone": float})[["size in m", "count", "zone"]]
BLANK_TOWNS = FRAME.assign(town=FRAME.town.mask(FRAME.town == "Ayr").cat.remove_categories("Ayr"))
ORDERED = FRAME.assign(town=FRAME.town.cat.as_ordered())
TARGETS = {
    "amount": np.exp(score / 4),
    "share": 1 / (1 + np.exp(3 - score)),
    "pair": np.column_stack([score, np.sin(score)]),
    "two": (score > 3).astype(int),
    "three": np.digitize(score, [2, 4]),
    "words": np.array(["low", "mid", "high"])[np.digitize(score, [2, 4])],
}
SMALL = {
    "xgboost": {"n_estimators": 4, "max_depth": 3},
    "lightgbm": {"n_estimators": 4, "num_leaves": 8, "min_data_per_group": 5, "cat_smooth": 1},
    "catboost": {"iterations": 8, "depth": 4, "learning_rate": 0.3},
}


def fit(kind, target, frame=FRAME, fitting=None, **options):
    pytest.importorskip(library := kind.partition(".")[0])
    return fitted(kind, frame, TARGETS[target], fitting, **SMALL.get(library, {}) | options)


def assert_agrees(model, frame, files=()):
    result = compare(model, frame, files)
    assert result.splits > 0
    assert result.difference <= ROUNDING[read_forest(model, seen(frame)).library]


def case(kind, target, frame=FRAME, **options):
    name = " ".join(map(str, [kind.rpartition(".")[2], target, *options.values()]))
    return pytest.param(kind, target, frame, options, id=name)


XC, XR = "xgboost.XGBClassifier", "xgboost.XGBRegressor"
LC, LR = "lightgbm.LGBMClassifier", "lightgbm.LGBMRegressor"
CC, CR = "catboost.CatBoostClassifier", "catboost.CatBoostRegressor"
SK, FILLED, FEW = "sklearn.ensemble.", NUMBERS.fillna(0.1), {"n_estimators": 3, "max_depth": 3}
CASES = [
    case(XC, "two"),
    case(XC, "three", BLANK_TOWNS, max_cat_to_onehot=1),
    case(XC, "two", booster="dart", rate_drop=0.5),
    case(XC, "two", objective="multi:softprob", num_class=2),
    case(XC, "three", NUMBERS, multi_strategy="multi_output_tree"),
    case(XC, "three", objective="multi:softmax"),
    case(XC, "two", NUMBERS, tree_method="exact", gamma=8),
    case("xgboost.XGBRFClassifier", "three"),
    case("xgboost.XGBRFRegressor", "amount"),
    case(XR, "pair"),
    case(XR, "pair", multi_strategy="multi_output_tree"),
    case(XR, "share", objective="reg:logistic"),
    case(XR, "share", objective="binary:logistic"),
    case(XR, "amount", objective="reg:quantileerror", quantile_alpha=[0.2, 0.8]),
    *(case(XR, "amount", objective=o) for o in ("count:poisson", "reg:gamma", "reg:tweedie")),
    *(case(XR, "amount", objective=f"reg:{o}error") for o in ("absolute", "squaredlog")),
    case(LC, "two", BLANK_TOWNS, sigmoid=0.7),
    case(LC, "words"),
    case(LC, "three", objective="multiclassova", sigmoid=2),
    case(LC, "two", ORDERED, zero_as_missing=True),
    case(LC, "two", use_missing=False),
    case(LC, "three", boosting_type="rf", subsample=0.7, subsample_freq=1),
    case(LR, "amount", boosting_type="dart", drop_rate=0.5, skip_drop=0),
    case(LR, "amount", reg_sqrt=True),
    *(case(LR, "share", objective=o) for o in ("cross_entropy", "cross_entropy_lambda")),
    *(case(LR, "amount", objective=o) for o in ("poisson", "tweedie", "quantile", "huber")),
    case(CC, "two", max_ctr_complexity=4),
    case(CC, "words", max_ctr_complexity=3, nan_mode="Max"),
    case(CC, "three", loss_function="MultiClassOneVsAll", one_hot_max_size=9),
    case(CC, "two", loss_function="MultiClass", grow_policy="Lossguide"),
    case(CC, "two", NUMBERS, grow_policy="Depthwise"),
    case(CR, "amount", max_ctr_complexity=4, simple_ctr=["Buckets:TargetBorderCount=3", "Counter"]),
    case(CR, "amount", simple_ctr=["BinarizedTargetMeanValue", "Borders:TargetBorderCount=3"]),
    case(CR, "amount", loss_function="Poisson"),
    case(CR, "amount", loss_function="Tweedie:variance_power=1.5", ignored_features=[1]),
    case(CR, "pair", loss_function="MultiRMSE"),
    case("sklearn.tree.DecisionTreeClassifier", "words", NUMBERS, max_depth=5),
    case("sklearn.tree.ExtraTreeRegressor", "pair", NUMBERS, max_depth=5),
    case(SK + "RandomForestClassifier", "two", NUMBERS, **FEW),
    case(SK + "ExtraTreesRegressor", "amount", NUMBERS, **FEW),
    case(SK + "BaggingClassifier", "three", NUMBERS, n_estimators=3, max_samples=4, max_features=2),
    case(SK + "AdaBoostClassifier", "two", FILLED, n_estimators=4),
    case(SK + "AdaBoostClassifier", "three", FILLED, n_estimators=4),
    case(SK + "GradientBoostingClassifier", "two", FILLED, loss="exponential", **FEW),
    case(SK + "GradientBoostingClassifier", "three", FILLED, **FEW),
    case(SK + "GradientBoostingRegressor", "amount", FILLED, loss="huber", init="zero", **FEW),
    case(SK + "HistGradientBoostingClassifier", "words", BLANK_TOWNS, max_iter=3),
    case(SK + "HistGradientBoostingRegressor", "amount", max_iter=3, loss="poisson"),
]


@pytest.mark.parametrize(("kind", "target", "frame", "options"), CASES)
def test_an_import_agrees_with_its_source_at_every_split(kind, target, frame, options, tmp_path):
    model = fit(kind, target, frame, **options)
    assert_agrees(model, frame, saved(model, tmp_path))
    forest = read_forest(model, seen(frame))
    assert forest.is_classifier == hasattr(model, "predict_proba")
    assert forest.classes in (None, tuple(getattr(model, "classes_", ())))
    assert len(forest.forest.bias) == {"pair": 2, "three": 3, "words": 3}.get(
        target, len(options.get("quantile_alpha", [0.5]))
    )
