"""A counterexample must be able to occur: what moves in whole steps is rounded, and run again."""

from dataclasses import replace

import jax
import numpy as np

from glassfold.core.batches.entries import flat
from glassfold.core.batches.padding import example
from glassfold.core.precision import DOUBLE
from glassfold.core.term import Network
from glassfold.core.values import Value
from glassfold.tasks.variation import Perturbation
from glassfold.verification.claims import NearCentre
from glassfold.verification.regions import batch_of, value_of
from glassfold.verification.solver.deciding import UNKNOWN
from glassfold.verification.verify import Verification

ROUNDINGS = 64


def in_whole_steps(
    found: Verification,
    net: Network,
    xs: Value,
    perturbation: Perturbation,
    within: NearCentre | None,
) -> Verification:
    """A row is unknown if no rounding changes its class, or moves its output past `within`."""
    if not np.any(perturbation.is_whole) or not found.counterexamples:
        return found
    wide = jax.tree.map(lambda a: a.astype(DOUBLE), xs)
    ends = perturbation.around(net.dom, wide).ends(net.dom, wide)
    centres, lows, highs = (flat(net.dom, value) for value in (wide, *ends))
    usual, verdicts, kept = np.asarray(net.batch(xs)), list(found.verdicts), {}
    # Adding a share before rounding down: to the nearest first, and then up or down at random.
    shares = np.random.default_rng(0).random((ROUNDINGS, centres.shape[1]))
    shares[0] = 0.5
    for row, x in found.counterexamples.items():
        entries, centre = flat(net.dom, batch_of(net.dom, [x])), centres[[row]]
        least, most = np.ceil(lows[[row]] - centre), np.floor(highs[[row]] - centre)
        steps = np.clip(np.floor(entries - centre + shares), least, most)
        tried = np.where(perturbation.is_whole, centre + steps, entries).astype(usual.dtype)
        tried = value_of(net.dom, xs, tried)
        ys = np.asarray(net.batch(tried), DOUBLE)
        if within is None:
            breaks = ys.argmax(1) != usual[row].argmax()
        else:
            breaks = (np.abs(ys - usual[[row]]) > within.allowed(usual[[row]])).any(1)
        if breaks.any():
            kept[row] = example(tried, int(breaks.argmax()))
        else:
            verdicts[row] = UNKNOWN
    return replace(found, verdicts=verdicts, counterexamples=kept)
