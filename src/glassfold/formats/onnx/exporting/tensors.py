"""What stands at an Array or a Token while a term is exported."""

from dataclasses import dataclass
from typing import final

FLOAT, WHOLE, BOOL, DOUBLE = 1, 7, 9, 11  # the format's own numbers for these types


@final
@dataclass(frozen=True)
class Tensor:
    name: str
    tail: tuple[int | str, ...]  # the shape after the rows; an axis with a name is free
    dtype: int = FLOAT
