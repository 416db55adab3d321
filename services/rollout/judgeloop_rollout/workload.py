"""What the engine is busy with, for the ledger, the metrics and the watchdog."""

from collections.abc import Iterator
from contextlib import contextmanager

from judgeloop_common.ledger import COMPUTE, STARTUP
from judgeloop_rollout.adapters import Adapters
from judgeloop_rollout.admission import Admission
from judgeloop_rollout.metrics import RolloutMetrics


class Workload:
    def __init__(self, capacity: int, metrics: RolloutMetrics, adapters: Adapters) -> None:
        self.metrics = metrics
        self.admission = Admission(capacity, self._note_activity)
        self.samples = 0
        self._swapping = 0
        self._down_for: str | None = STARTUP
        metrics.queue.labels("waiting").set_function(lambda: self.admission.waiting)
        metrics.queue.labels("running").set_function(lambda: self.admission.running)
        metrics.version.set_function(lambda: adapters.newest.policy.version)
        metrics.adapters.set_function(lambda: adapters.loaded)

    def count_sample(self, tokens: int) -> None:
        self.samples += 1
        self.metrics.samples.inc()
        self.metrics.tokens.labels("generated").inc(tokens)

    @contextmanager
    def swapping(self) -> Iterator[None]:
        self._swapping += 1
        self._note_activity()
        try:
            with self.metrics.swap_seconds.time():
                yield
        finally:
            self._swapping -= 1
            self._note_activity()

    def set_down(self, cause: str | None) -> None:
        self._down_for = cause
        self._note_activity()

    def _note_activity(self) -> None:
        idle_cause = "publishing" if self._swapping else "trainer"
        self.metrics.ledger.switch(self._down_for or (COMPUTE if self.admission.running else idle_cause))
