"""Decides when one endpoint may be called, by its concurrency cap, rate, pauses and circuit breaker."""

import math
from typing import NamedTuple

from judgeloop_judge.backends.adaptive_rate import REFUSALS_WHEN_EXHAUSTED, AdaptiveRate
from judgeloop_judge.backends.concurrency_limit import ConcurrencyLimit

FAULTS_TO_OPEN_CIRCUIT = 10
HALF_OPEN_SECONDS = 2.0
"""While the circuit is open, one call is let through this often, to see if the endpoint has recovered."""
DENIAL_SECONDS = 60.0
"""An endpoint that has answered before must deny calls for this long before that counts as final."""
NO_QUOTA_SECONDS = 180.0
"""A throttle ends within a minute. An endpoint that says "no quota" for this long has an empty account."""
_NO_QUOTA_GAP_SECONDS = 90.0
"""A claim that comes so long after the last one is of another throttle."""
_DENIALS_TO_BELIEVE = 3
_REFUSALS_TO_CAP = 3
_CAP_GROWTH = 0.25
_UNNAMED_PAUSE_SECONDS = 0.5
_QUOTA_SHARE = 0.98  # leaves room for calls that bunch up on their way
_TIMER_SLACK_SECONDS = 0.1  # a busy event loop wakes late, and may make up this much


def wait_as_asked(retry_after: float, attempts: int) -> float:
    """Return how long a call waits after a Retry-After, which is at most a second.

    A longer wait is kept by the endpoint's limiter, so that another endpoint may be tried. Waits of
    milliseconds grow, or a call would spend its retries before the rate has come down.
    """
    return min(1, max(retry_after, 0.05 * 2.0 ** min(attempts, 5)))


def _seconds_per_unit(quota_per_minute: float | None) -> float:
    return 60 / (quota_per_minute * _QUOTA_SHARE) if quota_per_minute else 0


class Ticket(NamedTuple):
    """The limiter's state when a call entered, which shows what a refusal of that call means."""

    serial: int
    in_flight: int
    at_learnt_rate: bool


class RateLimiter:
    """Limits the calls to one endpoint, and adapts to how they end.

    It never reads a clock and never waits: it is told what happened and when. A caller waits until
    `next_call_at`, calls `enter`, reports `answered`, `throttled` or `faulted`, and then calls `leave`.
    """

    def __init__(
        self,
        max_concurrency: int,
        requests_per_minute: float | None = None,
        tokens_per_minute: float | None = None,
    ) -> None:
        self.in_flight = 0
        self.cap = float(max_concurrency)
        self.adaptive_rate = AdaptiveRate()
        self.concurrency = ConcurrencyLimit()
        self._max_concurrency = max_concurrency
        self._call_seconds = _seconds_per_unit(requests_per_minute)
        self._token_seconds = _seconds_per_unit(tokens_per_minute)
        self._next_call = -math.inf
        self._next_within_quota = -math.inf
        self._paused_until = -math.inf
        self._next_half_open_call = -math.inf
        self._entered = 0
        self._last_refused = 0
        self._refused_in_a_row = 0
        self._faults = 0
        self._denials = 0
        self._has_answered = False
        self._denied_since = math.inf
        self._no_quota_since = math.inf
        self._no_quota_last = -math.inf

    @property
    def circuit_open(self) -> bool:
        """Whether so many calls in a row have failed that only half-open calls are let through."""
        return self._faults >= FAULTS_TO_OPEN_CIRCUIT

    def next_call_at(self) -> float:
        """Return the earliest time for the next call. It is infinite while another must end first."""
        if self.in_flight + 1 > self.cap:
            return math.inf
        next_call_at = max(self._next_call, self._next_within_quota, self._paused_until)
        if self.in_flight + 1 > self.concurrency.limit:
            is_at_limit = self.in_flight == self.concurrency.limit
            next_call_at = max(next_call_at, self.concurrency.next_probe_at if is_at_limit else math.inf)
        return max(next_call_at, self._next_half_open_call) if self.circuit_open else next_call_at

    def enter(self, now: float, tokens: int) -> Ticket:
        """Count a call of this many tokens as sent, and space the next one after it."""
        self.in_flight += 1
        if self.in_flight > self.concurrency.limit:
            self.concurrency.probe(now)
        self._entered += 1
        self._next_half_open_call = now + HALF_OPEN_SECONDS
        self.adaptive_rate.sent(now)
        earliest = now - _TIMER_SLACK_SECONDS
        self._next_call = max(self._next_call, earliest) + 1 / self.adaptive_rate.rate
        quota_used = max(self._call_seconds, tokens * self._token_seconds)
        self._next_within_quota = max(self._next_within_quota, earliest) + quota_used
        return Ticket(self._entered, self.in_flight, self.adaptive_rate.learnt)

    def leave(self) -> None:
        self.in_flight -= 1

    def answered(self) -> None:
        """Record an answer, which closes the circuit and lets the concurrency cap grow back."""
        self._faults = self._denials = 0
        self._has_answered = True
        self._no_quota_since = math.inf
        self.concurrency.answered()
        if not self.adaptive_rate.learnt:  # the first rate only limits how fast the calls in flight grow
            self._next_call -= 1 / self.adaptive_rate.rate
        self.cap = min(self._max_concurrency, self.cap + _CAP_GROWTH)

    def throttled(self, now: float, ticket: Ticket, retry_after: float | None) -> bool:
        """Record a 429, and return whether the endpoint is merely full, so that no other call need wait.

        The refused call always waits as asked, and others do unless the rate is nearly right.
        """
        self._faults = self._denials = 0
        follows_a_refusal = ticket.serial == self._last_refused + 1
        self._refused_in_a_row = self._refused_in_a_row + 1 if follows_a_refusal else 1
        self._last_refused = ticket.serial
        # A wait that is worked out, to the millisecond or over several seconds, comes from a quota.
        may_be_full = retry_after in (None, 0, 1)
        if may_be_full and self.concurrency.refused(now, ticket.in_flight, ticket.serial):
            self.adaptive_rate.refused_as_full(self._refused_in_a_row)
            return True
        self.adaptive_rate.refused(
            retry_after or 0, sent_at_learnt_rate=ticket.at_learnt_rate, in_a_row=self._refused_in_a_row
        )
        wait = _UNNAMED_PAUSE_SECONDS if retry_after is None else retry_after
        if not ticket.at_learnt_rate or wait > 1:
            self.pause(now + wait)
        elif (
            self._refused_in_a_row >= REFUSALS_WHEN_EXHAUSTED
        ):  # a wait of "1" is any part of a second, rounded up
            self.pause(now + (wait / 4 if wait == 1 else wait))
        if ticket.at_learnt_rate and self._refused_in_a_row >= _REFUSALS_TO_CAP:
            self.cap = max(1, min(self.cap, ticket.in_flight - 1))  # it may be full, rather than hurried
        return False

    def lacks_quota(self, now: float) -> bool:
        """Record a claim that there is no quota, and return whether it has lasted longer than a throttle."""
        has_gone_on = now < self._no_quota_last + _NO_QUOTA_GAP_SECONDS
        self._no_quota_since = min(self._no_quota_since, now) if has_gone_on else now
        self._no_quota_last = now
        return now >= self._no_quota_since + NO_QUOTA_SECONDS

    def denied(self, now: float) -> bool:
        """Record a denial, and return whether it is final.

        A count would not do: all calls in flight share a blip.
        """
        if not self._denials:
            self._denied_since = now
        self._denials += 1
        lasting = self._denials >= _DENIALS_TO_BELIEVE and now >= self._denied_since + DENIAL_SECONDS
        return lasting or not self._has_answered

    def pause(self, until: float) -> None:
        self._paused_until = max(self._paused_until, until)

    def faulted(self, fatal: bool = False) -> None:
        """Record a fault. A fatal one opens the circuit at once."""
        self._faults += FAULTS_TO_OPEN_CIRCUIT if fatal else 1
