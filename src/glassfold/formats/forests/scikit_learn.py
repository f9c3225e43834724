"""Reads scikit-learn's trees, its forests of them, and its kinds of boosting."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn import base, dummy, ensemble, tree, utils

from glassfold.flat_graph.forests.trees import DecisionTree
from glassfold.formats.forests.cuts import Categories, is_blank, single_cuts
from glassfold.formats.forests.imported import (
    Columns,
    ImportedForest,
    Link,
    Seen,
    forest_of,
    unsupported,
)
from glassfold.ndarrays import Floats

_TREES = tree.DecisionTreeClassifier, tree.DecisionTreeRegressor  # and so the extra trees
_BAGS = ensemble.BaggingClassifier, ensemble.BaggingRegressor
_BOOSTED = ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor
_BINNED = ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor
_LINKS = {
    "IdentityLink": Link("identity"),
    "LogLink": Link("exp"),
    "LogitLink": Link("logits"),
    "HalfLogitLink": Link("logits", 2),
    "MultinomialLogit": Link("logits"),
}
_Parts = tuple[list[DecisionTree], Any, Link]  # the trees, the bias and the link


def read_fitted(estimator: Any, seen: Seen) -> ImportedForest:
    is_classifier, count = base.is_classifier(estimator), estimator.n_features_in_
    if is_classifier and getattr(estimator, "n_outputs_", 1) > 1:
        raise unsupported("a classifier of several targets", "Fit one model for each target.")
    if is_classifier and len(estimator.classes_) < 2:
        raise unsupported("a classifier of one class", "Fit it on rows of at least two.")
    categories: dict[int, Categories] = {}
    if isinstance(estimator, _BINNED):
        trees, bias, link = _binned(estimator, categories)
    elif isinstance(estimator, _BOOSTED):
        trees, bias, link = _boosted(estimator)
    elif isinstance(estimator, ensemble.AdaBoostClassifier | ensemble.AdaBoostRegressor):
        trees, bias, link = _voting(estimator)
    else:
        trees, bias, link = _averaged(estimator)
    names = getattr(estimator, "feature_names_in_", None)

    def run(columns: Columns) -> Floats:
        table: Any = np.empty((len(columns[0]), count), object if categories else float)
        for i, column in enumerate(columns):
            blank = None if i in categories and None in categories[i].values else np.nan
            table[:, i] = [blank if is_blank(v) else v for v in column]
        if names is not None:
            import pandas as pd

            words = {i for i, known in categories.items() if not known.are_numbers}
            types = {name: object if i in words else float for i, name in enumerate(names)}
            table = pd.DataFrame(table, columns=names, dtype=object).astype(types)
        with warnings.catch_warnings(action="ignore"):
            predict = estimator.predict_proba if is_classifier else estimator.predict
            return predict(table).reshape(len(table), -1)

    return ImportedForest(
        "scikit-learn",
        forest_of(count, trees, bias, link),
        link,
        classes=tuple(estimator.classes_.tolist()) if is_classifier else None,
        names=None if names is None else tuple(map(str, names)),
        categories=categories,
        runner=run,
        refuses_blank=frozenset(
            range(count * (not utils.get_tags(estimator).input_tags.allow_nan))
        ),
    )


def _tree(member: Any, values: Floats, output: int = 0, features: Any = None) -> DecisionTree:
    nodes = member.tree_
    return DecisionTree(
        nodes.children_left,
        nodes.children_right,
        nodes.feature if features is None else features[nodes.feature.clip(0)],
        single_cuts(nodes.threshold),
        nodes.missing_go_to_left,
        values,
        output,
    )


def _members(estimator: Any) -> Sequence[Any]:
    members = getattr(estimator, "estimators_", [estimator])
    if not isinstance(members[0], _TREES):
        what = f"a {type(estimator).__name__} of {type(members[0]).__name__}s"
        raise unsupported(what, "Its members must be decision trees.")
    return members


def _averaged(estimator: Any) -> _Parts:
    """Read one tree, or the mean of several."""
    members, trees, is_bag = _members(estimator), [], isinstance(estimator, _BAGS)
    for i, member in enumerate(members):
        values = member.tree_.value.reshape(member.tree_.node_count, -1)
        if base.is_classifier(estimator):
            shares = np.zeros((len(values), len(estimator.classes_)))
            shares[:, member.classes_ if is_bag else slice(None)] = values  # a bag may lack a class
            values = shares[:, 1:] if shares.shape[1] == 2 else shares
        features = estimator.estimators_features_[i] if is_bag else None
        trees.append(_tree(member, values / len(members), features=features))
    link = Link("probabilities" if base.is_classifier(estimator) else "identity")
    return trees, np.zeros(trees[0].values.shape[1]), link


def _voting(estimator: Any) -> _Parts:
    """Read AdaBoost, in which each tree votes for one class and against the others."""
    if not base.is_classifier(estimator):
        raise unsupported(
            "an AdaBoostRegressor, which takes a median of its trees and not a sum",
            "Fit a HistGradientBoostingRegressor instead.",
        )
    count, trees = len(estimator.classes_), []
    weights = estimator.estimator_weights_ / estimator.estimator_weights_.sum()
    for member, weight in zip(_members(estimator), weights, strict=False):
        is_voted = member.tree_.value[:, 0].argmax(1)[:, None] == np.arange(count)[None]
        votes = np.where(is_voted, weight, -weight / (count - 1))
        trees.append(_tree(member, 2 * votes[:, 1:] if count == 2 else votes))
    return trees, np.zeros(trees[0].values.shape[1]), Link("logits", 1 / (count - 1))


def _boosted(estimator: Any) -> _Parts:
    start = estimator.init_
    is_constant = isinstance(start, dummy.DummyClassifier | dummy.DummyRegressor | str)
    if not is_constant or getattr(start, "strategy", "") == "stratified":
        what = f"boosting that starts from a {type(start).__name__}"
        raise unsupported(what, "Fit it without `init`.")
    trees = [
        _tree(member, member.tree_.value[:, 0] * estimator.learning_rate, output)
        for (_, output), member in np.ndenumerate(estimator.estimators_)
    ]
    bias = estimator._raw_predict_init(np.zeros((1, estimator.n_features_in_), np.float32))
    return trees, bias, _LINKS[type(estimator._loss.link).__name__]


def _binned(estimator: Any, categories: dict[int, Categories]) -> _Parts:
    """Read histogram boosting, and add its categorical features to `categories`."""
    order = np.arange(estimator.n_features_in_)
    if estimator.is_categorical_ is not None:  # its encoder moves those to the front
        order = np.argsort(~estimator.is_categorical_, kind="stable")
        encoder = estimator._preprocessor.named_transformers_["encoder"]
        for feature, values in zip(order.tolist(), encoder.categories_, strict=False):
            categories[feature] = Categories.of(v for v in values if v is None or not is_blank(v))

    def convert(predictor: Any, output: int) -> DecisionTree:
        nodes, sets = predictor.nodes, {}
        features, missing_left = order[nodes["feature_idx"]], nodes["missing_go_to_left"] > 0
        for node in np.flatnonzero(nodes["is_categorical"]).tolist():
            known, words = categories[features[node]], predictor.raw_left_cat_bitsets
            bits = words[nodes["bitset_idx"][node]].astype("<u4").view(np.uint8)
            goes_left = np.unpackbits(bits, count=len(known.values), bitorder="little") > 0
            sets[node] = known.cuts(goes_left, missing_left[node])
            if None in known.values:  # which its encoder takes for one more category
                missing_left[node] = goes_left[known.values.index(None)]
        left, right = np.where(nodes["is_leaf"], -1, nodes["left"].astype(int)), nodes["right"]
        cuts = nodes["num_threshold"]
        return DecisionTree(left, right, features, cuts, missing_left, nodes["value"], output, sets)

    trees = [convert(each, k) for step in estimator._predictors for k, each in enumerate(step)]
    return trees, estimator._baseline_prediction, _LINKS[type(estimator._loss.link).__name__]


def trees_of(fitted: Any) -> tuple[list[DecisionTree], float]:
    """Return the trees and the bias of one regression tree, or of histogram boosting that has one
    output and no categorical feature."""
    if isinstance(fitted, _TREES):
        return [_tree(fitted, fitted.tree_.value[:, 0, 0])], 0.0
    trees, bias, _ = _binned(fitted, {})
    return trees, bias.item()
