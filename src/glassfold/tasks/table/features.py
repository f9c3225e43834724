"""Builds a table's preprocessing from network layers, so that proofs and explanations cover it."""

from collections.abc import Mapping

import numpy as np

from glassfold.core.term import Architecture
from glassfold.core.wiring import Wire, graph
from glassfold.data.anonymity import FEWEST_HOLDERS
from glassfold.data.schema.columns import OUTLIER_FACTOR
from glassfold.data.schema.inference import MOST_LEVELS
from glassfold.data.schema.targets import Classes, Target
from glassfold.layers.activations import activation
from glassfold.layers.shapes import concat, one_hot
from glassfold.ndarrays import Floats
from glassfold.tasks.preprocessing import moments, preprocessing

MOST_BINS, ROWS_PER_BIN = 48, 400
_ramp = activation("ramp")


def build_preprocessing(
    numbers: Floats, edges: list[Floats], known: list[int], usual: Mapping[int, tuple[float, float]]
) -> Architecture:
    """Build the layer that encodes a table's numbers and category indices as one vector.

    A numeric column is standardised, and also encoded piecewise linearly between its bin `edges`
    (Gorishniy, Rubachev and Babenko, 2022). A categorical column is one-hot, or all zeros for an
    unknown category; `known` has each such column's count of known categories. For each column with
    outliers, `usual` has the middle of its usual values and their greatest distance from it.
    """
    plain = [column for column in range(numbers.shape[1]) if column not in usual]
    binned = [column for column, cuts in enumerate(edges) for _ in cuts[1:]]
    starts = np.concatenate([[], *(cuts[:-1] for cuts in edges)])
    widths = np.concatenate([[], *(np.diff(cuts) for cuts in edges)])

    def prepare(*given: Wire) -> Wire:
        tokens = given[len(given) - len(known) :]
        parts = [one_hot()(token)[:count] for token, count in zip(tokens, known, strict=True)]
        if binned:
            parts.insert(0, _ramp((given[0][binned] - starts) / widths))
        if plain:
            mean, spread = moments(numbers[:, plain])
            parts.insert(0, (given[0][plain] - mean) / spread)
        for column, (middle, reach) in usual.items():
            seen = (numbers[:, column] - middle) / reach
            parts += _encode_with_outliers(
                (given[0][[column]] - middle) / reach, seen[np.abs(seen) < OUTLIER_FACTOR]
            )
        return concat(tuple(parts))

    return preprocessing(graph(prepare))


def _encode_with_outliers(x: Wire, usual: np.ndarray) -> list[Wire]:
    """Encode a numeric column that has outliers: standardised, with a high and a low outlier flag.

    `x` is scaled so that its `usual` values lie within ±1. Between ±2 and the outlier threshold,
    the flag rises from 0 to 1 and the value fades to the usual values' mean.
    """
    mean, spread = moments(usual)
    above, below = _ramp((x - 2) / (OUTLIER_FACTOR - 2)), _ramp((-x - 2) / (OUTLIER_FACTOR - 2))
    centred = 4 * _ramp((x + 2) / 4) - (2 + mean) - (2 - mean) * above + (2 + mean) * below
    return [centred / spread, above, below]


def one_hot_codes(numbers: np.ndarray, coded: list[int]) -> Architecture:
    """Build a layer that one-hot encodes the common values of the `coded` numeric columns."""
    plain = [column for column in range(numbers.shape[1]) if column not in coded]

    def one_hot_codes(x: Wire) -> Wire:
        parts = [x[plain]] if plain else []
        for column in coded:
            values, counts = np.unique(numbers[:, column], return_counts=True)
            kept = np.clip(np.sum(counts >= FEWEST_HOLDERS), 1, MOST_LEVELS)
            common = values[np.argsort(-counts, kind="stable")[:kept]]
            steps = (x[[column] * len(common)] - common) / np.diff(values).min(initial=1)
            parts.append(_ramp(steps + 1) - _ramp(steps))
        return concat(tuple(parts))

    return graph(one_hot_codes)


def bin_edges(column: np.ndarray, ys: np.ndarray, target: Target) -> np.ndarray:
    """Return a column's bin edges, from a decision tree on it alone. Too few rows give none."""
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

    bins = min(MOST_BINS, len(column) // ROWS_PER_BIN)
    values, ranks = np.unique(column, return_inverse=True)  # ranks, so that units cannot matter
    if bins < 2 or len(values) < 3:
        return np.zeros(0)
    kind = DecisionTreeClassifier if isinstance(target, Classes) else DecisionTreeRegressor
    tree = kind(max_leaf_nodes=bins, min_samples_leaf=16, random_state=0)
    ys = ys if isinstance(target, Classes) else ys / target.scale
    fitted = tree.fit(ranks[:, None], ys).tree_
    below = fitted.threshold[fitted.feature == 0].astype(int)
    cuts = (values[below].astype(float) + values[below + 1]) / 2
    return np.unique(np.concatenate([values[[0, -1]], cuts]).astype(np.float32)).astype(float)
