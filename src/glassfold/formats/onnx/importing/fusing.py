"""Passes over the whole graph, which fuse nodes that form one layer and find tied weights."""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterator

from glassfold.formats.onnx.importing.ensembles import TREE_OPERATORS
from glassfold.formats.onnx.importing.protobuf import OnnxNode

SCALE_SHIFT, IMPUTE = "glassfold.ScaleShift", "glassfold.Impute"
_WEIGHTED = ("MatMul", "Gemm", "Conv", "Gather", "LSTM", "GRU", "RNN", "Normalization", SCALE_SHIFT)
WEIGHTS = slice(5)  # the inputs that may be weights; a recurrent cell's first state comes later
_ONLY_MOVES = ("Reshape", "Cast", "Identity", "Reciprocal", "Expand")


def values_read(node: OnnxNode) -> list[str]:
    """Return the names of the inputs whose values a node uses.

    That leaves out CastLike's second input, which only gives a type.
    """
    return node.inputs[:1] if node.kind == "CastLike" else node.inputs


def find_varying(nodes: list[OnnxNode], given: Collection[str]) -> set[str]:
    """Return the names of the ONNX tensors whose values depend on the tensors named in `given`."""
    varying = set(given)
    for node in nodes:
        if node.kind == "Scan" or (
            node.kind not in ("Shape", "Size") and varying.intersection(values_read(node))
        ):
            varying.update(filter(None, node.outputs))
    return varying


def fuse_nodes(nodes: list[OnnxNode], reads: Counter[str], varying: set[str]) -> Iterator[OnnxNode]:
    """Yield the ONNX nodes, merging each run of nodes that forms one layer into a single node.

    A MatMul merges with the Add of its bias. The last Mul and Add of a normalisation become
    trainable weights. A Where that replaces NaN becomes an imputer, and one that gives trees NaN
    for a large number joins them.
    """
    producers = {name: node for node in nodes for name in node.outputs}

    def source(name: str) -> OnnxNode | None:
        node = producers.get(name)
        return source(node.inputs[0]) if node and node.kind in _ONLY_MOVES else node

    def is_normalised(name: str) -> bool:
        if (node := source(name)) is None or node.kind not in ("Div", "Mul"):
            return node is not None and node.kind == "InstanceNormalization"
        roots = [source(each) for each in node.inputs if each in varying]
        return len(roots) == 2 and any(root and root.kind == "Sqrt" for root in roots)

    def split(node: OnnxNode) -> list[str]:
        """Return the names of a node's input-dependent operand and of its constant operand.

        Return [] unless the node has exactly one of each.
        """
        pair = sorted(node.inputs, key=lambda name: name not in varying)
        return pair if len(pair) == 2 and pair[0] in varying and pair[1] not in varying else []

    def only_read(name: str, kind: str) -> OnnxNode | None:
        node = by_output.get(name)
        return node if node and node.kind == kind and reads[name] == 1 else None

    def with_earlier_type(node: OnnxNode) -> OnnxNode:
        """Make a CastLike node take its type from a Mul's or MatMul's input, not from its output.

        Then only the Add of the bias reads that output, so the product and the Add can be merged.
        """
        like = producers.get(node.inputs[1]) if node.kind == "CastLike" else None
        if like is None or like.kind not in ("Mul", "MatMul") or not (pair := split(like)):
            return node
        reads.subtract(like.outputs), reads.update(pair[:1])
        return node._replace(inputs=[node.inputs[0], pair[0]])

    nodes, by_output = [*map(with_earlier_type, nodes)], dict[str, OnnxNode]()
    for node in nodes:
        if node.kind == "Mul" and (pair := split(node)) and is_normalised(pair[0]):
            node = node._replace(kind=SCALE_SHIFT, inputs=pair)
        elif node.kind == "Add" and (pair := split(node)) and reads[pair[0]] == 1:
            before = by_output.get(pair[0])
            if before and before.kind in ("MatMul", SCALE_SHIFT) and len(before.inputs) == 2:
                inputs = [*by_output.pop(pair[0]).inputs, pair[1]]
                node = before._replace(inputs=inputs, outputs=node.outputs)
        elif (
            node.kind == "Where"
            and (test := producers.get(node.inputs[0]))
            and test.kind == "IsNaN"
        ):
            x, fill = node.inputs[2], node.inputs[1]
            if test.inputs == [x] and x in varying and fill not in varying:
                # A softmax is NaN only where all is masked, and here a mask is finite.
                is_safe = x in producers and producers[x].kind == "Softmax"
                kind, inputs = ("Identity", [x]) if is_safe else (IMPUTE, [x, fill])
                node = node._replace(kind=kind, inputs=inputs)
        elif node.kind in TREE_OPERATORS and (where := only_read(node.inputs[0], "Where")):
            test = only_read(where.inputs[0], "Greater")
            if (
                test
                and test.inputs[0] == where.inputs[2]
                and varying.isdisjoint([test.inputs[1], where.inputs[1]])
            ):
                del by_output[test.outputs[0]], by_output[where.outputs[0]]
                node = node._replace(inputs=[*test.inputs, where.inputs[1]])
        by_output[next(filter(None, node.outputs))] = node
    needed = Counter(name for node in by_output.values() for name in node.inputs)
    was_read = Counter(name for node in nodes for name in node.inputs)
    for name, node in by_output.items():
        if node.kind != "IsNaN" or needed[name] or reads[name] > was_read[name]:
            yield node


def find_tied_weights(
    nodes: list[OnnxNode], varying: set[str], stored: Collection[str]
) -> list[Hashable | None]:
    """Return a key for each ONNX node, such that nodes which share weights have equal keys.

    The key is None for a node that shares no weights. An Identity node's output counts as a new
    weight, since that is how PyTorch stores two weights that merely have equal values.
    """
    sources: dict[str, frozenset[str]] = {name: frozenset([name]) for name in stored}
    keys: list[Hashable | None] = []
    for node in nodes:
        read = node.inputs if node.kind == "Concat" else values_read(node)[WEIGHTS]
        weights = frozenset().union(*(sources.get(name, ()) for name in read))
        if varying.isdisjoint(node.outputs) and node.kind not in ("Shape", "Size"):
            is_new = node.kind == "Identity" or _holds_weights(node)
            sources |= {name: frozenset([name]) if is_new else weights for name in node.outputs}
        has_weights = (
            weights and node.kind.endswith(_WEIGHTED) and not varying.isdisjoint(node.outputs)
        )
        keys.append((node.kind, repr(node.attributes), weights) if has_weights else None)
    uses = Counter(keys)
    return [key if uses[key] > 1 else None for key in keys]


def _holds_weights(node: OnnxNode) -> bool:
    """Tell whether a node is a Constant with several floats, which are taken to be weights.

    A single float is more likely a setting, such as an epsilon.
    """
    dims = getattr(node.attributes.get("value"), "dims", ())
    return (
        node.kind == "Constant"
        and math.prod(dims) > 1
        and node.attributes["value"].data_type in (1, 11)
    )
