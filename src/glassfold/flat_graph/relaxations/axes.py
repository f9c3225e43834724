"""The axis that a max or a softmax works along, which may have padding."""

from typing import NamedTuple

import numpy as np

from glassfold.flat_graph.boxes import Box, Numbers, namespace


class Axis(NamedTuple):
    position: int
    live: Numbers = None  # which entries are no padding; None when all are

    def masked(self, values: Numbers, padding: float = 0) -> Numbers:
        if isinstance(values, Box):
            return values.mapped(self.masked)
        if self.live is None:
            return values
        return namespace(self.live, values).where(self.live, values, padding)

    def spread(self, reduced: Numbers) -> Numbers:
        return namespace(reduced).expand_dims(reduced, self.position)

    def winner(self, values: Numbers) -> Numbers:
        """Return a one-hot mask of the argmax along the axis, ignoring padding. A tie goes to the
        first entry, and an empty sequence has no winner."""
        lowest = self.masked(values, float(np.finfo(values.dtype).min))
        first = lowest.argmax(self.position, keepdims=True)
        places = np.arange(values.shape[self.position], dtype=first.dtype)
        shape = [-1 if axis == self.position else 1 for axis in range(values.ndim)]
        return self.masked(first == places.reshape(shape), False)

    def greatest(self, values: Numbers) -> Numbers:
        return namespace(values).where(self.winner(values), values, 0).sum(self.position)
