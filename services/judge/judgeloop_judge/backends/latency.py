"""Remembers how long each task's calls have taken lately."""

import bisect
import math
from collections import defaultdict, deque

from judgeloop_common import clock

_KEPT_CALLS = 200


class Latencies:
    """The seconds that the latest calls took, by task. Those that ended over `max_age` ago are forgotten."""

    def __init__(self, max_age: float = math.inf) -> None:
        self._max_age = max_age
        self._calls: dict[str, deque[tuple[float, float]]] = defaultdict(deque)
        self._sorted: dict[str, list[float]] = defaultdict(list)

    def record(self, task: str, seconds: float) -> None:
        self._calls[task].append((clock.now(), seconds))
        bisect.insort(self._sorted[task], seconds)
        self._forget_old(task)

    def percentile(self, task: str, percent: int, least_calls: int = 1) -> float | None:
        """Return the seconds within which so many calls in a hundred ended, or None if too few are known."""
        self._forget_old(task)
        ordered = self._sorted[task]
        return ordered[len(ordered) * percent // 100] if len(ordered) >= least_calls else None

    def _forget_old(self, task: str) -> None:
        calls = self._calls[task]
        while len(calls) > _KEPT_CALLS or (calls and calls[0][0] < clock.now() - self._max_age):
            _, seconds = calls.popleft()
            self._sorted[task].remove(seconds)
