"""Compute a convolution in the form that is quickest for its shape.

Multiplying the windows by a matrix (im2col) serves any shape, but copies each input once for every
window that holds it. XLA's own convolution copies nothing. Inside a loop it is quick in one order
of the axes only, and 20 times slower in those that JAX's gradients have. So each derivative is
written in the order whose transpose is the quick one.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from glassfold.core.primitives.windows import Sliding

_QUICK = ("NHWC", "HWIO", "NHWC")
_QUICK_BACK_TO_INPUT = ("NHWC", "HWOI", "NHWC")
_QUICK_BACK_TO_KERNEL = ("CHWN", "IHWO", "HWNC")


def correlate(x: jax.Array, kernel: jax.Array, sliding: Sliding) -> jax.Array:
    """Convolve a channels-last batch with a kernel of shape out × window… × (in / groups)."""
    has_kernel = jax.default_backend() == "cpu" and x.dtype == jnp.float32 and x.ndim == 4
    is_worth_it = (
        has_kernel
        and x.shape[-1] == kernel.shape[-1]
        and sliding.size != sliding.stride
        and not sliding.repeat_edge
        and math.prod(sliding.size) > 1
        and len(x) * _window_count(x, sliding)
        > len(kernel)  # else reordering the kernel copies more
    )
    return (_convolve_directly if is_worth_it else by_windows)(x, kernel, sliding)


def by_windows(x: jax.Array, kernel: jax.Array, sliding: Sliding) -> jax.Array:
    """Convolve by copying out the windows and multiplying them by the kernel (im2col)."""
    windows = sliding.windows(x)
    *places, span, inputs = windows.shape
    if (groups := inputs // kernel.shape[-1]) == 1:
        flat = windows.reshape(-1, span * inputs)
        y = jnp.einsum("rn,kn->rk", flat, kernel.reshape(len(kernel), -1), precision="highest")
    else:
        grouped = windows.reshape(-1, span, groups, inputs // groups)
        kernels = kernel.reshape(groups, -1, span, inputs // groups)
        y = jnp.einsum("rsgn,gksn->rgk", grouped, kernels, precision="highest")
    return y.reshape(*places, len(kernel))


def _window_count(x: jax.Array, sliding: Sliding) -> int:
    return math.prod(sliding.count(axis, length) for axis, length in enumerate(x.shape[1:-1]))


def _convolve_in_order(
    orders: tuple[str, str, str], x: jax.Array, kernel: jax.Array, sliding: Sliding
) -> jax.Array:
    x, kernel = jnp.einsum(f"NHWC->{orders[0]}", x), jnp.einsum(f"OHWI->{orders[1]}", kernel)
    y = jax.lax.conv_general_dilated(
        x, kernel, sliding.stride, sliding.padding, dimension_numbers=orders, precision="highest"
    )
    return jnp.einsum(f"{orders[2]}->NHWC", y)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _convolve_directly(x: jax.Array, kernel: jax.Array, sliding: Sliding) -> jax.Array:
    if x.shape[-1] == 1:  # XLA's kernel takes several channels at a time
        return by_windows(x, kernel, sliding)
    return _convolve_in_order(_QUICK, x, kernel, sliding)


def _product_rule(
    sliding: Sliding, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x, kernel), (x_change, kernel_change) = primals, tangents
    changes = []
    if not isinstance(x_change, SymbolicZero):
        # On the way back XLA pads the output to the input's size, and multiplies the zeros too.
        is_shrunk = 2 * _window_count(x, sliding) * math.prod(sliding.stride) < math.prod(
            x.shape[1:-1]
        )
        form = (
            by_windows if is_shrunk else functools.partial(_convolve_in_order, _QUICK_BACK_TO_INPUT)
        )
        changes.append(form(x_change, kernel, sliding))
    if not isinstance(kernel_change, SymbolicZero):
        changes.append(_convolve_in_order(_QUICK_BACK_TO_KERNEL, x, kernel_change, sliding))
    return _convolve_directly(x, kernel, sliding), functools.reduce(jnp.add, changes)


_convolve_directly.defjvp(_product_rule, symbolic_zeros=True)
