"""Each example's prediction beside its truth, for a reader."""

from dataclasses import dataclass
from typing import Any, final

from numpy.typing import NDArray


@final
@dataclass(frozen=True)
class Outcomes:
    guesses: list[str]
    truths: list[str]
    badness: NDArray[Any]  # the greater the worse
    is_mistake: NDArray[Any]
    classes: tuple[list[str], NDArray[Any], NDArray[Any]] | None = None  # labels, chances, truths
    numbers: tuple[NDArray[Any], NDArray[Any]] | None = None  # guesses and truths
    series: tuple[list[Any], float, float] | None = None  # dates, an interval's margin and coverage
