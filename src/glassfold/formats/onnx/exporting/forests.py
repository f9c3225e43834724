"""Exports a forest as a TreeEnsembleRegressor, the tree operator that most runtimes have."""

import numpy as np
from onnx import AttributeProto, helper, numpy_helper

from glassfold.core.primitives.forest import Forest
from glassfold.flat_graph.forests.trees import Trees
from glassfold.formats.onnx.exporting.builder import OnnxBuilder
from glassfold.formats.onnx.exporting.tensors import OnnxTensor
from glassfold.ndarrays import Floats, Ints


def export_forest(g: OnnxBuilder, node: Forest, x: OnnxTensor, rows: str) -> str:
    trees, width = node.trees, node.values.shape[1]
    whole, thresholds = _comparisons(trees)
    is_leaf = np.repeat(trees.is_leaf, np.maximum(1, trees.cut_counts))
    for name in ("treeids", "nodeids"):
        whole[f"target_{name}"] = np.repeat(whole[f"nodes_{name}"][is_leaf], width)
    whole["target_ids"] = trees.outputs[whole["nodes_treeids"][is_leaf], None] + np.arange(width)
    numbers = {
        "nodes_values": _rounded_down(g, thresholds),
        "target_weights": g.floats(node.values).ravel(),
    }
    given = x.name
    if trees.largest < np.inf:
        given = g.Where(g.Greater(x, _rounded_down(g, np.array(trees.largest))), np.nan, x)
    y = g.TreeEnsembleRegressor(given, domain="ai.onnx.ml", n_targets=len(node.bias))
    # `make_node` would take seconds to infer the types of such long lists.
    modes = [b"LEAF" if each else b"BRANCH_LEQ" for each in is_leaf.tolist()]
    attributes = g.nodes[-1].attribute
    attributes.add(name="nodes_modes", type=AttributeProto.STRINGS, strings=modes)
    for name, ints in whole.items():
        attributes.add(name=name, type=AttributeProto.INTS, ints=ints.ravel().tolist())
    for name, floats in numbers.items():
        if g.is_double:
            tensor = numpy_helper.from_array(floats)
            attributes.append(helper.make_attribute(f"{name}_as_tensor", tensor))
        else:
            attributes.add(name=name, type=AttributeProto.FLOATS, floats=floats.tolist())
    # The operator always gives float32, and onnxruntime skips the bias of an output with no tree.
    return g.Add(g.as_float(y) if g.is_double else y, g.floats(node.bias))


def _rounded_down(g: OnnxBuilder, cuts: Floats) -> Floats:
    """Return the thresholds that split the file's floats exactly as these cuts do."""
    with np.errstate(over="ignore"):
        nearest = g.floats(cuts)
        return np.where(nearest > cuts, np.nextafter(nearest, g.floats(-np.inf)), nearest)


def _comparisons(trees: Trees) -> tuple[dict[str, Ints], Floats]:
    """Return the operator's lists of nodes, and their thresholds.

    A split becomes a chain of one comparison for each of its cuts. The first that holds chooses a
    child, so the links of a chain share their children, as in the files of LightGBM's converter.
    """
    counts = np.maximum(1, trees.cut_counts)
    firsts, nodes = np.cumsum(counts) - counts, np.repeat(np.arange(len(counts)), counts)
    places, is_split, owners = np.arange(len(nodes)), ~trees.is_leaf[nodes], trees.tree_of_nodes
    links, roots = places - firsts[nodes], firsts[trees.roots[owners[nodes]]]
    side, is_last = links % 2, links == counts[nodes] - 1

    def child(side: Ints) -> Ints:
        return firsts[trees.left[nodes] + side * is_split]

    thresholds = np.where(is_split, np.inf, 0.0)  # a split with no cut sends every number left
    thresholds[trees.cut_counts[nodes] > 0] = trees.cuts
    lists = {
        "treeids": owners[nodes],
        "nodeids": places - roots,
        "featureids": trees.features[nodes] * is_split,
        "truenodeids": (child(side) - roots) * is_split,
        "falsenodeids": (np.where(is_last, child(1 - side), places + 1) - roots) * is_split,
        "missing_value_tracks_true": (side != trees.missing_left[nodes]) * is_split * 1,
    }
    return {f"nodes_{name}": each for name, each in lists.items()}, thresholds
