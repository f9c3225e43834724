"""Long work shows a bar in a terminal, and short work shows none."""

import pandas as pd
import pytest

import glassfold as gf
from glassfold import progress
from glassfold.data.readers.tables import read_table
from glassfold.review import evaluation


@pytest.fixture
def terminal(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "150")
    with progress.showing_progress(True):
        yield lambda: capsys.readouterr().err


@pytest.fixture
def table(tmp_path):
    frame = pd.DataFrame({"x": range(2500)}).eval("x = x / 7").eval("y = x > 100")
    frame.to_csv(path := tmp_path / "table.csv", index=False)
    return path


def test_only_a_long_read_shows_its_progress(terminal, table, monkeypatch):
    read_table(table)
    assert terminal() == ""
    monkeypatch.setattr(progress, "_DELAY", 0)
    read_table(table)
    assert "reading line 2,501" in (shown := terminal()) and "left:" in shown


def test_the_parts_of_long_work_have_no_bar_of_their_own(terminal, table, monkeypatch):
    monkeypatch.setattr(progress, "_DELAY", 0)
    progress.map_with_progress(read_table, [table], "all the files")
    assert "all the files" in (shown := terminal()) and "reading" not in shown


def test_a_table_scores_alike_in_parts_and_training_can_be_silent(terminal, table, monkeypatch):
    monkeypatch.setattr(progress, "_DELAY", 0)
    model = gf.train(table, "y", net="mlp", epochs=1, progress=False)
    assert terminal() == ""
    whole = model.evaluate(table)
    monkeypatch.setattr(evaluation, "_ROWS_AT_ONCE", 700)
    assert model.evaluate(table) == whole and "reading" in terminal()
    assert model.evaluate(pd.read_csv(table)).rows == whole.rows and "scoring the" in terminal()
