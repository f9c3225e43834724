"""A model of each task is explained in the user's terms, reported on and exported."""

import json
import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from samples import customers, notes, told, trained
from tiny_models import MATH, TAG, TASKS, model_and_data

import glassfold as gf


def explained(task, **options):
    model, data = model_and_data(task)
    with notes():
        return json.loads(json.dumps(model.explain(data, **options).to_dict(), allow_nan=False))


def by_name(found):
    return {entry["feature"]: entry["score"] for entry in found["scores"]}


def total(found):
    return sum(entry["score"] for entry in found["scores"])


@pytest.mark.parametrize("task", TASKS)
def test_a_rows_scores_add_up(task):
    found = explained(task, row=20)
    assert total(found) == pytest.approx(found["output"] - found["baseline_output"], abs=1e-3)
    found = explained(task, row=20, method="lrp")
    assert total(found) + found["absorbed"] == pytest.approx(found["output"], rel=1e-2, abs=1e-2)


def test_a_table_is_explained_by_its_raw_columns():
    model, data = model_and_data("table")
    for method in ("deeplift", "shapley", "occlusion"):
        found = explained("table", row=3, method=method)
        assert list(by_name(found)) == [TAG, "colour", "member", "age", "joined"]
    chances = model.predict(data).to_dict()["probabilities"][2]
    assert found["output"] == pytest.approx(abs(np.log(chances[0] / chances[1])), rel=1e-3)
    assert set(list(by_name(explained("table")))[:2]) == {TAG, "colour"}
    one, other = (explained("table", row=3, output=label) for label in (TAG, MATH))
    assert by_name(one) == pytest.approx({k: -v for k, v in by_name(other).items()}, abs=1e-5)
    assert total(explained("table", row=3, baseline=data[2:3])) == 0


def test_a_forecast_is_explained_by_column_and_date():
    model, data = model_and_data("forecast")
    found = explained("forecast", row=50)
    assert found["output"] == pytest.approx(model.predict(data[:49])[0], rel=1e-5)
    entries = {entry["feature"]: entry for entry in found["scores"]}
    assert float(entries[f"{MATH} on 2021-02-18"]["value"]) == data[MATH][48]
    assert f"{MATH} on 2021-02-19" not in entries
    with pytest.raises(gf.GlassfoldError, match="2 steps before it, and needs 14"):
        model.explain(data, row=3)


def test_words_phrases_and_pixels_find_what_decides():
    for task in ("text", "tree"):
        assert set(list(by_name(explained(task)))[:2]) == {"good", "bad"}
    found = explained("tree", row=1)
    assert [phrase["span"] for phrase in found["phrases"]] == [[1, 3], [0, 3]]
    assert found["phrases"][-1]["score"] == pytest.approx(total(found))
    assert {name[-2] for name in list(by_name(explained("image")))[:12]} == {"1", "4"}


def test_each_output_token_is_explained_by_the_source_tokens():
    model, _ = model_and_data("translation")
    found = model.explain(["bca"], row=1, method="shapley").to_dict()
    assert [token["token"] for token in found["tokens"]] == ["B", "C", "A", "<end>"]
    assert [max(s := by_name(t), key=s.get) for t in found["tokens"][:3]] == ["b", "c", "a"]
    chance = model.predict(["bca"]).to_dict()["probabilities"][0]
    assert found["output"] == pytest.approx(np.log(chance), abs=1e-4)


def test_the_model_file_holds_no_training_row_but_keeps_the_baseline(tmp_path):
    model, data = model_and_data("table")
    model.save(tmp_path / "model.gf")
    again = gf.Model.load(tmp_path / "model.gf")
    assert again.explain(data, row=1).to_dict() == model.explain(data, row=1).to_dict()
    real = {tuple(row) for row in model._task.examples(data).xs[0].tolist()}
    assert not real & set(model._task.stand_ins[0])


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("task", TASKS)
def test_the_report_is_whole_inert_and_about_the_test_rows(task, tmp_path):
    model, data = model_and_data(task)
    with notes() as said:
        model.report(data, tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    page = Page(html)
    assert told(said, "uses only its", f"{model.evaluation.rows} test rows")
    assert model.evaluation.verdict in page.text and "Deletion:" in page.text
    assert "script" not in page.tags and not re.search(r"https?:|@import|url\([^#]", html)
    assert all(address.startswith(("data:", "#")) for address in page.addresses)
    assert page.text.index("Findings") < page.text.index("What the model is")
    assert task == "translation" or (TAG in page.text and MATH in page.text)
    if task == "forecast":
        assert re.search(rf"<text[^>]*>predicted {re.escape(MATH)}</text>", html)


def test_a_report_on_training_rows_says_so_and_its_intervals_are_right(tmp_path):
    table = customers(900).assign(spend=lambda t: t.spend + 1e7)[["age", "colour", "spend"]]
    model = trained(table, "spend", test=table[:50].assign(age=30), epochs=1)
    with notes():
        model.report(table, tmp_path / "report.html")
        errors = np.abs(np.array(model.predict(table)) - table.spend)
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "too optimistic" in html
    low, high = map(float, re.findall(r"<small>([\d.]+) to ([\d.]+)", html)[4])  # of the MAE
    assert (high - low) / 2 == pytest.approx(1.96 * pd.Series(errors).sem(), rel=0.2)


@pytest.mark.parametrize("task", TASKS)
def test_an_export_agrees_with_its_model(task, tmp_path, onnxruntime):
    assert model_and_data(task)[0].export(tmp_path / "model.onnx") < 1e-4


def test_an_exported_table_model_needs_only_its_metadata(tmp_path, onnxruntime):
    model, data = model_and_data("table")
    model.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    about = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    days = np.linspace(-50_000, 50_000, len(data)).round()
    data = data.assign(joined=days.astype("datetime64[D]").astype(str))

    def given(column, kind, levels=None):
        if kind == "category":
            return np.array([levels.index(value.lower()) for value in data[column]])
        return days if kind == "date" else data[column].to_numpy(float)

    feeds = {name: given(**described) for name, described in about["inputs"].items()}
    expected = model.predict(data).to_dict()
    assert about["classes"] == expected["classes"]
    found = session.run(["probabilities"], feeds)[0]
    np.testing.assert_allclose(found, expected["probabilities"], atol=1e-5)
