"""Claims files, and models that are trained or repaired to keep them."""

import json
import pickle
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from policies import CLAIMS, loans, plain, repaired

import glassfold as gf
from glassfold.cli import main
from glassfold.data.readers import tables
from glassfold.formats import model_file
from glassfold.review.policy import claims as claim_files
from glassfold.review.validation.claim_checks import ClaimChecks
from glassfold.tasks.table import learning

pytestmark = pytest.mark.filterwarnings("ignore::glassfold.GlassfoldWarning")
FILE = """\
[[claim]]
name = "Three months late is refused"
always = "bad"
where = ["late>=3"]

[[claim]]
name = "Lateness never helps"
increasing = "late"

[[claim]]
name = "Sex and job together hardly matter"
ignores = ["sex", "job"]
within = 0.05
"""


def risks(model, rows):
    return model.predict(rows).to_frame()["p(bad)"].to_numpy()


def run(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        main([*map(str, words)])
    return stop.value.code or 0, capsys.readouterr().out


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("increasing =", "incrasing =", "line 8: .* Did you mean 'increasing'"),
        ('"bad"', '"badd"', "line 3: .* Did you mean 'bad'"),
        ("late>=3", "lat>=3", "line 4: .* Did you mean 'late'"),
        ("late>=3", "job=clark", "line 4: .* Did you mean 'clerk'"),
        ("late>=3", "late>=30", "line 4: No input meets"),
        ('"sex", "job"', '"sex", "jobb"', "line 12: .* Did you mean 'job'"),
        ("0.05", '"5%"', "line 13: within must be a plain number"),
        ('increasing = "late"', 'increasing = "job"', "line 6: .* has no order"),
        ('increasing = "late"', 'range = "0:40"', "line 8: .* from 0 to 1"),
        ('increasing = "late"', 'agrees_with = "none.gf"', "line 8: .*none.gf"),
        ('increasing = "late"', "", "line 6: This claim claims nothing"),
        ('name = "Lateness never helps"', "", "line 6: This claim has no name"),
        ("Lateness never helps", "Three months late is refused", "line 7: Two claims are named"),
        ('always = "bad"', 'always = ["bad", "ok"]', "line 3: always must be a text"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, right, wrong, message):
    (path := tmp_path / "claims.toml").write_text(FILE.replace(right, wrong))
    with pytest.raises(gf.GlassfoldError, match=f"claims.toml, {message}"):
        plain().verify(claims=path)


def test_from_a_file_to_a_proved_model_and_a_new_threshold(tmp_path, capsys):
    data, claims, first, second = (tmp_path / n for n in ("d.csv", "c.toml", "a.gf", "b.gf"))
    loans().to_csv(data, index=False)
    claims.write_text(FILE)
    options = "--target", "y", "--positive", "bad", "--net", "additive", "--epochs", 3
    _, out = run(capsys, "train", data, *options, "--claims", claims, "--out", first, "--json")
    rule, order, _ = effects = json.loads(out)["claims"]
    assert rule["acts_on"] >= rule["changed_decisions"] > 0 and order["is_estimate"]
    status, out = run(capsys, "verify", first, "--claims", claims, "--json")
    assert status == 0
    assert [each["name"] for each in json.loads(out)["guarantees"]] == [e["name"] for e in effects]

    changes = tmp_path / "changes.csv"
    run(capsys, "repair", first, data, "--threshold", 0.8, "--out", second, "--changes", changes)
    before, after = (gf.Model.load(path) for path in (first, second))
    is_changed = np.array(before.predict(data)) != np.array(after.predict(data))
    assert pd.read_csv(changes).row.tolist() == (np.flatnonzero(is_changed) + 1).tolist() != []
    is_late = loans().late >= 3
    assert risks(after, data)[is_late].min() > 0.8
    np.testing.assert_array_equal(risks(after, data)[~is_late], risks(before, data)[~is_late])
    assert [each.verdict for each in after.verify().guarantees] == ["proved"] * 3


def test_a_rule_changes_only_the_decisions_that_break_it():
    rows, model = loans(), repaired("always")
    is_broken = (np.array(plain().predict(rows)) == "ok") & (rows.late >= 3)
    is_moved = risks(model, rows) != risks(plain(), rows)
    np.testing.assert_array_equal(is_moved, is_broken)
    assert model.claims[0]["changed_decisions"] == model.claims[0]["acts_on"] == is_broken.sum() > 0
    scores = (each.evaluate(rows).metrics["auc"] for each in (plain(), model))
    assert model.claims[0]["cost"] == pytest.approx(np.subtract(*scores))


@pytest.mark.parametrize("claim", [CLAIMS["order"], {"name": "A", "ignores": "sex", "within": 0.8}])
def test_a_claim_that_a_model_keeps_changes_nothing(claim):
    model = gf.train(loans(), "y", net="forest", epochs=3, positive="bad", increasing="late")
    assert model.repair(loans(), claims=[claim]).net == model.net


def test_a_repair_parses_its_file_once_and_knows_it_for_the_training_file(
    tmp_path, capsys, monkeypatch
):
    loans().to_csv(data := tmp_path / "loans.csv", index=False)
    gf.train(data, "y", net="forest", epochs=1).save(model := tmp_path / "model.gf")
    parsed, parse = [], tables._from_file
    monkeypatch.setattr(tables, "_from_file", lambda *given: parsed.append(1) or parse(*given))
    run(capsys, "repair", model, data, "--threshold", 0.8, "--out", out := tmp_path / "new.gf")
    new = gf.Model.load(out)
    assert len(parsed) == 1 and new.evaluation.seen == 320 and "on loans.csv" in new.notes[-1]


def test_the_columns_of_a_claim_vary_together():
    model = plain().repair(
        loans(), claims=[{"name": "a", "ignores": ["sex", "job"], "within": 0.1}]
    )
    rows = loans().drop(columns=["sex", "job"])
    each = [risks(model, rows.assign(sex=s, job=j)) for s in "fm" for j in loans().job.unique()]
    assert 0.05 < np.ptp(each, axis=0).max() <= 0.1


def test_a_model_with_every_kind_of_claim_is_stored_and_exported_whole(tmp_path):
    model, rows = repaired(*CLAIMS), loans(seed=1)
    model.save(tmp_path / "m.gf")
    for copy in gf.Model.load(tmp_path / "m.gf"), pickle.loads(pickle.dumps(model)):
        assert copy.claims == model.claims and copy.predict(rows) == model.predict(rows)
    assert [(each.name, each.verdict) for each in copy.verify().guarantees] == [
        (claim["name"], "proved") for claim in CLAIMS.values()
    ]
    assert model.export(tmp_path / "m.onnx") < 1e-4


def test_a_contradiction_is_refused_before_training_with_a_row(monkeypatch):
    monkeypatch.setattr(learning, "train_bagged", lambda *_: pytest.fail("it trained"))
    claims = [
        {"name": "A", "always": "bad", "where": "late=1"},
        CLAIMS["ignores"],
        {"name": "B", "always": "ok", "where": ["late>=3", "job=cook"]},
    ]
    with pytest.raises(gf.GlassfoldError) as refusal:
        gf.train(loans(), "y", positive="bad", increasing="late", claims=claims, epochs=1)
    message = str(refusal.value)
    assert "'A', 'B' and '--increasing late'" in message and "Sex" not in message
    assert "late = 1, job = cook" in message


def test_rules_that_meet_at_a_number_both_hold_beside_it():
    claims = [
        {"name": "A", "always": "bad", "where": "income<30.1"},
        {"name": "B", "always": "ok", "where": "income>=30.1"},
    ]
    model = plain().repair(loans(), claims=claims)
    rows = loans()[:2].assign(income=[np.nextafter(30.1, 0), 30.1])
    assert list(model.predict(rows)) == ["bad", "ok"]
    assert model.evaluate(loans()).seen == plain().evaluate(loans()).seen > 0


def test_it_follows_a_model_of_other_data_and_remembers_it(tmp_path):
    def dated(rows, start):
        return rows.assign(day=pd.date_range(start, periods=len(rows)).astype(str))

    earlier = dated(loans(seed=2), "2020-01-01").replace({"job": {"cook": "baker"}})
    old = gf.train(earlier[earlier.columns[::-1]], "y", net="mlp", epochs=3)
    old.save(tmp_path / "old.gf")
    (path := tmp_path / "c.toml").write_text(
        '[[claim]]\nname = "Near"\nagrees_with = "old.gf"\nwithin = 0.1\nwhere = "age>=30"'
    )
    rows = dated(loans(), "2020-06-01")
    gf.train(rows, "y", net="forest", epochs=3, claims=path).save(tmp_path / "new.gf")
    (tmp_path / "old.gf").unlink()
    model = gf.Model.load(tmp_path / "new.gf")
    gaps = abs(risks(model, rows) - risks(old, rows))
    assert gaps[rows.age >= 30].max() <= 0.1 < gaps[rows.age < 30].max()
    assert model.verify().verdict == "proved"


def test_a_quantity_keeps_its_range_far_from_zero():
    rows = loans().drop(columns="y").assign(y=lambda rows: 2e9 + rows.age + 9 * rows.late)
    claims = [{"name": "A", "range": [2e9 + 40, 2e9 + 80]}, CLAIMS["ignores"]]
    ys = np.array(gf.train(rows, "y", net="forest", claims=claims).predict(rows)) - 2e9
    assert (ys.min(), ys.max()) == (40, 80)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Say what to repair"),
        ({"threshold": 2}, "between 0 and 1"),
        ({"claims": [{"name": "A", "agrees_with": "self"}]}, "Give `within`"),
    ],
)
def test_a_repair_that_makes_no_sense_is_refused(options, message):
    for claim in options.get("claims", []):
        claim["agrees_with"] = plain()
    with pytest.raises(gf.GlassfoldError, match=message):
        plain().repair(loans(), **options)


def test_a_file_says_that_its_model_was_repaired_even_without_the_field(tmp_path):
    for model, is_repaired in [(plain(), False), (plain().repair(loans(), threshold=0.3), True)]:
        model.save(path := tmp_path / "model.gf")
        contents = model_file.read(path, lambda contents: contents)
        assert contents.model["origin"].pop("is_repaired") == is_repaired
        model_file.write(path, contents)
        assert gf.Model.load(path)._origin.is_repaired == is_repaired


def test_a_report_proves_its_claims_from_one_reading(monkeypatch):
    monkeypatch.setattr(
        claim_files, "claim_entries", reader := Mock(wraps=claim_files.claim_entries)
    )
    checks = ClaimChecks.of(plain()._parts, [{"name": "Sound", "range": "0:1"}], None)
    assert [each.verdict for each in checks.guarantees] == ["proved"] and reader.call_count == 1
