"""Converts a linear model or a perceptron of scikit-learn, with the steps before it."""

from dataclasses import dataclass
from typing import Any, final

import numpy as np
from scipy.special import expit, softmax
from sklearn import base, neural_network

from glassfold.core.combinators import chain
from glassfold.core.term import Network
from glassfold.errors import GlassfoldError
from glassfold.formats.agreement import Agreement
from glassfold.formats.estimators.preparation import Preparation, transform
from glassfold.formats.estimators.steps import as_floats
from glassfold.formats.estimators.trials import Trials, quietly
from glassfold.formats.estimators.uses import ColumnUses, Origins, unsupported_error
from glassfold.formats.folding import ModelInputs, sum_of_effects
from glassfold.formats.forests.imported import Link
from glassfold.layers.dense import layer
from glassfold.ndarrays import Floats

_PERCEPTRONS = neural_network.MLPClassifier, neural_network.MLPRegressor
_LINEAR = "sklearn.linear_model.", "sklearn.svm.", "sklearn.discriminant_analysis"
_TRIAL_ROWS = 32


@final
@dataclass(frozen=True)
class NetworkMember:
    """A linear model or a perceptron, as `body`, with the steps before it."""

    steps: list[Any]
    body: Network
    is_linear: bool

    def record_uses(self, uses: ColumnUses, origins: Origins) -> None:
        uses.numbers.update(origins)

    def run(self, table: Any) -> Floats:
        if not np.isfinite(features := as_floats(transform(self.steps, table))).all():
            raise ValueError("The last step would be given a blank or an infinite number.")
        return features

    def network(self, trials: Trials, inputs: ModelInputs) -> Network:
        """Return the network from the model's inputs to the last step's raw outputs."""
        preparation = Preparation.of(self.steps, trials)
        has_cuts = any(effect.cuts is not None for effect in preparation.effects)
        if not (self.is_linear and has_cuts and preparation.layers is None):
            return preparation.network(inputs) >> self.body
        # A scorecard's leaves hold its points, so that it is a forest with one output.
        matrix = np.asarray(self.body.transition)
        is_pair = len(matrix) == 2 and not matrix[0].any()
        weights, bias = matrix[int(is_pair) :, :-1].T, matrix[int(is_pair) :, -1]
        effects = [effect.mapped(lambda y: y @ weights) for effect in preparation.effects]
        points = sum_of_effects(inputs, effects, preparation.constant @ weights + bias)
        return points >> Link("logits").layers(1) if is_pair else points  # type: ignore[operator]


def run_estimator(estimator: Any, table: Any) -> Floats:
    """Return what an estimator itself gives: its probabilities, scores or predictions."""
    method = next(
        m for m in ("predict_proba", "decision_function", "predict") if hasattr(estimator, m)
    )
    return np.asarray(quietly(getattr(estimator, method), table)).reshape(len(table), -1)


def in_source_terms(estimator: Any, ys: Any, is_classifier: bool) -> Floats:
    """Convert a network's outputs to the form that `run_estimator` gives."""
    ys, last = np.asarray(ys, float), estimator
    while hasattr(last, "steps"):
        last = last[-1]
    if not is_classifier:
        return ys
    if hasattr(estimator, "predict_proba"):
        is_many = getattr(last, "out_activation_", "") == "logistic" and last.n_outputs_ > 1
        return expit(ys) if is_many else softmax(ys, 1)
    return ys[:, 1:] if ys.shape[1] == 2 else ys


def transition(weight: Any, bias: Any) -> Floats:
    weight = np.atleast_2d(weight.toarray() if hasattr(weight, "toarray") else weight)
    return np.column_stack([weight, np.broadcast_to(bias, len(weight))]).astype(float)


def _convert_last_step(estimator: Any) -> Network:
    """Convert a pipeline's last step.

    scikit-learn has one logit for two classes. The network has two, of which the first is 0.
    """
    kind = type(estimator)
    if not (base.is_classifier(estimator) or base.is_regressor(estimator)):
        raise unsupported_error(f"the {kind.__name__} is neither a classifier nor a regressor")
    if hasattr(estimator, "decision_function_shape") and len(estimator.classes_) > 2:
        raise unsupported_error(f"the {kind.__name__} decides by a vote between pairs of classes")
    if kind in _PERCEPTRONS:
        weights = (weight.T for weight in estimator.coefs_)
        *hidden, last = map(transition, weights, estimator.intercepts_)
        nonlinearity = {"logistic": "sigmoid"}.get(estimator.activation, estimator.activation)
    elif kind.__module__.startswith(_LINEAR) and hasattr(estimator, "coef_"):
        intercept = getattr(estimator, "intercept_", 0.0)  # the link's check would show a wrong 0
        hidden, last, nonlinearity = [], transition(estimator.coef_, intercept), None
    else:
        raise unsupported_error(
            f"the model is a {kind.__name__}, and glassfold takes linear models, multi-layer "
            "perceptrons and trees"
        )
    if base.is_classifier(estimator) and len(last) == 1:
        last = np.vstack([np.zeros_like(last), last])
    return chain(*(layer(each, nonlinearity) for each in hidden), layer(last))


def convert_last_step(steps: list[Any], last: Any) -> tuple[NetworkMember, Link]:
    """Convert an estimator, and find from its predictions which link it applies to its sums.

    Some regressors predict the exponential of a weighted sum. One-versus-rest classifiers apply a
    sigmoid to each class's score, and then scale the results to add up to 1.
    """
    member = NetworkMember(steps, body := _convert_last_step(last), type(last) not in _PERCEPTRONS)
    random, is_classifier = np.random.default_rng(0), base.is_classifier(last)
    xs = random.normal(size=(_TRIAL_ROWS, last.n_features_in_))
    if member.is_linear:  # where the sums are small, so that no link is saturated
        matrix = np.asarray(body.transition)
        sums = random.normal(size=(_TRIAL_ROWS, len(matrix))) - matrix[None, :, -1]
        xs = sums @ np.linalg.pinv(matrix[:, :-1]).T
    links = (
        [Link("logits"), Link("one-versus-all")]
        if is_classifier
        else [Link("identity"), Link("exp")]
    )
    for link in links:
        ours = in_source_terms(last, with_link(body, link).batch(xs), is_classifier)
        try:
            Agreement.of("scikit-learn", ours, run_estimator(last, xs))
        except GlassfoldError:
            continue
        return member, link
    raise unsupported_error(
        f"the predictions of its {type(last).__name__} do not follow from its weights"
    )


def with_link(net: Network, link: Link) -> Network:
    layers = link.layers(net.cod.size)  # type: ignore[union-attr]
    return net if layers is None else net >> layers
