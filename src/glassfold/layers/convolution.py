"""Convolution and pooling: maps over windows. Channels are the last axis.

On `Array(length, channels)` and on `Seq(Array(channels))` they slide along one axis, and on
`Array(height, width, channels)` along two.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from glassfold.core.combinators import Map, Named, chain
from glassfold.core.composition import named
from glassfold.core.primitives.affine import Sum
from glassfold.core.primitives.nonlinear import Max
from glassfold.core.primitives.routing import Reshape
from glassfold.core.primitives.weighted import Conv
from glassfold.core.primitives.windows import Patches, Sliding, Windows
from glassfold.core.term import Architecture, BuildSite, Network
from glassfold.core.types import Mismatch, Seq, Type, expect_array, expect_seq
from glassfold.errors import GlassfoldError, choose, whole_number
from glassfold.layers import activations
from glassfold.layers.activations import Activation, activated
from glassfold.layers.dense import dense
from glassfold.layers.shapes import flatten

Reduction = Callable[[Type, int], Network]
Sizes: TypeAlias = int | tuple[int, ...]
Padding: TypeAlias = str | Sizes

_PADDINGS: dict[str, Callable[[int], tuple[int, int]]] = {
    "valid": lambda size: (0, 0),
    "same": lambda size: ((size - 1) // 2, size // 2),
    "causal": lambda size: (size - 1, 0),
}


def _sliding(dom: Type, size: Sizes, stride: Sizes, padding: Padding) -> Sliding:
    rank = 1 if isinstance(dom, Seq) else len(expect_array(dom, least_rank=2).shape) - 1

    def per_axis(what: str, given: Sizes, least: int = 1) -> tuple[int, ...]:
        values = tuple(given) if isinstance(given, tuple | list) else (given,) * rank
        if len(values) != rank:
            raise Mismatch(f"an Array with {len(values) + 1} axes, the channels last")
        return tuple(whole_number(what, value, least) for value in values)

    sizes = per_axis("A window's size", size)
    if isinstance(padding, str):
        pads = tuple(map(choose("padding", padding, _PADDINGS), sizes))
    else:
        pads = tuple((pad, pad) for pad in per_axis("The padding", padding, least=0))
    return Sliding(sizes, per_axis("The stride", stride), pads)


def windows(size: int, *, stride: int = 1, padding: str | int = "valid") -> Architecture:
    """Cut a sequence into windows of `size` steps: `Seq(Array(…)) → Seq(Array(size, …))`.

    Args:
        size: The number of steps in a window.
        stride: The number of steps from the start of one window to that of the next.
        padding: "valid" (none), "same" (enough to keep the length at a stride of 1), "causal" (as
            much, but all before), or a number of zeros on each side.

    Returns:
        An architecture without weights. With `gf.map` after it, it makes a convolution of any
        layer.

    Example:
        >>> net = gf.windows(2, padding="causal").init(gf.Seq(gf.Array()))
        >>> net([1.0, 2.0, 3.0]).tolist()
        [[0.0, 1.0], [1.0, 2.0], [2.0, 3.0]]
    """

    def build(dom: Type, _: BuildSite) -> Network:
        return Windows(dom, _sliding(expect_seq(dom), size, stride, padding))

    return Architecture("windows", build)


def _over_time(dom: Seq, sliding: Sliding, make: Callable[[Type], Network]) -> Network:
    slide = Windows(dom, sliding)
    return chain(slide, Map(make(expect_seq(slide.cod).item), slide.cod))


def conv(
    channels: int,
    size: Sizes,
    activation: Activation = None,
    *,
    stride: Sizes = 1,
    padding: Padding = "valid",
    groups: int = 1,
    bias: bool = True,
) -> Architecture:
    """A convolution applies one dense layer, with `channels` outputs, to every window.

    It slides along one axis of `Array(length, channels)` or `Seq(Array(channels))`, and along two
    of `Array(height, width, channels)`.

    Args:
        channels: The number of channels in the output.
        size: The window's size: one number, or a tuple with one for each axis that it slides along.
        activation: The function on each output, as for `gf.activation`. By default there is none.
        stride: How far the window moves each time, written as `size` is.
        padding: "valid" (none), "same" (enough to keep the size at a stride of 1), "causal" (as
            much, but all before), or a number of zeros on each side.
        groups: The number of groups that the channels in and out are split into. Each group is
            convolved alone.
        bias: Whether each output channel has a bias.

    Returns:
        An architecture from an Array to an Array, or from a Seq to a Seq, with the channels last.

    Example:
        >>> net = gf.conv(8, 3, "relu").init(gf.Array(28, 28, 1))
        >>> net.cod, net.weight_count  # 8 × (3 × 3 + 1)
        (Array(26, 26, 8), 80)
        >>> gf.conv(8, 3, stride=2, padding="same").init(gf.Array(28, 28, 1)).cod
        Array(14, 14, 8)
    """
    channels, groups = whole_number("channels", channels), whole_number("groups", groups)
    function = activations.activation(activation)

    def on_array(dom: Type, sliding: Sliding, site: BuildSite) -> Network:
        per_group = expect_array(dom).shape[-1] // groups
        bound = math.sqrt(6 / (math.prod(sliding.size) * (per_group + channels / groups)))
        kernel = site.uniform(bound, channels, *sliding.size, per_group)
        start = site.full(0, channels) if bias else None
        return Conv(dom, site.double, channels, sliding, groups, kernel, start)

    def build(dom: Type, site: BuildSite) -> Network:
        sliding = _sliding(dom, size, stride, padding)
        if not isinstance(dom, Seq):
            return activated("conv", on_array(dom, sliding, site), function, site)

        def on_window(window: Type) -> Network:
            once = on_array(window, Sliding(sliding.size, (1,), ((0, 0),)), site)
            return activated("filter", chain(once, Reshape(once.cod, (channels,))), function, site)

        return Named("conv", _over_time(dom, sliding, on_window))

    return Architecture("conv", build)


def depthwise_conv(
    size: Sizes,
    activation: Activation = None,
    *,
    multiplier: int = 1,
    stride: Sizes = 1,
    padding: Padding = "valid",
) -> Architecture:
    """A depthwise convolution filters each channel separately, with `multiplier` kernels each.

    Args:
        size: The window's size: one number, or a tuple with one for each axis that it slides along.
        activation: The function on each output, as for `gf.activation`. By default there is none.
        multiplier: The number of output channels that each input channel gives.
        stride, padding: How far the window moves each time, and the zeros around the input, as for
            `gf.conv`.

    Returns:
        An architecture like that of `gf.conv`, with `multiplier` times as many channels as its
        input.

    Example:
        >>> net = gf.depthwise_conv(3, multiplier=2).init(gf.Array(28, 28, 3))
        >>> net.cod, net.weight_count  # 6 × (3 × 3 + 1)
        (Array(26, 26, 6), 60)
    """

    def build(dom: Type, site: BuildSite) -> Network:
        channels = expect_array(dom.item if isinstance(dom, Seq) else dom, least_rank=1).shape[-1]
        outputs = channels * whole_number("multiplier", multiplier)
        grouped = conv(outputs, size, activation, stride=stride, padding=padding, groups=channels)
        return grouped.build(dom, site)

    return Architecture("depthwise_conv", build)


def separable_conv(
    channels: int,
    size: Sizes,
    activation: Activation = None,
    *,
    between: Activation = None,
    stride: Sizes = 1,
    padding: Padding = "valid",
) -> Architecture:
    """Apply a depthwise convolution, the activation `between`, and a convolution of size 1.

    This is the depthwise separable convolution, as in Chollet, 2017.

    Args:
        channels: The number of channels in the output.
        size: The size of the depthwise window: one number, or a tuple with one for each axis that
            it slides along.
        activation: The function on each output, as for `gf.activation`. By default there is none.
        between: The function between the two convolutions. By default there is none.
        stride, padding: Those of the depthwise convolution, as for `gf.conv`.

    Returns:
        An architecture with the types of `gf.conv`, and usually far fewer weights.

    Example:
        >>> picture = gf.Array(28, 28, 16)
        >>> net = gf.separable_conv(32, 3).init(picture)
        >>> net.cod, net.weight_count, gf.conv(32, 3).init(picture).weight_count
        (Array(26, 26, 32), 704, 4640)
    """
    within = depthwise_conv(size, between, stride=stride, padding=padding)
    return named("separable_conv", within >> conv(channels, 1, activation))


def max_pool(size: Sizes, *, stride: Sizes | None = None, padding: Padding = 0) -> Architecture:
    """Take each channel's maximum over each window. Padding is never the maximum.

    Args:
        size: The window's size: one number, or a tuple with one for each axis that it slides along.
        stride: How far the window moves each time. By default it is `size`, so that none overlap.
        padding: A number of places on each side, smaller than the window, or a name as for
            `gf.conv`. A Seq takes no padding.

    Returns:
        An architecture without weights, from an Array or a Seq to one with the same channels.

    Example:
        >>> net = gf.max_pool(2).init(gf.Array(4, 1))  # 4 places, 1 channel
        >>> net([[1.0], [3.0], [6.0], [2.0]]).tolist()
        [[3.0], [6.0]]
    """
    return _pool("max_pool", Max, size, stride, padding)


def avg_pool(size: Sizes, *, stride: Sizes | None = None, padding: Padding = 0) -> Architecture:
    """Take each channel's mean over each window. Padding counts as zeros.

    Args:
        size: The window's size: one number, or a tuple with one for each axis that it slides along.
        stride: How far the window moves each time. By default it is `size`, so that none overlap.
        padding: A number of zeros on each side, smaller than the window, or a name as for
            `gf.conv`.

    Returns:
        An architecture without weights, from an Array or a Seq to one with the same channels.

    Example:
        >>> net = gf.avg_pool(2).init(gf.Array(4, 1))  # 4 places, 1 channel
        >>> net([[1.0], [3.0], [6.0], [2.0]]).tolist()
        [[2.0], [4.0]]
    """
    return _pool("avg_pool", lambda dom, axis: Sum(dom, axis, True), size, stride, padding)


def _pool(
    name: str, reduction: Reduction, size: Sizes, stride: Sizes | None, padding: Padding
) -> Architecture:
    def build(dom: Type, _: BuildSite) -> Network:
        sliding = _sliding(dom, size, size if stride is None else stride, padding)
        if any(max(pad) >= span for pad, span in zip(sliding.padding, sliding.size, strict=True)):
            raise GlassfoldError(
                f"The padding of {name} must be smaller than its window, but padding={padding!r} "
                f"and size={size!r}."
            )
        if not isinstance(dom, Seq):
            patches = Patches(dom, replace(sliding, repeat_edge=reduction is Max))
            return Named(name, chain(patches, reduction(patches.cod, len(sliding.size))))
        if reduction is Max and any(sliding.padding[0]):
            raise Mismatch("an Array, since it has padding")
        return Named(name, _over_time(dom, sliding, lambda window: reduction(window, 0)))

    return Architecture(name, build)


def lenet5(outputs: int = 10, activation: Activation = "tanh") -> Architecture:
    """LeNet-5 for 28 × 28 pictures, with its second convolution fully connected, giving logits.

    It follows LeCun et al., 1998: two convolutions, each with average pooling, and then three dense
    layers.

    Args:
        outputs: The number of classes.
        activation: The function after both convolutions and the first two dense layers, as for
            `gf.activation`.

    Returns:
        An architecture from `Array(28, 28, channels)` to `Array(outputs)`.

    Example:
        >>> net = gf.lenet5().init(gf.Array(28, 28, 1))
        >>> net.cod, net.weight_count
        (Array(10), 61706)
    """
    first = conv(6, 5, activation, padding=2) >> avg_pool(2)
    second = conv(16, 5, activation) >> avg_pool(2)
    head = flatten() >> dense(120, activation) >> dense(84, activation) >> dense(outputs)
    return named("lenet5", first >> second >> head)
