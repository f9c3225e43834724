"""What glassfold writes as CSV reads back as the same values."""

import csv
import io
import itertools

import pandas as pd

from glassfold.data.readers.tables import read_table
from glassfold.data.schema.targets import Classes
from glassfold.data.writing import as_csv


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
