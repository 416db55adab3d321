"""What the run will take: steps, judge calls, money and disk, and the settings that hide the judge."""

import json
import math
from collections.abc import Mapping
from statistics import fmean, median

from judgeloop.preflight.judging import TaskUse
from judgeloop.preflight.policy import Shape
from judgeloop.preflight.report import Report
from judgeloop_common.gpu import visible_gpus
from judgeloop_common.recipe import Recipe
from judgeloop_judge.preflight import calls_per_group, estimate_cost
from judgeloop_trainer import schedule
from judgeloop_trainer.data import Dataset
from judgeloop_trainer.run_folder.jsonl import read_records

# Parameters times tokens that a learner gets through in a second. The first is prime-rl's published
# figure for Qwen3-4B, and the second was measured with SmolLM2-135M.
_LEARNER_SPEED = {"one H100": 2.5e13, "one CPU core": 9e9}
_LOG_BYTES = {"prompt token": 6, "answer token": 15, "verdict": 1500}


class Plan:
    def __init__(self, recipe: Recipe, train: Dataset, val: Dataset | None) -> None:
        self._recipe, self._train, self._val = recipe, train, val
        config = recipe.train
        self._steps = schedule.total_steps(train.epoch_length, config)
        self._history = list(read_records(recipe.run_dir / "metrics.jsonl"))
        self._done = min(len(self._history), self._steps)
        self._groups = (self._steps - self._done) * config.prompts_per_step
        every = config.val_every or self._steps
        validated = {line["step"] for line in read_records(recipe.run_dir / "validation.jsonl")}
        due = {step for step in (*range(0, self._steps, every), self._steps) if step >= self._done}
        self._validations = len(due - validated) if val else 0

    def describe(self, report: Report) -> None:
        config, train = self._recipe.train, self._train
        _describe_rows("Train", train, report)
        if self._val:
            _describe_rows("Validation", self._val, report)
            if shared := len(self._val.row_digests() & train.row_digests()):
                report.warnings.append(f"Validation rows that are in the training data too: {shared:,}.")
        per_epoch, left = divmod(train.epoch_length, config.prompts_per_step)
        text = f"{self._steps:,} of {config.prompts_per_step} prompts x {config.group_size} samples"
        text += f"; an epoch has {per_epoch:,}" + (f" and leaves out {left:,} of its rows" if left else "")
        text += f"; {self._done:,} are done" if self._done else ""
        report.add("Steps", text, headline=f"{len(train):,} rows, {self._steps:,} steps")
        if self._recipe.algorithm.loss == "clip" and self._recipe.algorithm.updates_per_step == 1:
            report.add(
                "Algorithm", "with one update a step the clip never binds (algorithm.updates_per_step)"
            )

    def describe_judging(self, tasks: Mapping[str, TaskUse], shape: Shape, report: Report) -> None:
        config = self._recipe.train
        epoch = set(self._train.order(config.seed, 0))
        calls, step_calls, busy_seconds, costs = 0.0, 0.0, 0.0, []
        for name, use in tasks.items():
            share = len(epoch.intersection(use.train_rows)) / len(epoch)
            per_group = _calls(use, config.group_size)
            own = self._groups * share * per_group
            own += self._validations * len(use.val_rows) * _calls(use, config.val_samples)
            calls += own
            step_calls += config.prompts_per_step * share * per_group
            busy_seconds += config.prompts_per_step * share * per_group * use.seconds
            costs.append(self._cost(name, use, own))
        if not tasks:
            return
        more = (
            ", and more for each group that is filtered"
            if calls and self._recipe.algorithm.dynamic_sampling
            else ""
        )
        text = f"{calls:,.0f} in all, {step_calls:,.0f} a step{more}" if calls else "none"
        report.add("Judge calls", text, headline=f"{calls:,.0f} judge calls")
        if calls:
            self._describe_cost(costs, report)
            self._describe_overlap(tasks, busy_seconds, shape, report)

    @property
    def log_bytes(self) -> float:
        """If every answer is as long as it may be."""
        train, config = self._train, self._recipe.train
        rows = [train[index] for index in range(0, len(train), math.ceil(len(train) / 100))]
        group = fmean(len(json.dumps([row.prompt, row.reference, row.extra])) for row in rows)
        group += _LOG_BYTES["prompt token"] * float(train.prompt_lengths.mean())
        sample = _LOG_BYTES["answer token"] * self._recipe.rollout.max_new_tokens + _LOG_BYTES["verdict"]
        validation = len(self._val or ()) * (group + config.val_samples * sample)
        return self._groups * (group + config.group_size * sample) + self._validations * validation

    def _cost(self, name: str, use: TaskUse, calls: float) -> float | None:
        if not (calls and use.usage):  # no model, or one of the run's own
            return 0
        if not (use.config and use.usage.calls):
            return None
        read = use.usage.input_tokens / use.usage.calls + self._recipe.rollout.max_new_tokens
        written = use.usage.output_tokens / use.usage.calls
        return estimate_cost(self._recipe.judge, name, calls * read, calls * written)

    def _describe_cost(self, costs: list[float | None], report: Report) -> None:
        if None in costs:
            report.add("Cost", "unknown: give the judge's backend its `prices`")
        elif cost := sum(filter(None, costs)):
            text = f"about {cost:,.2f}, if answers use all their tokens and no prompt is cached"
            report.add("Cost", text, headline=f"cost {cost:,.2f}")
            if (cap := self._recipe.train.max_cost) and cost > cap:
                report.warnings.append(f"train.max_cost is {cap:g}, which may end the run early.")

    def _describe_overlap(
        self, tasks: Mapping[str, TaskUse], busy_seconds: float, shape: Shape, report: Report
    ) -> None:
        if not busy_seconds:
            report.add("Overlap", "deferred with the judge's call")
            return
        seconds, basis = self._step_seconds(shape)
        # Generating a step's samples is taken to last as long as learning from them.
        staleness = math.ceil(1 + max(use.seconds for use in tasks.values()) / seconds - 0.05)
        in_flight = math.ceil(busy_seconds / seconds)
        report.add(
            "Overlap",
            f"hiding the judge takes a staleness of {staleness} (now {self._recipe.train.max_staleness}) and "
            f"{in_flight:,} calls in flight (now {self._recipe.judge.max_concurrency}), "
            f"at {seconds:,.1f} s a step ({basis})",
        )

    def _step_seconds(self, shape: Shape) -> tuple[float, str]:
        if measured := [seconds for line in self._history if (seconds := line.get("compute_seconds"))]:
            return median(measured), "measured"
        config, rollout = self._recipe.train, self._recipe.rollout
        hardware = "one H100" if rollout.engine == "vllm" or visible_gpus() else "one CPU core"
        group = float(self._train.prompt_lengths.mean()) + config.group_size * rollout.max_new_tokens / 2
        seconds = shape.parameters * config.prompts_per_step * group / _LEARNER_SPEED[hardware]
        return max(seconds, 0.1), f"a guess for {hardware}"


def _calls(use: TaskUse, samples: int) -> int:
    if use.config:
        return calls_per_group(use.config, samples)
    return samples * use.usage.calls if use.usage else 0


def _describe_rows(label: str, dataset: Dataset, report: Report) -> None:
    lengths = dataset.prompt_lengths
    report.add(
        label,
        f"{len(dataset):,} rows; prompts average {lengths.mean():,.0f} tokens, and reach {lengths.max():,}",
    )
    if dataset.overlong:
        report.warnings.append(dataset.describe_overlong())
