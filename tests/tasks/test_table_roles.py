"""The roles of columns, and the ways to split rows."""

import numpy as np
import pandas as pd
import polars
import pytest
from samples import customers, notes, told, trained

import glassfold as gf
from glassfold.data.readers.tables import read_table
from glassfold.data.schema.splits import assign_folds
from glassfold.tasks.options import Options
from glassfold.tasks.rows import cross_validation_rounds, split_table

SMALL = gf.dense(4, "relu")
ROLES = {"id": "code", "protected": ["member"], "ignore": ["Joined", "customer id"]}


@pytest.fixture(scope="module")
def model():
    return trained(customers(), "churn", epochs=20, **ROLES)


def test_a_column_that_is_no_input_changes_no_weight_and_no_prediction(model):
    data = customers()
    leaky = data.assign(**dict.fromkeys(["code", "member", "joined", "customer_id"], data["churn"]))
    assert trained(leaky, "churn", epochs=20, **ROLES).net == model.net
    without = data.drop(columns=["code", "member", "joined", "customer_id"])
    chances = [model.predict(rows).to_dict()["probabilities"] for rows in (data, leaky, without)]
    assert chances[0] == chances[1] == chances[2]
    assert "member       protected" in model.show()


@pytest.mark.parametrize("count", [3, 1001])
@pytest.mark.parametrize("form", ["dicts", "pandas", "polars", "parquet"])
def test_a_long_id_keeps_its_digits_beside_a_blank_one(model, form, count, tmp_path):
    ids = [None, *range(2**62 + 1, 2**62 + count)]
    rows = customers().iloc[[0] * count].assign(code=pd.array(ids, "Int64"))
    polars.from_pandas(rows).write_parquet(file := tmp_path / "rows.parquet")
    other = polars.read_parquet(file)
    given = {"dicts": other.to_dicts(), "pandas": rows, "polars": other, "parquet": file}[form]
    assert model.predict(given).to_frame()["code"].tolist() == ["", *map(str, ids[1:])]


def test_ids_go_with_predictions_reasons_and_counterexamples_as_they_were_written(model, tmp_path):
    customers(3).assign(code=["007", "=1+1", "1.50"]).to_csv(
        path := tmp_path / "t.csv", index=False
    )
    predicted = model.predict(path)
    assert list(predicted.to_frame().iloc[:, 0]) == ["007", "=1+1", "1.50"]
    assert predicted.to_dict()["ids"][0] == {"code": "007"}
    assert "Row 1 (code 007)" in str(model.explain(path, row=1))
    proofs = model.verify(path, row=3, vary={"spend": 100})
    assert proofs.counterexample["code"] == "1.50" and "row 3 (code 1.50)" in str(proofs)
    long = customers(2).assign(code=[2**60 + 1, 2**60 + 2])
    assert list(model.predict(long).to_frame()["code"]) == list(long["code"])


def test_the_schema_keeps_ranges_and_the_users_spelling():
    data = pd.DataFrame(
        {"n": [3, 9, 4, 4] * 10, "town": ["New York", "new york", "New York", "Cork"] * 10}
    )
    model = trained(data.assign(y=data["town"] == "Cork"), "y", net=SMALL, epochs=200)
    assert "whole number from 3 to 9" in model.show() and "'Cork', 'New York'" in model.show()
    assert model.verify(data, row=4, vary={"town": "any"}).counterexample["town"] == "New York"


def test_the_user_may_say_what_a_column_is():
    data = pd.DataFrame({"id": range(60), "grade": [1, 2, 3] * 20, "dose": ["1", "2", "<1"] * 20})
    data["y"] = np.sin(np.arange(60))
    model = trained(data, "y", net=SMALL, epochs=1, categorical="grade", numeric=["id", "dose"])
    kinds = [type(column).__name__ for column in model._task.columns]
    assert kinds == ["NumberColumn", "CategoryColumn", "NumberColumn"]
    assert told(model.notes, "'dose'", "'<1'", "missing")


@pytest.mark.parametrize("net", ["blend", "forest", "additive", gf.dense(1)])
def test_weights_count_in_the_network_the_baselines_and_the_scores(net):
    random = np.random.default_rng(0)
    is_heavy = random.random(600) < 0.5
    data = pd.DataFrame({"x": random.normal(size=600), "y": 10.0 * is_heavy, "w": 1 + 8 * is_heavy})
    model = trained(data, "y", kind="regression", weight="w", net=net)
    with notes():
        assert np.mean(model.predict(data.drop(columns="w"))) == pytest.approx(9, abs=0.4)
        weighted, plain = (model.evaluate(rows) for rows in (data, data.drop(columns="w")))
    assert weighted.metrics["rmse"] == pytest.approx(3, abs=0.3) and plain.metrics["rmse"] > 6
    assert all(scores["rmse"] < 3.3 for scores in weighted.baselines.values())


def test_rows_of_no_weight_change_nothing():
    data = customers(100).assign(w=1.0)
    more = pd.concat([data, customers(30, 1).assign(w=0.0, spend=-5, colour="pink")])
    first, second = (
        trained(rows, "churn", weight="w", net=SMALL, epochs=1) for rows in (data, more)
    )
    assert (first.net, first.evaluation) == (second.net, second.evaluation)


def visits():
    random = np.random.default_rng(0)
    days = np.datetime64("2021-01-01") + random.integers(60, size=300)
    patients = [f"P{n}" for n in random.integers(40, size=300)]
    table = {"patient": patients, "day": days, "x": random.normal(size=300)}
    return pd.DataFrame(table | {"y": random.integers(2, size=300)})


def rows_of(data, table):
    return data.iloc[table.index - 1]


def test_rows_that_share_a_value_stay_in_one_part_and_in_one_fold():
    data = visits()
    data.loc[::2, "patient"] = data["patient"].str.lower()
    options = Options(data, "y", split_by="patient", folds=4)
    _, *parts = split_table(data, options)
    assert 45 < len(parts[2]) < 75 and sum(map(len, parts)) == 300
    for tables in [parts, *([*pair, parts[2]] for pair in cross_validation_rounds(data, options))]:
        patients = [set(rows_of(data, table)["patient"].str.upper()) for table in tables]
        assert sum(map(len, patients)) == len(set.union(*patients)) == 40


def test_a_member_is_scored_on_groups_that_it_never_saw():
    """Each patient's rows are copies, so a split at random would find that noise can be learnt."""
    data = (
        visits().drop(columns="day").groupby("patient").transform("first").join(visits()["patient"])
    )
    data["x2"] = np.sin(99 * data["x"])
    chances = trained(data, "y", split_by="patient", epochs=60).predict(data).to_frame()["p(1)"]
    assert np.abs(chances - 0.5).mean() < 0.25


@pytest.mark.parametrize("written", ["%Y-%m-%d", "%d/%m/%Y", "%Y%m%d"])
def test_in_time_each_part_is_later_than_those_that_it_learns_from(written):
    data = visits()
    given = data.assign(day=data["day"].dt.strftime(written))
    options = Options(given, "y", split_in_time="day", folds=3)
    _, train, validation, test = split_table(given, options)
    each = list(cross_validation_rounds(given, options))
    for before, after in [(train, validation), (validation, test), *each, (each[-1][1], test)]:
        assert rows_of(data, before)["day"].max() < rows_of(data, after)["day"].min()
    assert len(each) == 3 and 50 < len(test) < 70


def test_folds_are_even_and_share_out_each_class():
    classes = np.repeat([0, 1, 2], [50, 10, 3])
    counts = pd.crosstab(assign_folds(63, classes, 0, 5, None), classes)
    assert np.ptp(counts.to_numpy(), axis=0).max() <= 1 and np.ptp(counts.sum(axis=1)) <= 1


def test_cross_validation_is_the_mean_of_models_that_are_trained_afresh():
    data, options = customers(150).drop(columns="joined"), {"net": SMALL, "epochs": 2}
    model = trained(data, "churn", folds=3, **options)
    each = cross_validation_rounds(read_table(data), Options(data, "churn", folds=3))
    scores = [
        trained(rows_of(data, a), "churn", test=rows_of(data, b), **options).evaluation
        for a, b in each
    ]
    found = model.evaluation.to_dict()["cross_validation"]
    assert found["metrics"]["auc"] == pytest.approx(np.mean([s.metrics["auc"] for s in scores]))
    assert found["spread"]["auc"] == pytest.approx(
        np.std([s.metrics["auc"] for s in scores], ddof=1)
    )
    assert model.net == trained(data, "churn", **options).net and "mean of 3 folds" in model.show()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({role: "spnd"}, "Did you mean 'spend'")
            for role in ["ignore", "id", "protected", "weight"]
        ),
        *(
            ({role: "spnd"}, "Did you mean 'spend'")
            for role in ["numeric", "increasing", "split_by"]
        ),
        ({"protected": "churn"}, "is the target"),
        ({"ignore": "spend", "increasing": "spend"}, "both ignore and increasing"),
        ({"increasing": "spend", "decreasing": "spend"}, "both increasing and decreasing"),
        ({"increasing": "colour"}, "'colour' must be numeric"),
        ({"increasing": "spend", "net": "mlp"}, "forest and additive"),
        ({"vary": {"spend": 1}, "net": "additive"}, "does not go with the additive"),
        ({"net": "additve"}, "Did you mean 'additive'"),
        ({"weight": "age"}, "at least 0, but column 'age'"),
        ({"split_by": "country"}, "has 1 value"),
        ({"split_in_time": "age"}, "every row needs a date or a number"),
        ({"split_by": "code", "split_in_time": "joined"}, "only one"),
        ({"folds": 1}, "at least 2"),
        ({"folds": 99, "net": SMALL}, "at most 80 folds"),
        ({"positive": "lft"}, "Did you mean 'left'"),
        ({"threshold": 1.0}, "between 0 and 1"),
        ({"costs": "5"}, "two numbers above 0"),
        ({"costs": (1, 2), "threshold": 0.3}, "only one"),
        ({"target": "spend", "threshold": 0.3}, "'spend' is a quantity"),
        ({"text": "code", "id": "code"}, "does not apply to the text task"),
    ],
)
def test_what_makes_no_sense_is_refused(options, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        trained(customers(100), **{"target": "churn"} | options)
