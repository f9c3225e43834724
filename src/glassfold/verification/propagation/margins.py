"""IBP's lower bounds on a specification's margins: cheap enough to train through."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from glassfold.core.combinators import last_layer
from glassfold.core.primitives.families import Rows
from glassfold.core.primitives.weighted import Dense
from glassfold.core.term import Network
from glassfold.core.values import Numeric, Value
from glassfold.verification.boxes import Box, gamma
from glassfold.verification.propagation.affine_maps import Moments
from glassfold.verification.propagation.alpha_crown import in_chunks
from glassfold.verification.propagation.crown import Query, Relaxed, flat_box
from glassfold.verification.propagation.ibp import Setting, ibp


def least_over(box: Box, coefficients: Numeric) -> jax.Array:
    """Rows × margins, from a box of rows × entries. A lone coefficient of ±1 rounds nothing."""
    box = jax.tree.map(lambda end: end[:, None], box)
    terms = jnp.where(coefficients == 0, 0, coefficients * box.corner(coefficients))
    is_exact = (jnp.count_nonzero(coefficients, -1) == 1) & (jnp.abs(coefficients).sum(-1) == 1)
    error = gamma(terms.shape[-1] + 2, terms.dtype) * jnp.abs(terms).sum(-1)
    error += terms.shape[-1] * float(np.finfo(terms.dtype).tiny)
    least = terms.sum(-1) - jnp.where(is_exact, 0, error)
    return jnp.where(jnp.isnan(least), -np.inf, least)


def ibp_margins(
    net: Network,
    x: Value,
    coefficients: Numeric,
    setting: Setting,
    statistics: Mapping[str, Moments] | None = None,
) -> jax.Array:
    """The margins go back through a last dense layer, so that what two logits share cancels."""
    count, dtype = len(coefficients), setting.rounding.own
    rows, last = Rows(count, dtype), last_layer(net)
    intervals = ibp(net, x, rows, setting, statistics=statistics)
    if not isinstance(last, Dense):
        return least_over(flat_box(net.cod, intervals.y, dtype), coefficients)
    features = intervals.visits[[*intervals.places][-1]].x
    tail = ibp(last, features, rows, setting)
    relaxed = Relaxed.of(last, features, tail, setting, count, tail.places)
    planes = relaxed.planes(relaxed.start)
    asked = (jnp.swapaxes(coefficients, 0, 1),)
    least = in_chunks(lambda a: relaxed.crown(planes, Query(a)).least, asked, count * relaxed.work)
    return jnp.maximum(least.T, least_over(tail.y, coefficients))
