"""Dates, times and zones as people write them."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import read_dates

import glassfold as gf
from glassfold.data.notes import keeping_notes
from glassfold.data.readers.dates import infer_day_first
from glassfold.data.readers.tables import read_table

pytestmark = pytest.mark.filterwarnings("ignore::glassfold.GlassfoldWarning")


def cells(*texts):
    return read_table(pd.DataFrame({"when": texts})).column("when")


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("2023-03-01 10:00 UTC+2", "2023-03-01T08:00"),
        ("2023-03-01 10:00 GMT+2", "2023-03-01T08:00"),
        ("2023-03-01 10:00 UTC-05:30", "2023-03-01T15:30"),
        ("2023-03-01 10:00 UTC−5", "2023-03-01T15:00"),
        ("2023-03-01 10:00:00 +0100", "2023-03-01T09:00"),
        ("2023-03-01 10:00:00 +0000 UTC", "2023-03-01T10:00"),
        ("2023-03-01T10:00:00.25Z", "2023-03-01T10:00:00.25"),
        ("2023-03-01T10:00:00+01:00[Europe/Berlin]", "2023-03-01T09:00"),
        ("Wed, 01 Mar 2023 10:00:00 GMT", "2023-03-01T10:00"),
        ("Wed Mar 01 2023 10:00:00 GMT+0100 (Central European Time)", "2023-03-01T09:00"),
        ("25/03/2023 1:00 PM UTC+2", "2023-03-25T11:00"),
        ("3/25/2023 12:00 a.m.", "2023-03-25T00:00"),
        ("2023-03-25 24:00", "2023-03-26T00:00"),
        ("25-Mar-70", "1970-03-25"),
        ("25 Mar 70 10:00", "1970-03-25T10:00"),
        ("Mar-70", "1970-03-01"),
        ("25/03/70", "1970-03-25"),
        ("Jan-20", "2020-01-01"),
        ("Sept. 3rd, 2020", "2020-09-03"),
        ("2020-Mar-25", "2020-03-25"),
        ("2023-02-30", "NaT"),
        ("Marketing 2020", "NaT"),
        ("2023-03-01 25:00", "NaT"),
        ("2023-03-01 10:00 CST", "NaT"),
    ],
)
def test_a_date_is_read_as_it_was_meant(text, meant):
    np.testing.assert_array_equal(read_dates(cells(text)), np.array([meant], "M8[us]"))


@pytest.mark.parametrize(("text", "is_named"), [("25-Mar-55", True), ("25-Mar-20", False)])
def test_a_century_that_programs_disagree_on_is_named(text, is_named):
    with keeping_notes() as notes:
        read_dates(cells(text))
    assert any(text in note.text and "1969 to 2068" in note.text for note in notes) == is_named


MONTHLY = [f"01/{month:02}/2020" for month in range(1, 13)]
DAILY = list(pd.date_range("2020-01-01", periods=60).strftime("%d/%m/%Y"))


@pytest.mark.parametrize("trained", [None, True])
def test_one_odd_cell_does_not_settle_the_order(trained):
    with pytest.raises(gf.GlassfoldError, match="'03/25/2020' in row 13"):
        infer_day_first(cells(*MONTHLY, "03/25/2020"), trained)


@pytest.mark.parametrize("trained", [None, True, False])
@pytest.mark.parametrize("odd", ["03/25/2020", "45/03/2020"])
def test_the_weight_of_the_evidence_settles_the_order(trained, odd):
    dates = read_dates(cells(*DAILY, odd), trained)
    np.testing.assert_array_equal(dates[:-1], pd.date_range("2020-01-01", periods=60))
    assert np.isnat(dates[-1])


DATES = st.builds("{}/{}/2020".format, st.integers(1, 16), st.integers(1, 16))


@given(st.lists(DATES, min_size=1), st.integers(1, 30), DATES, st.sampled_from([None, True, False]))
def test_one_more_date_changes_no_other(texts, copies, more, trained):
    texts = texts[:1] * copies + texts[1:]
    try:
        before, after = read_dates(cells(*texts), trained), read_dates(cells(*texts, more), trained)
    except gf.GlassfoldError as refusal:
        before = after = None
        message = str(refusal)
    if before is None:
        assert "in row" in message
    else:
        np.testing.assert_array_equal(after[:-1], before)
