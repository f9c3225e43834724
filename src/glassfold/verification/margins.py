"""Lower bounds on margins, by intervals: the cheap bound, which training can go through."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from glassfold.core.combinators import Named
from glassfold.core.primitives.base import Rows
from glassfold.core.primitives.weighted import Dense
from glassfold.core.term import Network
from glassfold.core.values import Value
from glassfold.verification.boxes import Box, gamma
from glassfold.verification.inequalities import Query, Relaxed, flat_box
from glassfold.verification.intervals import Setting, sweep
from glassfold.verification.linear import in_chunks


def least_over(box: Box, coefficients: Any) -> Any:
    """Rows × margins, from a box of rows × entries. A lone coefficient of ±1 rounds nothing."""
    box = jax.tree.map(lambda end: end[:, None], box)
    terms = jnp.where(coefficients == 0, 0, coefficients * box.corner(coefficients))
    is_exact = (jnp.count_nonzero(coefficients, -1) == 1) & (jnp.abs(coefficients).sum(-1) == 1)
    error = gamma(terms.shape[-1] + 2, terms.dtype) * jnp.abs(terms).sum(-1)
    error += terms.shape[-1] * float(np.finfo(terms.dtype).tiny)
    least = terms.sum(-1) - jnp.where(is_exact, 0, error)
    return jnp.where(jnp.isnan(least), -np.inf, least)


def interval_margins(
    net: Network,
    x: Value,
    coefficients: Any,
    setting: Setting,
    statistics: Mapping[str, Any] | None = None,
) -> Any:
    """The margins go back through a last dense layer, so that what two logits share cancels."""
    count, dtype = len(coefficients), setting.rounding.own
    rows, last = Rows(count, dtype), net
    while isinstance(last, Named) or len(last) > 1:
        last = last.body if isinstance(last, Named) else last[-1]
    swept = sweep(net, x, rows, setting, statistics=statistics)
    if not isinstance(last, Dense):
        return least_over(flat_box(net.cod, swept.y, dtype), coefficients)
    features = swept.visits[[*swept.places][-1]].x
    tail = sweep(last, features, rows, setting)
    relaxed = Relaxed.of(last, features, tail, setting, count, tail.places)
    planes = relaxed.planes(relaxed.start)
    asked = (jnp.swapaxes(coefficients, 0, 1),)
    least = in_chunks(lambda a: relaxed.least(planes, Query(a)).least, asked, count * relaxed.work)
    return jnp.maximum(least.T, least_over(tail.y, coefficients))
