"""Records where a group's time goes, so that the learner's wait for it can be charged to its causes."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from judgeloop_common import clock

STAGES = ("publishing", "rollout", "environment", "judge")

Slack = Callable[[], float | None]
"""Tells how long the learner can do without a slot's verdicts, or None if no learner waits for them."""

_AFTER_PROGRESS = ("environment", "judge", None)
"""A sample enters these only when a message has been generated or a verdict has arrived."""


class InFlight:
    """Counts the samples of all groups that are being generated or scored."""

    def __init__(self) -> None:
        self.occupancy = dict.fromkeys(STAGES, 0)
        """The number of samples in each stage."""
        self.advances = 0
        """How often a message has been generated or a sample judged. Being sent again is no advance."""


class StageTimer:
    """Times the samples of one slot in a step through the stages, also over any replacement groups."""

    def __init__(self, in_flight: InFlight, slack_seconds: Slack) -> None:
        self.slack_seconds = slack_seconds
        self._in_flight = in_flight
        self._current: dict[int, tuple[str, float]] = {}
        """Each unfinished sample's stage, and when it entered that."""
        self._seconds: defaultdict[int, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._last_moved = 0

    def move(self, samples: Iterable[int], stage: str | None) -> None:
        """Note that these samples enter `stage`, or with None that they are finished."""
        now = clock.now()
        if stage in _AFTER_PROGRESS:
            self._in_flight.advances += 1
        for sample in samples:
            if sample in self._current:
                left, since = self._current.pop(sample)
                self._seconds[sample][left] += now - since
                self._in_flight.occupancy[left] -= 1
            if stage:
                self._current[sample] = (stage, now)
                self._in_flight.occupancy[stage] += 1
            self._last_moved = sample

    def stage_seconds(self) -> dict[str, float]:
        """Return the seconds by stage of the awaited sample: an unfinished one, or else the last to end."""
        sample = next(iter(self._current), self._last_moved)
        seconds = defaultdict(float, self._seconds[sample])
        if sample in self._current:
            stage, since = self._current[sample]
            seconds[stage] += clock.now() - since
        return seconds
