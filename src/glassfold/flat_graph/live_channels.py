"""Transposed convolutions that skip dead units, one place of the picture at a time.

In a wide ReLU network, most units are 0 over a whole box of inputs. Their pre-activations get no
coefficients in CROWN, and the coefficients on their outputs are not needed.
"""

import math
from collections.abc import Callable

import numpy as np

from glassfold.flat_graph.linear_maps import Convolution
from glassfold.ndarrays import Bools, Floats

_FEWEST_QUERIES, _FEWEST_WEIGHTS, _MOST_LIVE = 12, 2**15, 0.35  # below which a dense product wins


def transposed(conv: Convolution, a: Floats, live_inputs: Callable[[], Bools]) -> Floats:
    """Apply a convolution's transpose. The result may have 0 for the inputs that are not live."""
    (groups, *window, _, outputs), count = conv.weight.shape, math.prod(a.shape[:-1])
    is_wide = groups == 1 and conv.weight.size >= _FEWEST_WEIGHTS and count >= _FEWEST_QUERIES
    if not is_wide or a.shape[-1] != math.prod(conv.counts) * outputs:
        return conv.transposed(a)
    queries = a.reshape(count, *conv.counts, outputs)
    is_plain = set(conv.stride) == {1} and np.all(np.max(conv.padding, 1) < window)
    if (is_live := np.any(queries, axis=0)).mean() < _MOST_LIVE:
        pulled = _from_live_outputs(conv, queries, is_live)
    elif is_plain and (is_live := live_inputs()).mean() < _MOST_LIVE:
        pulled = _to_live_inputs(conv, queries, is_live.reshape(*conv.places, -1))
    else:
        return conv.transposed(a)
    return pulled.reshape(*a.shape[:-1], -1)


def _from_live_outputs(conv: Convolution, a: Floats, is_live: Bools) -> Floats:
    """Let each place's live outputs add to the window that they read."""
    _, *window, inputs, outputs = conv.weight.shape
    kernel, a = conv.weight.reshape(-1, outputs).T.copy(), np.moveaxis(a, 0, -1)
    padded = (n + sum(pad) for n, pad in zip(conv.places, conv.padding, strict=True))
    pulled = np.zeros((*padded, inputs, a.shape[-1]))
    for place in np.ndindex(conv.counts):
        if len(live := np.flatnonzero(is_live[place])):
            axes = zip(place, conv.stride, window, strict=True)
            read = pulled[*(slice(at * step, at * step + size) for at, step, size in axes)]
            read += (kernel[live].T @ a[place][live]).reshape(read.shape)
    inside = (slice(pad[0], pad[0] + n) for n, pad in zip(conv.places, conv.padding, strict=True))
    return np.moveaxis(pulled[*inside], -1, 0)


def _to_live_inputs(conv: Convolution, a: Floats, is_live: Bools) -> Floats:
    """Let each place's live inputs collect from the outputs that read them, at a stride of 1."""
    _, *window, inputs, _ = conv.weight.shape
    flipped = np.flip(conv.weight[0], tuple(range(len(window))))
    kernel = np.moveaxis(flipped, -2, 0).reshape(inputs, -1)
    a = np.pad(a, [(0, 0), *(np.array(window)[:, None] - 1 - conv.padding), (0, 0)])
    pulled = np.zeros((len(a), *is_live.shape))
    for place in np.ndindex(conv.places):
        if len(live := np.flatnonzero(is_live[place])):
            readers = a[:, *(slice(at, at + n) for at, n in zip(place, window, strict=True))]
            pulled[:, *place, live] = readers.reshape(len(a), -1) @ kernel[live].T
    return pulled
