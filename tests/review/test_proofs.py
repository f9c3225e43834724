"""`glassfold verify` and `Model.verify`: claims in the user's own units."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from samples import customers, notes, sales, trained
from tiny_models import model_and_data

import glassfold as gf
from glassfold.cli import main
from glassfold.review.proofs import Proofs

ROWS = customers()[["spend", "colour", "age", "churn"]]


def small(outputs):
    return gf.dense(16, "relu") >> gf.dense(outputs)


@pytest.fixture(scope="module")
def churn():
    return trained(ROWS, "churn", net=small)


@pytest.fixture
def verify(tmp_path, capsys):
    def run(model, data, *words):
        model.save(tmp_path / "model.gf")
        if isinstance(data, pd.DataFrame):
            data.to_csv(data := tmp_path / "data.csv", index=False)
        with pytest.raises(SystemExit) as stopped:
            main(["verify", str(tmp_path / "model.gf"), str(data), *map(str, words)])
        out, err = capsys.readouterr()
        return stopped.value.code, json.loads(out) if "--json" in words and out else out or err

    return run


def one(**cells):
    return pd.DataFrame([{"spend": 150, "colour": "red", "age": 40} | cells])


def test_a_row_is_proved_or_refuted_by_a_row_that_the_model_reads(churn, verify, tmp_path):
    status, found = verify(churn, one(), "--row", 1, "--vary", "Spend=5", "--json")
    assert (status, found["verdict"], found["counterexample"]) == (0, "proved", None)
    status, found = verify(churn, one(), "--row", 1, "--vary", "spend=80.1", "--json")
    row = found["counterexample"]
    assert (status, row["colour"], row["age"]) == (1, "red", 40) and abs(row["spend"] - 150) <= 80.1
    assert churn.predict(pd.DataFrame([row]))[0] == found["counterexample_prediction"] == "stayed"
    status, text = verify(churn, one(), "--vary", "colour=any", "--out", tmp_path / "found.csv")
    assert status == 1 and ["colour", "red", "blue"] in [line.split() for line in text.split("\n")]
    assert churn.predict(tmp_path / "found.csv") == ["stayed"]


def test_a_row_is_written_as_json_and_an_array_file_is_refused_at_once(churn, verify, tmp_path):
    assert verify(churn, one(), "--vary", "colour=any", "--out", tmp_path / "x.json")[0] == 1
    assert json.loads((tmp_path / "x.json").read_text())["colour"] == "blue"
    status, error = verify(churn, one(), "--vary", "spend=1", "--out", tmp_path / "x.npy")
    assert status == 2 and "must end in .csv or .json" in error


@pytest.mark.parametrize(
    ("verdict", "share", "line"),
    [("unknown", 0.4567, "45.6%"), ("unknown", 1.0, "99.9%"), ("proved", 1.0, None)],
)
def test_only_an_undecided_answer_prints_the_proved_share(verdict, share, line):
    proofs = Proofs(verdict, "it holds", ["a box"], [{"verdict": verdict}], proved_share=share)
    assert proofs.to_dict()["proved_share"] == share
    assert f"proved on {line} of the region" in str(proofs) if line else "%" not in str(proofs)


def test_a_missing_number_stays_missing(churn):
    found = churn.verify(one(age=None), row=1, vary={"age": 1e6})
    assert found.verdict == "proved"


def test_over_many_rows_the_verdicts_are_counted(churn, verify):
    status, found = verify(churn, ROWS[:60], "--vary", "spend=10", "--json")
    assert status == 1 and sum(found["counts"].values()) == 60 and found["counts"]["unknown"] == 0
    moved = [churn.predict(ROWS[:60].assign(spend=ROWS.spend + by)) for by in (-10, 0, 10)]
    changes = [len(set(labels)) > 1 for labels in zip(*moved, strict=True)]
    assert [row["verdict"] == "refuted" for row in found["rows"]] == changes
    assert found["correct_and_proved"] == np.sum(
        (ROWS.churn[:60] == list(moved[1])) & ~np.array(changes)
    )


def test_a_table_s_number_may_move_by_a_percentage_of_each_row_s_own(churn):
    rows = pd.concat([one(spend=150), one(spend=-150), one(spend=1)], ignore_index=True)
    for row, amount in enumerate([90, 90, 0.6], 1):
        found, expected = (
            churn.verify(rows, row=row, vary={"spend": by}) for by in ("60%", amount)
        )
        assert found.verdict == expected.verdict and found.region == ["spend moves by up to 60%"]
    assert 60 <= churn.verify(rows, vary="spend=60%").counterexample["spend"] <= 240


def test_a_forecast_trained_for_proof_gives_ranges_whose_ends_the_model_reproduces(verify):
    data = sales(120)
    flat = gf.reduce("mean") >> gf.dense(4, "relu")
    model = trained(
        data, "sales", time="date", net=flat, epochs=3, vary={"sales": 0.5, "pressure": 2}
    )
    status, found = verify(model, data, "--row", 100, "--json")
    assert (status, found["verdict"]) == (0, None) and "pressure moves by up to 2" in found[
        "region"
    ][1]
    (low, high), ends = found["proved_range"], found["found_range"]
    assert low <= ends[0] < ends[1] <= high
    windows = [pd.DataFrame(window) for window in found["found_at"]]
    with notes():
        assert [model.predict(window)[0] for window in windows] == pytest.approx(ends, abs=1e-4)
    assert np.abs(windows[0].sales - data.sales[85:99].to_numpy()).max() <= 0.5
    reach = max(abs(end - found["rows"][0]["prediction"]) for end in (low, high))
    assert verify(model, data, "--row", 100, "--within", 1.01 * reach)[0] == 0
    assert verify(model, data, "--row", 100, "--within", 0.5 * reach)[0] == 1
    assert verify(model, data, "--row", 100, "--within", 1e-9, "--radius", 0)[0] == 3


def test_a_pictures_counterexample_keeps_to_its_radius_and_to_real_shades(verify, tmp_path):
    model, folder = model_and_data("image")
    found = model.verify(folder, row=1, radius=0.9)
    x, original = found.counterexample, found._original
    assert x.min() >= 0 and x.max() <= 1 and np.abs(x - original).max() <= 0.9
    assert model.predict(x[None])[0] != found.rows[0]["prediction"]
    assert verify(model, folder, "--row", 1, "--radius", 0.9, "--out", tmp_path / "x.png")[0] == 1
    assert Image.open(tmp_path / "x.png").size == (720, 240)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Say what may vary"),
        ("--vary spend", "COLUMN=AMOUNT"),
        ("--vary spnd=1", "Did you mean 'spend'"),
        ("--vary spend=any", "is a number"),
        ("--vary colour=1", "is a category"),
        ("--vary spend=-1", "at least 0"),
        ("--vary spend=1 --vary SPEND=2", "twice"),
        ("--radius 1 --within 1", "numeric output"),
        ("--radius 1 --timeout 0", "timeout"),
        ("--radius 1 --results r.txt", "only for a .vnnlib"),
    ],
)
def test_a_variation_that_means_nothing_is_refused(churn, verify, words, message):
    status, error = verify(churn, one(), *words.split())
    assert status == 2 and message in error
