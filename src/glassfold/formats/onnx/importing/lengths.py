"""Tells whether an ONNX graph could treat a long sequence otherwise than a short one.

The import sees only short sequences. To act differently from some length on, as a sliding window
does, a graph must hold a number of about that size, or a table, and combine it with the length.
"""

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from glassfold.formats.onnx.importing.fusing import find_varying, values_read
from glassfold.formats.onnx.importing.protobuf import OnnxNode, needed_nodes, subgraphs
from glassfold.formats.onnx.runtime import declared_inputs

_SMALL, _HUGE = 3, 2**31  # the first shows on a short sequence, and the second on none
_ONLY_SHAPED_BY_THE_REST = ("Reshape", "Expand", "Split", "SplitToSequence")
_PICKS_BY_THE_REST = ("Slice", "Trilu", "Pad", "Gather", "GatherND", "GatherElements")


def may_have_threshold(model: ModelProto) -> bool:
    """Tell whether the graph may hold a length from which on it acts differently.

    If in doubt, it may.
    """
    nodes, inputs = needed_nodes(model.graph)[0], {given.name for given in declared_inputs(model)}
    varying, of_length, positions = find_varying(nodes, inputs), set[str](), set[str]()
    large = {tensor.name for tensor in model.graph.initializer if not _is_small(tensor)}
    for node in nodes:
        read = values_read(node)[: 1 if node.kind in _ONLY_SHAPED_BY_THE_REST else None]
        if subgraphs(node):
            return True
        if varying.intersection(node.outputs):
            if (large & of_length).intersection(read) - positions:
                return True
            is_lookup = node.kind == "Gather" and read[0] not in varying
            if node.kind in _PICKS_BY_THE_REST and not is_lookup and large.intersection(read):
                return True
            continue
        if node.kind in ("Shape", "Size") or of_length.intersection(node.inputs):
            of_length.update(node.outputs)
        if node.kind == "Gather" and read[1] not in large:  # a table of positions, read in order
            positions.update(node.outputs)
        if _gives_large(node, inputs) or large.intersection(read):
            large.update(node.outputs)
    return False


def _gives_large(node: OnnxNode, inputs: set[str]) -> bool:
    if node.kind in ("Shape", "Size"):  # only an input's length is sure to be no width
        return node.inputs[0] not in inputs or "start" not in node.attributes
    return node.kind == "Constant" and not all(map(_is_small, node.attributes.values()))


def _is_small(constant: object) -> bool:
    """Tell whether a constant is a few numbers, none of which can stand for a long length."""
    if isinstance(constant, TensorProto):
        return bool(np.prod(constant.dims) <= _SMALL) and _is_small(numpy_helper.to_array(constant))
    sizes = np.abs(np.asarray(constant, float))
    are_harmless = np.isin(sizes, range(_SMALL + 1)) | (sizes >= _HUGE)
    return sizes.size <= _SMALL and bool(are_harmless.all())
