"""`gf.graph` builds a network by running a Python function once on symbolic values (wires)."""

import contextvars
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeAlias, final, overload

import numpy as np
from numpy.typing import ArrayLike

from glassfold.core.combinators import Graph, Named, Pattern, last_layer
from glassfold.core.paths import spell
from glassfold.core.primitives.affine import Add, Rescale, joint_shape
from glassfold.core.primitives.nonlinear import Pointwise, Product, Softmax
from glassfold.core.primitives.routing import Broadcast, Reshape, Take
from glassfold.core.term import Architecture, BuildSite, Network, Term, label_of, place
from glassfold.core.types import (
    Array,
    Atom,
    Mismatch,
    Type,
    array_hint,
    atoms,
    check_type,
    map_atoms,
)
from glassfold.core.values import Fixed
from glassfold.errors import GlassfoldError, whole_number
from glassfold.ndarrays import Floats

Wires: TypeAlias = "Wire | tuple[Wires, ...]"
_recording: contextvars.ContextVar["_Tape | None"] = contextvars.ContextVar("tape", default=None)


@final
@dataclass(eq=False)
class _Tape:
    """The record of the layers that a `gf.graph` function has called so far, with their inputs."""

    site: BuildSite
    variables: dict[int, str]  # by a term's id, the name that the function knows it by
    boxes: dict[str, Network] = field(default_factory=dict)
    tied: dict[int, tuple[Term, str]] = field(default_factory=dict)
    steps: list[tuple[int, Pattern]] = field(default_factory=list)
    wire_count: int = 0

    def wires(self, type_: Type, is_gate: bool = False) -> Any:
        def wire(atom: Atom) -> Wire:
            self.wire_count += 1
            return Wire(self, self.wire_count - 1, atom, is_gate)

        return map_atoms(wire, type_)

    def pattern(self, given: "Wires") -> Pattern:
        def number(wire: object) -> int:
            if not isinstance(wire, Wire):
                self.refuse(f"only wires and tuples of wires can flow here, not {wire!r}.")
            if wire.tape is not self:
                self.refuse("this wire belongs to another graph. Pass it in as an input.")
            return wire.number

        return map_atoms(number, given)

    def apply(self, term: Term, given: "Wires") -> Any:
        """Record a call of a layer on symbolic values (wires), and return its symbolic outputs."""
        pattern, dom = self.pattern(given), map_atoms(lambda wire: wire.type, given)
        if id(term) in self.tied:
            name = self.tied[id(term)][1]
            place(self.boxes[name], dom, self.site.at(name))
        else:
            name = self.unused_name(self.variables.get(id(term), label_of(term)))
            self.boxes[name] = place(term, dom, self.site.at(name))
            if self.boxes[name].weight_count:
                self.tied[id(term)] = term, name  # holding the term keeps its id unique
        self.steps.append((list(self.boxes).index(name), pattern))
        return self.wires(self.boxes[name].cod, _gives_gate(self.boxes[name], given))

    def unused_name(self, wish: str) -> str:
        wish = wish if wish.isidentifier() else "part"
        names = (wish if n == 1 else f"{wish}_{n}" for n in range(1, len(self.boxes) + 2))
        return next(name for name in names if name not in self.boxes)

    def refuse(self, problem: str) -> NoReturn:
        raise GlassfoldError(f"In {spell(self.site.path)}: {problem}")


def _gives_gate(box: Network, given: Wires) -> bool:
    """Return whether a layer's output is a gate: a sigmoid or a softmax, or made from one.

    Slicing, reshaping, broadcasting or rescaling a gate, as in `1 − z`, gives a gate again.
    """
    if isinstance(box := last_layer(box), Take | Rescale | Broadcast | Reshape):
        return isinstance(given, Wire) and given.is_gate
    return isinstance(box, Pointwise | Softmax) and box.label in ("sigmoid", "softmax")


@final
@dataclass(frozen=True, eq=False, repr=False)
class Wire:
    """A value inside `gf.graph` that has a type but no numbers yet.

    Wires take `+`, `-`, `*`, `/` and whole powers, with each other and with constants, and
    NumPy's indexing by numbers and slices. Any layer can be called on them.
    """

    tape: _Tape
    number: int
    type: Atom
    is_gate: bool
    __array_ufunc__ = None  # so that NumPy leaves `array * wire` to the wire

    @property
    def shape(self) -> tuple[int, ...]:
        if not isinstance(self.type, Array):
            self.tape.refuse(f"arithmetic needs an Array, not {self.type}. {array_hint(self.type)}")
        return self.type.shape

    def split(self, pieces: int) -> tuple["Wire", ...]:
        """Split the last axis into equal pieces."""
        if not self.shape or self.shape[-1] % whole_number("The number of pieces", pieces):
            self.tape.refuse(f"{self.type} does not split into {pieces} equal pieces.")
        width = self.shape[-1] // pieces
        return tuple(self[..., i * width : (i + 1) * width] for i in range(pieces))

    def __getitem__(self, index: Any) -> "Wire":
        keys = list(index) if isinstance(index, tuple) else [index]
        dots = next((i for i, key in enumerate(keys) if key is ...), len(keys))
        given = len(keys) - (dots < len(keys))
        keys[dots : dots + 1] = [slice(None)] * (len(self.shape) - given)
        result, shape = self, []
        try:
            for axis, (key, length) in enumerate(zip(keys, self.shape, strict=True)):
                positions = np.arange(length)[key]
                shape += positions.shape
                if not np.array_equal(positions, np.arange(length)):
                    result = result._through(Take(result.type, Fixed(positions.ravel()), axis))
        except (IndexError, ValueError, Mismatch):
            self.tape.refuse(f"{self.type} has no entries at [{index}].")
        if tuple(shape) == result.shape:
            return result
        return result._through(Reshape(result.type, tuple(shape)))

    def __add__(self, other: "Wire | ArrayLike") -> "Wire":
        if isinstance(other, Wire):
            return self._joined(Add, self, other)
        return self if isinstance(other, int) and other == 0 else self._rescaled(1.0, other)

    def __mul__(self, other: "Wire | ArrayLike") -> "Wire":
        if not isinstance(other, Wire):
            return self._rescaled(other, 0.0)
        gate, signal = (other, self) if other.is_gate and not self.is_gate else (self, other)
        return self._joined(Product, gate, signal)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Wire":
        return self * -1.0

    def __sub__(self, other: "Wire | ArrayLike") -> "Wire":
        return self.__add__(-(other if isinstance(other, Wire) else self._constant(other)))

    def __rsub__(self, other: ArrayLike) -> "Wire":
        return self._rescaled(-1.0, other)

    def __truediv__(self, other: "Wire | ArrayLike") -> "Wire":
        if isinstance(other, Wire):
            return self._joined(Product, other._pointwise("reciprocal"), self)
        return self._rescaled(1 / self._constant(other), 0.0)

    def __rtruediv__(self, other: ArrayLike) -> "Wire":
        return self._pointwise("reciprocal")._rescaled(other, 0.0)

    def __pow__(self, exponent: int) -> "Wire":
        if whole_number("A wire's exponent", exponent) == 1:
            return self
        even = (self ** (exponent // 2))._pointwise("square")
        return even * self if exponent % 2 else even

    def _through(self, net: Network) -> "Wire":
        return record(net, (self,))

    def _pointwise(self, function: str) -> "Wire":
        return self._through(Pointwise(Array(*self.shape), function))

    def _constant(self, value: ArrayLike) -> Floats:
        try:
            return np.asarray(value, np.float64)
        except (TypeError, ValueError):
            self.tape.refuse(f"a wire combines with wires and numbers, not with {value!r}.")

    def _spread(self, *shapes: tuple[int, ...]) -> "Wire":
        shape = joint_shape(self.shape, *shapes)
        if shape is None:
            self.tape.refuse(f"the shapes {self.shape} and {max(shapes)} do not broadcast.")
        return self if shape == self.shape else self._through(Broadcast(self.type, shape))

    def _rescaled(self, scale: ArrayLike, shift: ArrayLike) -> "Wire":
        scale, shift = self._constant(scale), self._constant(shift)
        wire = self._spread(scale.shape, shift.shape)
        return wire._through(Rescale(wire.type, Fixed(scale), Fixed(shift)))

    def _joined(self, primitive: Callable[[Type], Network], a: "Wire", b: "Wire") -> "Wire":
        a, b = a._spread(b.shape), b._spread(a.shape)
        return record(primitive((a.type, b.type)), (a, b))

    def _has_no_value(self, *_: object) -> NoReturn:
        self.tape.refuse(
            "a wire has no value while the graph is recorded, so it cannot be compared or used in "
            "an `if`. Choose with a gate instead: g * a + (1 - g) * b."
        )

    __bool__ = __float__ = __lt__ = __le__ = __gt__ = __ge__ = _has_no_value

    def __eq__(self, other: object) -> NoReturn:
        self._has_no_value()

    def __array__(self, *_: object, **__: object) -> NoReturn:
        self.tape.refuse(_NOT_AN_ARRAY)

    def __iter__(self) -> Iterator["Wire"]:
        self.tape.refuse(f"{self.type} is no tuple. To cut an Array up, use wire.split(n).")

    def __repr__(self) -> str:
        return f"<Wire {self.type}>"


_NOT_AN_ARRAY = (
    "a wire cannot be passed to NumPy or JAX. Use a layer instead, such as gf.tanh(x), "
    'gf.activation("exp")(x) or gf.concat(x, y).'
)


def are_wires(arguments: tuple[object, ...]) -> bool:
    return _recording.get() is not None and any(isinstance(a, Wire) for a in atoms(arguments))


def record(term: Term, arguments: tuple[Wires, ...]) -> Any:
    """Apply a layer to symbolic values (wires), and add the call to the graph being traced."""
    tape = _recording.get()
    if tape is None:
        raise GlassfoldError(
            "A wire (a symbolic value) was used outside its gf.graph function. It must be used "
            "only inside the function that received or made it."
        )
    return tape.apply(term, arguments[0] if len(arguments) == 1 else arguments)


def trace(function: Callable[..., Any], dom: Type, site: BuildSite) -> Graph:
    """Run a function on symbolic inputs of type `dom`, and return the graph of its layer calls."""
    arity = _arity(function)
    if arity not in (1, None) and not (isinstance(dom, tuple) and len(dom) == arity):
        raise Mismatch(f"a tuple of {arity}, one for each argument")
    tape = _Tape(site, _variables(function))
    inputs = tape.wires(dom)
    token = _recording.set(tape)
    try:
        result = function(*inputs) if arity != 1 and isinstance(dom, tuple) else function(inputs)
    except TypeError as error:
        if "Wire" not in str(error):
            raise
        tape.refuse(_NOT_AN_ARRAY)
    finally:
        _recording.reset(token)
    pattern, cod = tape.pattern(result), map_atoms(lambda wire: wire.type, result)
    return Graph(
        tuple(tape.boxes.values()), tuple(tape.boxes), tuple(tape.steps), pattern, dom, cod
    )


def _arity(function: Callable[..., Any]) -> int | None:
    parameters = inspect.signature(function).parameters.values()
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return None
    return sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters)


def _variables(function: Callable[..., Any]) -> dict[int, str]:
    """Map the `id` of each global or closure value that a function uses to its variable's name.

    The variables of its helper functions are included.
    """
    names: dict[int, str] = {}
    functions = [function]
    for known in (inspect.getclosurevars(f) for f in functions if inspect.isfunction(f)):
        functions += [
            f for f in known.nonlocals.values() if inspect.isfunction(f) and f not in functions
        ]
        for name, value in {**known.globals, **known.nonlocals}.items():
            names.setdefault(id(value), name.strip("_"))
    return names


@overload
def graph(function: Callable[..., Any], *, state: "Type | None" = None) -> Architecture: ...
@overload
def graph(*, state: "Type | None" = None) -> Callable[[Callable[..., Any]], Architecture]: ...
def graph(function: Callable[..., Any] | None = None, *, state: "Type | None" = None) -> Any:
    """Make an architecture from a Python function that calls layers on symbolic values (wires).

    A layer that is called twice has one set of weights.

    Args:
        function: A Python function from wires to a wire or a tuple of them. It is run at `init`,
            when a wire has a type but no numbers. Wires take `+`, `-`, `*`, `/`, whole powers,
            indexing and `wire.split(n)`; for anything else, call a layer on them.
        state: The type of what it carries from step to step. This makes it a cell, a function from
            `(state, input)` to `(state, output)`.

    Returns:
        An architecture that takes the function's name, and whose parts take the names of their
        variables. Without `function`, a decorator that makes one.

    Example:
        >>> gate, propose = gf.dense(8, "sigmoid"), gf.dense(8, "tanh")
        >>> @gf.graph(state=gf.Array(8))
        ... def minimal_gated_unit(h, x):
        ...     f = gate(h, x)
        ...     h = (1 - f) * h + f * propose(f * h, x)
        ...     return h, h
        >>> net = gf.fold(minimal_gated_unit).init(gf.Seq(gf.Array(3)))
        >>> net.cod, net["gate"].transition.shape
        (Array(8), (8, 12))
    """
    if function is None:
        return lambda function: graph(function, state=state)
    if not callable(function) or isinstance(function, Architecture | Network):
        raise GlassfoldError(
            f"gf.graph must be given a Python function that calls layers, not {function!r}."
        )
    name = getattr(function, "__name__", "")

    def build(dom: Type, site: BuildSite) -> Network:
        if not name.isidentifier():  # a lambda
            return trace(function, dom, site)
        return Named(name, trace(function, dom, site.at(name)))

    state = None if state is None else check_type(state)
    return Architecture(name if name.isidentifier() else "graph", build, state=state)
