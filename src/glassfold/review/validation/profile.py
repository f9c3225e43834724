"""Summaries of a model's training rows, against which other data is checked. They hold no row."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, final

import numpy as np

from glassfold.core.semantics.large import stages
from glassfold.core.term import Network
from glassfold.data.kinds import Data
from glassfold.data.schema.targets import UNSEEN, Classes, Quantity
from glassfold.ndarrays import Floats
from glassfold.review.validation.association import Association, rank_associations
from glassfold.review.validation.histograms import Histogram, without_rare_values
from glassfold.review.validation.leakage import chance_of_repeats, find_leaks
from glassfold.tasks.capabilities import Tabular
from glassfold.tasks.features import FeatureValues
from glassfold.tasks.outputs import decisions, probabilities
from glassfold.tasks.protocol import Examples, Setup, Task
from glassfold.tasks.subject import sample_positions

_MOST_ROWS, _MOST_PREDICTED, _MOST_OF_A_LARGE_NETWORK = 100_000, 5000, 200
_DIGITS = 3  # of a probability
_WORTH_OF_A_FITTED_ROW = 1 / 3


class Rate(NamedTuple):
    share: float
    rows: float  # the effective sample size
    slack: float = 0.0  # the most by which the share may be off, if it was read from quantiles


@final
@dataclass(frozen=True)
class Profile:
    inputs: list[Histogram]
    target: Histogram | None = None
    predictions: Histogram | None = None
    mean_prediction: float | None = None
    leaks: list[Association] = field(default_factory=list)
    chance_of_repeats: float | None = None
    decisions: list[int] | None = None  # how many of the predicted rows got each class
    threshold: float | None = None  # under which those decisions were made

    @staticmethod
    def of(setup: Setup, data: Data) -> "Profile":
        task, count = setup.task, len(setup.train.ys)
        examples = (
            setup.train
            if count <= _MOST_ROWS
            else setup.train.at(sample_positions(count, _MOST_ROWS))
        )
        features, target = task.features(examples, data), target_feature(task, examples)
        inputs = [Histogram.of(feature, bool(task.steps_ahead)) for feature in features]
        profile = Profile(inputs, target and Histogram.of(target))
        if target is None or not isinstance(task, Tabular):
            return profile
        # The model reads all rare categories as one, so rows that differ only there are alike.
        as_read = [without_rare_values(x) if x.kind == "category" else x for x in features]
        chance = chance_of_repeats([*as_read, target]) * count / len(examples.ys)
        return replace(
            profile, leaks=find_leaks(rank_associations(features, target)), chance_of_repeats=chance
        )

    def with_predictions(self, task: Task, net: Network, setup: Setup) -> "Profile":
        """Return this summary of the training data with a histogram of the predictions added.

        Validation rows are used if there are any, since a network is overconfident on the rows that
        it was fitted to.
        """
        if self.target is None:
            return self
        examples = setup.validation if len(setup.validation.ys) else setup.train
        rows = sample_positions(len(examples.ys), affordable_rows(net, _MOST_PREDICTED))
        predicted = prediction_feature(task, answers := task.answers(net, examples.at(rows)))
        mean = None if predicted.kind == "category" else float(predicted.values.mean())
        profile = replace(self, predictions=Histogram.of(predicted), mean_prediction=mean)
        if not isinstance(target := task.target, Classes):
            return profile
        counts = np.bincount(decisions(target, answers), minlength=target.outputs)
        return replace(profile, decisions=counts.tolist(), threshold=target.threshold)

    def of_fitted_rows(self) -> "Profile":
        """Return the profile with its predictions counting for less in a test.

        A model is surer of the rows that it was fitted to than of new ones, and that is no drift.
        """
        fewer = self.predictions and replace(self.predictions, worth=_WORTH_OF_A_FITTED_ROW)
        return replace(self, predictions=fewer)

    def decision_rates(self, target: Classes) -> dict[int, Rate]:
        """Return how often each class was decided in training, for those of which it is known.

        An older file has no counts, and a new threshold outdates them. The rates are then read from
        the histogram of the predictions.
        """
        if (histogram := self.predictions) is None:
            return {}
        total = sum(histogram.counts)
        rows = total * histogram.worth
        if self.decisions is not None and self.threshold == target.threshold:
            return {label: Rate(count / total, rows) for label, count in enumerate(self.decisions)}
        if histogram.kind == "category":
            counts = dict(zip(histogram.cuts, histogram.counts, strict=False))
            labels = enumerate(target.labels)
            return {i: Rate(counts[label] / total, rows) for i, label in labels if label in counts}
        if target.outputs > 2 or (positive := target.positive_class) is None:
            return {}
        margins = np.array(histogram.quantiles) - (target.threshold or 0.5)
        least, most = (float(np.mean(margins > side * 0.5 / 10**_DIGITS)) for side in (1, -1))
        share, slack = (least + most) / 2, (most - least + 1 / len(margins)) / 2
        return {positive: Rate(share, rows, slack), 1 - positive: Rate(1 - share, rows, slack)}

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"leaks": [*map(list, self.leaks)]}

    @staticmethod
    def from_json(saved: Mapping[str, Any]) -> "Profile":
        lone = {key: saved[key] and Histogram(**saved[key]) for key in ("target", "predictions")}
        inputs, leaking = (
            [Histogram(**h) for h in saved["inputs"]],
            [Association(*a) for a in saved["leaks"]],
        )
        return Profile(**{**saved, **lone, "inputs": inputs, "leaks": leaking})

    @staticmethod
    def of_stand_ins(task: Task) -> "Profile | None":
        """Build rough histograms of the training data, for a model that was saved without any.

        They come from the few artificial rows that a table model stores. Other models give None.
        """
        features = task.typical_features() if isinstance(task, Tabular) else []
        return Profile([*map(Histogram.of, features)]) if features else None


def affordable_rows(net: Network, rows: int) -> int:
    return min(rows, _MOST_OF_A_LARGE_NETWORK) if stages(net) else rows


def target_feature(task: Task, examples: Examples) -> FeatureValues | None:
    """Return the target's values as a column to check, or None for a translation or a forecast."""
    target, ys = task.target, examples.ys
    if isinstance(target, Classes):
        labels = (*target.labels, "a class not seen in training")
        return FeatureValues(
            target.name, np.where(ys == UNSEEN, target.outputs, ys) * 1.0, "category", labels
        )
    is_plain = isinstance(target, Quantity) and not task.steps_ahead
    return FeatureValues(target.name, ys + target.origin) if is_plain else None


def prediction_feature(task: Task, answers: Floats) -> FeatureValues:
    """Return the model's predictions as a feature, so that they can be checked for drift.

    The values are the predicted quantity, the positive class's probability, or the class. A
    probability is rounded, so that tiny changes near 0 or 1 do not count as drift.
    """
    target = task.target
    if not isinstance(target, Classes):
        return FeatureValues(f"the predicted {target.name}", answers[:, 0] + target.origin)
    if (positive := target.positive_class) is not None:
        return FeatureValues(
            f"the probability of {target.labels[positive]!r}",
            probabilities(answers)[:, positive].round(_DIGITS),
        )
    return FeatureValues(
        "the predicted class", decisions(target, answers) * 1.0, "category", target.labels
    )
