"""Pools of worker processes, for which requests wait in turn.

A thread could not be stopped at a time limit, and would slow the others by holding Python's lock.
"""

import asyncio
import contextlib
import logging
import os
import pickle
import sys
from asyncio.subprocess import PIPE, Process
from collections import Counter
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
    """The workers for predictions, or for questions. One that overruns or ends is replaced.

    A request is "small", "large" or a "question". Only `share` workers at a time take those that
    are not small, so any others are always there for the small ones.
    """

    def __init__(self, purpose: str, share: int, model: bytes, settings: Settings) -> None:
        """`model` is framed already, since both pools have it."""
        self._purpose, self._model, self._settings = purpose, model, settings
        self._share = asyncio.Semaphore(share)
        self._idle: asyncio.Queue[Process] = asyncio.Queue()
        self._workers: set[Process] = set()
        self._replacing: set[asyncio.Task[None]] = set()
        self._waiting = Counter[str]()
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
            said = await _exchange(worker, self._model + framed((self._settings, self._purpose)))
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

    def _replace(self, worker: Process) -> asyncio.Task[None]:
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
        return task

    async def _take(self, kind: str, held: contextlib.ExitStack) -> Process:
        """Wait for a worker, but not behind too many others, or for too long."""
        if self._waiting[kind] < limits.WAITING[kind]:
            self._waiting[kind] += 1
            try:
                async with asyncio.timeout(max(self._settings.timeout, limits.WAIT_SECONDS)):
                    if kind != "small":
                        await self._share.acquire()
                        held.callback(self._share.release)
                    while (worker := await self._idle.get()).returncode is not None:
                        self._replace(worker)
                    return worker
            except TimeoutError:
                pass
            finally:
                self._waiting[kind] -= 1
        message = "The service is busy with other requests of this kind. Try again soon."
        raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, message)

    async def ask(
        self, kind: str, route: str, body: bytes, has_left: Callable[[], Awaitable[bool]]
    ) -> Reply:
        """Return a worker's reply. `has_left` tells whether the client has stopped waiting."""
        with contextlib.ExitStack() as held:
            worker = await self._take(kind, held)
            if kind != "small" and await has_left():
                self._idle.put_nowait(worker)
                raise Refusal(HTTPStatus.REQUEST_TIMEOUT, "The client has left.")
            try:
                reply = await self._answer(worker, kind, route, body)
            except BaseException:
                share = held.pop_all()  # it stays taken until there is a worker to go with it
                self._replace(worker).add_done_callback(lambda _: share.close())
                raise
            self._idle.put_nowait(worker)
            return reply

    async def _answer(self, worker: Process, kind: str, route: str, body: bytes) -> Reply:
        seconds = self._settings.timeout
        try:
            async with asyncio.timeout(seconds + limits.GRACE_SECONDS * (kind == "question")):
                return await _exchange(worker, framed((route, body)))
        except TimeoutError:
            message = f"This request took over {seconds:g} seconds, which is the limit. Ask less."
            raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, message) from None
        except _ENDED:
            _logger.error("A worker ended while it answered %s, and is replaced.", route)
            message = "The process that had this request ended, perhaps for lack of memory."
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, message) from None

    async def close(self) -> None:
        for task in self._replacing:
            task.cancel()
        await asyncio.gather(*self._replacing, return_exceptions=True)
        await asyncio.gather(*map(_kill, self._workers))
