"""Lower bounds by IBP on linear functions of a network's output, cheap enough for a training
loss."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from glassfold.core.combinators import last_layer
from glassfold.core.primitives.families import Rows
from glassfold.core.primitives.weighted import Dense
from glassfold.core.term import Network
from glassfold.core.values import Numeric, Value
from glassfold.flat_graph.boxes import least_over
from glassfold.verification.traced.affine_maps import Moments
from glassfold.verification.traced.alpha_crown import in_chunks
from glassfold.verification.traced.crown import JaxQuery, RelaxedNet, flat_box
from glassfold.verification.traced.ibp import Setting, ibp


def ibp_margins(
    net: Network,
    x: Value,
    coefficients: Numeric,
    setting: Setting,
    statistics: Mapping[str, Moments] | None = None,
) -> jax.Array:
    """Bound `coefficients · output` from below by IBP. If the last layer is dense, the coefficients
    are multiplied into its weights first, which gives a tighter bound."""
    count, dtype = len(coefficients), setting.rounding.bounds
    rows, last = Rows(count, dtype), last_layer(net)
    intervals = ibp(net, x, rows, setting, statistics=statistics)
    if not isinstance(last, Dense):
        return least_over(flat_box(net.cod, intervals.y, dtype)[:, None], coefficients)
    features = intervals.visits[[*intervals.places][-1]].x
    tail = ibp(last, features, rows, setting)
    relaxed = RelaxedNet.of(last, features, tail, setting, count, tail.places)
    planes = relaxed.planes(relaxed.start)
    queries = (jnp.swapaxes(coefficients, 0, 1),)
    least = in_chunks(lambda a: relaxed.crown(planes, JaxQuery(a)), queries, count * relaxed.work)
    return jnp.maximum(least.T, least_over(tail.y[:, None], coefficients))
