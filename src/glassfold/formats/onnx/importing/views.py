"""Tracks where each entry of a batched ONNX tensor lies in the network, which takes one example.

For each position of the tensor, a `View` holds an id: which example, step and entry lies there. An
operator that only moves numbers rearranges the ids with NumPy, and adds nothing to the network. An
operator that computes becomes a function of a single example. So no import rule needs to know which
axis is the batch.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

from glassfold.core.composition import named
from glassfold.core.precision import Float, as_weights
from glassfold.core.primitives.affine import Zeros
from glassfold.core.primitives.routing import AsArray, AsSeq, ItemAt, Reshape
from glassfold.core.term import Term
from glassfold.core.types import Array, Seq, Token, Type
from glassfold.core.wiring import Wire, graph, record
from glassfold.layers.schemes import fold, map_
from glassfold.layers.shapes import zip_
from glassfold.ndarrays import Ints

MIXES_EXAMPLES = "it mixes the examples of a batch, or treats them differently"
MIXES_STEPS = "it mixes the steps of a sequence of free length, or treats them differently"
ONLY_LOOKED_UP = "it computes with whole numbers, which are only looked up as tokens"
MISFIT = "its inputs do not fit it"
DISPUTED = "is not supported, since runtimes disagree on the result"


class UnsupportedGraph(Exception):
    """Raised when an ONNX graph cannot be imported. Its message gives only the reason."""


@final
@dataclass(frozen=True)
class TraceContext:
    """The settings and shared state while an ONNX graph is traced at one batch size and length."""

    examples: int
    is_time_free: bool
    dtype: Float
    opset: int
    floats: Sequence[Float]  # the float types that a Cast may give
    tables: Sequence[tuple[np.ndarray, bool]] = ()  # the file's matrices, and if each is looked up
    exact_indices: bool = False  # whether a number becomes an index by a jump, and not by a ramp
    # Weights, by where in memory they came from, for all the traces of one file.
    copies: dict[Hashable, tuple[np.ndarray, Any]] = field(default_factory=dict)
    tied: dict[Hashable, Term] = field(default_factory=dict)
    # The entries that are looked up as whole numbers: the wire, the entry and the table's rows.
    codes: list[tuple[Wire, int, int]] = field(default_factory=list)

    def weights(self, array: np.ndarray) -> Any:
        """Return a constant of the file as weights, which are copied once for all its traces."""
        key = array.ctypes.data, array.shape, array.strides, array.dtype
        if key not in self.copies:  # holding the array keeps its address from being used again
            self.copies[key] = array, as_weights(array, self.dtype)
        return self.copies[key][1]


@final
@dataclass(frozen=True, eq=False)
class View:
    """An ONNX tensor that depends on the network's input.

    `wire` is the traced value that holds one example's numbers. `ids` has the tensor's shape, and
    says which example, time step and entry of `wire` lies at each position.
    """

    wire: Wire
    ids: NDArray[np.int64]  # in the tensor's shape: (example · steps + step) · size + entry
    steps: int = 1
    is_gate: bool = False
    # The number of queries, if these are attention's scores. Each query then counts as an example.
    queries: int = 0
    cases: tuple[np.ndarray, np.ndarray] | None = None  # a mask's values when off and when on
    shift: Ints | None = None  # the offset that was added to each token or whole number
    is_whole: bool = False  # whether the file takes these numbers as integers
    is_rounded: bool = False  # whether the file cast them to integers, for a lookup
    is_computed: bool = False  # whether they are the results of arithmetic on integers, not codes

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
        return item_of(self.wire.type)

    @property
    def is_token(self) -> bool:
        return isinstance(self.item, Token)

    def places(self) -> tuple[np.ndarray, ...]:
        """Return three arrays: the example, time step and entry at each position of the tensor."""
        size = getattr(self.item, "size", 1)
        rest = self.ids // size  # several times as quick as `divmod`
        example = rest // self.steps
        return example, rest - example * self.steps, self.ids - rest * size

    def is_time(self, axis: int) -> bool:
        """Tell whether this is the time axis, along which only the step changes, in order."""
        if not self.is_sequence or self.shape[axis] != self.steps:
            return False
        example, step, entry = (np.moveaxis(a, axis, -1) for a in self.places())
        is_ordered = np.array_equal(step, np.broadcast_to(np.arange(self.steps), step.shape))
        return (
            is_ordered and not np.ptp(example, axis=-1).any() and not np.ptp(entry, axis=-1).any()
        )


def item_of(type_: Type) -> Any:
    """Return the type of a sequence's innermost items, or the type itself if it is no sequence."""
    return item_of(type_.item) if isinstance(type_, Seq) else type_


Operand: TypeAlias = View | np.ndarray  # a tensor of the file, or a constant
Part: TypeAlias = Wire | np.ndarray  # one example's share of an operand


def move_entries(x: Any, function: Callable[..., np.ndarray]) -> Any:
    """Apply a NumPy function that only moves entries, such as a transpose, to an operand."""
    if not isinstance(x, View):
        return function(x)
    ids = np.asarray(function(x.ids))
    if not ids.size:
        raise UnsupportedGraph("it gives an empty tensor")
    cases: Any = x.cases and tuple(np.asarray(function(case)) for case in x.cases)
    shift = None if x.shift is None else np.asarray(function(x.shift))
    return replace(x, ids=ids, cases=cases, shift=shift)


def reshape_wire(wire: Wire, *shape: int) -> Wire:
    return wire if wire.shape == shape else record(Reshape(wire.type, shape), (wire,))


def as_wire(value: Part) -> Wire:
    """Return the value as a wire (a traced value), adding a layer for it if it is a constant."""
    if isinstance(value, Wire):
        return value
    zeros: Wire = record(Zeros((), Array(*value.shape)), ((),))
    return zeros + value if value.any() else zeros


def as_sequence(wire: Wire) -> Wire:
    return record(AsSeq(wire.type), (wire,))


def as_array(wire: Wire, length: int) -> Wire:
    return record(AsArray(wire.type, length), (wire,))


def map_steps(
    function: Callable[..., Any], operands: Sequence[Wire | None], are_mapped: Sequence[bool]
) -> Wire:
    """Map `function` over the steps of the operands marked in `are_mapped`, zipped together.

    The other operands are the same at every step.
    """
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


def select_end_step(x: Any) -> Any:
    """If the tensor `x` holds only a sequence's first or last step, add a layer to pick that step.

    The result is then a plain array and not a sequence. Any other `x` is returned unchanged.
    """
    if not isinstance(x, View) or not x.is_sequence or x.queries:
        return x
    example, step, entry = x.places()
    if np.ptp(step) or x.steps == 1 or step.flat[0] not in (0, x.steps - 1):
        return x
    last = named("last", fold(graph(lambda _, item: (item, item), state=x.item)))
    wire = (last if step.flat[0] else ItemAt(x.wire.type, 0))(x.wire)
    return View(wire, example * getattr(x.item, "size", 1) + entry, 1, x.is_gate)


def stack_steps(x: Any) -> Any:
    """Stack a traced sequence's steps into one array. The ONNX file must fix its length."""
    if not isinstance(x, View) or not x.is_sequence:
        return x
    return View(as_array(x.wire, x.steps), x.ids, 1, x.is_gate)
