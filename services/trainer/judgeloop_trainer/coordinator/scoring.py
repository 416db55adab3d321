"""Gets final verdicts from the judge. A failure is never a score, and an outage masks no sample."""

import asyncio
import itertools
import math
from collections.abc import Callable, Collection

from judgeloop_client.judge_pool import JudgePool
from judgeloop_common.errors import InputError, UnavailableError
from judgeloop_common.routing import resolve_task
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_trainer.coordinator.outage import Outage

STRIKES = 3
"""How often a request must fail while the judge is healthy before its failure is final."""

Charge = Callable[[pb.Usage], object]


class Scorer:
    def __init__(self, judge: JudgePool, outage_seconds: float) -> None:
        self.tasks: dict[str, pb.TaskInfo] = {}
        self._judge = judge
        self._outage_seconds = outage_seconds
        self._outages: dict[str, Outage] = {}
        self._known_good: dict[str, pb.ScoreRequest] = {}
        self._probes: dict[str, asyncio.Task[bool]] = {}

    async def connect(self, wanted: Collection[str | None] = ()) -> None:
        """Wait until the `wanted` tasks are served, which may take a judge for each."""

        async def list_tasks() -> None:
            self.tasks = await self._judge.list_tasks()
            try:
                for name in wanted:
                    resolve_task(name, self.tasks)
            except InputError as error:
                if name and not self._judge.replicas.is_complete:
                    raise self._judge.replicas.why_none(str(error)) from None
                raise

        await Outage("judge", self._outage_seconds).retry(list_tasks)

    async def score(self, request: pb.ScoreRequest, charge: Charge = lambda _: None) -> list[pb.Verdict]:
        """Holds the request through an outage, and raises when that lasts too long or cannot end.

        A verdict that comes back failed is the response's own doing. `charge` is told the usage of
        the attempts that are not returned.
        """
        outage = self._outages.setdefault(request.task, Outage("judge", self._outage_seconds))
        attempts, strikes = itertools.count(), 0
        while True:
            verdicts = await self._ask(request)
            failure = _first_failure(verdicts)
            if failure is None:
                outage.end()
                self.remember(request, asked_model=any(verdict.usage.calls for verdict in verdicts))
                return verdicts
            if failure.failure == pb.FAILURE_NO_VERDICT and await self._is_healthy(request.task, charge):
                outage.end()
                strikes += 1
                if strikes == STRIKES:
                    return verdicts
            for verdict in verdicts:
                charge(verdict.usage)
            if failure.failure == pb.FAILURE_PERMANENT:
                raise InputError(f"The judge cannot score the task `{request.task}`: {failure.reason}")
            await outage.endure(failure.reason, next(attempts))

    def remember(self, request: pb.ScoreRequest, *, asked_model: bool) -> None:
        """Keep a request that was answered, to tell a bad response from a bad judge by later on.

        After a resume the only request left may be a bad one, so the caller must supply a good one.
        """
        # A verdict that the rules alone decided would prove nothing about the judge's model.
        if asked_model or request.task not in self._known_good:
            self._known_good[request.task] = request

    async def _ask(self, request: pb.ScoreRequest) -> list[pb.Verdict]:
        try:
            verdicts = await self._judge.score(request)
        except UnavailableError as error:
            return [
                pb.Verdict(status=pb.VERDICT_STATUS_FAILED, failure=pb.FAILURE_UNAVAILABLE, reason=str(error))
            ]
        for verdict in verdicts:
            if verdict.status != pb.VERDICT_STATUS_FAILED and not (
                verdict.HasField("score") and math.isfinite(verdict.score)
            ):
                verdict.status, verdict.failure = pb.VERDICT_STATUS_FAILED, pb.FAILURE_NO_VERDICT
                verdict.reason = "The score is not a finite number."
                verdict.ClearField("score")
        return verdicts

    async def _is_healthy(self, task: str, charge: Charge) -> bool:
        """Whether the judge can still score what it scored before. Callers at one time share the call."""

        async def probe() -> bool:
            request = pb.ScoreRequest(fresh=True)
            request.MergeFrom(self._known_good[task])
            verdicts = await self._ask(request)
            for verdict in verdicts:
                charge(verdict.usage)
            return _first_failure(verdicts) is None

        if task not in self._known_good:
            return False
        if task not in self._probes or self._probes[task].done():
            self._probes[task] = asyncio.create_task(probe())
        return await self._probes[task]


def _first_failure(verdicts: list[pb.Verdict]) -> pb.Verdict | None:
    return next((verdict for verdict in verdicts if verdict.status == pb.VERDICT_STATUS_FAILED), None)
