"""Reasons that can be sent: their directions, their wording, `strict`, and the report's check."""

import functools
import io
import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from samples import notes, told, trained
from scipy.special import expit

import glassfold as gf
from glassfold.cli import main
from glassfold.data.readers import tables
from glassfold.review.validation.reason_trends import reason_findings

pytestmark = pytest.mark.filterwarnings("ignore::glassfold.errors.GlassfoldWarning")


def loans(rows=2000, seed=0, dormant=0.0):
    """Risk falls with income, but only above its median. It rises with `bill`, and by `dormant`
    where there is no bill."""
    random = np.random.default_rng(seed)
    income, late, later = random.uniform(0, 100, rows).round(), *random.poisson(0.7, (2, rows))
    bill = (random.uniform(1, 100, rows) * (random.random(rows) > 0.15)).round()
    job, age = random.choice(["Clerk", "Cook"], rows), random.integers(18, 80, rows) * 1.0
    age[random.random(rows) < 0.05] = np.nan
    risk = late + later - 4 * (income > 75) + bill / 30 + dormant * (bill == 0) + (job == "Cook")
    bad = random.random(rows) < expit(risk + 3 * np.isnan(age) - 3)
    table = {"income": income, "late": late, "later": later, "bill": bill, "job": job, "age": age}
    return pd.DataFrame(table | {"bad": bad.astype(int)})


@functools.cache
def lender(dormant=0.0, **options):
    return trained(loans(dormant=dormant), "bad", net="forest", **options)


def favouring(model, label):
    target = replace(model._task.target, favourable=label)
    return replace(model, _task=replace(model._task, target=target))


def monotone():
    return favouring(lender(increasing=("late", "later", "bill"), decreasing="income"), 0)


ROWS = loans(300, seed=1)
WORDING = [
    {"code": "01", "text": "Payments are overdue", "columns": ["late", "LATER"]},
    {"code": 2, "text": "The bill is too high", "columns": "bill", "direction": "high"},
    {"code": "03", "text": "The account is\n not in use", "columns": "bill", "direction": "low"},
    {"code": "04", "text": "=Income", "columns": ["income"]},
]


def reasons_of(model, rows=ROWS, **options):
    return model.predict(rows, **{"reasons": 6} | options).to_dict()["reasons"]


def test_a_direction_follows_the_model_and_not_the_median():
    ways = {name: set() for name in ROWS}
    reasons = [reason for row in reasons_of(monotone()) for reason in row]
    for reason in reasons:
        ways[reason["feature"]].add(reason["direction"])
    assert (ways["income"], ways["late"], ways["bill"]) == ({"low"}, {"high"}, {"high"})
    assert any(r["feature"] == "income" and float(r["value"]) > 60 for r in reasons)
    assert ways["job"] == {"category"}
    assert all((r["direction"] == "missing") == (r["value"] == "(missing)") for r in reasons)
    assert "missing" in ways["age"]


def test_moving_a_number_against_its_direction_can_weaken_the_reason():
    model, moved = lender(5.0), []
    found = model.predict(ROWS, reasons=2).to_dict()
    for row, reasons in enumerate(found["reasons"]):
        for reason in (r for r in reasons if r["direction"] in ("high", "low")):
            name, sign = reason["feature"], 1 if reason["direction"] == "low" else -1
            values = np.unique(ROWS[name].dropna())
            values = values[sign * values > sign * ROWS[name][row]]
            moved.append(ROWS.loc[[row] * len(values)].assign(**{name: values}, case=len(moved)))
    tried, chances = pd.concat(moved), np.array(found["probabilities"])
    after = np.array(model.predict(tried).to_dict()["probabilities"])
    own = np.array(found["predictions"])[tried.index]
    helps = pd.Series(after[range(len(own)), own] < chances[tried.index, own])
    assert helps.groupby(tried["case"].to_numpy()).any().sum() >= 0.99 * len(moved) > 300
    bills = {
        (r["direction"], r["value"] == "0")
        for row, decided in zip(found["reasons"], found["predictions"], strict=True)
        for r in row
        if decided and r["feature"] == "bill"
    }
    assert bills == {("low", True), ("high", False)}


def test_a_group_takes_one_place_with_the_sum_of_its_scores():
    model = monotone()
    found = reasons_of(model, wording=WORDING, reasons=3)
    for row in range(8):
        explained = model.explain(ROWS, row=row + 1, output=1).scores
        scores = {entry["feature"]: entry["score"] for entry in explained}
        weaker, stronger = sorted(["late", "later"], key=scores.get)
        scores[stronger] += scores.pop(weaker)
        best = [name for name in sorted(scores, key=scores.get)[:-4:-1] if scores[name] > 0]
        assert [r["feature"] for r in found[row]] == best
        assert [r["score"] for r in found[row]] == pytest.approx([*map(scores.get, best)], abs=1e-4)
    words = {(r["code"], r["text"], *r["group"]) for row in found for r in row}
    assert ("01", "Payments are overdue", "late", "later") in words


def test_each_direction_gets_its_sentence_and_only_refusals_get_any():
    with notes() as said:
        found = lender(5.0).predict(ROWS, reasons=2, wording=WORDING).to_dict()
    rows = [*zip(found["predictions"], found["reasons"], strict=True)]
    assert all(bool(reasons) == bool(decided) for decided, reasons in rows)
    words = {(r["direction"], r["code"], r["text"]) for _, reasons in rows for r in reasons}
    assert words >= {
        ("high", "2", "The bill is too high"),
        ("low", "03", "The account is not in use"),
        ("category", "", "job is Cook"),
        ("missing", "", "age is missing"),
    }
    assert told(said, "why bad is '1'") and told(said, "no sentence", "'job' (category)")
    approving = [{"text": "A good income", "columns": "income", "decision": 0}]
    found = lender(5.0).predict(ROWS, reasons=1, wording=approving).to_frame()
    assert set(found["prediction"][found["reason 1 text"] == "A good income"]) == {0}


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('columns = ["incme"]', "line 7: There is no input column 'incme'. Did you mean 'income'"),
        ('columns = ["bill"]\ndirection = "too high"', "line 8: .*Did you mean 'high'"),
        ('columns = ["job"]\ndirection = "low"', "line 8: .*never.*'category', 'missing'"),
        ('columns = ["bill"]\ndecision = "bad"', "line 8: There is no class 'bad'"),
        ('columns = ["bill"]\ndecision = 0', "line 8: .*favourable"),
        ('columns = ["bill", "late"]', "line 7: 'late' is already in another group .*line 1"),
        ('columns = ["late"]', "line 5: .*same cases .*line 1"),
        ('columns = ["bill"]\ncode = "A"', "line 8: The code 'A' is already used"),
        ('columns = ["bill"]\ncode = 1.5', "line 8: The code must be"),
        ('claims = ["No debts"]', "line 7: There is no deciding claim 'No debts'"),
        ("columns = []", "line 5: This reason is about nothing"),
        ('columns = "bill"\n[[reason]]\ncolumns = "age"', "line 8: This reason has no sentence"),
    ],
)
def test_a_mistake_in_the_wording_is_named_with_its_line(tmp_path, lines, message):
    start = '[[reason]]\ncode = "A"\ntext = "a"\ncolumns = ["late"]\n[[reason]]\ntext = "b"\n'
    (path := tmp_path / "w.toml").write_text(start + lines)
    with pytest.raises(gf.GlassfoldError, match=message):
        monotone().predict(ROWS, reasons=1, wording=path)


def test_wording_needs_reasons_and_a_class_that_it_is_for():
    with pytest.raises(gf.GlassfoldError, match="--reasons 4"):
        monotone().predict(ROWS, wording=WORDING)
    task = lender(5.0)._task
    target = replace(task.target, labels=("bad", "good"))
    named = replace(lender(5.0), _task=replace(task, target=target))
    with pytest.raises(gf.GlassfoldError, match='decision = "bad"'):
        named.predict(ROWS, reasons=1, wording=WORDING)


def spoilt():
    rows = ROWS.dropna()[:6].reset_index(drop=True).astype(object)
    rows.loc[0, "income"], rows.loc[1, "job"], rows.loc[4, "bill"] = 1e35, "Pilot", None
    return rows


@pytest.mark.parametrize("target", ["bad", "income"])
def test_strict_withholds_the_flagged_rows_and_decides_the_others_as_usual(target):
    model = monotone() if target == "bad" else trained(loans(400), target, net="forest")
    rows, kept = spoilt(), [2, 3, 5] if target == "bad" else [0, 2, 3, 5]
    with notes() as said:
        found = model.predict(rows, reasons=2, strict=True)
    usual, count = model.predict(rows.loc[kept], reasons=2), 6 - len(kept)
    for key, values in found.to_dict().items():
        if key not in ("classes", "coverage"):
            assert [values[row] for row in kept] == usual.to_dict()[key]
            assert all(bool(values[row]) == (key == "flags") for row in {*range(6)} - {*kept})
    assert found[1] is None and found.to_frame()["prediction"].isna().sum() == count
    assert len(said) == 1 and told(said, f"{count} rows undecided")
    assert list(model.predict(rows[1:2], reasons=2, strict=True)) == [None]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monotone().save("m.gf")

    def command(line):
        with pytest.raises(SystemExit) as stopped:
            main(line.split())
        return stopped.value.code, capsys.readouterr().out

    return command


def test_strict_sets_the_exit_status_however_the_file_is_cut_up(run, monkeypatch):
    spoilt().to_csv("odd.csv", index=False), spoilt()[2:4].to_csv("fine.csv", index=False)
    status, whole = run("predict m.gf odd.csv --strict")
    lines = whole.splitlines()
    assert (status, lines[1], lines[2], lines[5]) == (3, ",,,income", ",,,job", ",,,bill")
    assert lines[3][:2] in ("0,", "1,")
    monkeypatch.setattr(tables.read_parts, "__defaults__", (7, False))
    assert run("predict m.gf odd.csv --strict") == (3, whole)
    assert run("predict m.gf odd.csv --strict --out p.csv") == (3, "")
    status, text = run("predict m.gf odd.csv --strict --json")
    assert status == 3 and json.loads(text)["probabilities"][0] is None
    assert run("predict m.gf fine.csv --strict") == run("predict m.gf fine.csv")


def test_sentences_stay_text_in_a_spreadsheet(run, tmp_path):
    ROWS.to_csv("rows.csv", index=False)
    (tmp_path / "w.toml").write_text('[[reason]]\ncode = "04"\ntext = "=1+1"\ncolumns = "income"')
    status, text = run("predict m.gf rows.csv --reasons 1 --wording w.toml")
    found = pd.read_csv(io.StringIO(text), dtype=str).query("`reason 1` == 'income'")
    assert (status, {*found["reason 1 code"]}, {*found["reason 1 text"]}) == (0, {"04"}, {"'=1+1"})


def against_the_trend(model, rows):
    examples = model._task.examples(rows)
    features = model._task.features(examples, rows)
    answers = model._task.answers(model.net, examples)
    return reason_findings(model._task, model.net, examples, answers, rows, features)


@pytest.mark.parametrize("favourable", [None, 0])
def test_a_reason_against_the_trend_is_found_with_its_share(favourable):
    model, rows = favouring(lender(5.0), favourable), loans(seed=2, dormant=5.0)
    (finding,) = against_the_trend(model, rows)
    share = np.mean(rows["bill"][np.array(model.predict(rows)) == 1] == 0)
    assert (finding.columns, finding.severity) == (["bill"], "medium")
    assert float(finding.message.partition("%")[0]) == pytest.approx(100 * share, abs=2)
    assert "bill is low, typically 0" in finding.message and "--increasing bill" in finding.message


def test_reasons_that_follow_the_trend_give_no_finding():
    assert against_the_trend(lender(), loans(seed=2)) == []
    assert against_the_trend(monotone(), loans(seed=2)) == []


def test_a_turn_in_a_column_that_has_no_effect_is_no_finding():
    rows = loans(seed=2, dormant=5.0)
    rows["bill"] = np.random.default_rng(0).permutation(rows["bill"])
    assert against_the_trend(lender(5.0), rows) == []
