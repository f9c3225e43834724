"""Each kind of answer about a table gets a certificate, which says what the answer says. The
checker's graph holds what `predict` gives, and no hint can make its bounds wrong."""

import functools
import hashlib
import json

import numpy as np
import pandas as pd
import pytest
from samples import notes, trained
from stored_certificates import FOLDER, GRID, NETS
from tampering import Opened, reason

import glassfold as gf
import glassfold_check
from glassfold.review.certificates.writing import certify
from glassfold_check.kernel import trees
from glassfold_check.kernel.curves import CURVES
from glassfold_check.kernel.domains import Variable
from glassfold_check.kernel.intervals import Box
from glassfold_check.reading import read_model
from glassfold_check.tables.claims import cases_of
from glassfold_check.tables.models import enclose
from glassfold_check.tables.statements import Statement

CLAIMS = [
    {"name": "often", "always": "b", "where": "visits>=10"},
    {"name": "order", "increasing": "age", "where": "colour=red"},
    {"name": "fair", "ignores": "colour", "within": 0.1},
    {"name": "modest", "range": "0.05:0.5", "where": "visits<=1"},
]


@functools.cache
def visits():
    random = np.random.default_rng(0)
    days = pd.Timestamp("2023-11-20") + pd.to_timedelta(random.integers(100, size=300), "D")
    rows = pd.DataFrame({"day": days.strftime("%Y-%m-%d"), "kg": random.uniform(1, 9, 300)})
    rows["kg"] = rows.kg.round(2).mask(random.random(300) < 0.1)
    rows["pet"] = random.choice(["cat", "dog", "eel"], 300)
    return rows.assign(y=np.array([*"abc"])[np.digitize(rows.kg.fillna(5), [4, 7])])


@functools.cache
def model(name):
    if name == "dated":
        return trained(visits(), "y", net="mlp", epochs=2, positive="c")
    if name == "repaired":
        data = GRID.assign(y=np.where(GRID.visits > 5, "b", "a"))
        with notes():
            return model("additive").repair(data, claims=CLAIMS)
    return gf.Model.load(FOLDER / f"{name}.gf")


def content(name):
    return model(name)._file_content()


def certified(name, result):
    """Return an answer's certificate, which must be whole, and what the checker says of it."""
    data, left_out = certify(content(name), result, 30)
    assert left_out == []
    return data, " ".join(glassfold_check.check(content(name), data).split())


def statements(name, result, way=None):
    files = [read_model(content(name))]
    return [Statement(d.given | {"way": way or {}}, d.arrays, files) for d in result._drafts]


@pytest.mark.parametrize("name", [*NETS, "dated", "repaired"])
def test_the_checkers_network_encloses_what_predict_gives(name):
    rows = visits().drop(columns="y") if name == "dated" else GRID
    with notes():
        (statement,) = statements(name, model(name).verify(rows, range=":", timeout=0.5))
        found = model(name).predict(rows).to_dict()
    expected = np.array(found.get("probabilities") or np.transpose([found["predictions"]]))
    models, labels = statement.models(False), range(expected.shape[1])
    scores = enclose(models.run(ids := models.scores(labels)), ids, statement.rows)
    box = statement.target.predictions(scores).widened(1e-7 * abs(expected))  # as it is printed
    assert np.all((box.lower <= expected) & (expected <= box.upper))
    assert box.radius.max() < 1e-3


def order(column, sign=1):
    return {"kind": "order", "columns": [column], "sign": sign}


def ignores(column, within):
    return {"kind": "ignores", "columns": [column], "within": within}


OUTPUTS = {"mlp": None, "dated": "c"}
GRAPHS = [
    ("mlp", {"kind": "range", "low": 0, "high": None}, {}),
    ("mlp", ignores("age", 1), {"carried": True}),
    ("mlp", order("visits"), {}),
    ("mlp", order("visits"), {"values": True}),
    ("forest", order("visits"), {}),
    ("forest", ignores("visits", None), {"carried": True}),
    ("repaired", ignores("age", 0.3), {"carried": True, "tilts": [0.5]}),
    ("repaired", order("visits", -1), {}),
    ("dated", ignores("day", 0.5), {"carried": True}),
    ("dated", order("pet"), {}),
]


def drawn(graph, roots, random, count):
    """Draw boxes within a root, and an input in each."""
    variables, ends = graph.domain.variables, []
    for variable, low, high in zip(variables, roots.lower[0], roots.upper[0], strict=True):
        spans = random.integers(len(variable.starts), size=(3, count))
        x = random.uniform(variable.starts[spans], variable.stops[spans])
        ends.append(np.sort(variable.up(x.clip(low, high)), axis=0))
    lower, points, upper = np.moveaxis(ends, 0, -1)
    for tie in graph.domain.dependents:
        points[:, tie.variable] = tie.function(points[:, tie.parent])
        lower[:, tie.variable], upper[:, tie.variable] = -np.inf, np.inf
    return Box(lower, upper), Box(points, points)


@pytest.mark.parametrize(("name", "claim", "way"), GRAPHS)
def test_no_hint_takes_a_real_run_out_of_a_part(name, claim, way):
    with notes():
        (draft,) = (
            model(name).verify(range="0:1" if name != "mlp" else "-100:100", timeout=1)._drafts
        )
    given = draft.given | {"claim": claim | {"output": OUTPUTS.get(name, "b")}, "way": way}
    case = next(cases_of(Statement(given, {}, [read_model(content(name))])))
    graph, random, tags = case.graph, np.random.default_rng(0), np.arange(24)
    boxes, points = drawn(graph, case.roots, random, len(tags))
    runs, parts = (trees.start(graph, x, tags).within_budgets() for x in (points, boxes))
    with np.errstate(all="ignore"):
        assert runs.forward().all() and parts.forward(100).all()
        assert np.all((parts.box.lower <= runs.box.upper) & (runs.box.lower <= parts.box.upper))
        # Limits that the run only just meets, so that any bound that is too high cuts it off.
        parts.box.lower[:, case.ids] = runs.box.lower[:, case.ids]
        parts.box.upper[:, case.ids] = runs.box.upper[:, case.ids]
        for size in (0, 0, 0.01, 1, 1e12):

            def hints(first, count, default, size=size):
                values = random.normal(size=(len(tags), count))
                if first == len(graph):
                    return np.where(values > 0, random.uniform(-0.2, 1.2, values.shape), default)
                return values * np.where(np.isin(first + np.arange(count), case.ids), 1, size)

            left = parts.clipped(trees.hinted_bound(parts, hints)).inputs
            assert np.all((left.lower <= points.lower) & (points.upper <= left.upper))


@pytest.mark.parametrize("name", ["relu", "abs", "ramp", "leaky_relu", "sigmoid", "tanh", "silu"])
def test_a_curves_range_slopes_and_lines_hold_at_dense_samples(name):
    curve, random = CURVES[name], np.random.default_rng(0)
    ends = np.sort(random.normal(size=(2, 300)) * 10 ** random.uniform(-1, 1.5, 300), axis=0)
    box, xs, slope = Box(*ends), np.linspace(*ends, 400), random.uniform(-1, 2, 300)
    ys = curve.value(xs)
    secants = np.diff(ys, axis=0) / np.diff(xs, axis=0)
    each = curve.image(box), curve.slopes(box).widened(1e-8), *curve.offsets(box, [slope])
    for bounds, values in zip(each, (ys, secants, ys - slope * xs), strict=True):
        assert np.all((bounds.lower <= values) & (values <= bounds.upper))


def test_a_variable_with_steps_rounds_to_the_values_that_it_lists():
    variable = Variable(np.array([-0.3, 0.7]), np.array([0.45, 1.0]), 0.1).apart(0.2)
    values = [-0.3, -0.2, -0.1, 0, 0.1, 0.2, 0.3, 0.4, 0.45, 0.7, 0.8, 0.9, 1]
    assert variable.values().tolist() == values
    xs = np.concatenate([values, np.nextafter(values, 2)[:-1], np.nextafter(values, -2)[1:]])
    assert variable.up(xs).tolist() == [min(v for v in values if v >= x) for x in xs]
    assert variable.down(xs).tolist() == [max(v for v in values if v <= x) for x in xs]


def test_a_range_that_is_proved_by_cases_is_its_proved_range():
    with notes():
        result = model("repaired").verify(range=":0.5", where="visits<=1")
    assert result.verdict == "proved" and result.to_dict()["proved_range"] == [0, 0.5]


def test_a_repaired_models_claims_are_certified_by_cases():
    with notes():
        data, text = certified("repaired", model("repaired").verify(claims=CLAIMS))
    for words in [
        "Proved: the decision is 'b'.",
        "name for it, which shows nothing, is 'often'.",
        "'visits' is from 10 to 11, in multiples of 1",
        "the probability of 'b' never falls as 'age' rises",
        "'age' is from 20 to 24, in multiples of 1 - 'colour' is 'red'",
        "changing only 'colour' moves each class's probability by at most 0.1",
        "the probability of 'b' is at least 0.05 and at most 0.5",
    ]:
        assert words in text
    assert "rows" not in "".join(Opened.of(data).arrays)
    opened = Opened.of(data)
    opened.header["statements"][2]["claim"]["within"] = 0.05
    assert "in statement 3" in reason(content("repaired"), opened.content)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ignores": "pet"}, "changing only 'pet' never changes the decision"),
        ({"ignores": "day", "within": 0.2, "where": "day<2023-12-10"}, "'day' may vary"),
        ({"decreasing": "kg"}, "the probability of 'c' never rises as 'kg' rises"),
        ({"vary": ["kg=5%", "pet=any"]}, "'kg' may move by 5% of its value"),
        ({"always": "a"}, "counterexample: 'day' = 202"),
    ],
)
def test_claims_about_rows_are_certified_for_every_row(options, words):
    with notes():
        result = model("dated").verify(visits().iloc[: 16 if "where" in options else 4], **options)
    data, text = certified("dated", result)
    opened, verdicts = Opened.of(data), {}
    for k, statement in enumerate(opened.header["statements"]):
        verdicts |= dict.fromkeys(opened.arrays[f"{k}.numbers"].tolist(), statement["verdict"])
    assert verdicts == {row["row"]: row["verdict"] for row in result.rows} and words in text


def test_a_range_of_dates_is_proved_with_its_own_months():
    where = ["day>=2023-12-01", "day<=2023-12-20", "kg=2", "pet=cat"]
    rows = pd.DataFrame({"day": pd.date_range("2023-12-01", "2023-12-20"), "kg": 2, "pet": "cat"})
    with notes():
        most = max(row[2] for row in model("dated").predict(rows).to_dict()["probabilities"])
        result = model("dated").verify(range=(None, 1.01 * most), where=where)
    data, text = certified("dated", result)
    assert result.verdict == "proved" and "'day' is from 2023-12-01 to 2023-12-20" in text
    (opened := Opened.of(data)).header["statements"][0]["claim"]["high"] = 0.99 * most
    assert "does not hold" in reason(content("dated"), opened.content)


def test_a_counterfactuals_certificate_covers_its_round_steps():
    with notes():
        result = model("dated").explain(visits(), row=1, counterfactual=True, fixed="day")
    data, text = certified("dated", result)
    (statement,) = Opened.of(data).header["statements"]
    spans, step = (statement["region"]["kg"][key] for key in ("spans", "step"))
    assert step == result.steps["kg"] < 1
    assert spans[0][0] < visits().kg.min() + step and spans[-1][1] > visits().kg.max() - step
    assert statement["claim"]["least"] == pytest.approx(result.least_distance, 1e-5)
    assert f"at a distance of {result.distance:.6g}" in text


def test_a_sufficient_reason_has_a_witness_for_each_needed_column():
    with notes():
        result = model("mlp").explain(GRID, row=4, sufficient=True, within=2.0)
    data, text = certified("mlp", result)
    claim = (opened := Opened.of(data)).header["statements"][0]["claim"]
    assert claim["needed"] == result.needed != [] and "may vary too" in text
    assert sorted([*claim["columns"], *result.sufficient]) == sorted(GRID)
    opened.arrays["0.witnesses"][0] = opened.arrays["0.rows"]
    assert "witness 1" in reason(content("mlp"), opened.content)


def test_agreement_is_checked_against_the_copy_or_against_a_given_file(tmp_path):
    with notes():
        result = model("repaired").verify(agrees_with=model("additive"), within=0.9)
    data, text = certified("repaired", result)
    assert result.verdict == "proved" and "is within 0.9 of that of the model with" in text
    (path := tmp_path / "agrees.cert").write_bytes(data)
    text = model("repaired").check(path, other=model("additive")).statement
    assert all(hashlib.sha256(content(x)).hexdigest() in text for x in ("repaired", "additive"))
    assert "own copy" not in text and not model("repaired").check(path, other=FOLDER / "mlp.gf")


def forged(name, statement, **arrays):
    header = {"format": 1, "kind": "table", "model": read_model(content(name)).checksum}
    arrays = {f"0.{key}".replace("_", "."): x for key, x in arrays.items()}
    return reason(content(name), Opened(header | {"statements": [statement]}, arrays).content)


def test_a_distance_is_from_a_real_row():
    with notes():
        (draft,) = model("additive").explain(GRID, row=4, counterfactual=True)._drafts
    rows = draft.arrays["rows"] + [0, 0, -0.5]  # from which every colour would be a change
    assert "no valid value" in forged("additive", draft.given, **draft.arrays | {"rows": rows})


def test_models_that_differ_only_in_an_origin_do_not_agree():
    other = Opened.of(content("mlp"), "glassfold")
    other.header["model"]["task"]["columns"][0]["origin"] = 5.0
    with notes():
        (draft,) = model("mlp").verify(range=":", timeout=0.5)._drafts
    given = json.loads(json.dumps(draft.given)) | {"claim": {"kind": "agrees", "within": 0}}
    given["region"]["visits"] |= {"spans": [[-1e29, 1e29]], "step": 0}  # whose ends hide the 5
    file = np.frombuffer(other.with_checksum().content, np.uint8)
    assert "does not hold" in forged("mlp", given, other=file)


@pytest.mark.parametrize(
    ("kinds", "children", "words"),
    [
        ([trees.AGAIN] * 5000 + [0], range(1, 5002), "too deep"),
        ([trees.SPLIT, 0], [1, 0], "do not form a tree"),
        ([trees.SPLIT, trees.AGAIN, 0], [1, 2, 0], "do not form a tree"),
        ([trees.AGAIN], [0], "do not form a tree"),
        ([trees.EACH, trees.AGAIN, 0], [1, 2, 0], "a listed input is split"),
    ],
)
def test_steps_that_are_no_tree_are_rejected(kinds, children, words):
    with notes():
        (draft,) = model("mlp").verify(range="-100:100")._drafts
    zeros = np.zeros(len(kinds), int)
    given = np.array(kinds), zeros, zeros, 0.0 * zeros, np.array(children), zeros, zeros[:0]
    tree = trees.Tree(*given, np.zeros(0, np.float32))
    assert words in forged("mlp", draft.given, **{f"0_{k}": x for k, x in tree._asdict().items()})
