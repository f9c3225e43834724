"""Reads ONNX's three tree operators as forests, with the meaning that onnxruntime gives them."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, numpy_helper

from glassfold.core.precision import Float
from glassfold.core.primitives.forest import Forest
from glassfold.flat_graph.forests.trees import Trees
from glassfold.formats.onnx.importing.growth import check_entries
from glassfold.formats.onnx.importing.splits import AT_LEAF, MEMBER, MODES, Comparisons, splits_of
from glassfold.formats.onnx.importing.views import DISPUTED, UnsupportedGraph
from glassfold.ndarrays import Floats, Ints

TREE_OPERATORS = tuple(f"ai.onnx.ml.TreeEnsemble{end}" for end in ("", "Classifier", "Regressor"))
_AGGREGATES = "AVERAGE", "SUM", "MIN", "MAX"
_TRANSFORMS = "NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"
# Besides ONNX's transforms, these make the scores of two classes from one number, s.
OF_LOGIT, OF_PROBABILITY, OF_MARGIN = "softmax(0, s)", "(1 - s, s)", "(-s, s)"


class Ensemble(NamedTuple):
    """A tree operator: a sum of trees, and the transform that makes its scores of that sum.

    With the `aggregate` "MIN" or "MAX", each tree has outputs of its own, which are then reduced.
    """

    trees: Trees
    values: Floats
    bias: Floats
    aggregate: str
    transform: str

    def forest(self, inputs: int, dtype: Float) -> Forest:
        if self.trees.features.max() >= inputs:
            raise UnsupportedGraph(f"its trees read more than its {inputs} features")
        return Forest.of(inputs, self.trees, self.values, self.bias, dtype, sums_in_single=True)


class _Weights(NamedTuple):
    """Each of `values` is added to one of the outputs, by the leaf at one of the nodes."""

    nodes: Ints
    outputs: Ints
    values: Floats


def read_ensemble(attributes: dict[str, Any]) -> Ensemble:
    """Return what a tree operator with these attributes computes."""
    given = {name.removesuffix("_as_tensor"): _plain(value) for name, value in attributes.items()}
    nodes, weights = _by_place(given) if "tree_roots" in given else _by_id(given)
    labels = given.get("classlabels_strings") or given.get("classlabels_int64s") or []
    count = len(labels) or given.get("n_targets", 1)
    aggregate = _named(given.get("aggregate_function", "SUM"), _AGGREGATES)
    transform = _named(given.get("post_transform", "NONE"), _TRANSFORMS)
    if not (len(nodes.roots) and 0 <= weights.outputs.min() <= weights.outputs.max() < count):
        raise UnsupportedGraph("its leaves do not fit its outputs")
    check_entries(count * len(nodes.roots))
    trees, leaves = splits_of(nodes)
    bias = np.array(given.get("base_values", []), float)
    if count == len(labels) == 2:
        weights, transform = _for_two_classes(weights, bias, transform)
        count = weights.outputs.max() + 1
    elif count == 1 and transform not in ("NONE", "PROBIT"):
        raise UnsupportedGraph(f"{transform} of one output {DISPUTED}")
    if len(bias) not in (0, count):
        raise UnsupportedGraph(f"{len(bias)} base values for {count} outputs {DISPUTED}")
    bias, owners = bias if len(bias) else np.zeros(count), trees.tree_of_nodes[trees.is_leaf]

    def at_leaves(numbers: Any, outputs: Ints, width: int) -> Any:
        check_entries(size := len(nodes.modes) * width)
        return np.bincount(weights.nodes * width + outputs, numbers, size).reshape(-1, width)[
            leaves
        ]

    counts = at_leaves(np.ones(len(weights.nodes)), 0 * weights.outputs, 1)
    firsts = at_leaves(weights.outputs, 0 * weights.outputs, 1)[:, 0].astype(np.int32)
    of_trees = firsts[owners.searchsorted(np.arange(len(trees)))]
    if aggregate in ("MIN", "MAX"):
        if np.any(at_leaves(np.ones(len(weights.nodes)), weights.outputs, count) != 1):
            raise UnsupportedGraph(f"{aggregate} needs one weight for each leaf and output")
        trees = replace(trees, outputs=np.arange(len(trees), dtype=np.int32) * count)
        values, bias = at_leaves(weights.values, weights.outputs, count), np.tile(bias, len(trees))
    elif np.all(counts == 1) and np.array_equal(firsts, of_trees[owners]):  # a tree for each class
        trees = replace(trees, outputs=of_trees)
        values = at_leaves(weights.values, 0 * weights.outputs, 1)
    else:
        values = at_leaves(weights.values, weights.outputs, count)
    values = values / len(trees) if aggregate == "AVERAGE" else values
    return Ensemble(trees, values, bias, aggregate, transform)


def _plain(value: Any) -> Any:
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else value


def _named(choice: int | str, names: tuple[str, ...]) -> str:
    if choice not in (*names, *range(len(names))):
        raise UnsupportedGraph(f"{choice} is not one of {', '.join(names)}")
    return names[choice] if isinstance(choice, int) else choice


def _for_two_classes(weights: _Weights, bias: Floats, transform: str) -> tuple[_Weights, str]:
    """Return the weights and the transform of a classifier, with one output if that is enough.

    Converters list the second class's weights under the first, and only onnxruntime says how
    those become two scores.
    """
    is_second = weights.outputs == 1
    first, second = (_Weights(*(a[side] for a in weights)) for side in (~is_second, is_second))
    if not is_second.any() and len(bias) < 2 and transform in ("NONE", "LOGISTIC"):
        plain = OF_PROBABILITY if weights.values.min() >= 0 else OF_MARGIN
        return weights, OF_LOGIT if transform == "LOGISTIC" else plain
    if len(bias) == 2:  # onnxruntime then swaps the probabilities of CatBoost's files
        raise UnsupportedGraph(f"a base value for each of two classes {DISPUTED}")
    if len(bias) or not np.array_equal(first.nodes, second.nodes):
        raise UnsupportedGraph(f"this way to give the scores of two classes {DISPUTED}")
    if transform == "LOGISTIC" and np.array_equal(first.values, -second.values):  # as CatBoost's
        return first._replace(values=second.values), OF_LOGIT
    return weights, transform


def _missing_true(given: dict[str, Any], count: int) -> Any:
    return np.array(given.get("nodes_missing_value_tracks_true") or [0] * count, bool)


def _by_id(given: dict[str, Any]) -> tuple[Comparisons, _Weights]:
    """Read the older operators, which name a node by its tree and its id. A tree's first node is
    its root."""
    owners, ids = np.array(given["nodes_treeids"], int), np.array(given["nodes_nodeids"], int)
    order = np.argsort(keys := (owners << 32) + ids)

    def places(owners: Any, ids: Any) -> Ints:
        wanted = (np.array(owners, int) << 32) + np.array(ids, int)
        found = order[keys.searchsorted(wanted, sorter=order) % len(keys)]
        if np.any(keys[found] != wanted):
            raise UnsupportedGraph("its trees name a node that they do not have")
        return found

    numbers = {name: MODES.index(_named(name, MODES)) for name in set(given["nodes_modes"])}
    modes = np.array([numbers[name] for name in given["nodes_modes"]])
    children = (
        np.where(modes == AT_LEAF, ids, given[f"nodes_{s}nodeids"]) for s in ("true", "false")
    )
    if_true, if_false = (places(owners, each) for each in children)
    nodes = Comparisons(
        np.sort(np.unique(owners, return_index=True)[1]),
        modes,
        np.array(given["nodes_featureids"], int),
        np.array(given["nodes_values"], float),
        if_true,
        if_false,
        _missing_true(given, len(modes)),
        {},
    )
    of = "class" if "class_ids" in given else "target"
    leaves = places(given[f"{of}_treeids"], given[f"{of}_nodeids"])
    values = np.array(given[f"{of}_weights"], float)
    return nodes, _Weights(leaves, np.array(given[f"{of}_ids"], int), values)


def _by_place(given: dict[str, Any]) -> tuple[Comparisons, _Weights]:
    """Read TreeEnsemble, which lists its leaves apart. Here they follow the other nodes."""
    modes, values = given["nodes_modes"].astype(int), given["leaf_weights"].astype(float)

    def padded(array: Any, dtype: type, fill: int = 0) -> Any:
        return np.append(array, np.full(len(values), fill)).astype(dtype)

    def children(side: str) -> Ints:
        is_leaf = np.array(given[f"nodes_{side}leafs"], bool)
        return padded(given[f"nodes_{side}nodeids"] + len(modes) * is_leaf, int)

    if modes.max() >= AT_LEAF:
        raise UnsupportedGraph(f"its nodes have the unknown mode {modes.max()}")
    members = np.array(given.get("membership_values", []), float)
    sets = (each[~np.isnan(each)] for each in np.split(members, np.flatnonzero(np.isnan(members))))
    nodes = Comparisons(
        np.array(given["tree_roots"], int),
        padded(modes, int, AT_LEAF),
        padded(given["nodes_featureids"], int),
        padded(given["nodes_splits"], float),
        children("true"),
        children("false"),
        padded(_missing_true(given, len(modes)), bool),
        dict(zip(np.flatnonzero(modes == MEMBER).tolist(), sets, strict=False)),
    )
    leaves = len(modes) + np.arange(len(values))
    return nodes, _Weights(leaves, np.array(given["leaf_targetids"], int), values)
