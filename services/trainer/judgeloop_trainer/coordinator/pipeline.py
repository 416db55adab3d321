"""A group's way from row to verdicts. Each sample goes to the judge the moment that it ends."""

import asyncio
import hashlib
import json
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from judgeloop_common.errors import InputError
from judgeloop_common.logs import trace
from judgeloop_common.recipe import Recipe
from judgeloop_common.routing import resolve_task
from judgeloop_common.v1 import judge_pb2, rollout_pb2
from judgeloop_trainer.coordinator.budget import Budget
from judgeloop_trainer.coordinator.journey import Journey, Traffic
from judgeloop_trainer.coordinator.sampling import Arrival, Sampler
from judgeloop_trainer.coordinator.scoring import Scorer
from judgeloop_trainer.run_folder.rollout_log import RolloutLog
from judgeloop_trainer.samples import Group, Sample, Verdict, usage_from_proto

if TYPE_CHECKING:
    from judgeloop_trainer.data import Row
    from judgeloop_trainer.tokenizer import PolicyTokenizer

VALIDATION_EPOCH = -1
"""Every validation has the same seeds, so that its changes come from the policy and not from chance."""


@dataclass(frozen=True)
class Order:
    """What is asked of every group in one step or validation."""

    log: RolloutLog
    samples: int
    temperature: float
    min_version: int


@dataclass
class Pipeline:
    recipe: Recipe
    tokenizer: "PolicyTokenizer"
    sampler: Sampler
    scorer: Scorer
    budget: Budget
    traffic: Traffic

    def __post_init__(self) -> None:
        self.turn: AbstractAsyncContextManager[Any] = nullcontext()
        """Held around a group's whole way. In a deterministic run it admits one at a time, in order."""
        if self.recipe.train.deterministic:
            self.turn = asyncio.Lock()

    def open_group(self, log: RolloutLog, row: "Row", *, id: int, slot: int, epoch: int) -> Group:
        task = resolve_task(row.task, self.scorer.tasks)
        return log.add_group(
            Group(
                id,
                slot,
                epoch,
                row.index,
                row.origin,
                task,
                row.prompt,
                row.prompt_ids,
                row.reference,
                row.extra,
            )
        )

    def recall(self, logs: Iterable[RolloutLog]) -> None:
        """Give the scorer requests that were answered before this start."""
        for group in (group for log in logs for group in log.groups.values()):
            scored = [s for s in group.in_order() if s.verdict and s.verdict.status == "scored"]
            if scored and (task := self.scorer.tasks.get(group.task)):
                asked = [sample for sample in scored if sample.verdict and sample.verdict.usage]
                samples = scored if task.needs_group else (asked or scored)[:1]
                self.scorer.remember(score_request(group, samples), asked_model=bool(asked))

    async def complete(self, group: Group, order: Order, journey: Journey) -> None:
        """Generate and judge whatever the log lacks of this group."""
        together = self.scorer.tasks[group.task].needs_group
        async with asyncio.TaskGroup() as judging:

            def judge(samples: list[Sample]) -> None:
                if any(sample.verdict is None for sample in samples):
                    judging.create_task(self._judge(group, samples, order.log, journey))

            def arrived(reply: rollout_pb2.GenerateResponse) -> None:
                if reply.index not in group.samples:
                    sample = order.log.add_sample(group, self._to_sample(group, reply))
                    trace(_sample_id(group, sample.index), "logged", log=order.log.path.name)
                    if not together:
                        judge([sample])

            if not together:
                for sample in group.in_order():
                    judge([sample])
            await self._generate(group, order, journey, arrived)
            if together:
                judge(group.in_order())

    async def _generate(self, group: Group, order: Order, journey: Journey, arrived: Arrival) -> None:
        def missing() -> list[int]:
            return [index for index in range(order.samples) if index not in group.samples]

        if not missing():
            return
        request = rollout_pb2.GenerateRequest(
            prompt_ids=group.prompt_ids.tolist(),
            max_new_tokens=self.recipe.rollout.max_new_tokens,
            temperature=order.temperature,
            top_p=self.recipe.rollout.top_p,
            stop_token_ids=self.tokenizer.stop_token_ids,
            min_policy=rollout_pb2.Policy(version=order.min_version),
        )
        # Rounding depends on the batch, so to repeat exactly a group that was cut short is sampled whole.
        indices = range(order.samples) if self.recipe.train.deterministic else missing()
        seed = partial(sample_seed, self.recipe.train.seed, group.epoch, group.row)
        wanted = {index: (seed(index), _sample_id(group, index)) for index in indices}
        await self.sampler.generate(request, wanted, arrived, lambda stage: journey.move(missing(), stage))

    def _to_sample(self, group: Group, reply: rollout_pb2.GenerateResponse) -> Sample:
        tokens = list(reply.token_ids)
        return Sample(
            index=reply.index,
            version=reply.policy.version,
            tokens=np.array(tokens, np.int32),
            logprobs=np.array(reply.logprobs, np.float32),
            truncated=reply.truncated,
            text=self.tokenizer.response_text(group.prompt_ids, tokens),
        )

    async def _judge(self, group: Group, samples: list[Sample], log: RolloutLog, journey: Journey) -> None:
        def charge(usage: judge_pb2.Usage) -> None:
            if usage.calls:
                log.add_usage(usage_from_proto(usage))
                self.budget.spent += usage.cost
                self.budget.require_room()

        indices = [sample.index for sample in samples]
        journey.move(indices, "judge")
        self.budget.require_room()
        try:
            replies = await self.scorer.score(score_request(group, samples), charge)
        except InputError as error:
            raise InputError(f"{error} (while scoring {group.origin})") from None
        mask_rejected = self.scorer.tasks[group.task].mask_rejected
        verdicts = [Verdict.from_proto(reply, mask_rejected=mask_rejected) for reply in replies]
        log.add_verdicts(group, dict(zip(indices, verdicts, strict=True)))
        journey.move(indices, None)
        self.budget.spent += sum(reply.usage.cost for reply in replies)
        self.budget.require_room()


def sample_seed(seed: int, epoch: int, row: int, sample: int, turn: int = 0) -> int:
    """Hashed, because engines give related streams to adjacent seeds."""
    digest = hashlib.blake2b(f"{seed} {epoch} {row} {sample} {turn}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def _sample_id(group: Group, index: int) -> str:
    return f"{'val' if group.epoch == VALIDATION_EPOCH else 'train'}-{group.id}-{index}"


def score_request(group: Group, samples: list[Sample]) -> judge_pb2.ScoreRequest:
    responses = [
        judge_pb2.Response(
            id=_sample_id(group, sample.index),
            text=sample.text,
            tokens=len(sample.tokens),
            truncated=sample.truncated,
        )
        for sample in samples
    ]
    return judge_pb2.ScoreRequest(
        task=group.task,
        prompt=group.prompt,
        responses=responses,
        reference=group.reference,
        extra_json=json.dumps(group.extra),
    )
