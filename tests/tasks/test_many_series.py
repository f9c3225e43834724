"""Forecasts of many series, with known columns, over the whole horizon."""

import functools
import itertools
import json
import pickle

import numpy as np
import pandas as pd
import pytest
from samples import notes, sales, shops, told, trained

import glassfold as gf
from glassfold.cli import main
from glassfold.data.schema.frequency import Frequency
from glassfold.data.schema.seasons import detect_seasons
from glassfold.tasks.forecast.smoothing import _holt_winters

pytestmark = pytest.mark.filterwarnings("ignore::glassfold.GlassfoldWarning")

HORIZON, ALL = 5, shops()
IS_LATER = ALL["date"] > ALL["date"].max() - pd.Timedelta(days=HORIZON)
PAST, LATER = ALL[~IS_LATER], ALL[IS_LATER]
PLANS = LATER[["date", "shop", "item", "price", "event"]]
NAMED = {"target": "sold", "time": "date", "series": ["shop", "item"], "horizon": HORIZON}
KNOWN = NAMED | {"known": ["price", "event"]}
both_kinds = pytest.mark.parametrize("net", [None, "gru"])


@functools.cache
def model_of(net=None):
    return trained(PAST, **KNOWN, test=LATER, net=net, epochs=3 if net else None)


def long(each, frequency="D"):
    return pd.concat(
        pd.DataFrame(
            {"id": name, "ds": pd.date_range("2020-01-31", None, len(ys), frequency)}
        ).assign(y=ys)
        for name, ys in each.items()
    )


def test_known_columns_are_learnt_for_series_of_every_size():
    found = model_of().predict(PAST, future=PLANS).to_frame()
    assert list(found) == ["shop", "item", "date", "prediction", "lower", "upper", "flags"]
    assert found[["shop", "item"]].values.tolist() == LATER[["shop", "item"]].values.tolist()
    assert found["date"].tolist() == LATER["date"].astype(str).tolist()
    assert np.abs(np.log(found["prediction"] / LATER["sold"].to_numpy())).mean() < 0.07
    dearer = model_of().predict(PAST, future=PLANS.assign(price=PLANS["price"] * 1.1))
    assert np.median(np.array(dearer) / found["prediction"]) == pytest.approx(1.1**-1.5, abs=0.02)


@both_kinds
def test_the_horizon_s_scores_are_those_of_what_predict_gives(net):
    model = model_of(net)
    found = model.predict(PAST, future=PLANS).to_frame().assign(truth=LATER["sold"].to_numpy())
    errors, names = (found["prediction"] - found["truth"]).abs(), [found["shop"], found["item"]]
    scales = PAST.groupby(["shop", "item"])["sold"].agg(lambda ys: ys.diff(7).abs().mean())
    mases = errors.groupby(names).mean() / scales
    assert model.evaluation.horizon_metrics == pytest.approx(
        {
            "smape": (200 * errors / (found["prediction"] + found["truth"])).mean(),
            "mase": mases.mean(),
            "rmse": np.sqrt((errors**2).mean()),
            "coverage": found["truth"].between(found["lower"], found["upper"]).mean(),
        },
        rel=1e-4,
    )
    backtest = model.evaluation.backtest
    assert backtest["worst_series"][0]["series"] == "{}/{}".format(*mases.idxmax())
    assert backtest["steps"][2]["rmse"] == pytest.approx(np.sqrt((errors[2::5] ** 2).mean()), 1e-4)
    week_before = ALL.groupby(["shop", "item"])["sold"].shift(7)[IS_LATER]
    assert backtest["baselines"]["seasonal_persistence"]["rmse"] == pytest.approx(
        np.sqrt(((week_before - LATER["sold"]) ** 2).mean()), 1e-5
    )
    assert model.evaluate(LATER) == model.evaluation


@both_kinds
def test_the_future_may_come_in_any_of_its_forms_and_orders(net, tmp_path):
    model_of(net).save(tmp_path / "model.gf")
    model = pickle.loads(pickle.dumps(gf.Model.load(tmp_path / "model.gf")))
    expected = model_of(net).predict(PAST, future=PLANS).to_frame()
    shuffled = pd.concat([PAST, PLANS]).sample(frac=1, random_state=0)
    for found in model.predict(shuffled), model.predict(PLANS), model.predict(PAST, future=ALL):
        both = found.to_frame().merge(expected, on=["shop", "item", "date"])
        assert len(both) == len(expected)
        np.testing.assert_allclose(both["prediction_x"], both["prediction_y"], rtol=1e-5)


@both_kinds
def test_nothing_but_the_known_columns_is_read_past_the_origin(net):
    model, changed = model_of(net), LATER.assign(sold=1e6, visits=0, floor=-5.0)
    expected = model.predict(PAST, future=PLANS)
    assert model.predict(PAST, future=changed) == expected
    assert model.predict(pd.concat([PAST, changed.assign(sold=None)])) == expected
    first, second = (
        model.explain(pd.concat([PAST, later]), row=len(PAST) + 3, step=3)
        for later in (LATER, changed)
    )
    assert first.scores == second.scores and first.output == pytest.approx(expected[2], rel=1e-5)


def test_test_rows_change_no_weight_and_no_margin():
    changed = ALL.assign(**{name: ALL[name].mask(IS_LATER, 9e3) for name in ("sold", "visits")})
    first, second = (trained(rows, **KNOWN, net="linear", epochs=1) for rows in (ALL, changed))
    assert (first.net, first._baselines) == (second.net, second._baselines)
    assert first._task.margins == second._task.margins


def test_one_series_changes_no_forecast_of_another():
    is_first = (PAST["shop"] == "north") & (PAST["item"] == 1)
    changed = PAST.assign(sold=PAST["sold"].mask(is_first, 5.0))[::-1][3:][::-1]
    first, second = (model_of().predict(rows, future=ALL) for rows in (PAST, changed))
    assert first[5:-5] == second[5:-5] and first[0] != second[0] and first[-1] != second[-1]


@pytest.mark.parametrize("rows", [1, 3, 20])
def test_a_new_and_short_series_is_forecast_and_explained_at_its_own_size(rows):
    new = shops(names=["west"], items=[1])[-rows - HORIZON :].assign(sold=lambda t: t["sold"] * 500)
    given = new.assign(sold=new["sold"].mask(new["date"] >= LATER["date"].min()))
    with notes() as said:
        found = model_of().predict(given).to_frame()
    assert told(said, "new since training", "'west/1'") and told(said, "shorter than the window")
    assert np.abs(np.log(found["prediction"] / new["sold"][rows:].to_numpy())).max() < 0.9
    assert (found["upper"] > 1.05 * found["lower"]).all()
    reasons = model_of().explain(given, row=rows + 2)
    assert reasons.output == pytest.approx(found["prediction"][1], rel=1e-5)
    assert sum(entry["feature"].startswith("sold") for entry in reasons.scores) == rows
    total = reasons.baseline_output + sum(entry["score"] for entry in reasons.scores)
    assert total == pytest.approx(reasons.output, rel=1e-4)


@both_kinds
@pytest.mark.parametrize("step", [1, 4])
def test_each_step_is_explained_and_proved_as_predict_gives_it(net, step):
    model, row = model_of(net), HORIZON + step
    expected, date = model.predict(PLANS)[row - 1], PLANS["date"].iloc[row - 1].date()
    reasons = model.explain(PLANS, row=row)
    scores = {entry["feature"]: entry["score"] for entry in reasons.scores}
    assert reasons.output == pytest.approx(expected, rel=1e-5) and scores[f"price on {date}"]
    assert reasons.baseline_output + sum(scores.values()) == pytest.approx(expected, rel=1e-4)
    assert f"sold on {date}" not in scores and "floor" in scores

    proofs = model.verify(PLANS, row=row, vary={"price": "2%"}, within="0.001%", timeout=8)
    (low, high), rows = proofs.proved_range, pd.DataFrame(proofs.counterexample)
    moved = model.predict(rows)[step - 1]
    assert proofs.verdict == "refuted" and abs(moved / expected - 1) > 1e-5
    assert moved == pytest.approx(proofs.to_dict()["counterexample_prediction"], rel=1e-5)
    prices = ALL[(ALL["shop"] == "north") & (ALL["item"] == 2)]["price"][-len(rows) :].to_numpy()
    np.testing.assert_allclose(rows["price"][:-HORIZON], prices[:-HORIZON], rtol=1e-6)
    np.testing.assert_allclose(rows["price"], prices, rtol=0.02)
    for factor in (0.98, 1.02):
        assert low <= model.predict(PLANS.assign(price=PLANS["price"] * factor))[row - 1] <= high


def test_a_reviewer_s_claims_are_proved():
    model, asked = model_of(), {"row": 3, "vary": "price=2%"}
    assert model.verify(PLANS, **asked, within="5%").verdict == "proved"
    assert model.verify(PLANS, **asked, within="2%").verdict == "refuted"
    assert model.verify(range="0:", step=2, timeout=5).verdict == "proved"
    found = model.verify(PLANS, row=3, ignores="event", timeout=20)
    first, second = (model.predict(pd.DataFrame(own))[2] for own in found.counterexample_pair)
    assert abs(first - second) == pytest.approx(found.breach, rel=1e-3)


@both_kinds
def test_the_export_gives_the_whole_horizon(net, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    (model := model_of(net)).export(tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    said = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    window = session.get_inputs()[0].shape[1]
    rows = ALL[(ALL["shop"] == "south") & (ALL["item"] == 3)][-window - HORIZON :]

    def columns(titles):
        pairs = (title.partition("=") for title in titles)
        each = [
            rows[name].astype(str) == level if is_ else rows[name] for name, is_, level in pairs
        ]
        return np.column_stack(each).astype(float)[None]

    given = {"readings": columns(said["readings"])[:, :window], "known": columns(said["known"])}
    given["constants"] = columns(said["constants"])[:, 0]
    given["times"] = rows["date"].to_numpy().astype("M8[s]").astype(float)[None]
    np.testing.assert_allclose(session.run(None, given)[0][0], model.predict(PLANS)[25:30], 1e-4)


def test_a_recurrent_forecast_of_one_series_exports_one_step_unless_asked(tmp_path):
    runtime, path = pytest.importorskip("onnxruntime"), tmp_path / "model.onnx"
    model = trained(sales(90), "sales", time="date", horizon=3, net="rnn", epochs=1)
    for is_whole, times, steps in [(False, "next_times", 1), (True, "times", 3)]:
        assert model.export(path, whole_horizon=is_whole) < 1e-3
        session = runtime.InferenceSession(path)
        assert [own.name for own in session.get_inputs()] == ["readings", times]
        assert session.get_outputs()[0].shape[1] == steps


def test_series_that_are_mostly_zeros_get_their_means_and_nothing_negative():
    random, rates = np.random.default_rng(0), np.geomspace(0.05, 0.6, 100)
    rows = long({f"p{n}": random.poisson(rate, 200) for n, rate in enumerate([*rates, 0])})
    model = trained(rows, "y", time="ds", series="id", horizon=4, epochs=4)
    found = model.predict(rows).to_frame()
    assert (found["lower"] >= 0).all() and (found["prediction"] >= found["lower"]).all()
    means = found.groupby("id", sort=False)["prediction"].mean().to_numpy()
    assert np.abs(means - [*rates, 0]).mean() < 0.06
    scores, rivals = model.evaluation.horizon_metrics, model.evaluation.backtest["baselines"]
    assert scores["rmse"] < 0.8 * rivals["seasonal_persistence"]["rmse"]
    assert 0.86 < scores["coverage"] < 0.95


def test_monthly_series_that_go_negative_get_intervals_that_grow_and_cover():
    random = np.random.default_rng(0)
    walks = {n: 10.0 ** (n % 4) * random.normal(size=60 + n).cumsum() for n in range(80)}
    model = trained(rows := long(walks, "ME"), "y", time="ds", series="id", horizon=6, epochs=2)
    found = model.predict(rows).to_dict()
    assert found["series"][5:7] == [0, 1] and found["dates"][5:7] == ["2025-06-30", "2025-02-28"]
    widths = np.reshape(np.subtract(found["upper"], found["lower"]), (-1, 6))
    assert min(found["predictions"]) < 0 and (widths[:, -1] > 1.8 * widths[:, 0]).all()
    assert 0.85 < model.evaluation.horizon_metrics["coverage"] < 0.95


def test_one_reading_near_zero_sends_no_forecast_far_up():
    for back in range(1, 15):
        dipped = PAST.assign(sold=PAST["sold"].mask(PAST["date"] == PAST["date"].iloc[-back], 0))
        ratios = np.array(model_of().predict(dipped, future=PLANS)) / LATER["sold"]
        assert ratios.max() < 20


def test_every_future_row_is_proved_at_its_own_step():
    model, plans = model_of(), PLANS[:HORIZON]
    found = model.verify(plans, vary="price=2%", within="5%")
    assert [row["prediction"] for row in found.rows] == pytest.approx(list(model.predict(plans)))
    assert found.counts["proved"] == HORIZON
    found = model.verify(plans[:2], ignores="price", within=1e6, timeout=20)
    assert [own.rows[0]["row"] for own in found.guarantees] == [1, 2]
    assert found.claim.startswith("price (future) never") and found.verdict == "proved"


def test_a_short_series_is_refuted_only_by_rows_that_it_has():
    given = pd.concat([PAST[142:145].assign(shop="new"), PLANS[:HORIZON].assign(shop="new")])
    model, sold = model_of(), given["sold"].to_numpy()
    corners = itertools.product(*[(0.99, 1.01)] * 3, *[[1]] * HORIZON)
    reached = [model.predict(given.assign(sold=sold * each))[0] for each in corners]
    most = np.abs(np.array(reached) / model.predict(given)[0] - 1).max()
    found = model.verify(given, row=4, vary="sold=1%", within=f"{105 * most}%", timeout=5)
    assert found.verdict != "refuted" and found.found_range[1] <= max(reached) * 1.0001
    found = model.verify(given, row=4, vary="sold=1%", within=f"{10 * most}%", timeout=5)
    assert len(found.counterexample) == 3 + HORIZON
    assert model.predict(pd.DataFrame(found.counterexample))[0] == pytest.approx(
        found.to_dict()["counterexample_prediction"], rel=1e-5
    )


def test_intervals_cover_a_series_that_has_not_had_a_season_yet():
    random, t = np.random.default_rng(0), np.arange(120)
    waves = np.sin(2 * np.pi * (t[None] / 7 + random.random((130, 1))))
    each = dict(enumerate(100 * np.exp(0.3 * waves + random.normal(0, 0.03, waves.shape))))
    rows = long(each)
    model = trained(rows[rows["id"] < 30], "y", time="ds", series="id", horizon=3, epochs=3)
    for length in (1, 3, 8):
        new = rows[rows["id"] >= 30].groupby("id").head(length + 3)
        found = model.predict(new.groupby("id").head(length)).to_frame()
        truths = new.groupby("id").tail(3)["y"].reset_index(drop=True)
        assert truths.between(found["lower"], found["upper"]).mean() > 0.8


@pytest.mark.parametrize("rules", [("W-MON", "W-WED", "W-FRI"), ("MS", "ME"), ("B", "D")])
def test_each_series_keeps_its_own_days_and_its_exact_name(rules):
    dates = [pd.date_range("2020-01-01", periods=62 - n, freq=rule) for n, rule in enumerate(rules)]
    each = (
        pd.DataFrame({"id": 2**60 + n, "ds": own[:-2], "y": np.sin(np.arange(len(own) - 2))})
        for n, own in enumerate(dates)
    )
    rows = pd.concat(each)
    model = trained(rows, "y", time="ds", series="id", horizon=2, net="linear", epochs=1)
    found = model.predict(rows).to_dict()
    assert found["series"][::2] == [str(2**60 + n) for n in range(len(rules))]
    expected = [str(date.date()) for own in dates for date in own[-2:]]
    assert found["dates"][2:] == expected[2:] and not told(model.notes, "left out")
    assert found["dates"][:2] == expected[:2] or rules[0] == "B"


def test_a_target_that_turns_negative_among_the_test_rows_is_not_held_at_zero():
    rows = long({"a": 90 - np.arange(200) / 2 + np.sin(np.arange(200))}).drop(columns="id")
    assert trained(rows, "y", time="ds", horizon=2, epochs=1).predict(rows)[0] < -5


def test_what_is_left_out_or_cut_short_is_said():
    with notes() as said:
        found = model_of().predict(pd.concat([PAST, PLANS, PLANS[:5].assign(shop="soon")]))
    assert len(found) == 45 and told(said, "cannot be forecast", "'soon/1'")
    assert (
        "3 of the 5 steps" in model_of().evaluate(LATER.groupby(["shop", "item"]).head(3)).verdict
    )


STEPS, NOISE = np.arange(1400), np.random.default_rng(0).normal(size=(20, 1400))
DAILY, HOURLY = Frequency("second", 86400, 0), Frequency("second", 3600, 0)
NUMBERED = Frequency("number", 1, 0)


@pytest.mark.parametrize(
    ("each", "frequency", "expected"),
    [
        (NOISE + 2 * np.sin(STEPS * 2 * np.pi / 10)[None], DAILY, (10,)),
        (NOISE[:1] + (STEPS / 20 + 3 * (STEPS % 12 == 0))[None], NUMBERED, (12,)),
        (NOISE + (3 * (STEPS % 24 > 9) + 2 * (STEPS % 168 > 120))[None], HOURLY, (24, 168)),
        (NOISE, DAILY, (7,)),
        *((NOISE[[n], :300].cumsum(1), NUMBERED, ()) for n in range(10)),
        (np.ones((2, 50)), NUMBERED, ()),
    ],
)
def test_seasons_are_found_where_there_are_some(each, frequency, expected):
    assert detect_seasons(each, frequency, None) == expected
    assert detect_seasons(each, frequency, 5)[0] == 5


def test_exponential_smoothing_forecasts_as_statsmodels_does_and_never_looks_ahead():
    from statsmodels.tsa.holtwinters import ExponentialSmoothing

    ys = sales(120)["sales"].to_numpy() + STEPS[:120] / 5
    found, scale = _holt_winters(ys, np.array([90, 100, 120]), 7, 6), ys[:90].std()
    own = ExponentialSmoothing(
        ys[:90] / scale, "add", True, "add", seasonal_periods=7, initialization_method="heuristic"
    )
    np.testing.assert_allclose(found[0], scale * own.fit(use_brute=False).forecast(6), 1e-6)
    changed = _holt_winters(np.append(ys[:100], [0] * 20), np.array([90, 100, 120]), 7, 6)
    assert np.array_equal(found[:2], changed[:2]) and np.abs(found[1] - ys[100:106]).max() < 4


def test_an_interrupted_run_goes_on_to_the_same_weights(tmp_path, monkeypatch):
    from glassfold.training import checkpoints, trainer

    options = NAMED | {"net": "linear", "epochs": 3, "checkpoint": tmp_path}
    expected, epoch = trained(PAST, **options | {"checkpoint": None}), trainer.Trainer._epoch

    def interrupted(self, show):
        if self.progress.epoch == 3:
            raise KeyboardInterrupt
        epoch(self, show)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints, "SECONDS", 0)
        patch.setattr(trainer.Trainer, "_epoch", interrupted)
        trained(PAST, **options)
    assert list(tmp_path.iterdir()) and trained(PAST, **options, resume=True).net == expected.net


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (PAST, {"series": None}, "several series.*--series 'shop' --series 'item'"),
        (PAST, {"series": "shop"}, "for one shop.*--series 'item' too"),
        (PAST, {"series": "shp"}, "Did you mean 'shop'"),
        (PAST, {"known": "sold"}, "target and the known must be different"),
        (PAST.assign(shop=PAST["shop"].mask(PAST.index == 7)), {}, "blank in row 8"),
        (PAST, {"horizon": 100}, "cannot be checked"),
        (PAST, {"net": "mpl"}, "'mlp'"),
        (PAST, {"vary": "price=2%"}, "not a percentage"),
    ],
)
def test_what_cannot_be_trained_is_refused(data, options, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        trained(data, **NAMED | options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.predict(PAST), "'price' for 2024-05-25 of series 'north/1', and 89 other"),
        (lambda m: m.predict(PAST, future=PLANS[:-1]), "for 2024-05-29 of series 'east/3'"),
        (lambda m: m.predict(PAST, future=PLANS.drop(columns="event")), "lacks.*'event'"),
        (lambda m: m.predict(PLANS.assign(shop=PLANS["shop"] + "x")), "'northx/1'. This one has 0"),
        (lambda m: m.predict(ALL.rename(columns={"sold": "sales"})), "lacks.*'sold'"),
        (lambda m: m.explain(PLANS, row=1, step=6), "no step 6"),
        (lambda m: m.explain(PLANS, row=4, step=2), "4 steps after the last 'sold'"),
        (lambda m: m.explain(PLANS.assign(price=None), row=2), "known column is blank"),
        (lambda m: m.verify(PLANS, row=1, vary="event=any"), "is a category"),
        (lambda m: m.predict(PLANS).plot("plot.gif"), ".svg or .png"),
    ],
)
def test_what_cannot_be_answered_is_refused(call, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        call(model_of())


def test_the_commands_take_a_future_and_draw_the_forecasts(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model_of().save("model.gf")
    for name, rows in {"past": PAST, "plans": PLANS, "later": LATER}.items():
        rows.replace({"north": "<b>n</b>"}).to_csv(f"{name}.csv", index=False)

    def run(line):
        with pytest.raises(SystemExit) as stopped:
            main(line.split())
        assert not stopped.value.code
        return capsys.readouterr().out

    found = json.loads(run("predict model.gf past.csv --future plans.csv --plot p.svg --json"))
    assert {len(found[key]) for key in ("series", "dates", "predictions", "lower", "upper")} == {45}
    assert found["series"][4:6] == ["<b>n</b>/1", "<b>n</b>/2"]
    assert "&lt;b&gt;n&lt;/b&gt;/1" in (tmp_path / "p.svg").read_text()
    scores = json.loads(run("evaluate model.gf later.csv --json"))
    assert list(scores["horizon_metrics"]) == ["smape", "mase", "rmse", "coverage"]
    assert "exponential smoothing baseline" in run("show model.gf")
    run("report model.gf later.csv --out r.html --vary price=1% --within 5%")
    page = (tmp_path / "r.html").read_text()
    assert "Over the whole horizon" in page and "among the worst" in page
