"""Trees from XGBoost, LightGBM, CatBoost and scikit-learn, against those libraries themselves."""

import gzip
import json
import pickle
import re
import sys
import warnings
import zlib

import numpy as np
import pandas as pd
import pytest
from forest_sources import QUIET, ROUNDING, around, compare, fitted, predictions, saved, seen
from hypothesis import assume, example, given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeRegressor

import glassfold as gf
from glassfold.formats.forests import is_forest, read_forest
from glassfold.formats.forests.checking import check_on_made_up_rows
from glassfold.formats.forests.city_hash import city_hash
from glassfold.formats.forests.cuts import single_cuts

random, ROWS = np.random.default_rng(0), 400
FRAME = pd.DataFrame(
    {
        "size in m": random.normal(size=ROWS),
        "town": pd.Categorical(random.choice(["Ayr", "Bath", "Cork", "Derry", "Ely"], ROWS)),
        "count": random.integers(-2, 3, ROWS).astype(float),
        "zone": pd.Categorical(random.choice([3, 4, 9, 20], ROWS)),
        "owner": pd.Categorical(random.choice(["yes", "no"], ROWS)),
    }
)
is_matched = FRAME.town.isin(["Ayr", "Derry"]) ^ FRAME.zone.isin([4, 20])
score = FRAME["size in m"] + 3 * is_matched + (FRAME["count"] == 0) + (FRAME.owner == "no")
score = (score + 2 * FRAME.town.isin(["Bath", "Ayr"]) + (FRAME.zone == 9)).to_numpy()
FRAME.loc[random.random(ROWS) < 0.1, "size in m"] = np.nan
NUMBERS = FRAME.astype({"zone": float})[["size in m", "count", "zone"]]
BLANK_TOWNS = FRAME.assign(town=FRAME.town.mask(FRAME.town == "Ayr").cat.remove_categories("Ayr"))
ORDERED = FRAME.assign(town=FRAME.town.cat.as_ordered())
TARGETS = {
    "amount": np.exp(score / 4),
    "share": 1 / (1 + np.exp(3 - score)),
    "pair": np.column_stack([score, np.sin(score)]),
    "two": (score > 3).astype(int),
    "three": np.digitize(score, [2, 4]),
    "words": np.array(["low", "mid", "high"])[np.digitize(score, [2, 4])],
}
SMALL = {
    "xgboost": {"n_estimators": 4, "max_depth": 3},
    "lightgbm": {"n_estimators": 4, "num_leaves": 8, "min_data_per_group": 5, "cat_smooth": 1},
    "catboost": {"iterations": 8, "depth": 4, "learning_rate": 0.3},
}


def fit(kind, target, frame=FRAME, fitting=None, **options):
    pytest.importorskip(library := kind.partition(".")[0])
    return fitted(kind, frame, TARGETS[target], fitting, **SMALL.get(library, {}) | options)


def assert_agrees(model, frame, files=()):
    result = compare(model, frame, files)
    assert result.splits > 0
    assert result.difference <= ROUNDING[read_forest(model, seen(frame)).library]


def case(kind, target, frame=FRAME, **options):
    name = " ".join(map(str, [kind.rpartition(".")[2], target, *options.values()]))
    return pytest.param(kind, target, frame, options, id=name)


XC, XR = "xgboost.XGBClassifier", "xgboost.XGBRegressor"
LC, LR = "lightgbm.LGBMClassifier", "lightgbm.LGBMRegressor"
CC, CR = "catboost.CatBoostClassifier", "catboost.CatBoostRegressor"
SK, FILLED, FEW = "sklearn.ensemble.", NUMBERS.fillna(0.1), {"n_estimators": 3, "max_depth": 3}
CASES = [
    case(XC, "two"),
    case(XC, "three", BLANK_TOWNS, max_cat_to_onehot=1),
    case(XC, "two", booster="dart", rate_drop=0.5),
    case(XC, "two", objective="multi:softprob", num_class=2),
    case(XC, "three", NUMBERS, multi_strategy="multi_output_tree"),
    case(XC, "three", objective="multi:softmax"),
    case(XC, "two", NUMBERS, tree_method="exact", gamma=8, enable_categorical=False),
    case("xgboost.XGBRFClassifier", "three"),
    case("xgboost.XGBRFRegressor", "amount"),
    case(XR, "pair"),
    case(XR, "pair", NUMBERS, multi_strategy="multi_output_tree"),
    case(XR, "share", objective="reg:logistic"),
    case(XR, "share", objective="binary:logistic"),
    case(XR, "amount", objective="reg:quantileerror", quantile_alpha=0.2),
    *(case(XR, "amount", objective=o) for o in ("count:poisson", "reg:gamma", "reg:tweedie")),
    *(case(XR, "amount", objective=f"reg:{o}error") for o in ("absolute", "squaredlog")),
    case(LC, "two", BLANK_TOWNS, sigmoid=0.7),
    case(LC, "words"),
    case(LC, "three", objective="multiclassova", sigmoid=2),
    case(LC, "two", ORDERED, zero_as_missing=True),
    case(LC, "two", use_missing=False),
    case(LC, "three", boosting_type="rf", subsample=0.7, subsample_freq=1),
    case(LR, "amount", boosting_type="dart", drop_rate=0.5, skip_drop=0),
    case(LR, "amount", reg_sqrt=True),
    *(case(LR, "share", objective=o) for o in ("cross_entropy", "cross_entropy_lambda")),
    *(case(LR, "amount", objective=o) for o in ("poisson", "tweedie", "quantile", "huber")),
    case(CC, "two", max_ctr_complexity=4),
    case(CC, "words", max_ctr_complexity=3, nan_mode="Max"),
    case(CC, "three", loss_function="MultiClassOneVsAll", one_hot_max_size=9),
    case(CC, "two", loss_function="MultiClass", grow_policy="Lossguide"),
    case(CC, "two", NUMBERS, grow_policy="Depthwise"),
    case(CR, "amount", max_ctr_complexity=4, simple_ctr=["Buckets:TargetBorderCount=3", "Counter"]),
    case(CR, "amount", simple_ctr=["BinarizedTargetMeanValue", "Borders:TargetBorderCount=3"]),
    case(CR, "amount", loss_function="Poisson"),
    case(CR, "amount", loss_function="Tweedie:variance_power=1.5", ignored_features=[1]),
    case(CR, "pair", loss_function="MultiRMSE", one_hot_max_size=9),
    case("sklearn.tree.DecisionTreeClassifier", "words", NUMBERS, max_depth=5),
    case("sklearn.tree.ExtraTreeRegressor", "pair", NUMBERS, max_depth=5),
    case(SK + "RandomForestClassifier", "two", NUMBERS, **FEW),
    case(SK + "ExtraTreesRegressor", "amount", NUMBERS, **FEW),
    case(SK + "BaggingClassifier", "three", NUMBERS, n_estimators=3, max_samples=4, max_features=2),
    case(SK + "AdaBoostClassifier", "two", FILLED, n_estimators=4),
    case(SK + "AdaBoostClassifier", "three", FILLED, n_estimators=4),
    case(SK + "GradientBoostingClassifier", "two", FILLED, loss="exponential", **FEW),
    case(SK + "GradientBoostingClassifier", "three", FILLED, **FEW),
    case(SK + "GradientBoostingRegressor", "amount", FILLED, loss="huber", init="zero", **FEW),
    case(SK + "HistGradientBoostingClassifier", "words", BLANK_TOWNS, max_iter=3),
    case(SK + "HistGradientBoostingRegressor", "amount", max_iter=3, loss="poisson"),
]


@pytest.mark.parametrize(("kind", "target", "frame", "options"), CASES)
def test_an_import_agrees_with_its_source_at_every_split(kind, target, frame, options, tmp_path):
    model = fit(kind, target, frame, **options)
    assert_agrees(model, frame, saved(model, tmp_path))
    forest = read_forest(model, seen(frame))
    assert forest.is_classifier == hasattr(model, "predict_proba")
    assert forest.classes in (None, tuple(getattr(model, "classes_", ())))
    assert len(forest.forest.bias) == {"pair": 2, "three": 3, "words": 3}.get(target, 1)


def raw(source, rows, **options):
    return np.asarray(gf.from_forest(source, **options).batch(np.array(rows, float)))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A file of each format, by its name, with the model that it holds."""
    models = fit(XC, "two"), fit(LC, "two"), fit(CC, "two", max_ctr_complexity=4)
    paths = [(p, model) for model in models for p in saved(model, tmp_path_factory.mktemp("m"))]
    return dict(zip(FORMATS, paths, strict=True))


FORMATS = "XGBoost JSON", "XGBoost UBJSON", "LightGBM text", "CatBoost JSON"


@given(st.floats(allow_nan=False) | st.floats(allow_nan=False, width=32), st.booleans())
@example(3.4028234663852886e38, False)
@example(-3.4028234663852886e38, True)
@example(0.0, True)
def test_a_cut_is_the_last_number_that_passes_in_float32(threshold, strict):
    assume(threshold > -np.inf and (strict or threshold < np.inf))
    cut = single_cuts([threshold], strict=strict)[0]
    with np.errstate(over="ignore"):
        last, following = np.array([cut, np.nextafter(cut, np.inf)]).astype("f").astype(float)
    assert last < threshold <= following if strict else last <= threshold < following


def test_words_of_every_length_are_hashed_as_catboost_hashes_them(tmp_path):
    catboost = pytest.importorskip("catboost")
    text = "Zürich, " + "".join(np.random.default_rng(0).choice([*"abcdefgh"], 200))
    frame = pd.DataFrame({"word": [text[:size] for size in range(200)], "x": np.arange(200)})
    pool = catboost.Pool(frame, np.arange(200), cat_features=["word"], thread_count=1)
    model = catboost.CatBoostRegressor(1, **QUIET["catboost"]).fit(pool)
    model.save_model(str(path := tmp_path / "model.json"), format="json", pool=pool)
    stored = json.loads(path.read_bytes())["features_info"]["cat_features_hash"]
    ours = {word: city_hash(word.encode()) % 2**32 for word in frame.word}
    assert ours == {each["value"]: each["hash"] for each in stored}


def test_statistics_of_combinations_are_a_first_forest_of_whole_numbers():
    pytest.importorskip("catboost")
    is_odd = FRAME.town.isin(["Ayr", "Cork"]) ^ (FRAME.owner == "no")
    target = (
        score + 3 * is_odd + 4 * (FRAME.owner == "no") + 5 * (FRAME["count"] > 0) * (1 + is_odd)
    )
    model = fitted(CR, FRAME, target, iterations=60, learning_rate=0.2, max_ctr_complexity=4)
    forest = read_forest(model, seen(FRAME))
    bins = np.asarray(forest.statistics.values)
    assert len(forest.statistics.trees) == len(forest.statistics.bias) > 3
    assert np.array_equal(bins, bins.round())
    assert {1, 2, 3, 4} <= {*forest.statistics.trees.edges}  # a number and a one-hot feature too
    assert_agrees(model, FRAME)


def test_a_sparse_table_of_combinations_is_read_whole():
    pytest.importorskip("catboost")
    random = np.random.default_rng(0)
    pairs = random.integers(0, 40, (90, 2))[random.integers(90, size=1500)]  # few of the 1,600
    frame = pd.DataFrame(pairs, columns=["a", "b"]).astype("category")
    model = fitted(CR, frame, np.sin(pairs.prod(1)), iterations=10, max_ctr_complexity=2)
    assert read_forest(model, seen(frame)).statistics is not None
    assert_agrees(model, frame)


def test_catboost_needs_its_categories_and_says_if_some_are_lacking(files):
    path, _ = files["CatBoost JSON"]
    with pytest.raises(gf.GlassfoldError, match="only hashes of the categories of 'town'"):
        gf.from_forest(path)
    with pytest.warns(gf.GlassfoldWarning, match="categories of 'town' that were not given"):
        read_forest(path, seen(FRAME) | {"town": ["Ayr", "Bath"]})


def test_catboost_keeps_its_scale_its_threshold_and_the_classes_that_it_saw(tmp_path):
    model = fit(CC, "two", NUMBERS)
    model.set_scale_and_bias(0.5, 2.0), model.set_probability_threshold(0.25)
    assert_agrees(model, NUMBERS, saved(model, tmp_path))
    assert read_forest(model).threshold == 0.25
    model = fitted(CC, NUMBERS, TARGETS["three"] * 2, iterations=3, classes_count=5)
    forest = read_forest(model)
    assert forest.classes == (0, 2, 4)
    expected = predictions(model, NUMBERS)[:, ::2]
    np.testing.assert_allclose(forest.run(NUMBERS.to_numpy().T), expected, atol=1e-12)
    np.testing.assert_allclose(softmax(raw(model, NUMBERS), 1), expected, atol=1e-12)


NOISE = {"eval_set": [(FRAME, np.where(np.arange(ROWS) % 3, TARGETS["three"], 1))]}


def test_xgboost_stops_at_the_best_round_where_its_own_predict_does(tmp_path):
    options = {"n_estimators": 30, "early_stopping_rounds": 2, "num_parallel_tree": 2}
    model = fit(XC, "three", FRAME, NOISE | {"verbose": False}, learning_rate=0.9, **options)
    booster = model.get_booster()
    assert model.best_iteration + 1 < booster.num_boosted_rounds()
    assert_agrees(model, FRAME, saved(model, tmp_path))
    for source in (booster, *saved(booster, tmp_path)):
        assert len(gf.from_forest(source).trees) == 6 * booster.num_boosted_rounds()


def test_lightgbm_and_catboost_stop_at_the_best_round(tmp_path):
    lightgbm = pytest.importorskip("lightgbm")
    data = lightgbm.Dataset(FRAME, TARGETS["three"])
    settings = QUIET["lightgbm"] | {"learning_rate": 0.5, "early_stopping_round": 2}
    valid = lightgbm.Dataset(*NOISE["eval_set"][0], reference=data)
    booster = lightgbm.train(settings, data, 30, [valid], keep_training_booster=True)
    assert booster.best_iteration < booster.num_trees()
    assert_agrees(booster, FRAME, saved(booster, tmp_path))
    model = fit(CC, "three", FRAME, NOISE, iterations=40, early_stopping_rounds=2)
    assert model.tree_count_ < 40
    assert_agrees(model, FRAME, saved(model, tmp_path))


@pytest.mark.parametrize("missing", [0.0, -1.0])
def test_xgboost_has_its_own_missing_value(missing):
    assert_agrees(fit(XR, "amount", FILLED, missing=missing), FILLED)


def test_xgboost_reads_categories_by_name_in_any_order():
    model, towns = fit(XR, "amount"), [*FRAME.town.cat.categories]
    reordered = FRAME.assign(town=FRAME.town.cat.reorder_categories(towns[::-1]))
    rows = FRAME.assign(town=FRAME.town.cat.codes, owner=FRAME.owner.cat.codes)
    np.testing.assert_allclose(raw(model, rows)[:, 0], model.predict(reordered), rtol=1e-6)


def test_categories_that_xgboost_cuts_short_come_from_the_data(tmp_path):
    names = ["Ayr", "Béthune", "Besançon Ville", "Köln", "Örebrö"]
    frame = FRAME.assign(town=pd.Categorical(np.array(names)[FRAME.town.cat.codes]))
    model = fit(XR, "amount", frame)
    assert read_forest(model, seen(frame)).categories[1].values == tuple(sorted(names))
    assert_agrees(model, frame, saved(model, tmp_path))
    with pytest.raises(gf.GlassfoldError, match="cut short the categories of 'town'"):
        gf.from_forest(model)


@pytest.mark.parametrize("kind", [XR, LR])
def test_codes_without_names_are_rounded_as_the_library_rounds_them(kind):
    codes = NUMBERS.assign(count=NUMBERS["count"] + 2).to_numpy()
    if kind == XR:
        model = fit(kind, "amount", pd.DataFrame(codes), feature_types=["q", "c", "c"])
    else:
        model = fit(kind, "amount", pd.DataFrame(codes), {"categorical_feature": [1, 2]})
    assert read_forest(model).unnamed == {1, 2}
    tried = [np.nan, 1e9, *around(np.arange(-2.0, 22, 0.5))]
    rows = np.array([[0.3, a, b] for x in tried for a, b in ((x, 9), (2, x))])
    np.testing.assert_allclose(raw(model, rows)[:, 0], predictions(model, rows)[:, 0], rtol=1e-6)


def test_lightgbm_does_not_guess_which_column_its_categories_are_of():
    frame = pd.DataFrame({"rooms": FRAME.town.cat.codes[::-1].to_numpy(), "town": ORDERED.town})
    model = fit(LR, "amount", frame)
    with pytest.raises(gf.GlassfoldError, match="does not say which columns"):
        gf.from_forest(model)
    assert [*read_forest(model, seen(frame) | {"rooms": range(5)}).categories] == [1]


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_needs_no_library_and_no_ending(name, files, tmp_path, monkeypatch):
    path, model = files[name]
    expected = gf.from_forest(model, categories=seen(FRAME))
    forms = [path.read_bytes(), gzip.compress(path.read_bytes())]
    if "UBJSON" not in name:
        text = path.read_text().replace("\n", "\r\n")
        forms += [text.encode("utf-8-sig"), text.encode("utf-16")]
    (copy := tmp_path / "model").write_bytes(forms[-1])
    assert check_on_made_up_rows(read_forest(copy, seen(FRAME))).difference < 1e-6
    monkeypatch.setitem(sys.modules, name.split()[0].lower(), None)
    for content in forms:
        copy.write_bytes(content)
        assert is_forest(copy)
        assert read_forest(copy, seen(FRAME)).hindrance == "it is not installed"
        assert gf.from_forest(copy, categories=seen(FRAME)) == expected


@pytest.mark.parametrize("change", [("[3,", "[99,"), ('"parents":[', '"parents":[7,')])
def test_a_file_that_the_installed_library_cannot_open_is_read_unchecked(change, files, tmp_path):
    path, model = files["XGBoost JSON"]
    (copy := tmp_path / "model").write_text(change[1].join(path.read_text().rsplit(change[0], 1)))
    forest = read_forest(copy)
    assert forest.net == gf.from_forest(model)
    assert "installed version cannot open" in str(check_on_made_up_rows(forest))


@pytest.mark.parametrize("name", FORMATS)
def test_an_import_saves_and_a_foreign_file_is_named_for_what_it_is(name, files, tmp_path):
    path, _ = files[name]
    gf.save(net := read_forest(path, seen(FRAME)).with_link(), tmp_path / "net.gf")
    assert gf.load(tmp_path / "net.gf") == net
    assert not is_forest(tmp_path / "net.gf")
    for load in (gf.load, gf.Model.load):
        with pytest.raises(gf.GlassfoldError, match=f"{name.split()[0]} model.*glassfold import"):
            load(path)


@pytest.mark.parametrize("name", FORMATS)
def test_a_spoiled_file_gives_a_network_or_a_clear_error(name, files, tmp_path):
    whole, path, random = files[name][0].read_bytes(), tmp_path / "m", np.random.default_rng(0)
    for end in np.linspace(40, len(whole) - 5, 20, dtype=int):
        path.write_bytes(whole[:end])
        with pytest.raises(gf.GlassfoldError, match=r"cannot be read as one: it is cut short"):
            read_forest(path, seen(FRAME))
    numbers, refusals = [*re.finditer(rb"-?\d[\d.]*|[\0-\x20]{4}", whole)], []
    for number in random.choice(np.array(numbers), 150):
        other = random.choice([b"-1", b"0", b"7", b"9" * 12, b"1e999", b"[]", b"null", b"\xff" * 4])
        path.write_bytes(whole[: number.start()] + other + whole[number.end() :])
        try:
            with warnings.catch_warnings(action="ignore", category=gf.GlassfoldWarning):
                read_forest(path, seen(FRAME))
        except gf.GlassfoldError as error:
            refusals.append(str(error))
    assert refusals
    assert not [each for each in refusals if "damaged" in each]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"learner":' + b"[" * 100_000, "cannot be read as one"),
        (b"{i\x07learner" + b"[" * 100_000, "cannot be read as one"),
        (b"{i\x07learner[$d#L" + b"\x7f" * 8, "cut short"),
        (b"{i\x07learner[#L" + b"\x7f" * 8, "cut short"),
        (b'{"learner": {}}', "it has no 'gradient_booster'"),
        (pickle.dumps(LinearRegression()), "is a pickle.*can run code"),
        (zlib.compress(pickle.dumps(LinearRegression()), 3), "is a pickle"),
        (b'<?xml version="1.0"?>\n<PMML>', "a model in PMML"),
        (b"binf" + bytes(200), "old binary format.*save_model"),
        (b"a,b\n1,2\n", "is not XGBoost's JSON"),
        (b"", "is not XGBoost's JSON"),
    ],
    ids=range(11),
)
def test_files_that_cannot_be_read_are_refused_by_name(content, message, tmp_path):
    (path := tmp_path / "model.json").write_bytes(content)
    with pytest.raises(gf.GlassfoldError, match=message):
        gf.from_forest(path)


def test_a_huge_file_is_refused_before_it_is_read(tmp_path):
    with (path := tmp_path / "model.json").open("wb") as file:
        file.write(b'{"learner":'), file.truncate(2**30 + 1)
    with pytest.raises(gf.GlassfoldError, match="bytes, which is glassfold's limit"):
        gf.from_forest(path)


def test_the_other_formats_of_the_libraries_are_refused_with_a_remedy(files, tmp_path):
    files["CatBoost JSON"][1].save_model(str(tmp_path / "binary"))
    files["XGBoost JSON"][1].get_booster().dump_model(tmp_path / "text")
    files["XGBoost JSON"][1].get_booster().dump_model(tmp_path / "json", dump_format="json")
    (tmp_path / "dump").write_text(json.dumps(files["LightGBM text"][1].booster_.dump_model()))
    for name in ("binary", "text", "json", "dump"):
        assert is_forest(tmp_path / name)
        for load in (gf.from_forest, gf.load):
            with pytest.raises(gf.GlassfoldError, match=r"does not read\..*save_model"):
                load(tmp_path / name)


@pytest.mark.parametrize(
    ("kind", "target", "options", "message"),
    [
        (XR, "amount", {"booster": "gblinear"}, "gblinear"),
        (XR, "amount", {"objective": "survival:cox"}, "objective survival:cox"),
        (XC, "two", {"objective": "binary:hinge"}, "objective binary:hinge"),
        (XR, "amount", {"n_estimators": 0}, "no trees"),
        (LR, "amount", {"linear_tree": True}, "linear leaves"),
        (CR, "amount", {"loss_function": "RMSEWithUncertainty"}, "objective RMSEWithUncertainty"),
        (SK + "AdaBoostRegressor", "amount", {"n_estimators": 2}, "median"),
        (SK + "BaggingRegressor", "amount", {"estimator": LinearRegression()}, "decision trees"),
        (SK + "GradientBoostingRegressor", "amount", FEW | {"init": LinearRegression()}, "starts"),
    ],
)
def test_models_that_cannot_be_imported_are_refused_by_name(kind, target, options, message):
    model = fit(kind, target, FILLED, **options)
    with pytest.raises(gf.GlassfoldError, match=message):
        gf.from_forest(model)


def test_quantiles_that_a_later_xgboost_sorts_are_refused(tmp_path):
    model = fit(XR, "amount", objective="reg:quantileerror", quantile_alpha=[0.2, 0.8])
    document = json.loads((path := saved(model, tmp_path)[0]).read_bytes())
    path.write_text(json.dumps(document | {"version": [3, 2, 0]}))
    assert read_forest(path).net.cod == gf.Array(2)
    path.write_text(json.dumps(document | {"version": [3, 4, 1]}))
    with pytest.raises(gf.GlassfoldError, match="several quantiles"):
        read_forest(path)


def test_statistics_that_catboost_does_not_export_are_refused():
    twice = ["Borders:TargetBorderCount=1", "Borders:TargetBorderCount=3"]
    for model in (fit(CR, "pair", loss_function="MultiRMSE"), fit(CR, "amount", simple_ctr=twice)):
        with pytest.raises(gf.GlassfoldError, match="does not export them all"):
            read_forest(model, seen(FRAME))


@pytest.mark.parametrize("kind", [XC, LR, CC, SK + "RandomForestRegressor"])
def test_a_model_must_be_fitted(kind):
    module, _, name = kind.rpartition(".")
    with pytest.raises(gf.GlassfoldError, match="not fitted yet"):
        gf.from_forest(getattr(pytest.importorskip(module), name)())


def test_a_model_that_predicts_otherwise_than_its_trees_is_refused():
    class Doubled(DecisionTreeRegressor):
        def predict(self, rows):
            return 2 * super().predict(rows)

    with pytest.raises(gf.GlassfoldError, match="differs from scikit-learn"):
        gf.from_forest(Doubled(max_depth=2).fit(FILLED, TARGETS["amount"]))
