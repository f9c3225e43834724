"""Scores and reports claim no more than they show."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from samples import notes, trained
from tiny_models import TASKS, model_and_data

import glassfold as gf
from glassfold.review.scores import evaluate
from glassfold.tasks.protocol import Examples
from glassfold.tasks.variation import usual_amount

RANDOM = np.random.default_rng(0)
LOANS = pd.DataFrame({"debts": RANDOM.integers(4, size=200), "pay": RANDOM.normal(50, 10, 200)})
LOANS = LOANS.assign(risk=10 * LOANS.debts - LOANS.pay).round(2)


def linear(outputs):
    return gf.dense(outputs)


@pytest.fixture(scope="module")
def risk():
    return trained(LOANS, "risk", net=linear)


def page_of(model, data, folder, **options):
    with notes():
        model.report(data, folder / "report.html", **options)
    return (folder / "report.html").read_text(encoding="utf-8")


def test_training_rows_are_known_however_they_are_saved(risk, tmp_path):
    other = LOANS.sample(frac=1, random_state=0).iloc[:, ::-1].assign(remark="x")
    other.to_csv(tmp_path / "other.csv", sep=";", lineterminator="\r\n", index=False)
    risk.save(tmp_path / "model.gf")
    found = gf.Model.load(tmp_path / "model.gf").evaluate(tmp_path / "other.csv")
    assert (found.rows, found.seen, found.unseen.rows) == (200, 160, 40)
    assert found.unseen.metrics == pytest.approx(risk.evaluation.metrics)
    assert found.verdict.startswith("Without the 160 rows seen in training, the network")
    assert found.to_dict()["unseen"]["rows"] == 40 and "40 rows scored" in str(found)
    assert risk.evaluate(LOANS.assign(pay=LOANS.pay + 0.001)).seen == 0


def test_a_model_without_checksums_knows_the_very_file(risk):
    older = replace(risk, _origin=replace(risk._origin, checksums=""))
    assert (older.evaluate(LOANS).seen, older.evaluate(LOANS[1:]).seen) == (160, 0)


@pytest.mark.parametrize("task", TASKS)
def test_every_task_knows_its_training_rows(task):
    model, data = model_and_data(task)
    with notes():
        found = model.evaluate(data)
    rows = model._origin.rows
    assert found.seen == rows["training"] + rows["validation"] + model.evaluation.seen


def test_test_rows_that_repeat_training_rows_are_counted(tmp_path):
    twice = pd.concat([LOANS, LOANS], ignore_index=True)
    model = trained(twice, "risk", net=linear, epochs=1)
    originals = pd.Series(model._origin.set_aside).sub(1).mod(200)
    new = originals[originals.duplicated(keep=False)]
    assert (model.evaluation.seen, model.evaluation.unseen.rows) == (80 - len(new), len(new))
    errors = np.abs(np.array(model.predict(LOANS)) - LOANS.risk)[new]
    assert model.evaluation.unseen.metrics["mae"] == pytest.approx(errors.mean(), rel=1e-4)
    model.save(tmp_path / "model.gf")
    assert gf.Model.load(tmp_path / "model.gf").evaluation == model.evaluation


def verdict_on(model, rows, noise):
    """The baseline's RMSE is 1, and the network's is `noise`."""
    errors = np.random.default_rng(0).normal(size=(rows.max() + 1, 1))[rows]
    errors /= np.sqrt(np.mean(errors**2))
    answers = {"network": noise * errors, "linear": errors[::-1]}
    examples = Examples(rows, np.zeros(len(rows)), rows)
    is_seen = np.zeros(len(rows), bool)
    return evaluate(model._task, answers, examples, is_seen, (model.net, {})).verdict


@pytest.mark.parametrize(
    ("rows", "noise", "verdict"),
    [
        (400, 0.5, "beats every baseline on RMSE."),
        (400, 0.99, "leads the linear baseline by 0.01 on RMSE, which may be luck."),
        (400, 1.01, "loses to the linear baseline on RMSE, which may be luck."),
        (400, 2, "loses to the linear baseline on RMSE."),
        (1, 0.5, "leads the linear baseline by 0.5 on RMSE, which may be luck."),
    ],
)
def test_a_gap_that_may_be_luck_is_called_so(risk, rows, noise, verdict):
    assert verdict_on(risk, np.arange(rows), noise) == f"The network {verdict}"


def test_copies_of_rows_do_not_rule_out_luck(risk):
    assert verdict_on(risk, np.arange(40).repeat(50), 0.9).endswith("which may be luck.")


def test_the_usual_amount_is_a_hundredth_of_the_range_but_a_whole_step_at_least():
    given = [[0.5, 4], [1, 2, 4], [250, 18424], [7, 7]]
    assert [usual_amount(np.array(values)) for values in given] == [0.04, 1, 200, 0]


def test_the_report_leaves_out_seen_rows_and_its_changes_can_occur(risk, tmp_path):
    page = page_of(risk, LOANS[::-1], tmp_path, within=1e-3)
    summary = page[page.index('class="summary"') : page.index("<nav>")]
    assert "on 40 rows" in summary and "It leaves out 160 rows" in page
    assert "For 0 of 40 rows it is proved" in summary and "refuted for 40 rows" in summary
    assert "debts moves by up to 1, in whole steps, but not out past 0 or 3" in page
    assert "too wide" not in page


def test_a_range_too_wide_to_use_is_called_so(risk):
    wide, narrow = (risk.verify(LOANS, row=1, vary={"pay": by}) for by in (1e4, 1))
    assert "too wide to be of use" in str(wide) and "too wide" not in str(narrow)


def test_a_counterexample_takes_whole_steps_unless_a_fraction_is_asked_for(risk):
    for by, is_whole in [(2, True), (0.5, False)]:
        row = risk.verify(LOANS, row=1, vary={"debts": by}, within=1e-3).counterexample
        assert 0 < abs(row["debts"] - LOANS.debts[0]) <= by and (row["debts"] % 1 == 0) == is_whole


def test_a_row_that_only_a_fraction_breaks_is_proved():
    """The output is a spike at 0.5, and is 0 at every whole number."""
    spike = gf.layer([[1.0, -0.5]], "abs") >> gf.layer([[-4.0, 1]], "relu")
    data = pd.DataFrame({"x": np.arange(40) % 4, "y": np.arange(40) / 7})
    with notes():
        model = gf.import_model(spike, data, "y", kind="regression")
    verdicts = [model.verify(data, row=1, vary={"x": by}, within=0.5).verdict for by in (1, 0.9)]
    assert verdicts == ["proved", "refuted"]
    between = pd.DataFrame({"x": [0.0, 0.1]})  # a value that is not whole has no whole steps
    rows = model.verify(between, vary={"x": 1}, within=0.5).rows
    assert [row["verdict"] for row in rows] == ["proved", "refuted"]
