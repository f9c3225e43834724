"""A series' grid is what its dates show in its own time zone, and the future continues it."""

import numpy as np
import pandas as pd
import pytest
from pandas.tseries import offsets
from samples import notes, told, trained

import glassfold as gf
from glassfold.data.readers.tables import read_table
from glassfold.data.schema.history import History
from glassfold.data.schema.panels import build_panel

BERLIN = "Europe/Berlin"


def frame(dates):
    return pd.DataFrame({"date": dates, "y": np.sin(np.arange(len(dates)))})


def read(dates):
    with notes() as said:
        return History.read(read_table(frame(dates)), "y", "date", None), said


def future(history, steps):
    return history.frequency.format_positions(history.panel[()].stop + np.arange(steps))


def assert_continues(dates, known):
    history, said = read(dates[:known])
    assert not said
    assert len(history.panel[()]) == known
    ahead = future(history, len(dates) - known)
    assert [pd.Timestamp(date[:19]) for date in ahead] == list(dates[known:].tz_localize(None))
    return history


def hours(keep, zone=None, step="h", start="2023-02-20"):
    dates = pd.date_range(start, "2023-11-20", freq=step, tz=zone)
    return dates[keep(dates.hour, dates.day_of_week)]


@pytest.mark.parametrize(
    ("code", "name", "season"),
    [
        ("B", "every weekday", 5),
        ("h", "every hour", 24),
        ("15min", "every 15 minutes", 96),
        ("W", "every week", 52),
        ("MS", "every month", 12),
        ("ME", "every month", 12),
        ("BME", "every month", 12),
        ("SME", "at 2 set times every month", 24),
        ("QE", "every 3 months", 4),
        ("YS", "every year", None),
        ("bh", "at 40 set times every week", 8),
        (offsets.CDay(weekmask="Mon Wed Fri"), "every Monday, Wednesday and Friday", 3),
    ],
)
def test_a_grid_has_a_name_and_a_season(code, name, season):
    grid = assert_continues(pd.date_range("1999-01-01", periods=200, freq=code), 160).frequency
    assert (grid.describe(), grid.season) == (name, season)


@pytest.mark.parametrize("zone", [None, BERLIN])
@pytest.mark.parametrize(
    "rule",
    [
        *["D", "2D", "2B", "3B", "10D", "28D", "30D", "W-WED", "2W", "2MS", "BMS", "BME", "SMS"],
        *["SME", "SMS-10", "SME-20", "QS", "QS-FEB", "BQE", "BQS", "BYE", "BYS", "YE-JUN", "6ME"],
        *["WOM-1MON", "WOM-2TUE", "WOM-3FRI", "WOM-4SUN", "LWOM-THU", "3WOM-3FRI"],
        *(offsets.CDay(weekmask=days) for days in ("1111001", "1111110", "0101000", "0000011")),
        offsets.CBMonthEnd(weekmask="1111001"),
        offsets.FY5253(weekday=5, startingMonth=1, variation="nearest"),
        pd.DateOffset(months=1),
    ],
    ids=str,
)
def test_the_rules_of_pandas_go_on_as_pandas_has_them(rule, zone):
    assert_continues(pd.date_range("1990-01-09", periods=90, freq=rule).tz_localize(zone), 45)


@pytest.mark.parametrize("zone", [None, BERLIN, "America/New_York", "Asia/Kolkata"])
@pytest.mark.parametrize(
    "keep",
    [
        lambda hour, day: (hour >= 9) & (hour <= 17),
        lambda hour, day: (hour >= 9) & (hour <= 17) & (day < 5),
        lambda hour, day: (hour >= 9) & (hour <= np.where(day == 5, 13, 17)) & (day < 6),
        lambda hour, day: np.isin(hour, [8, 9, 10, 14, 15]) & ~np.isin(day, [4, 5]),
        lambda hour, day: np.isin(hour, [22, 23, 0]),
        lambda hour, day: hour % 6 == 0,
        lambda hour, day: day < 5,
    ],
)
def test_opening_hours_go_on_through_changes_of_the_clocks(keep, zone):
    dates = hours(keep, zone)
    assert_continues(dates, len(dates) // 4)


@pytest.mark.parametrize("step", ["h", "30min", "6h", "24h"])
def test_even_steps_stay_even_when_the_clocks_change(step):
    dates = hours(lambda hour, day: hour >= 0, BERLIN, step)
    known = len(dates) // 4
    history = assert_continues(dates, known)
    assert future(history, len(dates) - known) == [date.isoformat() for date in dates[known:]]


def test_a_frames_zone_is_known_before_its_clocks_first_change():
    dates = pd.date_range("2023-03-20", periods=200, freq="h", tz=BERLIN)
    assert future(read(dates[:100])[0], 100) == [date.isoformat() for date in dates[100:]]


def test_a_spreadsheets_day_numbers_are_pointed_out():
    assert told(read(np.arange(44986, 45040))[1], "day numbers")


def test_the_day_in_the_calendar_is_the_local_one():
    dates = pd.date_range("2023-03-20", periods=400, freq="h", tz=BERLIN)
    history, _ = read(dates)
    waves = history.frequency.calendar(history.panel[()].start + np.arange(400), ("day",))
    np.testing.assert_allclose(waves[:, 1], np.cos(2 * np.pi * dates.hour / 24), atol=1e-6)


@pytest.mark.parametrize("zone", [BERLIN, "UTC", None])
def test_a_later_file_may_be_in_summer_time_or_in_another_zone(zone):
    dates = hours(lambda hour, day: (hour >= 9) & (hour <= 17), BERLIN)
    later = dates[900:950].tz_convert(zone) if zone else dates[900:950].tz_localize(None)
    history, _ = read(dates[: 500 if zone == "UTC" else 100].astype(str))
    table, grid = read_table(frame(later)), history.frequency
    series = build_panel(table, grid.on_clock(history.clock.stamps(table)), grid, {"y": None})[()]
    assert (series.start, len(series)) == (history.panel[()].start + 900, 50)


@pytest.mark.parametrize(
    ("dates", "gone", "named"),
    [
        (pd.date_range("2023-03-01", periods=60, freq="B", tz=BERLIN), [27], "2023-04-07"),
        (pd.date_range("2023-03-01", periods=30), [3, 4], "2023-03-04 to 2023-03-05"),
        (pd.date_range("2023-03-01", periods=99, freq="h"), [18, 19], "T18:00:00 to 2023-03-01T19"),
        (pd.date_range("2023-03-01", periods=200, freq="bh"), [9], "2023-03-02T10:00:00"),
        (pd.date_range("2020-01-01", periods=40, freq="BME"), [4], "2020-05-29"),
        (pd.date_range("2020-01-01", periods=40, freq="SMS"), [3], "2020-02-15"),
    ],
)
def test_a_real_gap_is_still_named(dates, gone, named):
    history, said = read(dates.delete(gone))
    assert len(said) == 1
    assert told(said, "1 gap", named)
    assert len(history.panel[()]) == len(dates)


def test_one_saturday_does_not_change_the_working_week():
    dates = pd.date_range("2023-01-02", periods=60, freq="B")
    history, said = read(dates.insert(5, pd.Timestamp("2023-01-07")))
    assert told(said, "every weekday", "row 6", "left out")
    assert future(history, 1) == ["2023-03-27"]


@pytest.mark.parametrize("form", ["%YQ%q", "%Y-Q%q", "Q%q %Y"])
def test_quarters_may_be_written_by_name(form):
    history, _ = read(pd.period_range("2010Q1", periods=41, freq="Q").strftime(form))
    assert future(history, 2) == ["2020-04-01", "2020-07-01"]


def test_steps_under_a_second_are_refused_as_such():
    with pytest.raises(gf.GlassfoldError, match="less than a second apart"):
        read(pd.date_range("2023-01-01", periods=300, freq="100ms"))


def test_a_saved_model_keeps_its_calendar(tmp_path):
    dates = hours(lambda hour, day: (hour >= 9) & (hour <= 17) & (day < 5), BERLIN)
    data = frame(dates[dates < "2023-04-01"])
    trained(data, target="y", time="date", horizon=2, net="rnn", epochs=1).save(tmp_path / "m.gf")
    assert gf.Model.load(tmp_path / "m.gf").predict(data).to_dict()["dates"] == [
        "2023-04-03T09:00:00+02:00",
        "2023-04-03T10:00:00+02:00",
    ]
