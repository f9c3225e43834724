"""The mean of several ReLU networks, each on its own embeddings of the columns.

To be monotone, a unit is marked as rising (1), falling (−1) or free (0). A free unit reads only
free ones. A marked unit reads free ones with any weight, and marked ones with the sign that keeps
its own direction. ReLU is convex, and a rising output adds rising units and subtracts falling ones,
so it can have both convex and concave parts. The unconstrained columns keep a whole network of
their own.
"""

import itertools
from typing import NamedTuple

import numpy as np

from glassfold.core.combinators import Named, chain
from glassfold.core.pytrees import leaves_of
from glassfold.core.term import Network
from glassfold.core.types import Array
from glassfold.core.wiring import Wire, graph
from glassfold.layers.dense import dropout, layer
from glassfold.layers.shapes import flatten
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.table.layout import Entries
from glassfold.tasks.table.networks.bagging import (
    Bagging,
    MemberSpec,
    TrainedEnsemble,
    fit_last_layer,
)
from glassfold.tasks.table.networks.embeddings import Bins, EmbeddingWeights
from glassfold.tasks.table.networks.optimiser import Hyperparameters
from glassfold.tasks.table.networks.pruning import prune

RATE, DECAY, GAIN, DROPOUT = 0.01, 0.002, 2.0, 0.1
WIDTH, DEPTH = 128, 3
# How far a run pulls each layer's weights toward 0. That wipes out what is left of their random
# start, which cancels out in a prediction but adds up in a bound.
SHRINKS = (0.375, 0.25, 0.25, 0.0)
_MARKED_WIDTH = (80, 40, 40)  # of a monotone network: its free, rising and falling units
_WORK = 1.5e11


class _Parameters(NamedTuple):
    embeddings: EmbeddingWeights
    transitions: list[Floats]


def train_ensemble(
    bagging: Bagging, entries: Entries, sizes: list[int], directions: Floats
) -> TrainedEnsemble:
    """Train an ensemble of ReLU networks on a table's encoded rows.

    `sizes` has each categorical input's number of values, and `directions` each input's monotone
    direction: 1, −1, or 0 for none.
    """
    bins = Bins.of(entries, sizes, int(np.clip(np.sqrt(bagging.rows) / 2, 24, 64)))
    units = int(np.clip(1000 // bins.entries, 2, 8))
    hidden = np.repeat([0, 1, -1], _MARKED_WIDTH) if directions.any() else np.zeros(WIDTH)
    outputs = bagging.likelihood.signs * directions.any()
    marks = [np.repeat(np.abs(directions), units), *[hidden] * DEPTH, outputs]
    layers = [
        (np.append(reads, 0)[None], gives[:, None]) for reads, gives in itertools.pairwise(marks)
    ]
    rates = _Parameters(
        EmbeddingWeights(*(RATE * part for part in bins.rates(units, GAIN * bagging.detail))),
        [RATE * ((reads == 0) | (gives != 0)) for reads, gives in layers],
    )
    slopes, table = (np.zeros_like(part) for part in rates.embeddings)
    signs = _Parameters(
        EmbeddingWeights(slopes + directions[: len(slopes), None, None], table),
        [reads * gives for reads, gives in layers],
    )
    shrinks = _Parameters(
        EmbeddingWeights(slopes, table),
        [
            np.pad(np.full((len(rate), rate.shape[1] - 1), shrink), [(0, 0), (0, 1)])
            for rate, shrink in zip(rates.transitions, SHRINKS, strict=True)
        ],
    )

    def learner(parameters: _Parameters) -> Network:
        member = _member(parameters.transitions)
        return (
            bins.learner(parameters.embeddings) >> flatten() >> dropout(DROPOUT) >> member
        ).init()

    def start(random: np.random.Generator) -> Network:
        return learner(_initialise(random, lines, rates, signs))

    lines = _linear_slopes(bins, entries)
    hyperparameters = Hyperparameters.of(
        learner(rates), learner(signs) if directions.any() else None, DECAY, learner(shrinks)
    )
    given = start, hyperparameters, bins.packed(entries), bagging.priors, _WORK
    members = bagging.train(MemberSpec(*given, is_penalised=True))
    each = zip(*(bins.learnt(member.net[0]) for member in members), strict=True)
    embeddings, average = bins.network(
        EmbeddingWeights(*(np.concatenate(part, axis=1) for part in each))
    )
    last, held_out = fit_last_layer(bagging, members)
    pruned = prune([_transitions(member.net[-1]) for member in members])
    mean = _average_members([*map(_member, pruned)], bagging.likelihood.prior, bins.entries)

    def ambiguity(at: Ints) -> Floats:
        return bagging.ambiguity(members, last, held_out[1][at])

    net, history = embeddings >> mean >> last, members[0].history
    return TrainedEnsemble(net, average, held_out, history, bins.knots, ambiguity=ambiguity)


def _member(transitions: list[Floats]) -> Network:
    *inner, last = (each.astype(np.float32) for each in transitions)
    return Named("member", chain(*(layer(each, "relu") for each in inner), layer(last)))


def _transitions(member: Network) -> list[Floats]:
    leaves = leaves_of(member)
    return [*map(np.column_stack, zip(leaves[::2], leaves[1::2], strict=True))]


def _average_members(members: list[Network], prior: Floats, entries: int) -> Network:
    def ensemble(embeddings: Wire) -> Wire:
        shares = zip(members, embeddings.split(len(members)), strict=True)
        first, *rest = (member(flatten()(share)) for member, share in shares)
        return sum(rest, first) / len(members) + prior

    units = len(members) * members[0].dom.size // entries  # type: ignore[union-attr]
    return graph(ensemble).init(Array(entries, units))


def _linear_slopes(bins: Bins, entries: Entries) -> Floats:
    """Return two sets of piecewise-linear embedding weights (bin slopes) for each numeric input.

    The first set reproduces the input's value, and the second its rank. Each result is scaled to
    about unit variance.
    """
    lines = np.zeros((len(bins.knots), 2, bins.means.shape[1]))
    for pair, knots, column in zip(lines, bins.knots, map(np.sort, entries.numbers.T), strict=True):
        usual = np.clip(knots, *np.quantile(column, [0.005, 0.995]))
        for line, heights in zip(pair, (usual, np.arange(len(knots))), strict=True):
            spread = max(np.interp(column, knots, heights).std(), 0.15 * np.ptp(heights))
            line[: len(knots) - 1] = np.diff(heights) / (spread or 1)
    return lines


def _initialise(
    random: np.random.Generator, lines: Floats, rates: _Parameters, signs: _Parameters
) -> _Parameters:
    """Draw an ensemble member's initial weights.

    The embeddings of numeric columns start linear, to learn trends fast.
    """

    def signed(weights: Floats, signs: Floats, scale: Floats | float = 1.0) -> Floats:
        return np.where(signs == 0, weights, signs * np.abs(weights) * scale)

    numbers, units, _ = rates.embeddings.slopes.shape
    slopes = lines[:, np.arange(units) % 2] * random.normal(0, 0.5, (numbers, units, 1))
    table = random.normal(0, 0.3, rates.embeddings.table.shape) * rates.embeddings.table / RATE
    transitions = []
    for rate, sign in zip(rates.transitions, signs.transitions, strict=True):
        weights = random.uniform(-1, 1, rate.shape) * np.sqrt(3 / (rate.shape[1] - 1)) * (rate > 0)
        weights[:, -1] = 0
        # Weights of one sign add up where others cancel, so they start smaller.
        marked = np.maximum(np.abs(sign).sum(1, keepdims=True), 4)
        transitions.append(signed(weights, sign, 2 / np.sqrt(marked)))
    transitions[-1] /= 10
    return _Parameters(
        EmbeddingWeights(signed(slopes, signs.embeddings.slopes), table), transitions
    )
