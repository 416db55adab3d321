"""Scores the held-out rows under one policy version, through the same pipeline and log as training."""

import asyncio
import logging
from typing import TYPE_CHECKING

from judgeloop_trainer.coordinator.journey import Journey
from judgeloop_trainer.coordinator.measures import sample_metrics
from judgeloop_trainer.coordinator.pipeline import Order, Pipeline
from judgeloop_trainer.run_folder.folder import Metrics, RunFolder
from judgeloop_trainer.run_folder.rollout_log import RolloutLog
from judgeloop_trainer.samples import VALIDATION_EPOCH

if TYPE_CHECKING:
    from judgeloop_trainer.data import Dataset

_log = logging.getLogger(__name__)

_GROUPS_AT_ONCE = 1024


async def validate(data: "Dataset", version: int, pipeline: Pipeline, folder: RunFolder) -> Metrics:
    """The learner waits meanwhile, so `version` stays the newest and every sample comes from it."""
    log = RolloutLog.reopen(folder.log_path("val", version))
    if log.committed:
        return dict(log.committed["metrics"])
    recipe = pipeline.recipe
    temperature = recipe.train.val_temperature
    if temperature is None:
        temperature = recipe.rollout.temperature
    order = Order(log, recipe.train.val_samples, temperature, version)
    rows = iter(range(len(data)))

    async def work_through_rows() -> None:
        for row in rows:
            group = log.groups.get(row) or pipeline.open_group(
                log, data[row], id=row, slot=row, epoch=VALIDATION_EPOCH
            )
            async with pipeline.one_by_one:
                await pipeline.complete(group, order, Journey(pipeline.traffic))

    async with asyncio.TaskGroup() as workers:
        for _ in range(min(len(data), _GROUPS_AT_ONCE)):
            workers.create_task(work_through_rows())
    metrics = {"step": version, **sample_metrics(log)}
    if metrics["samples_failed"] > recipe.train.max_failed_share * metrics["samples"]:
        metrics["reward_mean"] = metrics["reward_std"] = None  # those that are left may be the easy ones
        _log.warning(
            "The validation at step %d has no reward: %d samples failed, more than train.max_failed_share.",
            *(version, metrics["samples_failed"]),
        )
    log.commit(metrics, {})
    return metrics
