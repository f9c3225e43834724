"""Reads and checks an ONNX file, and lists the nodes that its outputs need."""

import functools
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, numpy_helper

import glassfold.limits as limits
from glassfold.errors import GlassfoldError, raise_if_ours
from glassfold.files import PathLike, opened, read_unzipped
from glassfold.formats.onnx.importing.labels import is_classical, keep_only_scores


class OnnxNode(NamedTuple):
    """A node of an ONNX graph, with its attributes as Python values."""

    kind: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    proto: onnx.NodeProto


def read_model(path: PathLike) -> onnx.ModelProto:
    """Read an ONNX file with any weights stored beside it, and inline its functions.

    A classifier is left with its scores as its outputs.
    """
    try:
        model = onnx.load_model_from_string(read_unzipped(path))
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.graph.output and model.opset_import):
        raise GlassfoldError(f"{path} is not an ONNX file, or it is damaged or cut short.")
    _check_nodes(model, str(path))
    try:
        for tensor in _tensors(model):
            if external_data_helper.uses_external_data(tensor):
                _load_beside(tensor, Path(path))
        model = inline_functions(model)
        for tensor in _tensors(model):
            numpy_helper.to_array(tensor)
    except (
        onnx.checker.ValidationError,
        OSError,
        ValueError,
        KeyError,
        TypeError,
        RuntimeError,
        MemoryError,
    ) as error:
        raise_if_ours(error)
        raise GlassfoldError(
            f"{path} is damaged: the model's weights cannot be read ({error})."
        ) from None
    if is_classical(model):
        keep_only_scores(model)
    return model


def inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def _check_nodes(model: onnx.ModelProto, what: str) -> None:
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


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors(inner)


def _load_beside(tensor: onnx.TensorProto, path: Path) -> None:
    """Load a tensor's external data from the file that it names.

    ONNX's own loader is not used, since it refuses symbolic links.
    """
    stored = external_data_helper.ExternalDataInfo(tensor)
    file = _file_of_weights(path, stored.location)
    with opened(file, limits.FILE_BYTES) as content:
        content.seek(stored.offset or 0)
        tensor.raw_data = content.read(min(stored.length or limits.FILE_BYTES, file.stat().st_size))
    tensor.data_location = onnx.TensorProto.DEFAULT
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


def _attribute(attribute: onnx.AttributeProto) -> Any:
    def plain(value: Any) -> Any:
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    value = helper.get_attribute_value(attribute)
    return list(map(plain, value)) if isinstance(value, list) else plain(value)


def needed_nodes(graph: onnx.GraphProto) -> tuple[list[OnnxNode], Counter[str]]:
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


def subgraphs(node: OnnxNode) -> list[onnx.GraphProto]:
    return [value for value in node.attributes.values() if isinstance(value, onnx.GraphProto)]
