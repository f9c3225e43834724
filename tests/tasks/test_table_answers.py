"""Calibration, intervals, decisions, metrics, reasons and flags."""

import functools

import numpy as np
import pandas as pd
import pytest
from samples import notes, trained
from scipy.special import expit, softmax
from sklearn import metrics as measures

import glassfold as gf
from glassfold.data.readers import tables
from glassfold.data.schema.targets import Classes, Quantity
from glassfold.tasks.calibration import TemperatureScaling, apply_calibration, fit_calibration
from glassfold.tasks.metrics import metrics


def applications(rows, seed=0):
    random = np.random.default_rng(seed)
    income, debt, noise = random.normal(size=(3, rows)).round(3)
    job = random.choice(["Clerk", "Cook", "Pilot"], rows)
    chances = expit(1.5 * income - debt + (job == "Pilot"))
    table = {"income": income, "debt": debt, "noise": noise, "job": job}
    return pd.DataFrame(
        table | {"loan": np.where(random.random(rows) < chances, "granted", "refused")}
    )


@functools.cache
def lender(net="ensemble", **decision):
    return trained(applications(1500), "loan", net=net, epochs=8, **decision)


def houses(rows, seed=0):
    random = np.random.default_rng(seed)
    size, built = random.uniform(0, 1, rows), random.integers(1900, 2000, rows)
    price = 100 + 50 * size + random.normal(size=rows) * np.where(built < 1950, 10, 1)
    sold = (np.datetime64("2020-01-01") + random.integers(300, size=rows)).astype(str)
    town = random.choice(["Cork", "Sligo"], rows)
    return pd.DataFrame({"size": size, "built": built, "sold": sold, "town": town, "price": price})


@functools.cache
def valuer(net="blend"):
    return trained(houses(3000), "price", net=net, epochs=8)


@pytest.mark.parametrize("classes", [2, 4])
def test_calibration_undoes_a_known_distortion(classes):
    random = np.random.default_rng(0)
    logits = random.normal(size=(20_000, classes))
    ys = np.argmax(logits + random.gumbel(size=logits.shape), axis=1)
    distorted = 5 * logits + np.arange(classes)[None]
    scale, shift, loss = fit_calibration(distorted, ys, np.ones(len(ys)))
    chances = softmax(scale * distorted + shift[None], axis=1)
    assert np.abs(chances - softmax(logits, axis=1)).max() < 0.02
    assert loss == pytest.approx(measures.log_loss(ys, chances))


@pytest.mark.parametrize("last", [gf.dense(2), gf.dense(2, "tanh"), gf.dense(2, bias=False)])
def test_a_calibrated_network_gives_the_calibrated_logits(last):
    net, xs = (gf.dense(3, "relu") >> last).init(gf.Array(2)), np.array([[1.0, 2], [3, -1]])
    found = apply_calibration(net, TemperatureScaling(0.5, np.array([1.0, -1]), 0)).batch(xs)
    np.testing.assert_allclose(found, 0.5 * np.asarray(net.batch(xs)) + [[1, -1]], atol=1e-6)


def test_a_network_that_learns_noise_by_heart_is_not_left_confident():
    random = np.random.default_rng(0)
    data = pd.DataFrame(random.normal(size=(1000, 20))).assign(y=random.integers(2, size=1000))
    model = trained(data[:300], "y", test=data[300:])
    assert model.evaluation.metrics["log_loss"] < 0.71


@pytest.mark.parametrize("net", ["blend", "mlp"])
@pytest.mark.parametrize("coverage", [None, 0.5])
def test_intervals_cover_what_they_say_and_are_wider_where_errors_are(net, coverage):
    fresh = houses(4000, 1)
    with notes():
        found = valuer(net).predict(fresh, coverage=coverage).to_dict()
    is_covered, is_old = (
        fresh["price"].between(found["lower"], found["upper"]),
        fresh["built"] < 1950,
    )
    assert is_covered.mean() == pytest.approx(found["coverage"], abs=0.04)
    assert found["coverage"] == (coverage or 0.9)
    widths = np.subtract(found["upper"], found["lower"])
    assert widths[is_old].mean() > 2 * widths[~is_old].mean()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (valuer, {"coverage": 90}, "between 0 and 1"),
        (valuer, {"coverage": 0.99999}, "at most 0.99958"),
        (valuer, {"reasons": 0}, "at least 1"),
        (lender, {"coverage": 0.9}, "predicts classes"),
    ],
)
def test_what_cannot_be_given_is_refused(model, options, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        model().predict(houses(3), **options)


def test_predict_explain_and_verify_all_speak_of_the_decision():
    model, rows = lender(positive="refused", costs="1:4"), applications(200, 1)
    assert model.net == lender().net
    with notes():
        found = model.predict(rows).to_frame()
        is_refused = found["prediction"] == "refused"
        assert is_refused.equals(found["p(refused)"] > 0.2)
        scores, is_bad = model.evaluate(rows).metrics, rows["loan"] == "refused"
        assert scores["recall"] == pytest.approx(is_refused[is_bad].mean())
        assert scores["cost"] == pytest.approx(
            np.mean(np.where(is_bad, 4, 1) * (is_bad != is_refused))
        )
        row = int(np.abs(found["p(refused)"] - 0.25).argmin()) + 1
        reasons = model.explain(rows, row=row)
        assert "being 'refused'" in reasons.explained
        assert expit(reasons.output + np.log(0.25)) == pytest.approx(
            found["p(refused)"][row - 1], abs=1e-5
        )
        assert lender().verify(rows, row=row, vary={"income": 0.4}).verdict == "proved"
        proofs = model.verify(rows, row=row, vary={"income": 0.4})
        assert proofs.rows[0]["prediction"] == "refused" and "above 0.2" in proofs.claim
        assert list(model.predict(pd.DataFrame([proofs.counterexample]))) == ["granted"]


@pytest.mark.parametrize(("classes", "positive"), [(2, None), (2, 0), (3, 1)])
def test_the_metrics_of_classes_are_those_of_scikit_learn(classes, positive):
    random = np.random.default_rng(0)
    logits, weights = random.normal(size=(300, classes)), random.random(300)
    ys, chances = (
        np.argmax(logits + random.gumbel(size=logits.shape), axis=1),
        softmax(logits, axis=1),
    )
    target = Classes("y", tuple("abc"[:classes]), positive=positive)
    label, picks, how = target.positive_class, logits.argmax(axis=1), {"sample_weight": weights}
    squares = np.average((chances - np.eye(classes)[ys]) ** 2, axis=0, weights=weights)
    stated = np.ones(300, int) if classes == 2 else picks
    rows = pd.DataFrame({"said": chances[range(300), stated], "was": stated == ys, "w": weights})
    gaps = ((rows.said - rows.was) * rows.w).groupby(pd.cut(rows.said, np.linspace(0, 1, 11))).sum()
    areas = [measures.roc_auc_score(ys == c, chances[:, c], **how) for c in range(classes)]
    alarms, hits, _ = measures.roc_curve(ys == label, chances[:, label], **how)
    assert metrics(target, logits, ys, False, weights) == pytest.approx(
        ({"gini": 2 * areas[0] - 1, "ks": abs(hits - alarms).max()} if classes == 2 else {})
        | {
            "auc": np.mean(areas),
            "accuracy": measures.accuracy_score(ys, picks, **how),
            "log_loss": measures.log_loss(ys, chances, **how),
            "brier": squares[1] if classes == 2 else squares.sum(),
            "calibration_error": gaps.abs().sum() / weights.sum(),
            "average_precision": measures.average_precision_score(
                ys == label, chances[:, label], **how
            ),
            "precision": measures.precision_score(ys == label, picks == label, **how),
            "recall": measures.recall_score(ys == label, picks == label, **how),
        }
    )


def test_the_metrics_of_a_quantity_are_those_of_scikit_learn():
    ys, guesses, weights = np.random.default_rng(0).random((3, 50))
    own = {
        "rmse": measures.root_mean_squared_error,
        "mae": measures.mean_absolute_error,
        "r2": measures.r2_score,
    }
    expected = {name: score(ys, guesses, sample_weight=weights) for name, score in own.items()}
    assert metrics(Quantity("y", 0, 0, 1), guesses[:, None], ys, False, weights) == pytest.approx(
        expected
    )


def explained(model, rows, row, **options):
    return {s["feature"]: s["score"] for s in model.explain(rows, row=row + 1, **options).scores}


@pytest.mark.parametrize("net", ["ensemble", "additive", "mlp"])
def test_reasons_are_the_greatest_scores_for_the_rows_own_decision(net):
    model, rows = lender(net), applications(300, 1)
    with notes():
        found = model.predict(rows, reasons=2).to_dict()["reasons"]
        for row in (0, 1, 2, 299):
            scores = explained(model, rows, row)
            best = [name for name in sorted(scores, key=scores.get)[:-3:-1] if scores[name] > 0]
            assert [r["feature"] for r in found[row]] == best
            assert [r["score"] for r in found[row]] == pytest.approx(
                [scores[n] for n in best], abs=1e-4
            )
            assert [r["value"] for r in found[row]] == [str(rows[name][row]) for name in best]
    assert np.mean([own[0]["feature"] == "noise" for own in found if own]) < 0.05


def test_with_a_favourable_class_every_rows_reasons_speak_against_it():
    model, rows = lender(favourable="granted"), applications(200, 1)
    with notes():
        reasons = [r for own in model.predict(rows, reasons=4).to_dict()["reasons"] for r in own]
    clear = [r for r in reasons if r["score"] > 0.4]
    assert max(float(r["value"]) for r in clear if r["feature"] == "income") < 0
    assert min(float(r["value"]) for r in clear if r["feature"] == "debt") > 0


def test_a_quantitys_reasons_go_either_way():
    rows = houses(2).assign(size=[0.05, 0.95])
    (low,), (high,) = valuer().predict(rows, reasons=1).to_dict()["reasons"]
    assert low["feature"] == high["feature"] == "size" and low["score"] < -15 < 15 < high["score"]


def test_each_doubtful_cell_is_flagged_however_the_file_is_cut_up(tmp_path, monkeypatch):
    lines = [
        ("0.5,1950,2020-03-01,cork", []),
        ("0.5,0,2020-03-01,Cork", ["built"]),
        (",1950,2020-03-01,N/A", ["size", "town"]),
        ("big,1950,soon,Cork", ["size", "sold"]),
        ("1.5,1950,2031-03-01,Paris", ["size", "sold", "town"]),
    ]
    (path := tmp_path / "t.csv").write_text(
        "size,built,sold,town\n" + "".join(f"{t}\n" for t, _ in lines)
    )
    with notes() as said:
        whole = valuer().predict(path, reasons=2)
    assert whole.to_dict()["flags"] == [flags for _, flags in lines] and 90 < whole[1] < 160
    assert whole.to_frame()["flags"][2] == "size; town"
    monkeypatch.setattr(tables.read_parts, "__defaults__", (8, False))
    with notes() as again:
        parts = valuer().predict(path, reasons=2)
    pd.testing.assert_frame_equal(parts.to_frame(), whole.to_frame(), atol=1e-3)
    assert parts.to_dict()["flags"] == whole.to_dict()["flags"] and len(again) == len(said)


def test_a_rare_category_is_not_flagged_as_an_unseen_one_is():
    data = pd.DataFrame({"shop": [f"s{n % 230}" for n in range(3000)], "y": np.sin(range(3000))})
    model = trained(data, "y", net=gf.dense(1), epochs=1)
    rare = model._task.columns[0].rare[0]
    with notes():
        found = model.predict(pd.DataFrame({"shop": [rare, "new"]}))
    assert found.to_dict()["flags"] == [[], ["shop"]]
