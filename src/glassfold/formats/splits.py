"""The splits of a forest as a model file holds them, and the checks on reading them back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from glassfold.errors import GlassfoldError
from glassfold.flat_graph.forests.trees import Trees

# Counts of 32 bits cannot overflow when they are added up.
DTYPES = dict.fromkeys(["sizes", "outputs", "features", "cut_counts"], "int32")
DTYPES |= {"missing_left": "bool", "cuts": "float64", "largest": "float64"}


def arrays_of(trees: Trees) -> dict[str, np.ndarray]:
    return {name: np.asarray(getattr(trees, name), dtype) for name, dtype in DTYPES.items()}


def read_splits(constants: Mapping[str, Any]) -> Trees:
    """Return the trees whose fields are these constants of a file, or raise ValueError."""
    arrays: dict[str, Any] = {key: getattr(part, "array", None) for key, part in constants.items()}
    if {key: getattr(a, "dtype", "") for key, a in arrays.items()} != DTYPES:
        raise ValueError("the splits of a forest have the wrong fields")
    try:
        return Trees.of_arrays(arrays)
    except (GlassfoldError, ValueError) as error:
        raise ValueError("the nodes of a forest do not form trees") from error
