"""Gets final verdicts from the judge. A failure is never a score, and an outage masks no sample."""

import asyncio
import itertools
import math
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress

from judgeloop_client.budget import Budget, require_prices
from judgeloop_client.judge_pool import JudgePool
from judgeloop_client.outage import Outage
from judgeloop_common import clock
from judgeloop_common.errors import InputError, StillStartingError, UnavailableError
from judgeloop_common.routing import OVERSEERS, resolve_task
from judgeloop_common.v1 import judge_pb2 as pb

STRIKES = 3
"""How often a request must fail while the judge is healthy before its failure is final."""

Charge = Callable[[pb.Usage], object]
StandIn = Callable[[], Awaitable[pb.ScoreRequest | None]]
"""Gives the request's responses as answers to another row, if there is one."""


class RequestRefused(InputError):
    """The judge works, and calls this one request invalid."""


class Scorer:
    """Asks the judge until it has final verdicts, and tells a response's own failure from an outage."""

    def __init__(self, judge: JudgePool, outage_seconds: float, budget: Budget | None = None) -> None:
        self.tasks: dict[str, pb.TaskInfo] = {}
        self.judges = judge
        self.budget = budget or Budget(None, 0)
        self._outage_seconds = outage_seconds
        self._outages: dict[str, Outage] = {}
        self._known_good: dict[str, pb.ScoreRequest] = {}
        self._health_checks: dict[tuple[str, bool], asyncio.Task[bool]] = {}

    async def connect(self, wanted: Collection[str | None] = ()) -> None:
        """Wait until the `wanted` tasks are served, which may take a judge for each."""

        async def list_tasks() -> None:
            self.tasks = await self.judges.list_tasks()
            try:
                for name in wanted:
                    resolve_task(name, self.tasks)
            except InputError as error:
                if name and not self.judges.replicas.is_complete:
                    raise self.judges.replicas.no_replica_error(str(error)) from None
                raise

        await Outage("judge", self._outage_seconds).retry(list_tasks)
        if self.budget.limit is not None:
            used = {resolve_task(name, self.tasks) for name in wanted}
            used |= {name + suffix for name in used for suffix in OVERSEERS}
            require_prices(
                [task for name, task in sorted(self.tasks.items()) if name in used], self.budget.key
            )

    async def score(
        self, request: pb.ScoreRequest, charge: Charge = lambda _: None, stand_in: StandIn | None = None
    ) -> list[pb.Verdict]:
        """Hold the request through an outage, and raise when that lasts too long or cannot end.

        A verdict that comes back failed is the doing of the response or its row. `charge` is told the usage
        of the attempts that are not returned. `stand_in` tests the judge if nothing has been scored yet.
        """
        outage = self._outages.setdefault(request.task, Outage("judge", self._outage_seconds))
        attempts, strikes = itertools.count(), 0
        last_look = clock.now()
        needed_at = clock.now() + request.slack_seconds
        while True:
            if request.slack_seconds:
                request.slack_seconds = max(needed_at - clock.now(), 0)
            try:
                verdicts = await self._ask_or_refuse(request)
            except StillStartingError as starting:
                await outage.endure(starting, next(attempts))
                continue
            failure = _first_failure(verdicts)
            if failure is None:
                outage.end()
                self.remember(request, asked_model=_asked_model(verdicts))
                return verdicts
            # Throttling is held against a request only if it lasts for minutes while others are scored.
            is_overdue = clock.now() - last_look > self._outage_seconds / (STRIKES + 1)
            is_throttled = failure.failure == pb.FAILURE_UNAVAILABLE and not is_overdue
            is_own_fault = False
            if not is_throttled and not _is_spending_cap(failure):
                last_look = clock.now()
                is_own_fault = await self._is_healthy(request.task, failure, charge, stand_in)
            if is_own_fault:
                outage.end()
                strikes += 1
                if strikes == STRIKES:
                    return verdicts
            for verdict in verdicts:
                charge(verdict.usage)
            if failure.failure == pb.FAILURE_PERMANENT and not is_own_fault:
                raise InputError(f"The judge cannot score the task `{request.task}`: {failure.reason}")
            await outage.endure(failure.reason, next(attempts))

    def remember(self, request: pb.ScoreRequest, *, asked_model: bool) -> None:
        """Keep a request that was answered, to tell a bad response from a bad judge by later on.

        After a resume the only request left may be a bad one, so the caller must supply a good one.
        """
        # A verdict that the rules alone decided would prove nothing about the judge's model.
        if asked_model or request.task not in self._known_good:
            self._known_good[request.task] = request

    async def _ask_or_refuse(self, request: pb.ScoreRequest) -> list[pb.Verdict]:
        try:
            return await self._ask(request)
        except InputError as refusal:
            with suppress(UnavailableError):
                await self.judges.list_tasks()  # which raises too if it is our token that is refused
            raise RequestRefused(str(refusal)) from None

    async def _ask(self, request: pb.ScoreRequest) -> list[pb.Verdict]:
        try:
            verdicts = await self.budget.score(self.judges, request)
        except StillStartingError:
            raise
        except UnavailableError as error:
            return [
                pb.Verdict(status=pb.VERDICT_STATUS_FAILED, failure=pb.FAILURE_UNAVAILABLE, reason=str(error))
                for _ in request.responses
            ]
        for verdict in verdicts:
            if verdict.status != pb.VERDICT_STATUS_FAILED and not (
                verdict.HasField("score") and math.isfinite(verdict.score)
            ):
                verdict.status, verdict.failure = pb.VERDICT_STATUS_FAILED, pb.FAILURE_NO_VERDICT
                verdict.reason = "The score is not a finite number."
                verdict.ClearField("score")
        return verdicts

    async def _is_healthy(
        self, task: str, failure: pb.Verdict, charge: Charge, stand_in: StandIn | None
    ) -> bool:
        """Tell whether the judge can score what it scored before, or another row. Callers share the call."""
        # A verdict that the rules alone decide does not show that a model which has failed works.
        needs_model = failure.failure == pb.FAILURE_PERMANENT or bool(stand_in and failure.usage.calls)

        async def ask_afresh(original: pb.ScoreRequest) -> list[pb.Verdict] | None:
            request = pb.ScoreRequest(fresh=True)
            request.MergeFrom(original)
            request.slack_seconds = 0  # other requests wait for this one
            try:
                verdicts = await self._ask(request)
            except (InputError, StillStartingError):
                return None
            for verdict in verdicts:
                charge(verdict.usage)
            return None if _first_failure(verdicts) else verdicts

        async def check_health() -> bool:
            if task in self._known_good:
                if (verdicts := await ask_afresh(self._known_good[task])) is None:
                    return False
                if _asked_model(verdicts) or not needs_model:
                    return True
            other = await stand_in() if stand_in else None
            if other is None or (verdicts := await ask_afresh(other)) is None:
                return False
            self.remember(other, asked_model=_asked_model(verdicts))
            return _asked_model(verdicts) or not needs_model

        key = (task, needs_model)
        if key not in self._health_checks or self._health_checks[key].done():
            self._health_checks[key] = asyncio.create_task(check_health())
        return await self._health_checks[key]


def _is_spending_cap(failure: pb.Verdict) -> bool:
    """Other permanent failures may be one row's, such as a request too large for the provider's quota."""
    return failure.failure == pb.FAILURE_PERMANENT and "max_cost" in failure.reason


def _asked_model(verdicts: list[pb.Verdict]) -> bool:
    return any(verdict.usage.calls for verdict in verdicts)


def _first_failure(verdicts: list[pb.Verdict]) -> pb.Verdict | None:
    return next((verdict for verdict in verdicts if verdict.status == pb.VERDICT_STATUS_FAILED), None)
