"""Plays episodes within their environment's limits, and through its outages. A failure is never a reward."""

import asyncio
import hashlib
import itertools
import json
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

from judgeloop_common.errors import InputError, UnavailableError
from judgeloop_common.recipe import Recipe
from judgeloop_common.recipe.episodes import EpisodeConfig
from judgeloop_trainer.coordinator.outage import Outage
from judgeloop_trainer.coordinator.scoring import STRIKES
from judgeloop_trainer.environments.base import Assignment, Environment, EpisodeFailed, SingleTurn
from judgeloop_trainer.environments.episode import Player, Speaker
from judgeloop_trainer.samples import Group, Outcome, Sample, Verdict

if TYPE_CHECKING:
    from judgeloop_trainer.tokenizer import PolicyTokenizer

_REWARD_SETTINGS = {"kind", "reward_weight", "judge_weight", "actions", "max_turns", "max_tokens"}


def environment_hashes(recipe: Recipe, environments: Mapping[str, Environment]) -> dict[str, str | None]:
    """For the manifest. Each changes whenever the same actions could get another reward."""
    hashes: dict[str, str | None] = {}
    for name, environment in environments.items():
        parts = [recipe.environments[name].model_dump(include=_REWARD_SETTINGS), environment.fingerprint]
        digest = hashlib.sha256(json.dumps(parts, sort_keys=True).encode())
        hashes[f"environment.{name}"] = digest.hexdigest()[:16]
    return hashes


def combined(outcome: Outcome, judged: Verdict | None, config: EpisodeConfig) -> Verdict:
    """The environment's reward and the judge's verdict as one. Without both there is no score."""
    if outcome.ending == "failed":
        return Verdict("failed", None, reason=outcome.reason)
    verdict = judged or Verdict("scored", 0)
    if verdict.score is None:
        return verdict
    parts = {"environment": outcome.reward} | ({"judge": verdict.score} if judged else {})
    score = config.reward_weight * outcome.reward + config.judge_weight * verdict.score
    return replace(verdict, score=score, components=outcome.components | verdict.components | parts)


class Arena:
    """The environment of the task `name`, or with None that of every single-turn task."""

    def __init__(
        self,
        recipe: Recipe,
        tokenizer: "PolicyTokenizer",
        name: str | None,
        environments: Mapping[str, Environment],
    ) -> None:
        config = recipe.environments[name] if name else EpisodeConfig()
        environment = environments[name] if name else SingleTurn()
        self._player = Player(environment, config, tokenizer, recipe.data.chat_template_args)
        self._places = asyncio.Semaphore(config.max_parallel) if name else nullcontext()
        self._outage = Outage(f"environment `{name}`", recipe.train.outage_seconds)

    async def play(self, group: Group, seed: int, index: int, speak: Speaker) -> Sample | str:
        """The sample, or why there is none.

        An environment that takes no episode is waited for. One that breaks off the same episode again and
        again is taken to fail on that sample.
        """
        assignment = Assignment(group.prompt, group.reference, group.extra, seed)
        attempts, openings = itertools.count(), 0

        def opened() -> None:
            nonlocal openings
            openings += 1
            self._outage.end()

        async with self._places:
            while True:
                try:
                    return await self._player.play(group, assignment, index, speak, opened)
                except EpisodeFailed as failure:
                    return str(failure)
                except InputError as error:
                    raise InputError(f"{error} (while playing {group.origin})") from None
                except UnavailableError as error:
                    if openings >= STRIKES:
                        return str(error)
                    await self._outage.endure(str(error), next(attempts))
