"""The run's spending on the judge, over all replicas and restarts."""

from judgeloop_common.errors import InputError


class Budget:
    def __init__(self, limit: float | None, spent: float) -> None:
        self.spent = spent
        self.limit = limit

    def require_room(self) -> None:
        if self.limit is not None and self.spent >= self.limit:
            raise InputError(
                f"The judge has cost {self.spent:.4g}, which reaches train.max_cost ({self.limit:g}). "
                "Raise it to go on."
            )
