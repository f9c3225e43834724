"""Predictions, flags, drift and proofs all read a row in one way."""

import tracemalloc
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from samples import notes
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

import glassfold as gf
from glassfold.cli import main
from glassfold.review.proof_files import save_rows
from glassfold.tasks.table.layout import Layout
from glassfold.verification import specifications
from glassfold.verification.guarantees.bounds.frontier import Frontier

pytestmark = pytest.mark.filterwarnings("ignore::glassfold.GlassfoldWarning")


def imported(data, estimator=None, encoder=None, **options):
    """The last column is the target, and the encoder takes the first."""
    inputs, target = data.iloc[:, :-1], data.iloc[:, -1]
    estimator = estimator or LogisticRegression(C=100)
    if encoder is not None:
        steps = make_column_transformer((encoder, [data.columns[0]]), remainder="passthrough")
        estimator = make_pipeline(steps, estimator)
    return gf.import_model(estimator.fit(inputs, target), data, target.name, **options)


def run(*words):
    with pytest.raises(SystemExit) as stopped:
        main([*map(str, words)])
    return stopped.value.code


@pytest.fixture(scope="module")
def loans():
    random = np.random.default_rng(0)
    data = pd.DataFrame({"age": random.integers(20, 70, 200), "score": random.normal(size=200)})
    lead = data.score - (data.age - 45) / 25 + 0.3 * random.normal(size=200)
    with notes():
        return imported(data.assign(loan=np.where(lead > 0, "ok", "refused")))


def test_a_fraction_among_whole_numbers_is_flagged_and_outside_the_domain(loans):
    rows = pd.DataFrame({"age": [30, 30.1, 95, np.nan], "score": 0.0})
    assert loans.predict(rows).to_dict()["flags"] == [[], ["age"], ["age"], ["age"]]
    assert loans.drift(rows).outside_domain == 0.75


def test_a_row_is_proved_only_with_its_own_value(loans):
    rows = pd.DataFrame({"age": [95, 60, 96, 95], "score": [1.5, 1.5, 9, -9]})
    assert list(loans.predict(rows)) == ["refused", "ok", "ok", "refused"]
    found = loans.verify(rows, ignores="age")
    assert [row["verdict"] for row in found.rows] == ["refuted", "proved", "proved", "proved"]
    assert 95 in [row["age"] for row in found.counterexample_pair]
    assert loans.verify(rows, row=1, ignores="age").verdict == "refuted"
    both = pd.DataFrame({"age": [20, 66], "score": 0.0})
    assert [row["row"] for row in loans.verify(both, ignores="age", where="age>=65").rows] == [2]


def test_the_domain_holds_the_test_rows_and_those_without_a_target():
    random = np.random.default_rng(0)
    days = (np.datetime64("2024-01-01") + random.permutation(60)).astype(str)
    data = pd.DataFrame({"x": random.permutation(60) % 30, "day": days, "kind": ["a", "b"] * 30})
    data["y"] = data.x + random.normal(size=60)
    data = data.astype({"x": float})
    data.loc[60] = [31.5, "2025-01-01 12:30", "c", np.nan]
    data.loc[61] = [np.nan, None, None, np.nan]
    model = gf.train(data, "y", net="mlp", epochs=1)
    assert model.drift(data).outside_domain == 0
    low, high = model.verify(range=":", timeout=1).proved_range
    assert low <= min(model.predict(data)) and max(model.predict(data)) <= high


def test_a_flag_rises_from_no_to_yes_whatever_the_order_of_its_encoder():
    data = pd.DataFrame({"smoker": ["yes", "no"] * 50, "x": np.arange(100) % 7})
    data["ill"] = 3.0 * (data.smoker == "yes") + data.x
    model = imported(data, LinearRegression(), OrdinalEncoder(categories=[["yes", "no"]]))
    assert model.verify(increasing="smoker").verdict == "proved"
    pair = model.verify(decreasing="smoker").counterexample_pair
    assert [row["smoker"] for row in pair] == ["no", "yes"]


def test_two_models_are_compared_on_each_spelling_that_they_read_differently():
    data = pd.DataFrame({"member": ["yes", "no", "no", "no"] * 30, "x": np.arange(120) % 5})
    data["y"] = np.where(data.member == "yes", "in", "out")
    flag = imported(data, encoder=OneHotEncoder())
    data.loc[:20, ["member", "y"]] = ["pending", "out"]
    words = imported(data, encoder=OneHotEncoder(handle_unknown="ignore"))
    rows = pd.DataFrame({"member": ["yes", "Y", "no"], "x": 1})
    assert [list(m.predict(rows)) for m in (flag, words)] == [
        ["in", "in", "out"],
        ["in", "out", "out"],
    ]
    found = flag.verify(rows, agrees_with=words)
    assert [row["verdict"] for row in found.rows] == ["proved", "refuted", "proved"]
    witness = [flag.verify(agrees_with=words, where="member=yes").counterexample]
    assert list(flag.predict(witness)) != list(words.predict(witness))


def test_two_models_that_read_a_number_differently_are_not_compared(tmp_path):
    data = pd.DataFrame({"x": np.arange(60) * 40.5, "y": np.arange(60) * 4.05})
    source, models = LinearRegression().fit(data[["x"]], data.y), []
    for mark in ",.":
        data.to_csv(tmp_path / "data.csv", sep=";", decimal=mark, index=False)
        models.append(gf.import_model(source, tmp_path / "data.csv", "y"))
    (rows := tmp_path / "rows.csv").write_text("x;z\n1.234;a\n")
    assert [model.predict(rows)[0] for model in models] == pytest.approx([123.4, 0.1234])
    for given in rows, None:
        with pytest.raises(gf.GlassfoldError, match="--decimal"):
            models[0].verify(given, agrees_with=models[1], within=0.01)
    with gf.reading(decimal="point"):
        assert models[0].verify(agrees_with=models[1], within=0.01).verdict == "proved"


def test_a_condition_does_not_take_the_word_missing_for_a_blank():
    data = pd.DataFrame({"c": ["missing", None, "a"] * 40, "y": ["ok", "bad", "ok"] * 40})
    model = imported(data, encoder=OneHotEncoder())
    with pytest.raises(gf.GlassfoldError, match="both blanks and the word"):
        model.verify(always="ok", where="c=missing")
    assert model.verify(always="ok", where='c="missing"').verdict == "proved"
    assert model.verify(always="bad", where='c=""').verdict == "proved"


def test_columns_whose_names_differ_only_in_case_vary_apart():
    random = np.random.default_rng(0)
    data = pd.DataFrame({"Age": random.random(60), "age": random.random(60)})
    model = imported(data.assign(gap=data["Age"] - data["age"]), LinearRegression())
    assert model.verify(range=(-0.1, 0.1)).verdict == "refuted"


def test_a_float64_model_is_proved_of_the_numbers_that_predict_gives_it():
    """Float32 has no odd number this large."""
    x = np.r_[np.zeros(30), np.full(30, 2.0**25)]
    source = LinearRegression().fit(pd.DataFrame({"x": x}), x - 2.0**25)
    model = gf.import_model(source, pd.DataFrame({"x": x, "y": x / 9e9}), "y", kind="regression")
    rows = pd.DataFrame({"x": [2.0**25 - 1]})
    assert model.predict(rows)[0] == pytest.approx(-1, abs=1e-6)
    assert model.verify(rows, range=(-1.1, -0.9)).verdict == "proved"


def test_a_protected_column_is_said_to_be_no_input_and_its_proxy_is_named():
    random = np.random.default_rng(0)
    gender = random.choice(["male", "female"], 200)
    data = pd.DataFrame({"Gender": gender, "Title": np.where(gender == "male", "Mr", "Ms")})
    data["x"], data["y"] = random.random(200), np.where(gender == "male", "a", "b")
    found = gf.train(data, "y", protected="Gender", net="mlp", epochs=1).verify()
    assert "Gender is not an input" in repr(found) and "'Title' stands in for it" in repr(found)
    assert [proxy["column"] for proxy in found.to_dict()["proxies"]] == ["Title"]


def test_a_counterexample_file_reproduces_and_does_not_outlast_its_run(tmp_path):
    data = pd.DataFrame({"test": ["+ve", "-ve"] * 30, "x": np.arange(60) % 4})
    model = imported(data.assign(y=["ill", "well"] * 30), encoder=OneHotEncoder())
    model.save(path := tmp_path / "model.gf")
    assert run("verify", path, "--ignores", "test", "--out", out := tmp_path / "pair.csv") == 1
    assert sorted(model.predict(out)) == ["ill", "well"]
    assert run("verify", path, "--always", "ill", "--where", "test=+ve", "--out", out) == 0
    assert not out.exists()


def test_a_counterexample_near_a_row_says_if_it_leaves_the_domain():
    data = pd.DataFrame({"charge": np.arange(60) / 2 + 0.5})
    model = imported(data.assign(y=2 * data.charge), LinearRegression())
    inside = model.verify(data, row=30, vary={"charge": 5}, within=1)
    assert "outside" not in repr(inside) and inside.verdict == "refuted"
    left = model.verify(data, row=1, vary={"charge": 99}, within=90)
    assert left.to_dict()["counterexample_outside_domain"] == ["charge"]
    assert "outside the model's domain in 'charge'" in repr(left)


def test_a_category_that_fewer_than_three_rows_hold_has_no_name_in_the_model(tmp_path):
    data = pd.DataFrame({"town": ["Aston", "Boston"] * 30 + ["Tinyville"] * 2})
    model = gf.train(data.assign(y=np.arange(62.0) % 2 + 0.5), "y", net="mlp", epochs=1)
    model.save(tmp_path / "model.gf")
    assert b"tinyville" not in (tmp_path / "model.gf").read_bytes().lower()
    rows = pd.DataFrame({"town": ["Aston", "Tinyville"]})
    assert model.predict(rows).to_dict()["flags"] == [[], ["town"]]
    assert model.drift(rows).outside_domain == 0


@pytest.mark.parametrize("classes", [2, 3, 7])
def test_the_clauses_of_equal_decisions_hold_exactly_where_the_decisions_are_equal(classes):
    first, change = np.random.default_rng(0).normal(size=(2, 500, classes))
    ys = np.hstack([first, first + change, change])
    same = specifications.same_class(classes, is_symmetric=False)
    holds = (same.of_each_clause(ys) > 0).all(0)
    assert holds.tolist() == (first.argmax(1) == (first + change).argmax(1)).tolist()
    clauses = np.arange(500) % classes
    table = same.coefficients_of(clauses[None], np.arange(3 * (classes - 1))[:, None])
    margins = same.margins(ys, clauses)
    np.testing.assert_allclose(margins, np.einsum("mro,ro->mr", table, ys))
    np.testing.assert_allclose(
        same.gradient(margins, clauses), np.einsum("mr,mro->ro", margins, table)
    )


def test_a_claim_about_a_hundred_classes_takes_little_memory():
    net = gf.dense(100).init(gf.Array(3))
    tracemalloc.start()
    found = gf.verify(net, gf.box([0] * 3, [1] * 3), gf.ignores(0, only_class=True), timeout=5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.verdict == "refuted" and peak < 2e8


def test_a_wide_table_is_laid_out_once_and_no_work_starts_after_the_time_limit(monkeypatch):
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 201))).add_prefix("x")
    with notes():
        model = imported(data, LinearRegression())
    listings = Mock(wraps=Layout.numeric.func)
    monkeypatch.setattr(Layout.numeric, "func", listings)
    monkeypatch.setattr(Frontier, "_tabulate", Mock(side_effect=AssertionError("too late")))
    assert model.verify(ignores="x0", timeout=1e-9).verdict == "unknown"
    assert listings.call_count < 10


def test_a_counterexample_is_written_so_that_no_decimal_point_can_be_misread(tmp_path):
    save_rows([{"a": 1.234, "b": 0.5}, {"a": -12.345, "b": 1.2345}], tmp_path / "pair.csv")
    assert (tmp_path / "pair.csv").read_text() == "a,b\n1.2340,0.5\n-12.3450,1.2345\n"


def test_one_note_covers_the_rare_categories_of_the_training_rows():
    data = pd.DataFrame({name: ["p", "q"] * 20 for name in "abc"}).assign(y=np.arange(40) / 3)
    rows = data.copy()
    rows.loc[:5, ["a", "b"]] = [[f"rare {i}"] * 2 for i in range(6)]
    model = gf.train(rows, "y", test=data, net="additive", epochs=1)
    (about_rare,) = [text for text in model.notes if "'a'" in text or "'b'" in text]
    assert "'a', 'b'" in about_rare and "fewer than 3" in about_rare
