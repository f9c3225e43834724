"""Reads XGBoost's models, from the document that it saves as JSON or UBJSON."""

import importlib
import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from glassfold.errors import GlassfoldError
from glassfold.flat_graph.forests.trees import DecisionTree
from glassfold.formats.forests import ubjson
from glassfold.formats.forests.cuts import Categories, run_cuts, single_cuts, with_missing_run
from glassfold.formats.forests.imported import (
    Columns,
    ImportedForest,
    Link,
    Seen,
    check_counts,
    forest_of,
    frame_of,
    seen_in,
    unsupported,
    unsupported_objective,
)
from glassfold.formats.forests.library_file import LibraryFile, if_installed
from glassfold.ndarrays import Floats, Ints

_LINKS = {
    Link("identity"): "reg:squarederror reg:linear reg:squaredlogerror reg:pseudohubererror "
    "reg:absoluteerror reg:quantileerror",
    Link("exp"): "count:poisson reg:gamma reg:tweedie survival:aft",
    Link("sigmoid"): "reg:logistic",
    Link("logits"): "binary:logistic binary:logitraw multi:softprob multi:softmax",
}


def read_file(raw: bytes, seen: Seen) -> ImportedForest:
    is_binary = raw[:1] == b"{" and raw[1:2] in b"LlIiU"
    raw = raw if is_binary else raw.decode(json.detect_encoding(raw)).strip().encode()
    document = ubjson.loads(raw) if is_binary else json.loads(raw)
    learner, version = document["learner"], [*map(int, document.get("version", ())[:2])]
    wrapper = json.loads(learner.get("attributes", {}).get("scikit_learn", "{}"))
    role, missing = wrapper.get("_estimator_type", "" if wrapper else None), wrapper.get("missing")
    forest = _read(document, raw, seen, role, np.nan if missing is None else float(missing))
    # An older XGBoost may load a newer file, and predict something else.
    opening = (
        f"if [*map(int, xgboost.__version__.split('.')[:2])] < {version}: sys.exit(1)\n"
        "xgboost.Booster(model_file=bytearray(path.read_bytes()))"
    )
    return replace(forest, file=LibraryFile("xgboost", raw, opening))


def read_fitted(model: Any, seen: Seen) -> ImportedForest:
    booster, role, missing = model, None, np.nan
    if hasattr(model, "get_booster"):
        booster, missing = model.get_booster(), float(model.missing)
        role = "classifier" if hasattr(model, "predict_proba") else "regressor"
    raw = bytes(booster.save_raw("ubj"))
    return _read(ubjson.loads(raw), raw, seen, role, missing)


def _read(
    document: Any, raw: bytes, seen: Seen, role: str | None, missing: float
) -> ImportedForest:
    """Read a model. It has a `role` if it comes from one of the classes for scikit-learn, which
    stop at the best round. A `Booster` predicts with all of its rounds."""
    learner = document["learner"]
    booster, sizes = learner["gradient_booster"], learner["learner_model_param"]
    if booster["name"] == "gblinear":
        raise unsupported("XGBoost's gblinear, which has no trees", "Fit a linear model instead.")
    model, count = booster.get("gbtree", booster)["model"], int(sizes["num_feature"])
    outputs = max(int(sizes["num_class"]), int(sizes.get("num_target", 1)))
    check_counts(count, outputs)
    objective, names = learner["objective"]["name"], tuple(learner.get("feature_names", ())) or None
    link, bias = _link(objective, role, outputs), _bias(objective, sizes["base_score"], outputs)
    if objective == "reg:quantileerror" and outputs > 1 and [*document["version"]] >= [3, 3]:
        raise unsupported(
            "several quantiles from this version of XGBoost, which sorts them after its trees",
            "Fit one model for each quantile.",
        )
    stored, rounds = model["trees"], 0
    if len(stored) != int(model["gbtree_model_param"]["num_trees"]):
        raise ValueError("some of its trees are missing")
    weights = np.array(booster.get("weight_drop", model.get("weight_drop", [1] * len(stored))), "f")
    parts = [*zip(stored, model["tree_info"], weights.tolist(), strict=True)]
    if role is not None and "best_iteration" in learner["attributes"]:
        rounds = int(learner["attributes"]["best_iteration"]) + 1
        step = outputs * int(model["gbtree_model_param"].get("num_parallel_tree", 1))
        parts = parts[: model.get("iteration_indptr", range(0, len(parts) + 1, step))[rounds]]
    types = [kind == "c" for kind in learner.get("feature_types", ())]
    categories = {
        feature: Categories.of(_category_names(column, seen, feature, names))
        for feature, column in enumerate(model.get("cats", {}).get("enc", ()))
        if len(column["values"])
    }
    trees = [
        _tree(tree, int(output), weight, categories, missing) for tree, output, weight in parts
    ]

    def run(columns: Columns) -> Floats:
        xgboost = importlib.import_module("xgboost")
        is_margin = objective in ("binary:logitraw", "multi:softmax")
        rows = frame_of(columns, categories, names)
        data = xgboost.DMatrix(
            rows if categories else rows.to_numpy(),
            missing=missing,
            feature_names=names and [*names],
            feature_types=learner.get("feature_types") or None,
            enable_categorical=True,
        )
        source = xgboost.Booster(model_file=bytearray(raw))
        ys = source.predict(data, output_margin=is_margin, iteration_range=(0, rounds)).reshape(
            len(rows), -1
        )
        if is_margin and link.name == "logits":
            ys = softmax(ys, 1) if outputs > 1 else expit(ys)
        return link.in_full(ys)

    return ImportedForest(
        "XGBoost",
        forest_of(count, trees, bias, link, sums_in_single=True),
        link,
        names=names,
        categories=categories,
        unnamed=frozenset(np.flatnonzero(types).tolist()) - {*categories},
        runner=if_installed("xgboost", run),
    )


def _link(objective: str, role: str | None, outputs: int) -> Link:
    link = next((link for link, names in _LINKS.items() if objective in names.split()), None)
    if link is None:
        raise unsupported_objective("XGBoost", objective)
    if objective.startswith("multi:") or link.name not in ("sigmoid", "logits"):
        if role == "classifier" and link.name != "logits":
            raise unsupported_objective("XGBoost", f"{objective} in a classifier")
        return link
    if outputs > 1 or role == "regressor":  # each output is a probability of its own
        return Link("identity" if objective == "binary:logitraw" else "sigmoid")
    return Link("logits") if role == "classifier" else link


def _bias(objective: str, base_score: str, outputs: int) -> Floats:
    """Return the raw outputs before any tree. XGBoost stores most as predictions."""
    base = np.broadcast_to(np.array(base_score.strip("[]").split(","), np.float32), outputs)
    with np.errstate(all="ignore"):
        if objective in ("reg:logistic", "binary:logistic"):
            return -np.log(1 / base.clip(1e-6, 1 - 1e-6) - 1)
        return np.log(base) if objective in _LINKS[Link("exp")].split() else base


def _category_names(column: Any, seen: Seen, feature: int, names: Any) -> Sequence[Any]:
    if "offsets" not in column:
        return np.asarray(column["values"]).tolist()
    raw, ends = np.asarray(column["values"]).astype(np.uint8).tobytes(), [*column["offsets"]]
    spans = [*pairwise(ends)]
    by_bytes = [raw[start:end].decode(errors="replace") for start, end in spans]
    if raw.isascii():
        return by_bytes
    # From pandas, XGBoost counts characters but keeps that many bytes, and so loses the last names.
    given, text = {*map(str, seen_in(seen, feature, names) or ())}, raw.decode(errors="ignore")
    if given >= {*by_bytes}:
        return by_bytes
    kept = [text[start:end] for start, end in spans if end <= len(text)]
    whole = kept + sorted(given - {*kept})
    if len(whole) > len(spans) and kept:  # some are new, and cannot have come later in order
        whole = kept + [name for name in whole[len(kept) :] if name > kept[-1]]
    is_in_order = len(spans) - len(kept) == 1 or whole == sorted(whole)
    fits = [*map(len, whole)] == np.diff(ends).tolist() and "".join(whole).encode().startswith(raw)
    if not (is_in_order and fits):
        raise GlassfoldError(
            f"XGBoost cut short the categories of {names[feature] if names else feature!r}, "
            "because some are not in ASCII. Import the model with data that has just the "
            "categories that it was trained on, or give those as `categories` to gf.from_forest."
        )
    return whole


def _tree(
    tree: Any, output: int, weight: float, categories: dict[int, Categories], missing: float
) -> DecisionTree:
    left, right, features = (
        np.asarray(tree[key], int) for key in ("left_children", "right_children", "split_indices")
    )
    values = conditions = np.asarray(tree["split_conditions"], np.float32)
    if (width := int(tree["tree_param"].get("size_leaf_vector", 1))) > 1:
        values = np.asarray(tree.get("leaf_weights", tree["base_weights"]), "f").reshape(-1, width)
        if "leaf_weights" in tree:  # a leaf's right child is then its place among those
            values = values[np.where(left < 0, right, 0)]
    cuts, missing_left = (
        single_cuts(conditions, strict=True),
        np.asarray(tree["default_left"], bool),
    )
    sets, codes = {}, np.asarray(tree.get("categories", ()), int)
    places = (map(int, tree.get(f"categories_{key}", ())) for key in ("nodes", "segments", "sizes"))
    for node, start, size in zip(*places, strict=True):
        known = categories.get(features[node])
        sets[node] = _set_cuts(codes[start : start + size], known, missing_left[node])
    if not np.isnan(missing):
        run = (
            single_cuts([np.float32(missing)], strict=True)[0],
            single_cuts([np.float32(missing)])[0],
        )
        for node in np.flatnonzero((left >= 0) & ~np.isin(features, [*categories])).tolist():
            sets[node] = with_missing_run(sets.get(node, [cuts[node]]), run, missing_left[node])
    leaves = values.astype(float) * weight
    return DecisionTree(left, right, features, cuts, missing_left, leaves, output, sets)


def _set_cuts(codes: Ints, known: Categories | None, missing_left: bool) -> Floats:
    """Return the cuts of a split that sends these codes right. XGBoost rounds a code down."""
    if known is None:
        return run_cuts(*single_cuts([np.sort(codes), np.sort(codes) + 1], strict=True))
    goes_left = np.ones(len(known.values), bool)
    goes_left[codes] = False
    return known.cuts(goes_left, missing_left)
