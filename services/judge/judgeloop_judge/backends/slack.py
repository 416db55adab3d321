"""Spends a caller's slack: how long a call may wait for a cached prefix, and for the flex tier."""

import asyncio
import logging
import math
from typing import Any

from judgeloop_common import clock
from judgeloop_judge.backends.base import CallContext
from judgeloop_judge.backends.faults import Fault, FaultKind
from judgeloop_judge.backends.latency import Latencies

log = logging.getLogger(__name__)

_MARGIN = 1.25
_FLEX_SLOWDOWN = 3
"""Until both tiers have been timed, flex is taken to be this many times as slow."""
_LONGEST_FLEX_SECONDS = 900
_FLEX_MEMORY_SECONDS = 600
"""A flex tier that was too slow gets no calls, so only forgetting lets us find that it has recovered."""
_FAILURES_TO_REST = 10
_REST_SECONDS = 30
_WARNING_SECONDS = 600


class SlackPolicy:
    """Leaves each call the time for one attempt on the standard tier, and lets it use what comes before."""

    def __init__(self, standard: Latencies, *, uses_flex: bool) -> None:
        self._standard = standard
        self._flex = Latencies(_FLEX_MEMORY_SECONDS)
        self._uses_flex = uses_flex
        self._flex_calls: set[asyncio.Task[Any]] = set()
        self._was_too_slow = False
        self._failed_in_a_row = 0
        self._resting_until = -math.inf
        self._warned_at = -math.inf

    @property
    def on_flex(self) -> int:
        """The number of calls in flight to the flex tier."""
        return len(self._flex_calls)

    def watch_flex_call(self, call: asyncio.Task[Any]) -> None:
        self._flex_calls.add(call)
        call.add_done_callback(self._flex_calls.discard)

    def needed_at(self, call: CallContext) -> float:
        """Return when the verdict is needed. A caller that does not say can wait only if it chose flex."""
        now = clock.now()
        latest = (now + call.deadline) / 2  # which leaves time for retries
        if call.needed_at is not None:
            return min(call.needed_at, latest)
        return min(now + _LONGEST_FLEX_SECONDS, latest) if self._uses_flex else now

    def spare_seconds(self, task: str, needed_at: float) -> float:
        """Return how long it is until the call must go to the standard tier."""
        slack = needed_at - clock.now()
        usual = self._standard_seconds(task)
        return slack / 2 if usual is None else slack - _MARGIN * usual

    def flex_seconds(self, task: str, needed_at: float, *, is_awaited: bool) -> float:
        """Return how long to wait for the flex tier, or 0 to ask the standard one.

        A flex call that is given up is paid for twice, so most must end in time. A call that `is_awaited` by
        the rest of its group must leave them the time for flex too.
        """
        if not self._uses_flex or clock.now() < self._resting_until:
            return 0
        if self._was_too_slow and self.on_flex and self._flex.percentile(task, 75) is None:
            return 0  # one call at a time finds out whether it has recovered
        spare = self.spare_seconds(task, needed_at) / (2 if is_awaited else 1)
        usual = self._flex.percentile(task, 75) or _FLEX_SLOWDOWN * (self._standard.percentile(task, 75) or 0)
        return min(spare, _LONGEST_FLEX_SECONDS) if spare > usual else 0

    def flex_answered(self, task: str, seconds: float) -> None:
        self._failed_in_a_row, self._was_too_slow = 0, False
        self._flex.record(task, seconds)

    def flex_failed(self, task: str, seconds: float, fault: Fault) -> None:
        """Record a flex call that was refused, or given up after these seconds."""
        if fault.kind is FaultKind.LOST:
            self._flex.record(task, _MARGIN * seconds)  # it would have taken longer still
            self._was_too_slow = True
        self._failed_in_a_row += 1
        # Refusals come back long before answers, so the calls still in flight count as taken.
        if self._failed_in_a_row < max(_FAILURES_TO_REST, self.on_flex):
            return
        self._failed_in_a_row = 0
        if fault.kind is not FaultKind.LOST:  # a slow tier still suits calls with more slack
            self._resting_until = clock.now() + _REST_SECONDS
        if clock.now() > self._warned_at + _WARNING_SECONDS:
            self._warned_at = clock.now()
            log.warning(
                "The flex tier serves no call in time, so they go to the standard tier for now: %s", fault
            )

    def _standard_seconds(self, task: str) -> float | None:
        if (timed := self._standard.percentile(task, 90)) is not None:
            return timed
        on_flex = self._flex.percentile(task, 90)
        return None if on_flex is None else on_flex / _FLEX_SLOWDOWN
