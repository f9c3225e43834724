"""Rows and headers that lack a cell, and rows that only look like no data."""

import csv
import io

import pandas as pd
import pytest
from samples import frame_of, notes, told

import glassfold as gf
from glassfold.data.readers.tables import read_table
from glassfold.data.schema.columns import CategoryColumn
from glassfold.data.schema.inference import infer_column

ROWS = pd.DataFrame(
    {
        "kg": [f"{n}.5" for n in range(12)],
        "pet": ["cat", "dog", "eel"] * 4,
        "age": ["3", "", "", "7"] * 3,
        "remark": ["", "", "", "shy"] * 3,
    }
)
FULL = ROWS.assign(age="3").drop(columns="remark")


@pytest.fixture
def read(tmp_path):
    def cells(content):
        content = content.encode() if isinstance(content, str) else content
        (tmp_path / "rows").write_bytes(content)
        with notes():
            return frame_of(read_table(tmp_path / "rows"))

    return cells


def lists(frame):
    return [list(frame), *frame.to_numpy().tolist()]


@pytest.mark.parametrize("names", [range(1, 13), range(40, 4, -3), [f"pet {n}" for n in range(12)]])
@pytest.mark.parametrize(
    ("delimiter", "quoting"),
    [(",", csv.QUOTE_ALL), (" ", csv.QUOTE_ALL), ("\t", csv.QUOTE_NONE), (";", csv.QUOTE_MINIMAL)],
)
@pytest.mark.parametrize("columns", [list(ROWS), ["pet", "remark"]])
def test_a_table_as_r_writes_it(read, names, delimiter, quoting, columns):
    text = ROWS[columns].set_axis(names).to_csv(sep=delimiter, quoting=quoting, index_label=False)
    found = read(text)
    assert lists(found.drop(columns="column 1")) == lists(ROWS[columns])
    assert list(found["column 1"]) == [*map(str, names)]


def test_one_column_or_one_row_from_r(read):
    assert lists(read('"x"\n"1",5\n"2",7\n')) == [["column 1", "x"], ["1", "5"], ["2", "7"]]
    assert lists(read('"x","y"\n"1",5,7\n')) == [["column 1", "x", "y"], ["1", "5", "7"]]


def test_a_title_with_commas_and_a_trailing_delimiter_are_no_row_names(read):
    text = ROWS.to_csv(index=False, lineterminator="\n")
    assert lists(read("Pets, in May\n" + FULL.to_csv(index=False))) == lists(FULL)
    assert lists(read(text.replace("\n", ",\n").replace(",\n", "\n", 1))) == lists(ROWS)


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("columns", [list(ROWS), ["kg", "remark"], ["pet", "age", "remark"]])
@pytest.mark.parametrize("count", [1, 4, 12])
def test_rows_may_leave_off_their_empty_last_cells(read, delimiter, columns, count):
    lines = ROWS[columns][:count].to_csv(sep=delimiter, index=False).splitlines()
    text = "".join(line.rstrip(delimiter) + "\n" for line in lines)
    theirs = pd.read_csv(io.StringIO(text), sep=delimiter, dtype=str).fillna("")
    assert lists(read(text)) == lists(theirs) == lists(ROWS[columns][:count])


def test_short_rows_are_counted_and_the_first_is_no_title(read, tmp_path):
    assert lists(read("1,2\n3,9,5\n6,7,9\n"))[1:] == [["1", "2", ""], [*"395"], [*"679"]]
    assert len(read("a,b,c\n1,2,3\n4,5\n6,7")) == 3
    with notes() as said:
        read_table(tmp_path / "rows")
    assert told(said, "2 rows with fewer than 3 cells", "line 3")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,c\n1,2,3\n4,5,6\n7,8", "cut off: line 4"),
        ('a,b\n1,"x y"\n2,"x', "quote opened on line 3"),
        ("kg,age,pet\n1,2,cat\n3,dog\n4,5,eel\n", "Line 3 .* 'dog' is unlike"),
        ("kg,pet\n1,cat\n2,dog\nSource: the vet\n", "Line 4"),
        ("pet,kg\ncat,1,5\ndog,2,5\ncat,3,5\n", "Line 2 .* 3 cells"),
        ("kg,age\n1.5,2,3\n2.5,4,5\n", "Line 2 .* 3 cells"),
    ],
)
def test_a_row_that_would_be_misread_is_refused(read, text, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        read(text)


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_rows_of_delimiters_are_skipped(read, delimiter):
    empty = f"{delimiter * 3}\n{delimiter}\n {delimiter * 9} \n" * 20 + delimiter
    assert lists(read(ROWS.to_csv(sep=delimiter, index=False) + empty)) == lists(ROWS)


@pytest.mark.parametrize(
    ("last", "count"),
    [("average,9,70", 4), ("total,9,70", 4), ("Average,2,20", 3), ("Total,6,", 3)],
)
def test_a_last_row_is_skipped_only_if_it_sums_up_the_others(read, last, count):
    assert len(read(f"rating,a,b\ngood,1,10\npoor,2,20\nfair,3,30\n{last}\n")) == count


def test_a_first_row_with_stray_words_is_no_row_of_units(read):
    rows = "".join(f"cat,{n},{n}\n" for n in range(9))
    assert len(read("pet,kg,cm\ncat,n.d.,n.d.\n" + rows)) == 10
    assert len(read("pet,kg,cm\n,kilos,centimetres\n" + rows)) == 9


@pytest.mark.parametrize(
    ("word", "encoding"), [("Москва", "cp1251"), ("Αθήνα", "cp1253"), ("北京", "gbk")]
)
def test_another_script_is_not_read_as_windows_1252(read, word, encoding):
    content = f"town,n\n{word},1\n".encode(encoding)
    with pytest.raises(gf.GlassfoldError, match="--encoding"):
        read(content)
    with gf.reading(encoding=encoding):
        assert read(content).town[1] == word


def test_western_text_still_is(read):
    words = ["Größe", "ação", "jäätelö", "þýðing", "«créée»", "°C µg/m³", "¡¡Sí!"]
    text = "word,n\n" + "".join(f"{word},1\n" for word in words)
    assert list(read(text.encode("cp1252")).word) == words


@pytest.mark.parametrize("minutes", [[0], [0, 15, 30, 45], [5, 35]])
def test_times_of_day_with_points_are_categories_and_nothing_is_missing(minutes):
    times = [f"{hour:02}.{minute:02}.00" for hour in range(24) for minute in minutes]
    with notes() as said:
        column = infer_column(read_table(pd.DataFrame({"time": times * 3})).column("time"))
    assert isinstance(column, CategoryColumn) and len(column.levels) == len(times) and not said
