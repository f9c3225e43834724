"""The additive network: a sum of shape functions of single inputs and of a few pairs of inputs.

This is a GA²M (Lou, Caruana, Gehrke and Hooker, 2013), as in an explainable boosting machine. The
single shapes are trained first, and then the pairs on their residuals. A mean of additive models is
additive, so the ensemble's members are merged by averaging their weights.
"""

import jax
import numpy as np

from glassfold.core.term import Network
from glassfold.core.wiring import Wire, graph
from glassfold.layers.dense import layer
from glassfold.layers.shapes import reduce, reshape
from glassfold.ndarrays import Bools, Floats
from glassfold.tasks.table.layout import Entries
from glassfold.tasks.table.networks.bagging import (
    Bagging,
    Member,
    MemberSpec,
    TrainedEnsemble,
    fit_last_layer,
)
from glassfold.tasks.table.networks.embeddings import Bins, EmbeddingWeights, blockwise, ramps
from glassfold.tasks.table.networks.monotone_pairs import MonotonePairs
from glassfold.tasks.table.networks.optimiser import Hyperparameters
from glassfold.tasks.table.networks.pairs import Grid, Pairs, strongest_pairs

RATE, DECAY = 0.06, 0.0001
PAIR_RATE, PAIR_DECAY = 0.02, 0.0007
# Pairs make a model harder to read, so they must cut the loss to at most this share.
_MAX_LOSS_WITH_PAIRS = 0.997
_WORK = 5e10
_FEWEST_STEPS, _COARSEST_STEPS, _MONOTONE_STEPS = 16, 8, 5  # of a pair's grid
_MOST_PAIRS, _MOST_PAIR_WEIGHTS = 40, 120_000


def train_additive(
    bagging: Bagging, entries: Entries, sizes: list[int], directions: Floats
) -> TrainedEnsemble:
    """Train an additive network. The arguments are those of `train_ensemble`."""
    likelihood, units = bagging.likelihood, bagging.likelihood.units
    bins = Bins.of(entries, sizes, int(np.clip(np.sqrt(bagging.rows), 32, 128)))
    members = _train_shapes(bagging, bins, entries, directions)
    mean, history = _average_weights(members), members[0].history
    shapes, constant = (
        bins.learnt(mean[0]),
        likelihood.prior + np.asarray(mean[-1].transition)[:, -1],
    )
    is_free, all_pairs, sums, grids = directions == 0, list[tuple[int, int]](), [], []

    # Many classes make each pair costly, and more pairs help more than a finer grid.
    affordable = max(np.sqrt(_MOST_PAIR_WEIGHTS / (units * _MOST_PAIRS)), _COARSEST_STEPS)
    steps = min(np.clip(np.sqrt(bagging.rows) / 3, _FEWEST_STEPS, 32), affordable)
    grid = Grid.of(bins, shapes, int(steps))
    # With several classes, an entry has several shapes, so none can give a monotone grid's steps.
    free, tied = np.outer(is_free, is_free), np.outer(~is_free, np.full(len(is_free), units == 1))
    most = _MOST_PAIRS if (asked := bagging.options.pairs) is None else asked
    if asked and tied.any():  # the two kinds of pair share that number, by their strength
        best = _choose_pairs(bagging, grid.places(entries), members, free | tied, asked)
        most -= sum(not free[pair] for pair in best)
    if trained := _train_pairs(bagging, grid, entries, members, free, most):
        pairs, members = trained
        all_pairs, sums, grids = [*pairs], [_average_weights(members)[-1]], [grid]

    grid = Grid.of(bins, shapes, _MONOTONE_STEPS, along_shapes=~is_free)
    most = _MOST_PAIRS if asked is None else asked - len(all_pairs)
    if trained := _train_pairs(bagging, grid, entries, members, tied, most):
        monotone = MonotonePairs(grid, trained[0], shapes, directions * likelihood.signs[0])
        forms = [monotone.shrink(_bilinear_forms(member.net, grid)) for member in trained[1]]
        nets = (_sum_of_pairs(grid, trained[0], form) for form in forms)
        places, held = grid.places(entries), (fold.held for fold in bagging.folds)
        members = [
            member._replace(zs=member.zs + np.asarray(net.batch(places[rows])))
            for member, net, rows in zip(members, nets, held, strict=True)
        ]
        products, shapes = monotone.rewrite(np.mean(forms, axis=0))
        all_pairs, sums, grids = [*all_pairs, *trained[0]], [*sums, products], [*grids, grid]

    def additive(embeddings: Wire) -> Wire:
        total, first = reduce("sum", axis=0)(embeddings[:, :units]) + constant, units
        for part, part_grid in zip(sums, grids, strict=True):
            total, first = (
                total + part(embeddings[:, first : first + part_grid.size]),
                first + part_grid.size,
            )
        return total

    side_by_side = zip(shapes, *(part_grid.ramps for part_grid in grids), strict=True)
    embeddings, average = bins.network(
        EmbeddingWeights(*(np.concatenate(w, axis=1) for w in side_by_side))
    )
    last, held_out = fit_last_layer(bagging, members)
    net = embeddings >> graph(additive).init(embeddings.cod) >> last
    return TrainedEnsemble(net, average, held_out, history, bins.knots, tuple(all_pairs))


def _average_weights(members: list[Member]) -> Network:
    nets = (member.net for member in members)
    return jax.device_put(jax.tree.map(lambda *each: np.mean(each, axis=0), *nets))


def _train_shapes(
    bagging: Bagging, bins: Bins, entries: Entries, directions: Floats
) -> list[Member]:
    units = bagging.likelihood.units

    def learner(weights: EmbeddingWeights, bias: float = 0.0) -> Network:
        transition = np.column_stack([np.eye(units), np.full(units, bias)]).astype(np.float32)
        shifted = layer(transition, mask=np.zeros((units, units)))
        return (bins.learner(weights) >> reduce("sum", axis=0) >> shifted).init()

    rates = EmbeddingWeights(*(RATE * part for part in bins.rates(units, bagging.detail)))
    zeros = EmbeddingWeights(*map(np.zeros_like, rates))
    signs = directions[: len(bins.knots), None, None] * bagging.likelihood.signs[None, :, None]
    sign_constraints = learner(zeros._replace(slopes=zeros.slopes + signs))
    hyperparameters = Hyperparameters.of(
        learner(rates, RATE), sign_constraints if directions.any() else None, DECAY
    )
    start, xs = learner(zeros), bins.packed(entries)
    return bagging.train(
        MemberSpec(lambda _: start, hyperparameters, xs, bagging.priors, _WORK, True)
    )


def _choose_pairs(
    bagging: Bagging, places: Floats, before: list[Member], may_pair: Bools, most: int
) -> Pairs:
    likelihood, (zs, rows) = bagging.likelihood, bagging.held_out(before)
    residuals = likelihood.residuals(zs, rows) * likelihood.weights[rows, None]
    return strongest_pairs(places[rows], residuals, may_pair, most)


def _train_pairs(
    bagging: Bagging, grid: Grid, entries: Entries, before: list[Member], may_pair: Bools, most: int
) -> tuple[Pairs, list[Member]] | None:
    """Choose and train pairwise interactions, on the residuals of the ensemble members `before`.

    Return the pairs of inputs and the new members, or None if they barely lower the held-out loss.
    """
    if not (most and may_pair.any()):
        return None
    likelihood, places = bagging.likelihood, grid.places(entries)
    most = min(most, _MOST_PAIR_WEIGHTS // (likelihood.units * grid.size**2))
    if not (pairs := _choose_pairs(bagging, places, before, may_pair, most)):
        return None
    first, second = np.transpose(pairs)
    real = grid.are_real[second, :, None] * grid.are_real[first, None, :]
    rates = np.tile(real / np.sqrt(real.sum((1, 2), keepdims=True)), (1, likelihood.units, 1))
    start, rates_net = (_sum_of_pairs(grid, pairs, rate * rates) for rate in (0, PAIR_RATE))
    hyperparameters, offsets = (
        Hyperparameters.of(rates_net, None, PAIR_DECAY),
        [member.at for member in before],
    )
    learner = MemberSpec(
        lambda _: start, hyperparameters, places, offsets, _WORK, True, keeps_history=False
    )
    members = bagging.train(learner)
    return (
        (pairs, members)
        if bagging.loss(members) < _MAX_LOSS_WITH_PAIRS * bagging.loss(before)
        else None
    )


def _sum_of_pairs(grid: Grid, pairs: Pairs, forms: Floats) -> Network:
    """Build the network that sums the pairwise interactions, from the inputs' grid coordinates.

    Each input is encoded by centred ramps, which each rise from 0 to 1 across one step of the grid.
    An interaction is a bilinear form in the ramps of its two inputs: `forms` is pairs × (outputs ·
    the second input's ramps) × the first input's ramps.
    """
    (first, second), means, form = np.transpose(pairs), grid.means, blockwise(forms)
    starts = np.tile(np.arange(grid.size, dtype=float), (len(means), 1))

    def sum_of_pairs(ramps: Wire) -> Wire:
        by_unit = reshape(len(pairs), -1, grid.size)
        return reduce("sum", axis=0)(
            reduce("sum")(by_unit(form(ramps[first])) * by_unit(ramps[second]))
        )

    centred = ramps(starts, np.ones_like(starts)) >> graph(lambda x: x - means)
    return (centred >> graph(sum_of_pairs)).init()


def _bilinear_forms(net: Network, grid: Grid) -> Floats:
    return np.asarray(jax.tree.leaves(net)[0], float).reshape(-1, grid.size, grid.size)
