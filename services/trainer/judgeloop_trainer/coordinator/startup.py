"""All that happens before the first step: the data, the learner and the services come up side by side."""

import asyncio
import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

from judgeloop_client.judge_rpc import JudgeRpc
from judgeloop_client.rollout_rpc import RolloutRpc
from judgeloop_common.recipe import Recipe
from judgeloop_common.routing import resolve_task
from judgeloop_trainer import schedule
from judgeloop_trainer.coordinator.learner_process import LearnerProcess, learner_settings
from judgeloop_trainer.coordinator.pipeline import Pipeline
from judgeloop_trainer.coordinator.progress import Progress
from judgeloop_trainer.coordinator.sampling import Sampler
from judgeloop_trainer.coordinator.scoring import Scorer
from judgeloop_trainer.run_folder import manifest
from judgeloop_trainer.run_folder.checkpoints import RunPosition

if TYPE_CHECKING:
    from judgeloop_trainer.data import Dataset
    from judgeloop_trainer.tokenizer import PolicyTokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Started:
    pipeline: Pipeline
    train: "Dataset"
    val: "Dataset | None"
    rows_drawn: int


async def start(
    recipe: Recipe, learner: LearnerProcess, judge: JudgeRpc, rollout: RolloutRpc, progress: Progress
) -> Started:
    """Leaves the learner and `progress` at the last checkpoint, and the start recorded in the manifest."""
    folder = progress.folder
    sampler, scorer = Sampler(rollout, recipe), Scorer(judge, recipe.train.outage_seconds)
    async with asyncio.TaskGroup() as tasks:
        loading = tasks.create_task(asyncio.to_thread(_load_data, recipe))
        obstacle = tasks.create_task(learner.start(learner_settings(recipe)))
        tasks.create_task(sampler.connect())
        tasks.create_task(scorer.connect())
    tokenizer, train, val = loading.result()
    if obstacle.result():
        log.warning(
            "%s cannot share a group's prompt: %s. Each sample is a row of its own, which is slower.",
            *(recipe.model.name, obstacle.result()),
        )

    saved = folder.checkpoints.latest()
    position = saved or RunPosition()
    progress.step, progress.total_steps = (
        position.step,
        schedule.total_steps(train.epoch_length, recipe.train),
    )
    used = {resolve_task(name, scorer.tasks) for name in train.tasks | (val.tasks if val else set())}
    manifest.record_start(
        recipe,
        data={"train": train.digest, "val": val.digest if val else None},
        graders={name: scorer.tasks[name].grader_hash for name in sorted(used)},
        from_step=position.step,
        total_steps=progress.total_steps,
    )
    if saved:
        await learner.load(folder.checkpoints.path(saved.step))
    if saved or folder.steps:
        replayed = max(len(folder.steps) - position.step, 0)
        log.info("Resuming from step %d, with %d steps to replay from the log", position.step, replayed)
    logged = [group + 1 for step_log in folder.logs_after(position.step) for group in step_log.groups]
    pipeline = Pipeline(recipe, tokenizer, sampler, scorer, progress.budget, progress.occupancy)
    return Started(pipeline, train, val, rows_drawn=max([position.rows_drawn, *logged]))


def _load_data(recipe: Recipe) -> "tuple[PolicyTokenizer, Dataset, Dataset | None]":
    # Importing transformers takes seconds, which the event loop cannot spare.
    from judgeloop_trainer.data import load_data
    from judgeloop_trainer.tokenizer import PolicyTokenizer

    tokenizer = PolicyTokenizer(recipe.model)
    return tokenizer, *load_data(recipe, tokenizer)
