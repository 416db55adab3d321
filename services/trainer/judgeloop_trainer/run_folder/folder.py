"""A run's folder, as its one trainer writes it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from judgeloop_common.errors import InputError
from judgeloop_common.files import require_known_format, sync, write_atomically
from judgeloop_trainer.run_folder import jsonl, versions
from judgeloop_trainer.run_folder.checkpoints import Checkpoints, RunPosition
from judgeloop_trainer.run_folder.image_files import IMAGES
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
        self.alarms = self._recover_oversight("alarms.jsonl")
        self.opinions = [_without_rationale(o) for o in self._recover_oversight("second_opinions.jsonl")]
        (path / "rollouts").mkdir(exist_ok=True)

    def log_path(self, kind: str, step: int) -> Path:
        """`kind` is "step" or "val"."""
        return self.path / "rollouts" / f"{kind}_{step:06d}.jsonl"

    def logs_after(self, step: int) -> Iterator[RolloutLog]:
        """The logs of the training steps that a checkpoint at `step` does not cover."""
        while (path := self.log_path("step", step := step + 1)).exists():
            yield RolloutLog.read(path)

    def latest_logs(self) -> Iterator[RolloutLog]:
        """The last validation, the last committed step, and the steps that were under way."""
        yield from map(RolloutLog.read, sorted((self.path / "rollouts").glob("val_*.jsonl"))[-1:])
        yield RolloutLog.read(self.log_path("step", len(self.steps)))
        yield from self.logs_after(len(self.steps))

    def rows_drawn(self, position: RunPosition) -> int:
        """How far into the data the run has got. Each of those rows must be in a step or in a later log."""
        fates = ("groups_trained", "groups_masked", "groups_filtered")
        counts = [sum(metrics[fate] for fate in fates) for metrics in self.steps]
        logged = [group for log in self.logs_after(position.step) for group in log.groups]
        if sum(counts[: position.step]) + len(logged) < max(position.rows_drawn, sum(counts)):
            raise InputError(
                f"The run in {self.path} cannot go on without the logs in rollouts/ of the steps after "
                f"{position.step}. Restore them, or give a new run a checkpoint as model.adapter."
            )
        return max([position.rows_drawn, *(group + 1 for group in logged)])

    def cost(self) -> float:
        """All that the logs say was spent. Only those without a line of metrics need to be read."""
        unfinished = [
            RolloutLog.read(path)
            for path in (self.path / "rollouts").glob("val_*.jsonl")
            if int(path.stem.removeprefix("val_")) not in self.validations
        ]
        lines = (*self.steps, *self.validations.values(), *self.opinions)
        finished: float = sum(line["cost"] for line in lines)
        return finished + sum(log.cost for log in (*unfinished, *self.logs_after(len(self.steps))))

    def add_step(self, metrics: Metrics) -> None:
        self._append("metrics.jsonl", metrics)
        self.steps.append(metrics)

    def add_validation(self, metrics: Metrics) -> None:
        self._append("validation.jsonl", metrics)
        self.validations[metrics["step"]] = metrics

    def add_alarm(self, alarm: Metrics) -> None:
        self._append("alarms.jsonl", {"format_version": versions.OVERSIGHT} | alarm)
        self.alarms.append(alarm)

    def add_opinion(self, opinion: Metrics) -> None:
        jsonl.append(self.path / "second_opinions.jsonl", {"format_version": versions.OVERSIGHT} | opinion)
        self.opinions.append(_without_rationale(opinion))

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
        if (path.parent / IMAGES).exists():
            sync(path.parent / IMAGES)
        sync(path.parent)

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_atomically(self.path / "summary.json", json.dumps(summary, indent=2) + "\n")

    def _recover_oversight(self, name: str) -> list[Metrics]:
        lines = jsonl.recover(self.path / name)
        for line in lines:
            require_known_format(line, versions.OVERSIGHT, self.path / name)
        return lines

    def _append(self, name: str, metrics: Metrics) -> None:
        jsonl.append(self.path / name, metrics)
        sync(self.path / name)


def _without_rationale(opinion: Metrics) -> Metrics:
    return {key: value for key, value in opinion.items() if key != "rationale"}
