"""An input that search found must be able to occur: where entries are copies of one value, they are
made equal again, and the network is run on that."""

from dataclasses import replace

import numpy as np

from glassfold.core.term import Network
from glassfold.ndarrays import Floats, Ints
from glassfold.verification.claims import NearCentre
from glassfold.verification.solver.deciding import UNKNOWN
from glassfold.verification.verify import Verification


def with_copies_equal(
    found: Verification, net: Network, xs: Floats, originals: Ints, within: NearCentre | None
) -> Verification:
    """For each row and entry, `originals` has the entry that it copies, or itself. The network has
    one output. A row is unknown if its counterexample then breaks the claim no longer."""
    rows = np.flatnonzero(np.any(originals != np.arange(xs.shape[1])[None], axis=1)).tolist()
    if not rows or (witness := found._witness) is None or found.found_range is None:
        return found

    def equal(row: int, end: int) -> Floats:
        return np.asarray(witness(row, end))[originals[row]]

    tried = np.array([[xs[row], equal(row, 0), equal(row, 1)] for row in rows])
    ys = np.asarray(net.batch(tried.reshape(-1, xs.shape[1])), float).reshape(len(rows), 3)
    low, high = (end.copy() for end in found.found_range)
    low[rows, 0], high[rows, 0] = ys.min(1), ys.max(1)
    verdicts, kept = list(found.verdicts), dict(found.counterexamples)
    for row, inputs, own in zip(rows, tried, ys, strict=True):
        if within is not None and kept.pop(row, None) is not None:
            moves = np.abs(own - own[0])
            if moves.max() > within.allowed(own[0]):
                kept[row] = inputs[moves.argmax()]
            else:
                verdicts[row] = UNKNOWN
    ends = dict(zip(rows, zip(tried, ys, strict=True), strict=True))

    def reached(row: int, end: int) -> Floats:
        if row not in ends:
            return witness(row, end)
        inputs, own = ends[row]
        return inputs[own.argmax() if end else own.argmin()]

    mended = {"verdicts": verdicts, "counterexamples": kept, "found_range": (low, high)}
    return replace(found, **mended, _witness=reached)  # type: ignore[arg-type]
