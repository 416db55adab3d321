"""Ends a run that has stopped making progress, and says where it stopped."""

import logging
from dataclasses import dataclass
from typing import NoReturn

from judgeloop_common.errors import UnavailableError
from judgeloop_common.recipe import Recipe
from judgeloop_common.service.serving import Server
from judgeloop_common.service.stalls import dump_stacks, until_stalled
from judgeloop_trainer.learner.hosting.remote import RemoteLearner
from judgeloop_trainer.loop.controls import Controls
from judgeloop_trainer.monitor.progress import Progress

log = logging.getLogger(__name__)


@dataclass
class Watchdog:
    """Ends the run when no sample, verdict or call to the learner has finished for `train.stall_seconds`."""

    recipe: Recipe
    progress: Progress
    learner: RemoteLearner
    controls: Controls
    server: Server

    async def watch(self) -> NoReturn:
        """It goes on after a stall, because the last checkpoint can hang too."""
        while True:
            await until_stalled(self._progress, self._limit)
            stage = self.server.stalled = self._stage()
            self.progress.stalled = True
            stall = UnavailableError(
                f"The run stalled in the stage `{stage}`: nothing was finished for {self._limit():g} s "
                "(train.stall_seconds). The stacks are in the trainer's log."
            )
            log.error("%s", stall)
            dump_stacks()
            if self.learner.busy:
                await self.learner.dump_stacks()  # first, since the run's end kills the ranks
            self.controls.end(stall)
            if self.learner.busy:
                self.learner.abort(stall)

    async def _progress(self) -> object:
        paused = self.progress.ledger.activity == "pause"
        return None if paused else (self.progress.in_flight.advances, self.learner.calls)

    def _limit(self) -> float:
        loading = self.recipe.rollout.vllm.start_timeout_seconds if self.progress.state == "starting" else 0
        return self.recipe.train.stall_seconds + loading

    def _stage(self) -> str:
        if self.learner.busy:
            return "learner"
        occupancy = self.progress.in_flight.occupancy
        if any(occupancy.values()):
            return max(occupancy, key=lambda stage: occupancy[stage])
        return self.progress.ledger.activity
