"""Writes raw rows as shuffled train and validation parquet, with one row in memory at a time."""

import glob
import json
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from judgeloop.prepare.abforge import TaskConverter
from judgeloop_common.errors import InputError
from judgeloop_store.data.columns import by_column_name, column_name
from judgeloop_store.data.formats import blaming, read_records
from judgeloop_store.data.locations import find_files
from judgeloop_store.staging import staging

_ROW_GROUP = 256

RowCheck = Callable[[dict[str, Any]], str | None]
"""Says why a row with this extra_info cannot be graded, or returns None if it can."""


@dataclass
class Prepared:
    """How many rows went into each file, and which were left out."""

    written: dict[Path, int] = field(default_factory=dict)
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """For each cause, the rows' origins."""

    def lines(self) -> list[str]:
        return [
            *(f"{path}: {rows:,} rows" for path, rows in self.written.items()),
            *(f"Left out {len(rows):,}, such as {rows[0]}: {cause}" for cause, rows in self.left_out.items()),
        ]


def prepare(
    task: TaskConverter, locations: Sequence[str], out: Path, val_rows: int, seed: int, row_check: RowCheck
) -> Prepared:
    """Convert the rows in `locations`, and write them to `out`.

    `out` is a folder for train.parquet and val.parquet, or one .parquet file for the rows in order.
    Only the task's split is kept. A benchmark has no row in it, and goes into one file whole.
    """
    whole = out.suffix.lower() == ".parquet"
    train, val = (out, None) if whole else (out / "train.parquet", out / "val.parquet" if val_rows else None)
    result = Prepared()
    is_benchmark = whole and not any(in_split for _, _, _, in_split in _records(task, locations))
    with staging(*filter(None, [train, val])) as folder, (folder / "rows").open("w+b") as spool:
        offsets = []
        for line in _usable_rows(task, locations, is_benchmark, row_check, result):
            offsets.append(spool.tell())
            spool.write(line)
        held_out = val_rows if val else 0
        if len(offsets) <= held_out:
            advice = f"and --val-rows holds out {held_out}. Lower it." if offsets else f"for {task.name}."
            raise InputError("\n  ".join([f"There are {len(offsets)} usable rows {advice}", *result.lines()]))
        if not whole:
            random.Random(seed).shuffle(offsets)
        splits = {"test" if whole else "train": (train, offsets[held_out:]), "val": (val, offsets[:held_out])}
        for split, (path, chosen) in splits.items():
            if path:
                _write(folder / path.name, task.schema, spool, chosen, split)
                result.written[path] = len(chosen)
    return result


def _records(
    task: TaskConverter, locations: Sequence[str]
) -> Iterator[tuple[str, int, dict[str, Any], bool]]:
    """Yield each row's file, number and columns, and whether it is in the task's split."""
    expected = {column_name(column) for column in task.required.values()}
    files = {name: path for location in locations for name, path in find_files(_shards(location)).items()}
    for name, path in files.items():
        for number, record in read_records(name, path, expected):
            with blaming(name, number):
                in_split = task.in_split(record)
            yield name, number, record, in_split


def _shards(location: str) -> str:
    """Turn a folder of parquet files, as the released table is, into a pattern."""
    folder = Path(location)
    is_table = folder.is_dir() and any(folder.glob("*.parquet"))
    return f"{glob.escape(str(folder))}/*.parquet" if is_table else location


def _usable_rows(
    task: TaskConverter, locations: Sequence[str], is_benchmark: bool, row_check: RowCheck, result: Prepared
) -> Iterator[bytes]:
    for name, number, record, in_split in _records(task, locations):
        origin = f"{name}, row {number}"
        if not (in_split or is_benchmark):
            flag = task.flag_among(list(map(column_name, record)))
            result.left_out[f"It is not flagged `{flag}`."].append(origin)
            continue
        with blaming(name, number):
            raw = by_column_name(record)
            row, missing = task.convert(raw), task.missing(raw)
            line = json.dumps(row, ensure_ascii=False).encode() + b"\n"
        if cause := f"It has no {' or '.join(missing)}." if missing else row_check(row["extra_info"]):
            result.left_out[cause].append(origin)
        else:
            yield line


def _write(path: Path, schema: pa.Schema, spool: IO[bytes], offsets: list[int], split: str) -> None:
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, len(offsets), _ROW_GROUP):
            rows = []
            for index, offset in enumerate(offsets[start : start + _ROW_GROUP], start):
                spool.seek(offset)
                rows.append(json.loads(spool.readline()))
                rows[-1]["extra_info"] |= {"split": split, "index": index}
            writer.write_table(pa.Table.from_pylist(rows, schema))
