"""Counts what the judge has spent, and reserves the cost of the calls in flight under its spending cap."""

from judgeloop_common.recipe.backends import Prices
from judgeloop_common.spending import SpendingCap
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_judge.grading import Failed
from judgeloop_judge.metrics import Metrics


class CostTracker:
    """Tracks one task's spending on one model, under the spending cap that the whole service shares."""

    def __init__(self, cap: SpendingCap, task: str, prices: Prices | None, metrics: Metrics) -> None:
        self._cap = cap
        self._task = task
        self._prices = prices
        self._metrics = metrics
        self._highest_cost = 0.0

    def require_below_cap(self) -> None:
        """Raise `Failed` if the bills alone have reached the spending cap."""
        if self._cap.is_reached:
            raise self._spent()

    async def reserve(self, bound: pb.Usage) -> float:
        """Wait until a call that uses at most `bound` can be paid for, and return the amount reserved.

        Raises `Failed` once the spending cap is reached.
        """
        reserved = await self._cap.reserve(lambda: self._max_cost(bound)) if self._prices else 0
        if reserved is None:
            raise self._spent()
        return reserved

    def reserve_spare(self, bound: pb.Usage) -> float | None:
        """Reserve without waiting, for a hedge. Return None if there is no room under the spending cap."""
        return self._cap.reserve_spare(self._max_cost(bound)) if self._prices else 0

    def release(self, reserved: float) -> None:
        if self._prices:
            self._cap.release(reserved)

    def charge(self, usage: pb.Usage, tier: str | None = None, *, given_up: bool = False) -> None:
        """Price an attempt's `usage`, and count it in the metrics and against the cap.

        A flex call that was `given_up` is paid for and then made again, so it saves less than nothing.
        """
        if prices := self._prices:
            read, written = usage.input_tokens, usage.output_tokens
            standard = prices.cost(read, usage.cached_tokens, written, usage.cache_write_tokens)
            usage.cost = standard * prices.tier_share(tier)
            if tier == "flex":
                usage.flex_saving = -usage.cost if given_up else standard - usage.cost
            if not given_up:
                usage.cache_saving = prices.cost(read, 0, written) - standard
        for kind in ("input", "cached", "cache_write", "output", "reasoning"):
            self._metrics.tokens.labels(self._task, kind).inc(getattr(usage, f"{kind}_tokens"))
        self._metrics.cost.labels(self._task).inc(usage.cost)
        self._metrics.savings.labels(self._task, "flex").inc(usage.flex_saving)
        self._metrics.savings.labels(self._task, "prompt_cache").inc(usage.cache_saving)
        self._cap.spent += usage.cost
        self._highest_cost = max(self._highest_cost, usage.cost)

    def _max_cost(self, bound: pb.Usage) -> float:
        """Return the most that a call may cost, which is at least the highest bill so far.

        A provider can bill more than we can foresee, as for a large image or a gateway's own prompt.
        """
        foreseen = self._prices.cost(bound.input_tokens, 0, bound.output_tokens) if self._prices else 0
        return max(foreseen, self._highest_cost)

    def _spent(self) -> Failed:
        spent, limit = self._cap.spent, self._cap.limit
        reason = f"The judge has spent {spent:.4g}, which reaches judge.max_cost ({limit:g})."
        return Failed(pb.FAILURE_PERMANENT, reason)
