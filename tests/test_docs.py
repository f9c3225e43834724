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


def test_every_public_name_is_in_a_guide():
    guides = (page for page in PAGES if page.stem != "reference")
    text = "".join(page.read_text(encoding="utf-8") for page in guides)
    assert [name for name in gf.__all__ if not re.search(rf"gf\.{name}\b", text)] == []


def test_the_reference_is_what_its_script_writes():
    script = runpy.run_path(str(ROOT / "docs" / "reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["text"]()


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_the_links_on_a_page_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    for file, place in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if place:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert place in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_each_test_that_the_table_of_the_papers_names_exists():
    page = (ROOT / "docs" / "calculus.md").read_text("utf-8")
    cells = [row.split(" | ")[-1] for row in page.splitlines() if row.endswith("` |")]
    names = re.findall(r"`(\w+)`", " ".join(cells))
    sources = "".join(path.read_text("utf-8") for path in (ROOT / "tests").glob("test_*.py"))
    assert len(names) > 20
    assert [name for name in names if not re.search(rf"def test_\w*{name}", sources)] == []


def test_the_dissertations_mnist_recipe(shared):
    example = runpy.run_path(str(ROOT / "examples" / "dissertation_mnist.py"))
    assert 0.75 <= example["accuracy"](shared / "data" / "mnist") <= 0.90


def test_the_dissertations_rnn_and_brnn_forecast_about_as_well_as_persistence(shared):
    example = runpy.run_path(str(ROOT / "examples" / "dissertation_rnns.py"))
    errors = example["errors"](shared / "data" / "delhi")
    assert max(errors["RNN"], errors["BRNN"]) < 1.1 * errors["persistence"]
