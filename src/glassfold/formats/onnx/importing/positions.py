"""Recognises constants that depend on a sequence's length: position tables and causal masks.

Constant folding sees such a constant at one length only. These rules find what it is at every
length.
"""

import numpy as np

from glassfold.core.composition import frozen
from glassfold.core.precision import DOUBLE, as_weights
from glassfold.core.primitives.routing import Positions
from glassfold.core.primitives.weighted import Embedding
from glassfold.core.types import Token
from glassfold.core.wiring import Wire, graph
from glassfold.formats.onnx.importing.views import MIXES_STEPS, TraceContext, UnsupportedGraph, View
from glassfold.layers.activations import relu
from glassfold.layers.schemes import map_
from glassfold.layers.shapes import zip_
from glassfold.layers.transformer import step_numbers
from glassfold.ndarrays import Floats, Ints

_FIRST_ROWS = 3  # a table may keep a row or two for padding


def embed_positions(trace: TraceContext, values: Floats, sequence: Wire) -> tuple[Wire, Ints]:
    """Import a constant with a row for each time step as a lookup in a positional embedding.

    Return the sequence of looked-up rows, and the embedding's column for each column of `values`.
    """
    steps, size = values.shape
    for table, is_learnt in trace.tables:
        count, width = table.shape
        for first in range(min(_FIRST_ROWS, count - steps + 1) * (size % width == 0)):
            if np.array_equal(np.tile(table[first : first + steps], size // width), values):
                weights = as_weights(table[first:], trace.dtype)
                rows = Embedding(Token(len(weights)), trace.dtype == DOUBLE, width, weights)
                places = Positions(sequence.type, len(weights))(sequence)
                return map_(rows if is_learnt else frozen(rows))(places), np.arange(size) % width
    raise UnsupportedGraph(MIXES_STEPS)


def as_causal_mask(constant: np.ndarray, scores: View) -> View | np.ndarray:
    """Convert a constant to a causal attention mask if possible, or else return it unchanged.

    The constant must have one value above the diagonal of the attention `scores`, and another
    below.
    """
    shape = np.broadcast_shapes(constant.shape, scores.shape)
    owner, key, _ = (np.broadcast_to(part, shape) for part in scores.places())
    values, ahead = np.broadcast_to(constant, shape), key - owner % scores.queries
    earliest, latest = (values[ahead == end].flat[0] for end in (ahead.min(), ahead.max()))
    for last in (0, -1) if earliest != latest else ():
        if np.array_equal(values, np.where(ahead > last, latest, earliest)):
            cases = np.full(shape, earliest), np.full(shape, latest)
            ids = 2 * (owner * scores.steps + key)
            return View(
                _causal_flags(scores.wire, last), ids, scores.steps, True, scores.queries, cases
            )
    return constant


def _causal_flags(scores: Wire, last: int) -> Wire:
    """Return a causal mask for attention scores, as two flags for each query and key.

    They are (1, 0) if the key is at most `last` steps after the query, and otherwise (0, 1).
    """

    def side(then: Wire, now: Wire) -> Wire:
        beyond = (then - now - (last + 0.5)) * np.array([-2.0, 2.0])  # ±1 or further
        return relu(beyond + 0.5) - relu(beyond - 0.5)

    def row(keys: Wire, now: Wire) -> Wire:
        return map_(graph(side))(step_numbers(keys), now)

    return map_(graph(row))(zip_(scores, step_numbers(scores)))
