"""Reads and checks an ONNX file, and lists the nodes that its outputs need."""

import functools
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

import glassfold.limits as limits
from glassfold.errors import GlassfoldError, raise_if_ours
from glassfold.files import PathLike, opened, read_unzipped
from glassfold.formats.onnx.importing.labels import is_classical, keep_only_scores
from glassfold.formats.onnx.messages import attribute_value, protos, to_array


class OnnxNode(NamedTuple):
    """A node of an ONNX graph, with its attributes as Python values."""

    kind: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    proto: protos.NodeProto


def read_model(path: PathLike) -> protos.ModelProto:
    """Read an ONNX file with any weights stored beside it, and inline its functions.

    A classifier is left with its scores as its outputs.
    """
    try:
        model = protos.ModelProto.FromString(read_unzipped(path))
    except DecodeError:
        model = protos.ModelProto()
    if not (model.graph.output and model.opset_import):
        raise GlassfoldError(f"{path} is not an ONNX file, or it is damaged or cut short.")
    _check_nodes(model, str(path))
    try:
        for tensor in _tensors(model):
            if tensor.data_location == protos.TensorProto.EXTERNAL:
                _load_beside(tensor, Path(path))
        model = inline_functions(model)
        for tensor in _tensors(model):
            to_array(tensor)
    except _errors_of_weights() as error:
        raise_if_ours(error)
        raise GlassfoldError(
            f"{path} is damaged: the model's weights cannot be read ({error})."
        ) from None
    if is_classical(model):
        keep_only_scores(model)
    return model


def _errors_of_weights() -> tuple[type[Exception], ...]:
    from onnx.checker import ValidationError

    return ValidationError, OSError, ValueError, KeyError, TypeError, RuntimeError, MemoryError


def inline_functions(model: protos.ModelProto) -> protos.ModelProto:
    if not model.functions:
        return model
    from onnx.inliner import inline_local_functions

    return inline_local_functions(model)


def _check_nodes(model: protos.ModelProto, what: str) -> None:
    """Refuse a model that will have too many nodes once its functions are inlined."""
    functions = {(function.domain, function.name): function for function in model.functions}

    @functools.cache
    def size_of_call(domain: str, name: str) -> int:
        return count_nodes(functions[domain, name].node) if (domain, name) in functions else 1

    def count_nodes(nodes: Any) -> int:
        inner = (a.g.node for node in nodes for a in node.attribute if a.HasField("g"))
        return sum(size_of_call(node.domain, node.op_type) for node in nodes) + sum(
            map(count_nodes, inner)
        )

    try:
        count = count_nodes(model.graph.node)
    except RecursionError:
        count = limits.ONNX_NODES + 1
    limits.check_limit(what, count, limits.ONNX_NODES, "nodes")


def _tensors(message: Any) -> Iterator[protos.TensorProto]:
    if isinstance(message, protos.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors(inner)


def _load_beside(tensor: protos.TensorProto, path: Path) -> None:
    """Load a tensor's external data from the file that it names.

    ONNX's own loader is not used, since it refuses symbolic links.
    """
    from onnx.external_data_helper import ExternalDataInfo

    stored = ExternalDataInfo(tensor)
    file = _file_of_weights(path, stored.location)
    with opened(file, limits.FILE_BYTES) as content:
        content.seek(stored.offset or 0)
        tensor.raw_data = content.read(min(stored.length or limits.FILE_BYTES, file.stat().st_size))
    tensor.data_location = protos.TensorProto.DEFAULT
    del tensor.external_data[:]


def _file_of_weights(path: Path, location: str) -> Path:
    """Return the path of an ONNX model's external weights, and refuse one outside its folder.

    A link into the Hugging Face cache is allowed: there each file links to a folder of blobs,
    either its repository's or the one that all the repositories share.
    """
    folder = path.absolute().parent.resolve()
    repositories = [above.parent for above in folder.parents if above.name == "snapshots"]
    blobs = [root / "blobs" for each in repositories for root in (each, each.parent)]
    named = Path(os.path.normpath(folder / location))
    file = named.resolve()
    is_near = file.parent == path.resolve().parent or any(
        map(file.is_relative_to, [folder, *blobs])
    )
    if not (named.is_relative_to(folder) and is_near):
        raise GlassfoldError(
            f"{path} keeps weights in {location!r}, outside its own folder. For safety they are "
            "not read. Save the model again with its weights in that folder."
        )
    if not file.is_file():
        raise GlassfoldError(f"{path} keeps its weights in {location!r}. Put that file beside it.")
    return file


def _attribute(attribute: protos.AttributeProto) -> Any:
    def plain(value: Any) -> Any:
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    value = attribute_value(attribute)
    return list(map(plain, value)) if isinstance(value, list) else plain(value)


def needed_nodes(graph: protos.GraphProto) -> tuple[list[OnnxNode], Counter[str]]:
    """Return the nodes that the outputs depend on, in order, and how often each tensor is read."""
    reads, nodes = Counter(output.name for output in graph.output), []
    for proto in reversed(graph.node):
        if any(reads[name] for name in proto.output if name):
            is_standard = proto.domain in ("", "ai.onnx")
            kind = str(proto.op_type) if is_standard else f"{proto.domain}.{proto.op_type}"
            attributes = {attribute.name: _attribute(attribute) for attribute in proto.attribute}
            nodes.append(OnnxNode(kind, list(proto.input), list(proto.output), attributes, proto))
            reads.update(filter(None, proto.input))
            for body in subgraphs(nodes[-1]):
                reads.update(needed_nodes(body)[1])
    return nodes[::-1], reads


def subgraphs(node: OnnxNode) -> list[protos.GraphProto]:
    return [value for value in node.attributes.values() if isinstance(value, protos.GraphProto)]
