"""A small certificate cannot make the checker work long or fill the memory."""

import hashlib
import time
import tracemalloc
import zlib

import numpy as np
import pytest
from forging import DOMAIN, as_tensor, at_most, files, followed_by, plain_model, refutation
from stored_certificates import FOLDER
from tampering import Opened, reason

from glassfold_check.kernel.trees import EACH, LEAF
from glassfold_check.tables.terms import input_of

AGREES = {"kind": "agrees", "within": 1}


@pytest.fixture
def model(tmp_path):
    return plain_model(tmp_path / "m.gf")


def assert_is_rejected_quickly(*given, words="too "):
    before = time.process_time()
    tracemalloc.start()
    try:
        why, peak = reason(*given), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert words in why and time.process_time() - before < 10 and peak < 2**28


def test_a_second_model_that_doubles_at_each_level_is_rejected(model):
    other = Opened.of(model.content, "glassfold")
    box = {"is": "chain", "links": []}
    for _ in range(21):
        box = {"is": "graph", "boxes": [box], "steps": [[0, 0], [0, 1]], "result": 2}
    net = other.header["networks"]["net"]
    other.header["networks"]["net"] = {"is": "chain", "links": [net, box], "dom": input_of(net)}
    assert_is_rejected_quickly(
        *files(model, {"kind": "agrees", "within": 1}, other=as_tensor(other))
    )


def test_an_order_does_not_tabulate_as_many_values_as_a_certificate_likes(model):
    rises = {"kind": "order", "output": None, "columns": ["visits"], "sign": 1}
    content, certificate = files(model, rises, {"visits": DOMAIN["visits"] | {"spans": [[0, 1e5]]}})
    (opened := Opened.of(certificate)).header["statements"][0]["way"] = {"values": True}
    assert_is_rejected_quickly(content, opened.content)


def test_a_property_is_not_multiplied_out_again_and_again():
    pytest.importorskip("onnx")
    opened = Opened.of((FOLDER / "narrow.proved.cert").read_bytes())
    many = "(assert (or (and" + " (or (<= Y_0 0) (<= Y_0 1))" * 17 + ")))"
    opened.arrays["property"] = np.frombuffer(many.encode() * 100, np.uint8)
    assert_is_rejected_quickly(FOLDER / "narrow.onnx", opened.content)


def test_a_second_model_cannot_use_one_matrix_again_and_again(model):
    other = Opened.of(model.content, "glassfold")
    other.arrays["big"] = np.eye(256, dtype=np.float32)
    dense = {"is": "dense", "weight": {"is": "weights", "tensor": "big"}, "bias": None}
    again = {"is": "graph", "boxes": [dense], "steps": [[0, i] for i in range(10**4)], "result": -1}
    followed_by(other, {"is": "broadcast", "shape": [256]}, again)
    assert_is_rejected_quickly(*files(model, AGREES, other=as_tensor(other)))


@pytest.mark.parametrize("size", [10**5, 10**9])
def test_a_second_model_has_hardly_more_values_than_its_file_has_bytes(model, size):
    other, relu = Opened.of(model.content, "glassfold"), {"is": "pointwise", "function": "relu"}
    total = {"is": "sum", "axis": 0, "mean": False}
    followed_by(other, {"is": "broadcast", "shape": [size, 1]}, relu, total)
    assert_is_rejected_quickly(*files(model, AGREES, other=as_tensor(other)))


def test_a_step_lists_only_so_many_inputs(model):
    tree = {"kinds": [EACH, LEAF], "tightens": [-1, 0], "children": [1, 0], "cuts": [0.0, 0]}
    tree |= {"ids": [0, 0], "ends": [0, 0], "places": np.zeros(0, int), "hints": np.zeros(0, "f4")}
    arrays = {f"0.{name}": x for name, x in tree.items()}
    assert reason(*files(model, at_most(200), **arrays)) is None
    wide = {"visits": DOMAIN["visits"] | {"spans": [[0, 1000]]}}
    assert_is_rejected_quickly(*files(model, at_most(200), wide, **arrays))


def network(nodes, constants, size):
    pytest.importorskip("onnx")
    from relu_networks import onnx_file

    return onnx_file(nodes, constants, [size])


def proof(net, text, steps, **goals):
    """Return a certificate whose one goal is that the output is below 2, with these steps."""
    header = {"format": 1, "kind": "vnnlib", "model": hashlib.sha256(net).hexdigest()}
    header |= {"verdict": "proved", "proofs": [{"allows_ties": False}]}
    usual = {"boxes": [[[0.0]], [[1.0]]], "coefficients": [[[-1.0]]], "constants": [[[2.0]]]}
    arrays = {f"0.{name}": np.array(x) for name, x in (usual | goals).items()}
    arrays |= {"property": np.frombuffer(text, np.uint8), "0.steps": np.frombuffer(steps, np.uint8)}
    return Opened(header, arrays).content


BOX = b"(assert (and (>= X_0 0) (<= X_0 1)))"
UNSAFE = BOX + b"(assert (>= Y_0 2))"


def step(part, fate):
    """Return a step that bounds nothing, and keeps or splits one part."""
    return np.array([0, 1, 0, 0, 0, part, fate], "<i4").tobytes() + bytes(8)


def test_steps_may_unzip_only_so_much():
    net = network([("Relu", "x", "y")], {}, 1)
    given = proof(net, UNSAFE, zlib.compress(step(0, -2) * 10**4, 9))
    assert_is_rejected_quickly(net, given, words="unzips to over 16 times")


def test_a_part_cannot_gather_cuts_without_end():
    net = network([("Relu", "x", "y")], {}, 1)
    given = proof(net, UNSAFE, zlib.compress(step(0, 0) * 10**5, 0))
    assert_is_rejected_quickly(net, given, words="split too often")


def test_open_parts_are_charged_for_all_the_memory_that_they_hold(monkeypatch):
    """Each round bounds a part, keeps its intervals, and splits it."""
    monkeypatch.setattr("glassfold_check.onnx_proofs.replay._MOST_BYTES", 2**24)
    nodes = [("Mul", "x w", "z"), ("Relu", "z", "h"), ("ReduceMean", "h", "y")]
    net, head = network(nodes, {"w": np.ones(2**14)}, 1), np.array([0, 1, 0, 1, 0, 0], "<i4")
    bounded = head.tobytes() + bytes(5 * 2**11 + 16) + b"\x80" + bytes(4) + np.float64(1).tobytes()
    given = proof(net, UNSAFE, zlib.compress(bounded * 100, 0))
    assert_is_rejected_quickly(net, given, words="too many parts are open")


@pytest.mark.parametrize(
    "text",
    [
        b"(assert (or (<= Y_0 0) (<= Y_0 1)))" * 16,
        b"(assert (<= Y_0 (* 1e999 1e999 1e999 1e999 " + b"1 " * 5000 + b")))",
    ],
    ids=["cases", "digits"],
)
def test_a_property_is_worked_out_only_in_proportion_to_its_text(text):
    net = network([("Relu", "x", "y")], {}, 1)
    assert_is_rejected_quickly(net, refutation(net, BOX + text, 0.5))


def test_every_case_is_not_compared_with_every_goal():
    net, count = network([("Relu", "x", "y")], {}, 1), 400
    text = UNSAFE + b"(assert (or (>= Y_0 3) (>= Y_0 4)))" * 7
    constants = np.full((count, 1, 1), 9.0)
    constants[-1] = 2  # only the last would do
    boxes = np.repeat([[[0.0]], [[1.0]]], count, 1)
    given = proof(net, text, b"", boxes=boxes, constants=constants)
    assert_is_rejected_quickly(net, given, words="too many goals")


@pytest.mark.parametrize(
    ("node", "constants"),
    [
        (("Expand", "x to", "y"), {"to": [2**15, 2**15]}),
        (("Pad", "x pads", "y"), {"pads": [0, 2**30]}),
    ],
    ids=["expand", "pad"],
)
def test_a_small_onnx_file_cannot_stand_for_a_huge_network(node, constants):
    net = network([node], constants, 1)
    assert_is_rejected_quickly(net, refutation(net, UNSAFE, 0.5))
