"""A counterfactual's distance, worked out as the manual defines it."""

import numpy as np
import pandas as pd


def term(found, name, old, new):
    """What one column's change adds. `new` may be a column of values."""
    new = pd.Series(new if np.ndim(new) else [new])
    is_same = new.isna() if pd.isna(old) else new == old
    sizes = moves = np.zeros(len(new))
    if name in found["spreads"] and not pd.isna(old):
        moves = new.to_numpy(float) - old
        sizes = np.nan_to_num(abs(moves) / found["spreads"][name], nan=1)
    else:
        sizes = sizes + 1
        if name in found["trends"] and not pd.isna(old):
            moves = (new == "yes").to_numpy(float) - (new == "no")
    is_against = moves * {"up": 1, "down": -1, None: 0}[found["trends"].get(name)] < 0
    return np.where(is_same, 0, 1 + sizes + 10 * is_against)


def distances(found, row, rows):
    """The distance from a row to each of some others, and how many columns each changes."""
    terms = np.array([term(found.to_dict(), name, row[name], rows[name]) for name in rows])
    return terms.sum(0), np.count_nonzero(terms, axis=0)
