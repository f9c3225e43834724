"""Adapts a model for proofs, converting between its network's outputs and the user's
predictions."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, final

import numpy as np
import scipy  # its `special` is slow to import, and is loaded on first use

from glassfold.core.primitives.affine import Rescale
from glassfold.core.primitives.weighted import precision_of
from glassfold.core.term import Network
from glassfold.core.values import Fixed
from glassfold.data.kinds import Data
from glassfold.data.schema.targets import Classes, Target
from glassfold.errors import GlassfoldError
from glassfold.layers.activations import softmax
from glassfold.ndarrays import Floats
from glassfold.tasks import outputs
from glassfold.tasks.capabilities import HasDomain
from glassfold.tasks.protocol import Task
from glassfold.tasks.spaces.space import Encoder, Space
from glassfold.verification.bounds import check_boundable
from glassfold.verification.clock import Clock
from glassfold.verification.graphs import GraphCache
from glassfold.verification.guarantees.bounds.encoded import EncodedNet
from glassfold.verification.guarantees.sweeps import Tolerance
from glassfold.verification.relations import runner


@final
@dataclass(frozen=True, eq=False)
class ProofModel:
    """A model prepared for proofs about its prediction: a class, a class's probability or a
    regression value.

    With two classes the probability is a function of the log-odds, which keeps a claim about it
    linear. With more, the network ends in a softmax.
    """

    task: Task
    net: Network
    trained_on: Sequence[str] = ()  # the columns of its training table
    # For each protected column, the inputs that stand in for it, each with its strength.
    proxies: Mapping[str, Sequence[tuple[str, float]]] = field(default_factory=dict)
    name: str = "the other model"
    _graphs: dict[str, GraphCache] = field(default_factory=dict)

    @property
    def target(self) -> Target:
        return self.task.target

    @property
    def classes(self) -> Classes | None:
        return self.target if isinstance(self.target, Classes) else None

    @property
    def has_odds(self) -> bool:
        return self.classes is not None and self.classes.outputs == 2

    @functools.cached_property
    def _measuring(self) -> Network:
        return self.net if self.target.outputs <= 2 else (self.net >> softmax()).init()

    @functools.cached_property
    def _deciding(self) -> Network:
        return outputs.apply_threshold(self.target, self.net)

    def space(self, data: Data | None, row: int | None, other: "ProofModel | None" = None) -> Space:
        task = HasDomain.require(self.task, "A proof over columns")
        space = task.input_space(data, row, other and other.task)
        read = {self.target.name, *space.aliases, *(f.column for f in space.fields)}
        return replace(space, unread=[name for name in self.trained_on if name not in read])

    def encoded_net(self, encoder: Encoder, decides: bool = False) -> EncodedNet:
        """Return the network whose greatest output is the decision, or else the one whose outputs
        `scores` measures."""
        if decides and self.classes and self.classes.threshold is not None:
            return self._encoded("decision", self._deciding, encoder)
        if decides or self.target.outputs <= 2:
            return self.encoded_logits(encoder)
        return self._encoded("probabilities", self._measuring, encoder)

    def encoded_logits(self, encoder: Encoder) -> EncodedNet:
        return self._encoded("logits", self.net, encoder)

    def _encoded(self, kind: str, net: Network, encoder: Encoder) -> EncodedNet:
        if kind not in self._graphs:
            self._graphs[kind] = GraphCache(check_boundable(net), precision_of(net))
        graphs = self._graphs[kind]
        graph, run = (
            graphs.at(encoder.frame, Clock(math.inf)).graph,
            runner(graphs.net, encoder.frame),
        )
        return EncodedNet(graph, encoder.owners, encoder.encode, lambda x: run(encoder.encode(x)))

    def is_same_as(self, other: "ProofModel") -> bool:
        mine, theirs = (HasDomain.require(m.task, "Agreement").schema for m in (self, other))
        return bool(self.net == other.net) and mine == theirs

    def from_origin_of(self, other: "ProofModel") -> "ProofModel":
        """Return this regression model, shifted so that its output is comparable with `other`'s.

        Each network outputs its prediction minus a constant (`target.origin`). The network returned
        subtracts the same constant as `other`'s does.
        """
        shift = self.to_units(0.0) - other.to_units(0.0)
        if not shift:
            return self
        return ProofModel(self.task, self.net >> Rescale(self.net.cod, Fixed(1.0), Fixed(shift)))

    def label(self, given: object) -> int | None:
        """Return the index of the class that the user named, by default the positive class. Return
        None for a regression model."""
        if self.classes is None:
            if given is not None:
                raise GlassfoldError(
                    f"The class {given!r} was named, but the model predicts a quantity, "
                    f"{self.target.name!r}, so it has no classes. Leave out --output, and use "
                    "--range in place of --always."
                )
            return None
        if given is not None:
            return self.classes.named(given)
        if self.classes.positive_class is None:
            raise GlassfoldError(
                "This model has several classes and no positive class, so you must say whose "
                "probability the claim is about. Name the class with --output."
            )
        return self.classes.positive_class

    def measure(self, label: int | None) -> str:
        if self.classes is None or label is None:
            return f"the predicted {self.target.name}"
        return f"the probability of {self.classes.labels[label]!r}"

    def scores(self, label: int | None) -> Floats:
        one_hot = np.eye(self.target.outputs)[label or 0]
        return 2 * one_hot - 1 if self.has_odds else one_hot

    def tolerance(self, amount: float | None) -> Tolerance:
        """Return the condition that two predictions differ by at most `amount`, or if that is None,
        that they choose the same class."""
        if amount is not None and self.has_odds:
            return Tolerance(self.scores(1)[None], amount, True)
        return Tolerance(np.eye(self.target.outputs), amount)

    def to_units(self, scores: Any) -> Any:
        """Convert the network's scores (log-odds, with two classes) to a predicted number or a
        probability."""
        if not isinstance(self.target, Classes):
            return scores + self.target.origin
        return scipy.special.expit(scores) if self.has_odds else np.clip(scores, 0, 1)

    def to_scores(self, low: float, high: float) -> tuple[float, float]:
        """Convert a range of predicted numbers or probabilities to a range of the network's scores
        (log-odds, with two classes)."""
        if not isinstance(self.target, Classes):
            return _as_printed(low, -1, self.target.origin), _as_printed(
                high, 1, self.target.origin
            )
        if low > 1 or high < 0 or 1 < high < np.inf:
            raise GlassfoldError(
                "This model predicts a probability, so the range must be from 0 to 1, such as "
                f"0.2:0.8, but it is {low:g}:{high:g}."
            )
        ends = np.clip([_as_printed(low, -1), _as_printed(high, 1)], 0, 1)
        ends = scipy.special.logit(ends) if self.has_odds else ends
        return ends[0] if low > 0 else -np.inf, ends[1] if high < 1 else np.inf

    def to_log_odds(self, chances: tuple[float, float]) -> tuple[float, float]:
        """Convert a range of one class's probability, rounding its ends inward."""
        low, high = scipy.special.logit(np.clip(chances, 0, 1)).tolist()
        return low + 1e-9, high - 1e-9

    def predict(self, encoder: Encoder, points: Floats) -> tuple[list[Any], Floats]:
        """Return the model's prediction at each point, and the numbers behind it: the probability
        of each class, or the predicted number."""
        ys = runner(self.net, encoder.frame)(encoder.encode(points))
        predictions = outputs.predictions(self.target, ys.astype(precision_of(self.net)))
        if self.classes is None:
            return list(predictions), np.array(predictions)[:, None]
        return list(predictions), outputs.probabilities(ys)


def _as_printed(end: float, outward: int, origin: float = 0.0) -> float:
    """Convert `end`, a limit on the printed prediction, to a limit on the network's output.

    Apart from the offset `origin`, they differ because `predict` rounds to float32 and prints the
    shortest decimal. `outward` is 1 for an upper limit and −1 for a lower.
    """
    if not abs(end - origin) < np.finfo(np.float32).max / 2:
        return end - origin
    near, beyond = np.float32(end - origin), np.float32(outward * np.inf)
    if outward * (outputs.shortest_decimals(np.array([near]), origin)[0] - end) > 0:
        near = np.nextafter(near, -beyond)
    return (float(near) + float(np.nextafter(near, beyond))) / 2


def parse_range(given: Any) -> tuple[float, float]:
    """Parse "LOW:HIGH" or a pair. Either end may be left out."""
    ends = (
        given.replace("−", "-").split(":") if isinstance(given, str) else np.ravel(given).tolist()
    )
    try:
        low, high = (
            side if end is None or not str(end).strip() else float(end)
            for end, side in zip(ends, (-math.inf, math.inf), strict=True)
        )
    except (TypeError, ValueError):
        low = high = math.nan
    if not (low <= high and low < math.inf and high > -math.inf):
        raise GlassfoldError(
            "A range must be LOW:HIGH with the lower end first, such as '0:0.5' or '100:', but it "
            f"is {given!r}."
        )
    return low, high


def range_in_words(low: float, high: float) -> str:
    if math.isinf(low) and math.isinf(high):
        return "any number"
    if math.isinf(low) or math.isinf(high):
        return f"at most {high:.12g}" if math.isinf(low) else f"at least {low:.12g}"
    return f"from {low:.12g} to {high:.12g}"
