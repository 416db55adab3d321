"""Reads the run that a fork goes on from. Nothing here writes or locks, so that run may still be going."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from judgeloop_common.errors import InputError
from judgeloop_common.recipe.fork import ForkConfig
from judgeloop_store.image_files import image_path, is_whole_image
from judgeloop_store.run import documents, jsonl, layout
from judgeloop_store.run.checkpoints import Checkpoints
from judgeloop_store.run.damage import DamagedError
from judgeloop_store.run.jsonl import Record
from judgeloop_store.run.log_records import committed_metrics, last_committed_step
from judgeloop_store.run.model_identity import POLICY_KEYS
from judgeloop_store.run.origin import LEARNING_SETTINGS, SHARED_SETTINGS, DataPosition, Origin
from judgeloop_store.run.step_lines import lines_by_step, lines_up_to
from judgeloop_store.run.stored_secrets import start_digest

_IDENTITY = (*SHARED_SETTINGS, *POLICY_KEYS, "weights_hash.", "hub_revision", "data_hash.")
_FATES = ("groups_trained", "groups_masked", "groups_filtered")


@dataclass(frozen=True)
class Inheritance:
    """All that a fork takes from its parent. Files are named relative to the parent's folder."""

    origin: Origin
    checkpoint: int
    """The step of the newest whole checkpoint up to the fork step, or 0 for the untrained policy."""
    files: list[str]
    """That checkpoint's files, the logs from there to the fork step, the first validation's, and images."""
    steps: list[Record]
    validations: list[Record]
    """The lines before the fork step, at which the fork validates for itself."""
    warnings: list[str]
    """These name the damaged files that the fork does without."""

    def describe(self) -> str:
        """Say where the fork begins, and where its weights come from."""
        step, saved = self.origin.step, self.checkpoint
        if step == saved:
            source = "from its checkpoint" if step else "which is the untrained policy"
        else:
            start = f"the checkpoint of step {saved}" if saved else "the start"
            source = f"rebuilt by replaying its log from {start}, with no judge call"
        return f"step {step} of {self.origin.run}, {source}"


class Parent:
    """The run that a recipe's `fork` names. Raises unless that run has committed the step."""

    def __init__(self, fork: ForkConfig) -> None:
        self._folder, self._step = fork.run, fork.step
        self._checkpoints = Checkpoints(fork.run / layout.CHECKPOINTS)
        if (manifest := documents.read_manifest(fork.run)) is None:
            raise InputError(
                f"fork.run: {fork.run} is not a run's folder (it has no {layout.MANIFEST}). Give the "
                "parent's run_dir, and the step as fork.step."
            )
        self.manifest = manifest
        self._own_origin = Origin.of(manifest)
        self._require_step()
        self.settings = {
            key: value for key, value in manifest["settings"].items() if key.startswith(_IDENTITY)
        }

    def inheritance(self) -> Inheritance:
        """Find and verify what the fork needs. This reads all of it, and so blocks."""
        warnings: list[str] = []
        saved = self._newest_whole_checkpoint(warnings)
        files = self._checkpoint_files(saved)
        for step in range(saved + 1, self._step + 1):
            files += self._replayed_files(step, warnings)
        files += self._first_validation_files(warnings)
        steps = lines_up_to(self._step, self._folder, saved)
        origin = Origin(
            run=self._folder,
            step=self._step,
            first_start=start_digest(self.manifest["starts"][0]),
            settings=self.settings,
            position=self._position(steps),
            learning=self._learning_settings(),
        )
        return Inheritance(origin, saved, list(dict.fromkeys(files)), steps, self._validations(), warnings)

    def files_read(self) -> list[str]:
        """List the files besides the manifest that a copy of the parent needs to give the same fork."""
        inheritance = self.inheritance()
        later = self._later_rows(inheritance.origin.position.drawn)
        names = [layout.METRICS, layout.VALIDATION, *inheritance.files]
        names += [layout.log_name("step", step) for step in later]
        if self._step > len(lines_by_step(self._folder / layout.METRICS)):  # its line may be in the log alone
            names.append(layout.log_name("step", self._step))
        return [name for name in dict.fromkeys(names) if (self._folder / name).is_file()]

    def _require_step(self) -> None:
        if self._own_origin and self._step < self._own_origin.step:
            raise InputError(
                f"fork.step: {self._folder} is itself a fork, which begins at step {self._own_origin.step}. "
                f"For step {self._step}, set fork.run to its parent, {self._own_origin.run}."
            )
        if not (self.manifest["starts"] and self.manifest["settings"]):
            raise InputError(f"fork.run: the run in {self._folder} has not started yet. Start it first.")
        written = lines_by_step(self._folder / layout.METRICS)
        committed = max([last_committed_step(self._folder), *written, *self._checkpoints.steps()])
        if self._step > committed:
            raise InputError(
                f"fork.step is {self._step}, but the last step that {self._folder} has committed is "
                f"{committed}. Choose that or an earlier one."
            )

    def _newest_whole_checkpoint(self, warnings: list[str]) -> int:
        """A parent that is itself a fork has its own settings only for the steps after its fork step."""
        first = self._own_origin.step if self._own_origin else 0
        for step in reversed([step for step in self._checkpoints.steps() if first <= step <= self._step]):
            try:
                if not (damage := self._checkpoints.damage(step)):
                    return step
                warnings.append(f"{damage} The fork does without that checkpoint.")
            except FileNotFoundError:  # a parent that is still going has just removed it
                continue
        if self._own_origin and first:
            raise DamagedError(
                " ".join([*warnings, f"{self._folder} is itself a fork, and has no whole checkpoint from"])
                + f" step {first} to {self._step}. Restore {self._checkpoints.path(first)}, or set fork.run "
                f"to its parent, {self._own_origin.run}, with fork.step={first}."
            )
        return 0

    def _checkpoint_files(self, step: int) -> list[str]:
        paths = sorted(self._checkpoints.path(step).rglob("*")) if step else []
        return [
            path.relative_to(self._folder).as_posix()
            for path in paths
            if path.is_file() and path.name != layout.CHECKPOINT_KEEP
        ]

    def _replayed_files(self, step: int, warnings: list[str]) -> list[str]:
        """Return a step's log and its images, or raise if the step cannot be replayed from them."""
        name = layout.log_name("step", step)
        problem = _why_not_replayable(self._folder / name)
        images = [] if problem else self._images(name)
        for image in images:
            if not is_whole_image(self._folder / image):
                problem = f"{self._folder / image} is missing or damaged."
        if problem:
            whole = [each for each in self._checkpoints.steps() if not self._checkpoints.damage(each)]
            other = (
                f", or set fork.step to one with a checkpoint: {', '.join(map(str, whole))}" if whole else ""
            )
            raise DamagedError(
                " ".join([*warnings, problem])
                + f" Step {self._step} has no whole checkpoint, and cannot be rebuilt without that file."
                + f" Restore it from a copy{other}."
            )
        return [name, *images]

    def _first_validation_files(self, warnings: list[str]) -> list[str]:
        """Return the log of the untrained policy's answers and its images. At step 0 a fork makes its own."""
        name = layout.log_name("val", 0)
        if not (self._step and (self._folder / name).exists()):
            return []
        if None in jsonl.scan(self._folder / name) or not committed_metrics(self._folder / name):
            warnings.append(f"{self._folder / name} is damaged. The fork does without that log.")
            return []
        return [name, *(image for image in self._images(name) if (self._folder / image).is_file())]

    def _images(self, log: str) -> list[str]:
        records = jsonl.intact_records(self._folder / log)
        names = {image["name"] for record in records for image in record.get("images", ())}
        return [image_path(Path(layout.IMAGES), name).as_posix() for name in sorted(names)]

    def _validations(self) -> list[Record]:
        latest = {line.get("step"): line for line in jsonl.intact_records(self._folder / layout.VALIDATION)}
        return [latest[step] for step in range(self._step) if step in latest]

    def _position(self, steps: list[Record]) -> DataPosition:
        """Find the rows that the steps up to the fork step have left."""
        drawn = sum(line[fate] for line in steps for fate in _FATES)
        later = sorted(group for groups in self._later_rows(drawn).values() for group in groups)
        gaps = [group for rank, group in enumerate(later) if group < drawn + rank]
        if self._own_origin is None:
            return DataPosition(drawn, gaps)
        # A fork numbers its groups as it draws them, and may not have filled its own parent's gaps yet.
        own = self._own_origin.position
        unfilled = range(drawn + len(gaps), own.drawn + len(own.passed_over))
        return DataPosition(drawn, [own.place(number) for number in (*gaps, *unfilled)])

    def _later_rows(self, drawn: int) -> dict[int, list[int]]:
        """Return the groups' ids by step, of the later steps that began before the fork step's rows ended."""
        later: dict[int, list[int]] = {}
        for step, groups in self._later_logs():
            first = min(groups)
            if first >= drawn + sum(group < first for earlier in later.values() for group in earlier):
                break
            later[step] = groups
        return later

    def _later_logs(self) -> Iterator[tuple[int, list[int]]]:
        step = self._step + 1
        while groups := _group_ids(self._folder / layout.log_name("step", step)):
            yield step, groups
            step += 1

    def _learning_settings(self) -> dict[int, dict[str, Any]]:
        """Undo the changes of the parent's starts, the last first. Each held from the step it loaded."""
        settings = {
            key: value
            for key, value in self.manifest["settings"].items()
            if key.startswith(LEARNING_SETTINGS)
        }
        by_last_step, last = {}, self._step
        for start in reversed(self.manifest["starts"]):
            if start["from_step"] < last:
                by_last_step[last], last = dict(settings), start["from_step"]
            for change in start["changes"]:
                key, _, values = change.partition(": ")
                if key in settings:
                    settings[key] = _setting(values.partition(" -> ")[0], like=settings[key])
        return by_last_step


def _setting(text: str, like: Any) -> Any:
    """Read a value back from a start's list of changes, which has it as Python prints it."""
    if not isinstance(like, str):
        with suppress(ValueError):  # a path, or a hash, that has since been taken out of the recipe
            return json.loads(text.lower().replace("none", "null"))
    return text


def _group_ids(log: Path) -> list[int]:
    return [record["id"] for record in jsonl.intact_records(log) if record.get("type") == "group"]


def _why_not_replayable(log: Path) -> str | None:
    try:
        from judgeloop_store.run.rollout_log import RolloutLog
    except ImportError:  # the base install has no numpy, and the trainer will look again
        return None if committed_metrics(log) else f"{log} is missing or cut short."
    return RolloutLog.salvage(log).why_not_replayable()
