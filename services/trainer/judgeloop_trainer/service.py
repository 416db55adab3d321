"""Puts the trainer service together: the run folder, the server, the learner and the coordinator."""

import asyncio
import logging
import signal
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack

from judgeloop_client.judge_rpc import JudgeRpc
from judgeloop_client.rollout_rpc import RolloutRpc
from judgeloop_common.errors import InputError, UnavailableError
from judgeloop_common.recipe import Recipe
from judgeloop_common.serving import Server
from judgeloop_common.v1 import trainer_pb2, trainer_pb2_grpc
from judgeloop_trainer.coordinator.controls import Controls, Interrupted, Stopped
from judgeloop_trainer.coordinator.coordinator import Coordinator
from judgeloop_trainer.coordinator.learner_process import LearnerProcess, open_learner
from judgeloop_trainer.coordinator.progress import Progress
from judgeloop_trainer.coordinator.startup import start
from judgeloop_trainer.grpc_front import TrainerFront
from judgeloop_trainer.metrics import TrainerCollector
from judgeloop_trainer.run_folder import manifest
from judgeloop_trainer.run_folder.folder import Metrics, RunFolder
from judgeloop_trainer.run_folder.lock import exclusive
from judgeloop_trainer.tracking import open_trackers

log = logging.getLogger(__name__)

LearnerOpener = Callable[[], AbstractAsyncContextManager[LearnerProcess]]


async def serve(recipe: Recipe, learner_opener: LearnerOpener = open_learner) -> None:
    """Train until the run is finished or stopped. Any other end raises."""
    judge_url, rollout_url = recipe.judge_address, recipe.rollout.url
    if not judge_url or not rollout_url:
        raise InputError(
            "The trainer needs judge.url and rollout.url. `judgeloop run` starts all three services."
        )
    try:
        await _train(recipe, JudgeRpc(judge_url), RolloutRpc(rollout_url), learner_opener)
    except Stopped as stopped:
        if stopped.exit_code:
            raise
        log.info("%s", stopped)
    except OSError as error:
        raise UnavailableError(
            f"Cannot write to {error.filename or recipe.run_dir}: {error.strerror}. "
            "The run is intact up to there: mend that, and run the same command again."
        ) from None


async def _train(recipe: Recipe, judge: JudgeRpc, rollout: RolloutRpc, learner_opener: LearnerOpener) -> None:
    async with AsyncExitStack() as stack:
        manifest.refuse_changes(recipe)
        stack.enter_context(exclusive(recipe.run_dir))
        progress = Progress(RunFolder(recipe.run_dir), recipe.train.max_cost)
        controls = Controls(progress.ledger)
        _end_on_signals(controls)

        server = Server("trainer", recipe.trainer, trainer_pb2.DESCRIPTOR)
        server.registry.register(TrainerCollector(progress))
        trainer_pb2_grpc.add_TrainerServiceServicer_to_server(TrainerFront(progress, controls), server.grpc)
        await stack.enter_async_context(server.listening(recipe.run_dir / "services" / "trainer.json"))
        await server.set_ready()

        stack.push_async_callback(judge.close)
        stack.push_async_callback(rollout.close)
        learner = await stack.enter_async_context(learner_opener())
        stack.push_async_callback(controls.cancel_background)
        started = await controls.wait(start(recipe, learner, judge, rollout, progress))

        track = stack.enter_context(open_trackers(recipe))
        progress.step_listeners += [_log_step, lambda metrics: track(metrics["step"], metrics)]
        progress.validation_listeners.append(lambda metrics: track(metrics["step"], {"val": metrics}))
        await Coordinator(started, learner, controls, progress).run()


def _end_on_signals(controls: Controls) -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        reason = Interrupted(f"Stopped by {number.name}. Run the same command again to resume.")
        asyncio.get_running_loop().add_signal_handler(number, controls.end, reason)


def _log_step(metrics: Metrics) -> None:
    reward = "none" if metrics["reward_mean"] is None else f"{metrics['reward_mean']:.3f}"
    log.info("Step %d: reward %s, %.1f s", metrics["step"], reward, metrics["step_seconds"])
