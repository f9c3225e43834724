"""The Python in the docs runs, and the example scripts reach what they claim."""

import inspect
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from samples import customers, notes, sales, shops

import glassfold as gf
from glassfold.cli import main
from glassfold.formats.term_json import NODES

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TUTORIALS = [page for page in PAGES if page.parent.name == "tutorials"]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def name_of(page):
    return page.relative_to(ROOT).with_suffix("").as_posix().removeprefix("docs/")


# What must hold after the code of a page, beyond what the page asserts itself.
OUTCOMES = {
    "tutorials/credit": """
import hashlib
signed = Path("loans.html").read_text(encoding="utf-8").partition('id="sign-off"')[2]
for name in "loans.gf", "loans.csv", "policy.toml":
    assert hashlib.sha256(Path(name).read_bytes()).hexdigest() in signed
assert "4 of 4 proved" in signed
letters = pd.read_csv("decisions.csv")
assert letters.prediction[0] == "yes"
assert set(letters["reason 1 code"][letters.prediction == "yes"]) <= {"I1", "L1", "H1"}""",
    "tutorials/network": """
e, (low, high) = gf.explain(net, xs[3]), gf.bounds(net, xs[3] - 0.1, xs[3] + 0.1, method="interval")
assert abs(e.scores.sum() - (net(xs[3]) - net(0 * xs[3]))[e.index]) < 1e-5
assert (low < net(xs[3])).all() and (net(xs[3]) < high).all()
assert "lstm" in open("diagram.svg", encoding="utf-8").read()""",
    "tutorials/circuit": """
drawn = open("circuit.svg", encoding="utf-8").read()
for head in "0.1 0.10 3.0 4.11 5.5 6.9 7.3 7.9 8.6 8.10 9.9 9.6 10.0".split():
    assert f">{head}</text>" in drawn
assert len(circuit.edges) == 300 and circuit.faithfulness > 0.4 and circuit.seen == 0
lowest = circuit.to_frame().nsmallest(2, "score")
assert list(lowest["from"]) == ["layer_10.head_7", "layer_11.head_10"]""",
    "how-to/tables": """
assert (np.array(predictions) == pd.read_csv("customers.csv").churn).mean() > 0.85
assert "spend × colour" in additive.show() and "spend × colour" in set(table.column)
assert "colour" in open("shapes.svg", encoding="utf-8").read()
frame = decisions.to_frame()
assert frame.columns[0] == "code" and frame["reason 1"].isin(["spend", "colour"]).mean() > 0.9
assert (frame["prediction"] == "left").equals(frame["p(left)"] > 0.2)
assert "residual" in str(model.net) and len(model.history) <= 5""",
    "how-to/explain": """
assert {score["feature"] for score in reasons.scores[:2]} == {"spend", "colour"}
assert "raises the output" in open("churn.svg", encoding="utf-8").read()""",
    "how-to/explain-networks": """
assert "lstm" in open("unrolled.svg", encoding="utf-8").read()""",
    "how-to/forecasts": """
ahead = model.predict("sales.csv").to_frame()
assert list(ahead) == ["date", "prediction", "lower", "upper", "flags"] and len(ahead) == 7
assert (ahead.lower < ahead.prediction).all() and (ahead.prediction < ahead.upper).all()
assert list(forecasts.to_frame())[:3] == ["shop", "item", "date"] and len(forecasts) == 9 * 7
assert "north/1" in open("shops.svg", encoding="utf-8").read()
assert abs(reasons.output / forecasts[6] - 1) < 1e-4 and proofs.verdict == "proved"
""",
    "how-to/production": """
main()
assert len(list(Path("decisions").iterdir())) == 4
expected = model.predict(rows, reasons=2).to_frame()
assert pd.read_parquet("decisions").rename_axis(None).to_csv() == expected.to_csv()
assert list(in_sql.prediction) == list(in_mlflow.prediction) == list(expected.prediction)""",
    "how-to/prove": """
assert (proofs.verdict == "refuted") == (proofs.counterexample is not None)""",
    "how-to/review": """
assert "leakage" not in str(findings) and shifted.drifted == [] and both.unseen.rows == 80""",
    "how-to/scale": """
first, second = gf.fit(net, batches, epochs=2).history
assert second["loss"] < first["loss"] and model.task == "table"
""",
    "how-to/sklearn": """
assert classifier.score(xs, ys) > 0.95 and additive.score(rows, churn) > 0.9
assert abs(e.scores.sum() - (e.output - e.baseline_output)) < 1e-3""",
    "how-to/train-networks": """
assert (result.net.batch(xs[500:]).argmax(1) == ys[500:]).mean() > 0.85
assert (net.batch(xs).argmax(1) == ys).mean() > 0.85""",
    "how-to/verify-networks": """
low, high = gf.bounds(net, lower, upper)
assert (low <= net.batch(xs).min(0)).all() and (net.batch(xs).max(0) <= high).all()
assert 0 < np.min(result.least_epsilon) <= np.max(result.least_epsilon) < 1""",
    "reference/files": """
assert set(model.predict("customers.csv")) <= {"left", "stayed"} and len(model.history) == 2""",
}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and page not in TUTORIALS], ids=name_of
)
def test_the_code_on_a_page_runs_and_does_what_it_says(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for peer in ("mlflow", "distributed") * (page.stem == "production"):
        pytest.importorskip(peer)
    customers().to_csv("customers.csv", index=False)
    sales().to_csv("sales.csv", index=False)
    is_later = (many := shops()).date >= "2024-05-23"
    many[~is_later].to_csv("shops.csv", index=False)
    many[is_later].drop(columns=["sold", "visits"]).to_csv("plans.csv", index=False)
    code, scope = "\n".join(blocks(page)), {}
    assert "assert " in code or name_of(page) in OUTCOMES, "say in OUTCOMES what its code must give"
    with notes():
        exec(compile(code, page.name, "exec"), scope)
        exec(OUTCOMES.get(name_of(page), ""), {"np": np, "pd": pd, "Path": Path} | scope)


# What each tutorial says that its commands will print, in order.
PRINTED = {
    "credit": [
        "Name: Three late payments are refused.*Proved.*Name: More income.*Proved",
        "The answer changed for .*yes → no",
        "Row 1.*income",
        "medium: .*differ by 'sex': the approval rate is .* for 'male' and .*In the data itself",
        "Its mean went from .*:\n  income +\\+",
        "the decision 'yes' goes from .*'income' has drifted",
    ],
    "pytorch": ["largest difference", "Proved", "is proved to move by at most", "Wrote the report"],
    "many-series": ["exponential smoothing", "price on 2025-07-26", "Proved", "Wrote the report"],
    "network": [],
    "circuit": [],
}


@pytest.mark.parametrize("page", TUTORIALS, ids=name_of)
def test_a_tutorial_runs_from_top_to_bottom(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if page.stem == "pytorch":
        pytest.importorskip("torch")
    if page.stem == "circuit":
        pytest.importorskip("huggingface_hub")
    text, scope, printed = page.read_text(encoding="utf-8"), {}, ""
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            with notes():
                exec(compile(code, page.name, "exec"), scope)
        for line in code.replace("\\\n", "").splitlines() * (language == "sh"):
            with pytest.raises(SystemExit) as stopped:
                main(shlex.split(line, comments=True)[1:])
            printed += "".join(reversed(capsys.readouterr()))
            status = int(line.partition("# exits with ")[2] or 0)
            assert stopped.value.code == status, printed[-2000:]
    assert re.search(".*".join(PRINTED[page.stem]), printed, re.DOTALL), printed
    with notes():
        exec(OUTCOMES.get(name_of(page), ""), scope)


def test_every_outcome_belongs_to_a_page_with_code():
    assert set(OUTCOMES) <= {name_of(page) for page in PAGES if blocks(page)}


def test_every_public_name_is_in_a_guide():
    guides = (page for page in PAGES if name_of(page) != "reference/api")
    text = "".join(page.read_text(encoding="utf-8") for page in guides)
    assert [name for name in gf.__all__ if not re.search(rf"gf\.{name}\b", text)] == []


def test_the_reference_is_what_its_script_writes():
    script = runpy.run_path(str(ROOT / "docs" / "reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["text"]()


def links_on(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    found = re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", prose)
    return [(page.parent / file if file else page, place) for file, place in found]


def test_every_link_leads_somewhere_and_every_page_has_a_link_to_it():
    links = [link for page in PAGES for link in links_on(page)]
    assert set(PAGES[1:]) - {target.resolve() for target, _ in links} == set()
    for target, place in links:
        assert target.exists(), target
        if place:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert place in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_each_test_that_the_table_of_the_papers_names_exists():
    page = (ROOT / "docs" / "explanation" / "calculus.md").read_text("utf-8")
    cells = [row.split(" | ")[-1] for row in page.splitlines() if row.endswith("` |")]
    names = re.findall(r"`(\w+)`", " ".join(cells))
    sources = "".join(path.read_text("utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    assert len(names) > 20
    assert [name for name in names if not re.search(rf"def test_\w*{name}", sources)] == []


def test_the_table_of_nodes_lists_every_kind():
    page = (ROOT / "docs" / "reference" / "model-file.md").read_text("utf-8")
    table = page.partition("## Nodes")[2].partition("\n## ")[0]
    assert [kind for kind in NODES if f"`{kind}`" not in table] == []


def test_the_dissertations_mnist_recipe(shared):
    example = runpy.run_path(str(ROOT / "examples" / "dissertation_mnist.py"))
    assert 0.75 <= example["accuracy"](shared / "data" / "mnist") <= 0.90


def test_the_dissertations_rnn_and_brnn_forecast_about_as_well_as_persistence(shared):
    example = runpy.run_path(str(ROOT / "examples" / "dissertation_rnns.py"))
    errors = example["errors"](shared / "data" / "delhi")
    assert max(errors["RNN"], errors["BRNN"]) < 1.1 * errors["persistence"]


def test_every_path_in_the_architecture_exists():
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    paths = set(re.findall(r"`((?:\w+/)+\w+\.py)`", page))
    folders = ROOT, ROOT / "src" / "glassfold"
    assert len(paths) > 30
    assert [path for path in paths if not any((at / path).exists() for at in folders)] == []


@pytest.mark.parametrize("name", gf.__all__)
def test_a_public_docstring_gives_arguments_result_and_example(name):
    value = getattr(gf, name)
    if isinstance(value, gf.Architecture):  # a layer as it stands is in the reference
        assert f"`gf.{name}`" in (ROOT / "docs" / "reference" / "api.md").read_text("utf-8")
        return
    assert ">>> " in value.__doc__
    if inspect.isfunction(value):
        described = " ".join(re.findall(r"^ +([*\w, ]+):", value.__doc__, re.MULTILINE))
        assert set(inspect.signature(value).parameters) <= set(re.findall(r"\w+", described))
        assert "Returns:" in value.__doc__ or str(value.__annotations__["return"]) == "None"
