"""Finds out whether an endpoint limits the calls that it takes at once, and to how many.

Such a limit and a quota on the rate both answer 429, but want opposite things. Under a quota we must pause
and space the calls. Under a limit on concurrency the next call should leave the moment that another ends.
So the first refusal is taken for a limit on concurrency, and that guess stands until the endpoint
contradicts it: by refusing calls that are within the limit, or by taking many more.
"""

import math

_STRIKE_DECAY = 0.02
_STRIKES = 3
"""More refusals than this within the limit, close together, show that it does not explain them."""
_FIRST_PROBE_SECONDS = 0.25
_LONGEST_PROBE_SECONDS = 8.0
_ANSWERS_PER_PLACE = 5
"""A guess that has stood for so many answers was right, and the limit has been raised since."""
_RETRY_SECONDS = 120.0
"""After a wrong guess, refusals are put down to the rate for this long."""


class ConcurrencyLimit:
    """The guess at one endpoint's limit. `limit` is infinite while there is none."""

    def __init__(self) -> None:
        self.limit = math.inf
        self.next_probe_at = math.inf
        """From then on one more call may go, to see whether the limit is still there."""
        self._refused_above = math.inf
        self._probe_seconds = _FIRST_PROBE_SECONDS
        self._guessed_from = math.inf
        self._strikes = 0.0
        self._answers = 0
        self._next_guess_at = -math.inf

    def probe(self, now: float) -> None:
        """Raise the limit, by more with each probe that is not refused."""
        self.limit += max(1, self.limit - self._refused_above)
        self.next_probe_at = now + _FIRST_PROBE_SECONDS
        if self.limit > 1.25 * self._refused_above + 2:
            has_moved = self._answers > _ANSWERS_PER_PLACE * self._refused_above and not self._strikes
            self._give_up(now if has_moved else now + _RETRY_SECONDS)

    def answered(self) -> None:
        self._answers += self.limit < math.inf
        self._strikes = max(0, self._strikes - _STRIKE_DECAY)

    def refused(self, now: float, in_flight: int, serial: int) -> bool:
        """Record the 429 of a call that made `in_flight` calls, and return whether the limit explains it.

        `serial` numbers the calls as they leave.
        """
        if self.limit == math.inf and (in_flight <= 1 or now < self._next_guess_at):
            return False
        if in_flight <= self._refused_above:
            # Refusals can come back in any order, and only a later call's contradicts the guess.
            self._strikes += serial > self._guessed_from
            self._refused_above, self._guessed_from = in_flight - 1, serial
        elif self.limit > self._refused_above:
            self._probe_seconds = min(2 * self._probe_seconds, _LONGEST_PROBE_SECONDS)
            self._refused_above = min(self.limit, in_flight - 1)
        if self._strikes > _STRIKES or in_flight <= 1:
            self._give_up(now + _RETRY_SECONDS)
            return False
        self.limit = self._refused_above
        self.next_probe_at = now + self._probe_seconds
        return True

    def _give_up(self, next_guess_at: float) -> None:
        self.limit = self._refused_above = self.next_probe_at = self._guessed_from = math.inf
        self._probe_seconds, self._strikes, self._answers = _FIRST_PROBE_SECONDS, 0, 0
        self._next_guess_at = next_guess_at
