"""Fast DeepLIFT for many examples, which scores their embeddings against one shared baseline."""

from operator import itemgetter

import jax
import numpy as np

from glassfold.attribution.backward import backward_pass
from glassfold.attribution.deeplift import DeepLift
from glassfold.attribution.problem import BATCH_SIZE
from glassfold.core.forking import served_after_fork
from glassfold.core.precision import SINGLE, computing_in
from glassfold.core.primitives.families import Rows
from glassfold.core.semantics.compiling import program
from glassfold.core.semantics.running import forward_rule
from glassfold.core.semantics.tuning import tune_network
from glassfold.core.semantics.walk import Scope, walk
from glassfold.core.semantics.xla_options import for_gradients
from glassfold.core.term import Network
from glassfold.core.values import Numeric, Value
from glassfold.ndarrays import Floats, Ints


@served_after_fork
def scores_of_embeddings(net: Network, xs: Value, baseline: Floats, outputs: Ints) -> Floats:
    """Score each row of the embedding matrix that the first layer gives, for every example."""
    count, (first, rest) = len(outputs), (net[0], tune_network(net[1:]))
    batches = np.resize(np.arange(count), (-(-count // BATCH_SIZE), BATCH_SIZE))
    with computing_in(SINGLE):
        each = (jax.tree.map(itemgetter(rows), xs) for rows in batches)
        scores = [
            _scores(first, rest, x, index, baseline)
            for x, index in zip(each, outputs.astype(np.int32)[batches], strict=True)
        ]
        return np.concatenate(jax.device_get(scores))[:count]


@program(tune=lambda **_: for_gradients())
def _scores(
    first: Network, rest: Network, xs: Value, outputs: Numeric, baseline: Numeric
) -> jax.Array:
    def one(embeddings: jax.Array, output: Numeric) -> jax.Array:
        """Score one example. Under `vmap`, the baseline goes through the network only once."""
        start = DeepLift().start(rest.dom, baseline[None], embeddings[None])
        return (
            backward_pass(DeepLift(), rest, start, output[None], Rows(1, SINGLE))[0]
            .scores[0]
            .sum(1)
        )

    return jax.vmap(one)(walk(first, xs, Scope(forward_rule, Rows(BATCH_SIZE, SINGLE))), outputs)
