"""`python -m judgeloop_trainer.learner HOST PORT [FLAG...]` is a rank, which answers the trainer's calls.

With flags it is torchrun instead, which starts a node's ranks.
"""

import faulthandler
import gc
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from judgeloop_common.errors import InputError, JudgeloopError, UnavailableError, summarize
from judgeloop_common.process.guard import end_with_parent
from judgeloop_trainer.learner.hosting.connection import (
    KEY_VARIABLE,
    STACKS_REQUEST,
    Handshake,
    ReplyId,
    connect,
)

Calls = queue.Queue[bytes]
"""Each call's number, method and arguments, still pickled. Unpickling may import modules or fail, so it is
left to the main thread: two threads cannot import transformers at once, and a failure must end the rank."""


def start_ranks(host: str, port: str, flags: list[str]) -> None:
    """Run torchrun, which starts this module again for each rank of this node."""
    from torch.distributed.run import main as torchrun

    torchrun([*flags, "--signals-to-handle=SIGHUP", "--module", "judgeloop_trainer.learner", host, port])


def answer_calls(connection: Connection) -> NoReturn:
    """Run each call that the trainer sends, in their order, and reply with the result or the error."""
    calls: Calls = queue.Queue()
    threading.Thread(target=_receive, args=(connection, calls), daemon=True).start()
    from judgeloop_trainer.learner import distributed
    from judgeloop_trainer.learner.learner import Learner
    from judgeloop_trainer.learner.messages import Deferred

    learner = None
    sending = threading.Lock()

    def run(method: str, arguments: tuple[Any, ...]) -> Any:
        nonlocal learner
        if method == "join":
            distributed.join(*arguments)
        elif method == "start":
            learner = None  # a fork starts again with its own settings, and two models may not fit
            gc.collect()
            learner = Learner(*arguments)
        else:
            return getattr(learner, method)(*arguments)
        return None

    def answer(reply_id: ReplyId, method: str, work: Callable[[], Any]) -> None:
        """What a call defers runs in a thread, beside the calls that follow, and gets a second reply."""
        try:
            result = work()
        except Exception as error:
            result = _for_the_trainer(error, method)
        if isinstance(result, Deferred):
            rest = (reply_id._replace(deferred=True), method, result.finish)
            threading.Thread(target=answer, args=rest, daemon=True).start()
            result = None
        with sending, suppress(OSError):
            connection.send((reply_id, result))

    while True:
        number, method, arguments = pickle.loads(calls.get())
        answer(ReplyId(number), method, partial(run, method, arguments))


def _receive(connection: Connection, calls: Calls) -> NoReturn:
    """Queue the trainer's calls. End the rank once the trainer disconnects, even inside a collective."""
    with suppress(EOFError, OSError):
        while True:
            if (message := connection.recv_bytes()) == STACKS_REQUEST:
                faulthandler.dump_traceback()
            else:
                calls.put(message)
    os._exit(0)


def _for_the_trainer(error: Exception, method: str) -> Exception:
    """Return the error that the trainer should raise for a failed call, with advice where there is any."""
    import torch

    if isinstance(error, JudgeloopError | OSError):
        return error
    if isinstance(error, torch.OutOfMemoryError):
        return InputError(
            "The learner's weights and optimizer leave no room on its GPU. Give it more ranks or a larger "
            "train.gpu_memory_share, or see docs/scale.md for 4 and 8 bits."
        )
    traceback.print_exception(error)
    if isinstance(error, torch.distributed.DistError) or "gloo" in str(error).lower():
        return UnavailableError(
            f"The ranks lost each other in `{method}` (train.collective_seconds): {summarize(error)}"
        )
    return JudgeloopError(f"The learner failed in `{method}`: {summarize(error)}")


def main(host: str, port: str, *flags: str) -> None:
    # A scheduler signals every process of a job. These must live on to write the checkpoint.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    end_with_parent(signal.SIGKILL)  # torchrun gives each rank a session of its own, out of the guard's reach
    if flags:
        start_ranks(host, port, list(flags))
    else:
        handshake = Handshake(rank=int(os.environ["RANK"]))
        answer_calls(connect(host, int(port), os.environ[KEY_VARIABLE], handshake))


if __name__ == "__main__":
    main(*sys.argv[1:])
