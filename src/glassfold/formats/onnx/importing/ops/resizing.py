"""Import rules for Resize and Upsample, which interpolate one axis at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from glassfold.formats.onnx.importing.growth import check_entries
from glassfold.formats.onnx.importing.operators import (
    Integers,
    NodeCall,
    OptionalOperand,
    is_off,
    operator,
    require_constant,
)
from glassfold.formats.onnx.importing.ops.arithmetic import multiply, reduce_axes
from glassfold.formats.onnx.importing.views import (
    DISPUTED,
    MIXES_STEPS,
    UnsupportedGraph,
    View,
    move_entries,
)
from glassfold.ndarrays import Floats, Ints

# Where the new places `i` lie among the old, from the scale and the two lengths.
_COORDINATES: dict[str, Callable[[Any, Any, Any, Any], Any]] = {
    "asymmetric": lambda i, scale, old, new: i / scale,
    "half_pixel": lambda i, scale, old, new: (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, scale, old, new: (i + 0.5) / scale - 0.5 if new > 1 else i,
    "half_pixel_symmetric": lambda i, scale, old, new: (
        old / 2 * (1 - new / (scale * old)) + (i + 0.5) / scale - 0.5
    ),
    "tf_half_pixel_for_nn": lambda i, scale, old, new: (i + 0.5) / scale,
    "align_corners": lambda i, scale, old, new: i * (old - 1) / (new - 1) if new > 1 else i,
}
_TIE = 1e-6  # so near to a half, onnxruntime takes a place for a tie
_ROUNDINGS: dict[str, Callable[[Floats], Floats]] = {
    "round_prefer_floor": lambda place: np.ceil(place - 0.5 - _TIE),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


@operator("Upsample", mode=lambda mode: mode in ("nearest", "linear"))
def _upsample(
    call: NodeCall,
    x: View,
    given: OptionalOperand = None,
    *,
    mode: str = "nearest",
    scales: Any = None,
) -> View:
    return _resize(call, x, scales if given is None else given, mode=mode)


@operator(
    "Resize",
    mode=lambda mode: mode in ("nearest", "linear", "cubic"),
    coordinate_transformation_mode=lambda how: how in _COORDINATES,
    nearest_mode=lambda how: how in _ROUNDINGS,
    antialias=is_off,
    keep_aspect_ratio_policy=lambda policy: policy == "stretch",
)
def _resize(
    call: NodeCall,
    x: View,
    *given: OptionalOperand,
    axes: Integers = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> View:
    is_old = call.trace.opset < 11  # then its only inputs are the scales, and it has no choices
    how = "asymmetric" if is_old else coordinate_transformation_mode
    if (mode, how) in [("nearest", "half_pixel_symmetric"), ("cubic", "tf_half_pixel_for_nn")]:
        raise UnsupportedGraph(f"{mode} with {how} {DISPUTED}")
    scales, sizes = (given[0], None) if is_old else (*given, None, None)[1:3]
    for axis, scale, new in _resized_axes(x, axes or range(x.ndim), scales, sizes):
        old = x.shape[axis]
        if call.trace.is_time_free and np.diff(x.places()[1], axis=axis).any():
            raise UnsupportedGraph(MIXES_STEPS)
        if how == "align_corners" and not np.isclose(scale * old, new, rtol=1e-6):
            raise UnsupportedGraph(
                f"align_corners with a scale that gives a fractional size {DISPUTED}"
            )
        # Which neighbour is nearest can hang on rounding, and runtimes round in float32.
        real = np.float32 if mode == "nearest" else np.float64
        places = _COORDINATES[how](np.arange(new, dtype=real), real(scale), real(old), real(new))
        if mode == "nearest":
            rounding = ("ceil" if scale < 1 else "floor") if is_old else nearest_mode
            x = _take(x, axis, _ROUNDINGS[rounding](places.astype(float)).astype(int))
            continue
        taps = np.floor(places).astype(int)[:, None] + (
            [0, 1] if mode == "linear" else range(-1, 3)
        )
        distances = np.abs(taps - places[:, None])
        weights = 1 - distances if mode == "linear" else _cubic(distances, cubic_coeff_a)
        if exclude_outside:
            weights = np.where((taps >= 0) & (taps < old), weights, 0)
            weights /= weights.sum(1, keepdims=True)
        weights = np.expand_dims(weights, tuple(range(2, x.ndim - axis + 1)))
        x = reduce_axes(
            call, "sum", multiply(call, _take(x, axis, taps), weights), [axis + 1], False
        )
    return x


def _resized_axes(
    x: View, axes: Integers, scales: OptionalOperand, sizes: OptionalOperand
) -> list[tuple[int, float, int]]:
    """Return the axes that are resized, each with its scale and its new length."""
    axes = [range(x.ndim)[axis] for axis in axes]
    old = np.array([x.shape[axis] for axis in axes])
    factors, new = (
        np.empty(0) if a is None else require_constant(a, "scales and sizes")
        for a in (scales, sizes)
    )
    if sorted([factors.shape, new.shape]) != [(0,), old.shape] or len(set(axes)) < len(axes):
        raise UnsupportedGraph("it needs either one scale or one size for each axis")
    if factors.size:
        new = np.floor(factors.astype(np.float32) * old.astype(np.float32))
    else:
        factors = new / old
    if not np.all(new >= 1):
        raise UnsupportedGraph("it gives an empty tensor")
    if np.array_equal(new, old) and np.any(factors != 1):
        raise UnsupportedGraph(f"a scale that changes no size {DISPUTED}")
    return [(a, float(f), int(n)) for a, f, n in zip(axes, factors, new, strict=True) if f != 1]


def _take(x: View, axis: int, places: Ints) -> View:
    """Gather these positions along an axis. Beyond its ends, the outermost entries repeat."""
    check_entries(x.ids.size // x.shape[axis] * places.size)
    return move_entries(x, lambda ids: ids.take(places, axis, mode="clip"))


def _cubic(d: Floats, a: float) -> Floats:
    """Return a pixel's weight in bicubic interpolation (Keys, 1981).

    `d` is its distance from the sampled point, at most 2 pixels, and `a` is the kernel's
    coefficient.
    """
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d**2 + 1, a * (d - 1) * (d - 2) ** 2)
