"""The report's checks find what is planted, keep quiet otherwise, and agree with peers."""

import numpy as np
import pandas as pd
import pytest
from samples import notes, told, trained
from sklearn.calibration import calibration_curve
from sklearn.metrics import average_precision_score, confusion_matrix, roc_auc_score

import glassfold as gf
from glassfold.data.schema.targets import Classes, Quantity
from glassfold.review.validation import reliability
from glassfold.review.validation.association import rank_associations
from glassfold.review.validation.groups import compare_groups, group_findings, measures_of
from glassfold.review.validation.histograms import Histogram
from glassfold.review.validation.labels import find_suspects, label_findings
from glassfold.review.validation.leakage import chance_of_repeats, find_leaks, overlap_findings
from glassfold.review.validation.slices import find_slices
from glassfold.review.validation.weak_slices import find_weak_slices
from glassfold.tasks.features import FeatureValues
from glassfold.tasks.metrics import metrics
from glassfold.tasks.outputs import outcomes, probabilities

YES_NO = Classes("default", ("no", "yes"))


def loans(count=3000, seed=0):
    random = np.random.default_rng(seed)
    rows = pd.DataFrame({"pay": random.normal(50, 10, count).round(4)})
    rows = rows.assign(debts=random.poisson(2, count), town=random.choice(list("abcd"), count))
    rows = rows.assign(age=random.integers(18, 80, count), sex=random.choice(["f", "m"], count))
    risk = (50 - rows.pay) / 5 + (rows.debts - 2) + random.logistic(size=count)
    return rows.assign(default=np.where(risk > 0, "yes", "no"))


def found_in(rows, tmp_path, scored=None, target="default", **options):
    model = trained(rows, target, net=gf.dense(8, "relu"), protected="sex", **options)
    with notes():
        found = model.report(rows if scored is None else scored, tmp_path / "r.html", no_rows=True)
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    for own in found.findings:
        assert own["message"].replace("'", "&#39;") in page
    links = {link.partition('"')[0] for link in page.split('<a href="#')[1:]}
    assert [link for link in links if f'id="{link}"' not in page] == []
    return model, [(own["kind"], own["columns"]) for own in found.findings]


def test_clean_data_gives_no_finding_even_at_an_uneven_threshold(tmp_path):
    model, found = found_in(loans(), tmp_path, costs="1:4")
    assert found == []
    assert not told(model.notes, "leak") and not told(model.notes, "repeat")


def test_a_leak_and_repeats_are_found_first_and_training_warns_of_them(tmp_path):
    rows = loans().assign(letters=lambda t: (t.default == "yes") * (1 + t.age % 3))
    model, found = found_in(pd.concat([rows, rows[:300]]), tmp_path)
    assert found[:2] == [("overlap", []), ("leakage", ["letters"])]
    assert told(model.notes, "'letters' may leak") and told(model.notes, "repeat a row")


def test_a_shift_a_noisy_slice_and_a_disparity_are_each_named(tmp_path):
    later = loans(seed=1)
    is_flipped = (later.town == "c") & (later.index % 2 == 0)
    later["default"] = later.default.mask(is_flipped, later.default.map({"yes": "no", "no": "yes"}))
    later["sex"] = later.sex.mask((later.pay < 45) & (later.index % 3 > 0), "f")
    _, found = found_in(loans(), tmp_path, later.assign(age=later.age + 15))
    assert [columns for kind, columns in found if kind == "drift"] == [["age"]]
    assert "town" in next(columns for kind, columns in found if kind == "weak_slice")
    assert ("disparity", ["sex"]) in found and ("calibration", []) in found


def test_a_model_that_learnt_nothing_is_called_so(tmp_path):
    rows = loans(600).assign(default=lambda t: t.default.to_numpy()[::-1])
    assert found_in(rows, tmp_path)[1][0] == ("baseline", [])


def test_intervals_that_no_longer_hold_are_found(tmp_path):
    later = loans(seed=1).assign(pay=lambda t: t.pay + np.resize([-15, 15], len(t)))
    assert ("calibration", []) in found_in(loans(), tmp_path, later, "pay")[1]


def noise(count, seed):
    random = np.random.default_rng(seed)
    labels = tuple(f"v{n}" for n in range(300))
    return [
        FeatureValues("number", random.lognormal(size=count)),
        FeatureValues("zeros", random.exponential(size=count) * (random.random(count) < 0.05)),
        FeatureValues("blanks", np.where(random.random(count) < 0.3, np.nan, random.random(count))),
        FeatureValues("few", random.integers(3, size=count) * 1.0, "category", labels),
        FeatureValues("many", np.minimum(random.zipf(1.3, count), 299) * 1.0, "category", labels),
    ]


@pytest.mark.parametrize("count", [40, 400])
def test_noise_seldom_gives_a_finding(count):
    alarms = np.zeros(6)
    for seed in range(100):
        features, random = noise(count, seed), np.random.default_rng([seed, 1])
        logits = random.normal(0, 1.5, (count, 1)) * [[0, 1]]
        truths = (random.random(count) < probabilities(logits)[:, 1]).astype(int)
        seen = outcomes(YES_NO, logits, truths)
        before = map(Histogram.of, noise(1000, seed + 1000))
        stated = reliability.measure_calibration(YES_NO, seen.classes[1], truths, None)
        alarms += [
            bool(
                find_leaks(
                    rank_associations(features, FeatureValues("y", truths * 1.0, "category"))
                )
            ),
            any(h.shift(own).has_drifted(5) for h, own in zip(before, features, strict=True)),
            bool(
                find_slices(features, seen.is_mistake)
                or find_weak_slices(features, seen)
                or find_slices(features, random.lognormal(0, 2, count))
            ),
            any(
                own.gaps
                for own in compare_groups(features[3:], [], measures_of(YES_NO, seen), None)
            ),
            bool(reliability.calibration_findings(stated)),
            bool(label_findings(find_suspects(seen), "y")),
        ]
    assert alarms.max() <= 3, alarms


@pytest.mark.parametrize("kind", ["classes", "two", "quantity"])
def test_a_leak_is_found_in_any_form_but_a_strong_honest_column_is_not(kind):
    random, features = np.random.default_rng(1), noise(2000, 0)
    ys = random.normal(size=2000)
    ys = {"classes": np.floor(ys * 2).clip(-3, 3) + 3, "two": (ys > 1) * 1.0}.get(kind, ys)
    target = FeatureValues("y", ys, "number" if kind == "quantity" else "category")

    def leaking(*columns):
        more = [FeatureValues(str(i), values) for i, values in enumerate(columns)]
        return sorted(own.column for own in find_leaks(rank_associations(features + more, target)))

    mostly = np.where(random.random(2000) < 0.02, random.permutation(ys), ys)
    assert leaking(-ys) == leaking(mostly) == leaking(ys + random.normal(0, 0.03, 2000)) == ["0"]
    assert leaking(mostly, ys**3) == ["0", "1"]
    assert leaking(ys + random.normal(0, 2 * ys.std(), 2000)) == []
    assert kind != "two" or leaking(np.where(ys, np.nan, random.random(2000))) == ["0"]


def test_rows_that_repeat_by_chance_are_no_overlap_but_copies_are():
    random = np.random.default_rng(0)
    cells = random.integers(8, size=(2500, 5)) * 1.0
    known = {tuple(row) for row in cells[:2000]}
    seen = sum(tuple(row) in known for row in cells[2000:])
    chance = chance_of_repeats([FeatureValues("", own) for own in cells[:2000].T])
    assert chance == pytest.approx(seen / 500, abs=0.03) and not overlap_findings(
        seen, 500, chance, "", ""
    )
    twice = [FeatureValues("", np.tile(own, 2)) for own in random.random((3, 1000))]
    assert chance_of_repeats(twice) == 0 and overlap_findings(10, 500, 0.0, "", "")


def test_rows_that_repeat_by_chance_are_scored_as_new_ones(tmp_path):
    def flags(seed):
        rows = loans(1500, seed)
        return rows.assign(pay=rows.pay > 50, age=rows.age > 40, debts=rows.debts.clip(0, 3))

    model, found = found_in(flags(0), tmp_path, flags(1))
    assert found == []
    with notes():
        seen = [model.evaluate(rows).seen for rows in (flags(0), flags(1))]
    assert (model.evaluation.seen, seen) == (0, [1200, 0])


def test_a_slice_is_described_as_it_was_counted():
    random, features = np.random.default_rng(0), noise(8000, 0)
    rows = pd.DataFrame({own.name: own.values for own in features})
    is_weak = (rows.few == 1) & rows.blanks.isna()
    wrong = (random.random(8000) < np.where(is_weak, 0.5, 0.1)) | (rows.number > 8)
    first, second, *_ = find_slices(features, wrong.to_numpy())
    assert sorted(first.conditions) == ["blanks is missing", "few is 'v1'"]
    assert (first.rows, first.inside.value) == (is_weak.sum(), pytest.approx(wrong[is_weak].mean()))
    assert second.rows == (rows.number > float(second.where.removeprefix("number is above "))).sum()


@pytest.fixture(params=[False, True], ids=["alike", "weighted"])
def scored(request):
    random = np.random.default_rng(0)
    group = random.integers(3, size=1500)
    logits = (random.normal(size=1500) + group / 2 - 0.5)[:, None] * [[0, 1]]
    truths = (random.random(1500) < probabilities(logits)[:, 1]).astype(int)
    weights = random.exponential(size=1500) if request.param else None
    return FeatureValues("g", group * 1.0, "category", tuple("abc")), logits, truths, weights


def test_group_figures_are_fairlearns(scored):
    fairlearn = pytest.importorskip("fairlearn.metrics")
    from sklearn.metrics import mean_absolute_error, zero_one_loss

    feature, logits, truths, weights = scored
    rates = fairlearn.selection_rate, fairlearn.true_positive_rate, fairlearn.false_positive_rate
    cases = [
        (YES_NO, logits, logits.argmax(1), dict(enumerate([*rates, zero_one_loss], 1))),
        (
            Quantity("y", 0, 0, 1),
            logits[:, 1:],
            logits[:, 1],
            {1: fairlearn.mean_prediction, 3: mean_absolute_error},
        ),
    ]
    for target, answers, guesses, peers in cases:
        measures = measures_of(target, outcomes(target, answers, truths))
        (own,) = compare_groups([feature], [], measures, weights)
        for at, metric in peers.items():
            given = {"y_true": truths, "y_pred": guesses, "sensitive_features": feature.values}
            more = None if weights is None else {"sample_weight": weights}
            theirs = fairlearn.MetricFrame(metrics=metric, sample_params=more, **given).by_group
            assert [g.estimates[at].value for g in own.groups] == pytest.approx(list(theirs))
        (finding,) = group_findings(own)
        assert finding.message.index("for 'c'") < finding.message.index("for 'a'")


def test_calibration_and_thresholds_are_scikit_learns(scored):
    _, logits, truths, weights = scored
    chances = probabilities(logits)
    bins = reliability.measure_calibration(YES_NO, chances, truths, None).bins
    happened, stated = calibration_curve(truths, chances[:, 1], n_bins=10, strategy="quantile")
    assert [own.stated for own in bins] == pytest.approx(stated)
    assert [own.happened.value for own in bins] == pytest.approx(happened)
    for own in reliability.tabulate_thresholds(YES_NO, chances, truths, logits.argmax(1), weights):
        theirs = confusion_matrix(truths, chances[:, 1] > own.value, sample_weight=weights)
        assert own[2:] == pytest.approx(theirs.T.ravel()[::-1])


@pytest.mark.parametrize("digits", [0, 9], ids=["tied", "distinct"])
def test_the_scores_of_a_ranking_are_scikit_learns(scored, digits):
    _, logits, truths, weights = scored
    ours = metrics(YES_NO, logits.round(digits), truths, False, weights)
    for name, peer in ("auc", roc_auc_score), ("average_precision", average_precision_score):
        theirs = peer(truths, logits[:, 1].round(digits), sample_weight=weights)
        assert ours[name] == pytest.approx(theirs, rel=1e-12)


def test_flipped_labels_are_the_suspects():
    truths = np.arange(1000) % 2
    seen = outcomes(
        YES_NO, 8.0 * np.eye(2)[truths], np.where(np.arange(1000) < 20, 1 - truths, truths)
    )
    assert sorted(find_suspects(seen).positions) == [*range(20)] and label_findings(
        find_suspects(seen), "y"
    )


def test_effects_and_pairs_are_those_of_the_function(tmp_path):
    from glassfold.review.validation.effects import partial_dependence

    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 3)), columns=[*"abc"])
    rows = rows.assign(y=rows.a * rows.b + 2 * rows.c)
    net = gf.graph(lambda x: x[[0]] * x[[1]] + 2 * x[[2]]).init(gf.Array(3))
    with notes():
        model = gf.import_model(net, rows, "y")
    task, examples = model._task, model._task.examples(rows)
    found = partial_dependence(task, model.net, examples, task.features(examples, rows), [*"cab"])
    (axis,), values = found.shapes[0].axes, found.shapes[0].values
    assert np.diff(values) == pytest.approx(2 * np.diff(axis.points), abs=1e-4)
    (pair,) = found.pairs
    a, b = (own.points - own.points.mean() for own in pair.shape.axes)
    assert pair.shape.name == "a × b" and pair.shape.values == pytest.approx(
        np.outer(a, b), abs=1e-4
    )


def test_without_rows_the_page_holds_none_and_the_file_is_read_once(tmp_path, monkeypatch):
    from glassfold.data.readers import tables

    rows = loans(400).assign(
        name=lambda t: [f"Canary{n}" for n in t.index], age=lambda t: t.age.astype(object)
    )
    rows.loc[::50, "age"] = "Canary in a number"
    rows.to_csv(file := tmp_path / "loans.csv", index=False)
    model, reads = trained(file, "default", id="name", net=gf.dense(8, "relu")), []
    monkeypatch.setattr(
        tables, "read_records", lambda p, f=tables.read_records: reads.append(p) or f(p)
    )
    inner = [f"{pay}" for pay in rows.pay.sort_values()[5:-5] if len(f"{pay}") == 7]
    for no_rows in (False, True):
        with notes():
            model.report(file, tmp_path / "r.html", no_rows=no_rows, protected="sex")
        page = (tmp_path / "r.html").read_text(encoding="utf-8")
        assert ("Canary" in page, "<b>Row " in page, "What is enough" in page) == (not no_rows,) * 3
        assert any(f"= {pay}<" in page or f">{pay}<" in page for pay in inner) != no_rows
        assert "The model reads this column" in page
    assert reads == [file, file]
    assert "glassfold train loans.csv --target default --net" in page and str(tmp_path) not in page
