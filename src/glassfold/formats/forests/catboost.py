"""Reads CatBoost's models, from the JSON that it saves."""

import functools
import importlib
import json
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, final

import numpy as np

from glassfold.errors import GlassfoldError, GlassfoldWarning
from glassfold.flat_graph.forests.trees import DecisionTree
from glassfold.formats.forests.category_statistics import (
    HashedColumn,
    Part,
    Split,
    Table,
    spelling,
    tree_of,
)
from glassfold.formats.forests.cuts import Categories, is_blank, single_cuts
from glassfold.formats.forests.imported import (
    Columns,
    ImportedForest,
    Link,
    Seen,
    check_counts,
    forest_of,
    seen_in,
    unsupported,
    unsupported_objective,
)
from glassfold.formats.forests.library_file import LibraryFile, if_installed
from glassfold.ndarrays import Floats, Ints

_LINKS = {
    Link("identity"): "RMSE MAE MAPE Quantile MultiQuantile Expectile Huber Lq LogCosh RMSPE "
    "LogLinQuantile MultiRMSE MultiRMSEWithMissingValues",
    Link("exp"): "Poisson Tweedie",
    Link("sigmoid"): "MultiLogloss MultiCrossEntropy",
    Link("logits"): "Logloss CrossEntropy Focal MultiClass",
    Link("one-versus-all"): "MultiClassOneVsAll",
}
_OF_SEVERAL_TARGETS = "MultiRMSE", "MultiRMSEWithMissingValues", "MultiLogloss", "MultiCrossEntropy"
_PREDICTIONS = {"identity": "RawFormulaVal", "exp": "Exponent"}  # and otherwise probabilities


def read_file(raw: bytes, seen: Seen) -> ImportedForest:
    raw = raw.decode(json.detect_encoding(raw)).encode()
    file = LibraryFile("catboost", raw, "catboost.CatBoost().load_model(str(path), 'json')")

    @functools.cache
    def load() -> Any:
        with file.on_disk() as path:
            return importlib.import_module("catboost").CatBoost().load_model(str(path), "json")

    return replace(_read(json.loads(raw), load, seen), file=file)


def read_fitted(model: Any, seen: Seen) -> ImportedForest:
    if model.get_text_feature_indices() or model.get_embedding_feature_indices():
        raise unsupported("CatBoost's features of text or embeddings", "Train it without them.")
    with tempfile.TemporaryDirectory() as folder:
        model.save_model(str(path := Path(folder, "model.json")), format="json")
        return _read(json.loads(path.read_bytes()), lambda: model, seen)


def _parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _read(document: Any, load: Callable[[], Any], seen: Seen) -> ImportedForest:
    about, splits = document["model_info"], _Splits(document, seen)
    settings = _parsed(about.get("params", {}))
    if (loss := settings.get("loss_function", {}).get("type")) is None:
        raise unsupported(
            "a CatBoost model that does not store its objective, such as a sum of models",
            "Import each model as it was trained.",
        )
    link = next((link for link, names in _LINKS.items() if loss in names.split()), None)
    if link is None:
        raise unsupported_objective("CatBoost", loss)
    _check_tables(document, settings, loss)
    scale, bias = document.get("scale_and_bias", (1, 0))
    if "oblivious_trees" in document:
        trees = [_symmetric(tree, splits, scale) for tree in document["oblivious_trees"]]
    else:
        trees = [_nested(tree, splits, scale) for tree in document["trees"]]
    outputs = trees[0].values.shape[1] if trees else 1
    check_counts(splits.count, outputs)
    labels = _parsed(about.get("class_params", {}))
    places = [*map(int, labels.get("class_to_label", ()))]
    classes = [labels["class_names"][i] for i in places] if labels.get("class_names") else places
    categories = {column.feature: column.categories for column in splits.columns.values()}
    incomplete = splits.warn_of_unmatched()

    def run(columns: Columns) -> Floats:
        rows = np.empty((len(columns[0]), splits.count), object if categories else float)
        for i, column in enumerate(columns):
            if i in categories:  # CatBoost takes no blank there, so it is given a new word
                rows[:, i] = ["(blank)" if is_blank(v) else spelling(v) for v in column]
            else:
                rows[:, i] = np.array(column, float)
        ys = load().predict(rows, prediction_type=_PREDICTIONS.get(link.name, "Probability"))
        return link.in_full(ys[:, places] if labels.get("classes_count") and outputs > 1 else ys)

    statistics, threshold = splits.trees, about.get("binclass_probability_threshold")
    bias = np.broadcast_to(bias or 0, outputs)
    return ImportedForest(
        "CatBoost",
        forest_of(splits.count + len(statistics), trees, bias, link),
        link,
        classes=tuple(classes) if classes and link.name != "sigmoid" else None,
        names=splits.names,
        categories=categories,
        incomplete=incomplete,
        statistics=forest_of(splits.count, statistics, [0] * len(statistics), Link("identity"))
        if statistics
        else None,
        runner=if_installed("catboost", run),
        threshold=None if threshold is None else float(threshold),
    )


def _check_tables(document: Any, settings: Any, loss: str) -> None:
    """Refuse a model whose JSON has lost tables of counts. It keeps one for each type of statistic
    and combination, although the model has one for each target, and each way to divide a target."""
    used = {each["ctr_type"] for each in document["features_info"].get("ctrs", ())} - {"Counter"}
    options = settings.get("cat_feature_params", {})
    lists = [options.get("simple_ctrs", ()), options.get("combinations_ctrs", ())]
    ways = [
        {str(each.get("target_binarization")) for each in described if each["ctr_type"] == kind}
        for described in [*lists, *options.get("per_feature_ctrs", {}).values()]
        for kind in used
    ]
    if used and (loss in _OF_SEVERAL_TARGETS or max(map(len, ways)) > 1):
        raise unsupported(
            "CatBoost's category statistics of several targets, or of one that is divided in "
            "several ways, since CatBoost does not export them all",
            "Train it with a `one_hot_max_size` that covers every categorical feature.",
        )


@final
class _Splits:
    """The splits of a model, and the `trees` of the statistics of combinations that they read."""

    def __init__(self, document: Any, seen: Seen) -> None:
        about = document["features_info"]
        if {"text_features", "embedding_features", "estimated_features"} & {*about}:
            raise unsupported("CatBoost's features of text or embeddings", "Train it without them.")
        numbers, words = about.get("float_features", []), about.get("categorical_features", [])
        features = sorted(numbers + words, key=lambda each: each["flat_feature_index"])
        if [each["flat_feature_index"] for each in features] != [*range(len(features))]:
            raise ValueError("it does not list each of its features")
        names = tuple(each.get("feature_id") or str(i) for i, each in enumerate(features))
        self.count, self.trees = len(names), list[DecisionTree]()
        self.names = None if names == tuple(map(str, range(len(names)))) else names
        self._numbers = {each["feature_index"]: each for each in numbers}
        self._stored, self._statistics = document.get("ctr_data"), about.get("ctrs", [])
        self._unmatched = set[tuple[int, ...]]()  # features, one of which lacks a category
        read = {p.get("cat_feature_index") for each in self._statistics for p in each["elements"]}
        self.columns = dict[int, HashedColumn]()
        for each in words:
            place = each["flat_feature_index"]
            values = seen_in(seen, place, names)
            if values is None and (each["feature_index"] in read or each.get("values")):
                raise GlassfoldError(
                    f"CatBoost stores only hashes of the categories of {self._name(place)}. Import "
                    "the model with its data, or give them as `categories` to gf.from_forest."
                )
            self.columns[each["feature_index"]] = HashedColumn(place, Categories.of(values or ()))
        # A tree names a split by its place in this list.
        self._makers: list[tuple[Any, ...]] = [
            *((self._above, n["feature_index"], b) for n in numbers for b in n["borders"] or ()),
            *((self._equal, w["feature_index"], v) for w in words for v in w.get("values") or ()),
            *(
                (self._past, i, rank)
                for i, each in enumerate(self._statistics)
                for rank in range(len(each["borders"]))
            ),
        ]
        self._at, self._bins = functools.cache(self._make), functools.cache(self._statistic)
        self._tables = dict[str, Table]()

    def __call__(self, split: Any) -> Split:
        return self._at(split["split_index"])

    def _name(self, feature: int) -> str:
        return repr(self.names[feature]) if self.names else f"feature {feature}"

    def _make(self, place: int) -> Split:
        make, *arguments = self._makers[place]
        return make(*arguments)

    def _above(self, index: int, border: float) -> Split:
        number = self._numbers[index]
        is_largest = number["nan_value_treatment"] == "AsTrue" and number["has_nans"]
        return Split(
            number["flat_feature_index"], single_cuts([np.float32(border)]), not is_largest
        )

    def _equal(self, index: int, value: int) -> Split:
        column = self.columns[index]
        if not (is_equal := column.hashes == value).any():
            self._unmatched.add((column.feature,))
        return column.split(is_equal)

    def _part(self, element: Any) -> Part:
        if element["combination_element"] == "float_feature":
            return self._above(element["float_feature_index"], element["border"])
        if element["combination_element"] == "cat_feature_exact_value":
            return self._equal(element["cat_feature_index"], element["value"])
        return self.columns[element["cat_feature_index"]]

    def _statistic(self, index: int) -> tuple[HashedColumn, Ints] | int:
        """Return a statistic's one column, with the bin of each hash and then of any other. For a
        combination, add its tree, and return the feature that this gives."""
        statistic = self._statistics[index]
        if (key := statistic["identifier"]) not in self._tables:
            parts = [*map(self._part, statistic["elements"])]
            self._tables[key] = Table.of(self._stored[key], parts)
        table = self._tables[key]
        (column, *others), bins = table.parts, table.bins(statistic)
        if table.unmatched:
            self._unmatched.add(tuple(p.feature for p in table.parts if not isinstance(p, Split)))
        if others or isinstance(column, Split):
            self.trees.append(table.tree(bins, len(self.trees)))
            return self.count + len(self.trees) - 1
        by_hash = np.full(len(column.hashes) + 1, bins[-1])
        by_hash[table.places[:, 0]] = bins[:-1]
        return column, by_hash

    def _past(self, index: int, rank: int) -> Split:
        if isinstance(found := self._bins(index), int):
            return Split(found, np.array([rank + 0.5]))
        column, bins = found
        return column.split(bins[:-1] > rank, bool(bins[-1] > rank))

    def warn_of_unmatched(self) -> frozenset[int]:
        """Warn of the features that lack some category of their training, and return them."""
        each = self._unmatched
        least = sorted(own for own in each if not any({*fewer} < {*own} for fewer in each))
        for features in least:
            names = " or ".join(map(self._name, features))
            warnings.warn(
                f"CatBoost was trained on categories of {names} that were not given. "
                "It stores only their hashes, so they cannot be told from unseen ones. Import it "
                "with the data that it was trained on, spelled as it was then.",
                GlassfoldWarning,
                stacklevel=2,
            )
        return frozenset().union(*least)


def _symmetric(tree: Any, splits: _Splits, scale: float) -> DecisionTree:
    """Read a tree with one split for each level. The first gives a leaf's lowest bit."""
    levels = [*map(splits, tree["splits"] or ())][::-1]
    leaves = np.array(tree["leaf_values"], float).reshape(count := 2 ** len(levels), -1) * scale
    if not leaves.size:
        raise ValueError("a tree has no leaves")
    nodes = [split for depth, split in enumerate(levels) for _ in range(2**depth)]
    children = np.vstack([np.arange(1, 2 * count - 1).reshape(-1, 2), np.full((count, 2), -1)])
    return tree_of([*nodes, *[None] * count], children, np.vstack([leaves[1:], leaves]))


def _nested(tree: Any, splits: _Splits, scale: float) -> DecisionTree:
    nodes, children = [tree], []
    for node in nodes:
        children.append((len(nodes), len(nodes) + 1) if "split" in node else (-1, -1))
        nodes += [node["left"], node["right"]] if "split" in node else []
    values = np.array([node.get("value", nodes[-1]["value"]) for node in nodes], float) * scale
    made = [splits(node["split"]) if "split" in node else None for node in nodes]
    return tree_of(made, children, values.reshape(len(nodes), -1))
