"""Finds a classifier's labels in an ONNX file, and leaves its scores as the only outputs."""

from typing import Any

from glassfold.formats.onnx.messages import attribute_value, protos, to_array

_ML = "ai.onnx.ml"


def is_classical(model: protos.ModelProto) -> bool:
    """Tell whether this is a converter's file of trees, a linear model or such, and not our own."""
    has_operator = any(node.domain == _ML for node in model.graph.node)
    return model.producer_name == "skl2onnx" or (
        has_operator and model.producer_name != "glassfold"
    )


def class_labels(model: protos.ModelProto) -> tuple[Any, ...] | None:
    """Return the labels of the classes, in the order of their scores. A regressor has None."""
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    choices = {node.output[0] for node in model.graph.node if node.op_type == "ArgMax"}
    for node in reversed(model.graph.node):
        lists = [a for a in node.attribute if a.name.startswith("classlabels_")]
        labels = [label for each in lists for label in attribute_value(each)]
        table, index = [*node.input, "", ""][:2]
        if node.op_type == "ArrayFeatureExtractor" and table in stored and index in choices:
            labels = to_array(stored[table]).ravel().tolist()
        if labels:
            return tuple(v.decode(errors="replace") if isinstance(v, bytes) else v for v in labels)
    return None


def keep_only_scores(model: protos.ModelProto) -> None:
    """Drop a classifier's output of labels, and put the scores in place of their ZipMap."""
    from onnx import TensorProto, helper

    graph, labels = model.graph, class_labels(model)
    makers = {name: node for node in graph.node for name in node.output}
    for output in graph.output:
        maker = makers.get(output.name)
        if maker is not None and maker.op_type == "ZipMap" and maker.input:
            shape = [None, len(labels or ())]
            output.CopyFrom(helper.make_tensor_value_info(maker.input[0], TensorProto.FLOAT, shape))
        elif maker is not None and maker.op_type == "TreeEnsembleRegressor":
            output.type.tensor_type.elem_type = TensorProto.FLOAT  # skl2onnx may declare a double
    floats = TensorProto.FLOAT, TensorProto.DOUBLE
    others = [output for output in graph.output if output.type.tensor_type.elem_type not in floats]
    if labels and len(others) < len(graph.output):
        for output in others:
            graph.output.remove(output)
