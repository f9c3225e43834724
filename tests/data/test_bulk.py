"""Arrow reads a long table as the rules read each of its cells and rows."""

import csv
import gzip
import io
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from samples import notes

import glassfold as gf
from glassfold.data.readers import delimited, sources, tables
from glassfold.data.readers.cells import Cells, parse_number
from glassfold.data.readers.dates import look_like_dates, parse_local_dates
from glassfold.data.readers.delimited import Block, read_records
from glassfold.data.readers.readings import Readings, read_column
from glassfold.data.readers.tables import read_parts, read_table
from glassfold.data.readers.texts import stripped
from glassfold.data.schema.columns import read_days

ODD = (
    "0 -0 -0.0 0.000 007 01.234 -1.234 1. .5 -.5 .234 1e5 +1 +1.234 1,5 1,234 -999.999 1000.000 "
    "0.234 1.234e+05 1,234E-05 1.5e0 1,5e-07 1e+400 ٣ é NaN nan(1) inf infinity 0x10 1_0 $5 (3) "
    "usd5 5EUR us$5kr. 12:30 9007199254740993 0.99999999999999999 1234567890123456789012345"
)


def assert_read_by_the_rules(texts, kind=None):
    found = read_column(pa.array(["skipped", *texts], kind)[1:], parse_number)
    expected = Readings.of_texts(texts, parse_number)
    np.testing.assert_array_equal([*found[:2], *found.votes], [*expected[:2], *expected.votes])


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string()])
@pytest.mark.parametrize("uncastable", [[], ["-", "1-1", "1.2.3", "1/2"]])
def test_a_column_has_the_numbers_that_each_cell_has_alone(kind, uncastable):
    random = np.random.default_rng(0)
    values = random.normal(size=150) * 10.0 ** random.integers(-6, 9, 150)
    forms = ["", ".0f", ".2f", ".3f", ".4f", ".0e", ".3e", ".5E", ",.3f"]
    texts = [format(value, form) for value in values.tolist() for form in forms]
    texts += [text.translate(str.maketrans(".,", ",.")) for text in texts]
    assert_read_by_the_rules([*texts, *ODD.split(), "", "9" * 400, *uncastable], kind)


def test_arrow_takes_no_short_text_for_another_number():
    for length in range(1, 6):
        for characters in itertools.product("-./1", repeat=length):
            assert_read_by_the_rules(["".join(characters)])


def test_arrow_strips_what_python_does():
    texts = [f"{character}a{character}" for character in map(chr, range(0x3100))]
    assert stripped(pa.array(texts)).to_pylist() == [text.strip() for text in texts]


@pytest.mark.parametrize("impossible", [[], ["2021-02-30 10:00"]])
def test_a_column_has_the_times_that_each_cell_has_alone(impossible):
    days = ["2020-02-29", "1000-01-01", "9999-12-31", "0999-01-01", "13/02/2020"]
    clocks = [
        "",
        " 00:00",
        "T23:59:59",
        " 24:00",
        "T01:02:03.000001",
        " 01:02:60",
        " 1:02:03.1234567",
    ]
    zones = ["", "Z", "+00:00", "-03:30", "+23:59", "+24:00", " UTC"]
    texts = [*map("".join, itertools.product(days, clocks, zones)), "", *impossible]
    alone, together = Cells.of("t", texts, ""), read_table(pd.DataFrame({"t": texts})).column("t")
    for found, expected in zip(parse_local_dates(together), parse_local_dates(alone), strict=True):
        np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(look_like_dates(together), look_like_dates(alone))


def outcome(path):
    try:
        with notes() as said:
            table = read_table(path)
    except gf.GlassfoldError as error:
        return str(error)
    return {name: table.column(name).texts().tolist() for name in table.names}, said


LATE_LINES = [
    *["", ",,", " , ,", '""', "```", "1,a", "1,a,b,", "1,a,b,c", "a,1", "\ufeff1,a,b\x1a"],
    *[" 1 ,\ta,\xa0b", '1,"a,""b""\n\nc",d', '1, "a,b",c', '1,5",6"', '1,"a"b,c', '1,"a,b'],
    *['1,"a\nb"c,d', "'-1,'=a,'tis", "1, '=a,\" '=b\"", "Total,,5", "1,a\0,b"],
]


@pytest.mark.parametrize("late", LATE_LINES)
@pytest.mark.parametrize("after", [0, 60])
def test_a_late_line_is_read_as_it_is_without_arrow(tmp_path, monkeypatch, late, after):
    rows = [f"{n}.5,w{n % 3},{n}" for n in range(330)]
    (path := tmp_path / "t.csv").write_text(
        "\n".join(["x,w,n", *rows, late, *rows[:after], ""]), "utf-8"
    )
    monkeypatch.setattr(sources, "BLOCK", 500)
    assert any(isinstance(item, Block) for item in itertools.islice(read_records(path)[0], 201))
    found = outcome(path)
    monkeypatch.setattr(delimited, "split_regular", lambda passage, *_: (None, passage))
    assert found == outcome(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(("delimiter", "end"), [(",", "\n"), (";", "\r\n"), ("\t", "\r")])
def test_blocks_cut_no_character_cell_or_line_end(tmp_path, monkeypatch, encoding, delimiter, end):
    words = ["a"] * 400 + ["café", 'say "€"', "two\nlines", "a,b;c\td", ""] * 100
    ids = [f"{n:025}" for n in range(len(words))]
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n")
    writer.writerows([("id", "word"), *zip(ids, words, strict=True)])
    content = text.getvalue().replace("\n", end).encode(encoding)
    (path := tmp_path / "t.csv").write_bytes(gzip.compress(content))
    monkeypatch.setattr(sources, "BLOCK", 1001)
    assert outcome(path) == ({"id": ids, "word": words}, [])
    assert sum(not isinstance(item, Block) for item in read_records(path)[0]) < 250


def test_a_fault_far_down_is_named_by_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "BLOCK", 999)
    rows = "x,w\n" + '1,"a\nb"\n\n' * 500
    for fault, message in [("1,2,3", "Line 1502 of"), ("1,\0", "line 1502 has a NUL")]:
        (path := tmp_path / "t.csv").write_text(rows + fault + "\n1,a\n")
        assert message in outcome(path)


def test_parts_are_read_alike_in_any_order_and_in_threads(tmp_path):
    lines = ["n;day", *["2,5;25/03/2021"] * 4, *["1,234;03/04/2021"] * 36]
    (path := tmp_path / "t.csv").write_text("\n".join(lines))

    def first_row(part):
        return part.column("n").numbers(".")[0], read_days(part.column("day"), False, None)[0]

    with notes(), ThreadPoolExecutor(3) as pool:
        found = [*pool.map(first_row, [*read_parts(path, 8)][::-1])]
    assert found == [(1.234, 18720)] * 9 + [(2.5, 18711)]


def test_a_part_of_long_texts_ends_sooner(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "BLOCK", 2000)
    monkeypatch.setattr(tables, "_PART_BYTES", 30_000)
    (path := tmp_path / "t.csv").write_text(
        "n,w\n" + "".join(f"{n},{'w' * 99}\n" for n in range(2000))
    )
    parts = [*read_parts(path)]
    assert max(map(len, parts)) < 320
    assert [n for part in parts for n in part.column("n").numbers()] == [*range(2000)]
    assert read_table(path).column("n").numbers().tolist() == [*range(2000)]


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([" a ", None, "1.234"], dtype=object),
        pd.Series([" a ", None, "1.234"], dtype="string[pyarrow]"),
        pd.Series([" a ", None, "1.234"], dtype=pd.ArrowDtype(pa.string())),
        pd.Series(["\ud800", b"b", 1.234]),
        pd.Series(["\ud800", "b", ""], dtype=object),
        pd.Series([" a ", None, "b"], dtype="category"),
        pd.Series([1.234, None, 2], dtype="category"),
        pd.Series([True, None, False], dtype="boolean"),
        pd.Series(np.array(["2020-01-02T03:04", "NaT", "0900-01-01"], "M8[s]")),
        pd.Series(np.array(["2020-01-02T03:04:05.5", "NaT", "1900-01-01"], "M8[ms]")),
        pd.Series(pd.to_datetime(["2020-01-02 03:04", None, "2021-01-01 00:00"], utc=True)),
    ],
)
def test_a_long_frame_has_the_cells_that_a_short_one_has(column):
    short, long = (read_table(pd.concat([column] * n).to_frame("x")).column("x") for n in (1, 50))
    assert long.texts().tolist() == short.texts().tolist() * 50
    np.testing.assert_array_equal(long.votes(), np.tile(short.votes(), 50))


def test_a_float32_is_the_number_that_it_prints_as():
    values = np.random.default_rng(0).integers(0, 0x7F000000, 5000, np.int32).view(np.float32)
    found = read_table(pd.DataFrame({"x": values})).column("x").numbers()
    np.testing.assert_array_equal(found, values.astype(str).astype(float))
