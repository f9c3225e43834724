"""An exported forest gives in onnxruntime what its trees give."""

import numpy as np
import onnx
import pytest
from forests import random_trees, run_trees

import glassfold as gf
from glassfold.core.primitives.forest import Forest
from glassfold.flat_graph.forests.trees import Trees
from glassfold.formats.onnx.exporting import trial
from glassfold.formats.onnx.importing.importer import Importer

pytestmark = pytest.mark.usefixtures("onnxruntime")
CUTS, LARGEST = np.array([-1e300, -0.7, 0, 0.1, 0.1 + 1e-12, 1 / 3, 2.5]), 10.1


def near_cuts(random, dtype, *shape):
    with np.errstate(over="ignore"):
        at = np.array([*CUTS, LARGEST, np.nan, np.inf], dtype)
    ends = np.array([[-np.inf], [np.inf]], dtype)
    return random.choice(np.append(at, np.nextafter(at, ends)), shape)


def exported(net, path):
    gf.to_onnx(net, path)
    onnx.checker.check_model(path, full_check=True)
    return path.read_bytes()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("largest", [LARGEST, np.inf])
def test_an_export_splits_exactly_at_every_cut(dtype, largest, tmp_path):
    for seed in range(10):
        random = np.random.default_rng(seed)
        bias = random.normal(size=1 + seed % 3)
        trees = random_trees(random, 3, len(bias), 6, 4, cuts=CUTS, with_sets=(0, 1))
        net = Forest.of(3, *Trees.of(trees, largest), bias, np.dtype(dtype))
        xs = near_cuts(random, dtype, 200, 3)
        wide = xs.astype(float)
        expected = [run_trees(trees, bias, x) for x in np.where(wide > largest, np.nan, wide)]
        (found,) = trial.run(exported(net, tmp_path / "net.onnx"), xs)
        np.testing.assert_allclose(found, expected, atol=1e-5)
        if seed < 3:  # from the graph itself, and not from the term that the file keeps
            again = Importer(onnx.load(tmp_path / "net.onnx"), "net").read(0).net
            np.testing.assert_allclose(again.batch(xs), expected, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_forest_is_exported_inside_maps_and_loops(dtype, tmp_path):
    random = np.random.default_rng(0)
    forest = Forest.of(3, *Trees.of(random_trees(random, 3, 3)), np.ones(3), np.dtype(dtype))
    cell = gf.graph(
        lambda state, x: (gf.activation("softplus")(forest(state + x)),) * 2, state=gf.Array(3)
    )
    net = (gf.map(forest) >> gf.fold(cell)).init(gf.Seq(gf.Array(3)), dtype=dtype)
    xs = random.normal(size=(5, 4, 3)).astype(dtype)
    (found,) = trial.run(exported(net, tmp_path / "net.onnx"), xs)
    np.testing.assert_allclose(found, net.batch(xs), atol=1e-5)
    np.testing.assert_allclose(gf.from_onnx(tmp_path / "net.onnx").batch(xs), found, atol=1e-5)
