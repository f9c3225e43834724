"""The commands: their output, their JSON and their exit status."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from samples import customers, sales

import glassfold as gf
from glassfold.cli import main


@pytest.fixture
def run(capsys):
    def command(line):
        with pytest.raises(SystemExit) as stopped:
            main(line.split())
        return stopped.value.code, *capsys.readouterr()

    return command


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    customers().to_csv(folder / "data.csv", index=False)
    customers().assign(churn="left").to_csv(folder / "one-class.csv", index=False)
    customers()[:0].to_csv(folder / "empty.csv", index=False)
    sales().to_csv(folder / "sales.csv", index=False)
    (folder / "nets.py").write_text(
        "import glassfold as gf\n"
        "def small(outputs): return gf.dense(3, 'tanh') >> gf.dense(outputs)\n"
        "def broken(): return 1 / 0\n"
        "def unsaveable(): return gf.dense(3, lambda z: z * z)\n"
    )
    with pytest.warns(gf.GlassfoldWarning):
        gf.train(folder / "data.csv", "churn", epochs=2).save(folder / "model.gf")
    (folder / "damaged.gf").write_bytes((folder / "model.gf").read_bytes()[:-100])
    return folder


@pytest.fixture(autouse=True)
def in_folder(files, monkeypatch):
    monkeypatch.chdir(files)


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_train_prints_one_json_object_and_its_notes_apart(run):
    status, out, err = run(
        "train data.csv --target churn --net nets.py:small --epochs 2 --out own.gf --json"
    )
    result = strict_json(out)
    assert (status, result["task"], result["rows"]) == (0, "table", 80)
    assert (
        set(result["metrics"])
        == set(result["baselines"]["linear"])
        == set(result["baselines"]["boosting"])
    )
    assert {"accuracy", "auc", "log_loss", "brier", "calibration_error"} < set(result["metrics"])
    assert "note: Left out column 'customer_id'" in err
    assert gf.load("own.gf")[-2].cod == gf.Array(3)


def test_predict_evaluate_and_show(run):
    model = gf.Model.load("model.gf")
    expected = model.predict("data.csv")
    assert strict_json(run("predict model.gf data.csv --json")[1])["predictions"] == list(expected)
    assert run("predict model.gf data.csv")[1].startswith("prediction,p(left),p(stayed),flags\n")
    assert run("predict model.gf data.csv --out p.csv")[:2] == (0, "")
    pd.testing.assert_frame_equal(pd.read_csv("p.csv", keep_default_na=False), expected.to_frame())
    assert (
        strict_json(run("evaluate model.gf data.csv --json")[1])
        == model.evaluate("data.csv").to_dict()
    )
    assert "linear baseline" in run("evaluate model.gf data.csv")[1]
    assert all(word in run("show model.gf")[1] for word in ("churn", "spend", "weights"))


def test_the_options_of_a_table_are_flags(run):
    roles = "--id code --protected member --ignore joined --ignore age --decreasing spend"
    decision = "--positive left --threshold 0.4 --net additive --epochs 1"
    assert run(f"train data.csv --target churn --out a.gf {roles} {decision}")[0] == 0
    found = strict_json(run("predict a.gf data.csv --reasons 1 --json")[1])
    assert (found["positive"], found["threshold"], found["ids"][1]) == (
        "left",
        0.4,
        {"code": "C-1"},
    )
    assert {reason["feature"] for own in found["reasons"] for reason in own} == {"spend", "colour"}
    assert run("predict a.gf data.csv --reasons 1")[1].startswith(
        "code,prediction,p(left),p(stayed),reason 1,reason 1 value,reason 1 score,"
        "reason 1 direction,flags\n"
    )


def test_a_forecast_gives_dates_and_intervals(run):
    status, out, _ = run(
        "train sales.csv --target sales --time date --window 7 --horizon 2 --epochs 1 "
        "--out f.gf --json"
    )
    assert status == 0 and {"persistence", "linear"} < set(strict_json(out)["baselines"])
    assert strict_json(out)["steps_ahead"] == 1 and "1 step ahead  " in run("show f.gf")[1]
    result = strict_json(run("predict f.gf sales.csv --json")[1])
    assert result["dates"] == ["2021-10-28", "2021-10-29"]
    assert result["lower"][1] < result["predictions"][1] < result["upper"][1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train absent.csv --target churn", "no file or folder absent.csv"),
        ("train data.csv --target chrun", "Did you mean 'churn'?"),
        ("train data.csv", "Name the column to predict"),
        ("train empty.csv --target churn", "empty"),
        ("train one-class.csv --target churn", "only one class"),
        ("train data.csv --target churn --kind regression", "Regression needs numbers"),
        ("train data.csv --target churn --window 3", "does not apply"),
        ("train data.csv --target churn --epochs 0", "at least 1"),
        ("train data.csv --target churn --net mpl", "Choose from 'mlp'|Did you mean 'mlp'"),
        ("train data.csv --target churn --net nets.py:smal", "Did you mean 'small'?"),
        (
            "train data.csv --target churn --net nets.py:broken",
            "nets.py, line 3: ZeroDivisionError",
        ),
        ("train data.csv --target churn --net nets.py:unsaveable", "Cannot save"),
        ("train data.csv --task translation", "Line 1 of data.csv has no tab"),
        ("predict model.gf data.csv --best 3", "is for a translation model"),
        ("predict damaged.gf data.csv", "damaged"),
        ("predict data.csv data.csv", "not a glassfold model file"),
        ("predict model.gf sales.csv", "lacks 5 columns"),
    ],
)
def test_bad_input_gives_one_message_and_leaves_the_output_file(run, files, line, message):
    (files / "precious").write_text("old")
    status, out, err = run(f"{line} --out precious")
    errors = [line for line in err.splitlines() if not line.startswith("note:")]
    assert (status, out, len(errors)) == (2, "", 1)
    assert any(option in errors[0] for option in message.split("|"))
    assert (files / "precious").read_text() == "old"


@pytest.mark.parametrize("out", ["data.csv", "absent/model.gf", "."])
def test_an_output_that_cannot_be_written_is_refused_before_training(run, out):
    status, _, err = run(f"train data.csv --target churn --out {out}")
    assert status == 2 and err.startswith("error: Cannot write")


def test_bad_usage_exits_2_and_an_internal_failure_70(run, monkeypatch):
    assert run("train data.csv")[0] == run("frobnicate")[0] == 2
    monkeypatch.setattr(gf.Model, "show", lambda _: 1 / 0)
    monkeypatch.delenv("GLASSFOLD_DEBUG", raising=False)
    status, _, err = run("show model.gf")
    assert status == 70 and "Traceback" not in err


def test_the_demo_runs_and_its_model_works(run):
    status, out, _ = run("demo --out shown")
    assert status == 0 and "linear baseline" in out
    assert "never falls as worst radius rises" in out and "\nProved.\n" in out
    assert "None can be dropped" in out and "No change smaller than" in out
    scores = gf.Model.load("shown/model.gf").evaluation
    assert scores.metrics["auc"] > 0.97
    assert scores.metrics["log_loss"] <= scores.baselines["linear"]["log_loss"]
    page = Path("shown/report.html").read_text(encoding="utf-8")
    assert "Worked examples" in page and "no input there changes the decision" in page
    files = "shown/model.gf shown/breast-cancer.csv"
    found = json.loads(run(f"explain {files} --row 1 --check --json")[1])
    assert {"method", "output", "baseline_output", "residual", "scores"} <= found.keys()
    assert len(found["scores"]) == 30 and found["checks"]["beats_random_order"]
    assert "mean |score|" in run(f"explain {files} --sample 20")[1]
    assert run(f"explain {files} --row 570")[::2] == (
        2,
        "error: There is no row 570: the data has 569 rows.\n",
    )
    assert run("show shown/model.gf --out d.svg --data shown/breast-cancer.csv --row 1")[0] == 0
    assert "relevance" in Path("d.svg").read_text(encoding="utf-8")


def test_help_imports_no_jax():
    command = [sys.executable, "-X", "importtime", "-m", "glassfold", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "predict" in done.stdout and "jax" not in done.stderr and "pandas" not in done.stderr


def test_an_onnx_file_is_shown_run_and_explained(run, onnxruntime):
    gf.save(gf.layer([[2.0, -1, 5], [0, 1, 0]]), "net.gf")
    assert json.loads(run("export net.gf --out net.onnx --json")[1])["largest_difference"] < 1e-6
    assert "dense" in run("show net.onnx")[1]
    np.save("x.npy", np.array([[3.0, 4], [0, 9]]))
    Path("bare.csv").write_text("3,4\n0,9\n")
    Path("named.csv").write_text("a;b\n3;4\n0;9\n")
    for data in ("x.npy", "bare.csv", "named.csv"):
        assert json.loads(run(f"predict net.onnx {data} --json")[1])["predictions"] == [
            [7, 4],
            [-4, 9],
        ]
    found = json.loads(run("explain net.onnx named.csv --row 2 --output 0 --json")[1])
    assert [(s["feature"], s["score"]) for s in found["scores"]] == [("a", 0), ("b", -9)]
    np.save("x.npy", np.ones((2, 3)))
    for command, words in [("predict", "shape (2, 3)"), ("evaluate", "is an ONNX file")]:
        status, _, error = run(f"{command} net.onnx x.npy")
        assert status == 2 and words in error
