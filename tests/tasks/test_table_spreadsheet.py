"""An additive model's predictions can be worked out from its CSV alone."""

import csv
import functools
from pathlib import Path

import numpy as np
import pandas as pd
import pipelines
import pytest
from by_hand import Sheet
from samples import notes, trained
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import Binarizer, KBinsDiscretizer, PolynomialFeatures, StandardScaler

import glassfold as gf
from glassfold.cli import main
from glassfold.model.bare import bare_model

RELEASED = Path(__file__).parents[1] / "released"
FORMULA, HOMES = "=1+1", ["own", "@rent", 'a, "b"', "Zürich"]
pytestmark = pytest.mark.filterwarnings("ignore::glassfold.GlassfoldWarning")


def applicants(rows, seed=0):
    random = np.random.default_rng(seed)
    income, debt = random.uniform(0, 10, (2, rows)).round(2)
    home = random.choice([*HOMES, ""], rows)
    when = np.datetime64("2021-01-01T00") + random.integers(20_000, size=rows)
    has_age = random.random(rows) < 0.7
    score = income / 2 - debt / 3 + 3 * np.sin(debt) * (home == "own") + income * (debt > 5) / 2
    score += 4 * has_age * (debt > 3) + random.normal(0, 0.3, rows)
    table = {"income": income, FORMULA: debt, "home": home}
    table["meter"] = 1e9 + random.integers(500, size=rows) / 4
    table["age"] = np.where(has_age, random.integers(18, 80, rows), np.nan)
    table["seen"] = np.where(random.random(rows) < 0.9, when.astype("M8[s]").astype(str), "")
    return pd.DataFrame(table | {"score": score})


def awkward():
    """Ordinary rows, and then each column blank, unseen or far out of range."""
    rows = applicants(60, 1).drop(columns="score")
    odd = [(name, x) for name in rows.select_dtypes("number") for x in (np.nan, -1e20, 0, 1e20)]
    odd += [("home", x) for x in ("tent", "", " OWN ", "cave")]
    odd += [("seen", x) for x in ("", "1950-03-04T05:06:07", "2090-12-31T23:59:59")]
    return pd.concat([rows, *(rows[:8].assign(**{k: x}) for k, x in odd)], ignore_index=True)


def training_rows(kind):
    data = applicants(1200)
    data.loc[7, "home"] = "cave"
    if kind == "two classes":
        return data.assign(score=np.where(data.score > data.score.median(), "-good", "bad"))
    classes = pd.qcut(data.score, 3, ["+a", "b", "c"]).astype(str)
    return data.assign(score=data.score + 1e6 if kind == "quantity" else classes)


@functools.cache
def model_of(kind):
    two = {"pairs": 4, "increasing": "income", "positive": "-good", "costs": (1, 3)}
    options = {"quantity": {"pairs": 0}, "two classes": two}.get(kind, {"net": "additive"})
    return trained(training_rows(kind), "score", epochs=8, **options)


def assert_sheet_predicts(model, rows, folder, within):
    model.tabulate(folder / "shapes.csv")
    ours, theirs = Sheet(folder / "shapes.csv").predict(rows), model.predict(rows).to_frame()
    if len(ours.columns) > 1:
        assert list(ours.pop("prediction")) == list(theirs["prediction"].astype(str))
    assert np.ptp(ours.to_numpy()) > 100 * within
    np.testing.assert_allclose(ours, theirs[ours.columns], rtol=0, atol=within)


@pytest.mark.parametrize("kind", ["quantity", "two classes", "three classes"])
def test_the_table_alone_gives_what_predict_gives(kind, tmp_path):
    assert_sheet_predicts(model_of(kind), awkward(), tmp_path, 1e-5)


@pytest.mark.parametrize("release", ["format-2", "format-3"])
def test_so_does_that_of_a_stored_model(release, tmp_path):
    stored = RELEASED / release / "options" / "table-additive.gf"
    rows = pd.read_csv(stored.with_suffix(".csv"))
    assert_sheet_predicts(gf.Model.load(stored), rows, tmp_path, 1e-5)


LIMITS = {
    "two classes": [
        {"name": "=poor", "always": "bad", "where": ["income<2.3", "home=own"]},
        {"name": "old", "range": "0.3:0.6", "where": ["age>60", "income>=2.3"]},
        {"name": "blind", "ignores": "meter"},
    ],
    "quantity": [
        {"name": "all", "range": ":1000009"},
        {"name": "late", "range": "1000004:", "where": "seen>=2022-06-01T07:00:00"},
        {"name": "low", "range": "1000003:", "where": ["meter<=1000000040.25", "home!=own"]},
    ],
}


@functools.cache
def repaired(kind):
    return model_of(kind).repair(training_rows(kind), claims=LIMITS[kind])


@pytest.mark.parametrize("kind", LIMITS)
def test_the_table_has_the_floors_and_caps_of_claims(kind, tmp_path):
    edges = [("income", 2.3), ("income", 2.29), ("age", 60), ("age", 61), ("meter", 1e9 + 40.25)]
    edges += [
        ("meter", 1e9 + 40.5),
        ("seen", "2022-06-01T07:00:00"),
        ("seen", "2022-06-01T06:59:00"),
    ]
    rows = pd.concat([awkward(), *(awkward()[:30].assign(**{k: x}) for k, x in edges)])
    assert_sheet_predicts(repaired(kind), rows, tmp_path, 1e-5)
    acting = set(repaired(kind).tabulate().query("row in ('floor', 'cap')").note)
    assert acting == {claim["name"] for claim in LIMITS[kind]} - {"blind"}


def test_the_shapes_of_a_model_with_claims_are_drawn_and_said_not_to_be_all():
    before, after = model_of("quantity"), repaired("quantity")
    said = "\nClaims then act on the sum: 'all', 'late', 'low'."
    assert after.draw().text == before.draw().text + said and said.strip() in after.show()
    assert "Before the claims act" in after.draw().svg


def test_a_claim_that_no_table_can_hold_is_named():
    claims = [{"name": "Age hardly matters", "ignores": "age", "within": 0.5}]
    model = model_of("quantity").repair(training_rows("quantity"), claims=claims)
    with pytest.raises(gf.GlassfoldError, match="since the claim 'Age hardly matters' changes"):
        model.tabulate()


def pairs_in(model):
    return set(model.tabulate().query("row == 'pair'").column)


def test_pairs_is_the_most_pairs_with_or_without_a_monotone_column():
    assert pairs_in(model_of("quantity")) == set() and "×" not in model_of("quantity").show()
    some = pairs_in(model_of("two classes"))
    assert {f"income × {FORMULA}", f"{FORMULA} × home"} <= some and len(some) <= 4
    assert len(pairs_in(model_of("three classes"))) > 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pairs": 0, "net": "blend"}, "Only the additive network has pairs"),
        ({"pairs": 3, "net": "mlp"}, "Give --net additive, or leave out --pairs"),
        ({"pairs": -1}, "pairs must be a whole number of at least 0"),
        ({"pairs": 1.5}, "pairs must be a whole number"),
        ({"pairs": 0, "text": "home"}, "pairs does not apply to the text task"),
    ],
)
def test_a_wrong_use_of_pairs_is_refused(options, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        gf.train(applicants(30), "score", **options)


def test_a_pair_is_listed_only_at_its_corners():
    table = model_of("two classes").tabulate()
    of_income = table[table.column == f"income × {FORMULA}"]
    assert of_income["first position"].max() <= 10 < sum(table.column == "income") / 2


@pytest.mark.parametrize("kind", ["two classes", "three classes"])
def test_no_cell_is_a_formula_and_no_rare_value_is_named(kind, tmp_path):
    model_of(kind).tabulate(path := tmp_path / "shapes.csv")
    with path.open(encoding="utf-8", newline="") as file:
        cells = pd.Series([cell for row in csv.reader(file) for cell in row])
    texts = set(cells[pd.to_numeric(cells, "coerce").isna()])
    assert {f"'{FORMULA}", "'@rent", *HOMES[2:]} <= texts and "cave" not in texts
    assert not any(text.startswith(("=", "+", "-", "@")) for text in texts)


def bins():
    return KBinsDiscretizer(5, encode="onehot-dense", strategy="uniform")


@pytest.mark.parametrize(
    ("target", "step", "last"),
    [
        ("bad", StandardScaler(), LogisticRegression()),
        ("grade", bins(), LogisticRegression()),
        ("bad", bins(), LogisticRegression()),
        ("loss", make_union(StandardScaler(), Binarizer(threshold=0.3)), Ridge()),
        ("bad", StandardScaler(), HistGradientBoostingClassifier(max_iter=9, max_depth=1)),
    ],
    ids=["linear", "scorecard of three", "scorecard", "lines and steps", "stumps"],
)
def test_an_imported_additive_model_is_tabulated_at_each_cut_too(target, step, last, tmp_path):
    model = pipelines.imported(
        make_pipeline(pipelines.prepared(step, sparse_threshold=0), last), target
    )
    rows = pipelines.awkward_rows(model, -np.inf)
    # A spreadsheet has 15 digits, so it holds no number that is one float past a round one.
    rows[pipelines.NUMBERS] = rows[pipelines.NUMBERS].map(lambda x: float(f"{x:.15g}"))
    assert_sheet_predicts(model, rows, tmp_path, 1e-4 if target == "loss" else 1e-6)


@pytest.mark.parametrize(
    ("step", "last"),
    [
        (PolynomialFeatures(), Ridge()),
        (StandardScaler(), PoissonRegressor()),
        (StandardScaler(), HistGradientBoostingRegressor(max_iter=3, max_depth=3)),
        (PCA(2), HistGradientBoostingRegressor(max_iter=3, max_depth=1)),
    ],
    ids=["products", "exponential", "deep trees", "stumps on mixed columns"],
)
def test_a_model_that_is_not_additive_is_refused(step, last, tmp_path):
    model = pipelines.imported(make_pipeline(pipelines.prepared(step), last), "loss")
    with pytest.raises(gf.GlassfoldError, match=r"Only an additive model .* --net additive"):
        model.tabulate(tmp_path / "shapes.csv")
    assert not any(tmp_path.iterdir())


def test_a_model_of_no_table_is_refused():
    with pytest.raises(gf.GlassfoldError, match="is for a model of a table, not for a bare"):
        bare_model(gf.layer([[2.0, 1.0]])).tabulate()


@pytest.mark.parametrize(
    ("name", "flags", "status", "said"),
    [
        ("additive", "--out shapes.CSV", 0, "Wrote the shapes to shapes.CSV"),
        ("additive", "--out shapes.csv --depth 1", 2, "do not apply to a table of shapes"),
        ("additive", "--out shapes.xlsx", 2, "in .csv for an additive model's shapes"),
        ("forest", "--out shapes.csv", 2, "Only an additive model"),
        ("blend", "--out shapes.csv", 2, "Only an additive model"),
    ],
)
def test_the_command(name, flags, status, said, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with notes(), pytest.raises(SystemExit, match=str(status)):
        main(["show", str(RELEASED / f"format-3/options/table-{name}.gf"), *flags.split()])
    assert said in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["shapes.CSV"] * (not status)
