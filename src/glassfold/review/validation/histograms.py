"""A trait's spread over the training rows, and how far other rows have shifted from that."""

import math
import zlib
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import numpy as np
import scipy

from glassfold.drawing.markup import figure
from glassfold.ndarrays import Floats, Ints
from glassfold.review.validation.evidence import is_beyond_chance, percent, worth
from glassfold.tasks.traits import MISSING, Kind, Trait

LEAST_PSI, LARGE_PSI = 0.1, 0.25  # the usual marks of credit scoring
_BINS, _QUANTILES, _LEAST_SHARE, _POOLS = 10, 100, 0.02, 8


class Shift(NamedTuple):
    column: str
    psi: float  # the population stability index
    p: float
    change: str  # the plainest part of it, in words

    def has_drifted(self, comparisons: int) -> bool:
        return bool(self.psi >= LEAST_PSI and is_beyond_chance(self.p, comparisons))


@final
@dataclass(frozen=True)
class Histogram:
    """Each common category has a bin. The rest are dealt by their names into a few more, so that a
    column of thousands can still be seen to shift."""

    name: str
    kind: Kind
    cuts: list[Any]  # the upper ends of the bins, or the common categories
    counts: list[int]
    quantiles: list[Any]  # values that are as common as each other, in order; None for missing
    worth: float = 1.0  # of each row, in independent ones

    @staticmethod
    def of(trait: Trait, is_series: bool = False) -> "Histogram":
        middles = ((np.arange(_QUANTILES) + 0.5) / _QUANTILES * len(trait.values)).astype(int)
        some = trait.values[_order(trait)[middles]]
        quantiles: list[Any]
        if trait.kind == "category":
            counts = Counter(trait.values.tolist())
            common = (x for x, count in counts.items() if count >= _LEAST_SHARE * len(trait.values))
            cuts, quantiles = sorted(map(trait.spelt, common)), [*map(trait.spelt, some)]
        else:
            cuts = _cuts(trait).tolist()
            quantiles = [None if math.isnan(value) else value for value in some.tolist()]
        bare = Histogram(trait.name, trait.kind, cuts, [], [])
        counted = bare._counted(trait).tolist()
        return Histogram(
            trait.name, trait.kind, cuts, counted, quantiles, worth(trait.values, is_series)
        )

    def _counted(self, trait: Trait) -> Ints:
        if self.kind != "category":
            return np.bincount(trait.binned(np.array(self.cuts)), minlength=len(self.cuts) + 2)
        own = {label: place for place, label in enumerate(self.cuts)}
        pools = (zlib.crc32(label.encode(errors="replace")) % _POOLS for label in trait.labels)
        bins = np.array(
            [own.get(x, len(own) + pool) for x, pool in zip(trait.labels, pools, strict=True)]
        )
        return np.bincount(bins[trait.values.astype(int)], minlength=len(own) + _POOLS)

    def shift(self, trait: Trait, is_series: bool = False) -> Shift:
        counts = np.array([self.counts, self._counted(trait)])
        used = counts[:, counts.any(axis=0)]
        smoothed = np.where(
            used > 0, used, 0.5 * used.sum(axis=1, keepdims=True) / used.sum(axis=1).min()
        )
        before, after = smoothed / smoothed.sum(axis=1, keepdims=True)
        psi = float((after - before) @ np.log(after / before))
        p = _g_test(used * np.array([[self.worth], [worth(trait.values, is_series)]]))
        return Shift(self.name, psi, p, self._change(*counts / counts.sum(1, keepdims=True)))

    def _change(self, before: Floats, after: Floats) -> str:
        """The set of values whose share changed most."""
        if self.kind == "category":
            sets = [(f"{label!r}", [i]) for i, label in enumerate(self.cuts)]
            sets.append(("rare or new values", [*range(len(self.cuts), len(before))]))
        else:
            above, ends = (
                "dates after" if self.kind == "date" else "values above",
                map(self._end, self.cuts),
            )
            sets = [
                (f"{above} {end}", [*range(i + 1, len(before) - 1)]) for i, end in enumerate(ends)
            ]
            sets.append(("missing values", [len(before) - 1]))
            before, after = (  # so that more blanks are not told as fewer high values
                (np.append(own[:-1] / (own[:-1].sum() or 1), own[-1])) for own in (before, after)
            )
        name, bins = max(sets, key=lambda own: abs(after[own[1]].sum() - before[own[1]].sum()))
        was, now = (percent(own[bins].sum().round(9)) for own in (before, after))
        return "next to none" if was == now else f"the share of {name} went from {was} to {now}"

    def _end(self, cut: float) -> str:
        if self.kind == "date":
            return str(np.datetime64(int(cut // 1), "D"))
        return figure(cut, 4) if abs(cut) < 1000 else f"{cut:.10g}"

    def restored(self, trait: Trait) -> Trait:
        """The rows in their order, with the values that training had at the same ranks."""
        ranks = np.argsort(_order(trait))
        places = ((ranks + 0.5) / len(ranks) * len(self.quantiles)).astype(int)
        if self.kind == "category":
            return Trait(self.name, places.astype(float), self.kind, tuple(self.quantiles))
        return Trait(self.name, np.array(self.quantiles, float)[places], self.kind)


def _cuts(trait: Trait) -> Floats:
    """Where most rows have one value, the others still get some bins."""
    middle = np.nanmedian(trait.values) if not np.isnan(trait.values).all() else np.nan
    is_other = trait.values != middle
    rest = trait.at(is_other).cuts(_BINS // 2) if is_other.mean() < 0.5 else np.zeros(0)
    return np.union1d(trait.cuts(_BINS), rest)


def _order(trait: Trait) -> Ints:
    """Categories by their labels, missing values last, and ties at random."""
    values, shuffled = trait.values, np.random.default_rng(0).permutation(len(trait.values))
    if trait.kind == "category":
        labels = sorted(
            range(len(trait.labels)), key=lambda i: (trait.labels[i] == MISSING, trait.labels[i])
        )
        values = np.argsort(labels)[values.astype(int)]
    return shuffled[np.argsort(values[shuffled], kind="stable")]


def _g_test(counts: Floats) -> float:
    """That two rows of counts come from one distribution, with Williams's correction."""
    if (freedom := counts.shape[1] - 1) < 1:
        return 1.0
    rows, columns, total = counts.sum(1), counts.sum(0), counts.sum()
    g = 2 * scipy.special.xlogy(counts, counts * total / np.outer(rows, columns)).sum()
    excess = (
        (total * np.sum(1 / rows) - 1) * (total * np.sum(1 / columns) - 1) / (6 * total * freedom)
    )
    return float(scipy.special.chdtrc(freedom, max(g, 0) / (1 + excess)))
