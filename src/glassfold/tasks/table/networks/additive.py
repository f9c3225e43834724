"""A sum of one shape for each entry and one for each of a few pairs: a GA²M (Lou, Caruana, Gehrke
and Hooker, 2013), as in an explainable boosting machine.

The shapes are trained first, and then the pairs on what those leave. The mean of such sums is
another, so the members become one by averaging their weights.
"""

import jax
import numpy as np

from glassfold.core.term import Network
from glassfold.core.types import Array
from glassfold.core.wiring import Wire, graph
from glassfold.layers.dense import layer
from glassfold.layers.shapes import reduce, reshape
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.subject import picked
from glassfold.tasks.table.networks.bagging import Bagged, Bagging, Learner, Member, finished
from glassfold.tasks.table.networks.embeddings import Bins, Entries, Weights, blockwise, ramps
from glassfold.tasks.table.networks.optimiser import Steering
from glassfold.tasks.table.networks.pairs import Grid, strongest_pairs

RATE, DECAY = 0.06, 0.0001
PAIR_RATE, PAIR_DECAY = 0.02, 0.002
_WORTH_PAIRS = (
    0.997  # the most of the loss that may be left, since they make a model harder to read
)
_WORK = 8e10
_MOST_PAIRS, _MOST_PAIR_WEIGHTS = 40, 120_000


def additive(bagging: Bagging, entries: Entries, sizes: list[int], directions: Floats) -> Bagged:
    """The arguments are those of `ensemble`. A monotone entry is in no pair."""
    likelihood, units = bagging.likelihood, bagging.likelihood.units
    bins = Bins.of(entries, sizes, int(np.clip(np.sqrt(bagging.rows), 32, 128)))
    members = _shapes(bagging, bins, entries, directions)
    shapes = _mean(members)
    weights, history = bins.learnt(shapes[0]), members[0].history
    constant = likelihood.prior + np.asarray(shapes[-1].transition)[:, -1]

    grid = Grid.of(bins, weights, int(np.clip(np.sqrt(bagging.rows) / 3, 8, 32)))
    places, (zs, rows) = grid.places(entries), bagging.held_out(members)
    most = min(_MOST_PAIRS, _MOST_PAIR_WEIGHTS // (units * grid.size**2))
    residuals = likelihood.residuals(zs, rows) * likelihood.weights[rows, None]
    pairs = strongest_pairs(places[rows], residuals, directions == 0, most)
    paired = _pairs(bagging, grid, places, pairs, members, bins.packed(entries)) if pairs else []
    together = None
    if paired and bagging.loss(paired) < _WORTH_PAIRS * bagging.loss(members):
        members, together = paired, _mean(paired)[-1]
        both = zip(weights, grid.ramps, strict=True)
        weights = Weights(*(np.concatenate(parts, axis=1) for parts in both))

    def additive(embeddings: Wire) -> Wire:
        alone = reduce("sum", axis=0)(embeddings[:, :units]) + constant
        return alone if together is None else alone + together(embeddings[:, units:])

    embeddings, average = bins.network(weights)
    last, held_out = finished(bagging, members)
    net = embeddings >> graph(additive).init(embeddings.cod) >> last
    return Bagged(net, average, held_out, history, bins.knots, pairs if together else ())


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
    return bagging.trained(Learner(lambda _: start, steering, xs, bagging.prior, _WORK, True))


def _pairs(
    bagging: Bagging,
    grid: Grid,
    places: Floats,
    chosen: tuple[tuple[int, int], ...],
    shapes: list[Member],
    xs: tuple[np.ndarray, ...],
) -> list[Member]:
    """A pair's shape is a bilinear form in the ramps of its two entries."""
    units, size, (left, right) = bagging.likelihood.units, grid.size, np.transpose(chosen)
    starts = np.tile(np.arange(size, dtype=float), (places.shape[1], 1))
    centred = ramps(starts, np.ones(starts.shape)) >> graph(lambda x: x - grid.means)

    def learner(weights: Floats) -> Network:
        form = blockwise(weights.reshape(len(chosen), units * size, size))

        def pairs(ramps: Wire) -> Wire:
            products = reshape(-1, units, size)(form(ramps[left])) * reshape(-1, 1, size)(
                ramps[right]
            )
            return reduce("sum", axis=0)(reduce("sum")(products))

        return (centred >> graph(pairs)).init(Array(places.shape[1]))

    def offsets(member: int, rows: Ints) -> Floats:
        return shapes[member].net.batch(picked(xs, rows), batch_size=1024) + bagging.prior(
            member, rows
        )

    real = grid.are_real[right, None, :, None] * grid.are_real[left, None, None, :]
    rates = np.repeat(real / np.sqrt(real.sum((2, 3), keepdims=True)), units, axis=1)
    steering, start = Steering.of(learner(PAIR_RATE * rates), None, PAIR_DECAY), learner(0 * rates)
    return bagging.trained(Learner(lambda _: start, steering, places, offsets, _WORK, True))
