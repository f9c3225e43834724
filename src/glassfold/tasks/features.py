"""A table's preprocessing as a term, so that a model can be read from its raw columns onward."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassfold.core.term import Architecture
from glassfold.core.wiring import graph
from glassfold.data.targets import Classes, Target
from glassfold.layers.activations import activation
from glassfold.layers.shapes import concat, one_hot

MOST_BINS, ROWS_PER_BIN = 48, 400
_ramp = activation("ramp")


def moments(numbers: NDArray[Any], axis: Any = 0) -> tuple[Any, Any]:
    """The mean and the standard deviation; 1 for the deviation of a constant."""
    spread = numbers.std(axis, dtype=np.float64)
    return numbers.mean(axis, dtype=np.float64), np.where(spread > 0, spread, 1)


def features(numbers: NDArray[Any], edges: list[NDArray[Any]], known: list[int]) -> Architecture:
    """`(numbers, token, …)` as one vector.

    A number is standardised, and also says how far it has come through each of its bins (a
    piecewise-linear encoding). A token is one-hot, and all zeros if it is past the `known` ones.
    """
    binned = [column for column, cuts in enumerate(edges) for _ in cuts[1:]]
    starts = np.concatenate([[], *(cuts[:-1] for cuts in edges)])
    widths = np.concatenate([[], *(np.diff(cuts) for cuts in edges)])

    def prepare(*given: Any) -> Any:
        tokens = given[len(given) - len(known) :]
        parts = [one_hot()(token)[:count] for token, count in zip(tokens, known, strict=True)]
        if binned:
            parts.insert(0, _ramp((given[0][binned] - starts) / widths))
        if numbers.size:
            mean, spread = moments(numbers)
            parts.insert(0, (given[0] - mean) / spread)
        return concat(tuple(parts))

    return graph(prepare)


def bin_edges(column: NDArray[Any], ys: NDArray[Any], target: Target) -> NDArray[Any]:
    """Where a decision tree on this column alone would cut it; nowhere, if the rows are few."""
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
