"""Certificates about forests: the checker's bounds against brute force, proofs from the verifier's
own cuts, and forests that other libraries made."""

import numpy as np
import pandas as pd
import pytest
from samples import notes
from sklearn.decomposition import PCA
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tampering import Opened, reason

import glassfold as gf
from glassfold.core.recursion import nodes
from glassfold.verification.certificates import search
from glassfold_check.kernel.curves import CURVES
from glassfold_check.kernel.intervals import Box
from glassfold_check.kernel.trees import UNBOUNDED, start
from glassfold_check.reading import read_model
from glassfold_check.tables.claims import cases_of
from glassfold_check.tables.forests import Leaves
from glassfold_check.tables.statements import Statement


def table(rows=600, classes=2):
    random = np.random.default_rng(0)
    xs = pd.DataFrame(random.integers(0, 150, (rows, 6)).astype(float), columns=[*"abcdef"])
    score = (
        xs.a + 60 * np.sin(xs.b / 20) + xs.c * xs.d / 200 - xs.e / 3 + random.normal(0, 25, rows)
    )
    xs.loc[::9, "b"] = np.nan
    return xs, pd.qcut(score, classes, labels=False)


def imported(source, xs, ys, path):
    with notes():
        model = gf.import_model(source.fit(xs, ys), xs.assign(y=ys), "y")
    model.save(path)
    return gf.Model.load(path)


@pytest.fixture(scope="module")
def boosted(tmp_path_factory):
    path, (xs, ys) = tmp_path_factory.mktemp("forests") / "m.gf", table()
    source = HistGradientBoostingClassifier(max_iter=60, max_leaf_nodes=16, min_samples_leaf=5)
    return imported(source, xs, ys, path), path, xs


def certified(ask, model, path, *given, **options):
    """Return an answer, and its certificate, which must be whole and valid."""
    with notes():
        answer = getattr(model, ask)(*given, certificate=path, **options)
    assert answer.certificate == {"file": str(path), "left_out": []}
    assert (checked := model.check(path)), checked
    return answer, Opened.of(path.read_bytes())


@pytest.mark.parametrize("kind", ["sufficient", "counterfactual", "range"])
def test_the_verifiers_own_cuts_leave_nothing_to_search_for(boosted, kind, tmp_path, monkeypatch):
    (model, _, xs), cuts = boosted, 0
    monkeypatch.delattr(search, "choose_splits")
    for row in range(1, 2 if kind == "range" else 5):
        asked = (
            ("verify", {"range": ":"})
            if kind == "range"
            else ("explain", {"data": xs, "row": row, kind: True})
        )
        _, opened = certified(asked[0], model, tmp_path / "c.cert", **asked[1])
        cuts += np.count_nonzero(opened.arrays.get("0.0.tightens") == UNBOUNDED)
    assert cuts > 10


def test_merged_trees_bound_every_row_within_the_distance_and_no_merge_is_unsound(
    boosted, tmp_path
):
    (model, path, xs), random = boosted, np.random.default_rng(0)
    answer, opened = certified(
        "explain", model, tmp_path / "c.cert", xs, row=2, counterfactual=True
    )
    given, arrays = opened.header["statements"][0], {k[2:]: x for k, x in opened.arrays.items()}
    given["claim"]["least"], file = 3 * answer.distance, read_model(path.read_bytes())
    assert "does not hold" in reason(path, opened.content)
    shuffled = np.column_stack(
        [arrays["merges"][:, 0], random.permutation(60)[arrays["merges"][:, 1:]]]
    )
    for merges in arrays["merges"], shuffled:
        statement = Statement(given, arrays | {"merges": merges[merges[:, 0] < 1]}, [file])
        graph = next(cases_of(statement)).graph
        (forest,) = (node for node in graph.nodes if isinstance(node, Leaves))
        assert len(forest.firsts) < 50
        points = np.where(
            random.random((300, 6)) < 0.3, random.integers(0, 150, (300, 6)), statement.rows
        )
        points = graph.domain.narrowed(Box(points, points)).upper
        spent = sum(term(points[:, k]) for k, term in statement.distance.items())
        points = points[(spent <= given["claim"]["least"]) & np.isfinite(points).all(1)]
        assert len(points) > 100
        parts = start(graph, Box(points, points), np.arange(len(points)))
        ends = forest.image([], parts).box
        rows = pd.DataFrame(np.where(points > 1e9, np.nan, points), columns=xs.columns)
        with notes():
            chances = model.predict(rows).to_frame()["p(1)"].to_numpy()
        np.testing.assert_allclose(
            [ends.lower[:, -1], ends.upper[:, -1]], [np.log(chances / (1 - chances))] * 2, atol=1e-4
        )


def test_trees_of_several_words_and_several_outputs(tmp_path):
    xs, ys = table(classes=3)
    source = RandomForestClassifier(4, max_leaf_nodes=90, random_state=0)
    model = imported(source, xs, ys, tmp_path / "m.gf")
    for kind in "sufficient", "counterfactual":
        certified("explain", model, tmp_path / "c.cert", xs, row=2, **{kind: True})


def test_a_forest_whose_sum_is_a_logarithm(tmp_path):
    xs, _ = table()
    source = HistGradientBoostingRegressor(loss="poisson", max_iter=8, monotonic_cst={"a": 1})
    model = imported(source, xs, xs.a + xs.c / 10, tmp_path / "m.gf")
    for claim in {"increasing": "a"}, {"range": ":100", "where": "a<=40"}:
        assert certified("verify", model, tmp_path / "c.cert", **claim)[0].verdict == "proved"


@pytest.mark.parametrize("name", ["exp", "log", "square"])
def test_a_convex_or_concave_curve_lies_between_its_lines(name):
    random, curve = np.random.default_rng(0), CURVES[name]
    ends = np.sort(10 ** random.uniform(-3, 1, (2, 200)) - 2 * (name != "log"), axis=0)
    xs, slopes = (
        np.linspace(*ends, 2000),
        curve.slope(random.uniform(*ends)) * random.normal(1, 0.7, 200),
    )
    with np.errstate(all="ignore"):
        (offsets,), steepness = curve.offsets(Box(*ends), [slopes]), curve.slopes(Box(*ends))
    for box, ys in (offsets, curve.value(xs) - slopes * xs), (steepness, curve.slope(xs)):
        assert np.all((box.lower <= ys) & (ys <= box.upper))
        assert np.all(box.upper - box.lower <= 1.1 * np.ptp(ys, axis=0) + 1e-9)


def test_a_forest_behind_layers_that_compute(tmp_path):
    xs, ys = table()
    source = make_pipeline(
        StandardScaler(), PCA(2), GradientBoostingClassifier(n_estimators=3, max_depth=2)
    )
    model = imported(source, xs := xs[["a", "c", "e"]], ys, tmp_path / "m.gf")
    answer, _ = certified("verify", model, tmp_path / "c.cert", xs[:20], vary={"a": 10})
    assert answer.counts["proved"] and answer.counts["refuted"]


def test_catboost_with_statistics_of_two_categories_together(tmp_path):
    catboost, random = pytest.importorskip("catboost"), np.random.default_rng(0)
    xs = pd.DataFrame({name: random.choice([*"pqrs"], 400) for name in "uv"}).assign(
        x=random.integers(0, 20, 400)
    )
    ys = ((xs.u == xs.v) | (xs.x > 15)).astype(int)
    options = {
        "cat_features": ["u", "v"],
        "verbose": 0,
        "allow_writing_files": False,
        "thread_count": 1,
        "max_ctr_complexity": 2,
    }
    model = imported(catboost.CatBoostClassifier(30, 0.3, 3, **options), xs, ys, tmp_path / "m.gf")
    assert sum(node.kind == "forest" for _, node in nodes(model.net)) > 1
    for claim, verdict in (
        ({"always": 1, "where": "x>=18"}, "proved"),
        ({"ignores": "u"}, "refuted"),
    ):
        assert certified("verify", model, tmp_path / "c.cert", **claim)[0].verdict == verdict
    certified("verify", model, tmp_path / "c.cert", ignores="u", where="x>=18")
    certified("verify", model, tmp_path / "c.cert", increasing="x", where=["x>=15", "x<=16"])
    for kind in "sufficient", "counterfactual":
        certified("explain", model, tmp_path / "c.cert", xs, row=2, **{kind: True})
