"""The types that a user may pass as data. Each reader says which of these it takes."""

from collections.abc import Sequence
from typing import Protocol, TypeAlias

from glassfold.files import PathLike


class Shaped(Protocol):
    """Any data with a `shape`: a data frame of any library, or an array of pictures."""

    @property
    def shape(self) -> tuple[int, ...]: ...


class Lazy(Protocol):
    def collect_schema(self) -> object: ...


Data: TypeAlias = PathLike | Shaped | Lazy | Sequence[object]
