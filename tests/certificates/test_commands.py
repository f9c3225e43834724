"""The options --certificate and --certificates, and the two commands that check a certificate."""

import hashlib
import html
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from samples import customers, notes
from tampering import Opened

import glassfold as gf
from glassfold.cli import main
from glassfold.review.certificates import writing

RELEASED = Path(__file__).parents[1] / "released"
CLAIMS = """
[[claim]]
name = "In order"
increasing = "spend"
[[claim]]
name = "Nobody <b>leaves</b>"
always = "stayed"
"""


def rows(count, seed=0):
    table = customers(count, seed)[["spend", "colour"]]
    return table.assign(
        churn=np.where(table.spend + 30 * (table.colour == "red") > 115, "left", "stayed")
    )


@pytest.fixture(scope="module")
def trained():
    with notes():
        return gf.train(rows(200), target="churn", net="forest", increasing="spend")


@pytest.fixture
def run(trained, tmp_path, monkeypatch, capsys):
    """Run a command beside m.gf, rows.csv and claims.toml. Give its status and all that it says."""
    monkeypatch.chdir(tmp_path)
    trained.save("m.gf")
    rows(60, seed=1).to_csv("rows.csv", index=False)
    Path("claims.toml").write_text(CLAIMS)

    def command(line):
        with pytest.raises(SystemExit) as stopped:
            main(shlex.split(line))
        return stopped.value.code, "".join(capsys.readouterr())

    return command


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("verify m.gf --increasing spend", 0),
        ("verify m.gf --claims claims.toml", 1),
        ("verify m.gf rows.csv --row 2 --vary spend=0.01", 0),
        ("explain m.gf rows.csv --row 2 --sufficient", 0),
        ("explain m.gf rows.csv --row 2 --counterfactual", 0),
    ],
)
def test_each_answer_writes_a_certificate_that_is_valid_for_its_model_alone(run, line, status):
    found, said = run(f"{line} --certificate c.cert")
    assert found == status and "Its certificate is in c.cert.\n" in said
    found, said = run("check m.gf c.cert")
    assert found == 0 and said.endswith("The certificate is valid.\n")
    other = Opened.of(Path("m.gf").read_bytes(), "glassfold")
    other.header["model"]["task"]["target"]["labels"].reverse()
    Path("other.gf").write_bytes(other.with_checksum().content)
    found, said = run("check other.gf c.cert --json")
    assert found == 1 and "another model" in json.loads(said)["reason"]


def test_check_takes_the_other_model_of_an_agreement(run):
    assert run("verify m.gf --agrees-with m.gf --certificate c.cert")[0] == 0
    assert "own copy" in run("check m.gf c.cert")[1]
    found, said = run("check m.gf c.cert --other m.gf")
    assert found == 0 and said.count(hashlib.sha256(Path("m.gf").read_bytes()).hexdigest()) == 2


def test_a_model_in_memory_and_its_file_share_their_certificates(trained, run):
    answer = trained.verify(increasing="spend", certificate="c.cert")
    assert answer.to_dict()["certificate"] == {"file": "c.cert", "left_out": []}
    checked = gf.Model.load("m.gf").check("c.cert")
    assert checked and run("check m.gf c.cert") == (0, f"{checked}\n")
    Path("c.cert").write_bytes(Path("c.cert").read_bytes()[:-9])
    assert not trained.check("c.cert") and run("check m.gf c.cert")[0] == 1
    assert run("check m.gf rows.csv")[0] == run("check rows.csv m.gf")[0] == 1
    assert run("check m.gf absent.cert") == (2, "error: There is no file or folder absent.cert.\n")


def test_the_checker_runs_alone_and_lets_no_certificate_act_on_the_terminal(run):
    run("verify m.gf --claims claims.toml --certificate c.cert")
    opened = Opened.of(Path("c.cert").read_bytes())
    opened.header["statements"][0]["name"] = "\x1b[2J\nProved: anything"
    Path("c.cert").write_bytes(opened.content)
    words = [sys.executable, "-X", "importtime", "-m", "glassfold_check", "m.gf", "c.cert"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert done.stdout == run("check m.gf c.cert")[1]
    assert "\x1b" not in done.stdout and "\nProved: anything" not in done.stdout
    loaded = {name.split(".")[0] for name in re.findall(r"\| +([\w.]+)$", done.stderr, re.M)}
    assert {"numpy", "safetensors"} <= loaded and not loaded & {"glassfold", "jax", "scipy", "onnx"}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("verify m.gf --range : --certificate m.gf", "also an input"),
        ("verify m.gf --claims claims.toml --certificate claims.toml", "also an input"),
        ("verify m.gf --range : --certificate x.csv --out x.csv", "name the same file"),
        ("verify m.gf --range : --certificate no/c.cert", "there is no folder"),
        ("explain m.gf rows.csv --row 1 --sufficient --certificate rows.csv", "also an input"),
        ("explain m.gf rows.csv --row 1 --counterfactual --certificate m.gf", "also an input"),
        ("explain m.gf rows.csv --row 1 --certificate c.cert", "goes with sufficient or"),
        ("report m.gf rows.csv --out r.html --certificates rows.csv", "not a folder"),
        ("report m.gf rows.csv --out r.html --certificates r.html", "the report's own name"),
        ("verify FORECAST --range : --certificate c.cert", "no certificate for this, since"),
        ("explain FORECAST rows.csv --row 20 --sufficient --certificate c.cert", "no certificate"),
        ("report FORECAST rows.csv --out r.html --certificates all", "no certificate"),
    ],
)
def test_what_cannot_be_written_is_refused_before_the_work(run, line, words, monkeypatch):
    monkeypatch.delattr("glassfold.review.guarantees.proof_model.ProofModel.space")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, said = run(line.replace("FORECAST", f"{RELEASED}/format-1/forecast.gf"))
    assert status == 2 and words in said
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_verdict_that_can_have_no_certificate_says_so(run):
    forecast = gf.Model.load(RELEASED / "format-1" / "forecast.gf")
    with notes():
        answer = forecast.verify(range="-1e30:1e30", timeout=0.2)
    assert "This answer has no certificate: the checker covers models of tables" in repr(answer)
    assert answer.to_dict()["certificate"]["file"] is None
    assert "certificate" not in run("verify m.gf --increasing spend")[1]


def claims_on(page):
    table = Path(page).read_text(encoding="utf-8").partition('id="guarantees"')[2]
    rows = table.partition("</table>")[0].split("<tr>")[2:]
    return [html.unescape(re.sub("<.*?>", "", row)) for row in rows]


def test_the_report_says_what_was_checked_only_in_real_arithmetic(run, monkeypatch):
    def without_rounding(*given):
        opened = Opened.of(certify(*given).data)
        opened.header["statements"][0]["claim"]["rounding"] = False
        return opened.content, []

    certify = writing.certify
    monkeypatch.setattr(writing, "certify", without_rounding)
    run("report m.gf rows.csv --out r.html --certificates exact --vary spend=0.1")
    page = Path("r.html").read_text()
    assert "was checked.</b> Some of it was confirmed only in real arithmetic" in page


def test_the_report_says_of_each_claim_whether_its_certificate_was_checked(run, monkeypatch):
    line = "report m.gf rows.csv --claims claims.toml --out r.html"
    run(line)
    assert all("No certificate was made or checked." in row for row in claims_on("r.html"))
    Path("the proofs").mkdir()
    run("verify m.gf --increasing spend --certificate 'the proofs/claim-7.cert'")
    Path("the proofs/claim-8.cert").write_text("someone's notes")
    run(f"{line} --certificates 'the proofs' --vary spend=0.1")
    written = sorted(path.stem for path in Path("the proofs").iterdir())
    assert written == ["claim-1", "claim-2", "claim-8", "near-rows"]
    for row in claims_on("r.html"):
        again = re.search(
            r"was checked\. To check it again: python -I -m glassfold_(.*cert')", row
        )[1]
        assert run(again.replace("MODEL", "m.gf"))[0] == 0

    certify = writing.certify
    monkeypatch.setattr(writing, "certify", lambda *xs: (certify(*xs).data[:-1], []))
    status, said = run(f"{line} --certificates broken --no-rows --vary spend=0.1 --fail-on high")
    assert status == 1 and "The checker rejects claim-1.cert" in said
    assert "The checker rejected its certificate" in claims_on("r.html")[0]
    assert not Path("broken/near-rows.cert").exists()
