"""Calls a function in other processes, which can be killed. A thread that is stuck in sympy cannot be."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from judgeloop_common.errors import InputError
from judgeloop_judge import worker

_LOAD_SECONDS = 300
_MAX_REPLY_BYTES = 16 * 2**20


class WorkerError(Exception):
    """The function raised, or its process died."""


class WorkerOutage(WorkerError):
    """The function raised `ConnectionError` or `TimeoutError`, which says nothing about its arguments."""


class Workers:
    """Up to `count` processes, started as they are needed."""

    def __init__(self, file: Path, function: str, count: int, timeout_seconds: float) -> None:
        self._file = file
        self._function = function
        self._timeout = timeout_seconds
        self._slots = asyncio.Semaphore(count)
        self._idle: list[asyncio.subprocess.Process] = []

    @asynccontextmanager
    async def running(self, *, check: bool) -> AsyncIterator[None]:
        """With `check`, a function that does not load is an error now instead of at the first call."""
        try:
            if check:
                try:
                    self._idle.append(await self._start())
                except WorkerError as error:
                    raise InputError(f"Cannot load `{self._function}` from {self._file}: {error}") from None
            yield
        finally:
            await asyncio.gather(*map(_end, self._idle))

    async def call(self, **arguments: Any) -> Any:
        """The function's result. Raises `TimeoutError` or `WorkerError`."""
        async with self._slots:
            self._idle = [process for process in self._idle if process.returncode is None]
            process = self._idle.pop() if self._idle else await self._start()
            assert process.stdin
            process.stdin.write(json.dumps(arguments).encode() + b"\n")
            reply = await _receive(process, self._timeout)
            self._idle.append(process)
        if "error" in reply:
            raise (WorkerOutage if reply["outage"] else WorkerError)(reply["error"])
        return reply["result"]

    async def _start(self) -> asyncio.subprocess.Process:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", worker.__file__, self._file, self._function, str(self._timeout)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            limit=_MAX_REPLY_BYTES,
            start_new_session=True,  # Ctrl-C is for the service
        )
        try:
            reply = await _receive(process, _LOAD_SECONDS)
        except TimeoutError:
            raise WorkerError(f"it did not load within {_LOAD_SECONDS} s") from None
        if "error" in reply:
            await _end(process)
            raise WorkerError(reply["error"])
        return process


async def _receive(process: asyncio.subprocess.Process, timeout: float) -> Any:
    assert process.stdout
    try:
        async with asyncio.timeout(timeout):
            return json.loads(await process.stdout.readline())
    except BaseException as error:
        await _end(process)
        if isinstance(error, ValueError):
            raise WorkerError("its process died, or returned more than 16 MiB") from None
        raise


async def _end(process: asyncio.subprocess.Process) -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    await process.communicate()
