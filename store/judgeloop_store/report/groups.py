"""A log's groups as the page shows them: text, verdicts and advantages, without the tokens."""

import json
import math
from statistics import fmean
from typing import Any

from judgeloop_store.report.arithmetic import Arithmetic
from judgeloop_store.report.headline import headline_key
from judgeloop_store.report.paths import without_folder
from judgeloop_store.run import jsonl, versions
from judgeloop_store.run.documents import explaining_damage
from judgeloop_store.run.jsonl import Record
from judgeloop_store.run.log_records import apply_record, count_tokens
from judgeloop_store.run.reader import RunReader

_ROUNDING_ERROR = 1e-9
_NO_VERDICT: Record = {"status": "pending", "score": None, "components": {}, "rationale": None, "reason": ""}


class _TextView:
    """A `LogListener` that collects what the page shows of a log."""

    def __init__(self, split: str, step: int) -> None:
        self._place = {"set": split, "step": step}
        self.groups: dict[int, Record] = {}
        self.advantages: dict[int, list[float | None]] | None = None
        """Each trained group's advantages, by its id. It is None until the log is committed."""

    def on_group(self, record: Record) -> None:
        row = _pick(record, "id", "task", "prompt", "reference", "extra")
        row["origin"] = without_folder(record["origin"])
        if _changes_in_a_browser(row["extra"]):
            row["extra_json"] = json.dumps(row["extra"])  # a label must carry the row's fields exactly
        self.groups[record["id"]] = {**self._place, **row, **_images(record), "samples": {}}

    def on_sample(self, group_id: int, record: Record) -> None:
        sample = _pick(record, "index", "version", "text", "truncated") | _NO_VERDICT
        sample["tokens"] = count_tokens(record)
        self.groups[group_id]["samples"][record["index"]] = sample | _images(record)

    def on_verdict(self, group_id: int, index: int, record: Record) -> None:
        sample = self.groups[group_id]["samples"][index]
        sample |= _pick(record, *_NO_VERDICT)
        sample["calls"] = record["usage"].get("calls", 0)

    def on_usage(self, usage: dict[str, float]) -> None:
        """Do nothing: the page takes costs from the metrics."""

    def on_commit(self, metrics: Record, groups: list[Record]) -> None:
        self.advantages = {entry["group"]: entry["advantages"] for entry in groups}


def read_groups(run: RunReader, split: str, step: int) -> list[Record]:
    """Return a log's groups that have a sample, in the order of their ids. A deleted log has none."""
    path, view = run.log_path(split, step), _TextView(split, step)
    with explaining_damage(path):
        for record in jsonl.read_records(path, versions.ROLLOUT_LOG):
            apply_record(record, view)
    groups = (view.groups[id] for id in sorted(view.groups))
    lost = _lost_rows(run, step) if split == "val" else set()
    return [_finish(run, group, view.advantages, group["id"] in lost) for group in groups if group["samples"]]


def _lost_rows(run: RunReader, step: int) -> set[int]:
    """Return the validation rows whose answer at this step lost to the untrained policy's."""
    named = [line.get("lost_rows") for line in run.validations if line["step"] == step]
    named += [alarm.get("rows") for alarm in run.alarms if alarm["step"] == step]
    return {row for rows in named for row in rows or ()}


def _changes_in_a_browser(value: Any) -> bool:
    """Tell whether JavaScript would round a number, drop its ".0", or move a key that is a number."""
    if isinstance(value, dict):
        return any(key.isdigit() or _changes_in_a_browser(item) for key, item in value.items())
    if isinstance(value, list):
        return any(map(_changes_in_a_browser, value))
    if isinstance(value, float):
        return value.is_integer() or not math.isfinite(value)
    return isinstance(value, int) and abs(value) > 2**53


def _finish(
    run: RunReader, group: Record, advantages: dict[int, list[float | None]] | None, has_lost: bool
) -> Record:
    """Add the group's statistics, and each sample's advantage, arithmetic, alarms and second opinion."""
    samples = [group["samples"][index] for index in sorted(group["samples"])]
    own = (advantages or {}).get(group["id"]) or [None] * len(samples)
    fate, arithmetic = _fate(group, advantages), Arithmetic(run, group["task"])
    is_judged = headline_key(run) == "reward_mean"
    if not is_judged and fate in ("flat", "masked"):
        fate = "trained"
    for sample, advantage in zip(samples, own, strict=False):
        if not is_judged:
            sample["status"], advantage = "unjudged", None
        sample["advantage"] = advantage
        if lines := arithmetic.lines(sample):
            sample["arithmetic"] = lines
        key = (group["step"], group["id"], sample["index"])
        if group["set"] == "train" and key in run.alarmed:
            sample["alarms"] = list(dict.fromkeys(run.alarmed[key]))
        if group["set"] == "train" and key in run.second_opinions:
            opinion = run.second_opinions[key]
            sample["second"] = {name: opinion.get(name) for name in ("status", "score", "rationale")}
        flags = {"truncated": sample["truncated"], "alarm": "alarms" in sample, "second": "second" in sample}
        flags["lost"] = has_lost
        sample["outcomes"] = [sample["status"], fate, *(name for name, holds in flags.items() if holds)]
    scores = [sample["score"] for sample in samples if sample["score"] is not None]
    return group | {
        "samples": samples,
        "size": len(samples),
        "fate": fate,
        "mean": fmean(scores) if scores else None,
        "spread": max(scores) - min(scores) if scores else None,
    }


def _fate(group: Record, advantages: dict[int, list[float | None]] | None) -> str:
    if advantages is None:
        return "uncommitted"
    if group["set"] == "val":
        return "validation"
    if group["id"] not in advantages:
        return "filtered"
    in_loss = [value for value in advantages[group["id"]] if value is not None]
    if not in_loss:
        return "masked"
    return "trained" if any(in_loss) else "flat"


def read_pairs(run: RunReader, step: int | None = None) -> list[Record]:
    """Pair each row's group in the first validation with its group in that of `step`, or in the latest."""
    if not (ends := validation_ends(run)):
        return []
    before = {group["id"]: group for group in read_groups(run, "val", ends[0])}
    pairs = []
    for after in read_groups(run, "val", ends[1] if step is None else step):
        if first := before.get(after["id"]):
            change = None if None in (first["mean"], after["mean"]) else after["mean"] - first["mean"]
            if change and abs(change) < _ROUNDING_ERROR:
                change = 0.0
            pairs.append({"before": first, "after": after, "change": change})
    return pairs


def paired_groups(pairs: list[Record]) -> list[Record]:
    return [pair[end] for pair in pairs for end in ("before", "after")]


def validation_ends(run: RunReader) -> tuple[int, int] | None:
    """Return the first and the latest step whose validation has a log, if there are two."""
    steps = [line["step"] for line in run.validations if run.log_path("val", line["step"]).exists()]
    return (steps[0], steps[-1]) if len(steps) > 1 else None


def tally(pairs: list[Record]) -> dict[str, int]:
    """Count the paired rows, and those whose mean reward rose or fell."""
    changes = [pair["change"] for pair in pairs if pair["change"] is not None]
    return {
        "rows": len(pairs),
        "better": sum(change > 0 for change in changes),
        "worse": sum(change < 0 for change in changes),
    }


def _images(record: Record) -> Record:
    if "images" not in record:
        return {}
    names = [image["name"] for image in record["images"]]
    return {"images": names, "images_judged": record.get("outcome", {}).get("images_judged", len(names))}


def _pick(record: Record, *keys: str) -> Record:
    return {key: record[key] for key in keys}
