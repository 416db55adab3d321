"""The run's spending on the judge, over all replicas and restarts."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from judgeloop_client.judge_pool import JudgePool
from judgeloop_common.errors import InputError
from judgeloop_common.spending import SpendingCap
from judgeloop_common.v1 import judge_pb2 as pb

_MARGIN = 4
"""A request is expected to cost up to this many times the dearest so far: verdicts vary, and are retried."""


@dataclass
class _Bills:
    """What one task's requests have cost so far."""

    dearest_response: float | None = None
    largest_request_bytes: int = 1
    first_request: asyncio.Lock = field(default_factory=asyncio.Lock)

    def add(self, request: pb.ScoreRequest, cost: float) -> None:
        self.dearest_response = max(self.dearest_response or 0, cost / len(request.responses))
        self.largest_request_bytes = max(self.largest_request_bytes, request.ByteSize())

    def most_cost(self, request: pb.ScoreRequest) -> float:
        growth = max(1, request.ByteSize() / self.largest_request_bytes)
        return _MARGIN * (self.dearest_response or 0) * len(request.responses) * growth


class Budget:
    """Keeps the cost of requests to the judge under a cap, counting those that are still in flight."""

    def __init__(self, limit: float | None, spent: float) -> None:
        self.spent = spent
        """What the run's files record. Whoever writes a cost there adds it here."""
        self.limit = limit
        self.key = "train.max_cost"
        """The recipe key that set the limit, for messages."""
        self._spent_before_limit = 0.0
        self._cap = SpendingCap(limit, spent)
        self._bills: dict[str, _Bills] = defaultdict(_Bills)
        self._unpriced: set[str] = set()

    def limit_further(self, key: str, amount: float | None) -> None:
        """Spend at most `amount` from now on, as the recipe's `key` says, unless the limit is lower."""
        if amount is not None and (self.limit is None or self.spent + amount < self.limit):
            self.limit = self._cap.limit = self.spent + amount
            self.key, self._spent_before_limit = key, self.spent

    def require_room(self) -> None:
        if self.limit is not None and self.spent >= self.limit:
            raise InputError(self._reached(self.spent))

    async def score(self, judges: JudgePool, request: pb.ScoreRequest) -> list[pb.Verdict]:
        """Ask the judge once there is room beside the requests in flight. Past the cap, the verdicts fail."""
        task = None if self.limit is None else judges.served(request.task)
        if task is None or task.billing == pb.BILLING_FREE:
            return await judges.score(request)
        bills = self._bills[task.name]
        async with bills.first_request:  # goes alone, since only its bill says what to reserve
            if bills.dearest_response is None:
                request.slack_seconds = 0  # all others wait for it, and it must show the full price
                return await self._score_within_cap(judges, task, request)
        return await self._score_within_cap(judges, task, request)

    async def _score_within_cap(
        self, judges: JudgePool, task: pb.TaskInfo, request: pb.ScoreRequest
    ) -> list[pb.Verdict]:
        bills = self._bills[task.name]
        if task.billing == pb.BILLING_UNPRICED or task.name in self._unpriced:
            return _refusals(request, _needs_prices(task, self.key))
        reserved = await self._cap.reserve(lambda: bills.most_cost(request))
        if reserved is None:
            return _refusals(request, self._reached(self._cap.spent))
        try:
            verdicts = await judges.score(request)
            cost = sum(verdict.usage.cost for verdict in verdicts)
            self._cap.spent += cost
        finally:
            self._cap.release(reserved)
        if any(hides_its_cost(task, verdict.usage) for verdict in verdicts):
            self._unpriced.add(task.name)
        was_scored = any(verdict.status == pb.VERDICT_STATUS_SCORED for verdict in verdicts)
        # A failed or cached verdict says little of the next bill. An older judge's task may never have one.
        if was_scored and (cost or task.billing == pb.BILLING_UNSPECIFIED):
            bills.add(request, cost)
        return verdicts

    def _reached(self, spent: float) -> str:
        assert self.limit is not None
        spent, limit = spent - self._spent_before_limit, self.limit - self._spent_before_limit
        return f"The judge has cost {spent:.4g}, which reaches {self.key} ({limit:g}). Raise it to go on."


def require_prices(tasks: Iterable[pb.TaskInfo], key: str, usage: pb.Usage | None = None) -> None:
    """Refuse the spending cap `key` over tasks whose cost is unknown. `usage` is that of a trial call."""
    for task in tasks:
        if task.billing == pb.BILLING_UNPRICED or (usage and hides_its_cost(task, usage)):
            raise InputError(_needs_prices(task, key))


def hides_its_cost(task: pb.TaskInfo, usage: pb.Usage) -> bool:
    """An older judge does not say whether it has prices, but its bills do."""
    return task.billing == pb.BILLING_UNSPECIFIED and usage.output_tokens > 0 and not usage.cost


def _needs_prices(task: pb.TaskInfo, key: str) -> str:
    return (
        f"{key} needs `prices` on the backend of the task `{task.name}`. "
        f"Set them in the recipe that its judge starts from, or remove {key}."
    )


def _refusals(request: pb.ScoreRequest, reason: str) -> list[pb.Verdict]:
    return [
        pb.Verdict(status=pb.VERDICT_STATUS_FAILED, failure=pb.FAILURE_PERMANENT, reason=reason)
        for _ in request.responses
    ]
