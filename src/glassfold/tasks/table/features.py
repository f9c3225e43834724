"""A table's preprocessing as a term, so that a model can be read from its raw columns onward."""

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
    """Build the preprocessing that turns `(numbers, token, …)` into one vector.

    A number is standardised, and also says how far it has come through each of its bins (a
    piecewise-linear encoding; Gorishniy, Rubachev and Babenko, 2022). A token is one-hot, and all
    zeros if it is past the `known` ones.
    `usual` has the middle and the reach of the usual values, for each column with outliers.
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
    """Return `x` standardised by its usual values, within ±1, and an outlier flag for each side.

    From ±2 to where the outliers begin, the flag rises and the number sinks to its mean.
    """
    mean, spread = moments(usual)
    above, below = _ramp((x - 2) / (OUTLIER_FACTOR - 2)), _ramp((-x - 2) / (OUTLIER_FACTOR - 2))
    centred = 4 * _ramp((x + 2) / 4) - (2 + mean) - (2 - mean) * above + (2 + mean) * below
    return [centred / spread, above, below]


def one_hot_codes(numbers: np.ndarray, coded: list[int]) -> Architecture:
    """Build a layer that replaces each `coded` column by a flag for each common value."""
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
    """Return where a decision tree on this column alone would cut it. Few rows give no cuts."""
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
