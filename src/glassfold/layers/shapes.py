"""Layers without weights that rearrange or reduce a value."""

import math

from glassfold.core.primitives.affine import OneHot, Sum
from glassfold.core.primitives.families import axis_of
from glassfold.core.primitives.nonlinear import Max
from glassfold.core.primitives.routing import AsSeq, Concat, Reshape, Zip
from glassfold.core.term import Architecture, BuildSite, Network
from glassfold.core.types import Array, Mismatch, Type, atoms, expect_array
from glassfold.core.wiring import record, trace
from glassfold.errors import GlassfoldError, choose


def flatten() -> Architecture:
    """Lay all the numbers of an array along one axis.

    Returns:
        An architecture without weights, from an Array to a vector. The last axis runs fastest.

    Example:
        >>> net = (gf.conv(8, 3) >> gf.flatten()).init(gf.Array(6, 6, 1))
        >>> net[0].cod, net.cod
        (Array(4, 4, 8), Array(128))
    """
    return Architecture("flatten", lambda dom, _: Reshape(dom, (expect_array(dom).size,)))


def reshape(*shape: int) -> Architecture:
    """Give an array another shape. One size may be −1, and is then inferred from the others.

    Args:
        *shape: The size of each axis of one example's output.

    Returns:
        An architecture without weights, from an Array to one with as many numbers, in the same
        order.

    Example:
        >>> net = gf.reshape(-1, 28, 1).init(gf.Array(784))
        >>> net.cod
        Array(28, 28, 1)
    """
    if shape.count(-1) > 1:
        raise GlassfoldError(
            f"Only one size of a shape may be −1, but gf.reshape was given {shape}."
        )
    known = Array(*(1 if size == -1 else size for size in shape))

    def build(dom: Type, _: BuildSite) -> Network:
        rest = max(1, expect_array(dom).size // math.prod(known.shape))
        return Reshape(dom, tuple(rest if size == -1 else int(size) for size in shape))

    return Architecture("reshape", build)


def concatenation(dom: Type, site: BuildSite) -> Network:
    """Build the network that joins the arrays in nested tuples along their last axis."""
    parts = tuple(expect_array(part, least_rank=1) for part in atoms(dom))
    if not isinstance(dom, tuple) or not parts:
        raise Mismatch("a tuple of Arrays")
    joined = Concat(parts, len(parts[0].shape) - 1)
    return (
        joined if parts == dom else trace(lambda x: record(joined, (tuple(atoms(x)),)), dom, site)
    )


concat = Architecture("concat", concatenation)
zip_ = Architecture("zip", lambda dom, _: Zip(dom))


def one_hot() -> Architecture:
    """Turn a `Token(n)` into an `Array(n)`, with 1 at the token's position and 0 elsewhere.

    Returns:
        An architecture without weights. For a sequence of tokens, put it in `gf.map`.

    Example:
        >>> net = gf.one_hot().init(gf.Token(4))
        >>> net(2).tolist()
        [0.0, 0.0, 1.0, 0.0]
    """
    return Architecture("one_hot", lambda dom, _: OneHot(dom))


def as_sequence() -> Architecture:
    """Read an array's first axis as time: `Array(n, …) → Seq(Array(…))`.

    Returns:
        An architecture without weights, which lets a scheme such as `gf.fold` read an Array.

    Example:
        >>> net = (gf.as_sequence() >> gf.fold(gf.gru(8))).init(gf.Array(28, 20))  # row by row
        >>> net[0].cod, net.cod
        (Seq(Array(20)), Array(8))
    """
    return Architecture("as_sequence", lambda dom, _: AsSeq(dom))


def reduce(how: str, *, axis: int | None = None) -> Architecture:
    """Take the sum, mean or maximum of the input along an axis.

    The default is an Array's last axis, or a Seq's time axis. An empty sequence gives zeros.

    Args:
        how: "sum", "mean" or "max".
        axis: The axis of an Array to reduce, counted in one example.

    Returns:
        An architecture without weights, from an Array to one without that axis, or from a sequence
        of Arrays to one Array.

    Example:
        >>> net = gf.reduce("max").init(gf.Seq(gf.Array(2)))
        >>> net([[1.0, 6.0], [3.0, 2.0]]).tolist()
        [3.0, 6.0]
    """
    choose("reduction", how, dict.fromkeys(["sum", "mean", "max"]))

    def build(dom: Type, _: BuildSite) -> Network:
        along = axis_of(dom, axis)
        return Max(dom, along) if how == "max" else Sum(dom, along, how == "mean")

    return Architecture(how, build)
