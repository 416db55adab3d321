"""The write-ahead log of one step or one validation: each sample as it ends, each verdict as it arrives."""

import copy
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

from judgeloop_common.files import sync
from judgeloop_store.image_files import IMAGES
from judgeloop_store.images import ContextImage, store_image_files
from judgeloop_store.records import Group, Sample, Usage, Verdict
from judgeloop_store.run import codecs, jsonl, totals, versions
from judgeloop_store.run.damage import DamagedError
from judgeloop_store.run.log_records import apply_record

logger = logging.getLogger(__name__)

_MISFITS = (KeyError, TypeError, ValueError, AttributeError)
"""What applying a record raises if it has lost a field, or the record that it refers to."""


class RolloutLog:
    """Every change is written and then applied, by the same code that applies it in a replay."""

    def __init__(self, path: Path, records: Iterable[jsonl.Record | None]) -> None:
        self.path = path
        self._images = path.parent / IMAGES
        self.groups: dict[int, Group] = {}
        self.cost = 0.0
        self.usage: Counter[str] = Counter()
        """The judge's calls, tokens and savings, as in `Usage` of judge.proto."""
        self.committed: dict[str, Any] | None = None
        self.damaged_lines: list[int] = []
        """Those that were left out, because they are damaged or refer to a line that is."""
        self._started = False
        for number, record in enumerate(records, 1):
            try:
                self._apply(record or {})
            except _MISFITS:
                self.damaged_lines.append(number)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Raises if the file is damaged."""
        log = cls.salvage(path)
        if log.damaged_lines:
            raise DamagedError(
                f"{path}, line {log.damaged_lines[0]} is damaged. Restore the file from a copy."
            )
        return log

    @classmethod
    def salvage(cls, path: Path) -> Self:
        """Return what is left without the damaged lines."""
        return cls(path, jsonl.scan(path, versions.ROLLOUT_LOG))

    @classmethod
    def reopen(cls, path: Path) -> Self:
        """For writing. Unless the log is committed, samples without a grade get another chance."""
        log = cls.salvage(path)
        if log.damaged_lines:
            kept = log.rewrite()
            logger.warning(
                "%s, line %d is damaged, so what it held is sampled or judged again. The old file is %s.",
                *(path, log.damaged_lines[0], kept),
            )
            log = cls.read(path)
        jsonl.end_last_line(path)
        if log.committed is None:
            log.forget_ungraded()
        return log

    def why_not_replayable(self) -> str | None:
        """Return why the step cannot be trained on again from this log, if it cannot."""
        if self.damaged_lines:
            return f"{self.path}, line {self.damaged_lines[0]} is damaged."
        if self.committed is None:
            return f"{self.path} is {'cut short' if self.path.exists() else 'missing'}."
        is_judged = totals.is_judged(self.committed["metrics"])
        for entry in self.committed["groups"]:
            samples = self.groups[entry["group"]].in_order() if entry["group"] in self.groups else []
            whole = [sample for sample in samples if sample.verdict or not is_judged]
            if len(whole) != len(entry["advantages"]):
                return f"{self.path} has lost lines."
        return None

    def rewrite(self, without_groups: Iterable[int] = ()) -> Path | None:
        """Drop the damaged lines and these groups, but not what they cost. Returns where the old file is."""
        dropped = set(without_groups)
        kept: list[jsonl.Record] = [{"type": "header", "format_version": versions.ROLLOUT_LOG}]
        trial = RolloutLog(self.path, [])
        for record in jsonl.intact_records(self.path):
            try:
                if record["type"] != "header" and record.get("id", record.get("group")) not in dropped:
                    trial._apply(copy.deepcopy(record))
                    kept.append(record)
            except _MISFITS:
                continue
        salvaged = RolloutLog(self.path, copy.deepcopy(kept))
        if (unexplained := self.cost - salvaged.cost) > 0:
            kept.insert(1, {"type": "usage", "usage": {"cost": unexplained}})
        return jsonl.rewrite(self.path, kept, self.path.parents[1])

    def forget_ungraded(self) -> None:
        """Make what failed or was rejected due again, since its cause may have been mended."""
        for group in self.groups.values():
            for sample in group.in_order():
                if sample.lacks_episode:
                    del group.samples[sample.index]
                elif sample.verdict and sample.verdict.status != "scored":
                    sample.verdict = None

    def add_group(self, group: Group) -> Group:
        """Returns the log's own copy, which its samples will be added to."""
        self.store_images(group.images)
        self._write({"type": "group", **codecs.encode_group(group)})
        return self.groups[group.id]

    def add_sample(self, group: Group, sample: Sample) -> Sample:
        self.store_images(sample.images)
        self._write({"type": "sample", "group": group.id, **codecs.encode_sample(sample)})
        return group.samples[sample.index]

    def store_images(self, images: Sequence[ContextImage]) -> None:
        """Write the files that a record will name. A thread may call this first, to spare the event loop."""
        store_image_files(images, self._images)

    def add_verdicts(self, group: Group, verdicts: dict[int, Verdict]) -> None:
        """Write one record, so that a crash cannot keep half of a group that was judged as a whole."""
        entries = [{"sample": index, **codecs.encode_verdict(verdict)} for index, verdict in verdicts.items()]
        self._write({"type": "verdicts", "group": group.id, "verdicts": entries})

    def add_usage(self, usage: Usage) -> None:
        """Record what was spent on an attempt that gave no verdict to keep."""
        self._write({"type": "usage", "usage": usage})

    def commit(self, metrics: dict[str, Any], advantages: dict[int, list[float | None]]) -> None:
        trained = [{"group": group, "advantages": values} for group, values in advantages.items()]
        if self._images.exists():
            sync(self._images)
        self._write({"type": "commit", "metrics": metrics, "groups": trained})
        sync(self.path)

    def _write(self, record: dict[str, Any]) -> None:
        if not self._started:
            jsonl.append(self.path, {"type": "header", "format_version": versions.ROLLOUT_LOG})
            self._started = True
        jsonl.append(self.path, record)
        self._apply(record)

    def _apply(self, record: jsonl.Record) -> None:
        self._started = self._started or record.get("type") == "header"
        apply_record(record, self)

    # The methods of a `LogListener`. Only `apply_record` calls them.

    def on_group(self, record: jsonl.Record) -> None:
        self.groups[record["id"]] = codecs.decode_group(record, self._images)

    def on_sample(self, group_id: int, record: jsonl.Record) -> None:
        group = self.groups[group_id]
        sample = group.samples[record["index"]] = codecs.decode_sample(record, self._images)
        for image in sample.images:
            group.image_table.add(image)

    def on_verdict(self, group_id: int, index: int, record: jsonl.Record) -> None:
        self.groups[group_id].samples[index].verdict = codecs.decode_verdict(record)

    def on_usage(self, usage: Usage) -> None:
        self.cost += usage.get("cost", 0)
        self.usage.update({name: amount for name, amount in usage.items() if name != "cost"})

    def on_commit(self, metrics: jsonl.Record, groups: list[jsonl.Record]) -> None:
        self.committed = {"metrics": metrics, "groups": groups}
