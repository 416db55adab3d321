"""`judgeloop compare`: judged models against the first of them, or runs by their training reward."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

from judgeloop.compare.comparable import refuse_unlike_runs
from judgeloop.compare.statistics import bootstrap_interval, ema, final_slope
from judgeloop_common.errors import InputError
from judgeloop_store.results import Line, changed_settings, read_header, read_lines, sample_id
from judgeloop_store.run import totals
from judgeloop_store.run.reader import RunReader

ALL_TASKS = "(all)"
_TIE_DIGITS = 4


@dataclass(frozen=True)
class ModelResult:
    """One model's figures on one task, against the first model."""

    task: str
    file: str
    rows: int
    """This counts the rows that every model has a score for. All other figures are over these."""
    rows_left_out: int
    score: float
    interval: tuple[float, float] | None
    difference: float | None
    """This is the mean score less the first model's, and None for that model itself."""
    difference_interval: tuple[float, float] | None
    tokens: float
    truncated_share: float

    def encode(self) -> dict[str, Any]:
        """Return this result as `compare --json` prints it. The keys are a stored format."""
        return {
            "task": self.task,
            "file": self.file,
            "rows": self.rows,
            "rows_left_out": self.rows_left_out,
            "score": self.score,
            "interval": self.interval,
            "difference": self.difference,
            "difference_interval": self.difference_interval,
            "tokens": self.tokens,
            "truncated_share": self.truncated_share,
        }


@dataclass(frozen=True)
class RunResult:
    """One run's training reward at the step where runs are ranked."""

    run: str
    steps: int
    ema: float | None
    """This is the reward's moving average, or None for a run that has not come far enough."""
    slope: float | None
    """This is the least-squares gain in reward per step, over the last steps."""

    def encode(self) -> dict[str, Any]:
        """Return this result as `compare --json` prints it. The keys are a stored format."""
        return {"run": self.run, "steps": self.steps, "ema": self.ema, "slope": self.slope}


class _Scores:
    """A scores file, by row. Rows are known by their content, so the files' order does not matter."""

    def __init__(self, path: Path) -> None:
        self.path = path
        header = read_header(path, "scores")
        lines = {sample_id(line): line for line in read_lines(path, "scores")}
        if len(lines) < (expected := header["rows"] * header["samples"]):
            raise InputError(
                f"{path} has {len(lines)} of {expected} verdicts. Run `eval` again to finish it."
            )
        self.graders: dict[str, str] = header["graders"]
        self.model = header.get("model"), header.get("adapter")
        self.sampling: dict[str, Any] = header.get("sampling", {})
        self.tasks = {line["key"]: line["task"] for line in lines.values()}
        self.scored: dict[str, list[Line]] = defaultdict(list)
        for line in lines.values():
            if line["score"] is not None:
                self.scored[line["key"]].append(line)

    def means(self, field: str, keys: Sequence[str]) -> list[float]:
        """Return each row's mean. A row's samples are not independent, so the bootstrap draws rows."""
        return [fmean(line[field] for line in self.scored[key]) for key in keys]


def compare_models(paths: Sequence[Path]) -> list[ModelResult]:
    """Return a result for each task and file. Raises if the files' scores cannot be compared."""
    models = [_Scores(path) for path in paths]
    for first, second in combinations(models, 2):
        _refuse_unlike(first, second)
    tasks = {key: task for model in models for key, task in model.tasks.items()}
    paired = sorted(key for key in tasks if all(key in model.scored for model in models))
    if not paired:
        raise InputError("No row has a score in all of these files. Run each model over the same data.")
    names = sorted({tasks[key] for key in paired})
    results = []
    for name in [*names, ALL_TASKS] if len(names) > 1 else names:
        keys = [key for key in paired if name in (tasks[key], ALL_TASKS)]
        left_out = sum(name in (task, ALL_TASKS) for task in tasks.values()) - len(keys)
        results += [_result(name, model, models[0], keys, left_out) for model in models]
    return results


def _refuse_unlike(first: _Scores, second: _Scores) -> None:
    both = f"{first.path} and {second.path}"
    shared = first.tasks.keys() & second.tasks.keys()
    # By row, since rows that name no task go to a recipe's only one, whatever it is called.
    same_rows = {(first.tasks[key], second.tasks[key]) for key in shared}
    same_names = {(task, task) for task in first.graders.keys() & second.graders.keys()}
    for task, other_task in sorted(same_rows | same_names):
        if first.graders[task] != second.graders[other_task]:
            raise InputError(
                f"{both} were judged differently on `{task}`, so their scores cannot be compared. If an "
                "earlier release wrote one, run `eval` on it again. Otherwise move one away, and run `eval` "
                "again with the other's recipe."
            )
    if shared and 2 * len(shared) < min(len(first.tasks), len(second.tasks)):
        raise InputError(
            f"{both} are of different data: of their {len(first.tasks):,} and {len(second.tasks):,} rows "
            f"they share {len(shared):,}. Run each model over the same data."
        )
    changes = [
        f"{key} is {first.sampling[key]} and {second.sampling[key]}"
        for key in changed_settings(first.sampling, second.sampling)
    ]
    if changes and first.model != second.model:
        raise InputError(
            f"{both} differ in how they were sampled as well as in their model: {', '.join(changes)}. "
            "Run `infer` with the same settings for both."
        )


def _result(task: str, model: _Scores, baseline: _Scores, keys: Sequence[str], left_out: int) -> ModelResult:
    scores = model.means("score", keys)
    gains = [own - other for own, other in zip(scores, baseline.means("score", keys), strict=True)]
    return ModelResult(
        task=task,
        file=str(model.path),
        rows=len(keys),
        rows_left_out=left_out,
        score=fmean(scores),
        interval=bootstrap_interval(scores),
        difference=None if model is baseline else fmean(gains),
        difference_interval=None if model is baseline else bootstrap_interval(gains),
        tokens=fmean(model.means("tokens", keys)),
        truncated_share=fmean(model.means("truncated", keys)),
    )


def rank_runs(folders: Sequence[Path], step: int) -> list[RunResult]:
    """Order the runs, best first, by the unshaped reward's moving average at `step`, and then its slope.

    A fork counts only with its own steps, since its parent's may have had another reward.
    """
    results = []
    for folder in folders:
        reader = RunReader(folder)
        by_step = reader.rewards("train")
        if reader.fork_step and not any(number <= step for number in by_step):
            raise InputError(
                f"{folder} is a fork at step {reader.fork_step}, and has no reward of its own up to step "
                f"{step}. Give a later --step that it has reached."
            )
        if not by_step and reader.steps and not totals.is_judged(reader.steps[0]):
            raise InputError(f"{folder} was trained without a reward. Rank it with --by validation.")
        if not by_step:
            raise InputError(f"{folder} has no steps in a metrics.jsonl. Give the folders of runs.")
        rewards = [reward for number, reward in by_step.items() if number <= step]
        figures = (ema(rewards), final_slope(rewards)) if rewards and max(by_step) >= step else (None, None)
        results.append(RunResult(str(folder), max(by_step), *figures))
    if all(result.ema is None for result in results):
        shortest = min(result.steps for result in results)
        raise InputError(f"No run has reached step {step}. To compare them earlier, add --step {shortest}.")
    refuse_unlike_runs([Path(result.run) for result in results if result.ema is not None], step)
    return sorted(
        results, key=lambda run: (run.ema is None, -round(run.ema or 0, _TIE_DIGITS), -(run.slope or 0))
    )
