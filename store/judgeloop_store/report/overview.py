"""All that the page shows of a run besides its samples."""

import hashlib
import json
from pathlib import Path
from statistics import fmean

from judgeloop_store.report.advice import advice, seconds_by_cause
from judgeloop_store.report.charts import (
    GREY,
    MAX_COMPONENTS,
    TIME_COLOURS,
    charts,
    component_names,
)
from judgeloop_store.report.headline import headline_key
from judgeloop_store.report.paths import short_path, without_paths
from judgeloop_store.run.jsonl import Record
from judgeloop_store.run.reader import RunReader
from judgeloop_store.run.totals import HEADLINE_NAMES

_AFTER_LAST_STEP = ("validation", "checkpoint", "publishing")
_CRASHED = "Its trainer is gone, and left no last word. The command that started the run resumes it."


def overview(run: RunReader, *, is_shared: bool = False) -> Record:
    """Return the run's status, settings, totals, charts and advice, as the page's scripts take them.

    An overview that `is_shared`, as a report's is, has no absolute path.
    """
    summary = {} if run.has_started_again() else run.summary
    status, reason = summary.get("status", "starting"), summary.get("reason")
    if status == "finished":
        reason = summary.get("no_update_reason")
    if status in ("starting", "running") and not run.has_trainer():
        status, reason = "crashed", _CRASHED
    starts = run.manifest.get("starts") or [{}]
    if is_shared and reason:
        reason = without_paths(reason, run.path)
    spell = short_path if is_shared else str
    fork = run.manifest.get("fork")
    return {
        "name": run.path.resolve().name,
        "path": spell(run.path.resolve()),
        "id": _identity(starts[0]),
        "fork": fork and {"run": spell(Path(fork["run"])), "step": fork["step"]},
        "status": status,
        "reason": reason,
        "step": run.steps[-1]["step"] if run.steps else 0,
        "total_steps": run.summary.get("total_steps"),
        "settings": _settings(run),
        "tasks": sorted({name.removeprefix("environment.") for name in starts[-1].get("grader_hashes", ())}),
        "logs": {split: _ranges(run.logged_steps(split)) for split in ("train", "val")},
        "totals": _totals(run),
        "alarms": run.alarms,
        # Not asdict, whose deep copy of every point takes longer than all the rest.
        "charts": [vars(chart) | {"series": list(map(vars, chart.series))} for chart in charts(run)],
        "components_left_out": max(len(component_names(run)) - MAX_COMPONENTS, 0),
        "time": [
            {"cause": cause, "seconds": seconds, "colour": TIME_COLOURS.get(cause, GREY)}
            for cause, seconds in _seconds(run, summary, starts[-1]).items()
        ],
        "advice": advice(run),
    }


def _seconds(run: RunReader, summary: Record, last_start: Record) -> dict[str, float]:
    """Return the learner's time by cause. What followed the last step is only in the summary."""
    since_start = seconds_by_cause(
        [line for line in run.steps if line["step"] > last_start.get("from_step", 0)]
    )
    idle = summary.get("idle_seconds") or {}
    after = {cause: max(idle.get(cause, 0) - since_start.get(cause, 0), 0) for cause in _AFTER_LAST_STEP}
    return seconds_by_cause([*run.steps, {"compute_seconds": 0, "idle_seconds": after if run.steps else {}}])


def _identity(first_start: Record) -> str:
    """Return the key of the run's labels in a browser. It outlasts a resume, and a move of the folder."""
    start = [first_start.get(key) for key in ("time", "recipe_hash")]
    return hashlib.sha256(json.dumps(start).encode()).hexdigest()[:16]


def _settings(run: RunReader) -> list[str]:
    """Describe the recipe in a few phrases. A report gets passed around, so they name no address."""
    if not (model := run.setting("model.name")):
        return []
    judge = run.setting("judge.backend.model")
    prompts, samples = run.setting("train.prompts_per_step"), run.setting("train.group_size")
    if headline_key(run) == "loss":
        return [_model_name(model), "supervised", f"{prompts} rows a step"]
    return [
        _model_name(model),
        *([f"judged by {_model_name(judge)}"] if judge and headline_key(run) == "reward_mean" else []),
        f"{prompts} prompts of {samples} samples a step",
        f"staleness up to {run.setting('train.max_staleness')}",
    ]


def _model_name(name: str) -> str:
    """Return a model's name on the hub, or the name of its folder."""
    return Path(name).name if Path(name).is_absolute() else name


def _totals(run: RunReader) -> Record:
    key = headline_key(run)
    rewards = [line[key] for line in run.steps if line.get(key) is not None]
    window = max(len(rewards) // 10, 1)
    lines = [*run.steps, *run.validations]
    spent = sum(line.get("cost") or 0 for line in (*lines, *run.second_opinions.values()))
    validations = [{"step": line["step"], "reward": line.get(key)} for line in run.validations]
    return {
        "headline": HEADLINE_NAMES[key],
        "savings": {
            name: sum(line.get("judge_usage", {}).get(f"{name}_saving", 0) for line in lines)
            for name in ("flex", "cache")
        },
        "training": [fmean(rewards[:window]), fmean(rewards[-window:])] if rewards else None,
        "training_window": window,
        "validation": validations[:1] + validations[1:][-1:],
        # The summary counts calls for steps that never ended, but is written only as a run starts and ends.
        "cost": max(run.summary.get("cost") or 0, spent),
        **{
            key: sum(line.get(key, 0) for line in lines)
            for key in ("samples", "samples_failed", "samples_rejected", "tokens_generated")
        },
    }


def _ranges(steps: list[int]) -> list[tuple[int, int]]:
    """Return the first and last step of each stretch of consecutive steps."""
    ranges: list[tuple[int, int]] = []
    for step in steps:
        if ranges and ranges[-1][1] == step - 1:
            ranges[-1] = (ranges[-1][0], step)
        else:
            ranges.append((step, step))
    return ranges
