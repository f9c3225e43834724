"""Options for XLA on CPUs, where they were measured to be faster than its defaults."""

import functools
from typing import Any, TypeAlias

import numpy as np

from glassfold.deferred import jax
from glassfold.files import processor_features

Options: TypeAlias = tuple[tuple[str, Any], ...]
_FEW_ROWS = 32
# This option lists the operations that XLA leaves to its newer kernels. With AVX2 their convolution
# takes up to twice as long.
_NEWER_KERNELS = "xla_cpu_experimental_ynn_fusion_type"
_SUMS, _PRODUCTS = "LIBRARY_FUSION_TYPE_REDUCE", "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
_OLDER_CONVOLUTION = _NEWER_KERNELS, f"{_SUMS},{_PRODUCTS}"
_BY_WIDEST_VECTORS: dict[str, Options] = {
    "avx512f": (("xla_cpu_prefer_vector_width", 512), _OLDER_CONVOLUTION),
    # With AVX2, the older kernels multiply narrow matrices twice as fast.
    "avx2": ((_NEWER_KERNELS, _SUMS),),
}


@functools.cache
def for_gradients() -> Options:
    features = processor_features()
    matches = (options for name, options in _BY_WIDEST_VECTORS.items() if name in features)
    return _if_supported(next(matches, ()))


@functools.cache
def for_convolutions() -> Options:
    return _if_supported((_OLDER_CONVOLUTION,)) if "avx2" in processor_features() else ()


@functools.cache
def for_short_work() -> Options:
    """Return options for XLA's older code generator, which suits short computations.

    It compiles in half the time, but its programs run up to 50% longer.
    """
    is_there = jax.__version_info__ < (0, 11)
    return _if_supported((("xla_cpu_use_fusion_emitters", False),)) if is_there else ()


def for_rows(count: int) -> Options:
    """Return the options for a batch of this size. Few rows take longer to compile than to run."""
    return for_short_work() if count <= _FEW_ROWS else ()


def _if_supported(options: Options) -> Options:
    """Return these compiler options if XLA accepts them and runs on a CPU, or else `()`."""
    if jax.default_backend() != "cpu" or not options:
        return ()
    try:
        jax.jit(lambda x: x).lower(np.float32(0)).compile(compiler_options=dict(options))
    except Exception:
        return ()
    return options
