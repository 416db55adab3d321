"""A state of a run folder that a resume can start from, taken while the trainer goes on writing.

What refers to something is taken before that thing: checkpoints, then metrics, then the steps' logs from
the last to the first. So the snapshot is a folder that a crash could have left.
"""

import os
import re
import shutil
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from judgeloop_trainer.run_folder.checkpoints import Checkpoints
from judgeloop_trainer.run_folder.mirror_index import INDEX_FILE, Entry, Index, history

SERVICE_LOGS = "services/"
_WHOLE_FOLDERS = ("checkpoints/global_step_", "adapter/", "model/")
_LEFT_OUT = (SERVICE_LOGS, "published/", "merged/")
_IMAGES = "rollouts/images/"
_STEP_LOG = re.compile(r"rollouts/step_(\d+)\.jsonl")
_GROUP_RECORD = b'{"type":"group"'


def take_snapshot(folder: Path, mirrored: Index, staging: Path) -> Index:
    """Each file whose entry differs from the one in `mirrored` is in `staging`, under the same name."""
    while True:
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        if index := _Attempt(folder, mirrored, staging).take():
            return index


def run_files(folder: Path) -> Iterator[str]:
    """All but what is half written, the services' files, copies of weights, and W&B's copy of its uploads."""
    for parent, folders, files in os.walk(folder):
        prefix = "" if Path(parent) == folder else f"{Path(parent).relative_to(folder).as_posix()}/"
        folders[:] = [name for name in folders if name[0] != "." and f"{prefix}{name}/" not in _LEFT_OUT]
        if prefix == "wandb/":
            folders[:], files = [], [name for name in files if name == "run_id.txt"]
        for name in files:
            if name[0] != "." and prefix + name != INDEX_FILE and not Path(parent, name).is_symlink():
                yield prefix + name


class _Attempt:
    def __init__(self, folder: Path, mirrored: Index, staging: Path) -> None:
        self._folder, self._mirrored, self._staging = folder, mirrored, staging
        self._checkpoints = Checkpoints(folder / "checkpoints")
        self._steps = self._checkpoints.steps()
        self._saved = max(self._steps, default=0)
        self._files: dict[str, Entry] = {}
        self._linked: dict[str, Path] = {}
        """Hashed last, since large checkpoints take so long that the next would spoil every attempt."""

    def take(self) -> Index | None:
        """None if the folder moved on in a way that spoils this attempt."""
        names = sorted(run_files(self._folder))
        try:
            for name in names:
                if name.startswith(_WHOLE_FOLDERS):
                    self._add_final(name)
        except FileNotFoundError:
            return None
        if self._checkpoints.steps() != self._steps:
            return None
        for name in names:
            if not (name.startswith((*_WHOLE_FOLDERS, _IMAGES)) or _STEP_LOG.fullmatch(name)):
                with suppress(FileNotFoundError):
                    self._add_changing(name, self._folder / name)
        if not self._add_open_logs():
            return None
        # Listed only now, since an image is written before the line that names it.
        images = [name for name in run_files(self._folder) if name.startswith(_IMAGES)]
        for name in (*filter(self._is_closed_log, names), *images):
            with suppress(FileNotFoundError):  # the user may delete these
                self._add_final(name)
        past = history(self._staging)
        start = f"start_{len(past.starts)}_on_{socket.gethostname()}"  # on a new disk the logs begin again
        for log in self._folder.glob(f"{SERVICE_LOGS}*.log"):
            self._add_changing(f"{SERVICE_LOGS}{start}/{log.name}", log)
        kept = {
            name: entry
            for name, entry in self._mirrored.files.items()
            if name.startswith((SERVICE_LOGS, _IMAGES, "rollouts/val_")) or self._is_closed_log(name)
        }
        linked = {name: Entry.of(path, path.stat().st_mtime_ns) for name, path in self._linked.items()}
        return Index(past.starts, past.steps, kept | self._files | linked)

    def _is_closed_log(self, name: str) -> bool:
        found = _STEP_LOG.fullmatch(name)
        return found is not None and int(found[1]) <= self._saved

    def _open_logs(self) -> list[str]:
        names = (f"rollouts/{path.name}" for path in self._folder.glob("rollouts/step_*.jsonl"))
        return sorted((name for name in names if not self._is_closed_log(name)), reverse=True)

    def _add_open_logs(self) -> bool:
        """Rows are drawn in one order for all steps. One that was drawn meanwhile could leave a gap."""
        sizes = {name: _whole_lines(self._folder / name) for name in self._open_logs()}
        for name in self._open_logs():
            with (self._folder / name).open("rb") as log:
                log.seek(sizes.get(name, 0))
                if any(line.startswith(_GROUP_RECORD) and line.endswith(b"\n") for line in log):
                    return False
        for name, size in sizes.items():
            self._add_changing(name, self._folder / name, size)
        return True

    def _is_mirrored(self, name: str) -> bool:
        known, now = self._mirrored.files.get(name), (self._folder / name).stat()
        if known and (known.size, known.mtime_ns) == (now.st_size, now.st_mtime_ns):
            self._files[name] = known
        return name in self._files

    def _add_final(self, name: str) -> None:
        """A link keeps it from being deleted, and takes no room."""
        if not self._is_mirrored(name):
            source, staged = self._folder / name, self._place(name)
            try:
                staged.hardlink_to(source)
            except OSError:
                shutil.copy2(source, staged)
            self._linked[name] = staged

    def _add_changing(self, name: str, source: Path, size: int | None = None) -> None:
        if name.startswith("rollouts/") and size in (None, source.stat().st_size) and self._is_mirrored(name):
            return
        staged = self._place(name)
        with source.open("rb") as original, staged.open("wb") as copy:
            mtime_ns = os.fstat(original.fileno()).st_mtime_ns
            shutil.copyfileobj(original, copy)
        if name.endswith(".jsonl"):
            os.truncate(staged, _whole_lines(staged) if size is None else size)
        self._files[name] = Entry.of(staged, mtime_ns)

    def _place(self, name: str) -> Path:
        (self._staging / name).parent.mkdir(parents=True, exist_ok=True)
        return self._staging / name


def _whole_lines(path: Path) -> int:
    """The file's size without a last line that is still being written."""
    with path.open("rb") as file:
        end = file.seek(0, os.SEEK_END)
        while end:
            start = file.seek(max(end - 2**16, 0))
            if (last := file.read(end - start).rfind(b"\n")) >= 0:
                return start + last + 1
            end = start
    return 0
