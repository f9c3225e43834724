"""Shapley values (Shapley, 1953) and occlusion (Zeiler and Fergus, 2014).

These only run the network, with some features at their baseline: a cooperative game. Orders are
sampled as in Castro, Gómez and Tejada (2009). Captum calls these ShapleyValueSampling and
FeatureAblation.
"""

import abc
import functools
import math
from dataclasses import dataclass
from typing import final

import jax
import jax.numpy as jnp
import numpy as np

from glassfold.attribution.backward import Features, Found, Method, run
from glassfold.attribution.blends import between
from glassfold.attribution.problem import NO_FEATURE
from glassfold.core.batches.entries import flat, unflat
from glassfold.core.precision import Float
from glassfold.core.semantics.compiling import program
from glassfold.core.semantics.large import rows_at_once
from glassfold.core.term import Network
from glassfold.core.values import Numeric, Value
from glassfold.ndarrays import Bools, Floats, Ints

MOST_EXACT = 12
DEFAULT_SAMPLES = 128
_FEWEST_AT_ONCE, _MOST_AT_ONCE = 32, 256


@final
class Game:
    """One example against one baseline. The players are its features that differ from it."""

    def __init__(
        self, net: Network, x: Value, baseline: Value, index: int, features: Ints, dtype: Float
    ) -> None:
        differs = (flat(net.dom, x) != flat(net.dom, baseline))[0] & (features != NO_FEATURE)
        self.players = np.unique(features[differs])
        is_played = np.isin(features, self.players)
        # The last seat is for the entries that are always present.
        self.seats = np.where(is_played, np.searchsorted(self.players, features), len(self))
        x, baseline = jax.device_put((x, baseline))
        self._play = functools.partial(outputs_with, net, x, baseline, dtype=dtype)
        self.index, self._most = index, rows_at_once(net, x, _MOST_AT_ONCE)
        self.index, self.output = (side[0] for side in self._call(np.ones((1, len(self)), bool)))

    def __len__(self) -> int:
        return len(self.players)

    def worth(self, coalitions: Bools) -> Floats:
        """The output with each coalition of players present."""
        starts = range(0, len(coalitions), self._most)
        blocks = [self._call(coalitions[start : start + self._most])[1] for start in starts]
        return np.concatenate([np.zeros(0), *blocks])

    def _call(self, coalitions: Bools) -> tuple[Ints, Floats]:
        count = len(coalitions)
        width = min(self._most, _FEWEST_AT_ONCE if count <= _FEWEST_AT_ONCE else _MOST_AT_ONCE)
        present = np.ones((width, len(self) + 1), bool)
        present[:count, :-1] = coalitions
        found = self._play(present[None, :, self.seats], np.array([self.index], np.int32))
        index, outputs = jax.device_get(found)
        return index[0, :count], outputs[0, :count]

    def in_order(self, order: np.ndarray) -> Floats:
        """The output as the players join one by one, from none to all."""
        rank, counts = np.argsort(order), np.arange(len(self) + 1)
        blocks = np.split(counts, range(_MOST_AT_ONCE, len(counts), _MOST_AT_ONCE))
        return np.concatenate([self.worth(rank[None] < block[:, None]) for block in blocks])

    def shared_out(self, values: Floats, power: int = 1) -> Floats:
        """Each player's value in equal parts over its entries. A variance scales by the square."""
        sizes = np.bincount(self.seats, minlength=len(self) + 1)
        return (np.append(values, 0) / np.maximum(sizes, 1) ** power)[self.seats]


@program("dtype")
def outputs_with(
    net: Network, x: Value, baseline: Value, present: Numeric, index: Numeric, dtype: Float
) -> tuple[jax.Array, jax.Array]:
    """`present` is rows × coalitions × entries. Gives the index and the output for each."""
    rows, copies, _ = present.shape
    x, baseline, index = jax.tree.map(lambda a: jnp.repeat(a, copies, axis=0), (x, baseline, index))
    share = unflat(net.dom, x, present.reshape(rows * copies, -1).astype(dtype))
    index, outputs = run(net, between(net.dom, baseline, x, share), index, dtype)
    return index.reshape(rows, copies), outputs.reshape(rows, copies)


class _Solution(Method):
    @abc.abstractmethod
    def values(self, game: Game) -> tuple[Floats, Floats | None]:
        """Each player's score, and the variance of that if it is sampled."""

    def __call__(
        self, net: Network, x: Value, baseline: Value, index: Ints, features: Features, dtype: Float
    ) -> Found:
        scores, variances = np.zeros((2, *flat(net.dom, x).shape))
        index, (outputs, at_baseline) = np.array(index), np.zeros((2, len(index)))
        for row, own in enumerate(features()):
            ends = jax.tree.map(lambda a, row=row: a[row : row + 1], (x, baseline))
            game = Game(net, ends[0], ends[1], index[row], own, dtype)
            values, variance = self.values(game)
            scores[row] = game.shared_out(values)
            variances[row] = 0 if variance is None else game.shared_out(variance, power=2)
            index[row], outputs[row] = game.index, game.output
            at_baseline[row] = game.worth(np.zeros((1, len(game)), bool))[0]
        spread = unflat(net.dom, x, variances) if self.promises_sum else None
        return Found(unflat(net.dom, x, scores), index, outputs, at_baseline, variance=spread)


@final
@dataclass(frozen=True)
class Occlusion(_Solution):
    """How much the output falls when one feature alone goes to its baseline."""

    promises_sum = False

    def values(self, game: Game) -> tuple[Floats, None]:
        players = np.arange(len(game))
        blocks = np.split(players, range(_MOST_AT_ONCE, len(game), _MOST_AT_ONCE))
        without = [game.worth(players[None] != block[:, None]) for block in blocks]
        return game.output - np.concatenate(without), None


@final
@dataclass(frozen=True)
class Shapley(_Solution):
    """What a feature adds when it joins, averaged over the orders in which they can join."""

    samples: int
    is_forced: bool  # to sample, though the players are few
    random: np.random.Generator

    def values(self, game: Game) -> tuple[Floats, Floats | None]:
        if len(game) <= (1 if self.is_forced else MOST_EXACT):
            return _exact(game), None
        # An order and its reverse make one draw, which is exact for interactions of pairs.
        orders = [self.random.permutation(len(game)) for _ in range(max(2, self.samples // 2))]
        draws = np.array([(_gains(game, o) + _gains(game, o[::-1])) / 2 for o in orders])
        return draws.mean(0), draws.var(0, ddof=1) / len(draws)


def _gains(game: Game, order: np.ndarray) -> Floats:
    return np.diff(game.in_order(order))[np.argsort(order)]


def _exact(game: Game) -> Floats:
    count = len(game)
    codes, bits = np.arange(2**count), 1 << np.arange(count)
    coalitions = (codes[:, None] & bits[None]) > 0
    worth, sizes = game.worth(coalitions), coalitions.sum(1)
    weights = np.array([1 / (count * math.comb(count - 1, size)) for size in range(count)])
    lacking = [codes[codes & bit == 0] for bit in bits]
    pairs = zip(lacking, bits, strict=True)
    return np.array(
        [weights[sizes[rest]] @ (worth[rest | bit] - worth[rest]) for rest, bit in pairs]
    )
