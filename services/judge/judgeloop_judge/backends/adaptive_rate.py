"""The rate at which an endpoint takes calls, learnt from its refusals.

Providers limit rates, which a cap on concurrency follows badly: the same cap is a different rate at every
latency, and the calls that it lets go all at once are refused all at once. So the rate grows a little with
each call and is cut with each refusal. The constants were chosen against the limiters in
test_rate_limiter.py.
"""

from collections import deque

_FIRST_RATE = 200.0
"""At this many calls a second, the first refusals come back before a whole burst has left."""
_MIN_RATE = 0.1
_CUT = 0.96
_DEEP_CUT = 0.88
_STEADY_GROWTH = 0.0006
"""Against `_CUT`, this balances when 1.5% of calls are refused."""
_SEARCH_GROWTH = 0.007
_MEMORY = 0.97
"""The share of calls refused is a moving average, which decays by this factor with each call."""
_LIMITED, _OVERLOADED = 0.4, 0.2
"""These are shares of recent calls refused. A lower one may have nothing to do with our rate."""
_SHORTEST_RUN = 3
REFUSALS_WHEN_EXHAUSTED = 5
"""After so many refusals in a row the quota is used up for now, which says no more about its rate."""


class AdaptiveRate:
    """Estimates the calls a second that an endpoint takes, by multiplicative increase and decrease.

    `rate` starts high, and then only limits how fast the calls in flight grow. Once refusals show a limit,
    it is set to what the endpoint was measured to accept, and `learnt` becomes true. It then grows quickly
    until the next refusal, and slowly after that.
    """

    def __init__(self) -> None:
        self.rate = _FIRST_RATE
        self.learnt = False
        self._accepted_at: deque[float] = deque(maxlen=1000)
        self._refused_share = 0.0
        self._limit_found = False
        self._had_a_run = False
        self._searching = True
        self._calls_since_refusal = 0
        self._longest_wait = 0.0
        self._window_calls = 100.0
        self._floor = _MIN_RATE

    def sent(self, now: float) -> None:
        """Record a call, and raise the rate a little if it is being used."""
        if self._limit_found and not self.learnt:
            self._measure(now)
        self._accepted_at.append(now)
        self._refused_share *= _MEMORY
        self._calls_since_refusal += 1
        if self.learnt and self._in_use(now):
            # Going longer than a provider's window without a refusal means that its limit has gone up.
            steady = _STEADY_GROWTH * (1 + (self._calls_since_refusal / self._window_calls) ** 2)
            self.rate *= 1 + (_SEARCH_GROWTH if self._searching else min(steady, _SEARCH_GROWTH))
        if self._calls_since_refusal == 50 and not self._searching:
            self._floor = max(self._floor, self.rate / 2)

    def refused(self, retry_after: float, *, sent_at_learnt_rate: bool, in_a_row: int) -> None:
        """Record a 429, and cut the rate if the call was sent at the learnt one."""
        self._refused_share += 1 - _MEMORY
        self._calls_since_refusal = 0
        self._longest_wait = max(self._longest_wait, retry_after)
        self._window_calls = max(100, self.rate * min(2 * self._longest_wait, 60))
        if not sent_at_learnt_rate:
            self._limit_found |= self._refused_share > _LIMITED or in_a_row >= REFUSALS_WHEN_EXHAUSTED
            self._limit_found |= self._had_a_run
            self._withdraw()
        elif in_a_row < REFUSALS_WHEN_EXHAUSTED:
            self._searching = False
            if self._refused_share > _OVERLOADED:
                self.rate = max(self.rate * _DEEP_CUT, _MIN_RATE)
                self._floor = min(self._floor, self.rate)
            else:  # refusals that come at any rate, as under a quota shared with others, must not halt us
                self.rate = max(self.rate * _CUT, self._floor)

    def refused_as_full(self, in_a_row: int) -> None:
        """Record a 429 that is put down to concurrency. If that proves wrong, it counts here after all."""
        self._had_a_run |= in_a_row >= _SHORTEST_RUN
        self._withdraw()

    def _withdraw(self) -> None:
        """Do not count the latest call as accepted."""
        if self._accepted_at:
            self._accepted_at.pop()

    def _in_use(self, now: float) -> bool:
        """Return whether calls come nearly at the rate. One that has not been tested must not grow."""
        count = min(len(self._accepted_at), 50)
        is_nearly_reached = now - self._accepted_at[-count] < 1.5 * count / self.rate
        return is_nearly_reached and self.rate < 50 * _FIRST_RATE

    def _measure(self, now: float) -> None:
        """Set the rate to what the endpoint has accepted in the last minute.

        This runs at the first call after the pause, which counts as part of the time that those calls used.
        """
        recent = [when for when in self._accepted_at if when > now - 60]
        seconds = now - min(recent, default=now)
        self.rate = max(1.0, len(recent) / max(seconds, 1))
        self._floor = self.rate / 2
        self._searching = len(recent) < 200  # a short burst shows only the least that the endpoint takes
        self._window_calls = max(100, len(recent))
        self._accepted_at.clear()
        self.learnt = True
