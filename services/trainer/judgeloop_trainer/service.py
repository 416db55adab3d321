"""Puts the trainer service together: the run folder, the server, the learner and the coordinator."""

import asyncio
import logging
import os
import signal
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack
from pathlib import Path

from judgeloop_client.judge_pool import JudgePool
from judgeloop_common.errors import InputError, JudgeloopError, UnavailableError, cause_of
from judgeloop_common.recipe import Recipe
from judgeloop_common.recipe.loading import OWN_SERVICES_VARIABLE
from judgeloop_common.service.serving import Server
from judgeloop_common.v1 import trainer_pb2, trainer_pb2_grpc
from judgeloop_store.mirror.mirror import Mirror
from judgeloop_store.report import add_routes, write_report
from judgeloop_store.run import layout, manifest, totals
from judgeloop_store.run.folder import Metrics, RunFolder
from judgeloop_store.run.fork import inherit
from judgeloop_store.run.lock import exclusive
from judgeloop_store.run.moves import explaining_moves
from judgeloop_store.run.recovery import recover
from judgeloop_trainer.algorithm.user_file import recipe_algorithm
from judgeloop_trainer.collect.episode_runner import running
from judgeloop_trainer.collect.sampler import Sampler
from judgeloop_trainer.environments import make_environment
from judgeloop_trainer.grpc_front import TrainerFront
from judgeloop_trainer.learner.hosting.remote import RemoteLearner, open_learner
from judgeloop_trainer.loop.controls import Controls, Interrupted, Stopped
from judgeloop_trainer.loop.mirroring import kept_up
from judgeloop_trainer.loop.startup import Startup
from judgeloop_trainer.loop.watchdog import Watchdog
from judgeloop_trainer.monitor.progress import Progress
from judgeloop_trainer.monitor.prometheus import TrainerMetrics
from judgeloop_trainer.monitor.trackers import open_trackers

log = logging.getLogger(__name__)

LearnerOpener = Callable[[Recipe], AbstractAsyncContextManager[RemoteLearner]]


async def serve(recipe: Recipe, learner_opener: LearnerOpener = open_learner) -> None:
    """Train until the run is finished or stopped. Any other end raises."""
    if (recipe.starts_judge or recipe.starts_rollout) and not recipe.discovery:
        raise InputError(
            "The trainer needs judge.url and rollout.url, or a discovery folder. "
            "`judgeloop run` starts all three services."
        )
    try:
        await _train(recipe, learner_opener)
    except Stopped as stopped:
        if stopped.exit_code:
            raise
        log.info("%s", stopped)
    except OSError as error:
        raise UnavailableError(
            f"Cannot write to {error.filename or recipe.run_dir}: {cause_of(error)}. "
            "The run is intact up to there: mend that, and run the same command again."
        ) from None


async def _train(recipe: Recipe, learner_opener: LearnerOpener) -> None:
    async with AsyncExitStack() as stack:
        closed_last = stack.enter_context(ExitStack())
        progress = await _open_run(recipe, stack)
        controls = Controls(progress.ledger)
        _end_on_signals(controls)

        server = Server("trainer", recipe.trainer, trainer_pb2.DESCRIPTOR)
        add_routes(server.app, recipe.run_dir)
        stack.push_async_callback(_write_report, recipe.run_dir)
        server.registry.register(TrainerMetrics(progress))
        server.add_servicer(
            trainer_pb2_grpc.add_TrainerServiceServicer_to_server, TrainerFront(progress, controls)
        )
        await stack.enter_async_context(server.listening(recipe.run_dir / layout.TRAINER_ANNOUNCEMENT))
        await server.set_ready()
        stack.callback(progress.close)

        environments = {name: make_environment(config) for name, config in recipe.environments.items()}
        await stack.enter_async_context(running(environments))
        judges, sampler = _connect(recipe, stack)
        learner = await stack.enter_async_context(learner_opener(recipe))
        watchdog = asyncio.create_task(Watchdog(recipe, progress, learner, controls, server).watch())
        stack.callback(watchdog.cancel)
        stack.push_async_callback(controls.cancel_background)
        controls.spawn(learner.died())
        algorithm = await asyncio.to_thread(recipe_algorithm, recipe)  # a user's file may import torch
        startup = Startup(recipe, algorithm, learner, sampler, judges, environments, controls, progress)
        coordinator = await controls.wait(startup.start())
        controls.save = coordinator.saver.save_and_keep

        track = stack.enter_context(open_trackers(recipe, closed_last))
        progress.step_listeners += [_log_step, lambda metrics: track(metrics["step"], metrics)]
        progress.validation_listeners += [_log_validation, lambda line: track(line["step"], {"val": line})]
        await coordinator.run()
        if reason := totals.why_no_update(progress.folder.own_steps):
            log.warning("%s", reason, extra={"fields": {"shown": True}})


async def _open_run(recipe: Recipe, stack: AsyncExitStack) -> Progress:
    manifest.refuse_changes(recipe)
    stack.enter_context(exclusive(recipe.run_dir))
    stack.enter_context(explaining_moves(recipe.run_dir))
    mirror = Mirror(recipe.mirror, recipe.run_dir) if recipe.mirror else None
    if mirror is not None and await asyncio.to_thread(mirror.restore):
        manifest.refuse_changes(recipe)
    await asyncio.to_thread(inherit, recipe)
    await asyncio.to_thread(recover, recipe.run_dir, mirror)
    progress = Progress(RunFolder(recipe.run_dir), recipe.train.max_cost)
    # A judge that `run` has started enforces its own cap. Any other may be from a recipe that has none.
    if "judge" not in os.environ.get(OWN_SERVICES_VARIABLE, "").split():
        progress.budget.limit_further("judge.max_cost", recipe.judge.max_cost)
    if mirror:
        push_soon = await stack.enter_async_context(kept_up(mirror, progress.folder))
        progress.checkpoint_listeners.append(push_soon)
    return progress


def _connect(recipe: Recipe, stack: AsyncExitStack) -> tuple[JudgePool | None, Sampler | None]:
    """Connect to the services that the algorithm uses."""
    discovery = [recipe.discovery] if recipe.discovery else []
    frozen_after = min(recipe.train.outage_seconds / 3, 30)
    judges = sampler = None
    if recipe.algorithm.uses_judge:
        judges = JudgePool([*recipe.judge_addresses, *discovery], frozen_after)
        stack.push_async_callback(judges.close)
    if not recipe.algorithm.is_supervised:
        sampler = Sampler([*recipe.rollout_addresses, *discovery], recipe.train.outage_seconds, frozen_after)
        stack.push_async_callback(sampler.aclose)
    return judges, sampler


async def _write_report(run_dir: Path) -> None:
    """Write report.html. A failure to do so must not hide why the run ended."""
    try:
        if (run_dir / layout.SUMMARY).exists():
            await asyncio.to_thread(write_report, run_dir)
    except (JudgeloopError, OSError) as error:
        log.warning("Cannot write report.html: %s", error)


def _end_on_signals(controls: Controls) -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        reason = Interrupted(f"Stopped by {number.name}. Run the same command again to resume.")
        asyncio.get_running_loop().add_signal_handler(number, controls.end, reason)


def _log_step(metrics: Metrics) -> None:
    name, value = totals.headline(metrics)
    figures = [f"{name} {'none' if value is None else f'{value:.3f}'}"]
    figures += filter(None, [totals.describe_shares(totals.shares([metrics]))])
    log.info("Step %d: %s, %.1f s", metrics["step"], ", ".join(figures), metrics["step_seconds"])


def _log_validation(metrics: Metrics) -> None:
    if "reason" in metrics:
        message = "The validation at step %d has no reward: %s."
        log.warning(message, metrics["step"], metrics["reason"], extra={"fields": {"shown": True}})
