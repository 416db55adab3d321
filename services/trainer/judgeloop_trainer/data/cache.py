"""Tokenised sources as Arrow files, named by all that went into them, so that each is made once."""

import hashlib
import json
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from judgeloop_common.errors import InputError, summarize
from judgeloop_common.files import sync

VERSION = 4
"""Raise it when the schema changes, or when the same file would be read as other rows."""

SCHEMA = pa.schema(
    {
        "file": pa.int32(),
        "number": pa.int64(),
        "length": pa.int32(),
        "digest": pa.binary(16),
        "task": pa.string(),
        "prompt": pa.large_string(),
        "messages": pa.large_string(),
        "reference": pa.large_string(),
        "extra": pa.large_string(),
        "prompt_ids": pa.large_list(pa.int32()),
    }
)

_DAY = 24 * 3600
_KEEP_SECONDS = {".arrow": 30 * _DAY, ".partial": _DAY}


def cache_folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "judgeloop"
    return Path(os.environ.get("JUDGELOOP_CACHE_DIR") or shared).expanduser() / f"data-v{VERSION}"


def cached_table(files: Iterable[Path], settings: Any, batches: Iterator[pa.RecordBatch]) -> pa.Table:
    """The memory-mapped table for these files and settings. `batches` is read only if there is none yet."""
    key = json.dumps([[_hash(file) for file in files], settings], sort_keys=True)
    path = cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.arrow"
    with suppress(OSError, pa.ArrowException):  # absent or damaged
        return _open(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_unused(path.parent)
        _write(path, batches)
        return _open(path)
    except OSError as error:
        raise InputError(
            f"Cannot write the tokenised data to {path.parent}: {error.strerror or summarize(error)}. "
            "Set JUDGELOOP_CACHE_DIR to a folder that you can write to and that has room."
        ) from None


def _hash(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _open(path: Path) -> pa.Table:
    table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
    with suppress(OSError):  # a cache may be read-only
        os.utime(path)
    return table


def _write(path: Path, batches: Iterator[pa.RecordBatch]) -> None:
    """Writers need no lock, which cluster file systems often lack: each renames a whole, equal file."""
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file, pa.ipc.new_file(file, SCHEMA) as writer:
            for batch in batches:
                writer.write_batch(batch)
        sync(partial)
        _publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _publish(partial: Path, path: Path) -> None:
    try:
        _open(path)  # Another writer came first. Over NFS, replacing its file would break its mapping.
    except (OSError, pa.ArrowException):
        partial.replace(path)


def _remove_unused(folder: Path) -> None:
    for path in folder.iterdir():
        with suppress(OSError, KeyError):
            if time.time() - path.stat().st_mtime > _KEEP_SECONDS[path.suffix]:
                path.unlink()
