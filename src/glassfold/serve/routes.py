"""The service's routes. Those that need the model pass their bodies to a pool of workers."""

import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus
from importlib import metadata, resources
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from glassfold.drawing.markup import environment
from glassfold.errors import unknown
from glassfold.serve import documents
from glassfold.serve.guard import PAGE_HEADERS, json_response
from glassfold.serve.limits import Refusal
from glassfold.serve.log import DecisionLog
from glassfold.serve.messages import INFER, Description, Settings
from glassfold.serve.pools import Pool

Endpoint = Callable[[Request], Awaitable[Response]]
_logger = logging.getLogger("glassfold.serve")
_STATIC = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_UNREADY_SECONDS = 10  # after the log has failed; then requests may try it again


def _constant(content: str | bytes, kind: str = "text/html") -> Endpoint:
    async def endpoint(_: Request) -> Response:
        return Response(content, headers=PAGE_HEADERS, media_type=kind)

    return endpoint


def _document(document: object) -> Endpoint:
    return _constant(documents.written(document), "application/json")


async def _refused(request: Request, error: Exception) -> Response:
    if isinstance(error, Refusal):
        return json_response({"error": str(error)}, error.status)
    assert isinstance(error, HTTPException)
    if allowed := (error.headers or {}).get("Allow"):
        response = json_response({"error": f"This route takes only {allowed}."}, error.status_code)
        response.headers["allow"] = allowed
        return response
    return json_response({"error": "This model has no such route. They are listed at /docs."}, 404)


class Routes:
    def __init__(
        self,
        about: Description,
        settings: Settings,
        pools: Mapping[str, Pool],
        log: DecisionLog | None,
    ) -> None:
        self._about, self._settings, self._pools, self._log = about, settings, pools, log
        self._log_failed_at = -float("inf")

    def app(self) -> Starlette:
        about, name = self._about, self._settings.name
        routes = [
            Route(route, self._asking(route), methods=["POST"])
            for route in about.routes
            if route != INFER
        ]
        server = {"name": "glassfold", "version": metadata.version("glassfold"), "extensions": []}
        routes += [
            Route("/health", self._ready(task=about.task, checksum=self._settings.checksum)),
            Route("/openapi.json", _document(about.openapi)),
            Route("/v2", _document(server)),
            Route("/v2/health/live", _document({"live": True})),
            Route("/v2/health/ready", self._ready(live=True)),
        ]
        for model in "/v2/models/{name}", "/v2/models/{name}/versions/{version}":
            routes += [
                Route(model, self._of_model(_document(about.metadata))),
                Route(f"{model}/ready", self._of_model(self._ready(name=name))),
                Route(f"{model}/infer", self._of_model(self._asking(INFER)), methods=["POST"]),
            ]
        handlers = dict.fromkeys([Refusal, HTTPException], _refused)
        return Starlette(routes=routes + self._pages(), exception_handlers=handlers)

    def _pages(self) -> list[Route]:
        def page(template: str) -> Endpoint:
            given = self._about._asdict() | self._settings._asdict()
            return _constant(environment("serve").get_template(template).render(given))

        routes = [Route("/docs", page("docs.html"))]
        routes.append(Route("/", page("what-if.html" if self._about.page else "docs.html")))
        for file in (resources.files("glassfold.serve") / "static").iterdir():
            if kind := _STATIC.get(file.name.rpartition(".")[2]):
                routes.append(Route(f"/static/{file.name}", _constant(file.read_bytes(), kind)))
        return routes

    def _asking(self, route: str) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            body = request.scope["body"]
            pool, kind = "predictions", "small" if len(body) <= self._about.small_bytes else "large"
            if route == "/counterfactual":
                pool, kind = "questions", "question"
            reply = await self._pools[pool].ask(kind, route, body, request.is_disconnected)
            if reply.log_line:
                self._keep(reply.log_line)
            return json_response(reply.body, reply.status)

        return endpoint

    def _keep(self, line: bytes) -> None:
        """Log a decision. One that cannot be logged is not given."""
        assert self._log
        try:
            self._log.append(line)
            self._log_failed_at = -float("inf")
        except OSError as error:
            if self._log_failed_at < 0:
                _logger.error("Cannot write %s: %s.", self._log.path, error.strerror)
            self._log_failed_at = time.monotonic()
            message = f"No decision is given, since the log cannot be written: {error.strerror}."
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, message) from None

    def _ready(self, **more: Any) -> Endpoint:
        async def endpoint(_: Request) -> Response:
            if time.monotonic() < self._log_failed_at + _UNREADY_SECONDS:
                fault = "The log cannot be written."
            elif any(pool.is_broken for pool in self._pools.values()):
                fault = "A worker process cannot be started."
            else:
                return json_response({"ready": True, **more})
            return json_response(
                {"ready": False, "error": fault, **more}, HTTPStatus.SERVICE_UNAVAILABLE
            )

        return endpoint

    def _of_model(self, inner: Endpoint) -> Endpoint:
        """Answer only if the path has this model's name, and its checksum as any version."""
        own = {"name": self._settings.name, "version": self._settings.checksum}

        async def endpoint(request: Request) -> Response:
            for key, given in request.path_params.items():
                if given != own[key]:
                    error = unknown(f"model with the {key}", given[:80], [own[key]])
                    raise Refusal(HTTPStatus.NOT_FOUND, str(error))
            return await inner(request)

        return endpoint
