"""A text file's lines, one at a time, in whichever encoding it was saved."""

import bz2
import codecs
import gzip
import io
import logging
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

import pyarrow as pa

from judgeloop_common.errors import InputError, summarize
from judgeloop_common.files import UNDECODED, open_text

log = logging.getLogger(__name__)

MAX_ROW_CHARACTERS = 2**24

_NOT_WESTERN = re.compile(r"[^\x00-\x7f]{5}")
"""Whole words outside ASCII mean a Cyrillic, Greek or East Asian code page, which cannot be told apart."""
_GUESSED = (
    "%s is not UTF-8, so it is read as Windows-1252. Line %d then has %r. "
    "If that is wrong, save the file as UTF-8."
)
_NOT_UTF8 = "this is not UTF-8. Retype it, or save the whole file as UTF-8."


class RowError(InputError):
    """A fault in one row. Whoever knows the file's name puts it in front."""

    def __init__(self, number: int, cause: str) -> None:
        super().__init__(f"row {number}: {cause}")


def read_lines(path: Path) -> Iterator[str]:
    """Yield the lines, with Unix ends. One that is longer than MAX_ROW_CHARACTERS comes in pieces."""
    try:
        with _decompressed(path) as raw, open_text(raw) as text:
            lines = iter(lambda: text.readline(MAX_ROW_CHARACTERS), "")
            is_windows = codecs.lookup(text.encoding).name == "cp1252"
            yield from _checked_windows_lines(path, lines) if is_windows else _checked_lines(lines)
    except (UnicodeError, EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError) as error:
        raise InputError(f"the file is damaged or cut short ({summarize(error)}).") from None


def _decompressed(path: Path) -> IO[bytes]:
    """Open a file that may be compressed. Its first bytes say how, since names can be wrong."""
    with path.open("rb") as file:
        head = file.read(10)
    if head.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], gzip.open(path))
    if head.startswith(b"\xfd7zXZ\0"):
        return lzma.open(path)
    if re.match(rb"BZh\d1AY&SY", head):
        return bz2.open(path)
    return io.BufferedReader(_ZstdFile(path)) if head.startswith(b"(\xb5/\xfd") else path.open("rb")


class _ZstdFile(io.RawIOBase):
    """Reads Zstandard with pyarrow, whose stream cannot go back to its start as `open_text` needs."""

    def __init__(self, path: Path) -> None:
        self._path, self._position = path, 0
        self._stream = pa.input_stream(path, compression="zstd")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = int(self._stream.readinto(buffer))
        except OSError as error:
            raise EOFError(error) from None
        self._position += count
        return count

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (offset, whence) == (0, io.SEEK_SET):
            self._stream.close()
            self._position, self._stream = 0, pa.input_stream(self._path, compression="zstd")
        elif (offset, whence) != (0, io.SEEK_CUR):
            raise io.UnsupportedOperation("it can only go back to its start")
        return self._position

    def close(self) -> None:
        self._stream.close()
        super().close()


def _checked_lines(lines: Iterator[str]) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if not line.isascii() and UNDECODED.search(line):
            raise RowError(number, _NOT_UTF8)
        yield line


def _checked_windows_lines(path: Path, lines: Iterator[str]) -> Iterator[str]:
    """Refuse text that would come out garbled, since almost any bytes are valid Windows-1252."""
    first_non_ascii = 0
    for number, line in enumerate(lines, 1):
        if not line.isascii():
            # One damaged byte in a UTF-8 file must not turn all of its other accents into Windows ones.
            has_utf8 = not line.encode("cp1252", "surrogateescape").decode("utf-8", "ignore").isascii()
            if has_utf8:
                raise RowError(first_non_ascii or number, _NOT_UTF8)
            if _NOT_WESTERN.search(line) or UNDECODED.search(line):
                raise RowError(number, "this is not text in a known encoding. Save the file as UTF-8.")
            if not first_non_ascii:
                first_non_ascii = number
                place = next(place for place, character in enumerate(line) if not character.isascii())
                log.warning(_GUESSED, path, number, line[max(0, place - 20) :][:40].strip())
        yield line
