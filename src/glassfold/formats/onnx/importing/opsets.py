"""Checks nodes against the specification of the file's opset, and fills in its defaults."""

import functools
from collections import Counter
from collections.abc import Iterator

import onnx

from glassfold.formats.onnx.importing.protobuf import OnnxNode, needed_nodes, subgraphs


@functools.cache
def _schema(kind: str, opset: int) -> onnx.defs.OpSchema | None:
    """Return an ONNX operator's specification in this opset, or None if it is unknown.

    An operator that is newer than the opset gets its earliest specification, as in onnxruntime.
    """
    if kind.startswith("ai.onnx.ml."):  # whose later versions only add attributes
        domain, _, name = kind.rpartition(".")
        return onnx.defs.get_schema(name, domain=domain) if onnx.defs.has(name, domain) else None
    versions = range(opset, onnx.defs.onnx_opset_version() + 1)
    first = next((version for version in versions if onnx.defs.has(kind, version)), None)
    return None if first is None else onnx.defs.get_schema(kind, first)


def find_violations(graph: onnx.GraphProto, opset: int) -> Iterator[str]:
    """Yield a description of each way that the graph breaks its opset, or uses training mode."""
    nodes = needed_nodes(graph)[0]
    made = Counter(name for node in nodes for name in node.outputs if name)
    yield from (f"two nodes with the output {name!r}" for name, count in made.items() if count > 1)
    for node in nodes:
        for body in subgraphs(node):
            yield from find_violations(body, opset)
        if (schema := _schema(node.kind, opset)) is None:
            continue
        for name in node.attributes.keys() - schema.attributes.keys():
            yield f"{node.kind} with {name}, which opset {opset} does not define"
        for given in node.proto.attribute:
            declared = schema.attributes.get(given.name)
            if declared is not None and given.type != int(declared.type):  # type: ignore[call-overload]
                yield f"{node.kind} with {given.name} of the wrong type"
        for name, attribute in schema.attributes.items():
            if attribute.required and name not in node.attributes:
                yield f"{node.kind} without {name}"
        if len(node.inputs) < schema.min_input:
            yield f"{node.kind} with fewer inputs than opset {opset} needs"
        if len(node.inputs) > schema.max_input or len(node.outputs) > schema.max_output:
            yield f"{node.kind} with more inputs or outputs than opset {opset} defines"
        # Before opset 14, the outputs of statistics are all that says so.
        if node.kind == "BatchNormalization" and len(node.outputs) > 1:
            yield f"{node.kind} with several outputs, which means training mode"


def fill_defaults(node: OnnxNode, opset: int) -> OnnxNode:
    """Return the node with ONNX's default for each float attribute that it leaves out.

    A default such as 0.01 is a float32, even in a network of float64.
    """
    schema = _schema(node.kind, opset)
    defaults = (
        [attribute.default_value for attribute in schema.attributes.values()] if schema else []
    )
    floats = {each.name: each.f for each in defaults if each.type == onnx.AttributeProto.FLOAT}
    return node._replace(attributes=floats | node.attributes)
