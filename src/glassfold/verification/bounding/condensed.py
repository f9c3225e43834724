"""A ReLU network condensed to its unstable units, on which slopes are searched for in float32.

Over one box of inputs, every other unit is linear. So each unstable unit, and each linear function
of the output, is a weighted sum of the inputs and of earlier unstable units. A pass of α,β-CROWN
through those sums is many times quicker than one through the graph, whatever layers it has.

Nothing here allows for rounding, and nothing here is a proof. It only proposes the slopes and
multipliers with which `split_relus.py` then bounds the graph itself.

Arrays are units × queries, so that a layer's units lie together.
"""

from collections.abc import Callable
from typing import NamedTuple, final

import numpy as np

from glassfold.flat_graph.graph import Coefficients
from glassfold.flat_graph.operations import ConstantOp
from glassfold.ndarrays import Floats, Ints
from glassfold.verification.bounding.alpha_crown import most_queries
from glassfold.verification.bounding.crown import RelaxedGraph
from glassfold.verification.bounding.split_relus import Layer, left_slope
from glassfold.verification.clock import parallel_map, split_range

SINGLE = np.dtype("float32")
_BLOCK = 192  # inputs that are multiplied at once
_GAIN, _MOST_TURN, _MOST_PUSH = 2.5, 0.25, 1.2  # a step's length for each width, and its limits


class Block(NamedTuple):
    """The weights on some neighbouring inputs, of the few sums that read any of them."""

    inputs: Ints
    sums: Ints
    weights: Floats


class Lines(NamedTuple):
    """The lines between which each unit's ReLU lies, and the coefficient that is added on its
    pre-activation, by a split's multiplier or because that is what is being bounded."""

    below: Floats
    above: Floats
    height: Floats
    added: Floats


class Pass(NamedTuple):
    """What a pass of CROWN gives for each query."""

    least: Floats
    rising: Floats  # the positive part of the coefficient on each unit's ReLU
    falling: Floats  # and the negative part
    point: Floats  # each unit's pre-activation at the relaxed point where the bound is reached


class Ascent(NamedTuple):
    least: Floats  # the best that was met
    parameters: Floats  # which gave it
    last: Pass  # but its point is a mean over the steps, which nears the relaxed problem's solution


@final
class Condensed:
    """The *sums* are the pre-activations of the unstable units, and then the `goals`, which are
    linear functions of the output. Each free input is scaled to run from −1 to 1."""

    def __init__(self, relaxed: RelaxedGraph, layers: list[Layer], goals: Floats) -> None:
        self.layers, self.clock, graph = layers, relaxed.clock, relaxed.graph
        self.units = layers[-1].units.stop
        self.box = box = relaxed.boxes[0][0]
        free = np.flatnonzero(box.lower < box.upper)
        weights = _weights(relaxed, layers, goals, free)
        on_inputs, self.on_units = weights[:, : len(free)], weights[:, len(free) :].copy()
        on_inputs *= box.radius[free].astype(SINGLE)
        self.blocks = [block._replace(inputs=free[block.inputs]) for block in _blocks(on_inputs)]
        values = graph.values(box.centre[None])
        at_centre = np.hstack([values[layer.site][0, layer.entries] for layer in layers])
        sums = np.append(at_centre, goals @ values[-1][0])
        self.biases = (sums - self.on_units @ np.maximum(at_centre, 0)).astype(SINGLE)
        self.work = self.on_units.size // 2 + sum(block.weights.size for block in self.blocks)
        self.relax(relaxed)

    def relax(self, relaxed: RelaxedGraph) -> None:
        """Take the units' ranges from the graph's bounds, which may have become tighter."""
        boxes = [relaxed.boxes[layer.site][0, layer.entries] for layer in self.layers]
        lower = np.minimum(np.hstack([box.lower for box in boxes]), 0)[:, None]
        upper = np.maximum(np.hstack([box.upper for box in boxes]), 0)[:, None]
        chord = upper / np.maximum(upper - lower, 1e-300)
        self.width = (upper - lower).astype(SINGLE)
        self.per_width = 1 / np.maximum(self.width, 1e-30)
        self.chord, self.height = chord.astype(SINGLE), (-lower * chord).astype(SINGLE)

    @property
    def most_queries(self) -> int:
        """How many queries to take at once: enough for quick products, but few for the cache."""
        return int(np.clip(2**16 // len(self.biases), 32, 512))

    @property
    def usual_slopes(self) -> Floats:
        """CROWN's own choice of the line under each unit, as units × 1."""
        return np.round(self.chord)

    def seeds(self, sums: Ints, signs: Floats | float = 1.0, count: int | None = None) -> Floats:
        """Return the coefficients of queries that each ask for one of the first `count` sums."""
        seeds = np.zeros((count or len(self.biases), len(sums)), SINGLE)
        seeds[sums, np.arange(len(sums))] = signs
        return seeds

    def force(self, last: Pass) -> Floats:
        """Estimate, for each query, how hard its bound resists moving a unit across its range. A
        multiplier may have to outweigh all the units together, and not only its own."""
        return np.linalg.norm((last.rising - last.falling) * self.width[: len(last.rising)], axis=0)

    def _backward(self, lines: Lines, layers: list[Layer]) -> tuple[Floats, Floats, Floats, Floats]:
        """Carry the coefficients back through these layers. Return the bound but for its terms in
        the inputs, the coefficient on each sum, and both parts of that on each ReLU."""
        on_sums = lines.added.copy()
        rising, falling = np.empty((2, *lines.below.shape), SINGLE)
        for layer in reversed(layers):
            own, later = layer.units, slice(layer.units.stop, len(on_sums))
            a = self.on_units[later, own].T @ on_sums[later]
            np.subtract(a, np.maximum(a, 0, out=rising[own]), out=falling[own])
            on_sums[own] += np.multiply(rising[own], lines.below[own], out=a)
            on_sums[own] += np.multiply(falling[own], lines.above[own], out=a)
        least = self.biases[: len(on_sums)] @ on_sums + np.einsum("uq,uq->q", falling, lines.height)
        return least, on_sums, rising, falling

    def _blocks_of(self, count: int) -> list[Block]:
        """Return the blocks of the first `count` sums."""
        ends = (block.sums.searchsorted(count) for block in self.blocks)
        return [Block(i, s[:n], w[:n]) for (i, s, w), n in zip(self.blocks, ends, strict=True) if n]

    def least(self, lines: Lines) -> Floats:
        """Return each query's bound, from one backward pass."""
        least, on_sums, *_ = self._backward(lines, self.layers)
        for _, sums, weights in self.blocks:
            slopes = weights.T @ on_sums[sums]
            least -= np.ones(len(slopes), SINGLE) @ np.abs(slopes, out=slopes)
        return least

    def corners(self, lines: Lines) -> Floats:
        """Return the input at which each query's bound is reached."""
        on_sums = self._backward(lines, self.layers)[1]
        slopes = np.zeros((on_sums.shape[1], len(self.box.lower)))
        for inputs, sums, weights in self.blocks:
            slopes[:, inputs] = on_sums[sums].T @ weights
        return self.box.corner(slopes)

    def _run(self, lines: Lines, layers: list[Layer], blocks: list[Block]) -> Pass:
        """Go backward to the inputs, and then forward from the corner that reaches the bound."""
        least, on_sums, rising, falling = self._backward(lines, layers)
        point = np.zeros_like(on_sums)
        for _, sums, weights in blocks:
            slopes = weights.T @ on_sums[sums]
            point[sums] -= weights @ _sign(slopes)
        least += np.einsum("sq,sq->q", point, on_sums)
        point, after = point[: len(rising)], np.empty_like(rising)
        point += self.biases[: len(point), None]
        for layer in layers:
            own, earlier = layer.units, slice(layer.units.start)
            if own.start:
                point[own] += self.on_units[own, earlier] @ after[earlier]
            if own.stop < len(point):
                np.multiply(lines.below[own], point[own], out=after[own])
                gap = lines.above[own] * point[own] + lines.height[own] - after[own]
                after[own] += gap * (falling[own] < 0)
        return Pass(least, rising, falling, point)

    def lines(self, seeds: Floats, phases: Floats, parameters: Floats) -> Lines:
        """`phases` is 1 where a unit was split to be active, −1 if inactive, and otherwise 0. A
        split unit's parameter is its multiplier, and another's its lower slope."""
        count, is_free, is_on = len(phases), phases == 0, phases > 0
        added = seeds.copy()
        added[:count] -= phases * parameters
        above, height = self.chord[:count] * is_free + is_on, self.height[:count] * is_free
        return Lines(parameters * is_free + is_on, above, height, added)

    def ascend(
        self,
        seeds: Floats,
        phases: Floats,
        parameters: Floats,
        steps: int,
        is_enough: Callable[[Floats], bool] = lambda _: False,
    ) -> Ascent:
        """Raise the lower bounds of `seeds · sums` by projected gradient ascent. Only the first
        layers are passed, as far as `phases` has units."""
        count = len(phases)
        layers = [layer for layer in self.layers if layer.units.stop <= count]
        blocks, lines = self._blocks_of(len(seeds)), self.lines(seeds, phases, parameters)
        split, per_width = np.nonzero(phases), self.per_width[:count]
        signs, betas = phases[split], parameters[split]
        is_free = (phases == 0) & (self.height[:count] > 0)
        last = self._run(lines, layers, blocks)
        best, slopes, best_betas, mean = last.least, lines.below.copy(), betas, last.point.copy()
        beta_steps = _MOST_PUSH * signs * self.force(last)[split[1]] * per_width[split[0], 0]
        trend = np.zeros_like(mean)
        lengths = np.geomspace(1, 32 / max(steps, 8) ** 2, steps)  # a long ascent ends finely
        for step, length in enumerate(lengths.tolist()):
            if is_enough(best):
                break
            self.clock.check()
            # Each gradient is a multiple of the unit's pre-activation. This is Nesterov's momentum.
            gradient = last.point * per_width
            trend += (gradient - trend) / min(step + 1, 3)
            gradient += (trend - gradient) * 0.7
            change = beta_steps * np.clip(gradient[split] * _GAIN, -1, 1)
            betas = np.maximum(betas - length * change, 0)
            lines.added[split] = -signs * betas
            gradient *= (is_free & (last.rising > 0)) * np.float32(length * _GAIN)
            lines.below[:] += gradient.clip(-_MOST_TURN * length, _MOST_TURN * length, out=gradient)
            lines.below.clip(0, 1, out=lines.below)
            before, last = last.least, self._run(lines, layers, blocks)
            has_overshot = (last.least < before)[split[1]]
            beta_steps *= np.where(has_overshot, 0.7, 1.15 if step < 16 else 1).astype(SINGLE)
            mean += (last.point - mean) * (2 / (step + 3))
            best, is_better = np.fmax(best, last.least), last.least > best
            np.copyto(slopes, lines.below, where=is_better)
            best_betas = np.where(is_better[split[1]], betas, best_betas)
        slopes[split] = best_betas
        return Ascent(best, slopes, last._replace(point=mean))


def _sign(x: Floats) -> Floats:
    """Return the sign, in place: with 1 for 0, and many times quicker than `np.sign`."""
    bits = x.view(np.int32)
    bits &= np.int32(-(2**31))
    bits |= np.float32(1).view(np.int32)
    return x


def _weights(relaxed: RelaxedGraph, layers: list[Layer], goals: Floats, free: Ints) -> Floats:
    """Return each sum's weights on the free inputs, and then on the ReLUs of the unstable units."""
    graph, units = relaxed.graph, layers[-1].units.stop
    weights = np.zeros((units + len(goals), len(free) + units), SINGLE)
    by_relu, slopes = {layer.relu: layer for layer in layers}, {}
    for layer in layers:
        is_active = relaxed.boxes[layer.site].lower[0] >= 0
        slopes[layer.relu] = np.where(is_active, 1, left_slope(graph, layer)).astype(SINGLE)

    def fill(task: tuple[Layer | None, slice]) -> None:
        layer, piece = task
        relaxed.clock.check()
        if layer:
            start, rows, entries = layer.site, weights[layer.units][piece], layer.entries[piece]
            a = np.zeros((len(entries), graph.nodes[start].size), SINGLE)
            a[np.arange(len(entries)), entries] = 1
        else:
            start, rows, a = len(graph.nodes) - 1, weights[units:][piece], goals[piece]
        pending = Coefficients(graph, [(start, None, a.astype(SINGLE))])
        for i, node, a in pending:
            if not i:
                rows[:, : len(free)] = a[:, free]
            elif passed := by_relu.get(i):
                share = 1 - left_slope(graph, passed)
                rows[:, len(free) :][:, passed.units] = share * a[:, passed.entries]
                pending.add([(passed.site, None, a * slopes[i])])
            elif not isinstance(node, ConstantOp):
                pending.add(node.gradient(a, ()))

    most = max(2 * most_queries(graph), 16)
    sizes = [*((layer, len(layer.entries)) for layer in layers), (None, len(goals))]
    tasks = [(layer, piece) for layer, n in sizes if n for piece in split_range(n, most)]
    list(parallel_map(fill, tasks))
    return weights


def _blocks(weights: Floats) -> list[Block]:
    """Group the inputs by the first sum that reads them, which keeps a picture's neighbours
    together. Then each group is read by few of a convolution's units."""
    is_read = weights != 0
    order, blocks = np.argsort(is_read.argmax(0), kind="stable"), []
    for piece in split_range(len(order), _BLOCK, np.inf):
        sums = np.flatnonzero(is_read[:, order[piece]].any(1))
        blocks.append(Block(order[piece], sums, weights[np.ix_(sums, order[piece])]))
    return blocks
