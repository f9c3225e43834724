"""What glassfold writes as CSV reads back as the same values."""

import csv
import io
import itertools

import numpy as np
import pandas as pd

from glassfold.data.coded import as_list
from glassfold.data.readers.tables import read_table
from glassfold.data.schema.targets import Classes
from glassfold.data.writing import as_csv, csv_rows


def read_back(frame, folder):
    (path := folder / "rows.csv").write_text(as_csv(frame), encoding="utf-8")
    return read_table(path)


def test_every_short_text_reads_back_and_none_is_a_formula(tmp_path):
    letters = "'+=- \t\n\",a5\uff20"
    texts = ["".join(t) for n in range(5) for t in itertools.product(letters, repeat=n)]
    frame = pd.DataFrame({"n": range(len(texts)), "text": texts})
    assert list(read_back(frame, tmp_path).column("text").texts()) == [t.strip() for t in texts]
    written = [row[1] for row in csv.reader(io.StringIO(as_csv(frame), newline=""))]
    live = {text for text in written if text.lstrip()[:1] in set("+=-\uff20")}
    assert live == {sign + "5" * digits for sign in "+-" for digits in (1, 2, 3)}


def test_names_read_back(tmp_path):
    names = ["+ve", "'+ve", "=a", "@b", "-", "'tis"]
    assert read_back(pd.DataFrame([range(6)], columns=names), tmp_path).names == names


def test_other_apostrophes_stay(tmp_path):
    texts = ["'tis", "'007", "'-5", "'", "it's -1", "'s-Hertogenbosch"]
    (path := tmp_path / "rows.csv").write_text("n,text\n" + "".join(f"1,{t}\n" for t in texts))
    assert list(read_table(path).column("text").texts()) == texts
    assert list(read_table(pd.DataFrame({"text": ["'+ve"]})).column("text").texts()) == ["'+ve"]


def test_a_model_that_learnt_the_apostrophe_still_finds_its_names_and_labels(tmp_path):
    (path := tmp_path / "rows.csv").write_text("n,'=y\n1,'+ve\n2,'-ve\n")
    cells = read_table(path).column("'=y")
    assert list(Classes("'=y", ("'+ve", "'-ve")).encode(cells)) == [0, 1]


def test_the_text_is_what_pandas_writes():
    random = np.random.default_rng(0)
    edges = [0, -0.0, 1, 1e-4, 1e-5, 1e9, 1e15, 1e16, 1e22, 123456.5, np.nan, np.inf, -np.inf]
    numbers = np.append(edges, random.normal(size=3000) * 10.0 ** random.integers(-12, 18, 3000))
    texts = np.array(["a", 'b"', "c,d", "e\nf", "", None, "é", 1, 1.0, True, "-5"], object)
    frame = pd.DataFrame({"x": numbers, "n": range(3013), "t,": np.resize(texts, 3013)})
    frame = frame.assign(
        big=frame.x > 0,
        some=frame.n.astype("Int64").where(frame.x > 0),
        day=pd.to_datetime(frame.n.where(frame.x > 0), unit="D"),
    )
    for table in (frame, frame[["x"]], frame[:0]):
        assert as_csv(table) == table.to_csv(index=False, lineterminator="\n")


def test_a_float32_is_written_and_listed_as_its_shortest_decimal():
    singles = np.random.default_rng(0).integers(2**32, size=20_000, dtype=np.uint32).view("f4")
    singles = singles[np.isfinite(singles)]
    expected = singles.astype(str).astype(float).tolist()
    assert as_list(singles) == expected and as_list(singles[:9]) == expected[:9]
    assert csv_rows([singles]).decode().split() == [*map(repr, expected)]


def test_text_that_is_not_unicode_is_written_escaped():
    assert csv_rows([["caf\udce9.png"], [1]]) == b"caf\\udce9.png,1\n"
