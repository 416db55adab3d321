"""One of `Workers`: `worker.py FILE FUNCTION TIMEOUT` answers each line of JSON arguments with a line.

It imports only the standard library, and ends when its input does.
"""

import asyncio
import base64
import importlib.util
import inspect
import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_ORPHAN_GRACE_SECONDS = 30


def load(file: Path, name: str) -> Callable[[dict[str, Any]], Any]:
    """The function, made to take a dictionary of arguments and to ignore those that it does not name."""
    sys.path.append(str(file.parent))
    spec = importlib.util.spec_from_file_location("judgeloop_user_grader", file)
    if not (spec and spec.loader):
        raise ImportError("it is not a .py file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    function = getattr(module, name)
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    runner = asyncio.Runner()

    def call(arguments: dict[str, Any]) -> Any:
        named = {key: value for key, value in arguments.items() if takes_any or key in parameters}
        for key in named.keys() & {"images", "response_images"}:
            named[key] = [base64.b64decode(image) for image in named[key]]
        result = function(**named)
        return runner.run(result) if inspect.iscoroutine(result) else result

    return call


def main(file: str, name: str, timeout: str) -> None:
    # The function's own printing and reading must not touch the two pipes.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def report(error: Exception) -> None:
        outage = isinstance(error, ConnectionError | TimeoutError)
        print(json.dumps({"error": f"{type(error).__name__}: {error}", "outage": outage}), file=replies)

    try:
        function = load(Path(file), name)
    except Exception as error:
        return report(error)
    print("{}", file=replies)
    for line in requests:
        # The service kills a worker that overruns. This ends one whose service was itself killed.
        signal.alarm(int(float(timeout)) + _ORPHAN_GRACE_SECONDS)
        try:
            print(json.dumps({"result": function(json.loads(line))}, default=float), file=replies)
        except Exception as error:
            report(error)
        signal.alarm(0)
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
