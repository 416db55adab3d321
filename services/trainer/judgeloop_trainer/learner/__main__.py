"""The learner's process: answers calls on the socket whose descriptor is its argument."""

import faulthandler
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from judgeloop_common.errors import InputError, JudgeloopError, summarize


def answer_calls(connection: Connection) -> None:
    # A scheduler signals every process of a job. This one must live on to write the checkpoint.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    faulthandler.register(signal.SIGUSR2)  # how the watchdog learns where a stalled learner is
    import torch

    from judgeloop_trainer.learner.learner import Learner

    learner = None
    while True:
        method, arguments = connection.recv()
        try:
            if method == "start":
                learner, reply = Learner(*arguments), None
            else:
                reply = getattr(learner, method)(*arguments)
        except (JudgeloopError, OSError) as error:
            reply = error
        except torch.OutOfMemoryError:
            reply = InputError(
                "The learner ran out of GPU memory. "
                "Lower train.micro_batch_tokens, or set train.activation_checkpointing=true."
            )
        except Exception as error:
            traceback.print_exc()
            reply = JudgeloopError(f"The learner failed in `{method}`: {summarize(error)}")
        connection.send(reply)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        answer_calls(Connection(int(sys.argv[1])))
