"""What the commands write, and what a killed one leaves behind."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import glassfold as gf
from glassfold.cli import main
from glassfold.files import write_atomically

NET = gf.layer([[1.0, 0, 0], [0, 1, 0]])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gf.save(NET, "net.gf")
    (tmp_path / "in.csv").write_text("a,b\n0.3,0.2\n")
    return tmp_path


def command(line, **options):
    words = [sys.executable, "-m", "glassfold", *line.split()]
    return subprocess.run(words, capture_output=True, text=True, **options)


def test_the_file_behind_standard_input_is_not_written_over(folder):
    with (folder / "in.csv").open() as data:
        done = command("predict net.gf - --out in.csv", stdin=data)
    assert (done.returncode, (folder / "in.csv").read_text()) == (2, "a,b\n0.3,0.2\n")
    assert "it is also an input" in done.stderr


def test_the_next_save_removes_the_draft_of_a_killed_one(folder):
    dies = (
        "import os, glassfold.files as f; os.fsync = os._exit; f.write_atomically('net.gf', b'x')"
    )
    subprocess.run([sys.executable, "-c", dies])
    assert len(list(folder.glob(".*.part"))) == 1 and gf.load("net.gf") == NET
    gf.save(NET, "net.gf")
    assert list(folder.glob(".*.part")) == []


def test_saves_at_the_same_time_keep_their_drafts(folder):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: write_atomically(f"{n}.out", b"%d" % n), range(100)))
    assert [(folder / f"{n}.out").read_text() for n in range(100)] == list(map(str, range(100)))


def test_a_counterexample_is_written_as_its_name_says(folder, capsys):
    def status(name):
        with pytest.raises(SystemExit) as stopped:
            main(["verify", "net.gf", "in.csv", "--radius", "0.1", "--out", name])
        return stopped.value.code

    assert [status(name) for name in ("ce.png", "ce.txt", "ce.xlsx")] == [2, 2, 2]
    refused = capsys.readouterr()
    assert refused.out == "" and refused.err.count("must end in .npy, .npz, .csv or .json") == 3
    names = "ce.csv", "ce.npy", "ce", "ce.npz", "ce.JSON", "ce.csv.gz"
    assert {status(name) for name in names} == {1}
    row = pd.read_csv("ce.csv").to_numpy()
    listed, zipped = json.loads((folder / "ce.JSON").read_text()), pd.read_csv("ce.csv.gz")
    for other in (np.load("ce.npy"), np.load("ce"), np.load("ce.npz")["x"], [listed], zipped):
        np.testing.assert_allclose(row, other, rtol=1e-7)
    assert NET(row[0]).argmax() == 1 and not (folder / "ce.png").exists()
    assert capsys.readouterr().out.count("Refuted.") == len(names)


def test_a_truncated_cache_entry_is_compiled_and_stored_again(folder):
    cached = {"env": os.environ | {"GLASSFOLD_CACHE": str(folder / "cache")}}
    line = "explain net.gf in.csv --row 1 --method lrp"  # `predict` would compile nothing
    first = command(line, **cached)
    entries = list(folder.glob("cache/*/*-cache"))
    for entry in entries:
        os.truncate(entry, 20)
    again = command(line, **cached)
    assert (again.returncode, again.stdout, again.stderr) == (0, first.stdout, "")
    assert entries and all(entry.stat().st_size > 20 for entry in entries)


@pytest.mark.parametrize(
    "line",
    [
        "repair net.gf in.csv --out policy/old",
        "repair net.gf in.csv --out new.gf --changes policy/old",
        "train in.csv --target b --out policy/old",
        "verify net.gf in.csv --out policy/old",
        "report table.gf in.csv --out policy/old",
    ],
)
def test_a_model_that_a_claim_agrees_with_is_not_written_over(line, folder, capsys):
    shutil.copy(Path(__file__).parents[1] / "released/format-1/table.gf", folder)
    (folder / "policy").mkdir()
    (folder / "policy/old").write_text("the signed model")
    (folder / "policy/claims.toml").write_text('[[claim]]\nname = "Same"\nagrees_with = "old"')
    with pytest.raises(SystemExit, match="2"):
        main([*line.split(), "--claims", "policy/claims.toml"])
    assert "it is also an input" in capsys.readouterr().err
    assert (folder / "policy/old").read_text() == "the signed model"
