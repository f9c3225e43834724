"""From a model file, a pickle, an export or a report without rows, no person can be found."""

import base64
import itertools
import json
import pickle

import numpy as np
import pandas as pd
import pytest
import safetensors
from PIL import Image
from samples import notes, shops, told
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import glassfold as gf
from glassfold.data.anonymity import microaggregate
from glassfold.data.notes import Note
from glassfold.model.old_notes import upgrade_note
from glassfold.review.origin import Origin, row_checksums
from glassfold.review.redaction import redact_notes
from glassfold.review.sketch import Sketch
from glassfold.sklearn import Classifier

pytestmark = pytest.mark.filterwarnings("ignore::glassfold.errors.GlassfoldWarning")

TOWNS = ["Ash", "Birch", "Cedar", "Elm", "Fir"]
STRAY, LONE, CARD = "Jo Quill 555-0142", "Zanzibar", "4929173650284417"
QUICK = {"net": "mlp", "epochs": 1}


def patients(rows=300, seed=0):
    random = np.random.default_rng(seed)
    columns = {
        "age": random.integers(18, 90, rows),
        "sex": random.choice(["F", "M"], rows),
        "town": random.choice(TOWNS, rows),
        "weight": random.integers(45, 120, rows),
        "diagnosis": random.choice(["asthma", "diabetes", "none"], rows),
    }
    return pd.DataFrame(columns)


def with_secrets():
    """Two rows have each secret, which is still too few."""
    rows = patients().astype({"weight": object})
    rows.loc[[5, 6], "weight"], rows.loc[[7, 8], "town"] = STRAY, LONE
    return rows


def stored(model, folder):
    """The bytes of the model's file and of its pickle, in lower case."""
    model.save(folder / "shared.gf")
    return ((folder / "shared.gf").read_bytes() + pickle.dumps(model)).lower()


def holds(content, *secrets):
    return [secret for secret in secrets if secret.lower().encode() in content]


def page_of(model, data, folder, **options):
    model.report(data, folder / "report.html", **options)
    return (folder / "report.html").read_bytes().lower()


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clinic")
    patients().to_csv(folder / "patients.csv", index=False)
    gf.train(folder / "patients.csv", "diagnosis", **QUICK).save(folder / "model.gf")
    return folder


def test_trying_every_possible_patient_finds_nobody(clinic):
    model = gf.Model.load(clinic / "model.gf")
    values = range(18, 90), "FM", TOWNS, range(45, 120), ["asthma", "diabetes", "none"]
    everyone = pd.DataFrame(itertools.product(*values), columns=patients().columns)
    guesses, real = (
        row_checksums(model._task, model._task.examples(rows)) for rows in (everyone, patients())
    )
    assert np.isin(real, guesses).all()
    with safetensors.safe_open(clinic / "model.gf", "np") as file:
        origin = json.loads(file.metadata()["glassfold"])["model"]["origin"]
    texts = [origin["sketch"]["bits"], *(each["learnt"] for each in origin["row_sets"])]
    bits = b"".join(base64.b64decode(text) for text in texts)
    assert not origin["checksums"] and not any(row.tobytes() in bits for row in real)
    passes = model._origin.sketch.agrees(guesses)
    assert passes.mean() == pytest.approx(0.5, abs=0.01)
    assert model._origin.sketch.agrees(real).mean() < 0.8


def test_scoring_a_guess_does_not_confirm_it(clinic):
    model = gf.Model.load(clinic / "model.gf")
    for guess in (patients()[:1], patients()[:4], patients().iloc[[0] * 40]):
        found = model.evaluate(guess)
        assert (found.seen, found.seen_estimate) == (0, 0)


def test_a_row_changes_the_chance_of_its_bit_by_a_factor_of_two_at_most():
    random = np.random.default_rng(0)
    sets = random.integers(2**63, size=(3000, 21)).astype(np.uint64)
    inside = np.mean([Sketch.of(rows).agrees(rows[:1]) for rows in sets])
    outside = np.mean([Sketch.of(rows[1:]).agrees(rows[:1]) for rows in sets])
    assert inside == pytest.approx(0.74, abs=0.025) and outside == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_the_sketch_estimates_an_overlap(share):
    random, estimates = np.random.default_rng(0), []
    for _ in range(300):
        members, others = random.integers(2**63, size=(2, 2000)).astype(np.uint64)
        mixed = np.append(members[: int(2000 * share)], others[int(2000 * share) :])
        estimates.append(Sketch.of(members).estimate_share(mixed, 0))
    assert np.mean(estimates) == pytest.approx(share, abs=0.02)
    assert np.mean(np.equal(estimates, 0)) == pytest.approx(float(share == 0), abs=0.025)


def test_the_training_rows_are_set_apart_however_they_come(clinic):
    model, rows = gf.Model.load(clinic / "model.gf"), patients()
    rows.sample(frac=1, random_state=0).to_csv(clinic / "other.csv", sep=";", index=False)
    for data in (clinic / "patients.csv", clinic / "other.csv", rows):
        found = model.evaluate(data)
        assert (found.seen, found.seen_estimate) == (240, 0)
        assert found.unseen.metrics == pytest.approx(model.evaluation.metrics)
    grown = pd.concat([rows, patients(50, 1).assign(age=95)])
    assert model.evaluate(grown).seen == 240


def test_an_overlap_is_estimated_or_with_the_training_file_counted(clinic, tmp_path):
    model, training = gf.Model.load(clinic / "model.gf"), clinic / "patients.csv"
    mixed = pd.concat([patients(60, 1).assign(age=95), patients()[50:]])
    seen = len(set(range(51, 301)) - set(model._origin.set_aside))
    found = model.evaluate(mixed)
    assert found.seen == 0 and found.seen_estimate == pytest.approx(seen, abs=90)
    assert "--training-data" in found.verdict
    assert model.compare(model, mixed).seen_estimate == found.seen_estimate
    findings = model.report(mixed, tmp_path / "report.html").findings
    assert ("overlap", "high") in [(each["kind"], each["severity"]) for each in findings]
    exact = model.evaluate(mixed, training_data=training)
    assert (exact.seen, exact.seen_estimate, exact.unseen.rows) == (seen, 0, 310 - seen)
    assert model.compare(model, mixed, training_data=training).seen == seen
    assert model.evaluate(patients(300, 2)).seen_estimate == 0
    with notes() as said:
        assert model.evaluate(mixed, training_data=patients(300, 2)).seen_estimate
    assert told(said, "does not recognise")


def test_training_twice_writes_the_same_file(clinic, tmp_path):
    gf.train(clinic / "patients.csv", "diagnosis", **QUICK).save(tmp_path / "again.gf")
    assert (tmp_path / "again.gf").read_bytes() == (clinic / "model.gf").read_bytes()


def test_a_stray_cell_and_a_rare_category_are_in_nothing_that_is_shared(tmp_path):
    (folder := tmp_path / "ward-nine").mkdir()
    with_secrets().to_csv(data := folder / "patients.csv", index=False)
    model = gf.train(data, "diagnosis", **QUICK)
    assert told(model.notes, STRAY)
    model.export(tmp_path / "model.onnx")
    shared = stored(model, tmp_path) + (tmp_path / "model.onnx").read_bytes().lower()
    shared += page_of(model, data, tmp_path, no_rows=True, protected="town")
    assert holds(shared, STRAY, LONE, "ward-nine", "Cedar") == ["Cedar"]
    assert told(gf.Model.load(tmp_path / "shared.gf").notes, "'weight'", "'…' in row")
    assert "the categories of 'sex', 'town', that at least three rows hold" in model.show()


def test_a_pickled_estimator_holds_no_rare_cell():
    rows = with_secrets()
    estimator = Classifier(epochs=1).fit(rows.drop(columns="diagnosis"), rows["diagnosis"])
    assert holds(pickle.dumps(estimator).lower(), STRAY, LONE, "Cedar") == ["Cedar"]


def test_what_a_model_must_name_is_listed_and_is_in_no_report_without_rows(tmp_path):
    rows = patients()
    rows.loc[7, "town"], rows.loc[9, "diagnosis"] = LONE, "Alkaptonuria"
    steps = (OneHotEncoder(), ["town", "sex"]), (StandardScaler(), ["age", "weight"])
    pipeline = make_pipeline(make_column_transformer(*steps), LogisticRegression())
    pipeline.fit(rows.drop(columns="diagnosis"), rows["diagnosis"])
    with notes() as said:
        model = gf.import_model(pipeline, rows, "diagnosis")
    assert told(said, "has 1 class with under three training rows")
    assert "as the imported model knows them, however rare" in model.show()
    page = page_of(model, rows, tmp_path, no_rows=True)
    assert holds(page, LONE, "Alkaptonuria", "Cedar", "asthma") == ["Cedar", "asthma"]


def numbers_in(path):
    """Every number of a model file, in its description or in its arrays."""

    def leaves(value):
        if isinstance(value, dict | list):
            parts = value.values() if isinstance(value, dict) else value
            return [leaf for part in parts for leaf in leaves(part)]
        return [value] * isinstance(value, float)

    with safetensors.safe_open(path, "np") as file:
        arrays = [file.get_tensor(name).ravel() for name in file.keys()]  # noqa: SIM118
        return np.concatenate([leaves(json.loads(file.metadata()["glassfold"])), *arrays])


def test_no_salary_is_stored_but_the_range_and_the_median(tmp_path):
    random = np.random.default_rng(0)
    salary = random.uniform(20_000, 90_000, 400)
    rows = pd.DataFrame({"salary": salary, "rent": salary / 3 + random.normal(0, 900, 400)})
    model = gf.train(rows, "rent", epochs=1)
    model.save(tmp_path / "model.gf")
    kept = numbers_in(tmp_path / "model.gf").astype(np.float32)
    (column,) = model._task.columns
    allowed = np.float32([*column.range, column.median, salary.min(), salary.max()])
    assert set(salary.astype(np.float32)) & set(kept) <= set(allowed)
    assert not set(rows["rent"]) & set(numbers_in(tmp_path / "model.gf"))


def test_microaggregation_leaves_no_value_with_under_three_rows():
    random = np.random.default_rng(0)
    for rows in range(3, 60):
        values = random.integers(rows, size=rows) + 0.5 * random.integers(2)
        blurred = microaggregate(values)
        assert np.unique(blurred, return_counts=True)[1].min() >= 3
        is_common = (values[:, None] == values[None]).sum(axis=1) >= 3
        assert np.array_equal(blurred[is_common], values[is_common])
        assert np.all(np.diff(blurred[np.argsort(values, kind="stable")]) >= 0)


def sentences(rows=60):
    """One of them repeats a card number."""
    random, words = np.random.default_rng(0), ["good", "bad", "film", "plot", "cast"]
    texts = [" ".join(random.choice(words, 4)) for _ in range(rows)]
    return [*texts[:3], f"good {CARD} {CARD} {CARD} {CARD} {CARD} {CARD}", *texts[4:]]


def language_data(task):
    texts = sentences()
    labels = [int("good" in text) for text in texts]
    if task == "text":
        return pd.DataFrame({"text": texts, "y": labels}), {"target": "y", "text": "text"}
    if task == "translation":
        return [(text, text) for text in texts], {"task": task}

    def tree(label, first, *rest):
        return f"({label} (0 {first}) {tree(label, *rest)})" if rest else f"(0 {first})"

    return [tree(y, *text.split()) for y, text in zip(labels, texts, strict=True)], {"task": task}


@pytest.mark.parametrize("task", ["text", "tree", "translation"])
def test_a_card_number_in_one_text_is_not_stored(task, tmp_path):
    data, options = language_data(task)
    small = {"net": gf.bahdanau(4, embedding=2)} if task == "translation" else {}
    model = gf.train(data, epochs=1, **options, **small)
    assert 4 not in model._origin.set_aside
    assert holds(stored(model, tmp_path), CARD, CARD[:5] + "-", "plot") == ["plot"]


@pytest.mark.parametrize("task", ["text", "tree", "table"])
def test_rows_that_differ_only_in_rare_values_are_no_repeats(task):
    names = [f"{n}x" if n % 5 < 2 else ["ann", "bob"][n % 2] for n in range(100)]
    rows = pd.DataFrame({"name": names, "y": np.arange(100) % 3 == 0})
    data, options = rows, {"target": "y", "net": "mlp"}
    if task == "text":
        data, options = rows.assign(name=[f"mr {n}x" for n in range(100)]), {"text": "name"}
        options |= {"target": "y", "net": gf.map(gf.embedding(2)) >> gf.reduce("mean")}
    if task == "tree":
        data, options = [f"({n % 2} (_ mr) (_ {n}x))" for n in range(100)], {"task": task}
    assert gf.train(data, epochs=1, **options).evaluation.seen == 0


def test_a_report_without_rows_names_no_word_of_one_text(tmp_path):
    data, options = language_data("text")
    model = gf.train(data, epochs=1, **options)
    assert holds(page_of(model, data[:20], tmp_path, no_rows=True), CARD, "plot") == ["plot"]


def test_no_picture_is_named_and_its_folder_is_still_recognised(tmp_path):
    random = np.random.default_rng(0)
    for number in range(30):
        (folder := tmp_path / "scans" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(256, size=(8, 8), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"quill-{number}.png")
    (tmp_path / "scans" / "a" / "quill.txt").touch()
    model = gf.train(tmp_path / "scans", **QUICK)
    assert not holds(stored(model, tmp_path), "quill")
    assert model.evaluate(tmp_path / "scans").seen == 24


def test_a_forecast_lists_the_last_values_and_stores_no_wild_one(tmp_path):
    sales = 50 + np.random.default_rng(0).normal(size=200).round(2)
    sales[[40, 80]] = 987_654, 999_999  # the greater one ends the range
    rows = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=200), "sales": sales})
    model = gf.train(rows, "sales", time="day", net="linear", epochs=1)
    assert told(model.notes, "987654") and not holds(stored(model, tmp_path), "987654")
    assert "values of each column, with their dates" in model.show()


def test_many_series_are_recognised_in_another_order():
    rows = shops(40, ["a", "b"], [1, 2])
    options = {"time": "date", "series": ["shop", "item"], "window": 8, "horizon": 2}
    model = gf.train(rows, "sold", net="linear", epochs=1, **options)
    assert model.evaluate(rows[::-1]).seen == model.evaluate(rows).seen > 60


@pytest.mark.parametrize(
    ("note", "cells"),
    [
        ("Column 'age' of b.csv has {} in row 3.", ['"O\'Neil"']),
        ("A spreadsheet's cells, {} and 'N/A'.", [repr('it\'s "x"')]),
        ("'age' has 2 outliers ({} on 2017-01-01, {} on 7), kept.", ["-5.5", "1e+09"]),
        ("In 2 rows, as with {}. So it was.", ["1.5e+09"]),
    ],
)
def test_a_stored_note_keeps_all_but_its_cells(note, cells):
    blanks = ["'…'" if cell[0] in "'\"" else "…" for cell in cells]
    origin = Origin("b.csv", "", {}, [], ["age"], True)
    (stored,) = redact_notes([upgrade_note(note.format(*cells))], origin, None)
    assert stored.text == note.format(*blanks)


def test_a_note_keeps_its_kind_and_loses_its_numbers_whatever_its_words(tmp_path):
    model = gf.train(shops(40, ["a"], [1]), "sold", time="date", window=8, net="linear", epochs=1)
    notes = [Note("It dropped x.", "left_out_column"), Note("It saw 77.", "data", "It saw ….")]
    model = model._with_notes(notes)
    model.save(tmp_path / "model.gf")
    assert model.notes == ["It dropped x.", "It saw 77."]
    for stored in (gf.Model.load(tmp_path / "model.gf"), pickle.loads(pickle.dumps(model))):
        assert stored._notes == [notes[0], Note("It saw ….")]
