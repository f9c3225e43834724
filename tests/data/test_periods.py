"""A time column of periods or compact dates is a series, and the forecast's dates continue it."""

import numpy as np
import pandas as pd
import pytest
from samples import notes

import glassfold as gf
from glassfold.data.readers.tables import read_table
from glassfold.data.schema.history import History

MONTHS = pd.date_range("2015-01-01", periods=61, freq="MS")
MONDAYS = pd.date_range("2015-01-05", periods=61, freq="W-MON")  # 2015 has 53 weeks
DAYS, HOURS = (pd.date_range("2015-01-31", periods=61, freq=step) for step in "Dh")
HALVES = pd.date_range("1995-01-01", periods=61, freq="6MS")


def frame(times):
    return pd.DataFrame({"when": times, "y": np.sin(np.arange(len(times)))})


def history_of(data):
    return History.read(read_table(data), "y", "when", None)


def next_time(data):
    with notes() as said:
        history = history_of(data)
    assert not said
    return history.frequency.format_positions(history.panel[()].stop)[0]


@pytest.mark.parametrize("step", ["W", "W-WED", "2W", "D", "h", "15min", "M", "Q"])
def test_periods_of_pandas_go_on_to_the_next(step, tmp_path):
    periods = pd.period_range("2015-01-01", periods=61, freq=step)
    frame(periods[:-1]).to_csv(tmp_path / "rows.csv", index=False)
    for data in frame(periods[:-1]), tmp_path / "rows.csv":
        assert pd.Timestamp(next_time(data)) == periods[-1].start_time


@pytest.mark.parametrize(
    ("dates", "written"),
    [
        (MONTHS, MONTHS.strftime("%Y%m").astype(int)),
        (MONTHS, MONTHS.strftime("%Y%m.0")),
        (MONTHS, MONTHS.strftime("%YM%m")),
        (MONDAYS, MONDAYS.strftime("%G-W%V")),
        (MONDAYS, MONDAYS.strftime("%GW%V")),
        (MONDAYS, MONDAYS.strftime("%G-W%V-%u")),
        (MONDAYS, MONDAYS.strftime("%G%V").astype(int)),
        (DAYS, DAYS.strftime("%Y%m%d").astype(int)),
        (HOURS, HOURS.strftime("%Y%m%d%H").astype(int)),
        (HOURS, HOURS.strftime("%Y%m%dT%H%M%S")),
        (HALVES, [f"{date.year}-H{1 + date.month // 7}" for date in HALVES]),
    ],
)
def test_compact_dates_go_on_to_the_next(dates, written):
    assert pd.Timestamp(next_time(frame(written[:-1]))) == dates[-1]


def test_a_later_file_is_read_as_training_was():
    """By themselves, 201601 and 201602 could be months, weeks or the numbers of steps."""
    later = read_table(frame([201601, 201602]))
    weeks = history_of(frame(MONDAYS.strftime("%G%V").astype(int))).clock.stamps(later)
    assert weeks.shown.astype("M8[s]").tolist() == list(MONDAYS[52:54])
    steps = history_of(frame(range(201551, 201601))).clock.stamps(later)
    assert steps.shown.tolist() == [201601, 201602]


def test_a_week_that_the_year_lacks_is_named():
    with pytest.raises(gf.GlassfoldError, match="'2014-W53' in row 1"):
        history_of(frame(["2014-W53", *MONDAYS.strftime("%G-W%V")]))
