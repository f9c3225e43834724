"""What skl2onnx, onnxmltools and CatBoost write by default, as a model of a table."""

import warnings

import numpy as np
import onnx
import pandas as pd
import pytest
from pipelines import INPUTS, LOANS, NUMBERS, forests_of, prepared
from sklearn import ensemble, linear_model, neural_network, preprocessing, svm
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

import glassfold as gf
from glassfold.core.recursion import nodes
from glassfold.formats.onnx.runtime import session_of

skl2onnx = pytest.importorskip("skl2onnx")
pytestmark = [
    pytest.mark.usefixtures("onnxruntime"),
    pytest.mark.filterwarnings("ignore::glassfold.GlassfoldWarning"),
]
DATA = LOANS.astype(dict.fromkeys(NUMBERS, "float32") | {"home": object})
SMALL = {"n_estimators": 5, "max_depth": 3, "random_state": 0}


def converted(source, xs, ys, folder):
    with warnings.catch_warnings(action="ignore"):
        onnx.save(skl2onnx.to_onnx(source.fit(xs, ys), xs[:1]), folder / "model.onnx")
    return folder / "model.onnx"


def awkward_rows(model, xs, blanks=True):
    """Rows at each cut and a float32 either side, with blanks, and with a new category."""
    cuts = np.concatenate([[0.5], *(forest.trees.cuts for forest in forests_of(model))])
    cuts = np.unique(cuts[np.abs(cuts) < 1e9]).astype("f")
    values = np.append(cuts, np.nextafter(cuts, np.float32([[-np.inf], [np.inf]])))
    values = np.append(values, np.float32([np.nan] * 5 * blanks))
    some = xs.dropna().sample(len(values), replace=True, random_state=0)
    parts = [some.assign(**{name: values}) for name in xs.select_dtypes("float32")]
    words = [some[:5].assign(home=word) for word in ("tent", "") if "home" in xs]
    return pd.concat([xs.dropna(), *parts, *words], ignore_index=True)


def assert_agrees(model, path, rows):
    session = session_of(path.read_bytes())
    names = [given.name for given in session.get_inputs()]
    columns = [rows[[name]].to_numpy() for name in rows] if len(names) > 1 else [rows.to_numpy()]
    *labels, theirs = session.run(None, dict(zip(names, columns, strict=True)))
    ours = model.predict(rows)
    found = ours.to_dict()["probabilities"] if labels else np.array([*ours])[:, None]
    np.testing.assert_allclose(found, pd.DataFrame(theirs), 1e-5, 1e-5)


def ordinal():
    filled = SimpleImputer(missing_values="", strategy="most_frequent")
    codes = preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    return make_pipeline(filled, codes)


@pytest.mark.parametrize(
    ("first", "last", "target"),
    [
        (prepared(preprocessing.StandardScaler()), ensemble.RandomForestClassifier(**SMALL), "bad"),
        (
            prepared(preprocessing.PowerTransformer(), words=ordinal()),
            ensemble.GradientBoostingClassifier(**SMALL),
            "grade",
        ),
        (
            prepared(preprocessing.MinMaxScaler()),
            ensemble.BaggingRegressor(n_estimators=2, max_samples=20, random_state=0),
            "loss",
        ),
    ],
    ids=["forest", "boosting", "bagging"],
)
def test_trees_read_the_users_columns(first, last, target, tmp_path):
    path = converted(make_pipeline(first, last), DATA[INPUTS], DATA[target], tmp_path)
    model = gf.import_model(path, DATA[[target, *INPUTS[::-1]]], target)
    assert_agrees(model, path, awkward_rows(model, DATA[INPUTS]))
    assert {forest.dom for forest in forests_of(model)} == {gf.Array(len(INPUTS))}


@pytest.mark.parametrize(
    ("step", "last"),
    [
        (preprocessing.StandardScaler(), linear_model.LogisticRegression()),
        (
            preprocessing.KBinsDiscretizer(3, encode="onehot-dense"),
            linear_model.LogisticRegression(),
        ),
        (preprocessing.Normalizer(), neural_network.MLPClassifier(4, max_iter=5, random_state=0)),
    ],
    ids=["linear", "scorecard", "perceptron"],
)
def test_other_classifiers_end_in_their_logits(step, last, tmp_path):
    path = converted(make_pipeline(prepared(step), last), DATA[INPUTS], DATA.bad, tmp_path)
    model = gf.import_model(path, DATA[[*INPUTS, "bad"]], "bad")
    assert_agrees(model, path, awkward_rows(model, DATA[INPUTS]))
    assert not {"sigmoid", "log"} & {node.label for _, node in nodes(model.net)}


def test_columns_are_found_by_name_and_whole_numbers_may_be_categories(tmp_path):
    data = pd.DataFrame({"2 years": DATA.age.astype(int), "kind #": (DATA.debt * 3).astype(int)})
    steps = make_column_transformer(
        (preprocessing.OneHotEncoder(), ["kind #"]), remainder="passthrough"
    )
    source = make_pipeline(steps, ensemble.RandomForestRegressor(**SMALL))
    path = converted(source, data, DATA.loss, tmp_path)
    model = gf.import_model(path, data.assign(other=1, loss=DATA.loss), "loss")
    assert_agrees(model, path, data)
    assert model._task.columns[1].levels == ("0", "1", "2", "3")
    with pytest.raises(gf.GlassfoldError, match="2_years"):
        gf.import_model(path, data.iloc[:, 1:].assign(loss=DATA.loss), "loss")


def test_a_file_of_float64_that_onnxruntime_cannot_run(tmp_path):
    source = make_pipeline(prepared(preprocessing.StandardScaler()), linear_model.Ridge())
    xs = LOANS[INPUTS].astype({"home": object})
    model = gf.import_model(converted(source, xs, DATA.loss, tmp_path), LOANS, "loss")
    np.testing.assert_allclose([*model.predict(xs)], source.predict(xs), atol=1e-5)


def boosted(library, xs, ys, path):
    module, tools = pytest.importorskip(library), pytest.importorskip("onnxmltools")
    types = [("input", tools.convert.common.data_types.FloatTensorType([None, xs.shape[1]]))]
    if library == "catboost":
        source = module.CatBoostClassifier(
            5,
            depth=3,
            verbose=0,
            thread_count=1,
            allow_writing_files=False,
            monotone_constraints=[0, 0, 1],
        )
        source.fit(xs, ys).save_model(path, format="onnx")
        return source.predict(xs, "RawFormulaVal")
    options = SMALL | {"n_estimators": 20, "n_jobs": 1, "monotone_constraints": (0, 0, 1)}
    if library == "xgboost":
        source = module.XGBClassifier(**options).fit(xs, ys)
        onnx.save(tools.convert_xgboost(source, initial_types=types), path)
        return source.predict(xs, output_margin=True)
    source = module.LGBMClassifier(**options, verbose=-1, min_data_per_group=5, cat_smooth=1)
    onnx.save(
        tools.convert_lightgbm(source.fit(xs, ys, categorical_feature=[1]), initial_types=types),
        path,
    )
    return source.predict(xs, raw_score=True)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm", "catboost"])
def test_boosted_trees_are_imported_proved_and_exported(library, tmp_path):
    xs, path = DATA[NUMBERS].assign(age=DATA.age // 6), tmp_path / "model.onnx"
    raw = boosted(library, xs.to_numpy(), np.array(DATA.bad == "yes", int), path)
    np.testing.assert_allclose(gf.from_forest(path).batch(xs.to_numpy())[:, 0], raw, atol=1e-5)
    model = gf.import_model(path, xs.assign(bad=DATA.bad), "bad")
    assert_agrees(model, path, rows := awkward_rows(model, xs))
    if library == "lightgbm":
        assert forests_of(model)[0].trees.cut_counts.max() > 2
        assert model.verify(increasing="debt").verdict == "proved"
        model.export(tmp_path / "ours.onnx")
        assert_agrees(
            gf.import_model(tmp_path / "ours.onnx", xs.assign(bad=DATA.bad), "bad"), path, rows
        )


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ((prepared(), svm.SVR()), "not supported: ai.onnx.ml.SVMRegressor"),
        (
            (prepared(preprocessing.PowerTransformer()), linear_model.Ridge()),
            "bends column 'income'",
        ),
        (
            (make_column_transformer((CountVectorizer(), "home")), linear_model.Ridge()),
            "not supported: .*TfIdfVectorizer",
        ),
        ((prepared(),), "no trees, linear model or network"),
    ],
    ids=["kernel", "power", "text", "no model"],
)
def test_refusals_name_their_cause(steps, cause, tmp_path):
    path = converted(make_pipeline(*steps), DATA[INPUTS], DATA.loss, tmp_path)
    with pytest.raises(gf.GlassfoldError, match=cause):
        gf.import_model(path, DATA[[*INPUTS, "loss"]], "loss")


def test_a_network_takes_no_text_and_a_forest_no_scaler(tmp_path):
    source = make_pipeline(prepared(), ensemble.RandomForestRegressor(**SMALL))
    path = converted(source, DATA[INPUTS], DATA.loss, tmp_path)
    with pytest.raises(gf.GlassfoldError, match="'home' is text"):
        gf.from_onnx(path)
    with pytest.raises(gf.GlassfoldError, match="not just one of ONNX's tree operators"):
        gf.from_forest(path)


def test_a_category_mapper_before_linear_weights(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 18, "ai.onnx.ml" : 3]>
    g (string[N, 1] home, float[N, 1] debt) => (float[N, 1] y) {
        codes = ai.onnx.ml.CategoryMapper<cats_strings=["own", "rent", "boat"],
            cats_int64s=[4, 7, 1], default_int64=-2>(home)
        x = ai.onnx.ml.FeatureVectorizer<inputdimensions=[1]>(codes)
        both = Concat<axis=1>(x, debt)
        y = ai.onnx.ml.LinearRegressor<coefficients=[1.0, 10.0], intercepts=[0.5]>(both)
    }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    model = gf.import_model(tmp_path / "model.onnx", DATA, "loss")
    codes = DATA.home.map({"own": 4, "rent": 7, "boat": 1, "family": -2})
    np.testing.assert_allclose([*model.predict(DATA)], codes + 10 * DATA.debt + 0.5, atol=1e-5)
