"""The error that bounds allow an activation, against what each runtime computes."""

import jax
import numpy as np
import pytest
from formats.test_onnx_lowering import model_of

from glassfold.core.primitives.jax_functions import ACTIVATIONS
from glassfold.flat_graph.activations import FUNCTIONS
from glassfold.flat_graph.boxes import DOUBLE, Box, Rounding
from glassfold.flat_graph.relaxations import curves
from glassfold.formats.onnx.lowering import lower_model
from glassfold.formats.onnx.runtime import runner

SINGLE = np.dtype(np.float32)
SIZES = np.r_[np.geomspace(1e-30, 1e18, 20_000), np.linspace(0, 20, 80_000)].astype(SINGLE)
XS = np.r_[SIZES, -SIZES]
IN_ONNX = {"sigmoid": "Sigmoid(x)", "sin": "Sin(x)", "cos": "Cos(x)", "square": "Pow(x, (2)i)"}


@pytest.mark.parametrize("name", [name for name, f in FUNCTIONS.items() if f.roundings < 16])
def test_no_runtime_uses_over_half_of_a_small_allowance(name):
    f, exact = FUNCTIONS[name], XS.astype(DOUBLE)
    model = model_of(f"float[{len(XS)}] x", f"y = {IN_ONNX[name]}")
    with np.errstate(all="ignore"):
        allowed, truth = curves.error(f, Box(exact, exact), Rounding(SINGLE, DOUBLE)), f(exact)
    runs = (
        jax.jit(ACTIVATIONS[name])(XS),
        runner(model)(XS),
        lower_model(model).graph.predict(XS[None])[0],
    )
    for ys in runs:
        assert np.all(abs(np.asarray(ys, DOUBLE) - truth) <= allowed / 2)


def test_a_product_by_a_constant_is_charged_one_rounding():
    model = model_of("float[2000] x", "y = Mul(x, p[2000])")
    graph, x = lower_model(model).graph, np.linspace(1, 2, 2000, dtype=SINGLE)
    y = graph.nodes[-1].interval([Box(x[None], x[None]).mapped(np.float64)], graph.rounding)
    ys = runner(model)(x)
    assert np.all((y.lower <= ys) & (ys <= y.upper))
    assert np.all(y.radius < 1.01 * 2.0**-24 * ys)
