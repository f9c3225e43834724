"""Translates the Open Inference Protocol's tensors to and from the JSON of `/predict`."""

import math
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from glassfold.errors import GlassfoldError, counted, listed, unknown
from glassfold.serve import documents, limits
from glassfold.serve.forms import Form, expecting, list_of
from glassfold.serve.requests import STRICTLY, validate

Datatype = Literal[
    "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64",
    "FP16", "FP32", "FP64", "BYTES",
]  # fmt: skip
# Clients send these to say how they would like tensors to be carried. Here it is always as JSON.
_OF_CARRIAGE = "content_type", "headers", "binary_data_output"
_KINDS: dict[str, list[type]] = {"BO": [bool], "BY": [str], "FP": [int, float]}  # by datatype
_NO_TENSORS = "id", "checksum", "notes"
_Size: Any = Annotated[int, Field(ge=1, le=limits.BODY_BYTES)]
_Shape: Any = expecting(
    Annotated[list_of(_Size), Field(min_length=1, max_length=8)], "a list of 1 to 8 sizes above 0"
)


class RequestInput(BaseModel):
    model_config = STRICTLY
    name: str
    shape: _Shape
    datatype: Datatype
    parameters: dict[str, Any] | None = None
    data: list[Any]


class RequestOutput(BaseModel):
    model_config = STRICTLY
    name: str
    parameters: dict[str, Any] | None = None


class InferenceRequest(BaseModel):
    model_config = STRICTLY
    id: str | None = None
    parameters: dict[str, Any] | None = Field(None, description="The other keys of /predict.")
    inputs: Annotated[list[RequestInput], Field(min_length=1, fail_fast=True)]
    outputs: Annotated[list[RequestOutput], Field(fail_fast=True)] | None = None


def _values(tensor: dict[str, Any]) -> np.ndarray:
    """Return a tensor's values, which may be flat or nested, as objects in its shape."""
    name, shape, datatype = tensor["name"], tensor["shape"], tensor["datatype"]
    flat = tensor["data"]
    for _ in shape[1:]:
        if all(isinstance(part, list) for part in flat):
            flat = [value for part in flat for value in part]
    if not set(map(type, flat)) <= {*_KINDS.get(datatype[:2], [int]), type(None)}:
        raise GlassfoldError(f"The input {name!r} has a value that is not {datatype}.")
    if len(flat) != math.prod(shape):
        raise GlassfoldError(
            f"The input {name!r} has {counted(len(flat), 'value')}, but its shape is {shape}."
        )
    limits.check_size(shape[0], limits.ROWS, "rows")
    return np.array(flat, object).reshape(shape)


def _rows(tensors: dict[str, np.ndarray], form: Form) -> list[Any]:
    first, names = next(iter(tensors.values())), [i.name for i in form.inputs if i.is_required]
    if len(tensors) == 1 and not form.has_columns:
        is_column = first.shape[1:] == (1,) and not form.inputs[0].is_number
        return (first[:, 0] if is_column else first).tolist()
    if len(tensors) == 1 and first.shape[1:] == (len(names),):  # every column, in their order
        return [dict(zip(names, row, strict=True)) for row in first.tolist()]
    for name, values in tensors.items():
        if values.shape not in [(len(first),), (len(first), 1)]:
            raise GlassfoldError(
                f"The input {name!r} has the shape {list(values.shape)}. Give an input for each "
                f"column, all of one length, or one input of rows × the columns {listed(names)}."
            )
    columns = [values.ravel().tolist() for values in tensors.values()]
    return [dict(zip(tensors, row, strict=True)) for row in zip(*columns, strict=True)]


def as_request(document: dict[str, Any], form: Form) -> dict[str, Any]:
    """Return the request to `/predict` that an inference request stands for."""
    validate(InferenceRequest, document)
    tensors = {tensor["name"]: _values(tensor) for tensor in document["inputs"]}
    if len(tensors) < len(document["inputs"]):
        raise GlassfoldError("Two inputs have the same name.")
    given = (document.get("parameters") or {}).items()
    options = {name: value for name, value in given if name not in _OF_CARRIAGE}
    return options | {"id": document.get("id"), "rows": _rows(tensors, form)}


def _tensor(name: str, rows: list[Any]) -> dict[str, Any]:
    """Return a list as a tensor. Where a row has no tensor's form, it is given as JSON text."""
    shape, flat = [len(rows)], rows
    widths = {len(row) for row in rows if isinstance(row, list)}
    are_vectors = not any(row == [] or (type(row) is list and type(row[0]) is dict) for row in rows)
    if are_vectors and len(widths) == 1 and name in ("predictions", "probabilities"):
        shape += widths
        flat = [value for row in rows for value in row or [None] * shape[1]]
    kinds = set(map(type, flat)) - {type(None)}
    for datatype, kind in [("FP64", float), ("INT64", int), ("BOOL", bool)]:
        if kinds <= {kind}:
            return {"name": name, "datatype": datatype, "shape": shape, "data": flat}
    texts = [x if x is None or isinstance(x, str) else documents.written(x).decode() for x in flat]
    return {"name": name, "datatype": "BYTES", "shape": shape, "data": texts}


def _tensors(answer: dict[str, Any]) -> dict[str, dict[str, Any]]:
    lists = ((key, value) for key, value in answer.items() if isinstance(value, list))
    return {key: _tensor(key, value) for key, value in lists if key not in _NO_TENSORS}


def as_response(
    answer: dict[str, Any], document: dict[str, Any], metadata: dict[str, Any]
) -> dict[str, Any]:
    """Return an answer of `/predict` as the response to the inference request `document`."""
    tensors = _tensors(answer)
    for usual in metadata["outputs"]:  # undecided rows alone show no type and no width
        if (tensor := tensors.get(usual["name"])) and not any(
            x is not None for x in tensor["data"]
        ):
            shape = [tensor["shape"][0], *usual["shape"][1:]]
            tensor |= usual | {"shape": shape, "data": [None] * math.prod(shape)}
    wanted = [output["name"] for output in document.get("outputs") or []] or list(tensors)
    for name in set(wanted) - set(tensors):
        raise unknown("output", name[:80], tensors)
    parameters = {key: answer[key] for key in answer.keys() - tensors.keys() - {"id", "notes"}}
    return {
        "model_name": metadata["name"],
        "model_version": answer["checksum"],
        "id": answer.get("id", ""),
        "parameters": parameters
        | ({"notes": " ".join(answer["notes"])} if "notes" in answer else {}),
        "outputs": [tensors[name] for name in dict.fromkeys(wanted)],
    }


def model_metadata(name: str, form: Form, sample: dict[str, Any]) -> dict[str, Any]:
    """Describe the model's tensors. `sample` is an answer of `/predict`."""
    inputs = [
        {"name": i.name, "datatype": "FP64" if i.is_number else "BYTES", "shape": [-1, *i.shape]}
        for i in form.inputs
        if i.is_required
    ]
    outputs = [
        {"name": key, "datatype": tensor["datatype"], "shape": [-1, *tensor["shape"][1:]]}
        for key, tensor in _tensors(sample).items()
    ]
    described = {"name": name, "versions": [sample["checksum"]], "platform": "glassfold"}
    return described | {"inputs": inputs, "outputs": outputs}


def example_request(form: Form) -> dict[str, Any] | None:
    if form.example is None:
        return None
    (row,) = form.example
    return {
        "inputs": [
            {
                "name": each.name,
                "shape": [1, *np.shape(value)],
                "datatype": "FP64" if each.is_number else "BYTES",
                "data": np.ravel(value).tolist()
                if each.is_number
                else ["" if value is None else str(value)],
            }
            for each in form.inputs
            if each.is_required
            for value in [row[each.name] if form.has_columns else row]
        ]
    }
