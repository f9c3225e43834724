"""Pytrees: nests of tuples, lists, dicts and records, with arrays as their leaves.

JAX learns of these records when it is imported. `leaves_of` and `map_leaves` work without it.
"""

import abc
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, ClassVar, Self, TypeAlias, dataclass_transform

import numpy as np

from glassfold.deferred import is_jax_imported, jax, when_jax_is_imported

IsLeaf: TypeAlias = Callable[[Any], bool] | None


def static(*, default: Any = MISSING) -> Any:
    """Declare a field of a `Pytree` that is part of its structure, and so holds no leaf."""
    return field(default=default, metadata={"static": True})


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(static,))
class Pytree(abc.ABC):
    """The base of immutable records that JAX can pass through `jit` and `grad`.

    A subclass is a frozen dataclass. The `__check_init__` of each of its classes checks a new
    record, but not one that is rebuilt from its leaves, which may then be anything.
    """

    _child_names: ClassVar[tuple[str, ...]]
    _static_names: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        declared = fields(dataclass(frozen=True, eq=False, repr=False)(cls))  # type: ignore[arg-type]
        cls._child_names = tuple(each.name for each in declared if not each.metadata)
        cls._static_names = tuple(each.name for each in declared if each.metadata)
        when_jax_is_imported(cls._register)

    @classmethod
    def _register(cls) -> None:
        keys = [*map(jax.tree_util.GetAttrKey, cls._child_names)]

        def flatten_with_keys(record: Pytree) -> tuple[Iterable[Any], tuple[Any, ...]]:
            children, structure = record._flatten()
            return [*zip(keys, children, strict=True)], structure

        jax.tree_util.register_pytree_with_keys(
            cls, flatten_with_keys, cls._unflatten, cls._flatten
        )

    def _flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        value_of = vars(self).__getitem__
        return [*map(value_of, self._child_names)], (*map(value_of, self._static_names),)

    @classmethod
    def _unflatten(cls, structure: tuple[Any, ...], children: Iterable[Any]) -> Self:
        record = object.__new__(cls)
        names, values = cls._child_names + cls._static_names, (*children, *structure)
        vars(record).update(zip(names, values, strict=True))
        return record

    def __post_init__(self) -> None:
        for kind in type(self).__mro__:
            if check := vars(kind).get("__check_init__"):
                check(self)

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self) or is_traced((self, other)):
            return self is other
        (mine, structure), (theirs, other_structure) = map(_leaves_and_structure, (self, other))
        return structure == other_structure and all(map(np.array_equal, mine, theirs))

    def __hash__(self) -> int:
        return hash(_leaves_and_structure(self)[1])

    def __repr__(self) -> str:
        names = inspect.signature(type(self)).parameters
        return f"{type(self).__name__}({', '.join(f'{n}={getattr(self, n)!r}' for n in names)})"


class Leafless:
    """The base of values that a pytree holds as part of its structure, wherever they are."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        when_jax_is_imported(lambda: jax.tree_util.register_static(cls))


def _open(node: Any) -> tuple[Sequence[Any], Any, Callable[[list[Any]], Any]] | None:
    """Return a node's children, its own structure, and a function that gives it other children.
    A leaf has none of them."""
    if isinstance(node, np.ndarray):
        return None
    if isinstance(node, tuple | list):
        return node, len(node), getattr(node, "_make", type(node))
    if node is None or isinstance(node, Leafless):
        return (), node, lambda _: node
    if isinstance(node, Pytree):
        children, structure = node._flatten()
        return children, structure, functools.partial(node._unflatten, structure)
    if isinstance(node, dict):
        keys = tuple(sorted(node))
        return [node[key] for key in keys], keys, lambda new: dict(zip(keys, new, strict=True))
    return None


def _leaves_and_structure(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], tuple[Any, ...]]:
    found, structure, pending = [], list[Any](), [tree]
    while pending:
        node = pending.pop()
        if (is_leaf and is_leaf(node)) or not (opened := _open(node)):
            found.append(node)
            structure.append(None)
        else:
            pending += reversed(opened[0])
            structure.append((type(node), opened[1]))
    return found, tuple(structure)


def leaves_of(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """Return the leaves of a pytree, as `jax.tree.leaves` does."""
    return _leaves_and_structure(tree, is_leaf)[0]


def map_leaves(change: Callable[..., Any], tree: Any, *others: Any, is_leaf: IsLeaf = None) -> Any:
    """Apply a function to the leaves of pytrees of one structure, as `jax.tree.map` does."""
    if (is_leaf and is_leaf(tree)) or not (opened := _open(tree)):
        return change(tree, *others)
    children, _, rebuild = opened
    beside = ((_open(other) or [[other]])[0] for other in others)
    together = zip(children, *beside, strict=True)
    return rebuild([map_leaves(change, *each, is_leaf=is_leaf) for each in together])


def is_traced(value: object) -> bool:
    """Tell whether any leaf stands for an array inside `jax.jit`, `jax.grad` or the like."""
    if not is_jax_imported():
        return False
    tracer = jax.core.Tracer
    return any(isinstance(leaf, tracer) for leaf in jax.tree.leaves(value))
