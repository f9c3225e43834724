"""Import rules for the operators that slide a window: convolutions, transposed ones, and pools.

No primitive layer has dilation. So for a dilated window, the entries that it reads are first laid
side by side, and a kernel keeps just the weights that the file gave it.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from glassfold.core.combinators import Map, Named, chain
from glassfold.core.precision import DOUBLE, as_weights
from glassfold.core.primitives.affine import Rescale, Sum
from glassfold.core.primitives.nonlinear import Max
from glassfold.core.primitives.routing import Reshape, Take
from glassfold.core.primitives.weighted import Conv
from glassfold.core.primitives.windows import Patches, Sliding, Windows
from glassfold.core.term import Network
from glassfold.core.types import Array, Seq
from glassfold.core.values import Fixed
from glassfold.formats.onnx.importing.growth import check_entries
from glassfold.formats.onnx.importing.lifting import lift_operator
from glassfold.formats.onnx.importing.operators import (
    Integers,
    NodeCall,
    OptionalOperand,
    is_off,
    operator,
    require_constant,
)
from glassfold.formats.onnx.importing.ops.moving import concat
from glassfold.formats.onnx.importing.views import (
    DISPUTED,
    MIXES_STEPS,
    Operand,
    UnsupportedGraph,
    View,
    move_entries,
)
from glassfold.ndarrays import Ints


def _is_padding(how: str) -> bool:
    return how in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _are_positive(values: Integers) -> bool:
    return all(value > 0 for value in values)


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    less, more = total // 2, total - total // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def _spans(size: Integers, dilations: Integers) -> tuple[int, ...]:
    """Return the size of a convolution or pooling window along each axis, including dilation."""
    return tuple((n - 1) * gap + 1 for n, gap in zip(size, dilations, strict=True))


def _check_one_padding(pads: Integers, auto_pad: str) -> None:
    if any(pads) and auto_pad != "NOTSET":
        raise UnsupportedGraph(f"having both pads and {auto_pad} {DISPUTED}")


def _check_kernel_shape(stated: Integers | None, size: Integers) -> None:
    if stated is not None and tuple(stated) != tuple(size):
        raise UnsupportedGraph(
            f"its kernel_shape is {tuple(stated)}, but its weights have {tuple(size)}"
        )


def _sliding(x: View, spans: Integers, strides: Integers, pads: Integers, auto_pad: str) -> Sliding:
    rank, strides = len(spans), strides or [1] * len(spans)
    _check_one_padding(pads, auto_pad)
    pads = pads or [0] * 2 * rank
    padding = list(zip(pads[:rank], pads[rank:], strict=True))
    if auto_pad.startswith("SAME"):
        padding = [
            _halves(max(0, (math.ceil(length / stride) - 1) * stride + span - length), auto_pad)
            for length, span, stride in zip(x.shape[2:], spans, strides, strict=True)
        ]
    return Sliding(tuple(spans), tuple(strides), tuple(padding))


def _tiling(size: Integers) -> Sliding:
    return Sliding(tuple(size), tuple(size), ((0, 0),) * len(size))


def _taps(sliding: Sliding, axis: int, count: int, gap: int) -> Ints:
    """Return the input positions that each window reads along an axis, one row for each window.

    Positions in the padding lie outside the input.
    """
    reach = range(0, sliding.size[axis], gap)
    check_entries(count * len(reach))
    starts = np.arange(count) * sliding.stride[axis] - sliding.padding[axis][0]
    return np.add.outer(starts, np.array(reach))


def _gather_positions(call: NodeCall, x: View, places: Sequence[Ints]) -> View:
    """Index each spatial axis of an image by `places`, giving 0 for positions outside it."""
    if call.trace.is_time_free and np.ptp(x.places()[1].reshape(x.shape[0], -1), axis=1).any():
        raise UnsupportedGraph(MIXES_STEPS)
    check_entries(math.prod(x.shape[:2]) * math.prod(positions.size for positions in places))
    size, lengths = math.prod(x.shape[1:]), x.shape[2:]
    # The zero goes after the entries as the wire holds them, which saves a copy.
    order = np.argsort(x.ids[0], axis=None, kind="stable")
    flat = move_entries(x, lambda ids: ids.reshape(-1, size)[:, order])
    margins = [(0, 0), *[(1, 1)] * len(lengths)]
    table = np.pad(np.argsort(order).reshape(x.shape[1:]), margins, constant_values=size)
    within = (
        np.clip(positions.ravel(), -1, n) + 1 for positions, n in zip(places, lengths, strict=True)
    )
    index = table[np.ix_(np.arange(x.shape[1]), *within)]
    if np.any(index == size):
        flat = concat(call, flat, np.zeros((x.shape[0], 1), call.trace.dtype), axis=1)
    return move_entries(flat, lambda ids: ids[:, index])


def _channels_last(call: NodeCall, layer: Network, x: View, steps: int | None = None) -> View:
    """Apply a channels-last layer to a channels-first tensor, transposing before and after."""
    last = move_entries(x, lambda ids: np.moveaxis(ids, 1, -1))
    y = lift_operator(call.trace, layer, [last], [x.ndim - 1], new_steps=steps, tie=call.tie)
    return move_entries(y, lambda ids: np.moveaxis(ids, -1, 1))


@operator("Conv", dilations=_are_positive, auto_pad=_is_padding)
def _conv(
    call: NodeCall,
    x: View,
    weights: Operand,
    bias: OptionalOperand = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers | None = None,
    pads: Integers = (),
    strides: Integers = (),
) -> View:
    kernel, dtype = np.moveaxis(require_constant(weights, "weights"), 1, -1), call.trace.dtype
    size, channels = kernel.shape[1:-1], x.shape[1]
    _check_kernel_shape(kernel_shape, size)
    gaps = dilations or [1] * len(size)
    sliding = _sliding(x, _spans(size, gaps), strides, pads, auto_pad)
    start = None if bias is None else as_weights(require_constant(bias, "bias"), dtype)

    def layer(places: Integers, sliding: Sliding) -> Conv:
        dom = Array(*places, channels)
        return Conv(
            dom, dtype == DOUBLE, len(kernel), sliding, group, as_weights(kernel, dtype), start
        )

    is_unsteady = auto_pad.startswith("SAME") and sliding.stride != (1,)  # pads follow the length
    if x.ndim == 3 and x.is_time(2) and not is_unsteady:
        slide = Windows(Seq(Array(channels)), sliding)
        taps = Take(Array(*sliding.size, channels), Fixed(np.arange(size[0]) * gaps[0]), 0)
        once = layer(size, Sliding(size, (1,), ((0, 0),)))
        each = chain(*[taps] * (sliding.size != size), once, Reshape(once.cod, (len(kernel),)))
        over_time = Named("conv", chain(slide, Map(each, slide.cod)))
        return _channels_last(call, over_time, x, sliding.count(0, x.steps))
    if sliding.size != size:
        counts = sliding.places(Array(*x.shape[2:], channels))
        x = _gather_positions(
            call, x, [_taps(sliding, i, counts[i], gap) for i, gap in enumerate(gaps)]
        )
        sliding = _tiling(size)
    return _channels_last(call, layer(x.shape[2:], sliding), x)


@operator("ConvTranspose", dilations=_are_positive, strides=_are_positive, auto_pad=_is_padding)
def _conv_transpose(
    call: NodeCall,
    x: View,
    weights: Operand,
    bias: OptionalOperand = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers | None = None,
    output_padding: Integers = (),
    output_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> View:
    """Import a transposed convolution: a mirrored kernel over the input, spaced out with zeros."""
    kernel, rank = require_constant(weights, "weights"), x.ndim - 2
    size = kernel.shape[2:]
    _check_kernel_shape(kernel_shape, size)
    _check_one_padding(pads, auto_pad)
    grouped = kernel.reshape(group, len(kernel) // group, *kernel.shape[1:]).swapaxes(1, 2)
    mirrored = np.flip(grouped.reshape(-1, *grouped.shape[2:]), tuple(range(2, x.ndim)))
    spans = _spans(size, dilations or [1] * rank)
    sliding = _sliding(x, spans, strides, pads, "NOTSET")
    if len(output_shape) not in (0, rank):
        raise UnsupportedGraph("its output_shape must leave out the batch and the channels")
    places = []
    axes = zip(x.shape[2:], spans, sliding.stride, output_padding or [0] * rank, strict=True)
    for axis, (length, span, stride, extra) in enumerate(axes):
        whole, (before, after) = (length - 1) * stride + span + extra, sliding.padding[axis]
        if output_shape or auto_pad.startswith("SAME"):
            spare = whole - (output_shape[axis] if output_shape else length * stride)
            if spare < (-1 if auto_pad == "NOTSET" else 0):
                raise UnsupportedGraph(
                    f"an output that is larger than its kernel reaches {DISPUTED}"
                )
            before, after = _halves(spare, auto_pad)
        check_entries(count := whole - before - after + span - 1)
        source, offset = np.divmod(np.arange(count) + before - (span - 1), stride)
        places.append(np.where(offset, -1, source))
    return _conv(
        call, _gather_positions(call, x, places), mirrored, bias, dilations=dilations, group=group
    )


def _pool(
    call: NodeCall,
    x: View,
    counts_padding: bool | None,
    size: Integers,
    dilations: Integers,
    strides: Integers,
    pads: Integers,
    auto_pad: str,
    ceil_mode: int,
) -> View:
    """Import a max pool if `counts_padding` is None, and otherwise an average pool."""
    gaps, is_max = dilations or [1] * len(size), counts_padding is None
    sliding = _sliding(x, _spans(size, gaps), strides, pads, auto_pad)
    is_plain = sliding.size == tuple(size) and not ceil_mode and not auto_pad.startswith("SAME")
    is_plain &= bool(counts_padding) or not np.any(sliding.padding)
    if is_plain and call.trace.is_time_free and x.ndim == 3 and x.is_time(2):
        slide = Windows(Seq(Array(x.shape[1])), sliding)
        window = Array(*size, x.shape[1])
        pool = Map(Max(window, 0) if is_max else Sum(window, 0, True), slide.cod)
        over_time = Named("max_pool" if is_max else "avg_pool", chain(slide, pool))
        return _channels_last(call, over_time, x, sliding.count(0, x.steps))
    places, padding, counts = [], [], list[Any]()
    for axis, (length, span, stride, (before, after)) in enumerate(
        zip(x.shape[2:], sliding.size, sliding.stride, sliding.padding, strict=True)
    ):
        room = length + before + after - span
        count = len(range(0, min(room + (stride if ceil_mode else 1), length + before), stride))
        if count < 1:
            raise UnsupportedGraph("its window is wider than its input")
        if auto_pad.startswith("SAME") and (span > size[axis] or room % stride > 1):
            raise UnsupportedGraph(
                f"{auto_pad} with dilations, or with entries left over, {DISPUTED}"
            )
        if auto_pad == "VALID" and count != sliding.count(axis, length):
            raise UnsupportedGraph(f"ceil_mode with VALID {DISPUTED}")
        taps = _taps(sliding, axis, count, gaps[axis])
        is_inside = (taps >= 0) & (taps < length)
        if max(before, after) >= span or not is_inside.any(1).all():
            raise UnsupportedGraph("its padding is as wide as its window")
        if counts_padding and span > size[axis] and taps[-1, -1] >= length + after:
            raise UnsupportedGraph(f"counting the padding with ceil_mode and dilations {DISPUTED}")
        padding.append((before, max(0, int(taps[-1, -1]) + 1 - length)))
        counts.append((taps < length + after if counts_padding else is_inside).sum(1))
        # Repeating one of a window's own entries leaves its maximum as it is.
        first_inside = np.take_along_axis(taps, is_inside.argmax(1)[:, None], 1)
        places.append(np.where(is_inside, taps, first_inside) if is_max else taps)
    if sliding.size == tuple(size):
        sliding = Sliding(sliding.size, sliding.stride, tuple(padding), is_max)
    else:
        x, sliding = _gather_positions(call, x, places), _tiling(size)
    patches = Patches(Array(*x.shape[2:], x.shape[1]), sliding)
    if is_max:
        return _channels_last(
            call, Named("max_pool", chain(patches, Max(patches.cod, len(size)))), x
        )
    mean = Sum(patches.cod, len(size), True)
    factors = math.prod(size) / np.asarray(math.prod(np.ix_(*counts)))[..., None]
    edges = [Rescale(mean.cod, Fixed(factors), Fixed(0.0))] if np.any(factors != 1) else []
    return _channels_last(call, Named("avg_pool", chain(patches, mean, *edges)), x)


@operator("MaxPool", dilations=_are_positive, storage_order=is_off, auto_pad=_is_padding)
def _max_pool(
    call: NodeCall,
    x: View,
    *,
    kernel_shape: Integers,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> View:
    return _pool(call, x, None, kernel_shape, dilations, strides, pads, auto_pad, ceil_mode)


@operator("AveragePool", dilations=_are_positive, auto_pad=_is_padding)
def _average_pool(
    call: NodeCall,
    x: View,
    *,
    kernel_shape: Integers,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> View:
    counts_padding = bool(count_include_pad)
    return _pool(
        call, x, counts_padding, kernel_shape, dilations, strides, pads, auto_pad, ceil_mode
    )
