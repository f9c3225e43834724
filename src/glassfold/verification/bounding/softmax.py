"""The linear relaxation of a softmax, and the ranges of the log-probabilities that it rests on.

A probability is `exp(x − LSE(x))`, where LSE is log-sum-exp. Relaxing each one by itself would
lose three things, which are kept here.

- Adding one number to all the logits changes nothing. So CROWN bounds each logit less a weighted
  mean of them all, which varies far less.
- The probabilities add up to 1. So the mean of their coefficients is a constant, and only what
  differs from it goes through the relaxation of `exp`.
- They share LSE, so its coefficients are added up before it is relaxed. They then nearly cancel.
"""

from collections.abc import Sequence
from typing import final

import numpy as np

from glassfold.flat_graph.boxes import Box, Rounding
from glassfold.flat_graph.operations import SoftmaxOp, join_parts
from glassfold.flat_graph.relaxations import log_softmax
from glassfold.flat_graph.relaxations.axes import Axis
from glassfold.ndarrays import Floats, Ints


@final
class Logits:
    """A softmax's operand in a box, as rows × span × groups, with LSE's tangent at the centre."""

    def __init__(self, node: SoftmaxOp, x: Box, rounding: Rounding, slack: float) -> None:
        self.node, self.rounding, self.slack = node, rounding, slack
        self.axis, self.x = Axis(1), x.mapped(node.to_parts)
        if not node.is_log:
            self.axis, self.x = log_softmax.without_hidden(self.axis, self.x)
        self.tangent = log_softmax.tangent(self.axis, self.x, rounding)
        # That of a computed log-probability, and of our own sums of logits.
        self.error = self.tangent.error + slack * (1 + 4 * log_softmax.largest(self.axis, self.x))

    def leads(self) -> Box:
        """Bound, by intervals, each logit's *lead*: how far it is above the weighted mean."""
        x, weights = self.x, self.tangent.weights
        mean = x.mapped(lambda end: (weights * end).sum(1, keepdims=True))
        own = weights * (x.upper - x.lower)
        leads = Box(x.lower - mean.upper + own, x.upper - mean.lower - own)
        return leads.widened(self.error).mapped(join_parts)

    def coefficients(self, entries: Ints) -> Floats:
        """Write the leads of some entries, given as queries × rows, as functions of the logits."""
        weights, (queries, rows) = self.tangent.weights, np.indices(entries.shape)
        place, group = np.divmod(entries, weights.shape[2])
        a = np.zeros((len(entries), *weights.shape))
        a[queries, rows, :, group] = -weights[rows, :, group]
        a[queries, rows, place, group] += 1
        return join_parts(a)

    def image(self, leads: Box) -> Box:
        """Bound the node's value, given the logits' leads."""
        axis, tangent = self.axis, self.tangent
        leads = axis.masked(leads.mapped(self.node.to_parts))
        # The weighted mean of the moves is 0, so LSE is above its tangent by log Σ w·(eᵐ − m).
        moves = leads.mapped(lambda end: end + tangent.level - tangent.logs)
        terms = moves.mapped(lambda m: np.exp(tangent.logs + m) - tangent.weights * m)
        excess = np.log(axis.masked(np.maximum(terms.lower, terms.upper)).sum(1, keepdims=True))
        logs = Box(leads.lower + tangent.level - excess, leads.upper + tangent.level)
        logs = logs.cut(log_softmax.log_range(axis, leads, self.rounding))
        logs = logs.widened(2 * self.error)
        y = logs if self.node.is_log else log_softmax.exponential(axis, logs, self.rounding)
        return y.mapped(join_parts)


@final
class SoftmaxEnvelope:
    """The relaxation of a softmax whose value lies in `y`. A probability is under the chord of
    `exp`, and above the tangent at a point of its logarithm's range, which an α chooses."""

    def __init__(self, logits: Logits, y: Box) -> None:
        axis, rounding, tangent = logits.axis, logits.rounding, logits.tangent
        self.node, self.tangent, self.radius = logits.node, tangent, logits.x.radius
        self.error, y = logits.error, y.mapped(self.node.to_parts)
        if not self.node.is_log:
            y = Box(np.log(np.maximum(y.lower - rounding.tiny, 0)), np.log(y.upper + rounding.tiny))
        logs = log_softmax.log_range(axis, logits.x, rounding).cut(y.widened(2 * self.error))
        self.logs = logs = axis.masked(logs)
        self.excess = np.fmin(tangent.excess, self._divergence(axis))

        self.is_seen, self.width = axis.masked(np.ones_like(logs.lower)), logs.upper - logs.lower
        span, ends = np.where(self.width > 0, self.width, 1), logs.mapped(np.exp)
        self.start = np.clip((tangent.logs - logs.lower) / span, 0, 1)
        slope = self.is_seen * ends.upper * np.where(self.width > 0, -np.expm1(-span) / span, 1)
        height = np.maximum(ends.lower - slope * logs.lower, ends.upper - slope * logs.upper)
        self.chord = slope, self.is_seen * height
        size = rounding.size(self.is_seen * ends.upper) * (2 + 2 * logs.magnitude)
        self.exp_error = logits.slack * size + 2 * rounding.tiny
        usual = slope + self._tangent_line(None)[0]
        self.mean = usual / np.maximum(usual.sum(1, keepdims=True), rounding.tiny)
        self.total_error = np.expm1(self.error[:, 0]) + self.node.span * rounding.tiny

    def _divergence(self, axis: Axis) -> Floats:
        """Bound how far LSE is above its tangent. That is Σ p − w − w · log(p / w), the divergence
        of the probabilities p from the tangent's weights w, and each term is convex in log p."""
        weights, at_centre = self.tangent.weights, self.tangent.logs
        terms = self.logs.mapped(lambda end: np.exp(end) - weights * (1 + end - at_centre))
        total = axis.masked(np.maximum(terms.lower, terms.upper)).sum(1, keepdims=True)
        return total + 4 * self.error[:, :1]

    def first_alphas(self, a: Floats) -> Floats:
        return np.tile(join_parts(self.start), (int(not self.node.is_log), len(a), 1, 1))

    def _touch(self, alphas: Floats | None) -> Floats:
        share = self.start if alphas is None else self.node.to_parts(alphas[0])
        return self.logs.lower + share * self.width

    def _tangent_line(self, alphas: Floats | None) -> tuple[Floats, Floats]:
        slope = self.is_seen * np.exp(touch := self._touch(alphas))
        return slope, slope * (1 - touch)

    def _through_exp(self, a: Floats, alphas: Floats | None) -> tuple[Floats, Floats, Floats]:
        """Return the mean of the coefficients, what is left of them, and the coefficients that
        those give the log-probabilities."""
        mean = np.einsum("...sg,...sg->...g", a, self.mean)
        rest = a - mean[..., None, :]
        return mean, rest, rest * np.where(rest > 0, self._tangent_line(alphas)[0], self.chord[0])

    def pull(self, a: Floats, alphas: Floats | None) -> tuple[Floats, Sequence[Floats]]:
        tangent, on_logs, constant = self.tangent, self.node.to_parts(a), np.zeros(a.shape[:-1])
        if not self.node.is_log:
            mean, rest, on_logs = self._through_exp(on_logs, alphas)
            lower = self._tangent_line(alphas)[1] - self.exp_error
            constant += _dot(rest, np.where(rest > 0, lower, self.chord[1] + self.exp_error))
            constant += mean.sum(-1) - np.vecdot(abs(mean), self.total_error)
        shared = on_logs.sum(-2, keepdims=True)
        constant += _dot(shared, tangent.level) - _dot(np.maximum(shared, 0), self.excess)
        constant -= _dot(abs(on_logs), self.error)
        return constant, [join_parts(on_logs - tangent.weights * shared)]

    def push(self, xs: Sequence[Floats], a: Floats, alphas: Floats) -> tuple[Floats, Floats]:
        tangent, x, on_logs = self.tangent, self.node.to_parts(xs[0]), self.node.to_parts(a)
        if not self.node.is_log:
            _, rest, on_logs = self._through_exp(on_logs, alphas)
        logs = x - (tangent.weights * x).sum(-2, keepdims=True) + tangent.level
        logs -= self.excess * (on_logs.sum(-2, keepdims=True) > 0)
        if self.node.is_log:
            return join_parts(logs), alphas
        slope, height = self._tangent_line(alphas)
        y = np.where(rest > 0, slope * logs + height, self.chord[0] * logs + self.chord[1])
        y += self.mean * (1 - y.sum(-2, keepdims=True))
        gradient = np.maximum(rest, 0) * slope * (logs - self._touch(alphas)) * self.width
        return join_parts(y), join_parts(gradient)[None]

    def costs(self, a: Floats, error: Floats) -> list[Floats]:
        """Return the branching scores of the logits, which grow with their radii."""
        on_logs = self.node.to_parts(a)
        if not self.node.is_log:
            on_logs = self._through_exp(on_logs, None)[2]
        possible = join_parts(abs(on_logs) * self.radius**2 / 2)
        return [np.array([possible, possible / 4, join_parts(abs(on_logs))])]


def _dot(a: Floats, x: Floats) -> Floats:
    return np.vecdot(join_parts(a), join_parts(x))
