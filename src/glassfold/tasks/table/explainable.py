"""What a table's scores and reasons read of its task and its network."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from glassfold.core.combinators import Named
from glassfold.core.recursion import cache_per_network
from glassfold.core.term import Network
from glassfold.core.values import Fixed, Value
from glassfold.data.readers.tables import Table
from glassfold.tasks.table.layout import Layout
from glassfold.tasks.table.roles import Roles
from glassfold.tasks.table.steps import Step

if TYPE_CHECKING:
    from glassfold.tasks.spaces.space import Space

R = TypeVar("R")
ROWS_FOR_TABLES = 2048  # fewer do not repay tabulating a forest's Shapley values


class Explainable(Protocol):
    """What explanations read of the table task, which imports this module."""

    @property
    def target(self) -> Any: ...
    @property
    def layout(self) -> Layout: ...
    @property
    def roles(self) -> Roles: ...
    @property
    def average(self) -> Fixed | None: ...
    @property
    def terms(self) -> object: ...
    @property
    def steps(self) -> tuple[Step, ...]: ...
    @property
    def stand_ins(self) -> Any: ...
    def background(self) -> Value: ...
    def input_space(self, data: Table, row: None) -> "Space": ...


def parts_of_blend(net: Network) -> dict[str, Network]:
    """Return a blend's "network" and "trees" by name, or nothing if it is no blend."""
    parts = {part.name: part.body for part in net.parts.values() if isinstance(part, Named)}
    return parts if parts.keys() == {"network", "trees"} else {}


def cache_per_model(
    make: Callable[[Explainable, Network], R],
) -> Callable[[Explainable, Network], R]:
    """Keep a function's result while its network lives, and is used with the same task.

    Threads that ask at once may each make it. The result must not refer to the network.
    """
    latest = cache_per_network(lambda _: list[tuple[Explainable, R]]())

    @functools.wraps(make)
    def call(task: Explainable, net: Network) -> R:
        for its_task, result in (known := latest(net))[:]:
            if its_task is task:
                return result
        known[:] = [(task, result := make(task, net))]
        return result

    return call
