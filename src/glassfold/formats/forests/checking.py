"""Checks imported trees against the library that they came from."""

from typing import Any

import numpy as np
from scipy.special import softmax

from glassfold.formats.agreement import Agreement
from glassfold.formats.forests.imported import ImportedForest

_ROWS, _CELLS = 256, 2**22
_LARGEST = 1e30  # beyond this, a cut only sets blanks apart


def check_on_made_up_rows(forest: ImportedForest) -> Agreement:
    """Compare the trees with their source, on rows of categories, blanks and numbers at the cuts.
    Refuse them if they differ."""
    if forest.run is None:
        return Agreement(forest.library, None, hindrance=str(forest.hindrance))
    random, count = np.random.default_rng(0), min(_ROWS, _CELLS // forest.feature_count)
    columns: list[Any] = []
    for feature in range(forest.feature_count):
        if feature in forest.categories:
            values = [*forest.categories[feature].values]
        else:
            cuts = forest.forest.trees.edges.get(feature, np.zeros(0))
            cuts = cuts[abs(cuts) < _LARGEST]
            values = [0.0, *cuts, *np.nextafter(cuts, np.inf)]
            values = [*{abs(round(v)) for v in values}] if feature in forest.unnamed else values
        values += [np.nan] * (feature not in forest.refuses_blank)
        columns.append([values[i] for i in random.integers(len(values), size=count)])
    ys = np.asarray(forest.with_link().batch(forest.encode(columns)))
    ys = softmax(ys, 1) if forest.is_classifier else ys
    return Agreement.of(forest.library, ys, forest.run(columns), "made-up rows")
