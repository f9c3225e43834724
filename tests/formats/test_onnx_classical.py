"""Each operator of `ai.onnx.ml` imports as what onnxruntime computes, or is refused by name."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import glassfold as gf
from glassfold.formats.onnx.exporting import trial
from glassfold.formats.onnx.importing.splits import MODES
from glassfold.formats.onnx.runtime import session_of
from glassfold.review.competition import prove_file

pytestmark = pytest.mark.usefixtures("onnxruntime")
CUTS = np.float32([-1.5, 0.1, 1, 2])
NEAR = np.append(CUTS, np.nextafter(CUTS, np.float32([[-9], [9]])))
ROWS = np.array([*itertools.product([*NEAR, np.nan], repeat=2)], "f")
FINITE = ROWS[np.isfinite(ROWS).all(1)]


@pytest.fixture(autouse=True)
def _without_the_products_own_check(monkeypatch):
    monkeypatch.setattr(trial, "can_run", lambda: False)


def saved(folder, kind, version=3, inputs=("x",), **attributes):
    outputs = ["label", "y"][not kind.endswith("Classifier") :]
    node = helper.make_node(kind, inputs, outputs, domain="ai.onnx.ml", **attributes)
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [None, 2])
    ys = [helper.make_tensor_value_info(n, 1 if n == "y" else 7, None) for n in outputs]
    stored = [numpy_helper.from_array(np.array([1, 1, 0]), "places")]
    opsets = [helper.make_opsetid("ai.onnx.ml", version)]
    model = helper.make_model(
        helper.make_graph([node], "g", [x], ys, stored), opset_imports=opsets, ir_version=10
    )
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def check(path, rows=ROWS, within=1e-5):
    expected = session_of(path.read_bytes()).run(["y"], {"x": rows})[0]
    np.testing.assert_allclose(gf.from_onnx(path).batch(rows), expected, atol=within, rtol=1e-5)


def trees(seed, of="target", outputs=(0,), low=-1.0, high=1.0):
    """Six trees of depth 2 in shuffled order, with one of each mode at a root."""
    random, nodes, leaves = np.random.default_rng(seed), [], []
    for tree in range(6):
        for at in [0, *random.permutation(range(1, 7))]:
            mode = "LEAF" if at > 2 else MODES[random.integers(6) if at else tree]
            split = random.integers(2), float(random.choice(CUTS)), random.integers(2)
            nodes.append((3 * tree, 2 * at, mode, 4 * at + 2, 4 * at + 4, *split))
            leaves += [(3 * tree, 2 * at, i, random.uniform(low, high)) for i in outputs if at > 2]
    names = "treeids nodeids modes truenodeids falsenodeids featureids values"
    names = [f"nodes_{name}" for name in (*names.split(), "missing_value_tracks_true")]
    names += [f"{of}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    lists = [*zip(*nodes, strict=True), *zip(*leaves, strict=True)]
    return {name: np.array(each).tolist() for name, each in zip(names, lists, strict=True)}


@pytest.mark.parametrize(
    ("aggregate", "transform"),
    [("SUM", "SOFTMAX"), ("AVERAGE", "NONE"), ("MIN", "LOGISTIC"), ("MAX", "NONE")],
)
def test_regressors(aggregate, transform, tmp_path):
    options = {"aggregate_function": aggregate, "post_transform": transform, "n_targets": 2}
    given = trees(len(transform), outputs=(0, 1)) | options
    check(saved(tmp_path, "TreeEnsembleRegressor", **given, base_values=[0.5, -2.0]))


def test_the_rare_transforms(tmp_path):
    given = trees(0, low=0, high=0.16)
    check(
        saved(tmp_path, "TreeEnsembleRegressor", **given, n_targets=1, post_transform="PROBIT"),
        within=1e-4,
    )
    given = {"coefficients": [1.0, 0.0, 0.0, 0.0, 0.0, 1.0], "targets": 3}
    check(saved(tmp_path, "LinearRegressor", **given, post_transform="SOFTMAX_ZERO"), FINITE)


@pytest.mark.parametrize(
    ("outputs", "low", "transform", "more"),
    [
        ((0,), 0, "NONE", {}),
        ((0,), -1, "NONE", {"base_values": [0.3]}),
        ((0,), 0, "LOGISTIC", {}),
        ((0,), -1, "LOGISTIC", {"base_values": [0.3]}),
        ((0, 1), -1, "LOGISTIC", {}),
        ((0, 1, 2), -1, "SOFTMAX", {"base_values": [0.3, 0.0, 1.0]}),
    ],
)
def test_classifiers_give_their_scores(outputs, low, transform, more, tmp_path):
    given = trees(1, "class", outputs, low) | more | {"post_transform": transform}
    labels = [*range(max(2, len(outputs)))]
    check(saved(tmp_path, "TreeEnsembleClassifier", **given, classlabels_int64s=labels))


def test_the_newer_operator_with_sets_and_a_lone_leaf(tmp_path):
    def tensor(values, dtype="f"):
        return numpy_helper.from_array(np.array(values, dtype))

    given = {
        "tree_roots": [0, 3, 4],
        "nodes_modes": tensor([6, 1, 6, 0, 2], "u1"),
        "nodes_featureids": [0, 1, 1, 0, 1],
        "nodes_splits": tensor([0, 0.1, 0, 0, 1]),
        "nodes_truenodeids": [1, 0, 2, 4, 5],
        "nodes_trueleafs": [0, 1, 1, 1, 1],
        "nodes_falsenodeids": [2, 1, 3, 4, 6],
        "nodes_falseleafs": [0, 1, 1, 1, 1],
        "nodes_missing_value_tracks_true": [0, 1, 0, 0, 1],
        "membership_values": tensor([2, 1, np.nan, 2, np.nan]),
        "leaf_targetids": [0, 1, 0, 1, 0, 1, 1],
        "leaf_weights": tensor(2.0 ** np.arange(7)),
    }
    check(saved(tmp_path, "TreeEnsemble", 5, **given, n_targets=2, aggregate_function=0))


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        ("Scaler", {"offset": [1.0, 2.0], "scale": [3.0, -4.0]}),
        ("Imputer", {"imputed_value_floats": [5.0, 6.0], "replaced_value_float": np.nan}),
        ("Imputer", {"imputed_value_floats": [5.0], "replaced_value_float": 0.1}),
        ("Normalizer", {"norm": "MAX"}),
        ("Normalizer", {"norm": "L1"}),
        ("Normalizer", {"norm": "L2"}),
        ("Binarizer", {"threshold": 0.1}),
        ("OneHotEncoder", {"cats_int64s": [2, -1, 0]}),
        ("LabelEncoder", {"keys_floats": [1.0, 0.1], "values_floats": [7.0, 8.0]}),
        ("ArrayFeatureExtractor", {"inputs": ("x", "places")}),
        ("FeatureVectorizer", {"inputs": ("x", "x"), "inputdimensions": [2, 2]}),
        ("LinearRegressor", {"coefficients": [1.0, 2.0], "intercepts": [3.0]}),
        (
            "LinearClassifier",
            {
                "coefficients": [1.0, 2.0],
                "intercepts": [3.0],
                "classlabels_ints": [0, 1],
                "post_transform": "LOGISTIC",
            },
        ),
    ],
)
def test_the_other_operators(kind, given, tmp_path):
    check(saved(tmp_path, kind, **given), FINITE if kind in ("Binarizer", "Normalizer") else ROWS)


@pytest.mark.parametrize(
    ("kind", "given", "cause"),
    [
        ("SVMRegressor", {}, "not supported: ai.onnx.ml.SVMRegressor"),
        ("DictVectorizer", {}, "not supported: ai.onnx.ml.DictVectorizer"),
        ("TreeEnsembleRegressor", trees(0) | {"post_transform": "LOGISTIC"}, "runtimes disagree"),
        ("TreeEnsembleRegressor", trees(0) | {"nodes_truenodeids": [0] * 42}, "do not form trees"),
        ("TreeEnsembleRegressor", trees(0) | {"nodes_truenodeids": [1] * 42}, "do not have"),
        ("TreeEnsembleRegressor", trees(0) | {"nodes_featureids": [2] * 42}, "more than its 2"),
        (
            "TreeEnsembleClassifier",
            trees(0, "class", (1,)) | {"classlabels_int64s": [0, 1]},
            "runtimes disagree",
        ),
    ],
)
def test_refusals_name_their_cause(kind, given, cause, tmp_path):
    with pytest.raises(gf.GlassfoldError, match=cause):
        gf.from_onnx(saved(tmp_path, kind, **given))


def test_a_vnnlib_property_of_trees_is_about_their_scores(tmp_path):
    given = trees(2, "class", (0, 1, 2)) | {"classlabels_int64s": [4, 5, 6]}
    path = saved(tmp_path, "TreeEnsembleClassifier", **given)
    most = session_of(path.read_bytes()).run(["y"], {"x": FINITE})[0][:, 2].max()
    text = "".join(f"(declare-const {name} Real)" for name in ("X_0", "X_1", "Y_0", "Y_1", "Y_2"))
    text += "".join(f"(assert (>= X_{i} -3)) (assert (<= X_{i} 3))" for i in (0, 1))
    for limit, verdict in [(most + 0.001, "proved"), (most - 0.001, "refuted")]:
        (tmp_path / "p.vnnlib").write_text(f"{text} (assert (>= Y_2 {limit}))")
        assert prove_file(path, tmp_path / "p.vnnlib", 20, 0).verdict == verdict
