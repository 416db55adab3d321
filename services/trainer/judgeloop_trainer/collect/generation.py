"""Turns a group into requests to the engine, and the engine's replies into samples."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Self

import numpy as np

from judgeloop_common.recipe import Recipe
from judgeloop_common.v1 import rollout_pb2 as pb
from judgeloop_store.images import read_image_files
from judgeloop_store.records import Group, Sample
from judgeloop_store.tokens import Tokens
from judgeloop_trainer.collect.episodes.agent_loop import NextMessage
from judgeloop_trainer.collect.sampler import Sampler, StickyReplica, WantedSample
from judgeloop_trainer.collect.stage_timer import StageTimer

if TYPE_CHECKING:
    from judgeloop_store.tokenizer import PolicyTokenizer


@dataclass(frozen=True)
class SamplingParams:
    """How every group of one step, validation or inference is sampled."""

    samples: int
    """The size of a group."""
    temperature: float
    top_p: float
    max_new_tokens: int
    seed: int
    min_version: int = 0
    """The oldest policy version that may be sampled from."""
    repeat_whole_groups: bool = False
    """Sample all of a group that a crash cut short, because rounding depends on the batch."""
    stop: tuple[str, ...] = ()
    """Texts that end a sample."""

    @classmethod
    def for_training(cls, recipe: Recipe, min_version: int) -> Self:
        return cls(
            samples=recipe.train.group_size,
            temperature=recipe.rollout.temperature,
            top_p=recipe.rollout.top_p,
            max_new_tokens=recipe.rollout.max_new_tokens,
            seed=recipe.train.seed,
            min_version=min_version,
            repeat_whole_groups=recipe.train.deterministic,
            stop=tuple(recipe.rollout.stop),
        )


def sample_seed(seed: int, epoch: int, row: int, sample: int, turn: int = 0) -> int:
    """Derive one message's seed. It is hashed, because engines give related streams to adjacent seeds."""
    digest = hashlib.blake2b(f"{seed} {epoch} {row} {sample} {turn}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


@dataclass(frozen=True)
class Generation:
    """The collector's first stage: the policy, behind its tokenizer."""

    tokenizer: "PolicyTokenizer"
    sampler: Sampler

    def for_group(self, group: Group, params: SamplingParams, timer: StageTimer) -> "GroupGeneration":
        return GroupGeneration(self.tokenizer, self.sampler, group, params, timer)


@dataclass(frozen=True)
class _WaitingEpisode:
    turn: int
    reply: asyncio.Future[pb.GenerateResponse]


class GroupGeneration:
    """Generates for one group. Its requests all go to one replica, whose prefix cache holds its prompt."""

    def __init__(
        self,
        tokenizer: "PolicyTokenizer",
        sampler: Sampler,
        group: Group,
        params: SamplingParams,
        timer: StageTimer,
    ) -> None:
        self.missing = [index for index in range(params.samples) if index not in group.samples]
        """The indices of the samples that the group lacks."""
        self.min_version = params.min_version
        self._tokenizer = tokenizer
        self._sampler = sampler
        self._group = group
        self._params = params
        self._timer = timer
        self._replica = StickyReplica()
        self._waiting: dict[bytes, dict[int, _WaitingEpisode]] = {}
        """The episodes whose request has not been sent yet, by their context and then their index."""

    async def answers(self) -> AsyncGenerator[Sample]:
        """Yield a single-turn group's missing samples as they end. Await nothing else between two of them."""
        if not self.missing:
            return
        prompt_ids, params = self._group.prompt_ids, self._params
        indices = range(params.samples) if params.repeat_whole_groups else self.missing
        replies = self._generate(prompt_ids, dict.fromkeys(indices, 0), params.max_new_tokens)
        async with aclosing(replies):
            async for reply in replies:
                tokens = np.array(reply.token_ids, np.int32)
                text = self._tokenizer.response_text(prompt_ids, tokens)
                yield Sample(
                    index=reply.index,
                    version=reply.policy.version,
                    tokens=tokens,
                    logprobs=np.array(reply.logprobs, np.float32),
                    truncated=reply.truncated and not any(stop in text for stop in params.stop),
                    text=text,
                )

    def policy_for(self, index: int, tasks: asyncio.TaskGroup) -> NextMessage:
        """Return the policy as one episode calls it.

        Its requests run in `tasks`. One that fails ends them all, so that an episode never takes the
        engine's failure for its environment's.
        """
        return partial(self._next_message, index, tasks)

    async def _next_message(
        self, index: int, tasks: asyncio.TaskGroup, context: Tokens, turn: int, room: int
    ) -> pb.GenerateResponse:
        """Episodes that ask at one moment with the same context share a request, and so the work on it."""
        key = context.tobytes()
        if key not in self._waiting:
            self._waiting[key] = {}
            tasks.create_task(self._answer_episodes(context, room))
        reply: asyncio.Future[pb.GenerateResponse] = asyncio.get_running_loop().create_future()
        self._waiting[key][index] = _WaitingEpisode(turn, reply)
        return await reply

    async def _answer_episodes(self, context: Tokens, room: int) -> None:
        episodes = self._waiting.pop(context.tobytes())
        turns = {index: episode.turn for index, episode in episodes.items()}
        async with aclosing(self._generate(context, turns, room)) as replies:
            async for reply in replies:
                self._timer.move([reply.index], "environment")
                awaited = episodes[reply.index].reply
                if not awaited.cancelled():
                    awaited.set_result(reply)

    def _generate(
        self, context: Tokens, turns: Mapping[int, int], room: int
    ) -> AsyncGenerator[pb.GenerateResponse]:
        """Request a message of at most `room` tokens for each sample in `turns`, which gives its turn."""
        group, params = self._group, self._params
        # An engine knows no placeholder ids. It takes the model's own image token, and the files.
        images = group.image_table.shown_in(context)
        if images:
            context = np.where(context < 0, self._tokenizer.require_vision().token_id, context)
        request = pb.GenerateRequest(
            prompt_ids=context.tolist(),
            images=read_image_files(images),
            max_new_tokens=min(params.max_new_tokens, room),
            temperature=params.temperature,
            top_p=params.top_p,
            stop_token_ids=self._tokenizer.stop_token_ids,
            stop=params.stop,
        )
        wanted = {
            index: WantedSample(
                seed=sample_seed(params.seed, group.epoch, group.row, index, turn),
                id=group.sample_id(index),
                is_repeat=index in group.samples,
            )
            for index, turn in turns.items()
        }
        return self._sampler.generate(request, wanted, params.min_version, self._replica, self._timer)
