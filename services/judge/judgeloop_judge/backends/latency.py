"""Remembers how long each task's calls have taken lately."""

import math
from collections import defaultdict, deque

from judgeloop_common import clock

_KEPT_CALLS = 200


class Latencies:
    """The seconds that the latest calls took, by task. Those that ended over `max_age` ago are forgotten."""

    def __init__(self, max_age: float = math.inf) -> None:
        self._max_age = max_age
        self._calls: dict[str, deque[tuple[float, float]]] = defaultdict(lambda: deque(maxlen=_KEPT_CALLS))

    def record(self, task: str, seconds: float) -> None:
        self._calls[task].append((clock.now(), seconds))

    def percentile(self, task: str, percent: int, least_calls: int = 1) -> float | None:
        """Return the seconds within which so many calls in a hundred ended, or None if too few are known."""
        calls = self._calls[task]
        while calls and calls[0][0] < clock.now() - self._max_age:
            calls.popleft()
        if len(calls) < least_calls:
            return None
        return sorted(seconds for _, seconds in calls)[len(calls) * percent // 100]
