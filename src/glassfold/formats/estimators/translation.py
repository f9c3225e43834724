"""Converts a scikit-learn estimator into its preprocessing and a network for its last step."""

import warnings
from dataclasses import dataclass, replace
from typing import Any, final

import numpy as np
from scipy.special import expit, softmax
from sklearn import base, exceptions, neural_network, pipeline
from sklearn.utils.validation import check_is_fitted

from glassfold.core.combinators import chain
from glassfold.core.primitives.affine import Impute
from glassfold.core.term import Network, Term
from glassfold.core.types import Array, Token
from glassfold.core.values import Fixed
from glassfold.core.wiring import Wire, graph
from glassfold.errors import GlassfoldError
from glassfold.formats.agreement import Agreement
from glassfold.formats.estimators.preparation import Preparation, unsupported_error
from glassfold.formats.shares import ColumnEffect, lookup, sum_columns
from glassfold.layers.activations import activation, relu
from glassfold.layers.dense import layer
from glassfold.layers.shapes import concat
from glassfold.ndarrays import Floats

_PERCEPTRONS = neural_network.MLPClassifier, neural_network.MLPRegressor
_LINEAR = "sklearn.linear_model.", "sklearn.svm.", "sklearn.discriminant_analysis"
_TRIAL_ROWS = 32


@final
@dataclass(frozen=True)
class ConvertedEstimator:
    """An estimator, with its preprocessing and the network that stands for its last step."""

    estimator: Any
    preparation: Preparation
    body: Network

    @property
    def has_probabilities(self) -> bool:
        return hasattr(self.estimator, "predict_proba")

    def run_source(self, table: Any) -> Floats:
        """Return what the estimator itself gives: its probabilities, scores or predictions."""
        if self.has_probabilities:
            return self.estimator.predict_proba(table)
        if base.is_classifier(self.estimator):
            return self.estimator.decision_function(table).reshape(len(table), -1)
        return self.estimator.predict(table).reshape(len(table), -1)

    def in_source_terms(self, ys: Any) -> Floats:
        """Convert the network's outputs to the estimator's form, such as probabilities."""
        ys, last = np.asarray(ys, float), _last_step(self.estimator)
        if self.has_probabilities:
            is_many = getattr(last, "out_activation_", "") == "logistic" and last.n_outputs_ > 1
            return expit(ys) if is_many else softmax(ys, 1)
        return ys[:, 1:] if base.is_classifier(self.estimator) and ys.shape[1] == 2 else ys

    def compare(self, ys: Any, table: Any) -> Agreement:
        """Compare a network's outputs `ys` for a table of made-up rows with the estimator's."""
        with warnings.catch_warnings(action="ignore"):
            expected = self.run_source(table)
        return Agreement.of("scikit-learn", self.in_source_terms(ys), expected, "made-up rows")

    def network(self) -> Network:
        """Return the whole network, preprocessing included, after checking it on made-up rows."""
        preparation, shares = self.preparation, self.preparation.shares
        net = self.body if preparation.steps is None else _first_layer(preparation) >> self.body
        random, columns = np.random.default_rng(0), list[Any]()
        for share in shares:
            if share.slope is None:
                columns.append(random.integers(len(share.categories), size=_TRIAL_ROWS))
                continue
            # About where the pipeline's result is 0, and as far from there as it takes to be 1.
            size = share.slope @ share.slope or 1
            middle = -(share.slope @ preparation.constant) / size
            columns.append(middle + random.normal(size=_TRIAL_ROWS) / np.sqrt(size))
        pairs = [*zip(shares, columns, strict=True)]
        values = [
            [s.categories[i] for i in column] if s.categories else column for s, column in pairs
        ]
        numbers = [
            column for share, column in zip(shares, values, strict=True) if not _is_text(share)
        ]
        tokens = [column for share, column in pairs if _is_text(share)]
        xs = (*[np.array(numbers, float).T] * bool(numbers), *tokens)
        self.compare(net.batch(xs if tokens else xs[0]), preparation.table(values))
        return net


def _last_step(estimator: Any) -> Any:
    return _last_step(estimator[-1]) if isinstance(estimator, pipeline.Pipeline) else estimator


def convert_estimator(estimator: Any) -> ConvertedEstimator:
    """Convert a fitted scikit-learn estimator to networks, or raise an error that says why not."""
    estimator = getattr(estimator, "best_estimator_", estimator)
    if not isinstance(estimator, base.BaseEstimator):
        raise GlassfoldError(
            "The model to import must be an estimator of scikit-learn, not "
            f"{type(estimator).__name__}."
        )
    try:
        check_is_fitted(estimator)
    except exceptions.NotFittedError:
        raise GlassfoldError(
            "This estimator is not fitted yet: call its `fit` method before importing it."
        ) from None
    steps, last = list[Any](), estimator
    while isinstance(last, pipeline.Pipeline):
        steps, last = steps + [step for _, step in last.steps[:-1]], last[-1]
    body = _convert_last_step(last)
    first = next(step for step in [*steps, last] if step not in (None, "passthrough"))
    names = [*map(str, first.feature_names_in_)] if hasattr(first, "feature_names_in_") else None
    before = pipeline.Pipeline([*((f"step{i}", s) for i, s in enumerate(steps))]) if steps else None
    converted = ConvertedEstimator(
        estimator, Preparation(before, names, first.n_features_in_), body
    )
    return _add_link(converted, last)


def _transition(weight: Any, bias: Any) -> Floats:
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
        *hidden, last = map(_transition, weights, estimator.intercepts_)
        nonlinearity = {"logistic": "sigmoid"}.get(estimator.activation, estimator.activation)
    elif kind.__module__.startswith(_LINEAR) and hasattr(estimator, "coef_"):
        intercept = getattr(estimator, "intercept_", 0.0)  # the link's check would show a wrong 0
        hidden, last, nonlinearity = [], _transition(estimator.coef_, intercept), None
    else:
        raise unsupported_error(f"the model is a {kind.__name__}")
    if base.is_classifier(estimator) and len(last) == 1:
        last = np.vstack([np.zeros_like(last), last])
    return chain(*(layer(each, nonlinearity) for each in hidden), layer(last))


def _add_link(converted: ConvertedEstimator, last: Any) -> ConvertedEstimator:
    """Append the estimator's inverse link function, if its predictions show that it has one.

    Some regressors predict the exponential of a weighted sum. One-versus-rest classifiers apply a
    sigmoid to each class's score, and then scale the results to add up to 1.
    """
    random, bare = np.random.default_rng(0), replace(converted, estimator=last)
    xs = random.normal(size=(_TRIAL_ROWS, last.n_features_in_))
    if type(last) not in _PERCEPTRONS:  # where the sums are small, so that no link is saturated
        transition = np.asarray(converted.body.transition)
        sums = random.normal(size=(_TRIAL_ROWS, len(transition))) - transition[None, :, -1]
        xs = sums @ np.linalg.pinv(transition[:, :-1]).T
    link: Term = activation("exp")
    if base.is_classifier(last):
        link = graph(lambda logits: -activation("softplus")(-logits))
    for body in (converted.body, (converted.body >> link).init()):
        try:
            bare.compare(body.batch(xs), xs)
        except GlassfoldError:
            continue
        return replace(converted, body=body)
    raise unsupported_error(
        f"the predictions of its {type(last).__name__} do not follow from its weights"
    )


def _is_text(share: ColumnEffect) -> bool:
    return any(isinstance(value, str) for value in share.categories)


def _first_layer(preparation: Preparation) -> Network:
    zeros = np.zeros_like(preparation.constant)
    numbers = [share for share in preparation.shares if not _is_text(share)]
    parts = [_numeric_layer(numbers)] if numbers else []
    for share in filter(_is_text, preparation.shares):
        others = (zeros if row is None else row for row in (share.blank, share.unseen))
        parts.append(lookup(np.vstack([share.rows, *others])))  # type: ignore[list-item]
    doms = tuple(part.dom for part in parts)
    has_tokens = any(isinstance(dom, Token) for dom in doms)
    return sum_columns(parts, preparation.constant, doms if has_tokens else doms[0])


def _numeric_layer(shares: list[ColumnEffect]) -> Network:
    """Return the pipeline's preprocessing as a dense layer, for a table of numbers only.

    The layer reads the numbers, an indicator for each blank, and an indicator for each category.
    """
    dom = Array(len(shares))
    takes_blank = np.array([share.blank is not None for share in shares])
    as_zero, as_one = (Impute(dom, Fixed(np.where(takes_blank, n, np.nan))) for n in (0.0, 1.0))

    def numbers(given: Wire) -> Wire:
        x = as_zero(given) if takes_blank.any() else given
        plain = [i for i, share in enumerate(shares) if share.slope is not None]
        terms: list[tuple[Wire, Any]] = []
        terms += [(x[plain], [shares[i].slope for i in plain])] if plain else []
        if takes_blank.any():
            is_blank, blanks = as_one(given * 0.0), np.flatnonzero(takes_blank)
            terms.append(
                (is_blank[blanks], [_subtract_unseen(shares[i], shares[i].blank) for i in blanks])
            )
        for i, share in enumerate(shares):
            if share.categories:
                values = np.array(share.categories, float)
                width = np.diff(np.sort(values)).min(initial=1) / 1024
                is_each = relu(1 - activation("abs")(x[[i] * len(values)] - values) / width)
                is_each = relu(is_each - is_blank[[i]]) if takes_blank[i] else is_each
                terms.append((is_each, _subtract_unseen(share, share.rows)))
        unseen = sum(share.unseen for share in shares if share.unseen is not None)
        weight = np.vstack([rows for _, rows in terms]).T
        return layer(_transition(weight, unseen))(concat(tuple(wire for wire, _ in terms)))

    return graph(numbers).init(dom)


def _subtract_unseen(share: ColumnEffect, rows: Any) -> Floats:
    """Return the categories' vectors, `rows`, less the vector of an unseen category.

    An unseen category sets no indicator, so its vector is part of the layer's bias.
    """
    return rows if share.unseen is None else rows - share.unseen
