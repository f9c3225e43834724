"""An exported MLflow model answers as `predict` does. `.ci/install` tries a new environment."""

import base64
import json
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import glassfold as gf
from glassfold.cli import main
from glassfold.model.bare import bare_model

with warnings.catch_warnings(action="ignore"):
    mlflow, _ = pytest.importorskip("mlflow"), pytest.importorskip("mlflow.pyfunc")
pytestmark = pytest.mark.filterwarnings("ignore::glassfold.GlassfoldWarning")
RELEASED = Path(__file__).parents[1] / "released"
OLD = RELEASED / "format-2" / "options" / "table-additive.gf"
STORED = RELEASED / "format-3" / "options"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])  # MLflow adds the folder's code


def exported(model):
    model.export("out", mlflow=True)
    return mlflow.pyfunc.load_model("out")


def assert_same(ours, theirs):
    assert ours.to_csv() == theirs.to_csv()


def over_http(loaded, body, kind="application/json"):
    """Answer as `mlflow models serve` does, with no socket."""
    from mlflow.pyfunc.scoring_server import invocations

    reply = invocations(body, kind, loaded, loaded.metadata.get_input_schema())
    return json.loads(reply.response, parse_constant=pytest.fail)["predictions"]


@pytest.mark.parametrize("name", ["table-additive", "table-forest", "table-blend"])
def test_a_table_gives_reasons_and_flags(name):
    model, rows = gf.Model.load(STORED / f"{name}.gf"), pd.read_csv(STORED / f"{name}.csv")
    loaded, number = exported(model), model._task.layout.names[model._task.layout.numeric[0]]
    rows.index += 10
    blanks = rows.assign(**dict.fromkeys(model._task.layout.names, np.nan))
    for given in rows, rows.assign(**{number: np.arange(len(rows))}), blanks:
        assert_same(answers := loaded.predict(given), model.predict(given, reasons=4).to_frame())
    assert answers["flags"].str.contains(number).all()
    assert set(answers) <= set(loaded.metadata.get_output_schema().input_names())
    strict = {"reasons": 0, "strict": True}
    assert_same(loaded.predict(rows, strict), model.predict(rows, strict=True).to_frame())

    body = {"dataframe_records": json.loads(blanks.to_json(orient="records")), "params": strict}
    assert {row["prediction"] for row in over_http(loaded, json.dumps(body))} == {None}
    found = over_http(loaded, rows.to_csv(index=False), "text/csv")
    assert [row["prediction"] for row in found] == list(model.predict(rows))
    with pytest.raises(mlflow.MlflowException, match="missing inputs"):
        loaded.predict(rows.drop(columns=number))


def test_a_forecast():
    path = STORED / "forecast-series.gf"
    model, rows = gf.Model.load(path), pd.read_csv(path.with_suffix(".csv"))
    answers = (loaded := exported(model)).predict(rows)
    assert_same(answers, model.predict(rows).to_frame())
    assert list(answers) == loaded.metadata.get_output_schema().input_names()


def test_a_picture_is_given_in_base_64_and_never_as_a_path():
    picture = RELEASED / "format-1" / "image.png"
    loaded = exported(model := gf.Model.load(picture.with_suffix(".gf")))
    (name,) = loaded.metadata.get_input_schema().input_names()
    answers = loaded.predict({name: [base64.b64encode(picture.read_bytes()).decode()]})
    assert_same(answers, model.predict([picture]).to_frame()[list(answers)])
    with pytest.raises(mlflow.MlflowException, match="opens no path"):
        loaded.predict({name: [str(picture)]})


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("tree-lstm", ["(_ (_ a) (_ b))", "(_ (_ good) (_ b))"]),
        ("text-transformer", ["good film", "bad"]),
        ("translation-word-char", ["one two", "two"]),
        (None, [[1.0, 2.0], [3.0, -4.0]]),
    ],
)
def test_the_other_tasks(name, values):
    model = gf.Model.load(STORED / f"{name}.gf") if name else bare_model(gf.layer([[2.0, 1, 0]]))
    (column,) = (loaded := exported(model)).metadata.get_input_schema().input_names()
    expected = model.predict(values if name else np.array(values)).to_frame()
    assert_same(answers := loaded.predict(pd.DataFrame({column: values})), expected)
    assert list(answers) == loaded.metadata.get_output_schema().input_names()


def status_of(*words):
    with pytest.raises(SystemExit) as stopped:
        main(["export", *map(str, words)])
    return stopped.value.code


def test_the_folder_has_the_code_and_nothing_of_the_users(tmp_path):
    for name in "uv.lock", "pyproject.toml":
        Path(name).write_text("")
    Path("out").mkdir()
    assert status_of(STORED / "table-forest.gf", "--out", "out", "--mlflow") == 0
    files = {path.relative_to("out").as_posix() for path in Path("out").rglob("*.*")}
    others = {name for name in files if not name.startswith("code/glassfold/")}
    assert others == {"conda.yaml", "python_env.yaml", "requirements.txt", "data/model.gf"}
    assert "code/glassfold/model/mlflow_loader.py" in files
    assert not [name for name in files if name.endswith((".pyc", ".pkl", ".pickle"))]
    pins = Path("out/requirements.txt").read_text().split()
    assert f"numpy=={np.__version__}" in pins and all("==" in pin for pin in pins)
    assert not [pin for pin in pins if pin.startswith(("glassfold", "pytest", "torch"))]
    assert str(tmp_path) not in Path("out/MLmodel").read_text()


@pytest.mark.parametrize("out", ["full", "full/model.gf", "."])
def test_nothing_is_replaced(out, tmp_path, capsys):
    Path("full").mkdir()
    shutil.copy(STORED / "table-forest.gf", "full/model.gf")
    assert status_of("full/model.gf", "--out", out, "--mlflow") == 2
    assert "exists already" in capsys.readouterr().err
    assert [path.name for path in tmp_path.rglob("*")] == ["full", "model.gf"]


def test_a_failure_leaves_no_folder(tmp_path, monkeypatch):
    def fill_the_disk(path, **_):
        Path(path, "MLmodel").touch()
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(mlflow.pyfunc, "save_model", fill_the_disk)
    with pytest.raises(gf.GlassfoldError, match="Cannot write out: No space left"):
        gf.Model.load(STORED / "table-forest.gf").export("out", mlflow=True)
    assert not any(tmp_path.iterdir())


def test_an_old_model_goes_without_the_checksums_of_its_rows():
    model, rows = gf.Model.load(OLD), OLD.with_suffix(".csv")
    assert exported(model).predict(pd.read_csv(rows)).prediction.tolist() == model.predict(rows)
    assert model._origin.checksums and not gf.Model.load("out/data/model.gf")._origin.checksums
