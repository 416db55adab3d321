"""Checkpoints that appear whole or not at all, and the rule for which are kept."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from judgeloop_common.errors import InputError
from judgeloop_common.files import read_text, require_known_format, sync, sync_folder, write_atomically
from judgeloop_trainer.run_folder import versions

_LATEST_FILE = "latest_checkpointed_iteration.txt"
STATE_FILE = "state.json"


@dataclass(frozen=True)
class RunPosition:
    step: int = 0
    rows_drawn: int = 0
    """Includes the rows of later steps that had been admitted. Their groups are in the log."""


class Checkpoints:
    """The folder is the only record, so a restart forgets nothing."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, step: int) -> Path:
        return self._folder / f"global_step_{step}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"global_step_(\d+)", path.name) for path in self._folder.glob("global_step_*"))
        return sorted(int(name[1]) for name in names if name)

    def latest(self) -> RunPosition | None:
        return read_position(self.path(steps[-1])) if (steps := self.steps()) else None

    @contextmanager
    def writing(self, position: RunPosition) -> Iterator[Path]:
        """Yields the folder for the learner's files."""
        with folder_written_atomically(self.path(position.step)) as partial:
            state = {"format_version": versions.CHECKPOINT} | asdict(position)
            (partial / STATE_FILE).write_text(json.dumps(state) + "\n")
            yield partial

    def tidy(self, keep_last: int, best: int | None) -> None:
        """Point to the latest, and remove all but the last few and the best."""
        steps = self.steps()
        write_atomically(self._folder / _LATEST_FILE, str(steps[-1]))
        for step in steps[:-keep_last]:
            if step != best:
                _discard(self.path(step))


def read_position(checkpoint: Path) -> RunPosition:
    path = checkpoint / STATE_FILE
    try:
        state = json.loads(read_text(path, "checkpoint's state"))
        require_known_format(state, versions.CHECKPOINT, path)
        return RunPosition(state["step"], state["rows_drawn"])
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged. Restore it, or move its checkpoint away.") from None


@contextmanager
def folder_written_atomically(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, which becomes `folder` if the block succeeds."""
    for leftover in folder.parent.glob(".*.partial-folder"):
        shutil.rmtree(leftover, ignore_errors=True)
    partial = _hidden(folder, "new")
    partial.mkdir(parents=True)
    try:
        yield partial
        sync_folder(partial)
        if folder.exists():
            _discard(folder)
        partial.rename(folder)
        sync(folder.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _discard(folder: Path) -> None:
    shutil.rmtree(folder.rename(_hidden(folder, "old")))  # half of a folder must not keep its name


def _hidden(folder: Path, role: str) -> Path:
    return folder.with_name(f".{folder.name}.{role}.{os.getpid()}.partial-folder")
