"""Features by which reports group rows: a table's columns, a text's length, and so on."""

from collections.abc import Iterable, Sized
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias, final

import numpy as np

from glassfold.ndarrays import Bools, Floats, Ints

Kind: TypeAlias = Literal["number", "date", "category"]
OTHER, MISSING = "(any other)", "(missing)"
_PICTURES_AT_ONCE = 256


@final
@dataclass(frozen=True)
class FeatureValues:
    """One feature's value in each row: a number, a date in days, or an index into `labels`.

    NaN is a missing number or date.
    """

    name: str
    values: Floats
    kind: Kind = "number"
    labels: tuple[str, ...] = ()
    is_outside: Bools | None = None  # which rows are outside the model's domain, if it is an input
    known_labels: int | None = None  # how many of the labels, from the first, the model names
    new_keys: tuple[str, ...] = ()  # of the other labels: what all the spellings of each share

    def at(self, positions: Ints | Bools) -> "FeatureValues":
        is_outside = None if self.is_outside is None else self.is_outside[positions]
        return replace(self, values=self.values[positions], is_outside=is_outside)

    def spelt(self, value: float) -> str:
        if self.kind == "category":
            return self.labels[int(value)]
        if np.isnan(value):
            return MISSING
        return str(np.datetime64(int(value // 1), "D")) if self.kind == "date" else f"{value:.10g}"

    def cuts(self, bins: int) -> Floats:
        """Return the cut points between about `bins` quantile bins, rounded to few digits."""
        if self.kind == "category":
            return np.zeros(0)
        present = np.sort(self.values[~np.isnan(self.values)])
        if len(distinct := np.unique(present)) <= bins:
            return distinct[:-1]
        ends = present[(np.arange(1, bins) * len(present) - 1) // bins]
        if ends[-1] == distinct[-1]:  # the greatest value is common, so it gets a bin of its own
            ends = np.minimum(ends, distinct[-2])
        if self.kind == "date":
            return np.unique(np.nextafter(np.floor(ends) + 1, -np.inf))
        slack = len(present) // (10 * bins)

        def short(end: float) -> float:
            rounded = np.array([float(f"{end:.{digits}g}") for digits in range(1, 18)])
            moved = present.searchsorted(rounded, "right") - present.searchsorted(end, "right")
            return rounded[np.argmax(abs(moved) <= slack)]

        return np.unique([*map(short, ends)])

    def binned(self, cuts: Floats) -> Ints:
        """Return each row's bin. The last is for missing values, and a category is its own bin."""
        if self.kind == "category":
            return self.values.astype(int)
        return np.where(np.isnan(self.values), len(cuts) + 1, cuts.searchsorted(self.values))

    def bin_counts(self, cuts: Floats) -> Ints:
        """Count the rows in each of a number's few bins, far quicker than `binned` finds them."""
        present = len(self.values) - np.count_nonzero(np.isnan(self.values))
        at_most = [np.count_nonzero(self.values <= cut) for cut in cuts]
        return np.diff([0, *at_most, present, len(self.values)])

    def between(self, low: float, high: float) -> str:
        """Describe a range of this feature in words, as in "age is above 30 and at most 40"."""
        inside = np.unique(self.values[(low < self.values) & (self.values <= high)])
        if len(inside) == 1:
            return f"{self.name} is {self.spelt(inside[0])}"
        above, most = ("after", "no later than") if self.kind == "date" else ("above", "at most")
        ends = [
            f"{word} {self.spelt(end)}"
            for word, end in ((above, low), (most, high))
            if np.isfinite(end)
        ]
        return f"{self.name} is {' and '.join(ends) or 'given'}"


def lengths(unit: str, sequences: Iterable[Sized]) -> FeatureValues:
    return FeatureValues(f"length in {unit}", np.array([*map(len, sequences)], float))


def picture_features(pixels: np.ndarray, white: float = 1.0) -> list[FeatureValues]:
    parts = np.split(pixels, range(_PICTURES_AT_ONCE, len(pixels), _PICTURES_AT_ONCE))
    means, spreads = (
        np.concatenate([measure(part, axis=(1, 2, 3), dtype=float) for part in parts]) / white
        for measure in (np.mean, np.std)
    )
    return [FeatureValues("brightness", means), FeatureValues("contrast", spreads)]
