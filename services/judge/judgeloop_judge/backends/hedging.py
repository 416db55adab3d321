"""Another copy of a call that is slower than nearly all before it. One straggler holds up a whole group."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_CALLS_PER_HEDGE = 10
_MAX_SAVED_HEDGES = 200
_MIN_HISTORY = 20
_MIN_DELAY_SECONDS = 1.0
_MARGIN = 1.25


class HedgePolicy:
    def __init__(self) -> None:
        self._history: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=200))
        self._credit = 0

    def record(self, task: str, seconds: float) -> None:
        self._history[task].append(seconds)
        self._credit = min(self._credit + 1, _CALLS_PER_HEDGE * _MAX_SAVED_HEDGES)

    def delay(self, task: str) -> float | None:
        """None until enough calls have ended. The margin keeps mere jitter from counting as a tail."""
        history = sorted(self._history[task])
        if len(history) < _MIN_HISTORY:
            return None
        return max(_MARGIN * history[len(history) * 9 // 10], _MIN_DELAY_SECONDS)

    @property
    def affordable(self) -> bool:
        return self._credit >= _CALLS_PER_HEDGE

    def spend(self) -> None:
        self._credit -= _CALLS_PER_HEDGE


async def race(
    first: asyncio.Task[T], delay: Callable[[], float | None], hedge: Callable[[], asyncio.Task[T] | None]
) -> T:
    """The first result of `first` and of the copies that `hedge` may start, or the last error.

    A copy is due after the delay, and another after each further half of it: among hundreds of samples
    a step, some copies straggle too. The delay may be learnt only while the call is in flight.
    """
    clock = asyncio.get_running_loop().time
    began, delays = clock(), 1.0
    tasks = [first]
    pending = {first}
    try:
        while True:
            timeout = _MIN_DELAY_SECONDS
            if usual := delay():
                if clock() >= began + delays * usual:
                    delays = (clock() - began) / usual + 0.5
                    if copy := hedge():
                        tasks.append(copy)
                        pending.add(copy)
                timeout = began + delays * usual - clock()
            done, pending = await asyncio.wait(pending, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            for task in sorted(done, key=lambda task: task.exception() is not None):
                if not pending or task.exception() is None:
                    return task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)  # so that the loser's cost is counted
