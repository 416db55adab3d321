"""Has a few trained samples scored again by another judge. Nothing here can delay or end the run."""

import asyncio
import logging
import math

from judgeloop_client.judge_pool import JudgePool
from judgeloop_common.errors import JudgeloopError
from judgeloop_common.recipe import Recipe
from judgeloop_common.routing import SECOND_JUDGE
from judgeloop_trainer.coordinator.pipeline import score_request
from judgeloop_trainer.coordinator.progress import Progress
from judgeloop_trainer.samples import Group, Sample, Verdict

log = logging.getLogger(__name__)

_MAX_PENDING = 1024
"""Requests. A second judge that falls this far behind sees fewer samples."""
_LAST_SECONDS = 60


class SecondJudge:
    def __init__(self, recipe: Recipe, judges: JudgePool, progress: Progress) -> None:
        self._share = recipe.oversight.second_judge_share
        self._group_size = recipe.train.group_size
        self._judges = judges
        self._progress = progress
        self._pending: set[asyncio.Task[None]] = set()
        self._warned = False

    def ask(self, step: int, group: Group) -> None:
        task = self._judges.served(group.task + SECOND_JUDGE)
        if task is None or len(self._pending) >= _MAX_PENDING:
            return
        samples = [sample for sample in group.in_order() if not sample.lacks_episode]
        first = group.id * self._group_size
        if task.needs_group:
            requests = [samples] if samples and self._is_chosen(group.id) else []
        else:
            requests = [[sample] for sample in samples if self._is_chosen(first + sample.index)]
        for chosen in requests:
            asking = asyncio.create_task(self._ask(step, group, chosen))
            self._pending.add(asking)
            asking.add_done_callback(self._pending.discard)

    async def finish(self) -> None:
        if self._pending:
            await asyncio.wait(self._pending, timeout=_LAST_SECONDS)

    def close(self) -> None:
        for asking in self._pending:
            asking.cancel()

    def _is_chosen(self, number: int) -> bool:
        """Evenly spaced, so that any stretch of the run has its share."""
        return math.ceil((number + 1) * self._share) > math.ceil(number * self._share)

    async def _ask(self, step: int, group: Group, samples: list[Sample]) -> None:
        request = score_request(group, samples)
        request.task += SECOND_JUDGE
        try:
            for sample, reply in zip(samples, await self._judges.score(request), strict=True):
                verdict = Verdict.from_proto(reply, mask_rejected=True)
                self._progress.budget.spent += reply.usage.cost
                self._progress.folder.add_opinion(
                    {"step": step, "group": group.id, "index": sample.index, "reward": sample.judge_score}
                    | {"status": verdict.status, "score": verdict.score, "cost": reply.usage.cost}
                    | {"rationale": verdict.rationale or verdict.reason or None}
                )
                if verdict.status == "failed":
                    self._warn(verdict.reason)
        except (JudgeloopError, OSError) as error:
            self._warn(str(error))

    def _warn(self, reason: str) -> None:
        if not self._warned:
            log.warning("A second opinion is missing, and training goes on: %s", reason)
        self._warned = True
