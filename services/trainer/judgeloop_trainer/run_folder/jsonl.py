"""Append-only files of JSON lines, which a crash can leave with a torn tail."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from judgeloop_common.errors import InputError


def read_records(path: Path) -> Iterator[dict[str, Any]]:
    """The file's whole records. Safe while it is being written."""
    for record, _ in _scan(path):
        yield record


def recover(path: Path) -> list[dict[str, Any]]:
    """The whole records, after which the file is cut so that it can be appended to."""
    scanned = list(_scan(path))
    if path.exists():
        os.truncate(path, scanned[-1][1] if scanned else 0)
    return [record for record, _ in scanned]


def append(path: Path, record: dict[str, Any]) -> None:
    """Hand the record to the system at once, so that it survives this process."""
    line = memoryview(json.dumps(record, separators=(",", ":")).encode() + b"\n")
    with path.open("ab", buffering=0) as file:
        end = file.tell()
        try:
            while line:
                line = line[file.write(line) :]
        except OSError:
            file.truncate(end)  # on a full disk, a later record must not follow half of this one
            raise


def _scan(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            # A process that dies leaves a line without its end. A machine that dies can leave zeros.
            if not line.endswith(b"\n") or b"\0" in line:
                return
            try:
                yield json.loads(line), file.tell()
            except ValueError:
                raise InputError(f"{path}, line {number} is damaged. Restore the file from a copy.") from None
