"""Data frames as users hold them, and the files that keep their types."""

import datetime
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import parquet
from samples import customers, frame_of, notes, told, trained

import glassfold as gf
from glassfold.data.readers.tables import read_parts, read_table
from glassfold.data.schema.columns import CategoryColumn, NumberColumn
from glassfold.data.schema.inference import infer_column
from glassfold.data.schema.targets import infer_classes, is_classification

CUSTOMERS = customers(100)[["spend", "colour", "age", "churn"]]
CUSTOMERS = CUSTOMERS.assign(churn=CUSTOMERS.churn == "left")
QUICK = {"net": gf.dense(2), "epochs": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    trained(CUSTOMERS, "churn", **QUICK).save(path := tmp_path_factory.mktemp("frames") / "m.gf")
    return gf.Model.load(path)


def cells(values):
    return read_table(pd.DataFrame({"x": values})).column("x")


def test_a_saved_model_predicts_booleans_for_booleans(model):
    predicted = model.predict(CUSTOMERS)
    assert {type(label) for label in predicted} == {bool}
    assert np.mean(predicted == CUSTOMERS.churn.to_numpy()) == pytest.approx(
        model.evaluate(CUSTOMERS).metrics["accuracy"]
    )
    assert predicted.to_frame().drop(columns="flags").dtypes.to_dict() == {
        "prediction": bool,
        "p(False)": float,
        "p(True)": float,
    }


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (pd.array([True, False], "boolean"), [False, True]),
        (pd.array([3, 1], "Int64"), [1, 3]),
        (["10", "2"], ["2", "10"]),
        ([" a", "b "], [" a", "b "]),
        ([1.5, 0.5], [0.5, 1.5]),
        (np.float32([1, 0]), [0.0, 1.0]),
        (pd.Categorical([20, 10]), [10, 20]),
        (pd.array([True, False], "bool[pyarrow]"), [False, True]),
    ],
)
def test_labels_keep_their_type(labels, expected):
    assert repr(infer_classes(cells(labels)).values()) == repr(expected)


@pytest.mark.parametrize(
    "index",
    [
        np.random.default_rng(0).permutation(100),
        ["same"] * 100,
        pd.MultiIndex.from_product([range(10), range(10)], names=["shop", "till"]),
        pd.date_range("2020-01-01", periods=100, name="day"),
    ],
)
def test_predictions_have_the_frames_index(model, index):
    frame = CUSTOMERS.set_axis(index)
    expected = model.predict(CUSTOMERS).to_frame().set_axis(frame.index)
    pd.testing.assert_frame_equal(model.predict(frame).to_frame(), expected)


def test_categorical_codes_are_categories():
    random = np.random.default_rng(0)
    shop, means = random.integers(60, size=1500), random.normal(size=60)
    sales = means[shop] + random.normal(0, 0.1, len(shop))
    data = pd.DataFrame({"shop": pd.Categorical(100 + shop), "sales": sales})
    assert trained(data, "sales", epochs=40).evaluation.metrics["rmse"] < 0.3
    assert is_classification(cells(pd.Categorical(100 + shop)), None)


@pytest.mark.parametrize("dtype", ["Int64", "Float32", "float[pyarrow]", "string", object])
def test_a_nullable_column_is_numbers_and_blanks(dtype):
    value = 3 if dtype == "Int64" else 0.1
    found = cells(pd.Series([value, None], dtype=object).astype(dtype)).numbers()
    np.testing.assert_array_equal(found, [value, np.nan])


@pytest.mark.parametrize("zone", ["Europe/Berlin", datetime.timezone(datetime.timedelta(hours=9))])
def test_a_zoned_column_keeps_its_own_calendar(zone):
    mondays = pd.date_range("2023-03-06", periods=8, freq="7D").tz_localize(zone)
    column = infer_column(cells(mondays))
    assert not column.has_hours
    for same in (mondays, mondays.tz_convert("UTC"), mondays.tz_localize(None)):
        (days,), (_, weekdays) = column.encode(cells(same))
        assert np.diff(days).tolist() == [7] * 7 and weekdays.tolist() == [0] * 8


@pytest.mark.parametrize("convert", [pl.from_pandas, pl.LazyFrame, pa.Table.from_pandas])
def test_other_libraries_frames_are_as_good(model, convert):
    other = convert(CUSTOMERS)
    assert trained(other, "churn", **QUICK).net == model.net
    assert model.predict(other).to_dict() == model.predict(CUSTOMERS).to_dict()
    assert model.evaluate(other).metrics == model.evaluate(CUSTOMERS).metrics
    assert "a DataFrame" in model.explain(other, row=1, baseline=other).baseline


def test_another_librarys_categories_are_categories():
    frame = pl.DataFrame({"x": ["1", "2", "3"] * 5}, schema={"x": pl.Categorical})
    assert isinstance(infer_column(read_table(frame).column("x")), CategoryColumn)


def test_parquet_strings_stored_as_binary_are_text(tmp_path):
    parquet.write_table(pa.table({"x": ["rosé".encode(), None]}), tmp_path / "t")
    assert read_table(tmp_path / "t").column("x").texts().tolist() == ["rosé", ""]


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([*"abcdef"], name="k"),
        pd.RangeIndex(2000, 2012, 2, name="k"),
        pd.date_range("2020-01-01", periods=6),
        pd.MultiIndex.from_product([[1, 2], [*"abc"]], names=["k", "j"]),
        pd.Index([5, 3, 4, 0, 1, 2]),
    ],
)
def test_a_parquet_files_index_is_columns_unless_it_only_numbers_the_rows(tmp_path, index):
    frame = pd.DataFrame({"x": pd.Categorical([7, 8] * 3)}, index)
    frame.to_parquet(tmp_path / "t")
    expected = frame_of(read_table(frame.reset_index(drop=sorted(index) == [*range(6)])))
    parts = list(read_parts(tmp_path / "t", 4 * 16))
    assert len(parts) == 2 and parts[0].column("x").is_categorical
    pd.testing.assert_frame_equal(pd.concat(frame_of(part) for part in parts), expected)
    pd.testing.assert_frame_equal(frame_of(read_table(tmp_path / "t")), expected)


def workbook(path, value, number_format="General"):
    book = openpyxl.Workbook()
    for row in (["x", "y"], [value, "a"], [1, "b"]):
        book.active.append(row)
    book.active["A2"].number_format = number_format
    book.save(path)
    return path


@pytest.mark.parametrize(
    ("number_format", "expected"),
    [('0.0"%"', 12.5), (r"0.0\%", 12.5), ("0.0_%", 12.5), ("[$%-409]0", 12.5), ('0%" up"', 1250)],
)
def test_only_a_real_percent_sign_scales_a_cell(tmp_path, number_format, expected):
    path = workbook(tmp_path / "t.xlsx", 12.5, number_format)
    assert read_table(path).column("x").numbers()[0] == expected


@pytest.mark.parametrize(
    ("kind", "stored", "expected"),
    [("", "<v/>", None), ("", "<v>0</v>", None), ("", "<v>2</v>", "2"), (' t="str"', "<v/>", "")],
)
def test_a_formula_needs_a_stored_value(tmp_path, kind, stored, expected):
    with (
        zipfile.ZipFile(workbook(tmp_path / "plain.xlsx", 777)) as plain,
        zipfile.ZipFile(path := tmp_path / "t.xlsx", "w") as changed,
    ):
        for name in plain.namelist():
            cell = f"{kind}><f>1+1</f>{stored}"
            changed.writestr(name, plain.read(name).decode().replace(' t="n"><v>777</v>', cell))
    if expected is None:
        with pytest.raises(gf.GlassfoldError, match=r"Cell A2 .* formula with no stored value"):
            read_table(path)
    else:
        assert read_table(path).column("x").texts()[0] == expected


@pytest.mark.parametrize("error", ["#NUM!", "#NAME?", "#NULL!", "#SPILL!", "#WERT!", "Err:502"])
def test_an_error_value_is_missing(tmp_path, error):
    assert read_table(workbook(tmp_path / "t.xlsx", error)).column("x").keys()[0] == ""
    assert infer_column(cells(["a", "b", error] * 3)).levels == ("", "a", "b")


def test_an_older_model_keeps_an_error_value_that_it_took_as_a_category():
    _, (tokens,) = CategoryColumn("x", ("#num!", "a"), False, False).encode(cells(["#NUM!"]))
    assert tokens.tolist() == [0]


def test_a_line_of_an_explanation_says_which_value_was_used(model):
    row = pd.DataFrame({"spend": ["48 months"], "colour": "green", "age": 30})
    with notes():
        reasons = model.explain(row, row=1)
    used = f"48 months (taken as {model._task.columns[0].median:.6g})"
    assert [entry["value"] for entry in reasons.scores] == [used, "green (taken as unknown)", "30"]
    assert used in repr(reasons) and used in reasons._repr_html_()


@pytest.mark.parametrize("wild", [999999, -9999])
def test_a_few_wild_numbers_are_named_and_spoil_nothing(wild):
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 3)), columns=[*"abc"])
    data["y"] = data.a > 0
    data.loc[[10, 100, 200], "a"] = wild
    model = trained(data, "y", epochs=60)
    assert model.evaluation.metrics["auc"] > 0.95
    assert model.evaluation.baselines["linear"]["auc"] > 0.95
    assert all(told(model.notes, "'a'", f"'{wild}' in row {row}") for row in (11, 101, 201))
    assert told(model.notes, "'a'", "far beyond its other values")


@pytest.mark.parametrize(
    ("values", "wild"),
    [
        ([1, 2, 3, 4, 5, 98, 99], [98, 99]),
        ([0, 1, 999], [999]),
        ([-9999, *range(18, 90), 99999], [-9999, 99999]),
        ([0] * 99 + [5000], []),
        (np.exp(np.random.default_rng(0).normal(0, 2, 500)), []),
    ],
)
def test_wild_numbers_lie_past_a_wide_gap(values, wild):
    values = np.array(values, float)
    column = NumberColumn("x", 0, 0, False).fit_outliers(values)
    assert values[column.are_outliers(values)].tolist() == wild and column.has_wild == bool(wild)


def test_long_numbers_that_never_repeat_look_like_a_key():
    codes = np.random.default_rng(0).integers(526_301_100, 1_007_100_110, 50)
    table = read_table(pd.DataFrame({"PID": codes, "Account No.": codes, "parcel": codes}))
    assert all("key" in infer_column(table.column(name)) for name in ("PID", "Account No."))
    with notes() as said:
        assert isinstance(infer_column(table.column("parcel")), NumberColumn)
    assert told(said, "'parcel' looks like a key")


def test_amess_parcel_number_is_no_input(shared):
    ames = read_table(shared / "data" / "tables" / "ames.csv.gz")
    assert "looks like a key" in infer_column(ames.column("PID"))
    assert isinstance(infer_column(ames.column("Lot Area")), NumberColumn)
