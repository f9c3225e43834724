"""Bounds the inner values of an ensemble's members, by zonotopes (DeepZ; Singh et al., 2018).

Each ReLU lies between two parallel lines. So a unit's input is its value at a home point, plus a
curve in each variable, plus a multiple of each earlier ReLU's distance from its lines. One product
of matrices takes all of those through a layer, and a variable that is fixed costs nothing.

Arrays here are members × rows × units.
"""

from typing import NamedTuple, final

import numpy as np

from glassfold.flat_graph.boxes import Box, Rounding
from glassfold.ndarrays import Floats, Ints
from glassfold.verification.guarantees.bounds.hull import Ball, Hull
from glassfold.verification.guarantees.bounds.members import Members

_FOLLOWED = 64  # the loosest ReLUs of a layer, which are followed exactly. The rest are intervals
_PRICES = 2.0, 1.4, 1.2  # the factors by which the multiplier on distance is adjusted in turn


@final
class Moves:
    """The vertices to which the variables can move from the homes of some boxes.

    A *curve* is one variable in one box. The moves are listed with the first of every curve in
    front, then the second of every curve that has one, and so on. The longest curves come first, so
    each such run lines up with the start of the one before.
    """

    def __init__(self, hull: Hull, boxes: slice, dtype: np.dtype) -> None:
        self.dtype, coordinates = dtype, hull.coordinates[boxes]
        self.count, homes = len(coordinates), hull.homes[boxes]
        is_move = coordinates != homes[:, hull.owners]
        is_move[:, 1:] &= (np.diff(coordinates) != 0) | (np.diff(hull.owners) != 0)
        box, slot = np.nonzero(is_move)
        keys = box * homes.shape[1] + hull.owners[slot]
        keys, starts, lengths = np.unique(keys, return_index=True, return_counts=True)
        order = np.argsort(-lengths, kind="stable")
        self.box, self.variable = np.divmod(keys[order], homes.shape[1])
        places, self.curve = np.nonzero(np.arange(lengths.max(initial=1))[:, None] < lengths[order])
        self.runs = np.bincount(places, minlength=1).tolist()
        self.at = box[listed := starts[order][self.curve] + places], slot[listed]
        self.ends = hull.frontier.located(coordinates[self.at], hull.owners[self.at[1]])
        self.homes = hull.frontier.located(homes[self.box, self.variable], self.variable)
        self.of_box = (np.arange(self.count)[:, None] == self.box).astype(dtype)
        self.room = None
        if isinstance(hull, Ball) and np.isfinite(hull.room).all():
            self.room = (hull.room[boxes, None] * (1 + 1e-9)).astype(dtype)
            self.costs = hull.beyond[boxes][self.at][:, None].astype(dtype)

    def rises(self, table: Floats) -> Floats:
        """Return how much each move adds to the curves that the `table` has at the vertices."""

        def values(at: Ints, shares: Floats) -> Floats:
            found, between = table.take(at, 1), np.flatnonzero(shares)
            steps = table.take(at[between] + 1, 1) - found[:, between]
            found[:, between] += shares[between, None].astype(self.dtype) * steps
            return found

        found = values(*self.ends)
        found -= values(*self.homes).take(self.curve, 1)
        return found

    def extremes(self, rises: Floats) -> Floats:
        """Return how far each curve can fall, and then how far it can rise."""
        found, start = np.zeros((2, len(rises), len(self.box), rises.shape[2]), self.dtype), 0
        for count in self.runs:
            run, (least, most) = rises[:, start : (start := start + count)], found[:, :, :count]
            np.minimum(least, run, out=least)
            np.maximum(most, run, out=most)
        np.negative(found[0], out=found[0])
        return found

    def reach(self, rises: Floats, extremes: Floats) -> Floats:
        """Return how far the sum of each box's curves can fall, and then how far it can rise.

        In a ball the moves share the room that is left. A curve gains at most its extreme, and at
        most its best rate for the distance that it takes. Any multiplier on distance gives a bound
        on that knapsack problem.
        """
        reach = self.of_box @ extremes
        if self.room is None:
            return reach
        is_free = self.costs < 1e-15
        rates = self.extremes(rises * (1 / np.where(is_free, 1, self.costs)))
        takes = extremes / np.maximum(rates, 1e-20)
        takes[:, :, self.curve[is_free[:, 0]]] = 0
        price = 1.5 * reach / (self.of_box @ takes + self.room + 1e-20)
        for factor in (*_PRICES, None):
            gains = price.take(self.box, 2)
            gains *= takes
            np.subtract(extremes, gains, out=gains)
            np.maximum(gains, 0, out=gains)
            reach = np.minimum(reach, price * self.room + self.of_box @ gains)
            if factor:
                is_over = self.of_box @ np.multiply(takes, gains > 0, out=gains) > self.room
                price *= 1 / factor + is_over * self.dtype.type(factor - 1 / factor)
        return reach


class InnerBounds(NamedTuple):
    """The bounds on one layer's ReLUs' inputs, in some boxes."""

    box: Box
    widths: Floats  # how far each of the moves' curves can take each unit


def inner_bounds(
    members: Members, table: Floats, moves: Moves, centre: Floats, rounding: Rounding
) -> list[InnerBounds]:
    """Bound every hidden layer. `centre` is the first at the boxes' homes, and `table` the members'
    in the network's dtype, in which the large arrays are computed."""
    rises, dtype, found = moves.rises(table), moves.dtype, list[InnerBounds]()
    radius = np.broadcast_to(members.error, centre.shape)
    followed = np.zeros((*centre.shape[:2], 0, centre.shape[2]), dtype)
    curves, each = int(moves.of_box.sum(1).max()), np.arange(len(table))[:, None, None]
    interval = Box(-np.inf, np.inf)
    for layer in members.layers:
        extremes = moves.extremes(rises)
        widths, spread = extremes[0] + extremes[1], radius + abs(followed).sum(2)
        size = rounding.size(abs(centre) + spread + moves.of_box @ widths)
        spread += rounding.share(curves + followed.shape[2] + 16) * size
        fall, rise = moves.reach(rises, extremes)
        box = Box(centre - fall - spread, centre + rise + spread)
        found.append(InnerBounds(box := box.cut(interval), widths))
        if layer is members.layers[-1]:
            break
        slope = chord_slope(box).astype(dtype)
        apart = np.maximum(-slope * box.lower, (1 - slope.astype(float)) * box.upper)
        half = np.maximum(apart, 0) / 2  # of the gap between the ReLU's two lines
        noise = half + slope * radius
        rises *= slope.take(moves.box[moves.curve], 1)
        followed *= slope[:, :, None]
        rises = rises @ layer.native
        shape = *followed.shape[:3], layer.bias.shape[2]
        followed = followed.reshape(len(table), -1, followed.shape[3]) @ layer.native
        followed = followed.reshape(shape)
        centre = (slope * centre + half) @ layer.weight + layer.bias
        # The network's rounding, and that of the products here.
        outputs = box.mapped(lambda end: np.maximum(end, 0))
        error = layer.error(rounding.size(outputs.upper) + slope * size + 2 * half)
        # The lower line dips below 0, so in sparse layers plain intervals often say more.
        middle = outputs.centre @ layer.weight + layer.bias
        interval = Box(middle, middle).widened(outputs.radius @ layer.sizes + error)
        if layer is not members.layers[-2]:
            count = min(_FOLLOWED, np.count_nonzero(half, axis=2).max())
            loosest = np.argpartition(-noise, max(count - 1, 0), axis=2)[..., :count]
            new = layer.native[each, loosest]
            new *= np.take_along_axis(noise, loosest, 2)[..., None].astype(dtype)
            followed = np.concatenate([followed, new], 2)
            np.put_along_axis(noise, loosest, 0, 2)
        radius = noise @ layer.sizes + error + len(layer.sizes[0]) * rounding.floor
    return found


def chord_slope(box: Box) -> Floats:
    """Return the slope of ReLU's chord over each interval."""
    top = np.maximum(box.upper, 0)
    return top / np.maximum(top - np.minimum(box.lower, 0), 1e-300)
