"""The rate at which an endpoint takes calls, learnt from its refusals.

Providers limit rates, which a cap on concurrency follows badly: the same cap is a different rate at every
latency, and the calls that it lets go all at once are refused all at once. So the rate grows a little with
each call and is cut with each refusal. The constants were chosen against the limiters in test_gate.py.
"""

from collections import deque

_FIRST_RATE = 200.0
"""Calls a second. The first refusals come back before a whole burst has left."""
_MIN_RATE = 0.1
_CUT, _DEEP_CUT = 0.96, 0.88
_STEADY_GROWTH = 0.0006
"""Against `_CUT`, this balances when 1.5% of calls are refused."""
_SEARCH_GROWTH = 0.007
_MEMORY = 0.97
_LIMITED, _OVERLOADED = 0.4, 0.2
"""Shares of recent calls refused. A low one may have nothing to do with our rate."""
SHUT = 5
"""After so many refusals in a row the endpoint is shut for now, which says no more about its rate."""


class Pace:
    def __init__(self) -> None:
        self.rate = _FIRST_RATE
        self.learnt = False
        self._taken: deque[float] = deque(maxlen=1000)
        self._refused_share = 0.0
        self._limit_found = False
        self._searching = True
        self._calm = 0
        self._longest_wait = 0.0
        self._window_calls = 100.0
        self._floor = _MIN_RATE

    def sent(self, now: float) -> None:
        if self._limit_found and not self.learnt:
            self._measure(now)
        self._taken.append(now)
        self._refused_share *= _MEMORY
        self._calm += 1
        if self._in_use(now):
            # A calm that outlasts a provider's window means that its limit has gone up.
            steady = _STEADY_GROWTH * (1 + (self._calm / self._window_calls) ** 2)
            self.rate *= 1 + (_SEARCH_GROWTH if self._searching else min(steady, _SEARCH_GROWTH))
        if self._calm == 50 and not self._searching:
            self._floor = max(self._floor, self.rate / 2)

    def refused(self, retry_after: float, *, sent_at_learnt_rate: bool, in_a_row: int) -> None:
        self._refused_share += 1 - _MEMORY
        self._calm, self._longest_wait = 0, max(self._longest_wait, retry_after)
        self._window_calls = max(100, self.rate * min(2 * self._longest_wait, 60))
        if not sent_at_learnt_rate:
            self._limit_found |= self._refused_share > _LIMITED or in_a_row >= SHUT
            if self._taken:
                self._taken.pop()
        elif in_a_row < SHUT:
            self._searching = False
            if self._refused_share > _OVERLOADED:
                self.rate = max(self.rate * _DEEP_CUT, _MIN_RATE)
                self._floor = min(self._floor, self.rate)
            else:  # refusals that come at any rate, as under a quota shared with others, must not halt us
                self.rate = max(self.rate * _CUT, self._floor)

    def _in_use(self, now: float) -> bool:
        """A rate that is far from being reached has not been tested, and must not grow."""
        count = min(len(self._taken), 50)
        return now - self._taken[-count] < 1.5 * count / self.rate and self.rate < 50 * _FIRST_RATE

    def _measure(self, now: float) -> None:
        """At the first call after the pause, which counts as part of the time that the taken calls used."""
        recent = [when for when in self._taken if when > now - 60]
        seconds = now - min(recent, default=now)
        self.rate = max(1.0, len(recent) / max(seconds, 1))
        self._floor = self.rate / 2
        self._searching = len(recent) < 200  # a short burst shows only the least that the endpoint takes
        self._window_calls = max(100, len(recent))
        self._taken.clear()
        self.learnt = True
