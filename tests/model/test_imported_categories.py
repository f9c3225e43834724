"""An imported pipeline reads a category as the pipeline itself does, and its check can fail."""

import numpy as np
import pandas as pd
import pytest
from samples import told
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, SGDOneClassSVM
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import glassfold as gf
from glassfold.data.schema.columns import CategoryColumn

pytestmark = pytest.mark.filterwarnings("ignore::glassfold.GlassfoldWarning")


def fitted(values, dtype=object, unknown="ignore"):
    count = len(values)
    data = pd.DataFrame({"c": pd.Series(values * 20, dtype=dtype), "x": np.arange(20 * count) % 7})
    data["y"] = 10.0 * (np.arange(20 * count) % count) ** 2 + data.x + 0.5
    steps = make_column_transformer(
        (OneHotEncoder(handle_unknown=unknown), ["c"]), remainder="passthrough"
    )
    return make_pipeline(steps, LinearRegression()).fit(data[["c", "x"]], data.y), data


@pytest.mark.parametrize(
    ("known", "dtype", "later"),
    [
        (["a", "b", None], object, ["c", "NA", "None"]),
        (["a", "b", np.nan], object, ["?", "null"]),
        ([0.25, 1 / 3, 0.5], float, [0.3333, 1.0]),
        ([0.1, 0.2, 7.0], np.float32, [0.3]),
        ([True, False], bool, []),
        (["1", "10", "many"], object, ["10.000", "MANY", " many", "many."]),
        (["Own", "own", "rent"], object, ["OWN"]),
        (["yes", "no"], object, ["Y", "true"]),
        ([" Private", " ?", "NA"], object, ["Private", "?"]),
    ],
)
def test_a_data_frame_gets_the_pipelines_predictions(known, dtype, later, tmp_path):
    source, data = fitted(known, dtype)
    gf.import_model(source, data, "y").save(tmp_path / "model.gf")
    model = gf.Model.load(tmp_path / "model.gf")
    rows = pd.DataFrame({"c": pd.Series(known + later, dtype=dtype), "x": 1})
    assert list(model.predict(rows)) == pytest.approx(source.predict(rows), abs=1e-4)
    assert told(model.notes, f"on {len(data)} rows of the DataFrame, the largest")


@pytest.mark.parametrize(
    ("known", "cells", "means"),
    [
        (["1", "10", "many"], ["10", "10.000", "MANY"], ["10", "10.000", "MANY"]),
        (["a", "b", None], ["a", "", "NA", "?"], ["a", None, None, "?"]),
        ([" Private", "NA"], [" Private", "Private", "NA"], [" Private", " Private", "NA"]),
        ([0.25, 1 / 3], ["0.250", repr(1 / 3), "2.5e-1"], [0.25, 1 / 3, 0.25]),
    ],
)
def test_a_file_gets_the_pipelines_predictions(known, cells, means, tmp_path):
    source, data = fitted(known, float if isinstance(known[0], float) else object)
    data.to_csv(tmp_path / "data.csv", index=False)
    model = gf.import_model(source, tmp_path / "data.csv", "y")
    (tmp_path / "rows.csv").write_text("c,x\n" + "".join(f"{cell},1\n" for cell in cells))
    rows = pd.DataFrame({"c": pd.Series(means, dtype=data.c.dtype), "x": 1})
    assert list(model.predict(tmp_path / "rows.csv")) == pytest.approx(
        source.predict(rows), abs=1e-4
    )


def test_where_the_pipeline_refuses_a_spelling_it_is_read_as_in_any_file():
    source, data = fitted(["red", "blue"], unknown="error")
    data.loc[0, "c"] = "RED"
    model = gf.import_model(source, data, "y")
    assert model.predict(data)[0] == pytest.approx(0.5, abs=1e-4)
    assert told(model.notes, "on 39 rows", "no answer for the other 1")


def test_the_check_sees_a_misreading_in_any_row(monkeypatch):
    source, data = fitted(["a", "b", "c"], unknown="error")
    data = pd.concat([data[data.c != "c"]] * 40 + [data[data.c == "c"][:1]], ignore_index=True)
    data.loc[0, "c"] = "one that the pipeline refuses"
    place_of = CategoryColumn.place_of
    monkeypatch.setattr(CategoryColumn, "place_of", lambda c, x: -1 if x == "c" else place_of(c, x))
    with pytest.raises(gf.GlassfoldError, match=r"1,600 rows .* differs from scikit-learn"):
        gf.import_model(source, data, "y")


def test_what_cannot_be_imported_is_refused_with_its_cause():
    with pytest.raises(gf.GlassfoldError, match="neither a classifier nor a regressor"):
        gf.from_sklearn(SGDOneClassSVM().fit(np.eye(4)))
    source, data = fitted([*pd.date_range("2024-01-01", periods=3)], "datetime64[ns]")
    with pytest.raises(gf.GlassfoldError, match=r"column 'c'.* neither text nor numbers"):
        gf.import_model(source, data, "y")


def test_a_level_that_begins_with_an_apostrophe_is_found_in_a_file():
    assert CategoryColumn("c", ("'+ve", "'-ve"), False, False).place_of("-ve") == 1
