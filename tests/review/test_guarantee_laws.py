"""On models that are small enough to enumerate, every answer is that of brute force by `predict`.

A model here is a trained one with new random weights, so that models of a kind share a program.
"""

import functools
import itertools
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from distances import distances
from samples import notes, trained
from scipy.special import logit
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    GradientBoostingRegressor,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import glassfold as gf
from glassfold.verification.guarantees import splitting

pytestmark = pytest.mark.law
VALUES = {
    "visits": list(range(7)),
    "age": [20, 21, 22, 23, 24, None],
    "colour": ["blue", "green", "red"],
    "member": ["no", "yes"],
}
GRID = pd.DataFrame(itertools.product(*VALUES.values()), columns=list(VALUES))
SHAPE = [len(own) for own in VALUES.values()]
KINDS = [
    ("additive", "two"),
    ("additive", "amount"),
    ("ensemble", "two"),
    ("mlp", "amount"),
    ("mlp", "three"),
    ("forest", "two"),
    ("forest", "three"),
    ("blend", "amount"),
    ("random forest", "two"),
]
# Without listing, as at an odd seed, two ensembles take minutes to compare.
SEEDS = {"additive": (0, 1), "ensemble": (0,), "mlp": (0, 1)}
SEEDS |= {"forest": (0,), "blend": (0,), "random forest": (0,)}
MODELS = pytest.mark.parametrize(
    ("net", "target", "seed"), [(*kind, seed) for kind in KINDS for seed in SEEDS[kind[0]]]
)


@functools.cache
def base(net, target):
    rows = GRID.sample(1500, replace=True, random_state=0, ignore_index=True)
    score = (rows.visits - 3) * np.where(rows.colour == "red", 1, -0.5) + (rows.member == "yes")
    score += (rows.age.fillna(26) - 22) * (rows.visits - 2) / 4
    ys = {"amount": score, "two": np.where(score > 0.5, "b", "a")}
    ys["three"] = np.array(list("abc"))[np.digitize(score, [-0.5, 1.5])]
    options = {"kind": "regression"} if target == "amount" else {"positive": "b"}
    options |= {"threshold": 0.4} if target == "two" else {}
    if net == "random forest":
        encoder = make_column_transformer((OneHotEncoder(), [2, 3]), remainder="passthrough")
        source = make_pipeline(
            encoder, RandomForestClassifier(6, max_depth=3, max_features=1, random_state=0)
        )
        with notes():
            data = rows.assign(y=ys[target])
            return gf.import_model(source.fit(rows, data.y), data, "y", **options)
    return trained(rows.assign(y=ys[target]), "y", net=net, epochs=8, **options)


def shaken(model, seed, size):
    random = np.random.default_rng(seed)

    def moved(leaf):
        with jax.enable_x64(leaf.dtype == float):
            return leaf * (1 + size * random.normal(size=leaf.shape).astype(leaf.dtype))

    return replace(model, net=jax.tree.map(moved, model.net))


def answers(model, rows):
    """The predictions; and the quantity, or each class's probability."""
    with notes():
        found = model.predict(pd.DataFrame(rows)).to_dict()
    measures = found.get("probabilities") or np.transpose([found["predictions"]])
    return np.array(found["predictions"]), np.array(measures)


def measure(model, rows):
    """The quantity, or the probability of "b"."""
    return answers(model, rows)[1][:, min(1, model.net.cod.size - 1)]


@pytest.fixture
def case(net, target, seed, monkeypatch):
    """With odd seeds next to nothing is listed, so that the bounds do the work."""
    if seed % 2:
        monkeypatch.setattr(splitting, "_WORK_OF_A_LIST", 0)
    model = shaken(base(net, target), seed, 0.4 if net != "random forest" else 0.01)
    return model, answers(model, GRID)[0].reshape(SHAPE), measure(model, GRID).reshape(SHAPE)


def narrowings(seed):
    """Conditions, each with the part of the grid that it keeps."""
    random = np.random.default_rng(seed)
    for _ in range(3):
        least, colour = random.integers(6), random.integers(3)
        where = [f"visits>={least}", f"visits<{least + 3}", f"colour={VALUES['colour'][colour]}"]
        yield [*where, "age<=22"], np.s_[least : least + 3, :3, colour : colour + 1]
    yield None, np.s_[:]


def verdict(holds):
    return "proved" if holds else "refuted"


def differing(pair):
    return [name for name in VALUES if pair[0][name] != pair[1][name]]


@MODELS
def test_order_is_as_brute_force_has_it(case, seed):
    model, _, measures = case
    for (where, part), (axis, column) in itertools.product(
        narrowings(seed), [(0, "visits"), (1, "age"), (3, "member")]
    ):
        own = measures[part][:, :5] if column == "age" else measures[part]
        for way, sign in ("increasing", 1), ("decreasing", -1):
            found = model.verify(**{way: column}, where=where)
            falls = -(sign * np.diff(own, axis=axis)).min()
            if abs(falls) > 1e-6:  # a probability that is next to 0 or 1 shows no order
                assert found.verdict == verdict(falls < 0), (where, column, way)
            if found.verdict == "refuted":
                lower, higher = pair = found.counterexample_pair
                assert differing(pair) == [column]
                assert lower[column] < higher[column]
                first, second = measure(model, pair)
                assert sign * (first - second) == pytest.approx(found.breach, abs=1e-5)


@MODELS
def test_ranges_and_decisions_are_as_brute_force_has_them(case, seed, target):
    model, said, measures = case
    for where, part in narrowings(seed):
        low, high = measures[part].min(), measures[part].max()
        margin = 1e-4 * (1 if target != "amount" else np.ptp(measures))
        outer = (low - margin, high + margin if target == "amount" else min(high + margin, 1))
        found = model.verify(range=outer, where=where)
        assert found.verdict == "proved"
        assert found.proved_range[0] <= low + 1e-7
        assert found.proved_range[1] >= high - 1e-7
        assert low - 1e-5 <= found.found_range[0] <= found.found_range[1] <= high + 1e-5
        if high - low > 2 * margin:
            found = model.verify(range=(low + margin, None), where=where)
            assert found.verdict == "refuted"
            assert measure(model, [found.counterexample]) < low + margin
        for label in () if target == "amount" else "ab":
            found = model.verify(always=label, where=where)
            assert found.verdict == verdict(np.all(said[part] == label))
            assert not found.counterexample or answers(model, [found.counterexample])[0] != label


@MODELS
def test_a_column_s_effect_is_as_brute_force_has_it(case, seed, target):
    model, said, _ = case
    every = answers(model, GRID)[1].reshape(*SHAPE, -1)
    for (where, part), axis in itertools.product([*narrowings(seed)][2:], (1, 3)):
        column, effect = [*VALUES][axis], np.ptp(every[part], axis=axis).max()
        for factor in (0.98, 1.02) if effect > 1e-3 else ():
            found = model.verify(ignores=column, within=factor * effect, where=where)
            assert found.verdict == verdict(factor > 1)
            assert found.found_difference - 1e-5 <= effect <= found.proved_difference + 1e-6
        if target != "amount":
            found = model.verify(ignores=column, where=where)
            assert found.verdict == verdict(np.all(said[part] == said[part].take([0], axis)))
            if found.verdict == "refuted":
                assert differing(found.counterexample_pair) == [column]
                assert len(set(answers(model, found.counterexample_pair)[0])) == 2


@MODELS
def test_each_row_s_verdict_is_as_brute_force_has_it(case, target):
    model, said, measures = case
    with notes():
        found = model.verify(GRID, increasing="visits")
    falls = np.broadcast_to(-np.diff(measures, axis=0).min(0), SHAPE).ravel()
    is_clear = abs(falls) > 1e-6
    assert (found.to_frame().verdict == "proved")[is_clear].tolist() == (falls < 0)[
        is_clear
    ].tolist()
    within = None if target != "amount" else float(np.median(np.ptp(measures, axis=2))) + 1e-4
    found = model.verify(GRID, ignores="colour", within=within)
    holds = np.ptp(measures, axis=2) <= within if within else (said == said[:, :, :1]).all(2)
    assert [row["verdict"] for row in found.rows] == [
        *map(verdict, np.broadcast_to(holds[:, :, None], SHAPE).ravel())
    ]


@MODELS
def test_agreement_is_as_brute_force_has_it(case, seed, net, target):
    model, said, _ = case
    unlike = base("mlp" if net != "mlp" else "additive", target) if target != "three" else None
    for other in filter(None, [shaken(model, seed + 9, 0.01), unlike]):
        theirs, measures = answers(other, GRID)
        gap = abs(measures - answers(model, GRID)[1]).max()
        for factor in 0.98, 1.02:
            found = model.verify(agrees_with=other, within=factor * gap)
            assert found.verdict == verdict(factor > 1)
            assert found.found_difference - 1e-5 <= gap <= found.proved_difference + 1e-6
        if target != "amount":
            assert model.verify(agrees_with=other).verdict == verdict(
                (theirs == said.ravel()).all()
            )


@MODELS
def test_a_sufficient_reason_is_sufficient_and_minimal(case, seed, target):
    model, said, measures = case
    within = None if target != "amount" else np.ptp(measures) / 4

    def is_sufficient(at, names):
        part = tuple(
            i if name in names else slice(None) for i, name in zip(at, VALUES, strict=True)
        )
        if within is None:
            return np.all(said[part] == said[at])
        return np.all(abs(measures[part] - measures[at]) <= within)

    for row in np.random.default_rng(seed).integers(len(GRID), size=5):
        found = model.explain(GRID, row=row + 1, sufficient=True, within=within, timeout=120)
        at, kept = np.unravel_index(row, SHAPE), set(found.sufficient)
        assert is_sufficient(at, kept)
        assert found.minimal
        assert not any(is_sufficient(at, kept - {name}) for name in kept)


def reaching(model, target, position, to, margin):
    """Which rows of the grid get the wanted prediction, with a margin to spare."""
    said, measures = answers(model, GRID)
    with np.errstate(divide="ignore"):
        if isinstance(to, tuple):
            scale = np.asarray if target == "amount" else logit
            (low, high), scores = scale(to), scale(measures[:, int(target != "amount")])
            return (low + margin <= scores) & (scores <= high - margin)
        if not margin:
            return said == to if to else said != said[position]
        scores = np.log(measures / ([0.6, 0.4] if target == "two" else 1))
    label = "abc".index(to or said[position])
    leads = scores[:, label] - np.delete(scores, label, axis=1).max(1)
    return leads >= margin if to else leads <= -margin


@MODELS
def test_a_counterfactual_is_the_nearest_that_brute_force_finds(case, seed, target):
    (model, _, measures), random = case, np.random.default_rng(seed)
    for turn, position in enumerate(random.integers(len(GRID), size=8)):
        row, is_allowed = GRID.iloc[position], np.ones(len(GRID), bool)
        options, to, margin = {"max_changes": [None, 1, 2][turn % 3]}, None, 0.1
        if target == "amount" or turn == 1:
            to = tuple(np.sort(random.uniform(measures.min(), measures.max(), 2)))
            margin = options["margin"] = np.ptp(to) / 10
        elif turn % 4 == 3:
            to = "b"
        if turn % 2 == 0:
            options |= {"fixed": "colour", "only_up": ["visits"], "where": "age!=missing"}
            is_allowed = (
                (GRID.colour == row.colour) & (GRID.visits >= row.visits) & GRID.age.notna()
            )
        found = model.explain(
            GRID, row=position + 1, counterfactual=True, to=to, timeout=120, **options
        )
        gaps, changes = distances(found, row, GRID)
        is_allowed &= changes <= (options["max_changes"] or 4)
        reaches, clears = (
            is_allowed & reaching(model, target, position, to, m) for m in (0, margin)
        )
        clears &= GRID.age.notna() | pd.isna(row.age)
        if clears.any() and not reaches[position]:
            reaches = clears
        assert found.margin == (margin if reaches is clears else 0)
        least = gaps[reaches].min(initial=np.inf)
        assert found.least_distance == pytest.approx(least), (position, options)
        assert found.impossible == (found.counterfactual is None) == np.isinf(least)
        if found.counterfactual is not None:
            cells = [own.index(found.counterfactual[name]) for name, own in VALUES.items()]
            assert reaches[at := np.ravel_multi_index(cells, SHAPE)]
            assert found.distance == pytest.approx(least) == gaps[at]


@functools.cache
def on_a_plane(net):
    """Its numbers lie far from 0, where float32 is coarse beside a bin."""
    random = np.random.default_rng(0)
    east, north = random.uniform(-1, 1, (2, 1500))
    rows = pd.DataFrame({"east": east - 120, "north": 1000 * north, "y": np.sin(5 * east * north)})
    return trained(rows, "y", net=net, epochs=8)


@pytest.mark.parametrize("net", ["additive", "mlp"])
@pytest.mark.parametrize("seed", range(2))
def test_on_a_continuum_no_point_of_a_fine_grid_passes_a_proved_bound(net, seed):
    model = shaken(on_a_plane(net), seed, 0.2)
    ends = [column.range for column in model._task.columns]
    east, north = np.meshgrid(*(np.linspace(*own, 300) for own in ends), indexing="ij")
    grid = pd.DataFrame({"east": east.ravel(), "north": north.ravel()})
    ys = measure(model, grid).reshape(300, 300)
    low, high = model.verify(range=":").proved_range
    assert low <= ys.min() <= ys.max() <= high
    assert np.ptp(ys, axis=1).max() <= model.verify(ignores="north").proved_difference
    for at in np.random.default_rng(seed).integers(len(grid), size=4):
        goal = float(np.quantile(ys, 0.98))
        found = model.explain(grid.iloc[[at]], row=1, counterfactual=True, to=(goal, None))
        row, values = grid.iloc[at], []
        for name, (low, high) in zip(grid, ends, strict=True):
            counts = np.arange(np.ceil(low / (step := found.steps[name])), high / step)
            values.append([row[name], *(counts * step).round(9)])
        tried = pd.DataFrame(itertools.product(*values), columns=list(grid))
        least = distances(found, row, tried)[0][measure(model, tried) >= goal + found.margin].min()
        assert found.least_distance == pytest.approx(least) == found.distance
        assert measure(model, [found.counterfactual]) >= goal + found.margin > goal


@MODELS
def test_a_claim_near_a_row_is_the_same_claim_over_that_rows_region(case, seed, target):
    model, random = case[0], np.random.default_rng(seed)
    for _ in range(6):
        row = GRID.dropna().sample(1, random_state=random).assign(visits=random.integers(2, 5))
        (cells,), ((prediction,), _) = row.to_dict("records"), answers(model, row)
        steps, visits = int(random.integers(1, 3)), cells["visits"]
        where = [f"visits>={visits - steps}", f"visits<={visits + steps}"]
        where += [f"age={cells['age']:g}", f"member={cells['member']}"]
        near = {"vary": {"visits": steps, "colour": "any"}}
        if target == "amount":
            within = np.ptp(case[2]) * random.choice([0.02, 0.2, 0.8])
            claim = {"range": (prediction - within, prediction + within)}
            near["within"] = within
        else:
            claim = {"always": prediction}
        verdicts = model.verify(row, **near).verdict, model.verify(where=where, **claim).verdict
        assert verdicts in [("proved", "proved"), ("refuted", "refuted")], (cells, steps)


@pytest.mark.parametrize("is_first", [False, True])
def test_a_network_is_compared_with_trees_that_read_its_flag_as_a_number(is_first):
    rows = GRID.dropna().sample(600, replace=True, random_state=0, ignore_index=True)
    rows = rows[["visits"]].assign(flag=1 * (rows.member == "yes"), half=rows.visits / 10)
    data = rows.assign(y=rows.visits * (0.5 + rows.flag))
    with notes():
        trees = gf.import_model(GradientBoostingRegressor().fit(rows, data.y), data, "y")
    one, other = [trained(data, "y", net="mlp", epochs=3), trees][:: -1 if is_first else 1]
    gap = abs(measure(one, rows) - measure(other, rows)).max()
    for factor in 0.98, 1.02:
        found = one.verify(rows, agrees_with=other, within=factor * gap)
        assert found.verdict == verdict(factor > 1)
    found = one.verify(agrees_with=other, within=0.98 * gap, timeout=2)
    assert found.proved_difference >= found.found_difference >= 0.98 * gap
    rows = [found.counterexample]
    assert abs(measure(one, rows) - measure(other, rows)) > 0.98 * gap


def test_near_its_rows_a_forest_with_blanks_decides_every_one():
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.uniform(0, 9, (400, 2)), columns=["a", "b"])
    data = rows.assign(a=rows.a.where(rows.b > 2), y=np.sin(rows.a * rows.b) > 0)
    source = HistGradientBoostingClassifier(max_iter=40).fit(data[["a", "b"]], data.y)
    with notes():
        found = gf.import_model(source, data, "y").verify(data[:60], vary={"b": 0.2}, timeout=20)
    steps = np.linspace(-0.2, 0.2, 401)
    moved = data[:60].loc[np.repeat(range(60), 401), ["a", "b"]]
    said = source.predict(moved.assign(b=moved.b + np.tile(steps, 60))).reshape(60, -1)
    assert [row["verdict"] for row in found.rows] == [verdict(len({*each}) == 1) for each in said]


def test_a_forest_s_counterfactual_keeps_to_the_domain():
    random, count = np.random.default_rng(0), 500
    values = {"a": [*range(11), np.nan], "b": range(21), "c": range(15), "when": [16e17, 17e17]}
    rows = pd.DataFrame({name: random.choice(each, count) for name, each in values.items()})
    data = rows.assign(y=(rows.a.fillna(12) + rows.b + rows.c > 26) ^ (rows.when > 165e16))
    source = RandomForestClassifier(5, max_depth=7, random_state=0).fit(rows, data.y)
    with notes():
        model = gf.import_model(source, data, "y")
    grid = pd.DataFrame(itertools.product(*values.values()), columns=list(values))
    grid = grid[(grid.b != 7) & (grid.when == 16e17)]
    for a, c in itertools.product((-15, 3), (2, 9, 14)):
        row = pd.DataFrame([{"a": a, "b": 7, "c": c, "when": 16e17}])
        with notes():
            found = model.explain(
                row, row=1, counterfactual=True, where=["b!=7", "a!=-15"], fixed="when", margin=0
            )
        reaches = (source.predict(grid) != source.predict(row)) & grid.a.notna()
        least = distances(found, row.iloc[0], grid)[0][reaches].min()
        assert found.counterfactual["b"] != 7
        assert found.least_distance == pytest.approx(least) == found.distance
