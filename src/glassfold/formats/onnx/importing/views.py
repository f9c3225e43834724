"""An ONNX tensor as a view of a wire: for each position, which example, step and entry is there.

An operator that only moves numbers acts on those numbers, with NumPy, and adds nothing to the term.
One that computes is lifted onto a single example, which succeeds only if it treats every example
and every step alike and mixes none. So no rule needs to know where the batch axis has got to.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

from glassfold.core.composition import named
from glassfold.core.precision import Float
from glassfold.core.primitives.affine import Zeros
from glassfold.core.primitives.routing import AsArray, AsSeq, Reshape, Take
from glassfold.core.types import Array, Seq, Token
from glassfold.core.values import Fixed
from glassfold.core.wiring import Wire, graph, record
from glassfold.layers.schemes import fold, map_
from glassfold.layers.shapes import zip_
from glassfold.ndarrays import Ints

MIXES_EXAMPLES = "it mixes the examples of a batch, or treats them differently"
MIXES_STEPS = "it mixes the steps of a sequence of free length, or treats them differently"
MISFIT = "its inputs do not fit it"
DISPUTED = "is not supported, since runtimes disagree on the result"


class Refusal(Exception):
    """Why one node cannot become a part of a term."""


@final
@dataclass(frozen=True)
class World:
    """The sizes that free axes are tried at."""

    examples: int
    is_time_free: bool
    dtype: Float
    opset: int


@final
@dataclass(frozen=True, eq=False)
class View:
    wire: Wire
    ids: NDArray[np.int64]  # in the tensor's shape: (example · steps + step) · size + entry
    steps: int = 1
    is_gate: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ids.shape

    @property
    def ndim(self) -> int:
        return self.ids.ndim

    @property
    def is_sequence(self) -> bool:
        return isinstance(self.wire.type, Seq)

    @property
    def item(self) -> Any:
        return self.wire.type.item if isinstance(self.wire.type, Seq) else self.wire.type

    def places(self) -> tuple[np.ndarray, ...]:
        """The example, the step and the entry at each position."""
        rest, entry = np.divmod(self.ids, getattr(self.item, "size", 1))
        return *np.divmod(rest, self.steps), entry

    def is_time(self, axis: int) -> bool:
        """Whether this axis runs through all the steps in order, with nothing else changing."""
        if not self.is_sequence or self.shape[axis] != self.steps:
            return False
        example, step, entry = (np.moveaxis(a, axis, -1) for a in self.places())
        is_ordered = np.array_equal(step, np.broadcast_to(np.arange(self.steps), step.shape))
        return (
            is_ordered and not np.ptp(example, axis=-1).any() and not np.ptp(entry, axis=-1).any()
        )


Operand: TypeAlias = View | np.ndarray  # a tensor of the file, or a constant
Part: TypeAlias = Wire | np.ndarray  # what one example has of an operand


def moved(x: Any, function: Callable[..., np.ndarray]) -> Any:
    if not isinstance(x, View):
        return function(x)
    ids = np.asarray(function(x.ids))
    if not ids.size:
        raise Refusal("it gives an empty tensor")
    return replace(x, ids=ids)


def reshaped(wire: Wire, *shape: int) -> Wire:
    return wire if wire.shape == shape else record(Reshape(wire.type, shape), (wire,))


def as_wire(value: Part) -> Wire:
    if isinstance(value, Wire):
        return value
    zeros: Wire = record(Zeros((), Array(*value.shape)), ((),))
    return zeros + value if value.any() else zeros


def as_sequence(wire: Wire) -> Wire:
    return record(AsSeq(wire.type), (wire,))


def as_array(wire: Wire, length: int) -> Wire:
    return record(AsArray(wire.type, length), (wire,))


def stepwise(
    function: Callable[..., Any], operands: Sequence[Wire | None], are_mapped: Sequence[bool]
) -> Wire:
    """`function` mapped over some sequences together. The other wires are its context."""
    mapped = tuple(x for x, is_mapped in zip(operands, are_mapped, strict=True) if is_mapped)
    pairs = zip(operands, are_mapped, strict=True)
    context = tuple(x for x, is_mapped in pairs if isinstance(x, Wire) and not is_mapped)
    if not mapped:
        return function(*operands)

    def each(given: Any) -> Wire:
        item, held = given if context else (given, ())
        items, others = iter(item if len(mapped) > 1 else [item]), iter(held)
        pairs = zip(operands, are_mapped, strict=True)
        parts = [next(items) if m else next(others) if isinstance(x, Wire) else x for x, m in pairs]
        return function(*parts)

    sequence = zip_(mapped) if len(mapped) > 1 else mapped[0]
    return map_(graph(lambda given: each(given)))(*([sequence, context] if context else [sequence]))


def settled(x: Any) -> Any:
    """A view of only the first or only the last step needs no sequence."""
    if not isinstance(x, View) or not x.is_sequence:
        return x
    example, step, entry = x.places()
    if np.ptp(step) or x.steps == 1 or step.flat[0] not in (0, x.steps - 1):
        return x
    is_first = not step.flat[0]
    keep = fold(graph(lambda _, item: (item, item), state=x.item), reverse=is_first)
    wire = named("first" if is_first else "last", keep)(x.wire)
    return View(wire, example * getattr(x.item, "size", 1) + entry, 1, x.is_gate)


def stacked(x: Operand) -> Operand:
    """Where the file fixes the length, a sequence can be one array."""
    if not isinstance(x, View) or not x.is_sequence:
        return x
    return View(as_array(x.wire, x.steps), x.ids, 1, x.is_gate)


def lifted(
    world: World,
    function: Callable[..., Wire],
    operands: Sequence[Operand],
    cores: Sequence[int],
    *,
    is_wide: bool = False,
    new_steps: int | None = None,
) -> View:
    """`function` of the last `cores` axes of the operands, at each position of the other axes.

    If it `is_wide`, it takes all the positions of one example at once, on leading axes. With
    `new_steps`, the first operand's core starts with time, and it gets that sequence whole.
    """
    operands = [settled(x) for x in operands]
    try:
        return _lifted(world, function, operands, cores, is_wide, new_steps)
    except Refusal as refusal:
        has_tokens = any(isinstance(getattr(x, "item", None), Token) for x in operands)
        if world.is_time_free or new_steps or has_tokens or str(refusal) != MIXES_STEPS:
            raise
    return _lifted(world, function, [*map(stacked, operands)], cores, is_wide, None)


def _lifted(
    world: World,
    function: Callable[..., Wire],
    operands: list[Any],
    cores: Sequence[int],
    is_wide: bool,
    new_steps: int | None,
) -> View:
    outer = np.broadcast_shapes(
        *(x.shape[: x.ndim - c] for x, c in zip(operands, cores, strict=True))
    )

    def listed(array: np.ndarray, core: int) -> np.ndarray:
        inner = array.shape[array.ndim - core :]
        return np.broadcast_to(array, outer + inner).reshape(-1, *inner)

    operands = [moved(x, lambda a, c=c: listed(a, c)) for x, c in zip(operands, cores, strict=True)]
    if new_steps:
        operands[0] = moved(operands[0], lambda ids: ids[:, 0])
    views = [x for x in operands if isinstance(x, View)]
    mapped = [isinstance(x, View) and x.is_sequence and not new_steps for x in operands]
    order = _order(world, views, [x for x, m in zip(operands, mapped, strict=True) if m])
    patterns = [_pattern(x.places()[2] if isinstance(x, View) else x, order) for x in operands]
    count, widest = order.shape[2], max(views, key=lambda x: getattr(x.item, "size", 0))
    lead = _leading_shape(count, widest) if is_wide else (count,) * (count > 1)
    if new_steps and (sum(x.is_sequence for x in views) > 1 or (count > 1 and not is_wide)):
        raise Refusal(MIXES_STEPS)

    def one_example(*given: Wire | None) -> Wire:
        parts = [
            _arranged(x, pattern.reshape(lead + pattern.shape[1:]))
            for x, pattern in zip(given, patterns, strict=True)
        ]
        if is_wide or count == 1:
            return function(*parts)
        rows = [as_sequence(as_wire(part)) for part in parts]
        return as_array(stepwise(function, rows, [True] * len(rows)), count)

    wire = stepwise(one_example, [getattr(x, "wire", None) for x in operands], mapped)
    result = View(wire, order, order.shape[1])
    core = getattr(result.item, "shape", ())[len(lead) :]
    if new_steps and result.is_sequence:
        ids = np.arange(world.examples * new_steps * count * math.prod(core))
        ids = ids.reshape(world.examples, new_steps, count, *core).swapaxes(1, 2)
        result, core = replace(result, steps=new_steps), (new_steps, *core)
    else:
        ids = np.arange(order.size * math.prod(core))
    return replace(
        result, ids=ids.reshape(order.size, *core)[np.argsort(order, None)].reshape(outer + core)
    )


def _order(world: World, views: list[View], sequences: list[View]) -> np.ndarray:
    """The outer positions as examples × steps × the rest, the rest in the order of storage."""

    def shared(among: list[View], part: int, count: int, complaint: str) -> Ints:
        each = np.hstack([x.places()[part].reshape(len(x.ids), -1) for x in among])
        if np.ptp(each, axis=1).any() or np.ptp(np.bincount(each[:, 0], minlength=count)):
            raise Refusal(complaint)
        return each[:, 0]

    example = shared(views, 0, world.examples, MIXES_EXAMPLES)
    steps = max([1] + [x.steps for x in sequences])
    step = shared(sequences, 1, steps, MIXES_STEPS) if sequences else 0 * example
    if np.ptp(np.bincount(example * steps + step, minlength=world.examples * steps)) or any(
        x.steps != steps for x in sequences
    ):
        raise Refusal(MIXES_STEPS)
    widest = max(views, key=lambda x: getattr(x.item, "size", 0))
    entry = widest.places()[2].reshape(len(example), -1)[:, 0]
    return np.lexsort((entry, step, example)).reshape(world.examples, steps, -1)


def _pattern(values: np.ndarray, order: np.ndarray) -> np.ndarray:
    """What one step of one example has, which must be what they all have."""
    each = values[order]
    for same, complaint in [(each[:1], MIXES_EXAMPLES), (each[:, :1], MIXES_STEPS)]:
        if not np.array_equal(each, np.broadcast_to(same, each.shape), equal_nan=True):
            raise Refusal(complaint)
    return each[0, 0]


def _leading_shape(count: int, x: View) -> tuple[int, ...]:
    """The wire's own, if that saves a reshape."""
    shape, core = getattr(x.item, "shape", ()), x.shape[1:]
    lead: tuple[int, ...] = shape[: max(0, len(shape) - len(core))]
    return lead if lead + core == shape and math.prod(lead) == count else (count,) * (count > 1)


def _arranged(wire: Wire | None, pattern: np.ndarray) -> Any:
    """The entries of a wire that the pattern lists. Without a wire, the pattern is a constant."""
    if wire is None:
        return pattern
    if isinstance(wire.type, Token):
        if pattern.size > 1:
            raise Refusal("it repeats a token")
        return wire
    if isinstance(wire.type, Seq):
        is_as_stored = wire.type.item == Array(*pattern.shape) and _counts_up(pattern)
        if is_as_stored:
            return wire
        return stepwise(lambda item: _arranged(item, pattern), [wire], [True])
    size = math.prod(wire.shape)
    if pattern.size != size or not _counts_up(pattern):
        wire = record(Take(Array(size), Fixed(pattern.ravel()), 0), (reshaped(wire, size),))
    return reshaped(wire, *pattern.shape)


def _counts_up(pattern: Ints) -> bool:
    return bool(np.array_equal(pattern.ravel(), np.arange(pattern.size)))
