"""CatBoost's statistics of categories (its CTRs), as sets of categories and as trees.

A statistic reads a table of counts, by a hash of some categories and of the answers to some splits.
The table is turned back into the combinations that have those hashes.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, final

import numpy as np

from glassfold.errors import GlassfoldError
from glassfold.flat_graph.forests.trees import DecisionTree
from glassfold.formats.forests.city_hash import city_hash
from glassfold.formats.forests.cuts import Categories
from glassfold.limits import COMBINATIONS
from glassfold.ndarrays import Bools, Floats, Ints

_STEP = 0x4906BA494954CB65  # a hash h takes in a value v as _STEP · (h + _STEP · v), in 64 bits
_FORWARD, _BACK = np.uint64(_STEP), np.uint64(pow(_STEP, -1, 2**64))
_NO_KEY = 2**64 - 1
# A bin, or for the next part, each group of its values with what follows from it.
_Choice: TypeAlias = "int | tuple[tuple[tuple[int, ...], _Choice], ...]"


class Split(NamedTuple):
    feature: int
    cuts: Floats
    missing_left: bool = True


def tree_of(
    nodes: Sequence[Split | None], children: Any, values: Any, output: int = 0
) -> DecisionTree:
    """Return the tree with these nodes, in which a leaf is None."""
    features = np.array([0 if node is None else node.feature for node in nodes])
    missing_left = np.array([node is None or node.missing_left for node in nodes])
    sets = {i: node.cuts for i, node in enumerate(nodes) if node is not None}
    left, right = np.asarray(children).T
    cuts = np.zeros(len(nodes))
    return DecisionTree(left, right, features, cuts, missing_left, np.array(values), output, sets)


def spelling(value: Any) -> str:
    """Return the word that CatBoost hashes for a category."""
    return str(int(value)) if isinstance(value, int | float) and value % 1 == 0 else str(value)


@final
@dataclass(frozen=True, eq=False)
class HashedColumn:
    """A categorical feature, with the distinct hashes of its categories."""

    feature: int
    categories: Categories
    _splits: dict[tuple[int, ...], Split] = field(default_factory=dict)

    @cached_property
    def _hashes(self) -> tuple[Ints, Ints]:
        hashes = [city_hash(spelling(value).encode()) for value in self.categories.values]
        return np.unique(np.array(hashes, np.uint64).astype(np.int32), return_inverse=True)

    @property
    def hashes(self) -> Ints:
        return self._hashes[0]

    def split(self, goes_right: Bools, unseen_right: bool = False) -> Split:
        """Return the split that sends right these of the `hashes`. A blank goes as if unseen."""
        cuts = self.categories.cuts(~goes_right[self._hashes[1]], not unseen_right)
        return Split(self.feature, cuts, not unseen_right)

    def picking(self, places: tuple[int, ...]) -> Split:
        if places not in self._splits:
            goes_right = np.zeros(len(self.hashes), bool)
            goes_right[[*places]] = True
            self._splits[places] = self.split(goes_right)
        return self._splits[places]


Part: TypeAlias = HashedColumn | Split  # of what a statistic reads


class Table(NamedTuple):
    """A table of counts, with the combinations of its parts' values that it has a row for."""

    parts: Sequence[Part]
    places: Ints  # combinations × parts: the place among a column's hashes, or a split's answer
    counts: Floats  # of each combination, and then of one that the table lacks
    denominator: float
    unmatched: int  # the number of its rows that no combination has

    @staticmethod
    def of(stored: Any, parts: Sequence[Part]) -> "Table":
        entries, stride = stored["hash_map"], stored["hash_stride"]
        keys = np.array([*map(int, entries[::stride])], np.uint64)
        counts = np.array(entries, object).reshape(-1, stride)[keys != _NO_KEY, 1:].astype(float)
        values = [np.arange(2) if isinstance(part, Split) else part.hashes for part in parts]
        rows, places = _combinations(keys[keys != _NO_KEY], values)
        unmatched, counts = len(counts) - len(rows), np.vstack([counts[rows], np.zeros(stride - 1)])
        return Table(parts, places, counts, stored["counter_denominator"], unmatched)

    def bins(self, statistic: Any) -> Ints:
        """Return how many of a statistic's borders lie below its value for each row of `counts`."""
        kind, target, counts = statistic["ctr_type"], statistic["target_border_idx"], self.counts
        if kind in ("Counter", "FeatureFreq"):
            part, whole = counts[:, 0], np.full(len(counts), self.denominator)
        elif kind in ("BinarizedTargetMeanValue", "FloatTargetMeanValue"):
            part, whole = counts.T
        else:
            span = {"Buckets": slice(target, target + 1), "Borders": slice(target + 1, None)}[kind]
            part, whole = counts[:, span].sum(1), counts.sum(1)
        keys = "prior_numerator", "prior_denomerator", "shift", "scale"  # as CatBoost spells them
        above, below, shift, scale = np.array([statistic[key] for key in keys], np.float32)
        with np.errstate(all="ignore"):
            values = ((part.astype("f") + above) / (whole.astype("f") + below) + shift) * scale
        borders = np.array(statistic["borders"], np.float32)
        return np.where(np.isnan(values), 0, borders.searchsorted(values))

    def tree(self, bins: Ints, output: int) -> DecisionTree:
        """Return the tree that gives each combination its bin, and any other the last of `bins`."""
        parts, is_special, usual = self.parts, bins[:-1] != bins[-1], int(bins[-1])
        # With the widest part last, most of its values share a leaf.
        order = np.argsort([0 if isinstance(p, Split) else len(p.hashes) for p in parts]).tolist()
        places = map(tuple, self.places[is_special][:, order].tolist())
        choices: dict[Any, Any] = dict(zip(places, bins[:-1][is_special].tolist(), strict=True))
        for _ in parts:
            groups: Any = defaultdict(lambda: defaultdict(list))
            for path, choice in sorted(choices.items()):
                groups[path[:-1]][choice].append(path[-1])
            choices = {
                path: tuple((tuple(group), choice) for choice, group in each.items())
                for path, each in groups.items()
            }
        nodes, children, values = list[Split | None](), list[Any](), list[float]()

        def add(choice: _Choice, depth: int, has_others: bool = True) -> int:
            if not isinstance(choice, int) and len(choice) == 1:
                is_either = isinstance(parts[order[depth]], Split) and len(choice[0][0]) == 2
                if is_either or not has_others:
                    return add(choice[0][1], depth + 1)
            node = len(nodes)
            nodes.append(None), children.append((-1, -1))  # type: ignore[func-returns-value]
            values.append(choice if isinstance(choice, int) else usual)
            if isinstance(choice, int) or not choice:
                return node
            if isinstance(part := parts[order[depth]], Split):
                sides = {group[0]: then for group, then in choice}
                nodes[node] = part
                children[node] = [add(sides.get(side, usual), depth + 1) for side in (0, 1)]
            else:
                kept, picked = choice[: len(choice) // 2], choice[len(choice) // 2 :]
                nodes[node] = part.picking(tuple(i for group, _ in picked for i in group))
                children[node] = add(kept, depth, has_others), add(picked, depth, False)
            return node

        add(choices.get((), usual), 0)
        return tree_of(nodes, children, values, output)


def _combinations(keys: Any, values: Sequence[Ints]) -> tuple[Ints, Ints]:
    """Return the keys that are the hash of one of each of these `values`, and the places of those.

    A step of the hash can be undone, so the search runs from both ends and meets in the middle.
    """
    sizes = [*map(len, values)]
    work = [math.prod(sizes[:i]) + len(keys) * math.prod(sizes[i:]) for i in range(len(sizes) + 1)]
    if min(work) > COMBINATIONS:
        raise GlassfoldError(
            f"This CatBoost model combines columns in over {COMBINATIONS:,} ways, which is "
            "glassfold's limit. Train it with a lower `max_ctr_complexity`."
        )
    middle, terms = work.index(min(work)), [each.astype(np.uint64) * _FORWARD for each in values]
    starts, ends = np.zeros(1, np.uint64), keys
    for term in terms[:middle]:
        starts = np.add.outer(starts, term).ravel() * _FORWARD
    for term in terms[middle:][::-1]:
        ends = np.add.outer(-term, ends * _BACK).ravel()
    last, order = np.flatnonzero(np.isin(ends, starts)), starts.argsort()
    first = order[starts.searchsorted(ends[last], sorter=order)]
    heads = np.unravel_index(first, (1, *sizes[:middle]))[1:]
    *tails, rows = np.unravel_index(last, (*sizes[middle:], len(keys)))
    return rows, np.column_stack([*heads, *tails])
