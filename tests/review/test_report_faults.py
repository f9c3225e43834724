"""What a report, a drift check and a comparison say is true of the model and of the data."""

import hashlib
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from samples import notes, told

import glassfold as gf
from glassfold.review.validation.association import rank_associations
from glassfold.review.validation.histograms import Histogram
from glassfold.tasks.features import FeatureValues

pytestmark = pytest.mark.filterwarnings("ignore::glassfold.errors.GlassfoldWarning")


def applicants(rows=300):
    random = np.random.default_rng(0)
    gender, income = random.choice(["F", "M"], rows), random.normal(50, 10, rows).round(1)
    is_approved = income + 15 * (gender == "M") + random.normal(0, 8, rows) > 66
    title = np.where(gender == "M", "Mr", "Ms")
    return pd.DataFrame({"Gender": gender, "Title": title, "income": income, "ok": is_approved})


@pytest.fixture(scope="module")
def with_proxy():
    return gf.train(applicants(), "ok", protected="Gender", net="mlp", epochs=3, costs="1:9")


def test_a_model_keeps_the_proxies_of_a_protected_column(with_proxy, tmp_path):
    with_proxy.save(tmp_path / "m.gf")
    assert gf.Model.load(tmp_path / "m.gf")._origin.proxies == {"Gender": [("Title", 1.0)]}


@pytest.fixture(scope="module")
def reported(with_proxy, tmp_path_factory):
    """The model's file, and the findings and the text of a report on the model from that file."""
    folder = tmp_path_factory.mktemp("report")
    with_proxy.save(folder / "m.gf")
    report = gf.Model.load(folder / "m.gf").report(applicants(), folder / "r.html", no_rows=True)
    text = re.sub(r"<[^>]*>", "", (folder / "r.html").read_text(encoding="utf-8"))
    return folder / "m.gf", report.findings, text


def test_a_perfect_proxy_is_rated_high_and_named_beside_the_proof(reported):
    _, findings, text = reported
    (proxy,) = (finding for finding in findings if finding["kind"] == "proxy")
    assert (proxy["columns"], proxy["severity"]) == (["Gender", "Title"], "high")
    guarantees = text[text.index("What is guaranteed") : text.index("How sensitive it is")]
    assert "Gender is not an input" in guarantees and "The model reads Title" in guarantees


def test_the_report_says_what_the_majority_baseline_answers_under_costs(with_proxy, reported):
    assert applicants()["ok"].mean() < 0.5
    assert with_proxy.evaluation.baselines["majority"]["recall"] == 1
    assert "always answers &#39;True&#39;" in reported[2] and "commonest class" not in reported[2]


def test_the_report_has_the_checksum_of_the_model_file(with_proxy, reported):
    path, _, text = reported
    checksum = hashlib.sha256(path.read_bytes()).hexdigest()
    assert checksum in text and with_proxy._file_checksum() == checksum
    model = gf.Model.load(path)
    task = replace(model._task, target=replace(model._task.target, threshold=0.3))
    assert replace(model, _task=task)._file_checksum() != checksum


def category(labels):
    codes, names = pd.factorize(np.asarray(labels))
    return FeatureValues("shop", codes * 1.0, "category", tuple(names))


@pytest.mark.parametrize(("rows", "categories"), [(500, 120), (3000, 120), (3000, 600)])
def test_many_categories_have_drifted_if_all_are_new_and_not_otherwise(rows, categories):
    random = np.random.default_rng(0)

    def shops(prefix):
        return category([f"{prefix}{n}" for n in random.integers(categories, size=rows)])

    histogram = Histogram.of(trained := shops("old"))
    assert histogram.shift(shops("new")).has_drifted(1)
    assert not any(histogram.shift(same).has_drifted(1) for same in (trained, shops("old")))


@pytest.mark.parametrize(
    "rounded",
    [lambda x: x * 3 / 3, lambda x: x + 0.1 + 0.2 - 0.3, lambda x: np.float32(x).astype(float)],
)
def test_a_rounding_error_is_no_drift(rounded):
    values = np.random.default_rng(0).choice([0, 0.1, 0.2, 0.3, 0.7], 2000)
    histogram = Histogram.of(FeatureValues("dose", values))
    assert histogram.shift(FeatureValues("dose", rounded(values))).psi == 0
    assert histogram.shift(FeatureValues("dose", values + 0.05)).has_drifted(1)
    noisy = Histogram.of(FeatureValues("dose", np.append(values[:1000], values[1000:] * 3 / 3)))
    assert noisy.shift(FeatureValues("dose", values)).psi == 0


@pytest.mark.parametrize("shares", [[0.5, 0.5], [0.97, 0.03], [0.6, 0.3, 0.1], None])
def test_independent_columns_are_associated_in_one_trial_of_a_hundred(shares):
    random, found = np.random.default_rng(0), []
    for _ in range(20):
        target = FeatureValues("y", random.normal(size=300))
        if shares:
            target = category(random.choice(list("abc")[: len(shares)], 300, p=shares))
        columns = [FeatureValues("x", random.normal(size=300)) for _ in range(50)]
        columns += [category(random.integers(n % 9 + 2, size=300).astype(str)) for n in range(50)]
        found += [association.p < 0.01 for association in rank_associations(columns, target)]
    assert 0.003 <= np.mean(found) <= 0.017  # three standard errors about 0.01


def test_compare_does_not_both_keep_and_leave_out_the_same_rows():
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.integers(2, size=(300, 4)), columns=list("abcy"))
    first, second = (gf.train(rows, "y", net="mlp", epochs=1, seed=seed) for seed in (0, 1))
    seen = 300 - len(set(first._origin.set_aside) & set(second._origin.set_aside))
    with notes() as said:
        assert first.compare(second, rows).seen == seen
        mixed = pd.concat([rows, rows.sample(40, random_state=0)])
        assert first.compare(second, mixed).seen == seen
    assert told(said, "40 rows of 340", "scored as new ones") and len(said) == 1
