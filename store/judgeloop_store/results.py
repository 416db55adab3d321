"""The files of `infer` and `eval`: JSON Lines that grow a sample at a time, so that both can resume.

The first line says what the file is and how it was made. Of two lines for one sample, the later counts.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Literal

from judgeloop_common.errors import InputError, cause_of
from judgeloop_common.files import try_lock
from judgeloop_store.image_files import image_path, read_image

VERSION = 1

Kind = Literal["outputs", "scores"]
Line = dict[str, Any]
SampleId = tuple[int, int]

_MAKERS = {"outputs": "infer", "scores": "eval"}
_HEADER_KEYS = {"outputs": {"rows", "samples", "model", "adapter"}, "scores": {"rows", "samples", "graders"}}
_SHARED_KEYS = {"row", "sample", "key", "task", "tokens", "truncated"}
_LINE_KEYS = {
    "outputs": _SHARED_KEYS | {"origin", "prompt", "reference", "extra", "response"},
    "scores": _SHARED_KEYS | {"status", "score"},
}


def sample_id(line: Line) -> SampleId:
    return line["row"], line["sample"]


def content_digest(value: Any) -> str:
    """Hash what JSON can hold. A line's `key` is this hash of its question."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def win_share(own: float, other: float) -> float:
    """Return an answer's share of the win, from the scores that a pairwise grader gave it and its rival."""
    return (1 + own - other) / 2  # two empty answers both score 0, which is a tie


def is_result_file(path: Path) -> bool:
    """Tell whether `infer` or `eval` has written this file."""
    with _opened(path, "rb") as file:
        return str(_parse(file.readline(2**20)).get("format")).startswith("judgeloop.")


def lacks_episode(line: Line) -> bool:
    """Tell whether this line of an outputs file stands for an episode that could not be played."""
    return "episode" in line and line["episode"]["ending"] == "failed"


def image_folder(outputs: Path) -> Path:
    """Holds the images that the lines name, so that `eval` needs no data files."""
    return outputs.with_name(f"{outputs.name.removesuffix('.jsonl')}.images")


def read_images(outputs: Path, line: Line) -> list[bytes]:
    return [read_image(image_path(image_folder(outputs), name)) for name in line.get("images", ())]


def read_header(path: Path, kind: Kind) -> Line:
    with _opened(path, "rb") as file:
        header = _parse(file.readline(2**20))
    if header.get("format") != f"judgeloop.{kind}":
        advice = " Judge it first: judgeloop eval." if header.get("format") == "judgeloop.outputs" else ""
        raise InputError(f"{path} is not a file that `judgeloop {_MAKERS[kind]}` wrote.{advice}")
    if header.get("format_version") != VERSION:
        raise InputError(
            f"{path} has format version {header.get('format_version')}. This judgeloop reads {VERSION}."
        )
    if not header.keys() >= _HEADER_KEYS[kind]:
        raise InputError(f"{path}, line 1 is damaged. Move the file away, and run `{_MAKERS[kind]}` again.")
    if kind == "outputs":
        header.setdefault("environments", {})  # an earlier release played no episodes
    return header


def read_lines(path: Path, kind: Kind) -> Iterator[Line]:
    """Yield the samples' lines, without one at the end that a crash cut short."""
    with _opened(path, "rb") as file:
        file.readline()
        for number, raw in enumerate(file, 2):
            if (line := _parse(raw)).keys() >= _LINE_KEYS[kind]:
                yield line
            elif raw.strip() and raw.endswith(b"\n"):
                raise InputError(
                    f"{path}, line {number} is damaged. Delete it, and run `{_MAKERS[kind]}` again."
                )


def latest_lines(path: Path, kind: Kind) -> Iterator[Line]:
    """Yield the one line that counts for each sample."""
    return (line for _, line in numbered_latest_lines(path, kind))


def numbered_latest_lines(path: Path, kind: Kind) -> Iterator[tuple[int, Line]]:
    """Yield the lines that count, each with its number. The file is read twice, so as not to hold it."""
    latest = {sample_id(line): number for number, line in enumerate(read_lines(path, kind), 2)}
    for number, line in enumerate(read_lines(path, kind), 2):
        if latest.get(sample_id(line)) == number:
            yield number, line


class ResultFile:
    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path, self._file = path, file

    def append(self, line: Line) -> None:
        try:
            self._file.write(json.dumps(line, ensure_ascii=False).encode() + b"\n")
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"Cannot write {self.path}: {cause_of(error)}. The same command resumes."
            ) from None


@contextmanager
def appending(path: Path, kind: Kind, settings: Mapping[str, Any]) -> Iterator[ResultFile]:
    """Begin the file, or go on with one that was begun with the same settings."""
    with suppress(OSError):  # opening the file says what is wrong
        path.parent.mkdir(parents=True, exist_ok=True)
    with _opened(path, "a+b") as file:
        _lock(path, file)
        results = ResultFile(path, file)
        header = read_header(path, kind) if path.stat().st_size else None
        if header and next(read_lines(path, kind), None):
            _refuse_other_settings(path, header, settings)
            _mend_tail(file)
        else:
            file.truncate(0)  # a start that failed before its first sample binds nobody to its settings
            results.append({"format": f"judgeloop.{kind}", "format_version": VERSION, **settings})
        yield results


def set_aside(path: Path, target: Path) -> None:
    """Rename a file, unless a command is writing it."""
    with _opened(path, "r+b") as file:
        _lock(path, file)
        try:
            path.rename(target)
        except OSError as error:
            raise InputError(f"Cannot move {path} to {target}: {cause_of(error)}.") from None


@contextmanager
def _opened(path: Path, mode: str) -> Iterator[IO[bytes]]:
    try:
        file = path.open(mode)
    except OSError as error:
        raise InputError(f"Cannot open {path}: {cause_of(error)}.") from None
    try:
        yield file
    finally:
        with suppress(OSError):  # on a full disk, closing repeats the error that `append` has reported
            file.close()


def _parse(raw: bytes) -> Line:
    with suppress(ValueError, RecursionError):
        if isinstance(line := json.loads(raw), dict):
            return line
    return {}


def _lock(path: Path, file: IO[bytes]) -> None:
    with suppress(OSError):  # some cluster file systems have no locks
        if not try_lock(file):
            raise InputError(f"Another command is writing {path}.")


def changed_settings(header: Line, settings: Mapping[str, Any]) -> list[str]:
    """A key that the header lacks is no change: a later release may add some."""
    return [key for key, value in settings.items() if header.get(key, value) != value]


def _refuse_other_settings(path: Path, header: Line, settings: Mapping[str, Any]) -> None:
    if changes := [f"{key}: {header[key]} -> {settings[key]}" for key in changed_settings(header, settings)]:
        advice = f"{path} was begun with other settings. Move it away, or go back to them."
        raise InputError("\n  ".join([advice, *changes]))


def _mend_tail(file: IO[bytes]) -> None:
    """End the last line if it is whole, and cut it off if it is not."""
    file.seek(0)
    for raw in file:
        if not raw.endswith(b"\n"):
            if _parse(raw):
                file.write(b"\n")
            else:
                file.truncate(file.seek(-len(raw), os.SEEK_END))
