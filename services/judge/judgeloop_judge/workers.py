"""A pool of processes that call one Python function, and are killed if a call takes too long.

A thread that is stuck in sympy could not be killed. pebble's pool does not serve either, since it signals
only the worker's own pid, which leaves the processes that the function started running.
"""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from judgeloop_common.errors import InputError
from judgeloop_common.user_code.rewards import RewardSignature
from judgeloop_judge import worker

_LOAD_SECONDS = 300
_REAP_SECONDS = 5
_MAX_REPLY_BYTES = 16 * 2**20


class WorkerError(Exception):
    """The function raised, or its process died."""


class WorkerOutage(WorkerError):
    """The function raised `ConnectionError` or `TimeoutError`, which says nothing about its arguments."""


@dataclass(eq=False)
class _Worker:
    """A running worker.py, and the service's end of its socket."""

    process: asyncio.subprocess.Process
    replies: asyncio.StreamReader
    requests: asyncio.StreamWriter
    expired: bool = False
    """A call left processes behind, and that call's deadline has passed."""

    async def receive(self, request_id: str | None, timeout: float) -> dict[str, Any]:
        """Wait for the reply to a request. The id None stands for the loading of the function."""
        try:
            async with asyncio.timeout(timeout):
                reply = json.loads(await self.replies.readline())
        except (ValueError, RecursionError, ConnectionError):
            reply = None
        if not isinstance(reply, dict) or reply.get("id", "") != request_id:
            raise WorkerError("its process died, wrote to a descriptor not its own, or returned over 16 MiB")
        return reply

    async def end(self) -> None:
        """Kill the worker and all that it started."""
        assert self.process.stdin
        self.process.stdin.close()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_REAP_SECONDS):
                    await self.process.wait()
        finally:
            self.requests.transport.abort()
            with suppress(ProcessLookupError, PermissionError):  # in case the reaper was killed or stopped
                os.killpg(self.process.pid, signal.SIGKILL)


class WorkerPool:
    """A pool of up to `count` processes that call one function, or those of a list. They start as needed.

    Processes that a call leaves behind are killed with their worker at that call's deadline, or after the
    call that it is then busy with. To do so at once would reload a function that keeps a pool at every call.
    """

    def __init__(self, file: Path, function: str, count: int, timeout_seconds: float) -> None:
        self.signatures: list[RewardSignature] = []
        """There is one for each function, once a worker has loaded them."""
        self._file = file
        self._function = function
        self._timeout = timeout_seconds
        self._slots = asyncio.Semaphore(count)
        self._alive: set[_Worker] = set()
        self._idle: list[_Worker] = []
        self._ending: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def running(self, *, check: bool) -> AsyncIterator[None]:
        """End all workers when the block ends. With `check`, first make sure that the function loads."""
        try:
            if check:
                try:
                    self._idle.append(await self._start())
                except WorkerError as error:
                    raise InputError(f"Cannot load `{self._function}` from {self._file}: {error}") from None
            yield
        finally:
            for each in list(self._alive):
                self._retire(each)
            if self._ending:
                await asyncio.wait(self._ending)

    async def call(self, **arguments: Any) -> Any:
        """Call the function in a worker, and return its result. Raises `TimeoutError` or `WorkerError`."""
        return (await self.call_function(0, arguments, self._timeout))["result"]

    async def call_function(self, number: int, arguments: dict[str, Any], timeout: float) -> dict[str, Any]:
        """Call one function of a list, and return the worker's whole reply. It raises as `call` does."""
        async with self._slots:
            for dead in [each for each in self._idle if each.replies.at_eof()]:
                self._retire(dead)
            chosen = self._idle.pop() if self._idle else await self._start()
            reply = await self._ask(chosen, {"function": number, "arguments": arguments}, timeout)
        if "error" in reply:
            raise (WorkerOutage if reply["outage"] else WorkerError)(reply["error"])
        return reply

    async def _ask(self, chosen: _Worker, request: dict[str, Any], timeout: float) -> dict[str, Any]:
        """Send a request to a worker, which becomes idle again only if it answers in time."""
        loop, request_id = asyncio.get_running_loop(), uuid.uuid4().hex
        deadline = loop.time() + timeout
        try:
            chosen.requests.write(json.dumps({"id": request_id, **request}).encode() + b"\n")
            reply = await chosen.receive(request_id, timeout)
        except BaseException:
            self._retire(chosen)
            raise
        if reply["left_processes"]:
            loop.call_at(deadline, self._expire, chosen)
        if chosen.expired:
            self._retire(chosen)
        else:
            self._idle.append(chosen)
        return reply

    async def _start(self) -> _Worker:
        ours, theirs = socket.socketpair()
        with theirs:
            replies, requests = await asyncio.open_unix_connection(sock=ours, limit=_MAX_REPLY_BYTES)
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-u", worker.__file__),
                *(self._file, self._function, str(theirs.fileno())),
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the service
            )
        started = _Worker(process, replies, requests)
        self._alive.add(started)
        try:
            reply = await started.receive(None, _LOAD_SECONDS)
            if "error" in reply:
                raise WorkerError(reply["error"])
            self.signatures = [RewardSignature(**each) for each in reply["signatures"]]
        except BaseException as error:
            self._retire(started)
            if isinstance(error, TimeoutError):
                raise WorkerError(f"it did not load within {_LOAD_SECONDS} s") from None
            raise
        return started

    def _expire(self, overdue: _Worker) -> None:
        overdue.expired = True
        if overdue in self._idle:
            self._retire(overdue)

    def _retire(self, retired: _Worker) -> None:
        """End a worker in the background, so that nothing that it started can hold up a call."""
        if retired in self._idle:
            self._idle.remove(retired)
        if retired in self._alive:
            self._alive.remove(retired)
            ending = asyncio.create_task(retired.end())
            self._ending.add(ending)
            ending.add_done_callback(self._ending.discard)
