"""Tokenised sources as Arrow files, named by all that went into them, so that each is made once.

Each file ends with the CRC-32 of the Arrow data before it. A file that fails that check is made again.
"""

import hashlib
import json
import os
import time
import uuid
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from judgeloop_common.errors import InputError, cause_of
from judgeloop_common.files import sync, write_atomically
from judgeloop_store.data.image_cells import locate

VERSION = 10
"""Raise it when the schema changes, or when the same file would be read as other rows."""

SCHEMA = pa.schema(
    {
        "file": pa.int32(),
        "number": pa.int64(),
        "length": pa.int32(),
        "digest": pa.binary(16),
        "literal_digest": pa.binary(16),
        "task": pa.string(),
        "prompt": pa.large_string(),
        "messages": pa.large_string(),
        "reference": pa.large_string(),
        "extra": pa.large_string(),
        "original": pa.large_string(),
        "prompt_ids": pa.large_list(pa.int32()),
        "answer": pa.large_string(),
        "answer_ids": pa.large_list(pa.int32()),
        "turns": pa.list_(
            pa.struct({"keep": pa.int32(), "given": pa.list_(pa.int32()), "sampled": pa.int32()})
        ),
        "images": pa.list_(
            pa.struct({"name": pa.string(), "ids": pa.list_(pa.int32()), "file": pa.large_binary()})
        ),
    }
)

_CHECKSUM_BYTES = 4
_CHUNK_BYTES = 2**20
_DAY = 24 * 3600
_KEEP_SECONDS = {".arrow": 30 * _DAY, ".json": 30 * _DAY, ".partial": _DAY}


def cache_folder() -> Path:
    """Return the folder of this version's cache, which all of a user's runs share."""
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "judgeloop"
    return Path(os.environ.get("JUDGELOOP_CACHE_DIR") or shared).expanduser() / f"data-v{VERSION}"


class NamedImages:
    """The image files that data files name. They are too many to hash at each start, so their times count."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.files = files
        self.stamps: dict[tuple[int, str], tuple[int, ...]] = {}
        """Each image's size and times, by its data file's index and its path as it is written there."""

    def note(self, file: int, written: str) -> None:
        """Record the size and times of an image that the data file with this index names."""
        stat = locate(written, self.files[file].parent).stat()
        self.stamps.setdefault((file, written), (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


def cached_table(images: NamedImages, settings: Any, batches: Iterator[pa.RecordBatch]) -> pa.Table:
    """Return the memory-mapped table for these settings, `images.files` and the images that those name.

    `batches` is read only if there is no undamaged table yet, and must note each image file in `images`.
    """
    folder, key = cache_folder(), _key([[_hash(file) for file in images.files], settings])
    listing = folder / f"{key}.json"

    def table_path(named: NamedImages) -> Path:
        return folder / f"{_key([key, list(named.stamps.values())])}.arrow"

    # The table, or the listing of its images, may be absent or damaged.
    with suppress(OSError, ValueError, TypeError, IndexError, InputError, pa.ArrowException):
        return _open(table_path(_listed(listing, images.files)))
    partial = folder / f"{uuid.uuid4().hex}.partial"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _remove_unused(folder)
        _write(partial, batches)
        if images.stamps:
            write_atomically(listing, json.dumps(list(images.stamps)))
        return _publish(partial, table_path(images))
    except OSError as error:
        raise InputError(
            f"Cannot write the tokenised data to {folder}: {cause_of(error)}. "
            "Set JUDGELOOP_CACHE_DIR to a folder that you can write to and that has room."
        ) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def _key(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _listed(listing: Path, files: Sequence[Path]) -> NamedImages:
    """Return the images that these files named when they were last read, with their present times."""
    images = NamedImages(files)
    if listing.exists():
        for file, written in json.loads(listing.read_bytes()):
            images.note(file, written)
        _keep(listing)
    return images


def _hash(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {cause_of(error)}.") from None


def _open(path: Path) -> pa.Table:
    """Map the table into memory. Raises `ValueError` if the file is not as it was written."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES
        if size <= 0 or _checksum(file, size) != file.read():
            raise ValueError(f"{path} is damaged")
    table = pa.ipc.open_file(pa.memory_map(str(path)).read_buffer(size)).read_all()
    _keep(path)
    return table


def _checksum(file: BinaryIO, size: int) -> bytes:
    """Read the next `size` bytes, and return their CRC-32."""
    checksum = 0
    for start in range(0, size, _CHUNK_BYTES):
        checksum = zlib.crc32(file.read(min(_CHUNK_BYTES, size - start)), checksum)
    return checksum.to_bytes(_CHECKSUM_BYTES)


def _keep(path: Path) -> None:
    """Record that the file is in use, so that `_remove_unused` leaves it."""
    with suppress(OSError):  # a cache may be read-only
        os.utime(path)


def _write(path: Path, batches: Iterator[pa.RecordBatch]) -> None:
    with path.open("wb") as file, pa.ipc.new_file(file, SCHEMA) as writer:
        for batch in batches:
            writer.write_batch(batch)
    with path.open("r+b") as written:
        written.write(_checksum(written, path.stat().st_size))
    sync(path)


def _publish(partial: Path, path: Path) -> pa.Table:
    """Writers need no lock, which cluster file systems often lack: each renames a whole, equal file."""
    try:
        return _open(path)  # Another writer came first. Over NFS, replacing its file would break its mapping.
    except (OSError, ValueError, pa.ArrowException):
        return _open(partial.replace(path))


def _remove_unused(folder: Path) -> None:
    for path in folder.iterdir():
        with suppress(OSError, KeyError):
            if time.time() - path.stat().st_mtime > _KEEP_SECONDS[path.suffix]:
                path.unlink()
