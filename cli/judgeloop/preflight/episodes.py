"""Whether each environment works: every row is checked, and one is played by a policy that says nothing."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from judgeloop.preflight.report import Report
from judgeloop_common.errors import InputError, UnavailableError
from judgeloop_common.recipe import Recipe
from judgeloop_common.v1.rollout_pb2 import GenerateResponse
from judgeloop_trainer.coordinator.arenas import environment_hashes
from judgeloop_trainer.environments import make_environment
from judgeloop_trainer.environments.base import Assignment, Environment, EpisodeFailed
from judgeloop_trainer.environments.episode import Player
from judgeloop_trainer.learner.messages import Tokens
from judgeloop_trainer.run_folder.manifest import refuse_changes
from judgeloop_trainer.samples import Group

if TYPE_CHECKING:
    from judgeloop_trainer.data import Dataset, Row
    from judgeloop_trainer.tokenizer import PolicyTokenizer


async def try_environments(
    recipe: Recipe, tokenizer: "PolicyTokenizer", datasets: Sequence["Dataset"], report: Report
) -> None:
    environments = {name: make_environment(config) for name, config in recipe.environments.items()}
    refuse_changes(recipe, graders=environment_hashes(recipe, environments))
    first_rows: dict[str, Row] = {}
    for row in (row for dataset in datasets if environments for row in dataset):
        if name := recipe.environment_for(row.task):
            try:
                environments[name].check(_assignment(row))
            except InputError as error:
                raise InputError(f"{row.origin} cannot be played in `{name}`: {error}") from None
            first_rows.setdefault(name, row)
    for name, environment in environments.items():
        if name not in first_rows:
            raise InputError(f"No row names the environment `{name}`. Set `task` in rows or on their source.")
        try:
            report.add("Environment", await _try(recipe, tokenizer, name, environment, first_rows[name]))
        except (EpisodeFailed, InputError, UnavailableError) as error:
            kind = UnavailableError if isinstance(error, UnavailableError) else InputError
            raise kind(f"The environment `{name}` failed on {first_rows[name].origin}: {error}") from None


async def _try(
    recipe: Recipe, tokenizer: "PolicyTokenizer", name: str, environment: Environment, row: "Row"
) -> str:
    contexts = []

    async def say_nothing(context: Tokens, turn: int, room: int) -> GenerateResponse:
        contexts.append(len(context))
        return GenerateResponse(token_ids=tokenizer.stop_token_ids[:1], logprobs=[0])

    group = Group(
        0, 0, 0, 0, row.origin, name, row.prompt, row.prompt_ids, None, {}, row.messages, row.images
    )
    player = Player(environment, recipe.environments[name], tokenizer, recipe.data.chat_template_args)
    started = time.monotonic()
    async with environment.running():
        sample = await player.play(group, _assignment(row), 0, say_nothing)
    assert sample.outcome
    return (
        f"{name}: {row.origin} opens with {contexts[0]:,} tokens, and doing nothing scored "
        f"{sample.outcome.reward:g} in {time.monotonic() - started:.1f} s"
    )


def _assignment(row: "Row") -> Assignment:
    return Assignment(row.prompt, row.reference, row.extra)
