"""Files as people save them give the model and the predictions of a clean one."""

import csv
import gzip
import io
import sys
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from samples import customers, frame_of, notes, told, trained

import glassfold as gf
from glassfold.cli import main
from glassfold.data.readers import tables
from glassfold.data.readers.pairs import read_pairs
from glassfold.data.readers.tables import read_table
from glassfold.data.readers.trees import read_trees
from glassfold.data.writing import as_csv
from glassfold.tasks.options import Options
from glassfold.tasks.table.task import TableTask

CLEAN = customers(200).drop(columns=["customer_id", "code", "country"])
CLEAN = CLEAN.assign(spend=(CLEAN.spend * 20).round(2), colour=CLEAN.colour.replace("red", "rosé"))


def text(table=CLEAN, **options):
    return table.to_csv(index=False, **{"lineterminator": "\n", **options})


def written(writer, table=CLEAN, **options):
    getattr(table, writer)(file := io.BytesIO(), index=False, **options)
    return file.getvalue()


def changed(name, function):
    return CLEAN.assign(**{name: CLEAN[name].map(function)})


def dated(form):
    return changed("joined", lambda day: pd.Timestamp(day).strftime(form))


def german(number):
    return f"{number:,.2f} €".translate(str.maketrans(",.", ".,"))


FORMS = {
    "semicolons and decimal commas": lambda: text(sep=";", decimal=","),
    "tabs and CRLF": lambda: text(sep="\t", lineterminator="\r\n"),
    "CR": lambda: text(lineterminator="\r"),
    "all quoted": lambda: text(quoting=csv.QUOTE_ALL),
    "dollars and thousands": lambda: text(changed("spend", "${:,.2f}".format)),
    "euros": lambda: text(changed("spend", german), sep=";", decimal=",").encode("cp1252"),
    "percent": lambda: text(changed("spend", "{}%".format)),
    **{
        name: lambda name=name: text().encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
    },
    "a title": lambda: "Customers, as of May\nexported by the shop\n\n" + text(),
    "a spreadsheet's title": lambda: "Customers,,,,,\n,,,,,\n" + text(),
    "a code fence": lambda: f"```csv\n{text()}```\n",
    "Excel's hint": lambda: "sep=;\n" + text(sep=";"),
    "blank rows and columns": lambda: text().replace("\n", ",,\n\n"),
    "a row of dashes": lambda: text().replace("\n", "\n-,,,---,,\n", 1),
    "units and a total": lambda: text().replace("\n", "\nEUR,,,years,,\n", 1) + "Total,,,9000,,\n",
    "case and spaces": lambda: text(changed("colour", lambda c: f"  {c.upper()} ")).replace(
        "spend,", " Spend ,"
    ),
    "full stops": lambda: text().replace("blue", "blue.", 30).replace("left", "left.", 30),
    "missing": lambda: text(na_rep="N/A"),
    "flags": lambda: text(changed("member", {"Yes": "TRUE", "No": "FALSE"}.get)),
    "day first": lambda: text(dated("%d/%m/%Y")),
    "month first": lambda: text(dated("%m/%d/%y")),
    "month names": lambda: text(dated("%d %b %Y")),
    "gzip": lambda: gzip.compress(text().encode()),
    "Parquet": lambda: written("to_parquet", changed("joined", pd.Timestamp)),
    "Excel": lambda: written(
        "to_excel", changed("joined", pd.Timestamp), startrow=2, engine="openpyxl"
    ),
}


@pytest.fixture
def file(tmp_path):
    def write(content, name="table"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def untrained(data, target="churn", **options):
    """The schema and the rows that the network would get. Those decide the model."""
    with notes(), mock.patch.object(TableTask, "with_baselines", lambda task, *_: (task, {})):
        setup = TableTask.set_up(data, Options(data, target, **options))
    return np.column_stack([*setup.train.xs, setup.train.ys])


@pytest.fixture(scope="module")
def model():
    return trained(CLEAN, "churn", epochs=2)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_rows_and_predictions(form, file, model):
    path = file(FORMS[form]())
    np.testing.assert_array_equal(untrained(path), untrained(CLEAN))
    with notes():
        assert model.predict(path).to_dict() == model.predict(CLEAN).to_dict()


def test_a_file_with_no_header(file, model):
    bare = file(text(header=False))
    np.testing.assert_array_equal(untrained(bare, "column 6"), untrained(CLEAN))
    with gf.reading(columns=list(CLEAN)):
        np.testing.assert_array_equal(untrained(bare), untrained(CLEAN))
    with notes() as said:
        assert model.predict(bare) == model.predict(CLEAN)
    assert told(said, "no header", "training file's order")
    short = file(text(CLEAN.drop(columns="churn"), header=False))
    with pytest.raises(gf.GlassfoldError, match="--columns"):
        model.predict(short)


@pytest.mark.parametrize(
    ("content", "option", "expected"),
    [
        ("a;b\n1,234;x\n2,500;y\n", {"decimal": "comma"}, [1.234, 2.5]),
        ("a;b\n1,234;x\n2,500;y\n", {"decimal": "point"}, [1234, 2500]),
        ("1,2,3\n5,3,8\n", {"header": False}, [1, 5]),
        ("1,2,3\n5,3,8\n", {"header": True}, [5]),
    ],
)
def test_what_is_ambiguous_is_refused_and_an_option_settles_it(file, content, option, expected):
    def first_column():
        table = read_table(file(content))
        return table.column(table.names[0]).numbers().tolist()

    with pytest.raises(gf.GlassfoldError, match=f"--{next(iter(option))}"):
        first_column()
    with gf.reading(**option), notes():
        assert first_column() == expected


def test_days_and_months_are_never_swapped_in_silence(file):
    early = dated("%d/%m/%Y")[pd.to_datetime(CLEAN.joined).dt.day <= 12]
    with pytest.raises(gf.GlassfoldError, match="--dates day-first"):
        untrained(file(text(early)))
    with gf.reading(dates="day-first"):
        np.testing.assert_array_equal(
            untrained(file(text(early))), untrained(CLEAN.loc[early.index])
        )
    with gf.reading(dates="month-first"), pytest.raises(gf.GlassfoldError, match="not as --dates"):
        untrained(file(text(dated("%d/%m/%Y"))))


def test_a_lone_column_with_decimal_commas(file):
    assert read_table(file("price\n1,5\n2,25\n3\n")).column("price").numbers().tolist() == [
        1.5,
        2.25,
        3,
    ]


def test_a_workbook_with_several_sheets_needs_one_named(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as book:
        CLEAN[:3].to_excel(book, sheet_name="old", index=False)
        CLEAN[:5].to_excel(book, sheet_name="new", index=False)
    with pytest.raises(gf.GlassfoldError, match="--sheet"):
        read_table(path)
    with gf.reading(sheet="new"):
        assert len(read_table(path)) == 5


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_first_accent_may_come_after_megabytes(file, encoding, pack):
    rows = "BMI,name\n" + f"22.5,{'a' * 1000}\n" * 2500 + "30,rosé\n\x1a"
    assert frame_of(read_table(file(pack(rows.encode(encoding)))))["name"].iloc[-1] == "rosé"


def test_another_encoding_is_named_by_the_user(file, model, tmp_path, capsys):
    path = file("имя,n\nЮля,1\nЃ,2\n".encode("cp1251"))
    with pytest.raises(gf.GlassfoldError, match="--encoding"):
        read_table(path)
    with gf.reading(encoding="cp1251"):
        assert list(frame_of(read_table(path))["имя"]) == ["Юля", "Ѓ"]
    with pytest.raises(gf.GlassfoldError, match="no text encoding 'rot13'"):
        gf.reading(encoding="rot13")
    model.save(saved := tmp_path / "model.gf")
    with pytest.raises(SystemExit):
        main(["predict", str(saved), str(file(text().encode("cp850"))), "--encoding", "cp850"])
    assert capsys.readouterr().out == as_csv(model.predict(CLEAN).to_frame())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_trees_and_pairs_take_the_same_encodings(file, encoding, end):
    pairs = read_pairs(file(f"café\tKaffee{end}tea\tTee{end}".encode(encoding)))[0]
    assert [pair[:2] for pair in pairs] == [("café", "Kaffee"), ("tea", "Tee")]
    trees = read_trees(file(f"(1 café){end}(0 tea)".encode(encoding)))[0]
    assert [tree.words for tree in trees] == [["café"], ["tea"]]


def test_a_table_is_predicted_in_parts_as_it_is_whole(file, model, monkeypatch, capsys):
    path = file(text(changed("colour", {"blue": "green", "rosé": "rosé"}.get)))
    saved = file("", "m.gf")
    model.save(saved)
    with notes():
        whole = model.predict(path)
    monkeypatch.setattr(tables.read_parts, "__defaults__", (6 * 64, False))
    assert len(list(tables.read_parts(path))) == 4
    with notes() as said:
        parts = model.predict(path)
    assert parts == whole and len(said) == 1 and f"{sum(CLEAN.colour == 'blue')} rows" in said[0]
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(path.read_bytes())))
    )
    with pytest.raises(SystemExit, match="0"):
        main(["predict", str(saved), "-"])
    assert capsys.readouterr().out == as_csv(parts.to_frame())


def test_a_formula_is_made_inert_and_a_number_is_left_alone():
    table = pd.DataFrame({"=a": ["=1+1", "+cmd", " @x", "-5", "a\r=b"], "n": [-1.5] * 5})
    rows = list(csv.reader(io.StringIO(as_csv(table), newline="")))
    assert [row[0] for row in rows] == ["'=a", "'=1+1", "'+cmd", "' @x", "-5", "a\r=b"]
    assert rows[1][1] == "-1.5"


def test_adult_as_it_is(shared):
    data, test = (shared / "data" / "tables" / f"adult.{part}.gz" for part in ("data", "test"))
    with notes() as said:
        model = gf.train(data, "column 15", test=test, epochs=1, net=lambda n: gf.dense(n))
    assert model.evaluation.rows == 16_281 and model.evaluation.baselines["linear"]["auc"] > 0.9
    assert told(said, "no header") and told(said, "Skipped 1 line")


def test_a_row_of_group_names_and_a_trailing_minus(file):
    with notes():
        table = read_table(file("When,Amounts,\nday,in,out\n" + "Mon,1.5,2.5-\n" * 5))
    assert list(frame_of(table)) == ["day", "in", "out"]
    assert table.column("out").numbers().tolist() == [-2.5] * 5


def test_a_table_is_found_past_a_margin_and_beside_a_sheet_of_notes(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as book:
        pd.DataFrame({"Read me": ["Exported in May"]}).to_excel(book, sheet_name="a", index=False)
        CLEAN.to_excel(book, sheet_name="rows", index=False, startcol=2)
    with notes() as said:
        assert list(frame_of(read_table(path))) == list(CLEAN)
    assert told(said, "sheet 'rows'")
