"""A sum of one shape for each entry and one for each of a few pairs: a GA²M (Lou, Caruana, Gehrke
and Hooker, 2013), as in an explainable boosting machine.

The shapes are trained first, and then the pairs on what those leave. The mean of such sums is
another, so the members become one by averaging their weights.
"""

import jax
import numpy as np

from glassfold.core.term import Network
from glassfold.core.wiring import Wire, graph
from glassfold.layers.dense import layer
from glassfold.layers.shapes import reduce, reshape
from glassfold.ndarrays import Bools, Floats
from glassfold.tasks.table.layout import Entries
from glassfold.tasks.table.networks.bagging import Bagged, Bagging, Learner, Member, finished
from glassfold.tasks.table.networks.embeddings import Bins, Weights, blockwise, ramps
from glassfold.tasks.table.networks.monotone_pairs import MonotonePairs
from glassfold.tasks.table.networks.optimiser import Steering
from glassfold.tasks.table.networks.pairs import Grid, Pairs, strongest_pairs

RATE, DECAY = 0.06, 0.0001
PAIR_RATE, PAIR_DECAY = 0.02, 0.0007
_WORTH_PAIRS = (
    0.997  # the most of the loss that may be left, since they make a model harder to read
)
_WORK = 5e10
_FEWEST_STEPS, _COARSEST_STEPS, _MONOTONE_STEPS = 16, 8, 5  # of a pair's grid
_MOST_PAIRS, _MOST_PAIR_WEIGHTS = 40, 120_000


def additive(bagging: Bagging, entries: Entries, sizes: list[int], directions: Floats) -> Bagged:
    """The arguments are those of `ensemble`."""
    likelihood, units = bagging.likelihood, bagging.likelihood.units
    bins = Bins.of(entries, sizes, int(np.clip(np.sqrt(bagging.rows), 32, 128)))
    members = _shapes(bagging, bins, entries, directions)
    mean, history = _mean(members), members[0].history
    shapes, constant = (
        bins.learnt(mean[0]),
        likelihood.prior + np.asarray(mean[-1].transition)[:, -1],
    )
    is_free, all_pairs, sums, grids = directions == 0, list[tuple[int, int]](), [], []

    # Many classes make each pair dear, and more pairs are worth more than a finer grid.
    affordable = max(np.sqrt(_MOST_PAIR_WEIGHTS / (units * _MOST_PAIRS)), _COARSEST_STEPS)
    steps = min(np.clip(np.sqrt(bagging.rows) / 3, _FEWEST_STEPS, 32), affordable)
    grid = Grid.of(bins, shapes, int(steps))
    if found := _paired(bagging, grid, entries, members, np.outer(is_free, is_free)):
        pairs, members = found
        all_pairs, sums, grids = [*pairs], [_mean(members)[-1]], [grid]

    # One entry's shape cannot be the steps for the shapes of many classes.
    grid = Grid.of(bins, shapes, _MONOTONE_STEPS, along_shapes=~is_free)
    may_pair = np.outer(~is_free, np.full(len(is_free), units == 1))
    if found := _paired(bagging, grid, entries, members, may_pair):
        monotone = MonotonePairs(grid, found[0], shapes, directions * likelihood.signs[0])
        forms = [monotone.shrunk(_forms(member.net, grid)) for member in found[1]]
        nets = (_sum_of_pairs(grid, found[0], own) for own in forms)
        places, held = grid.places(entries), (fold.held for fold in bagging.folds)
        members = [
            member._replace(zs=member.zs + np.asarray(net.batch(places[rows])))
            for member, net, rows in zip(members, nets, held, strict=True)
        ]
        products, shapes = monotone.rewritten(np.mean(forms, axis=0))
        all_pairs, sums, grids = [*all_pairs, *found[0]], [*sums, products], [*grids, grid]

    def additive(embeddings: Wire) -> Wire:
        total, first = reduce("sum", axis=0)(embeddings[:, :units]) + constant, units
        for part, own in zip(sums, grids, strict=True):
            total, first = total + part(embeddings[:, first : first + own.size]), first + own.size
        return total

    side_by_side = zip(shapes, *(own.ramps for own in grids), strict=True)
    embeddings, average = bins.network(Weights(*(np.concatenate(w, axis=1) for w in side_by_side)))
    last, held_out = finished(bagging, members)
    net = embeddings >> graph(additive).init(embeddings.cod) >> last
    return Bagged(net, average, held_out, history, bins.knots, tuple(all_pairs))


def _mean(members: list[Member]) -> Network:
    nets = (member.net for member in members)
    return jax.device_put(jax.tree.map(lambda *each: np.mean(each, axis=0), *nets))


def _shapes(bagging: Bagging, bins: Bins, entries: Entries, directions: Floats) -> list[Member]:
    units = bagging.likelihood.units

    def learner(weights: Weights, bias: float = 0.0) -> Network:
        transition = np.column_stack([np.eye(units), np.full(units, bias)]).astype(np.float32)
        shifted = layer(transition, mask=np.zeros((units, units)))
        return (bins.learner(weights) >> reduce("sum", axis=0) >> shifted).init()

    rates = Weights(*(RATE * part for part in bins.rates(units, bagging.detail)))
    zeros = Weights(*map(np.zeros_like, rates))
    signs = directions[: len(bins.knots), None, None] * bagging.likelihood.signs[None, :, None]
    keeping = learner(zeros._replace(slopes=zeros.slopes + signs))
    steering = Steering.of(learner(rates, RATE), keeping if directions.any() else None, DECAY)
    start, xs = learner(zeros), bins.packed(entries)
    return bagging.trained(Learner(lambda _: start, steering, xs, bagging.priors, _WORK, True))


def _paired(
    bagging: Bagging, grid: Grid, entries: Entries, before: list[Member], may_pair: Bools
) -> tuple[Pairs, list[Member]] | None:
    """Pairs that are trained on what the members `before` leave, if some are worth having."""
    if not may_pair.any():
        return None
    likelihood, places, (zs, rows) = (
        bagging.likelihood,
        grid.places(entries),
        bagging.held_out(before),
    )
    most = min(_MOST_PAIRS, _MOST_PAIR_WEIGHTS // (likelihood.units * grid.size**2))
    residuals = likelihood.residuals(zs, rows) * likelihood.weights[rows, None]
    if not (pairs := strongest_pairs(places[rows], residuals, may_pair, most)):
        return None
    first, second = np.transpose(pairs)
    real = grid.are_real[second, :, None] * grid.are_real[first, None, :]
    rates = np.tile(real / np.sqrt(real.sum((1, 2), keepdims=True)), (1, likelihood.units, 1))
    start, paces = (_sum_of_pairs(grid, pairs, rate * rates) for rate in (0, PAIR_RATE))
    steering, offsets = Steering.of(paces, None, PAIR_DECAY), [member.at for member in before]
    learner = Learner(lambda _: start, steering, places, offsets, _WORK, True, keeps_history=False)
    members = bagging.trained(learner)
    return (pairs, members) if bagging.loss(members) < _WORTH_PAIRS * bagging.loss(before) else None


def _sum_of_pairs(grid: Grid, pairs: Pairs, forms: Floats) -> Network:
    """From the places. A pair's shape is a bilinear form in the centred ramps of its two entries:
    `forms` is pairs × (units · the second's ramps) × the first's."""
    (first, second), means, form = np.transpose(pairs), grid.means, blockwise(forms)
    starts = np.tile(np.arange(grid.size, dtype=float), (len(means), 1))

    def sum_of_pairs(ramps: Wire) -> Wire:
        by_unit = reshape(len(pairs), -1, grid.size)
        return reduce("sum", axis=0)(
            reduce("sum")(by_unit(form(ramps[first])) * by_unit(ramps[second]))
        )

    centred = ramps(starts, np.ones_like(starts)) >> graph(lambda x: x - means)
    return (centred >> graph(sum_of_pairs)).init()


def _forms(net: Network, grid: Grid) -> Floats:
    return np.asarray(jax.tree.leaves(net)[0], float).reshape(-1, grid.size, grid.size)
