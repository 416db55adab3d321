"""A run's progress in the terminal."""

import json
import os
import re
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

from judgeloop_common.errors import InputError
from judgeloop_store.run import documents, layout, totals

_ROWS_NAMED = 5
_PARTS_NAMED = 4


def say(text: str) -> None:
    """Print text that may hold a model's output, which must not steer the terminal."""
    print(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text), flush=True)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02d}m" if hours else f"{minutes}m{seconds:02d}s"


def reward(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"


def idle_summary(compute_seconds: float, idle_seconds: dict[str, float], causes: int) -> str:
    """Describe the learner's idle time and its largest causes, as in "idle 31% (judge 25%, rollout 6%)"."""
    total = compute_seconds + sum(idle_seconds.values()) or 1
    largest = sorted(idle_seconds, key=lambda cause: -idle_seconds[cause])[:causes]
    parts = [
        f"{cause} {idle_seconds[cause] / total:.0%}" for cause in largest if idle_seconds[cause] > total / 200
    ]
    return f"idle {sum(idle_seconds.values()) / total:.0%}" + (f" ({', '.join(parts)})" if parts else "")


class StepLines:
    """Makes the terminal's line for each step, and estimates the time left from the last few steps."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=9)

    def line(self, metrics: dict[str, Any], total_steps: int) -> str:
        idle = metrics["idle_seconds"]
        self._recent.append(metrics["step_seconds"] - idle["startup"] - idle["validation"] - idle["replay"])
        left = max(total_steps - metrics["step"], 0) * median(self._recent)
        name, value = totals.headline(metrics)
        shares = totals.describe_shares(totals.shares([metrics]))
        if totals.is_judged(metrics) and "teacher_kl" in metrics:
            shares = f"teacher KL {reward(metrics['teacher_kl'])}  {shares}"
        return (
            f"step {metrics['step']:>{len(str(total_steps))}}/{total_steps}"
            f"  {name} {reward(value)}{f'  {shares}' if shares else ''}"
            f"  {metrics['tokens_per_second']:5.0f} tokens/s  {duration(left):>6} left"
            f"  {idle_summary(metrics['compute_seconds'], idle, causes=2)}"
            + (f"  {_rows(count)} set aside" if (count := metrics.get("rows_set_aside")) else "")
            + ("" if metrics["updates"] else "  no update")
        )


def _rows(count: int) -> str:
    return f"{count:,} {'row' if count == 1 else 'rows'}"


class RunFollower:
    """Prints what a run on this machine adds to its folder from now on, but not what a fork inherits."""

    def __init__(self, folder: Path, services: Iterable[str], fork_step: int = 0) -> None:
        self._folder = folder
        self._first_own = {layout.METRICS: fork_step + 1, layout.VALIDATION: fork_step}
        self._steps = StepLines()
        names = [*map(layout.service_log, services), layout.VALIDATION]
        self._read = dict.fromkeys([*names, layout.METRICS], 0)
        self._inodes: dict[str, int] = {}
        self._shown: set[object] = set()
        for name in self._read:
            if name.endswith(".jsonl"):
                self._new_records(name)
            else:
                self._new_lines(name)

    def print_news(self) -> None:
        """Print the steps, validations and warnings that have appeared since the last call."""
        records = [
            (record, name == layout.VALIDATION)
            for name in self._read
            if name.endswith(".jsonl")
            for record in self._new_records(name)
        ]
        for line in (line for name in self._read if name.endswith(".log") for line in self._new_lines(name)):
            if notice := _notice(line):
                say(f"note: {notice}")
        for metrics, validation in sorted(records, key=lambda record: (record[0]["step"], record[1])):
            if validation:
                say(_validation_line(metrics))
            else:
                # A resume mends metrics.jsonl before it writes summary.json, which may be damaged too.
                with suppress(InputError, KeyError):
                    say(self._steps.line(metrics, documents.read_summary(self._folder)["total_steps"]))

    def _new_records(self, name: str) -> list[dict[str, Any]]:
        """Return the whole lines that have not been shown. A resume may mend the file, and so repeat some."""
        records = []
        for line in self._new_lines(name):
            with suppress(ValueError, KeyError, TypeError):
                record = json.loads(line)
                key = (name, record["step"], record["reward_mean"])
                if key not in self._shown and record["step"] >= self._first_own[name]:
                    self._shown.add(key)
                    records.append(record)
        return records

    def _new_lines(self, name: str) -> list[str]:
        try:
            with (self._folder / name).open("rb") as file:
                inode = os.fstat(file.fileno()).st_ino
                if self._inodes.get(name) != inode:  # the file is new, or was replaced
                    self._inodes[name], self._read[name] = inode, 0
                file.seek(self._read[name])
                whole, newline, _ = file.read().partition(b"\0")[0].rpartition(b"\n")
        except FileNotFoundError:
            return []
        self._read[name] += len(whole) + len(newline)
        return whole.decode(errors="replace").split("\n") if newline else []


def _validation_line(metrics: dict[str, Any]) -> str:
    has_win_rate = metrics["step"] and metrics.get("win_rate") is not None
    win_rate = f"win rate {metrics['win_rate']:.0%}, " if has_win_rate else ""
    name, value = totals.headline(metrics)
    line = f"validation at step {metrics['step']}: {win_rate}{name} {reward(value)}"
    if totals.is_judged(metrics) and "teacher_kl" in metrics:
        line += f", teacher KL {reward(metrics['teacher_kl'])}"
    if parts := metrics.get("tasks") or metrics.get("sources"):
        key = totals.headline_key(metrics)
        named = [f"{part} {reward(own.get(key))}" for part, own in parts.items()]
        line += f" ({', '.join(named[:_PARTS_NAMED])}{', ...' if named[_PARTS_NAMED:] else ''})"
    if "reason" in metrics:
        return f"{line}, because {metrics['reason']}"
    if rejected := metrics.get("samples_rejected"):
        line += f", with {rejected} of {metrics['samples']} samples rejected"
    if count := metrics.get("rows_set_aside"):
        line += f", with {_rows(count)} set aside"
    return line


def _notice(line: str) -> str | None:
    """Return the line's message if a service logged it for the user. Libraries write to the same log."""
    try:
        record = json.loads(line)
        if record.get("shown"):  # by a validation's line or the summary
            return None
        return str(record["message"]) if record["level"] == "warning" or record.get("resuming") else None
    except (ValueError, KeyError, TypeError):
        return None


def summary_lines(summary: dict[str, Any]) -> list[str]:
    """Describe a run's summary.json for the terminal."""
    lines = [f"{summary['status']} at step {summary['step']} of {summary['total_steps']}"]
    if summary["reason"]:
        lines.append(summary["reason"])
    for key, name in (("reward", "reward"), ("loss", "loss"), ("teacher_kl", "teacher KL")):
        if summary.get(f"val_{key}_after") is not None:
            before, after = reward(summary[f"val_{key}_before"]), reward(summary[f"val_{key}_after"])
            lines.append(f"validation {name}: {before} before, {after} after")
    if summary.get("val_reason"):
        lines.append(f"validation reward: none, because {summary['val_reason']}")
    if summary.get("shares"):
        lines.append(f"over all steps: {totals.describe_shares(summary['shares'])}")
    if (aside := summary.get("set_aside")) and aside["rows"]:
        lines.append(f"set aside: {_rows(aside['train'])} of training and {aside['val']:,} of validation")
        lines += [f"  {row['origin']}: {row['reason']}" for row in aside["rows"][:_ROWS_NAMED]]
    if summary.get("no_update_reason"):
        lines.append(summary["no_update_reason"])
    if summary.get("alarms"):
        lines.append(f"alarms: {', '.join(summary['alarms'])}")
    if summary["cost"]:
        lines.append(f"judge cost: {summary['cost']:.4g}")
    if summary["compute_seconds"]:
        idle = idle_summary(summary["compute_seconds"], summary["idle_seconds"], causes=4)
        lines.append(f"learner: {duration(summary['wall_seconds'])}, {idle}")
    return lines
