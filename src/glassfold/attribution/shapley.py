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

import numpy as np

from glassfold.attribution.backward import Attribution, AttributionMethod, Features, run_blended
from glassfold.attribution.blends import interpolate
from glassfold.attribution.problem import NO_FEATURE
from glassfold.core.batches.entries import flat, unflat
from glassfold.core.precision import Float
from glassfold.core.semantics.compiling import program
from glassfold.core.semantics.large import rows_at_once
from glassfold.core.term import Network
from glassfold.core.values import Numeric, Value
from glassfold.deferred import jax, jnp
from glassfold.ndarrays import Bools, Floats, Ints

MOST_EXACT = 12
DEFAULT_SAMPLES = 128
_FEWEST_AT_ONCE, _MOST_AT_ONCE = 32, 256


class CooperativeGame(abc.ABC):
    """Some players, and the output that each coalition of them gives. `output` is that of all."""

    output: float

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def payoffs(self, coalitions: Bools) -> Floats:
        """Return the output for each coalition, which is a row with a flag for each player."""

    def in_order(self, order: np.ndarray) -> Floats:
        """Return the outputs as the features switch from baseline to input, in this order."""
        rank, counts = np.argsort(order), np.arange(len(self) + 1)
        blocks = np.split(counts, range(_MOST_AT_ONCE, len(counts), _MOST_AT_ONCE))
        return np.concatenate([self.payoffs(rank[None] < block[:, None]) for block in blocks])


@final
class Game(CooperativeGame):
    """The cooperative game whose Shapley values explain one example against one baseline.

    The players are the features in which the example differs from the baseline.
    """

    def __init__(
        self, net: Network, x: Value, baseline: Value, index: int, features: Ints, dtype: Float
    ) -> None:
        differs = (flat(net.dom, x) != flat(net.dom, baseline))[0] & (features != NO_FEATURE)
        self.players = np.unique(features[differs])
        is_played = np.isin(features, self.players)
        # Each entry's player. One more, after the last, stands for the entries that are always
        # present.
        self.player_of_entry = np.where(
            is_played, np.searchsorted(self.players, features), len(self)
        )
        x, baseline = jax.device_put((x, baseline))
        self._play = functools.partial(outputs_with, net, x, baseline, dtype=dtype)
        self.index, self._most = index, rows_at_once(net, x, _MOST_AT_ONCE)
        self.index, self.output = (side[0] for side in self._call(np.ones((1, len(self)), bool)))

    def __len__(self) -> int:
        return len(self.players)

    def payoffs(self, coalitions: Bools) -> Floats:
        """Return the network's output for each coalition (the features that keep their values).

        The features outside a coalition are set to the baseline.
        """
        starts = range(0, len(coalitions), self._most)
        blocks = [self._call(coalitions[start : start + self._most])[1] for start in starts]
        return np.concatenate([np.zeros(0), *blocks])

    def _call(self, coalitions: Bools) -> tuple[Ints, Floats]:
        count = len(coalitions)
        width = min(self._most, _FEWEST_AT_ONCE if count <= _FEWEST_AT_ONCE else _MOST_AT_ONCE)
        present = np.ones((width, len(self) + 1), bool)
        present[:count, :-1] = coalitions
        result = self._play(
            present[None, :, self.player_of_entry], np.array([self.index], np.int32)
        )
        index, outputs = jax.device_get(result)
        return index[0, :count], outputs[0, :count]

    def spread_over_entries(self, values: Floats, power: int = 1) -> Floats:
        """Divide each feature's score equally among the input entries that make up the feature.

        If `values` are the variances of scores, `power` must be 2.
        """
        sizes = np.bincount(self.player_of_entry, minlength=len(self) + 1)
        return (np.append(values, 0) / np.maximum(sizes, 1) ** power)[self.player_of_entry]


@program("dtype")
def outputs_with(
    net: Network, x: Value, baseline: Value, present: Numeric, index: Numeric, dtype: Float
) -> tuple[jax.Array, jax.Array]:
    """Run the network with only some entries present, and the rest at the baseline.

    `present` is rows × coalitions × entries. Return the explained index and output for each.
    """
    rows, copies, _ = present.shape
    x, baseline, index = jax.tree.map(lambda a: jnp.repeat(a, copies, axis=0), (x, baseline, index))
    share = unflat(net.dom, x, present.reshape(rows * copies, -1).astype(dtype))
    index, outputs = run_blended(net, interpolate(net.dom, baseline, x, share), index, dtype)
    return index.reshape(rows, copies), outputs.reshape(rows, copies)


class GameMethod(AttributionMethod):
    """An attribution method that runs the network with subsets of the features at the baseline."""

    @abc.abstractmethod
    def values(self, game: CooperativeGame) -> tuple[Floats, Floats | None]:
        """Return each feature's score, and its variance if it is sampled."""

    def __call__(
        self, net: Network, x: Value, baseline: Value, index: Ints, features: Features, dtype: Float
    ) -> Attribution:
        scores, variances = np.zeros((2, *flat(net.dom, x).shape))
        index, (outputs, at_baseline) = np.array(index), np.zeros((2, len(index)))
        for row, row_features in enumerate(features()):
            ends = jax.tree.map(lambda a, row=row: a[row : row + 1], (x, baseline))
            game = Game(net, ends[0], ends[1], index[row], row_features, dtype)
            values, variance = self.values(game)
            scores[row] = game.spread_over_entries(values)
            variances[row] = 0 if variance is None else game.spread_over_entries(variance, power=2)
            index[row], outputs[row] = game.index, game.output
            at_baseline[row] = game.payoffs(np.zeros((1, len(game)), bool))[0]
        spread = unflat(net.dom, x, variances) if self.promises_sum else None
        return Attribution(unflat(net.dom, x, scores), index, outputs, at_baseline, variance=spread)


@final
@dataclass(frozen=True)
class Occlusion(GameMethod):
    """Scores a feature by how much the output falls when only that feature is set to baseline."""

    promises_sum = False

    def values(self, game: CooperativeGame) -> tuple[Floats, None]:
        players = np.arange(len(game))
        blocks = np.split(players, range(_MOST_AT_ONCE, len(game), _MOST_AT_ONCE))
        without = [game.payoffs(players[None] != block[:, None]) for block in blocks]
        return game.output - np.concatenate(without), None


@final
@dataclass(frozen=True)
class Shapley(GameMethod):
    """Scores a feature by its marginal contribution, averaged over all orders of the features."""

    samples: int
    is_forced: bool  # whether to sample even when the players are few
    random: np.random.Generator
    is_lenient: bool = False  # whether to use a forest's own values even where they are not exact

    def values(self, game: CooperativeGame) -> tuple[Floats, Floats | None]:
        if len(game) <= (1 if self.is_forced else MOST_EXACT):
            return _exact_shapley_values(game), None
        # An order and its reverse make one draw, which is exact for interactions of pairs.
        orders = [self.random.permutation(len(game)) for _ in range(max(2, self.samples // 2))]
        draws = np.array(
            [
                (_marginal_contributions(game, o) + _marginal_contributions(game, o[::-1])) / 2
                for o in orders
            ]
        )
        return draws.mean(0), draws.var(0, ddof=1) / len(draws)


def _marginal_contributions(game: CooperativeGame, order: np.ndarray) -> Floats:
    return np.diff(game.in_order(order))[np.argsort(order)]


def _exact_shapley_values(game: CooperativeGame) -> Floats:
    count = len(game)
    codes, bits = np.arange(2**count), 1 << np.arange(count)
    coalitions = (codes[:, None] & bits[None]) > 0
    payoffs, sizes = game.payoffs(coalitions), coalitions.sum(1)
    weights = np.array([1 / (count * math.comb(count - 1, size)) for size in range(count)])
    lacking = [codes[codes & bit == 0] for bit in bits]
    pairs = zip(lacking, bits, strict=True)
    return np.array(
        [weights[sizes[rest]] @ (payoffs[rest | bit] - payoffs[rest]) for rest, bit in pairs]
    )
