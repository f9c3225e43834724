"""Short uses of the dependencies. `make test-install` runs these at the oldest versions."""

import importlib
import pkgutil

import checkpoints
import numpy as np
import pandas as pd
import polars
import pytest
import threadpoolctl
from PIL import Image
from samples import customers, notes, sales
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from terms import assert_close

import glassfold as gf
from glassfold.cli import main
from glassfold.data.readers.tables import read_table

ROWS = customers(200)[["spend", "colour", "churn"]]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def command(words, status=0):
        with pytest.raises(SystemExit) as stopped:
            main(words.split())
        said = "".join(capsys.readouterr())
        assert stopped.value.code == status, said
        return said

    return command


def test_every_module_imports():
    names = [module.name for module in pkgutil.walk_packages(gf.__path__, "glassfold.")]
    assert all(importlib.import_module(name) for name in names if "__main__" not in name)


@pytest.mark.parametrize("command", ["train", "predict", "explain", "import", "report"])
def test_a_command_with_no_argument_says_how_it_is_used(run, command):
    assert "Missing argument" in run(command, status=2)
    assert "Usage" in run(f"{command} --help")


def test_a_table_is_trained_proved_reported_on_and_exported(run, onnxruntime):
    ROWS.to_csv("rows.csv", index=False)
    said = run("train rows.csv --target churn --decreasing spend --epochs 2 --out model.gf")
    assert "boosting baseline" in said
    assert "Proved" in run("verify model.gf --decreasing spend")
    assert "colour" in run("explain model.gf rows.csv --row 1")
    run("report model.gf rows.csv --out report.html")
    run("export model.gf --out model.onnx")
    assert len(onnxruntime.InferenceSession("model.onnx").get_outputs()) >= 1


def test_a_series_is_scored_beside_its_baselines(run):
    sales(120)[["date", "sales"]].to_csv("sales.csv", index=False)
    said = run("train sales.csv --target sales --time date --net linear --epochs 2 --out model.gf")
    assert "persistence" in said


def test_each_kind_of_table_reads_the_same(tmp_path):
    rows = pd.DataFrame({"town": ["Málaga", "Córdoba", "León"], "kg": [1.5, 2.0, 3.0]})
    rows.to_excel(tmp_path / "rows.xlsx", index=False)
    rows.to_parquet(tmp_path / "rows.parquet")
    rows.to_csv(tmp_path / "rows.csv", index=False, encoding="cp1252")
    for data in [*tmp_path.iterdir(), polars.DataFrame(rows.to_dict("list"))]:
        with notes():
            table = read_table(data)
        assert list(table.column("town").texts()) == list(rows.town)
        assert list(table.column("kg").numbers()) == list(rows.kg)


def test_a_pipeline_and_an_onnx_file_are_imported(tmp_path):
    steps = (StandardScaler(), ["spend"]), (OneHotEncoder(), ["colour"])
    theirs = make_pipeline(make_column_transformer(*steps), LogisticRegression())
    theirs.fit(inputs := ROWS.drop(columns="churn"), ROWS.churn)
    with notes():
        assert list(gf.import_model(theirs, ROWS, "churn").predict(ROWS)) == [
            *theirs.predict(inputs)
        ]
    gf.to_onnx(net := gf.dense(2, "relu").init(gf.Array(2)), tmp_path / "net.onnx")
    assert_close(gf.from_onnx(tmp_path / "net.onnx")([1.0, -2.0]), net([1.0, -2.0]), 1e-6)


def test_checkpoints_are_imported(tmp_path):
    Image.fromarray(np.zeros((20, 30, 3), np.uint8)).save(tmp_path / "black.png")
    with notes():
        of_text = gf.import_model(checkpoints.bert(tmp_path / "bert", ["NO", "YES"]))
        of_pictures = gf.import_model(checkpoints.resnet(tmp_path / "resnet"))
    assert of_text.predict(["good film"])[0] in ("NO", "YES")
    assert of_pictures.predict([tmp_path / "black.png"])[0] in ("left", "right")


def test_blas_is_found_without_holding_the_loaders_lock(monkeypatch):
    """With that lock, a first prediction deadlocks with a thread that is importing."""
    controller = threadpoolctl.ThreadpoolController
    monkeypatch.setattr(controller, "_find_libraries_with_dl_iterate_phdr", None, raising=False)
    controller()
