"""Runs a service as the whole life of this process."""

import asyncio
import faulthandler
import os
import signal
import sys
import traceback
from collections.abc import Coroutine
from typing import Any, NoReturn

from judgeloop_common.errors import MESSAGE_PREFIX, JudgeloopError
from judgeloop_common.logs import configure_logs

_BLOCKED_SECONDS = 900


def run_service(name: str, service: Coroutine[Any, Any, None]) -> NoReturn:
    """SIGTERM and Ctrl-C cancel the service, unless it installs handlers of its own."""
    configure_logs(name)
    loop = asyncio.new_event_loop()
    _exit_if_blocked(loop)
    task = loop.create_task(service)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, task.cancel)
    code = 0
    try:
        loop.run_until_complete(task)
    except asyncio.CancelledError:
        pass
    except Exception as raised:
        error: BaseException = raised
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, JudgeloopError):
            print(f"{MESSAGE_PREFIX}{error}", file=sys.stderr)
            code = error.exit_code
        else:
            traceback.print_exception(error)
            code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    # The service has cleaned up. A normal exit would wait for a thread that is still loading a model.
    os._exit(code)


def _exit_if_blocked(loop: asyncio.AbstractEventLoop) -> None:
    """No watchdog runs on a blocked loop. This timer needs neither it nor the GIL, and dumps the stacks."""
    faulthandler.dump_traceback_later(_BLOCKED_SECONDS, exit=True)
    loop.call_later(10, _exit_if_blocked, loop)
