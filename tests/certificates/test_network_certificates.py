"""Certificates about ReLU networks start from the verifier's splits, and rows that rounding decides
get a statement of their own."""

import numpy as np
import pandas as pd
import pytest
from samples import notes, trained
from sklearn.compose import make_column_transformer
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from stored_certificates import FOLDER, GRID, predictions
from tampering import Opened, reason

import glassfold as gf
from glassfold.review.certificates.drafts import Columns
from glassfold.verification.guarantees.trails import Guide
from glassfold_check.kernel.trees import SPLIT, UNBOUNDED

EFFECTS = dict(zip("abcdef", [0, 3, 0.1, 3.1, 0.2, 3.2], strict=True))


@pytest.fixture(scope="module")
def rows():
    random = np.random.default_rng(0)
    xs = pd.DataFrame(random.uniform(0, 2, (300, 2)), columns=["x", "u"])
    return xs.assign(n=random.integers(4, size=300), kind=random.choice([*EFFECTS], 300))


@pytest.fixture(scope="module")
def model(rows):
    """A staircase in x + u + n/4 + the kind's effect. Its slopes are 1 and 0.2, but bounds see that
    only in small boxes."""
    encoder = make_column_transformer((OneHotEncoder(), ["kind"]), remainder="passthrough")
    source = MLPRegressor(hidden_layer_sizes=(5, 2), tol=1e3, random_state=0)
    with notes():
        fitted = make_pipeline(encoder, source).fit(rows, rows.x)
        source.coefs_ = [
            np.outer([*EFFECTS.values(), 1, 1, 0.25], np.ones(5)),
            np.outer([1, -0.8, 0.8, -0.8, 0.8], np.ones(2)),
            np.full((2, 1), 0.5),
        ]
        source.intercepts_ = [-np.arange(5.0), np.ones(2), np.zeros(1)]
        return gf.import_model(fitted, rows.assign(y=fitted.predict(rows)), "y")


def opened(model, answer, path):
    assert answer.certificate["left_out"] == [] and model.check(path)
    return Opened.of(path.read_bytes())


def has_unbounded_splits(certificate):
    arrays = certificate.arrays
    kinds = [name for name in arrays if name.endswith("kinds")]
    each = ((arrays[x] == SPLIT) & (arrays[x[:-5] + "tightens"] == UNBOUNDED) for x in kinds)
    return any(map(np.any, each))


@pytest.mark.parametrize(("column", "way"), [("x", {}), ("n", {"values": True})])
def test_an_orders_tree_is_the_verifiers(model, tmp_path, column, way):
    answer = model.verify(increasing=column, timeout=10, certificate=(path := tmp_path / "c"))
    certificate = opened(model, answer, path)
    (statement,) = certificate.header["statements"]
    assert answer.verdict == "proved" and statement["way"] == way
    assert has_unbounded_splits(certificate)
    statement["claim"]["sign"] = -1
    assert "does not hold" in reason(model._file_content(), certificate.content)


def test_a_sufficient_reason_lists_like_categories_together(rows, tmp_path):
    data, path = rows.assign(y=rows.x + rows.kind.map(EFFECTS)), tmp_path / "c"
    model = trained(data, "y", net="ensemble", epochs=30)
    answer = model.explain(rows, row=3, sufficient=True, within=2.5, timeout=5, certificate=path)
    certificate = opened(model, answer, path)
    listed = certificate.header["statements"][0]["region"]["kind"]["values"]
    assert {"a", "c", "e"} in ({*listed[:3]}, {*listed[3:6]})
    assert f"'kind' = {rows.kind[2]!r}" in " ".join(model.check(path).statement.split())


def test_a_guides_cuts_of_a_renumbered_category_are_places_in_its_list(model):
    columns = Columns(model._task.input_space(None, None, None), [model._task])
    place, cuts = columns.places["kind"], np.arange(5.0)
    columns.rankings = {place: np.array([4.0, 0, 2, 5, 3, 1])}
    (guide,) = columns.guides([Guide(np.arange(5), np.full(5, place), cuts)])
    assert guide.values.tolist() == cuts.tolist()


def test_a_row_that_rounding_decides_is_certified_in_real_arithmetic(tmp_path):
    model, path = gf.Model.load(FOLDER / "additive.gf"), tmp_path / "c"
    ys = predictions(model)
    lowest = np.argsort(abs(ys - 0.4))[0]
    rows = GRID.iloc[[lowest, *np.flatnonzero(ys > 0.9)[:6]]]
    with notes():
        answer = model.verify(rows, range=(ys[lowest] - 3e-7, None), certificate=path)
    certificate = opened(model, answer, path)
    usual, exact = certificate.header["statements"]
    assert "rounding" not in usual["claim"] and exact["claim"]["rounding"] is False
    assert certificate.arrays["1.numbers"].tolist() == [1]
    first, second = model.check(path).statement.split("\n\n")[1:]
    assert "allows for the network's rounding" in first and "only in real arithmetic" in second
    assert f"row 2 is 'visits' = {rows.visits.iloc[1]}" in first and "the other rows" in first
    del exact["claim"]["rounding"]
    assert "in statement 2" in reason(FOLDER / "additive.gf", certificate.content)
