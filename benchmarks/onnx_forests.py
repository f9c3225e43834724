"""Compares imported ONNX files of trees, linear models and perceptrons with onnxruntime.

    python benchmarks/onnx_forests.py DATA_FOLDER [TABLE ...]

Each model is tried on held-out rows, at every threshold and one float either side of it, with a
blank in each column, and with an unseen category in each. It needs skl2onnx, onnxmltools, xgboost,
lightgbm and catboost.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import catboost
import lightgbm
import numpy as np
import onnx
import onnxmltools
import pandas as pd
import skl2onnx
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn import compose, ensemble, impute, linear_model, neural_network, preprocessing
from sklearn.pipeline import make_pipeline
from table_data import QUANTITIES, TABLES, parts

import glassfold as gf
from glassfold.core.primitives.forest import Forest
from glassfold.core.recursion import nodes
from glassfold.formats.onnx.runtime import session_of

ROWS, IMPORTED_ROWS = 2000, 300
ROUNDING = 2e-5  # of a probability, or of the largest prediction


def behind_a_pipeline(last, xs, ys):
    words = [name for name in xs if xs[name].dtype == object]
    numbers = make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    steps = compose.make_column_transformer(
        (numbers, [name for name in xs if name not in words]),
        (preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False), words),
    )
    return skl2onnx.to_onnx(make_pipeline(steps, last).fit(xs, ys), xs[:1])


def files(xs, codes, ys, is_quantity, folder):
    """Yield each kind of model: its name, its file, and whether it reads codes for the words."""
    kind = "Regressor" if is_quantity else "Classifier"
    lasts = {
        "random forest": getattr(ensemble, f"RandomForest{kind}")(10, max_depth=5, random_state=0),
        "boosting": getattr(ensemble, f"HistGradientBoosting{kind}")(max_iter=6, max_depth=3),
        "linear": linear_model.Ridge() if is_quantity else linear_model.LogisticRegression(),
        "perceptron": getattr(neural_network, f"MLP{kind}")(
            hidden_layer_sizes=8, max_iter=10, random_state=0
        ),
    }
    for name, last in lasts.items():
        yield name, behind_a_pipeline(last, xs, ys), False
    matrix, ys = codes.to_numpy(), ys if is_quantity else pd.factorize(ys, sort=True)[0]
    types = {"initial_types": [("input", FloatTensorType([None, matrix.shape[1]]))]}
    small = {"n_estimators": 6, "max_depth": 3, "n_jobs": 1}
    model = getattr(xgboost, f"XGB{kind}")(**small).fit(matrix, ys)
    yield "XGBoost", onnxmltools.convert_xgboost(model, **types), True
    words = [i for i, name in enumerate(xs) if xs[name].dtype == object]
    model = getattr(lightgbm, f"LGBM{kind}")(**small, verbose=-1)
    model.fit(matrix, ys, categorical_feature=words)
    yield "LightGBM", onnxmltools.convert_lightgbm(model, **types), True
    quiet = {"thread_count": 1, "verbose": 0, "allow_writing_files": False}
    model = getattr(catboost, f"CatBoost{kind}")(iterations=8, depth=4, **quiet).fit(matrix, ys)
    model.save_model(folder / "catboost.onnx", format="onnx")
    yield "CatBoost", onnx.load(folder / "catboost.onnx"), True


def awkward_rows(rows, model, file):
    """Return rows at the imported cuts and the file's own, with blanks, and with unseen words."""
    numbers = [name for name in rows if rows[name].dtype != object]
    cuts = [
        (f, c)
        for _, n in nodes(model.net)
        if isinstance(n, Forest)
        for f, e in n.trees.edges.items()
        for c in e
    ]
    pairs = {(numbers[f], cut) for f, cut in cuts if f < len(numbers) and abs(cut) < 1e30}
    lists = {a.name: a for a in file.graph.node[0].attribute}
    if "nodes_values" in lists:
        own = zip(lists["nodes_featureids"].ints, lists["nodes_values"].floats, strict=True)
        pairs |= {(numbers[feature], cut) for feature, cut in own if abs(cut) < 1e30}
    near = [
        (n, v)
        for n, c in sorted(pairs)
        for v in np.nextafter(np.float32(c), np.float32([-np.inf, c, np.inf]))
    ]
    blanks = [(name, np.nan if name in numbers else "") for name in rows]
    unseen = [(name, 999 if name in numbers else "never seen") for name in rows]

    def changed(cells):
        some = rows.sample(4 * len(cells), replace=True, random_state=0)
        names, values = (np.array([cell[i] for cell in cells * 4], object) for i in (0, 1))
        return pd.DataFrame(
            {n: np.where(names == n, values, some[n]).astype(rows[n].dtype) for n in rows}
        )

    return {
        "held out": rows,
        "thresholds": changed(near),
        "blank": changed(blanks),
        "unseen": changed(unseen),
    }


def in_onnxruntime(file, rows):
    session = session_of(file.SerializeToString(), threads=1)
    names = [given.name for given in session.get_inputs()]
    columns = [rows[[name]].to_numpy() for name in rows] if len(names) > 1 else [rows.to_numpy()]
    ys = session.run(None, dict(zip(names, columns, strict=True)))[-1]
    return pd.DataFrame(ys).to_numpy().reshape(len(rows), -1)


def compare(data, table, folder):
    train, test, target = parts(data, table, 0)
    frame = pd.concat([train[:ROWS], test[:IMPORTED_ROWS]], ignore_index=True)
    ys, is_number = frame.pop(target), pd.api.types.is_numeric_dtype
    xs = frame.apply(lambda c: c.astype("f") if is_number(c) else c.fillna("").astype(object))
    codes = xs.apply(lambda c: c if is_number(c) else pd.factorize(c)[0].astype("f"))
    fit, is_quantity = slice(len(frame) - len(test[:IMPORTED_ROWS])), table in QUANTITIES
    for kind, file, reads_codes in files(xs[fit], codes[fit], ys[fit], is_quantity, folder):
        onnx.save(file, folder / "model.onnx")
        rows = (codes if reads_codes else xs)[fit.stop :]
        model = gf.import_model(folder / "model.onnx", rows.assign(**{target: ys}), target)
        cases = awkward_rows(rows, model, file)
        every = pd.concat([each for each in cases.values() if len(each)], ignore_index=True)
        theirs, found = in_onnxruntime(file, every), model.predict(every)
        ours = np.array([*found])[:, None] if is_quantity else found.to_dict()["probabilities"]
        gaps = np.abs(ours - theirs).max(1) / np.abs(theirs).max()
        counts = {case: len(each) for case, each in cases.items()}
        yield {
            "table": table,
            "model": kind,
            **counts,
            "differ": int(np.sum(~(gaps <= ROUNDING))),
            "largest": gaps.max(),
        }


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    warnings.simplefilter("ignore")
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for table in sys.argv[2:] or TABLES:
            results += compare(sys.argv[1], table, Path(folder))
            print(pd.DataFrame(results[-7:]).to_string(index=False), flush=True)
    totals = pd.DataFrame(results).drop(columns="table").groupby("model", sort=False)
    print(totals.sum().assign(largest=totals["largest"].max()).to_string())
    sys.exit(any(result["differ"] for result in results))
