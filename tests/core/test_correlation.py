"""Each form of a convolution has the values and the derivatives of windows times a matrix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import terms

from glassfold.core.primitives.correlation import by_windows, correlate
from glassfold.core.primitives.windows import Sliding

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these forms are for CPUs")


def case(seed):
    random = np.random.default_rng(seed)
    size, stride = random.integers(2, 5, 2), random.integers(1, 4, 2)
    size[0] += stride[0] == size[0]
    padding = tuple(tuple(map(int, random.integers(0, 4, 2) * (seed % 3 > 0))) for _ in size)
    channels = 1 + seed % 4
    shapes = (4, *random.integers(5, 9, 2), channels), (3, *size, channels)
    x, kernel = (random.normal(size=shape).astype(np.float32) for shape in shapes)
    return x, kernel, Sliding(tuple(map(int, size)), tuple(map(int, stride)), padding)


@pytest.mark.parametrize("seed", range(12))
def test_a_convolution_in_place_is_that_of_the_windows(seed):
    x, kernel, sliding = case(seed)

    def meaning(form):
        def loss(x, kernel):
            return jnp.sin(form(x, kernel, sliding) / 4).sum()

        def everything(*given):
            forward = jax.jvp(loss, given, given)[1]
            second = jax.jvp(jax.grad(loss, (0, 1)), given, given)[1]
            return form(*given, sliding), jax.grad(loss, (0, 1))(*given), forward, second

        return jax.jit(everything)

    assert "convolution" in meaning(correlate).lower(x, kernel).as_text()
    with jax.enable_x64(True):
        exact = jax.device_get(meaning(by_windows)(x.astype(float), kernel.astype(float)))
    terms.assert_close(meaning(correlate)(x, kernel), exact, 1e-4)


def test_the_gradient_has_its_axes_in_the_order_that_is_quick_inside_a_loop():
    x, kernel = np.ones((4, 8, 8, 2), np.float32), np.ones((3, 3, 3, 2), np.float32)
    sliding = Sliding((3, 3), (1, 1), ((1, 1), (1, 1)))
    gradient = jax.grad(lambda *given: jnp.sin(correlate(*given, sliding)).sum(), (0, 1))
    program = jax.jit(gradient).lower(x, kernel).as_text()
    quick = "[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"
    assert program.count("stablehlo.convolution") == program.count(quick) == 3
