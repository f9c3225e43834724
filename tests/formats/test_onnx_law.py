"""On random ONNX graphs and VNN-LIB properties, `verify` and `from_onnx` agree with onnxruntime.

The product makes that comparison too, and refuses what differs. Here it is mostly turned off, so
that a wrong rule shows; and where it is on, it must refuse nothing.
"""

import collections
import operator
import re

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st

import glassfold as gf
from glassfold.formats.onnx import runtime
from glassfold.formats.onnx.exporting import trial
from glassfold.review.competition import prove_file

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
from onnx_graphs import random_model, session_of  # noqa: E402

GRAPHS = 8  # for each example
FAIR_REFUSALS = (
    r"training.mode|runtimes disagree|empty tensor|as wide as its window|wider than its"
    r"|its bounds must be constant"
)
RELATIONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def random_cases(random, ys):
    """Draw what is unsafe, as cases of (output, relation, limit), with limits near the range."""

    def condition():
        output, relation = random.integers(ys.shape[1]), random.choice([*RELATIONS])
        low, high = ys[:, output].min(), ys[:, output].max()
        beyond = random.uniform(-0.5, 0.5) * (high - low + 0.01)
        return output, relation, np.float32(low - beyond if "<" in relation else high + beyond)

    return [
        [condition() for _ in range(random.integers(1, 3))] for _ in range(random.integers(1, 3))
    ]


def is_unsafe(cases, y):
    return any(all(RELATIONS[r](y[i], limit) for i, r, limit in case) for case in cases)


def as_vnnlib(random, shapes, low, high, cases):
    element = random.choice(["version 1", "real", "float32"])
    if element == "version 1":
        xs, ys = (
            [f"{c}_{i}" for i in range(int(np.prod(s)))] for c, s in zip("XY", shapes, strict=True)
        )
        text = "".join(f"(declare-const {name} Real)" for name in xs + ys)
    else:
        xs, ys = ([f"{c}{[*i]}" for i in np.ndindex(s)] for c, s in zip("XY", shapes, strict=True))
        text = (
            f"(vnnlib-version <2.0>) (declare-network f (declare-input X {element} {[*shapes[0]]})"
        )
        text += f" (declare-output Y {element} {[*shapes[1]]}))"
    for name, least, most in zip(xs, low.tolist(), high.tolist(), strict=True):
        text += f"(assert (>= {name} {least!r})) (assert (<= {name} {most!r}))"
    parts = (" ".join(f"({r} {ys[i]} {float(limit)!r})" for i, r, limit in case) for case in cases)
    return text + f"(assert (or {' '.join(f'(and {part})' for part in parts)}))"


def outcome(seed, folder):
    """Give the verdict on one random graph and property, or "refused". A wrong one raises."""
    random = np.random.default_rng(seed)
    model, path = random_model(random), folder / "net.onnx"
    onnx.save(model, path)
    session, where = session_of(model), f"seed {seed}: {onnx.printer.to_text(model)}"
    shapes = [tuple(value.shape) for value in session.get_inputs()]

    def run(x):
        return session.run(None, {"x": np.float32(x).reshape(shapes[0])})[0]

    def refused(error):
        assert re.search(FAIR_REFUSALS, str(error)), f"{error} On {where}"
        return "refused"

    low = np.round(random.normal(size=np.prod(shapes[0])) * 64) / 64  # which float32 holds exactly
    high = low + random.choice([2**-8, 2**-4, 2**-1])
    shares = random.random((100, len(low)))
    xs = np.float32(low + np.vstack([shares, shares.round()]) * (high - low))
    ys = np.array([run(x).ravel() for x in xs])
    shapes.append(run(xs[0]).shape)  # which onnxruntime cannot always infer
    cases = random_cases(random, ys)
    (folder / "p.vnnlib").write_text(as_vnnlib(random, shapes, low, high, cases))
    try:
        proofs = prove_file(path, folder / "p.vnnlib", 5, 0)
    except gf.GlassfoldError as error:
        return refused(error)
    if proofs.verdict == "proved":
        assert not any(is_unsafe(cases, y) for y in ys), f"A false proof, on {where}"
    if (x := proofs.counterexample) is not None:
        is_inside = np.all((low <= x) & (x <= high))
        assert is_inside and is_unsafe(cases, run(x).ravel()), f"A false witness, on {where}"
    try:
        net = gf.from_onnx(path, batch_axis=None)
    except gf.GlassfoldError as error:
        return refused(error)
    found, expected = reference.run(net, xs[0].reshape(shapes[0])), run(xs[0])
    margin = 1e-4 * max(1, abs(expected).max())
    assert found.shape == expected.shape, f"Another shape, on {where}"
    assert abs(found - expected).max() <= margin, f"Another output, on {where}"
    return proofs.verdict


def turn_comparison_off(patch):
    patch.setattr(runtime, "runner", lambda model: lambda entries: None)
    patch.setattr(trial, "can_run", lambda: False)


@given(st.integers(0, 2**32))
def test_no_verdict_or_import_differs_from_onnxruntime(tmp_path_factory, seed):
    folder, found = tmp_path_factory.mktemp("law"), collections.Counter()
    for i in range(GRAPHS):
        with pytest.MonkeyPatch.context() as patch:
            if i:
                turn_comparison_off(patch)
            found[outcome([seed, i], folder)] += 1
    assert found["proved"] + found["refuted"], found
