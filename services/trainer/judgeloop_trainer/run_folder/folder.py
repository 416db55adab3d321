"""A run's folder, as its one trainer writes it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from judgeloop_common.files import sync, write_atomically
from judgeloop_trainer.run_folder import jsonl
from judgeloop_trainer.run_folder.checkpoints import Checkpoints
from judgeloop_trainer.run_folder.rollout_log import RolloutLog

Metrics = dict[str, Any]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.steps: list[Metrics] = jsonl.recover(path / "metrics.jsonl")
        self.validations: dict[int, Metrics] = {
            m["step"]: m for m in jsonl.recover(path / "validation.jsonl")
        }
        (path / "rollouts").mkdir(exist_ok=True)

    def log_path(self, kind: str, step: int) -> Path:
        """`kind` is "step" or "val"."""
        return self.path / "rollouts" / f"{kind}_{step:06d}.jsonl"

    def logs_after(self, step: int) -> Iterator[RolloutLog]:
        """The logs of the training steps that a checkpoint at `step` does not cover."""
        while (path := self.log_path("step", step := step + 1)).exists():
            yield RolloutLog.read(path)

    def cost(self) -> float:
        """All that the logs say was spent. Only those without a line of metrics need to be read."""
        unfinished = [
            RolloutLog.read(path)
            for path in (self.path / "rollouts").glob("val_*.jsonl")
            if int(path.stem.removeprefix("val_")) not in self.validations
        ]
        finished: float = sum(metrics["cost"] for metrics in (*self.steps, *self.validations.values()))
        return finished + sum(log.cost for log in (*unfinished, *self.logs_after(len(self.steps))))

    def add_step(self, metrics: Metrics) -> None:
        self._append("metrics.jsonl", metrics)
        self.steps.append(metrics)

    def add_validation(self, metrics: Metrics) -> None:
        self._append("validation.jsonl", metrics)
        self.validations[metrics["step"]] = metrics

    def best_step(self) -> int | None:
        """The trained step with the highest validation reward; of equals, the first."""
        rewards = {
            step: m["reward_mean"] for step, m in self.validations.items() if m["reward_mean"] is not None
        }
        return max(sorted(rewards.keys() - {0}), key=lambda step: rewards[step], default=None)

    def sync_logs_after(self, step: int) -> None:
        """A checkpoint counts the rows drawn for later steps, so their records must be as safe as it is."""
        while (path := self.log_path("step", step := step + 1)).exists():
            sync(path)
        sync(path.parent)

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_atomically(self.path / "summary.json", json.dumps(summary, indent=2) + "\n")

    def _append(self, name: str, metrics: Metrics) -> None:
        jsonl.append(self.path / name, metrics)
        sync(self.path / name)
