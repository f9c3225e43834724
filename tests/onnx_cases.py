"""The ONNX package's own node test cases, run through the importer. As a script, it counts them."""

import collections
import functools
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import glassfold as gf
from glassfold.formats.onnx.exporting import trial
from glassfold.formats.onnx.importing.interpreter import OPERATORS

PASSING = set((Path(__file__).parent / "released" / "onnx-cases.txt").read_text().split())


@functools.cache
def single_node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = collect_testcases(None)
    return [
        case
        for case in found
        if len(nodes := case.model.graph.node) == 1 and nodes[0].op_type in OPERATORS
    ]


def outcome(case, path):
    """ "passed" or the refusal. A wrong answer raises.

    The data stays an input. Weights, shapes and axes become constants, as they are in a model.
    """
    model, (inputs, expected) = onnx.ModelProto(), case.data_sets[0]
    model.CopyFrom(case.model)
    kind, given = model.graph.node[0].op_type, []
    symmetric = kind in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Mean", "Concat", "Scan")
    for i, (declared, value) in enumerate(zip(model.graph.input, inputs, strict=True)):
        if i == 0 or symmetric:
            given.append(value)
        else:
            value = (
                value
                if isinstance(value, onnx.TensorProto)
                else onnx.numpy_helper.from_array(np.asarray(value))
            )
            model.graph.initializer.append(value)
            model.graph.initializer[-1].name = declared.name
    onnx.save(model, path)
    try:
        # The product's own comparison would turn a wrong answer into a refusal.
        with mock.patch.object(trial, "can_run", return_value=False):
            net = gf.from_onnx(path, batch_axis=None)
    except gf.GlassfoldError as error:
        return str(error).removeprefix(f"Cannot import {path}: ")
    for found, wanted in zip(jax.tree.leaves(net(*given)), expected, strict=True):
        assert found.shape == wanted.shape, case.name
        np.testing.assert_allclose(found, wanted, case.rtol, 1e-6, err_msg=case.name)
    return "passed"


def outcomes(were_passing=None):
    """Of every case; or only of those that passed, or did not, when they were recorded."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "case.onnx"
        return [
            (c.model.graph.node[0].op_type, c.name, outcome(c, path))
            for c in single_node_cases()
            if were_passing in (None, c.name in PASSING)
        ]


if __name__ == "__main__":
    found = outcomes()
    for _, name, result in found:
        if result != "passed":
            print(f"{name}: {result}")
    print(
        f"onnx {onnx.__version__}:",
        collections.Counter("passed" if r == "passed" else "refused" for *_, r in found),
    )
