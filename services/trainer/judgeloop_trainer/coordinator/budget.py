"""The run's spending on the judge, over all replicas and restarts."""

from judgeloop_common.errors import InputError


class Budget:
    def __init__(self, limit: float | None, spent: float) -> None:
        self.spent = spent
        self._limit = limit

    def require_room(self) -> None:
        if self._limit is not None and self.spent >= self._limit:
            raise InputError(
                f"The judge has cost {self.spent:.4g}, which reaches train.max_cost ({self._limit:g}). "
                "Raise it to go on."
            )
