"""Reads LightGBM's models, from the text that it saves."""

import importlib
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from glassfold.errors import GlassfoldError
from glassfold.flat_graph.forests.trees import DecisionTree
from glassfold.formats.forests.cuts import Categories, run_cuts, with_missing_run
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
from glassfold.ndarrays import Floats

_LINKS = {
    Link("identity"): "regression regression_l1 huber fair quantile mape custom",
    Link("exp"): "poisson gamma tweedie",
    Link("sigmoid"): "cross_entropy",
    Link("softplus"): "cross_entropy_lambda",
    Link("logits"): "binary multiclass",
    Link("one-versus-all"): "multiclassova",
}
_TINY = float(np.float32(1e-35))  # LightGBM reads any number up to this size as 0
_ZEROS = float(np.nextafter(-_TINY, -1)), _TINY  # the run of those numbers
_ZERO_IS_MISSING = 1  # a kind of split. In kind 0 nothing is missing, and in kind 2 only NaN


def read_file(raw: bytes, seen: Seen) -> ImportedForest:
    lines = raw.decode(json.detect_encoding(raw)).strip().split("\n")
    text = "".join(line.rstrip() + "\n" for line in lines)
    opening = "lightgbm.Booster(model_str=path.read_bytes().decode())"
    file = LibraryFile("lightgbm", _without_sizes(text).encode(), opening)
    return replace(_read(text, seen, is_classifier=False), file=file)


def read_fitted(model: Any, seen: Seen) -> ImportedForest:
    is_classifier = hasattr(model, "predict_proba")
    # The text stops at the best round, as `predict` does.
    forest = _read(getattr(model, "booster_", model).model_to_string(), seen, is_classifier)
    return replace(forest, classes=tuple(model.classes_.tolist())) if is_classifier else forest


def _without_sizes(text: str) -> str:
    """Leave out the trees' sizes in bytes, which no longer hold once an editor has saved a file."""
    return re.sub("\ntree_sizes=.*", "", text, count=1)


def _fields(block: str) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in block.split("\n"))


def _read(text: str, seen: Seen, is_classifier: bool) -> ImportedForest:
    body, _, rest = text.partition("\nend of trees\n")
    settings, end, tail = rest.partition("\nend of parameters\n")
    lists = re.search("^pandas_categorical:(.*)", tail, re.MULTILINE)
    if not end or (tail.strip() and not lists):
        raise ValueError("it ends too soon")
    header, *blocks = map(_fields, body.split("\nTree="))
    if "tree_sizes" in header and len(header["tree_sizes"].split()) != len(blocks):
        raise ValueError("some of its trees are missing")
    count, outputs = int(header["max_feature_idx"]) + 1, int(header["num_tree_per_iteration"])
    check_counts(count, outputs)
    names, ranges = tuple(header["feature_names"].split(" ")), header["feature_infos"].split(" ")
    if not len(names) == len(ranges) == count:
        raise ValueError("it does not name each of its features")
    link = _link(header.get("objective", "custom"), is_classifier)
    listed = re.search(r"^\[categorical_feature: ([\d,]+)\]", settings, re.MULTILINE)
    declared = {i for i, span in enumerate(ranges) if span[0] not in "[n"}
    declared |= {int(i) for i in listed[1].split(",")} if listed else set()
    stored = (json.loads(lists[1]) if lists else None) or []
    spelled = {key.replace(" ", "_"): key for key in seen if isinstance(key, str)}
    columns = [spelled.get(name, name) for name in names]
    categories = _placed(stored, ranges, declared, seen, columns)
    scale = outputs / max(1, len(blocks)) if "average_output" in header else 1
    trees = [_tree(block, i % outputs, scale, categories) for i, block in enumerate(blocks)]

    def run(columns: Columns) -> Floats:
        source = importlib.import_module("lightgbm").Booster(model_str=_without_sizes(text))
        rows = frame_of(columns, categories)
        return link.in_full(source.predict(rows if categories else rows.to_numpy()))

    return ImportedForest(
        "LightGBM",
        forest_of(count, trees, np.zeros(outputs), link),
        link,
        names=None if names == tuple(f"Column_{i}" for i in range(count)) else names,
        categories=categories,
        unnamed=frozenset(declared - {*categories}),
        runner=if_installed("lightgbm", run),
    )


def _link(objective: str, is_classifier: bool) -> Link:
    name, *words = objective.split()
    options = dict(word.partition(":")[::2] for word in words)
    link = next((link for link, names in _LINKS.items() if name in names.split()), None)
    if link is None:
        raise unsupported_objective("LightGBM", name)
    if is_classifier and link.name not in ("logits", "one-versus-all"):
        if link.name != "sigmoid":
            raise unsupported_objective("LightGBM", f"{name} in a classifier")
        return Link("logits")
    if "sqrt" in options and link.name == "identity":
        return Link("signed square")
    return link._replace(scale=float(options.get("sigmoid", 1)))


def _placed(
    stored: list[list[Any]], ranges: list[str], declared: set[int], seen: Seen, names: list[str]
) -> dict[int, Categories]:
    """Find the feature that each stored list of categories belongs to.

    The file has a list for each categorical column of the data frame, in order, but not which
    columns those were. Mostly they are the `declared` ones, but an ordered column is not declared,
    and a column of whole numbers can be.
    """

    def fits(values: list[Any], feature: int) -> bool:
        if ranges[feature] != "none":
            codes = np.array(ranges[feature].strip("[]").split(":"), float)
            if codes.min() < -1 or codes.max() >= len(values) or (codes % 1).any():
                return False
        if (given := seen_in(seen, feature, names)) is None:
            return feature in declared or not seen
        return not {*map(str, given)}.isdisjoint(map(str, values)) or not {*given}.isdisjoint(
            values
        )

    def earliest(lists: Sequence[list[Any]], features: Sequence[int]) -> list[int]:
        left = iter(features)
        return [next((f for f in left if fits(values, f)), -1) for values in lists]

    for features in (sorted(declared), range(len(ranges))):
        places = earliest(stored, features)
        if -1 not in places and places == earliest(stored[::-1], features[::-1])[::-1]:
            return dict(zip(places, map(Categories.of, stored), strict=True))
    raise GlassfoldError(
        "This LightGBM model lists the categories of some columns, but does not say which columns "
        "those are. Import it with data that has those categories, or give them as `categories` to "
        "gf.from_forest."
    )


def _tree(
    block: dict[str, str], output: int, scale: float, categories: dict[int, Categories]
) -> DecisionTree:
    if block.get("is_linear", "0") != "0":
        raise unsupported("LightGBM's linear leaves", "Train it without `linear_tree`.")

    def numbers(key: str, dtype: type = int) -> Any:
        return np.array(block.get(key, "").split(), dtype)

    features, kinds = numbers("split_feature"), numbers("decision_type")
    cuts, values = numbers("threshold", float), numbers("leaf_value", float) * scale
    if len(values) != len(features) + 1:
        raise ValueError("the arrays of a tree differ in length")
    is_set, missing = kinds & 1 > 0, kinds >> 2 & 3
    missing_left = np.where(missing > 0, kinds & 2 > 0, cuts >= 0) & ~is_set  # or it is read as 0
    sets, words, ends = {}, numbers("cat_threshold", np.uint32), numbers("cat_boundaries")
    for node in np.flatnonzero(is_set).tolist():
        bits = words[ends[int(cuts[node])] : ends[int(cuts[node]) + 1]].astype("<u4").view(np.uint8)
        if known := categories.get(features[node]):
            goes_left = np.unpackbits(bits, count=len(known.values), bitorder="little") > 0
            sets[node] = known.cuts(goes_left, unseen_left=False)
        else:  # LightGBM rounds a code towards 0
            codes = np.flatnonzero(np.unpackbits(bits, bitorder="little"))
            starts = np.where(codes > 0, np.nextafter(codes, 0), -1)
            sets[node] = np.append(-np.inf, run_cuts(starts, np.nextafter(codes + 1, 0)))
    cuts = np.where(abs(cuts) > _TINY, cuts, np.where(cuts < 0, *_ZEROS))
    is_ordered = np.isin(features, [*categories]) if categories else False
    for node in np.flatnonzero(~is_set & (is_ordered | (missing == _ZERO_IS_MISSING))).tolist():
        sets[node] = cuts[node : node + 1]
        if missing[node] == _ZERO_IS_MISSING:
            sets[node] = with_missing_run(sets[node], _ZEROS, missing_left[node])
        if known := categories.get(features[node]):
            goes_left = sets[node].searchsorted(np.arange(len(known.values))) % 2 == 0
            sets[node] = known.cuts(goes_left, missing_left[node])
    # The leaves follow the splits. The file writes leaf i as the child -1 - i.
    sides = numbers("left_child"), numbers("right_child")
    children = (np.where(side < 0, len(features) + ~side, side) for side in sides)
    at_leaves = np.full(len(values), -1)
    left, right, features, cuts, missing_left = (
        np.concatenate([each, at_leaves]) for each in (*children, features, cuts, missing_left)
    )
    values = np.concatenate([np.zeros(len(values) - 1), values])
    return DecisionTree(left, right, features, cuts, missing_left, values, output, sets)
