"""When one endpoint may be called: its concurrency cap, rate limits, requested pauses and circuit breaker.

A gate never reads a clock and never waits. It is told what happened and when.
"""

import math

FAULTS_TO_BREAK = 10
PROBE_SECONDS = 2.0
_GROWTH = 0.02
_GROWTH_DOUBLING_SECONDS = 10
_QUOTA_SHARE = 0.98  # leaves room for calls that bunch up on their way
_TIMER_SLACK_SECONDS = 0.01


class Gate:
    def __init__(
        self,
        max_concurrency: int,
        requests_per_minute: float | None = None,
        tokens_per_minute: float | None = None,
    ) -> None:
        self.in_flight = 0
        self.cap = float(max_concurrency)
        self.paused_until = -math.inf
        self._max_concurrency = max_concurrency
        self._seconds_each = [
            60 / (quota * _QUOTA_SHARE) if quota else 0 for quota in (requests_per_minute, tokens_per_minute)
        ]
        self._paced_until = [-math.inf, -math.inf]
        self._throttled_until = -math.inf
        self._faults = 0
        self._next_probe = -math.inf

    @property
    def broken(self) -> bool:
        return self._faults >= FAULTS_TO_BREAK

    def opens_at(self) -> float:
        """The earliest time for the next call. Infinite while it must wait for another to end."""
        if self.in_flight + 1 > self.cap:
            return math.inf
        return max(self.paused_until, *self._paced_until, self._next_probe if self.broken else -math.inf)

    def enter(self, now: float, tokens: int) -> None:
        self.in_flight += 1
        self._next_probe = now + PROBE_SECONDS
        for i, amount in enumerate((1, tokens)):
            start = max(self._paced_until[i], now - _TIMER_SLACK_SECONDS)
            self._paced_until[i] = start + amount * self._seconds_each[i]

    def leave(self) -> None:
        self.in_flight -= 1

    def answered(self, now: float) -> None:
        """A refusal takes 1 off the cap and an answer adds 0.02, so at a steady limit 2% are refused.

        The longer nothing is refused the faster the cap grows, until it doubles with each round trip.
        """
        self._faults = 0
        calm = min(max(now - self._throttled_until, 0), 60)
        growth = min(1, _GROWTH * 2 ** (calm / _GROWTH_DOUBLING_SECONDS))
        self.cap = min(self._max_concurrency, self.cap + growth)

    def throttled(self, now: float) -> None:
        """Called while the refused call still counts as in flight."""
        self._faults = 0
        self.cap = max(1, min(self.cap, self.in_flight) - 1)
        self._throttled_until = max(now, self.paused_until)

    def pause(self, until: float) -> None:
        self.paused_until = max(self.paused_until, until)

    def faulted(self, fatal: bool = False) -> None:
        self._faults += FAULTS_TO_BREAK if fatal else 1
