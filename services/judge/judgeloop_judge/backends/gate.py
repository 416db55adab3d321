"""When one endpoint may be called: its concurrency cap, rate limits, requested pauses and circuit breaker.

A gate never reads a clock and never waits. It is told what happened and when.
"""

import math
from typing import NamedTuple

from judgeloop_judge.backends.pace import SHUT, Pace

FAULTS_TO_BREAK = 10
PROBE_SECONDS = 2.0
DENIAL_SECONDS = 60.0
_DENIALS_TO_BELIEVE = 3
_REFUSALS_TO_CAP = 3
_CAP_GROWTH = 0.25
_UNNAMED_PAUSE_SECONDS = 0.5
_QUOTA_SHARE = 0.98  # leaves room for calls that bunch up on their way
_TIMER_SLACK_SECONDS = 0.1  # a busy event loop wakes late, and may make up this much


def wait_as_asked(retry_after: float, attempts: int) -> float:
    """A wait above a second is kept by the endpoint's gate, so that another endpoint may be tried.

    Waits of milliseconds grow, or a call would spend its retries before the rate has come down.
    """
    return min(1, max(retry_after, 0.05 * 2.0 ** min(attempts, 5)))


class Ticket(NamedTuple):
    """How things stood when a call entered."""

    serial: int
    in_flight: int
    at_learnt_rate: bool


class Gate:
    def __init__(
        self,
        max_concurrency: int,
        requests_per_minute: float | None = None,
        tokens_per_minute: float | None = None,
    ) -> None:
        self.in_flight = 0
        self.cap = float(max_concurrency)
        self.pace = Pace()
        self._max_concurrency = max_concurrency
        self._call_seconds, self._token_seconds = (
            60 / (quota * _QUOTA_SHARE) if quota else 0 for quota in (requests_per_minute, tokens_per_minute)
        )
        self._next_call = self._paused_until = self._next_probe = -math.inf
        self._entered = self._last_refused = self._refused_in_a_row = 0
        self._faults = self._denials = 0
        self._has_answered = False
        self._denied_since = math.inf

    @property
    def broken(self) -> bool:
        return self._faults >= FAULTS_TO_BREAK

    def opens_at(self) -> float:
        """The earliest time for the next call. Infinite while it must wait for another to end."""
        if self.in_flight + 1 > self.cap:
            return math.inf
        return max(self._next_call, self._paused_until, self._next_probe if self.broken else -math.inf)

    def enter(self, now: float, tokens: int) -> Ticket:
        self.in_flight += 1
        self._entered += 1
        self._next_probe = now + PROBE_SECONDS
        self.pace.sent(now)
        gap = max(1 / self.pace.rate, self._call_seconds, tokens * self._token_seconds)
        self._next_call = max(self._next_call, now - _TIMER_SLACK_SECONDS) + gap
        return Ticket(self._entered, self.in_flight, self.pace.learnt)

    def leave(self) -> None:
        self.in_flight -= 1

    def answered(self) -> None:
        self._faults = self._denials = 0
        self._has_answered = True
        self.cap = min(self._max_concurrency, self.cap + _CAP_GROWTH)

    def throttled(self, now: float, ticket: Ticket, retry_after: float | None) -> None:
        """The refused call always waits as asked. The others do too, unless the rate is nearly right."""
        self._faults = self._denials = 0
        self._refused_in_a_row = self._refused_in_a_row + 1 if ticket.serial == self._last_refused + 1 else 1
        self._last_refused = ticket.serial
        self.pace.refused(
            retry_after or 0, sent_at_learnt_rate=ticket.at_learnt_rate, in_a_row=self._refused_in_a_row
        )
        wait = _UNNAMED_PAUSE_SECONDS if retry_after is None else retry_after
        if not ticket.at_learnt_rate or wait > 1:
            self.pause(now + wait)
        elif self._refused_in_a_row >= SHUT:  # a wait of "1" is any part of a second, rounded up
            self.pause(now + (wait / 4 if wait == 1 else wait))
        if ticket.at_learnt_rate and self._refused_in_a_row >= _REFUSALS_TO_CAP:
            self.cap = max(1, min(self.cap, ticket.in_flight - 1))  # it may be full, rather than hurried

    def denied(self, now: float) -> bool:
        """Whether to take this denial as final. A count would not do: all calls in flight share a blip."""
        if not self._denials:
            self._denied_since = now
        self._denials += 1
        lasting = self._denials >= _DENIALS_TO_BELIEVE and now >= self._denied_since + DENIAL_SECONDS
        return lasting or not self._has_answered

    def pause(self, until: float) -> None:
        self._paused_until = max(self._paused_until, until)

    def faulted(self, fatal: bool = False) -> None:
        self._faults += FAULTS_TO_BREAK if fatal else 1
