"""Starts and stops the service: its socket, its workers, and uvicorn in a thread."""

import asyncio
import contextlib
import errno
import ipaddress
import math
import numbers
import re
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self, final

import uvicorn

from glassfold.data.conventions import conventions
from glassfold.data.notes import warn
from glassfold.errors import GlassfoldError, whole_number
from glassfold.files import PathLike, check_writable
from glassfold.formats.endings import check_ending
from glassfold.serve import limits
from glassfold.serve.connections import Connection
from glassfold.serve.guard import Guard
from glassfold.serve.log import DecisionLog
from glassfold.serve.messages import Settings, framed
from glassfold.serve.pools import Pool
from glassfold.serve.routes import Routes
from glassfold.tasks.capabilities import GivesReasons, HasDomain


def _listen(host: str, port: int) -> socket.socket:
    if whole_number("The port", port, least=0) > 65535:
        raise GlassfoldError(f"The port must be at most 65535, not {port}.")
    if not isinstance(host, str) or not host.strip():
        raise GlassfoldError("The host must be an address, such as 127.0.0.1, or 0.0.0.0 for all.")
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise GlassfoldError(
                f"Port {port} of {host} is in use. Stop the program that has it, or choose "
                "another with --port."
            ) from None
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise GlassfoldError(f"Cannot listen on port {port} of {host}: {cause}.") from None
    # Connections inherit this. Without it, each reply waits 40 ms between its head and its body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def settings_of(
    name: str | None,
    file: Path | None,
    checksum: str,
    strict: bool,
    timeout: float,
    log: PathLike | None,
) -> Settings:
    """Check the user's options. A model with no `name` takes that of its `file`."""
    if not (isinstance(timeout, numbers.Real) and 0 < timeout < math.inf):
        raise GlassfoldError(f"The timeout must be seconds above 0, not {timeout!r}.")
    if name is None:
        name = re.sub(r"[^A-Za-z0-9_.-]+", "-", file.stem if file else "").strip(".-") or "model"
    if not re.fullmatch(r"\w[\w.-]*", str(name), re.ASCII):
        raise GlassfoldError(
            f"The name {name!r} is part of an address, so it may have only letters, digits, "
            "underscores, full stops and hyphens."
        )
    if log is not None:
        check_ending(log, [".jsonl"])
        check_writable(log, [file])
    declared = conventions()  # which a worker process would not inherit
    decimal = {None: None, ".": "point", ",": "comma"}[declared.decimal]
    dates = {None: None, True: "day-first", False: "month-first"}[declared.day_first]
    is_logged = log is not None
    return Settings(str(name), checksum, bool(strict), float(timeout), is_logged, decimal, dates)


@final
class Service:
    """A model that is being served at `url`, until `stop` or the end of a `with` block."""

    def __init__(
        self,
        model: Any,
        settings: Settings,
        address: tuple[str, int],
        allowed_hosts: Sequence[str],
        log: PathLike | None,
        workers: int,
    ) -> None:
        if settings.strict:
            GivesReasons.require(model._task, "The option strict")
        self._settings, self._workers = settings, whole_number("workers", workers)
        self._sizes = {"predictions": 2 * workers}
        self._sizes |= {"questions": workers} if isinstance(model._task, HasDomain) else {}
        self._hosts, self._model = [*allowed_hosts, address[0]], framed(model)
        self._ready: Future[None] = Future()
        self._is_stopping, self._has_stopped = threading.Event(), threading.Event()
        self._server: uvicorn.Server | None = None
        with contextlib.ExitStack() as on_failure:
            self._socket = on_failure.enter_context(_listen(*address))
            self._log = None if log is None else DecisionLog(log)
            host, port, *_ = self._socket.getsockname()
            if not (bound := ipaddress.ip_address(host)).is_loopback:
                self._hosts.append(socket.gethostname())
                warn(f"Whoever can reach port {port} can use the model: there is no password.")
            host = ("127.0.0.1" if bound.version == 4 else "::1") if bound.is_unspecified else host
            self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
            threading.Thread(target=self._run, name="glassfold serve", daemon=True).start()
            on_failure.callback(self.stop)
            self._ready.result()
            on_failure.pop_all()

    def _run(self) -> None:
        try:
            asyncio.run(self._serve())
        except BaseException as error:
            if self._ready.done():
                raise
            self._ready.set_exception(error)
        finally:
            self._socket.close()
            if self._log:
                self._log.sync()
            self._has_stopped.set()

    async def _serve(self) -> None:
        pools = {
            name: Pool(name, self._workers, self._model, self._settings) for name in self._sizes
        }
        try:
            starts = (pools[name].add_worker() for name, n in self._sizes.items() for _ in range(n))
            said: list[Any] = await asyncio.gather(*starts, return_exceptions=True)
            for error in (each for each in said if isinstance(each, BaseException)):
                raise error
            app = Routes(said[0], self._settings, pools, self._log).app()
            longest = limits.BODY_SECONDS + limits.WAIT_SECONDS + 2 * self._settings.timeout
            config = uvicorn.Config(
                Guard(app, self._hosts),
                http=Connection,
                ws="none",
                lifespan="off",
                interface="asgi3",
                log_config=None,
                log_level="error",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_graceful_shutdown=math.ceil(longest),
            )
            self._server = uvicorn.Server(config)
            self._server.should_exit = self._is_stopping.is_set()
            self._ready.set_result(None)
            await self._server.serve([self._socket])
        finally:
            await asyncio.gather(*(pool.close() for pool in pools.values()))

    def _ask_to_stop(self) -> None:
        self._is_stopping.set()
        if self._server:
            self._server.should_exit = True

    def stop(self) -> None:
        """Take no more requests, finish those in hand, and end the workers."""
        self._ask_to_stop()
        self._has_stopped.wait()

    @contextlib.contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        """In this block Ctrl-C and SIGTERM stop the service. A second Ctrl-C does not wait."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def handle(number: int, _: object) -> None:
            if number == signal.SIGINT and self._is_stopping.is_set():
                raise KeyboardInterrupt
            self._ask_to_stop()

        wakeup = signal.set_wakeup_fd(-1)  # through it, the command line ends at once on Ctrl-C
        before = {each: signal.signal(each, handle) for each in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            signal.set_wakeup_fd(wakeup)
            for each, handler in before.items():
                signal.signal(each, handler or signal.SIG_DFL)

    def wait(self) -> None:
        """Print the address, and return once the service has stopped on Ctrl-C or SIGTERM."""
        with self._stopping_on_signals():
            name = self._settings.name
            print(f"Serving {name} at {self.url} until Ctrl-C.", file=sys.stderr, flush=True)
            while not self._has_stopped.wait(0.2):  # on Windows, no signal ends a longer wait
                pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<Service at {self.url}{', stopped' * self._has_stopped.is_set()}>"
