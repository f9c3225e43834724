"""DeepLIFT in NumPy, on a network's flat graph, for too few rows to repay compiling."""

import numpy as np

from glassfold.attribution.backward import Attribution
from glassfold.attribution.blends import LARGEST
from glassfold.core.precision import Float
from glassfold.core.semantics.direct import direct_runner
from glassfold.core.semantics.running import runs_directly
from glassfold.core.term import Network
from glassfold.core.types import Array
from glassfold.core.values import Value
from glassfold.ndarrays import Floats, Ints

_MOST_ROWS, _PASSES = 8, 3


def deeplift(
    net: Network, x: Value, baseline: Value, index: Ints, dtype: Float
) -> Attribution | None:
    """Compute DeepLIFT scores in NumPy, or return None if this input needs the compiled version."""
    fits = isinstance(net.dom, Array) and isinstance(net.cod, Array) and len(index) <= _MOST_ROWS
    if not fits or not runs_directly(net, (x, baseline), _PASSES * len(index), dtype):
        return None
    graph, rows = direct_runner(net).graph, np.arange(len(index))
    before, after = (graph.run(np.asarray(v, dtype).reshape(len(rows), -1)) for v in (baseline, x))
    index, seed = chosen_outputs(index, after[-1])
    with np.errstate(all="ignore"):
        scores = graph.multipliers(before, after, seed) * (after[0] - before[0])
    ends = after[-1][rows, index], before[-1][rows, index]
    return Attribution(scores.reshape(np.shape(x)), index, *ends)


def chosen_outputs(index: Ints, ys: Floats) -> tuple[Ints, Floats]:
    """Return the position of each row's explained output, or −1 if it has none, and its mask."""
    count = ys.shape[1]
    index = np.where(index == LARGEST, ys.argmax(1), np.where(index < 0, index + count, index))
    index = np.where((index >= 0) & (index < count), index, -1)
    return index, (np.arange(count) == index[:, None]).astype(ys.dtype)
