"""Layers without weights that rearrange or reduce a value."""

import math

from glassfold.core.primitives.affine import OneHot, Sum
from glassfold.core.primitives.base import axis_of
from glassfold.core.primitives.nonlinear import Max
from glassfold.core.primitives.routing import AsSeq, Concat, Reshape, Zip
from glassfold.core.term import Architecture, Network, Site
from glassfold.core.types import Array, Mismatch, Type, atoms, expect_array
from glassfold.core.wiring import record, trace
from glassfold.errors import choose


def flatten() -> Architecture:
    """All the numbers of an array, along one axis."""
    return Architecture("flatten", lambda dom, _: Reshape(dom, (expect_array(dom).size,)))


def reshape(*shape: int) -> Architecture:
    """The same numbers in another shape. One size may be −1, for what is left."""
    known = Array(*(1 if size == -1 else size for size in shape))

    def build(dom: Type, _: Site) -> Network:
        rest = max(1, expect_array(dom).size // math.prod(known.shape))
        return Reshape(dom, tuple(rest if size == -1 else int(size) for size in shape))

    return Architecture("reshape", build)


def concatenation(dom: Type, site: Site) -> Network:
    """Joins the arrays in nested tuples along their last axis."""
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
    """`Token(n) → Array(n)`: 1 at the token's position and 0 elsewhere."""
    return Architecture("one_hot", lambda dom, _: OneHot(dom))


def as_sequence() -> Architecture:
    """`Array(n, …) → Seq(Array(…))`: the first axis read as time."""
    return Architecture("as_sequence", lambda dom, _: AsSeq(dom))


def reduce(how: str, *, axis: int | None = None) -> Architecture:
    """The "sum", "mean" or "max" along an axis: by default the last of an Array, or time of a Seq.

    An empty sequence gives zeros.
    """
    choose("reduction", how, dict.fromkeys(["sum", "mean", "max"]))

    def build(dom: Type, _: Site) -> Network:
        along = axis_of(dom, axis)
        return Max(dom, along) if how == "max" else Sum(dom, along, how == "mean")

    return Architecture(how, build)
