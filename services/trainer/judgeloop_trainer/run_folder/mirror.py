"""A copy of the run folder at an fsspec URL, for disks that do not last.

The copy has the folder's own layout, and an index that is written last. The index says which run it is and
how far that has got, so a push never replaces another run, or a later state of this one.
"""

import logging
import os
import shutil
from pathlib import Path

from judgeloop_common.errors import InputError, UnavailableError
from judgeloop_common.files import sync
from judgeloop_trainer.run_folder.mirror_index import Entry, Index, history, parted_at
from judgeloop_trainer.run_folder.mirror_snapshot import SERVICE_LOGS, run_files, take_snapshot
from judgeloop_trainer.run_folder.mirror_stores import changed, open_store, reaching

log = logging.getLogger(__name__)

_MARKS_OF_A_RUN = ("manifest.json", "recipe.yaml", "metrics.jsonl", "summary.json", "adapter", "checkpoints")
_RECORDS = ("manifest.json", "metrics.jsonl", "validation.jsonl")


class Mirror:
    """Calls block. They raise `UnavailableError` if the store is down, and `InputError` if it is wrong."""

    def __init__(self, url: str, run_dir: Path) -> None:
        self._url, self._folder = url.rstrip("/"), run_dir
        self._outgoing = run_dir / "services" / "mirror-outgoing"
        self._incoming = run_dir / "services" / "mirror-incoming"
        self._half_restored = run_dir / "services" / "mirror-half-restored"
        if url.startswith("file://"):
            place, folder = Path(url.removeprefix("file://")).resolve(), run_dir.resolve()
            if place.is_relative_to(folder) or folder.is_relative_to(place):
                raise InputError(f"The mirror {url} and the run folder overlap. Put it on another disk.")
        with reaching(self._url):
            self._store = open_store(self._url)

    def preview(self, folder: Path) -> int | None:
        """The steps that `restore` would bring, or None if it would do nothing. Changes neither side.

        That run's manifest and metrics are put in `folder`.
        """
        mirrored = self._newer()
        if mirrored is None:
            return None
        with reaching(self._url):
            self._store.download(mirrored, [name for name in _RECORDS if name in mirrored.files], folder)
        return mirrored.steps

    def restore(self) -> bool:
        """Fill a missing or older run folder from the mirror. False if it was neither."""
        mirrored = self._newer()
        if mirrored is None:
            return False
        wanted = {name: entry for name, entry in mirrored.files.items() if not name.startswith(SERVICE_LOGS)}
        missing = [name for name, entry in wanted.items() if not _matches(self._folder / name, entry)]
        try:
            self._incoming.mkdir(parents=True, exist_ok=True)
            with reaching(self._url):
                self._store.download(mirrored, missing, self._incoming)
            for name in missing:
                if not _matches(self._incoming / name, wanted[name]):
                    raise self._damaged(name, mirrored)
            self._move_in(missing, wanted)
        finally:
            shutil.rmtree(self._incoming, ignore_errors=True)
        log.info("Restored step %d from %s", mirrored.steps, self._url)
        return True

    def push(self) -> None:
        """Send what has changed. The trainer may go on writing meanwhile."""
        if not history(self._folder).starts or self._half_restored.exists():
            return
        try:
            with reaching(self._url):
                before = self._read_index()
                after = take_snapshot(self._folder, before, self._outgoing)
                if not after.continues(before):
                    raise self._conflict(after, before)
                if not changed(before, after) and before.files.keys() == after.files.keys():
                    return
                self._store.upload(before, after, self._outgoing)
                if (now := self._read_index()) != before:
                    raise self._conflict(after, now)
                self._store.commit(before, after)
        finally:
            shutil.rmtree(self._outgoing, ignore_errors=True)
        log.info("Mirrored step %d to %s", after.steps, self._url)

    def _newer(self) -> Index | None:
        """The mirror's index, if the folder should be filled from it."""
        with reaching(self._url):
            mirrored = self._read_index()
            self._store.require_write_access()
        local = history(self._folder)
        if self._half_restored.exists() and mirrored.files:
            return mirrored
        if local.continues(mirrored):
            return None
        if not local.starts:
            for name in mirrored.files:
                if (self._folder / name).exists() and not name.startswith(SERVICE_LOGS):
                    raise InputError(
                        f"{self._folder} is not a run's folder, and its {name} would be lost. Set run_dir."
                    )
        elif local.starts[0] != mirrored.starts[0] or local.steps > mirrored.steps:
            raise self._conflict(local, mirrored)
        elif (step := parted_at(self._folder, mirrored)) is not None and local.steps > step:
            raise self._conflict(local, mirrored)  # the mirror is further on, but along another branch
        return mirrored

    def _read_index(self) -> Index:
        if (text := self._store.read_index()) is not None:
            return Index.parse(text, self._url)
        for name in filter(self._store.holds, _MARKS_OF_A_RUN):
            raise InputError(f"{self._url} is no mirror, and its {name} would be lost. Set another mirror.")
        return Index()

    def _move_in(self, names: list[str], wanted: dict[str, Entry]) -> None:
        self._half_restored.touch()
        for name in set(run_files(self._folder)) - wanted.keys():
            if name.startswith(("checkpoints/", "rollouts/", "adapter/", "model/", "validation.jsonl")):
                (self._folder / name).unlink()
        for name in sorted(names, key=lambda name: name != "manifest.json"):  # which marks a run's folder
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            sync(self._incoming / name)
            (self._incoming / name).replace(self._folder / name)
        for name, entry in wanted.items():
            os.utime(self._folder / name, ns=(entry.mtime_ns, entry.mtime_ns))
        for checkpoint in self._folder.glob("checkpoints/global_step_*"):
            if not any(path.is_file() for path in checkpoint.rglob("*")):
                shutil.rmtree(checkpoint)
        self._half_restored.unlink()

    def _damaged(self, name: str, expected: Index) -> Exception:
        with reaching(self._url):
            if self._read_index() != expected:
                return UnavailableError(f"Another trainer is writing to {self._url}. End it, and run again.")
        return InputError(
            f"{self._url}/{name} is missing or damaged. Restore it from a copy, or set another mirror."
        )

    def _conflict(self, local: Index, mirrored: Index) -> InputError:
        if local.starts[:1] != mirrored.starts[:1]:
            return InputError(
                f"{self._url} mirrors another run than the one in {self._folder}. "
                "Set another mirror, or an empty run_dir to go on with that run."
            )
        return InputError(
            f"The run has gone on in two places: to step {local.steps} in {self._folder}, and to step "
            f"{mirrored.steps} in {self._url}. Set another mirror to keep the first, or an empty run_dir "
            "to keep the second."
        )


def _matches(path: Path, entry: Entry) -> bool:
    return path.is_file() and path.stat().st_size == entry.size and Entry.of(path) == entry
