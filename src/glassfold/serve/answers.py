"""Answers requests with a model, from the bytes of a body to those of a response."""

import contextlib
import functools
import re
import traceback
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from glassfold.data.conventions import reading
from glassfold.data.notes import Note, holding_notes
from glassfold.errors import MALFORMED, GlassfoldError, raise_if_ours
from glassfold.limits import DefaultTimeout
from glassfold.serve import documents, inference, log, what_if
from glassfold.serve.forms import form_of
from glassfold.serve.limits import Refusal
from glassfold.serve.messages import INFER, Reply, Settings, error_reply
from glassfold.serve.requests import keys_by_route
from glassfold.tasks.capabilities import GivesReasons

_SOURCE = re.compile(r"\b([Tt]he) (?:DataFrame|list|array|records)\b")
_SEARCH_SECONDS = 10
# No series can be made up that every forecast takes, so its answer's form is given here.
_FORECAST: dict[str, Any] = {"predictions": [0.0], "dates": [""], "lower": [0.0], "upper": [0.0]}
_FORECAST |= {"coverage": 0.9, "flags": [[]]}


def reworded(message: str) -> str:
    """Call the data by the name that a client knows, and cut short any long value."""
    message = _SOURCE.sub(r"\1 request", message)
    return message if len(message) < 2000 else f"{message[:1000]} … {message[-500:]}"


class Answers:
    """The routes that need the model. `model` is a `Model`, whose package imports this one."""

    def __init__(self, model: Any, settings: Settings) -> None:
        self.model, self.task, self.settings = model, model._task, settings
        declared = {"decimal": settings.decimal, "dates": settings.dates}
        self._reading: dict[str, Any] = {key: value for key, value in declared.items() if value}
        self.form = form_of(self.task)
        self.keys = keys_by_route(self.task, self.form)
        self.routes: dict[str, Callable[[dict[str, Any]], Reply]] = {"/predict": self._predict}
        self.routes[INFER] = self._infer
        if "/counterfactual" in self.keys:
            self.routes["/counterfactual"] = self._counterfactual
        if isinstance(self.task, GivesReasons):
            self.routes["/what-if"] = self._what_if
            self._claims = what_if.claims_of(self.task, model.claims)

    @functools.cached_property
    def sample(self) -> dict[str, Any]:
        """An answer with the keys that this model gives."""
        signed = {"checksum": self.settings.checksum}
        if self.form.example is None:
            return _FORECAST | ({"series": [""]} if self.task.naming else {}) | signed
        reasons = {"reasons": 1} if isinstance(self.task, GivesReasons) else {}
        try:
            answer = self.decide({"rows": self.form.example} | reasons)
        except GlassfoldError:  # real rows may do, where a made-up one does not
            return {"predictions": [0.0]} | signed
        return {key: value for key, value in answer.items() if key != "notes"}

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        return inference.model_metadata(self.settings.name, self.form, self.sample)

    def warm_up_search(self) -> None:
        if self.form.example:
            with contextlib.suppress(GlassfoldError):  # a quantity needs a range to reach
                self._counterfactual({"rows": self.form.example, "timeout": 0.01})

    def reply(self, route: str, body: bytes) -> Reply:
        try:
            try:
                with reading(**self._reading):
                    return self.routes[route](documents.parse(body))
            except MALFORMED as error:
                raise_if_ours(error)
                cause = f"{type(error).__name__}: {error}"
                raise GlassfoldError(f"The model cannot take this request ({cause}).") from None
        except GlassfoldError as error:
            status = error.status if isinstance(error, Refusal) else HTTPStatus.UNPROCESSABLE_ENTITY
            return error_reply(status, reworded(str(error)))
        except Exception:
            traceback.print_exc()
            message = "This is a fault in glassfold. The service has printed its traceback."
            return error_reply(HTTPStatus.INTERNAL_SERVER_ERROR, message)

    def checked(self, document: dict[str, Any]) -> dict[str, Any]:
        """Return a request to `/predict` as it is answered, logged and replayed."""
        request = self.keys["/predict"].checked(document)
        return request | {"strict": True} if self.settings.strict else request

    def decide(self, request: dict[str, Any]) -> dict[str, Any]:
        options = {key: value for key, value in request.items() if key not in ("rows", "id")}
        with holding_notes() as notes:
            if "future" in options:
                options["future"] = self.form.as_data(options["future"]) or None
            answer = self.model.predict(self.form.as_data(request["rows"]), **options).to_dict()
        return self._signed(answer, request, notes)

    def _signed(
        self, answer: dict[str, Any], request: dict[str, Any], notes: list[Note]
    ) -> dict[str, Any]:
        answer["checksum"] = self.settings.checksum
        if "id" in request:
            answer["id"] = request["id"]
        if texts := [reworded(note.text) for note in notes if note.kind != "choice"]:
            answer["notes"] = list(dict.fromkeys(texts))
        return answer

    def _logged(
        self, route: str, request: dict[str, Any], answer: dict[str, Any], response: object
    ) -> Reply:
        is_logged = self.settings.is_logged
        line = log.line_of(route, request, answer, self._reading) if is_logged else b""
        return Reply(HTTPStatus.OK, documents.written(response), line)

    def _predict(self, document: dict[str, Any]) -> Reply:
        answer = self.decide(request := self.checked(document))
        return self._logged("/predict", request, answer, answer)

    def _infer(self, document: dict[str, Any]) -> Reply:
        answer = self.decide(request := self.checked(inference.as_request(document, self.form)))
        response = inference.as_response(answer, document, self.metadata)
        return self._logged(INFER.format(name=self.settings.name), request, answer, response)

    def _what_if(self, document: dict[str, Any]) -> Reply:
        if len((request := self.checked(document))["rows"]) > 1:
            raise GlassfoldError("This route takes one row. For several, use /predict.")
        answer = self.decide(request)
        with holding_notes():
            standing = what_if.standing(self.task, self._claims, request["rows"][0])
        return self._logged("/what-if", request, answer, answer | standing)

    def _counterfactual(self, document: dict[str, Any]) -> Reply:
        request = self.keys["/counterfactual"].checked(document)
        options = {key: value for key, value in request.items() if key not in ("rows", "id")}
        rows, most = request["rows"], self.settings.timeout / request.get("count", 1)
        if "row" not in options and len(rows) > 1:
            raise GlassfoldError('Say which of the rows to change, as with "row": 1.')
        if options.setdefault("timeout", DefaultTimeout(min(most, _SEARCH_SECONDS))) > most:
            raise GlassfoldError(
                f"The timeout, times the count, may be at most {self.settings.timeout:g} seconds."
            )
        row = options.setdefault("row", 1)
        if self.settings.strict and row <= len(rows):
            (flags,) = self.decide({"rows": [rows[row - 1]], "strict": True})["flags"]
            if flags:
                raise GlassfoldError(
                    "The service is strict, so this row has no decision to change. Correct its "
                    f"flagged cells: {', '.join(flags)}."
                )
        with holding_notes() as notes:
            found = self.model.explain(self.form.as_data(rows), counterfactual=True, **options)
        answer = self._signed(found.to_dict(), request, notes)
        return Reply(HTTPStatus.OK, documents.written(answer))
