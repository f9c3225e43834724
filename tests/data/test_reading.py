"""Files, cells and columns."""

import gzip

import numpy as np
import pandas as pd
import pytest
from samples import frame_of, notes, read_dates, told

import glassfold as gf
from glassfold.data.readers.pairs import read_pairs
from glassfold.data.readers.tables import read_table
from glassfold.data.readers.trees import parse_tree, read_trees
from glassfold.data.schema.columns import CategoryColumn, DateColumn, NumberColumn
from glassfold.data.schema.inference import infer_column
from glassfold.data.schema.splits import split
from glassfold.data.schema.targets import infer_classes, is_classification

CLEAN = "name,size\ncafé,1.5\ntea,20\n"


@pytest.fixture
def table_of(tmp_path):
    def read(content):
        (tmp_path / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / "t.csv")

    return read


def cells(*values, name="x"):
    return read_table(pd.DataFrame({name: list(values)})).column(name)


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace("1.5", "1,5"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\n\n"),
        CLEAN.replace("name,size", " NAME,Size "),
        "Stock list\n\n" + CLEAN,
        gzip.compress(CLEAN.encode(), mtime=0),
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "cp1252")),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(table_of, content):
    table = table_of(content)
    assert frame_of(table).shape == (2, 2)
    assert table.column("name").texts().tolist() == ["café", "tea"]
    assert table.column("size").numbers().tolist() == [1.5, 20]


def test_a_quoted_cell_may_hold_lines_and_quotes(table_of):
    assert frame_of(table_of('a,b\n"x\n""y"", z",1\n')).to_numpy().tolist() == [['x\n"y", z', "1"]]


def test_a_line_of_spaces_is_blank(table_of):
    assert len(table_of(CLEAN.replace("\ntea", "\n   \ntea"))) == 2


def test_a_spreadsheets_quotes_come_off_a_pair_and_a_sentences_own_stay():
    with notes():
        pairs, _ = read_pairs(['"Say ""no""."\t"Nein."', '"Yes," he said.\tJa.'])
    assert [pair[:2] for pair in pairs] == [('Say "no".', '"Nein."'), ('"Yes," he said.', "Ja.")]


def test_an_apostrophe_is_no_quote(table_of):
    assert frame_of(table_of("kind,name\nshoes,Men 'S Boots\n")).to_numpy().tolist() == [
        ["shoes", "Men 'S Boots"]
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("a,b\n", "no data rows"),
        ("a,a\n1,2\n", "several columns named 'a'"),
        ("a,b\n1,2\n1,2\n1,2,3\n", "Line 4"),
        ("a,b\n1,2\nx\n1,2\n", "Line 3"),
        ('a,b\n1,2\n3,"x\n4,y\n5,z\n', "quote opened on line 3"),
        ('a\tb\n"Good\t1\nbad\t0\nso "so\t1\nfine\t1\n', "quote opened on line 2"),
        ("2019,2020,2021\n5,3,8\n1,1,2\n", "--header or --no-header"),
        (b"\x89PNG\0\0\x81\x8d" * 9, "not a text file"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "damaged gzip"),
    ],
)
def test_a_broken_table_is_refused_with_its_cause(table_of, content, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        table_of(content)


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["1,234.5", "$7", "-€2", "12%", "(3)", "1e3"], [1234.5, 7, -2, 12, -3, 1000]),
        (["1.234,5", "0,25", "1.000"], [1234.5, 0.25, 1000]),
        (["2", " ", "?", "inf", "1_0", "n/a"], [2, *[np.nan] * 5]),
    ],
)
def test_numbers(texts, expected):
    np.testing.assert_array_equal(cells(*texts).numbers(), expected)


def test_a_comma_that_could_be_either_mark_is_not_guessed(table_of):
    with pytest.raises(gf.GlassfoldError, match="decimals or thousands"):
        table_of("a;b\n1,234;x\n2,500;y\n").column("a").numbers()
    assert table_of("a;b\n1,234;0,5\n").column("a").numbers().tolist() == [1.234]


@pytest.mark.parametrize(
    "texts",
    [
        ["2020-03-04", "2020-03-25"],
        ["2020/3/4", "2020/3/25"],
        ["04/03/2020", "25/03/2020"],
        ["3/4/20", "3/25/20"],
        ["04.03.2020 00:00", "25.03.2020 00:00"],
        ["4 March 2020", "Mar 25, 2020"],
        ["2020-03-04T01:00:00+01:00", "2020-03-25T00:00:00Z"],
    ],
)
def test_dates(texts):
    np.testing.assert_array_equal(
        read_dates(cells(*texts)), np.array(["2020-03-04", "2020-03-25"], "M8[us]")
    )


@pytest.mark.parametrize("texts", [["04/03/2020", "05/03/2020"], ["25/03/2020", "03/25/2020"]])
def test_day_and_month_are_not_guessed(texts):
    with pytest.raises(gf.GlassfoldError, match="year-month-day"):
        read_dates(cells(*texts))


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (cells(1.5, 2, None), NumberColumn("x", 1.75, 0, True, range=(1.5, 2))),
        (cells(*"123456789", "oops"), NumberColumn("x", 5, 0, True, whole=True, range=(1, 9))),
        (
            cells(1e12, 1e12 + 2),
            NumberColumn("x", 1e12 + 1, 1e12 + 1, False, whole=True, range=(1e12, 1e12 + 2)),
        ),
        (cells("Yes", "no", "Y"), CategoryColumn("x", ("no", "yes"), True, False, ("no", "Y"))),
        (
            cells(True, False, None),
            CategoryColumn("x", ("", "no", "yes"), True, False, ("", "False", "True")),
        ),
        (
            cells(*[" red", "Red", "None"] * 3),
            CategoryColumn("x", ("none", "red"), False, False, ("None", "Red")),
        ),
        (cells("1970-01-02", "1970-01-04"), DateColumn("x", 2, None, False, False, range=(1, 3))),
        (cells(3, 3), "same value"),
        (cells(None, None), "empty"),
        (cells(*range(50)), "key"),
        (cells(*range(0, 5000, 100), name="userId"), "key"),
        (
            cells(*range(0, 5000, 100), name="paid"),
            NumberColumn("paid", 2450, 0, False, whole=True, range=(0, 4900)),
        ),
        (cells(*(f"a{n}" for n in range(50))), "key"),
    ],
)
def test_what_a_column_is_taken_to_be(column, expected):
    found = infer_column(column)
    assert expected in found if isinstance(expected, str) else found == expected


def test_a_stray_word_among_numbers_is_counted():
    with notes() as said:
        NumberColumn("x", 5, 0, True).encode(cells("1", "oops", ""))
    assert told(said, "1 cell", "'oops' in row 2")


@pytest.mark.filterwarnings("ignore:The target")
@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        (["a", "b"], None, True),
        ([0, 1, 2] * 10, None, True),
        ([0, 1, 2] * 10, "regression", False),
        ([0.5, 1.5, 2.5] * 10, None, False),
        (list(range(30)), None, False),
        ([0.5, 1.5, 2.5] * 10, "classification", True),
    ],
)
def test_the_target_tells_classification_from_regression(values, kind, expected):
    assert is_classification(cells(*values), kind) is expected


def test_labels_are_matched_whatever_their_case_or_full_stop():
    classes = infer_classes(cells(">50K", "<=50K"))
    assert classes.encode(cells(">50k.", "<=50K")).tolist() == [1, 0]
    assert infer_classes(cells(10.0, 2.0)).values() == [2, 10]
    with pytest.raises(gf.GlassfoldError, match="No label"):
        classes.encode(cells("rich", "poor"))


def test_a_split_is_a_partition_that_keeps_the_classes_in_proportion():
    groups = np.array([0] * 900 + [1] * 99 + [2])
    train, validation, test = split(1000, groups, 0, test=True, validation=True)
    assert sorted([*train, *validation, *test]) == list(range(1000))
    assert len(test) == 200 and groups[test].sum() == 20 and 2 in groups[train]


def test_a_tree_of_any_branching_becomes_binary_and_keeps_a_no_break_space():
    tree = parse_tree("(S (A (x a\u00a0b)) (_ c) (y d))")
    assert tree.words == ["a b", "c", "", "d", ""] and tree.labels == ["A", "", "", "y", "S"]
    assert len(parse_tree("(0 " * 5000 + "(1 a)" + " (1 b))" * 5000).words) == 10_001


@pytest.mark.parametrize("line", ["(1 (2 a)", "(1 a))", "1 a", "(1 a) (1 b)", "(1 ())", "(a)"])
def test_a_broken_tree_is_refused_with_its_line(line):
    with pytest.raises(gf.GlassfoldError, match="Line 3 "):
        read_trees(["(1 a)", "", line])
