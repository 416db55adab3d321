"""A data file of any format as a stream of records."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from judgeloop_common.errors import InputError, cause_of, summarize
from judgeloop_store.data import harbor_tasks
from judgeloop_store.data.csv_rows import read_csv
from judgeloop_store.data.json_rows import read_json
from judgeloop_store.data.text import RowError, read_lines

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_CSV_SUFFIXES = {".csv", ".tsv"}
_ARROW_SIGNATURES = (b"ARROW1", b"\xff\xff\xff\xff")
_NOT_DATA = {
    b"PK\x03\x04": "this is a workbook or a zip archive. Export it as CSV, or unpack it.",
    b"\xd0\xcf\x11\xe0": "this is an Excel workbook. Export it as CSV.",
    b"version https://git-lfs": "this is a Git LFS pointer, not the data. Run `git lfs pull`.",
}


def read_records(name: str, path: Path, expected: Collection[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row's number and columns. A table's header is the line with `expected` column names."""
    try:
        for number, record in _read(path, expected):
            if not isinstance(record, dict):
                raise RowError(
                    number, f'a row must be an object, {{"prompt": ...}}, not {str(record)[:40]!r}.'
                )
            if harbor_tasks.COLUMN in record:
                try:
                    record = harbor_tasks.row_of_archive(record[harbor_tasks.COLUMN])
                except InputError as error:
                    raise RowError(number, str(error)) from None
            if any(value not in (None, "") for value in record.values()):
                yield number, record
    except RowError as error:
        raise InputError(f"{name}, {error}") from None
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except OSError as error:
        raise InputError(f"Cannot read {name}: {cause_of(error)}.") from None


@contextmanager
def blaming(name: str, number: int) -> Iterator[None]:
    """Say which file and row an error is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}, row {number}: {error}") from None
    except RecursionError:
        raise InputError(f"{name}, row {number}: it is nested too deeply.") from None
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise InputError(f"{name}, row {number}: {half} is half of a character. Remove it.") from None


def _read(path: Path, expected: Collection[str]) -> Iterator[tuple[int, Any]]:
    if path.suffix == harbor_tasks.SUFFIX:
        return enumerate([{harbor_tasks.COLUMN: path.read_bytes()}], 1)
    with path.open("rb") as file:
        head = file.read(32)
    for signature, advice in _NOT_DATA.items():
        if head.startswith(signature):
            raise InputError(advice)
    if head.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
        return enumerate(_read_parquet(path), 1)
    if head.startswith(_ARROW_SIGNATURES) or path.suffix.lower() == ".arrow":
        return enumerate(_read_arrow(path, is_stream=not head.startswith(b"ARROW1")), 1)
    lines = read_lines(path)
    first = next(lines, "")
    suffix = Path(re.sub(r"\.(gz|zst|xz|bz2)$", "", path.name.lower())).suffix
    if suffix in _JSON_SUFFIXES or (suffix not in _CSV_SUFFIXES and first.lstrip().startswith(("{", "["))):
        return read_json(chain([first], lines) if first else lines)
    return read_csv(chain([first], lines), expected)


def _read_arrow(path: Path, *, is_stream: bool) -> Iterator[dict[str, Any]]:
    try:
        with pa.memory_map(str(path)) as file:
            table = (pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)).read_all()
            for batch in table.to_batches(max_chunksize=16):
                yield from batch.to_pylist(maps_as_pydicts="strict")
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise InputError(f"this is not a whole Arrow file ({summarize(error)})") from None


def _read_parquet(path: Path) -> Iterator[dict[str, Any]]:
    try:
        # Without a buffer size pyarrow reads a whole row group, which can be the whole file.
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            has_files = re.search(r"binary|image", str(file.schema_arrow.remove_metadata()), re.IGNORECASE)
            rows = 4 if has_files else 256  # an archive or an image may be large
            for batch in file.iter_batches(batch_size=rows, use_threads=False):
                yield from batch.to_pylist(maps_as_pydicts="strict")
    except (pa.ArrowException, ValueError, KeyError) as error:
        raise InputError(f"this is not a whole parquet file ({summarize(error)})") from None
