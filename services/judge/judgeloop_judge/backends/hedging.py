"""A second copy of a call that is slower than nearly all before it. One straggler holds up a whole group."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_CALLS_PER_HEDGE = 10
_MAX_SAVED_HEDGES = 50
_MIN_HISTORY = 20
_MIN_DELAY_SECONDS = 1.0


class HedgePolicy:
    def __init__(self) -> None:
        self._history: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=200))
        self._credit = 0

    def record(self, task: str, seconds: float) -> None:
        self._history[task].append(seconds)
        self._credit = min(self._credit + 1, _CALLS_PER_HEDGE * _MAX_SAVED_HEDGES)

    def delay(self, task: str) -> float | None:
        """Twice the median keeps an even provider's jitter from counting as a tail."""
        history = sorted(self._history[task])
        if len(history) < _MIN_HISTORY:
            return None
        return max(history[len(history) * 95 // 100], 2 * history[len(history) // 2], _MIN_DELAY_SECONDS)

    @property
    def affordable(self) -> bool:
        return self._credit >= _CALLS_PER_HEDGE

    def spend(self) -> None:
        self._credit -= _CALLS_PER_HEDGE


async def race(first: asyncio.Task[T], delay: float | None, hedge: Callable[[], asyncio.Task[T] | None]) -> T:
    """The first result of `first` and a copy that `hedge` may start after each `delay`, or the last error."""
    tasks = [first]
    pending = {first}
    try:
        while True:
            done, pending = await asyncio.wait(pending, timeout=delay, return_when=asyncio.FIRST_COMPLETED)
            for task in sorted(done, key=lambda task: task.exception() is not None):
                if not pending or task.exception() is None:
                    return task.result()
            if not done and (second := hedge()):
                tasks.append(second)
                pending.add(second)
                delay = None
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)  # so that the loser's cost is counted
