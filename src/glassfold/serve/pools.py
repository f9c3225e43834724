"""Pools of worker processes, each with a queue.

A thread could not be stopped at a time limit, and would slow the others by holding Python's lock.
"""

import asyncio
import contextlib
import logging
import os
import pickle
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from glassfold.errors import GlassfoldError
from glassfold.serve import limits
from glassfold.serve.limits import Refusal
from glassfold.serve.messages import LENGTH_BYTES, Description, Reply, Settings, framed

_logger = logging.getLogger("glassfold.serve")
_ENDED = (asyncio.IncompleteReadError, ConnectionError)
_RETRY_SECONDS = 2


async def _exchange(worker: Process, message: bytes) -> Any:
    assert worker.stdin and worker.stdout
    worker.stdin.write(message)
    length = int.from_bytes(await worker.stdout.readexactly(LENGTH_BYTES))
    return pickle.loads(await worker.stdout.readexactly(length))


async def _kill(worker: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        worker.kill()
    await worker.communicate()


class Pool:
    """The workers for one kind of request. One that overruns or ends is replaced."""

    def __init__(self, kind: str, model: bytes, settings: Settings) -> None:
        """`model` is framed already, since all the pools share it."""
        self._kind, self._model, self._settings = kind, model, settings
        self._idle: asyncio.Queue[Process] = asyncio.Queue()
        self._workers: set[Process] = set()
        self._replacing: set[asyncio.Task[None]] = set()
        self._waiting = 0
        self.is_broken = False  # whether the last try to replace a worker failed

    async def add_worker(self) -> Description | None:
        """Start a worker. One that is for predictions describes the model."""
        # With -P and this path, it imports what this process would, and nothing from its folder.
        worker = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "glassfold.serve.worker"),
            stdin=PIPE,
            stdout=PIPE,
            limit=2**20,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # out of the reach of a terminal's Ctrl-C
        )
        self._workers.add(worker)
        try:
            said = await _exchange(worker, self._model + framed((self._settings, self._kind)))
        except _ENDED:
            said = GlassfoldError("A worker process ended before it had loaded the model.")
        if isinstance(said, GlassfoldError):
            await self._remove(worker)
            raise said
        self._idle.put_nowait(worker)
        return said

    async def _remove(self, worker: Process) -> None:
        await _kill(worker)
        self._workers.discard(worker)

    def _replace(self, worker: Process) -> None:
        async def replace() -> None:
            await self._remove(worker)
            while True:
                try:
                    await self.add_worker()
                except (GlassfoldError, OSError) as error:
                    self.is_broken = True
                    _logger.error("Cannot start a worker: %s", error)
                    await asyncio.sleep(_RETRY_SECONDS)
                else:
                    self.is_broken = False
                    return

        self._replacing.add(task := asyncio.create_task(replace()))
        task.add_done_callback(self._replacing.discard)

    async def _take(self) -> Process:
        """Wait for a worker, but not behind too many others, or for too long."""
        if self._waiting < limits.WAITING[self._kind]:
            self._waiting += 1
            try:
                async with asyncio.timeout(max(self._settings.timeout, limits.WAIT_SECONDS)):
                    while (worker := await self._idle.get()).returncode is not None:
                        self._replace(worker)
                    return worker
            except TimeoutError:
                pass
            finally:
                self._waiting -= 1
        message = "The service is busy with other requests of this kind. Try again soon."
        raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, message)

    async def ask(self, route: str, body: bytes, has_left: Callable[[], Awaitable[bool]]) -> Reply:
        """Return a worker's reply. `has_left` tells whether the client has stopped waiting."""
        worker, seconds = await self._take(), self._settings.timeout
        if self._kind != "small" and await has_left():
            self._idle.put_nowait(worker)
            raise Refusal(HTTPStatus.REQUEST_TIMEOUT, "The client has left.")
        reply = None
        try:
            async with asyncio.timeout(seconds + limits.GRACE_SECONDS * (self._kind == "question")):
                reply = await _exchange(worker, framed((route, body)))
            return reply
        except TimeoutError:
            message = f"This request took over {seconds:g} seconds, which is the limit. Ask less."
            raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, message) from None
        except _ENDED:
            _logger.error("A worker ended while it answered %s, and is replaced.", route)
            message = "The process that had this request ended, perhaps for lack of memory."
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, message) from None
        finally:
            if reply is None:
                self._replace(worker)
            else:
                self._idle.put_nowait(worker)

    async def close(self) -> None:
        for task in self._replacing:
            task.cancel()
        await asyncio.gather(*self._replacing, return_exceptions=True)
        await asyncio.gather(*map(_kill, self._workers))
