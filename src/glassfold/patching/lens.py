"""The logit lens (nostalgebraist, 2020): what a language model would say if it stopped early."""

import numpy as np

from glassfold.attribution.next_tokens import (
    TokenTarget,
    needed_lengths,
    split_head,
    values_from_states,
)
from glassfold.attribution.stagewise import recorded, trail_of
from glassfold.core.precision import computing_in
from glassfold.core.primitives.families import Rows
from glassfold.core.primitives.weighted import precision_of
from glassfold.core.semantics.running import forward
from glassfold.core.term import Network
from glassfold.core.values import Padded
from glassfold.ndarrays import Floats, Ints
from glassfold.patching.parts import Parts


def logit_lens(net: Network, x: Ints, target: TokenTarget, position: int) -> tuple[Floats, Floats]:
    """Pass the stream, before the first layer and after each, straight to the last norm.

    Return for each the target, summed over the runs `x`, and the logits at a position of the first.
    """
    parts, dtype, (body, head) = Parts.of(net, "layers"), precision_of(net), split_head(net)
    keys, last = [site.key for site in parts.streams], parts.blocks[-1].visit.trail + "/"
    end = max(n for n, (path, _) in enumerate(body) if (trail_of(path) + "/").startswith(last))
    with computing_in(dtype):
        seen = recorded(net, Padded(x, needed_lengths(net, target)), keys, Rows(len(x), dtype))
        states = Padded(np.concatenate([seen[key].values for key in keys]))
        for _, stage in body[end + 1 :]:
            states = forward(stage, states, len(keys) * len(x), dtype)
        logits = forward(head, np.asarray(states.values)[:: len(x), position], len(keys), dtype)
    runs = np.tile(np.arange(len(x)), len(keys))
    terms = target.positions[runs], target.tokens[runs], target.weights[runs]
    values = values_from_states(net, states, TokenTarget(*terms, target.logits))
    return values.reshape(len(keys), -1).sum(1), np.asarray(logits, float)
