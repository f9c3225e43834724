"""What a forecast's proofs say of `predict`: outliers, the series' name, the domain and flags."""

import functools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from samples import trained

import glassfold as gf
from glassfold.formats.migrations import migrate
from glassfold.tasks.records import to_json

pytestmark = pytest.mark.filterwarnings("ignore::glassfold.GlassfoldWarning")

DAYS = pd.date_range("2022-01-01", periods=121)
OPTIONS = {"time": "date", "horizon": 1, "net": "linear", "epochs": 2}


def loads():
    """The temperature rises slowly to 30, once reads 999, and is lowest among the test rows."""
    random = np.random.default_rng(0)
    temp = 20 + random.normal(size=400)
    temp[100:114] += np.r_[1:14:7j, 14:1:7j] * 0.7
    load = 100 + 5 * np.roll(temp, 1) + 0.3 * random.normal(size=400)
    temp[[50, 390]], load[395] = (999, 15), 300
    dates = pd.date_range("2022-01-01", periods=400)
    return pd.DataFrame({"date": dates, "temp": temp, "load": load})


def shops():
    random = np.random.default_rng(0)
    each = (
        {"date": DAYS[:-1], "shop": shop, "price": random.uniform(1, 2, 120).round(2)}
        | {"promo": (promo := random.integers(0, 2, 120))}
        | {"sold": level + 4 * promo + random.normal(size=120)}
        for shop, level in (("north", 10), ("south", 500))
    )
    return pd.concat(map(pd.DataFrame, each), ignore_index=True)


LOADS, SHOPS = loads(), shops()
PLANS = pd.DataFrame({"date": DAYS[-1], "shop": ["north", "south"], "price": 1.5, "promo": "no"})


@functools.cache
def load_model():
    return trained(LOADS, "load", window=1, **OPTIONS)


@functools.cache
def shop_model():
    return trained(SHOPS, "sold", series="shop", known=["price", "promo"], window=3, **OPTIONS)


def as_in_older_files(model):
    older = {"domain": (), "outlier_limits": (), "repairs_outliers": True}
    older["domain"] = migrate(to_json(model._task) | older, 2)["domain"]
    return replace(model, _task=replace(model._task, **older))


def ending_in(temp):
    return LOADS.assign(temp=[*LOADS.temp[:-1], temp])


def test_an_order_that_is_proved_holds_across_a_jump():
    model = load_model()
    forecasts = [model.predict(ending_in(temp))[0] for temp in range(20, 31, 2)]
    assert model.verify(increasing="temp", where="temp<=30").verdict == "proved"
    assert np.diff(forecasts).min() >= 0 and forecasts[-1] > forecasts[0]


def test_a_far_outlier_is_read_as_the_median_and_proofs_know_it(tmp_path):
    model = load_model()
    usual = model.predict(ending_in(np.median(LOADS.temp[:256])))[0]
    assert model.predict(ending_in(999))[0] == pytest.approx(usual, abs=0.05)
    found = model.verify(increasing="temp")
    first, second = (model.predict(pd.DataFrame(rows))[0] for rows in found.counterexample_pair)
    assert first - second == pytest.approx(found.breach, rel=1e-3) and first > second
    assert model.export(tmp_path / "model.onnx") in (None, pytest.approx(0, abs=1e-3))


def test_an_older_model_repairs_as_it_did_and_refuses_what_that_could_break():
    model, row = as_in_older_files(load_model()), {"row": 300, "within": 1e3}
    repaired = model.predict(ending_in(29.5))
    assert repaired == model.predict(ending_in(None)) and repaired.to_dict()["flags"] == [["temp"]]
    for ask in (
        lambda: model.verify(increasing="temp"),
        lambda: model.verify(LOADS, vary={"temp": 5}, **row),
        lambda: model.explain(LOADS, sufficient=True, **row),
    ):
        with pytest.raises(gf.GlassfoldError, match=r"replaces a reading of 'temp'.*Train"):
            ask()
    assert model.verify(LOADS, vary={"temp": 0.1, "load": 50}, **row).verdict == "proved"


def test_the_domain_holds_every_row_of_the_file():
    model = load_model()
    assert model.drift(LOADS).outside_domain == 0
    assert "temp is any number from 15 to 999" in model.verify(range=":", timeout=1).region
    assert model.verify(range=(None, 0.999 * model.predict(LOADS[:396])[0])).verdict == "refuted"


@pytest.mark.parametrize(("temp", "flags"), [(15, []), (14.9, ["temp"]), (1000, ["temp"])])
def test_predict_flags_what_drift_counts(temp, flags):
    found = load_model().predict(ending_in(temp))
    assert found.to_dict()["flags"] == [flags] and found.to_frame()["flags"][0] == "".join(flags)
    assert load_model().drift(ending_in(temp)).outside_domain == len(flags) / 400


def test_only_the_forecast_that_reads_a_value_from_outside_is_flagged():
    found = shop_model().predict(PLANS.assign(price=[1.5, 2.5], promo=[0.5, 1]))
    assert found.to_dict()["flags"] == [["promo"], ["price"]]


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        ({"ignores": "Shop"}, "'shop' names the series"),
        ({"increasing": "date"}, "'date' is the time"),
        ({"vary": {"shop": "any"}}, "'shop' names the series"),
        ({"vary": {"price": "any"}}, "'price' is a number, so vary it as price=AMOUNT"),
    ],
)
def test_what_cannot_vary_is_refused_with_its_cause(claim, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        shop_model().verify(PLANS, **claim)


def test_a_flag_varies_over_yes_and_no():
    model, asked = shop_model(), {"row": 1, "vary": {"promo": "any"}}
    without, with_promo = (model.predict(PLANS.assign(promo=[x, "1"]))[0] for x in ("no", "yes"))
    assert model.verify(PLANS, **asked, within=1.01 * (with_promo - without)).verdict == "proved"
    found = model.verify(PLANS, **asked, within=0.99 * (with_promo - without))
    assert found.verdict == "refuted" and found.counterexample[-1]["promo"] == 1


def test_a_variation_says_which_prices_it_covers_and_when_it_leaves_the_domain():
    found = shop_model().verify(PLANS, row=1, vary={"price": "1%"})
    assert found.region == [
        "price moves by up to 1% at each step ahead, and its past values stay as they are"
    ]
    found = shop_model().verify(PLANS, row=1, vary={"price": 50, "price (past)": 50}, within=1e-2)
    assert found.region[0].endswith("ahead") and found.region[1].startswith("price (past) moves")
    assert found.to_dict()["counterexample_outside_domain"] == ["price"]


def test_models_that_remember_different_windows_are_compared_only_on_whole_ones():
    model = shop_model()
    memories = type(model._task.memories).of(
        {
            name: replace(s, values=s.values + np.array([9, 0, 0]))
            for name, s in model._task.remembered.items()
        }
    )
    other = replace(model, _task=replace(model._task, memories=memories))
    assert other.predict(PLANS)[0] > model.predict(PLANS)[0] + 1
    with pytest.raises(gf.GlassfoldError, match="different windows for row 1"):
        model.verify(PLANS, agrees_with=other, within=0.1)
    assert model.verify(SHOPS, row=50, agrees_with=other, within=0.1).verdict == "proved"


def test_a_reading_that_fills_a_short_window_counts_once_in_the_least_distance():
    model = shop_model()
    rows = pd.concat([SHOPS[119:120], PLANS[:1]]).assign(shop="new")
    goal = model.predict(rows.assign(sold=rows.sold + 100))[0]
    found = model.explain(
        rows, row=2, counterfactual=True, to=(goal, None), fixed="promo", margin=0
    )
    assert 0 < found.least_distance <= 1 + 100 / found.spreads["sold"]
