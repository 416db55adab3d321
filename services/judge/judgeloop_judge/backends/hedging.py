"""Sends another copy of a call that is slower than nearly all before it, since it holds up a whole group."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from judgeloop_common import clock
from judgeloop_judge.backends.latency import Latencies

T = TypeVar("T")

_CALLS_PER_HEDGE = 10
_MAX_SAVED_HEDGES = 200
_MIN_HISTORY = 20
_MIN_DELAY_SECONDS = 1.0
_MARGIN = 1.25
_DELAYS_BETWEEN_COPIES = 1 / 2
_DELAYS_AFTER_FIRST_REFUSAL = 1 / 32


class HedgePolicy:
    """Learns after how long a task's call counts as slow, and allows one hedge for every ten answers."""

    def __init__(self) -> None:
        self.latencies = Latencies()
        self._credit = 0

    def record(self, task: str, seconds: float) -> None:
        self.latencies.record(task, seconds)
        self._credit = min(self._credit + 1, _CALLS_PER_HEDGE * _MAX_SAVED_HEDGES)

    def delay(self, task: str) -> float | None:
        """Return the seconds after which to hedge, or None until enough calls have ended.

        The margin keeps mere jitter from counting as a tail.
        """
        percentile_90 = self.latencies.percentile(task, 90, least_calls=_MIN_HISTORY)
        return None if percentile_90 is None else max(_MARGIN * percentile_90, _MIN_DELAY_SECONDS)

    @property
    def affordable(self) -> bool:
        return self._credit >= _CALLS_PER_HEDGE

    def spend(self) -> None:
        self._credit -= _CALLS_PER_HEDGE


async def race(
    first: asyncio.Task[T], delay: Callable[[], float | None], hedge: Callable[[], asyncio.Task[T] | None]
) -> T:
    """Return the first result of `first` and of the copies that `hedge` may start, or raise the last error.

    A copy is due after the delay, and another after each further half of it: among hundreds of samples a
    step, some copies straggle too. The delay may be learnt only while the call is in flight.

    If `hedge` starts no copy, it is soon asked again, since the calls that queue ahead of the copy often
    leave within moments. That pause doubles, or a stalled provider's many calls would keep the judge busy.
    """
    began = clock.now()
    delays_until_copy = 1.0
    pause = _DELAYS_AFTER_FIRST_REFUSAL
    tasks = [first]
    pending = {first}
    try:
        while True:
            timeout = _MIN_DELAY_SECONDS
            if usual := delay():
                elapsed = clock.now() - began
                if elapsed >= delays_until_copy * usual:
                    if copy := hedge():
                        tasks.append(copy)
                        pending.add(copy)
                        delays_until_copy = elapsed / usual + _DELAYS_BETWEEN_COPIES
                        pause = _DELAYS_AFTER_FIRST_REFUSAL
                    else:
                        delays_until_copy = elapsed / usual + pause
                        pause = min(2 * pause, _DELAYS_BETWEEN_COPIES)
                timeout = delays_until_copy * usual - elapsed
            done, pending = await asyncio.wait(pending, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            successes_first = sorted(done, key=lambda task: task.exception() is not None)
            for task in successes_first:
                if not pending or task.exception() is None:
                    return task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)  # so that the loser's cost is counted
