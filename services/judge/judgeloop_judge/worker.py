"""One process of the pool in workers.py: `worker.py FILE FUNCTION SOCKET`.

It answers each line of JSON on the socket with a line, and is really two processes. The runner loads and
calls the function. Its parent, the reaper, runs no code of the user's, and kills all that the runner started
once the runner or the standard input ends. That input is a pipe from the service, which the kernel closes
however the service ends.

The reaper leads a process group. It does more than judgeloop_common's guard, since it also finds the daemons
that have left that group. This file imports no third-party library, so that it starts quickly.
"""

import asyncio
import base64
import ctypes
import inspect
import json
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from judgeloop_common.user_code.loading import load_from_file
from judgeloop_common.user_code.rewards import RewardSignature

_PR_SET_CHILD_SUBREAPER = 36


class Function:
    """A loaded function, which is called with a dictionary of arguments and gets those that it names."""

    def __init__(self, function: Callable[..., Any], runner: asyncio.Runner) -> None:
        self.signature = RewardSignature.of(function)
        self._function = function
        self._runner = runner
        parameters = inspect.signature(function).parameters.values()
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)

    def call(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the `result`, with the `metrics` and `columns` that a function for TRL has logged."""
        metrics: dict[str, Any] = {}
        columns: dict[str, list[Any]] = {}
        if self.signature.convention == "trl":
            arguments |= {
                "trainer_state": SimpleNamespace(**arguments["trainer_state"]),
                "log_metric": lambda name, value: metrics.update({name: value}),
                "log_extra": lambda column, values: columns.update({column: list(values)}),
            }
        named = {
            key: value
            for key, value in arguments.items()
            if self._takes_any or key in self.signature.parameters
        }
        if self.signature.convention == "judgeloop":
            for key in named.keys() & {"images", "response_images"}:
                named[key] = [base64.b64decode(image) for image in named[key]]
        with ending_forks():
            result = self._function(**named)
        if inspect.iscoroutine(result):
            result = self._runner.run(_finish(result))
        return {"result": result, "metrics": metrics, "columns": columns}


def load(file: Path, name: str) -> list[Function]:
    """Load the function, or the list of functions, that the file has under this name."""
    with ending_forks():
        loaded = load_from_file(file, name)
    runner = asyncio.Runner()
    is_list = isinstance(loaded, list | tuple) and len(loaded) > 0
    return [Function(function, runner) for function in (loaded if is_list else [loaded])]


async def _finish(coroutine: Coroutine[Any, Any, Any]) -> Any:
    with ending_forks():
        return await coroutine


def _as_json(value: Any) -> Any:
    """Rewards often come as arrays or tensors, or as their scalars."""
    return value.tolist() if hasattr(value, "tolist") else float(value)


@contextmanager
def ending_forks() -> Iterator[None]:
    """Make a forked child that leaves the block exit, with the status that a script of its own would have."""
    parent, status = os.getpid(), 0
    try:
        yield
    except SystemExit as stop:
        status = stop.code & 0xFF if isinstance(stop.code, int) else int(stop.code is not None)
        raise
    except BaseException:
        status = 1
        if os.getpid() != parent:
            traceback.print_exc()
        raise
    finally:
        if os.getpid() != parent:
            try:
                sys.stdout.flush()
            finally:
                os._exit(status)


def descendants(pid: int) -> set[int]:
    """Return the pids of all processes below this one. Only Linux lists them."""
    found: set[int] = set()
    with suppress(OSError):  # it has just ended
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            with suppress(OSError):
                found.update(map(int, listing.read_text().split()))
    return found.union(*map(descendants, found))


def serve(file: Path, name: str, service: socket.socket) -> None:
    """Answer requests, as the runner. A reply repeats the request's id, and says if processes were left."""
    reaper = os.getppid()

    def leave_socket() -> None:
        with suppress(OSError):  # a grandchild has none
            os.close(service.detach())

    def send(reply: str) -> None:
        service.sendall(reply.encode() + b"\n")

    os.register_at_fork(after_in_child=leave_socket)
    try:
        functions = load(file, name)
    except BaseException as error:
        return send(json.dumps({"id": None} | _error_reply(error)))
    started_by_loading = descendants(reaper)
    send(json.dumps({"id": None, "signatures": [vars(function.signature) for function in functions]}))
    for line in service.makefile("rb"):
        request = json.loads(line)
        try:
            outcome = functions[request["function"]].call(request["arguments"])
        except BaseException as error:
            outcome = _error_reply(error)
        signal.alarm(0)  # one that the function left set would strike in another request
        header = {"id": request["id"], "left_processes": not descendants(reaper) <= started_by_loading}
        try:
            reply = json.dumps(header | outcome, default=_as_json)
        except Exception as error:
            reply = json.dumps(header | _error_reply(error))
        send(reply)
    return None


def _error_reply(error: BaseException) -> dict[str, Any]:
    outage = isinstance(error, ConnectionError | TimeoutError)
    return {"error": f"{type(error).__name__}: {error}", "outage": outage}


def reap(runner: int) -> None:
    """Wait for the runner to end, as the reaper, and then kill all that it started.

    The last step kills this process's own group, which is all that can be done outside Linux.
    """
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # the function may signal its whole group
        signal.signal(number, signal.SIG_IGN)

    def watch_service() -> None:
        os.read(0, 1)
        with suppress(ProcessLookupError):
            os.kill(runner, signal.SIGKILL)

    threading.Thread(target=watch_service, daemon=True).start()
    try:
        while os.wait()[0] != runner:
            pass
        while left := descendants(os.getpid()):
            for pid in left:
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
            os.wait()
    finally:
        os.killpg(0, signal.SIGKILL)


def main(file: str, name: str, descriptor: str) -> None:
    service = socket.socket(fileno=int(descriptor))
    service.set_inheritable(False)
    os.dup2(2, 1)  # what the function prints goes to the service's log
    if sys.platform == "linux":  # a daemon then becomes the reaper's child, and not init's
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if runner := os.fork():
        service.close()
        reap(runner)
    else:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        serve(Path(file), name, service)


if __name__ == "__main__":
    main(*sys.argv[1:])
