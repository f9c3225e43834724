"""Guarantees, sufficient reasons and counterfactuals as users ask for them."""

import functools
import json
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from samples import customers, notes, sales, told, trained
from tiny_models import MATH, TAG, model_and_data

import glassfold as gf
from glassfold.cli import main
from glassfold.data.schema.words import split_words

ROWS = customers().assign(sex=lambda rows: np.where(rows.spend > 90, "f", "m"))
ROWS["colour"] = ROWS.colour.replace("red", "red, < dark")
ROLES = {"id": "code", "protected": "sex", "positive": "left"}


@functools.cache
def churn(net="additive", **options):
    return trained(ROWS, "churn", net=net, epochs=10, **ROLES, **options)


def chances(model, rows):
    with notes():
        return model.predict(pd.DataFrame(rows)).to_frame()["p(left)"].to_numpy()


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    churn(increasing="spend").save("model.gf")
    ROWS.to_csv("rows.csv", index=False)

    def command(*words):
        with pytest.raises(SystemExit) as stopped:
            main([*map(str, words)])
        return stopped.value.code, *capsys.readouterr()

    return command


@pytest.mark.parametrize("net", ["additive", "ensemble"])
def test_a_trained_order_is_proved_from_the_weights(net):
    model = churn(net, increasing="spend")
    found = model.verify()
    assert [own.verdict for own in found.guarantees] == ["proved", "proved"]
    assert "never falls as spend rises" in found.claim
    assert found.guarantees[1].claim.startswith("sex is not an input")
    assert found.guarantees[1].claim.endswith("sex never changes the decision")
    (slopes, *rest), structure = jax.tree.flatten(model.net)
    first = np.array(slopes).reshape(3, -1)  # spend, age and joined
    first[0] *= -1
    broken = replace(model, net=structure.unflatten([first.reshape(slopes.shape), *rest]))
    lower, higher = pair = broken.verify().counterexample_pair
    assert lower["spend"] < higher["spend"]
    assert np.diff(chances(broken, pair)) < 0


def test_the_report_proves_the_guarantees_again(tmp_path):
    model = churn(increasing="spend")
    turned = replace(model, net=(model.net >> gf.graph(lambda logits: -logits)).init())
    for own, words in (model, "each is proved below"), (turned, "1 could not be proved"):
        with notes():
            own.report(customers(40, seed=1), tmp_path / "page.html", vary={"spend": 1})
        assert words in (page := (tmp_path / "page.html").read_text(encoding="utf-8"))
    assert "It is false that the probability of &#39;left&#39; never falls as spend" in page
    assert "red, &lt; dark" in page


def test_a_date_varies_with_its_month_and_weekday():
    model, row = churn(), ROWS.iloc[[2]]
    days = pd.date_range("2020-03-01", "2022-01-31").strftime("%Y-%m-%d")
    every = chances(model, row.loc[row.index.repeat(len(days))].assign(joined=days))
    where = [f"{name}={row[name].item()}" for name in ("spend", "colour", "member", "age")]
    found = model.verify(range=":", where=[*where, "joined>=2020-03-01", "joined<2022-02-01"])
    assert "joined is any date from 2020-03-01 to 2022-01-31" in found.region
    assert found.found_range == pytest.approx([every.min(), every.max()], rel=1e-3)
    assert found.proved_range[0] <= every.min() <= every.max() <= found.proved_range[1]
    found = model.verify(ignores="joined", within=0)
    assert abs(np.diff(chances(model, found.counterexample_pair))) == pytest.approx(
        found.breach, 1e-4
    )


def test_times_of_day_are_in_the_domain():
    random = np.random.default_rng(0)
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(9e6, size=600), "s")
    rows = pd.DataFrame({"at": times, "y": np.where(times.hour < 6, "night", "day")})
    model = trained(rows, "y", net="additive", epochs=30)
    assert (
        model.verify(always="night", where=["at>=2024-02-03 01:00", "at<=2024-02-03 04:59"]).verdict
        == "proved"
    )
    found = model.verify(always="night", where="at=2024-02-03").counterexample
    assert found["at"].startswith("2024-02-03 ")
    assert list(model.predict(pd.DataFrame([found]))) == ["day"]


@pytest.mark.parametrize(
    ("where", "line"),
    [
        ("age>60", "age is any whole number from 61 to 89"),
        (" AGE ≤ 20.5", "age is any whole number from 18 to 20"),
        ("age=30,40, missing", "age is 30, or 40, or missing"),
        ("age!=19", "age is 18, or any whole number from 20 to 89, or missing"),
        (["spend>50", "spend<=$60"], "spend is any number from just above 50 to 60"),
        ("colour=Red, < dark", "colour is 'red, < dark'"),
        ("colour==blue,red, < dark", "colour is any of 2 values: 'blue', 'red, < dark'"),
        ("member!=true", "member is 'No'"),
        ("joined=March 2021", "joined is any date from 2021-03-01 to 2021-03-31"),
        (["joined>2021-01", "joined<=2021-02"], "joined is any date from 2021-02-01 to 2021-02-28"),
        (
            ["joined=2021-02-05,2021-02,2021-02-01"],
            "joined is any date from 2021-02-01 to 2021-02-28",
        ),
        ("joined=3 March 2021", "joined is 2021-03-03"),
    ],
)
def test_a_condition_narrows_the_domain(where, line):
    assert churn().verify(ignores="sex", where=where).region[1] == line


def test_names_marks_and_zones_are_read_as_the_model_has_them(tmp_path):
    rows = pd.DataFrame({"rate": np.arange(200) / 50, "Rate": 1, "y": np.arange(200) // 100})
    rows.to_csv(tmp_path / "rows.csv", sep=";", decimal=",", index=False)
    model = trained(tmp_path / "rows.csv", "y", net="mlp", epochs=20)
    assert [model.verify(ignores=name).verdict for name in ("rate", "Rate")] == [
        "refuted",
        "proved",
    ]
    assert model.explain(rows, row=1, counterfactual=True, fixed="rate").impossible
    assert model.verify(ignores="Rate", where="rate=1.5, 2").region[1] == "rate is 1.5, or 2"
    for where in "rate=1,5", "rate<=2,500", "rate>=1.500":
        with pytest.raises(gf.GlassfoldError, match=r"or several|or thousands"):
            model.verify(always=0, where=where)
    times = pd.date_range("2024-01-01", periods=200, freq="h", tz="America/New_York")
    model = trained(rows.assign(at=times), "y", net="mlp", epochs=1)
    found = model.verify(ignores="Rate", where="at=2024-01-03T14:00:00Z")
    assert found.region[1] == "at is 2024-01-03 09:00:00"


def test_a_range_holds_what_predict_prints():
    model, rows = churn(), ROWS[:16]
    printed = chances(model, rows)
    for row, chance in enumerate(printed):
        ends = [(chance, chance), (np.nextafter(chance, 1), 1), (0, np.nextafter(chance, 0))]
        verdicts = [model.verify(rows, range=own).rows[row]["verdict"] for own in ends]
        assert verdicts == ["proved", "refuted", "refuted"]


def test_a_text_is_written_so_that_it_is_read_back_as_the_same_words():
    task, text = model_and_data("text")[0]._task, "C'est l'hôtel, isn't it 'good'?"
    (space,) = task.substitution_spaces(
        pd.DataFrame({"said": [text]}), None, {"good": ["bad"]}
    ).values()
    assert split_words(space.written(space.rows[0])["said"]) == split_words(text)


def test_a_condition_picks_rows_and_narrows_the_free_column():
    found = churn().verify(ROWS, increasing="spend", where=["age>=80", "spend>=120"])
    assert [row["row"] - 1 for row in found.rows] == list(
        ROWS.query("age >= 80 and spend >= 120").index
    )
    assert found.rows[0]["ids"] == {"code": ROWS.code[found.rows[0]["row"] - 1]}
    assert min(row["spend"] for row in found.counterexample_pair) >= 120


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"increasing": "spnd"}, "Did you mean 'spend'"),
        ({"increasing": "colour"}, "is a category"),
        ({"increasing": "joined"}, "is a date"),
        ({"always": "lft"}, "Did you mean 'left'"),
        ({"range": "0.5"}, "LOW:HIGH"),
        ({"range": "10:90"}, "from 0 to 1"),
        ({"range": ":", "within": 1}, "`within` goes only with"),
        ({"ignores": "age", "row": 1}, "give the data"),
        ({"ignores": "age", "vary": {"spend": 1}}, "go with no claim"),
        ({"always": "left", "where": "age>100"}, "No input meets 'age>100'.* from 18 to 89"),
        ({"always": "left", "where": "age"}, "Write a condition as"),
        ({"always": "left", "where": "age>old"}, "must be a number, but 'old'"),
        ({"always": "left", "where": "spend=1,000"}, "one number or several"),
        ({"always": "left", "where": "age>30,40"}, "decimals or thousands"),
        ({"always": "left", "where": "colour>blue"}, "has no order"),
        ({"always": "left", "where": "colour=blu"}, "Did you mean 'blue'"),
        ({"always": "left", "where": "joined>2021"}, "must be a date, such as"),
        ({"always": "left", "where": "sex=f"}, "no input of the model"),
        ({"agrees_with": 3}, "a Model or its file"),
    ],
)
def test_a_claim_that_does_not_fit_is_refused(options, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        churn().verify(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sufficient": True, "counterfactual": True}, "not both"),
        ({"fixed": "age"}, "goes with counterfactual"),
        ({"sufficient": True, "method": "lrp"}, "none of the options for scores"),
        ({"sufficient": True, "radius": 1}, "for pictures"),
        ({"sufficient": True, "where": "age=missing"}, "Row 2 does not meet"),
        ({"counterfactual": True, "only_up": "colour"}, "no up and down"),
        ({"count": 2}, "goes with counterfactual"),
        ({"counterfactual": True, "count": 0}, "count must be a whole number"),
        ({"counterfactual": True, "max_changes": 1.5}, "max_changes must be a whole number"),
        ({"counterfactual": True, "margin": -1}, "margin must be a finite number"),
    ],
)
def test_a_question_about_a_row_that_does_not_fit_is_refused(options, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        churn().explain(ROWS, row=2, **options)


def test_models_with_other_columns_and_origins_are_compared_in_the_user_s_units():
    rows = ROWS.assign(y=1e7 + ROWS.spend + 9 * (ROWS.member == "Yes"))[
        ["spend", "member", "age", "y"]
    ]
    first = trained(rows, "y", net="additive", epochs=20)
    second = trained(rows[:200].drop(columns="age"), "y", net="additive", epochs=20)
    assert first._task.target.origin != second._task.target.origin
    found = first.verify(agrees_with=second, within=0.01)
    with notes():
        ours, theirs = (
            own.predict(pd.DataFrame([found.counterexample]))[0] for own in (first, second)
        )
        gaps = abs(np.array(first.predict(rows)) - np.array(second.predict(rows)))
    assert abs(ours - theirs) - 0.01 == pytest.approx(found.breach, abs=1e-3)
    assert found.found_difference <= found.proved_difference <= 1.02 * found.found_difference
    assert first.verify(agrees_with=first).verdict == "proved"
    with notes():
        by_row = first.verify(rows, agrees_with=second, within=float(np.median(gaps)) + 1e-4)
    assert by_row.counts["refuted"] == np.sum(gaps > np.median(gaps) + 1e-4)
    with pytest.raises(gf.GlassfoldError, match="cannot be compared"):
        first.verify(agrees_with=churn())


def test_a_timeout_gives_the_worst_case_and_the_share_that_is_proved():
    model = churn("mlp")  # which is hard to bound
    found = model.verify(range=":")
    for _ in range(5):  # on a busy machine, an earlier search may have reached less
        reached = found.found_range[1]
        found = model.verify(range=(0, (1 + 9 * reached) / 10), timeout=1.5)
        if found.verdict != "refuted":
            break
    assert found.verdict == "unknown"
    assert 0 <= found.proved_share < 1
    assert found.proved_range[1] > reached
    assert "of the region" in str(found)


@pytest.mark.parametrize("net", ["additive", "mlp"])
def test_a_counterfactual_keeps_to_its_constraints_and_predict_confirms_it(net):
    model = churn(net)
    for row in range(1, 5):
        options = {"fixed": ["colour", "sex"], "only_down": "joined"}
        options["timeout"] = None if net == "mlp" else 60
        found, own = (
            model.explain(ROWS, row=row, counterfactual=True, **options),
            ROWS.iloc[row - 1],
        )
        new = found.counterfactual
        assert (new["colour"], new["code"]) == (own.colour, own.code)
        assert new["joined"] <= own.joined
        assert new["age"] is None or isinstance(new["age"], int)
        with notes():
            assert (
                model.predict(pd.DataFrame([new]))[0]
                == found.prediction
                != found.original_prediction
            )
        assert 0 <= found.least_distance <= found.distance
        assert net == "mlp" or found.least_distance > 0.95 * found.distance


def test_a_value_that_training_never_saw_may_stay():
    row = ROWS.iloc[[0]].assign(colour="green", spend=999.5, age=30.5)
    with notes() as said:
        fixed = ["colour", "spend", "age", "member", "joined"]
        found = churn().explain(row, row=1, counterfactual=True, fixed=fixed)
        reason = churn().explain(row, row=1, sufficient=True)
    assert told(said, "not seen in training")
    assert (found.impossible, found.to_dict()["least_distance"]) == (True, None)
    assert "No change reaches the goal" in str(found)
    assert reason.values.items() <= row.iloc[0].to_dict().items()


def test_the_commands_give_their_keys_files_and_statuses(run):
    assert run("verify", "model.gf")[0] == 0
    status, out, _ = run(
        "verify", "model.gf", "--decreasing", "spend", "--out", "pair.csv", "--json"
    )
    found = json.loads(out)
    assert (status, found["verdict"]) == (1, "refuted")
    assert found["counterexample"] == found["counterexample_pair"][1]
    lower, higher = json.loads(run("predict", "model.gf", "pair.csv", "--json")[1])["probabilities"]
    assert higher[0] - lower[0] == pytest.approx(found["breach"], 1e-4)
    status, out, _ = run("verify", "model.gf", "rows.csv", "--ignores", "colour")
    assert status == 1
    assert "Of 400 rows" in out
    assert run("verify", "model.gf", "--range", "-1:", "--agrees-with", "model.gf")[0] == 0
    one = "explain", "model.gf", "rows.csv", "--row", 3, "--json"
    assert {"sufficient", "minimal"} <= json.loads(run(*one, "--sufficient")[1]).keys()
    found = json.loads(run(*one, "--counterfactual", "--to", "0.4:0.6", "--where", "age>=30")[1])
    assert 0.4 <= chances(churn(increasing="spend"), [found["counterfactual"]])[0] <= 0.6
    assert found["least_distance"] <= found["distance"]
    options = "--counterfactual", "--max-changes", 1, "--count", 2, "--margin", 0.3
    found = json.loads(run(*one, *options)[1])
    assert (len(found["changes"]), found["margin"]) == (1, 0.3)
    assert len(found["alternatives"]) <= 1


def test_a_forecast_takes_the_claims():
    rows = sales(120)
    model = trained(rows, "sales", time="date", net="rnn", window=3, epochs=3)
    found = model.verify(range=":")
    assert "in the forecast for 2021-05-01" in found.region[0]
    assert found.proved_range[0] <= model.predict(rows)[0] <= found.proved_range[1]
    found = model.verify(ignores="pressure")
    with notes():
        first, second = (model.predict(pd.DataFrame(own))[0] for own in found.counterexample_pair)
    assert abs(first - second) == pytest.approx(found.breach, abs=1e-4)
    assert "pressure on 2021-04-30" in str(found)
    for way, sign in ("increasing", 1), ("decreasing", -1):
        found = model.verify(rows, row=50, timeout=10, **{way: "sales"})
        if found.verdict == "refuted":
            first, second = found.to_dict()["counterexample_predictions"]
            assert sign * (first - second) > 0
    assert found.verdict == "refuted"
    with notes():
        assert model.verify(rows, ignores="pressure", within=1e3).counts["proved"] == 117
    assert model.explain(rows, row=50, sufficient=True, within=1e3).sufficient == []
    goal = model.explain(rows, row=50).output + 0.1
    assert model.explain(rows, row=50, counterfactual=True, to=(goal, None)).prediction >= goal


@pytest.mark.parametrize(
    "written",
    [
        "good: bad\nfilm: the\n",
        "# moods\r\nGOOD -> bad\r\n\r\nfilm\tthe\r\n",
        '\ufeffgood="bad"\nfilm,the',
    ],
)
def test_a_text_is_proved_under_listed_substitutions(written, tmp_path):
    (model, rows), path = model_and_data("text"), tmp_path / "words.txt"
    path.write_text(written, encoding="utf-8", newline="")
    found = model.verify(rows[:12], vary=path)
    expected = ["refuted" if "good" in text else "proved" for text in rows.said[:12]]
    assert [row["verdict"] for row in found.rows] == expected
    assert list(model.predict(pd.DataFrame(found.counterexample_pair))) == [MATH, TAG]


def test_substitutions_too_many_to_list_are_bounded():
    model, _ = model_and_data("text")
    long = pd.DataFrame({"said": ["good good good good " * 3 + "film the " * 12]})
    swaps = {"film": ["the", "x"], "the": ["film", "x"]}
    assert model.verify(long, vary=swaps).verdict == "proved"
    assert model.verify(long, vary=swaps | {"good": ["bad"]}).verdict == "refuted"


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("good: very bad, fine", "Line 1 of .* reads as 2 words"),
        ("a, b\ngood", "Line 2"),
        ("#", "No sub"),
    ],
)
def test_a_bad_list_of_substitutions_is_refused(written, message, tmp_path):
    (tmp_path / "words.txt").write_text(written)
    model, rows = model_and_data("text")
    with pytest.raises(gf.GlassfoldError, match=message):
        model.verify(rows, vary=str(tmp_path / "words.txt"))


def test_a_picture_s_sufficient_pixels_fix_its_class():
    model, folder = model_and_data("image")
    found = model.explain(folder, row=1, sufficient=True, radius=0.9, timeout=5)
    assert 0 < len(found.sufficient) < 36
    (picture,), random = (
        model._parts.subject(folder).inputs(np.array([0]))[0],
        np.random.default_rng(0),
    )
    is_free = np.array(
        [[[f"pixel ({y}, {x})" not in found.sufficient] for x in range(6)] for y in range(6)]
    )
    tried = np.clip(picture + 0.9 * is_free * random.choice([-1, 1], (5000, 6, 6, 1)), 0, 1)
    assert np.all(np.argmax(model.net.batch(tried), 1) == np.argmax(model.net(picture)))
    assert "@" in str(found)
