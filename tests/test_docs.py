"""The Python in the docs runs, and the example scripts reach what they claim."""

import re
import runpy
from pathlib import Path

import pytest
from samples import customers, notes, sales

import glassfold as gf

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
def test_the_code_on_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    customers().to_csv("customers.csv", index=False)
    sales().to_csv("sales.csv", index=False)
    scope = {}
    with notes():
        exec(compile("\n".join(blocks(page)), page.name, "exec"), scope)
    assert scope["gf"] is gf


def test_every_public_name_is_documented():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert [name for name in gf.__all__ if not re.search(rf"gf\.{name}\b", text)] == []


def test_the_dissertations_mnist_recipe(shared):
    example = runpy.run_path(str(ROOT / "examples" / "dissertation_mnist.py"))
    assert 0.75 <= example["accuracy"](shared / "data" / "mnist") <= 0.90


def test_the_dissertations_rnn_and_brnn_forecast_about_as_well_as_persistence(shared):
    example = runpy.run_path(str(ROOT / "examples" / "dissertation_rnns.py"))
    errors = example["errors"](shared / "data" / "delhi")
    assert max(errors["RNN"], errors["BRNN"]) < 1.1 * errors["persistence"]
