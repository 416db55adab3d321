"""What the outside sees of a run: its state, its place, and its steps as they are committed."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from judgeloop_client.budget import Budget
from judgeloop_common import clock
from judgeloop_common.recipe.oversight import AlarmKind
from judgeloop_common.service.ledger import Ledger
from judgeloop_store.run import totals, versions
from judgeloop_store.run.folder import Metrics, RunFolder
from judgeloop_trainer.collect.stage_timer import STAGES, InFlight
from judgeloop_trainer.monitor.failed_rows import announce_set_aside, summarize_set_aside

IDLE_CAUSES = (*STAGES, "replay", "checkpoint", "validation", "imbalance", "pause")


class Progress:
    """The state of the run that the page, the metrics and the gRPC front read, and its listeners."""

    def __init__(self, folder: RunFolder, max_cost: float | None) -> None:
        self.folder = folder
        self.state = "starting"
        self.step = 0
        self.total_steps = 0
        self.ledger = Ledger("judgeloop_trainer_learner", IDLE_CAUSES)
        self.in_flight = InFlight()
        self.budget = Budget(max_cost, folder.cost())
        self.alarms_up: set[AlarmKind] = set()
        self.stalled = False
        self.step_listeners: list[Callable[[Metrics], object]] = []
        self.validation_listeners: list[Callable[[Metrics], object]] = []
        self.checkpoint_listeners: list[Callable[[], object]] = []
        self._started = clock.now()
        self._changed = asyncio.Event()

    def add_step(self, metrics: Metrics) -> bool:
        """Return whether the step is new. A replayed one is not, unless a crash just followed its commit."""
        self.step = metrics["step"]
        if self.step <= len(self.folder.steps):
            return False
        announce_set_aside(metrics, self.folder.own_steps)
        self.folder.add_step(metrics)
        for listener in self.step_listeners:
            listener(metrics)
        self._notify()
        return True

    def add_validation(self, metrics: Metrics) -> None:
        announce_set_aside(metrics, self.folder.own_validations.values())
        self.folder.add_validation(metrics)
        for listener in self.validation_listeners:
            listener(metrics)

    def add_checkpoint(self) -> None:
        for listener in self.checkpoint_listeners:
            listener()

    def set_state(self, state: str) -> None:
        self.state = state
        self._notify()

    def close(self) -> None:
        """Let those who watch go, also when the run never began."""
        if self.state in ("starting", "running"):
            self.set_state("failed")

    async def watch(self, after_step: int) -> AsyncIterator[Metrics]:
        while True:
            changed = self._changed
            if after_step < len(self.folder.steps):
                yield self.folder.steps[after_step]
                after_step += 1
            elif self.state in ("starting", "running"):
                await changed.wait()
            else:
                return

    def write_summary(self, rows_left_out: Mapping[str, int], reason: str | None) -> None:
        """Write summary.json. `reason` says why the run ended early, if it did."""
        steps = self.folder.own_steps
        rows = {fate: sum(m[f"groups_{fate}"] for m in steps) for fate in ("trained", "filtered", "masked")}
        self.folder.write_summary(self.summary(rows={**rows, **rows_left_out}, reason=reason))

    def summary(self, **extra: Any) -> dict[str, Any]:
        """A fork's figures leave out its parent's steps, and its `before` is the fork step."""
        steps, validations = self.folder.own_steps, self.folder.own_validations
        rewards = {step: metrics["reward_mean"] for step, metrics in validations.items()}
        compute, idle = self.ledger.totals()
        return {
            "format_version": versions.RUN_FOLDER,
            "status": self.state,
            "step": self.step,
            "total_steps": self.total_steps,
            "fork_step": self.folder.fork_step,
            "val_reward_before": rewards.get(self.folder.fork_step),
            "val_reward_after": rewards.get(self.step) if self.step > self.folder.fork_step else None,
            **self._before_and_after("loss"),
            **self._before_and_after("teacher_kl"),
            "val_reason": validations.get(self.step, {}).get("reason"),
            "best_step": self.folder.best_step(),
            "shares": totals.shares(steps),
            "set_aside": summarize_set_aside(steps, validations.values()),
            "no_update_reason": totals.why_no_update(steps),
            "cost": self.budget.spent,
            "alarms": sorted({alarm["kind"] for alarm in self.folder.alarms}),
            "wall_seconds": clock.now() - self._started,
            "compute_seconds": compute,
            "idle_seconds": idle,
            **extra,
        }

    def _before_and_after(self, key: str) -> dict[str, float | None]:
        """Return a measure of the first and the latest validation, if this run's validations have it."""
        validations, first = self.folder.own_validations, self.folder.fork_step
        if key not in validations.get(first, {}):
            return {}
        after = validations.get(self.step, {}).get(key) if self.step > first else None
        return {f"val_{key}_before": validations[first][key], f"val_{key}_after": after}

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
