"""Describes the service's routes in OpenAPI 3.1, with the model's own columns and classes."""

from typing import Any

from glassfold.data.schema.targets import Quantity
from glassfold.serve import inference
from glassfold.serve.answers import Answers
from glassfold.serve.forms import Form
from glassfold.serve.messages import INFER

_MEANINGS = {
    "predictions": "The decision for each row, or the forecast for each step.",
    "classes": "The classes, in the order of each row's probabilities.",
    "probabilities": "Each row's probability of each class, or of its translation.",
    "positive": "The class that the threshold is for.",
    "threshold": "The probability above which the positive class is decided.",
    "lower": "The low end of each interval.",
    "upper": "The high end of each interval.",
    "coverage": "The share of true values that the intervals should hold.",
    "reasons": "If asked for, each row's main reasons, with feature, value, score and direction.",
    "flags": "Each row's columns that are blank, unreadable, unseen or out of range.",
    "dates": "The time of each step.",
    "series": "The series of each step.",
    "largest": "The place of each row's largest output, from 0.",
    "finished": "Whether each translation ended before the step limit.",
    "optimal": "Whether each translation is proved to be the likeliest.",
    "dropped": "The probability that the search for each translation left out.",
    "checksum": "The SHA-256 of the model's file.",
    "notes": "What was done to odd cells, if there were any.",
    "id": "The request's id, if it had one.",
}
_STANDING = {
    "outside_domain": ("array", "The columns in which the row is outside the model's domain."),
    "claims": ("array", "Each claim that the model keeps, with name, where and covers_row."),
}
_COUNTERFACTUAL = {
    "counterfactual": (["object", "array", "null"], "The nearest row found that meets the goal."),
    "changes": ("array", "Each feature that changes, with what it was and becomes."),
    "prediction": (["string", "number", "boolean", "null"], "The prediction for the new row."),
    "distance": (["number", "null"], "How far the new row is from the old."),
    "least_distance": (["number", "null"], "It is proved that no such row is nearer."),
    "impossible": ("boolean", "Whether it is proved that no row meets the goal."),
    "alternatives": ("array", "The other counterfactuals, if count is above 1."),
    "checksum": ("string", _MEANINGS["checksum"]),
}
_TYPES = {list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
_ERRORS = {
    "400": "The body is not JSON.",
    "403": "The request is from another site's page, or calls the service by an unknown name.",
    "408": "The body came too slowly.",
    "413": "The request is too large.",
    "415": "The body is not application/json.",
    "422": "The model cannot take the request, or it took over the time limit.",
    "429": "Too many requests are waiting.",
    "503": "The log cannot be written, or a worker ended.",
}


def _object(keys: dict[str, tuple[Any, str]]) -> dict[str, Any]:
    described = {key: {"type": kind, "description": words} for key, (kind, words) in keys.items()}
    return {"type": "object", "properties": described}


def _content(schema: dict[str, Any], example: object = None) -> dict[str, Any]:
    return {"application/json": {"schema": schema} | ({"example": example} if example else {})}


def _row(form: Form) -> dict[str, Any]:
    """Return the schema of a row. A number may also be sent as text, as a file would have it."""
    kinds = ["number", "string", "boolean", "null"] if form.has_columns else ["string", "array"]
    row = _object({each.name: (kinds, each.description) for each in form.inputs})
    row["required"] = [each.name for each in form.inputs if each.is_required]
    if form.has_columns:
        return row
    return row | {"type": ["object", *kinds], "description": "The value may stand alone."}


def _get(summary: str) -> dict[str, Any]:
    answered = {"description": "The answer.", "content": _content({"type": "object"})}
    return {"get": {"summary": summary, "responses": {"200": answered}}}


def _post(
    summary: str, request: dict[str, Any], example: object, answer: dict[str, Any]
) -> dict[str, Any]:
    error = _content({"$ref": "#/components/schemas/Error"})
    responses = {"200": {"description": "The answer.", "content": _content(answer)}}
    responses |= {code: {"description": why, "content": error} for code, why in _ERRORS.items()}
    body = {"required": True, "content": _content(request, example)}
    return {"post": {"summary": summary, "requestBody": body, "responses": responses}}


def _request(answers: Answers, route: str) -> dict[str, Any]:
    schema = answers.keys[route].model.model_json_schema()
    schema["properties"]["rows"]["items"] = {"$ref": "#/components/schemas/Row"}
    for key in schema["properties"].values():
        key.pop("default", None)
    return schema


def openapi(answers: Answers) -> dict[str, Any]:
    form, settings, task = answers.form, answers.settings, answers.task
    example = form.example and {"rows": form.example}
    with_reasons = example and example | ({"reasons": 3} if "reasons" in answers.sample else {})
    sample = (answers.sample | {"notes": [], "id": ""}).items()
    answer = {key: (_TYPES[type(value)], _MEANINGS.get(key, "")) for key, value in sample}
    predict = _request(answers, "/predict")
    paths = {"/predict": _post("Predict for each row.", predict, with_reasons, _object(answer))}
    if "/counterfactual" in answers.routes:
        summary = "Find the nearest row that gets another prediction."
        asked = _request(answers, "/counterfactual")
        if example and isinstance(task.target, Quantity):
            above = answers.sample["predictions"][0] + task.target.scale / 2
            example |= {"to": [float(f"{above:.6g}"), None]}
        paths["/counterfactual"] = _post(summary, asked, example, _object(_COUNTERFACTUAL))
    if "/what-if" in answers.routes:
        summary = "Predict for one row, and say which proofs cover it."
        paths["/what-if"] = _post(summary, predict, with_reasons, _object(answer | _STANDING))
    infer = inference.InferenceRequest.model_json_schema(
        ref_template="#/components/schemas/{model}"
    )
    schemas = {"Row": _row(form), "Error": _object({"error": ("string", "The cause.")})}
    schemas |= infer.pop("$defs")
    model = f"/v2/models/{settings.name}"
    paths |= {
        "/health": _get("Say whether the service is ready, and give the model's checksum."),
        "/v2": _get("Open Inference Protocol: describe the server."),
        "/v2/health/live": _get("Open Inference Protocol: say whether the server is running."),
        "/v2/health/ready": _get("Open Inference Protocol: say whether the server is ready."),
        model: _get("Open Inference Protocol: describe the model's tensors."),
        f"{model}/ready": _get("Open Inference Protocol: say whether the model is ready."),
        INFER.format(name=settings.name): _post(
            "Open Inference Protocol: predict.",
            infer,
            inference.example_request(form),
            _object({"outputs": ("array", "A tensor for each list that /predict gives.")}),
        ),
    }
    what = f"It serves {task.title}"
    what += f". Its target is {task.target.describe()}." if task.target else "."
    info = {"title": settings.name, "version": settings.checksum, "description": what}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": {"schemas": schemas}}
