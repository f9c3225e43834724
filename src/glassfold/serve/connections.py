"""uvicorn's handling of a connection, with limits on the size and the time of the headers."""

import asyncio
import re

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from glassfold.serve import limits

_UPGRADE = re.compile(rb"\r\nupgrade:[^\r]*", re.IGNORECASE)


class Connection(HttpToolsProtocol):
    _head_bytes: int | None = 0  # so far; None while a body is read
    _bodies = 0  # how many requests have got as far as their body

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch(idle_after=0)

    def _watch(self, idle_after: int | None) -> None:
        """Close the connection if, twice running, it has nothing to answer and no new request."""

        def look() -> None:
            is_idle = self.cycle is None or self.cycle.response_complete
            if is_idle and self._bodies == idle_after:
                self.transport.close()
            else:
                self._watch(self._bodies if is_idle else None)

        self._timer = self.loop.call_later(limits.HEADER_SECONDS, look)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            head, gap, rest = data.partition(b"\r\n\r\n")
            self._head_bytes += len(head)
            if self._head_bytes > limits.HEADER_BYTES:
                self.send_400_response(f"The headers have over {limits.HEADER_BYTES:,} bytes.")
                return
            # Java's client offers HTTP/2 by default, and the parser would then drop the body.
            data = _UPGRADE.sub(b"", head) + gap + rest
        super().data_received(data)

    def on_headers_complete(self) -> None:
        self._head_bytes, self._bodies = None, self._bodies + 1
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()
