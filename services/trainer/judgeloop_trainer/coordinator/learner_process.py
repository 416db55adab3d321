"""The coordinator's handle on the learner's process."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import fields
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, cast

from judgeloop_common.errors import UnavailableError
from judgeloop_common.processes import child_process, describe_exit, exit_code
from judgeloop_common.recipe import Recipe
from judgeloop_trainer.learner.messages import (
    Adapter,
    LearnerSettings,
    Logprobs,
    LossSettings,
    PolicySettings,
    ProbeResult,
    Round,
    Tokens,
    Update,
)


class LearnerProcess:
    """One call at a time. A call that is cancelled leaves the learner unusable."""

    def __init__(self, process: asyncio.subprocess.Process, connection: Connection) -> None:
        self._process = process
        self._connection = connection
        self._aborted: UnavailableError | None = None
        self.calls = 0
        self.busy = False

    async def start(self, settings: LearnerSettings) -> str | None:
        """Load the model. Returns why it cannot share prompts, if it cannot."""
        await self._call("start", settings)
        return cast(str | None, await self._call("sharing_obstacle"))

    async def accumulate(self, bundles: Round) -> None:
        await self._call("accumulate", bundles)

    async def update(self, denominator: float, learning_rate: float) -> Update:
        return cast(Update, await self._call("update", denominator, learning_rate))

    async def score(self, bundles: Round) -> list[Logprobs]:
        return cast(list[Logprobs], await self._call("score", bundles))

    async def export(self) -> Adapter:
        return cast(Adapter, await self._call("export"))

    async def probe(self, tokens: Tokens, prefix_lengths: list[int]) -> ProbeResult:
        return cast(ProbeResult, await self._call("probe", tokens, prefix_lengths))

    async def save_adapter(self, folder: Path) -> None:
        await self._call("save_adapter", folder)

    async def save(self, folder: Path) -> None:
        await self._call("save", folder)

    async def load(self, folder: Path) -> None:
        await self._call("load", folder)

    async def abort(self, reason: UnavailableError) -> None:
        """Have a stalled learner dump its stacks, and kill it. Calls then raise `reason`."""
        self._aborted = reason
        with suppress(ProcessLookupError):
            self._process.send_signal(signal.SIGUSR2)
            await asyncio.sleep(1)
            os.killpg(self._process.pid, signal.SIGKILL)

    async def _call(self, method: str, *arguments: Any) -> Any:
        def exchange() -> Any:
            self._connection.send((method, arguments))
            return self._connection.recv()

        self.calls, self.busy = self.calls + 1, True
        try:
            reply = await asyncio.to_thread(exchange)
        except (EOFError, OSError):
            died = UnavailableError(f"The learner {describe_exit(await exit_code(self._process))}.")
            raise self._aborted or died from None
        finally:
            self.busy = False
        if isinstance(reply, Exception):
            raise reply
        return reply


@asynccontextmanager
async def open_learner() -> AsyncIterator[LearnerProcess]:
    # Only the two processes hold this socket pair, so it is safe to pickle over.
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-P", "-m", "judgeloop_trainer.learner", str(theirs.fileno())]
    with Connection(ours.detach()) as connection, theirs:
        async with child_process(command, pass_fds=[theirs.fileno()], grace_seconds=0) as process:
            theirs.close()
            yield LearnerProcess(process, connection)


def learner_settings(recipe: Recipe) -> LearnerSettings:
    model, train = recipe.model, recipe.train
    return LearnerSettings(
        policy=PolicySettings(
            model=model.name,
            rank=model.lora.rank,
            alpha=model.lora.alpha,
            target_modules=model.lora.target_modules,
            adapter=model.adapter,
            trust_remote_code=model.trust_remote_code,
            dtype=model.dtype,
            device=model.device,
            gpu_memory_share=train.gpu_memory_share,
            activation_checkpointing=train.activation_checkpointing,
            temperature=recipe.rollout.temperature,
            top_p=recipe.rollout.top_p,
            seed=train.seed,
        ),
        loss=LossSettings(**{key.name: getattr(recipe.algorithm, key.name) for key in fields(LossSettings)}),
        weight_decay=train.weight_decay,
        max_grad_norm=train.max_grad_norm,
    )
