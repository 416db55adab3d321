"""The coordinator's handle on the learner, however many ranks that has."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NoReturn, cast

from judgeloop_common.errors import UnavailableError
from judgeloop_common.model.peft_files import Adapter
from judgeloop_common.recipe import Recipe
from judgeloop_store.tokens import Logprobs, Tokens
from judgeloop_trainer.algorithm.base import Algorithm
from judgeloop_trainer.algorithm.batch import Round
from judgeloop_trainer.learner.hosting.rank_pool import RankPool, open_rank_pool
from judgeloop_trainer.learner.messages import (
    Deferred,
    LearnerSettings,
    PolicySettings,
    ProbeResult,
    Sums,
    Update,
)


class RemoteLearner:
    """Has the methods of `Learner`, and makes each call on all of its ranks. It takes one call at a time.

    A `begin_` method returns once the ranks have copied what they are to write. Other calls may follow while
    they write it.
    """

    def __init__(self, ranks: RankPool) -> None:
        self._ranks = ranks
        self._one_call = asyncio.Lock()
        self.calls = 0

    @property
    def busy(self) -> bool:
        return self._ranks.busy

    async def start(self, settings: LearnerSettings) -> str | None:
        """Load the model. Returns why it cannot share prompts, if it cannot."""
        await self._call("start", settings)
        return cast(str | None, await self._call("why_prompts_cannot_be_shared"))

    async def accumulate(self, round: Round) -> None:
        await self._share_out("accumulate", round)

    async def update(self, denominator: float, learning_rate: float) -> Update:
        return cast(Update, await self._call("update", denominator, learning_rate))

    async def compute_logprobs(self, round: Round) -> list[Logprobs]:
        return [logprobs for reply in await self._share_out("compute_logprobs", round) for logprobs in reply]

    async def evaluate(self, round: Round) -> list[Sums]:
        """Return each rank's sums. Cancelling this lets the call end, so the learner can still be saved."""
        call = asyncio.create_task(self._share_out("evaluate", round))
        call.add_done_callback(lambda done: done.cancelled() or done.exception())  # nobody may await it
        return await asyncio.shield(call)

    async def begin_export(self) -> Deferred[Awaitable[Adapter]]:
        return await self._begin("begin_export")

    async def probe(self, tokens: Tokens, prefix_lengths: list[int]) -> ProbeResult:
        return cast(ProbeResult, await self._call("probe", tokens, prefix_lengths))

    async def begin_write_policy(self, folder: Path) -> Deferred[Awaitable[None]]:
        return await self._begin("begin_write_policy", folder)

    async def begin_save(self, folder: Path) -> Deferred[Awaitable[None]]:
        return await self._begin("begin_save", folder)

    async def load(self, folder: Path) -> None:
        await self._call("load", folder)

    async def died(self) -> NoReturn:
        await self._ranks.died()

    async def dump_stacks(self) -> None:
        await self._ranks.dump_stacks()

    def abort(self, reason: UnavailableError) -> None:
        """End a stalled learner. Calls then raise `reason`."""
        self._ranks.end(reason)

    async def _share_out(self, method: str, round: Round) -> list[Any]:
        return await self._call_each(method, [(micro_batch,) for micro_batch in round])

    async def _call(self, method: str, *arguments: Any) -> Any:
        """Make the same call on every rank, and return the first one's reply."""
        return (await self._call_each(method, [arguments] * self._ranks.count))[0]

    async def _begin(self, method: str, *arguments: Any) -> Deferred[Awaitable[Any]]:
        async with self._one_call:
            self.calls += 1
            return await self._ranks.begin(method, [arguments] * self._ranks.count)

    async def _call_each(self, method: str, arguments: list[tuple[Any, ...]]) -> list[Any]:
        async with self._one_call:
            self.calls += 1
            return await self._ranks.call(method, arguments)


@asynccontextmanager
async def open_learner(recipe: Recipe) -> AsyncIterator[RemoteLearner]:
    async with open_rank_pool(recipe) as ranks:
        yield RemoteLearner(ranks)


def learner_settings(recipe: Recipe, algorithm: Algorithm) -> LearnerSettings:
    model, train = recipe.model, recipe.train
    is_sampled = not recipe.algorithm.is_supervised
    return LearnerSettings(
        policy=PolicySettings(
            model=model.name,
            tuning=model.tuning,
            rank=model.lora.rank,
            alpha=model.lora.alpha,
            target_modules=model.lora.target_modules,
            adapter=model.adapter,
            trust_remote_code=model.trust_remote_code,
            dtype=model.dtype,
            quantization=model.quantization,
            device=model.device,
            gpu_memory_share=train.gpu_memory_share or 1,
            micro_batch_tokens=train.micro_batch_tokens,
            activation_checkpointing=train.activation_checkpointing,
            temperature=recipe.rollout.temperature if is_sampled else 1,
            top_p=recipe.rollout.top_p if is_sampled else 1,
            seed=train.seed,
        ),
        algorithm=algorithm,
        optimizer=train.optimizer,
        weight_decay=train.weight_decay,
        max_grad_norm=train.max_grad_norm,
    )
