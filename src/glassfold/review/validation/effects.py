"""How a table's main columns move the output, by Friedman's partial dependence."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glassfold.core.term import Network
from glassfold.data.schema.targets import Classes
from glassfold.data.streaming import map_in_threads
from glassfold.drawing.shapes import ShapeAxis, ShapeFunction
from glassfold.ndarrays import Floats, Ints
from glassfold.review.explainer import Explainer
from glassfold.tasks import outputs
from glassfold.tasks.capabilities import Tabular
from glassfold.tasks.features import FeatureValues
from glassfold.tasks.protocol import Examples
from glassfold.tasks.subject import sample_positions, take_rows

_COLUMNS, _PAIRS, _ROWS, _POINTS, _POINTS_OF_A_PAIR = 8, 4, 200, 20, 8
_TREE_PAIRS = 8
_FEWEST = 5  # rows of a category that is named
_LEAST_SHARE = 0.02  # of the output's deviation; a weaker interaction is not shown


class Interaction(NamedTuple):
    shape: ShapeFunction  # what the two add together, beyond what each adds alone
    strength: float  # the deviation of that, over the output's


class TreePair(NamedTuple):
    first: str
    second: str
    size: float  # the mean absolute Shapley interaction value


class Effects(NamedTuple):
    shapes: list[ShapeFunction]
    pairs: list[Interaction]
    rows: int
    in_trees: Sequence[TreePair] = ()


class _Prober(NamedTuple):
    """Runs the network on rows with some columns' values swapped in, for partial dependence."""

    task: Tabular
    net: Network
    examples: Examples
    features: list[FeatureValues]
    output: int

    def run(self, rows: Ints, donors: dict[int, Ints]) -> Floats:
        xs = take_rows(self.examples.xs, rows)
        for column, donor_rows in donors.items():
            is_taken = (np.arange(len(self.features)) == column)[None]
            xs = self.task.mix_columns(xs, take_rows(self.examples.xs, donor_rows), is_taken)
        ys = self.task.answers(self.net, Examples(xs, None, rows))
        others = np.delete(ys, self.output, axis=1)
        return ys[:, self.output] - (others.mean(axis=1) if others.size else 0)

    def dependence(self, rows: Ints, grids: dict[int, Ints]) -> Floats:
        *donors, base = np.meshgrid(*grids.values(), rows, indexing="ij")
        given = {column: each.ravel() for column, each in zip(grids, donors, strict=True)}
        return self.run(base.ravel(), given).reshape(base.shape).mean(axis=-1)

    def grid(self, column: int, most: int) -> tuple[ShapeAxis, Ints]:
        """Return a column's quantiles or commonest categories, and a row that has each."""
        feature = self.features[column]
        present = np.flatnonzero(~np.isnan(feature.values))
        if feature.kind == "category":
            _, firsts, counts = np.unique(feature.values, return_index=True, return_counts=True)
            donors = firsts[
                np.argsort(-counts, kind="stable")[: min(most, np.sum(counts >= _FEWEST))]
            ]
            return ShapeAxis(
                feature.name, np.array([*map(feature.spelt, feature.values[donors])], object)
            ), donors
        _, firsts = np.unique(feature.values[present], return_index=True)
        donors = present[firsts]
        if len(donors) > most:
            ordered = present[np.argsort(feature.values[present], kind="stable")]
            if 2 * np.unique(feature.values[present], return_counts=True)[1].max() > len(present):
                ordered = donors  # one value would take most of the points
            donors = ordered[((np.arange(most) + 0.5) / most * len(ordered)).astype(int)]
            donors = donors[np.unique(feature.values[donors], return_index=True)[1]]
        points = feature.values[donors]
        return ShapeAxis(
            feature.name, (points * 86400).astype("M8[s]") if feature.kind == "date" else points
        ), donors


def partial_dependence(
    task: Tabular,
    net: Network,
    examples: Examples,
    features: list[FeatureValues],
    ranked: list[str],
) -> Effects:
    """Return the partial dependence curves of the top `ranked` columns, and their interactions.

    For a classifier, the output is that of the positive class, or else of the first class.
    """
    target, places = task.target, {feature.name: i for i, feature in enumerate(features)}
    output = (target.positive_class or 0) if isinstance(target, Classes) else 0
    meaning = (outputs.explained(target, net).meanings or [""])[output].partition(
        ", measured from"
    )[0]
    prober, rows = (
        _Prober(task, net, examples, features, output),
        sample_positions(len(examples.keys), _ROWS),
    )
    grids = ((i, *prober.grid(i, _POINTS)) for i in map(places.__getitem__, ranked))
    varied = [*itertools.islice((grid for grid in grids if len(grid[2]) > 1), _COLUMNS)]
    main, plain = [column for column, _, _ in varied], prober.run(rows, {})

    def shape(grid: tuple[int, ShapeAxis, Ints]) -> ShapeFunction:
        column, axis, donors = grid
        effects = prober.dependence(rows, {column: donors}) - plain.mean()
        return ShapeFunction((axis,), effects, meaning)

    shapes = [*map_in_threads(shape, varied)]
    return Effects(
        shapes, _find_interactions(prober, main, rows, meaning) if np.ptp(plain) else [], len(rows)
    )


def _find_interactions(
    prober: _Prober, main: list[int], rows: Ints, meaning: str
) -> list[Interaction]:
    """Return the pairs of columns that interact most strongly.

    A pair's strength is how far the effect of changing both columns differs from the sum of their
    separate effects.
    """
    rows = np.tile(rows, 4)
    donors = np.random.default_rng(0).integers(len(prober.examples.keys), size=len(rows))
    plain, alone = prober.run(rows, {}), {i: prober.run(rows, {i: donors}) for i in main}

    def strength(pair: tuple[int, int]) -> float:
        both, (first, second) = (
            prober.run(rows, dict.fromkeys(pair, donors)),
            (alone[i] for i in pair),
        )
        return float(np.sqrt(np.mean((both - first - second + plain) ** 2)) / 2 / plain.std())

    def interaction(pair: tuple[int, int]) -> Interaction:
        axes, grids = zip(*(prober.grid(i, _POINTS_OF_A_PAIR) for i in pair), strict=True)
        both = prober.dependence(rows[: _ROWS // 2], dict(zip(pair, grids, strict=True)))
        rest = both - both.mean(0, keepdims=True) - both.mean(1, keepdims=True) + both.mean()
        return Interaction(ShapeFunction(axes, rest, meaning), strengths[pair])

    pairs = [*itertools.combinations(main, 2)]
    strengths = dict(zip(pairs, map_in_threads(strength, pairs), strict=True))
    strongest = sorted(pairs, key=lambda pair: -strengths[pair])[:_PAIRS]
    return [*map_in_threads(interaction, (p for p in strongest if strengths[p] >= _LEAST_SHARE))]


def strongest_in_trees(explainer: Explainer, positions: Ints, names: list[str]) -> list[TreePair]:
    """Return the pairs of columns with the largest Shapley interactions in a model's trees."""
    values = explainer.interactions(explainer.sample(positions, explainer.affordable(_ROWS)))
    pairs = [TreePair(names[i], names[j], float(abs(v).mean())) for (i, j), v in values.items()]
    return sorted((pair for pair in pairs if pair.size), key=lambda pair: -pair.size)[:_TREE_PAIRS]
