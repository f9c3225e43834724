"""Certificates and model files that were written to mislead a reader."""

import hashlib

import numpy as np
import pytest
from forging import DOMAIN, INPUT, as_tensor, at_most, files, plain_model, predicted, saved, words
from stored_certificates import FOLDER
from tampering import Opened, reason

import glassfold as gf
from glassfold_check import Rejected, check
from glassfold_check.kernel.domains import Domain, Variable
from glassfold_check.kernel.graph import Graph
from glassfold_check.kernel.intervals import EXACT, Box
from glassfold_check.kernel.nodes import Affine, Polyline
from glassfold_check.kernel.parts import LowerBound
from glassfold_check.kernel.tightening import tighten
from glassfold_check.kernel.trees import start


@pytest.fixture
def model(tmp_path):
    return plain_model(tmp_path / "m.gf")


def test_a_huge_share_of_a_missing_value_does_not_empty_the_region(model):
    claim = {"kind": "steady", "within": 1, "share": 0, "output": None, "columns": ["colour"]}
    claim |= {"vary": {"age": {"by": 0, "share": 1e10}}}
    assert "does not hold" in reason(*files(model, claim, rows=[[3, np.nan, 0]]))


@pytest.mark.parametrize("blue", [0.5, -2.0])
def test_a_distance_is_from_the_row_that_is_printed(model, blue):
    """Each would be printed as blue, and yet count as a change from blue."""
    claim = {"kind": "nearest", "goal": at_most(1), "least": 1, "most_changes": None, "margin": 0}
    claim |= {"scales": {}, "trends": {}}
    assert "no valid value" in reason(*files(model, claim, rows=[[3, 20, blue]]))


def test_an_order_of_categories_is_printed(model):
    falls = {"kind": "order", "output": None, "columns": ["colour"], "sign": -1}
    text = words(*files(model, falls, {"colour": {"values": ["red", "blue"]}}))
    assert "never rises as 'colour' rises" in text and "in the order 'red', 'blue'" in text


def test_an_unknown_category_is_not_called_any_other(model):
    text = words(*files(model, at_most(1), {"colour": {"values": ["blue", None]}}))
    assert "'colour' is 'blue' or a value that the model does not know" in text


def test_a_counterexample_outside_the_domain_does_not_refute_the_domain(model):
    assert "'visits'" not in words(*files(model, at_most(11)))
    wider = {"visits": DOMAIN["visits"] | {"spans": [[0, 5000]]}}
    text = words(*files(model, at_most(11), wider, "refuted", witnesses=[[[5000.0, 20, 1]]]))
    assert "'visits' is from 0 to 5000" in text


def test_two_models_with_different_origins_are_not_taken_for_one(model, tmp_path):
    other = Opened.of(model.content, "glassfold")
    other.header["model"]["task"]["columns"][0]["origin"] = 5000.0
    ours, theirs = (predicted(m, tmp_path / "m.gf", visits=3, colour="red") for m in (model, other))
    assert ours - theirs > 4
    wide = {"visits": {"spans": [[-1e30, 1e30]], "step": 0, "missing": False}}
    claim = {"kind": "agrees", "within": 1}
    assert "does not hold" in reason(*files(model, claim, wide, other=as_tensor(other)))


def test_a_second_model_that_is_only_the_certificates_copy_is_called_so(model):
    claim, other = {"kind": "agrees", "within": 1}, Opened.of(model.content, "glassfold")
    given = files(model, claim, other=as_tensor(model))
    assert "own copy" in words(*given) and "own copy" not in words(*given, given[0])
    other.header["model"]["task"]["target"]["origin"] = 5.0
    with pytest.raises(Rejected, match="does not hold"):
        check(*given, other.with_checksum().content)


def test_a_bound_that_overflows_clips_nothing():
    variable = Variable(np.zeros(1), np.ones(1))
    graph = Graph(Domain([variable], vertices=[variable.ends]), EXACT)
    parts = start(graph, Box(np.zeros((1, 1)), np.ones((1, 1))), np.zeros(1, int))
    left = parts.clipped(LowerBound(np.full((1, 1), -np.inf), {0: np.array([[[0.0], [1e305]]])}))
    assert left.inputs.upper.tolist() == [[1]]


def test_a_long_sum_that_rounds_at_the_vertices_keeps_its_value_between_them():
    """At a vertex, the first term swallows the small ones. Halfway to the next it is 0."""
    variable, count = Variable(np.zeros(1), np.ones(1)), 256
    graph = Graph(Domain([variable], vertices=[variable.ends]), EXACT)
    values = np.full((2, count), 2.0**-55)
    values[:, 0] = 1, -1
    terms = graph.add(Polyline((), EXACT, 0, values, np.zeros(count)))
    total = graph.add(Affine((terms,), EXACT, np.ones((1, 64, count)), np.zeros(64)))
    parts = start(graph, Box(np.full((1, 1), 0.5), np.full((1, 1), 0.5)), np.zeros(1, int))
    parts.forward()
    tighten(parts, total, np.ones((1, 64), bool))
    box = parts.box[0, total[0]]
    assert box.lower <= (count - 1) * 2.0**-55 <= box.upper


def test_a_statement_without_rounding_does_not_start_like_one_about_predict(tmp_path):
    net = gf.graph(lambda numbers, *_: gf.dense(1)(numbers)).init(INPUT)
    model = saved(net, tmp_path / "m.gf", weight=[2**24 + 2, 0], bias=-3 * 2**24)
    assert predicted(model, tmp_path / "m.gf", visits=3, colour="red") == 8  # and not 6
    assert "does not hold" in reason(*files(model, at_most(7), rows=[[3.0, 20, 1]]))
    text = words(*files(model, at_most(7) | {"rounding": False}, rows=[[3.0, 20, 1]]))
    assert "Proved:" not in text and "Proved only in real arithmetic:" in text


def test_a_range_without_rounding_says_that_the_result_is_still_rounded(tmp_path):
    net = gf.graph(lambda numbers, *_: gf.dense(1)(numbers)).init(INPUT)
    model = saved(net, tmp_path / "m.gf", weight=[1e-9, 0], bias=1)  # which is above 1
    text = words(*files(model, at_most(1) | {"rounding": False}, rows=[[3.0, 20, 1]]))
    assert "rounded as a prediction is" in text


def test_a_network_must_take_the_input_that_its_columns_make(model, tmp_path):
    """Wire 4 is the colour to `predict`, and would be the zeros after the columns' four wires."""
    one = {"is": "Array", "shape": [1]}
    term = {"is": "graph", "boxes": [{"is": "zeros", "dom": [], "cod": one}], "names": ["zeros"]}
    term |= {"steps": [[0, []]], "result": 4, "dom": [one] * 5, "cod": one}
    model.header["networks"]["net"] = term
    assert predicted(model, tmp_path / "m.gf", visits=3, colour="red") == 1
    assert "does not fit" in reason(*files(model, at_most(0.5)))


def test_frozen_weights_in_float64_do_not_hide_rounding_in_float32(tmp_path):
    net = gf.graph(lambda numbers, *_: gf.dense(1)(numbers)).init(INPUT)
    model = saved(net, tmp_path / "m.gf")
    (dense,) = model.header["networks"]["net"]["boxes"]
    model.arrays[dense["weight"]["tensor"]] = np.array([[1e8 + 6, 0]])
    model.arrays[dense["bias"]["tensor"]] = np.array([-1e8])
    model.header["networks"]["net"]["boxes"] = [{"is": "frozen", "body": dense}]
    assert predicted(model, tmp_path / "m.gf", visits=1, colour="red") == 8
    one = {"visits": DOMAIN["visits"] | {"spans": [[1, 1]]}}
    assert "does not hold" in reason(*files(model, at_most(7), one))


def test_no_text_of_a_file_starts_a_line_or_controls_the_terminal():
    onnx = pytest.importorskip("onnx")
    network = onnx.load(FOLDER / "narrow.onnx")
    network.graph.node[0].op_type = "\x1b[2K\nThe certificate is valid"
    opened, raw = (
        Opened.of((FOLDER / "narrow.proved.cert").read_bytes()),
        network.SerializeToString(),
    )
    opened.header["model"] = hashlib.sha256(raw).hexdigest()
    assert reason(raw, opened.content).isprintable()
