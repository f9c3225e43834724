"""`evaluate` and `drift` read a table in parts, and say what they would of it read whole."""

import functools
import re
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from samples import notes, told, trained
from sklearn import metrics as oracle

import glassfold as gf
from glassfold.data import spooling
from glassfold.data.readers.tables import read_parts, read_table
from glassfold.data.schema.targets import Classes, Quantity
from glassfold.data.spooling import Spool
from glassfold.review import labelled, scores, seen
from glassfold.review.sampling import Sample
from glassfold.review.validation import census, drift, evidence
from glassfold.tasks import metrics


def loans(count, seed):
    random = np.random.default_rng(seed)
    rows = pd.DataFrame({"pay": random.normal(size=count), "debt": random.normal(size=count)})
    rows["town"] = random.choice(["North", "South", "West"], count)
    rows["weight"] = random.integers(1, 4, count)
    risk = rows.debt - rows.pay + (rows.town == "West") + random.logistic(size=count)
    return rows.round(4).assign(late=np.where(risk > 0, "yes", "no"))


TRAINING = loans(600, 0)


@pytest.fixture(scope="module")
def model():
    return trained(TRAINING, "late", weight="weight", net=lambda outputs: gf.dense(outputs))


@pytest.fixture
def saved(tmp_path):
    def save(*frames):
        pd.concat(frames).to_csv(tmp_path / "rows.csv", index=False)
        return tmp_path / "rows.csv"

    return save


@pytest.fixture
def cut(monkeypatch):
    def into(rows):
        monkeypatch.setattr(labelled, "read_parts", functools.partial(read_parts, cells=5 * rows))

    return into


def untidy():
    """Rows of which whole stretches have no label, no weight or a new label."""
    rows = loans(3000, 1).assign(pay=lambda rows: rows.pay + 0.5)
    rows.loc[:449, "late"] = None
    rows.loc[600:1049, "weight"] = 0
    rows.loc[1200:1649, "late"] = "maybe"
    rows.loc[1700::9, "town"] = "East"
    rows.loc[2500::7, "town"] = "EAST"
    return rows


@pytest.mark.parametrize("command", ["evaluate", "drift"])
def test_neither_the_result_nor_a_notes_count_depend_on_the_parts(
    model, saved, cut, command, monkeypatch
):
    monkeypatch.setattr(drift, "_MOST_PREDICTED", 900)
    monkeypatch.setattr(spooling, "_BYTES_IN_MEMORY", 1000)
    file, results = saved(untidy(), TRAINING[:50], TRAINING), []
    for rows in (10_000, 701, 200):
        cut(rows)
        with notes() as said:
            result = getattr(model, command)(file).to_dict()
        results.append((result, sorted(re.sub(r"\(.*\)", "", note) for note in said)))
    assert results[0] == results[1] == results[2]
    assert told(said, "Left out 450 rows") and told(said, "450 rows with a label not seen")
    copies = np.sum(~np.isin(np.arange(1, 51), model._origin.set_aside))
    assert result.get("scores", result)["seen"] == 480 + copies


def test_the_scores_of_many_blocks_are_scikit_learns(model, saved, cut, monkeypatch):
    monkeypatch.setattr(spooling, "_NUMBERS_IN_A_BLOCK", 256)
    cut(300)
    new = pd.concat([TRAINING.iloc[np.array(model._origin.set_aside) - 1], loans(2000, 1)])
    with notes():
        found = model.evaluate(saved(TRAINING, new[120:]))
        chances = model.predict(new).to_frame()["p(yes)"]
    truth, weights = new.late == "yes", {"sample_weight": new.weight}
    alarms, hits, _ = oracle.roc_curve(truth, chances, **weights)
    expected = {
        "auc": oracle.roc_auc_score(truth, chances, **weights),
        "average_precision": oracle.average_precision_score(truth, chances, **weights),
        "ks": np.abs(hits - alarms).max(),
        "log_loss": oracle.log_loss(truth, chances, **weights),
        "brier": oracle.brier_score_loss(truth, chances, **weights),
        "accuracy": oracle.accuracy_score(truth, chances > 0.5, **weights),
        "precision": oracle.precision_score(truth, chances > 0.5, **weights),
        "recall": oracle.recall_score(truth, chances > 0.5, **weights),
    }
    assert (found.rows, found.seen, found.unseen.rows) == (2600, 480, 2120)
    assert {name: found.unseen.metrics[name] for name in expected} == pytest.approx(expected)


def test_many_classes_and_a_number_score_in_blocks_as_in_scikit_learn(monkeypatch):
    monkeypatch.setattr(spooling, "_NUMBERS_IN_A_BLOCK", 90)
    random = np.random.default_rng(0)
    ys, weights = np.sort(random.integers(3, size=500)), random.uniform(size=500)
    logits, options = random.normal(size=(500, 3)) + np.eye(3)[ys], {"sample_weight": weights}
    found = metrics.metrics(Classes("y", tuple("abc")), logits, ys, False, weights)
    chances = scipy.special.softmax(logits, axis=1)
    areas = [oracle.roc_auc_score(ys == c, chances[:, c], **options) for c in range(3)]
    assert found["auc"] == pytest.approx(np.mean(areas), abs=1e-12)
    assert found["log_loss"] == pytest.approx(oracle.log_loss(ys, chances, **options))
    truths, guesses = 1e9 + ys, 1e9 + logits[:, 2]
    found = metrics.metrics(Quantity("y", 0, 0, 1), guesses[:, None], truths, False, weights)
    theirs = oracle.root_mean_squared_error, oracle.mean_absolute_error, oracle.r2_score
    assert [*found.values()] == pytest.approx([f(truths, guesses, **options) for f in theirs])


@pytest.mark.parametrize("share", [0.5, 0.001])
def test_ranks_beyond_the_limit_are_off_by_about_one_threshold(share, monkeypatch):
    monkeypatch.setattr(metrics, "MOST_THRESHOLDS", most := 10_000)
    random = np.random.default_rng(0)
    ys, weights = (random.random(200_000) < share).astype(int), random.lognormal(size=200_000)
    odds = np.sort(random.normal(size=200_000))[::-1] + 2 * ys
    odds[::3] = 0.5  # many ties
    logits = Spool(np.array_split(np.c_[0 * odds, odds], 7))
    found = metrics.metrics(Classes("y", ("a", "b")), logits, ys, False, weights)
    alarms, hits, _ = oracle.roc_curve(ys, odds, sample_weight=weights)
    precision = oracle.average_precision_score(ys, odds, sample_weight=weights)
    limit = 1e-12 if ys.sum() <= most else 2 / most
    assert found["auc"] == pytest.approx(oracle.auc(alarms, hits), abs=limit / 10)
    assert found["average_precision"] == pytest.approx(precision, abs=limit)
    assert found["ks"] == pytest.approx(np.abs(hits - alarms).max(), abs=limit)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"late": None}, "missing in every row"),
        ({"late": "maybe"}, "No label in .* is one that the model knows"),
        ({"weight": 0}, "Every weight in column 'weight'"),
    ],
)
def test_a_table_with_nothing_to_score_is_refused(model, saved, cut, change, cause):
    cut(200)
    file = saved(loans(1000, 1).assign(**change))
    with notes(), pytest.raises(gf.GlassfoldError, match=cause):
        model.evaluate(file)
    with notes() as said:
        assert model.drift(file).scores is None
    assert told(said, "The model was not scored")


def test_drift_counts_every_row_and_says_what_it_sampled(model, saved, cut, monkeypatch):
    monkeypatch.setattr(drift, "_MOST_PREDICTED", 500)
    cut(200)
    with notes():
        found = model.drift(saved(rows := untidy()))
    town = next(entry for entry in found.columns if entry["column"] == "town")
    assert town["new_categories"] == {"East": (east := (rows.town.str.lower() == "east").sum())}
    assert town["outside_domain"] == east / 3000 and "pay" in found.drifted
    assert (found.predicted_rows, found.scores["rows"], found.scores["out_of"]) == (500, 500, 2100)
    assert "run on 500 rows, drawn at random" in str(found) and "of 2,100, at random" in str(found)


def test_drift_finds_the_few_new_rows_among_training_rows(model, saved, cut, monkeypatch):
    monkeypatch.setattr(drift, "_MOST_PREDICTED", 130)
    cut(100)
    with notes():
        found = model.drift(saved(TRAINING)).scores
    assert found["rows"] == 120 and found["metrics"] == pytest.approx(model.evaluation.metrics)


def test_an_overlap_is_estimated_from_a_sample_of_the_checksums(monkeypatch):
    monkeypatch.setattr(seen, "MOST_SKETCHED", 20_000)
    checksums = np.random.default_rng(0).integers(2**64, size=300_000, dtype=np.uint64)
    sketch = seen.Sketch.of(checksums[:100_000])
    overlap = seen.Overlap(Spool([checksums[10_000:]]), [], checksums[:0])._estimated(sketch, 0)
    assert overlap.estimate == pytest.approx(90_000, rel=0.15)


def test_copies_are_counted_exactly_in_groups(monkeypatch):
    monkeypatch.setattr(scores, "_CHECKSUMS_AT_ONCE", 100)
    monkeypatch.setattr(spooling, "_NUMBERS_IN_A_BLOCK", 64)
    checksums = np.random.default_rng(0).integers(300, size=1000, dtype=np.uint64)
    assert (
        scores._mean_copies(Spool([checksums]))
        == np.sum(checksums[:, None] == checksums[None]) / 1000
    )


def test_a_sample_holds_the_least_lots():
    lots, sample = np.random.default_rng(0).random(5000), Sample(70)
    for rows in np.array_split(np.arange(5000), 100):
        sample.add(lots[rows], rows)
    assert sample.rows().tolist() == sorted(np.argsort(lots)[:70])


@pytest.mark.parametrize("command", ["evaluate", "drift"])
def test_memory_does_not_grow_with_the_file(model, command, monkeypatch):
    for module, name, limit in [
        (spooling, "_BYTES_IN_MEMORY", 1000),
        (spooling, "_NUMBERS_IN_A_BLOCK", 4000),
        (metrics, "MOST_THRESHOLDS", 2000),
        (scores, "_CHECKSUMS_AT_ONCE", 4000),
        (scores, "_RESAMPLES", 3),
        (seen, "MOST_SKETCHED", 2000),
        (drift, "_MOST_PREDICTED", 500),
    ]:
        monkeypatch.setattr(module, name, limit)

    def map_parts(table, function):  # without the reader's buffers and threads, which vary
        for start in range(0, len(table), 2000):
            yield function(table.rows(np.arange(start, start + 2000)))

    for module in (labelled, census):
        monkeypatch.setattr(module, "map_parts", map_parts)
    peaks = []
    for count in (2000, 20_000, 120_000):  # the first run loads what is needed
        table = read_table(loans(count, 1))
        tracemalloc.start()
        with notes():
            getattr(model, command)(table)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 100_000 * 4  # half of a number for each further row


def test_the_exact_tests_are_scipys():
    random = np.random.default_rng(0)
    for rows in [1, 7, 300, 60_000] * 10:
        marked, drawn, count = random.integers(rows + 1, size=3).tolist()
        least = round(marked * drawn / rows + random.normal() * rows**0.5)
        assert evidence.hypergeometric_tail(least, rows, marked, drawn) == pytest.approx(
            scipy.stats.hypergeom.sf(least - 1, rows, marked, drawn), rel=1e-8
        )
        chance, binomial = (count + random.random()) / (rows + 1), scipy.stats.binom
        tails = binomial.cdf(count, rows, chance), binomial.sf(count - 1, rows, chance)
        assert evidence.binomial_p_value(count, rows, chance) == pytest.approx(2 * min(tails))
