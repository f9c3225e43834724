"""The exported SQL gives `predict`'s answers in PostgreSQL, DuckDB and SQLite."""

import functools
import sqlite3
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pipelines
import policies
import pytest
import sql_engines
from samples import notes, trained
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KBinsDiscretizer, PolynomialFeatures, StandardScaler
from sklearn.tree import DecisionTreeRegressor

import glassfold as gf
from glassfold.cli import main
from glassfold.core.primitives.forest import forests_in
from glassfold.data.schema.columns import NumberColumn
from glassfold.tasks.table.sql.dialects import DIALECTS
from glassfold.tasks.table.sql.query import Query, case, joined

pytestmark = pytest.mark.filterwarnings("ignore::glassfold.GlassfoldWarning")
STORED = Path(__file__).parents[1] / "released" / "format-3" / "options"
DEBT, HOME, METER = 'debt"; DROP TABLE input; -- 5%s', "it's */ \\ home\n?", "v1"
HOMES = ["own", "O'Neil \\", "50% */ --", "Zürich", "Straße", "7", "Москва", "Acme Inc.", "=a"]
BAD = "it's 100% \\bad"


@pytest.fixture(scope="module", params=DIALECTS)
def engine(request):
    pytest.importorskip({"postgres": "psycopg", "sqlite": "sqlite3"}.get(request.param, "duckdb"))
    if request.param == "postgres" and not sql_engines.postgres_programs():
        pytest.skip("needs PostgreSQL's server")
    with sql_engines.connected(request.param) as started:
        yield started


def applicants(rows, seed=0):
    random = np.random.default_rng(seed)
    income, debt = random.uniform(-1, 10, (2, rows)).round(2)
    home = random.choice([*HOMES, ""], rows)
    when = np.datetime64("2021-01-01T00") + random.integers(20_000, size=rows)
    has_age, flag = random.random((2, rows)) < 0.7
    shop = random.integers(90, size=rows)
    score = income / 2 + (debt - 5) * (np.char.str_len(home) - 5) / 2 + income * (debt > 5) / 2
    score += (8 * has_age - 5) * (2 * flag - 1) + when.astype(int) % 24 / 9 + shop % 3
    table = {"Prediction": [f"00{n}" for n in range(rows)], "income": income, DEBT: debt}
    table |= {HOME: home, METER: 1e9 + random.integers(500, size=rows) / 4, "select": flag}
    table |= {"age": np.where(has_age, random.integers(18, 80, rows), np.nan), "shop": shop}
    table["seen"] = np.where(
        random.random(rows) < 0.9, when.astype("M8[s]"), np.datetime64("NaT", "s")
    )
    return pd.DataFrame(table | {"score": score + random.normal(0, 0.1 + debt**2 / 50)})


@functools.cache
def model_of(kind):
    data = applicants(1000)
    data.loc[7, HOME] = "cave"
    if kind == "additive":
        data["score"] = np.where(data.score > data.score.median(), BAD, "good")
        options = {"pairs": 6, "increasing": "income", "positive": BAD, "costs": (1, 3)}
    else:
        data["score"], options = data.score + 1e6, {"net": "forest"}
    return trained(data, "score", epochs=8, id="Prediction", categorical="shop", **options)


@functools.cache
def sql_of(model, dialect):
    return model._task.as_sql(model.net, dialect)


def varied(rows, changes, each=2):
    """The rows, and then a few of them with each of these values in its column."""
    parts = [rows]
    for name, values in changes.items():
        some = rows.sample(each * len(values), replace=True, random_state=0)
        parts.append(some.assign(**{name: pd.Series(values).repeat(each).to_numpy()}))
    return pd.concat(parts, ignore_index=True)


def assert_predicts(engine, model, rows, types=None, within=2e-6):
    engine.load(rows, types)
    ours, theirs = engine.answers(sql_of(model, engine.dialect)), model.predict(rows).to_frame()
    ours.columns = [name.replace("Prediction (id)", "Prediction") for name in ours]
    assert list(ours) == list(theirs)
    for name, expected in theirs.items():
        if expected.dtype.kind == "f":
            room = within * max(1, np.ptp(expected.quantile([0.1, 0.9])))
            middle = expected.median()
            np.testing.assert_allclose(ours[name] - middle, expected - middle, within, room)
        else:
            assert [*map(str, ours[name])] == [*map(str, expected)]
    assert len(theirs.select_dtypes(float).drop_duplicates()) > 1


def at_cuts(model):
    """For each number: its cuts and knots, and the values that only just round to either side."""
    task, changes = model._task, {}
    for i, column in enumerate(task.layout.columns[at] for at in task.layout.numeric):
        edges = [forest.trees.edges.get(i, []) for forest in forests_in(model.net)]
        cuts = np.concatenate([[0], *edges, task.terms.knots[i] if task.terms else []])
        cuts = cuts[np.abs(cuts) < 1e20][:: len(cuts) // 25 + 1]
        singles = np.array([np.nextafter(np.float32(cuts), np.float32(to)) for to in (-1e30, 1e30)])
        values = np.r_[cuts, ((singles.astype(float) + np.float32(cuts)[None]) / 2).ravel()]
        values = np.r_[values, np.nextafter(values, -np.inf), np.nextafter(values, np.inf)]
        if isinstance(column, NumberColumn):
            changes[column.name] = values + column.origin
    return changes


ODD_NUMBERS = [np.nan, np.inf, -np.inf, -1e20, 1e29, 0, -0.0, 5e-324, 1e-40, 33.5]
ODD_HOMES = ["tent", "", None, " OWN ", "own.", "cave", "N/A", "o'neil\t \xa0\\", "ZÜRICH", "Köln"]
ODD_HOMES += [
    "STRASSE",
    "straße",
    "7.00",
    "7,0",
    "8.0",
    "-7.0",
    "70",
    "Москва".upper(),
    "東京",
    "acme inc",
]
ODD_HOMES += ["ACME INC.", "Other Inc.", "'=a", "%", "50_ */ --", "'; DROP TABLE input; --"]
ODD_TIMES = ["1950-03-04 05:06:07", "2090-12-31 23:59:59.6", "2024-02-29", "2021-06-01 06:59:59.5"]


@pytest.mark.parametrize("kind", ["additive", "forest"])
def test_odd_rows_and_rows_at_the_cuts(engine, kind):
    model = model_of(kind)
    assert kind == "forest" or len(model._task.terms.pairs) > 2
    changes = dict.fromkeys(["income", DEBT, METER, "age"], ODD_NUMBERS) | {HOME: ODD_HOMES}
    changes |= {"shop": [-1, 1000], "seen": pd.to_datetime([*ODD_TIMES, None], format="ISO8601")}
    rows = varied(varied(applicants(200, 1), changes), at_cuts(model), 1)
    assert_predicts(engine, model, rows)


def test_a_table_that_is_all_text(engine):
    rows = applicants(40, 1).astype(str).replace({"nan": "", "NaT": ""})
    numbers = ["", None, "NA", "n/a", "—", "abc", "NaN", "inf", " 3.5 ", "+3", "3.", ".5", "1E1"]
    times = [*ODD_TIMES, "2021-06-01T07:00", "2021-06-01 23:30:00+02", "2021-06-30T23:30:00-03:30"]
    changes = {"income": numbers, "age": numbers, "shop": ["4.0", "04", " 4"]}
    changes |= {"select": ["YES", "0", "t", "1.0", "Off", "maybe"]}
    changes |= {"seen": [*times, "2021-06-01T07:00:00.25Z", "null", "soon", None]}
    assert_predicts(engine, model_of("additive"), varied(rows, changes))


@pytest.mark.parametrize("number", ["REAL", "DECIMAL(12, 2)"])
def test_other_types_of_column(engine, number):
    model, rows = model_of("forest"), applicants(200, 2).dropna()
    rows = rows.assign(age=rows.age.astype(int), seen=rows.seen.dt.floor("D").astype(str))
    rows = rows.assign(shop=rows.shop / 2, select=rows["select"].astype(int))
    types = {"income": number, DEBT: number, "shop": number, "age": "SMALLINT", "seen": "DATE"}
    types[HOME] = {"postgres": "CHAR(20)"}.get(engine.dialect, "TEXT COLLATE NOCASE")
    assert_predicts(engine, model, rows, types)


UNREADABLE = {
    "income": ["$3", "3,5", "1,234.5", "(3)", "3%", "３", "1e31", "3 4", "0x10", "1_0"],  # noqa: RUF001
    HOME: ["ｏｗｎ", "Zu\u0308rich", "own..", "İ", "acme\u2003inc.", "acme" + " " * 20 + "inc."],  # noqa: RUF001
    "seen": [
        "1 June 2021",
        "06/13/2021",
        "2021-02-30",
        "2021-13-01",
        "2021-06-01 07:00:00 pm",
        "7",
    ],
}


def test_a_cell_that_sql_cannot_read_leaves_only_its_row_unanswered(engine):
    model, rows = model_of("additive"), varied(applicants(3, 1).astype(str), UNREADABLE, 1)
    engine.load(rows)
    answers = engine.answers(sql_of(model, engine.dialect))
    assert answers.prediction[:3].tolist() == list(model.predict(rows[:3]))
    assert answers.filter(regex=r"^p")[3:].isna().all(axis=None)
    names = [name for name, cells in UNREADABLE.items() for _ in cells]
    assert all(name in flags for name, flags in zip(names, answers["flags"][3:], strict=True))


def with_column(model, name, **fields):
    columns = (replace(c, **fields) if c.name == name else c for c in model._task.columns)
    return replace(model, _task=replace(model._task, columns=tuple(columns)))


def test_decimal_commas_and_time_zones_of_training_are_not_guessed_at(engine):
    model = with_column(model_of("forest"), "income", decimal=",", delimiter=",")
    model = with_column(model, "seen", zone="Europe/Dublin")
    changes = {"income": ["1.234"], "seen": ["2021-06-01 23:30:00+00"]}
    engine.load(varied(applicants(1, 1).assign(income=3).astype(str), changes, 1))
    assert engine.answers(sql_of(model, engine.dialect)).prediction.isna().tolist() == [0, 1, 1]


def test_categories_that_are_matched_by_their_number(engine):
    model, rows = with_column(model_of("forest"), "shop", matching="number"), applicants(20, 1)
    shops = ["4.0", "04", "4e0", "4.5", "four", "", None]
    assert_predicts(engine, model, varied(rows.astype({"shop": str}), {"shop": shops}))


def test_a_nul_is_part_of_a_category(engine):
    (levels,) = (c.levels for c in model_of("forest")._task.columns if c.name == HOME)
    model = with_column(model_of("forest"), HOME, levels=("o\0wn", *levels[1:]), spellings=())
    assert "\0" not in sql_of(model, engine.dialect)
    homes = ["o"] + ["o\0wn"] * (engine.dialect != "postgres")
    assert_predicts(engine, model, varied(applicants(20, 1), {HOME: homes}))


@pytest.mark.parametrize("name", ["table-additive", "table-forest", "table-limits"])
def test_a_stored_model(engine, name):
    assert_predicts(
        engine, gf.Model.load(STORED / f"{name}.gf"), pd.read_csv(STORED / f"{name}.csv")
    )


@functools.cache
def with_claims(kind):
    if kind == "two classes":
        return policies.repaired(*policies.CLAIMS)
    loans = policies.loans()
    data = loans.assign(y=np.where(loans.age > 65, "old", loans.y))
    claims = [policies.CLAIMS["always"], policies.CLAIMS["range"] | {"output": "old"}]
    return trained(data, "y", net="additive", epochs=2).repair(data, claims=claims)


@pytest.mark.parametrize("kind", ["two classes", "three classes"])
def test_a_model_that_keeps_claims(engine, kind):
    model = with_claims(kind)
    rows = varied(policies.loans(200, 1), at_cuts(model) | {"job": ["pilot", None]}, 1)
    assert len(model._task.steps) > 1
    assert_predicts(engine, model, rows)


SOURCES = {
    "linear": ("bad", StandardScaler(), LogisticRegression()),
    "scorecard": ("grade", KBinsDiscretizer(5, strategy="uniform"), LogisticRegression()),
    "products": ("loss", PolynomialFeatures(), Ridge()),
    "exponential": ("loss", StandardScaler(), PoissonRegressor()),
    "boosting": ("grade", StandardScaler(), HistGradientBoostingClassifier(max_iter=5)),
    "votes": ("bad", StandardScaler(), RandomForestClassifier(10, random_state=0)),
    "isotonic": (
        "bad",
        None,
        CalibratedClassifierCV(LogisticRegression(), method="isotonic", cv=2),
    ),
}


@functools.cache
def imported(name):
    target, step, last = SOURCES[name]
    source = make_pipeline(pipelines.prepared(step, sparse_threshold=0), last)
    return pipelines.imported(source, target)


@pytest.mark.parametrize("name", SOURCES)
def test_an_imported_model_at_each_cut(engine, name):
    model = imported(name)
    rows = varied(
        pipelines.awkward_rows(model, -np.inf), {"debt": [5e-324], "home": ["OWN", " own"]}
    )
    rows = (
        rows[~(rows[pipelines.NUMBERS].abs() > 50).any(axis=1)] if name == "exponential" else rows
    )
    assert_predicts(engine, model, rows)


def test_a_row_on_which_predict_overflows_has_no_answer(engine):
    model, rows = imported("exponential"), pipelines.LOANS[1:3].assign(debt=[1e9, -1e9])
    with pytest.raises(gf.GlassfoldError, match="overflows on row 1"):
        model.predict(rows)
    engine.load(rows)
    first, second = engine.answers(sql_of(model, engine.dialect)).prediction
    assert np.isnan(first) and second == model.predict(rows[1:])[0] == 0


@functools.cache
def one_deep_tree():
    data = pd.DataFrame({"x": np.arange(300.0), "y": (-1.0) ** np.arange(300)})
    source = DecisionTreeRegressor()
    model = pipelines.imported(source, "y", data, ["x"])
    assert source.get_depth() > 200
    return model, data


def test_a_very_deep_tree(engine):
    assert_predicts(engine, *one_deep_tree())


def test_a_long_sum_and_exact_numbers(engine):
    random, query = np.random.default_rng(0), Query(DIALECTS[engine.dialect], 17)
    xs = random.normal(size=3000) * 10.0 ** random.integers(-46, 30, 3000)
    above = np.nextafter(np.float32(xs), np.float32(np.inf))
    xs = np.r_[xs[:1500], (np.float32(xs).astype(float) + above)[1500:] / 2]  # half are ties
    engine.load(pd.DataFrame({"x": xs}))
    x = query.cell("x")
    matches = joined("+", [case([(f"{x} = {query.number(n)}", "1")], "0") for n in xs[:1200]])
    found = engine.answers(query.select([("single", query.to_float32(x)), ("n", matches)], []))
    assert found.single.tolist() == np.float32(xs).tolist()
    assert found.n.tolist() == [1] * 1200 + [0] * 1800


def test_the_query_can_be_part_of_another(engine):
    model, rows = imported("linear"), pipelines.LOANS
    engine.load(rows)
    engine.connection.execute("ALTER TABLE input RENAME TO loans")
    query = f"WITH input AS (SELECT * FROM loans WHERE age > 40) {sql_of(model, engine.dialect)}"
    found = engine.answers(f"SELECT prediction FROM ({query}) AS t WHERE flags = ''")
    expected = model.predict(rows[rows.age > 40]).to_frame().query("flags == ''")
    assert found.prediction.tolist() == expected.prediction.tolist()


def test_sqlite_gives_no_answer_from_a_missing_column_or_in_utf16():
    database, model = sqlite3.connect(":memory:"), imported("linear")
    database.execute("PRAGMA encoding = 'UTF-16'")
    pipelines.LOANS.to_sql("input", database)
    assert pd.read_sql(sql_of(model, "sqlite"), database).prediction.isna().all()
    database.execute("ALTER TABLE input DROP COLUMN home")
    with pytest.raises(sqlite3.OperationalError, match="no such column"):
        database.execute(sql_of(model, "sqlite"))
    database.close()


def test_hidden_layers_on_one_column_are_refused_too(tmp_path):
    data = pd.DataFrame({"x": np.arange(40.0), "y": np.arange(40.0) ** 2})
    model = pipelines.imported(
        MLPRegressor(hidden_layer_sizes=(32, 32), max_iter=1, random_state=0), "y", data, ["x"]
    )
    with pytest.raises(gf.GlassfoldError, match="hidden layers"):
        model.export(tmp_path / "model.sql")


def test_no_rare_category_is_named_and_no_driver_sees_a_parameter():
    text = sql_of(model_of("additive"), "postgres")
    assert "cave" not in text and "Zürich" in text and "%" not in text


@pytest.mark.parametrize(
    ("names", "dialect", "message"),
    [
        (["Debt", "debt"], "sqlite", "takes the columns 'Debt', 'debt' for one"),
        (["a" * 64, "a" * 65], "postgres", "for one and the same"),
        (["a\0", "b"], "duckdb", "No column can be named"),
    ],
)
def test_names_that_an_engine_cannot_tell_apart_are_refused(names, dialect, message, tmp_path):
    model = imported("linear")
    columns = [replace(c, name=name) for c, name in zip(model._task.columns, names, strict=False)]
    task = replace(model._task, columns=(*columns, *model._task.columns[2:]))
    with pytest.raises(gf.GlassfoldError, match=message):
        replace(model, _task=task).export(tmp_path / "model.sql", dialect=dialect)


@pytest.mark.parametrize(
    ("name", "flags", "said"),
    [
        ("table-additive", "--out m.SQL", "It is one SELECT for postgres"),
        ("table-forest", "--out m --dialect sqlite --json", '"largest_difference": null'),
        ("table-blend", "--out m.sql", "Only an additive model or a forest"),
        ("../../format-1/table", "--out m.sql", "hidden layers. Train one with --net additive"),
        ("text-transformer", "--out m.sql", "SQL is for an additive model or a forest of a table"),
        ("table-forest", "--out m.sql --dialect postgresql", "Did you mean 'postgres'?"),
        ("table-forest", "--out m.onnx --dialect sqlite", "A dialect is only for SQL"),
        ("table-forest", "--out m.sql --whole-horizon", "only for ONNX"),
    ],
)
def test_the_command(name, flags, said, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with notes(), pytest.raises(SystemExit) as stopped:
        main(["export", str(STORED / f"{name}.gf"), *flags.split()])
    assert said in "".join(capsys.readouterr())
    written = [path.read_text()[:6] for path in tmp_path.iterdir()]
    assert (stopped.value.code, written) == ((0, ["SELECT"]) if said[0] in 'I"' else (2, []))
