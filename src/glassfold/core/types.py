"""The types of the values that flow through a network. A Python tuple of types is a type too."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias, final

from glassfold.errors import GlassfoldError, whole_number


@final
@dataclass(frozen=True, init=False)
class Array:
    """The type of real numbers in a fixed shape. Channels come last, as in `Array(28, 28, 1)`.

    Args:
        *shape: The size of each axis of one example, with no axis for the batch. With no sizes, it
            is a single number.

    Example:
        >>> picture = gf.Array(28, 28, 1)
        >>> picture.shape, picture.size
        ((28, 28, 1), 784)
    """

    shape: tuple[int, ...]

    def __init__(self, *shape: int) -> None:
        sizes = tuple(whole_number("Each size of an Array", size) for size in shape)
        object.__setattr__(self, "shape", sizes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"Array({', '.join(map(str, self.shape))})"


@final
@dataclass(frozen=True)
class Token:
    """The type of one of `count` symbols, passed as an integer from 0 to `count - 1`.

    `gf.embedding` or `gf.one_hot` makes a token a vector.

    Args:
        count: How many symbols there are, such as the size of a vocabulary.

    Example:
        >>> word = gf.Token(1000)
        >>> gf.embedding(16).init(word)
        <Network embedding: Token(1000) -> Array(16)>
    """

    count: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", whole_number("The count of a Token", self.count))

    def __repr__(self) -> str:
        return f"Token({self.count})"


@final
@dataclass(frozen=True)
class Numbers:
    """The type of training targets that are arrays of any shape, the same for every example."""


@dataclass(frozen=True)
class _Container:
    item: "Type"

    def __post_init__(self) -> None:
        if not any(atoms(check_type(self.item))):
            raise GlassfoldError(
                f"gf.{type(self).__name__} must be given the type of its items, such as "
                "gf.Array(3), not an empty tuple."
            )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.item})"


@final
class Seq(_Container):
    """The type of a sequence of any length, passed as arrays whose first axis is time.

    Args:
        item: The type of each step, such as `gf.Array(4)` or `gf.Token(1000)`.

    Example:
        >>> net = gf.reduce("max").init(gf.Seq(gf.Array(2)))
        >>> net([[1.0, 6.0]]).tolist(), net([[1.0, 6.0], [3.0, 2.0]]).tolist()
        ([1.0, 6.0], [3.0, 6.0])
    """


@final
class Tree(_Container):
    """The type of a binary tree of any shape with an item at each node. `gf.tree` makes one.

    Args:
        item: The type of what each node holds, such as `gf.Array(4)` or `gf.Token(1000)`.

    Example:
        >>> parse = gf.Tree(gf.Token(1000))
        >>> gf.map(gf.embedding(16)).init(parse).cod
        Tree(Array(16))
    """


Atom: TypeAlias = Array | Token | Seq | Tree
Type: TypeAlias = "Atom | tuple[Type, ...]"


def check_type(candidate: Any) -> Type:
    for atom in atoms(candidate):
        if not isinstance(atom, Atom | Numbers):
            raise GlassfoldError(
                f"{atom!r} is not a type. Use gf.Array(...), gf.Token(...), gf.Seq(...), "
                "gf.Tree(...) or a tuple of these."
            )
    return candidate


def atoms(nested: Any) -> Iterator[Any]:
    """Yield the items of nested tuples, from left to right."""
    if isinstance(nested, tuple):
        for part in nested:
            yield from atoms(part)
    else:
        yield nested


def map_atoms(function: Callable[[Any], Any], nested: Any) -> Any:
    if isinstance(nested, tuple):
        return tuple(map_atoms(function, part) for part in nested)
    return function(nested)


def has_fixed_size(type_: Type) -> bool:
    return all(isinstance(atom, Array | Token) for atom in atoms(type_))


class Mismatch(Exception):
    """Raised when a layer cannot take its input type. `init` reports it with the layer's path."""

    def __init__(self, expects: "Type | str", hint: str = "") -> None:
        super().__init__(f"expected {expects}")
        self.expects, self.hint = expects, hint


def expect_array(given: Type, least_rank: int = 0) -> Array:
    if isinstance(given, Array) and len(given.shape) >= least_rank:
        return given
    axes = {0: "", 1: " with at least 1 axis"}.get(least_rank, f" with at least {least_rank} axes")
    raise Mismatch(f"an Array{axes}", array_hint(given))


def expect_arrays(given: Type) -> tuple[Array, ...]:
    """Return the parts of a flat tuple of Arrays, or raise Mismatch for any other type."""
    parts = given if isinstance(given, tuple) else ()
    arrays = tuple(part for part in parts if isinstance(part, Array))
    if not parts or len(arrays) < len(parts):
        raise Mismatch("a tuple of Arrays")
    return arrays


def expect_seq(given: Type) -> Seq:
    if isinstance(given, Seq):
        return given
    raise Mismatch("a Seq")


def array_hint(given: Type) -> str:
    """Return a sentence that names the layers that turn this type into an Array, or else ""."""
    match given:
        case Token():
            return "A token has no size: put gf.embedding(n) or gf.one_hot() before it."
        case Seq():
            return "Use gf.map(...) for each step, or gf.fold(...) to reduce the sequence."
        case Tree():
            return "Use gf.map(...) for each node, or gf.tree_fold(...) to reduce the tree."
    return ""


def flatten_hint(given: Array) -> str:
    product = " × ".join(map(str, given.shape)) + f" = {given.size}: " if given.shape else ""
    return f"{product}put gf.flatten() between them."


def with_context(item: Any, context: tuple[Any, ...]) -> Any:
    """Pair an item with the context, if there is one, as input to the body of a map or a loop.

    The context is an extra input that is the same at every step.
    """
    return (item, *context) if context else item


def split_context(given: Any) -> tuple[Any, tuple[Any, ...]]:
    """Split the input of a map or a loop from its context (an extra input that all steps share).

    This undoes `with_context`. The input itself must not be a tuple.
    """
    return (given[0], given[1:]) if isinstance(given, tuple) and len(given) == 2 else (given, ())
