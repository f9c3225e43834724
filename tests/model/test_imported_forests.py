"""A forest, alone or behind a pipeline, as a model of a table."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from pipelines import INPUTS, LOANS, NUMBERS, assert_agrees, awkward_rows, imported, prepared
from samples import notes, told
from sklearn import ensemble, preprocessing
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline, make_union

import glassfold as gf
from glassfold.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::glassfold.GlassfoldWarning")
SMALL = {"n_estimators": 6, "max_depth": 4, "random_state": 0}


@pytest.mark.parametrize(
    ("steps", "forest", "target"),
    [
        ([preprocessing.StandardScaler()], ensemble.RandomForestClassifier(**SMALL), "grade"),
        (
            [
                preprocessing.QuantileTransformer(n_quantiles=50, output_distribution="normal"),
                preprocessing.FunctionTransformer(np.negative),
            ],
            ensemble.GradientBoostingClassifier(**SMALL),
            "bad",
        ),
        (
            [preprocessing.SplineTransformer()],
            ensemble.HistGradientBoostingRegressor(max_iter=6),
            "loss",
        ),
    ],
    ids=["scaled", "falling", "splines"],
)
def test_steps_on_one_column_are_folded_into_the_cuts(steps, forest, target, tmp_path):
    model = imported(source := make_pipeline(prepared(*steps), forest), target)
    assert_agrees(model, source, awkward_rows(model, -np.inf), tmp_path)
    assert model.net[1].kind == "forest"  # which reads the columns directly


def test_steps_that_mix_columns_stay_as_layers(tmp_path):
    steps = prepared(make_union(PCA(2), preprocessing.StandardScaler()))
    model = imported(source := make_pipeline(steps, ensemble.ExtraTreesClassifier(**SMALL)))
    assert_agrees(model, source, awkward_rows(model), tmp_path)


def test_a_forest_alone_reads_categories_and_sends_new_blanks_its_own_way(tmp_path):
    source = ensemble.HistGradientBoostingClassifier(max_iter=8, monotonic_cst={"debt": 1})
    imported(source, data=LOANS.astype({"home": "category"})).save(tmp_path / "model.gf")
    model = gf.Model.load(tmp_path / "model.gf")
    assert_agrees(model, source, awkward_rows(model), tmp_path)
    assert [column.extent.allows_missing for column in model._task.columns[:3]] == [1, 0, 0]
    assert "taken as" not in str(model.explain(LOANS, row=1))  # its income is blank
    assert not model._task.columns[3].allows_blank
    assert model.verify(increasing="debt").verdict == "proved"


def test_a_tie_between_classes_goes_to_the_first():
    source = ensemble.RandomForestClassifier(10, random_state=0)
    model, rows = imported(source, inputs=NUMBERS), LOANS[NUMBERS].apply(np.roll, shift=1) + 0.05
    rows["age"] = rows.age.to_numpy()[::-1]
    assert (source.predict_proba(rows)[:, 1] == 0.5).sum() > 5
    assert list(model.predict(rows)) == list(source.predict(rows))


def test_to_xgboost_a_zero_in_a_sparse_matrix_is_missing(tmp_path):
    forest = pytest.importorskip("xgboost").XGBClassifier(**SMALL, n_jobs=1)
    source = make_pipeline(prepared(preprocessing.MaxAbsScaler(), sparse_threshold=1), forest)
    model = imported(source, data=LOANS.assign(bad=LOANS.bad.eq("yes").astype(int)))
    assert_agrees(model, source, awkward_rows(model), tmp_path)


def test_a_float32_table_is_scaled_in_float32():
    forest = pytest.importorskip("xgboost").XGBRegressor(n_estimators=20, n_jobs=1)
    data = LOANS.astype(dict.fromkeys(NUMBERS, np.float32))
    source = make_pipeline(preprocessing.StandardScaler(), forest)
    model = imported(source, "loss", data, NUMBERS)
    np.testing.assert_allclose(list(model.predict(data)), source.predict(data[NUMBERS]), 1e-5, 1e-5)


def saved(library, folder):
    """Fit a library's classifier on the loans. Return its file, and a way to run it."""
    module, xs = pytest.importorskip(library), LOANS[INPUTS].astype({"home": "category"})
    ys, path = LOANS.grade.astype("category").cat.codes, folder / "trees"
    if library == "catboost":
        options = {"cat_features": ["home"], "allow_writing_files": False, "verbose": 0}
        source = module.CatBoostClassifier(8, depth=4, thread_count=1, **options).fit(xs, ys)
        source.save_model(path, "json")
        return path, lambda rows: source.predict_proba(rows.fillna({"home": "(blank)"}))
    if library == "xgboost":
        source = module.XGBClassifier(**SMALL, n_jobs=1, enable_categorical=True).fit(xs, ys)
        source.save_model(path := folder / "trees.ubj")
    else:
        source = module.LGBMClassifier(**SMALL, n_jobs=1, verbose=-1, min_data_per_group=5)
        source.fit(xs, ys).booster_.save_model(path)
    return path, lambda rows: source.predict_proba(
        rows.assign(home=rows.home.where(rows.home != "tent").astype(xs.home.dtype))
    )


@pytest.mark.parametrize("library", ["xgboost", "lightgbm", "catboost"])
def test_the_command_imports_a_file_with_a_csv(library, capsys, tmp_path):
    path, predict = saved(library, tmp_path)
    LOANS[["grade", *INPUTS[::-1]]].to_csv(tmp_path / "loans.csv", index=False)
    given = "--data", tmp_path / "loans.csv", "--target", "grade"
    with pytest.raises(SystemExit):
        main([*map(str, ["import", path, *given, "--out", tmp_path / "m.gf"])])
    assert "on 240 rows of" in capsys.readouterr().out
    model = gf.Model.load(tmp_path / "m.gf")
    assert told(model.notes, "classes were taken to be 'a', 'b', 'c'")
    assert_agrees(model, SimpleNamespace(predict_proba=predict), awkward_rows(model), tmp_path)


def test_a_file_without_names_or_category_values_says_what_was_assumed(monkeypatch, tmp_path):
    data = LOANS[[*INPUTS, "loss"]].assign(home=LOANS.home.astype("category").cat.codes)
    source = pytest.importorskip("lightgbm").LGBMRegressor(**SMALL, n_jobs=1, verbose=-1)
    source.fit(data[INPUTS].to_numpy(), data.loss, categorical_feature=[3])
    source.booster_.save_model(path := tmp_path / "trees.txt")
    monkeypatch.setattr("glassfold.formats.forests.lightgbm.if_installed", lambda *_: None)
    model = gf.import_model(path, data, "loss")
    assert list(model.predict(data)) == pytest.approx(source.booster_.predict(data[INPUTS].values))
    assert told(model.notes, "in this order") and told(model.notes, "same codes as in training")
    assert told(model.notes, "not checked against LightGBM")
    assert gf.import_model(path).net.dom == gf.Array(4)
    with pytest.raises(gf.GlassfoldError, match="'home' as a category, but does not store"):
        gf.import_model(path, data.assign(home=LOANS.home), "loss")
    with pytest.raises(gf.GlassfoldError, match="4 columns without names"):
        gf.import_model(path, data.assign(more=1), "loss")


def test_numbered_classes_are_matched_to_the_words_that_they_fit():
    xs = pd.DataFrame({"x": np.arange(300.0)})
    for words in ["good", "bad"], ["low", "medium", "high"]:
        codes = xs.x.astype(int) * len(words) // 300
        source = ensemble.GradientBoostingClassifier(n_estimators=5).fit(xs, codes)
        data = xs.assign(y=np.array(words)[codes])
        with notes():
            assert list(gf.import_model(source, data, "y").predict(xs)) == list(data.y)
    with notes():  # numbers that the data has too are never swapped
        model = gf.import_model(source, xs.assign(y=2 - codes), "y")
        assert list(model.predict(xs)) == list(codes)


def test_a_category_that_catboost_may_know_is_refused_and_not_guessed():
    catboost = pytest.importorskip("catboost")
    data = pd.DataFrame({"town": [*"abcd"] * 50, "flag": [0, 0, 1, 1, 1] * 40})
    data["y"] = (data.town == "d") ^ (data.flag == 1)
    quiet = {"verbose": False, "allow_writing_files": False, "thread_count": 1}
    source = catboost.CatBoostClassifier(10, cat_features=["town", "flag"], **quiet)
    source.fit(data[["town", "flag"]], data.y)
    with notes():
        model = gf.import_model(source, data[data.town != "d"], "y")
        with pytest.raises(gf.GlassfoldError, match=r"'d' .* may know that category"):
            model.predict(data)
        assert len(gf.import_model(source, data, "y").predict(data.assign(town="e"))) == 200
