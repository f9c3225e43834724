"""The forecast task."""

import numpy as np
import pandas as pd
import pytest
from samples import notes, sales, told, trained
from terms import assert_close

import glassfold as gf
from glassfold.tasks.forecast.task import ForecastTask
from glassfold.tasks.options import Options

DATA = sales(400)
PAST, FUTURE = DATA[:301], DATA[300:]  # both hold day 300
COLUMNS = {"target": "sales", "time": "date"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("forecast") / "m.gf"
    trained(PAST.assign(sales=[*PAST["sales"][:300], 0]), **COLUMNS, test=FUTURE, horizon=3).save(
        path
    )
    return gf.Model.load(path)


def set_up(data, **options):
    with notes() as said:
        setup = ForecastTask.set_up(data, Options(data, **COLUMNS, **options))
    return setup, said


def test_a_continuing_test_file_is_scored_on_every_row_with_true_history(model):
    result, values = model.evaluation, DATA["sales"].to_numpy()
    assert result.rows == 100 and told(model.notes, "leaves out 1 step")
    for name, lag in [("persistence", 1), ("seasonal_persistence", 7)]:
        expected = np.sqrt(np.mean((values[300:] - values[300 - lag : -lag]) ** 2))
        assert result.baselines[name]["rmse"] == pytest.approx(expected, rel=1e-5)
    assert result.metrics["rmse"] < result.baselines["seasonal_persistence"]["rmse"]
    assert model.evaluate(FUTURE) == result


def test_the_last_window_is_used_only_by_a_file_that_continues(model):
    assert model.predict(DATA[300:302]).to_dict() == model.predict(DATA[:302]).to_dict()
    with pytest.raises(gf.GlassfoldError, match="continues the training file at 2021-10-28"):
        model.predict(DATA[301:303])
    with notes() as said:
        assert model.evaluate(DATA[310:]).rows == 90 - 14
    assert told(said, "14 steps only fill the window")


def test_an_unfold_feeds_back_only_the_target_and_the_calendar():
    model = trained(PAST, **COLUMNS, horizon=3, net="gru", epochs=2)
    result, history = model.predict(DATA[:350]).to_dict(), DATA[:350]
    assert result["dates"] == ["2021-12-17", "2021-12-18", "2021-12-19"]
    for date, value in zip(result["dates"], result["predictions"], strict=True):
        assert model.predict(history)[0] == pytest.approx(value, rel=1e-5)
        history = pd.concat([history, history[-1:].assign(date=pd.Timestamp(date), sales=value)])


def test_the_intervals_cover_about_nine_in_ten(model):
    results = [model.predict(DATA[200:day]).to_dict() for day in range(320, 397)]
    lower, upper = (np.array([result[side] for result in results]) for side in ("lower", "upper"))
    truth = DATA["sales"].to_numpy()[np.arange(320, 397)[:, None] + np.arange(3)]
    assert 0.8 < np.mean((lower <= truth) & (truth <= upper)) < 0.98


def test_test_rows_change_no_scaler_and_no_weight():
    changed = DATA.copy()
    changed.loc[320:, ["sales", "pressure"]] *= 50
    options = {**COLUMNS, "net": "rnn", "epochs": 2}
    first, second = trained(DATA, **options), trained(changed, **options)
    assert (first.net, first._baselines) == (second.net, second._baselines)
    assert (first._task.readings, first._task.margins) == (
        second._task.readings,
        second._task.margins,
    )


def test_a_trend_is_followed_past_the_levels_of_training():
    data = DATA.assign(sales=DATA["sales"] + 3 * np.arange(400))
    model = trained(data, **COLUMNS, net="brnn", epochs=60)
    assert told(model.notes, "predict the change")
    assert model.evaluation.metrics["rmse"] < model.evaluation.baselines["persistence"]["rmse"] / 2


def test_each_repair_is_named():
    wild = DATA.assign(pressure=DATA["pressure"].mask(DATA.index == 40, 7679), shop="a")
    messy = pd.concat([wild.drop([2, 3]), wild[9:10].assign(sales=wild["sales"][9] + 2)])[::-1]
    setup, said = set_up(messy)
    assert told(said, "1 gap", "2021-01-03 to 2021-01-04") and told(said, "sorted")
    assert told(said, "repeats", "2021-01-10", "averaged") and told(said, "7679 on 2021-02-10")
    expected = DATA["sales"].to_numpy()[[0, 1, 1, 1, 4, 5, 6, 7, 8, 9]] + ([0] * 9 + [1])
    windows = setup.train.xs.values()
    assert_close(windows[0, :10, 0], expected, 1e-6)
    assert windows[..., 1].max() < 1100


def test_a_gap_is_no_target():
    whole, gapped = set_up(DATA)[0], set_up(DATA.drop([50, 51]))[0]
    assert_close(gapped.train.ys, np.delete(whole.train.ys, [50 - 14, 51 - 14]))


def test_the_gap_in_three_days_is_named_even_though_they_are_too_few():
    with notes() as said, pytest.raises(gf.GlassfoldError, match="at least 20"):
        gf.train(DATA.iloc[[0, 1, 4]], **COLUMNS)
    assert told(said, "2021-01-03 to 2021-01-04")


def test_weekdays_and_plain_years_are_series_without_gaps():
    assert not set_up(sales(100, frequency="B"), season=7)[1]
    assert not set_up(sales(60).assign(date=range(1950, 2010)), season=7)[1]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (pd.concat([DATA, DATA]), {}, "several series"),
        (DATA.assign(sales="high"), {}, "needs numbers"),
        (DATA.assign(sales=1), {}, "nothing to learn"),
        (DATA.assign(date=[*DATA["date"][:-1].astype(str), "soon"]), {}, "'soon' in row 400"),
        (DATA, {"window": 300}, "too long"),
        (DATA, {"horizon": 100}, "cannot be checked"),
        (DATA, {"test": DATA}, "must come after"),
    ],
)
def test_what_cannot_be_forecast_is_refused(data, options, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        set_up(data, **options)


def test_delhi_as_it_is(shared):
    train, test = (shared / f"data/delhi/DailyDelhiClimate{part}.csv" for part in ("Train", "Test"))
    model = trained(train, target="meantemp", time="date", test=test)
    persistence = model.evaluation.baselines["persistence"]["rmse"]
    assert model.evaluation.rows == 114 and persistence == pytest.approx(1.684, abs=1e-3)
    assert model.evaluation.metrics["rmse"] < persistence
    assert told(model.notes, "'meanpressure' has 9 outliers") and told(
        model.notes, "59 on 2017-01-01"
    )
