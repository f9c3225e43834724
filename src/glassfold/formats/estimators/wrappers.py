"""Takes an estimator apart into pipelines, and the layers that its wrappers put after them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn import base, calibration, compose, exceptions, model_selection, pipeline, preprocessing
from sklearn.utils.validation import check_is_fitted

from glassfold.core.wiring import Wire
from glassfold.errors import GlassfoldError
from glassfold.formats.estimators.last_steps import NetworkMember, convert_last_step
from glassfold.formats.estimators.steps import inverse_layers
from glassfold.formats.estimators.trees import ForestMember
from glassfold.formats.estimators.uses import unsupported_error
from glassfold.formats.forests import is_forest
from glassfold.formats.forests.imported import Link
from glassfold.layers.activations import activation, softmax
from glassfold.layers.dense import layer
from glassfold.layers.shapes import concat, reduce

# From some steps, and the name or place of one of their outputs, to its values in the user's table.
Outputs: TypeAlias = Callable[[list[Any], int | str], pd.Series]
_TINY = 1e-12  # as in scikit-learn, to keep a logarithm finite


class Decision(NamedTuple):
    """The class that is predicted where its probability is at least `threshold`."""

    positive: int
    threshold: float


class Assembly(NamedTuple):
    """Some pipelines, and how their raw outputs become a prediction: by `combine`, then `link`."""

    members: list[NetworkMember | ForestMember]
    link: Link
    combine: Callable[[Sequence[Wire]], Wire] | None = None  # None for one member as it is
    decision: Decision | None = None

    def raw(self, outputs: Sequence[Wire]) -> Wire:
        return outputs[0] if self.combine is None else self.combine(outputs)

    def prediction(self, outputs: Sequence[Wire]) -> Wire:
        layers = self.link.layers((raw := self.raw(outputs)).shape[0])
        return raw if layers is None else layers(raw)


def unwrapped(estimator: Any) -> Any:
    """Return the estimator that a search chose, or that a `FrozenEstimator` holds.

    A `Scorecard` of optbinning becomes the pipeline that it amounts to.
    """
    if type(estimator).__name__ == "Scorecard" and getattr(estimator, "_is_fitted", False):
        bins = preprocessing.FunctionTransformer(_scorecard_bins, kw_args={"card": estimator})
        return pipeline.make_pipeline(bins, estimator.estimator_)
    if type(estimator).__name__ == "FrozenEstimator":
        return unwrapped(estimator.estimator)
    return (
        unwrapped(estimator.best_estimator_) if hasattr(estimator, "best_estimator_") else estimator
    )


def _scorecard_bins(table: pd.DataFrame, card: Any) -> Any:
    return card._transform(table, None, card._metric_special, card._metric_missing)


def take_apart(estimator: Any, steps: list[Any], outputs: Outputs | None) -> Assembly:
    """Take apart an estimator that comes after `steps`."""
    estimator = unwrapped(estimator)
    kind = type(estimator)
    if isinstance(estimator, pipeline.Pipeline):
        before = [step for _, step in estimator.steps[:-1] if not hasattr(step, "fit_resample")]
        return take_apart(estimator[-1], steps + before, outputs)
    if is_forest(estimator):
        member = ForestMember.of(steps, estimator, outputs and (lambda key: outputs(steps, key)))
        threshold = member.forest.threshold
        return Assembly(
            [member], member.forest.link, None, Decision(1, threshold) if threshold else None
        )
    if not isinstance(estimator, base.BaseEstimator):
        raise GlassfoldError(
            f"The model to import must be an estimator of scikit-learn, not {kind.__name__}."
        )
    try:
        check_is_fitted(estimator)
    except exceptions.NotFittedError:
        raise GlassfoldError(
            "This estimator is not fitted yet: call its `fit` method before importing it."
        ) from None
    if kind is calibration.CalibratedClassifierCV:
        return _calibrated(estimator, steps, outputs)
    if kind is compose.TransformedTargetRegressor:
        return _transformed(estimator, take_apart(estimator.regressor_, steps, outputs))
    if kind in (
        model_selection.FixedThresholdClassifier,
        model_selection.TunedThresholdClassifierCV,
    ):
        inner = getattr(estimator, "estimator_", estimator.estimator)
        return _thresholded(estimator, inner, take_apart(inner, steps, outputs))
    network, link = convert_last_step(steps, estimator)
    return Assembly([network], link)


def _transformed(estimator: Any, inner: Assembly) -> Assembly:
    step = estimator.transformer_
    try:
        undo = inverse_layers(step, np.asarray(step.transform(np.array([[0.5]]))))
    except ValueError as error:
        raise unsupported_error(f"its target's transformer cannot be measured: {error}") from None
    return Assembly(inner.members, Link("identity"), lambda ys: undo(inner.prediction(ys)))


def _thresholded(estimator: Any, inner: Any, assembly: Assembly) -> Assembly:
    is_tuned = hasattr(estimator, "best_threshold_")
    label = estimator._curve_scorer._get_pos_label() if is_tuned else estimator.pos_label
    positive = 1 if label is None else estimator.classes_.tolist().index(label)
    is_score = estimator.response_method == "decision_function" or not hasattr(
        inner, "predict_proba"
    )
    threshold = estimator.best_threshold_ if is_tuned else estimator.threshold
    if isinstance(threshold, str):
        threshold = 0.5
    elif is_score:
        threshold = expit(assembly.link.scale * threshold)
    if not 0 < threshold < 1:
        raise unsupported_error(
            f"its threshold is a probability of {threshold:g}, and must lie between 0 and 1"
        )
    return assembly._replace(decision=Decision(positive, float(threshold)))


def _calibrated(estimator: Any, steps: list[Any], outputs: Outputs | None) -> Assembly:
    folds, is_pair = estimator.calibrated_classifiers_, len(estimator.classes_) == 2
    if any(len(fold.estimator.classes_) != len(estimator.classes_) for fold in folds):
        raise unsupported_error("a fold of its calibration lacks one of the classes")
    inners = [take_apart(fold.estimator, steps, outputs) for fold in folds]
    ends = np.cumsum([0, *(len(inner.members) for inner in inners)])
    gives_logits = estimator.method == "temperature" or (estimator.method == "sigmoid" and is_pair)

    def combine(ys: Sequence[Wire]) -> Wire:
        parts = zip(folds, inners, ends, ends[1:], strict=False)
        results = [_calibrate(fold, inner, ys[start:stop]) for fold, inner, start, stop in parts]
        if gives_logits and len(folds) == 1:  # so that it stays affine, which proofs follow best
            return results[0]
        if gives_logits:
            results = [(activation("sigmoid") if is_pair else softmax())(y) for y in results]
        return sum(results[1:], results[0]) / len(folds)

    link = Link("logits" if gives_logits and len(folds) == 1 else "probabilities")
    return Assembly([member for inner in inners for member in inner.members], link, combine)


def _calibrate(fold: Any, inner: Assembly, ys: Sequence[Wire]) -> Wire:
    """Return one fold's calibrated logits or probabilities. Of two classes, only the second's."""
    calibrators, is_pair = fold.calibrators, len(fold.classes) == 2
    has_scores = hasattr(fold.estimator, "decision_function")
    scores = inner.raw(ys)[-1:] if is_pair else inner.raw(ys)
    if not has_scores and inner.link.name == "one-versus-all" and not is_pair:
        scores = softmax()(inner.prediction(ys))
    elif not has_scores and inner.link.name != "probabilities":
        scores = (activation("sigmoid") if is_pair else softmax())(scores * inner.link.scale)
    if fold.method == "temperature":
        beta, log = float(calibrators[0].beta_), activation("log")
        if has_scores:
            return scores * (beta * (1 + is_pair))
        logs = log(scores + _TINY)
        return (logs - log(1 + _TINY - scores) if is_pair else logs) * beta
    if fold.method == "sigmoid":
        slopes, shifts = np.array([(each.a_, each.b_) for each in calibrators], float).T
        if is_pair:
            return scores * -slopes - shifts
        chances = activation("sigmoid")(scores * -slopes - shifts)
    else:
        chances = concat(tuple(_isotonic(c, scores[[i]]) for i, c in enumerate(calibrators)))
    return chances if is_pair else (chances + _TINY) / reduce("sum")(chances + _TINY)


def _isotonic(calibrator: Any, score: Wire) -> Wire:
    xs, ys = (np.asarray(a, float) for a in (calibrator.X_thresholds_, calibrator.y_thresholds_))
    if not len(rising := np.flatnonzero(np.diff(ys))):
        return score * 0.0 + ys[0]
    ramps = activation("ramp")((score[[0] * len(rising)] - xs[rising]) / np.diff(xs)[rising])
    return layer([[*np.diff(ys)[rising], ys[0]]])(ramps)
