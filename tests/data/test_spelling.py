"""How a column is written is settled by the weight of the evidence, and never by one cell."""

import csv
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from samples import notes, told, trained

import glassfold as gf
from glassfold.data.readers import tables
from glassfold.data.readers.cells import parse_number
from glassfold.data.readers.readings import Readings, read_column
from glassfold.data.readers.tables import read_table

NAMES = ["amount", "rate", "day", "shop"]
NUMBERS = ["15,951", "2.500", "980,5", "7.25", "1,234.5", "1.234,5", "12", "€3", "48 months", ""]
DAYS = ["03/04/2021", "25/03/2021", "03/25/2021", "2021-03-04", "44197", "soon", ""]
SHOPS = ["north", "1,5", "2.5", "Total", 'a "b";c', ""]
ROWS = st.tuples(*map(st.sampled_from, [NUMBERS, NUMBERS, DAYS, SHOPS]))
USUAL = ("15,951", "12", "2021-03-04", "north")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("spelling") / "rows.csv"

    def write(rows, delimiter=",", names=NAMES):
        with path.open("w", newline="", encoding="utf-8") as out:
            csv.writer(out, delimiter=delimiter).writerows([names, *rows])
        return path

    return write


@pytest.fixture(scope="module")
def models(file):
    """By its delimiter, a model of a file with decimal points, and of one with decimal commas."""
    random = np.random.default_rng(0)
    rows = [
        (f"{amount:,.1f}", f"{rate:.2f}", f"{i % 28 + 1}/{i % 12 + 1}/2021", SHOPS[0][i % 2 :], i)
        for i, (amount, rate) in enumerate(random.uniform(1, [20_000, 9], (60, 2)))
    ]
    german = [[str(cell).translate(str.maketrans(",.", ".,")) for cell in row] for row in rows]
    return {
        delimiter: trained(file(own, delimiter, [*NAMES, "y"]), "y", net=gf.dense(1), epochs=1)
        for delimiter, own in {",": rows, ";": german}.items()
    }


@pytest.mark.law
@settings(max_examples=20 * settings().max_examples)
@given(
    runs=st.lists(st.tuples(ROWS, st.sampled_from([1, 1, 2, 4, 20, 40])), min_size=1, max_size=3),
    added=ROWS,
    place=st.integers(0, 120),
    delimiters=st.tuples(st.sampled_from(",;"), st.sampled_from(",;\t")),
)
@example([(USUAL, 40)], ("980,5", *USUAL[1:]), 40, (",", ","))
@example([(USUAL, 40)], (USUAL[0], "980,5", *USUAL[2:]), 0, (";", ","))
@example([(("2.500", *USUAL[1:]), 2)], ("980,5", *USUAL[1:]), 1, (",", ";"))
def test_a_row_changes_no_other_rows_prediction(file, models, runs, added, place, delimiters):
    model, rows = models[delimiters[0]], [row for row, count in runs for _ in range(count)]
    place %= len(rows) + 1
    with notes():
        try:
            before = model.predict(file(rows, delimiters[1]))
        except gf.GlassfoldError:
            return
        try:
            after = model.predict(file([*rows[:place], added, *rows[place:]], delimiters[1]))
        except gf.GlassfoldError as error:
            assert re.search(r"'.+' in row \d", str(error))
            return
    if any(added):  # a blank line is no row
        after = np.delete(after, place)
    np.testing.assert_allclose(after, before, rtol=1e-5, atol=1e-4)


def amounts(file, texts, delimiter=","):
    return read_table(file([(text, "x") for text in texts], delimiter, "ab")).column("a").numbers()


def test_one_odd_amount_is_named_and_the_others_stay(file, models):
    with notes():
        before = models[","].predict(file([USUAL] * 40))
    with notes() as said:
        after = models[","].predict(file([USUAL] * 40 + [("980,5", *USUAL[1:])]))
    np.testing.assert_allclose(after[:40], before, rtol=1e-6)
    assert told(said, "'amount'", "'980,5' in row 41", "decimal comma")


@pytest.mark.parametrize(
    ("texts", "delimiter"),
    [
        (["15,951"] * 40 + ["980,5"], ";"),
        (["15.951"] * 40 + ["980,5"], ";"),
        (["15,951"] * 30 + ["980,5", "7,5"], ","),
        (["15,951", "980,5"], ","),
    ],
)
def test_a_few_cells_settle_nothing_and_are_named(file, texts, delimiter):
    with pytest.raises(gf.GlassfoldError, match=r"'980,5' in row \d+\. Say which with --decimal"):
        amounts(file, texts, delimiter)
    with gf.reading(decimal="point"):
        assert amounts(file, texts, delimiter)[texts.index("980,5")] == 980.5


def test_many_cells_overturn_what_the_delimiter_suggests(file):
    assert amounts(file, ["1,234", "0,5", "2,25"]).tolist() == [1.234, 0.5, 2.25]


@pytest.mark.parametrize(
    ("trained_on", "delimiter", "text", "meant"),
    [(";", ";", "2.500", "2500"), (";", ";", "2,500", "2,50"), (";", ",", "2.500", "2.50")],
)
def test_the_training_file_settles_a_file_like_it(file, models, trained_on, delimiter, text, meant):
    found, expected = (
        models[trained_on].predict(file([(amount, *USUAL[1:])], delimiter))
        for amount in (text, meant)
    )
    assert found == expected


def test_a_stored_number_is_no_matter_of_spelling(tmp_path):
    frame = pd.DataFrame({"a": [1.234, "0,5", "2,25", "3,5"], "b": "x"})
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    for data in (frame, tmp_path / "t.xlsx"):
        assert read_table(data).column("a").numbers().tolist() == [1.234, 0.5, 2.25, 3.5]


@pytest.mark.filterwarnings("ignore::glassfold.GlassfoldWarning")
@pytest.mark.parametrize(
    ("shown", "open_to_both", "meant"),
    [
        (("980,5", *USUAL[1:]), ("2,500", *USUAL[1:]), ("2,5", *USUAL[1:])),
        (
            ("1", "1", "03/25/2021", "north"),
            ("1", "1", "03/04/2021", "north"),
            ("1", "1", "2021-03-04", "north"),
        ),
    ],
)
def test_the_parts_of_a_long_file_are_read_alike(
    file, models, monkeypatch, shown, open_to_both, meant
):
    monkeypatch.setattr(tables.read_parts, "__defaults__", (4 * 8, False))
    found = models[","].predict(file([shown] * 8 + [open_to_both] * 8))
    assert found == models[","].predict(file([shown] * 8 + [meant] * 8))
    with pytest.raises(gf.GlassfoldError, match="in row 9, which goes against"):
        models[","].predict(file([open_to_both] * 8 + [shown] * 8))


@pytest.mark.filterwarnings("ignore:Skipped")
def test_one_stray_word_changes_no_layout(file, tmp_path):
    rows = [("kg", "cm"), *[(i, i) for i in range(6)], ("heavy", "tall")]
    assert len(read_table(file(rows, names="ab"))) == 7
    (tmp_path / "lone.csv").write_text("price\n1,5\n2,25\n3,5\nn/a\n")
    found = read_table(tmp_path / "lone.csv").column("price").numbers()
    np.testing.assert_array_equal(found, [1.5, 2.25, 3.5, np.nan])


@given(st.lists(st.text("0123456789-.,+e ", max_size=7), min_size=40, max_size=40))
def test_many_cells_are_read_as_each_is_alone(texts):
    texts += ["1.234", "0.123", "-0.123", "00.123", "1234.567", "--1", "-", "1.", ".5", "9" * 400]
    together = read_column(pa.array(texts + [f"{n},5" for n in range(200)]), parse_number)
    alone = Readings.of_texts(texts, parse_number)
    found = np.array([*together[:2], *together.votes])[:, : len(texts)]
    np.testing.assert_array_equal(found, [*alone[:2], *alone.votes])
