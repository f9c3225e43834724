"""Explanations of a model that keeps claims add up, and name the rule that decides a row."""

import functools

import numpy as np
import pytest
from policies import CLAIMS, loans, plain, repaired
from samples import trained
from sklearn.ensemble import HistGradientBoostingClassifier

import glassfold as gf

pytestmark = pytest.mark.filterwarnings("ignore::glassfold.errors.GlassfoldWarning")
ROWS, LATE, PROMPT = loans(), CLAIMS["always"]["name"], CLAIMS["range"]["name"]
COOKS = {"name": "Sex is ignored for cooks", "ignores": "sex", "where": "job=cook"}


def log_odds(model, rows=ROWS):
    bad, ok = np.transpose(model.predict(rows).to_dict()["probabilities"])
    return np.log(bad / ok)


def scores_of(reasons):
    return {entry["feature"]: entry["score"] for entry in reasons.scores}


def assert_adds_up(reasons, output):
    assert reasons.output == pytest.approx(output, rel=1e-5, abs=1e-4)
    total = reasons.baseline_output + sum(scores_of(reasons).values())
    assert total == pytest.approx(output, rel=1e-5, abs=1e-4)


@functools.cache
def turned():
    """Which rows the rules turn to another class."""
    return np.array(plain().predict(ROWS)) != np.array(repaired("always", "range").predict(ROWS))


@pytest.mark.parametrize("options", [{}, {"baseline": ROWS[:40]}])
def test_the_scores_are_the_bases_and_one_for_the_rule_that_acts(options):
    model = repaired("always", "range")
    before, after = log_odds(plain()), log_odds(model)
    changes = np.where(np.isclose(before, after, atol=1e-5), 0, after - before)
    for row in [np.argmax(changes), np.argmin(changes), np.argmax(changes == 0)]:
        base, whole = (
            each.explain(ROWS, row=row + 1, output="bad", **options) for each in (plain(), model)
        )
        rule = {1: {LATE: changes[row]}, -1: {PROMPT: changes[row]}, 0: {}}[np.sign(changes[row])]
        assert scores_of(whole) == pytest.approx(scores_of(base) | rule, abs=1e-4)
        assert (whole.method, whole.baseline) == (base.method, base.baseline)
        assert whole.to_dict()["decided_by"] == (next(iter(rule)) if turned()[row] else None)
        assert_adds_up(whole, after[row])
    overall = scores_of(model.explain(ROWS, **options))
    assert overall[LATE] == pytest.approx(np.maximum(changes, 0).mean(), abs=1e-4)


def test_the_rule_that_decides_comes_first_in_text_pictures_and_reasons():
    model = repaired("always", "range")
    found = model.predict(ROWS, reasons=1).to_dict()["reasons"]
    decided = [reasons[0] for reasons, is_turned in zip(found, turned(), strict=True) if is_turned]
    assert {(r["feature"], r["direction"]) for r in decided} == {(LATE, "rule")}
    assert not any(r["feature"] == LATE for row in np.flatnonzero(~turned()) for r in found[row])
    row = np.flatnonzero(turned())[np.argmin([r["score"] for r in decided])]
    reasons = model.explain(ROWS, row=row + 1)
    assert max(scores_of(reasons), key=scores_of(reasons).get) != LATE
    assert "being 'bad'" in reasons.explained
    heading, table = repr(reasons).split("\n\n")
    assert f"{LATE!r} decides" in heading and table.splitlines()[1].startswith(f"Claim: {LATE}")
    assert f"Claim: {LATE}" in reasons._draw()
    assert reasons.to_frame()["is_claim"].tolist() == [False] * 5 + [True]


def test_a_rule_is_worded_alone_or_with_columns():
    model, row = repaired("always", "range"), np.argmax(turned())
    scores = scores_of(model.explain(ROWS, row=row + 1))
    for columns in [], ["late"]:
        wording = [{"code": "R1", "text": "Arrears", "claims": LATE, "columns": columns}]
        first, *rest = model.predict(ROWS, reasons=5, wording=wording).to_dict()["reasons"][row]
        assert (first["feature"], first["code"], first["text"]) == (LATE, "R1", "Arrears")
        assert first["score"] == pytest.approx(sum(scores[n] for n in [LATE, *columns]), abs=1e-4)
        assert not any(reason["feature"] in columns for reason in rest)
    with pytest.raises(gf.GlassfoldError, match=f"Did you mean {LATE!r}"):
        model.predict(ROWS, reasons=1, wording=[{"text": "a", "claims": LATE[:-4]}])


def test_a_column_has_no_credit_where_it_is_ignored():
    model = plain().repair(ROWS, claims=[COOKS])
    cooks, others = (ROWS[(ROWS.job == "cook") == is_cook] for is_cook in (True, False))
    assert scores_of(model.explain(cooks))["sex"] == 0 < scores_of(plain().explain(cooks))["sex"]
    assert scores_of(model.explain(others)) == pytest.approx(scores_of(plain().explain(others)))
    assert_adds_up(model.explain(cooks, row=1, output="bad"), log_odds(model, cooks)[0])
    cited = {
        r["feature"] for row in model.predict(cooks, reasons=9).to_dict()["reasons"] for r in row
    }
    assert "late" in cited and not cited & {"sex", COOKS["name"]}


def test_a_rule_decides_each_quantity_that_it_changes():
    base = trained(ROWS.dropna(), "income", net="forest")
    cap = float(np.median(base.predict(ROWS)).round())
    model = base.repair(ROWS.dropna(), claims=[{"name": "age", "range": f":{cap}"}])
    before, found = np.array(base.predict(ROWS)), model.predict(ROWS, reasons=1)
    firsts = found.to_frame()
    is_capped = before > np.array(found) + 1e-3
    assert (firsts["reason 1 direction"] == "rule").tolist() == is_capped.tolist()
    assert firsts["reason 1 score"][is_capped].tolist() == pytest.approx(
        (np.array(found) - before)[is_capped], abs=1e-4
    )
    reasons = model.explain(ROWS, row=(row := np.argmax(before)) + 1)
    assert [e.get("is_claim") for e in reasons.scores if e["feature"] == "age"] == [None, True]
    assert reasons.baseline_output + reasons.to_frame()["score"].sum() == pytest.approx(found[row])


def test_an_imported_model_of_three_classes_adds_up():
    rows = ROWS[["late", "income", "age"]]
    theirs = HistGradientBoostingClassifier(max_iter=5, max_depth=2).fit(rows, ROWS.job)
    base = gf.import_model(theirs, labelled := rows.assign(job=ROWS.job), "job")
    model = base.repair(labelled, claims=[{"name": "Old", "always": "cook", "where": "age>70"}])
    found = model.predict(rows, reasons=1)
    is_turned = np.array(found) != theirs.predict(rows)
    assert (found.to_frame()["reason 1"] == "Old").tolist() == is_turned.tolist()
    logs = np.log(found.to_dict()["probabilities"][row := np.argmax(is_turned)])
    assert_adds_up(model.explain(rows, row=row + 1), logs[1] - (logs[0] + logs[2]) / 2)


def test_show_lists_the_base_and_then_the_steps():
    parts, steps = repaired("always", "range").show().split("\n\n")[2:4]
    assert parts in plain().show() and LATE in steps and PROMPT in steps
