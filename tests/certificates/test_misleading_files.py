"""Files for which the checker's statement could differ from what `predict` or onnxruntime does."""

import json

import numpy as np
import pytest
import safetensors.numpy
from forging import (
    DOMAIN,
    INPUT,
    at_most,
    files,
    followed_by,
    plain_model,
    predicted,
    refutation,
    saved,
    wiring,
    words,
)
from tampering import KEY, Opened, reason

import glassfold as gf


@pytest.fixture
def model(tmp_path):
    return plain_model(tmp_path / "m.gf")


@pytest.fixture
def predict(tmp_path):
    return lambda model, **cells: predicted(
        model, tmp_path / "p.gf", **{"visits": 1, "colour": "red"} | cells
    )


def task(model):
    return model.header["model"]["task"]


def layer(model, kind):
    return next(box for box in wiring(model)["boxes"] if box["is"] == kind)


def constant(model, name, value, kind="constant", dtype=np.float64):
    model.arrays[name] = np.array(value, dtype)
    return {"is": kind, "tensor": name}


def rescaling(model, name, scale, shift, size=1):
    given = {"scale": constant(model, f"{name}.a", scale), "shift": constant(model, name, shift)}
    return {"is": "rescale", "dom": array(size)} | given


def array(*shape):
    return {"is": "Array", "shape": [*shape]}


def as_classes(model, *labels, **more):
    task(model)["target"] = {"is": "classes", "name": "y", "labels": [*labels]} | more
    task(model)["intervals"] = None


def with_two_outputs(model):
    """The logits become the quantity's negative and the quantity, so the second class leads."""
    followed_by(
        model,
        {"is": "broadcast", "dom": array(1), "shape": [2]},
        rescaling(model, "signs", [-1, 1], 0, 2),
    )


RED = {"colour": {"values": ["red"]}}
ONE = {"visits": DOMAIN["visits"] | {"spans": [[1, 1]]}}


def test_a_frozen_embedding_in_float64_is_rounded_to_float32(tmp_path, predict):
    net = gf.graph(lambda *inputs: gf.embedding(1)(inputs[-1])).init(INPUT)
    model = saved(net, tmp_path / "m.gf")
    model.arrays[(box := layer(model, "embedding"))["table"]["tensor"]] = np.full((3, 1), 1e8 + 6)
    wiring(model)["boxes"] = [{"is": "frozen", "body": box}]
    followed_by(model, rescaling(model, "back", 1, -1e8))
    assert predict(model) == 8
    assert "does not hold" in reason(*files(model, at_most(7)))
    assert reason(*files(model, at_most(8.5))) is None


def test_a_category_that_is_also_called_rare_is_not_taken_for_its_level(model, predict):
    task(model)["columns"][2]["rare"] = ["red"]
    assert predict(model) < 1
    assert "twice" in reason(*files(model, at_most(None) | {"low": 9}, RED))


def test_a_category_that_no_cell_can_match_is_refused(model, predict):
    task(model)["columns"][2]["levels"] = ["blue", "Red"]
    assert predict(model, colour="Red") < 1
    region = {"colour": {"values": ["Red"]}}
    assert "no cell" in reason(*files(model, at_most(None) | {"low": 9}, region))


def test_a_lone_class_has_no_log_odds(model):
    """Its probability is 1."""
    as_classes(model, "a")
    blue = {"colour": {"values": ["blue"]}}
    assert "classes" in reason(*files(model, at_most(0.6) | {"output": "a"}, blue))


def test_two_classes_with_one_name_refute_nothing(model, predict):
    with_two_outputs(model)
    as_classes(model, "a", "a")
    assert predict(model) == "a"
    given = files(
        model, {"kind": "always", "class": "a"}, (), "refuted", witnesses=[[[1.0, 20, 1]]]
    )
    assert "classes" in reason(*given)


def test_classes_that_predict_shows_under_other_names_are_said_so(model, predict):
    with_two_outputs(model)
    as_classes(model, "deny", "approve", typed=["approve", "deny"])
    assert predict(model) == "deny"
    text = words(*files(model, {"kind": "always", "class": "approve"}, RED))
    assert "shows 'deny' as 'approve' and 'approve' as 'deny'" in text


def test_an_end_beyond_float32_is_not_moved_to_its_greatest_number(model, predict):
    layer(model, "dense")["double"] = layer(model, "embedding")["double"] = True
    model.arrays.update({n: x.astype(float) for n, x in model.arrays.items() if n[:4] == "net."})
    followed_by(model, rescaling(model, "huge", 2e37, 0))
    assert 1e38 < predict(model) < 3e38
    assert "does not hold" in reason(*files(model, at_most(None) | {"low": 1e39}, RED))
    assert "witness" in reason(
        *files(model, at_most(1e39), RED, "refuted", witnesses=[[[1.0, 20, 0]]])
    )


def test_a_counterexample_that_a_large_origin_rounds_away_is_none(model, predict):
    task(model)["target"]["origin"], task(model)["intervals"] = 1e15, None
    assert predict(model, colour="blue") == 1e15
    assert "witness" in reason(
        *files(model, at_most(1e15), (), "refuted", witnesses=[[[1.0, 20, 0]]])
    )


def test_a_mean_whose_sum_may_overflow_is_not_bounded(model):
    spread = {"is": "broadcast", "dom": array(1), "shape": [100, 1]}
    mean = {"is": "sum", "dom": array(100, 1), "axis": 0, "mean": True}
    followed_by(model, rescaling(model, "huge", 1e36, 0), spread, mean)
    assert "overflow" in reason(*files(model, at_most(2e37)))


def test_a_variance_that_cancels_is_refused(model):
    norm = {"is": "batch_norm", "dom": array(1), "double": False, "momentum": 0.9}
    given = {"scale": 1, "shift": 0, "mean": 0, "variance": -1}
    norm |= {name: constant(model, name, [x], dtype=np.float32) for name, x in given.items()}
    followed_by(model, norm | {"epsilon": 1 + 1e-9})  # which is 1 in float32
    assert "variance" in reason(*files(model, at_most(1e6)))


@pytest.mark.parametrize("place", ["layer", "column", "target"])
def test_a_field_from_a_later_release_is_not_ignored(model, place):
    records = {"layer": layer(model, "dense"), "column": task(model)["columns"][0]}
    records.get(place, task(model)["target"])["negated"] = True
    assert "'negated'" in reason(*files(model, at_most(11)))


def steady(column, by, share, within):
    claim = {"kind": "steady", "within": within, "share": 0, "output": None}
    return claim | {"vary": {column: {"by": by, "share": share}}}


HUNDREDS = {"visits": DOMAIN["visits"] | {"spans": [[0, 100]]}}


def test_a_move_reaches_the_decimal_that_is_printed(model, predict):
    """In floats, 57% of 100 is a little less than 57."""
    assert (
        predict(model, visits=100, colour="blue") - predict(model, visits=43, colour="blue")
        > 0.0565
    )
    given = files(model, steady("visits", 0, 0.57, 0.0565), HUNDREDS, rows=[[100.0, 20, 0]])
    assert "does not hold" in reason(*given)


def test_a_share_is_printed_with_all_its_digits(model):
    claim = steady("visits", 0, 0.04999999999999, 0.0045) | {"share": 1e-15}
    text = words(*files(model, claim, HUNDREDS, rows=[[100.0, 20, 0]]))
    assert "move by 4.999999999999% of" in text and "plus 0.0000000000001%" in text


def test_an_end_that_is_no_multiple_of_the_step_is_named(model):
    region = {"visits": DOMAIN["visits"] | {"spans": [[0, 11.5]]}}
    given = files(model, at_most(0.0112), region, "refuted", witnesses=[[[11.5, 20, 0]]])
    assert "from 0 to 11.5, in multiples of 1 or at those ends" in words(*given)


def test_a_column_that_only_looks_like_one_of_the_models_is_shown_up(model):
    lookalike = "c\N{CYRILLIC SMALL LETTER O}lour"
    text = words(*files(model, {"kind": "ignores", "columns": [lookalike], "within": 0}))
    assert lookalike not in text and "It reads only 'visits', 'age' and 'colour'" in text


def test_a_claims_name_stays_out_of_the_claim(model):
    content, certificate = files(model, at_most(11))
    name = "x): the predicted 'y' is at most 1. (See" + " " * 10**4
    (opened := Opened.of(certificate)).header["statements"][0]["name"] = name
    assert "name" in reason(content, opened.content)
    opened.header["statements"][0]["name"] = name.strip()
    first, *_, last = words(content, opened.content).partition("Proved")[2].split("Its author")
    assert "at most 11" in first and "at most 1." not in first and "at most 1." in last


def test_a_key_that_comes_twice_is_rejected(model):
    """Another reader of the file might take the first."""
    content, certificate = files(model, at_most(11))
    text = json.dumps(Opened.of(certificate).header).replace('"high"', '"high": 1, "high"')
    assert "twice" in reason(content, safetensors.numpy.save({}, {KEY: text}))


def network(*given, **more):
    pytest.importorskip("onnx")
    from relu_networks import onnx_file

    return onnx_file(*given, **more)


def unsafe(condition, low=0, high=1):
    return f"(assert (and (>= X_0 {low}) (<= X_0 {high}))) (assert {condition})".encode()


def test_a_pad_with_a_value_that_varies_is_not_taken_for_a_constant():
    nodes = [("Add", "x one", "a"), ("Reshape", "a none", "v"), ("Pad", "x pads v", "y")]
    net = network(nodes, {"one": 9.0, "none": np.zeros(0, int), "pads": [1, 0]}, [1])
    assert "Pad" in reason(net, refutation(net, unsafe("(<= Y_0 5)"), 0.5))  # it is 9.5


def test_a_clip_to_infinity_is_not_left_out():
    net = network([("Clip", "x low", "y")], {"low": np.inf}, [1])
    assert "Clip" in reason(net, refutation(net, unsafe("(<= Y_0 5)"), 0.5))


def test_a_counterexample_is_printed_as_the_input_that_was_checked():
    """In nine digits it would be 1, where the run is safe."""
    net, text = network([("Relu", "x", "y")], {}, [1]), unsafe("(> Y_0 1)", high=2)
    assert "X_0 = 1.0000000001 " in words(net, refutation(net, text, 1.0000000001, dtype=float))


def test_an_opset_that_is_newer_than_the_checker_is_refused():
    net = network([("Relu", "x", "y")], {}, [1], opset=99)
    assert "opset" in reason(net, refutation(net, unsafe("(<= Y_0 5)"), 0.5))


@pytest.mark.parametrize("twice", ["initializer", "attribute"])
def test_what_an_onnx_file_gives_twice_is_refused(twice):
    onnx = pytest.importorskip("onnx")
    nodes = [("LeakyRelu", "x", "a", {"alpha": 0.5}), ("Mul", "a w", "y")]
    graph = (model := onnx.load_from_string(network(nodes, {"w": 1.0}, [1]))).graph
    given = graph.initializer if twice == "initializer" else graph.node[0].attribute
    given.append(given[0])
    net = model.SerializeToString()
    assert "twice" in reason(net, refutation(net, unsafe("(<= Y_0 5)"), 0.5))


def test_outputs_that_a_property_names_in_another_order_are_not_swapped():
    onnx = pytest.importorskip("onnx")
    model = onnx.load_from_string(network([("Relu", "x", "y"), ("Neg", "x", "z")], {}, [1]))
    model.graph.output.add().name = "z"
    text = """(declare-network f (declare-input X real [1])
        (declare-output Z real [1] "z") (declare-output Y real [1] "y"))
        (assert (and (>= X[0] 0) (<= X[0] 1) (>= Z[0] 0.25)))"""
    net = model.SerializeToString()
    assert "in their order" in reason(net, refutation(net, text.encode(), 0.5))


@pytest.mark.parametrize(
    "hidden",
    [
        b'(set-info :a "\n) (assert (>= Y_0 9)) (set-info :b \n")',
        b"(set-info :a |) (assert (>= Y_0 9)) (set-info :b |)",
    ],
)
def test_a_quoted_text_in_a_property_asserts_nothing(hidden):
    net = network([("Relu", "x", "y")], {}, [1])
    assert "Y_0 >= 9" not in words(net, refutation(net, unsafe("(>= Y_0 0.25)") + hidden, 0.5))


def test_an_assertion_after_the_end_of_a_property_is_refused():
    net, text = network([("Relu", "x", "y")], {}, [1]), unsafe("(>= Y_0 0.25)")
    assert "after its end" in reason(net, refutation(net, text + b"(exit)" + text, 0.5))


def test_a_variable_cannot_be_named_as_a_number():
    text = b"""(declare-network f (declare-input X real [1]) (declare-output 9 real []))
        (assert (and (>= X[0] 0) (<= X[0] 1) (<= 9 1)))"""
    net = network([("Relu", "x", "y")], {}, [1])
    assert "unusual name" in reason(net, refutation(net, text, 0.5))


def test_the_counterexample_that_is_printed_is_the_one_that_was_checked():
    net, text = network([("Relu", "x", "y")], {}, [1]), unsafe("(>= Y_0 0.09999)", 0.1, 0.1)
    assert "no input" in reason(net, refutation(net, text, 0.1, dtype=np.float16))  # 0.09998
