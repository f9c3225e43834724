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
from sklearn.tree import DecisionTreeRegressor
from tampering import Opened, reason

import glassfold as gf
from glassfold.core.recursion import nodes
from glassfold.verification.certificates import search
from glassfold.verification.clock import Clock
from glassfold.verification.guarantees import abduction, splitting
from glassfold_check.kernel.curves import CURVES
from glassfold_check.kernel.domains import MISSING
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


def random_forest(seed, path):
    """Import a boosted forest of a random shape. By turns it has 2 classes, 3, or a quantity."""
    random, (xs, ys) = np.random.default_rng(seed), table(classes=(2, 3, 30)[seed % 3])
    xs = xs.assign(c=xs.c / 7, f=pd.Categorical(random.choice([*"pqrstuv"], len(xs))))
    kind = HistGradientBoostingRegressor if seed % 3 == 2 else HistGradientBoostingClassifier
    source = kind(
        max_iter=int(random.integers(15, 30)),
        max_leaf_nodes=(8, 24, 70, 12)[seed % 4],
        min_samples_leaf=3,
        max_features=0.6,
        random_state=seed,
    )
    return imported(source, xs, ys, path), xs


@pytest.mark.parametrize("seed", range(4))
def test_the_verifiers_own_cuts_leave_nothing_to_search_for(seed, tmp_path, monkeypatch):
    (model, xs), path, cuts = random_forest(seed, tmp_path / "m.gf"), tmp_path / "c.cert", 0
    monkeypatch.delattr(search, "choose_splits")
    monkeypatch.setattr(splitting, "_WORK_OF_A_LIST", 0)  # or a small region is listed, not cut
    near, goal = ({"within": 6}, {"to": "20:"}) if seed % 3 == 2 else ({}, {})
    questions = [("explain", {"data": xs, "row": i, "sufficient": True} | near) for i in (2, 4, 5)]
    if seed % 3 != 1:  # of three classes, the verifier merges trees that the checker keeps apart
        questions.append(("verify", {"range": ":", "where": ["a<=60", "d>=70"]}))
        questions.append(("explain", {"data": xs, "row": 3, "counterfactual": True} | goal))
    for ask, options in questions:
        _, opened = certified(ask, model, path, **options)
        assert not any(len(x) for name, x in opened.arrays.items() if name.endswith("hints"))
        cuts += sum(sum(x == UNBOUNDED) for name, x in opened.arrays.items() if "tightens" in name)
    assert cuts


def test_a_proof_that_was_set_aside_keeps_its_cuts(boosted, tmp_path, monkeypatch):
    (model, _, xs), decide = boosted, abduction._Questions.decide

    def with_a_break(self, free, seconds):
        decide(self, free, 1e-9)
        splitting.search_tree(self._start(free), 0)
        return decide(self, free, seconds)

    monkeypatch.setattr(abduction._Questions, "decide", with_a_break)
    monkeypatch.delattr(search, "choose_splits")
    _, opened = certified("explain", model, tmp_path / "c.cert", xs, row=2, sufficient=True)
    assert np.any(opened.arrays["0.0.tightens"] == UNBOUNDED)


@pytest.mark.parametrize("leaves", [16, 32, 64, 150])
def test_a_trees_interval_is_its_range_in_the_box(leaves, tmp_path):
    random, (xs, ys) = np.random.default_rng(leaves), table(classes=30)
    xs, source = xs[["a", "b"]], DecisionTreeRegressor(max_leaf_nodes=leaves, random_state=0)
    imported(source, xs, ys + random.random(len(ys)), tmp_path / "m.gf")
    column = {"spans": [[0.0, 149.0]], "step": 1.0, "missing": False}
    given = {"verdict": "proved", "region": {"a": column, "b": column | {"missing": True}}}
    given["claim"] = {"kind": "range", "output": None, "low": 0, "high": None}
    statement = Statement(given, {}, [read_model((tmp_path / "m.gf").read_bytes())])
    grid = pd.MultiIndex.from_product([range(150), [*range(150), np.nan]], names=["a", "b"])
    every = source.predict(grid.to_frame(index=False)).reshape(150, 151)
    ends = np.sort(random.integers(0, [150, 151], (2, 200, 2)), axis=0)
    ends[1, ::3, 1] = 150
    case = next(cases_of(statement))
    parts = start(case.graph, Box(*np.where(ends == 150, MISSING, ends)), np.arange(200))
    parts.forward()
    boxes = [every[a : last + 1, b : top + 1] for (a, b), (last, top) in ends.swapaxes(0, 1)]
    found = parts.box[:, case.ids[0]].mapped(lambda end: end + statement.target.origin)
    expected = [[box.min() for box in boxes], [box.max() for box in boxes]]
    np.testing.assert_allclose([found.lower, found.upper], expected, rtol=1e-5)


@pytest.mark.parametrize("ends", [":0.5", "0.5:"])
def test_a_limit_of_one_half_is_built_with_room_for_the_softmax(ends, tmp_path):
    xs, ys = table(200)
    model = imported(HistGradientBoostingClassifier(max_iter=5), xs, ys, tmp_path / "m.gf")
    claims = [{"name": "half", "range": ends, "where": ["e>=100"]}]
    with notes():
        repaired = model.repair(xs.assign(y=ys), claims=claims)
    assert certified("verify", repaired, tmp_path / "c.cert")[0].verdict == "proved"


def test_a_search_soon_gives_up_where_an_input_meets_the_case(boosted):
    model, path, _ = boosted
    (draft,) = model.verify(range="0:1", timeout=1)._drafts
    statement = Statement(draft.claiming({"low": 0.99}).given, {}, [read_model(path.read_bytes())])
    found = search.find_tree(next(cases_of(statement)), Clock(60))
    assert not found.is_closed.any()
    assert len(found.tree.kinds) < 300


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
