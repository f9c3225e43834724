"""Bounds on a network's values over some boxes: intervals forward, and inequalities backward.

They hold for exact arithmetic, and for every run in the network's own floats. The argument is in
the manual's "Certificates of ONNX networks". Arrays are rows × entries, with a row for each
box. Those of a backward pass have one more axis in front, for the inequalities of each row.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from glassfold_check.onnx_proofs.layers import Add, Affine, Array, Network, Relu, Take
from glassfold_check.reading import require

_UNDERFLOW = 1e-200  # more than all that float64's underflow can take from one bound


@functools.lru_cache(256)
def _sizes(layer: Affine, floor: float) -> tuple[Array, Array]:
    """Return the sizes of a layer's weights, and 1 for each that is not 0."""
    return (abs(layer.weight) + floor) * (layer.weight != 0), 1.0 * (layer.weight != 0)


class Bounds:
    """What is known of the runs whose inputs and ReLUs' operands lie in `known`, which is
    2 × rows × (inputs, and then units): the lower ends and then the upper. It is narrowed in place.

    `precision` is the float type of those runs.
    """

    def __init__(self, net: Network, known: Array, precision: np.dtype[Any]) -> None:
        self.net, self.known, self.boxes = net, known, [known[..., : net.inputs]]
        self.is_empty = np.zeros(known.shape[1], bool)  # in these rows there is no run at all
        self.errors: dict[int, Array] = {}  # how far each affine layer may be from its formula
        self.chords: dict[int, tuple[Array, Array, Array]] = {}
        self.unit, self.tiny = float(np.finfo(precision).eps) / 2, float(np.finfo(precision).tiny)
        self.most = min(float(np.finfo(precision).max) / 4, 1e100)
        # No sum of ours has more terms than the network has numbers and operands.
        self.slack = 4 * (net.entries + 2 * len(net.layers) + 16) * 2.0**-53
        self.narrow(0, *self.boxes[0])

    def narrow(self, i: int, lower: Array, upper: Array) -> None:
        """Intersect a layer's box with another. A box that becomes empty is marked, and is left as
        a point, on which later arithmetic does no harm."""
        box = self.boxes[i]
        np.fmax(box[0], lower, out=box[0])
        np.fmin(box[1], upper, out=box[1])
        self.is_empty |= (box[0] > box[1]).any(1)
        np.minimum(box[0], box[1], out=box[0])

    def _size(self, i: int) -> Array:
        return np.maximum(-self.boxes[i][0], self.boxes[i][1])

    def forward(self, narrows: bool) -> Iterator[int]:
        """Find every layer's box. Pause at each that a ReLU reads, so that it can be narrowed more.
        Unless this `narrows`, those keep the boxes that are known."""
        net = self.net
        for i, layer in enumerate(net.layers[1:], 1):
            xs = [self.boxes[source] for source in layer.sources]
            if isinstance(layer, Take):
                self.boxes.append(np.concatenate(xs, -1)[..., layer.places])
            elif isinstance(layer, Relu):
                self.boxes.append(np.maximum(xs[0], 0))
                self.boxes[i][0] *= xs[0][0] >= self.tiny
            elif isinstance(layer, Affine):
                centre, radius, fixed, share = self._through(layer, xs)
                radius += fixed + share * (abs(centre) + radius + fixed) / (1 - share)
                if i in net.units_of:
                    self.boxes.append(self.known[..., net.inputs :][..., net.units_of[i]])
                    if narrows:
                        self.narrow(i, centre - radius, centre + radius)
                    self.errors[i] = fixed + share * self._size(i)
                    yield i
                else:
                    self.boxes.append(np.array([centre - radius, centre + radius]))
                require(np.all(self._size(i) < self.most), "the network may overflow")
                self.errors[i] = fixed + share * self._size(i)

    def _through(self, layer: Affine, xs: list[Array]) -> tuple[Array, Array, Array, Array]:
        """Return the centre and the radius of an affine layer's exact values. Return also `fixed`
        and `share`, for which a computed value y errs by at most `fixed + share · |y|`."""
        floor = 2**10 * self.tiny / self.unit  # with it, a share of a size covers a flush to zero
        (weights, is_used), (lower, upper) = _sizes(layer, floor), sum(xs[1:], xs[0])
        size = sum(np.maximum(-x[0], x[1]) for x in xs)
        centre = layer.apply(layer.weight, lower / 2 + upper / 2) + layer.bias
        radius, terms = layer.apply(weights, np.array([upper / 2 - lower / 2, size + floor]))
        terms += layer.bias_size + floor
        require(np.all(terms * (256 + layer.weight.size) < self.most), "the network may overflow")
        # Adding 0 rounds nothing. No partial sum is larger than half of `terms + |y|`.
        additions = 1.0 if isinstance(layer, Add) else layer.apply(is_used, np.sign(size))
        roundings = (additions + layer.roundings) * self.unit
        require(np.all(roundings < 0.1), "a sum of the network has too many terms")
        share = additions * self.unit / 2 / (1 - 1.5 * roundings)
        of_terms = share + layer.roundings * self.unit / (1 - 1.5 * roundings) + self.slack
        return centre, radius, of_terms * terms, np.asarray(share)

    def _chord(self, source: int) -> tuple[Array, Array, Array]:
        """Return the slope and the height of a line above a ReLU, and our own rounding there."""
        if source not in self.chords:
            lower, upper = self.boxes[source]
            above, below = np.maximum(upper, 0), np.minimum(lower, 0)
            slope = above / np.where(above > 0, above - below, 1)
            height = np.maximum(-slope * below, above - slope * above)  # right for any slope
            self.chords[source] = slope, height, self.slack * self._size(source)
        return self.chords[source]

    def backward(
        self, start: int, a: Array, slopes: Array, betas: Array | None = None, reach: int = -1
    ) -> tuple[Array, Array]:
        """Return `(b, c)` such that `a · (layer start) ≥ b · input + c` in every run.

        `slopes` has a number from 0 to 1 for each unit, and `betas` any number. Any are sound.
        After `reach` ReLUs, if that is not negative, the boxes of the others stand in for them.
        """
        net, on = self.net, {start: a}
        constant = -_UNDERFLOW - self.slack * np.vecdot(abs(a), self._size(start))

        def add(i: int, a: Array) -> None:
            on[i] = on[i] + a if i in on else a

        for i, units in net.units_of.items():
            if betas is not None and (beta := betas[..., units]).any():
                add(i, beta)
                constant += self.least(i, -beta)
        while i := max(on):
            layer, a = net.layers[i], on.pop(i)
            if isinstance(layer, Take):
                sizes = [net.layers[source].size for source in layer.sources]
                at = np.arange(a[..., 0].size)[:, None] * sum(sizes) + layer.places
                totals = np.bincount(at.ravel(), a.ravel(), len(at) * sum(sizes))
                parts = np.split(totals.reshape(*a.shape[:-1], -1), np.cumsum(sizes)[:-1], -1)
                constant -= self.slack * np.vecdot(abs(a), self._size(i))
                for source, part in zip(layer.sources, parts, strict=True):
                    add(source, part)
            elif isinstance(layer, Affine):
                constant += a @ layer.bias - np.vecdot(abs(a), self.errors[i])
                pulled = layer.transposed(a)
                for source in layer.sources:
                    add(source, pulled)
            elif reach:
                (source,), reach = layer.sources, reach - 1
                (slope, height, error), below = (
                    self._chord(source),
                    slopes[..., net.units_of[source]],
                )
                error = error * ((slope > 0) | (below > 0).any(0)) + self.tiny
                falling = np.minimum(a, 0)
                rising = a - falling
                constant += np.vecdot(falling, height + error) - np.vecdot(rising, error)
                rising *= below
                falling *= slope
                add(source, np.add(rising, falling, out=rising))
            else:
                constant += self.least(i, a)
                on.setdefault(0, np.zeros((*a.shape[:-1], net.inputs)))
        return on[0], constant

    def least(self, i: int, a: Array) -> Array:
        """Bound `a · (layer i)` from below over its box."""
        lower, upper = self.boxes[i]
        spread = upper / 2 - lower / 2 + self.slack * self._size(i)
        return np.vecdot(a, lower / 2 + upper / 2) - np.vecdot(abs(a), spread)

    def lowest(self, b: Array, c: Array) -> Array:
        """Bound `b · input + c` from below. Where a number overflowed, there is no bound."""
        least = self.least(0, b) + c - self.slack * abs(c)
        return np.where(np.isfinite(least), least, -np.inf)
