"""Starts child processes that cannot outlive their owner. guard.py does the watching."""

import asyncio
import os
import signal
import subprocess
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import IO, Any

from judgeloop_common.process import guard


@asynccontextmanager
async def child_process(
    command: Sequence[str],
    *,
    env: Mapping[str, str | None] | None = None,
    output: IO[Any] | int | None = None,
    pass_fds: Sequence[int] = (),
    grace_seconds: float = guard.GRACE_SECONDS[guard.SUPERVISED],
) -> AsyncIterator[asyncio.subprocess.Process]:
    """Run `command` inside the block, with `env` added to its environment. None removes a variable.

    When the block ends, or this process is killed, the command gets SIGTERM, and after the grace it
    and everything that it started get SIGKILL. It has a session of its own, so Ctrl-C reaches only
    the owner, which decides the order of stopping. Death by signal N reads as exit code 128 + N.
    """
    process = await asyncio.create_subprocess_exec(
        *guard.guarded(list(command), guard.SUPERVISED),
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=None if output is None else subprocess.STDOUT,
        env={name: value for name, value in {**os.environ, **(env or {})}.items() if value is not None},
        pass_fds=pass_fds,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        try:
            with suppress(ProcessLookupError, TimeoutError):
                process.terminate()
                async with asyncio.timeout(grace_seconds):
                    await exit_code(process)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


async def exit_code(process: asyncio.subprocess.Process) -> int:
    """Wait for the process alone. `process.wait()` also waits for whoever inherited its pipes."""
    while process.returncode is None:
        await asyncio.sleep(0.05)
    return process.returncode


def describe_exit(code: int) -> str:
    """Say how a process ended, in words that follow its name."""
    if code in (128 + signal.SIGKILL, -signal.SIGKILL):
        return "was killed (SIGKILL, which often means that memory ran out)"
    return f"exited with code {code}"
