"""A file's outputs, as one example's wires."""

import numpy as np

from glassfold.core.primitives.affine import Zeros
from glassfold.core.types import Array, Seq
from glassfold.core.wiring import Wire, graph, record
from glassfold.formats.onnx.importing.lifting import lifted
from glassfold.formats.onnx.importing.operators import Call
from glassfold.formats.onnx.importing.ops.arithmetic import elementwise
from glassfold.formats.onnx.importing.views import (
    MIXES_EXAMPLES,
    MIXES_STEPS,
    Refusal,
    View,
    World,
    as_array,
    as_sequence,
    moved,
    settled,
    stepwise,
)
from glassfold.layers.schemes import map_
from glassfold.layers.transformer import transpose


def output_of(world: World, y: object, batch_axis: int | None) -> Wire:
    if not isinstance(y, View):
        raise Refusal("an output does not depend on the input's values")
    if y.is_rounded or y.shift is not None:
        raise Refusal("an output converts to whole numbers")
    x: View = y if y.cases is None else elementwise(Call(world, [], None), lambda y: y, y)  # type: ignore[arg-type]
    x = _with_examples_first(world, settled(x), batch_axis)
    if x.queries:
        queries = np.moveaxis(x.places()[0] % x.queries, 1, -1)
        if x.ndim < 3 or not x.is_time(2) or not np.all(queries == np.arange(x.queries)):
            raise Refusal(MIXES_STEPS)
        return _as_it_is(world, x, 3)
    if world.is_time_free and x.ndim == 3 and x.is_time(2):
        steps = _as_it_is(world, moved(x, lambda ids: ids.swapaxes(1, 2)), 2)
        return transpose(stepwise(as_sequence, [steps], [True]))
    return _as_it_is(world, x, 2 if x.ndim > 1 and x.is_time(1) else 1)


def only_at(length: int, sequence: Wire, y: Wire) -> Wire:
    """`y` if the sequence is that long, and else NaN."""

    def plus(y: Wire, zero: Wire) -> Wire:
        return map_(graph(plus))(y, zero) if isinstance(y.type, Seq) else y + zero

    zeros = map_(graph(lambda _: record(Zeros((), Array()), ((),))))(sequence)
    return plus(y, as_array(zeros, length)[0])


def _as_it_is(world: World, y: View, outer: int) -> Wire:
    return lifted(world, lambda wire: wire, [y], [y.ndim - outer]).wire


def _with_examples_first(world: World, y: View, batch_axis: int | None) -> View:
    if batch_axis is None:
        return moved(y, lambda ids: ids[None])
    owners, count = y.places()[0] // (y.queries or 1), world.examples

    def is_batch(axis: int) -> bool:
        each = np.moveaxis(owners, axis, 0).reshape(count, -1)
        return bool(np.all(each == np.arange(count)[:, None]))

    tried = sorted(range(y.ndim), key=lambda axis: axis != batch_axis)
    axes = [axis for axis in tried if y.shape[axis] == count and is_batch(axis)]
    if not axes and count > 1:
        raise Refusal(f"in an output, {MIXES_EXAMPLES}")
    return moved(y, lambda ids: np.moveaxis(ids, axes[0], 0) if axes else ids[None])
