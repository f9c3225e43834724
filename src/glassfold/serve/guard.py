"""Reads each request's body, and first refuses what comes from other sites, or is large or slow."""

import asyncio
import contextlib
import ipaddress
from collections.abc import Iterable
from http import HTTPStatus

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from glassfold.serve import documents, limits
from glassfold.serve.limits import Refusal

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "cache-control": "no-store",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
}
PAGE_HEADERS = _HEADERS | {"content-security-policy": _POLICY, "referrer-policy": "same-origin"}
_LINGER_SECONDS = 2


def json_response(content: object, status: int = HTTPStatus.OK) -> Response:
    """`content` is a document, or its bytes."""
    body = content if isinstance(content, bytes) else documents.written(content)
    will_pass = status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
    headers = _HEADERS | {"retry-after": "1"} if will_pass else _HEADERS
    return Response(body, int(status), headers, "application/json")


def host_name(authority: str) -> str:
    """Return a Host header's name or address, without its port.

    >>> host_name("Example.com.:80"), host_name("[::1]:8000")
    ('example.com', '::1')
    """
    name, _, port = authority.rpartition(":")
    has_port = name and (port.isdigit() or not port) and (":" not in name or name.endswith("]"))
    return (name if has_port else authority).strip("[]").removesuffix(".").lower()


def _is_address(name: str) -> bool:
    try:
        return bool(ipaddress.ip_address(name).version)
    except ValueError:
        return False


class Guard:
    """ASGI middleware. A request that it lets through has its whole body in `scope["body"]`."""

    def __init__(self, app: ASGIApp, hosts: Iterable[str]) -> None:
        """`hosts` are the names by which the service may be called. Any address will do, since
        only a name can be pointed here by another site's DNS."""
        self._app, self._bytes_in_hand = app, 0
        self._allowed = set(map(host_name, hosts))
        self._usual = self._allowed | {"localhost", "127.0.0.1", ""}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = {
            key.decode("latin-1"): value.decode("latin-1") for key, value in scope["headers"]
        }
        body = bytearray()
        try:
            self._check_site(scope["method"], headers)
            _check_content(scope["method"], headers)
            if await self._read(receive, body):
                await self._app({**scope, "body": bytes(body)}, receive, send)
        except Refusal as refusal:
            await _refuse(refusal, receive, send)
        finally:
            self._bytes_in_hand -= len(body)

    def _check_site(self, method: str, headers: dict[str, str]) -> None:
        name = host_name(host := headers.get("host", ""))
        if not (name in self._usual or "*" in self._allowed or _is_address(name)):
            raise Refusal(
                HTTPStatus.FORBIDDEN,
                f"This service does not answer to the name {name[:80]!r}. If that is its name, "
                "start it with --allow-host NAME.",
            )
        site = headers.get("sec-fetch-site", "none")
        is_link = method == "GET" and headers.get("sec-fetch-dest") == "document"
        is_foreign = site not in ("none", "same-origin") and not is_link
        # A proxy may have changed the Host, but a browser's own word is then enough.
        if "origin" in headers and headers["origin"].partition("://")[2].lower() != host.lower():
            origin = host_name(headers["origin"].partition("://")[2])
            is_foreign = site != "same-origin" or origin not in self._allowed
        if is_foreign:
            raise Refusal(HTTPStatus.FORBIDDEN, "Requests from other sites' pages are refused.")

    async def _read(self, receive: Receive, body: bytearray) -> bool:
        """Read the body into `body`, and tell whether the client is still there."""
        now = asyncio.get_running_loop().time
        deadline = now() + limits.BODY_SECONDS
        while True:
            try:
                async with asyncio.timeout_at(min(deadline, now() + limits.PAUSE_SECONDS)):
                    message = await receive()
            except TimeoutError:
                raise Refusal(HTTPStatus.REQUEST_TIMEOUT, "The body came too slowly.") from None
            body += (part := message.get("body", b""))
            self._bytes_in_hand += len(part)
            limits.check_size(len(body), limits.BODY_BYTES, "bytes")
            if not message.get("more_body"):
                return bool(message["type"] == "http.request")
            if self._bytes_in_hand > limits.BYTES_IN_HAND and len(body) > 2**16:
                raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, "The service is full. Try again soon.")


def _check_content(method: str, headers: dict[str, str]) -> None:
    limits.check_size(
        int(headers.get("content-length", "").lstrip("0") or 0), limits.BODY_BYTES, "bytes"
    )
    if method != "POST":
        return
    # A form on another site can send other types, even from a browser that names no origin.
    kind = headers.get("content-type", "application/json").partition(";")[0].strip().lower()
    if kind != "application/json":
        raise Refusal(
            HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
            "Send JSON, with the header Content-Type: application/json.",
        )
    if headers.get("content-encoding", "identity") != "identity":
        raise Refusal(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "Send the body uncompressed.")
    if "inference-header-content-length" in headers:
        raise Refusal(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "Send tensors as JSON, not as binary.")


async def _refuse(refusal: Refusal, receive: Receive, send: Send) -> None:
    """Reply at once, and then discard the body for a while. If the connection were closed on a
    client that is still sending, it would see a reset and not the reply."""
    reply = json_response({"error": str(refusal)}, refusal.status)
    start = {"status": reply.status_code, "headers": reply.raw_headers}
    await send({"type": "http.response.start", **start})
    await send({"type": "http.response.body", "body": reply.body, "more_body": True})
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_LINGER_SECONDS):
            while (await receive()).get("more_body"):
                pass
    await send({"type": "http.response.body"})
