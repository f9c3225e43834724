"""A forest, alone or behind a pipeline, as a model of a table."""

import numpy as np
import pytest
from pipelines import LOANS, NUMBERS, assert_agrees, awkward_rows, forests_of, imported, prepared
from sklearn import ensemble, preprocessing
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline, make_union

import glassfold as gf

pytestmark = pytest.mark.filterwarnings("ignore::glassfold.GlassfoldWarning")
SMALL = {"n_estimators": 6, "max_depth": 4, "random_state": 0}


@pytest.mark.parametrize(
    ("steps", "forest", "target"),
    [
        ([preprocessing.StandardScaler()], ensemble.RandomForestClassifier(**SMALL), "grade"),
        (
            [
                preprocessing.QuantileTransformer(n_quantiles=50, output_distribution="normal"),
                preprocessing.FunctionTransformer(np.negative),
            ],
            ensemble.GradientBoostingClassifier(**SMALL),
            "bad",
        ),
        (
            [preprocessing.SplineTransformer()],
            ensemble.HistGradientBoostingRegressor(max_iter=6),
            "loss",
        ),
    ],
    ids=["scaled", "falling", "splines"],
)
def test_steps_on_one_column_are_folded_into_the_cuts(steps, forest, target, tmp_path):
    model = imported(source := make_pipeline(prepared(*steps), forest), target)
    assert_agrees(model, source, awkward_rows(model, -np.inf), tmp_path)
    assert isinstance(model.net[1], type(forests_of(model)[0]))


def test_steps_that_mix_columns_stay_as_layers(tmp_path):
    steps = prepared(make_union(PCA(2), preprocessing.StandardScaler()))
    model = imported(source := make_pipeline(steps, ensemble.ExtraTreesClassifier(**SMALL)))
    assert_agrees(model, source, awkward_rows(model), tmp_path)


def test_a_forest_alone_reads_categories_and_sends_new_blanks_its_own_way(tmp_path):
    source = ensemble.HistGradientBoostingClassifier(max_iter=8, monotonic_cst={"debt": 1})
    imported(source, data=LOANS.astype({"home": "category"})).save(tmp_path / "model.gf")
    model = gf.Model.load(tmp_path / "model.gf")
    assert_agrees(model, source, awkward_rows(model), tmp_path)
    assert [column.extent.allows_missing for column in model._task.columns[:3]] == [1, 0, 0]
    assert model.verify(increasing="debt").verdict == "proved"


def test_a_tie_between_classes_goes_to_the_first():
    source = ensemble.RandomForestClassifier(10, random_state=0)
    model, rows = imported(source, inputs=NUMBERS), LOANS[NUMBERS].apply(np.roll, shift=1) + 0.05
    rows["age"] = rows.age.to_numpy()[::-1]
    assert (source.predict_proba(rows)[:, 1] == 0.5).sum() > 5
    assert list(model.predict(rows)) == list(source.predict(rows))
